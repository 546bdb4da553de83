use serde_json::{Value, json};

use super::world::*;

fn on_demand(mig_modes: &[bool]) -> World {
    let mut world = World::new();
    world.node("n1", mig_modes);
    (0..mig_modes.len())
        .for_each(|index| world.report_gpu("n1", index, json!({"switchable": true})));
    world
}

fn asked(world: &World) -> Value {
    let modes = &world.get(Kind::NodeState, "n1")["spec"]["migModes"];
    if modes.is_null() { json!({}) } else { modes.clone() }
}

fn switch(world: &mut World, index: usize, on: bool) {
    world.report_gpu("n1", index, json!({"migEnabled": on}));
    world.settle();
}

fn whole_gpu_pod(world: &mut World, name: &str) {
    world.gpu_claim(name, json!({}));
    world.pod(name, &[name], json!({}));
    world.schedule(name, &["n1"], None);
}

#[test]
fn a_burst_switches_no_more_gpus_than_it_needs_and_gets_none_before_they_are_ready() {
    let mut world = on_demand(&[false; 4]);
    (0..8).for_each(|index| world.slice_pod(&format!("p{index}"), "1g.10gb", json!({})));
    world.wait(5);
    assert_eq!(asked(&world), json!({"n1-0": true, "n1-1": true}));
    assert!(world.ledger("n1").is_empty());
    assert_eq!(world.reasons("p7"), ["SwitchingMigMode"]);

    world.restart();
    world.wait(5);
    switch(&mut world, 0, true);
    switch(&mut world, 1, true);
    assert_eq!((world.ledger("n1").len(), asked(&world)), (8, json!({})));
}

#[test]
fn a_gpu_is_switched_back_only_when_it_is_idle_and_has_kept_its_mode() {
    let mut world = on_demand(&[false]);
    world.run("slice", "1g.10gb");
    switch(&mut world, 0, true);
    world.bind("slice", "n1");
    whole_gpu_pod(&mut world, "whole");
    world.wait(10);
    world.end("slice");
    world.wait(49);
    assert_eq!((asked(&world), world.reasons("whole")), (json!({}), vec!["AwaitingIdleGpu"]));

    world.wait(2);
    assert_eq!(asked(&world), json!({"n1-0": false}));
    assert!(!world.run("late", "1g.10gb"));
    switch(&mut world, 0, false);
    assert_eq!(world.ledger("n1"), ["whole"]);
}

#[test]
fn a_switch_that_was_dropped_unwritten_is_asked_for_again_after_the_dwell() {
    let mut world = on_demand(&[false]);
    world.slice_pod("slice", "1g.10gb", json!({}));
    let calls = world.decide();
    world.report_gpu("n1", 0, json!({"switchable": false}));
    calls.iter().for_each(|call| world.answer(call));
    world.wait(1);
    world.report_gpu("n1", 0, json!({"switchable": true}));
    world.wait(50);
    assert_eq!(asked(&world), json!({}));

    world.wait(10);

    assert_eq!(asked(&world), json!({"n1-0": true}));
}

#[test]
fn a_whole_gpu_whose_mode_changes_before_its_entry_is_written_is_chosen_anew() {
    let mut world = World::new();
    world.node("n1", &[false, false]);
    whole_gpu_pod(&mut world, "whole");
    let finalizer = world.decide();
    world.report_gpu("n1", 0, json!({"migEnabled": true}));
    finalizer.iter().for_each(|call| world.answer(call));
    world.wait(1);
    assert_eq!(world.gpus_of("whole"), ["n1-1"]);
}

#[test]
fn nothing_is_switched_that_is_not_needed_not_allowed_or_no_help() {
    let mut world = on_demand(&[true, false]);
    assert!(world.run("fits", "7g.80gb") && !world.run("typo", "1g.5gb"));
    world.report_gpu("n1", 1, json!({"switchable": false}));
    world.run("full", "1g.10gb");
    world.wait(300);
    assert_eq!(asked(&world), json!({}));
}

#[test]
fn a_pod_that_needs_both_modes_gets_one_gpu_switched() {
    let mut world = on_demand(&[false, false]);
    world.gpu_claim("whole", json!({"selector": {"index": 0}}));
    world.mig_claim("slice", json!({"profile": "1g.10gb", "selector": {"index": 1}}));
    world.pod("p", &["whole", "slice"], json!({"nodeName": "n1"}));
    world.settle();
    assert_eq!(asked(&world), json!({"n1-1": true}));
}

#[test]
fn a_switch_that_fails_is_called_off_and_another_gpu_is_tried() {
    let mut world = on_demand(&[false, false]);
    world.run("a", "1g.10gb");
    world.report_gpu("n1", 0, json!({"switchable": false}));
    world.wait(2);
    assert_eq!(asked(&world), json!({"n1-1": true}));
}

#[test]
fn one_gpu_of_an_unknown_model_is_switched_to_learn_its_profiles() {
    let mut world = on_demand(&[false, false]);
    for index in 0..2 {
        world.report_gpu("n1", index, json!({"productName": "New"}));
    }
    world.run("a", "1g.10gb");
    world.run("b", "1g.10gb");
    world.wait(5);
    assert_eq!(asked(&world), json!({"n1-0": true}));
}

#[test]
fn a_stream_of_slices_does_not_keep_a_whole_gpu_from_ever_being_idle() {
    let mut world = on_demand(&[true]);
    world.run("first", "1g.10gb");
    whole_gpu_pod(&mut world, "whole");
    world.wait(61);
    assert!(!world.run("second", "1g.10gb"));
    world.end("first");
    world.settle();
    assert_eq!(asked(&world), json!({"n1-0": false}));
}

#[test]
fn slices_that_a_layout_has_reserved_are_not_given_out() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.report_gpu("n1", 0, json!({"reserved": [{"start": 4, "size": 4}]}));
    assert!(world.run("a", "3g.40gb") && !world.run("b", "1g.10gb"));
}

#[test]
fn the_children_of_a_gpu_that_a_layout_waits_for_do_not_wait_for_the_layout() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.gpu_claim("parent", json!({"selector": {"migEnabled": true}}));
    world.pod("first", &["parent"], json!({"nodeName": "n1"}));
    world.settle();
    world.report_gpu("n1", 0, json!({"claim": "ml/parent", "reserved": [{"start": 0, "size": 8}]}));
    world.mig_claim("child", json!({"profile": "1g.10gb", "gpuClaimName": "parent"}));
    world.pod("second", &["parent", "child"], json!({"nodeName": "n1"}));
    world.settle();
    assert_eq!(world.ledger("n1"), ["child", "parent"]);
}
