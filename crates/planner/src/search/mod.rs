//! The exact search, for when the greedy attempt fails.
//!
//! Most placements are found by [`bidding`], and most that do not exist are refuted by a [`relaxation`]. For the
//! rest it goes GPU by GPU and decides how many slices of each need the GPU serves. All that later GPUs care about is
//! how many of each are left, so that is the whole state, and a state that failed is never searched again.
//! Serving more never hurts, so only fillings that nothing could be added to have to be tried.
//! A relaxation of each state nearly always refutes it or points at a filling that works.

mod arrange;
mod bidding;
mod bins;
mod heuristic;
mod patterns;
mod relaxation;
mod simplex;

use std::cmp::Reverse;

use self::bidding::Bidding;
use self::bins::{Bin, Role};
use self::heuristic::PricingHeuristic;
use self::patterns::Pattern;
use self::relaxation::{Relaxed, Share};
use crate::layout::Layout;
use crate::node::{Cut, Draft, Node};
use crate::pricing::Pricing;
use crate::{Cost, Map};

/// Prices that refuted one state often refute its neighbours, at far less cost than a new relaxation.
const REFUTATIONS_KEPT: usize = 4;
/// Passes of bidding for each item, before the first relaxation and after one that refutes nothing.
/// A relaxation's cost grows with the items too, so bidding in vain only adds to it in proportion.
const FIRST_PASSES: usize = 1;
const FURTHER_PASSES: usize = 10;

/// Steps that the search may still take.
pub(crate) struct Effort(pub usize);
pub(crate) struct Exhausted;

impl Effort {
    fn spend(&mut self, steps: usize) -> Result<(), Exhausted> {
        let enough = self.0 >= steps;
        self.0 = self.0.saturating_sub(steps);
        if enough { Ok(()) } else { Err(Exhausted) }
    }
}

/// A placement of all needs, if there is one. Bidding spends `bids`, so it never costs the exact search its answer.
pub(crate) fn place(
    node: &Node,
    pricing: &mut Pricing,
    effort: &mut Effort,
    bids: &mut Effort,
) -> Result<Option<Draft>, Exhausted> {
    let slices = node.needs.slices.iter().map(|need| need.requests.len());
    let left = slices
        .chain(node.needs.wholes.iter().map(|need| need.count))
        .map(|count| count as u8)
        .collect();
    let largest_gpu =
        node.gpus.iter().filter_map(|gpu| Some(gpu.geometry.as_ref()?.slices())).max().unwrap_or(1);
    let sizes = (0..node.hosts.len())
        .map(|need| node.bulk(need).0)
        .chain(node.admitted.iter().map(|_| largest_gpu));
    let mut search = ExactSearch {
        bins: &bins::bins(node, effort)?,
        items: Items { left, sizes: sizes.map(f64::from).collect(), slices: node.hosts.len() },
        served: Vec::new(),
        failed: Map::default(),
        refutations: Vec::new(),
        effort,
    };
    let Some(served) = search.run(bids)? else { return Ok(None) };
    realize(node, pricing, &served, search.effort)
}

/// The slice needs and, numbered after those, the whole-GPU needs.
struct Items {
    /// How many of each are still to be placed.
    left: Vec<u8>,
    /// In memory slices.
    sizes: Vec<f64>,
    /// The number of slice needs.
    slices: usize,
}

struct ExactSearch<'a> {
    bins: &'a [Bin],
    items: Items,
    /// Pairs of a GPU and an item, one for each slice or whole GPU given so far.
    served: Vec<(usize, usize)>,
    failed: Map<(usize, Vec<u8>), ()>,
    /// The most recently useful first.
    refutations: Vec<Vec<f64>>,
    effort: &'a mut Effort,
}

/// One pattern on one bin, while its instances are being dealt out to items.
struct Deal<'a> {
    bin: usize,
    heuristic: &'a PricingHeuristic,
    pattern: &'a Pattern,
}

