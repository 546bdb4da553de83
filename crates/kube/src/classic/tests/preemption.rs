use std::time::Duration;

use gpu_dra_engine::Settings;
use gpu_dra_model::Key;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::world::*;

pub fn preempting(gpus: usize) -> World {
    let mut world = World::with(Settings { preemption: true, ..Settings::default() });
    world.node("n1", &vec![true; gpus]);
    world
}

pub fn priority(priority: i32) -> Value {
    json!({"priority": priority})
}

/// Seven 1g pods `p0` to `p6` on one GPU.
fn full_of(priorities: [i32; 7]) -> World {
    let mut world = preempting(1);
    for (start, own) in (0..).zip(priorities) {
        world.tenant(&format!("p{start}"), ("n1-0", "1g.10gb", start), priority(own));
    }
    world.wait(1);
    world
}

fn evicted_for(mut world: World, profile: &str, spec: Value) -> Vec<String> {
    world.slice_pod("urgent", profile, spec);
    world.wait(10);
    world.evicted().into_iter().map(String::from).collect()
}

#[test]
fn only_those_go_that_block_one_position_the_lowest_and_then_the_fewest() {
    assert_eq!(evicted_for(full_of([0; 7]), "3g.40gb", priority(9)), ["p4", "p5", "p6"]);
    assert_eq!(
        evicted_for(full_of([1, 1, 1, 1, 0, 2, 0]), "3g.40gb", priority(9)),
        ["p0", "p1", "p2", "p3"]
    );
    assert_eq!(evicted_for(full_of([5, 0, 0, 5, 1, 1, 0]), "2g.20gb", priority(9)), ["p4", "p5"]);
}

#[test]
fn nobody_goes_for_an_equal_for_one_that_never_preempts_or_for_half_a_place() {
    assert!(evicted_for(full_of([3; 7]), "1g.10gb", priority(3)).is_empty());
    assert!(
        evicted_for(
            full_of([0; 7]),
            "1g.10gb",
            json!({"priority": 9, "preemptionPolicy": "Never"})
        )
        .is_empty()
    );
    assert!(evicted_for(full_of([0, 0, 0, 9, 0, 0, 0]), "7g.80gb", priority(9)).is_empty());
    assert!(evicted_for(full_of([0; 7]), "9g.90gb", priority(9)).is_empty());
    let hungry = json!({"priority": 9, "containers": [{"resources": {"requests": {"cpu": "9"}}}]});
    assert!(evicted_for(full_of([0; 7]), "1g.10gb", hungry).is_empty());
}

#[test]
fn while_it_is_off_nobody_goes_and_an_observer_tells_who_would() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.tenant("batch", ("n1-0", "7g.80gb", 0), priority(0));
    world.slice_pod("urgent", "1g.10gb", priority(9));
    world.wait(600);
    assert!(world.evicted().is_empty());
    let plan = world.advisor().preemption_for(&WorkloadId::Pod(Key::new("ml", "urgent"))).unwrap();
    assert_eq!(Vec::from_iter(plan.victims.iter().map(|it| &*it.pod.name)), ["batch"]);
}

#[test]
fn a_disruption_budget_counts_all_victims_together() {
    for (allowed, expected) in [(2, vec!["p0", "p1", "p2", "p3"]), (3, vec!["p4", "p5", "p6"])] {
        let mut world = full_of([0; 7]);
        for pod in ["p4", "p5", "p6"] {
            world.put(Kind::Pod, pod, json!({"metadata": {"labels": {"app": "web"}}}));
        }
        let budget = json!({"spec": {"selector": {"matchLabels": {"app": "web"}}}, "status": {"disruptionsAllowed": allowed}});
        world.put(Kind::Budget, "web", budget);
        assert_eq!(evicted_for(world, "3g.40gb", priority(9)), expected);
    }
}

