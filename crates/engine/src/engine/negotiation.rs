//! Tells the scheduler which of the nodes that it offers for a pod do not suit.

use std::time::Duration;

use gpu_dra_model::{SchedulingContext, WorkloadId};

use super::Engine;
use crate::work_queue::Task;
use crate::workload::Workload;
use crate::write::{Target, Write};

/// How near a workload is to being served.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Prospect {
    /// It fits on a node that the scheduler has offered.
    Listed,
    /// It may fit on a node that the scheduler has yet to offer.
    Unlisted,
    /// No GPU can serve it.
    None,
}

impl Engine {
    pub(super) fn answer_scheduler(
        &mut self,
        id: &WorkloadId,
        workload: &Workload,
        prospect: Prospect,
    ) {
        let search = self.view().search(id, workload);
        let Some(((key, _), context)) = search.pod.zip(search.context) else { return };
        if search.bound_to().is_some() {
            return;
        }
        let mut unsuitable = search.unsuitable_nodes(prospect == Prospect::None);
        // An answer that cannot hold all refusals only draws a new list, and so another answer.
        let goes_in_circles = unsuitable.len() > SchedulingContext::MOST_UNSUITABLE
            && prospect != Prospect::Listed
            && search.entries().all(|entry| context.answer(entry).is_some());
        if goes_in_circles
            && (prospect == Prospect::None
                || search.queued.is_some_and(|it| self.now < it.next_partial_answer))
        {
            return;
        }
        unsuitable.truncate(SchedulingContext::MOST_UNSUITABLE);
        unsuitable.sort_unstable();
        let unsuitable: Vec<_> = unsuitable.into_iter().map(String::from).collect();
        if search.entries().all(|entry| context.answer(entry) == Some(&unsuitable)) {
            return;
        }
        let others =
            context.answers.iter().filter(|(name, _)| search.entries().all(|it| it != name));
        let ours = search.entries().map(|entry| (entry.into(), unsuitable.clone()));
        let write = Write::Answers(others.cloned().chain(ours).collect());
        let (target, version, task) =
            (Target::Context(key.clone()), context.version, Task::Serve(id.clone()));
        drop(search);
        if self.send(target, version, write, task.clone())
            && let Some(queued) = self.queue.get_mut(id).filter(|_| goes_in_circles)
        {
            queued.next_partial_answer =
                self.now + Duration::from_secs(1 << queued.partial_answers.min(9));
            queued.partial_answers += 1;
            self.tasks.add_at(queued.next_partial_answer, task);
        }
    }
}