impl ExactSearch<'_> {
    /// Pairs of a GPU and an item. The cheaper ways to an answer come first.
    fn run(&mut self, bids: &mut Effort) -> Result<Option<Vec<(usize, usize)>>, Exhausted> {
        let items = self.items.left.len();
        let mut bidding = Bidding::new(self.bins, &self.items);
        if let Ok(Some(served)) = bidding.run(FIRST_PASSES * items, bids) {
            return Ok(Some(served));
        }
        let Some(shares) = self.relax(0)? else { return Ok(None) };
        if let Ok(Some(served)) = bidding.run(FURTHER_PASSES * items, bids) {
            return Ok(Some(served));
        }
        Ok(self.solve(0, Some(&shares))?.then(|| std::mem::take(&mut self.served)))
    }

    /// Whether the bins from this one on can serve all that is left. `known` is the state's relaxation.
    fn solve(&mut self, bin: usize, known: Option<&[Share]>) -> Result<bool, Exhausted> {
        if self.items.left.iter().all(|&count| count == 0) {
            return Ok(true);
        }
        self.effort.spend(self.items.left.len())?;
        let state = (bin, self.items.left.clone());
        if bin == self.bins.len() || self.failed.contains_key(&state) {
            return Ok(false);
        }
        let fresh = if known.is_none() { self.relax(bin)? } else { None };
        if let Some(shares) = known.or(fresh.as_deref())
            && (self.follow(bin, shares)? || self.try_every_filling(bin)?)
        {
            return Ok(true);
        }
        self.failed.insert(state, ());
        Ok(false)
    }

    /// The relaxation of this state, unless the state is refuted.
    fn relax(&mut self, bin: usize) -> Result<Option<Vec<Share>>, Exhausted> {
        let bins = &self.bins[bin..];
        for position in 0..self.refutations.len() {
            if relaxation::refutes(
                &self.refutations[position],
                bins,
                &self.items.left,
                self.effort,
            )? {
                self.refutations[..=position].rotate_right(1);
                return Ok(None);
            }
        }
        Ok(match relaxation::solve(bins, &self.items, self.effort)? {
            Relaxed::Shares(shares) => Some(shares),
            Relaxed::Refuted(prices) => {
                self.refutations.insert(0, prices);
                self.refutations.truncate(REFUTATIONS_KEPT);
                None
            }
        })
    }

    /// Tries the fillings that the relaxation gives this bin.
    fn follow(&mut self, bin: usize, shares: &[Share]) -> Result<bool, Exhausted> {
        let gpu = self.bins[bin].gpu;
        for share in shares.iter().filter(|share| share.gpu == gpu) {
            if share
                .items
                .iter()
                .any(|&item| item >= self.items.slices && self.items.left[item] == 0)
            {
                continue;
            }
            // Giving a bin the filling that it already has in full changes nothing for the others.
            let known = share.is_whole().then_some(shares);
            if self.with(bin, &share.items, |search| search.solve(bin + 1, known))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn try_every_filling(&mut self, bin: usize) -> Result<bool, Exhausted> {
        let bins = self.bins;
        let roles: Vec<&Role> = bins[bin].open_roles(&self.items.left).collect();
        for role in roles {
            let mut heuristic = PricingHeuristic::default();
            heuristic.open(role, &self.items.left, &self.items.sizes, self.effort)?;
            self.effort.spend(role.patterns.all.len())?;
            let mut patterns: Vec<&Pattern> =
                role.patterns.all.iter().filter(|p| heuristic.is_maximal(p)).collect();
            patterns.sort_by(|a, b| heuristic.earnings(b).total_cmp(&heuristic.earnings(a)));
            for pattern in patterns {
                let deal = Deal { bin, heuristic: &heuristic, pattern };
                if self.with(bin, role.whole.as_slice(), |search| search.deal(&deal, 0, 0, 0))? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Gives instance number `slot` of a column to an item at or after `from` in its queue, and goes on.
    fn deal(
        &mut self,
        deal: &Deal,
        column: usize,
        slot: usize,
        from: usize,
    ) -> Result<bool, Exhausted> {
        self.effort.spend(1)?;
        let Some(queue) = deal.heuristic.queues.get(column) else {
            return self.solve(deal.bin + 1, None);
        };
        let slots = usize::from(deal.pattern.counts[queue.shape]);
        if slot == slots {
            return self.deal(deal, column + 1, 0, 0);
        }
        for position in from..=queue.items.len() - (slots - slot) {
            let item = queue.items[position];
            let is_repeat = position > from && queue.items[position - 1] == item;
            if !is_repeat
                && self.with(deal.bin, &[item], |s| s.deal(deal, column, slot + 1, position + 1))?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Serves those of the items that are still wanted, and takes that back unless the rest succeeds.
    fn with(
        &mut self,
        bin: usize,
        items: &[usize],
        rest: impl FnOnce(&mut Self) -> Result<bool, Exhausted>,
    ) -> Result<bool, Exhausted> {
        let before = self.served.len();
        for &item in items {
            if self.items.left[item] > 0 {
                self.items.left[item] -= 1;
                self.served.push((self.bins[bin].gpu, item));
            }
        }
        let found = rest(self)?;
        if !found {
            self.served.drain(before..).for_each(|(_, item)| self.items.left[item] += 1);
        }
        Ok(found)
    }
}

/// Turns counts into positions.
fn realize(
    node: &Node,
    pricing: &mut Pricing,
    served: &[(usize, usize)],
    effort: &mut Effort,
) -> Result<Option<Draft>, Exhausted> {
    let mut draft = Draft::default();
    for on_gpu in served.chunk_by(|a, b| a.0 == b.0) {
        let mut slices = Vec::new();
        for &(gpu, item) in on_gpu {
            match node.hosts.get(item) {
                Some(hosts) => slices
                    .extend(hosts.iter().find(|host| host.gpu == gpu).map(|&host| (item, host))),
                None => draft.wholes.push((item - node.hosts.len(), gpu)),
            }
        }
        slices.sort_by_key(|(_, host)| Reverse(host.shape));
        let Some(&(_, first)) = slices.first() else { continue };
        let (gpu, model) = (&node.gpus[first.gpu], pricing.model(first.model));
        let shapes: Vec<usize> = slices.iter().map(|(_, host)| host.shape).collect();
        let Some((cost, masks)) = arrange::cheapest(model, Layout::of(gpu), &shapes, effort)?
        else {
            return Ok(None);
        };
        draft.cost = slices
            .iter()
            .fold(draft.cost + cost, |cost, &(need, _)| cost + model.surcharge(gpu, need));
        draft.slices.extend(slices.into_iter().zip(masks).map(|((need, host), mask)| Cut {
            need,
            host,
            mask,
        }));
    }
    for need in 0..node.admitted.len() {
        let given = draft.wholes.iter().filter(|(whole, _)| *whole == need);
        draft.cost = draft.cost + Cost::of_whole(given.map(|&(_, gpu)| &node.gpus[gpu]));
    }
    Ok(Some(draft))
}
