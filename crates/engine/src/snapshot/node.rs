//! One node's GPUs, with everything that takes part of them.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use gpu_dra_crds::names::{CORDONED_REASON, RECONFIGURING_REASON};
use gpu_dra_crds::{
    AllocatedClaim, Allocation, ComputeInstance, Instance, InstanceState, Placement, Slice,
};
use gpu_dra_model::gpu::{ReportedGpu, can_take, placement, position, take};
use gpu_dra_model::plain::Meaning;
use gpu_dra_planner::Gpu;

use gpu_dra_model::{Reservation, Uid, Version};

use super::memory::Memory;
use super::report::Report;

#[derive(Default)]
pub struct GpuNode {
    pub name: String,
    /// The version of the NodeAllocationState that `ledger`, `mig_modes` and `report` come from.
    pub version: Version,
    pub ledger: BTreeMap<Uid, AllocatedClaim>,
    /// Whether the agent may take a claim that the ledger lacks as gone.
    pub is_marked_complete: bool,
    /// By a GPU's UUID: the MIG mode that the ledger asks for.
    pub mig_modes: BTreeMap<String, bool>,
    /// The same, for requests that we have yet to write.
    pub unwritten_modes: BTreeMap<String, bool>,
    /// `None` while the node has no NodeAllocationState.
    pub report: Option<Report>,
    /// By UUID: the GPUs that an earlier report had and a later one lacked.
    pub unreported: BTreeMap<String, Memory>,
    /// What claims hold by their status or by assumption, whatever the ledger says.
    pub holdings: BTreeMap<Uid, Holding>,
    /// The UUIDs of the GPUs that an admin keeps out of allocation.
    pub cordoned: BTreeSet<String>,
    /// What its NodeAllocationState shows as set aside.
    pub shown_reservations: Vec<Reservation>,
    /// All of the above, as the planner sees it.
    pub gpus: Vec<Gpu>,
}

pub struct Holding {
    pub allocation: Allocation,
    /// When the claim was created, in seconds since 1970.
    pub created: i64,
}

/// How the node is supposed to differ from what it is now.
#[derive(Clone, Copy)]
pub struct NodeChanges<'a> {
    /// The claims that have left no trace.
    pub is_gone: &'a dyn Fn(&str) -> bool,
    /// The instances on offer that will do.
    pub is_usable: &'a dyn Fn(&Instance) -> bool,
    /// What a GPU has become, if its mode has been switched.
    pub switched: &'a dyn Fn(&ReportedGpu) -> Option<Gpu>,
}

impl Default for NodeChanges<'_> {
    fn default() -> Self {
        Self { is_gone: &|_| false, is_usable: &Instance::is_undivided, switched: &|_| None }
    }
}

