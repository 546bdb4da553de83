//! The pods, claims, classes and parameters that the engine knows of.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use gpu_dra_crds::ParametersStatus;
use gpu_dra_model::{
    AllocatedBy, Budget, Cause, Claim, ClaimSource, Class, Key, Parameters, ParametersKind,
    PodInfo, Quota, SchedulingContext, Uid, Version, WorkloadId,
};

/// What messages call the claim for several plain requests, which has no name in its pod.
const PLAIN_ENTRY: &str = "limits";

#[derive(Default)]
pub struct Cache {
    pub claims: BTreeMap<Uid, Claim>,
    /// By a claim's key: its uid, and when its present version arrived.
    pub claim_uids: BTreeMap<Key, (Uid, Duration)>,
    /// By claim. The node and the devices are the claim's holding in the snapshot.
    pub assumed: BTreeMap<Uid, Assumed>,
    /// Claims that still have a ledger entry and are known for certain to be deleted.
    pub gone: BTreeSet<Uid>,
    pub classes: BTreeMap<String, Class>,
    pub contexts: BTreeMap<Key, SchedulingContext>,
    pub pods: BTreeMap<Key, (Version, PodInfo)>,
    /// By a claim's key, whether or not it exists: the pods that name it.
    pub named_by: Index<Key>,
    /// By pod: the claims that were made for its plain requests.
    pub plain_claims: Index<Uid>,
    pub parameters: BTreeMap<(ParametersKind, Key), ParametersObject>,
    /// By the name of class parameters: whether pods may share a claim.
    pub sharable: BTreeMap<String, Result<bool, Cause>>,
    /// Whether the scheduler lets init containers use the devices of those that run after them.
    pub init_containers_share: bool,
    /// By a gang's namespace and name: its pods.
    pub gangs: Index<Key>,
    /// The size that each PodGroup gives.
    pub pod_groups: BTreeMap<Key, usize>,
    pub budgets: BTreeMap<Key, Budget>,
    pub quotas: BTreeMap<String, Quota>,
    /// The pods that are marked movable.
    pub movable: BTreeSet<Key>,
    /// The pods with claims that are being deleted.
    pub ending: BTreeSet<Key>,
}

/// An allocation that we have chosen and not yet written down.
pub struct Assumed {
    pub workload: WorkloadId,
    /// All claims that were assumed together, this one included.
    pub peers: Arc<[Uid]>,
    /// Those are the claims of several pods, so none is allocated until all are in their ledgers.
    pub is_of_gang: bool,
    pub made_at: Duration,
    pub shareable: bool,
    /// Which of its whole GPUs were in MIG mode. One can be held in either, but was chosen for this.
    pub in_mig_mode: Vec<bool>,
    /// The allocation in the adapter's form, if that is more than a handle.
    pub result: Option<serde_json::Value>,
    /// The name and uid of the pod to reserve the claim for.
    pub consumer: Option<(String, Uid)>,
    /// The claim's version that the status write was sent for. From then on that write may land at
    /// any time, so the assumption stands until the claim has moved on.
    pub committed_on: Option<Version>,
}

pub struct ParametersObject {
    pub version: Version,
    pub generation: i64,
    pub spec: Result<Parameters, Cause>,
    /// `None` if it cannot be read or written, as under a CRD that is not ours.
    pub status: Option<ParametersStatus>,
}

/// A set of values for each key. The keys are never listed, so their order decides nothing.
#[derive(Default)]
pub struct Index<V>(HashMap<Key, BTreeSet<V>>);

impl<V: Ord + Clone> Index<V> {
    pub fn get<'a>(&'a self, key: &Key) -> impl Iterator<Item = &'a V> + use<'a, V> {
        self.0.get(key).into_iter().flatten()
    }

    pub fn set(&mut self, key: &Key, value: &V, present: bool) {
        let values = self.0.entry(key.clone()).or_default();
        if present {
            values.insert(value.clone());
        } else {
            values.remove(value);
        }
        if values.is_empty() {
            self.0.remove(key);
        }
    }
}

impl Cache {
    pub fn pod(&self, key: &Key) -> Option<&PodInfo> {
        self.pods.get(key).map(|(_, pod)| pod)
    }

