//! One node's GPUs, with everything that takes part of them.

use std::collections::{BTreeMap, BTreeSet};

use gpu_dra_crds::names::{CORDONED_REASON, RECONFIGURING_REASON};
use gpu_dra_crds::planning::{Card, can_take, take};
use gpu_dra_crds::{
    AllocatedClaim, Allocation, ComputeInstance, Instance, InstanceState, Placement, Slice,
};
use gpu_dra_planner::Gpu;

use super::report::Report;
use crate::key::{Uid, Version};

#[derive(Default)]
pub(crate) struct GpuNode {
    /// The version of the NodeAllocationState that `ledger`, `mig_modes` and `report` come from.
    pub version: Version,
    pub ledger: BTreeMap<Uid, AllocatedClaim>,
    /// By a GPU's UUID: the MIG mode that the ledger asks for.
    pub mig_modes: BTreeMap<String, bool>,
    /// The same, for requests that we have yet to write.
    pub unwritten_modes: BTreeMap<String, bool>,
    /// `None` while the node has no NodeAllocationState.
    pub report: Option<Report>,
    /// What claims hold by their handles or by our bookings, whatever the ledger says.
    pub holdings: BTreeMap<Uid, Holding>,
    /// The UUIDs of the GPUs that an admin keeps out of allocation.
    pub cordoned: BTreeSet<String>,
    /// All of the above, as the planner sees it.
    pub gpus: Vec<Gpu>,
}

pub(crate) struct Holding {
    pub allocation: Allocation,
    /// When the claim was created, in seconds since 1970.
    pub created: i64,
}

/// How a picture of the node differs from the present one.
#[derive(Clone, Copy)]
pub(crate) struct Lens<'a> {
    /// The claims that have left no trace.
    pub is_gone: &'a dyn Fn(&str) -> bool,
    /// The instances on offer that will do.
    pub is_usable: &'a dyn Fn(&Instance) -> bool,
    /// What a GPU has become, if its mode has been switched.
    pub switched: &'a dyn Fn(&Card) -> Option<Gpu>,
}

impl Default for Lens<'_> {
    fn default() -> Self {
        Self { is_gone: &|_| false, is_usable: &Instance::is_undivided, switched: &|_| None }
    }
}

