//! The agent destroys all that it made, and nothing else.

use gpu_dra_agent::{Checkpoint, CheckpointError, Event, ExistingMig, GpuStep, Step};
use gpu_dra_crds::InstanceState::{Claimed, Offered, Withheld};
use gpu_dra_crds::{Allocation, Devices, Placement, PreparedClaim, PreparedSlice};
use gpu_dra_nvml::Process;

use crate::model::{Node, info, slice};

const STORED_V1: &str = r#"{
  "version": 1,
  "bootId": "boot-1",
  "claims": {
    "a": {
      "claimInfo": {"name": "claim-a", "namespace": "ml", "uid": "a"},
      "mig": {"devices": [{"parentUUID": "GPU-0", "profile": "2g", "placement": {"start": 0, "size": 2}}]},
      "inherited": true
    },
    "b": {
      "claimInfo": {"name": "claim-b", "namespace": "ml", "uid": "b"},
      "gpu": {"devices": [{"uuid": "GPU-1"}]},
      "migEnabled": {"GPU-1": false}
    }
  },
  "instances": [{
    "parentUUID": "GPU-0", "placement": {"start": 0, "size": 2}, "profile": "2g",
    "claimInfo": {"name": "claim-a", "namespace": "ml", "uid": "a"}, "id": 20, "uuid": "MIG-1"
  }],
  "faults": {"GPU-1": {"xid": 48, "time": "2026-01-01T00:00:00Z", "marked": true}}
}"#;

fn is_save(step: &Step) -> bool {
    matches!(step, Step::SaveCheckpoint(_))
}

fn release(node: &mut Node, uid: &str) {
    node.deallocate(uid);
    node.run(60);
}

#[test]
fn version_one_of_the_checkpoint_is_read_and_written_as_released() {
    let json = |bytes: &[u8]| serde_json::from_slice::<serde_json::Value>(bytes).unwrap();
    let from_an_editor = format!("\u{feff}{}\r\n", STORED_V1.replace('\n', "\r\n"));

    for stored in [STORED_V1, &from_an_editor] {
        let written = Checkpoint::decode(stored.as_bytes()).unwrap().encode();
        assert_eq!(json(&written), json(STORED_V1.as_bytes()));
    }
}

