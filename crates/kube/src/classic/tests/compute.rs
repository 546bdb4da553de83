use serde_json::json;

use super::world::*;

fn start_of(world: &World, claim: &str) -> Option<u32> {
    Some(world.handle(claim)?.allocation.compute_instances()[0].placement.start)
}

fn on_n1(world: &mut World, pod: &str, claims: &[&str]) {
    world.pod(pod, claims, json!({"nodeName": "n1"}));
    world.settle();
}

fn one_gpu() -> World {
    let mut world = World::new();
    world.node("n1", &[true]);
    world
}

#[test]
fn parts_are_cut_with_their_slice_and_keep_it_until_the_last_is_gone() {
    let mut world = one_gpu();
    world.compute_claim("a", "1c.7g.80gb", "slice");
    world.mig_claim("slice", json!({"profile": "7g.80gb"}));
    world.compute_claim("b", "4c.7g.80gb", "slice");
    on_n1(&mut world, "p", &["a", "slice", "b"]);
    assert!(world.handle("slice").unwrap().allocation.uninitialized);
    assert_eq!([start_of(&world, "a"), start_of(&world, "b")], [Some(4), Some(0)]);
    assert_eq!(
        world.log.iter().find(|call| call.starts_with("status")).unwrap(),
        "status Claim slice"
    );

    world.delete(Kind::Pod, "p");
    world.put(Kind::Claim, "slice", json!({"status": {"reservedFor": null}}));
    assert!(!world.run("other", "1g.10gb"));
    assert_eq!(world.ledger("n1"), ["a", "b"]);
}

fn slice_with_a_part() -> World {
    let mut world = World::new();
    world.node("n1", &[true, true]);
    world.compute_claim("part", "1c.7g.80gb", "slice");
    world.mig_claim("slice", json!({"profile": "7g.80gb"}));
    on_n1(&mut world, "p", &["part", "slice"]);
    assert_eq!(world.gpus_of("part"), ["n1-0"]);
    world
}

#[test]
fn a_slice_that_has_lost_its_place_moves_with_its_parts() {
    let mut world = slice_with_a_part();
    let theirs =
        json!({"profile": "1g.10gb", "placement": {"start": 0, "size": 1}, "state": "Withheld"});
    world.report_gpu("n1", 0, json!({"instances": [theirs]}));
    let occupied = json!({"reason": "Occupied", "message": "it is in the way"});
    let failed = json!({"failedClaims": {"slice": occupied, "part": occupied}});
    world.put(Kind::NodeState, "n1", json!({"status": failed}));

    world.wait(5);

    assert_eq!([world.gpus_of("slice"), world.gpus_of("part")], [["n1-1"], ["n1-1"]]);
    assert!(world.handle("slice").unwrap().allocation.uninitialized);
}

#[test]
fn a_slice_and_its_part_that_the_node_still_keeps_are_given_again() {
    let mut world = slice_with_a_part();
    let allocations =
        |world: &World| ["slice", "part"].map(|it| Some(world.handle(it)?.allocation));
    let before = allocations(&world);
    let prepared = json!({"preparedClaims": {"slice": before[0], "part": before[1]}});
    world.put(Kind::NodeState, "n1", json!({"status": prepared}));
    for claim in ["part", "slice"] {
        world.put(Kind::Claim, claim, json!({"status": null}));
    }

    world.wait(5);

    assert_eq!(allocations(&world), before);
}

#[test]
fn pods_share_a_slice_until_its_compute_is_used_up() {
    let mut world = one_gpu();
    world.mig_claim("slice", json!({"profile": "2g.20gb", "uninitialized": true}));
    for name in ["a", "b", "c"] {
        world.compute_claim(name, "1c.2g.20gb", "slice");
        on_n1(&mut world, name, &["slice", name]);
    }
    assert_eq!(["a", "b", "c"].map(|name| start_of(&world, name)), [Some(0), Some(1), None]);
    assert_eq!(world.reasons("c"), ["Full"]);

    world.end("a");
    world.settle();
    assert_eq!(start_of(&world, "c"), Some(0));
}

