//! Gets the devices of ended pods back on Kubernetes 1.34.
//!
//! Its claim controller overlooks the end of a pod with plain requests, but looks at any claim that
//! changes. So we change an annotation, and leave the check and the release to it.

use std::time::Duration;

use gpu_dra_crds::names::REMINDERS_ANNOTATION;

use crate::engine::Engine;
use crate::work_queue::Task;
use crate::write::{Target, Write};

/// Time for a claim controller without the fault to act. It doubles with each reminder.
pub const FIRST_REMINDER: Duration = Duration::from_millis(500);

impl Engine {
    pub(in crate::engine) fn remind_of_ended_pod(&mut self, uid: &str) {
        let claim = self.cache.claims.get(uid).filter(|it| self.view().has_outlived_its_pod(it));
        let Some(claim) = claim else { return };
        let seen = self.cache.claim_uids.get(&claim.key).map_or(self.now, |(_, seen)| *seen);
        let (due, task) =
            (seen + FIRST_REMINDER * 2u32.pow(claim.reminders.min(10)), Task::Claim(uid.into()));
        if self.now < due {
            return self.tasks.add_at(due, task);
        }
        let write =
            Write::Annotation(REMINDERS_ANNOTATION, claim.reminders.saturating_add(1).to_string());
        self.send(Target::Claim(claim.info()), claim.version, write, task);
    }
}
