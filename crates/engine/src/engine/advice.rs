//! Answers people's questions by the engine's own rules. Nothing here is ever written.

use gpu_dra_model::{Cause, Claim, ClaimState, Key, Reason, WorkloadId};
use gpu_dra_planner::{Capacity, Obstacle};

use super::Engine;
use crate::snapshot::Assignment;
use crate::work_queue::WorkQueue;
use crate::workload::Workload;

#[derive(Clone, Debug, PartialEq)]
pub enum WorkloadStatus {
    /// It needs no devices from this driver.
    NotOurs,
    Allocated(Assignment),
    /// It would get these devices now.
    Fits(Assignment),
    Stuck(Cause),
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeVerdict {
    pub node: String,
    pub outcome: Result<Assignment, Cause>,
    /// If enough is free but in the wrong places: the fewest pods whose leaving would make room.
    pub pods_to_move: Vec<Key>,
}

impl Engine {
    /// For an engine that is only asked, and never decides.
    pub fn drop_tasks(&mut self) {
        self.tasks = WorkQueue::default();
    }

    /// Whether the Node exists and is ready, whatever its agent says.
    pub fn node_is_ready(&self, name: &str) -> bool {
        self.snapshot.hosts.is_ready(name)
    }

    /// Of all nodes that take claims.
    pub fn capacity(&self) -> Capacity {
        self.snapshot.capacity()
    }

    /// The workloads that cannot be served, and why.
    pub fn pending(&self) -> Vec<(WorkloadId, Cause)> {
        let view = self.view();
        // Many pods usually wait for the same thing, and each search covers the whole cluster.
        let mut shortages: Vec<(&WorkloadId, Workload, Cause)> = Vec::new();
        let stuck = |id| {
            let workload = self.open_workload(id)?;
            let search = view.search(id, &workload);
            let known =
                || shortages.iter().find(|(id, it, _)| view.search(id, it).is_like(&search));
            if let Some(cause) = view.wrong_configuration(id).or_else(|| Some(known()?.2.clone())) {
                return Some((id.clone(), cause));
            }
            let diagnosis = (!search.fits_on(search.all_nodes()))
                .then(|| search.diagnose(search.all_nodes()))??;
            drop(search);
            shortages.extend(diagnosis.lacks_gpus.then(|| (id, workload, diagnosis.cause.clone())));
            Some((id.clone(), diagnosis.cause))
        };
        let pending = self.queue.ids().filter_map(stuck).collect();
        self.snapshot.matcher.iter().for_each(|matcher| matcher.forget_unused());
        pending
    }

    pub fn status(&self, id: &WorkloadId) -> WorkloadStatus {
        let view = self.view();
        let misplaced = || {
            self.scheduler_allocates().then(|| view.misplaced(id, view.workload(id).as_ref()))?
        };
        if let Some(cause) = view.wrong_configuration(id).or_else(misplaced) {
            return WorkloadStatus::Stuck(cause);
        }
        let Some(workload) = self.open_workload(id) else { return self.without_workload(id) };
        let search = view.search(id, &workload);
        let stuck = || Some(WorkloadStatus::Stuck(search.diagnose(search.all_nodes())?.cause));
        search
            .steer(search.all_nodes())
            .map(WorkloadStatus::Fits)
            .or_else(stuck)
            .unwrap_or(WorkloadStatus::NotOurs)
    }

    /// The verdict on each node, for a workload that has yet to be allocated.
    pub fn by_node(&self, id: &WorkloadId) -> Vec<NodeVerdict> {
        let workload =
            self.open_workload(id).filter(|_| self.view().wrong_configuration(id).is_none());
        let Some(workload) = workload else { return Vec::new() };
        let search = self.view().search(id, &workload);
        let verdict = |(name, node)| {
            search.renew_effort();
            let outcome = search.best([name]).ok_or_else(|| {
                let diagnosis =
                    search.is_allowed_on(name).then(|| search.diagnose([name].into_iter()));
                diagnosis.flatten().map_or_else(|| search.ruled_out(), |it| it.cause)
            });
            let is_fragmented =
                outcome.as_ref().is_err_and(|it| it.reason == Obstacle::Fragmented.into());
            let pods_to_move = if is_fragmented { search.fewest_to_move(node) } else { Vec::new() };
            NodeVerdict { node: String::from(name), outcome, pods_to_move }
        };
        self.snapshot.reported().map(verdict).collect()
    }

