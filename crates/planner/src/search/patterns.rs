//! What one GPU can still hold, as counts of instances for each shape.

use super::{Effort, Exhausted};
use crate::Map;
use crate::geometry::{MAX_PROFILES, Mask};
use crate::layout::Layout;

pub(super) type Counts = [u8; MAX_PROFILES];

/// Making a layout takes about this many times as long as looking at a pattern.
pub(super) const STEPS_PER_LAYOUT: usize = 4;

/// The shape with the most positions. It fills the gaps, so its positions need not be tried one by one.
const SMALLEST: usize = 0;

pub(super) struct Pattern {
    pub counts: Counts,
    /// One bit for each shape of which one more instance would fit too.
    pub extensible: u32,
}

/// Every pattern within some upper counts, the empty one included.
pub(super) struct Patterns {
    /// Those that nothing extends come first.
    pub all: Vec<Pattern>,
    maximal: usize,
}

impl Patterns {
    pub fn new(layout: Layout, most: &Counts, effort: &mut Effort) -> Result<Self, Exhausted> {
        let mut tops = Map::default();
        collect(layout, most, &mut Counts::default(), (SMALLEST + 1, 0), &mut tops, effort)?;
        effort.spend(
            tops.values().map(|&top| usize::from(top) + 1).sum::<usize>() * STEPS_PER_LAYOUT,
        )?;
        let extends = |counts: &Counts, shape: usize| {
            let mut more = *counts;
            more[shape] += 1;
            let smallest = std::mem::take(&mut more[SMALLEST]);
            counts[shape] < most[shape] && tops.get(&more).is_some_and(|&top| smallest <= top)
        };
        let pattern = |counts: Counts| {
            let shapes = (0..layout.shapes.len()).filter(|&shape| extends(&counts, shape));
            Pattern { counts, extensible: shapes.fold(0, |all, shape| all | 1 << shape) }
        };
        let found = tops.iter().flat_map(|(&others, &top)| {
            (0..=top).map(move |smallest| {
                let mut counts = others;
                counts[SMALLEST] = smallest;
                counts
            })
        });
        let mut all: Vec<Pattern> = found.map(pattern).collect();
        all.sort_unstable_by_key(|pattern| (pattern.extensible != 0, pattern.counts));
        Ok(Self { maximal: all.partition_point(|pattern| pattern.extensible == 0), all })
    }

    pub fn maximal(&self) -> &[Pattern] {
        &self.all[..self.maximal]
    }
}

/// Visits each layout of the other shapes once, by adding instances in rising order of shape and position.
/// `tops` gets the most of the smallest shape that fit beside each count of those.
fn collect(
    layout: Layout,
    most: &Counts,
    counts: &mut Counts,
    last: (usize, Mask),
    tops: &mut Map<Counts, u8>,
    effort: &mut Effort,
) -> Result<(), Exhausted> {
    effort.spend(STEPS_PER_LAYOUT)?;
    let top = tops.entry(*counts).or_default();
    if *top < most[SMALLEST] {
        *top = layout.capacity(SMALLEST).clamp((*top).into(), most[SMALLEST].into()) as u8;
    }
    for shape in last.0..layout.shapes.len() {
        if counts[shape] < most[shape] {
            counts[shape] += 1;
            for step in layout.moves(shape).filter(|step| (shape, step.mask) > last) {
                collect(step.after, most, counts, (shape, step.mask), tops, effort)?;
            }
            counts[shape] -= 1;
        }
    }
    Ok(())
}
