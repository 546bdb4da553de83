//! Writing to a terminal or a pipe.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Json,
    Yaml,
    Wide,
}

#[derive(Clone, Copy, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Print data, or more detail
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

/// How text for people is to look.
#[derive(Clone, Copy, Default)]
pub struct Style {
    pub wide: bool,
    pub colour: bool,
}

impl Options {
    /// `data` if that was asked for, and else the text for people.
    pub fn render(
        self,
        data: &impl Serialize,
        text: impl FnOnce(Style) -> String,
    ) -> Result<String> {
        Ok(match self.output {
            Some(Format::Json) => serde_json::to_string_pretty(data)? + "\n",
            Some(Format::Yaml) => serde_saphyr::to_string(data)?,
            format => text(Style { wide: format.is_some(), colour: wants_colour() }),
        })
    }

    pub fn print(self, data: &impl Serialize, text: impl FnOnce(Style) -> String) -> Result<()> {
        Ok(print(&self.render(data, text)?)?)
    }

    /// What goes before each state of something that is watched.
    pub fn separator(self, is_first: bool) -> &'static str {
        match self.output {
            Some(Format::Json) => "",
            Some(Format::Yaml) => "---\n",
            _ if is_capable_terminal() => "\x1b[H\x1b[2J",
            _ if is_first => "",
            _ => "---\n",
        }
    }
}

impl Style {
    pub const RED: u8 = 31;
    pub const GREEN: u8 = 32;
    pub const YELLOW: u8 = 33;

    pub fn paint(self, colour: u8, text: &str) -> String {
        if self.colour { format!("\x1b[{colour}m{text}\x1b[0m") } else { text.into() }
    }
}

/// Rows in aligned columns, with every cell made [`plain`].
pub fn table(rows: &[Vec<String>]) -> String {
    const MAX_WIDTH: usize = 400;
    let rows: Vec<Vec<_>> =
        rows.iter().map(|row| row.iter().map(|cell| plain(cell)).collect()).collect();
    let width = |column| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell: &String| cell.chars().count())
            .max()
    };
    let widths: Vec<_> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        // One endless cell must not lengthen every row.
        let padded = |(cell, width): (_, &usize)| format!("{cell:0$}", MAX_WIDTH.min(*width));
        let cells: Vec<_> = row.iter().zip(&widths).map(padded).collect();
        cells.join("   ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// The first few of many names, for a message.
pub fn some_of(names: &[String]) -> String {
    const SHOWN: usize = 5;
    match names.split_at_checked(SHOWN) {
        Some((first, rest)) if !rest.is_empty() => {
            format!("{} and {} more", first.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}

pub fn say(line: &str) -> Result<()> {
    Ok(print(&format!("{}\n", plain(line)))?)
}

/// A reader that has left, as `head` does, is no error.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// One line on stderr, as `error: …` or `warning: …`.
pub fn complain(severity: &str, message: &str) {
    // There is nowhere left to report that stderr is closed.
    let _ = writeln!(io::stderr(), "{severity}: {}", plain(message));
}

fn is_capable_terminal() -> bool {
    io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

fn wants_colour() -> bool {
    allows_colour(is_capable_terminal(), std::env::var_os("NO_COLOR").as_deref())
}

fn allows_colour(is_terminal: bool, no_color: Option<&std::ffi::OsStr>) -> bool {
    is_terminal && no_color.is_none_or(|value| value.is_empty())
}

/// Text from the cluster, with whatever could start a line, steer the terminal or reorder it spelled out.
pub fn plain(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control()
            || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    #[test]
    fn colour_needs_a_terminal_and_yields_to_no_color() {
        use super::allows_colour;
        assert!(allows_colour(true, None) && allows_colour(true, Some("".as_ref())));
        assert!(!allows_colour(true, Some("1".as_ref())) && !allows_colour(false, None));
    }
}