#[test]
fn a_cut_off_newer_or_tampered_checkpoint_is_refused() {
    let decode = |text: &str| Checkpoint::decode(text.as_bytes());

    assert!((0..STORED_V1.len()).all(|end| decode(&STORED_V1[..end]).is_err()));
    assert!(matches!(
        decode(r#"{"version": 2, "claims": 7}"#),
        Err(CheckpointError::UnknownVersion(2))
    ));
    for tampered in
        [STORED_V1.replace(r#""b""#, r#""../b""#), STORED_V1.replace(r#""b": {"#, r#""c": {"#)]
    {
        assert!(matches!(decode(&tampered), Err(CheckpointError::BadUid(_))));
    }
}

#[test]
fn nothing_is_created_before_the_checkpoint_says_so() {
    let mut node = Node::new();
    let compute_instances = |node: &Node| -> Vec<_> {
        node.instances().iter().map(|it| it.compute_instances.len()).collect()
    };
    node.allocate("a", slice(0, 2));

    for expected in [vec![], vec![0]] {
        node.delays = is_save;
        node.run(5);
        assert_eq!(compute_instances(&node), expected);
        node.delays = |_| false;
        node.run_until(0, is_save);
    }
    node.run(0);
    assert_eq!(compute_instances(&node), [1]);
}

#[test]
fn a_crash_after_any_step_leaves_one_instance_and_in_the_end_none() {
    for claim_survives in [true, false] {
        for crash_after in 1.. {
            let (mut node, mut steps) = (Node::new(), 0);
            let mut crash = |_: &Step| {
                steps += 1;
                steps == crash_after
            };
            node.allocate("a", slice(0, 2));
            let while_creating = node.run_until(2, &mut crash);
            if while_creating && claim_survives {
                node.restart();
                node.prepare("a").unwrap();
                assert_eq!(node.instances().iter().flat_map(|it| &it.compute_instances).count(), 1);
            }
            node.deallocate("a");
            let has_crashed = while_creating || node.run_until(2, &mut crash);
            node.restart();
            node.run(60);
            node.assert_nothing_is_left();
            if !has_crashed {
                assert!(crash_after > 14, "a claim's life has more steps than {crash_after}");
                break;
            }
        }
    }
}

#[test]
fn an_instance_cut_by_hand_where_one_was_intended_is_not_ours() {
    for agent_is_down in [true, false] {
        let mut node = Node::new();
        node.allocate("a", slice(0, 2));
        node.run_until(1, is_save);

        // While it runs, the refusal of its own create tells it even about a bare one.
        let theirs = if agent_is_down { node.cut(0, 2) } else { node.cut_bare(0, 2) };
        if agent_is_down {
            node.restart();
        }
        node.run(5);
        assert_eq!(node.failure("a"), (!agent_is_down).then_some("Occupied"));
        release(&mut node, "a");

        assert_eq!(node.instances(), [theirs]);
    }
}

#[test]
fn an_instance_recut_by_hand_since_the_last_scan_is_not_destroyed() {
    let mut node = Node::new();
    node.allocate("a", slice(0, 2));
    node.run(1);

    node.gpus[0].instances.clear();
    let theirs = node.cut(0, 2);
    release(&mut node, "a");

    assert_eq!((node.instances(), node.states()), (vec![theirs], vec![Offered]));
}

#[test]
fn an_instance_that_took_the_id_in_a_spec_is_not_reclaimed_under_its_container() {
    let mut node = Node::new();
    node.config.existing_mig = ExistingMig::Reclaim;
    node.restart();
    node.allocate("a", slice(0, 2));
    node.prepare("a").unwrap();
    let id = node.gpus[0].instances.remove(0).id;
    node.cut(1, 1);
    node.gpus[0].instances[0].id = id;
    let theirs = node.instances();

    // The container starts after the scan that finds the change, just before the spec is gone.
    assert!(node.run_until(60, |step| matches!(step, Step::RemoveSpec { .. })));
    node.gpus[0].processes.push(Process { pid: 1, gpu_instance: Some(id), compute_instance: None });
    node.run(60);
    assert_eq!((node.instances(), node.failure("a")), (theirs, Some("Occupied")));

    node.gpus[0].processes.clear();
    node.run(60);
    assert_eq!(node.prepare("a"), Ok(()));
}

#[test]
fn a_lent_instance_in_its_claims_own_container_outlasts_the_loss_of_the_spec() {
    let mut node = Node::new();
    let id = node.cut(0, 2).id;
    node.allocate("a", slice(0, 2));
    node.prepare("a").unwrap();
    node.gpus[0].processes.push(Process { pid: 1, gpu_instance: Some(id), compute_instance: None });
    node.run(15);

    node.specs.clear();
    node.run(15);

    assert_eq!((node.prepare("a"), node.states()), (Ok(()), vec![Claimed]));
}

#[test]
fn after_a_reboot_an_instance_with_our_id_and_uuid_is_not_ours() {
    let mut node = Node::new();
    node.allocate("a", slice(0, 2));
    node.run(1);
    let lookalike = node.instances();

    node.reboot();
    node.gpus[0].instances.clone_from(&lookalike);
    node.prepare("a").unwrap();
    release(&mut node, "a");

    assert_eq!(node.instances(), lookalike);
}

#[test]
fn a_compute_instance_destroyed_by_hand_is_made_again_and_stays_ours() {
    let mut node = Node::new();
    node.allocate("a", slice(0, 2));
    node.run(1);

    node.gpus[0].instances[0].compute_instances.clear();
    let completes =
        |it: &Step| matches!(it, Step::Gpu { step: GpuStep::CreateComputeInstance(_), .. });
    assert!(node.run_until(15, completes));
    node.restart();
    release(&mut node, "a");

    node.assert_nothing_is_left();
}

#[test]
fn a_reboot_brings_back_the_instances_of_live_claims_only() {
    let mut node = Node::new();
    node.allocate("live", slice(0, 2));
    node.allocate("dead", slice(2, 2));
    node.run(1);
    node.deallocate("dead");

    node.reboot();
    node.done.clear();
    node.run(60);

    let creates = |it: &&Step| matches!(it, Step::Gpu { step: GpuStep::CreateGpuInstance(..), .. });
    assert_eq!((node.done.iter().filter(creates).count(), node.states()), (1, vec![Claimed]));
    assert_eq!(node.specs.keys().collect::<Vec<_>>(), ["live"]);
}

#[test]
fn without_a_checkpoint_a_force_deleted_pods_slice_is_not_offered_while_its_container_runs() {
    let mut node = Node::new();
    node.allocate("a", slice(0, 2));
    node.run(1);
    node.containers.insert("a".into());

    node.disk = None;
    node.deallocate("a");
    node.restart();
    node.run(60);
    assert!(node.status().prepared_claims.contains_key("a"));

    node.containers.clear();
    node.run(60);
    assert_eq!((node.states(), node.status().prepared_claims.len()), (vec![Offered], 0));
}

#[test]
fn reclaim_makes_room_in_engines_as_well_as_in_slices() {
    let mut node = Node::new();
    node.gpus[0].profiles[1].engines.ofa = 1;
    node.cut(2, 2);
    node.config.existing_mig = ExistingMig::Reclaim;
    node.restart();
    node.allocate("a", slice(0, 2));
    node.run(15);
    assert_eq!(node.states(), [Claimed]);
}

#[test]
fn reclaim_destroys_nothing_if_one_instance_in_the_way_is_busy() {
    let mut node = Node::new();
    let theirs = [node.cut(0, 1), node.cut(1, 1)];
    node.config.existing_mig = ExistingMig::Reclaim;
    node.start_process(0, Some(theirs[1].id));
    node.restart();
    node.allocate("a", slice(0, 2));

    assert!(node.prepare("a").unwrap_err().contains("is in the way at slice 1 of GPU-0"));
    assert_eq!(node.instances(), theirs);
    node.gpus[0].processes.clear();
    node.run(15);
    assert_eq!(node.states(), [Claimed]);
}

#[test]
fn a_claim_does_not_get_an_offered_instance_that_someone_has_started_to_use() {
    let mut node = Node::new();
    let theirs = node.cut(0, 2);
    node.run(15);
    assert_eq!(node.states(), [Offered]);

    node.start_process(0, Some(theirs.id));
    node.allocate("a", slice(0, 2));
    node.run(1);

    assert_eq!((node.failure("a"), node.states()), (Some("Occupied"), vec![Withheld]));
}

/// A node on which NVIDIA's driver has prepared a whole GPU and a slice of it, after the takeover.
fn taken_over(is_named: bool) -> Node {
    let mut node = Node::new();
    let uuid = node.cut(0, 2).compute_instances[0].uuid.clone();
    let placement = Placement { start: 0, size: 2 };
    let device =
        PreparedSlice { uuid, parent_uuid: "GPU-0".into(), profile: "2g.2gb".into(), placement };
    let inherited = |uid| PreparedClaim {
        claim_info: is_named.then(|| info(uid)),
        inherited: true,
        ..Default::default()
    };
    let whole = Allocation::whole(["GPU-0"]);
    node.state.status.prepared_claims.extend([
        (
            "part".into(),
            PreparedClaim { mig: Some(Devices { devices: vec![device] }), ..inherited("part") },
        ),
        ("whole".into(), PreparedClaim { gpu: whole.gpu.clone(), ..inherited("whole") }),
    ]);
    for (uid, allocation) in [("part", slice(0, 2)), ("whole", whole)] {
        node.allocate(uid, allocation);
        node.claims.insert(uid.into(), None);
    }
    node
}

#[test]
fn inherited_instances_are_adopted_prepared_without_handles_and_destroyed_at_release() {
    for is_named in [true, false] {
        let mut node = taken_over(is_named);
        let before = node.instances();

        node.prepare("part").unwrap();
        node.prepare("whole").unwrap();
        node.delist("part");
        node.run(60);
        assert_eq!((node.instances(), node.states()), (before, vec![Claimed]));

        node.observe(Event::Unprepare { uid: "part".into() });
        node.deallocate("whole");
        release(&mut node, "part");
        node.assert_nothing_is_left();
    }
}

#[test]
fn the_mark_of_a_takeover_stays_until_the_checkpoint_has_the_instance() {
    let mut node = taken_over(true);
    node.disk_is_full = true;
    node.run(60);
    assert!(node.status().prepared_claims["part"].inherited);

    node.disk_is_full = false;
    node.restart();
    node.run(60);
    assert!(!node.status().prepared_claims["part"].inherited);
    node.deallocate("whole");
    release(&mut node, "part");
    node.assert_nothing_is_left();
}

#[test]
fn a_takeover_does_not_hand_over_an_instance_with_another_uuid() {
    let mut node = taken_over(true);
    node.gpus[0].instances.clear();
    let theirs = node.cut(0, 2);

    node.run(5);
    release(&mut node, "part");

    assert_eq!(node.instances(), [theirs]);
}
