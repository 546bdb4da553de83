//! One line for each log entry, whatever text it quotes.

use std::io::{self, Write};

use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Logs to standard error, filtered by `RUST_LOG` or else by `default_filter`.
pub fn init_logging(format: LogFormat, default_filter: &str) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| default_filter.into());
    // The library would repeat each refused watch in Rust's debug form.
    let filter =
        "kube_runtime::watcher=error".parse().into_iter().fold(filter, EnvFilter::add_directive);
    let logs =
        tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false).with_target(false);
    match format {
        LogFormat::Text => logs.with_writer(|| Entries(one_line)).init(),
        LogFormat::Json => {
            logs.json().flatten_event(true).with_writer(|| Entries(str::to_owned)).init()
        }
    }
}

/// Escapes whatever could end a line or drive a terminal.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{2028}' | '\u{2029}') {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

/// Standard error. The subscriber writes each entry whole, so this holds for libraries' entries too.
struct Entries(fn(&str) -> String);

impl Write for Entries {
    fn write(&mut self, entry: &[u8]) -> io::Result<usize> {
        let line = self.0(String::from_utf8_lossy(entry).trim_end()) + "\n";
        // A log on a full disk must not stop the daemon, as the subscriber's complaint would.
        let _ = io::stderr().write_all(line.as_bytes());
        Ok(entry.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_text_can_start_a_line_or_drive_a_terminal() {
        let line = super::one_line("a\nINFO b\r\u{1b}[2K\u{85}\u{2028}é");
        assert_eq!(line, r"a\nINFO b\r\u{1b}[2K\u{85}\u{2028}é");
    }
}
