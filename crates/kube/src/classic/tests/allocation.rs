use serde_json::json;

use super::world::*;

#[test]
fn a_pod_costs_three_writes_in_and_three_out_in_the_safe_order() {
    let mut world = World::new();
    (0..128).for_each(|index| world.node(&format!("n{index:03}"), &[true]));
    assert!(world.run("a", "1g.10gb"));
    assert_eq!(world.get(Kind::Claim, "a")["status"]["reservedFor"][0]["uid"], "a");
    world.wait(3600);
    assert_eq!(world.log, ["patch Claim a", "patch NodeState n000", "status Claim a"]);

    world.end("a");
    world.wait(3600);
    assert_eq!(world.log[3..], ["status Claim a", "patch NodeState n000", "patch Claim a"]);
    assert!(world.ledger("n000").is_empty() && !world.is_protected("a"));
}

#[test]
fn pods_that_arrive_together_share_one_ledger_write() {
    let mut world = World::new();
    world.node("n1", &[true]);
    (0..7).for_each(|index| world.slice_pod(&format!("p{index}"), "1g.10gb", json!({})));
    world.settle();
    assert_eq!(world.ledger("n1").len(), 7);
    assert_eq!(world.log.iter().filter(|call| call.contains("NodeState")).count(), 1);
}

#[test]
fn a_delayed_claim_waits_for_the_scheduler() {
    let mut world = World::new();
    world.node("n1", &[false]);
    world.gpu_claim("gpu", json!({}));
    world.pod("p", &["gpu"], json!({}));
    world.wait(60);
    assert_eq!(world.log, [""; 0]);
}

#[test]
fn a_pods_claims_get_devices_together_or_not_at_all() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.mig_claim("a", json!({"profile": "4g.40gb"}));
    world.mig_claim("b", json!({"profile": "4g.40gb"}));
    world.pod("p", &["a", "b"], json!({}));
    world.schedule("p", &["n1"], None);
    world.settle();
    assert!(world.ledger("n1").is_empty() && !world.is_protected("a"));
    assert_eq!(world.unsuitable("p", "b").unwrap(), ["n1"]);

    world.node("n2", &[true, true]);
    world.settle();
    assert_eq!(world.ledger("n2"), ["a", "b"]);
}

#[test]
fn a_parents_gpu_serves_only_its_children_until_the_last_is_gone() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.mig_claim("child", json!({"profile": "1g.10gb", "gpuClaimName": "parent"}));
    world.gpu_claim("parent", json!({"selector": {"migEnabled": true}}));
    world.pod("p", &["child", "parent"], json!({}));
    world.schedule("p", &["n1"], None);
    world.settle();
    assert_eq!(world.log[3..], ["status Claim parent", "status Claim child"]);
    world.bind("p", "n1");
    assert!(!world.run("other", "1g.10gb"));

    world.delete(Kind::Pod, "p");
    world.put(Kind::Claim, "parent", json!({"status": {"reservedFor": null}}));
    world.settle();
    assert_eq!(world.ledger("n1"), ["child"]);

    world.put(Kind::Claim, "child", json!({"status": {"reservedFor": null}}));
    world.settle();
    assert_eq!(world.ledger("n1"), ["other"]);
}

#[test]
fn a_child_finds_a_parent_that_is_already_allocated() {
    let mut world = World::new();
    world.node("n1", &[true, true]);
    world.gpu_claim(
        "parent",
        json!({"selector": {"andExpression": [{"migEnabled": true}, {"index": 1}]}}),
    );
    world.put(Kind::Claim, "parent", json!({"spec": {"allocationMode": "Immediate"}}));
    world.settle();
    assert!(world.get(Kind::Claim, "parent")["status"]["reservedFor"].is_null());

    world.mig_claim("child", json!({"profile": "3g.40gb", "gpuClaimName": "parent"}));
    world.pod("p", &["parent", "child"], json!({}));
    world.schedule("p", &["n1"], None);
    world.settle();
    assert_eq!(world.gpus_of("child"), ["n1-1"]);

    world.end("p");
    world.settle();
    assert_eq!(world.ledger("n1"), ["parent"], "an Immediate claim keeps its devices");
}

