//! The slice map: a card for each node, a page at a time.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use maud::{Markup, html};

use super::{Text, fact_link, more, number};
use crate::dashboard::map::{Cell, Look, Row};
use crate::dashboard::overview::{Node, Overview};
use crate::dashboard::search::{Keywords, Query, link};
use crate::status::text;

const NODES_PER_PAGE: usize = 24;
/// Far above any node's, so that a wrong report cannot flood the page.
const MAX_GPUS: usize = 64;
const MAX_NAMESPACES: usize = 20;

pub fn section(overview: &Overview, found: &[&Node], query: &Query) -> Markup {
    let pages = found.len().div_ceil(NODES_PER_PAGE).max(1);
    let page = query.page.min(pages);
    let shown = found.chunks(NODES_PER_PAGE).nth(page - 1).unwrap_or_default();
    let before = (page - 1) * NODES_PER_PAGE;
    let pen = Pen { overview, query };
    html! {
        section.stack {
            .spread {
                h2 {
                    "Nodes "
                    small #count {
                        @if pages > 1 {
                            (number(before + 1)) "–" (number(before + shown.len())) " of "
                        }
                        (number(found.len()))
                        @if !query.is_empty() { " found" }
                    }
                }
                @if pages > 1 {
                    nav aria-label="Pages" {
                        @if page > 1 { a rel="prev" href=(link(&query.search, page - 1)) { "Previous" } }
                        @if page < pages { a rel="next" href=(link(&query.search, page + 1)) { "Next" } }
                    }
                }
            }
            (pen.legend())
            #nodes { @for node in shown { (pen.node(node, found.len() == 1)) } }
            @if overview.nodes.is_empty() {
                p { "No node has reported its GPUs. Is gpu-dra-agent running? Try " code { "kubectl gpu doctor" } "." }
            } @else if found.is_empty() {
                p { "No node matches the search." }
            }
        }
    }
}

struct Pen<'a> {
    overview: &'a Overview,
    query: &'a Query,
}

impl Pen<'_> {
    /// The namespaces that hold most, in the order of their names.
    fn legend(&self) -> Markup {
        let mut namespaces = Vec::from_iter(&self.overview.namespaces);
        namespaces.sort_by_key(|(_, tenancy)| Reverse(tenancy.cells));
        namespaces.truncate(MAX_NAMESPACES);
        namespaces.sort_by_key(|(name, _)| *name);
        html! {
            #legend role="group" aria-label="Namespaces" {
                @for (name, tenancy) in namespaces {
                    span class={ "c" (tenancy.colour) } { (fact_link("namespace", name)) }
                }
                span.faint { (more(self.overview.namespaces.len(), MAX_NAMESPACES)) }
            }
        }
    }

    fn node(&self, node: &Node, in_detail: bool) -> Markup {
        let rows = &node.rows[..node.rows.len().min(MAX_GPUS)];
        let keywords = node.keywords();
        html! {
            article.node.card {
                .spread {
                    h3 { (fact_link("node", &node.name)) }
                    small { (Text(&products(&node.rows))) }
                }
                @for row in rows { (self.row(row, &keywords, node.ready)) }
                @if node.rows.len() > MAX_GPUS { p { (more(node.rows.len(), MAX_GPUS)) } }
                @for problem in node.problems.iter().take(MAX_GPUS) { p.bad { (Text(problem)) } }
                @if in_detail && !rows.is_empty() { (details(rows)) }
            }
        }
    }

    fn row(&self, row: &Row, node: &Keywords, node_is_ready: bool) -> Markup {
        html! {
            .gpu {
                small { (index(row)) }
                table.map aria-label={ "GPU " (index(row)) } {
                    tr {
                        @for cell in &row.cells {
                            @let is_found = self.query.finds(&[node, &row.keywords, &cell.keywords]);
                            (self.cell(cell, is_found, row.cells.len() == 1, node_is_ready))
                        }
                    }
                }
            }
        }
    }

    fn cell(&self, cell: &Cell, is_found: bool, fills_row: bool, node_is_ready: bool) -> Markup {
        let (look, holder) = match cell.look {
            Look::Free if !node_is_ready => ("closed", "unavailable"),
            Look::Free => ("free", &*cell.holder),
            Look::Closed => ("closed", &*cell.holder),
            Look::Claimed => ("claimed", &*cell.holder),
            Look::Changing => ("changing", &*cell.holder),
            Look::Foreign => ("foreign", &*cell.holder),
        };
        let tenancy = cell.namespace.as_ref().and_then(|it| self.overview.namespaces.get(it));
        let label = format!("{} {holder}", cell.profile);
        // The style sheet shows the holder only in a cell with a colspan.
        let colspan = (fills_row || cell.width > 1).then_some(cell.width);
        html! {
            td class={ (look) @if let Some(it) = tenancy { " c" (it.colour) } @if !is_found { " dim" } }
                colspan=[colspan] title=(Text(label.trim())) {
                @if !cell.profile.is_empty() { b { (Text(&cell.profile)) } " " }
                span { (Text(holder)) }
            }
        }
    }
}

/// What the map has no room to spell out.
fn details(rows: &[Row]) -> Markup {
    html! {
        table.rows {
            thead { tr { th { "GPU" } th { "What" } th { "Holder" } th { "UUID" } } }
            tbody {
                @for row @ Row { gpu, .. } in rows {
                    tr {
                        th scope="row" { (index(row)) }
                        td { b { (Text(&gpu.product_name)) } }
                        td { @if let Some(claim) = &gpu.claim { (Text(&text::name(claim))) } }
                        td.faint { (Text(&gpu.uuid)) }
                    }
                    @for slice in gpu.slices.iter().take(text::MAX_CELLS as usize) {
                        tr {
                            td {}
                            td { (Text(&slice.profile)) small { " from slice " (slice.placement.start) } }
                            td { (Text(&text::holder(slice))) }
                            td.faint { (Text(slice.uuid.as_deref().unwrap_or_default())) }
                        }
                    }
                }
            }
        }
    }
}

fn index(row: &Row) -> String {
    row.gpu.index.map_or("?".into(), |index| index.to_string())
}

fn products(rows: &[Row]) -> String {
    let names = || rows.iter().map(|row| &*row.gpu.product_name).filter(|name| !name.is_empty());
    let counted = |name| format!("{} × {name}", names().filter(|other| *other == name).count());
    BTreeSet::from_iter(names()).into_iter().map(counted).collect::<Vec<_>>().join(", ")
}
