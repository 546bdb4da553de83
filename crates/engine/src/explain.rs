//! Says why a workload waits. Events, `why`, `fit` and the dashboard all come through here.
//!
//! A message changes only when its cause does, since each change is a new Event.

mod allocated;
mod nodes;
mod selection;

use gpu_dra_model::{Cause, Reason};

use crate::assign::Search;
use crate::settings::Mode;
use crate::snapshot::GpuNode;

/// Why nothing fits, and whether other claims' ending can change that.
#[derive(Clone)]
pub struct Diagnosis {
    pub cause: Cause,
    pub can_wait: bool,
    /// No node that the workload is allowed on has the GPUs, whatever else is in the way. So the
    /// same holds for every workload that is like it.
    pub lacks_gpus: bool,
    /// One of those nodes switches MIG mode on demand.
    pub may_switch: bool,
}

fn lasting(cause: Cause) -> Diagnosis {
    Diagnosis { cause, can_wait: false, lacks_gpus: true, may_switch: false }
}

fn passing(cause: Cause) -> Diagnosis {
    Diagnosis { cause, can_wait: true, lacks_gpus: false, may_switch: false }
}

impl Search<'_> {
    /// For a workload that fits on none of these nodes. It is `None` while only a node that the
    /// workload was just withdrawn from would do, since the user has heard why.
    pub fn diagnose<'n>(&self, nodes: impl Iterator<Item = &'n str>) -> Option<Diagnosis> {
        let requests = match &self.workload.requests {
            Ok(requests) => requests,
            Err(cause) => return Some(lasting(cause.clone())),
        };
        let (ready, not_ready): (Vec<_>, Vec<_>) = nodes
            .filter(|node| self.is_allowed_on(node))
            .partition(|node| self.ready_node(node).is_some());
        let ready: Vec<_> = ready.into_iter().filter_map(|node| self.ready_node(node)).collect();
        if ready.is_empty() {
            return Some(lasting(self.without_ready_node(&not_ready)));
        }
        if let Some((request, error)) = self.selector_error() {
            return Some(lasting(self.about_selector_error(request, error)));
        }
        if let Err(cause) = ready.iter().try_for_each(|node| self.workload.check_parts_on(node)) {
            return Some(passing(cause));
        }
        let (unchanged, unserved) =
            (self.view.snapshot.overlay(), self.workload.selection.unserved.clone());
        let free: Vec<_> = ready
            .iter()
            .filter(|node| self.fits_after(node, &unchanged))
            .map(|it| &*it.name)
            .collect();
        if !free.is_empty() {
            return unserved.map(lasting).or_else(|| self.despite_free_gpus(&free).map(passing));
        }
        let (cause, can_wait) = if self.workload.selection.requests.is_empty() {
            let gpus: Vec<_> = ready.iter().map(|node| self.gpus(node, &unchanged)).collect();
            let explanation = self.view.planner.explain(requests, gpus.iter().map(AsRef::as_ref));
            (explanation.clone().into(), explanation.can_wait)
        } else {
            self.selection_shortage(&ready)
        };
        let may_switch = self.view.settings.mode == Mode::Controller
            && ready.iter().copied().any(GpuNode::has_switchable_gpu);
        let shortage =
            |cause, can_wait| Some(Diagnosis { cause, can_wait, lacks_gpus: true, may_switch });
        if may_switch && !can_wait && ready.iter().any(|node| self.could_switch_on(node)) {
            let message = format!(
                "no GPU is in the MIG mode that this needs. One is switched as soon as it is idle \
                 and has kept its mode for {} s.",
                self.view.settings.mode_dwell.as_secs()
            );
            return shortage(Cause::new(Reason::AwaitingIdleGpu, message), true);
        }
        shortage(
            unserved.filter(|_| can_wait).unwrap_or(self.counting(cause, &not_ready)),
            can_wait,
        )
    }

    fn despite_free_gpus(&self, free: &[&str]) -> Option<Cause> {
        let open: Vec<_> = free.iter().filter(|node| !self.is_backed_off(node)).collect();
        let roomy: Vec<_> = open.iter().filter(|node| self.has_room_on(node)).collect();
        let (reason, message) = if open.is_empty() {
            return None;
        } else if roomy.is_empty() {
            (
                Reason::NodeUnsuitable,
                "the nodes with free GPUs lack the CPU, memory, host ports or other resources that \
                 the pod requests; wait for pods there to end, or request less",
            )
        } else if self.bound_to().and_then(|node| self.still_prepared(node)).is_some() {
            (
                Reason::AwaitingRelease,
                "its node still keeps the devices that its claims had before, and those are out of \
                 service or taken. It gets others once no container uses them; `kubectl describe \
                 nas` has the details",
            )
        } else if roomy.iter().any(|node| !self.fits_on([***node])) {
            (
                Reason::WaitingInLine,
                "the free GPUs are set aside for a pod that has a higher priority or has waited \
                 longer; this one follows it",
            )
        } else {
            (
                Reason::NodeUnsuitable,
                "the scheduler does not accept the nodes with free GPUs for this pod; its \
                 FailedScheduling events say why",
            )
        };
        Some(Cause::new(reason, message))
    }
}
