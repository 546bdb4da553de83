//! What several sections are made of.

use maud::{Markup, html};

use super::text::{MAX_TEXT, Text, number};
use crate::dashboard::search::{Query, link};

/// A name that leads to all that is known by it.
pub fn fact_link(field: &str, name: &str) -> Markup {
    let search = format!("{field}:{}", &name[..name.floor_char_boundary(MAX_TEXT)]);
    html! { a href=(link(&search, 1)) { (Text(name)) } }
}

/// The address of the present search, narrowed to what is in this state.
pub fn narrowed(query: &Query, state: &str) -> String {
    link(format!("is:{state} {}", query.search).trim_end(), 1)
}

/// The items on the query's page, and a heading with their count and the links to other pages.
pub fn paged<'a, T>(title: &str, all: &'a [T], size: usize, query: &Query) -> (&'a [T], Markup) {
    let pages = all.len().div_ceil(size).max(1);
    let page = query.page.min(pages);
    let (shown, before) = (all.chunks(size).nth(page - 1).unwrap_or_default(), (page - 1) * size);
    let heading = html! {
        .spread {
            h2 {
                (title) " "
                small #count {
                    @if pages > 1 { (number(before + 1)) "–" (number(before + shown.len())) " of " }
                    (number(all.len()))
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
    };
    (shown, heading)
}

pub fn panel(id: &str, heading: &str, count: usize, content: Markup) -> Markup {
    html! {
        section.card id=(id) {
            h2.spread { (heading) " " small { (number(count)) } }
            @if count > 0 { (content) } @else { p.faint { "None." } }
        }
    }
}
