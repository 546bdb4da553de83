//! Which devices of each GPU are published.
//!
//! A free device that cannot be had is left out. An allocated one always stays, or the scheduler
//! would hand out what it overlaps. If it could not be had again it is tainted, and counts as an
//! instance in the way.

use std::collections::{BTreeMap, BTreeSet};

use gpu_dra_crds::{Allocation, Instance, InstanceState, NodeAllocationStateStatus};
use gpu_dra_model::gpu::{Geometries, ReportedGpu, position, take};
use gpu_dra_planner::{Budget, Gpu, Partitions};
use k8s_openapi::api::resource::v1::{
    Counter, CounterSet, Device, DeviceAttribute, DeviceCounterConsumption, DeviceTaint,
};

use crate::catalog::quantity;
use crate::names::{UNAVAILABLE_TAINT, gpu_of};
use crate::{Abilities, Catalog, Counters, Entry};

/// All that a node's slices follow from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    pub status: NodeAllocationStateStatus,
    /// The names of the devices that claims have.
    pub allocated: BTreeSet<String>,
    /// The same for claims that name the pool otherwise. The scheduler does not count these against
    /// the pool, so they are left out with all that they overlap.
    pub uncounted: BTreeSet<String>,
    /// What claims that are gone still hold, by their uid.
    pub lingering: BTreeMap<String, Allocation>,
}

/// The devices of one GPU, and the counters that they share.
#[derive(Default)]
pub(crate) struct Board {
    pub devices: Vec<(Precedence, Device)>,
    pub counters: Option<CounterSet>,
}

/// Orders the devices of a slice for a request that several match: plain profiles before those
/// with a suffix, small before large, and an instance that exists before one to be cut.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Precedence {
    has_suffix: bool,
    memory_bytes: u64,
    profile: String,
    must_be_cut: bool,
}

/// Why an allocated device is tainted, when its GPU gives no reason of its own.
#[derive(strum::AsRefStr)]
enum TaintReason {
    Missing,
    NotReady,
    InTheWay,
}

impl Offer {
    /// Least capable GPU first. `published` has the devices of GPUs that the status has lost.
    pub(crate) fn boards<'a>(
        &self,
        abilities: Abilities,
        published: impl Iterator<Item = &'a Device>,
    ) -> Vec<Board> {
        let catalog = Catalog::of(&self.status);
        let mut reported_gpus = ReportedGpu::all(&self.status, &mut Geometries::default());
        reported_gpus.sort_by_key(|reported| (reported.facts.rank(), reported.facts.index));
        let board = |reported: ReportedGpu| {
            let entries = catalog.entries().filter(|entry| entry.gpu.uuid == reported.facts.uuid);
            self.board(&entries.collect::<Vec<_>>(), reported, abilities)
        };
        let mut boards: Vec<_> = reported_gpus.into_iter().map(board).collect();
        let lost: BTreeMap<_, _> = published
            .filter(|it| self.allocated.contains(&it.name) && catalog.get(&it.name).is_none())
            .map(|device| (&device.name, device))
            .collect();
        boards.extend(lost.into_values().map(|device| Board {
            devices: vec![(
                Precedence::default(),
                barred(device.clone(), TaintReason::Missing.as_ref(), abilities),
            )],
            counters: None,
        }));
        boards.retain(|board| !board.devices.is_empty());
        boards
    }

    fn board(&self, entries: &[&Entry], reported: ReportedGpu, abilities: Abilities) -> Board {
        let reason = match &reported.unavailable {
            Some(unavailable) => unavailable.reason.clone(),
            None if !self.status.is_ready() => TaintReason::NotReady.as_ref().into(),
            None => TaintReason::InTheWay.as_ref().into(),
        };
        let mut gpu = self.without_claims(reported, abilities);
        for entry in entries.iter().filter(|it| self.uncounted.contains(&it.name)) {
            occupy(&mut gpu, entry);
        }
        let mut open: Vec<_> =
            entries.iter().filter(|it| self.allocated.contains(&it.name)).collect();
        let mut in_the_way = Vec::new();
        // Each one that is in the way takes engines, which may put another in the way.
        loop {
            let (mut board, mut with_claims) =
                (open_devices(entries, &gpu, abilities), gpu.clone());
            let next = open.iter().position(|it| !board.has(it) || !occupy(&mut with_claims, it));
            let Some(entry) = next.map(|position| open.remove(position)) else {
                board.devices.append(&mut in_the_way);
                return board;
            };
            occupy(&mut gpu, entry);
            in_the_way.push((precedence(entry), barred(entry.device(), &reason, abilities)));
        }
    }

    /// The GPU as it would be if all its claims ended now. The counters account for those.
    fn without_claims(&self, mut reported: ReportedGpu, abilities: Abilities) -> Gpu {
        let idle = |instance: Instance| {
            let state = match instance.when_idle() {
                Some(InstanceState::Reclaimable) if abilities.counters == Counters::Nowhere => {
                    InstanceState::Offered
                }
                Some(state) => state,
                None if instance.is_stuck() => InstanceState::Withheld,
                None => return None,
            };
            Some(Instance { state, ..instance })
        };
        reported.instances =
            std::mem::take(&mut reported.instances).into_iter().filter_map(idle).collect();
        let mut gpus = [reported.gpu(|_| false)];
        self.lingering.iter().for_each(|(uid, held)| take(&mut gpus, uid, held));
        let [mut gpu] = gpus;
        if !self.status.is_ready() {
            gpu.withdraw(TaintReason::NotReady.as_ref());
        }
        gpu
    }
}

