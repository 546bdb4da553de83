//! Shows the scheduler's allocations in the nodes' ledgers. Nothing acts on them here, so the
//! writes need no fence: one that lands late is put right by the next.

use std::collections::BTreeMap;

use gpu_dra_crds::{AllocatedClaim, Allocation, Devices, WholeGpu};
use gpu_dra_v1::{Catalog, Granted};
use serde_json::json;

use super::cache::ClaimState;
use super::{Companion, Task};
use crate::protocol::{Target, Verb};
use crate::traffic::replacing;

/// What the claim takes, even if the agent will refuse its settings. `None` if that is nothing, or
/// not known.
pub(super) fn devices(granted: &Granted, catalog: &Catalog) -> Option<Allocation> {
    fn group<T>(devices: Vec<T>) -> Option<Devices<T>> {
        (!devices.is_empty()).then_some(Devices { devices })
    }
    granted.allocation(catalog).ok().filter(|_| !granted.only_watches()).or_else(|| {
        let held = || granted.held_devices().filter_map(|name| catalog.get(name));
        let whole = held().filter(|it| it.cut.is_none());
        held().next().map(|_| Allocation {
            gpu: group(whole.map(|it| WholeGpu { uuid: it.gpu.uuid.clone() }).collect()),
            mig: group(held().filter_map(|it| it.slice()).collect()),
            ..Allocation::default()
        })
    })
}

impl Companion {
    pub(super) fn mirror(&mut self, node: &String) {
        let Some(state) = self.cache.states.get(node) else { return };
        let ledger = &state.spec.allocated_claims;
        let entry = |uid| {
            let claim = self.cache.claims.get(uid)?;
            let ClaimState::Ours(granted) = &claim.state else { return None };
            // An agent that has let go of the driver reports no GPUs, and their claims remain.
            let shown = || Some(ledger.get(uid)?.allocation.clone());
            let allocation = claim.devices.clone().or_else(shown)?;
            let claim_info = granted.claim.clone();
            Some((uid, AllocatedClaim { claim_info, claim_version: None, allocation }))
        };
        let wanted: BTreeMap<_, _> = self.cache.claims_on.get(node).filter_map(entry).collect();
        let edits: BTreeMap<_, _> = ledger
            .keys()
            .chain(wanted.keys().copied())
            .filter(|uid| ledger.get(*uid) != wanted.get(uid))
            .map(|uid| (uid, replacing(ledger.get(uid), wanted.get(uid).cloned())))
            .collect();
        let target = Target::NodeState(node.clone());
        if edits.is_empty() && state.spec.mig_modes.is_empty() {
            return self.writes.forget(&target);
        }
        let patch = json!({"spec": {"allocatedClaims": edits, "migModes": null}});
        let (aim, version) = (json!(wanted), state.version);
        self.write(Verb::Patch(patch).on(target), &aim, version, Task::Ledger(node.clone()));
    }
}
