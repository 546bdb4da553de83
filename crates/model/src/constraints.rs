//! Node selectors, required node affinity and tolerations, as the scheduler reads them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm};

use crate::node::NodeInfo;
use crate::taint::Toleration;

const SOFT_TAINT: &str = "PreferNoSchedule";

#[derive(Debug, Default, PartialEq)]
pub struct NodeConstraints {
    pub labels: BTreeMap<String, String>,
    pub affinity: Option<NodeSelector>,
    pub tolerations: Vec<Toleration>,
}

impl NodeConstraints {
    pub fn allow(&self, name: &str, node: &NodeInfo) -> bool {
        self.labels.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && self.affinity.as_ref().is_none_or(|affinity| node.matches(name, affinity))
            && node
                .taints
                .iter()
                .all(|taint| taint.effect == SOFT_TAINT || taint.is_tolerated_by(&self.tolerations))
    }

    pub fn are_discouraged_by(&self, node: &NodeInfo) -> bool {
        node.taints
            .iter()
            .any(|taint| taint.effect == SOFT_TAINT && !taint.is_tolerated_by(&self.tolerations))
    }
}

impl NodeInfo {
    pub fn matches(&self, name: &str, selector: &NodeSelector) -> bool {
        selector.node_selector_terms.iter().any(|term| term_selects(term, name, self))
    }
}

fn term_selects(term: &NodeSelectorTerm, name: &str, node: &NodeInfo) -> bool {
    let labels = term.match_expressions.as_deref().unwrap_or_default();
    let fields = term.match_fields.as_deref().unwrap_or_default();
    // The node's name is the only field that can be selected on.
    !(labels.is_empty() && fields.is_empty())
        && labels.iter().all(|it| holds(it, node.labels.get(&it.key).map(String::as_str)))
        && fields.iter().all(|it| holds(it, Some(name)))
}

fn holds(requirement: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let listed = || value.is_some_and(|value| values.iter().any(|it| it == value));
    let numbers = || Some((value?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match requirement.operator.as_str() {
        "In" => listed(),
        "NotIn" => !listed(),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(own, bound)| own > bound),
        "Lt" => numbers().is_some_and(|(own, bound)| own < bound),
        _ => false,
    }
}