    /// Like [`Self::status`], and what fits counts as allocated from then on. A claim is taken on
    /// its own whatever its `allocationMode`.
    pub fn rehearse(&mut self, id: &WorkloadId) -> WorkloadStatus {
        if let (WorkloadId::Claim(_), Some(claim)) = (id, self.cache.claim_named(id.key())) {
            self.queue.admit(id.clone(), &claim.uid, claim.created, None, self.now);
        }
        let status = self.status(id);
        if let (WorkloadStatus::Fits(fit), Some(workload)) = (&status, self.view().workload(id)) {
            for (wanted, (_, devices)) in workload.claims.iter().zip(&fit.devices) {
                let for_plain_request = || Claim {
                    key: id.key().sibling(&wanted.uid),
                    uid: wanted.uid.clone(),
                    owning_pod: self.cache.pod_of(id).map(|(_, pod)| pod.uid.clone()),
                    plain_for: Some(id.key().clone()),
                    ..Claim::default()
                };
                let claim =
                    self.cache.claims.get(&wanted.uid).cloned().unwrap_or_else(for_plain_request);
                let state = ClaimState::Ours {
                    node: Some(fit.node.clone()),
                    devices: Some(devices.clone()),
                };
                self.set_claim(&claim.key.clone(), Some(Claim { state, ..claim }));
            }
            self.planner.note_demand(workload.requests.as_deref().unwrap_or_default());
        }
        if let (WorkloadStatus::Fits(it) | WorkloadStatus::Allocated(it), WorkloadId::Pod(key)) =
            (&status, id)
        {
            self.note_pick(key, it.node.clone(), false);
        }
        status
    }

    /// What the workload has yet to get, if whoever allocates will still serve it.
    fn open_workload(&self, id: &WorkloadId) -> Option<Workload> {
        let is_served = if self.scheduler_allocates() {
            self.cache.pod_of(id).is_none_or(|(_, pod)| pod.node.is_none())
        } else {
            self.queue.get(id).is_some()
        };
        is_served.then(|| self.view().workload(id))?
    }

    fn without_workload(&self, id: &WorkloadId) -> WorkloadStatus {
        let is_bound = self.cache.pod_of(id).is_some_and(|(_, pod)| pod.node.is_some());
        let mut assignment = None;
        for (name, claim) in self.cache.entries(id) {
            let stuck = |cause: Cause| WorkloadStatus::Stuck(cause.about_claim(name));
            let Some(claim) = claim else {
                let message = "its ResourceClaim or template does not exist; create it";
                return stuck(Cause::new(Reason::MissingClaim, message));
            };
            let mut classes = claim.class_names().filter(|_| claim.is_unallocated());
            if let Some(class) = classes.find(|it| !self.cache.classes.contains_key(*it)) {
                return stuck(claim.missing_class(class));
            }
            let is_kept =
                if self.scheduler_allocates() { is_bound } else { !claim.reserved_for.is_empty() };
            if !is_kept && (claim.deleting || claim.deallocation_requested) {
                let message = "it is being released or deleted; try again in a moment";
                return stuck(Cause::new(Reason::ClaimReleasing, message));
            }
            let entered = || self.snapshot.entries(&claim.uid).next().map(|(_, it)| &it.allocation);
            if let Some(node) = claim.node() {
                let all = assignment
                    .get_or_insert_with(|| Assignment { node: node.into(), devices: Vec::new() });
                all.devices
                    .extend(claim.devices().or_else(entered).map(|it| (name.into(), it.clone())));
            }
        }
        assignment.map_or(WorkloadStatus::NotOurs, WorkloadStatus::Allocated)
    }
}
