//! Whether a pod can run on a node, GPUs aside.
//!
//! The scheduler knows nothing of a pod that we have steered to a node until it binds it there, so
//! we keep our own count of each node's room.

use std::collections::BTreeMap;

use gpu_dra_model::{HostNeeds, Key, NodeInfo, NodeSelector, PodInfo};

#[derive(Default)]
pub struct Hosts {
    nodes: BTreeMap<String, NodeInfo>,
    /// By node: the sum over the pods that are bound or steered there.
    used: BTreeMap<String, HostNeeds>,
    seats: BTreeMap<Key, Seat>,
}

struct Seat {
    node: String,
    needs: HostNeeds,
}

impl Hosts {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.nodes.keys()
    }

    /// Returns whether anything that matters has changed.
    pub fn set_node(&mut self, name: &str, node: Option<NodeInfo>) -> bool {
        if self.nodes.get(name) == node.as_ref() {
            return false;
        }
        match node {
            Some(node) => self.nodes.insert(name.into(), node),
            None => self.nodes.remove(name),
        };
        true
    }

    /// Counts the pod on this node and no other. Returns the node on which that makes room.
    pub fn seat(&mut self, key: &Key, seat: Option<(&str, &PodInfo)>) -> Option<String> {
        let old = self.seats.get(key).map(|seat| (seat.node.as_str(), &seat.needs));
        if old == seat.map(|(node, pod)| (node, &pod.needs)) {
            return None;
        }
        let left = self.seats.remove(key).map(|old| {
            if let Some(used) = self.used.get_mut(&old.node) {
                used.subtract(&old.needs);
                if used.is_empty() {
                    self.used.remove(&old.node);
                }
            }
            old.node
        });
        if let Some((node, pod)) = seat {
            self.used.entry(node.into()).or_default().add(&pod.needs);
            self.seats.insert(key.clone(), Seat { node: node.into(), needs: pod.needs.clone() });
        }
        left
    }

    pub fn exists(&self, name: &str) -> bool {
        self.nodes.contains_key(name)
    }

    /// Whether the node itself has some of this resource, as from a device plugin.
    pub fn offers(&self, name: &str, resource: &str) -> bool {
        self.nodes
            .get(name)
            .and_then(|node| node.allocatable.get(resource))
            .is_some_and(|it| it > 0)
    }

    pub fn is_ready(&self, name: &str) -> bool {
        self.nodes.get(name).is_some_and(|node| node.ready)
    }

    /// Whether the node's labels and taints allow the pod, or a claim that has none, and it
    /// matches all of `selectors`.
    pub fn allows(&self, name: &str, pod: Option<&PodInfo>, selectors: &[NodeSelector]) -> bool {
        let Some(node) = self.nodes.get(name) else { return false };
        selectors.iter().all(|selector| node.matches(name, selector))
            && pod.map_or(!node.is_cordoned(), |pod| pod.node_constraints.allow(name, node))
    }

    /// Whether the node has a `PreferNoSchedule` taint that the pod does not tolerate.
    pub fn discourages(&self, name: &str, pod: &PodInfo) -> bool {
        self.nodes.get(name).is_some_and(|node| pod.node_constraints.are_discouraged_by(node))
    }

    /// Whether the pod's requests would fit if the node were empty.
    pub fn is_large_enough(&self, name: &str, pod: &PodInfo) -> bool {
        self.nodes.get(name).is_some_and(|node| pod.needs.fit(None, &node.allocatable, |_| true))
    }

    /// Whether the pod's requests and host ports fit beside the others'. `may_lack` picks the
    /// resources that the node itself need not have.
    pub fn has_room(
        &self,
        name: &str,
        key: &Key,
        pod: &PodInfo,
        may_lack: impl Fn(&str) -> bool,
    ) -> bool {
        let Some(node) = self.nodes.get(name) else { return false };
        self.seats.get(key).is_some_and(|seat| seat.node == name)
            || pod.needs.fit(self.used.get(name), &node.allocatable, may_lack)
    }
}

#[cfg(test)]
mod tests;
