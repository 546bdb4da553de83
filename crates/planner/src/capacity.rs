//! How much some GPUs hold and can still take, for status and metrics.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::Gpu;
use crate::gpu::Access;
use crate::layout::Layout;

/// A GPU counts either as a whole GPU or, in MIG mode, as slices, and never as both.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Capacity {
    /// Not in MIG mode, and free.
    pub free_gpus: u32,
    /// The same, but set aside, tainted, or on a node that is closed to ordinary pods.
    pub withheld_gpus: u32,
    /// Not in MIG mode, and allocated.
    pub used_gpus: u32,
    pub mig_gpus: u32,
    /// Of those, the idle ones that a request for a whole GPU would switch out of MIG mode.
    pub switchable_gpus: u32,
    /// Out of allocation, in either mode. Nothing below counts them.
    pub unavailable_gpus: u32,
    /// Memory slices that some profile could still take.
    pub free_slices: u32,
    /// The same, but set aside, tainted, or on a node that is closed to ordinary pods.
    pub withheld_slices: u32,
    /// Memory slices under an instance that is not on offer, or on a GPU that is held whole.
    pub used_slices: u32,
    /// Memory slices that are empty, and that no profile can take as things stand.
    pub stranded_slices: u32,
    pub profiles: BTreeMap<String, ProfileCapacity>,
    /// Allocated whole, and unavailable or on a node that is not ready.
    pub used_gpus_out_of_service: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct ProfileCapacity {
    /// How many would fit if the GPUs were empty.
    pub total: u32,
    pub used: u32,
    /// How many more fit now, if nothing else is asked for.
    pub available: u32,
}

impl Capacity {
    pub fn of<'g>(gpus: impl IntoIterator<Item = &'g Gpu>) -> Self {
        let mut capacity = Self::default();
        for gpu in gpus {
            match gpu.access {
                Access::Withdrawn => capacity.unavailable_gpus += 1,
                _ if gpu.mig_enabled => capacity.add_slices_of(gpu),
                Access::Idle => capacity.free_gpus += 1,
                Access::Shared | Access::Dedicated => capacity.used_gpus += 1,
            }
        }
        capacity
    }

    /// Adds what claims hold of a GPU that [`Self::of`] has not counted as usable.
    pub fn add_use_out_of_service(&mut self, gpu: &Gpu, node_is_ready: bool) {
        if node_is_ready && gpu.access != Access::Withdrawn {
            return;
        }
        self.used_gpus_out_of_service += u32::from(!gpu.mig_enabled && !gpu.owners().is_empty());
        for (index, shape) in gpu.geometry.iter().flat_map(|it| it.shapes.iter().enumerate()) {
            if gpu.taken_of(index) > 0 {
                self.profiles.entry(shape.name.clone()).or_default().used += gpu.taken_of(index);
            }
        }
    }

    fn add_slices_of(&mut self, gpu: &Gpu) {
        self.mig_gpus += 1;
        let Some(geometry) = gpu.geometry.as_deref() else { return };
        let is_open = gpu.access != Access::Dedicated;
        let mut usable = 0;
        for (index, shape) in geometry.shapes.iter().enumerate() {
            let profile = self.profiles.entry(shape.name.clone()).or_default();
            profile.total += geometry.empty.capacity(shape);
            profile.used += gpu.taken_of(index);
            if is_open {
                let as_they_are =
                    gpu.offers().iter().filter(|it| !it.reclaimable && it.shape == Some(index));
                profile.available += gpu.room.capacity(shape) + as_they_are.count() as u32;
                usable |= Layout::of(gpu).moves(index).fold(0, |all, step| all | step.mask);
            }
        }
        let stranded = if is_open { (gpu.room.free & !usable).count_ones() } else { 0 };
        self.free_slices += usable.count_ones();
        self.stranded_slices += stranded;
        self.used_slices += geometry.slices() - usable.count_ones() - stranded;
    }
}
