//! Kubernetes' own part: the scheduler's DRA plugin, the resourceclaim controller and the garbage collector.

use gpu_dra_crds::classic::{
    AllocationMode, AllocationResult, Consumer, PodSchedulingContext, ResourceClaim,
};

use crate::api::{self, Pod, name_of, uid_of};
use crate::promises::Verdict;
use crate::world::World;

pub(crate) fn node_of(claim: &ResourceClaim) -> Option<&str> {
    claim.status.allocation.as_ref().and_then(AllocationResult::node)
}

fn is_delayed(claim: &ResourceClaim) -> bool {
    claim.spec.allocation_mode == AllocationMode::WaitForFirstConsumer
}

impl World {
    /// One attempt for a pod. The next is planned too, for as long as the pod exists.
    pub fn schedule(&mut self, name: String) -> Verdict {
        let Some(pod) = self
            .api
            .pods
            .get(&name)
            .filter(|pod| pod.metadata.deletion_timestamp.is_none())
            .cloned()
        else {
            return Ok(());
        };
        let usable = |(_, claim): &(String, String)| {
            let claim = self.api.claims.get(claim)?;
            let is_going =
                claim.metadata.deletion_timestamp.is_some() || claim.status.deallocation_requested;
            (!is_going && (is_delayed(claim) || node_of(claim).is_some())).then(|| claim.clone())
        };
        let claims: Option<Vec<ResourceClaim>> = pod.claims.iter().map(usable).collect();
        let chosen = match (claims, &pod.node) {
            (None, _) => None,
            (Some(claims), None) if self.api.is_v1 => self.attempt_on_v1(&pod, &claims),
            (Some(claims), None) => self.attempt(&pod, &claims),
            (Some(claims), Some(node)) => {
                self.serve_bound_pod(&pod, node, &claims);
                None
            }
        };
        match chosen {
            // Between reserving and binding, the claims can change without the scheduler noticing.
            Some(node) => self.clock.soon(move |world| world.bind(name, node)),
            None => self.clock.within(500..3000, move |world| world.schedule(name)),
        }
        Ok(())
    }

    /// The node to bind the pod to, if all its claims are there.
    fn attempt(&mut self, pod: &Pod, claims: &[ResourceClaim]) -> Option<String> {
        let name = name_of(&pod.metadata);
        let answers =
            self.api.contexts.get(name).map(|context| context.status.resource_claims.clone());
        let answer = |entry: &str| answers.iter().flatten().find(|answer| answer.name == entry);
        let entries = pod.claims.iter().map(|(entry, _)| entry.as_str()).zip(claims);
        let pending: Vec<&str> =
            entries.filter(|(_, claim)| node_of(claim).is_none()).map(|(entry, _)| entry).collect();
        let open = self
            .nodes
            .iter()
            .filter(|node| node.refused_until <= self.clock.now)
            .map(|node| node.name.clone());
        let feasible: Vec<String> = open
            .filter(|node| claims.iter().filter_map(node_of).all(|there| there == node))
            .filter(|node| {
                pending
                    .iter()
                    .filter_map(|entry| answer(entry))
                    .all(|it| !it.unsuitable_nodes.contains(node))
            })
            .collect();

        let Some(node) = self.clock.choose(feasible.iter().cloned()) else {
            self.free_one_claim(pod, claims);
            return None;
        };
        if pending.is_empty() {
            claims.iter().for_each(|claim| self.reserve(pod, claim));
            return Some(node);
        }
        let selects = pending.len() == 1 || pending.iter().all(|entry| answer(entry).is_some());
        self.write_context(pod, |context| {
            if feasible.iter().any(|node| !context.spec.potential_nodes.contains(node)) {
                context.spec.potential_nodes = feasible;
            }
            if selects {
                context.spec.selected_node = node;
            }
        });
        None
    }