#[test]
fn the_room_is_kept_through_a_long_grace_period_and_both_pods_are_told() {
    let mut world = full_of([0; 7]);
    world.grace_period = Duration::from_secs(900);
    world.slice_pod("urgent", "3g.40gb", priority(9));
    world.wait(1);
    world.end("p4");
    world.slice_pod("higher", "1g.10gb", json!({"priority": 10, "preemptionPolicy": "Never"}));
    world.wait(800);
    assert_eq!((world.evicted(), world.node_of("higher")), (vec!["p4", "p5", "p6"], None));
    assert_eq!(
        world.last_message("p5"),
        "it was preempted for pod urgent, whose priority of 9 is higher"
    );
    assert_eq!(world.reasons("urgent"), ["MakingRoom"]);
    let observed = world.advisor().pending().into_iter().find(|(id, _)| id.key().name == "urgent");
    assert_eq!(observed.unwrap().1.message, world.last_message("urgent"));

    world.end_evicted();
    assert!(world.node_of("urgent").is_some() && world.node_of("higher").is_none());
    assert!(
        world.get(Kind::NodeState, "n1")["metadata"]["annotations"]
            .to_string()
            .find("victims")
            .is_none()
    );
}

#[test]
fn a_pod_that_is_ending_is_waited_for_unless_that_takes_hours_or_it_is_stuck() {
    for (ends_at, evicted) in [(600, 0), (90_000, 1), (-600, 1)] {
        let mut world = full_of([0; 7]);
        let due = jiff::Timestamp::from_second(ends_at).unwrap();
        world.put(Kind::Pod, "p3", json!({"metadata": {"deletionTimestamp": due}}));
        assert_eq!(evicted_for(world, "1g.10gb", priority(9)).len(), evicted, "{ends_at}");
    }
}

fn ends_in_ten_minutes(world: &mut World, pod: &str) {
    world.put(Kind::Pod, pod, json!({"metadata": {"deletionTimestamp": "1970-01-01T00:10:00Z"}}));
}

#[test]
fn only_the_first_in_line_waits_for_a_pod_that_is_ending() {
    for priorities in [[9, 8, 7], [7, 8, 9]] {
        let mut world = full_of([0; 7]);
        world.grace_period = Duration::from_secs(900);
        ends_in_ten_minutes(&mut world, "p3");
        for own in priorities {
            world.slice_pod(&format!("urgent{own}"), "1g.10gb", priority(own));
            world.wait(10);
        }
        assert_eq!(world.evicted().len(), 2, "{priorities:?}");
        world.restart();
        world.wait(300);
        assert_eq!(world.evicted().len(), 2, "{priorities:?}");

        world.end("p3");
        world.end_evicted();
        assert_eq!(world.ledger("n1").iter().filter(|it| it.starts_with("urgent")).count(), 3);
    }
}

#[test]
fn a_burst_of_small_pods_evicts_all_that_it_needs_within_one_grace_period() {
    let mut world = preempting(3);
    world.grace_period = Duration::from_secs(900);
    for gpu in 0..3 {
        world.tenant(&format!("batch{gpu}"), (&format!("n1-{gpu}"), "7g.80gb", 0), priority(gpu));
    }
    let urgent = Vec::from_iter((0..14).map(|it| format!("urgent{it}")));
    urgent.iter().for_each(|pod| world.slice_pod(pod, "1g.10gb", priority(9)));
    world.wait(1);
    assert_eq!(world.evicted(), ["batch0", "batch1"]);
    world.wait(300);
    world.end_evicted();
    assert_eq!(world.evicted(), ["batch0", "batch1"]);
    assert_eq!(Vec::from_iter(urgent.iter().filter(|it| world.node_of(it).is_none())), [""; 0]);
}

#[test]
fn small_pods_share_the_gpu_that_is_emptied_and_switched_for_the_first() {
    let mut world = preempting(0);
    world.node("n1", &[false; 3]);
    world.grace_period = Duration::from_secs(900);
    for (index, pod) in ["a", "b", "c"].into_iter().enumerate() {
        world.report_gpu("n1", index, json!({"switchable": true}));
        world.gpu_claim(pod, json!({}));
        world.pod(pod, &[pod], priority(0));
        world.schedule(pod, &["n1"], None);
        world.settle();
        world.bind(pod, "n1");
    }
    (0..8).for_each(|it| world.slice_pod(&format!("urgent{it}"), "1g.10gb", priority(9)));
    world.wait(200);
    assert_eq!(world.evicted().len(), 2);
}

