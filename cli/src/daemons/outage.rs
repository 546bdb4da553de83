//! Which daemons are down, and since when, in the words of every view. No I/O.

use std::collections::BTreeMap;
use std::fmt;

use gpu_dra_crds::names::{READY, STOPPED_REASON};
use gpu_dra_crds::{DraApi, NodeAllocationStateStatus};
use jiff::Timestamp;
use serde::Serialize;

use super::{AGENT, CONTROLLER, Daemon};

pub const START_AGENT: &str =
    "run gpu-dra-agent there: check its DaemonSet's node selector and tolerations, then its log";

/// The JSON form is public.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Outage {
    /// When what the daemon wrote was last known to be true.
    pub since: Option<Timestamp>,
    pub message: String,
    pub remedy: String,
}

/// One pod for each node that has any of the agent's, a running one if there is one.
pub struct AgentPods<'a>(BTreeMap<&'a str, &'a Daemon>);

impl Outage {
    /// Of a controller whose Lease nobody renews. One that runs without a Lease is not down.
    pub fn of_controller<'a>(
        api: Option<DraApi>,
        last_renewal: Option<Timestamp>,
        daemons: impl IntoIterator<Item = &'a Daemon>,
    ) -> Result<Self, &'a Daemon> {
        let pods: Vec<_> = daemons.into_iter().filter(|it| it.program == CONTROLLER).collect();
        if let Some(pod) =
            pods.iter().find(|it| it.is_running && it.line.contains("--leader-elect=false"))
        {
            return Err(pod);
        }
        let loss = match api {
            Some(DraApi::V1) => {
                "ledgers and the classes of profiles go stale, and no wait is explained"
            }
            _ => "no claim is allocated or released",
        };
        let message = match last_renewal {
            Some(time) => format!("the controller is down since {time:.0}, so {loss}"),
            None => format!("no controller renews the Lease, so {loss}"),
        };
        let remedy = match pods.first() {
            Some(it) => format!("read the Events and the log of pod {}", it.pod),
            None => "start gpu-dra-controller. One outside a pod with --leader-elect=false cannot be seen".into(),
        };
        Ok(Self { since: last_renewal, message, remedy })
    }

    /// Of an agent that said so as it stopped.
    pub fn of_stopped_agent(node: &str, status: &NodeAllocationStateStatus) -> Option<Self> {
        let ready = status.condition(READY).filter(|it| it.reason == STOPPED_REASON)?;
        let since = ready.last_transition_time.as_ref().map(|it| it.0);
        let remedy = format!("unless it is being updated, {START_AGENT}");
        Some(Self::of_agent(format!("the agent of {node} was stopped"), since, remedy))
    }

    fn of_agent(fact: String, since: Option<Timestamp>, remedy: String) -> Self {
        let message = match since {
            Some(time) => format!("{fact}, so its report is as of {time:.0}"),
            None => format!("{fact}, so its report is old, of a time that is not known"),
        };
        Self { since, message, remedy }
    }
}

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}; {}", self.message, self.remedy)
    }
}

impl<'a> AgentPods<'a> {
    pub fn among(daemons: impl IntoIterator<Item = &'a Daemon>) -> Self {
        let mut pods: Vec<_> = daemons.into_iter().filter(|it| it.program == AGENT).collect();
        pods.sort_by_key(|it| it.is_running);
        Self(pods.into_iter().map(|it| (&*it.node, it)).collect())
    }

    /// Where no agent has a pod, they run as plain processes or not at all, and pods tell nothing.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &'a str> {
        self.0.keys().copied().filter(|node| !node.is_empty())
    }

    /// Of an agent that could not say so: it crashed, or was killed.
    pub fn outage(&self, node: &str) -> Option<Outage> {
        let (since, remedy) = match self.0.get(node) {
            Some(it) if it.is_running => return None,
            Some(it) => (it.ended, format!("read the Events and the log of pod {}", it.pod)),
            None if self.is_empty() => return None,
            None => (None, START_AGENT.into()),
        };
        Some(Outage::of_agent(format!("no agent's pod is running on {node}"), since, remedy))
    }
}
