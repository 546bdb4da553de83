use gpu_dra_crds::NodeAllocationState;
use gpu_dra_layout::Layouts;
use serde_json::json;

use super::{Verdicts, free};
use crate::output::Style;

const NODE: &str = r#"
metadata: {name: n1, namespace: gpu-dra}
status:
  conditions: [{type: Ready, status: "True"}]
  preparedClaims:
    u1:
      claimInfo: {namespace: ml, name: serve, uid: u1}
      mig: {devices: [{parentUUID: GPU-a, profile: 1g.6gb, placement: {start: 0, size: 1}}]}
  allocatableDevices:
  - gpu:
      <<: &a30 {productName: A30, memoryBytes: 1, brand: "", architecture: "", cudaComputeCapability: "", driverVersion: "", cudaDriverVersion: ""}
      index: 0
      uuid: GPU-a
      migEnabled: true
      instances: [{profile: 1g.6gb, placement: {start: 0, size: 1}, state: Claimed, claimUID: u1, claim: ml/serve, uuid: MIG-x}]
  - gpu: {<<: *a30, index: 1, uuid: GPU-b, migEnabled: false}
  - mig: {profile: 1g.6gb, parentProductName: A30, placements: [{start: 0, size: 1}, {start: 1, size: 1}]}
  - mig: {profile: 2g.12gb, parentProductName: A30, placements: [{start: 0, size: 2}, {start: 2, size: 2}]}
  - mig: {profile: 4g.24gb, parentProductName: A30, placements: [{start: 0, size: 4}]}
"#;

const FILE: &str = r#"
version: v1
mig-configs:
  half: [{devices: all, mig-enabled: true, mig-devices: {1c.2g.12gb: 2}}]
  same: [{devices: [1], mig-enabled: false}]
  whole: [{devices: [0], mig-enabled: true, mig-devices: {4g.24gb: 1}}]
  "\e[2J": [{devices: all, mig-enabled: true, mig-devices: {2g.12gb: 3}}]
"#;

fn check(config: Option<&str>, nodes: &[&str]) -> Verdicts {
    let state = |name: &&str| serde_saphyr::from_str(&NODE.replace("n1", name)).unwrap();
    let states: Vec<NodeAllocationState> = nodes.iter().map(state).collect();
    Verdicts::of(&Layouts::find_all(FILE).unwrap(), config, &states)
}

#[test]
fn one_config_is_drawn_as_it_will_be_beside_the_claims_that_stay() {
    let expected = r#"n1: config "half" changes GPUs 0, 1
  GPU 0  A30  [a|.|b b]
    a  1g.6gb   ml/serve
    b  2g.12gb  not made yet, divided into 1c.2g.12gb, 1c.2g.12gb
  GPU 1  A30  [. .|a a]
    a  2g.12gb  not made yet, divided into 1c.2g.12gb, 1c.2g.12gb
"#;
    let verdicts = check(Some("half"), &["n1"]);
    assert_eq!(verdicts.text(Style::default()), expected);
    assert!(verdicts.all_accept());
    assert!(verdicts.text(Style { wide: true, colour: false }).contains("  GPU 1: turn MIG on\n"));
}

#[test]
fn a_claim_in_the_way_is_named_and_left_out_of_the_picture() {
    let expected = r#"n1: config "whole" changes GPU 0; GPU 0 waits for claim ml/serve on 1g.6gb at slice 0
  GPU 0  A30  [a a a a]
    a  4g.24gb  not made yet
  GPU 1  A30  free
"#;
    assert_eq!(check(Some("whole"), &["n1"]).text(Style::default()), expected);
}

#[test]
fn without_a_config_each_has_a_line_for_the_nodes_that_agree() {
    let expected = r#"n1, n2   refused: config "\u{1b}[2J", GPUs 0, 1: 3 x 2g.12gb needs 6 compute slices, and A30 has 4; ask for less
n1, n2   config "half" changes GPUs 0, 1
n1, n2   config "same" is already applied
n1, n2   config "whole" changes GPU 0; GPU 0 waits for claim ml/serve on 1g.6gb at slice 0
"#;
    let verdicts = check(None, &["n1", "n2"]);
    assert_eq!(verdicts.text(Style::default()), expected);
    assert!(!verdicts.all_accept());
}