#[test]
fn nobody_goes_for_a_pod_whose_cpu_one_ahead_of_it_will_take() {
    let mut world = full_of([0; 7]);
    world.grace_period = Duration::from_secs(900);
    let hungry = json!({"priority": 9, "containers": [{"resources": {"requests": {"cpu": "5"}}}]});
    ["first", "second"].iter().for_each(|pod| world.slice_pod(pod, "1g.10gb", hungry.clone()));
    world.wait(200);
    assert_eq!(world.evicted().len(), 1);
}

#[test]
fn nobody_goes_for_a_pod_whose_quota_one_ahead_of_it_will_use_up() {
    let mut world = full_of([0; 7]);
    world.put(Kind::Quota, "web", json!({"spec": {"namespaces": ["web"], "limit": "10Gi"}}));
    ends_in_ten_minutes(&mut world, "p3");
    world.namespace = "web";
    ["first", "second"].iter().for_each(|pod| world.slice_pod(pod, "1g.10gb", priority(9)));
    world.wait(300);
    assert!(world.evicted().is_empty());
}

#[test]
fn a_victim_with_hours_of_grace_is_the_only_one() {
    let mut world = full_of([0; 7]);
    world.grace_period = Duration::from_secs(7200);
    world.slice_pod("urgent", "1g.10gb", priority(9));
    world.wait(3000);
    assert_eq!(world.evicted().len(), 1);
}

#[test]
fn room_that_comes_free_anyway_beats_the_lowest_victim_on_another_node() {
    let mut world = full_of([0; 7]);
    world.node("n2", &[true]);
    world.tenant("ending", ("n2-0", "7g.80gb", 0), priority(5));
    world.put(
        Kind::Pod,
        "ending",
        json!({"metadata": {"deletionTimestamp": "1970-01-01T00:00:30Z"}}),
    );
    assert!(evicted_for(world, "1g.10gb", priority(9)).is_empty());
}

#[test]
fn a_victim_that_cannot_be_evicted_is_left_out_of_the_next_plan() {
    let mut world = full_of([0, 1, 2, 2, 2, 2, 2]);
    world.slice_pod("urgent", "1g.10gb", priority(9));
    world.failing_to_evict("p0", 100);
    assert_eq!(world.evicted(), ["p1"]);
}

#[test]
fn a_change_of_leader_after_any_call_evicts_the_same_pods_once() {
    for calls in 0..12 {
        let mut world = full_of([0; 7]);
        world.slice_pod("urgent", "2g.20gb", priority(9));
        let mut made = 0;
        while made < calls
            && let batch @ [_, ..] = &world.decide()[..]
        {
            for call in batch.iter().take(calls - made) {
                world.answer(call);
                made += 1;
            }
        }
        let first = Vec::from_iter(world.evicted().into_iter().map(String::from));
        first.iter().for_each(|pod| world.end(pod));
        world.restart();
        world.wait(10);
        world.end_evicted();
        assert_eq!(world.evicted(), ["p0", "p1"], "after {calls} calls");
        assert!(world.node_of("urgent").is_some(), "after {calls} calls");
    }
}

#[test]
fn a_stored_plan_evicts_nobody_whom_the_rules_protect() {
    let mut world = full_of([9; 7]);
    world.slice_pod("urgent", "1g.10gb", priority(9));
    let victim = json!({"pod": {"namespace": "ml", "name": "p0"}, "uid": "p0", "rule": "priority"});
    let item = json!({"pod": {"namespace": "ml", "name": "urgent"}, "uid": "urgent", "devices": [], "plan": "x", "victims": [victim]});
    let stored = json!({"version": 1, "items": [item]}).to_string();
    for (own, expected) in [(9, vec![]), (0, vec!["p0"])] {
        world.put(Kind::Pod, "p0", json!({"spec": priority(own)}));
        world.put(
            Kind::NodeState,
            "n1",
            json!({"metadata": {"annotations": {"gpu.resource.nvidia.com/reserved": stored}}}),
        );
        world.restart();
        world.wait(10);
        assert_eq!(world.evicted(), expected);
    }
}

