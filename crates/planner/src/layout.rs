//! A GPU while a plan is being made for it, and the moves that add one instance.

use crate::Gpu;
use crate::geometry::{Mask, Room, Shape};
use crate::gpu::Offer;

#[derive(Clone, Copy)]
pub(crate) struct Layout<'g> {
    pub shapes: &'g [Shape],
    pub room: Room,
    offers: &'g [Offer],
    /// The slices of the offers that are neither used nor destroyed yet.
    standing: Mask,
}

/// One more instance.
#[derive(Clone, Copy)]
pub(crate) struct Move<'g> {
    pub mask: Mask,
    pub after: Layout<'g>,
    /// False if an instance on offer is used as it is.
    pub cuts: bool,
    /// Reclaimable instances that have to go.
    pub destroys: u32,
}

impl<'g> Layout<'g> {
    pub fn of(gpu: &'g Gpu) -> Self {
        let offers = if gpu.has_offers { gpu.offers() } else { &[] };
        Self {
            shapes: gpu.geometry.as_deref().map_or(&[], |geometry| &geometry.shapes),
            room: gpu.room,
            offers,
            standing: offers.iter().fold(0, |all, offer| all | offer.mask),
        }
    }

    pub fn has_offers(&self) -> bool {
        self.standing != 0
    }

    /// Every way to get one instance of a shape.
    pub fn moves(self, shape: usize) -> impl Iterator<Item = Move<'g>> {
        let Shape { masks, takes, .. } = &self.shapes[shape];
        let affordable = if self.room.affords(takes) { masks.as_slice() } else { &[] };
        let free = affordable.iter().filter(move |&&mask| self.room.has(mask));
        self.kept_offers(shape)
            .map(move |offer| self.hand_over(offer.mask, self.room))
            .chain(free.map(move |&mask| self.take(shape, mask)))
    }

    /// How many more instances of a shape can be had, if nothing else is added.
    pub fn capacity(self, shape: usize) -> u32 {
        self.kept_offers(shape).count() as u32 + self.room.capacity(&self.shapes[shape])
    }

    /// The layout once `mask`, which one of [`Self::moves`] gave, is allocated.
    pub fn after(self, shape: usize, mask: Mask) -> Self {
        if self.room.has(mask) {
            self.take(shape, mask).after
        } else {
            self.hand_over(mask, self.room).after
        }
    }

    fn standing_offers(self) -> impl Iterator<Item = &'g Offer> {
        self.offers.iter().filter(move |offer| offer.mask & self.standing != 0)
    }

    fn kept_offers(self, shape: usize) -> impl Iterator<Item = &'g Offer> {
        self.standing_offers().filter(move |offer| !offer.reclaimable && offer.shape == Some(shape))
    }

    fn hand_over(self, mask: Mask, room: Room) -> Move<'g> {
        Move {
            mask,
            after: Self { room, standing: self.standing & !mask, ..self },
            cuts: false,
            destroys: 0,
        }
    }

    #[inline(always)]
    fn take(self, shape: usize, mask: Mask) -> Move<'g> {
        let room = self.room.without(mask, &self.shapes[shape].takes);
        let step = Move { mask, after: Self { room, ..self }, cuts: true, destroys: 0 };
        if self.has_offers() { self.reclaim_for(shape, step) } else { step }
    }

    /// The same move, with the reclaimable instances that it uses or destroys.
    #[cold]
    fn reclaim_for(self, shape: usize, mut step: Move<'g>) -> Move<'g> {
        let (mask, room) = (step.mask, step.after.room);
        let mut spare = room;
        for offer in self.standing_offers().filter(|offer| offer.reclaimable) {
            if offer.mask == mask && offer.shape == Some(shape) {
                return self.hand_over(mask, room);
            }
            let overlaps = offer.mask & mask != 0;
            if !overlaps && spare.affords(&offer.takes) {
                spare = spare.without(offer.mask, &offer.takes);
                continue;
            }
            // One that has to go only for its engines counts double, so that its own slices are used first.
            step.destroys += if overlaps { 1 } else { 2 };
            step.after.standing &= !offer.mask;
        }
        step
    }
}
