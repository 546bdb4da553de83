use gpu_dra_crds::names::{GANG_LABEL, GANG_SIZE_ANNOTATION};
use serde_json::{Value, json};

use super::preemption::{preempting, priority};
use super::world::*;

fn join(world: &mut World, pod: &str, size: &str) {
    let metadata =
        json!({"labels": {GANG_LABEL: pod[..1]}, "annotations": {GANG_SIZE_ANNOTATION: size}});
    world.put(Kind::Pod, pod, json!({"metadata": metadata}));
}

/// A pod for one whole slice, of the gang that its first letter names.
fn member(world: &mut World, pod: &str, size: &str, spec: Value) {
    world.put_unseen(Kind::Pod, pod, json!({"metadata": {"labels": {GANG_LABEL: pod[..1]}, "annotations": {GANG_SIZE_ANNOTATION: size}}}));
    world.slice_pod(pod, "7g.80gb", spec);
    world.wait(1);
}

fn served<'p>(world: &mut World, pods: &[&'p str]) -> Vec<&'p str> {
    let mut bind = |pod: &&str| world.node_of(pod).inspect(|node| world.bind(pod, node)).is_some();
    pods.iter().copied().filter(|it| bind(it)).collect()
}

#[test]
fn two_gangs_do_not_wait_for_the_same_pods_to_end() {
    let mut world = preempting(4);
    for (gpu, pod) in ["ending0", "ending1", "x", "y"].into_iter().enumerate() {
        world.tenant(pod, (&format!("n1-{gpu}"), "7g.80gb", 0), priority(0));
    }
    let due = json!({"metadata": {"deletionTimestamp": "1970-01-01T00:10:00Z"}});
    ["ending0", "ending1"].iter().for_each(|pod| world.put(Kind::Pod, pod, due.clone()));
    ["a0", "a1"].iter().for_each(|pod| member(&mut world, pod, "2", priority(9)));
    world.wait(200);
    assert!(world.evicted().is_empty());
    ["b0", "b1"].iter().for_each(|pod| member(&mut world, pod, "2", priority(9)));
    assert_eq!(world.evicted(), ["x", "y"]);
}

fn two_nodes() -> World {
    let mut world = World::new();
    world.node("n1", &[true, true]);
    world.node("n2", &[true, true]);
    world
}

#[test]
fn two_gangs_of_three_on_four_gpus_run_one_after_the_other() {
    let (mut world, pods) = (two_nodes(), ["a1", "b1", "a2", "b2", "a3", "b3"]);
    for pod in &pods[..4] {
        member(&mut world, pod, "3", json!({}));
    }
    assert!(served(&mut world, &pods).is_empty());
    assert!(world.last_message("a1").starts_with("gang a needs 3 pods and has 2;"));
    for pod in &pods[4..] {
        member(&mut world, pod, "3", json!({}));
    }
    assert_eq!(served(&mut world, &pods), ["a1", "a2", "a3"]);
    assert!(world.last_message("b1").starts_with("there is room for 1 of the 3 pods that gang b"));

    world.end("a1");
    world.wait(600);
    assert_eq!(served(&mut world, &pods[1..]), ["a2", "a3"]);
    world.end("a2");
    world.wait(1);
    assert_eq!(served(&mut world, &["b1", "b2", "b3"]).len(), 3);
    assert!(world.evicted().is_empty());
}

#[test]
fn no_member_is_allocated_while_one_ledger_does_not_take_its_entry() {
    let mut world = two_nodes();
    for pod in ["a1", "a2", "a3"] {
        world.slice_pod(pod, "7g.80gb", json!({}));
        join(&mut world, pod, "3");
    }
    for _ in 0..20 {
        for call in world.decide() {
            match &call.target {
                Target::NodeState(node) if node == "n2" => {
                    world.allocator.completed(&call.target, Reply::Refused("no".into()), world.now)
                }
                _ => world.answer(&call),
            }
        }
    }
    assert!(served(&mut world, &["a1", "a2", "a3"]).is_empty());
    assert!(world.ledger("n1").is_empty());
}

#[test]
fn what_is_wrong_with_a_gang_is_said() {
    for (size, own, said) in [
        ("3", 0, "disagree"),
        ("2", 1, "disagree"),
        ("two", 0, "a whole number"),
        ("0", 0, "above zero"),
    ] {
        let mut world = two_nodes();
        member(&mut world, "a1", " 2\n", json!({}));
        member(&mut world, "a2", size, priority(own));
        assert!(served(&mut world, &["a1", "a2"]).is_empty());
        assert!(world.last_message("a1").contains(said), "{}", world.last_message("a1"));
    }
    let mut world = two_nodes();
    world.pod("a2", &["late"], json!({}));
    join(&mut world, "a2", "2");
    member(&mut world, "a1", "2", json!({}));
    assert!(world.last_message("a1").starts_with("gang a waits for pod a2"));
}