    fn free_one_claim(&mut self, pod: &Pod, claims: &[ResourceClaim]) {
        let is_only_ours = |claim: &&ResourceClaim| {
            let mut consumers = claim.status.reserved_for.iter();
            node_of(claim).is_some()
                && is_delayed(claim)
                && consumers.all(|it| it.uid == uid_of(&pod.metadata))
        };
        let Some(claim) = self.clock.choose(claims.iter().filter(is_only_ours)) else { return };
        note!(self, "the scheduler asks to deallocate {}", uid_of(&claim.metadata));
        self.api.edit(name_of(&pod.metadata), |context: &mut PodSchedulingContext| {
            context.spec.selected_node.clear()
        });
        self.api.edit(name_of(&claim.metadata), |claim: &mut ResourceClaim| {
            claim.status.reserved_for.clear();
            claim.status.deallocation_requested = true;
        });
    }

    fn bind(&mut self, name: String, node: String) -> Verdict {
        if self.api.pods.contains_key(&name) {
            note!(self, "the scheduler binds {name} to {node}");
            self.api.edit(&name, |pod: &mut Pod| pod.node = Some(node));
            self.api.remove::<PodSchedulingContext>(&name);
            self.admit_pod(&name);
        }
        self.schedule(name)
    }

    /// What the resourceclaim controller does for a pod that has a node already.
    fn serve_bound_pod(&mut self, pod: &Pod, node: &str, claims: &[ResourceClaim]) {
        claims
            .iter()
            .filter(|claim| node_of(claim).is_some())
            .for_each(|claim| self.reserve(pod, claim));
        if !self.api.is_v1 && claims.iter().any(|claim| node_of(claim).is_none()) {
            self.write_context(pod, |context| context.spec.selected_node = node.into());
        }
    }

    pub fn reserve(&mut self, pod: &Pod, claim: &ResourceClaim) {
        let consumer = Consumer::pod(name_of(&pod.metadata), uid_of(&pod.metadata));
        if !claim.status.reserved_for.contains(&consumer) {
            let mut reserved = claim.clone();
            reserved.status.reserved_for.push(consumer);
            if api::validate(claim, &reserved).is_ok() {
                self.api.put(reserved);
            }
        }
    }

    fn write_context(&mut self, pod: &Pod, edit: impl FnOnce(&mut PodSchedulingContext)) {
        let name = name_of(&pod.metadata);
        let new = || PodSchedulingContext {
            metadata: api::metadata(name, Some(pod), self.clock.wall()),
            ..Default::default()
        };
        let mut context = self.api.contexts.get(name).cloned().unwrap_or_else(new);
        edit(&mut context);
        self.api.put(context);
    }

    /// Drops the reservations of pods that are gone, and deletes what they owned.
    pub fn collect_garbage(&mut self) -> Verdict {
        let is_gone = |pod: &String| !self.api.pods.contains_key(pod);
        let contexts: Vec<String> =
            self.api.contexts.keys().filter(|pod| is_gone(pod)).cloned().collect();
        let (mut unreserved, mut orphans) = (Vec::new(), Vec::new());
        for (name, claim) in &self.api.claims {
            if claim.status.reserved_for.iter().any(|consumer| is_gone(&consumer.name)) {
                let mut claim = claim.clone();
                claim.status.reserved_for.retain(|consumer| !is_gone(&consumer.name));
                claim.status.deallocation_requested =
                    claim.status.reserved_for.is_empty() && is_delayed(&claim);
                unreserved.push(claim);
            }
            if claim.metadata.owner_references.iter().flatten().any(|owner| is_gone(&owner.name)) {
                orphans.push(name.clone());
            }
        }
        contexts.iter().for_each(|name| self.api.remove::<PodSchedulingContext>(name));
        for mut claim in unreserved {
            if self.api.is_v1 && std::mem::take(&mut claim.status.deallocation_requested) {
                self.release_on_v1(claim);
            } else {
                self.api.put(claim);
            }
        }
        if self.api.is_v1 {
            self.finalize_on_v1();
        }
        orphans.iter().for_each(|name| self.api.delete_claim(name));
        Ok(())
    }
}
