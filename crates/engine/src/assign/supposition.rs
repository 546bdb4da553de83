//! What one search takes to have happened, so that several can build on one another: the members
//! of a gang that are placed already, and the pods that a plan evicts.

use std::collections::{BTreeMap, BTreeSet};

use gpu_dra_crds::Allocation;
use gpu_dra_model::{HostNeeds, Key, PodInfo, Reservation, Uid};

use super::Search;
use crate::snapshot::{Assignment, GpuNode};
use crate::view::View;

pub(super) static NOTHING: Supposition =
    Supposition { gone: BTreeSet::new(), nodes: BTreeMap::new() };

#[derive(Clone, Default)]
pub struct Supposition {
    pub gone: BTreeSet<Key>,
    nodes: BTreeMap<String, OnNode>,
}

#[derive(Clone, Default)]
struct OnNode {
    placed: Vec<Allocation>,
    needs: HostNeeds,
    freed: Vec<Uid>,
}

impl Supposition {
    pub fn place(&mut self, assignment: &Assignment, pod: Option<&PodInfo>) {
        let node = self.nodes.entry(assignment.node.clone()).or_default();
        node.placed.extend(assignment.devices.iter().map(|(_, it)| it.clone()));
        pod.into_iter().for_each(|pod| node.needs.add(&pod.needs));
    }

    pub fn evict(&mut self, View { cache, snapshot, .. }: View, key: &Key) {
        self.gone.insert(key.clone());
        for claim in cache.pod(key).into_iter().flat_map(|pod| cache.claims_of(key, pod)) {
            let is_freed =
                !claim.immediate && cache.live_users(claim).all(|(it, _)| self.gone.contains(it));
            if let Some(node) = snapshot.held_on(&claim.uid).filter(|_| is_freed) {
                self.nodes.entry(node.into()).or_default().freed.push(claim.uid.clone());
            }
        }
    }

    pub(super) fn touches(&self, node: &str) -> bool {
        self.nodes.contains_key(node)
    }

    pub(super) fn placed_on<'a>(
        &'a self,
        node: &str,
    ) -> impl Iterator<Item = &'a Allocation> + use<'a> {
        self.nodes.get(node).into_iter().flat_map(|it| &it.placed)
    }

    pub(super) fn freed_on<'a>(&'a self, node: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.nodes.get(node).into_iter().flat_map(|it| &it.freed).map(String::as_str)
    }

    pub(super) fn needs_on(&self, node: &str) -> Option<&HostNeeds> {
        self.nodes.get(node).map(|it| &it.needs)
    }
}

impl<'a> Search<'a> {
    pub fn supposing(self, supposed: &'a Supposition) -> Self {
        Self { supposed, keeps_apart: self.pod.is_some_and(|(_, it)| it.needs_own_node), ..self }
    }

    /// Where the workload goes on the node once these claims have ended, if need be after a switch
    /// of MIG mode.
    pub fn assignment_without(
        &self,
        node: &GpuNode,
        claims: impl Iterator<Item = &'a str>,
    ) -> Option<Assignment> {
        self.renew_effort();
        let overlay =
            self.view.snapshot.overlay().remove(claims.chain(self.supposed.freed_on(&node.name)));
        self.plan_on(node, overlay, &|_| true)?.assignment
    }

    /// What the pods need, GPUs aside, that are placed on the node or for which room is coming free there.
    pub fn needs_coming_to(&self, node: &str) -> HostNeeds {
        let View { cache, queue, .. } = self.view;
        let is_coming = |it: &&Reservation| {
            let awaits_ending = || queue.get(&it.workload).is_some_and(|it| it.awaits_ending_pods);
            it.heir.is_none() && (it.plan.is_some() || awaits_ending())
        };
        let pods =
            self.reserved_on(node).filter(is_coming).filter_map(|it| cache.pod_of(&it.workload));
        let mut needs = self.supposed.needs_on(node).cloned().unwrap_or_default();
        pods.for_each(|(_, pod)| needs.add(&pod.needs));
        needs
    }

    pub(super) fn must_avoid(&self, node: &str) -> bool {
        self.keeps_apart && self.supposed.placed_on(node).next().is_some()
    }

    /// The node, if nothing but other pods keeps the workload off it.
    pub fn reachable(&self, name: &str) -> Option<&'a GpuNode> {
        let is_reachable = self.is_allowed_on(name)
            && !self.must_avoid(name)
            && self.would_be_accepted_on(name)
            && self.lasting_shortfall(name).is_none();
        self.ready_node(name).filter(|_| is_reachable)
    }
}
