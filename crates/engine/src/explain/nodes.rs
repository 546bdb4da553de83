//! Why nodes are left aside.

use gpu_dra_model::{Cause, Reason};

use crate::assign::Search;

impl Search<'_> {
    /// Adds which nodes a shortage does not count.
    pub(super) fn counting(
        &self,
        Cause { reason, mut message }: Cause,
        not_ready: &[&str],
    ) -> Cause {
        if let Some(node) = self.bound_to().or(self.workload.pinned.as_deref()) {
            message +=
                &format!(" Only node {node} counts, as the pod or another of its claims is there.");
        } else if let Some(first) = not_ready.first() {
            message += &format!(" Nodes that are not ready, such as {first}, do not count.");
        }
        Cause::new(reason, message)
    }

    /// Why the workload is not allowed on some node.
    pub fn ruled_out(&self) -> Cause {
        let rules = if self.workload.selection.is_ours {
            "a node selector or affinity, a taint"
        } else {
            "nodeName, a node selector or affinity, a taint, the class's suitableNodes"
        };
        let message = format!("ruled out by {rules}, or a claim that is allocated elsewhere");
        Cause::new(Reason::NodeUnsuitable, message)
    }

    /// Why no ready node is open to the workload, which is allowed on those that are `not_ready`.
    pub(super) fn without_ready_node(&self, not_ready: &[&str]) -> Cause {
        let (snapshot, bound, pinned) =
            (self.view.snapshot, self.bound_to(), self.workload.pinned.as_deref());
        let rules = if self.workload.selection.is_ours {
            "a node selector, node affinity or a taint"
        } else {
            "a node selector, node affinity, a taint or the class's suitableNodes"
        };
        let is_deleted = |node: &&str| !snapshot.hosts.exists(node);
        let reported = || snapshot.reported().map(|(name, _)| name);
        let deleted = match bound.or(pinned) {
            Some(node) => Some(node).filter(is_deleted),
            None => reported().next().filter(|_| reported().all(|node| is_deleted(&node))),
        };
        if let Some(node) = not_ready.first().copied().or(deleted) {
            let cause = match snapshot.report(node).and_then(|it| it.not_ready.as_ref()) {
                _ if is_deleted(&node) => format!(
                    "There is no Node {node}; if its machine still runs, restart its kubelet."
                ),
                Some(cause) => format!("The agent on {node} says: {cause}"),
                None => {
                    format!("Node {node} itself is not ready; see `kubectl describe node {node}`.")
                }
            };
            let message = format!("no GPU node that could serve this is ready. {cause}");
            return Cause::new(Reason::NodeNotReady, message);
        }
        match bound.or(pinned) {
            Some(node) if snapshot.report(node).is_none() => Cause::new(
                Reason::NoAgent,
                format!(
                    "no agent has reported GPUs for node {node}; check that gpu-dra-agent runs there"
                ),
            ),
            _ if reported().next().is_none() => Cause::new(
                Reason::NoAgent,
                "no agent has reported any GPU; check that gpu-dra-agent runs on the GPU nodes, \
                 with the same NAMESPACE as the controller",
            ),
            Some(node) => Cause::new(
                Reason::NodeUnsuitable,
                format!(
                    "one of the pod's claims is allocated on node {}, where the pod cannot run; \
                     let it run there, or give it a claim of its own",
                    pinned.unwrap_or(node)
                ),
            ),
            None => {
                let gone = reported().find(is_deleted);
                let gone = gone.map(|node| format!(". Node {node} has been deleted"));
                Cause::new(
                    Reason::NodeUnsuitable,
                    format!(
                        "every GPU node is ruled out by {rules}; compare them with \
                         `kubectl get nas -A` and the nodes' labels{}",
                        gone.unwrap_or_default()
                    ),
                )
            }
        }
    }
}
