//! How much memory a GPU has, also while its node does not report it. Its pods run on meanwhile, and
//! must go on counting against their quota.

use gpu_dra_model::gpu::ReportedGpu;

use super::{Report, Snapshot};

/// In bytes.
#[derive(Clone, Copy, Default)]
pub struct Memory {
    pub whole: u64,
    /// Of one memory slice.
    pub slice: u64,
}

impl Snapshot {
    /// `None` if the GPU was never reported to this process.
    pub fn memory_of(&self, node: &str, uuid: &str) -> Option<Memory> {
        let node = self.node(node)?;
        let reported = node.reported_gpu(uuid).map(|it| self.memory(it));
        reported.or_else(|| node.unreported.get(uuid).copied())
    }

    /// If no GPU with MIG was reported, a slice may be all of one.
    pub fn largest(&self) -> Memory {
        let Memory { whole, slice } = self.largest;
        Memory { whole, slice: if slice == 0 { whole } else { slice } }
    }

    /// Call this before `new` replaces the node's report.
    pub(super) fn remember_memory(&mut self, node: &str, new: Option<&Report>) {
        let new = new.map_or(&[][..], |it| &it.gpus);
        self.largest = new.iter().map(|it| self.memory(it)).fold(self.largest, |all, it| Memory {
            whole: all.whole.max(it.whole),
            slice: all.slice.max(it.slice),
        });
        let old = self.node(node).into_iter().flat_map(|it| it.reported_gpus());
        let gone = old.filter(|old| new.iter().all(|it| it.facts.uuid != old.facts.uuid));
        let gone = Vec::from_iter(gone.map(|it| (it.facts.uuid.clone(), self.memory(it))));
        if let Some(node) = self.nodes.get_mut(node) {
            node.unreported.extend(gone);
        }
    }

    fn memory(&self, gpu: &ReportedGpu) -> Memory {
        let whole = gpu.facts.memory_bytes;
        let slices = self.geometry_of(gpu).map(|it| u64::from(it.slices()));
        Memory { whole, slice: slices.and_then(|it| whole.checked_div(it)).unwrap_or(0) }
    }
}
