//! Devices that are kept for a waiting workload. Those that rank behind it treat them as taken.

use std::collections::BTreeMap;

use super::Rank;
use crate::snapshot::Assignment;

#[derive(Default)]
pub struct Reservations {
    by_node: BTreeMap<String, BTreeMap<Rank, Assignment>>,
    nodes: BTreeMap<Rank, String>,
}

impl Reservations {
    pub fn ahead_of<'a>(
        &'a self,
        rank: Rank,
        node: &str,
    ) -> impl Iterator<Item = &'a Assignment> + use<'a> {
        self.by_node.get(node).into_iter().flat_map(move |all| all.range(..rank)).map(|(_, it)| it)
    }

    pub fn get(&self, rank: Rank) -> Option<&Assignment> {
        self.by_node.get(self.nodes.get(&rank)?)?.get(&rank)
    }

    pub fn insert(&mut self, rank: Rank, assignment: Assignment) {
        self.nodes.insert(rank, assignment.node.clone());
        self.by_node.entry(assignment.node.clone()).or_default().insert(rank, assignment);
    }

    /// Returns the node on which it was.
    pub fn remove(&mut self, rank: Rank) -> Option<String> {
        let node = self.nodes.remove(&rank)?;
        let others = self.by_node.get_mut(&node)?;
        others.remove(&rank);
        if others.is_empty() {
            self.by_node.remove(&node);
        }
        Some(node)
    }
}
