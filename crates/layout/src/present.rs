//! What is on a GPU, or allocated there and about to be, and who uses it.

use std::collections::BTreeMap;

use gpu_dra_crds::{
    AllocatableGpu, Allocation, ClaimInfo, Instance, InstanceState, NodeAllocationStateSpec,
    NodeAllocationStateStatus, Placement, Slice,
};

use crate::device::Device;
use crate::{Compute, Slot};

/// The two halves of a NodeAllocationState.
#[derive(Clone, Copy, Debug)]
pub struct Node<'a> {
    pub status: &'a NodeAllocationStateStatus,
    pub spec: &'a NodeAllocationStateSpec,
}

/// Who keeps a device from being changed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum User {
    /// The name is namespace/name.
    Claim { uid: String, name: Option<String> },
    /// The agent's reason for withholding an instance.
    Other(String),
}

pub(crate) struct Present {
    /// Lowest first.
    pub instances: Vec<Standing>,
    /// Those who hold the whole GPU.
    pub holders: Vec<User>,
}

pub(crate) struct Standing {
    pub slot: Slot,
    /// Empty if it is idle.
    pub users: Vec<User>,
}

impl Present {
    pub fn of(gpu: &AllocatableGpu, node: Node) -> Self {
        let instances = gpu.instances.iter().map(Standing::reported).collect();
        let mut present = Self { instances, holders: Vec::new() };
        for (user, allocation) in claims(node).into_values() {
            if allocation.gpus().iter().any(|whole| whole.uuid == gpu.uuid) {
                present.holders.push(user.clone());
            }
            for slice in allocation.slices().iter().filter(|it| it.parent_uuid == gpu.uuid) {
                let slot = present.used_by(&user, slice);
                if slot.compute.is_empty() && !allocation.uninitialized {
                    slot.compute.extend(Compute::named(&slice.profile, 0));
                }
            }
            for it in allocation.compute_instances().iter().filter(|it| it.parent_uuid == gpu.uuid)
            {
                let slot = present.used_by(&user, &it.slice());
                slot.compute.extend(Compute::named(&it.profile, it.placement.start));
                slot.compute.sort();
                slot.compute.dedup();
            }
        }
        if let Some(name) = gpu.claim.as_ref().filter(|_| present.holders.is_empty()) {
            present.holders.push(User::Claim { uid: String::new(), name: Some(name.clone()) });
        }
        present.instances.sort_by(|a, b| a.slot.cmp(&b.slot));
        present
    }

    pub fn at(&self, slot: &Slot) -> Option<&Standing> {
        self.instances.iter().find(|it| it.slot.is_at(&slot.profile, slot.placement))
    }

    fn used_by(&mut self, user: &User, slice: &Slice) -> &mut Slot {
        let Slice { profile, placement, .. } = slice;
        let found = self.instances.iter().position(|it| it.slot.is_at(profile, *placement));
        let position = found.unwrap_or_else(|| {
            let slot = Slot { profile: profile.clone(), placement: *placement, compute: vec![] };
            self.instances.push(Standing { slot, users: Vec::new() });
            self.instances.len() - 1
        });
        let standing = &mut self.instances[position];
        if !standing.users.contains(user) {
            standing.users.push(user.clone());
        }
        &mut standing.slot
    }
}

impl Standing {
    pub fn reported(instance: &Instance) -> Self {
        let parts = instance.compute_instances.iter().map(|it| (&it.profile, it.placement.start));
        let is_filled = instance.uuid.is_some() && instance.compute_instances.is_empty();
        let all = parts.chain(is_filled.then_some((&instance.profile, 0)));
        let mut compute: Vec<_> = all.filter_map(|(name, at)| Compute::named(name, at)).collect();
        compute.sort();
        let user = match (&instance.claim_uid, instance.state) {
            (_, InstanceState::Offered | InstanceState::Reclaimable) => None,
            (Some(uid), _) => Some(User::Claim { uid: uid.clone(), name: instance.claim.clone() }),
            // Nothing can run without a compute instance.
            (None, InstanceState::Withheld) if compute.is_empty() => None,
            (None, _) => Some(User::Other(instance.message.clone().unwrap_or("in use".into()))),
        };
        let (profile, placement) = (instance.profile.clone(), instance.placement);
        Self { slot: Slot { placement, profile, compute }, users: Vec::from_iter(user) }
    }

    pub fn is_in_use(&self) -> bool {
        !self.users.is_empty()
    }
}

impl Compute {
    /// The size comes from the name, since a driver may report a position that is padded.
    fn named(name: &str, start: u32) -> Option<Self> {
        let device = Device::parse(name)?;
        let placement = Placement { start, size: device.slices };
        Some(Self { placement, profile: device.to_string() })
    }
}

/// By uid. A claim that the agent has given up on gets nothing here, so it holds nothing up.
fn claims(node: Node<'_>) -> BTreeMap<&str, (User, Allocation)> {
    let user = |uid: &str, info: Option<&ClaimInfo>| User::Claim {
        uid: uid.into(),
        name: info
            .filter(|it| !it.name.is_empty())
            .map(|it| format!("{}/{}", it.namespace, it.name)),
    };
    let prepared = node.status.prepared_claims.iter().map(|(uid, it)| {
        let allocation = Allocation { uninitialized: true, ..it.allocation() };
        (uid.as_str(), (user(uid, it.claim_info.as_ref()), allocation))
    });
    let listed = node.spec.allocated_claims.iter();
    let listed = listed.filter(|(uid, _)| !node.status.failed_claims.contains_key(*uid));
    let listed = listed
        .map(|(uid, it)| (uid.as_str(), (user(uid, Some(&it.claim_info)), it.allocation.clone())));
    prepared.chain(listed).collect()
}
