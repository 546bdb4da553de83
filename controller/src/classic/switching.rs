//! MIG mode on demand: has idle GPUs switched when a demand fits in no other way.
//!
//! A switch is a request in the ledger. The GPU takes no claim until the agent reports the new
//! mode, and meanwhile those who wait earmark it, so that a burst switches no more than it needs.

use std::collections::BTreeMap;
use std::time::Duration;

use gpu_dra_crds::planning::Card;
use gpu_dra_planner::Want;

use super::Allocator;
use super::agenda::Task;
use super::applicant::Subject;
use super::search::{Search, Spot};
use crate::Notice;
use crate::fleet::GpuNode;

/// A node whose agent has not switched a GPU by then is not waited for.
const SWITCH_TIME: Duration = Duration::from_secs(120);

/// By a GPU's UUID: when its last switch was asked for or, once it is over, ended.
pub(super) type LastSwitches = BTreeMap<String, Duration>;

pub(super) struct SwitchPlan {
    node: String,
    /// The GPUs to switch, beyond those that are being switched already.
    gpus: Vec<String>,
    /// Where the demand will fit. Unknown for a model whose profiles no agent has seen yet.
    pub spot: Option<Spot>,
}

impl Allocator {
    pub(super) fn start_switch(&mut self, subject: &Subject, plan: SwitchPlan) {
        for uuid in &plan.gpus {
            tracing::info!(node = plan.node, gpu = uuid, "asking for a change of MIG mode");
            self.fleet.request_switch(&plan.node, uuid);
            self.last_switches.insert(uuid.clone(), self.now);
            self.agenda.add(Task::Ledger(plan.node.clone()));
            // The request may be dropped before it is ever written, and the dwell counts all the same.
            self.agenda.add_at(self.now + self.settings.mode_dwell, Task::Offer(plan.node.clone()));
        }
        self.keep_during_switch(subject, plan.spot, SWITCH_TIME);
        let message = format!(
            "a GPU on node {} is changing its MIG mode for this; that takes a moment",
            plan.node
        );
        self.warn(subject, Notice::new("SwitchingMigMode", message));
    }

    /// The changes that the ledger's `migModes` need: a mode to ask for, or `None` to stop asking.
    pub(super) fn mode_edits(&mut self, name: &str) -> BTreeMap<String, Option<bool>> {
        if self.fleet.drop_stale_switches(name) {
            self.agenda.add(Task::Offer(name.into()));
        }
        let Some(node) = self.fleet.node(name) else { return BTreeMap::new() };
        let mut edits: BTreeMap<_, _> =
            node.unwritten_modes.iter().map(|(uuid, on)| (uuid.clone(), Some(*on))).collect();
        for (uuid, on) in &node.mig_modes {
            if node.card(uuid).is_some_and(|card| card.switchable && card.facts.mig_enabled != *on)
            {
                self.last_switches.entry(uuid.clone()).or_insert(self.now);
            } else {
                self.last_switches.insert(uuid.clone(), self.now);
                self.agenda.add_at(self.now + self.settings.mode_dwell, Task::Offer(name.into()));
                edits.insert(uuid.clone(), None);
            }
        }
        edits
    }

    fn since_last_switch(&self, uuid: &str) -> Duration {
        self.last_switches.get(uuid).map_or(Duration::MAX, |time| self.now.saturating_sub(*time))
    }
}

