mod races;
mod script;

use super::*;

#[test]
fn every_promise_is_kept_under_every_fault() {
    assert_kept(Variant::default());
}

#[test]
fn every_promise_is_kept_in_controller_mode_on_v1() {
    assert_kept(Variant { v1: true, ..Variant::default() });
}

#[test]
fn every_promise_is_kept_with_priorities_gangs_moves_and_a_quota() {
    for v1 in [false, true] {
        let variant = Variant { v1, policies: true, sabotage: None };
        let evictions =
            |seed| run(seed, variant).unwrap_or_else(|failure| panic!("{failure}")).evictions;
        assert!((0..100).map(evictions).sum::<u64>() >= 20, "hardly anyone is evicted");
    }
}

fn assert_kept(variant: Variant) {
    let mut tally = Tally::default();
    for seed in 0..150 {
        tally.add(run(seed, variant).unwrap_or_else(|failure| panic!("{failure}")));
    }
    assert!(tally.containers_started > 300, "{tally:?}");
    for fault in Fault::ALL {
        assert!(
            tally.faults.get(&fault).is_some_and(|&count| count >= 5),
            "{fault:?} hardly strikes: {tally:?}"
        );
    }
}

#[test]
fn a_seed_replays_step_for_step() {
    for seed in 0..5 {
        let (outcome, trace) = replay(seed, Variant::default());
        assert!(trace.len() > 50);
        assert_eq!(run(seed, Variant::default()), outcome);
        assert_eq!(replay(seed, Variant::default()).1, trace);
    }
}

/// The first schedule that breaks this promise under the sabotage, and that is sound without it.
fn assert_noticed(sabotage: Sabotage, promise: Promise) {
    for v1 in [false, true] {
        let mut failures = (0..1000).filter_map(|seed| {
            run(seed, Variant { v1, sabotage: Some(sabotage), policies: false }).err()
        });
        let failure =
            failures.find(|failure| failure.promise == promise).expect("no schedule noticed");
        assert_eq!(run(failure.seed, Variant { v1, ..Variant::default() }).err(), None);
    }
}

#[test]
#[ignore = "slow"]
fn without_the_resource_version_fence_a_slice_is_given_twice() {
    assert_noticed(Sabotage::NoVersionFence, Promise::NoOverlap);
}

#[test]
#[ignore = "slow"]
fn without_the_checkpoint_coming_first_an_instance_leaks() {
    assert_noticed(Sabotage::CheckpointLast, Promise::NothingLeft);
}