impl Board {
    fn has(&self, entry: &Entry) -> bool {
        self.devices.iter().any(|(_, device)| device.name == entry.name)
    }
}

/// Marks the device as taken, and says whether it was free. The scheduler can allocate devices that
/// clash while the slices change, and a counter that they overdraw would stop the whole pool.
fn occupy(gpu: &mut Gpu, entry: &Entry) -> bool {
    match entry.cut.filter(|_| entry.gpu.mig_enabled) {
        Some((profile, at)) => {
            let was_free = gpu.can_host(&profile.profile, position(at), None);
            gpu.occupy(&profile.profile, position(at));
            was_free
        }
        None => {
            let was_free = gpu.can_dedicate();
            gpu.dedicate(&entry.name);
            was_free
        }
    }
}

/// A GPU is offered whole or as slices, by its MIG mode, and never as both.
fn open_devices(entries: &[&Entry], gpu: &Gpu, abilities: Abilities) -> Board {
    if !gpu.facts().mig_enabled {
        let whole = entries.iter().filter(|entry| entry.cut.is_none() && gpu.can_dedicate());
        let devices = whole.map(|entry| (precedence(entry), entry.device())).collect();
        return Board { devices, counters: None };
    }
    let Partitions { positions, mut budgets } = gpu.partitions();
    let can_cut = abilities.counters != Counters::Nowhere;
    budgets.retain(|_| can_cut);
    let set = format!("{}-counter-set", entries.first().map_or("", |entry| gpu_of(&entry.name)));
    let counters = |amount: &dyn Fn(&Budget) -> u32| {
        let used = budgets.iter().filter(|budget| amount(budget) > 0);
        let counter = |budget| Counter { value: quantity(amount(budget).into()) };
        let counters = used.map(|budget| (budget.name.clone(), counter(budget)));
        Some(counters.collect::<BTreeMap<_, _>>()).filter(|counters| !counters.is_empty())
    };
    let offered = positions.iter().enumerate().filter(|(_, it)| can_cut || it.exists);
    let devices = offered.filter_map(|(index, it)| {
        let entry = entries.iter().find(|entry| {
            entry.cut.is_some_and(|(profile, at)| {
                profile.profile == it.profile && position(at) == it.placement
            })
        })?;
        let consumes_counters = counters(&|budget| budget.takes[index])
            .map(|counters| vec![DeviceCounterConsumption { counter_set: set.clone(), counters }]);
        let precedence = Precedence { must_be_cut: !it.exists, ..precedence(entry) };
        Some((precedence, Device { consumes_counters, ..entry.device() }))
    });
    let devices = devices.collect();
    let counters = counters(&|budget| budget.amount);
    Board { devices, counters: counters.map(|counters| CounterSet { name: set, counters }) }
}

fn precedence(entry: &Entry) -> Precedence {
    entry.cut.map_or_else(Precedence::default, |(profile, _)| Precedence {
        has_suffix: !profile.profile.ends_with("gb"),
        memory_bytes: profile.memory_bytes.unwrap_or(0),
        profile: profile.profile.clone(),
        must_be_cut: false,
    })
}

/// When its claim ends, the scheduler is quicker to hand it on than the agent is to withdraw it.
/// Without taints, it is given a type that no class selects.
fn barred(mut device: Device, reason: &str, abilities: Abilities) -> Device {
    if !abilities.taints {
        let unavailable =
            DeviceAttribute { string: Some("unavailable".into()), ..Default::default() };
        device.attributes.get_or_insert_default().insert("type".into(), unavailable);
    }
    let taints = abilities.taints.then(|| vec![taint(reason)]);
    Device { taints, consumes_counters: None, ..device }
}

pub(crate) fn taint(reason: &str) -> DeviceTaint {
    DeviceTaint {
        key: UNAVAILABLE_TAINT.into(),
        value: Some(reason.into()),
        effect: "NoSchedule".into(),
        time_added: None,
    }
}
