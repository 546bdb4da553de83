//! The page. Every list on it has a limit, so its size does not depend on the cluster's.

mod nodes;
mod summary;

use maud::{DOCTYPE, Markup, Render, html};

use super::overview::{Node, Overview};
use super::search::{Query, link};
use crate::output::plain;

/// As long as an Event's message can be, whose remedy comes last.
const MAX_TEXT: usize = 1024;

pub fn render(overview: &Overview, query: &Query) -> Markup {
    let found: Vec<_> = overview.nodes.iter().filter(|node| is_found(node, query)).collect();
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "gpu-dra" }
                link rel="icon" href="/icon.svg";
                link rel="stylesheet" href="/page.css";
                script type="module" src="/page.js" {}
            }
            body {
                (header(overview, query))
                main #view {
                    .stack {
                        (summary::capacity(&overview.capacity))
                        (summary::pending(&overview.pending, query))
                        (summary::unhealthy(&found, query))
                    }
                    .stack {
                        (summary::totals(overview))
                        (nodes::section(overview, &found, query))
                    }
                }
            }
        }
    }
}

fn header(overview: &Overview, query: &Query) -> Markup {
    html! {
        header {
            h1 { img src="/icon.svg" alt="" width="20" height="20"; a href="/" { "gpu-dra" } }
            form role="search" action="/" {
                input #search type="search" name="q" value=(query.search) aria-label="Search"
                    placeholder="Search nodes, GPUs, profiles, namespaces, claims and pods"
                    autocomplete="off" spellcheck="false";
            }
            #link role="status" {
                @if let Some(loss) = &overview.loss {
                    p.lost {
                        "Connection to the API server lost at "
                        (loss.since.strftime("%H:%M:%S UTC").to_string())
                        " (" (Text(&loss.cause)) "). This is the cluster as last seen. Trying again."
                    }
                } @else {
                    p.live { "Live" }
                }
            }
            p #offline role="alert" {}
        }
    }
}

fn is_found(node: &Node, query: &Query) -> bool {
    let own = node.keywords();
    query.finds(&[&own])
        || (node.rows.iter()).any(|row| {
            row.cells.iter().any(|cell| query.finds(&[&own, &row.keywords, &cell.keywords]))
        })
}

/// Text from the cluster: escaped, unable to reorder what follows it, and of bounded length.
struct Text<'a>(&'a str);

impl Render for Text<'_> {
    fn render_to(&self, html: &mut String) {
        let end = self.0.floor_char_boundary(MAX_TEXT);
        plain(&self.0[..end]).render_to(html);
        if end < self.0.len() {
            html.push('…');
        }
    }
}

/// A name that leads to all that is known by it.
fn fact_link(field: &str, name: &str) -> Markup {
    let search = format!("{field}:{}", &name[..name.floor_char_boundary(MAX_TEXT)]);
    html! { a href=(link(&search, 1)) { (Text(name)) } }
}

/// What a limit leaves out of a list.
fn more(count: usize, limit: usize) -> Markup {
    html! { @if count > limit { " and " (number(count - limit)) " more" } }
}

fn number(value: impl ToString) -> String {
    let mut digits = value.to_string();
    for position in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(position, ',');
    }
    digits
}
