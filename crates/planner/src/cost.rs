//! How plans are compared.

use std::ops::Add;

use crate::Gpu;
use crate::gpu::{Access, FULL_LOAD};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Take the position that costs the cluster least of what it can still host.
    #[default]
    Pack,
    /// Take the least loaded node and, on it, the least loaded GPU.
    Spread,
}

/// Lower is better. Costs of one query are comparable across nodes; each field breaks the ties of the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    /// Reclaimable instances destroyed.
    pub(crate) destroyed: u32,
    /// The rank of the most capable GPU of each whole-GPU claim.
    pub(crate) capability: u64,
    /// How far apart the GPUs of each whole-GPU claim are.
    pub(crate) distance: u32,
    /// Gigabytes given to claims that ask by size.
    pub(crate) gigabytes: u32,
    /// Instances cut, as opposed to found.
    pub(crate) cut: u32,
    /// When spreading: the load of the node.
    pub(crate) node_load: u32,
    /// When spreading: the load of the GPUs that get slices.
    pub(crate) gpu_load: u32,
    /// What the GPUs can no longer host.
    pub(crate) loss: i64,
    /// What they could host before: a fuller GPU is filled first.
    pub(crate) worth: i64,
    /// The ranks of all GPUs used.
    pub(crate) ranks: u64,
    /// When packing: the node's idle GPUs, so that idle nodes stay whole for large claims.
    pub(crate) idle_gpus: u32,
}

impl Policy {
    /// What a node costs whichever of its GPUs is used: its idle GPUs, or its load.
    pub(crate) fn standing(self, gpus: &[Gpu]) -> u32 {
        match self {
            Self::Pack => gpus.iter().filter(|gpu| gpu.access == Access::Idle).count() as u32,
            Self::Spread => {
                let load: usize = gpus.iter().map(|gpu| usize::from(gpu.load)).sum();
                (load * usize::from(FULL_LOAD) / gpus.len().max(1)) as u32
            }
        }
    }
}

impl Cost {
    /// The part that depends on the node alone.
    pub(crate) fn of_node(policy: Policy, standing: u32) -> Self {
        match policy {
            Policy::Pack => Self { idle_gpus: standing, ..Self::default() },
            Policy::Spread => Self { node_load: standing, ..Self::default() },
        }
    }

    /// The cost of giving these GPUs to one claim.
    pub(crate) fn of_whole<'g>(gpus: impl Iterator<Item = &'g Gpu> + Clone) -> Self {
        let share = |group: fn(&Gpu) -> Option<u32>| {
            let first = gpus.clone().next().and_then(group);
            gpus.clone().skip(1).all(|gpu| first.is_some() && group(gpu) == first)
        };
        let distance = match gpus.clone().nth(1) {
            None => 0,
            Some(_) => 2 * u32::from(!share(nvlink_group)) + u32::from(!share(numa_node)),
        };
        let ranks = gpus.clone().map(|gpu| u64::from(gpu.rank));
        Self {
            capability: ranks.clone().max().unwrap_or(0),
            distance,
            ranks: ranks.sum(),
            ..Self::default()
        }
    }
}

pub(crate) fn nvlink_group(gpu: &Gpu) -> Option<u32> {
    gpu.facts().nvlink_group
}

pub(crate) fn numa_node(gpu: &Gpu) -> Option<u32> {
    gpu.facts().numa_node
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            destroyed: self.destroyed + other.destroyed,
            capability: self.capability + other.capability,
            distance: self.distance + other.distance,
            gigabytes: self.gigabytes + other.gigabytes,
            cut: self.cut + other.cut,
            node_load: self.node_load + other.node_load,
            gpu_load: self.gpu_load + other.gpu_load,
            loss: self.loss + other.loss,
            worth: self.worth + other.worth,
            ranks: self.ranks + other.ranks,
            idle_gpus: self.idle_gpus + other.idle_gpus,
        }
    }
}
