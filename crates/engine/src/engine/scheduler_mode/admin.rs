//! Allocates admin access to every GPU on the nodes where the scheduler cannot.
//!
//! The scheduler needs a device of the class, and no taint on any. So a node whose GPUs are all in
//! MIG mode, or that has a faulty one, would go without its monitor. Such an allocation takes nothing,
//! so it needs no ledger. It has no finalizer, so it is made only for a claim that goes with its pod.

use gpu_dra_model::{Claim, DeviceAccess, WorkloadId};

use crate::engine::Engine;
use crate::snapshot::GpuNode;
use crate::work_queue::Task;
use crate::workload::Workload;
use crate::write::{Target, Write};

/// The claim's only request, if that is to watch every GPU and has yet to be served.
fn request_to_watch(claim: &Claim) -> Option<(&Claim, String)> {
    let is_open = claim.is_unallocated() && claim.owning_pod.is_some();
    let [request] = &claim.device_claim.requests[..] else { return None };
    (is_open
        && claim.device_claim.constraints.is_empty()
        && request.access == DeviceAccess::AdminToAll)
        .then(|| (claim, request.name.clone()))
}

/// A GPU that is taken may be missing from the pool, as one is under the pool's former name.
fn is_unwatchable(node: &&GpuNode) -> bool {
    !node.gpus.is_empty()
        && (node.gpus.iter().all(|gpu| gpu.facts().mig_enabled || !gpu.can_dedicate())
            || node.reported_gpus().any(|gpu| gpu.unavailable.is_some()))
}

impl Engine {
    /// For a pod that the scheduler has turned down.
    pub(super) fn allocate_admin_access(&mut self, id: &WorkloadId, workload: &Workload) {
        let mut claims = self.cache.entries(id).into_iter().filter_map(|(_, claim)| claim);
        let Some((claim, request)) = claims.find_map(request_to_watch) else { return };
        let search = self.view().search(id, workload);
        let names =
            self.snapshot.ready_nodes().filter(is_unwatchable).map(|node| node.name.as_str());
        let nodes: Vec<_> = names.filter(|name| search.fits_on([*name])).collect();
        drop(search);
        // The scheduler takes the allocation back if the pod fits elsewhere. Then another may be tried.
        if let Some(index) = (claim.version as usize).checked_rem(nodes.len()) {
            let write = Write::AdminAccess { node: nodes[index].into(), request };
            self.send(Target::Claim(claim.info()), claim.version, write, Task::Serve(id.clone()));
        }
    }
}
