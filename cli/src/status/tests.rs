use gpu_dra_crds::NodeAllocationState;
use serde_json::{Value, json};

use super::report::Report;
use super::text::draw;
use crate::output::Style;

const BUSY_NODE: &str = r#"
metadata: {name: n1, namespace: gpu-dra}
spec:
  allocatedClaims:
    u1: {claimInfo: {namespace: ml, name: train, uid: u1}, gpu: {devices: [{uuid: GPU-a}]}}
    u2:
      claimInfo: {namespace: ml, name: serve, uid: u2}
      mig: {devices: [{parentUUID: GPU-b, profile: 2g.10gb, placement: {start: 0, size: 2}}]}
    u3:
      claimInfo: {namespace: web, name: new, uid: u3}
      mig: {devices: [{parentUUID: GPU-b, profile: 1g.5gb, placement: {start: 2, size: 1}}]}
status:
  conditions: [{type: Ready, status: "True"}]
  allocatableDevices:
  - gpu:
      <<: &any {memoryBytes: 1, brand: "", architecture: "", cudaComputeCapability: "", driverVersion: "", cudaDriverVersion: ""}
      index: 1
      uuid: GPU-b
      productName: A100
      migEnabled: true
      instances:
      - {profile: 2g.10gb, placement: {start: 0, size: 2}, state: Claimed, claimUID: u2, uuid: MIG-x}
      - {profile: 1g.5gb, placement: {start: 5, size: 1}, state: Releasing, claimUID: u0, message: in use}
      - {profile: 1g.5gb, placement: {start: 6, size: 1}, state: Offered}
  - gpu: {<<: *any, index: 0, uuid: GPU-a, productName: Tesla T4, migEnabled: false}
  - gpu: {<<: *any, index: 2, uuid: GPU-c, productName: A100, migEnabled: false, unavailable: {reason: Xid, message: XID 48}}
  - mig: {profile: 7g.40gb, parentProductName: A100, placements: [{start: 0, size: 8}]}
"#;

fn report(yaml: &str) -> Report {
    Report::of([serde_saphyr::from_str::<NodeAllocationState>(yaml).unwrap()])
}

#[test]
fn each_gpu_is_a_row_of_slices_with_their_owners() {
    let expected = "\
n1: ready
  GPU 0  Tesla T4  held whole by ml/train
  GPU 1  A100      [a a|b|. .|c|d|.]
    a  2g.10gb  ml/serve
    b  1g.5gb   web/new, not made yet
    c  1g.5gb   claim u0, being released, in use
    d  1g.5gb   not made by gpu-dra, offered as it is
  GPU 2  A100      unused
    unavailable: XID 48
";
    assert_eq!(draw(&report(BUSY_NODE), Style::default()), expected);
    assert!(
        draw(&report(BUSY_NODE), Style { colour: true, wide: false }).contains("\x1b[32ma\x1b[0m")
    );
}

#[test]
fn the_json_form_is_as_released() {
    let node = &json!(report(BUSY_NODE))["nodes"][0];
    let first = json!({
        "profile": "2g.10gb", "placement": {"start": 0, "size": 2}, "state": "Claimed", "uuid": "MIG-x", "message": null,
        "claim": {"namespace": "ml", "name": "serve", "uid": "u2"},
    });
    assert_eq!(node["gpus"][1]["slices"][0], first);
    assert_eq!(node["gpus"][1]["slices"][1]["state"], "Pending");
    let fields = |value: &Value| {
        let mut names: Vec<_> = value.as_object().unwrap().keys().cloned().collect();
        names.sort();
        names.join(" ")
    };
    assert_eq!(fields(node), "gpus message name namespace ready reason");
    assert_eq!(
        fields(&node["gpus"][0]),
        "claim index memorySlices migEnabled productName slices unavailable uuid"
    );
}

#[test]
fn claims_stay_visible_on_a_node_that_reports_no_gpus() {
    let (ledger_only, _) = BUSY_NODE.split_once("status:").unwrap();
    let text = draw(&report(ledger_only), Style::default());
    assert!(text.starts_with("n1: not ready: its agent has not reported\n  GPU-a (not reported)  held whole by ml/train\n"));
    assert!(text.contains("ml/serve"), "{text}");
}

#[test]
fn names_stay_text_and_wild_numbers_stay_small() {
    let wild = BUSY_NODE
        .replace("name: train", r#"name: "a\e[2J\nn2: ready""#)
        .replace("size: 8", "size: 2147483647");
    let text = draw(&report(&wild), Style::default());
    assert!(text.contains(r"ml/a\u{1b}[2J\nn2: ready"), "{text}");
    assert!(text.lines().all(|line| line.len() < 100), "{text}");
}

#[test]
fn nodes_are_in_the_order_of_their_numbers() {
    let sorted = ["2x", "a", "n1", "n1-9", "n1-10", "n02", "n2", "n10", "n99999999999999999999999"];
    let state = |name| serde_json::from_value(json!({"metadata": {"name": name}})).unwrap();
    let nodes = Report::of(sorted.iter().rev().map(state)).nodes;
    assert_eq!(Vec::from_iter(nodes.iter().map(|node| &*node.name)), sorted);
}

#[test]
fn wide_output_adds_the_uuids() {
    let text = draw(&report(BUSY_NODE), Style { wide: true, colour: false });
    assert!(text.contains("|.]  (GPU-b)\n    a  2g.10gb  ml/serve  (MIG-x)\n"), "{text}");
}

#[test]
fn a_namespace_keeps_the_gpus_that_it_has_claims_on_and_the_drivers_keeps_all() {
    let gpus_of = |namespace| {
        let mut report = report(BUSY_NODE);
        report.keep_namespace(namespace);
        report
            .nodes
            .into_iter()
            .flat_map(|node| node.gpus)
            .map(|gpu| gpu.uuid)
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        ["web", "ml", "other", "gpu-dra"].map(gpus_of),
        ["GPU-b", "GPU-a GPU-b", "", "GPU-a GPU-b GPU-c"]
    );
}

#[test]
fn reserved_slices_and_compute_instances_are_drawn() {
    let part = "    u4:
      claimInfo: {namespace: ml, name: half, uid: u4}
      compute: {devices: [{parentUUID: GPU-b, profile: 1c.2g.10gb, slice: {start: 0, size: 2}, placement: {start: 1, size: 1}}]}
status:";
    let made = "uuid: MIG-x, computeInstances: [{profile: 1c.2g.10gb, placement: {start: 0, size: 1}, uuid: MIG-y}]";
    let yaml = BUSY_NODE
        .replace("status:\n  conditions", &format!("{part}\n  conditions"))
        .replace("uuid: MIG-x", made)
        .replace("      instances:", "      reserved: [{start: 4, size: 2}]\n      instances:");
    let expected = "\
[a a|b|. -|c|d|.]
    a  2g.10gb  ml/serve
         1c.2g.10gb  unclaimed
         1c.2g.10gb  ml/half
    b  ";
    let text = draw(&report(&yaml), Style::default());
    assert!(text.contains(expected) && text.contains("\n    -  reserved for a layout\n"), "{text}");
}
