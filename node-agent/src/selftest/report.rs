//! The findings, as lines or as JSON. The words are those of `kubectl gpu doctor`.

use std::io::{self, Write};

use gpu_dra_crds::NodeAllocationStateStatus;
use gpu_dra_daemon::finding::Entry;
pub use gpu_dra_daemon::finding::{Finding, Verdict};
use gpu_dra_daemon::one_line;
use serde_json::{Value, json};

use crate::host::Installation;
use crate::inspect;
use crate::options::Format;

pub struct Report {
    format: Format,
    entries: Vec<Entry>,
    node: Value,
}

impl Report {
    pub fn new(format: Format) -> Self {
        Self { format, entries: Vec::new(), node: Value::Null }
    }

    /// A line is printed at once, so that it shows which step hangs.
    pub fn add(&mut self, check: &'static str, finding: Finding) {
        if let Format::Text = self.format {
            let remedy = finding.remedy.as_ref().map(|it| format!("; {it}")).unwrap_or_default();
            let text = one_line(&format!("{}{remedy}", finding.message));
            print(&format!("{:<8} {check:<13} {text}", format!("{:?}", finding.result)));
        }
        self.entries.push(Entry { check, finding });
    }

    pub fn describe(&mut self, driver: &Installation, status: &NodeAllocationStateStatus) {
        self.node = inspect::json(driver, status);
    }

    /// Returns how many checks have failed.
    pub fn finish(self) -> usize {
        if let Format::Json = self.format {
            let release = env!("CARGO_PKG_VERSION");
            let report = json!({"version": 1, "release": release, "findings": self.entries, "node": self.node});
            print(&format!("{report:#}"));
        }
        self.entries.iter().filter(|it| it.finding.result == Verdict::Failed).count()
    }
}

/// A reader that has gone must not keep a GPU from being put back.
fn print(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}
