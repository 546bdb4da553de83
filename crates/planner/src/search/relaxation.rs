//! The problem as a linear program, in which a GPU may be shared out between several fillings.
//!
//! If even that has no solution, its prices prove it: the items together cost more than the GPUs could earn, each
//! filled in its most profitable way. The proof is checked apart from the simplex method, so rounding in there can
//! slow the search down but never change its answer.

use super::bins::Bin;
use super::heuristic::PricingHeuristic;
use super::simplex::{Simplex, TOLERANCE};
use super::{Effort, Exhausted, Items};

/// A proof has to hold by this much, which is far above any rounding in checking it.
const MARGIN: f64 = 1e-6;
/// Passes over the bins, after which the simplex method is taken to be going in circles.
const MAX_PASSES: usize = 200;

pub(super) enum Relaxed {
    /// The largest first.
    Shares(Vec<Share>),
    /// A price for each item.
    Refuted(Vec<f64>),
}

/// A filling that has a part of a GPU.
pub(super) struct Share {
    pub gpu: usize,
    pub items: Vec<usize>,
    part: f64,
}

impl Share {
    pub fn is_whole(&self) -> bool {
        self.part > 1.0 - MARGIN
    }
}

/// Whether these prices prove that the bins cannot serve what is left.
pub(super) fn refutes(
    prices: &[f64],
    bins: &[Bin],
    left: &[u8],
    effort: &mut Effort,
) -> Result<bool, Exhausted> {
    let mut to_earn: f64 =
        prices.iter().zip(left).map(|(price, &count)| price * f64::from(count)).sum();
    let (mut heuristic, mut served) = (PricingHeuristic::default(), Vec::new());
    for bin in bins {
        to_earn -= heuristic.fill(bin, left, prices, &mut served, effort)?;
    }
    Ok(to_earn > MARGIN)
}

/// Minimizes the size of what goes unserved. There is a row for each item and each bin, and fillings become
/// columns as they turn profitable.
pub(super) fn solve(
    bins: &[Bin],
    items: &Items,
    effort: &mut Effort,
) -> Result<Relaxed, Exhausted> {
    let Items { left, sizes, slices } = items;
    let amounts =
        left.iter().map(|&count| f64::from(count)).chain(bins.iter().map(|_| 1.0)).collect();
    let slack_costs: Vec<f64> = sizes.iter().copied().chain(bins.iter().map(|_| 0.0)).collect();
    effort.spend(slack_costs.len().pow(2) / 16)?;
    let mut simplex = Simplex::new(amounts, &slack_costs);
    let (mut heuristic, mut served) = (PricingHeuristic::default(), Vec::new());

    for _ in 0..MAX_PASSES {
        let mut improved = false;
        for (position, bin) in bins.iter().enumerate() {
            if simplex.objective() < MARGIN {
                break;
            }
            heuristic.fill(bin, left, &simplex.prices, &mut served, effort)?;
            let column =
                served.iter().copied().chain([left.len() + position]).map(|row| (row, 1.0));
            improved |= simplex.offer(column, 0.0, || Some((bin.gpu, served.clone())), effort)?;
            for (row, &cost) in slack_costs.iter().enumerate() {
                if simplex.prices[row] > cost + TOLERANCE {
                    improved |= simplex.offer([(row, 1.0)].into_iter(), cost, || None, effort)?;
                } else if row < *slices && simplex.prices[row] < -TOLERANCE {
                    // Room for more slices than are wanted does no harm. More GPUs for a parent would.
                    improved |= simplex.offer([(row, -1.0)].into_iter(), 0.0, || None, effort)?;
                }
            }
        }
        if !improved {
            break;
        }
    }

    let prices = &simplex.prices[..left.len()];
    if simplex.objective() >= MARGIN && refutes(prices, bins, left, effort)? {
        return Ok(Relaxed::Refuted(prices.to_vec()));
    }
    let used = simplex.solution().filter(|&(_, part)| part > MARGIN);
    let mut shares: Vec<Share> =
        used.map(|((gpu, items), part)| Share { gpu, items, part }).collect();
    shares.sort_by(|a, b| b.part.total_cmp(&a.part));
    Ok(Relaxed::Shares(shares))
}
