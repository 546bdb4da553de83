use serde_json::{Value, json};

use super::preemption::{preempting, priority};
use super::world::*;

fn quota(world: &mut World, name: &str, mut spec: Value) {
    spec.as_object_mut().unwrap().entry("namespaces").or_insert(json!([name]));
    let generation = world.now.as_secs();
    world.put(Kind::Quota, name, json!({"metadata": {"generation": generation}, "spec": spec}));
    world.wait(2);
}

fn shown(world: &World, name: &str) -> String {
    let status = &world.get(Kind::Quota, name)["status"];
    json!([
        status["used"],
        status["borrowed"],
        status["waiting"],
        status["conditions"][0]["reason"]
    ])
    .to_string()
}

fn with_gpus(gpus: usize) -> World {
    let mut world = World::new();
    world.node("n1", &vec![true; gpus]);
    world
}

#[test]
fn a_limit_counts_shares_of_memory_slices_and_lowering_it_evicts_nobody() {
    let mut world = preempting(3);
    quota(&mut world, "ml", json!({"guaranteed": "80Gi", "limit": "120Gi"}));
    assert!(["a", "b", "c"].iter().all(|pod| world.run(pod, "3g.40gb")));
    assert!(!world.run("d", "1g.10gb"));
    world.wait(2);
    assert_eq!(shown(&world, "ml"), r#"["120Gi","40Gi",1,"Valid"]"#);
    assert_eq!(world.reasons("d"), ["QuotaExceeded"]);
    assert_eq!(world.advisor().pending()[0].1.message, world.last_message("d"));

    quota(&mut world, "ml", json!({"guaranteed": 0, "limit": "50Gi"}));
    world.end("a");
    world.wait(600);
    assert!(world.evicted().is_empty() && world.node_of("d").is_none());
    world.end("b");
    world.wait(6);
    assert!(world.node_of("d").is_some());
}

#[test]
fn devices_count_against_the_limit_while_their_node_does_not_report_them() {
    let losses: [fn(&mut World); 2] = [
        |world| world.delete(Kind::NodeState, "n1"),
        |world| world.put(Kind::NodeState, "n1", json!({"status": {"allocatableDevices": []}})),
    ];
    let leaders = [(false, "60Gi", "would take"), (true, "0", "that their node does not report")];
    for (lose_report, (is_new, used, words)) in
        losses.iter().flat_map(|it| leaders.map(|l| (it, l)))
    {
        let mut world = with_gpus(1);
        world.report_gpu("n1", 0, json!({"memoryBytes": 60u64 << 30}));
        quota(&mut world, "ml", json!({"limit": "65Gi"}));
        assert!(world.run("a", "3g.40gb") && world.run("b", "3g.40gb"));
        world.node("n2", &[true]);

        lose_report(&mut world);
        if is_new {
            world.restart();
        }

        assert!(!world.run("c", "1g.10gb"));
        world.wait(2);
        assert_eq!(world.get(Kind::Quota, "ml")["status"]["used"], used);
        assert_eq!(world.reasons("c"), ["QuotaExceeded"]);
        assert!(world.last_message("c").contains(words), "{}", world.last_message("c"));
        world.end("a");
        world.wait(6);
        assert_eq!(world.node_of("c").as_deref(), Some("n2"));
    }
}

#[test]
fn a_slice_counts_as_a_whole_gpu_for_a_leader_that_has_seen_no_mig() {
    let mut world = with_gpus(1);
    quota(&mut world, "ml", json!({"limit": "100Gi"}));
    assert!(world.run("slice", "3g.40gb"));
    world.node("n2", &[false]);
    world.report_gpu("n2", 0, json!({"productName": "T4"}));
    world.delete(Kind::NodeState, "n1");
    world.restart();

    world.gpu_claim("whole", json!({}));
    world.pod("whole", &["whole"], json!({}));
    world.schedule("whole", &["n2"], None);
    world.wait(2);
    assert_eq!((world.node_of("whole"), world.reasons("whole")), (None, vec!["QuotaExceeded"]));
}

#[test]
fn a_pod_that_its_quota_stops_blocks_no_other_namespace_and_is_not_starved_in_its_own() {
    let mut world = with_gpus(2);
    quota(&mut world, "ml", json!({"limit": "80Gi"}));
    assert!(world.run("small", "1g.10gb") && !world.run("large", "7g.80gb"));
    world.wait(70);
    assert!(!world.run("next", "1g.10gb"));
    world.wait(1);
    assert!(
        world.last_message("next").ends_with("this one follows it. It is number 2 in the queue.")
    );
    world.namespace = "web";
    assert!(world.run("other", "7g.80gb"));
    world.end("small");
    world.wait(6);
    assert!(world.node_of("large").is_some());
}

/// `ml` is guaranteed one of three GPUs and holds all, and `web` is guaranteed one too.
fn lent() -> World {
    let mut world = preempting(3);
    ["ml", "web"].iter().for_each(|it| quota(&mut world, it, json!({"guaranteed": "80Gi"})));
    for (index, pod) in ["oldest", "newest", "middle"].into_iter().enumerate() {
        let created = jiff::Timestamp::from_second([1, 3, 2][index]).unwrap();
        world.put_unseen(Kind::Pod, pod, json!({"metadata": {"creationTimestamp": created}}));
        world.tenant(pod, (&format!("n1-{index}"), "7g.80gb", 0), priority(5));
    }
    world.namespace = "web";
    world
}

#[test]
fn what_is_borrowed_is_taken_back_newest_first_and_only_up_to_the_guarantee() {
    let mut world = lent();
    assert!(!world.run("first", "7g.80gb") && !world.run("second", "7g.80gb"));
    world.wait(20);
    world.end_evicted();
    world.bind("first", "n1");
    world.wait(600);
    assert_eq!(world.evicted(), ["newest"]);
    assert!(world.last_message("newest").starts_with("its devices were borrowed"));
    assert!(world.node_of("first").is_some() && world.node_of("second").is_none());
}

#[test]
fn no_priority_takes_what_another_quota_is_guaranteed() {
    let mut world = lent();
    world.namespace = "unlisted";
    ["a", "b", "c"].iter().for_each(|pod| world.slice_pod(pod, "7g.80gb", priority(99)));
    world.wait(20);
    assert_eq!(world.evicted(), ["middle", "newest"]);
}

#[test]
fn a_freed_gpu_goes_to_a_guarantee_before_a_borrower() {
    let mut world = with_gpus(1);
    quota(&mut world, "web", json!({"guaranteed": "80Gi"}));
    assert!(world.run("borrower", "7g.80gb") && !world.run("earlier", "7g.80gb"));
    world.namespace = "web";
    assert!(!world.run("later", "7g.80gb"));
    world.end("borrower");
    world.wait(1);
    assert_eq!(world.ledger("n1"), ["later"]);
}

#[test]
fn overlapping_and_impossible_quotas_are_reported() {
    for (spec, reason) in [
        (json!({"namespaces": ["web", "ml"]}), "Overlapping"),
        (json!({"guaranteed": "20Gi", "limit": "10Gi"}), "GuaranteeAboveLimit"),
        (json!({"guaranteed": "41Gi"}), "Overcommitted"),
        (json!({"limit": "1e99"}), "InvalidAmount"),
        (json!({"guaranteed": "40Gi"}), "Valid"),
    ] {
        let mut world = with_gpus(1);
        quota(&mut world, "ml", json!({"guaranteed": "40Gi"}));
        quota(&mut world, "web", spec);
        assert_eq!(shown(&world, "web"), format!(r#"["0","0",0,"{reason}"]"#));
        world.log.clear();
        world.wait(600);
        assert!(world.log.is_empty(), "{:?}", world.log);
    }
}

#[test]
fn a_large_pod_that_finds_no_gpu_is_not_starved_by_its_own_quota() {
    let mut world = with_gpus(1);
    quota(&mut world, "ml", json!({"limit": "80Gi"}));
    assert!(world.run("small", "1g.10gb") && !world.run("large", "7g.80gb"));
    world.wait(70);
    assert!(!world.run("next", "1g.10gb"));
}

#[test]
fn what_a_borrower_has_reserved_does_not_hold_up_a_guarantee() {
    let mut world = with_gpus(1);
    quota(&mut world, "web", json!({"guaranteed": "80Gi"}));
    assert!(world.run("borrower", "1g.10gb") && !world.run("starving", "7g.80gb"));
    world.wait(70);
    assert!(!world.run("another", "1g.10gb"));
    world.namespace = "web";
    assert!(world.run("guaranteed", "1g.10gb"));
}

#[test]
fn nobody_is_evicted_for_a_pod_that_its_limit_would_stop() {
    for is_lowered_late in [false, true] {
        let mut world = preempting(1);
        world.tenant("batch", ("n1-0", "7g.80gb", 0), priority(0));
        world.namespace = "web";
        world.slice_pod("urgent", "7g.80gb", priority(9));
        let planned = if is_lowered_late { world.decide() } else { Vec::new() };
        world.put(Kind::Quota, "web", json!({"spec": {"namespaces": ["web"], "limit": "40Gi"}}));
        planned.iter().for_each(|call| world.answer(call));
        world.wait(600);
        assert!(world.evicted().is_empty());
    }
}

#[test]
fn what_was_kept_under_a_limit_goes_to_the_next_once_its_pod_is_deleted() {
    let mut world = with_gpus(2);
    quota(&mut world, "ml", json!({"limit": "80Gi"}));
    assert!(world.run("small", "1g.10gb") && !world.run("large", "7g.80gb"));
    world.wait(70);
    assert!(!world.run("next", "1g.10gb"));
    world.end("large");
    world.wait(6);
    assert!(world.node_of("next").is_some());
}
