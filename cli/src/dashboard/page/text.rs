//! Text from the cluster: escaped, unable to reorder what follows it, and of bounded length.

use jiff::Timestamp;
use maud::{Markup, Render, html};

use crate::output::plain;

/// As long as an Event's message can be, whose remedy comes last.
pub const MAX_TEXT: usize = 1024;

/// A name, as it is.
pub struct Text<'a>(pub &'a str);

/// A message, with its commands set as code and its times in the page's one form.
pub struct Prose<'a>(pub &'a str);

fn bounded(text: &str) -> String {
    let end = text.floor_char_boundary(MAX_TEXT);
    plain(&text[..end]) + if end < text.len() { "…" } else { "" }
}

impl Render for Text<'_> {
    fn render_to(&self, html: &mut String) {
        bounded(self.0).render_to(html);
    }
}

impl Render for Prose<'_> {
    fn render(&self) -> Markup {
        html! {
            @for (place, part) in bounded(self.0).split('`').enumerate() {
                @if place % 2 == 1 { code { (part) } } @else { (with_times(part)) }
            }
        }
    }
}

fn with_times(text: &str) -> Markup {
    html! {
        @for word in text.split_inclusive(' ') {
            @let (start, rest) = word.split_at(word.find('Z').map_or(0, |at| at + 1));
            @if let Ok(moment) = start.parse() { (time(moment)) (rest) } @else { (word) }
        }
    }
}

/// page.js writes the same form.
pub fn time(moment: Timestamp) -> Markup {
    html! { time { (moment.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()) } }
}

pub fn number(value: impl ToString) -> String {
    let mut digits = value.to_string();
    for position in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(position, ',');
    }
    digits
}

/// Such as `1 node` or `1,200 nodes`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

/// What a limit leaves out of a list.
pub fn more(count: usize, limit: usize) -> Markup {
    html! { @if count > limit { " and " (number(count - limit)) " more" } }
}
