//! Keeps the node's ResourceSlices in step with its status, whoever deletes or changes them.
//!
//! The scheduler and the controller must never allocate on a node at once. The controller stays away
//! while the status has the condition `SlicesPublished`, so that comes before the first slice and
//! goes after the last.

use std::collections::BTreeMap;
use std::time::Duration;

use gpu_dra_crds::{Allocation, Failure, NodeAllocationStateStatus};
use gpu_dra_v1::names::pool_name;
use gpu_dra_v1::{Abilities, Counters, Offer, SliceWrite, emptied_former_pool, slices, writes};
use k8s_openapi::api::resource::v1::ResourceSlice;

use crate::agent::{Retry, Turn};
use crate::{Agent, NodeReason, Now, Step, StepError, StepResult};

/// How long the watch may take to show our own writes.
const ECHO_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the scheduler may go on allocating from slices that have been replaced.
const SCHEDULER_LAG: Duration = Duration::from_secs(1);
/// How long the former pool stays empty before the present one appears. Allocations that the
/// scheduler made from it meanwhile reach the claims, and are then left out.
const RENAME_PAUSE: Duration = Duration::from_secs(5);
/// The same between the last slice and the controller's first allocation.
const HANDOVER_PAUSE: Duration = RENAME_PAUSE;

#[derive(Clone, Debug, Default)]
pub(in crate::agent) struct Pool {
    abilities: Option<Abilities>,
    /// The server may have been replaced by one with other abilities.
    is_in_doubt: bool,
    watch_error: Option<String>,
    seen: Option<Vec<ResourceSlice>>,
    plan: Option<Publication>,
    is_busy: bool,
    /// What was written and has not been shown by the watch yet.
    awaited: Option<Vec<ResourceSlice>>,
    written_at: Duration,
    retry: Retry,
    is_settled: bool,
    /// The controller allocates, and the scheduler can no longer go by any slice.
    is_withdrawn: bool,
}

#[derive(Clone, Debug)]
struct Publication {
    offer: Offer,
    wanted: Vec<ResourceSlice>,
    writes: Vec<SliceWrite>,
    /// The writes put the present pool in the place of the emptied former one.
    is_rename: bool,
}

impl Pool {
    pub fn see(&mut self, slices: Vec<ResourceSlice>) {
        if self.seen.as_ref() != Some(&slices) {
            self.retry.forget_refusals();
        }
        self.awaited.take_if(|written| writes(written, &slices).is_empty());
        (self.seen, self.plan) = (Some(slices), None);
    }

    pub fn watch_failed(&mut self, error: StepError) {
        (self.is_in_doubt, self.watch_error) = (true, Some(error.to_string()));
    }

    pub fn probed(&mut self, result: StepResult<Abilities>, now: Now) {
        self.is_busy = false;
        match result {
            Ok(abilities) => (self.abilities, self.plan) = (Some(abilities), None),
            Err(error) => self.failed(error, now),
        }
    }

    pub fn written(&mut self, result: StepResult, now: Now) {
        (self.is_busy, self.written_at) = (false, now.elapsed);
        if let Err(error) = result {
            self.failed(error, now);
        }
    }

    fn failed(&mut self, error: StepError, now: Now) {
        (self.awaited, self.is_in_doubt) = (None, true);
        self.retry.write_failed(error, now);
    }

    /// The status that the scheduler goes by, once it can go by no earlier one.
    pub fn settled(&self) -> Option<&NodeAllocationStateStatus> {
        self.plan.as_ref().filter(|_| self.is_settled).map(|plan| &plan.offer.status)
    }

    pub fn why_not_partitionable(&self) -> Option<Failure> {
        let message = "the API server has partitionable devices switched off, so only whole GPUs \
            and MIG instances that exist are offered; turn on the feature gate \
            DRAPartitionableDevices in the API server and the scheduler, or cut instances with a \
            layout";
        (self.abilities?.counters == Counters::Nowhere)
            .then(|| NodeReason::FeatureGateOff.because(message))
    }
}

impl Agent {
    pub(in crate::agent) fn publish_pool(&mut self, turn: &mut Turn) {
        if !self.is_v1() {
            return;
        }
        if !self.scheduler_allocates() {
            return self.withdraw_pool(turn);
        }
        self.plan_pool();
        let is_announced = self.report.seen_status().is_some_and(|it| it.is_published());
        let pool = &mut self.pool;
        pool.is_settled = false;
        // The slices are watched only once it is known who allocates.
        if pool.is_busy || pool.seen.is_none() {
            return;
        }
        if pool.awaited.is_some() {
            if !turn.reached(pool.written_at + ECHO_TIMEOUT) {
                return;
            }
            let error = "the ResourceSlices do not stay as they are written";
            pool.failed(StepError::Failed(error.into()), turn.now);
            self.report.touch(turn.now);
        }
        if !turn.reached(pool.retry.at) {
            return;
        }
        if std::mem::take(&mut pool.is_in_doubt) || pool.abilities.is_none() {
            pool.is_busy = true;
            return turn.start(Step::ProbeSlices);
        }
        let Some(plan) = &pool.plan else { return };
        if plan.writes.is_empty() {
            if std::mem::take(&mut pool.retry).lasting().is_some() {
                self.report.touch(turn.now);
            }
            pool.is_settled = turn.reached(pool.written_at + SCHEDULER_LAG);
        } else if (is_announced || pool.seen.iter().any(|it| !it.is_empty()))
            && (!plan.is_rename || turn.reached(pool.written_at + RENAME_PAUSE))
        {
            (pool.is_busy, pool.awaited) = (true, Some(plan.wanted.clone()));
            turn.start(Step::WriteSlices(plan.writes.clone()));
        }
    }

