//! When a GPU leaves service, and when it returns.

use gpu_dra_agent::{Event, GpuStep, Step};
use gpu_dra_crds::Allocation;
use gpu_dra_nvml::{ErrorKind, EventKind, Health};

use crate::model::{Node, slice};

fn raise(node: &mut Node, kind: EventKind) {
    node.observe(Event::Fault { uuid: "GPU-1".into(), kind });
    node.run(1);
}

fn reasons(node: &Node) -> Vec<Option<&str>> {
    node.status().gpus().map(|gpu| gpu.unavailable.as_ref().map(|it| &*it.reason)).collect()
}

#[test]
fn the_xids_of_faulty_programs_leave_a_gpu_in_service() {
    let mut node = Node::new();

    for xid in [13, 31, 43, 45, 68, 109] {
        raise(&mut node, EventKind::Xid(xid));
    }

    assert_eq!(reasons(&node), [None, None]);
}

#[test]
fn a_fault_that_left_a_mark_lasts_until_the_mark_is_gone() {
    let mut node = Node::new();
    node.gpus[1].health.uncorrected_ecc_errors = 1;
    raise(&mut node, EventKind::DoubleBitEcc);
    raise(&mut node, EventKind::Xid(48));
    node.run(3600);
    assert_eq!(reasons(&node), [None, Some("Xid")]);

    node.gpus[1].health.uncorrected_ecc_errors = 0;
    node.restart();
    node.run(1);

    assert_eq!(reasons(&node), [None, None]);
    node.assert_nothing_is_left();
}

#[test]
fn a_fault_that_left_no_mark_outlasts_a_restart_but_not_a_reset_a_reboot_or_a_quiet_spell() {
    let endings: [fn(&mut Node); 3] =
        [|it| it.gpus[1].was_reset = true, Node::reboot, |it| it.run(300)];
    for ending in endings {
        let mut node = Node::new();
        raise(&mut node, EventKind::Xid(74));
        node.restart();
        node.run(300);
        assert_eq!(reasons(&node), [None, Some("Xid")]);

        ending(&mut node);
        node.run(15);

        assert_eq!(reasons(&node), [None, None]);
    }
}

#[test]
fn a_gpu_that_fell_off_the_bus_returns_as_soon_as_it_answers_even_to_a_new_agent() {
    let mut node = Node::new();
    node.delays = |step| matches!(step, Step::Gpu { index: 1, .. });
    raise(&mut node, EventKind::Xid(79));
    assert_eq!(reasons(&node), [None, Some("Xid")]);

    node.delays = |_| false;
    node.restart();
    node.run(1);

    assert_eq!(reasons(&node), [None, None]);
}

#[test]
fn only_a_recheck_that_is_newer_than_the_fault_clears_it_even_across_a_restart() {
    let recheck = |node: &mut Node, value: &str| {
        node.edit_settings(|it| it.rechecks = [("GPU-1".into(), value.into())].into());
        node.run(1);
    };
    let mut node = Node::new();
    recheck(&mut node, "monday");
    raise(&mut node, EventKind::Xid(74));

    node.restart();
    recheck(&mut node, "monday");
    assert_eq!(reasons(&node), [None, Some("Xid")]);
    node.restart();
    recheck(&mut node, "tuesday");
    assert_eq!(reasons(&node), [None, None]);
}

#[test]
fn a_mig_backed_vgpu_offers_only_the_instance_that_its_host_made() {
    let mut node = Node::new();
    node.gpus.iter_mut().for_each(|gpu| gpu.info.vgpu_guest = true);
    node.cut(2, 2);

    node.run(15);

    let profiles = &node.status().summary.as_ref().unwrap().profiles;
    let available: Vec<_> = profiles.iter().map(|(name, it)| (&**name, it.available)).collect();
    assert_eq!(available, [("2g.2gb", 1)]);
}

#[test]
fn a_storm_of_xids_keeps_a_gpu_out_and_writes_nothing_more() {
    let mut node = Node::new();
    raise(&mut node, EventKind::Xid(119));
    node.done.clear();

    (0..1000).for_each(|_| raise(&mut node, EventKind::Xid(120)));

    assert!(
        !node
            .done
            .iter()
            .any(|it| matches!(it, Step::PublishStatus { .. } | Step::SaveCheckpoint(_)))
    );
    assert!(node.status().condition("GpusHealthy").unwrap().message.contains("XID 119"));
}

#[test]
fn marks_of_a_fault_from_before_the_start_withdraw_the_gpu() {
    let mut node = Node::new();
    node.gpus[0].health.recovery_needed = true;
    node.gpus[1].health.row_remap_failed = true;

    node.restart();
    node.run(1);

    assert_eq!(reasons(&node), [Some("ResetNeeded"), Some("EccError")]);
}

#[test]
fn a_hung_gpu_is_withdrawn_keeps_its_claims_and_returns() {
    let mut node = Node::new();
    node.allocate("a", slice(0, 2));
    node.run(1);
    node.delays = |step| matches!(step, Step::Gpu { index: 0, step: GpuStep::Scan });

    for _ in ["while running", "from the start"] {
        node.run(90);
        assert_eq!((reasons(&node), node.specs.len()), (vec![Some("NotResponding"), None], 1));
        node.restart();
    }

    node.delays = |_| false;
    node.prepare("a").unwrap();
    node.run(1);
    assert_eq!(reasons(&node), [None, None]);
}

