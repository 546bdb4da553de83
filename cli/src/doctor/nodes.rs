//! The checks of each node. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use gpu_dra_crds::names::{CORDONED_REASON, READY};
use gpu_dra_crds::{AllocatedClaim, ClaimInfo, NodeAllocationState};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::facts::Facts;
use super::{Finding, Findings, Verdict, unless_any};
use crate::daemons::AGENT;
use crate::output::some_of;

/// What the GPU Operator and Node Feature Discovery put on a node with an NVIDIA GPU.
const GPU_LABELS: [&str; 2] =
    ["nvidia.com/gpu.present", "feature.node.kubernetes.io/pci-10de.present"];
/// The ledger and the hardware differ for a moment whenever a pod comes or goes.
pub const IF_IT_LASTS: &str = "this is normal for a few seconds; if it lasts, read the log of";

pub fn agents(facts: &Facts) -> Findings<'_> {
    const START: &str = "run gpu-dra-agent there: check its DaemonSet's node selector and tolerations, then its log";
    let (states, mut problems) = (facts.states.as_ref()?, Vec::new());
    let has_reported = |it: &&NodeAllocationState| it.status.condition(READY).is_some();
    let reported: BTreeSet<_> =
        states.iter().filter(has_reported).map(|it| it.name_any()).collect();
    let pods: Vec<_> = facts.daemons.iter().flatten().filter(|it| it.program == AGENT).collect();
    let running: BTreeSet<_> = pods.iter().filter(|it| it.is_running).map(|it| &it.node).collect();
    let nodes = facts.nodes.iter().flatten();

    let labelled = nodes.clone().filter(|node| {
        GPU_LABELS.iter().any(|label| node.labels().get(*label).is_some_and(|it| it == "true"))
    });
    let scheduled = pods.iter().map(|it| it.node.clone()).filter(|node| !node.is_empty());
    let named = labelled.map(ResourceExt::name_any).chain(states.iter().map(ResourceExt::name_any));
    let expected: BTreeSet<_> = named.chain(scheduled).collect();
    let absent = |message| Verdict::Failed.because(message).remedy(START);
    for node in expected.difference(&reported) {
        problems.push(absent(format!("no agent has reported {node}")));
    }
    // A report has no heartbeat, and outlives its agent.
    for node in reported.iter().filter(|node| !pods.is_empty() && !running.contains(node)) {
        problems.push(absent(format!("no agent's pod is running on {node}")));
    }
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
    unless_any(problems, format!("reported by {}", some_of(&Vec::from_iter(reported))))
}

fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == READY && condition.status == "True")
}

/// The agents' messages carry their own remedies.
pub fn driver(facts: &Facts) -> Findings<'_> {
    let (states, mut problems) = (facts.states.as_ref()?, Vec::new());
    for state in states {
        let node = state.name_any();
        for it in state.status.conditions.iter().filter(|it| it.status == "False") {
            let verdict = match &*it.type_ {
                READY => Verdict::Failed,
                // The GPUs below say the same, one by one.
                "GpusHealthy" => continue,
                _ => Verdict::Warning,
            };
            problems.push(verdict.because(format!("{node}: {}: {}", it.reason, it.message)));
        }
        for gpu in state.status.gpus() {
            let index = gpu.index;
            if let Some(fault) = gpu.unavailable.as_ref().filter(|it| it.reason != CORDONED_REASON)
            {
                let faulty =
                    Verdict::Failed.because(format!("GPU {index} of {node}: {}", fault.message));
                problems.push(
                    faulty.remedy(format!("after its repair, kubectl gpu recheck {node} {index}")),
                );
            }
            if gpu.is_cordoned() {
                let cordoned =
                    Verdict::Warning.because(format!("GPU {index} of {node} is cordoned"));
                let only = if gpu.fault().is_some() { " --keep-fault" } else { "" };
                problems
                    .push(cordoned.remedy(format!("kubectl gpu uncordon {node} {index}{only}")));
            }
        }
    }
    let gpus = || states.iter().flat_map(|state| state.status.gpus());
    let versions =
        Vec::from_iter(gpus().map(|gpu| gpu.driver_version.clone()).collect::<BTreeSet<_>>());
    if problems.is_empty() && versions.is_empty() {
        return Ok(vec![Verdict::Unknown.because("no GPU has been reported")]);
    }
    let (count, versions) = (gpus().count(), some_of(&versions));
    unless_any(problems, format!("every GPU is healthy ({count} in all), on driver {versions}"))
}

