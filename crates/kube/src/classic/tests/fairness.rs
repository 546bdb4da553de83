use serde_json::json;

use super::world::*;

#[test]
fn a_freed_slice_goes_by_priority_and_then_by_age() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.run("tenant", "7g.80gb");
    for (name, priority) in [("z-old", 0), ("a-young", 0), ("urgent", 10)] {
        world.slice_pod(name, "7g.80gb", json!({"priority": priority}));
        world.wait(1);
    }
    for (leaving, next) in [("tenant", "urgent"), ("urgent", "z-old"), ("z-old", "a-young")] {
        world.end(leaving);
        world.settle();
        assert_eq!(world.ledger("n1"), [next]);
    }
}

/// Small pods that each live for `lifetime` seconds keep all GPUs busy. Returns when a large pod
/// that arrives among them is served.
fn large_pod_served_after(mut world: World, lifetime: u64, large_priority: i32) -> Option<u64> {
    let mut running = std::collections::VecDeque::new();
    let step = lifetime / 10;
    for tick in 0..150 {
        let name = format!("small-{tick}");
        if world.run(&name, "1g.10gb") {
            running.push_back((tick, name));
        } else {
            world.end(&name);
        }
        if tick == 10 {
            world.slice_pod("large", "7g.80gb", json!({"priority": large_priority}));
        }
        if let Some((_, name)) = running.pop_front_if(|(started, _)| *started + 10 <= tick) {
            world.end(&name);
        }
        world.settle();
        if world.node_of("large").is_some() {
            return Some((tick - 10) * step);
        }
        world.wait(step);
    }
    None
}

fn one_gpu() -> World {
    let mut world = World::new();
    world.node("n1", &[true]);
    world
}

#[test]
fn a_stream_of_small_pods_does_not_starve_a_large_one() {
    let waited = large_pod_served_after(one_gpu(), 50, 0).unwrap();
    assert!((60..=60 + 50 + 5).contains(&waited), "{waited}");
}

#[test]
fn a_large_pod_does_not_hold_up_those_of_higher_priority() {
    assert_eq!(large_pod_served_after(one_gpu(), 50, -1), None);
}

#[test]
fn a_reservation_does_not_hold_up_a_pod_whose_own_claim_is_in_its_way() {
    let mut world = one_gpu();
    world.mig_claim("held", json!({"profile": "1g.10gb"}));
    world.put(Kind::Claim, "held", json!({"spec": {"allocationMode": "Immediate"}}));
    world.settle();
    world.slice_pod("large", "7g.80gb", json!({}));
    world.wait(61);
    world.mig_claim("more", json!({"profile": "1g.10gb"}));
    world.pod("holder", &["held", "more"], json!({}));
    world.schedule("holder", &["n1"], Some("n1"));
    world.settle();
    assert_eq!(world.ledger("n1"), ["held", "more"]);
}

#[test]
fn a_reservation_outlasts_long_pods_and_avoids_one_that_never_ends() {
    let mut world = World::new();
    world.node("n1", &[true, true]);
    world.run("eternal", "1g.10gb");
    assert!(large_pod_served_after(world, 1000, 0).is_some());
}

#[test]
fn nothing_is_reserved_on_a_node_that_the_pod_cannot_reach() {
    let mut world = one_gpu();
    world.run("old", "1g.10gb");
    world.wait(10);
    world.node("n2", &[true]);
    world.run("young", "4g.40gb");
    world.run("younger", "4g.40gb");
    world.mig_claim("large", json!({"profile": "7g.80gb"}));
    world.pod("large", &["large"], json!({"volumes": [{"ephemeral": {}}]}));
    world.schedule("large", &["n1"], None);
    world.wait(61);
    world.run("small", "1g.10gb");
    assert_eq!(world.node_of("small").unwrap(), "n2");
}

#[test]
fn one_decision_explains_all_who_are_alike_but_only_so_many_who_differ() {
    for (differ, explained) in [(false, 200), (true, 50)] {
        let mut world = one_gpu();
        for index in 0..200 {
            let profile = format!("9g.{}gb", if differ { index } else { 0 });
            world.mig_claim(&format!("p{index}"), json!({"profile": profile}));
            world.pod(&format!("p{index}"), &[], json!({}));
            let entries =
                json!([{"name": "gpu", "source": {"resourceClaimName": format!("p{index}")}}]);
            world.put(
                Kind::Pod,
                &format!("p{index}"),
                json!({"spec": {"resourceClaims": entries}}),
            );
            world.schedule(&format!("p{index}"), &["n1"], None);
        }
        let first = world.decide();
        assert_eq!(
            first.iter().filter(|call| matches!(call.verb, Verb::Warn(_))).count(),
            explained
        );
        first.iter().for_each(|call| world.answer(call));
        world.wait(1);
        assert_eq!(world.reasons("p199"), ["UnknownProfile"]);
    }
}
