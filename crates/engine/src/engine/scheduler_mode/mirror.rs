//! Shows the scheduler's allocations in the nodes' ledgers. Nothing acts on them here, so the
//! writes need no fence: one that lands late is put right by the next.

use std::collections::BTreeMap;

use gpu_dra_crds::AllocatedClaim;

use crate::engine::Engine;
use crate::work_queue::Task;
use crate::write::{LedgerEdit, Target, Write};

impl Engine {
    pub(in crate::engine) fn mirror(&mut self, name: &str) {
        let (Some(node), Some(spec)) = (self.snapshot.node(name), self.shown.ledgers.get(name))
        else {
            return;
        };
        let ledger = &spec.allocated_claims;
        let entry = |uid| {
            let claim = self.cache.claims.get(uid).filter(|it| it.node() == Some(name))?;
            // An agent that has let go of the driver reports no GPUs, and their claims remain.
            let allocation = claim.devices().or(ledger.get(uid).map(|it| &it.allocation))?.clone();
            Some((
                uid,
                AllocatedClaim { claim_info: claim.info(), claim_version: None, allocation },
            ))
        };
        let uids = || ledger.keys().chain(node.holdings.keys());
        let wanted: BTreeMap<_, _> = uids().filter_map(entry).collect();
        let edit = |uid: &String| {
            let (old, new) = (ledger.get(uid), wanted.get(uid));
            (old != new).then(|| (uid.clone(), LedgerEdit { old: old.cloned(), new: new.cloned() }))
        };
        let (edits, target): (BTreeMap<_, _>, _) =
            (uids().filter_map(edit).collect(), Target::NodeState(name.into()));
        if edits.is_empty() && spec.mig_modes.is_empty() {
            self.shown.written.remove(&target);
        } else {
            let (aim, task) = (format!("{wanted:?}"), Task::Ledger(name.into()));
            self.send_once(target, node.version, Write::LedgerMirror(edits), &aim, task);
        }
    }
}
