//! What the free part of a GPU is worth to future claims. Packing takes the position that lowers it least.
//!
//! The constants were fitted on request streams like those of the packing benchmark, with other seeds.

use crate::geometry::Room;
use crate::{Geometry, Map, map_of_layouts};

/// The worth of an empty GPU of any model, so that losses compare across models.
const EMPTY_WORTH: f64 = 1e12;
/// A plain profile that nobody asks for keeps this much of the weight of one with average demand. One with a suffix
/// keeps none: room for a single `+me` instance would make every GPU's last slice look precious.
const UNASKED_WEIGHT: f64 = 0.22;
/// Large and popular profiles count for a little more than in proportion.
const EMPHASIS: f64 = 1.25;
/// A whole GPU that one release would free counts for this much of an empty one.
const ONE_RELEASE_AWAY: f64 = 0.06;
/// That credit falls off with this power of a profile's size: small ones find room anyway.
const RELEASE_FALLOFF: f64 = 1.5;
/// Each further instance in the way divides the credit by two to this power.
const FURTHER_RELEASE_BITS: u32 = 6;
/// With this many in the way, less than one unit of the credit is left.
const BLOCKERS: usize = 7;

pub(crate) struct Worth {
    /// For each shape of the geometry: what one instance that fits now is worth.
    weights: Vec<i64>,
    positions: Vec<Position>,
    known: Map<Room, i64>,
}

/// A place for an instance that is worth something even while it is blocked.
struct Position {
    first: usize,
    last: usize,
    /// By the number of instances in the way.
    credit: [i64; BLOCKERS + 1],
}

impl Worth {
    /// `asked` counts recent requests for each shape.
    pub fn new(geometry: &Geometry, asked: &[u32]) -> Self {
        let shapes = &geometry.shapes;
        // Before any demand is seen, the profiles without a suffix are taken to be equally popular.
        let plain = shapes.iter().filter(|shape| shape.is_plain()).count().max(1) as f64;
        let average = (f64::from(asked.iter().sum::<u32>()) + plain) / plain;
        let weights = shapes.iter().zip(asked).map(|(shape, &asked)| {
            let popularity = f64::from(asked + u32::from(shape.is_plain())) / average;
            let floor = if shape.is_plain() { UNASKED_WEIGHT } else { 0.0 };
            let demand = floor + (1.0 - UNASKED_WEIGHT) * popularity;
            (
                shape,
                (demand * f64::from(shape.compute_slices)).powf(EMPHASIS)
                    * f64::from(shape.memory_slices),
            )
        });
        let empty: f64 = weights
            .clone()
            .map(|(shape, weight)| weight * f64::from(geometry.empty.capacity(shape)))
            .sum();
        let mut worth =
            Self { weights: Vec::new(), positions: Vec::new(), known: map_of_layouts() };
        for (shape, weight) in weights {
            let now = weight * EMPTY_WORTH / empty.max(f64::MIN_POSITIVE);
            let size = f64::from(shape.memory_slices) / f64::from(geometry.slices());
            let most = (now * ONE_RELEASE_AWAY * size.powf(RELEASE_FALLOFF)) as i64;
            let credit = std::array::from_fn(|blockers| {
                blockers
                    .checked_sub(1)
                    .map_or(0, |more| most >> (more as u32 * FURTHER_RELEASE_BITS))
            });
            worth.weights.push(now as i64);
            worth.positions.extend(shape.masks.iter().filter(|_| most > 0).map(|mask| Position {
                first: mask.trailing_zeros() as usize,
                last: mask.ilog2() as usize,
                credit,
            }));
        }
        worth
    }

    pub fn of(&mut self, geometry: &Geometry, room: Room) -> i64 {
        *self.known.entry(room).or_insert_with(|| {
            let wanted =
                geometry.shapes.iter().zip(&self.weights).filter(|(_, weight)| **weight > 0);
            let now = wanted.map(|(shape, weight)| weight * i64::from(room.capacity(shape)));
            let blockers = room.instance_counter(geometry.slices());
            let later = self.positions.iter().map(|position| {
                position.credit[usize::from(blockers(position.first, position.last)).min(BLOCKERS)]
            });
            now.sum::<i64>() + later.sum::<i64>()
        })
    }
}
