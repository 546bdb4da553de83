use std::time::Duration;

use gpu_dra_nvml::{ErrorKind, Event, EventKind, Events};
use nvml_sim::{Spec, models};

use crate::{Node, refusal};

fn subscribe(node: &Node, index: u32) -> Events {
    node.gpu(index).events().unwrap().unwrap()
}

fn drain(events: &mut Events) -> Vec<Event> {
    std::iter::from_fn(|| events.wait(Duration::ZERO).unwrap()).collect()
}

#[test]
fn a_gpus_faults_reach_its_subscriber_and_no_other() {
    let node = Node::in_mig_mode(2, models::H100_NVL);
    node.machine.raise_xid(0, 31, None).unwrap();
    let (mut ours, mut other) = (subscribe(&node, 0), subscribe(&node, 1));
    node.machine.raise_xid(0, 13, Some(9)).unwrap();
    node.machine.raise_ecc_error(0, true).unwrap();
    node.machine.raise_ecc_error(0, false).unwrap();
    let events = drain(&mut ours);
    let expected = [(EventKind::Xid(13), Some(9)), (EventKind::DoubleBitEcc, None)];
    assert_eq!(events, expected.map(|(kind, gpu_instance)| Event { kind, gpu_instance }));
    assert!(events[0].kind.is_application_error() && !events[1].kind.is_application_error());
    assert_eq!(drain(&mut other), []);
}

#[test]
fn a_hardware_fault_shows_in_every_recheck_until_the_repair() {
    for (driver, xid) in [("470.82.01", 48), ("580.65.06", 119)] {
        let node = Node::new(Spec::new().driver(driver).gpus(1, models::A30));
        let gpu = node.gpu(0);
        node.machine.raise_xid(0, 13, None).unwrap();
        assert!(gpu.health().unwrap().is_clean());
        node.machine.raise_xid(0, xid, None).unwrap();
        assert!(!gpu.health().unwrap().is_clean());
        node.machine.repair(0).unwrap();
        assert_eq!(refusal(gpu.health()), ErrorKind::InvalidArgument);
        assert!(node.gpu(0).health().unwrap().is_clean());
    }
}

#[test]
fn only_the_lost_gpus_subscriber_is_told_that_it_is_lost() {
    let node = Node::new(Spec::new().gpus(2, models::L4));
    let (gpu, mut lost, mut other) = (node.gpu(0), subscribe(&node, 0), subscribe(&node, 1));
    node.machine.lose(0).unwrap();
    assert_eq!(
        lost.wait(Duration::ZERO).unwrap().map(|event| event.kind),
        Some(EventKind::Xid(79))
    );
    assert_eq!([refusal(lost.wait(Duration::ZERO)), refusal(gpu.health())], [ErrorKind::Lost; 2]);
    node.machine.raise_xid(1, 74, None).unwrap();
    assert_eq!(drain(&mut other).len(), 1);
}

#[test]
fn a_vgpu_guest_has_no_events() {
    let node = Node::new(Spec::new().gpus(1, models::GRID_A100D_20C));
    assert!(node.gpu(0).events().unwrap().is_none());
}

#[test]
fn d8_the_marks_of_a_memory_fault_are_unknown_while_the_gpu_has_instances() {
    let spec = Spec::new().driver("550.90.07").mig_gpus(1, models::A30).gpus(1, models::T4);
    let node = Node::new(spec);
    let instance = node.machine.cut(0, "1g.6gb", 0).unwrap();
    node.machine.raise_xid(0, 48, None).unwrap();

    let hidden = node.gpu(0).health().unwrap();
    node.machine.destroy(0, instance.id).unwrap();
    let shown = node.gpu(0).health().unwrap();

    assert_eq!((hidden.is_clean(), hidden.memory_unknown), (true, true));
    assert_eq!((shown.row_remap_pending, shown.memory_unknown), (true, false));
    assert!(!node.gpu(1).health().unwrap().memory_unknown, "a T4 has its error count to go by");
}
