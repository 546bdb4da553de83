//! The checks that the controller and the agents run. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use gpu_dra_crds::NodeAllocationState;
use gpu_dra_crds::names::READY;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::facts::Facts;
use super::{Finding, Findings, Verdict, unless_any};
use crate::daemons::Daemon;
use crate::daemons::lease::Lead;
use crate::daemons::outage::{AgentPods, Outage, START_AGENT};
use crate::output::some_of;

/// What the GPU Operator and Node Feature Discovery put on a node with an NVIDIA GPU.
const GPU_LABELS: [&str; 2] =
    ["nvidia.com/gpu.present", "feature.node.kubernetes.io/pci-10de.present"];
/// The ledger and the hardware differ for a moment whenever a pod comes or goes.
const IF_IT_LASTS: &str = "this is normal for a few seconds; if it lasts, read the log of";

/// The daemons that are down. Other checks find what follows from that, and point here.
pub struct Outages {
    is_controller_down: bool,
    /// By node.
    pub agents: BTreeMap<String, Outage>,
}

impl Outages {
    pub fn of(facts: &Facts) -> Self {
        let pods = AgentPods::among(facts.daemons.iter().flatten());
        let outage = |state: &NodeAllocationState| {
            let node = state.name_any();
            state.status.condition(READY)?;
            let outage = Outage::of_stopped_agent(&node, &state.status).or(pods.outage(&node))?;
            Some((node, outage))
        };
        Self {
            is_controller_down: matches!(without_leader(facts), Some(Ok(_))),
            agents: facts.states.iter().flatten().filter_map(outage).collect(),
        }
    }

    /// The remedy for what the controller has yet to do.
    pub fn await_controller(&self) -> String {
        if self.is_controller_down {
            "this lasts until the controller is back".into()
        } else {
            format!("{IF_IT_LASTS} the controller")
        }
    }

    /// The remedy for what an agent has yet to do.
    pub fn await_agent(&self, node: &str) -> String {
        if self.agents.contains_key(node) {
            format!("this lasts until the agent of {node} is back")
        } else {
            format!("{IF_IT_LASTS} the agent of {node}")
        }
    }
}

/// `None` if one leads, or if that is unknown.
fn without_leader(facts: &Facts) -> Option<Result<Outage, &Daemon>> {
    let renewals = facts.leaders.as_ref().ok()?.values().map(|lead| match lead {
        Lead::By(_) => None,
        Lead::Vacant(last_renewal) => Some(*last_renewal),
    });
    let last_renewal = renewals.collect::<Option<Vec<_>>>()?.into_iter().flatten().max();
    let api = facts.api.as_ref().ok().and_then(|api| *api);
    Some(Outage::of_controller(api, last_renewal, facts.daemons.iter().flatten()))
}

fn failure(outage: Outage) -> Finding {
    Verdict::Failed.because(outage.message).remedy(outage.remedy)
}

pub fn controller(facts: &Facts) -> Findings<'_> {
    let leaders = facts.leaders.as_ref()?;
    let unelected = |it: &Daemon| format!("pod {} runs without leader election", it.pod);
    if let Some(outage) = without_leader(facts) {
        return Ok(vec![outage.map_or_else(|it| Verdict::Ok.because(unelected(it)), failure)]);
    }
    let leads = |(namespace, lead): (_, &Lead)| match lead {
        Lead::By(leader) => Some(format!("{leader} leads in namespace {namespace}")),
        Lead::Vacant(_) => None,
    };
    let leading = some_of(&leaders.iter().filter_map(leads).collect::<Vec<_>>());
    let mut namespaces: BTreeSet<_> =
        facts.states.iter().flatten().filter_map(ResourceExt::namespace).collect();
    namespaces.retain(|namespace| !matches!(leaders.get(namespace), Some(Lead::By(_))));
    let unserved = namespaces.iter().map(|namespace| {
        let apart = format!("agents report in namespace {namespace}, but {leading}");
        Verdict::Failed
            .because(apart)
            .remedy("give the controller and the agents the same NAMESPACE")
    });
    unless_any(unserved.collect(), &leading)
}

pub fn agents(facts: &Facts) -> Findings<'_> {
    let (states, mut problems) = (facts.states.as_ref()?, Vec::new());
    let has_reported = |it: &&NodeAllocationState| it.status.condition(READY).is_some();
    let reported: BTreeSet<_> =
        states.iter().filter(has_reported).map(|it| it.name_any()).collect();
    let pods = AgentPods::among(facts.daemons.iter().flatten());
    let nodes = facts.nodes.iter().flatten();

    let labelled = nodes.clone().filter(|node| {
        GPU_LABELS.iter().any(|label| node.labels().get(*label).is_some_and(|it| it == "true"))
    });
    let named = labelled.map(ResourceExt::name_any).chain(states.iter().map(ResourceExt::name_any));
    let expected: BTreeSet<_> = named.chain(pods.nodes().map(String::from)).collect();
    for node in expected.difference(&reported) {
        let silent = Verdict::Failed.because(format!("no agent has reported {node}"));
        problems.push(silent.remedy(START_AGENT));
    }
    problems.extend(Outages::of(facts).agents.into_values().map(failure));
    let unready = nodes.filter(|node| !is_ready(node)).map(ResourceExt::name_any);
    for node in unready.filter(|node| reported.contains(node)) {
        let idle = format!("Node {node} is not ready, so its GPUs take no claims");
        let remedy = format!("kubectl describe node {node}");
        problems.push(Verdict::Warning.because(idle).remedy(remedy));
    }
    if expected.is_empty() {
        let none = Verdict::Failed.because("no agent has reported any node");
        problems.push(none.remedy("run gpu-dra-agent on each node that has GPUs"));
    }
    if let Err(why) = &facts.daemons {
        problems
            .push(Verdict::Unknown.because(format!("cannot tell whether they still run: {why}")));
    }
    let blind = if pods.is_empty() { "; none is in a pod, so a crash would not show" } else { "" };
    unless_any(problems, format!("reported by {}{blind}", some_of(&Vec::from_iter(reported))))
}

fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == READY && condition.status == "True")
}
