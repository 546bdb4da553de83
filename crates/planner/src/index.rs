//! Finds the few nodes of a large cluster that are worth a look.
//!
//! What a device costs depends on its GPU's state and its node's standing alone. A cluster has many
//! GPUs but few states, so the best node for one device is the first node of some state.

use std::collections::{BTreeMap, BTreeSet};

use crate::gpu::Access;
use crate::{Gpu, Policy};

/// A GPU's state and, if it is idle, how many of its node's are. Large claims need several.
type State = (u64, usize);

#[derive(Default)]
pub struct NodeIndex {
    policy: Policy,
    /// The standing and the name of each node that has a GPU in that state.
    nodes: BTreeMap<State, BTreeSet<(u32, Box<str>)>>,
}

impl NodeIndex {
    pub fn new(policy: Policy) -> Self {
        Self { policy, nodes: BTreeMap::new() }
    }

    /// `before` is what the last call for this node had as `after`.
    pub fn update(&mut self, node: &str, before: &[Gpu], after: &[Gpu]) {
        let entry = (self.policy.standing(before), node.into());
        for state in states(before) {
            if self.nodes.get_mut(&state).is_some_and(|it| it.remove(&entry) && it.is_empty()) {
                self.nodes.remove(&state);
            }
        }
        let entry = (self.policy.standing(after), entry.1);
        for state in states(after) {
            self.nodes.entry(state).or_default().insert(entry.clone());
        }
    }

    /// For each state of a GPU that has something to give, the best of the open nodes that have one.
    pub fn shortlist(&self, is_open: impl Fn(&str) -> bool) -> BTreeSet<&str> {
        let all = self.nodes.values();
        all.filter_map(|nodes| nodes.iter().map(|(_, name)| &**name).find(|it| is_open(it)))
            .collect()
    }
}

fn states(gpus: &[Gpu]) -> BTreeSet<State> {
    let idle = gpus.iter().filter(|gpu| gpu.access == Access::Idle).count();
    let state = |gpu: &Gpu| match gpu.access {
        Access::Idle => Some((gpu.state, idle)),
        Access::Shared if gpu.servable != 0 => Some((gpu.state, 0)),
        _ => None,
    };
    gpus.iter().filter_map(state).collect()
}
