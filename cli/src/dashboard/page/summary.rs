//! The totals, and the panels beside the map.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpu_dra_planner::{Capacity, ProfileCapacity};
use maud::{Markup, html};

use super::{Text, fact_link, more, number};
use crate::dashboard::overview::{Node, Overview, Pending};
use crate::dashboard::search::{Query, link};

const MAX_PROFILES: usize = 100;
const MAX_CAUSES: usize = 10;
const MAX_PODS: usize = 5;
const MAX_UNHEALTHY: usize = 10;

pub fn totals(Overview { nodes, capacity, pending, .. }: &Overview) -> Markup {
    let ready = nodes.iter().filter(|node| node.ready).count();
    let gpus: usize = nodes.iter().map(|node| node.rows.len()).sum();
    let slices = capacity.free_slices + capacity.used_slices + capacity.stranded_slices;
    let tile = |name: &str, value: String, of: Option<String>| {
        html! { .card { dt { (name) } dd { (value) @if let Some(of) = of { small { " of " (of) } } } } }
    };
    html! {
        dl #totals {
            (tile("Nodes ready", number(ready), Some(number(nodes.len()))))
            (tile("GPUs", number(gpus), None))
            (tile("Memory slices free", number(capacity.free_slices), Some(number(slices))))
            (tile("Slices stranded", number(capacity.stranded_slices), None))
            (tile("Pods pending", number(pending.len()), None))
        }
    }
}

pub fn capacity(capacity: &Capacity) -> Markup {
    let Capacity { free_gpus: available, used_gpus: used, .. } = *capacity;
    let whole = ProfileCapacity { total: available + used, used, available };
    let mut rows: Vec<_> = capacity.profiles.iter().map(|(name, it)| (&**name, *it)).collect();
    // Of two names that start alike, the shorter has the smaller memory.
    rows.sort_by_key(|(name, _)| (name.chars().next(), name.find("gb"), *name));
    rows.truncate(MAX_PROFILES);
    rows.extend((whole.total > 0).then_some(("whole GPU", whole)));
    html! {
        section #capacity .card {
            h2 { "Free capacity" }
            @if rows.is_empty() {
                p.faint { "No GPU takes claims." }
            } @else {
                table.rows {
                    thead { tr { th colspan="2" { "Profile" } th { "Fit now" } th { "In use" } } }
                    tbody {
                        @for (name, it) in rows {
                            tr {
                                th scope="row" { (Text(name)) }
                                td { progress value=(it.available) max=(it.total) aria-hidden="true" {} }
                                td { b { (number(it.available)) } small { " of " (number(it.total)) } }
                                td { (number(it.used)) }
                            }
                        }
                    }
                }
            }
        }
    }
}

/// Pods that wait for the same cause share an entry.
pub fn pending(pending: &[Pending], query: &Query) -> Markup {
    let found: Vec<_> = pending.iter().filter(|it| query.finds(&[&it.keywords()])).collect();
    let mut causes = BTreeMap::<_, Vec<_>>::new();
    for Pending { name, cause, .. } in &found {
        causes.entry((cause.reason.name(), &cause.message)).or_default().push(name);
    }
    let mut causes = Vec::from_iter(causes);
    causes.sort_by_key(|(_, pods)| Reverse(pods.len()));
    let left_out: usize = causes.iter().skip(MAX_CAUSES).map(|(_, pods)| pods.len()).sum();
    let entries = html! {
        @for ((reason, message), pods) in causes.iter().take(MAX_CAUSES) {
            li {
                b.warn { (reason) }
                p.names {
                    @for (place, pod) in pods.iter().take(MAX_PODS).enumerate() {
                        @if place > 0 { ", " }
                        (Text(pod))
                    }
                    (more(pods.len(), MAX_PODS))
                }
                p { (Text(message)) }
            }
        }
        @if left_out > 0 {
            li { p { (number(left_out)) " more wait for other causes. Search to find them." } }
        }
    };
    panel("pending", "Pending pods", found.len(), query, entries)
}

pub fn unhealthy(found: &[&Node], query: &Query) -> Markup {
    let nodes: Vec<_> = found.iter().filter(|node| !node.problems.is_empty()).collect();
    let entries = html! {
        @for node in nodes.iter().take(MAX_UNHEALTHY) {
            li {
                b.bad { (fact_link("node", &node.name)) }
                p { (Text(&node.problems[0])) (more(node.problems.len(), 1)) }
            }
        }
        @if nodes.len() > MAX_UNHEALTHY {
            @let all = link(&format!("is:unhealthy {}", query.search), 1);
            li { p { a href=(all) { "Show all " (number(nodes.len())) " on the map" } } }
        }
    };
    panel("unhealthy", "Unhealthy nodes", nodes.len(), query, entries)
}

fn panel(id: &str, heading: &str, count: usize, query: &Query, entries: Markup) -> Markup {
    html! {
        section.card id=(id) {
            h2.spread { (heading) " " small { (number(count)) } }
            @if count > 0 {
                ul { (entries) }
            } @else if query.is_empty() {
                p.faint { "None." }
            } @else {
                p.faint { "None matches the search." }
            }
        }
    }
}
