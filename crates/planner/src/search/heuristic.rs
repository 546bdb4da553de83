//! The most profitable way to fill one GPU, given a price for each item.

use super::bins::{Bin, Role};
use super::patterns::Pattern;
use super::{Effort, Exhausted};

/// For each column of a role, the unplaced slices that it could serve.
#[derive(Default)]
pub(super) struct PricingHeuristic {
    pub queues: Vec<PricedItems>,
}

#[derive(Default)]
pub(super) struct PricedItems {
    pub shape: usize,
    /// Dearest first. An item appears once for each of its slices.
    pub items: Vec<usize>,
    /// The price of the first so many items, for every count that a pattern can have.
    sums: Vec<f64>,
}

impl PricingHeuristic {
    pub fn open(
        &mut self,
        role: &Role,
        left: &[u8],
        prices: &[f64],
        effort: &mut Effort,
    ) -> Result<(), Exhausted> {
        self.queues.resize_with(role.columns.len(), PricedItems::default);
        for (queue, column) in self.queues.iter_mut().zip(&role.columns) {
            effort.spend(2 * column.items.len())?;
            queue.shape = column.shape;
            queue.items.clear();
            for &item in &column.items {
                queue.items.extend(std::iter::repeat_n(item, left[item].min(column.most).into()));
            }
            if column.items.len() > 1 {
                queue.items.sort_by(|&a, &b| prices[b].total_cmp(&prices[a]));
            }
            queue.sums.clear();
            queue.sums.push(0.0);
            for slot in 0..usize::from(column.most) {
                // Nothing forces a GPU to serve a slice, so a price below zero earns nothing.
                queue.sums.push(
                    queue.sums[slot]
                        + queue.items.get(slot).map_or(0.0, |&item| prices[item].max(0.0)),
                );
            }
        }
        Ok(())
    }

    pub fn earnings(&self, pattern: &Pattern) -> f64 {
        self.queues.iter().map(|queue| queue.sums[usize::from(pattern.counts[queue.shape])]).sum()
    }

    /// Whether there are slices for all of the pattern's instances, and none that it could take besides.
    pub fn is_maximal(&self, pattern: &Pattern) -> bool {
        self.queues.iter().all(|queue| {
            let (instances, waiting) =
                (usize::from(pattern.counts[queue.shape]), queue.items.len());
            instances == waiting
                || (instances < waiting && pattern.extensible >> queue.shape & 1 == 0)
        })
    }

    /// The most that a bin can earn. `items` becomes what it then serves.
    pub fn fill(
        &mut self,
        bin: &Bin,
        left: &[u8],
        prices: &[f64],
        items: &mut Vec<usize>,
        effort: &mut Effort,
    ) -> Result<f64, Exhausted> {
        let mut most = 0.0;
        items.clear();
        for role in bin.open_roles(left) {
            self.open(role, left, prices, effort)?;
            effort.spend(role.patterns.maximal().len())?;
            let priced =
                role.patterns.maximal().iter().map(|pattern| (self.earnings(pattern), pattern));
            let Some((earnings, pattern)) = priced.max_by(|a, b| a.0.total_cmp(&b.0)) else {
                continue;
            };
            let earnings = earnings + role.whole.map_or(0.0, |item| prices[item]);
            if earnings > most {
                most = earnings;
                items.clear();
                items.extend(role.whole);
                for queue in &self.queues {
                    items.extend(queue.items.iter().take(pattern.counts[queue.shape].into()));
                }
            }
        }
        Ok(most)
    }
}
