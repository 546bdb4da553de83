//! The check of the feature gates, as far as they can be seen. No I/O.

use gpu_dra_crds::DraApi;

use super::facts::{ALPHA_API, API_SERVER, CONTROLLER_MANAGER, Facts, SCHEDULER};
use super::{Finding, Findings, Verdict};
use crate::output::some_of;

pub const EXTENDED_RESOURCE: &str = "DRAExtendedResource";
const TAINTS: &str = "DRADeviceTaints";
pub const PARTITIONABLE: &str = "DRAPartitionableDevices";
/// The first minor version of Kubernetes that has the gates of `resource.k8s.io/v1` on by default.
const ON_BY_DEFAULT: u32 = 36;

pub struct Gate {
    name: &'static str,
    /// Besides the API server.
    programs: &'static [&'static str],
    in_kubelets: bool,
    /// What is lost without it; `None` if that is everything.
    without: Option<&'static str>,
}

pub const CLASSIC: [Gate; 1] = [Gate {
    name: "DynamicResourceAllocation",
    programs: &[SCHEDULER, CONTROLLER_MANAGER],
    in_kubelets: true,
    without: None,
}];

pub const V1: [Gate; 3] = [
    Gate {
        name: PARTITIONABLE,
        programs: &[SCHEDULER],
        in_kubelets: false,
        without: Some("no slice is cut on demand"),
    },
    Gate {
        name: TAINTS,
        programs: &[SCHEDULER],
        in_kubelets: false,
        without: Some("a device that fails while it is allocated is not marked"),
    },
    Gate {
        name: EXTENDED_RESOURCE,
        programs: &[SCHEDULER],
        in_kubelets: true,
        without: Some("plain nvidia.com/gpu requests are not served"),
    },
];

pub fn check<'a>(facts: &'a Facts, gates: &[Gate]) -> Findings<'a> {
    let mut findings: Vec<_> = gates.iter().flat_map(|gate| gate.findings(facts)).collect();
    if facts.minor() == Some(34)
        && facts.api_server_gate(TAINTS) == Some(true)
        && facts.serves_alpha == Some(false)
    {
        let stalled = format!(
            "{ALPHA_API} is not served, so a scheduler with {TAINTS} schedules no pod at all"
        );
        let remedy = format!("start {API_SERVER} with --runtime-config={ALPHA_API}=true");
        findings.push(Verdict::Failed.because(stalled).remedy(remedy));
    }
    Ok(findings)
}

impl Gate {
    fn findings(&self, facts: &Facts) -> Vec<Finding> {
        let Self { name, without, .. } = self;
        let (states, flag) = (self.states(facts), format!("--feature-gates={name}=true"));
        let first =
            if *name == TAINTS && facts.minor() == Some(34) && facts.serves_alpha != Some(true) {
                format!("start {API_SERVER} with --runtime-config={ALPHA_API}=true, then ")
            } else {
                String::new()
            };
        let finding = |state| {
            let in_state = states.iter().filter(|(_, it)| *it == state);
            let names: Vec<_> = in_state.map(|(name, _)| name.clone()).collect();
            let names = Some(some_of(&names)).filter(|names| !names.is_empty())?;
            let off = format!("{name} is off in {names}");
            // The agents go by the API server, and publish slices that this scheduler passes over.
            let is_split = *name == PARTITIONABLE && facts.api_server_gate(name) == Some(true);
            let (verdict, message) = match (state, without) {
                (Some(true), _) => {
                    return Some(Verdict::Ok.because(format!("{name} is on in {names}")));
                }
                (None, _) => {
                    let unseen =
                        Verdict::Unknown.because(format!("cannot see the gates of {names}"));
                    return Some(unseen.remedy(format!("check that each has {flag}")));
                }
                (_, None) => (Verdict::Failed, off),
                _ if is_split => (
                    Verdict::Failed,
                    format!("{off} but on in {API_SERVER}, so no slice is allocated"),
                ),
                (_, Some(loss)) => (Verdict::Warning, format!("{off}, so {loss}")),
            };
            Some(verdict.because(message).remedy(format!("{first}restart each with {flag}")))
        };
        [Some(false), None, Some(true)].into_iter().filter_map(finding).collect()
    }

    /// Of each component that needs it.
    fn states(&self, facts: &Facts) -> Vec<(String, Option<bool>)> {
        let by_default =
            matches!(facts.api, Ok(Some(DraApi::V1))) && facts.minor() >= Some(ON_BY_DEFAULT);
        let given = |setting: &dyn Fn(&str) -> Option<bool>| {
            setting(self.name).unwrap_or(by_default || setting("AllAlpha") == Some(true))
        };
        let by_flag = |program: &&str| {
            let mut pods =
                facts.daemons.iter().flatten().filter(|it| it.program == *program).peekable();
            let is_seen = pods.peek().is_some();
            let is_on = is_seen.then(|| pods.all(|pod| given(&|gate| in_flags(&pod.line, gate))));
            (program.to_string(), is_on)
        };
        let kubelets = facts.kubelet_gates.iter().filter(|_| self.in_kubelets);
        let kubelets = kubelets.map(|(node, gates)| {
            let is_on = gates.as_ref().map(|gates| given(&|gate| gates.get(gate).copied()));
            (format!("the kubelet of {node}"), is_on)
        });
        let api_server = (API_SERVER.to_owned(), facts.api_server_gate(self.name));
        [api_server].into_iter().chain(self.programs.iter().map(by_flag)).chain(kubelets).collect()
    }
}

/// The last setting counts.
fn in_flags(line: &str, gate: &str) -> Option<bool> {
    let (_, value) = line.rsplit_once(&format!("{gate}="))?;
    Some(value.starts_with(['t', 'T', '1']))
}