impl Search<'_> {
    /// The fewest switches on one of these nodes after which the demand fits.
    pub fn switch_plan<'n>(&self, nodes: impl Iterator<Item = &'n str>) -> Option<SwitchPlan> {
        let allocator = self.allocator;
        let nodes: Vec<_> = nodes
            .filter_map(|name| {
                Some((name, self.ready_node(name).filter(|it| it.has_switchable_gpu())?))
            })
            .filter(|(name, node)| {
                let is_overdue = |uuid| allocator.since_last_switch(uuid) >= SWITCH_TIME;
                self.may_use(name)
                    && self.would_be_accepted_on(name)
                    && !node.switches().any(|(uuid, _)| is_overdue(uuid))
            })
            .collect();
        let has_rested = |card: &Card| {
            allocator.since_last_switch(&card.facts.uuid) >= allocator.settings.mode_dwell
        };
        let planned = nodes
            .iter()
            .filter_map(|(name, node)| self.plan_on(name, node, &|_| false, &has_rested));
        planned
            .min_by_key(|plan| plan.gpus.len())
            .or_else(|| self.switch_to_learn(&nodes, &has_rested))
    }

    /// Whether the demand would fit on the node if it were empty and its GPUs were switched.
    pub fn could_switch_on(&self, name: &str) -> bool {
        let node = self.ready_node(name).filter(|node| node.has_switchable_gpu());
        let mut emptied = node.into_iter().map(|node| (node, |uid: &str| !self.holds(uid)));
        emptied.any(|(node, is_gone)| {
            let picture = |gpus: &[String]| self.picture(node, &is_gone, Some(gpus));
            self.fewest_switches(node, &is_gone, &|_| true, picture).is_some()
        })
    }

    /// Where the demand fits on the node without the claims that `is_gone` picks, after switching
    /// the fewest of the GPUs that `may_switch` allows.
    pub fn plan_on(
        &self,
        name: &str,
        node: &GpuNode,
        is_gone: &dyn Fn(&str) -> bool,
        may_switch: &dyn Fn(&Card) -> bool,
    ) -> Option<SwitchPlan> {
        let (earmarks, rank) = (&self.allocator.earmarks, self.applicant.rank);
        let picture = |gpus: &[String]| {
            earmarks.apply(name, rank, self.picture(node, is_gone, Some(gpus)).into()).into_owned()
        };
        let is_free =
            |card: &Card| may_switch(card) && !earmarks.touch(name, rank, &card.facts.uuid);
        let gpus = self.fewest_switches(node, is_gone, &is_free, picture)?;
        let after = picture(&gpus);
        let plan = self.place(&after)?;
        Some(SwitchPlan { node: name.into(), spot: Some(self.spot(name, &after, &plan)?), gpus })
    }

    fn fewest_switches(
        &self,
        node: &GpuNode,
        is_gone: &dyn Fn(&str) -> bool,
        may_switch: &dyn Fn(&Card) -> bool,
        picture: impl Fn(&[String]) -> Vec<gpu_dra_planner::Gpu>,
    ) -> Option<Vec<String>> {
        let fits = |gpus: &[String]| self.place(&picture(gpus)).is_some();
        if fits(&[]) {
            return Some(Vec::new());
        }
        [false, true].into_iter().find_map(|mode| {
            let idle = node.switchable_cards(is_gone).filter(|card| card.facts.mig_enabled == mode);
            let idle: Vec<_> =
                idle.filter(|card| may_switch(card)).map(|card| card.facts.uuid.clone()).collect();
            // Not all at once, since the demand may need GPUs in both modes.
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
        nodes: &[(&str, &GpuNode)],
        has_rested: &dyn Fn(&Card) -> bool,
    ) -> Option<SwitchPlan> {
        let mut requests = self.demand.requests.iter().flatten();
        requests.find(|request| matches!(request.want, Want::Slice { .. }))?;
        let fleet = &self.allocator.fleet;
        let is_unknown = |card: &Card| !card.facts.mig_enabled && fleet.geometry_of(card).is_none();
        let plan = |node: &str, gpus| SwitchPlan { node: node.into(), gpus, spot: None };
        let under_way = |(name, node): &(&str, &GpuNode)| {
            node.switches()
                .any(|(uuid, _)| node.card(uuid).is_some_and(is_unknown))
                .then(|| plan(name, Vec::new()))
        };
        nodes.iter().find_map(under_way).or_else(|| {
            nodes.iter().find_map(|(name, node)| {
                let card = node
                    .switchable_cards(&|_| false)
                    .find(|card| is_unknown(card) && has_rested(card))?;
                Some(plan(name, vec![card.facts.uuid.clone()]))
            })
        })
    }
}
