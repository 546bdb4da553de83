use serde_json::json;

use super::world::*;
use gpu_dra_engine::WorkloadStatus;
use gpu_dra_model::Key;

fn key(name: &str) -> Key {
    Key::new("ml", name)
}

/// One GPU, full of 1g pods named after their slices, but for these.
fn gpu_with_gaps(gaps: &[u32]) -> World {
    let mut world = World::new();
    world.node("n1", &[true]);
    let mut by_start = std::collections::BTreeMap::new();
    for name in ["a", "b", "c", "d", "e", "f", "g"] {
        world.run(name, "1g.10gb");
        by_start.insert(world.handle(name).unwrap().allocation.slices()[0].placement.start, name);
    }
    gaps.iter().for_each(|gap| world.end(by_start[gap]));
    world.settle();
    world
}

fn starts(world: &World, pods: &[Key]) -> Vec<u32> {
    let start = |pod: &Key| world.handle(&pod.name).unwrap().allocation.slices()[0].placement.start;
    pods.iter().map(start).collect()
}

#[test]
fn fragmentation_names_the_fewest_pods_to_move() {
    let mut world = gpu_with_gaps(&[0, 2, 4, 5]);
    world.node("n2", &[false]);
    assert!(!world.run("large", "3g.40gb"));

    let advisor = world.advisor();
    let verdicts = advisor.by_node(&WorkloadId::Pod(key("large")));
    let reasons: Vec<_> =
        verdicts.iter().map(|it| it.outcome.clone().unwrap_err().reason.name()).collect();
    assert_eq!(reasons, ["Fragmented", "MigDisabled"]);
    assert_eq!(starts(&world, &verdicts[0].pods_to_move), [6]);
    assert_eq!(advisor.pending()[0].1.message, world.last_message("large"));
}

#[test]
fn a_rehearsed_pod_takes_room_from_the_next() {
    let mut world = World::new();
    world.node("n1", &[true]);
    for name in ["a", "b"] {
        world.mig_claim(name, json!({"profile": "4g.40gb"}));
        world.pod(name, &[name], json!({}));
    }
    world.pod("shares-a", &["a"], json!({}));
    world.pod("typo", &["nothing"], json!({}));

    let mut advisor = world.advisor();
    let mut rehearse = |name| advisor.rehearse(&WorkloadId::Pod(key(name)));
    let WorkloadStatus::Fits(placed) = rehearse("a") else { panic!("the GPU is empty") };
    let WorkloadStatus::Allocated(shared) = rehearse("shares-a") else {
        panic!("it has a's claim")
    };
    assert_eq!((shared.node, shared.devices), (placed.node, placed.devices));
    assert!(matches!(rehearse("b"), WorkloadStatus::Stuck(_)));
    assert!(
        matches!(rehearse("typo"), WorkloadStatus::Stuck(cause) if cause.reason.name() == "MissingClaim")
    );
    assert_eq!(advisor.capacity().used_slices, 4);
}

#[test]
fn parameters_say_whether_they_can_ever_be_served() {
    let mut world = World::new();
    let set = |world: &mut World, generation, profile| {
        world.put(
            Kind::MigParameters,
            "p",
            json!({"metadata": {"generation": generation}, "spec": {"profile": profile}}),
        );
    };
    let verdict = |world: &mut World| {
        world.wait(2);
        let condition = &world.get(Kind::MigParameters, "p")["status"]["conditions"][0];
        json!([condition["status"], condition["reason"], condition["observedGeneration"]])
    };
    set(&mut world, 1, "1g.5gb");
    assert_eq!(verdict(&mut world), json!(["Unknown", "NoAgent", 1]));
    world.node("n1", &[true]);
    assert_eq!(verdict(&mut world), json!(["False", "UnknownProfile", 1]));
    set(&mut world, 2, "1G.10GB");
    assert_eq!(verdict(&mut world), json!(["True", "Satisfiable", 2]));

    let settled = world.get(Kind::MigParameters, "p").clone();
    world.run("fills-the-gpu", "7g.80gb");
    world.report_gpu("n1", 0, json!({"unavailable": {"reason": "Xid"}}));
    world.wait(600);
    assert_eq!(*world.get(Kind::MigParameters, "p"), settled);
}

#[test]
fn the_survey_counts_those_who_wait_by_reason() {
    let mut world = gpu_with_gaps(&[]);
    world.run("full", "1g.10gb");
    world.run("wrong", "1g.5gb");
    let survey = world.allocator.engine().stats();
    assert_eq!(Vec::from_iter(survey.pending), [("Full", 1), ("UnknownProfile", 1)]);
    assert_eq!((survey.capacity.used_slices, survey.capacity.stranded_slices), (7, 1));
}
