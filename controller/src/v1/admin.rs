//! Allocates admin access to every GPU on the nodes where the scheduler cannot.
//!
//! The scheduler needs a device of the class, and no taint on any. So a node whose GPUs are all in
//! MIG mode, or that has a faulty one, would go without its monitor. Such an allocation takes nothing,
//! so it needs no ledger. It has no finalizer, so it is made only for a claim that goes with its pod.

use gpu_dra_v1::names::{DRIVER, gpu_device, pool_name};
use gpu_dra_v1::watches_every_gpu;
use serde_json::json;

use super::cache::Claim;
use super::demand::Demand;
use super::search::Search;
use super::{Companion, Task};
use crate::Key;
use crate::hosts::PodInfo;
use crate::protocol::{Target, Verb};
use crate::traffic::fenced;

impl Claim {
    /// Its only request, if that is to watch every GPU and has yet to be served.
    fn request_to_watch(&self) -> Option<&str> {
        let is_open = self.is_unallocated() && !self.deleting && self.owning_pod.is_some();
        let is_free = self.spec.constraints.as_ref().is_none_or(Vec::is_empty);
        match self.spec.requests.as_deref()? {
            [request] if is_open && is_free && watches_every_gpu(request) => Some(&request.name),
            _ => None,
        }
    }
}

impl Companion {
    pub(super) fn allocate_admin_access(&mut self, key: &Key) {
        let is_stuck = |pod: &&PodInfo| pod.turned_down && pod.node.is_none() && !pod.deleting;
        let Some(pod) = self.cache.pods.get(key).filter(is_stuck) else { return };
        let claims = self.claims_of(key, pod).unwrap_or_default();
        let Some((claim, request)) =
            claims.iter().find_map(|(_, it)| Some((it, it.request_to_watch()?)))
        else {
            return;
        };
        let nodes = self.unwatchable_nodes(key, pod, &self.demand(&claims, Some(pod)));
        // The scheduler takes the allocation back if the pod fits elsewhere. Then another may be tried.
        let Some(node) = (claim.version as usize).checked_rem(nodes.len()).map(|at| nodes[at])
        else {
            return;
        };
        let gpus = self.cache.states.get(node).into_iter().flat_map(|it| it.inventory.gpus());
        let results = gpus.map(|gpu| {
            let device = gpu.device_name.clone().unwrap_or_else(|| gpu_device(gpu.index));
            let pool = pool_name(node);
            json!({"request": request, "driver": DRIVER, "pool": pool, "device": device, "adminAccess": true})
        });
        let here = json!({"key": "metadata.name", "operator": "In", "values": [node]});
        let status = json!({"status": {"allocation": {
            "devices": {"results": Vec::from_iter(results)},
            "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [here]}]},
        }}});
        let (info, version) = (claim.info(), claim.version);
        let patch = fenced(status, version);
        let call = Verb::PatchStatus(patch.clone()).on(Target::V1Claim(info));
        self.write(call, &patch, version, Task::Pod(key.clone()));
    }

    /// Those that would suit the pod, if the scheduler could give it admin access there.
    fn unwatchable_nodes(&self, key: &Key, pod: &PodInfo, demand: &Demand) -> Vec<&str> {
        let search = Search::new(self, demand, Some((key, pod)));
        // A GPU that is taken may be missing from the pool, as one is under the pool's former name.
        let is_unwatchable = |node: &str| {
            let gpus = self.fleet.node(node).map_or(&[][..], |node| &node.gpus);
            let mut reported = self.fleet.report(node).into_iter().flat_map(|it| &it.cards);
            !gpus.is_empty()
                && (gpus.iter().all(|gpu| gpu.facts().mig_enabled || !gpu.can_dedicate())
                    || reported.any(|gpu| gpu.unavailable.is_some()))
        };
        let suits =
            |node: &&str| is_unwatchable(node) && search.judge([*node].into_iter(), true).is_ok();
        self.fleet.reported().map(|(name, _)| name).filter(suits).collect()
    }
}
