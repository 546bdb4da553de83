//! Controller mode: pods that only the scheduler can judge.

use super::allocation::results;
use super::world::*;

const HAS_A_NODE: &str =
    "0/3 nodes are available: 1 cannot allocate all claims, 2 node(s) didn't match.";

fn cluster(zones: [&str; 3]) -> World {
    let mut world = World::in_controller_mode(&[true]);
    for (name, zone) in ["n1", "n2", "n3"].into_iter().zip(zones) {
        world.node(name, &[true]);
        world.put(Kind::Node, name, json!({"metadata": {"labels": {"zone": zone}}}));
    }
    world
}

fn add_pod(world: &mut World, name: &str, pod: Value) {
    world.new_pod(name, exactly(&[slice("1g.10gb")]));
    world.put(Kind::Pod, name, pod);
    world.settle();
}

fn by_zone(kind: &str) -> Value {
    json!({"spec": {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]}}}})
}

fn node_of(world: &mut World, claim: &str) -> Option<String> {
    world.settle();
    Some(results(world, claim).first()?[3..5].into())
}

/// As the scheduler's PostFilter does.
fn clear(world: &mut World, claim: &str) {
    world.put(Kind::Claim, claim, json!({"status": {"allocation": null, "reservedFor": null}}));
}

#[test]
fn nothing_is_held_while_a_gate_or_the_scheduler_rules_every_node_out() {
    let mut world = cluster(["a", "a", "b"]);
    add_pod(&mut world, "gated", json!({"spec": {"schedulingGates": [{"name": "queue"}]}}));
    add_pod(&mut world, "p", by_zone("podAffinity"));
    world.turn_down_saying("p", "3 node(s) didn't match pod affinity rules.");
    world.wait(30.0);
    assert_eq!([node_of(&mut world, "gated"), node_of(&mut world, "p")], [None, None]);
    assert_eq!(
        [world.reasons("gated"), world.reasons("p")],
        [["SchedulingGated"], ["NotScheduled"]]
    );

    world.turn_down_saying("p", HAS_A_NODE);
    assert!(node_of(&mut world, "p").is_some());
    world.turn_down_saying("p", "3 node(s) didn't match pod affinity rules.");
    assert_eq!(node_of(&mut world, "p"), None);
}

#[test]
fn another_zone_is_tried_first_and_between_rounds_the_pod_holds_nothing() {
    let mut world = cluster(["a", "a", "b"]);
    add_pod(&mut world, "p", by_zone("podAffinity"));
    world.turn_down_saying("p", HAS_A_NODE);
    let mut tried = Vec::new();
    while let Some(node) = node_of(&mut world, "p") {
        tried.push(node);
        clear(&mut world, "p");
        world.turn_down_saying(
            "p",
            "1 resourceclaim not available on the node, 2 node(s) didn't match.",
        );
    }
    assert_eq!(tried, ["n1", "n3", "n2"]);
    assert_eq!(world.reasons("p"), ["NotScheduled"]);

    world.wait(6.0);
    assert!(node_of(&mut world, "p").is_some());
}

#[test]
fn replicas_that_avoid_each_other_are_first_tried_apart() {
    let mut world = cluster(["a", "b", "c"]);
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "r", "uid": "r", "controller": true});
    let nodes = ["p1", "p2", "p3"].map(|name| {
        add_pod(
            &mut world,
            name,
            with(by_zone("podAntiAffinity"), json!({"metadata": {"ownerReferences": [owner]}})),
        );
        world.turn_down_saying(name, HAS_A_NODE);
        node_of(&mut world, name).unwrap()
    });
    assert_eq!(nodes, ["n1", "n2", "n3"]);
}

#[test]
fn a_pod_that_can_preempt_for_cpu_gets_its_devices_where_it_is_nominated() {
    let mut world = World::in_controller_mode(&[true]);
    let cpu = json!([{"resources": {"requests": {"cpu": "8"}}}]);
    world.put(Kind::Pod, "batch", json!({"spec": {"nodeName": "n1", "containers": cpu}}));
    add_pod(&mut world, "equal", json!({"spec": {"containers": cpu}}));
    add_pod(
        &mut world,
        "polite",
        json!({"spec": {"containers": cpu, "priority": 9, "preemptionPolicy": "Never"}}),
    );
    add_pod(&mut world, "urgent", json!({"spec": {"containers": cpu, "priority": 5}}));
    assert_eq!(
        ["equal", "polite", "urgent"].map(|it| node_of(&mut world, it).is_some()),
        [false, false, true]
    );

    clear(&mut world, "urgent");
    world.put(Kind::Pod, "urgent", json!({"status": {"nominatedNodeName": "n1"}}));
    world.calls_in(1.0);
    assert!(!world.calls_in(300.0).contains(&"patch urgent".into()));
    let annotations = world.get(Kind::NodeState, "n1")["metadata"]["annotations"].to_string();
    assert!(annotations.contains("urgent"), "its slice is not set aside: {annotations}");

    for other in ["equal", "polite", "batch"] {
        world.delete(Kind::Pod, other);
    }
    assert_eq!(node_of(&mut world, "urgent").unwrap(), "n1");
}

#[test]
fn a_pod_with_volumes_gives_its_devices_back_once_the_scheduler_has_had_time_for_those() {
    let mut world = cluster(["a", "b", "c"]);
    add_pod(&mut world, "p", json!({"spec": {"volumes": [{"persistentVolumeClaim": {}}]}}));
    world.turn_down_saying("p", HAS_A_NODE);
    world.wait(620.0);
    assert_eq!(node_of(&mut world, "p").unwrap(), "n1");
    world.wait(20.0);
    assert_eq!(node_of(&mut world, "p").unwrap(), "n2");
}

#[test]
fn a_shared_claim_moves_on_from_a_pod_that_cannot_run() {
    let mut world = cluster(["a", "b", "c"]);
    add_pod(&mut world, "p", json!({"spec": {"nodeSelector": {"zone": "a"}}}));
    let entries = json!([{"name": "c", "resourceClaimName": "p"}]);
    world.put(
        Kind::Pod,
        "q",
        json!({"spec": {"resourceClaims": entries, "nodeSelector": {"zone": "b"}}}),
    );
    assert_eq!(node_of(&mut world, "p").unwrap(), "n1");
    world.wait(31.0);
    assert_eq!(node_of(&mut world, "p").unwrap(), "n2");
}

#[test]
fn a_pod_that_was_bound_to_its_earlier_node_gets_its_devices_there() {
    let mut world = cluster(["a", "b", "c"]);
    add_pod(&mut world, "p", json!({}));
    assert_eq!(node_of(&mut world, "p").unwrap(), "n1");
    world.wait(31.0);
    assert_eq!(node_of(&mut world, "p"), None, "the scheduler has said nothing");
    world.turn_down_saying("p", HAS_A_NODE);
    assert_eq!(
        (node_of(&mut world, "p").unwrap(), world.reasons("p")),
        ("n2".into(), vec!["PlacementTimedOut"])
    );

    world.bind("p");
    assert_eq!(node_of(&mut world, "p").unwrap(), "n1");
}
