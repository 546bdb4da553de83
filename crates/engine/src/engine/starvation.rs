//! Keeps a stream of small claims from starving a large one.
//!
//! A pod that has been stuck for `starvation_after` reserves the devices that should come free
//! soonest. Those behind it treat those as taken. The first few do so at once, so that `fit` and the
//! free capacity can count it. The others do when someone behind them is about to go first.

use std::time::Duration;

use gpu_dra_model::WorkloadId;
use gpu_dra_planner::Capacity;

use super::Engine;
use crate::queue::Rank;
use crate::snapshot::GpuNode;
use crate::work_queue::Task;

/// How many workloads hold or have tried a reservation before the rest wait until they need one.
const EARLY_RESERVATIONS: usize = 32;
/// Each costs a search of the whole cluster.
const EARLY_RESERVATIONS_A_SECOND: usize = 4;

impl Engine {
    pub(super) fn note_stuck(&mut self, id: &WorkloadId, can_wait: bool) {
        let is_planned_for = self.queue.plans.for_workload(id).is_some();
        let Some(queued) = self.queue.get_mut(id) else { return };
        let starving_from =
            *queued.stuck_since.get_or_insert(self.now) + self.settings.starvation_after;
        queued.over_quota.take_if(|_| !can_wait);
        if !can_wait || is_planned_for {
            self.lift_reservation(id);
        } else if starving_from > self.now {
            self.tasks.add_at(starving_from, Task::Serve(id.clone()));
        } else if queued.reservation_until.is_none() {
            let rank = queued.rank;
            self.queue.starving.insert(rank);
        }
    }

    /// Called before `rank` is given devices. Returns whether a reservation was made.
    pub(super) fn protect_starving_from(&mut self, rank: Rank) -> bool {
        self.queue
            .starving
            .first()
            .is_some_and(|first| *first < rank && !first.is_together_with(rank))
            && self.reserve_for_first()
    }

    pub(super) fn reserve_early(&mut self) {
        let waiting = self.queue.waiting.values().filter_map(|(id, _)| self.queue.get(id));
        let standing = waiting.filter(|it| it.reservation_until.is_some()).count();
        let count = EARLY_RESERVATIONS.saturating_sub(standing).min(EARLY_RESERVATIONS_A_SECOND);
        let has_free = |node: &GpuNode| {
            let capacity = Capacity::of(&node.gpus);
            capacity.free_gpus + capacity.free_slices > 0
        };
        if count > 0 && !self.queue.starving.is_empty() && self.snapshot.ready_nodes().any(has_free)
        {
            (0..count).for_each(|_| _ = self.reserve_for_first());
            self.tasks.add_soon(self.now, Task::Reserve);
        }
    }

    fn reserve_for_first(&mut self) -> bool {
        let Some(first) = self.queue.starving.pop_first() else { return false };
        let Some((id, workload)) = self.queue.waiting.get(&first) else { return false };
        let (view, id) = (self.view(), id.clone());
        let (members, assignments) = match view.gang_to_place(&id) {
            Some(group) => {
                let group = group.unwrap_or_default();
                (
                    Vec::from_iter(group.iter().map(|(it, _)| it.clone())),
                    view.soonest_for_group(&group),
                )
            }
            None => (
                vec![id.clone()],
                view.search(&id, workload).soonest_assignment().map(|it| vec![it]),
            ),
        };
        let over_quota =
            assignments.as_ref().and_then(|it| view.over_limit(&id, it)).map(|(_, wanted)| wanted);
        let assignments = assignments.filter(|_| over_quota.is_none());
        let found = assignments.is_some();
        let Some(queued) = self.queue.get_mut(&id) else { return false };
        // A reservation behind a pod that never ends must move on, and yet one must come to outlast
        // any pod that does end. So each stands twice as long as the one before.
        let span = self.settings.starvation_after.max(Duration::from_secs(1))
            * 2u32.pow(queued.reservations_made.min(20));
        queued.reservations_made += u32::from(found);
        queued.over_quota = over_quota.or(queued.over_quota);
        let mut assignments = assignments.into_iter().flatten();
        for member in members {
            self.queue
                .get(&member)
                .map(|it| it.rank)
                .into_iter()
                .for_each(|it| _ = self.queue.starving.remove(&it));
            self.set_reservation(&member, assignments.next(), span);
        }
        found
    }
}
