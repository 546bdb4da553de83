//! One node as a query sees it: which GPU could serve which need.

use crate::geometry::Mask;
use crate::gpu::Access;
use crate::needs::Needs;
use crate::pricing::Pricing;
use crate::{Cost, Gpu, Placement};

pub(crate) struct Node<'a> {
    pub gpus: &'a [Gpu],
    pub needs: &'a Needs,
    /// For each whole-GPU need: the GPUs it may get, least capable first.
    pub admitted: Vec<Vec<usize>>,
    /// For each slice need: the GPUs that have room for one such slice.
    pub hosts: Vec<Vec<Host>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Host {
    pub gpu: usize,
    pub model: usize,
    pub shape: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub cost: Cost,
    /// One for each request, in their order.
    pub grants: Vec<Grant>,
}

/// GPUs are named by their position in the slice that was given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Grant {
    Gpus(Vec<usize>),
    Slice { gpu: usize, profile: String, placement: Placement },
}

/// A plan in the making.
#[derive(Clone, Default)]
pub(crate) struct Draft {
    pub cost: Cost,
    /// Pairs of a whole-GPU need and a GPU.
    pub wholes: Vec<(usize, usize)>,
    pub slices: Vec<Cut>,
}

#[derive(Clone, Copy)]
pub(crate) struct Cut {
    pub need: usize,
    pub host: Host,
    pub mask: Mask,
}

impl Needs {
    pub fn admits(&mut self, need: usize, gpu: &Gpu) -> bool {
        gpu.access == Access::Idle && self.matchers.admits(self.wholes[need].selector, gpu)
    }

    /// The model and shape, if this GPU has room for one slice of the need and may serve it.
    pub fn hosted(
        &mut self,
        pricing: &mut Pricing,
        need: usize,
        gpu: &Gpu,
    ) -> Option<(usize, usize)> {
        if gpu.servable == 0 || !self.slices[need].home.is_open(gpu) {
            return None;
        }
        let model = pricing.identify(gpu, &self.slices)?;
        let shape =
            pricing.model(model).shape_for(need).filter(|shape| gpu.servable >> shape & 1 == 1)?;
        let allowed = self.matchers.matches(self.slices[need].selector, gpu)
            && self.slices[need].home.parent().is_none_or(|parent| self.admits(parent, gpu));
        allowed.then_some((model, shape))
    }
}

impl<'a> Node<'a> {
    /// Absent if some need does not fit even alone.
    pub fn new(gpus: &'a [Gpu], needs: &'a mut Needs, pricing: &mut Pricing) -> Option<Self> {
        let (mut admitted, mut hosts) = (Vec::new(), Vec::new());
        for need in 0..needs.wholes.len() {
            let mut found: Vec<usize> =
                (0..gpus.len()).filter(|&gpu| needs.admits(need, &gpus[gpu])).collect();
            if found.len() < needs.wholes[need].count {
                return None;
            }
            found.sort_by_key(|&gpu| gpus[gpu].rank);
            admitted.push(found);
        }
        for need in 0..needs.slices.len() {
            let host = |gpu| {
                let (model, shape) = needs.hosted(pricing, need, &gpus[gpu])?;
                Some(Host { gpu, model, shape })
            };
            let found: Vec<Host> = (0..gpus.len()).filter_map(host).collect();
            if found.is_empty() {
                return None;
            }
            hosts.push(found);
        }
        Some(Self { gpus, needs, admitted, hosts })
    }

    /// The memory and compute slices that a need takes at least.
    pub fn bulk(&self, need: usize) -> (u32, u32) {
        let shapes = self.hosts[need].iter().filter_map(|host| {
            let shape = &self.gpus[host.gpu].geometry.as_ref()?.shapes[host.shape];
            Some((shape.memory_slices, shape.compute_slices))
        });
        shapes.min().unwrap_or_default()
    }

    /// A quick test that refuses most nodes which are too full for all needs together.
    pub fn has_enough_slices(&self) -> bool {
        let wanted = self
            .needs
            .slices
            .iter()
            .enumerate()
            .map(|(i, need)| need.requests.len() as u32 * self.bulk(i).0);
        let offered = |gpu: &Gpu| gpu.offers().iter().fold(0, |all, offer| all | offer.mask);
        let free = self
            .gpus
            .iter()
            .filter(|gpu| gpu.servable != 0)
            .map(|gpu| gpu.room.free | offered(gpu));
        wanted.sum::<u32>() <= free.map(Mask::count_ones).sum()
    }
}

impl Draft {
    pub fn into_plan(self, needs: &Needs, gpus: &[Gpu]) -> Plan {
        let mut grants = vec![Grant::Gpus(Vec::new()); needs.requests];
        for (index, need) in needs.wholes.iter().enumerate() {
            let mut given: Vec<usize> =
                self.wholes.iter().filter(|(n, _)| *n == index).map(|&(_, gpu)| gpu).collect();
            given.sort_unstable();
            grants[need.request] = Grant::Gpus(given);
        }
        for (index, need) in needs.slices.iter().enumerate() {
            for (&request, cut) in
                need.requests.iter().zip(self.slices.iter().filter(|cut| cut.need == index))
            {
                let Host { gpu, shape, .. } = cut.host;
                let profile = gpus[gpu]
                    .geometry
                    .iter()
                    .map(|geometry| geometry.shapes[shape].name.as_str())
                    .collect();
                grants[request] = Grant::Slice { gpu, profile, placement: Placement::of(cut.mask) };
            }
        }
        Plan { cost: self.cost, grants }
    }
}
