//! What becomes of a workload whose writes the API server does not take.
//!
//! Each try costs other writes, to protect the claim and to undo that. So after a refusal for good
//! the tries grow rare and then end, until someone else changes the object that refuses.

use std::time::Duration;

use gpu_dra_model::{Cause, Claim, Reason, refusal};

use super::Engine;
use crate::work_queue::Task;
use crate::write::{Involved, Target};

/// Leaves the devices to others while the API server refuses a workload's writes.
const BACKOFF_AFTER_REFUSAL: Duration = Duration::from_secs(10);

impl Engine {
    pub(super) fn write_refused(&mut self, target: &Target, why: &str) {
        if let Target::Claim(claim) = target {
            self.stop_waiting_for(&claim.uid);
            self.cache
                .assumed
                .get_mut(&claim.uid)
                .into_iter()
                .for_each(|it| it.committed_on = None);
        }
        self.give_up(target, why, refusal::is_for_good(why));
    }

    /// A write that keeps failing may still have been applied, so what is committed stays assumed.
    pub(super) fn write_keeps_failing(&mut self, target: &Target) {
        const WHY: &str = "the write keeps failing, and the controller's log has the answer";
        self.give_up(target, WHY, false);
    }

    fn give_up(&mut self, target: &Target, why: &str, is_for_good: bool) {
        let (uids, object) = match target {
            Target::Claim(claim) => (vec![claim.uid.clone()], "the claim".into()),
            Target::NodeState(node) => (self.view().unrecorded(node), target.to_string()),
            _ => return,
        };
        let message = format!(
            "the API server does not let the controller write {object}; have an admin check its RBAC and any \
             admission webhooks: {why}"
        );
        let cause = Cause::new(Reason::WriteRefused, message);
        for uid in uids {
            let Some(id) = self.cache.assumed.get(&uid).map(|it| it.workload.clone()) else {
                continue;
            };
            let queued = self.queue.get_mut(&id).filter(|_| is_for_good);
            let pause = queued.map_or(Duration::ZERO, |queued| {
                let workload = Involved { id: id.clone(), uid: queued.uid.clone() };
                let refused = self.calls.refuse(target.clone(), workload, &cause, self.now);
                // Each try starts with a clean slate, and its Event would be no news.
                if refused.told.1 < self.now {
                    queued.last_event = Some(refused.told.clone());
                }
                refusal::pause(refused.times)
            });
            self.forget_assumed_with(&uid);
            self.back_off(&id, BACKOFF_AFTER_REFUSAL);
            match target {
                Target::NodeState(node) => {
                    self.back_off_from(&id, node, pause.max(2 * BACKOFF_AFTER_REFUSAL))
                }
                _ => self.back_off(&id, pause),
            }
            self.tell_now(&id, cause.clone());
        }
    }

    /// Call this before the cache has the new version.
    pub(super) fn retry_if_changed_by_others(&mut self, claim: &Claim) {
        // Each change of ours finds our finalizer on the claim, or puts it there.
        let is_changed = |old: &Claim| {
            old.version < claim.version && !old.is_protected() && !claim.is_protected()
        };
        if !self.calls.refused.is_empty()
            && self.cache.claims.get(&claim.uid).is_some_and(is_changed)
        {
            self.retry_refused(&Target::Claim(claim.info()));
        }
    }

    /// The object has changed, so those that it refused may try again soon.
    pub(super) fn retry_refused(&mut self, target: &Target) {
        let soon = self.now + BACKOFF_AFTER_REFUSAL;
        for Involved { id, .. } in self.calls.refused.remove(target).unwrap_or_default().into_keys()
        {
            let Some(queued) = self.queue.get_mut(&id) else { continue };
            let until = match target {
                Target::NodeState(node) => queued.node_backoff.get_mut(node),
                _ => Some(&mut queued.backoff_until),
            };
            until.into_iter().for_each(|until| *until = soon.min(*until));
            self.tasks.add_at(soon, Task::Serve(id));
        }
    }

    /// A workload that is held back is not served, so its Event is renewed from here.
    pub(super) fn audit_refusals(&mut self) {
        let mut due = Vec::new();
        self.calls.refused.retain(|_, workloads| {
            workloads.retain(|Involved { id, uid }, refused| {
                let queued = self.queue.get(id).filter(|it| it.uid == *uid);
                if queued.is_some_and(|it| it.last_event.is_none() && it.backoff_until > self.now) {
                    due.push((id.clone(), refused.told.0.clone()));
                }
                queued.is_some()
            });
            !workloads.is_empty()
        });
        due.into_iter().for_each(|(id, cause)| self.warn(&id, cause));
    }
}
