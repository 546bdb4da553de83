//! The agent's last word. A status has no heartbeat, so without it the report would pass for current.

use gpu_dra_crds::names::READY;
use gpu_dra_crds::{Failure, NodeAllocationStateStatus};
use gpu_dra_model::gpu::summary;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::NodeReason;

/// The status to leave behind, unless none was ever published. All that claims hold stays in it.
pub fn stopped(
    mut status: NodeAllocationStateStatus,
    now: Timestamp,
) -> Option<NodeAllocationStateStatus> {
    let ready = status.conditions.iter_mut().find(|it| it.type_ == READY)?;
    let Failure { reason, message } = NodeReason::Stopped.because(format!(
        "it was stopped at {now:.0}; unless it is being updated, an admin must start gpu-dra-agent there"
    ));
    (ready.status, ready.reason, ready.message) = ("False".into(), reason, message);
    ready.last_transition_time = Some(Time(now));
    status.summary = Some(summary(&status));
    Some(status)
}
