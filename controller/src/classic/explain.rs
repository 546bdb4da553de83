//! Says why a demand is stuck. A message changes only when its cause does, since each change is a
//! new Event.

use super::search::Search;
use crate::Notice;
use crate::fleet::GpuNode;

/// Why nothing fits, and whether other claims' ending can change that.
#[derive(Clone)]
pub(super) struct Obstacle {
    pub notice: Notice,
    pub can_wait: bool,
    /// No node that the subject is allowed on has the GPUs, whatever else is in the way.
    pub lacks_gpus: bool,
    /// One of those nodes switches MIG mode on demand.
    pub may_switch: bool,
}

fn lasting(notice: Notice) -> Option<Obstacle> {
    Some(Obstacle { notice, can_wait: false, lacks_gpus: true, may_switch: false })
}

fn passing(notice: Notice) -> Obstacle {
    Obstacle { notice, can_wait: true, lacks_gpus: false, may_switch: false }
}

impl Search<'_> {
    /// `None` while only a node that was just withdrawn from would do: the user has heard why.
    pub fn obstacle(&self) -> Option<Obstacle> {
        self.obstacle_among(self.all_nodes())
    }

    pub fn obstacle_among<'n>(&self, nodes: impl Iterator<Item = &'n str>) -> Option<Obstacle> {
        let requests = match &self.demand.requests {
            Ok(requests) => requests,
            Err(notice) => return lasting(notice.clone()),
        };
        let (ready, not_ready): (Vec<_>, Vec<_>) = nodes
            .filter(|node| self.is_allowed_on(node))
            .partition(|node| self.ready_node(node).is_some());
        if ready.is_empty() {
            return lasting(self.without_ready_node(&not_ready));
        }
        let mut nodes = ready.iter().filter_map(|node| self.ready_node(node));
        if let Err(notice) = nodes.try_for_each(|node| self.demand.check_parts_on(node)) {
            return Some(passing(notice));
        }
        let free = self.with_free_gpus(&ready);
        if !free.is_empty() {
            return self.despite_free_gpus(&free).map(passing);
        }
        let gpus: Vec<_> =
            ready.iter().filter_map(|node| Some(self.present(self.ready_node(node)?))).collect();
        let explanation = self.allocator.planner.explain(requests, gpus.iter().map(AsRef::as_ref));
        let may_switch =
            ready.iter().filter_map(|node| self.ready_node(node)).any(GpuNode::has_switchable_gpu);
        let shortage =
            |notice, can_wait| Some(Obstacle { notice, can_wait, lacks_gpus: true, may_switch });
        if !explanation.can_wait && ready.iter().any(|node| self.could_switch_on(node)) {
            let message = format!(
                "no GPU is in the MIG mode that this needs. One is switched as soon as it is idle \
                 and has kept its mode for {} s.",
                self.allocator.settings.mode_dwell.as_secs()
            );
            return shortage(Notice::new("AwaitingIdleGpu", message), true);
        }
        let notice = Notice::new(explanation.reason, explanation.message);
        shortage(notice.counting(self.confined_to(), &not_ready), explanation.can_wait)
    }

    fn confined_to(&self) -> Option<&str> {
        self.bound_to().or(self.demand.pinned.as_deref())
    }

    fn without_ready_node(&self, not_ready: &[&str]) -> Notice {
        let rules = "a node selector, node affinity, a taint or the class's suitableNodes";
        let pinned = self.demand.pinned.as_deref();
        self.allocator.picture().without_ready_node(not_ready, self.bound_to(), pinned, rules)
    }

    fn with_free_gpus<'n>(&self, nodes: &[&'n str]) -> Vec<&'n str> {
        let would_do = |node: &&str| {
            self.ready_node(node).is_some_and(|node| self.place(&self.present(node)).is_some())
        };
        nodes.iter().copied().filter(would_do).collect()
    }

    fn despite_free_gpus(&self, free: &[&str]) -> Option<Notice> {
        let open: Vec<_> = free.iter().filter(|node| !self.is_shunned(node)).collect();
        let roomy: Vec<_> = open.iter().filter(|node| self.has_room_on(node)).collect();
        let (reason, message) = if open.is_empty() {
            return None;
        } else if roomy.is_empty() {
            return Some(Notice::no_room_on_host());
        } else if self.bound_to().and_then(|node| self.still_prepared(node)).is_some() {
            (
                "AwaitingRelease",
                "its node still keeps the devices that its claims had before, and those are out of \
                 service or taken. It gets others once no container uses them; `kubectl describe \
                 nas` has the details",
            )
        } else if roomy.iter().any(|node| !self.fits_on([***node])) {
            (
                "WaitingInLine",
                "the free GPUs are set aside for a pod that has a higher priority or has waited \
                 longer; this one follows it",
            )
        } else {
            (
                "NodeUnsuitable",
                "the scheduler does not accept the nodes with free GPUs for this pod; its \
                 FailedScheduling events say why",
            )
        };
        Some(Notice::new(reason, message))
    }
}
