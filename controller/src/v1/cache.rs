//! Trimmed copies of the watched objects.

use std::collections::{BTreeMap, BTreeSet};

use gpu_dra_crds::{Allocation, ClaimInfo, NodeAllocationStateSpec, NodeAllocationStateStatus};
use gpu_dra_v1::Granted;
use k8s_openapi::api::core::v1::NodeSelector;
use k8s_openapi::api::resource::v1::{DeviceClaim, DeviceClass, ResourceClaim};

use crate::hosts::{ClaimSource, PodInfo};
use crate::key::{self, Key, Uid, Version};

/// On the claim that the scheduler makes for a pod's plain requests.
const PLAIN_ANNOTATION: &str = "resource.kubernetes.io/extended-resource-claim";
/// What messages call that claim, which has no name in its pod.
const PLAIN_ENTRY: &str = "limits";

#[derive(Default)]
pub(super) struct Cache {
    pub claims: BTreeMap<Uid, Claim>,
    pub claim_uids: BTreeMap<Key, Uid>,
    /// By node, whether or not it has an agent: the claims that are allocated there.
    pub claims_on: Index<String, Uid>,
    /// By pod: the claims that were made for its plain requests.
    pub plain_claims: Index<Key, Uid>,
    pub classes: BTreeMap<String, DeviceClass>,
    pub pods: BTreeMap<Key, PodInfo>,
    /// The pods that may need devices and have no node.
    pub unbound: BTreeSet<Key>,
    /// By a claim's key, whether or not it exists: the pods that name it.
    pub named_by: Index<Key, Key>,
    pub states: BTreeMap<String, State>,
}

pub(super) struct Claim {
    pub key: Key,
    pub uid: Uid,
    pub version: Version,
    pub created: i64,
    pub owning_pod: Option<Uid>,
    /// The pod whose plain requests it was made for.
    pub plain_for: Option<Key>,
    pub deleting: bool,
    pub spec: DeviceClaim,
    pub state: ClaimState,
    /// What it has from us, once its node's report has told what the devices' names mean.
    pub devices: Option<Allocation>,
}

#[derive(PartialEq)]
pub(super) enum ClaimState {
    Unallocated,
    Ours(Granted),
    /// An advisor has placed it on this node.
    Rehearsed(String),
    /// Allocated with other drivers' devices alone, for these nodes.
    Foreign(Option<NodeSelector>),
}

/// A NodeAllocationState.
pub(super) struct State {
    pub version: Version,
    pub spec: NodeAllocationStateSpec,
    /// The status, with nothing but its GPUs and profiles.
    pub inventory: NodeAllocationStateStatus,
    /// Whether the scheduler can allocate a slice that has yet to be cut.
    pub can_cut: bool,
}

/// A set of values for each key.
pub(super) struct Index<K, V>(BTreeMap<K, BTreeSet<V>>);

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Clone, V: Ord + Clone> Index<K, V> {
    pub fn get<'a>(&'a self, key: &K) -> impl Iterator<Item = &'a V> + use<'a, K, V> {
        self.0.get(key).into_iter().flatten()
    }

    pub fn set(&mut self, key: &K, value: &V, present: bool) {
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
    pub fn claim_named(&self, key: &Key) -> Option<&Claim> {
        self.claims.get(self.claim_uids.get(key)?)
    }

    /// Each entry of the pod's `spec.resourceClaims` by name, with its claim once that exists, and
    /// then the claim for its plain requests once that is allocated.
    pub fn entries_of<'a>(
        &'a self,
        key: &Key,
        pod: &'a PodInfo,
    ) -> Vec<(&'a str, Option<&'a Claim>)> {
        let is_own = |claim: &&Claim| claim.owning_pod.as_ref() == Some(&pod.uid);
        let named = pod.claims.iter().map(|entry| {
            let claim = self.claim_named(&key.sibling(&entry.name));
            (&*entry.entry, claim.filter(|it| entry.source == ClaimSource::Named || is_own(it)))
        });
        let plain = self.plain_claims.get(key).filter_map(|uid| self.claims.get(uid));
        let plain = plain.filter(is_own).find(|claim| !claim.is_unallocated());
        let mut resources = pod.extended_resources();
        let name = resources.next().filter(|_| resources.next().is_none());
        let name = name.map_or(PLAIN_ENTRY, |(name, _)| name);
        named.chain(plain.map(|claim| (name, Some(claim)))).collect()
    }

    pub fn users<'a>(&'a self, claim: &'a Claim) -> impl Iterator<Item = &'a Key> {
        self.named_by.get(&claim.key).chain(&claim.plain_for)
    }

    /// The class that serves an extended resource. Of several, the scheduler takes the newest.
    pub fn class_serving(&self, resource: &str) -> Option<&DeviceClass> {
        let serves =
            |it: &&DeviceClass| it.spec.extended_resource_name.as_deref() == Some(resource);
        match resource.strip_prefix("deviceclass.resource.kubernetes.io/") {
            Some(name) => self.classes.get(name),
            None => self
                .classes
                .values()
                .rev()
                .filter(serves)
                .max_by_key(|it| key::created(&it.metadata)),
        }
    }
}

impl Claim {
    pub fn info(&self) -> ClaimInfo {
        let Key { namespace, name } = self.key.clone();
        ClaimInfo { namespace, name, uid: self.uid.clone() }
    }

    pub fn is_unallocated(&self) -> bool {
        self.state == ClaimState::Unallocated
    }

    /// The node on which it has our devices.
    pub fn node(&self) -> Option<&String> {
        match &self.state {
            ClaimState::Ours(granted) => Some(&granted.node),
            ClaimState::Rehearsed(node) => Some(node),
            _ => None,
        }
    }

    pub fn names_class(&self, class: &str) -> bool {
        self.spec.requests.iter().flatten().any(|request| {
            request.exactly.iter().any(|it| it.device_class_name == class)
                || request.first_available.iter().flatten().any(|it| it.device_class_name == class)
        })
    }
}

impl From<ResourceClaim> for Claim {
    fn from(claim: ResourceClaim) -> Self {
        let granted = Granted::of(&claim);
        let ResourceClaim { metadata, spec, status } = claim;
        let state = match (granted, status.and_then(|status| status.allocation)) {
            (Some(mut granted), _) => {
                granted.reported.clear();
                ClaimState::Ours(granted)
            }
            (None, Some(allocation)) => ClaimState::Foreign(allocation.node_selector),
            (None, None) => ClaimState::Unallocated,
        };
        let key = Key::of(&metadata);
        let is_plain = metadata.annotations.iter().any(|all| all.contains_key(PLAIN_ANNOTATION));
        let owner = metadata.owner_references.iter().flatten().find(|it| it.kind == "Pod");
        Self {
            uid: key::uid_of(&metadata),
            version: key::version_of(&metadata),
            created: key::created(&metadata),
            owning_pod: key::owning_pod(&metadata),
            plain_for: owner.filter(|_| is_plain).map(|pod| key.sibling(&pod.name)),
            deleting: metadata.deletion_timestamp.is_some(),
            spec: spec.devices.unwrap_or_default(),
            state,
            devices: None,
            key,
        }
    }
}
