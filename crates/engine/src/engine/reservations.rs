//! Sets devices aside for a workload that waits, and lifts that again.

use std::time::Duration;

use gpu_dra_model::{Reservation, WorkloadId};

use super::Engine;
use crate::snapshot::Assignment;
use crate::work_queue::Task;

/// The scheduler's longest backoff is 10 s, so it has selected a node by then.
const NEGOTIATION_TIME: Duration = Duration::from_secs(15);

impl Engine {
    /// A freed slice is a waiting pod's even if the scheduler must first be asked about the node.
    pub(super) fn keep_for_negotiation(&mut self, id: &WorkloadId, assignment: Assignment) {
        let Some(queued) = self.queue.get_mut(id) else { return };
        let awaits_preemption =
            self.snapshot.is_sole_allocator && queued.reservation_until.is_none();
        if queued.stuck_since.take().is_some() || awaits_preemption {
            self.set_reservation(id, Some(assignment), NEGOTIATION_TIME);
        }
    }

    /// The GPU that is switched for a pod is not switched back, or filled, by those behind it.
    pub(super) fn keep_during_switch(
        &mut self,
        id: &WorkloadId,
        assignment: Option<Assignment>,
        span: Duration,
    ) {
        let Some(queued) = self.queue.get_mut(id) else { return };
        queued.stuck_since.get_or_insert(self.now);
        let is_tried = queued.reservation_until.is_some();
        if !assignment.as_ref().map_or(is_tried, |it| self.has_reserved(id, it)) {
            self.set_reservation(id, assignment, span);
        }
    }

    /// Pods that are ending make this room. Those behind must not wait for it too, but make their own.
    pub(super) fn keep_until_vacated(
        &mut self,
        places: Vec<(WorkloadId, Assignment)>,
        span: Duration,
    ) {
        let stands = places.iter().all(|(id, it)| self.has_reserved(id, it));
        for (id, assignment) in places {
            if !stands {
                self.set_reservation(&id, Some(assignment), span);
                self.room_changed();
            }
            self.queue.get_mut(&id).into_iter().for_each(|it| it.awaits_ending_pods = true);
        }
    }

    fn has_reserved(&self, id: &WorkloadId, Assignment { devices, .. }: &Assignment) -> bool {
        let standing = self.queue.get(id).and_then(|it| self.queue.reservations.get(it.rank));
        standing.is_some_and(|it| it.devices.iter().eq(devices.iter().map(|(_, it)| it)))
    }

    pub(super) fn expire_reservation(&mut self, id: &WorkloadId) {
        let until = self.queue.get(id).and_then(|it| it.reservation_until);
        if until.is_some_and(|until| until <= self.now) {
            self.lift_reservation(id);
        }
    }

    pub(super) fn lift_reservation(&mut self, id: &WorkloadId) {
        let Some(queued) = self.queue.get_mut(id) else { return };
        (queued.reservation_until, queued.awaits_ending_pods) = (None, false);
        let rank = queued.rank;
        if let Some(node) = self.queue.reservations.remove(rank) {
            self.tasks.add(Task::Ledger(node.clone()));
            self.tasks.add(Task::Offer(node));
        }
    }

    pub(super) fn set_reservation(
        &mut self,
        id: &WorkloadId,
        assignment: Option<Assignment>,
        span: Duration,
    ) {
        self.lift_reservation(id);
        let Some(queued) = self.queue.get_mut(id) else { return };
        queued.reservation_until = Some(self.now + span);
        self.tasks.add_at(self.now + span, Task::Serve(id.clone()));
        let (rank, uid) = (queued.rank, queued.uid.clone());
        if let Some(Assignment { node, devices, .. }) = assignment {
            let devices = devices.into_iter().map(|(_, it)| it).collect();
            self.tasks.add(Task::Ledger(node.clone()));
            self.queue.reservations.insert(rank, node, Reservation::new(id.clone(), uid, devices));
        }
    }
}
