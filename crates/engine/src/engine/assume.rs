//! Devices that we have chosen and not yet written down.
//!
//! They are taken in the snapshot at once, so the next decision cannot give them away while the
//! finalizer, the ledger and the claim's status are being written.

use std::sync::Arc;
use std::time::Duration;

use gpu_dra_model::{Claim, Uid, WorkloadId};

use super::Engine;
use crate::cache::Assumed;
use crate::snapshot::matcher::Grant;
use crate::snapshot::{Assignment, Holding};
use crate::work_queue::Task;
use crate::workload::Workload;

/// Gives the caches a moment to catch up with whatever spoiled an assumed allocation.
const BACKOFF_AFTER_FORGETTING: Duration = Duration::from_millis(20);

pub(super) struct Chosen<'a> {
    pub id: &'a WorkloadId,
    pub workload: &'a Workload,
    pub assignment: Assignment,
    pub grants: Vec<Grant>,
    pub steered: bool,
}

impl Engine {
    /// If any of them cannot be written, all are forgotten.
    pub(super) fn assume(&mut self, together: Vec<Chosen>) {
        let claims = together.iter().flat_map(|it| &it.workload.claims);
        let (peers, is_of_gang): (Arc<[Uid]>, _) =
            (claims.map(|it| it.uid.clone()).collect(), together.len() > 1);
        together.into_iter().for_each(|it| self.assume_one(it, &peers, is_of_gang));
    }

    fn assume_one(
        &mut self,
        Chosen { id, workload, assignment, grants, steered }: Chosen,
        peers: &Arc<[Uid]>,
        is_of_gang: bool,
    ) {
        self.end_plan_for(id);
        self.settle_heir(id, &assignment);
        self.lift_reservation(id);
        let Some(queued) = self.queue.get_mut(id) else { return };
        (queued.stuck_since, queued.cause, queued.over_quota) = (None, None, None);
        // A pod that goes from trial to trial has heard why.
        queued.last_event.take_if(|_| queued.refusals.is_empty());
        let consumer = match id {
            WorkloadId::Pod(key) => Some((key.name.clone(), queued.uid.clone())),
            WorkloadId::Claim(_) => None,
        };

        let mut grants = grants.into_iter();
        for (claim, (_, devices)) in workload.claims.iter().zip(assignment.devices) {
            let (allocation, result) =
                grants.next().map_or((devices, None), |it| (it.allocation, Some(it.result)));
            let assumed = Assumed {
                workload: id.clone(),
                peers: peers.clone(),
                is_of_gang,
                made_at: self.now,
                shareable: claim.shareable,
                in_mig_mode: (self.snapshot.node(&assignment.node))
                    .map_or_else(Vec::new, |it| it.in_mig_mode(&allocation)),
                result,
                consumer: consumer.clone().filter(|_| !claim.immediate),
                committed_on: None,
            };
            self.cache.assumed.insert(claim.uid.clone(), assumed);
            let created = self.cache.claims.get(&claim.uid).map_or(0, |claim| claim.created);
            self.hold(&claim.uid, Some((&assignment.node, Holding { allocation, created })));
            // Other pods that share the claim stop waiting for devices of their own.
            self.enqueue_claim(&claim.uid);
        }
        if let WorkloadId::Pod(key) = id {
            self.note_pick(key, assignment.node, steered);
        }
    }

    /// Ends the claim's assumed allocation if this new version of it settles how that turned out.
    pub(super) fn settle_assumed(&mut self, claim: &Claim) {
        let Some(assumed) = self.cache.assumed.get(&claim.uid) else { return };
        let missed = assumed.committed_on.is_some_and(|version| version < claim.version);
        if claim.is_unallocated() && !missed {
            return;
        }
        let chosen = self.snapshot.held_on(&claim.uid).zip(self.snapshot.held(&claim.uid));
        match claim.node().zip(claim.devices()) {
            Some((node, devices)) if chosen == Some((node, devices)) => {
                self.latencies.push(self.now.saturating_sub(assumed.made_at));
                tracing::info!(claim = %claim.key, node, devices = %serde_json::json!(devices), "allocated");
            }
            _ => self.forget_assumed_with(&claim.uid),
        }
        self.cache.assumed.remove(&claim.uid);
    }

    /// Forgets all that was assumed together with this claim, as far as it still can be.
    pub(super) fn forget_assumed_with(&mut self, uid: &str) {
        let Some(assumed) = self.cache.assumed.get(uid) else { return };
        let (id, peers) = (assumed.workload.clone(), assumed.peers.clone());
        for peer in peers.iter() {
            let open = |it: &Assumed| it.committed_on.is_none() && Arc::ptr_eq(&it.peers, &peers);
            if self.cache.assumed.get(peer).is_some_and(open) {
                self.cache.assumed.remove(peer);
                self.hold(peer, None);
                self.enqueue_claim(peer);
            }
        }
        self.back_off(&id, BACKOFF_AFTER_FORGETTING);
    }

    pub(super) fn back_off(&mut self, id: &WorkloadId, span: Duration) {
        if let Some(queued) = self.queue.get_mut(id) {
            queued.backoff_until = queued.backoff_until.max(self.now + span);
            self.tasks.add_at(queued.backoff_until, Task::Serve(id.clone()));
        }
    }

    pub(super) fn back_off_from(&mut self, id: &WorkloadId, node: &str, span: Duration) {
        if let Some(queued) = self.queue.get_mut(id) {
            queued.node_backoff.retain(|_, until| *until > self.now);
            queued.node_backoff.insert(node.into(), self.now + span);
            self.tasks.add_at(self.now + span, Task::Serve(id.clone()));
        }
    }
}
