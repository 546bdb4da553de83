use dev_cluster::{or_skip, shared};
use gpu_dra_layout::Layouts;
use nvml_sim::models::{self, A100_SXM4_40GB};

use crate::rig::Rig;

const CLEAN: &str = r#"version: v1
mig-configs:
  mixed:
    - device-filter: ["0x20B010DE"]
      devices: [0, 1]
      mig-enabled: true
      mig-devices:
        "1g.5gb+me": 1
        "3g.20gb": 1
    - devices: [2]
      mig-enabled: true
      mig-devices:
        "1g.5gb+me": 1
        "3g.20gb": 1
  "7":
    - devices: all
      mig-enabled: false
"#;

const BY_HAND: &str = r#"---
# Ours.
mig-configs:
  mixed:
  - device-filter: 0x20b010de  # A100
    devices: ["0", '1']
    <<: &both
      mig-enabled: "True"
      mig-devices: &devices {1G.5GB+ME: "1", 3c.3g.20gb: 1, 2g.10gb: 0}
  - <<: *both
    devices: [2]
    mig-devices: {<<: *devices, 2g.10gb: '0'}
  7:
  - {devices: all, mig-enabled: no, mig-devices: , device-filter: ""}
version: "v1"
---
"#;

fn wrapped(key: &str, text: &str) -> String {
    let text = text.replace('\n', "\n    ");
    format!(
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: mig}}\ndata:\n  {key}: |\n    {text}"
    )
}

