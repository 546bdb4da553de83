use serde_json::{Value, json};

use super::world::*;
use gpu_dra_engine::{Settings, Strategy};

fn two_nodes(placement: Strategy) -> World {
    let mut world = World::with(Settings { placement, ..Settings::default() });
    world.node("n1", &[true]);
    world.node("n2", &[true]);
    world
}

fn burst(world: &mut World, spec: Value) -> [usize; 2] {
    ["a", "b", "c"].iter().for_each(|name| world.slice_pod(name, "1g.10gb", spec.clone()));
    world.settle();
    ["n1", "n2"].map(|node| world.ledger(node).len())
}

#[test]
fn pack_fills_one_gpu_and_spread_uses_both() {
    assert_eq!(burst(&mut two_nodes(Strategy::Pack), json!({})), [3, 0]);
    assert_eq!(burst(&mut two_nodes(Strategy::Spread), json!({})), [2, 1]);
}

#[test]
fn pods_that_are_steered_and_not_yet_bound_take_up_cpu_and_ports() {
    let cpu = json!({"containers": [{"resources": {"requests": {"cpu": "4"}}}]});
    assert_eq!(burst(&mut two_nodes(Strategy::Pack), cpu), [2, 1]);

    let mut world = two_nodes(Strategy::Pack);
    assert_eq!(burst(&mut world, json!({"containers": [{"ports": [{"hostPort": 80}]}]})), [1, 1]);
    assert_eq!(world.reasons("c"), ["NodeUnsuitable"]);
    world.end("b");
    world.settle();
    assert_eq!(world.node_of("c").unwrap(), "n2");
}

#[test]
fn a_node_tainted_prefer_no_schedule_is_the_last_resort() {
    let mut world = two_nodes(Strategy::Pack);
    world.put(
        Kind::Node,
        "n1",
        json!({"spec": {"taints": [{"key": "old", "effect": "PreferNoSchedule"}]}}),
    );
    assert!(world.run("a", "7g.80gb") && world.run("b", "7g.80gb"));
    assert_eq!(world.ledger("n2"), ["a"]);
}

#[test]
fn an_unlisted_node_is_picked_only_if_the_pod_and_the_class_allow_it() {
    let mut world = World::new();
    world.node("listed", &[false]);
    for (name, labels) in [
        ("n1", json!({"pool": "a"})),
        ("n2", json!({"zone": "z"})),
        ("n3", json!({"pool": "a", "zone": "z"})),
    ] {
        world.node(name, &[true]);
        world.put(Kind::Node, name, json!({"metadata": {"labels": labels}}));
    }
    let pooled = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "pool", "operator": "Exists"}]}]});
    world.put(Kind::Class, "gpu.nvidia.com", json!({"suitableNodes": pooled}));
    world.mig_claim("a", json!({"profile": "1g.10gb"}));
    world.pod("a", &["a"], json!({"nodeSelector": {"zone": "z"}}));
    world.schedule("a", &["listed"], Some("listed"));
    world.settle();
    assert_eq!(world.node_of("a").unwrap(), "n3");
}

#[test]
fn a_refused_pick_is_withdrawn_whole_children_first_and_then_negotiated() {
    let mut world = two_nodes(Strategy::Pack);
    world.gpu_claim("a-parent", json!({"selector": {"migEnabled": true}}));
    world.mig_claim("b-child", json!({"profile": "1g.10gb", "gpuClaimName": "a-parent"}));
    world.pod("p", &["a-parent", "b-child"], json!({}));
    world.schedule("p", &["n1", "n2"], None);
    world.settle();
    world.log.clear();

    let refusal = json!({"status": {"reservedFor": null, "deallocationRequested": true}});
    world.put(Kind::Claim, "a-parent", refusal);
    world.settle();
    let releases: Vec<_> =
        world.log.iter().filter(|call| call.starts_with("status Claim")).collect();
    assert_eq!(releases, ["status Claim b-child", "status Claim a-parent"]);
    assert_eq!(world.unsuitable("p", "b-child").unwrap(), ["n1"]);

    world.restart();
    world.wait(60);
    assert!(
        world.ledger("n1").is_empty() && world.ledger("n2").is_empty(),
        "the refusal outlives a restart"
    );
    world.schedule("p", &["n1", "n2"], Some("n2"));
    world.settle();
    assert_eq!(world.ledger("n2").len(), 2);
}

