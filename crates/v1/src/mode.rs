//! Who allocates, and what follows from it.

use gpu_dra_crds::NodeAllocationState;
use gpu_dra_crds::names::COMPLETE_ANNOTATION;
use gpu_dra_model::Mode;
use k8s_openapi::api::resource::v1::DeviceClass;

use crate::names::LEFT_TO_CONTROLLER;

/// That of the class of whole GPUs is the cluster's.
pub fn mode_of(class: &DeviceClass) -> Mode {
    let mut selectors = class.spec.selectors.iter().flatten().filter_map(|it| it.cel.as_ref());
    let is_left = selectors.any(|it| it.expression.trim() == LEFT_TO_CONTROLLER);
    if is_left { Mode::Controller } else { Mode::Scheduler }
}

/// Whether a claim that the ledger lacks has no devices on the node. That is not so in a ledger that
/// was lost and made anew, or while the scheduler may still allocate.
pub fn has_complete_ledger(state: &NodeAllocationState) -> bool {
    let mut annotations = state.metadata.annotations.iter();
    annotations.any(|all| all.contains_key(COMPLETE_ANNOTATION)) && !state.status.is_published()
}