#[test]
fn files_as_people_save_them_read_like_the_clean_one() {
    let clean = Layouts::parse(CLEAN).unwrap();
    let quoted = format!(
        "{{\"kind\": \"ConfigMap\", \"data\": {{\"config.yaml\": {CLEAN:?}, \"notes\": \"\"}}}}"
    );
    let texts = [
        CLEAN.into(),
        BY_HAND.into(),
        wrapped("config.yaml", BY_HAND),
        format!("kind: Namespace\n---\n{}", wrapped("mine.yml", CLEAN)),
        format!("{{\"kind\": \"List\", \"items\": [{quoted}]}}"),
        quoted,
    ];
    for text in texts {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        for saved in [
            text.trim_end(),
            &text.replace(' ', "\u{a0}"),
            &text.replace('\n', "  \n"),
            &text.replace('\n', "\r"),
            &windows,
        ] {
            let found = Layouts::find_all(saved).unwrap().into_iter().map(|it| it.layouts);
            assert!(found.eq([clean.clone()]), "{saved:?}");
        }
    }
    let data = [("config.yaml".into(), format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")))];
    assert_eq!(Layouts::from_config_map(&data.into()), Ok(clean));
}

fn sources(file: &str) -> Vec<(String, usize)> {
    let found = Layouts::find_all(file).unwrap().into_iter();
    found.map(|it| (it.source, it.layouts.names().count())).collect()
}

#[test]
fn f45_the_documents_that_have_layouts_are_read_and_the_others_passed_over() {
    let plugin = wrapped("config.yaml", "version: v1\nflags: {migStrategy: mixed}");
    let plugin = plugin.replace("name: mig", "name: device-plugin");
    let layouts = wrapped("config.yaml", CLEAN);
    let listed = |text: &str| format!("\n- {}", text.replace('\n', "\n  "));
    let items = listed(&plugin) + &listed(&layouts);
    let deep =
        format!("kind: CustomResourceDefinition\nspec: {}{}", "{a: ".repeat(24), "}".repeat(24));
    for file in [
        format!("{plugin}\n---\n{layouts}"),
        format!("{layouts}\n---\n{deep}\n---\nkind: ConfigMap\n---\n{plugin}"),
        format!("kind: List\nitems:{items}"),
        format!("kind: ConfigMapList\nitems:{}", items.replace("  kind: ConfigMap\n", "")),
        items,
    ] {
        assert_eq!(sources(&file), [("ConfigMap \"mig\"".into(), 2)], "{file}");
    }

    let second = layouts.replace("name: mig", "name: mig, namespace: test").replace("\"7\":", "");
    let all = format!("{CLEAN}---\n{plugin}\n---\n{layouts}\n---\n{second}");
    let expected =
        [("the document at line 1", 2), ("ConfigMap \"mig\"", 2), ("ConfigMap \"test/mig\"", 1)];
    assert_eq!(sources(&all), expected.map(|(source, configs)| (source.into(), configs)));

    let broken = format!("{plugin}\n---\n{}", layouts.replace("mig-configs", "mig-konfigs"));
    let error = Layouts::find_all(&broken).unwrap_err().to_string();
    assert!(
        error.starts_with("line 15: ConfigMap \"mig\": unknown key \"mig-konfigs\""),
        "{error}"
    );
    let error = Layouts::find_all(&format!("{plugin}\n---\n{plugin}")).unwrap_err().to_string();
    assert!(error.starts_with("no ConfigMap in the manifest has mig-configs"), "{error}");
}

/// Work that grows with the square of these lines would not end.
#[test]
fn f51_a_fault_after_300_000_blank_lines_is_found_with_its_line() {
    let blank = "\n".repeat(300_000);
    let file = format!("kind: ConfigMap\ndata:\n  config.yaml: |\n{blank}    version: v2\n");

    assert_eq!(Layouts::find_all(&file).unwrap_err().line, Some(300_004));
}

#[test]
fn one_anchor_may_serve_many_configs_but_not_blow_up() {
    let uses: String = (0..300).map(|number| format!("  c{number}: *it\n")).collect();
    let many = format!(
        "version: v1\nmig-configs:\n  a: &it [{{devices: all, mig-enabled: false}}]\n{uses}"
    );
    assert_eq!(Layouts::parse(many).unwrap().names().count(), 301);

    let doublings = (0..40).map(|level| format!("- &a{} [*a{level}, *a{level}]\n", level + 1));
    assert!(Layouts::parse(format!("- &a0 x\n{}", String::from_iter(doublings))).is_err());
    assert!(Layouts::parse("[".repeat(100_000)).is_err());
}

#[test]
fn nvidia_s_own_files_are_read_unchanged() {
    let Some(compat) = or_skip(shared("compat")) else { return };
    let read = |name| {
        let text = std::fs::read_to_string(compat.join(name)).unwrap();
        Layouts::find_all(&text).unwrap().remove(0).layouts
    };
    let applied = |layouts: &Layouts, config, rig: &Rig| {
        let plan = layouts.plan(config, rig.node()).unwrap();
        plan.gpus.iter().map(|gpu| gpu.target.instances.len()).collect::<Vec<_>>()
    };
    let eight = Rig::of(&[A100_SXM4_40GB; 8]);

    let demo = read("manifests/mig-parted-config.yaml");
    assert_eq!(applied(&demo, "half-balanced", &eight), [4, 4, 4, 4, 0, 0, 0, 0]);
    let examples = read("mig-parted/examples-config.yaml");
    assert_eq!(applied(&examples, "custom-config", &eight), [0, 0, 0, 0, 7, 3, 2, 4]);
    for name in ["mig-parted/gpu-operator-configmap.yaml", "mig-parted/systemd-config-default.yaml"]
    {
        let defaults = read(name);
        assert_eq!(applied(&defaults, "all-1g.10gb", &eight), [4; 8]);
        assert_eq!(applied(&defaults, "all-balanced", &eight), [4; 8]);
        // NVIDIA's counts are the most that fit, so they check our geometry too.
        for model in models::ALL {
            let rig = Rig::of(&[model]);
            let unfiltered =
                defaults.names().filter(|name| name.starts_with("all-") && name.ends_with("gb"));
            for refusal in unfiltered.filter_map(|name| defaults.plan(name, rig.node()).err()) {
                assert_ne!(refusal.reason(), "DoesNotFit", "{refusal}");
            }
        }
    }
}