#[test]
fn a_pod_that_stays_unbound_gives_its_devices_back() {
    let mut world = two_nodes(Strategy::Pack);
    world.slice_pod("a", "7g.80gb", json!({}));
    world.wait(29);
    assert_eq!(world.ledger("n1"), ["a"]);
    world.wait(2);
    assert!(world.ledger("n1").is_empty());
    assert_eq!(world.reasons("a"), ["PlacementTimedOut"]);
}

#[test]
fn a_second_try_on_the_same_node_gets_twice_the_time() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.slice_pod("a", "7g.80gb", json!({}));
    world.schedule("a", &["n1"], Some("n1"));
    for (seconds, held) in [(29, true), (2, false), (28, false), (2, true), (58, true), (2, false)]
    {
        world.wait(seconds);
        assert_eq!(world.node_of("a").is_some(), held, "at {:?}", world.now);
    }
    assert_eq!(world.reasons("a"), ["PlacementTimedOut"; 2]);
}

#[test]
fn nothing_is_withdrawn_from_a_pod_that_is_bound_behind_a_stale_cache() {
    let mut world = two_nodes(Strategy::Pack);
    world.slice_pod("a", "7g.80gb", json!({}));
    world.settle();
    world.put_unseen(Kind::Pod, "a", json!({"spec": {"nodeName": "n1"}}));
    world.wait(120);
    assert_eq!(world.log[3..], ["get Pod a"]);
}

#[test]
fn a_bind_that_lands_after_the_devices_have_moved_brings_them_back() {
    let mut world = two_nodes(Strategy::Pack);
    world.slice_pod("a", "7g.80gb", json!({}));
    world.wait(31);
    world.schedule("a", &["n1", "n2"], Some("n2"));
    world.settle();
    assert_eq!(world.node_of("a").unwrap(), "n2");
    world.bind("a", "n1");
    world.wait(60);
    assert_eq!((world.node_of("a").unwrap().as_str(), world.ledger("n2").len()), ("n1", 0));
}

#[test]
fn the_timeout_waits_for_a_scheduler_that_is_working_through_earlier_pods() {
    let mut world = two_nodes(Strategy::Pack);
    burst(&mut world, json!({}));
    for name in ["a", "b", "c"] {
        world.wait(25);
        world.bind(name, "n1");
    }
    world.settle();
    assert_eq!(world.ledger("n1").len(), 3);
}

#[test]
fn a_fault_moves_an_unbound_pod_and_is_told_to_a_running_one() {
    let mut world = two_nodes(Strategy::Pack);
    world.run("running", "1g.10gb");
    world.slice_pod("unbound", "1g.10gb", json!({}));
    world.settle();
    world.report_gpu("n1", 0, json!({"unavailable": {"reason": "Xid", "message": "XID 48"}}));
    world.wait(1);
    assert_eq!((world.ledger("n1"), world.ledger("n2")), (vec!["running"], vec!["unbound"]));
    assert_eq!(world.reasons("running"), ["DeviceUnhealthy"]);
}

#[test]
fn a_device_that_cannot_be_made_sends_its_pod_elsewhere() {
    let mut world = two_nodes(Strategy::Pack);
    world.slice_pod("a", "1g.10gb", json!({}));
    world.settle();
    world.put(
        Kind::NodeState,
        "n1",
        json!({"status": {"failedClaims": {"a": {"reason": "CreateFailed"}}}}),
    );
    world.wait(1);
    assert_eq!(
        (world.node_of("a").unwrap().as_str(), world.reasons("a")),
        ("n2", vec!["PrepareFailed"])
    );
}

#[test]
fn a_stale_selection_is_no_way_round_the_timeout() {
    let mut world = two_nodes(Strategy::Pack);
    world.slice_pod("a", "7g.80gb", json!({}));
    world.schedule("a", &["n1", "n2"], Some("n2"));
    world.wait(31);
    assert_eq!(world.ledger("n2"), ["a"]);
    world.wait(60);
    assert!(world.ledger("n2").is_empty());
}

#[test]
fn a_claim_that_fails_on_two_nodes_gets_to_the_third() {
    let mut world = two_nodes(Strategy::Pack);
    world.node("n3", &[true]);
    world.slice_pod("a", "1g.10gb", json!({}));
    for node in ["n1", "n2"] {
        world.settle();
        let failed = |claims| json!({"status": {"failedClaims": claims}});
        world.put(Kind::NodeState, node, failed(json!({"a": {"reason": "Unsupported"}})));
        world.wait(1);
        world.put(Kind::NodeState, node, failed(Value::Null));
    }
    assert_eq!(world.node_of("a").unwrap(), "n3");
}
