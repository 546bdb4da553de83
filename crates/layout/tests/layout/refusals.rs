use gpu_dra_layout::Layouts;
use nvml_sim::models::{A30, A100_PCIE_40GB as A100, T4};

use crate::rig::{Rig, config, on_all};

#[test]
fn a_refusal_names_the_config_the_gpu_and_the_cause() {
    let rig = Rig::of(&[A100, A100, A30, T4]);
    let second = |devices: &str| {
        config(&format!("{{devices: [1], mig-enabled: true, mig-devices: {{{devices}}}}}"))
    };
    let files = [
        on_all("1g.6gb: 1"),
        on_all("1g.5gb: 1"),
        second("4g.20gb: 2"),
        second("1g.10gb: 5"),
        second("1g.5gb: 4294967295"),
        second("3g.20gb: 2, 1g.5gb+me: 1"),
        second("1g.5gb+me: 2"),
        second("3c.4g.20gb: 1"),
        config("{devices: [3], mig-enabled: true, mig-devices: {}}"),
        config("{devices: [4], mig-enabled: false}"),
        config("{device-filter: '0x20B010DE:0x134F10DE', devices: [0], mig-enabled: false}"),
        Layouts::parse(
            "{version: v1, mig-configs: {a: &it [{devices: all, mig-enabled: no}], b: *it}}",
        )
        .unwrap(),
    ];

    let refusals = files.map(|file| rig.plan(&file).unwrap_err());

    insta::assert_snapshot!(refusals.map(|it| format!("{}: {it}", it.reason())).join("\n"));
}

#[test]
fn a_node_without_gpus_is_refused() {
    let refusal = Rig::of(&[]).plan(&on_all("")).unwrap_err();
    assert!(refusal.to_string().contains("reports no GPU"), "{refusal}");
}

#[test]
fn a_fault_in_the_file_is_named_with_its_line() {
    let entry = |lines: &str| {
        format!("version: v1\nmig-configs:\n  small:\n    - devices: all\n      {lines}\n")
    };
    let devices =
        |lines: &str| entry(&format!("mig-enabled: true\n      mig-devices:\n        {lines}"));
    let wrapped = |text: &str| {
        format!("kind: ConfigMap\ndata:\n  config.yaml: |\n    {}", text.replace('\n', "\n    "))
    };
    let misspelt = entry("mig-enable: false");
    let files = [
        String::new(),
        "- a list".into(),
        "version: v2\nmig-configs: {}".into(),
        "mig-configs: {}".into(),
        "version: v1\nmig-config: {}".into(),
        "version: v1\nmig-configs:\n  small:\n    devices: all".into(),
        "version: v1\nmig-configs:\n\tsmall: []".into(),
        "version: v1\nmig-configs:\n  small: *nowhere".into(),
        misspelt.clone(),
        wrapped(&misspelt),
        wrapped(&format!("\n\n{misspelt}")),
        format!("kind: ConfigMap\ndata:\n  config.yaml: {misspelt:?}"),
        "kind: ConfigMap\ndata: {a: x, b: y}".into(),
        "kind: ConfigMap\ndate: {}".into(),
        "kind: Configmap\n---\napiVersion: v1".into(),
        entry("mig-enabled: false") + "---\nversion: v1",
        entry("mig-enabled: maybe"),
        entry("mig-enabled: true"),
        entry("mig-enabled: false\n      mig-enabled: true"),
        entry("mig-enabled: false\n      mig-devices: {1g.5gb: 1}"),
        entry("mig-enabled: false\n      device-filter: [0x20B0]"),
        entry("mig-enabled: false").replace(": all", ": 0-3"),
        entry("mig-enabled: false").replace("devices: all", "devices: [0, -1]"),
        entry("\"mig-enabled\\e[2J\": false"),
        devices("1g5gb: 1"),
        devices("4c.3g.20gb: 1"),
        devices("1g.5gb: 1.5"),
        devices("1g.5gb: 1\n        1G.5GB: 2"),
        devices("\"1g.5gb: 1"),
    ];

    let errors = files.map(|file| Layouts::find_all(&file).unwrap_err().to_string());

    insta::assert_snapshot!(errors.join("\n"));
}
