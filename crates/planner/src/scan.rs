//! The common case at speed: the best node for a pod that wants a single device.

use crate::layout::Layout;
use crate::{Cost, Gpu, Map, Query, map_of_layouts};

impl Query<'_> {
    /// The first node on which [`Self::place`] would find the cheapest plan.
    pub(crate) fn best_for_one_device<'g, K>(
        &mut self,
        nodes: impl IntoIterator<Item = (K, &'g [Gpu])>,
    ) -> Option<(K, &'g [Gpu])> {
        let (policy, by_state) = (self.pricing.policy, !self.needs.matchers.single_out());
        // A GPU in a state that was seen before can only win on a node that costs less.
        let mut cheapest_node_with: Map<u64, u32> = map_of_layouts();
        let (mut best, mut least) = (None, None::<Cost>);
        for (key, gpus) in nodes {
            let (standing, mut is_best) = (policy.standing(gpus), false);
            let is_news = |gpu: &&Gpu| {
                let is_known = cheapest_node_with.get(&gpu.state).is_some_and(|&it| it <= standing);
                if !is_known {
                    cheapest_node_with.insert(gpu.state, standing);
                }
                !is_known || !by_state
            };
            for gpu in gpus.iter().filter(is_news) {
                if let Some(cost) =
                    self.price_device(gpu).map(|it| it + Cost::of_node(policy, standing))
                    && least.is_none_or(|least| cost < least)
                {
                    (least, is_best) = (Some(cost), true);
                }
            }
            if is_best {
                best = Some((key, gpus));
            }
        }
        best
    }

    fn price_device(&mut self, gpu: &Gpu) -> Option<Cost> {
        if self.needs.slices.is_empty() {
            return self.needs.admits(0, gpu).then(|| Cost::of_whole(std::iter::once(gpu)));
        }
        let (model, shape) = self.needs.hosted(&mut self.pricing, 0, gpu)?;
        let model = self.pricing.model(model);
        Some(model.cheapest_move(Layout::of(gpu), shape)?.0 + model.surcharge(gpu, 0))
    }
}