#[test]
fn template_claims_are_found_by_the_names_of_1_27_and_of_later_versions() {
    for (claim, statuses) in [
        ("p-gpu", json!([])),
        ("p-gpu-x7k2q", json!([{"name": "gpu", "resourceClaimName": "p-gpu-x7k2q"}])),
    ] {
        let mut world = World::new();
        world.node("n1", &[false]);
        world.gpu_claim(claim, json!({}));
        let entries = json!([{"name": "gpu", "source": {"resourceClaimTemplateName": "any"}}]);
        world.put(Kind::Pod, "p", json!({"spec": {"resourceClaims": entries}, "status": {"resourceClaimStatuses": statuses}}));
        world.schedule("p", &["n1"], None);
        world.settle();
        assert_eq!(world.node_of(claim), None, "the pod does not own it");

        let owner =
            json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "p", "controller": true});
        world.put(Kind::Claim, claim, json!({"metadata": {"ownerReferences": [owner]}}));
        world.settle();
        assert_eq!(world.node_of(claim).unwrap(), "n1");
    }
}

#[test]
fn a_shared_claim_is_allocated_once_and_kept_while_a_pod_names_it() {
    let mut world = World::new();
    world.node("n1", &[false, false]);
    world.gpu_claim("shared", json!({}));
    for pod in ["p1", "p2"] {
        world.pod(pod, &["shared"], json!({}));
        world.schedule(pod, &["n1"], None);
    }
    world.settle();
    world.end("p1");
    world.settle();
    assert_eq!((world.log.len(), world.ledger("n1")), (3, vec!["shared"]));

    world.end("p2");
    world.settle();
    assert!(world.ledger("n1").is_empty());
}

#[test]
fn class_parameters_decide_whether_a_claim_is_shareable() {
    let mut world = World::new();
    world.node("n1", &[true]);
    let reference = json!({"apiGroup": "gpu.resource.nvidia.com", "name": "private"});
    world.put(Kind::Class, "gpu.nvidia.com", json!({"parametersRef": reference}));
    assert!(!world.run("a", "1g.10gb"));
    assert_eq!(world.reasons("a"), ["MissingClassParameters"]);

    world.put(Kind::ClassParameters, "private", json!({"spec": {"sharable": false}}));
    world.settle();
    assert_eq!(world.get(Kind::Claim, "a")["status"]["allocation"]["shareable"], false);
}

#[test]
fn a_pod_with_a_node_name_gets_devices_there_and_nowhere_else() {
    let mut world = World::new();
    world.node("n1", &[false]);
    world.node("n2", &[false]);
    for name in ["first", "second"] {
        world.gpu_claim(name, json!({}));
        world.pod(name, &[name], json!({"nodeName": "n2"}));
    }
    world.settle();
    assert_eq!((world.ledger("n1"), world.ledger("n2")), (vec![], vec!["first"]));
    assert!(world.last_message("second").contains("Only node n2 counts"));
}

#[test]
fn a_class_with_structured_parameters_is_left_alone() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.put(Kind::Class, "gpu.nvidia.com", json!({"structuredParameters": true}));
    assert!(!world.run("a", "1g.10gb"));
    assert_eq!(world.log, [""; 0]);
}

#[test]
fn instances_that_were_there_before_are_used_as_they_are_or_not_at_all() {
    let mut world = World::new();
    world.node("n1", &[true]);
    let instance = |start, state| json!({"profile": "3g.40gb", "placement": {"start": start, "size": 4}, "state": state});
    world.report_gpu(
        "n1",
        0,
        json!({"instances": [instance(0, "Offered"), instance(4, "Withheld")]}),
    );
    assert!(!world.run("small", "1g.10gb"));
    assert!(world.run("same", "3g.40gb"));
    assert_eq!(world.handle("same").unwrap().allocation.slices()[0].placement.start, 0);
    assert!(!world.run("another", "3g.40gb"));
}

#[test]
fn a_gpu_that_is_reported_twice_counts_once() {
    let mut world = World::new();
    world.node("n1", &[true, true]);
    world.report_gpu("n1", 1, json!({"uuid": "n1-0"}));
    assert!(world.run("a", "7g.80gb"));
    assert!(!world.run("b", "7g.80gb"));
}

#[test]
fn a_cordoned_gpu_takes_no_new_claim_and_troubles_no_running_one() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.run("running", "1g.10gb");
    let cordon =
        |uuids| json!({"metadata": {"annotations": {"gpu.resource.nvidia.com/cordoned": uuids}}});
    world.put(Kind::Node, "n1", cordon("GPU-other, n1-0"));
    assert!(!world.run("new", "1g.10gb"));
    world.report_gpu("n1", 0, json!({"unavailable": {"reason": "Cordoned"}}));
    world.wait(2);
    assert!(world.reasons("running").is_empty());

    world.report_gpu("n1", 0, json!({"unavailable": null}));
    world.put(Kind::Node, "n1", cordon(""));
    world.settle();
    assert_eq!(world.ledger("n1"), ["new", "running"]);
}