#[test]
fn a_refused_eviction_is_told_and_not_repeated_for_minutes() {
    let mut world = full_of([0; 7]);
    world.slice_pod("urgent", "1g.10gb", priority(9));
    let mut tries = 0;
    for _ in 0..240 {
        for call in world.decide() {
            if matches!(call.target, Target::Eviction(_)) {
                tries += 1;
                world.allocator.completed(
                    &call.target,
                    Reply::Refused("forbidden".into()),
                    world.now,
                );
            } else {
                world.answer(&call);
            }
        }
        world.now += Duration::from_secs(1);
    }
    assert_eq!(tries, 1);
    assert!(world.reasons("urgent").contains(&"WriteRefused"));
}

#[test]
fn pods_of_other_namespaces_are_not_named() {
    let mut world = preempting(1);
    world.tenant("batch", ("n1-0", "7g.80gb", 0), priority(0));
    world.namespace = "prod";
    world.slice_pod("urgent", "1g.10gb", priority(9));
    world.wait(1);
    for pod in ["batch", "urgent"] {
        assert!(world.last_message(pod).contains("a pod of another namespace (uid "), "{pod}");
    }
}

const SHAPES: [(&str, u32, &[u32]); 5] = [
    ("1g.10gb", 1, &[0, 1, 2, 3, 4, 5, 6]),
    ("2g.20gb", 2, &[0, 2, 4]),
    ("3g.40gb", 4, &[0, 4]),
    ("4g.40gb", 4, &[0]),
    ("7g.80gb", 8, &[0]),
];

/// Whether these shapes fit beside the memory slices that are taken, eight to a GPU.
fn fits(wanted: &[usize], taken: u32, gpus: u32) -> bool {
    let Some((&shape, rest)) = wanted.split_first() else { return true };
    let (_, size, starts) = SHAPES[shape];
    let mut masks = (0..gpus)
        .flat_map(|gpu| starts.iter().map(move |start| ((1 << size) - 1) << (8 * gpu + start)));
    masks.any(|mask: u32| mask & taken == 0 && fits(rest, taken | mask, gpus))
}

#[test]
fn victims_are_as_low_and_as_few_as_an_exhaustive_search_finds() {
    let mut with_victims = 0;
    for seed in 0..150 {
        let (mut rng, mut world, mut tenants) =
            (StdRng::seed_from_u64(seed), preempting(2), Vec::<(u32, i32)>::new());
        for _ in 0..20 {
            let (profile, size, starts) = SHAPES[rng.random_range(0..7_usize).saturating_sub(3)];
            let (gpu, start, own) = (
                rng.random_range(0..2),
                starts[rng.random_range(..starts.len())],
                rng.random_range(0..4),
            );
            let mask = ((1 << size) - 1) << (8 * gpu + start);
            if tenants.iter().all(|(taken, _)| taken & mask == 0) {
                world.tenant(
                    &tenants.len().to_string(),
                    (&format!("n1-{gpu}"), profile, start),
                    priority(own),
                );
                tenants.push((mask, own));
            }
        }
        let wanted =
            Vec::from_iter((0..rng.random_range(1..4)).map(|_| rng.random_range(0..4_usize)));
        let claims = &["a", "b", "c"][..wanted.len()];
        claims
            .iter()
            .zip(&wanted)
            .for_each(|(name, it)| world.mig_claim(name, json!({"profile": SHAPES[*it].0})));
        world.pod("urgent", claims, priority(3));
        world.schedule("urgent", &["n1"], None);
        world.wait(1);

        let cost = |set: &[usize]| (set.iter().map(|it| tenants[*it].1).max(), set.len());
        let sets = (0..1_u32 << tenants.len())
            .map(|bits| Vec::from_iter((0..tenants.len()).filter(|it| bits >> it & 1 == 1)));
        let staying = |set: &[usize]| {
            tenants.iter().enumerate().filter(|(it, _)| !set.contains(it)).map(|(_, it)| it.0).sum()
        };
        let least = sets
            .filter(|set| cost(set).0 < Some(3) && fits(&wanted, staying(set), 2))
            .map(|it| cost(&it))
            .min();
        let evicted = Vec::from_iter(world.evicted().iter().map(|it| it.parse().unwrap()));
        assert_eq!(cost(&evicted), least.unwrap_or_default(), "seed {seed}");
        with_victims += usize::from(!evicted.is_empty());
        world.end_evicted();
        assert_eq!(world.node_of("a").is_some(), least.is_some(), "seed {seed}");
    }
    assert!(with_victims > 50, "{with_victims}");
}
