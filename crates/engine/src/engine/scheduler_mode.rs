//! Where the scheduler allocates, the engine tells a pod what keeps it from its devices.
//!
//! Pods, claims and reports come by separate watches, so for a moment a pod's own allocation can
//! look like a lack of room. A shortage is therefore told only of a pod that the scheduler has
//! turned down, and only once it has lasted.

mod admin;
mod classes;
mod mirror;
mod shown;

use std::time::Duration;

use gpu_dra_model::{Cause, Reason, WorkloadId};

use super::Engine;
use crate::queue::Rank;
use crate::snapshot::matcher::EFFORT;
use crate::work_queue::Task;
use crate::workload::Workload;
pub(super) use shown::Shown;

/// How long a shortage must last to be told.
const SETTLING: Duration = Duration::from_millis(500);
/// How long a bound pod's claim may seem unallocated, as it does while the claims' watch lags.
const LONGEST_LAG: Duration = Duration::from_secs(10);
/// Well over the scheduler's longest backoff, so a pod that has fitted this long was passed over.
const PASSED_OVER: Duration = Duration::from_secs(20);

impl Engine {
    pub(super) fn look_after(&mut self, id: &WorkloadId, rank: Rank) {
        let Some((_, pod)) = self.cache.pod_of(id).filter(|(_, pod)| !pod.deleting) else { return };
        let (view, is_bound, turned_down) = (self.view(), pod.node.is_some(), pod.turned_down);
        let workload = view.workload(id);
        let fault = view.wrong_configuration(id).or_else(|| view.hardware_trouble(id));
        let trouble = match (fault, &workload) {
            (Some(cause), _) => Some((cause, Duration::ZERO)),
            (None, _) if is_bound => {
                view.misplaced(id, workload.as_ref()).map(|it| (it, LONGEST_LAG))
            }
            (None, Some(workload)) if turned_down => {
                self.allocate_admin_access(id, workload);
                self.why_turned_down(id, rank, workload)
            }
            (None, _) => None,
        };
        let waiting = workload.filter(|_| !is_bound || trouble.is_some());
        self.queue.waiting.extend(waiting.map(|it| (rank, (id.clone(), it))));
        let Some(queued) = self.queue.get_mut(id) else { return };
        let (earlier, since) = (queued.cause.take(), queued.stuck_since.take());
        let Some((cause, patience)) = trouble else { return };
        let since = since.filter(|_| earlier.as_ref() == Some(&cause)).unwrap_or(self.now);
        (queued.cause, queued.stuck_since) = (Some(cause.clone()), Some(since));
        if self.now < since + patience {
            self.tasks.add_at(since + patience, Task::Serve(id.clone()));
        } else {
            self.warn(id, cause);
        }
    }

    /// The cause, and how long it must last to be told.
    fn why_turned_down(
        &mut self,
        id: &WorkloadId,
        rank: Rank,
        workload: &Workload,
    ) -> Option<(Cause, Duration)> {
        let search = self.view().search(id, workload);
        let known = self.known_shortage(&search);
        let fit =
            search.all_nodes().take_while(|_| known.is_none()).find_map(|node| search.best([node]));
        let overlooked = fit.as_ref().and_then(|fit| search.overlooked(fit));
        let diagnosis =
            known.clone().or_else(|| fit.is_none().then(|| search.diagnose(search.all_nodes()))?);
        let effort = EFFORT - search.effort.get();
        drop(search);
        if known.is_none() {
            self.round.note_search(rank, diagnosis.as_ref(), effort);
        }
        let lasts = |it: &Cause| it.reason != Reason::MissingClass || !self.is_making_classes();
        let shortage = diagnosis.map(|it| it.cause).filter(lasts);
        overlooked.map(|it| (it, PASSED_OVER)).or(shortage.map(|it| (it, SETTLING)))
    }
}