#[test]
fn parts_that_cannot_lie_in_their_slice_are_refused() {
    for (slice, profiles, advice) in [
        (json!({"profile": "3g.40gb"}), vec!["1c.2g.20gb"], "give its MIG claim that profile"),
        (json!({"profile": "3g.40gb"}), vec!["2c.3g.40gb"; 2], "ask for fewer"),
        (
            json!({"profile": "3g.40gb", "sharing": {"strategy": "MPS"}}),
            vec!["1c.3g.40gb"],
            "without sharing",
        ),
    ] {
        let mut world = one_gpu();
        world.mig_claim("slice", slice);
        let names = &["slice", "a", "b"][..=profiles.len()];
        names[1..]
            .iter()
            .zip(profiles)
            .for_each(|(name, it)| world.compute_claim(name, it, "slice"));
        on_n1(&mut world, "p", names);
        assert!(
            world.ledger("n1").is_empty() && world.last_message("p").contains(advice),
            "{advice}"
        );
    }

    let mut world = one_gpu();
    world.run("slice", "3g.40gb");
    world.compute_claim("a", "1c.3g.40gb", "slice");
    on_n1(&mut world, "p", &["slice", "a"]);
    assert!(world.last_message("p").contains("uninitialized: true"));
}

#[test]
fn a_divided_instance_on_offer_goes_only_to_claims_for_its_parts() {
    let mut world = one_gpu();
    let part = json!({"profile": "1c.3g.40gb", "placement": {"start": 2, "size": 1}});
    let offered = |start, parts| json!({"profile": "3g.40gb", "placement": {"start": start, "size": 4}, "state": "Offered", "computeInstances": parts});
    world.report_gpu(
        "n1",
        0,
        json!({"instances": [offered(0, json!([])), offered(4, json!([part]))]}),
    );
    for (name, profile) in [("large", "2c.3g.40gb"), ("small", "1c.3g.40gb")] {
        let slice = format!("{name}-slice");
        world.mig_claim(&slice, json!({"profile": "3g.40gb"}));
        world.compute_claim(name, profile, &slice);
        on_n1(&mut world, name, &[&slice, name]);
    }
    assert_eq!([start_of(&world, "large"), start_of(&world, "small")], [None, Some(2)]);
    assert_eq!(world.handle("small-slice").unwrap().allocation.slices()[0].placement.start, 4);

    world.end("small");
    assert!(world.run("plain", "3g.40gb") && !world.run("another", "3g.40gb"));
}

#[test]
fn sharing_settings_reach_the_ledger_and_the_handle() {
    let mut world = one_gpu();
    let mps = json!({"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": 50}});
    world.mig_claim("a", json!({"profile": "1g.10gb", "sharing": mps}));
    on_n1(&mut world, "a", &["a"]);
    assert_eq!(world.get(Kind::NodeState, "n1")["spec"]["allocatedClaims"]["a"]["sharing"], mps);
    assert_eq!(json!(world.handle("a").unwrap().allocation.sharing), mps);
}

#[test]
fn a_parent_may_be_named_by_its_template_if_that_is_unambiguous() {
    for (second_template, found) in [("other", true), ("slices", false)] {
        let mut world = one_gpu();
        let owner =
            json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "p", "controller": true});
        for claim in ["p-a", "p-b"] {
            world.mig_claim(claim, json!({"profile": "2g.20gb"}));
            world.put(Kind::Claim, claim, json!({"metadata": {"ownerReferences": [owner]}}));
        }
        world.compute_claim("part", "1c.2g.20gb", "slices");
        let entries = json!([
            {"name": "a", "source": {"resourceClaimTemplateName": "slices"}},
            {"name": "b", "source": {"resourceClaimTemplateName": second_template}},
            {"name": "part", "source": {"resourceClaimName": "part"}},
        ]);
        world.put(Kind::Pod, "p", json!({"spec": {"nodeName": "n1", "resourceClaims": entries}}));
        world.settle();
        let parent = world.handle("part").and_then(|it| it.allocation.parent_claim);
        assert_eq!(parent.as_deref(), found.then_some("p-a"));
    }
}

#[test]
fn an_assumed_allocation_gives_way_to_an_instance_that_appears_there_and_is_divided_otherwise() {
    let mut world = one_gpu();
    world.mig_claim("slice", json!({"profile": "7g.80gb", "uninitialized": true}));
    world.pod("p", &["slice"], json!({"nodeName": "n1"}));
    let protect = world.decide().remove(0);
    let filled =
        json!({"profile": "7g.80gb", "placement": {"start": 0, "size": 8}, "state": "Offered"});
    world.report_gpu("n1", 0, json!({"instances": [filled]}));
    world.answer(&protect);
    world.wait(1);
    assert!(world.ledger("n1").is_empty());
}
