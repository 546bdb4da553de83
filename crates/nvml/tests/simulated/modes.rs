use gpu_dra_nvml::{ComputeMode, ErrorKind, MigMode, ModeChange};
use nvml_sim::{Spec, models};

use crate::{Node, refusal};

fn change(current: bool, pending: bool, obstacle: Option<ErrorKind>) -> ModeChange {
    ModeChange { mode: MigMode { current, pending }, obstacle }
}

#[test]
fn mig_mode_is_read_back_even_after_the_reset_that_ampere_needs() {
    let node = Node::new(Spec::new().gpus(1, models::A30).gpus(1, models::H200));
    for (index, without_reset) in [(0, false), (1, true)] {
        assert_eq!(node.gpu(index).info().switches_without_reset(), without_reset);
        for on in [true, false] {
            assert_eq!(node.gpu(index).set_mig_mode(on).unwrap(), change(on, on, None));
            assert_eq!(node.machine.gpu(index as usize).unwrap().mig_enabled, on);
        }
    }
}

#[test]
fn a_mode_change_that_does_not_take_effect_says_why() {
    let spec = Spec::new().gpus(1, models::A30).gpus(1, models::B200).gpus(1, models::T4);
    let node = Node::new(spec.forbid_resets());
    node.machine.start_process(1, None).unwrap();
    let turn_on = |index| node.gpu(index).set_mig_mode(true);
    assert_eq!(turn_on(0).unwrap(), change(false, true, Some(ErrorKind::ResetRequired)));
    assert_eq!(turn_on(1).unwrap(), change(false, false, Some(ErrorKind::InUse)));
    assert_eq!(refusal(turn_on(2)), ErrorKind::NotSupported);
}

#[test]
fn an_exclusive_gpu_admits_one_process_until_its_mode_is_put_back() {
    let node = Node::new(Spec::new().gpus(1, models::T4).mig_gpus(1, models::A30));
    let gpu = node.gpu(0);
    gpu.set_compute_mode(ComputeMode::ExclusiveProcess).unwrap();
    assert_eq!(gpu.compute_mode().unwrap(), ComputeMode::ExclusiveProcess);
    node.machine.start_process(0, None).unwrap();
    assert!(node.machine.start_process(0, None).is_err());
    gpu.set_compute_mode(ComputeMode::Default).unwrap();
    node.machine.start_process(0, None).unwrap();

    let in_mig_mode = node.gpu(1).set_compute_mode(ComputeMode::ExclusiveProcess);
    assert_eq!(refusal(in_mig_mode), ErrorKind::NotSupported);
}

#[test]
fn d12_an_open_event_set_keeps_an_ampere_gpu_from_changing_its_mode() {
    let node = Node::new(Spec::new().gpus(1, models::A30));
    let events = node.gpu(0).events().unwrap();
    assert_eq!(
        node.gpu(0).set_mig_mode(true).unwrap(),
        change(false, true, Some(ErrorKind::InUse))
    );
    drop(events);
    assert_eq!(node.gpu(0).set_mig_mode(true).unwrap(), change(true, true, None));
}
