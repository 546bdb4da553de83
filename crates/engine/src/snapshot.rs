//! What is free on every node.
//!
//! A slice is taken if the ledger, a claim, an assumed allocation or the agent's report says so.

mod hosts;
pub mod matcher;
mod memory;
mod node;
mod overlay;
mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use gpu_dra_crds::names::{
    COMPLETE_ANNOTATION, CORDONED_ANNOTATION, RESERVED_ANNOTATION, cordoned_uuids,
};
use gpu_dra_crds::{AllocatedClaim, Allocation, NodeAllocationState, NodeAllocationStateSpec};
use gpu_dra_model::gpu::{Geometries, ReportedGpu};
use gpu_dra_model::{Node, Reservation, Uid, key};
use gpu_dra_planner::{Geometry, NodeIndex};

use hosts::Hosts;
use matcher::DeviceMatcher;
pub use memory::Memory;
use node::NodeChanges;
pub use node::{GpuNode, Holding};
pub use overlay::{Assignment, Overlay};
use report::Report;

const STILL_PUBLISHED: &str = "it still offers its GPUs to the scheduler. That ends seconds after a \
    switch to controller mode, if the agent runs and is of this release.";

#[derive(Default)]
pub struct Snapshot {
    pub hosts: Hosts,
    /// `None` where no claim picks devices by selectors.
    pub matcher: Option<Arc<dyn DeviceMatcher>>,
    /// By a GPU's UUID: when its last switch of MIG mode was asked for or, once it is over, ended.
    pub last_switches: BTreeMap<String, Duration>,
    /// Whether a node is closed for as long as the scheduler may allocate its devices.
    pub is_sole_allocator: bool,
    pub index: NodeIndex,
    nodes: BTreeMap<String, GpuNode>,
    /// By claim: the nodes whose ledger has an entry for it.
    entered_on: BTreeMap<Uid, BTreeSet<String>>,
    /// By claim: the node on which it holds devices.
    held_on: BTreeMap<Uid, String>,
    geometries: Geometries,
    /// By product name, for GPUs whose own agent cannot tell their profiles yet.
    known_models: BTreeMap<String, Arc<Geometry>>,
    /// The most that any reported GPU has had.
    largest: Memory,
}

/// What a new NodeAllocationState has changed.
#[derive(Default)]
pub struct Difference {
    /// The claims whose ledger entry has come, gone or changed.
    pub entries: Vec<Uid>,
    /// Something may be free that was not.
    pub gained_room: bool,
    /// The node's readiness or its GPUs have changed, beyond what is cut on them.
    pub hardware: bool,
}

impl Snapshot {
    pub fn node(&self, name: &str) -> Option<&GpuNode> {
        self.nodes.get(name)
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// The node, if it takes claims.
    pub fn ready_node(&self, name: &str) -> Option<&GpuNode> {
        self.node(name).filter(|node| node.agent_is_ready() && self.hosts.is_ready(name))
    }

    pub fn ready_nodes(&self) -> impl Iterator<Item = &GpuNode> {
        self.nodes.keys().filter_map(|name| self.ready_node(name))
    }

    pub fn overlay(&self) -> Overlay<'_> {
        Overlay::new(self)
    }

    pub fn report(&self, name: &str) -> Option<&Report> {
        self.node(name)?.report.as_ref()
    }

    /// The nodes that have a NodeAllocationState, by name.
    pub fn reported(&self) -> impl Iterator<Item = (&str, &GpuNode)> {
        let nodes = self.nodes.iter().filter(|(_, node)| node.report.is_some());
        nodes.map(|(name, node)| (name.as_str(), node))
    }

    /// The claim's ledger entries, with the node of each.
    pub fn entries(&self, uid: &str) -> impl Iterator<Item = (&str, &AllocatedClaim)> {
        let nodes = self.entered_on.get(uid).into_iter().flatten();
        nodes.filter_map(move |node| Some((node.as_str(), self.node(node)?.ledger.get(uid)?)))
    }

    pub fn entered_claims(&self) -> impl Iterator<Item = &Uid> {
        self.entered_on.keys()
    }

    pub fn held_on(&self, uid: &str) -> Option<&str> {
        self.held_on.get(uid).map(String::as_str)
    }

    pub fn held(&self, uid: &str) -> Option<&Allocation> {
        Some(&self.node(self.held_on(uid)?)?.holdings.get(uid)?.allocation)
    }

