//! The next write that one node's ledger needs: all that has queued up, in one patch.

use std::collections::{BTreeMap, BTreeSet};

use gpu_dra_crds::{AllocatedClaim, Allocation};
use gpu_dra_model::{Claim, Uid, Version, key};

use crate::snapshot::GpuNode;
use crate::view::View;
use crate::write::LedgerEdit;

/// By claim: its new entry, or `None` to remove it.
type Edits = BTreeMap<Uid, Option<AllocatedClaim>>;

pub fn planned_on(entry: &AllocatedClaim) -> Version {
    key::version(entry.claim_version.as_deref())
}

impl View<'_> {
    /// Also returns a claim of each group of assumed allocations that no longer fits.
    pub fn ledger_edits(&self, node: &GpuNode) -> (BTreeMap<Uid, LedgerEdit>, Vec<Uid>) {
        let mut edits = self.repairs(&node.name, node);
        let spoiled = self.record_assumed(&node.name, node, &mut edits);
        let with_old = |(uid, new): (Uid, _)| {
            let old = node.ledger.get(&uid).cloned();
            (uid, LedgerEdit { old, new })
        };
        (edits.into_iter().map(with_old).collect(), spoiled)
    }

    /// Whether the ledger has this claim's assumed allocation, for the claim's present version.
    pub fn is_recorded(&self, uid: &str) -> bool {
        let version = self.cache.claims.get(uid).map(|claim| claim.version);
        self.snapshot.entries(uid).any(|(node, entry)| {
            self.snapshot.held_on(uid) == Some(node)
                && self.snapshot.held(uid) == Some(&entry.allocation)
                && version == Some(planned_on(entry))
        })
    }

    /// Whether it is time to tell the agent that the ledger lists every claim. Until the node has
    /// reported its GPUs, the names of a claim's devices mean nothing, and it can have no entry.
    pub fn is_completed_by(&self, node: &GpuNode, edits: &BTreeMap<Uid, LedgerEdit>) -> bool {
        let Some(report) = node.report.as_ref().filter(|_| !node.is_marked_complete) else {
            return false;
        };
        let known = || report.prepared.keys().chain(report.failed.keys());
        let is_missing = |uid: &Uid| {
            self.cache.claims.get(uid).is_some_and(|it| it.node() == Some(&node.name))
                && !node.ledger.contains_key(uid)
                && !edits.contains_key(uid)
        };
        // An idle node's mark waits for the first entry, and so costs no write.
        let is_of_use = !edits.is_empty() || known().next().is_some();
        is_of_use && !report.gpus.is_empty() && !report.prepared.keys().any(is_missing)
    }

    pub fn unrecorded(&self, node: &str) -> Vec<Uid> {
        let held = self.snapshot.node(node).into_iter().flat_map(|node| node.holdings.keys());
        let open = held
            .filter(|uid| self.cache.assumed.get(*uid).is_some_and(|it| it.committed_on.is_none()));
        open.filter(|uid| !self.is_recorded(uid)).cloned().collect()
    }

    /// Removes void entries, and restores those that allocated claims have lost.
    fn repairs(&self, name: &str, node: &GpuNode) -> Edits {
        let Some(report) = &node.report else { return Edits::new() };
        let void = node.ledger.iter().filter(|(uid, entry)| self.is_void(name, uid, entry));
        let mut edits: Edits = void.map(|(uid, _)| (uid.clone(), None)).collect();

        let held = node.holdings.iter().map(|(uid, holding)| (uid, &holding.allocation));
        // For a classic claim without a handle, the agent's report is the only other record.
        let prepared = report.prepared.iter().filter(|(uid, _)| {
            !self.snapshot.is_sole_allocator
                && !node.holdings.contains_key(*uid)
                && !node.ledger.contains_key(*uid)
        });
        for (uid, allocation) in held.chain(prepared) {
            let Some(claim) = self.cache.claims.get(uid).filter(|it| it.node() == Some(name))
            else {
                continue;
            };
            let is_wrong = |entry: &AllocatedClaim| {
                (entry.provisional || entry.allocation != *allocation)
                    && planned_on(entry) < claim.version
            };
            // A clash means that our copy of the claim is stale, and that its devices have moved on.
            let clashes = || {
                let mut others = node
                    .ledger
                    .iter()
                    .filter(|(other, _)| *other != uid && !edits.contains_key(*other));
                others.any(|(other, entry)| allocation.clashes(uid, &entry.allocation, other))
            };
            if node.ledger.get(uid).is_none_or(is_wrong) && !clashes() {
                edits.insert(uid.clone(), Some(entry(claim, allocation)));
            }
        }
        edits
    }

    fn is_void(&self, node: &str, uid: &str, entry: &AllocatedClaim) -> bool {
        let Some(claim) = self.cache.claims.get(uid) else { return self.cache.gone.contains(uid) };
        let allocated_here = claim.is_ours() && claim.node().is_none_or(|own| own == node);
        claim.version > planned_on(entry) && !allocated_here
    }

    /// Adds the assumed allocations that are ready. Returns a claim of each group that no longer fits.
    fn record_assumed(&self, name: &str, node: &GpuNode, edits: &mut Edits) -> Vec<Uid> {
        let unrecorded = self.unrecorded(name);
        let groups: BTreeSet<_> =
            unrecorded.iter().filter_map(|uid| Some(&self.cache.assumed.get(uid)?.peers)).collect();
        let mut spoiled = Vec::new();
        for peers in groups {
            let members: Vec<_> = peers
                .iter()
                .filter(|uid| unrecorded.contains(uid))
                .filter_map(|uid| Some((self.cache.claims.get(uid)?, self.snapshot.held(uid)?)))
                .collect();
            // An entry that is not void belongs to another controller's attempt.
            let is_contested = |(claim, _): &(&Claim, _)| {
                node.ledger.get(&claim.uid).is_some_and(|entry| planned_on(entry) >= claim.version)
            };
            let devices: Vec<_> =
                members.iter().map(|(claim, it)| (claim.uid.as_str(), *it)).collect();
            let is_switched = |(uid, devices): &(&str, &Allocation)| {
                self.cache
                    .assumed
                    .get(*uid)
                    .is_some_and(|it| it.in_mig_mode != node.in_mig_mode(devices))
            };
            if members.iter().any(is_contested)
                || devices.iter().any(is_switched)
                || !node.could_give(&devices)
            {
                spoiled.extend(members.first().map(|(claim, _)| claim.uid.clone()));
            } else if members.iter().all(|(claim, _)| claim.is_protected()) {
                for (claim, devices) in members {
                    // On classic DRA the kubelet's call names the devices, and so tells an old allocation from a new one.
                    let provisional =
                        !claim.is_negotiated() && self.cache.bound_user(claim).is_some();
                    edits.insert(
                        claim.uid.clone(),
                        Some(AllocatedClaim { provisional, ..entry(claim, devices) }),
                    );
                }
            }
        }
        spoiled
    }
}

fn entry(claim: &Claim, allocation: &Allocation) -> AllocatedClaim {
    AllocatedClaim {
        claim_info: claim.info(),
        claim_version: Some(claim.version.to_string()),
        provisional: false,
        allocation: allocation.clone(),
    }
}
