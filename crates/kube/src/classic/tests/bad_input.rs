use std::time::Duration;

use serde_json::json;

use super::world::*;

#[test]
fn each_bad_claim_is_told_once_holds_nothing_and_stops_nobody() {
    let mut world = World::new();
    world.node("n1", &[true, false]);
    world.mig_claim("profile", json!({"profile": "1g.5gb"}));
    world.claim("missing", "GpuClaimParameters");
    world.claim("kind", "Banana");
    world.put(Kind::ComputeParameters, "compute", json!({}));
    world.claim("compute", "ComputeInstanceClaimParameters");
    world.gpu_claim("zero", json!({"count": 0}));
    world.gpu_claim("million", json!({"count": 1_000_000}));
    world.gpu_claim("selector", json!({"selector": {"productName": "h200"}}));
    world.mig_claim(
        "sharing",
        json!({"profile": "1g.10gb", "sharing": {"timeSlicingConfig": {"timeSlice": "Long"}}}),
    );
    world.mig_claim("orphan", json!({"profile": "1g.10gb", "gpuClaimName": "nothing"}));
    world.mig_claim("itself", json!({"profile": "1g.10gb", "gpuClaimName": "itself"}));
    let expected = [
        ("profile", "UnknownProfile"),
        ("missing", "MissingParameters"),
        ("kind", "InvalidParameters"),
        ("compute", "InvalidParameters"),
        ("zero", "InvalidParameters"),
        ("million", "LimitExceeded"),
        ("selector", "SelectorMatchesNothing"),
        ("sharing", "UnsupportedParameters"),
        ("orphan", "MissingGpuClaim"),
        ("itself", "MissingGpuClaim"),
    ];
    for (name, _) in expected {
        world.pod(name, &[name], json!({}));
        world.schedule(name, &["n1"], Some("n1"));
    }
    assert!(world.run("good", "7g.80gb"));
    world.wait(600);
    for (name, reason) in expected {
        assert_eq!(world.reasons(name), [reason], "{name}: {}", world.last_message(name));
        assert!(!world.is_protected(name));
    }
    assert_eq!(world.ledger("n1"), ["good"]);
}

#[test]
fn a_wrong_parent_name_is_answered_with_the_right_ones() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.gpu_claim("card", json!({"selector": {"migEnabled": true}}));
    world.mig_claim("slice", json!({"profile": "1g.10gb", "gpuClaimName": "gpu"}));
    world.pod("p", &["card", "slice"], json!({}));
    world.schedule("p", &["n1"], None);
    world.settle();
    assert_eq!(
        world.last_message("p"),
        "claim \"slice\": gpuClaimName \"gpu\" matches no claim of the pod; use one of the pod's GPU \
         claims (card) or remove gpuClaimName"
    );

    world.put(Kind::MigParameters, "slice", json!({"spec": {"gpuClaimName": "card"}}));
    world.settle();
    assert_eq!(world.ledger("n1"), ["card", "slice"]);
}

#[test]
fn a_claim_cannot_name_another_pods_parent() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.gpu_claim("theirs", json!({"selector": {"migEnabled": true}}));
    world.pod("owner", &["theirs"], json!({"nodeName": "n1"}));
    world.mig_claim("slice", json!({"profile": "1g.10gb", "gpuClaimName": "theirs"}));
    world.pod("p", &["slice"], json!({"nodeName": "n1"}));
    world.settle();
    assert_eq!((world.ledger("n1"), world.reasons("p")), (vec!["theirs"], vec!["MissingGpuClaim"]));
}

#[test]
fn parameters_in_another_namespace_do_not_count() {
    let mut world = World::new();
    world.node("n1", &[false]);
    world.put(Kind::GpuParameters, "a", json!({"metadata": {"namespace": "other"}}));
    world.claim("a", "GpuClaimParameters");
    world.pod("a", &["a"], json!({"nodeName": "n1"}));
    world.settle();
    assert_eq!(world.reasons("a"), ["MissingParameters"]);
}

#[test]
fn an_immediate_claim_without_a_pod_gets_the_event_itself() {
    let mut world = World::new();
    world.gpu_claim("a", json!({}));
    world.put(Kind::Claim, "a", json!({"spec": {"allocationMode": "Immediate"}}));
    world.settle();
    assert_eq!((world.log[0].as_str(), world.reasons("a")), ("warn Claim a", vec!["NoAgent"]));
}

#[test]
fn a_node_that_is_not_ready_says_why_and_is_used_once_it_is() {
    let mut world = World::new();
    world.node("n1", &[true]);
    let broken = json!([{"type": "Ready", "status": "False", "message": "no libnvidia-ml.so.1"}]);
    world.put(Kind::NodeState, "n1", json!({"status": {"conditions": broken}}));
    assert!(!world.run("a", "1g.10gb"));
    assert!(world.last_message("a").ends_with("The agent on n1 says: no libnvidia-ml.so.1"));

    world.node("n1", &[true]);
    world.settle();
    assert_eq!(world.ledger("n1"), ["a"]);
}

#[test]
fn an_event_is_renewed_before_the_api_server_drops_it() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.run("a", "1g.5gb");
    world.wait(44 * 60);
    assert_eq!(world.reasons("a").len(), 1);
    world.wait(15 * 60);
    assert_eq!(world.reasons("a").len(), 2);
}

#[test]
fn a_throttled_call_waits_as_long_as_it_is_told() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.slice_pod("a", "1g.10gb", json!({}));
    let call = world.decide().remove(0);
    let throttled = Reply::Failed { retry_after: Some(Duration::from_secs(7)) };
    world.allocator.completed(&call.target, throttled, world.now);
    world.wait(6);
    assert_eq!(world.log, [""; 0]);
    world.wait(1);
    assert_eq!(world.ledger("n1"), ["a"]);
}

#[test]
fn a_claim_that_may_not_be_written_leaves_its_devices_to_others() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.slice_pod("denied", "7g.80gb", json!({}));
    let call = world.decide().remove(0);
    world.allocator.completed(&call.target, Reply::Refused("a webhook says no".into()), world.now);
    assert!(world.run("next", "7g.80gb"));
    assert_eq!(world.reasons("denied"), ["WriteRefused"]);
}

#[test]
fn a_write_that_keeps_failing_is_told_and_frees_its_devices() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.slice_pod("failing", "7g.80gb", json!({}));
    for _ in 0..7 {
        world.now += Duration::from_secs(4);
        let call = world.decide().remove(0);
        world.allocator.completed(&call.target, Reply::Failed { retry_after: None }, world.now);
    }
    assert!(world.run("next", "7g.80gb"));
    assert_eq!(world.reasons("failing"), ["WriteRefused"]);
}
