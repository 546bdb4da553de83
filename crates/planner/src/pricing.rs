//! What a position costs: how much less the GPU can host afterwards.

use std::cmp::Reverse;
use std::sync::Arc;

use crate::geometry::{Mask, NameParts, Room};
use crate::layout::{Layout, Move};
use crate::mix::ProfileMix;
use crate::needs::SliceNeed;
use crate::worth::Worth;
use crate::{Cost, Geometry, Gpu, Map, Policy, SliceSize};

/// Prices moves for one query, and remembers them: a cluster has many GPUs but few different layouts.
pub(crate) struct Pricing<'p> {
    pub policy: Policy,
    mix: &'p ProfileMix,
    models: Vec<Model>,
}

/// What a query knows about one geometry.
pub(crate) struct Model {
    geometry: Arc<Geometry>,
    policy: Policy,
    /// For each slice need: the shape that serves it here, and its gigabytes if it was asked for by size.
    serving: Vec<Option<(usize, u32)>>,
    worth: Worth,
    cheapest: Map<(Room, usize), Option<(Cost, Mask)>>,
}

impl<'p> Pricing<'p> {
    pub fn new(policy: Policy, mix: &'p ProfileMix) -> Self {
        Self { policy, mix, models: Vec::new() }
    }

    /// The index of a GPU's model, if it can be cut.
    pub fn identify(&mut self, gpu: &Gpu, needs: &[SliceNeed]) -> Option<usize> {
        let geometry = gpu.geometry.as_ref()?;
        let known = self.models.iter().position(|model| Arc::ptr_eq(&model.geometry, geometry));
        known.or_else(|| self.models.iter().position(|model| model.geometry == *geometry)).or_else(
            || {
                self.models.push(Model::new(self.policy, self.mix, geometry, needs));
                Some(self.models.len() - 1)
            },
        )
    }

    pub fn model(&mut self, index: usize) -> &mut Model {
        &mut self.models[index]
    }
}

impl Model {
    fn new(
        policy: Policy,
        mix: &ProfileMix,
        geometry: &Arc<Geometry>,
        needs: &[SliceNeed],
    ) -> Self {
        let serve = |need: &SliceNeed| {
            let shape = geometry.resolve(&need.size)?;
            let name = NameParts::parse(&geometry.shapes[shape].name);
            let by_size = name.filter(|_| matches!(need.size, SliceSize::Memory(_)));
            Some((shape, by_size.map_or(0, |name| name.gigabytes.min(u16::MAX.into()))))
        };
        Self {
            geometry: geometry.clone(),
            policy,
            serving: needs.iter().map(serve).collect(),
            worth: Worth::new(geometry, &mix.by_shape(geometry)),
            cheapest: Map::default(),
        }
    }

    pub fn shape_for(&self, need: usize) -> Option<usize> {
        Some(self.serving[need]?.0)
    }

    /// The best position for one slice of a need.
    pub fn cheapest(&mut self, gpu: &Gpu, layout: Layout, need: usize) -> Option<(Cost, Mask)> {
        let shape = self.shape_for(need)?;
        let key = (layout.room, shape);
        let (cost, mask) = if layout.has_offers() {
            self.cheapest_move(layout, shape)
        } else if let Some(known) = self.cheapest.get(&key) {
            *known
        } else {
            let found = self.cheapest_move(layout, shape);
            self.cheapest.insert(key, found);
            found
        }?;
        Some((cost + self.surcharge(gpu, need), mask))
    }

    /// The best position for a shape, worked out afresh and without the surcharge.
    pub fn cheapest_move(&mut self, layout: Layout, shape: usize) -> Option<(Cost, Mask)> {
        // The parts of `Cost` in which the moves on one GPU differ, in its order.
        let options = layout.moves(shape).map(|step| {
            let left = self.worth.of(&self.geometry, step.after.room);
            (step.destroys, step.cuts, Reverse(left), step.mask)
        });
        let (destroys, cuts, Reverse(left), mask) = options.min()?;
        Some((self.cost(layout.room, destroys, cuts, left), mask))
    }

    /// The part of a slice's cost that does not depend on its position.
    pub fn surcharge(&self, gpu: &Gpu, need: usize) -> Cost {
        let gigabytes = self.serving[need].map_or(0, |(_, gigabytes)| gigabytes);
        Cost { gigabytes, ranks: gpu.rank.into(), ..Cost::default() }
    }

    pub fn price(&mut self, before: Layout, step: &Move) -> Cost {
        let left = self.worth.of(&self.geometry, step.after.room);
        self.cost(before.room, step.destroys, step.cuts, left)
    }

    /// `left` is the worth of the GPU afterwards.
    fn cost(&mut self, before: Room, destroyed: u32, cuts: bool, left: i64) -> Cost {
        let worth = self.worth.of(&self.geometry, before);
        let gpu_load = match self.policy {
            Policy::Pack => 0,
            Policy::Spread => 1024 - 1024 * before.free.count_ones() / self.geometry.slices(),
        };
        Cost { destroyed, cut: cuts.into(), gpu_load, loss: worth - left, worth, ..Cost::default() }
    }
}
