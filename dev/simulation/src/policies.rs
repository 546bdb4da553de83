//! Priorities, gangs, movable pods and a quota, for the schedules that are played with them.

use std::collections::BTreeMap;
use std::time::Duration;

use gpu_dra_crds::NodeAllocationState;
use gpu_dra_crds::names::{
    GANG_LABEL, GANG_SIZE_ANNOTATION, MOVABLE_ANNOTATION, RESERVED_ANNOTATION,
};
use gpu_dra_engine::Involved;
use gpu_dra_kube::{Kind, Object, Reply};
use gpu_dra_model::{Reservation, Rule};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::json;

use crate::api::{NAMESPACE, Pod, name_of, parse, uid_of};
use crate::promises::{Broken, Promise, Verdict, handle_of};
use crate::world::World;

/// Any two of these fit on one GPU.
const MEMBERS: [&[&str]; 2] = [&["small"], &["half"]];
/// In memory slices of an A30. Every pod and every gang stays within it on its own.
const LIMIT: u32 = 6;

#[derive(Default)]
pub(crate) struct Policies {
    has_limit: bool,
    /// The quota was deleted, or a leader wrote without its Lease and so counted apart from the other.
    limit_may_be_passed: bool,
    /// By uid: every pod that there has been.
    pods: BTreeMap<String, Pod>,
    /// By plan: all that any node has shown of it.
    plans: BTreeMap<String, Vec<Reservation>>,
}

fn gang_of(pod: &Pod) -> Option<&String> {
    pod.metadata.labels.as_ref()?.get(GANG_LABEL)
}

impl World {
    pub fn set_policies(&mut self) {
        self.settings.preemption = self.clock.chance(0.7);
        self.settings.gang_timeout = Duration::from_secs(self.clock.pick(&[5, 20]));
        self.settings.move_interval = Duration::from_secs(1);
        let gpus = || self.nodes.iter().flat_map(|it| &it.gpus);
        let has_limit = gpus().all(|it| !it.model.profiles.is_empty()) && self.clock.chance(0.5);
        if has_limit {
            let limit = self.nodes[0].gpus[0].model.memory_mib * (1 << 20) / 4 * u64::from(LIMIT);
            let quota = json!({"metadata": {"name": "all"}, "spec": {"namespaces": [NAMESPACE], "limit": limit}});
            self.api.fixtures.push((Kind::Quota, Object::Quota(parse(quota)), true));
        }
        self.policies = Some(Policies { has_limit, ..Policies::default() });
    }

    /// Creates a gang of two, or else one pod with a priority.
    pub fn create_with_policies(&mut self) -> Verdict {
        let priority = self.clock.pick(&[0, 0, 1, 2]);
        if self.clock.chance(0.25) {
            let gang = format!("gang{}", self.pods_created);
            for _ in 0..2 {
                let wanted = self.clock.pick(&MEMBERS);
                self.create_pod_with(Some(wanted), |pod| {
                    (pod.priority, pod.node) = (priority, None);
                    pod.metadata.labels = Some([(GANG_LABEL.into(), gang.clone())].into());
                    pod.metadata.annotations =
                        Some([(GANG_SIZE_ANNOTATION.into(), "2".into())].into());
                })?;
            }
        } else {
            let is_movable = self.clock.chance(0.6).to_string();
            self.create_pod_with(None, |pod| {
                let owner = OwnerReference {
                    uid: name_of(&pod.metadata).into(),
                    controller: Some(true),
                    ..Default::default()
                };
                (pod.priority, pod.metadata.owner_references) = (priority, Some(vec![owner]));
                pod.metadata.annotations = Some([(MOVABLE_ANNOTATION.into(), is_movable)].into());
            })?;
        }
        Ok(())
    }

    pub fn note_pod(&mut self, pod: &Pod) {
        self.policies
            .iter_mut()
            .for_each(|it| _ = it.pods.insert(uid_of(&pod.metadata).into(), pod.clone()));
    }

    /// Nothing replaces a member here, so one that is left alone would wait for ever.
    pub fn delete_lone_members(&mut self) {
        let is_alone = |pod: &&Pod| gang_of(pod).is_some() && self.members_beside(pod).count() == 1;
        let lone = Vec::from_iter(
            self.api.pods.values().filter(is_alone).map(|it| name_of(&it.metadata).to_owned()),
        );
        lone.iter().for_each(|pod| self.delete_pod(pod, false));
    }

