//! What the controller keeps of an agent's report.

use std::collections::BTreeMap;

use gpu_dra_crds::names::{MODE_CHANGED_REASON, OCCUPIED_REASON, READY};
use gpu_dra_crds::planning::{Card, Geometries};
use gpu_dra_crds::{Allocation, Failure, NodeAllocationStateStatus, Unavailable};
use gpu_dra_planner::Gpu;

use crate::Notice;
use crate::key::Uid;

pub(crate) struct Report {
    /// Why the agent is not ready, if it is not.
    pub not_ready: Option<String>,
    pub cards: Vec<Card>,
    /// The cards as if they were healthy and empty.
    pub bare: Vec<Gpu>,
    pub prepared: BTreeMap<Uid, Allocation>,
    pub failed: BTreeMap<Uid, Failure>,
}

impl Report {
    pub(super) fn new(status: &NodeAllocationStateStatus, geometries: &mut Geometries) -> Self {
        let cards = Card::all(status, geometries);
        let not_ready = (!status.is_ready()).then(|| match status.condition(READY) {
            Some(ready) if !ready.message.is_empty() => ready.message.clone(),
            Some(ready) => ready.reason.clone(),
            None => "it has not reported yet".into(),
        });
        let prepared = status.prepared_claims.iter();
        Self {
            not_ready,
            bare: cards.iter().map(Card::bare).collect(),
            cards,
            prepared: prepared.map(|(uid, claim)| (uid.clone(), claim.allocation())).collect(),
            failed: status.failed_claims.clone(),
        }
    }

    /// What is wrong with the devices that the claim `uid` has on this node.
    pub fn trouble(&self, node: &str, uid: &str, devices: &Allocation) -> Option<Notice> {
        let mut used =
            self.cards.iter().filter(|card| devices.gpu_uuids().any(|it| it == card.facts.uuid));
        let is_fault = |it: &&Unavailable| it.is_fault();
        if let Some((gpu, fault)) =
            used.find_map(|card| Some((&card.facts, card.unavailable.as_ref().filter(is_fault)?)))
        {
            let message = format!(
                "GPU {} ({}) on node {node} is out of service ({}): {}",
                gpu.index, gpu.uuid, fault.reason, fault.message
            );
            return Some(Notice::new("DeviceUnhealthy", message));
        }
        let Failure { reason, message } = self.failed.get(uid)?;
        let message = format!("node {node} cannot make its device ({reason}): {message}");
        Some(Notice::new("PrepareFailed", message))
    }

    /// Whether the claim's devices were never made, for a cause that only a person would remove.
    pub fn found_place_taken(&self, uid: &str) -> bool {
        let is_taken = |it: &Failure| [OCCUPIED_REASON, MODE_CHANGED_REASON].contains(&&*it.reason);
        self.failed.get(uid).is_some_and(is_taken) && !self.prepared.contains_key(uid)
    }

    pub(super) fn says_the_same_as(&self, other: &Self) -> bool {
        self.not_ready == other.not_ready
            && self.cards == other.cards
            && self.prepared == other.prepared
    }

    pub(super) fn has_same_hardware_as(&self, other: &Self) -> bool {
        let same = |(a, b): (&Card, &Card)| {
            (&a.facts, &a.geometry, &a.unavailable, a.switchable)
                == (&b.facts, &b.geometry, &b.unavailable, b.switchable)
        };
        self.not_ready == other.not_ready
            && self.failed == other.failed
            && self.cards.len() == other.cards.len()
            && self.cards.iter().zip(&other.cards).all(same)
    }
}