pub fn ledgers(facts: &Facts) -> Findings<'_> {
    let (states, claims) = (facts.states.as_ref()?, facts.claims.as_ref()?);
    let mut problems: Vec<_> =
        states.iter().flat_map(against_hardware).chain(states.iter().flat_map(overlaps)).collect();

    let mut allocated: BTreeMap<_, _> =
        claims.iter().map(|it| (&it.claim.uid, &it.claim)).collect();
    let total = allocated.len();
    let apart = |message: String| {
        Verdict::Warning.because(message).remedy(format!("{IF_IT_LASTS} the controller"))
    };
    for state in states {
        let (node, entries) = (state.name_any(), state.spec.allocated_claims.iter());
        for (_, entry) in entries.filter(|(uid, _)| allocated.remove(uid).is_none()) {
            let claim = name(entry);
            problems
                .push(apart(format!("the ledger of {node} has {claim}, which is not allocated")));
        }
    }
    for ClaimInfo { namespace, name, .. } in allocated.values() {
        problems.push(apart(format!("claim {namespace}/{name} is allocated, but in no ledger")));
    }
    unless_any(problems, format!("ledgers, claims and hardware agree ({total} allocated)"))
}

fn against_hardware(state: &NodeAllocationState) -> Vec<Finding> {
    let (node, NodeAllocationState { spec, status, .. }) = (state.name_any(), state);
    let apart = |message: String| {
        Verdict::Warning.because(message).remedy(format!("{IF_IT_LASTS} the agent of {node}"))
    };
    let mut problems = Vec::new();
    for (uid, entry) in &spec.allocated_claims {
        let (claim, wanted) = (name(entry), &entry.allocation);
        let gpu = |uuid: &str| status.gpus().find(|gpu| gpu.uuid == uuid);
        let is_cut = wanted.slices().iter().all(|slice| {
            let mut instances = gpu(&slice.parent_uuid).into_iter().flat_map(|gpu| &gpu.instances);
            instances.any(|it| it.profile == slice.profile && it.placement == slice.placement)
        });
        if let Some(failure) = status.failed_claims.get(uid) {
            let unserved = format!("{node} cannot serve {claim}: {}", failure.message);
            problems.push(Verdict::Failed.because(unserved));
        } else if let Some(uuid) =
            wanted.gpu_uuids().find(|uuid| status.is_ready() && gpu(uuid).is_none())
        {
            let absent = Verdict::Failed
                .because(format!("{claim} holds {uuid}, which {node} does not have"));
            problems.push(absent.remedy(
                "put the GPU back, or delete the claim's pods so that it is allocated anew",
            ));
        } else if !is_cut || !status.prepared_claims.contains_key(uid) {
            problems.push(apart(format!("the devices of {claim} do not exist on {node} yet")));
        }
    }
    for uid in status.prepared_claims.keys().filter(|uid| !spec.allocated_claims.contains_key(*uid))
    {
        problems.push(apart(format!(
            "{node} still holds the devices of claim {uid}, which has left its ledger"
        )));
    }
    problems
}

fn overlaps(state: &NodeAllocationState) -> Vec<Finding> {
    const REMEDY: &str =
        "delete the pods of one of them, and let nothing but the controller write ledgers";
    let (node, entries, mut problems) =
        (state.name_any(), &state.spec.allocated_claims, Vec::new());
    for (at, (uid, one)) in entries.iter().enumerate() {
        for (other_uid, other) in entries.iter().take(at) {
            if one.allocation.clashes(uid, &other.allocation, other_uid) {
                let (one, other) = (name(one), name(other));
                let twice = format!("the ledger of {node} gives {other} and {one} the same device");
                problems.push(Verdict::Failed.because(twice).remedy(REMEDY));
            }
        }
    }
    problems
}

fn name(entry: &AllocatedClaim) -> String {
    format!("claim {}/{}", entry.claim_info.namespace, entry.claim_info.name)
}