#[test]
fn a_driver_that_never_finishes_loading_is_reported() {
    let mut node = Node::new();
    node.delays = |step| *step == Step::LoadDriver;

    node.restart();
    node.run(90);

    assert_eq!(node.status().condition("Ready").unwrap().reason, "NotResponding");
}

#[test]
fn a_whole_gpu_that_comes_back_in_mig_mode_is_not_handed_out_as_if_nothing_had_changed() {
    let mut node = Node::new();
    node.allocate("a", Allocation::whole(["GPU-1"]));
    node.prepare("a").unwrap();

    node.gpus[1].mig_enabled = Some(true);
    node.reboot();

    assert!(node.prepare("a").unwrap_err().contains("MIG mode of GPU-1 is on now"));
    assert_eq!((node.failure("a"), node.specs.len()), (Some("MigModeChanged"), 0));
}

#[test]
fn a_gpu_whose_creates_failed_is_back_within_a_minute_however_seldom_it_is_scanned() {
    let mut node = Node::new();
    node.config.rescan_interval = std::time::Duration::from_secs(600);
    node.restart();
    let reason = |node: &Node| Some(node.status().gpus().next()?.unavailable.clone()?.reason);
    node.fails =
        |_, step| matches!(step, GpuStep::CreateGpuInstance(..)).then_some(ErrorKind::Other(999));
    node.allocate("a", slice(0, 1));
    node.run(1);
    assert_eq!(reason(&node).as_deref(), Some("CreateFailing"));

    node.deallocate("a");
    node.run(59);

    assert_eq!(reason(&node), None);
}

#[test]
fn d8_a_memory_fault_lasts_while_instances_hide_its_marks_and_ends_on_evidence_of_a_repair() {
    let faults = [
        &[EventKind::Xid(48)][..],
        &[EventKind::DoubleBitEcc],
        &[EventKind::Xid(74), EventKind::Xid(95)],
    ];
    let endings: [fn(&mut Node); 3] = [
        |it| it.gpus[1].was_reset = true,
        Node::reboot,
        |it| {
            (it.gpus[1].health, it.gpus[1].mig_enabled) = (Health::default(), Some(true));
            it.run(1300);
            assert!(reasons(it)[1].is_some(), "MIG mode still hides the count");
            it.gpus[1].health.row_remap_pending = true;
            it.run(15);
            it.gpus[1].health.row_remap_pending = false;
        },
    ];
    for (faults, ending) in faults.into_iter().zip(endings) {
        let mut node = Node::new();
        node.gpus[1].health.memory_unknown = true;
        faults.iter().for_each(|kind| raise(&mut node, *kind));
        node.restart();
        node.run(1300);
        assert!(reasons(&node)[1].is_some(), "{faults:?}");

        ending(&mut node);
        node.run(15);

        assert_eq!(reasons(&node), [None, None]);
    }
}

#[test]
fn d8_a_mark_that_was_seen_stays_when_its_query_stops_answering() {
    let mut node = Node::new();
    (node.gpus[0].health.row_remap_pending, node.gpus[1].health.recovery_needed) = (true, true);
    node.run(15);

    let unanswered = Some(gpu_dra_nvml::Error { call: "a query", kind: ErrorKind::Other(999) });
    node.gpus[0].health = Health { memory_unknown: true, ..Health::default() };
    node.gpus[1].health = Health { unanswered, ..Health::default() };
    node.run(15);

    assert_eq!(reasons(&node), [Some("EccError"), Some("ResetNeeded")]);
}

#[test]
fn hidden_memory_marks_do_not_keep_a_gpu_out_after_a_fault_of_another_kind() {
    let mut node = Node::new();
    node.gpus[1].health.memory_unknown = true;
    raise(&mut node, EventKind::Xid(74));

    node.run(615);

    assert_eq!(reasons(&node), [None, None]);
}

#[test]
fn f41_a_cordon_and_a_fault_are_reported_and_end_apart() {
    let gpu = |node: &Node| node.status().gpus().nth(1).unwrap().clone();
    let mut node = Node::new();
    node.edit_settings(|it| it.cordoned = ["GPU-1".into()].into());
    node.run(60);
    let cordoned_since = gpu(&node).unavailable.unwrap().since;

    raise(&mut node, EventKind::Xid(74));
    assert_eq!((reasons(&node)[1], gpu(&node).cordoned), (Some("Xid"), true));
    assert!(gpu(&node).unavailable.unwrap().since > cordoned_since);

    node.edit_settings(|it| it.rechecks = [("GPU-1".into(), "now".into())].into());
    node.run(1);
    assert_eq!((reasons(&node)[1], gpu(&node).cordoned), (Some("Cordoned"), true));

    raise(&mut node, EventKind::Xid(74));
    node.edit_settings(|it| it.cordoned.clear());
    node.run(1);
    assert_eq!((reasons(&node)[1], gpu(&node).cordoned), (Some("Xid"), false));
}