#[test]
fn a_launcher_counts_and_a_pod_group_gives_the_size() {
    let mut world = two_nodes();
    let label = json!({"metadata": {"labels": {"scheduling.x-k8s.io/pod-group": "job"}}});
    world.put(Kind::Pod, "worker", label.clone());
    world.slice_pod("worker", "7g.80gb", json!({}));
    world.wait(1);
    world.put(Kind::PodGroup, "job", json!({"spec": {"minMember": 2}}));
    world.wait(1);
    assert_eq!(world.reasons("worker"), ["GangInconsistent", "GangIncomplete"]);
    world.put(Kind::Pod, "launcher", label);
    world.wait(1);
    assert_eq!(served(&mut world, &["worker"]), ["worker"]);
}

#[test]
fn a_replacement_joins_its_gang_and_one_that_finds_no_place_ends_it() {
    let mut world = two_nodes();
    ["a1", "a2"].iter().for_each(|pod| member(&mut world, pod, "2", json!({})));
    served(&mut world, &["a1", "a2"]);
    world.end("a2");
    member(&mut world, "a3", "2", json!({}));
    assert_eq!(served(&mut world, &["a3"]), ["a3"]);

    world.end("a3");
    assert!(["x", "y", "z"].iter().all(|pod| world.run(pod, "7g.80gb")));
    member(&mut world, "a4", "2", json!({}));
    world.wait(290);
    assert!(world.evicted().is_empty());
    world.wait(20);
    assert_eq!(world.evicted(), ["a1"]);
    assert!(world.last_message("a1").starts_with("pod a4 of its gang has had no devices"));
}

#[test]
fn a_gang_is_evicted_whole_and_evicts_only_if_all_of_it_then_fits() {
    let mut world = preempting(3);
    for (index, pod) in ["a1", "a2"].into_iter().enumerate() {
        world.tenant(pod, (&format!("n1-{index}"), "7g.80gb", 0), priority(0));
        join(&mut world, pod, "2");
    }
    world.tenant("peer", ("n1-2", "7g.80gb", 0), priority(9));
    ["b1", "b2", "b3"].iter().for_each(|pod| member(&mut world, pod, "3", priority(9)));
    assert!(world.evicted().is_empty());
    ["b1", "b2", "b3"].iter().for_each(|pod| world.end(pod));

    world.slice_pod("urgent", "1g.10gb", priority(9));
    world.wait(1);
    assert_eq!(world.evicted(), ["a1", "a2"]);

    let mut world = preempting(3);
    (0..3).for_each(|it| {
        world.tenant(&format!("p{it}"), (&format!("n1-{it}"), "7g.80gb", 0), priority(it))
    });
    ["b1", "b2"].iter().for_each(|pod| member(&mut world, pod, "2", priority(9)));
    assert_eq!(world.evicted(), ["p0", "p1"]);
    world.end_evicted();
    assert_eq!(served(&mut world, &["b1", "b2"]).len(), 2);
}

#[test]
fn a_gang_that_has_waited_keeps_what_comes_free_unless_it_can_never_fit() {
    for (size, small_pod_runs) in [(4, false), (5, true)] {
        let mut world = two_nodes();
        assert!(world.run("old", "1g.10gb"));
        (0..size)
            .for_each(|it| member(&mut world, &format!("a{it}"), &size.to_string(), json!({})));
        world.wait(70);
        assert_eq!(world.run("small", "1g.10gb"), small_pod_runs);
    }
}

#[test]
fn members_on_one_node_share_nvlink() {
    let mut world = World::new();
    world.node("n1", &[true; 4]);
    (0..4).for_each(|gpu| world.report_gpu("n1", gpu, json!({"nvlinkGroup": gpu / 2})));
    world.tenant("other", ("n1-0", "7g.80gb", 0), json!({}));
    ["a1", "a2"].iter().for_each(|pod| member(&mut world, pod, "2", json!({})));
    assert_eq!([world.gpus_of("a1"), world.gpus_of("a2")].concat(), ["n1-2", "n1-3"]);
}

#[test]
fn members_that_repel_one_another_need_a_node_each() {
    let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {GANG_LABEL: "a"}}});
    let spec = json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}});
    for (size, nodes) in [(2, vec!["n1", "n2"]), (3, vec![])] {
        let (mut world, pods) = (two_nodes(), &["a1", "a2", "a3"][..size]);
        pods.iter().for_each(|pod| member(&mut world, pod, &size.to_string(), spec.clone()));
        assert_eq!(Vec::from_iter(pods.iter().filter_map(|it| world.node_of(it))), nodes);
    }
}

#[test]
fn the_eviction_of_a_gang_goes_on_after_a_call_has_failed() {
    let mut world = World::new();
    world.node("n1", &[true, true]);
    for (index, pod) in ["a1", "a2"].into_iter().enumerate() {
        world.tenant(pod, (&format!("n1-{index}"), "7g.80gb", 0), json!({}));
        join(&mut world, pod, "3");
    }
    member(&mut world, "a3", "3", json!({}));
    world.failing_to_evict("a2", 310);
    assert_eq!(world.evicted(), ["a1"]);
    world.wait(20);
    assert_eq!(world.evicted(), ["a1", "a2"]);
}
