//! All that the page can show, at one moment.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpu_dra_crds::DraApi;
use gpu_dra_kube::{Advisor, Change, Kind, Object};
use gpu_dra_model::{Cause, WorkloadId};
use gpu_dra_planner::Capacity;
use jiff::Timestamp;
use kube::api::ObjectMeta;

use super::map::Row;
use super::search::Keywords;
use crate::status::report;
use crate::status::text::{cause, title};

/// How many colours page.css has for namespaces.
pub const COLOURS: usize = 10;

#[derive(Default)]
pub struct Overview {
    pub nodes: Vec<Node>,
    pub capacity: Capacity,
    pub pending: Vec<Pending>,
    /// Those that hold a GPU or a slice.
    pub namespaces: BTreeMap<String, Tenancy>,
    pub loss: Option<Loss>,
}

/// Why an overview is no longer renewed.
pub struct Loss {
    pub since: Timestamp,
    pub cause: String,
}

#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub ready: bool,
    /// Empty if it is healthy.
    pub problems: Vec<String>,
    pub rows: Arc<[Row]>,
}

/// A pod, or a claim that is allocated without one.
pub struct Pending {
    pub namespace: String,
    /// As it is shown.
    pub name: String,
    pub cause: Cause,
}

#[derive(Clone, Copy, Default)]
pub struct Tenancy {
    pub colour: usize,
    pub cells: usize,
}

/// What the watches have delivered so far.
pub struct Cluster {
    advisor: Advisor,
    /// By name and namespace, as the agents report them.
    nodes: BTreeMap<(String, String), Node>,
}

impl Cluster {
    pub fn new(api: DraApi) -> Self {
        Self { advisor: Advisor::new(api), nodes: BTreeMap::new() }
    }

    pub fn is_listed(&self) -> bool {
        self.advisor.is_synced()
    }

    pub fn observe(&mut self, change: Change) {
        match &change {
            Change::Applied(object) => self.nodes.extend(reported(object)),
            Change::Deleted(object) => {
                if let Some((key, _)) = reported(object) {
                    self.nodes.remove(&key);
                }
            }
            Change::Listed(Kind::NodeState, objects) => {
                self.nodes = objects.iter().filter_map(reported).collect();
            }
            Change::Listed(..) => {}
        }
        self.advisor.observe(change);
    }

    /// Namespaces keep the colours that they have in `last`.
    pub fn overview(&self, last: &Overview) -> Overview {
        let mut nodes: Vec<_> = self.nodes.values().cloned().collect();
        for node in nodes.iter_mut().filter(|node| !self.advisor.node_is_ready(&node.name)) {
            let name = &node.name;
            let problem = format!("The node is not ready; see `kubectl describe node {name}`.");
            node.problems.insert(0, problem);
            node.ready = false;
        }
        Overview {
            capacity: self.advisor.capacity(),
            pending: self.advisor.pending().into_iter().map(Pending::of).collect(),
            namespaces: tenancies(&nodes, &last.namespaces),
            nodes,
            loss: None,
        }
    }
}

fn reported(object: &Object) -> Option<((String, String), Node)> {
    let key = |ObjectMeta { name, namespace, .. }: &ObjectMeta| {
        (name.clone().unwrap_or_default(), namespace.clone().unwrap_or_default())
    };
    match object {
        Object::NodeState(state) => {
            Some((key(&state.metadata), report::Node::of((**state).clone()).into()))
        }
        Object::Malformed(Kind::NodeState, metadata, error) => {
            let problems = vec![format!("Its NodeAllocationState cannot be read: {error}")];
            let node = Node { name: key(metadata).0, ready: false, problems, rows: [].into() };
            Some((key(metadata), node))
        }
        _ => None,
    }
}

impl From<report::Node> for Node {
    fn from(node: report::Node) -> Self {
        let agent = (!node.ready).then(|| match cause(&node.reason, &node.message) {
            cause if cause.is_empty() => "Its agent has not reported.".into(),
            cause => cause,
        });
        let gpus = node.gpus.iter().filter_map(|gpu| match (&gpu.unavailable, gpu.index) {
            (Some(it), Some(index)) => {
                let also = if gpu.is_also_cordoned() { " (also cordoned)" } else { "" };
                Some(format!("GPU {index}{also}: {}", cause(&it.reason, &it.message)))
            }
            (_, None) if node.ready => Some(format!("{} has claims.", title(gpu))),
            _ => None,
        });
        let problems = agent.into_iter().chain(gpus).collect();
        let rows = node.gpus.into_iter().map(Row::from).collect();
        Self { name: node.name, ready: node.ready, problems, rows }
    }
}

impl Node {
    pub fn keywords(&self) -> Keywords {
        let health = if self.problems.is_empty() { "healthy" } else { "unhealthy" };
        Keywords::of([&self.name].into_iter().chain(&self.problems).map(String::as_str))
            .with("node", &self.name)
            .with("is", health)
    }
}

impl Pending {
    fn of((id, cause): (WorkloadId, Cause)) -> Self {
        let key = id.key();
        let name = if matches!(id, WorkloadId::Claim(_)) {
            format!("claim {key}")
        } else {
            key.to_string()
        };
        Self { namespace: key.namespace.clone(), name, cause }
    }

    pub fn keywords(&self) -> Keywords {
        Keywords::of([&self.name, self.cause.reason.name(), &self.cause.message])
            .with("namespace", &self.namespace)
    }
}

/// A new namespace gets the colour that the fewest others have.
fn tenancies(nodes: &[Node], last: &BTreeMap<String, Tenancy>) -> BTreeMap<String, Tenancy> {
    let mut held = BTreeMap::<&str, usize>::new();
    let cells = nodes.iter().flat_map(|node| node.rows.iter()).flat_map(|row| &row.cells);
    for namespace in cells.filter_map(|cell| cell.namespace.as_deref()) {
        *held.entry(namespace).or_default() += 1;
    }
    let mut uses = [0; COLOURS];
    held.keys().filter_map(|name| last.get(*name)).for_each(|kept| uses[kept.colour] += 1);
    let mut rarest = || {
        let colour = (0..COLOURS).min_by_key(|colour| uses[*colour]).unwrap_or_default();
        uses[colour] += 1;
        colour
    };
    let tenancy = |(name, cells): (&str, usize)| {
        let colour = last.get(name).map_or_else(&mut rarest, |kept| kept.colour);
        (name.to_owned(), Tenancy { colour, cells })
    };
    held.into_iter().map(tenancy).collect()
}
