//! MIG mode on demand: which idle GPUs to switch when a workload fits in no other way.
//!
//! A switch is a request in the ledger. The GPU takes no claim until the agent reports the new
//! mode, and meanwhile those who wait reserve it, so that a burst switches no more than it needs.

use std::time::Duration;

use gpu_dra_model::gpu::ReportedGpu;
use gpu_dra_planner::Want;

use super::Search;
use crate::snapshot::{Assignment, GpuNode, Overlay};
use crate::view::View;

/// A node whose agent has not switched a GPU by then is not waited for.
pub const SWITCH_TIME: Duration = Duration::from_secs(120);

pub struct SwitchPlan {
    pub node: String,
    /// The GPUs to switch, beyond those that are being switched already.
    pub gpus: Vec<String>,
    /// Where the workload will fit. Unknown for a model whose profiles no agent has seen yet.
    pub assignment: Option<Assignment>,
}

impl<'a> Search<'a> {
    /// The fewest switches on one of these nodes after which the workload fits.
    pub fn switch_plan<'n>(&self, nodes: impl Iterator<Item = &'n str>) -> Option<SwitchPlan> {
        let View { snapshot, settings, now, .. } = self.view;
        let since_switch = |uuid: &str| {
            snapshot.last_switches.get(uuid).map_or(Duration::MAX, |time| now.saturating_sub(*time))
        };
        // Someone else's request, as an observer finds it, counts as just made.
        let is_overdue = |uuid: &str| {
            snapshot.last_switches.contains_key(uuid) && since_switch(uuid) >= SWITCH_TIME
        };
        let is_open = |node: &&GpuNode| {
            node.has_switchable_gpu()
                && self.may_use(&node.name)
                && self.would_be_accepted_on(&node.name)
                && !node.switches().any(|(uuid, _)| is_overdue(uuid))
        };
        let nodes: Vec<_> =
            nodes.filter_map(|name| self.ready_node(name)).filter(is_open).collect();
        let has_rested = |gpu: &ReportedGpu| since_switch(&gpu.facts.uuid) >= settings.mode_dwell;
        let plans =
            nodes.iter().filter_map(|node| self.plan_on(node, snapshot.overlay(), &has_rested));
        plans
            .min_by_key(|plan| plan.gpus.len())
            .or_else(|| self.switch_to_learn(&nodes, &has_rested))
    }

    /// Whether the workload would fit on the node if it were empty and its GPUs were switched.
    pub fn could_switch_on(&self, node: &GpuNode) -> bool {
        let emptied = || self.view.snapshot.overlay().remove(self.others_on(node));
        node.has_switchable_gpu() && self.fewest_switches(node, &emptied(), &|_| true).is_some()
    }

    /// Whether it would fit there as things are, but for the time that a GPU must keep its mode.
    pub fn awaits_dwell_on(&self, node: &GpuNode) -> bool {
        let plan = || self.plan_on(node, self.view.snapshot.overlay(), &|_| true);
        node.has_switchable_gpu() && self.may_use(&node.name) && plan().is_some()
    }

    /// Where the workload fits on the node after the overlay's changes, and after switching the
    /// fewest of the GPUs that `may_switch` allows.
    pub(super) fn plan_on(
        &self,
        node: &GpuNode,
        overlay: Overlay<'a>,
        may_switch: &dyn Fn(&ReportedGpu) -> bool,
    ) -> Option<SwitchPlan> {
        let reserved = || {
            let reserved = self.reserved_on(&node.name).flat_map(|it| &it.devices);
            reserved.chain(self.supposed.placed_on(&node.name))
        };
        let overlay = overlay.assume(reserved());
        let is_free = |gpu: &ReportedGpu| {
            // A slice that is reserved on a GPU without MIG waits for this very switch.
            let needs_present_mode = |(uuid, slice): (&str, Option<_>)| {
                uuid == gpu.facts.uuid && slice.is_some() == gpu.facts.mig_enabled
            };
            may_switch(gpu) && !reserved().flat_map(|it| it.device_ids()).any(needs_present_mode)
        };
        let gpus = match node.has_switchable_gpu() {
            true => self.fewest_switches(node, &overlay, &is_free)?,
            false => Vec::new(),
        };
        let after = self.gpus(node, &overlay.switch(&gpus));
        let assignment = self.assignment(node, &after, &self.place(node, &after)?)?;
        Some(SwitchPlan { node: node.name.clone(), assignment: Some(assignment), gpus })
    }

    fn fewest_switches(
        &self,
        node: &GpuNode,
        overlay: &Overlay,
        may_switch: &dyn Fn(&ReportedGpu) -> bool,
    ) -> Option<Vec<String>> {
        let fits = |gpus: &[String]| self.fits_after(node, &overlay.clone().switch(gpus));
        if fits(&[]) {
            return Some(Vec::new());
        }
        let is_gone = |claim: &str| overlay.is_removed(claim);
        [false, true].into_iter().find_map(|mode| {
            let idle = node.switchable_gpus(&is_gone).filter(|gpu| gpu.facts.mig_enabled == mode);
            let idle: Vec<_> =
                idle.filter(|gpu| may_switch(gpu)).map(|gpu| gpu.facts.uuid.clone()).collect();
            // Not all at once, since the workload may need GPUs in both modes.
            let mut runs = (1..=idle.len()).flat_map(|count| idle.windows(count));
            let enough = runs.find(|gpus| fits(gpus))?;
            Some(enough.iter().fold(enough.to_vec(), |needed, gpu| {
                let fewer: Vec<_> = needed.iter().filter(|other| *other != gpu).cloned().collect();
                if fits(&fewer) { fewer } else { needed }
            }))
        })
    }

    /// Drivers before 550 tell a GPU's profiles only in MIG mode, so one of each model is switched
    /// to find out.
    fn switch_to_learn(
        &self,
        nodes: &[&GpuNode],
        has_rested: &dyn Fn(&ReportedGpu) -> bool,
    ) -> Option<SwitchPlan> {
        let mut requests = self.workload.requests.iter().flatten();
        let snapshot = &self.view.snapshot;
        let selected = self.workload.selection.requests.iter().flat_map(|it| &it.alternatives);
        let mut expressions = selected.flat_map(|it| &it.selector.expressions);
        let is_for_slices = |expression: &String| {
            let mut reads = snapshot.matcher.iter().map(|it| it.reads(expression, &self.effort));
            reads.any(|it| it.required.get("type").is_some_and(|it| it == "mig"))
        };
        if nodes.is_empty()
            || !requests.any(|it| matches!(it.want, Want::Slice { .. }))
                && !expressions.any(is_for_slices)
        {
            return None;
        }
        let is_unknown = |reported: &ReportedGpu| {
            !reported.facts.mig_enabled && snapshot.geometry_of(reported).is_none()
        };
        let plan = |node: &str, gpus| SwitchPlan { node: node.into(), gpus, assignment: None };
        let under_way = |node: &&GpuNode| {
            node.switches()
                .any(|(uuid, _)| node.reported_gpu(uuid).is_some_and(is_unknown))
                .then(|| plan(&node.name, Vec::new()))
        };
        nodes.iter().find_map(under_way).or_else(|| {
            nodes.iter().find_map(|node| {
                let reported = node
                    .switchable_gpus(&|_| false)
                    .find(|reported| is_unknown(reported) && has_rested(reported))?;
                Some(plan(&node.name, vec![reported.facts.uuid.clone()]))
            })
        })
    }
}