impl GpuNode {
    pub fn agent_is_ready(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.not_ready.is_none())
    }

    pub fn reported_gpu(&self, uuid: &str) -> Option<&ReportedGpu> {
        self.reported_gpus().find(|reported| reported.facts.uuid == uuid)
    }

    /// For each of these whole GPUs.
    pub fn in_mig_mode(&self, devices: &Allocation) -> Vec<bool> {
        let is_on = |uuid| self.reported_gpu(uuid).is_some_and(|it| it.facts.mig_enabled);
        devices.gpus().iter().map(|it| is_on(&it.uuid)).collect()
    }

    /// What a unit of this resource is here, if the node offers it.
    pub fn meaning(&self, resource: &str) -> Option<Meaning> {
        Meaning::of(resource, self.report.as_ref().and_then(|it| it.plugin_settings.as_deref()))
    }

    pub fn has_switchable_gpu(&self) -> bool {
        self.reported_gpus().any(|reported| reported.switchable)
    }

    /// The GPUs that are asked to switch and have not, with the mode asked for.
    pub fn switches(&self) -> impl Iterator<Item = (&str, bool)> {
        let asked = self
            .mig_modes
            .iter()
            .chain(&self.unwritten_modes)
            .map(|(uuid, on)| (uuid.as_str(), *on));
        asked.filter(|(uuid, on)| {
            self.reported_gpu(uuid).is_some_and(|reported| reported.facts.mig_enabled != *on)
        })
    }

    /// The GPUs that could be asked to switch now, without the claims that `is_gone` picks.
    pub fn switchable_gpus<'a>(
        &'a self,
        is_gone: &'a dyn Fn(&str) -> bool,
    ) -> impl Iterator<Item = &'a ReportedGpu> {
        let is_asked =
            |uuid| self.mig_modes.contains_key(uuid) || self.unwritten_modes.contains_key(uuid);
        self.reported_gpus().filter(move |reported| {
            !is_asked(&reported.facts.uuid) && self.is_idle_and_switchable(reported, is_gone)
        })
    }

    pub fn is_idle_and_switchable(
        &self,
        reported: &ReportedGpu,
        is_gone: &dyn Fn(&str) -> bool,
    ) -> bool {
        let is_here =
            |allocation: &Allocation| allocation.gpu_uuids().any(|it| it == reported.facts.uuid);
        reported.switchable
            && reported.unavailable.is_none()
            && !self.cordoned.contains(&reported.facts.uuid)
            && reported.instances.iter().all(|it| it.claim_uid.as_deref().is_some_and(is_gone))
            && self.records().all(|(uid, allocation)| is_gone(uid) || !is_here(allocation))
    }

    pub fn gpus_after(&self, changes: NodeChanges) -> Vec<Gpu> {
        let convert = |reported: &ReportedGpu| {
            let uuid = &reported.facts.uuid;
            let mut gpu = (changes.switched)(reported).unwrap_or_else(|| {
                let mut gpu = reported.gpu_offering(changes.is_gone, changes.is_usable);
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
        let mut gpus: Vec<_> = self.reported_gpus().map(convert).collect();
        for (uid, allocation) in self.records().filter(|(uid, _)| !(changes.is_gone)(uid)) {
            take(&mut gpus, uid, allocation);
        }
        // A layout would wait for ever if new claims kept joining those that it waits for.
        let reserving =
            gpus.iter_mut().zip(self.reported_gpus()).filter(|it| !it.1.reserved.is_empty());
        for (gpu, ReportedGpu { reserved, .. }) in reserving {
            gpu.stop_sharing(|at| {
                at.is_none_or(|at| reserved.iter().any(|it| it.overlaps(placement(at))))
            });
        }
        gpus
    }

    /// The uids of the claims that anything here is taken for, some of them more than once.
    pub fn claims(&self) -> impl Iterator<Item = &str> {
        let instances = self.reported_gpus().flat_map(|gpu| &gpu.instances);
        self.records()
            .map(|(uid, _)| uid)
            .chain(instances.flat_map(|it| &it.claim_uid))
            .map(String::as_str)
    }

    /// Without partitionable devices, the scheduler sees nothing of a GPU in MIG mode but its instances.
    pub fn hide_what_is_not_published(&self, gpus: &mut Cow<[Gpu]>) {
        let report = self.report.iter().filter(|report| !report.is_partitionable);
        for (index, reported) in report.flat_map(|report| &report.gpus).enumerate() {
            let Some(geometry) = reported.geometry.as_ref().filter(|_| reported.facts.mig_enabled)
            else {
                continue;
            };
            let (gpu, instances) = (&mut gpus.to_mut()[index], &reported.instances);
            for it in instances.iter().filter(|it| it.state == InstanceState::Reclaimable) {
                gpu.offer(&it.profile, position(it.placement), false);
            }
            let slices = (0..geometry.slices()).map(|start| Placement { start, size: 1 });
            for empty in
                slices.filter(|slice| !instances.iter().any(|it| it.placement.overlaps(*slice)))
            {
                gpu.occupy("", position(empty));
            }
        }
    }

    /// The places in a slice that compute-instance claims hold.
    pub fn compute_taken(&self, slice: &Slice, is_gone: impl Fn(&str) -> bool) -> Vec<Placement> {
        let held = self
            .records()
            .filter(|(uid, _)| !is_gone(uid))
            .flat_map(|(_, it)| it.compute_instances());
        held.filter(|it| it.slice() == *slice).map(|it| it.placement).collect()
    }

    /// Whether these claims can have exactly these devices, leaving aside what they hold already.
    pub fn could_give(&self, claims: &[(&str, &Allocation)]) -> bool {
        let is_gone = |uid: &str| claims.iter().any(|(own, _)| *own == uid);
        let mut gpus = self.gpus_after(NodeChanges {
            is_gone: &is_gone,
            is_usable: &|_| true,
            ..NodeChanges::default()
        });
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
            for (child, allocation) in self.records() {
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
            let mut instances = self.reported_gpu(&slice.parent_uuid)?.instances.iter();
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

    pub fn reported_gpus(&self) -> impl Iterator<Item = &ReportedGpu> {
        self.report.iter().flat_map(|report| &report.gpus)
    }

    /// Every record of a claim's devices. One claim usually has several.
    fn records(&self) -> impl Iterator<Item = (&Uid, &Allocation)> {
        let entered = self.ledger.iter().map(|(uid, entry)| (uid, &entry.allocation));
        let held = self.holdings.iter().map(|(uid, holding)| (uid, &holding.allocation));
        entered.chain(held).chain(self.report.iter().flat_map(|report| &report.prepared))
    }
}
