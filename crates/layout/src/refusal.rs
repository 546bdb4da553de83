//! Why a file or a config is refused.

use std::fmt;

/// A fault in the file, which makes all of its configs unusable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct FileError {
    pub line: Option<u64>,
    /// The ConfigMap key whose text the line counts in, unless it counts in the file itself.
    pub key: Option<String>,
    pub message: String,
}

impl FileError {
    pub(crate) fn new(line: impl Into<Option<u64>>, message: impl Into<String>) -> Self {
        Self { line: line.into(), key: None, message: message.into() }
    }
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.line, self.key.as_deref().map(quoted)) {
            (Some(line), Some(key)) => write!(f, "line {line} of {key}: ")?,
            (Some(line), None) => write!(f, "line {line}: ")?,
            (None, Some(key)) => write!(f, "{key}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.message)
    }
}

/// A config that a node cannot take.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Refusal {
    pub config: String,
    /// The indexes of the GPUs that it fails on in this way.
    pub gpus: Vec<u32>,
    pub cause: Box<RefusalCause>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RefusalCause {
    #[error("there is no such config; the file has {known}")]
    NoSuchConfig { known: String },
    #[error("the node reports no GPU; see its Ready condition")]
    NoGpus,
    #[error(
        "no entry names a GPU of this node, which has {}; check devices and device-filter",
        .present.join(", ")
    )]
    NoGpuNamed { present: Vec<String> },
    #[error("the agent does not report the PCI id that device-filter needs; select by devices")]
    UnknownPciId,
    #[error("{product} has no MIG mode; take it out of devices")]
    NotMigCapable { product: String },
    #[error("{product} has no profile {profile}; it has {}", .offered.join(", "))]
    UnknownProfile { product: String, profile: String, offered: Vec<String> },
    #[error("{product} is in MIG mode but reports no profiles; see the agent's log")]
    NoProfiles { product: String },
    #[error("{wanted} needs {needed} {kind} slices, and {product} has {available}; ask for less")]
    TooManySlices {
        product: String,
        wanted: String,
        kind: &'static str,
        needed: u64,
        available: u32,
    },
    #[error("{wanted} is more than any GPU can hold; ask for less")]
    TooMuch { wanted: String },
    #[error(
        "{wanted} cannot be placed together on {product}, for lack of positions or of media \
         engines; ask for less, or for other profiles"
    )]
    NoArrangement { product: String, wanted: String },
}

impl Refusal {
    /// The cause, as one fixed word.
    pub fn reason(&self) -> &'static str {
        match *self.cause {
            RefusalCause::NoSuchConfig { .. } => "NoSuchConfig",
            RefusalCause::NoGpus | RefusalCause::NoGpuNamed { .. } | RefusalCause::UnknownPciId => {
                "NoGpuNamed"
            }
            RefusalCause::NotMigCapable { .. } => "NotMigCapable",
            RefusalCause::UnknownProfile { .. } | RefusalCause::NoProfiles { .. } => {
                "UnknownProfile"
            }
            RefusalCause::TooManySlices { .. }
            | RefusalCause::TooMuch { .. }
            | RefusalCause::NoArrangement { .. } => "DoesNotFit",
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "config {}", quoted(&self.config))?;
        let indexes: Vec<_> = self.gpus.iter().map(u32::to_string).collect();
        match indexes.as_slice() {
            [] => {}
            [only] => write!(f, ", GPU {only}")?,
            several => write!(f, ", GPUs {}", several.join(", "))?,
        }
        write!(f, ": {}", self.cause)
    }
}

/// Enough for NVIDIA's own files, and little enough for a condition's message.
pub(crate) fn some_of(mut names: impl ExactSizeIterator<Item = String>) -> String {
    const SHOWN: usize = 64;
    let shown = Vec::from_iter(names.by_ref().take(SHOWN)).join(", ");
    match names.len() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// A user's text, cut short, and with whatever cannot be seen spelt out.
pub(crate) fn quoted(text: &str) -> String {
    const SHOWN: usize = 64;
    let shown: String = text.chars().take(SHOWN).collect();
    let more = if shown.len() < text.len() { "..." } else { "" };
    format!("{shown:?}{more}")
}
