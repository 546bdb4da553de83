//! Devices that are kept for a waiting workload. Those that rank behind it treat them as taken.

use std::collections::BTreeMap;

use gpu_dra_model::Reservation;

use super::Rank;

#[derive(Default)]
pub struct Reservations {
    by_node: BTreeMap<String, BTreeMap<Rank, Reservation>>,
    nodes: BTreeMap<Rank, String>,
}

impl Reservations {
    /// In the order of their ranks.
    pub fn on<'a>(&'a self, node: &str) -> impl Iterator<Item = (Rank, &'a Reservation)> + use<'a> {
        self.by_node.get(node).into_iter().flatten().map(|(rank, it)| (*rank, it))
    }

    /// Those of the ranks before this one, each with its node.
    pub fn ahead_of(&self, rank: Rank) -> impl Iterator<Item = (&str, &Reservation)> {
        let ahead = self.nodes.range(..rank).filter(move |(it, _)| !it.is_together_with(rank));
        ahead.filter_map(|(rank, node)| Some((node.as_str(), self.get(*rank)?)))
    }

    pub fn get(&self, rank: Rank) -> Option<&Reservation> {
        self.by_node.get(self.nodes.get(&rank)?)?.get(&rank)
    }

    pub fn insert(&mut self, rank: Rank, node: String, reservation: Reservation) {
        self.nodes.insert(rank, node.clone());
        self.by_node.entry(node).or_default().insert(rank, reservation);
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
