//! Races that once broke a promise, and that are too rare for the quick run of seeds to meet.

use std::time::Duration;

use gpu_dra_agent::ExistingMig;
use gpu_dra_crds::NodeAllocationState;
use gpu_dra_kube::Kind;

use super::script::{NODE, play};

#[test]
fn a_layout_that_was_cut_in_ignorance_of_a_claim_gives_way_to_it() {
    play(|world| {
        world.set_layout(Some("empty"));
        world.start()?;

        // The claim is allocated while the agent is down, and then the ledger is lost.
        world.nodes[0].agent = None;
        world.allocate_lone_claim()?;
        world.controllers.clear();
        world.wait(1)?;
        world.api.remove::<NodeAllocationState>(NODE);
        world.wait(1)?;

        // So the agent takes the GPU to be free, and fills it.
        world.set_layout(Some("halves"));
        world.start_agent(0);
        world.until("the layout is cut", |world| world.nodes[0].gpus[0].instances.len() == 2)?;
        world.wait(5)?;

        // A controller restores the claim's entry, on slices that the layout has.
        world.start_controller();
        world.lone_claim_is_prepared()
    });
}

#[test]
fn an_offer_that_a_claim_has_taken_outlasts_its_layout_and_the_status_that_made_it() {
    play(|world| {
        world.existing_mig = ExistingMig::Ignore;
        world.set_layout(Some("small"));
        world.start()?;
        assert_eq!(world.gpu().instances.len(), 2);

        // The agent admits the claim, but cannot yet confirm that its instance is idle.
        world.gpu().hung_until = world.after(8);
        world.allocate_lone_claim()?;
        world.wait(1)?;
        assert!(world.nodes[0].specs.is_empty());

        // Without the layout the instance is one to ignore, and only the agent remembers the offer.
        world.api.remove::<NodeAllocationState>(NODE);
        world.set_layout(None);
        world.lone_claim_is_prepared()?;

        // Only a layout clears its instances away.
        world.set_layout(Some("empty"));
        Ok(())
    });
}

#[test]
fn a_deposed_leader_does_not_restore_a_compute_instance_over_another_claims_slice() {
    play(|world| {
        world.start()?;
        world.run_pod("old", &["divided", "part"])?;

        // While the leader is frozen, its successor gives those slices to another claim.
        let (thaw, much_later) = (world.after(60), world.after(90));
        let (&deposed, leader) = world.controllers.iter_mut().next().unwrap();
        leader.frozen_until = thaw;
        leader.watches.get_mut(&Kind::Claim).unwrap().stalled_until = much_later;
        world.start_controller();
        world.delete_pod("old", false);
        world.run_pod("new", &["full"])?;
        assert!(world.clock.now < thaw);

        // It wakes up to today's ledger, which lacks the claims that it still takes to be allocated.
        world.relist(deposed, Kind::NodeState);
        world.run_for(much_later - world.clock.now)?;
        world.controllers.remove(&deposed);
        Ok(())
    });
}

#[test]
fn an_adopted_gpu_keeps_its_mig_mode_while_the_cdi_specs_are_not_listed_yet() {
    play(|world| {
        world.allow_switches(true);
        (world.gpu().is_modern, world.gpu().mig_enabled) = (true, false);
        world.start()?;
        world.run_pod("train", &["whole"])?;
        world.wait(10)?;

        // The next agent knows the claim only from the status, which does not say in which mode it
        // got the GPU. Were that taken to be MIG mode, it would be restored under the container.
        world.nodes[0].listing_hung_until = world.after(20);
        world.lose_checkpoint(0);
        world.wait(30)?;
        assert!(!world.gpu().mig_enabled);
        Ok(())
    });
}

#[test]
fn a_mode_switch_that_was_dropped_unwritten_is_asked_for_again_with_nothing_else_to_prompt_it() {
    play(|world| {
        // It is longer than the controller's other timers, each of which would prompt it too.
        world.settings.mode_dwell = Duration::from_secs(300);
        (world.gpu().is_modern, world.gpu().mig_enabled) = (true, false);
        world.allow_switches(true);
        world.start()?;

        // The controller asks for a switch on a report that is out of date, so its write is refused.
        let resumes = world.after(10);
        let controller = world.controllers.values_mut().next().unwrap();
        controller.watches.get_mut(&Kind::NodeState).unwrap().stalled_until = resumes;
        world.allow_switches(false);
        world.wait(3)?;
        world.add_pod("slice", &["small"]);
        world.wait(15)?;

        // The dwell counts from that request all the same, and nothing happens while it lasts.
        world.allow_switches(true);
        world.wait(270)?;
        assert!(!world.gpu().mig_enabled);
        world.until("the pod runs", |world| world.is_running("slice"))
    });
}