#[test]
fn the_data_form_has_a_version_and_fixed_words() {
    let verdict = json!({
        "config": "same", "node": "n1", "outcome": "Applied", "reason": null,
        "message": "config \"same\" is already applied",
        "gpus": [{"index": 1, "uuid": "GPU-b", "migEnabled": false, "instances": [], "steps": [], "waits": []}],
    });
    assert_eq!(json!(check(Some("same"), &["n1"])), json!({"version": 1, "verdicts": [verdict]}));
    assert_eq!(json!(check(Some("other"), &["n1"]))["verdicts"][0]["reason"], "NoSuchConfig");
}

fn node(from: &str, to: &str) -> [NodeAllocationState; 1] {
    assert!(NODE.contains(from), "{from}");
    [serde_saphyr::from_str(&NODE.replace(from, to)).unwrap()]
}

#[test]
fn f41_a_cordoned_gpu_that_would_change_is_pointed_out() {
    let found = Layouts::find_all(FILE).unwrap();
    for marks in [
        "cordoned: true, unavailable: {reason: Cordoned}",
        "cordoned: true, unavailable: {reason: Xid, message: XID 48}",
        "unavailable: {reason: Cordoned}",
    ] {
        let states = node("uuid: GPU-b,", &format!("uuid: GPU-b, {marks},"));
        let verdict =
            |config| json!(Verdicts::of(&found, Some(config), &states))["verdicts"][0].take();
        let says =
            |config| verdict(config)["message"].as_str().unwrap().contains("GPU 1 is cordoned");

        assert_eq!(["half", "same", "whole"].map(says), [true, false, false], "{marks}");
        let gpus = &verdict("half")["gpus"];
        assert_eq!((gpus[0].get("cordoned"), &gpus[1]["cordoned"]), (None, &json!(true)));
    }
}

#[test]
fn f42_only_what_no_layout_needs_any_more_is_freed() {
    let outcome = |marks: &str, is_labelled| {
        let states = node("uuid: MIG-x", &format!("uuid: MIG-x, {marks}"));
        free::outcome("n1", is_labelled, &states).map_err(|error| error.to_string())
    };
    let freed = "the agent of n1 will destroy 1 instance of a layout; these claims keep theirs until they end: ml/serve";

    assert_eq!(outcome("", false), Ok(None));
    assert_eq!(outcome("layout: half", false), Ok(Some(freed.into())));
    assert_eq!(outcome("layout: half, leftOver: true", true), Ok(Some(freed.into())));
    assert!(
        outcome("layout: half", true).unwrap_err().contains("label node n1 nvidia.com/mig.config-")
    );
}

#[test]
fn f45_layouts_from_several_config_maps_are_told_apart() {
    let map = |name: &str, config: &str| {
        let text = format!(
            "version: v1\nmig-configs: {{{config}: [{{devices: [1], mig-enabled: false}}]}}"
        );
        json!({"kind": "ConfigMap", "metadata": {"name": name}, "data": {"config.yaml": text}})
    };
    let found =
        Layouts::find_all(&json!([map("a", "x"), map("b", "x"), map("c", "y")]).to_string())
            .unwrap();
    let check = |config| Verdicts::of(&found, config, &node("n1", "n1"));

    let expected = r#"n1   ConfigMap "a": config "x" is already applied
n1   ConfigMap "b": config "x" is already applied
"#;
    assert_eq!(check(Some("x")).text(Style::default()), expected);
    assert_eq!(json!(check(None))["verdicts"][2]["source"], "ConfigMap \"c\"");
    assert!(check(Some("y")).all_accept() && !check(Some("z")).all_accept());
}

#[test]
fn f51_what_is_said_of_15_000_configs_is_in_proportion_to_them() {
    let configs =
        (0..15_000).map(|it| format!("  c{it}: [{{devices: [1], mig-enabled: false}}]\n"));
    let long = format!("  ? {}\n  : [{{devices: [1], mig-enabled: false}}]\n", "x".repeat(70_000));
    let file = format!("version: v1\nmig-configs:\n{long}{}", String::from_iter(configs));
    let found = Layouts::find_all(&file).unwrap();
    let text = |config| Verdicts::of(&found, config, &node("n1", "n1")).text(Style::default());

    let all = text(None);
    assert_eq!(all.lines().count(), 15_001);
    assert!(all.len() < 2 * file.len(), "{}", all.len());
    assert!(text(Some("other")).ends_with(" and 14937 more\n"));
}
