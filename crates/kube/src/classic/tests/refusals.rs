//! Writes that the API server refuses.

use std::time::Duration;

use serde_json::json;

use super::world::*;
use crate::{Call, Reply, Verb};

const HOURS: u32 = 3 * 3600;

/// Lets the seconds pass while such calls are refused, and returns how many were.
fn refuse(world: &mut World, seconds: u32, why: &str, is_such: fn(&Call) -> bool) -> usize {
    let mut count = 0;
    for _ in 0..seconds {
        world.now += Duration::from_secs(1);
        while let calls @ [_, ..] = &world.decide()[..] {
            for call in calls {
                let reply =
                    if is_such(call) { Reply::Refused(why.into()) } else { world.execute(call) };
                count += usize::from(is_such(call));
                world.allocator.completed(&call.target, reply, world.now);
            }
        }
    }
    count
}

fn waiting() -> World {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.slice_pod("a", "7g.80gb", json!({}));
    world
}

fn allocates(call: &Call) -> bool {
    matches!((&call.target, &call.verb), (Target::Claim(_), Verb::PatchStatus(_)))
}

#[test]
fn a_claim_that_is_refused_for_good_rests_until_someone_changes_it() {
    let mut world = waiting();
    assert_eq!(refuse(&mut world, 2400, "denied", allocates), 6);
    assert_eq!(world.reasons("a"), ["WriteRefused"]);
    world.log.clear();
    assert_eq!(refuse(&mut world, 3600, "denied", allocates), 0);
    assert_eq!(world.log, ["warn Pod a"; 2], "only the Event is renewed, after 45 and 90 minutes");
    assert!(world.ledger("n1").is_empty() && !world.is_protected("a"));

    world.put(Kind::Claim, "a", json!({"metadata": {"labels": {"approved": "yes"}}}));
    world.wait(11);
    assert_eq!(world.node_of("a").unwrap(), "n1");
}

#[test]
fn a_ledger_that_refuses_for_good_is_left_alone_until_it_changes() {
    let mut world = waiting();
    let records = |call: &Call| matches!(call.target, Target::NodeState(_));
    assert_eq!(refuse(&mut world, HOURS, "denied", records), 6);

    world.put(Kind::NodeState, "n1", json!({"metadata": {"labels": {"approved": "yes"}}}));
    world.wait(11);
    assert_eq!(world.node_of("a").unwrap(), "n1");
}

#[test]
fn a_claim_is_allocated_soon_after_the_right_to_it_is_granted() {
    let mut world = waiting();
    let why = r#"resourceclaims "a" is forbidden: User "c" cannot patch resource "resourceclaims""#;
    refuse(&mut world, HOURS, why, allocates);
    world.wait(11);
    assert_eq!(world.node_of("a").unwrap(), "n1");
}