impl GpuNode {
    pub fn agent_is_ready(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.not_ready.is_none())
    }

    pub fn card(&self, uuid: &str) -> Option<&Card> {
        self.cards().find(|card| card.facts.uuid == uuid)
    }

    pub fn has_switchable_gpu(&self) -> bool {
        self.cards().any(|card| card.switchable)
    }

    /// The GPUs that are asked to switch and have not, with the mode asked for.
    pub fn switches(&self) -> impl Iterator<Item = (&str, bool)> {
        let asked = self
            .mig_modes
            .iter()
            .chain(&self.unwritten_modes)
            .map(|(uuid, on)| (uuid.as_str(), *on));
        asked.filter(|(uuid, on)| self.card(uuid).is_some_and(|card| card.facts.mig_enabled != *on))
    }

    /// The GPUs that could be asked to switch now, without the claims that `is_gone` picks.
    pub fn switchable_cards<'a>(
        &'a self,
        is_gone: &'a dyn Fn(&str) -> bool,
    ) -> impl Iterator<Item = &'a Card> {
        let is_asked =
            |uuid| self.mig_modes.contains_key(uuid) || self.unwritten_modes.contains_key(uuid);
        self.cards().filter(move |card| {
            !is_asked(&card.facts.uuid) && self.is_idle_and_switchable(card, is_gone)
        })
    }

    pub(super) fn is_idle_and_switchable(
        &self,
        card: &Card,
        is_gone: &dyn Fn(&str) -> bool,
    ) -> bool {
        let is_here =
            |allocation: &Allocation| allocation.gpu_uuids().any(|it| it == card.facts.uuid);
        card.switchable
            && card.unavailable.is_none()
            && !self.cordoned.contains(&card.facts.uuid)
            && card.instances.iter().all(|it| it.claim_uid.as_deref().is_some_and(is_gone))
            && self.takers().all(|(uid, allocation)| is_gone(uid) || !is_here(allocation))
    }

    pub fn picture(&self, lens: Lens) -> Vec<Gpu> {
        let draw = |card: &Card| {
            let uuid = &card.facts.uuid;
            let mut gpu = (lens.switched)(card).unwrap_or_else(|| {
                let mut gpu = card.gpu_offering(lens.is_gone, lens.is_usable);
                if self.switches().any(|(asked, _)| asked == uuid) {
                    gpu.withdraw(RECONFIGURING_REASON);
                }
                gpu
            });
            if self.cordoned.contains(uuid) {
                gpu.withdraw(CORDONED_REASON);
            }
            gpu
        };
        let mut gpus: Vec<_> = self.cards().map(draw).collect();
        for (uid, allocation) in self.takers().filter(|(uid, _)| !(lens.is_gone)(uid)) {
            take(&mut gpus, uid, allocation);
        }
        gpus
    }

    /// The places in a slice that compute-instance claims hold.
    pub fn compute_taken(&self, slice: &Slice, is_gone: impl Fn(&str) -> bool) -> Vec<Placement> {
        let held = self
            .takers()
            .filter(|(uid, _)| !is_gone(uid))
            .flat_map(|(_, it)| it.compute_instances());
        held.filter(|it| it.slice() == *slice).map(|it| it.placement).collect()
    }

    /// Whether these claims can have exactly these devices, leaving aside what they hold already.
    pub fn could_give(&self, claims: &[(&str, &Allocation)]) -> bool {
        let is_gone = |uid: &str| claims.iter().any(|(own, _)| *own == uid);
        let mut gpus =
            self.picture(Lens { is_gone: &is_gone, is_usable: &|_| true, ..Lens::default() });
        let mut outermost_first = claims.to_vec();
        outermost_first.sort_by_key(|(_, it)| (it.compute.is_some(), it.parent_claim.is_some()));
        self.agent_is_ready()
            && outermost_first.into_iter().all(|(uid, allocation)| {
                let parent = allocation.parent_claim.as_ref().and_then(|parent| {
                    let given = claims.iter().find(|(uid, _)| uid == parent).map(|(_, it)| *it);
                    given.or_else(|| Some(&self.holdings.get(parent)?.allocation))
                });
                let parts_are_free = allocation.compute_instances().iter().all(|part| {
                    parent.is_some_and(|parent| parent.slices().contains(&part.slice()))
                        && !self
                            .compute_taken(&part.slice(), is_gone)
                            .iter()
                            .any(|it| it.overlaps(part.placement))
                });
                let is_free =
                    parts_are_free && self.offers_suit(allocation) && can_take(&gpus, allocation);
                take(&mut gpus, uid, allocation);
                is_free
            })
    }

    /// Whether the claim could have its devices, with all that is cut from them.
    pub fn could_keep(&self, uid: &str, devices: &Allocation) -> bool {
        let mut family = BTreeMap::from([(uid, devices)]);
        // Slices of a GPU first, and then their parts.
        for _ in 0..2 {
            for (child, allocation) in self.takers() {
                if allocation.parent_claim.as_deref().is_some_and(|it| family.contains_key(it)) {
                    family.entry(child).or_insert(allocation);
                }
            }
        }
        self.could_give(&Vec::from_iter(family))
    }

    /// An instance on offer is used only as it is, so it must be divided as the claim needs.
    fn offers_suit(&self, allocation: &Allocation) -> bool {
        let offered = |slice: &Slice| {
            let mut instances = self.card(&slice.parent_uuid)?.instances.iter();
            instances
                .find(|it| it.state == InstanceState::Offered && it.placement == slice.placement)
        };
        let has_part = |part: &ComputeInstance| {
            offered(&part.slice()).is_none_or(|it| {
                it.compute_instances.iter().any(|it| it.placement == part.placement)
            })
        };
        allocation
            .slices()
            .iter()
            .filter_map(offered)
            .all(|it| it.is_undivided() != allocation.uninitialized)
            && allocation.compute_instances().iter().all(has_part)
    }

    fn cards(&self) -> impl Iterator<Item = &Card> {
        self.report.iter().flat_map(|report| &report.cards)
    }

    /// Every record of a claim's devices. One claim usually has several.
    fn takers(&self) -> impl Iterator<Item = (&Uid, &Allocation)> {
        let entered = self.ledger.iter().map(|(uid, entry)| (uid, &entry.allocation));
        let held = self.holdings.iter().map(|(uid, holding)| (uid, &holding.allocation));
        entered.chain(held).chain(self.report.iter().flat_map(|report| &report.prepared))
    }
}