    fn members_beside<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Pod> {
        let staying = self.api.pods.values().filter(|it| it.metadata.deletion_timestamp.is_none());
        staying.filter(move |it| gang_of(pod).is_some() && gang_of(it) == gang_of(pod))
    }

    pub fn note_plans(&mut self, state: &NodeAllocationState) {
        let shown = state.metadata.annotations.iter().flat_map(|it| it.get(RESERVED_ANNOTATION));
        for it in shown.flat_map(|text| Reservation::decode(text)) {
            if let Some((plan, policies)) = it.plan.clone().zip(self.policies.as_mut()) {
                policies.plans.entry(plan).or_default().push(it);
            }
        }
    }

    /// The Eviction API.
    pub fn evict(&mut self, Involved { id, uid }: &Involved) -> Result<Reply, Broken> {
        let is_justified =
            self.policies.as_ref().is_some_and(|it| it.justify(uid, self.settings.preemption));
        Promise::EvictsByPlan.unless((!is_justified).then(|| format!("{uid} is evicted")))?;
        if self.api.pods.get(&id.key().name).is_none_or(|it| uid_of(&it.metadata) != uid) {
            return Ok(Reply::NotFound);
        }
        self.tally.evictions += 1;
        self.delete_pod(&id.key().name, false);
        Ok(Reply::Done)
    }

    /// After any write of a claim.
    pub fn check_limit(&self) -> Verdict {
        let handles = self
            .api
            .claims
            .values()
            .filter_map(handle_of)
            .filter(|it| it.allocation.parent_claim.is_none());
        let size = |it: gpu_dra_crds::Handle| {
            4 * it.allocation.gpus().len() as u32
                + it.allocation.slices().iter().map(|it| it.placement.size).sum::<u32>()
        };
        let applies =
            self.policies.as_ref().is_some_and(|it| it.has_limit && !it.limit_may_be_passed);
        let used: u32 = handles.take_while(|_| applies).map(size).sum();
        Promise::KeepsLimit
            .unless((used > LIMIT).then(|| format!("{used} memory slices are allocated")))
    }

    pub fn excuse_the_limit(&mut self) {
        self.policies.iter_mut().for_each(|it| it.limit_may_be_passed = true);
    }

    /// A member that runs while the other of its gang has no devices.
    pub fn partly_allocated_gang(&self) -> Option<String> {
        let has_devices =
            |pod: &Pod| self.api.claims.get(&pod.claims[0].1).and_then(handle_of).is_some();
        let is_partial = |pod: &&Pod| {
            let members = || self.members_beside(pod);
            members().any(|it| it.node.is_some() && has_devices(it)) && !members().all(has_devices)
        };
        self.api.pods.values().find(is_partial).and_then(gang_of).cloned()
    }
}

impl Policies {
    /// A gang may be ended at any time. Anyone else needs a stored plan with a place for all concerned.
    fn justify(&self, uid: &str, preempts: bool) -> bool {
        let victim = &self.pods[uid];
        let is_whole = |plan: &Vec<Reservation>| {
            let named =
                plan.iter().flat_map(|it| it.victims.iter().map(move |victim| (it, victim)));
            let Some((first, named)) = { named }.find(|(_, it)| it.uid == uid) else {
                return false;
            };
            let claimant = &self.pods[&first.uid];
            let has_place = plan.iter().any(|it| it.heir.is_none() && !it.devices.is_empty());
            let has_new_place =
                plan.iter().flat_map(|it| &it.heir).any(|it| it.owner == name_of(&victim.metadata));
            let is_marked =
                victim.metadata.annotations.iter().flatten().any(|(_, it)| it == "true");
            has_place
                && match named.rule {
                    Rule::Priority => preempts && victim.priority < claimant.priority,
                    Rule::Move => {
                        is_marked && has_new_place && victim.priority <= claimant.priority
                    }
                    Rule::Quota | Rule::Gang => false,
                }
        };
        gang_of(victim).is_some() || self.plans.values().any(is_whole)
    }
}
