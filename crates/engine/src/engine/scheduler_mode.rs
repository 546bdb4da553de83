//! Where the scheduler allocates, the engine shows and explains, and does what the scheduler leaves
//! undone.

mod admin;
mod mirror;
mod reminders;

use gpu_dra_model::WorkloadId;

use super::Engine;
use crate::queue::Rank;
pub(super) use reminders::FIRST_REMINDER;

impl Engine {
    pub(super) fn look_after(&mut self, id: &WorkloadId, rank: Rank) {
        let Some((_, pod)) = self.cache.pod_of(id) else { return };
        let (is_turned_down, workload) =
            (pod.node.is_none() && pod.turned_down.is_some(), self.view().workload(id));
        if let Some(workload) = &workload
            && is_turned_down
            && self.view().fault(id, Some(workload)).is_none()
        {
            self.allocate_admin_access(id, workload);
        }
        self.explain(id, rank, workload);
    }
}
