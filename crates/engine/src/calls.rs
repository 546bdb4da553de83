//! Keeps each object to one call at a time, and spaces out the retries.

use std::collections::BTreeMap;
use std::time::Duration;

use gpu_dra_model::{Cause, Version};

use crate::work_queue::Task;
use crate::write::{Action, Involved, Reply, Target};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
/// After a conflict the watch brings the newer version. This is how long we wait for that.
const CATCH_UP: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Calls {
    /// The last call on each target, until it has succeeded.
    unfinished: BTreeMap<Target, Attempt>,
    actions: Vec<Action>,
    /// By the object that refuses their writes for good.
    pub refused: BTreeMap<Target, BTreeMap<Involved, Refused>>,
}

pub struct Refused {
    pub times: u32,
    /// What the workload was told, and when.
    pub told: (Cause, Duration),
}

#[derive(Clone)]
pub struct Attempt {
    progress: Progress,
    /// What to look at when the target takes calls again.
    pub task: Task,
    pub planned_on: Version,
    /// How many before it have failed.
    pub failures: u32,
}

#[derive(Clone)]
enum Progress {
    InFlight,
    /// It waits until the cache has a newer version, or until this time.
    Stale(Duration),
    BackingOff(Duration),
}

impl Calls {
    pub fn is_open(&self, target: &Target, version: Version, now: Duration) -> bool {
        self.unfinished.get(target).is_none_or(|last| match last.progress {
            Progress::InFlight => false,
            Progress::Stale(until) => version > last.planned_on || now >= until,
            Progress::BackingOff(until) => now >= until,
        })
    }

    /// Queues the action if its target takes calls. `task` runs once it is answered.
    pub fn send(&mut self, action: Action, task: Task, now: Duration) -> bool {
        let (target, planned_on) = (&action.target, action.version);
        if !self.is_open(target, planned_on, now) {
            return false;
        }
        let failures = self.unfinished.get(target).map_or(0, |last| last.failures);
        let attempt = Attempt { progress: Progress::InFlight, task, planned_on, failures };
        self.unfinished.insert(target.clone(), attempt);
        self.actions.push(action);
        true
    }

    /// Returns the call that was answered, and when its target takes another if not at once.
    pub fn completed<T>(
        &mut self,
        target: &Target,
        reply: &Reply<T>,
        now: Duration,
    ) -> Option<(Attempt, Option<Duration>)> {
        let last = self.unfinished.get_mut(target)?;
        let answered = last.clone();
        let backoff = (FIRST_BACKOFF * 2u32.pow(last.failures.min(10))).min(LONGEST_BACKOFF);
        let until = match reply {
            Reply::Object(_) | Reply::Done | Reply::NotFound => {
                return Some((self.unfinished.remove(target)?, None));
            }
            Reply::Conflict => {
                last.progress = Progress::Stale(now + CATCH_UP);
                return Some((answered, Some(now + CATCH_UP)));
            }
            Reply::Failed { retry_after: Some(asked) } => {
                now + backoff.max(LONGEST_RETRY_AFTER.min(*asked))
            }
            Reply::Failed { retry_after: None } | Reply::Refused(_) => now + backoff,
        };
        last.failures = last.failures.saturating_add(1);
        last.progress = Progress::BackingOff(until);
        Some((answered, Some(until)))
    }

    /// Counts a refusal for good.
    pub fn refuse(
        &mut self,
        target: Target,
        workload: Involved,
        cause: &Cause,
        now: Duration,
    ) -> &Refused {
        let told = (cause.clone(), now);
        let workloads = self.refused.entry(target).or_default();
        let refused = workloads.entry(workload).or_insert(Refused { times: 0, told: told.clone() });
        refused.times += 1;
        if refused.told.0 != *cause {
            refused.told = told;
        }
        refused
    }

    /// Holds calls back as a conflict would, because a read has shown that the cache is behind.
    pub fn wait_for_cache(&mut self, target: Target, task: Task, now: Duration) -> Duration {
        let progress = Progress::Stale(now + CATCH_UP);
        self.unfinished.insert(target, Attempt { progress, task, planned_on: 0, failures: 0 });
        now + CATCH_UP
    }

    /// The targets with a call in flight that follows no failure.
    pub fn first_tries(&self) -> impl Iterator<Item = &Target> {
        let is_first = |it: &Attempt| matches!(it.progress, Progress::InFlight) && it.failures == 0;
        self.unfinished.iter().filter(move |(_, it)| is_first(it)).map(|(target, _)| target)
    }

    pub fn forget_old_failures(&mut self, now: Duration) {
        self.unfinished.retain(|_, last| match last.progress {
            Progress::InFlight => true,
            Progress::Stale(until) | Progress::BackingOff(until) => until + LONGEST_BACKOFF > now,
        });
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }
}