    pub fn pod_of<'a>(&'a self, id: &'a WorkloadId) -> Option<(&'a Key, &'a PodInfo)> {
        let WorkloadId::Pod(key) = id else { return None };
        Some((key, self.pod(key)?))
    }

    pub fn claim_named(&self, key: &Key) -> Option<&Claim> {
        self.claims.get(&self.claim_uids.get(key)?.0)
    }

    /// Each of the workload's claims by name, once it exists.
    pub fn entries<'a>(&'a self, id: &'a WorkloadId) -> Vec<(&'a str, Option<&'a Claim>)> {
        match id {
            WorkloadId::Pod(key) => {
                self.pod(key).iter().flat_map(|it| self.entries_of(key, it)).collect()
            }
            WorkloadId::Claim(key) => vec![(&key.name, self.claim_named(key))],
        }
    }

    /// Each entry of the pod's `spec.resourceClaims`, and then the claim for its plain requests
    /// once that is allocated.
    fn entries_of<'a>(
        &'a self,
        key: &'a Key,
        pod: &'a PodInfo,
    ) -> impl Iterator<Item = (&'a str, Option<&'a Claim>)> {
        let is_own = |claim: &&Claim| claim.owning_pod.as_ref() == Some(&pod.uid);
        let named = pod.claims.iter().map(move |entry| {
            let claim = self.claim_named(&key.sibling(&entry.name));
            (&*entry.entry, claim.filter(|it| entry.source == ClaimSource::Named || is_own(it)))
        });
        let plain = self.plain_claims.get(key).filter_map(|uid| self.claims.get(uid));
        let plain = plain.filter(is_own).find(|claim| !claim.is_unallocated());
        named.chain(plain.map(|claim| match Vec::from_iter(pod.extended_resources())[..] {
            [(resource, _)] => (resource, Some(claim)),
            _ => (PLAIN_ENTRY, Some(claim)),
        }))
    }

    pub fn claims_of<'a>(
        &'a self,
        key: &'a Key,
        pod: &'a PodInfo,
    ) -> impl Iterator<Item = &'a Claim> {
        self.entries_of(key, pod).filter_map(|(_, claim)| claim)
    }

    pub fn users<'a>(&'a self, claim: &'a Claim) -> impl Iterator<Item = &'a Key> {
        self.named_by.get(&claim.key).chain(&claim.plain_for)
    }

    /// The pods that use the claim and are not being deleted.
    pub fn live_users<'a>(
        &'a self,
        claim: &'a Claim,
    ) -> impl Iterator<Item = (&'a Key, &'a PodInfo)> {
        let pods = self.users(claim).filter_map(|key| Some((key, self.pod(key)?)));
        pods.filter(|(_, pod)| !pod.deleting)
    }

    pub fn sole_user<'a>(&'a self, claim: &'a Claim) -> Option<(&'a Key, &'a PodInfo)> {
        let mut users = self.live_users(claim);
        users.next().filter(|_| users.next().is_none())
    }

    pub fn is_held_only_by(&self, claim: &Claim, pod: &PodInfo) -> bool {
        // Where nothing is negotiated, the scheduler lets no other pod move a claim that is reserved.
        let others_wait = || {
            !claim.is_negotiated()
                && !claim.reserved_for.is_empty()
                && self.live_users(claim).all(|(_, user)| user.node.is_none())
        };
        claim.is_ours()
            && !claim.immediate
            && claim.reserved_for.iter().all(|uid| *uid == pod.uid)
            && (self.sole_user(claim).is_some_and(|(_, user)| user.uid == pod.uid) || others_wait())
    }

    /// The node of one of the claim's pods that is bound.
    pub fn bound_user<'a>(&'a self, claim: &'a Claim) -> Option<&'a str> {
        self.live_users(claim).take(claim.most_users()).find_map(|(_, pod)| pod.node.as_deref())
    }

    /// Whether all the claim's pods are bound to other nodes, as when a slow bind lands after a withdrawal.
    pub fn is_out_of_reach(&self, claim: &Claim) -> bool {
        let users = || self.live_users(claim).map(|(_, pod)| pod);
        let is_elsewhere = |pod: &PodInfo| {
            pod.node.as_deref().zip(claim.node()).is_some_and(|(bound, node)| bound != node)
        };
        !claim.immediate
            && users().next().is_some()
            && users().all(is_elsewhere)
            && claim.reserved_for.iter().all(|uid| users().any(|pod| pod.uid == *uid))
    }

    /// Volumes and other drivers can take long, and the scheduler may be binding the pod meanwhile.
    pub fn awaits_others(&self, key: &Key, pod: &PodInfo) -> bool {
        let is_foreign = |claim: &Claim| claim.is_unallocated() && self.our_class(claim).is_none();
        pod.has_volume_claims || self.claims_of(key, pod).any(is_foreign)
    }

    /// The pod's context, unless it is left over from an earlier pod of the same name.
    pub fn context_of(&self, key: &Key, pod: &PodInfo) -> Option<&SchedulingContext> {
        self.contexts.get(key).filter(|context| context.owning_pod.as_ref() == Some(&pod.uid))
    }

    pub fn class_of(&self, claim: &Claim) -> Option<&Class> {
        self.classes.get(claim.class.as_ref()?)
    }

    /// The claim's class, if allocating it is our job.
    pub fn our_class(&self, claim: &Claim) -> Option<&Class> {
        self.class_of(claim).filter(|class| class.allocated_by == AllocatedBy::Us)
    }

    /// Whether it is for us to serve by its parameters, rather than by selectors.
    pub fn goes_by_parameters(&self, claim: &Claim) -> bool {
        self.our_class(claim).is_some() || !claim.is_negotiated() && claim.parameters.is_some()
    }

    /// The pod's extended resources, as the scheduler counts them.
    pub fn plain_requests<'a>(&self, pod: &'a PodInfo) -> Vec<(&'a str, u32)> {
        match self.init_containers_share {
            true => pod.extended_resources().collect(),
            false => pod.summed_resources().collect(),
        }
    }

    /// The class that serves an extended resource. Of several, the scheduler takes the newest.
    pub fn class_serving(&self, resource: &str) -> Option<&Class> {
        let serves = |it: &&Class| it.resource.as_deref() == Some(resource);
        match resource.strip_prefix("deviceclass.resource.kubernetes.io/") {
            Some(name) => self.classes.get(name),
            None => self.classes.values().rev().filter(serves).max_by_key(|it| it.created),
        }
    }
}
