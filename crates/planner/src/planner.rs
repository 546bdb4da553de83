//! The entry points.

use crate::mix::ProfileMix;
use crate::needs::Needs;
use crate::node::{Draft, Node};
use crate::pricing::Pricing;
use crate::search::{Effort, Exhausted};
use crate::{Cost, Gpu, Limit, Plan, Policy, Request, Unfit, greedy, limits, search};

#[derive(Clone, Debug)]
pub struct Planner {
    policy: Policy,
    mix: ProfileMix,
}

/// One pod's requests, ready to be tried on many nodes.
pub struct Query<'p> {
    pub(crate) needs: Needs,
    pub(crate) pricing: Pricing<'p>,
    steps_left: usize,
    bids: Effort,
}

impl Planner {
    pub fn new(policy: Policy) -> Self {
        Self { policy, mix: ProfileMix::default() }
    }

    /// Tells the planner of a new pod, so that it keeps room for the profiles that are asked for.
    pub fn note_demand(&mut self, requests: &[Request]) {
        self.mix.note(requests);
    }

    /// Fails if the requests are invalid or over a [limit](limits).
    pub fn query(&self, requests: &[Request]) -> Result<Query<'_>, Unfit> {
        Ok(Query {
            needs: Needs::new(requests)?,
            pricing: Pricing::new(self.policy, &self.mix),
            steps_left: limits::STEPS_PER_POD,
            bids: Effort(limits::STEPS_PER_NODE),
        })
    }
}

impl Query<'_> {
    /// Places all requests on the GPUs of one node. If that can be done, it is, up to the limit on search effort.
    pub fn place(&mut self, gpus: &[Gpu]) -> Result<Plan, Unfit> {
        match self.draft(gpus) {
            Ok(Some(draft)) => Ok(draft.into_plan(&self.needs, gpus)),
            Ok(None) => Err(self.refusal(gpus)),
            Err(Exhausted) => {
                Err(Unfit::LimitExceeded { request: None, limit: Limit::SearchEffort })
            }
        }
    }

    /// The node with the cheapest plan. Ties go to the first.
    pub fn best<'g, K>(
        &mut self,
        nodes: impl IntoIterator<Item = (K, &'g [Gpu])>,
    ) -> Option<(K, Plan)> {
        if self.needs.requests == 1 && self.needs.wholes.iter().all(|need| need.count == 1) {
            let (key, gpus) = self.best_for_one_device(nodes)?;
            return Some((key, self.place(gpus).ok()?));
        }
        let drafts =
            nodes.into_iter().filter_map(|(key, gpus)| Some((self.draft(gpus).ok()??, key, gpus)));
        let (draft, key, gpus) = drafts.min_by_key(|(draft, ..)| draft.cost)?;
        Some((key, draft.into_plan(&self.needs, gpus)))
    }

    fn draft(&mut self, gpus: &[Gpu]) -> Result<Option<Draft>, Exhausted> {
        let node = Node::new(gpus, &mut self.needs, &mut self.pricing);
        let Some(node) = node.filter(Node::has_enough_slices) else { return Ok(None) };
        let mut draft = greedy::place(&node, &mut self.pricing);
        if draft.is_none() {
            let allowed = self.steps_left.min(limits::STEPS_PER_NODE);
            let mut effort = Effort(allowed);
            let found = search::place(&node, &mut self.pricing, &mut effort, &mut self.bids);
            self.steps_left -= allowed - effort.0;
            draft = found?;
        }
        let policy = self.pricing.policy;
        let node_cost = Cost::of_node(policy, policy.standing(gpus));
        Ok(draft.map(|draft| Draft { cost: draft.cost + node_cost, ..draft }))
    }
}
