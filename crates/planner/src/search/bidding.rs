//! A quick way to find a placement, which can never prove that there is none.
//!
//! The GPUs take turns to refill themselves with the dearest of their own items and of those that nobody serves.
//! An item grows dearer for as long as it goes unserved, so the awkward ones end up placed first.

use super::bins::Bin;
use super::heuristic::PricingHeuristic;
use super::{Effort, Exhausted, Items};

/// The most that an unserved item's price rises in one pass, as a multiple of its size.
const RISE: f64 = 8.0;
/// How much of a price above its item's size outlasts a pass. Old rises must fade, or new ones would not count.
const MEMORY: f64 = 0.98;
/// Multiples of this never repeat their fraction. Equal rises would let the passes go in circles.
const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;

pub(super) struct Bidding<'a> {
    bins: &'a [Bin],
    sizes: Vec<f64>,
    prices: Vec<f64>,
    /// The part of [`RISE`] that was last used.
    jitter: f64,
    /// For each item: how many nobody serves.
    unserved: Vec<u8>,
    /// For each bin: the items that it serves.
    fillings: Vec<Vec<usize>>,
}

impl<'a> Bidding<'a> {
    pub fn new(bins: &'a [Bin], items: &Items) -> Self {
        Self {
            bins,
            sizes: items.sizes.clone(),
            prices: items.sizes.clone(),
            jitter: 0.0,
            unserved: items.left.clone(),
            fillings: vec![Vec::new(); bins.len()],
        }
    }

    /// Goes on for so many passes at most. Once all is served, returns the pairs of a GPU and an item.
    pub fn run(
        &mut self,
        passes: usize,
        effort: &mut Effort,
    ) -> Result<Option<Vec<(usize, usize)>>, Exhausted> {
        let mut heuristic = PricingHeuristic::default();
        for _ in 0..passes {
            for (bin, filling) in self.bins.iter().zip(&mut self.fillings) {
                filling.iter().for_each(|&item| self.unserved[item] += 1);
                heuristic.fill(bin, &self.unserved, &self.prices, filling, effort)?;
                filling.iter().for_each(|&item| self.unserved[item] -= 1);
            }
            if self.unserved.iter().all(|&count| count == 0) {
                let fillings = self.bins.iter().zip(&self.fillings);
                let pairs =
                    fillings.flat_map(|(it, items)| items.iter().map(|&item| (it.gpu, item)));
                return Ok(Some(pairs.collect()));
            }
            self.reprice();
        }
        Ok(None)
    }

    fn reprice(&mut self) {
        for ((price, size), &unserved) in
            self.prices.iter_mut().zip(&self.sizes).zip(&self.unserved)
        {
            self.jitter = (self.jitter + GOLDEN_RATIO).fract();
            let rise = if unserved > 0 { RISE * self.jitter * size } else { 0.0 };
            *price = size + (*price + rise - size) * MEMORY;
        }
    }
}