    /// Whether the scheduler may allocate from the node's slices, or soon will.
    pub(in crate::agent) fn is_published(&self) -> bool {
        let had_slices = self.report.previous.iter().any(|it| it.is_published())
            || self.pool.seen.iter().any(|it| !it.is_empty());
        self.scheduler_allocates() || self.is_v1() && had_slices && !self.pool.is_withdrawn
    }

    fn withdraw_pool(&mut self, turn: &mut Turn) {
        let pool = &mut self.pool;
        let Some(seen) = pool.seen.as_ref().filter(|_| !pool.is_busy) else { return };
        let is_withdrawn = seen.is_empty() && turn.reached(pool.written_at + HANDOVER_PAUSE);
        if std::mem::replace(&mut pool.is_withdrawn, is_withdrawn) != is_withdrawn {
            self.report.touch(turn.now);
        }
        let echo = pool.awaited.as_ref().map_or(Duration::ZERO, |_| pool.written_at + ECHO_TIMEOUT);
        if seen.is_empty() {
            pool.retry = Retry::default();
        } else if turn.reached(pool.retry.at.max(echo)) {
            (pool.is_busy, pool.awaited) = (true, Some(Vec::new()));
            turn.start(Step::WriteSlices(writes(&[], seen)));
        }
    }

    pub(in crate::agent) fn why_not_published(&self) -> Option<Failure> {
        let is_blind = self.pool.seen.is_none() || self.claims.granted.is_none();
        let unlisted = self.pool.watch_error.as_deref().filter(|_| is_blind);
        let outlook = match self.pool.retry.refusals {
            0 => "The agent keeps trying",
            _ => {
                "The agent tries for half an hour, and then when its devices change or it restarts"
            }
        };
        let message = format!(
            "{}. The scheduler goes by the slices as they are; check gpu-dra's roles and admission \
             policies. {outlook}",
            unlisted.or(self.pool.retry.lasting())?
        );
        Some(NodeReason::CannotPublish.because(message))
    }

    fn plan_pool(&mut self) {
        let (Some(status), Some(granted), Some(abilities), Some(seen)) =
            (self.report.composed(), &self.claims.granted, self.pool.abilities, &self.pool.seen)
        else {
            return;
        };
        let (node, pool) = (&self.config.node, pool_name(&self.config.node));
        let held = |is_counted| {
            let claims = granted.values().filter(|claim| (claim.pool == pool) == is_counted);
            claims.flat_map(|claim| claim.held_devices()).map(String::from).collect()
        };
        let (allocated, uncounted, lingering) = (held(true), held(false), self.lingering());
        let is_current = |Publication { offer, .. }: &Publication| {
            (&offer.status, &offer.allocated, &offer.uncounted, &offer.lingering)
                == (status, &allocated, &uncounted, &lingering)
        };
        if !self.pool.plan.as_ref().is_some_and(is_current) {
            let offer = Offer { status: status.clone(), allocated, uncounted, lingering };
            let emptied = emptied_former_pool(node, seen);
            let is_rename = emptied.is_none() && seen.iter().any(|it| it.spec.pool.name == *node);
            let wanted = emptied.unwrap_or_else(|| slices(node, &offer, abilities, seen));
            if self.pool.plan.as_ref().is_some_and(|last| last.wanted != wanted) {
                self.pool.retry.forget_refusals();
            }
            self.pool.plan =
                Some(Publication { writes: writes(&wanted, seen), offer, wanted, is_rename });
        }
    }

    /// What is taken without any claim showing it. One that the kubelet has unprepared goes within
    /// moments, which a prepare call waits out.
    fn lingering(&self) -> BTreeMap<String, Allocation> {
        let lingers = |uid: &String| {
            let progress = &self.progress[uid];
            progress.release.as_ref().is_some_and(|it| progress.prepared || it.is_stuck())
        };
        let records = self.checkpoint.claims.iter().filter(|(uid, _)| lingers(uid));
        let is_unknown = |uid| self.claims.granted.iter().all(|all| !all.contains_key(uid));
        let half_done = self.claims.half_done.iter().filter(|(uid, _)| is_unknown(*uid));
        let held = records.map(|(uid, record)| (uid, &record.allocation)).chain(half_done);
        held.map(|(uid, devices)| (uid.clone(), devices.clone())).collect()
    }
}