    pub fn set_state(&mut self, name: &str, state: Option<NodeAllocationState>) -> Difference {
        let reserved = state.iter().flat_map(|it| &it.metadata.annotations);
        let reserved = reserved.flat_map(|all| all.get(RESERVED_ANNOTATION));
        let reserved = reserved.flat_map(|text| Reservation::decode(text)).collect();
        let mut annotations = state.iter().flat_map(|it| &it.metadata.annotations);
        let is_marked_complete = annotations.any(|all| all.contains_key(COMPLETE_ANNOTATION));
        let (version, spec, report) = match state {
            Some(NodeAllocationState { metadata, spec, status }) => {
                let mut report = Report::new(&status, &mut self.geometries);
                if self.is_sole_allocator && status.is_published() {
                    report.not_ready.get_or_insert_with(|| STILL_PUBLISHED.into());
                }
                (key::version_of(&metadata), spec, Some(report))
            }
            None => Default::default(),
        };
        let NodeAllocationStateSpec { allocated_claims: ledger, mig_modes } = spec;
        for reported in report.iter().flat_map(|report| &report.gpus) {
            if let Some(geometry) = reported
                .geometry
                .as_ref()
                .filter(|_| !self.known_models.contains_key(&reported.facts.product_name))
            {
                self.known_models.insert(reported.facts.product_name.clone(), geometry.clone());
            }
        }
        self.remember_memory(name, report.as_ref());
        let node = self.nodes.entry(name.into()).or_default();
        let reports = node.report.as_ref().zip(report.as_ref());
        let mut difference = Difference {
            entries: Vec::new(),
            gained_room: node.mig_modes != mig_modes
                || reports.is_none_or(|(old, new)| !old.says_the_same_as(new)),
            hardware: reports.is_none_or(|(old, new)| !old.has_same_hardware_as(new)),
        };
        for (uid, _) in node.ledger.iter().filter(|(uid, entry)| ledger.get(*uid) != Some(entry)) {
            difference.gained_room = true;
            difference.entries.push(uid.clone());
            if let Some(nodes) = self.entered_on.get_mut(uid) {
                nodes.remove(name);
                if nodes.is_empty() {
                    self.entered_on.remove(uid);
                }
            }
        }
        for (uid, _) in ledger.iter().filter(|(uid, entry)| node.ledger.get(*uid) != Some(entry)) {
            difference.entries.push(uid.clone());
            self.entered_on.entry(uid.clone()).or_default().insert(name.into());
        }
        (node.shown_reservations, node.is_marked_complete) = (reserved, is_marked_complete);
        node.unwritten_modes.retain(|uuid, _| !mig_modes.contains_key(uuid));
        (node.version, node.ledger, node.mig_modes, node.report) =
            (version, ledger, mig_modes, report);
        self.refresh(name);
        difference
    }

    /// Records what a claim holds by its status or by assumption. Returns the node on which it has
    /// let go of something.
    pub fn hold(&mut self, uid: &str, holding: Option<(&str, Holding)>) -> Option<String> {
        let old = self.held_on(uid).zip(self.held(uid));
        if old == holding.as_ref().map(|(node, holding)| (*node, &holding.allocation)) {
            return None;
        }
        let left = self.held_on.remove(uid);
        if let Some(name) = &left {
            self.nodes.entry(name.clone()).or_default().holdings.remove(uid);
            self.refresh(name);
        }
        if let Some((name, holding)) = holding {
            self.held_on.insert(uid.into(), name.into());
            self.nodes.entry(name.into()).or_default().holdings.insert(uid.into(), holding);
            self.refresh(name);
        }
        left
    }

    /// Returns whether anything that matters has changed on a node with GPUs.
    pub fn set_node(&mut self, name: &str, node: Option<Node>) -> bool {
        let annotations = node.as_ref().and_then(|node| node.metadata.annotations.as_ref());
        let cordons = annotations.and_then(|all| all.get(CORDONED_ANNOTATION));
        let uuids: BTreeSet<_> =
            cordons.into_iter().flat_map(|list| cordoned_uuids(list)).map(String::from).collect();
        let has_new_cordons = self.node(name).map_or(!uuids.is_empty(), |it| it.cordoned != uuids);
        if has_new_cordons {
            self.nodes.entry(name.into()).or_default().cordoned = uuids;
            self.refresh(name);
        }
        let host_changed = self.hosts.set_node(name, node.map(Into::into));
        (has_new_cordons || host_changed) && self.report(name).is_some()
    }

    pub fn geometry_of(&self, reported: &ReportedGpu) -> Option<Arc<Geometry>> {
        reported.geometry.as_ref().or(self.known_models.get(&reported.facts.product_name)).cloned()
    }

    /// Takes the GPU out of allocation, until its ledger asks for the other MIG mode.
    pub fn request_switch(&mut self, name: &str, uuid: &str) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        let other_mode = node.reported_gpu(uuid).map(|reported| !reported.facts.mig_enabled);
        node.unwritten_modes.extend(other_mode.map(|on| (uuid.into(), on)));
        self.refresh(name);
    }

    /// Takes these GPUs, and those that are asked to switch, as if their agent had switched them.
    pub fn assume_switched(&mut self, name: &str, uuids: &[String]) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        let asked = Vec::from_iter(node.switches().map(|(uuid, _)| uuid.to_owned()));
        let gpus = node.report.iter_mut().flat_map(|report| &mut report.gpus);
        for gpu in gpus.filter(|it| uuids.iter().chain(&asked).any(|uuid| *uuid == it.facts.uuid)) {
            gpu.geometry =
                gpu.geometry.take().or(self.known_models.get(&gpu.facts.product_name).cloned());
            Arc::make_mut(&mut gpu.facts).mig_enabled ^= true;
            gpu.unavailable = None;
        }
        node.mig_modes.clear();
        self.refresh(name);
    }

    /// Drops the unwritten requests whose GPU has changed meanwhile. Returns whether there were any.
    pub fn drop_stale_switches(&mut self, name: &str) -> bool {
        let Some(node) = self.nodes.get_mut(name) else { return false };
        let mut modes = std::mem::take(&mut node.unwritten_modes);
        let before = modes.len();
        modes.retain(|uuid, on| {
            node.reported_gpu(uuid).is_some_and(|reported| {
                reported.facts.mig_enabled != *on
                    && node.is_idle_and_switchable(reported, &|_| false)
            })
        });
        let dropped = modes.len() < before;
        node.unwritten_modes = modes;
        if dropped {
            self.refresh(name);
        }
        dropped
    }

    fn refresh(&mut self, name: &str) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        name.clone_into(&mut node.name);
        let gpus = node.gpus_after(NodeChanges::default());
        self.index.update(name, &node.gpus, &gpus);
        node.gpus = gpus;
        if node.report.is_none() && node.holdings.is_empty() && node.cordoned.is_empty() {
            self.nodes.remove(name);
        }
    }
}
