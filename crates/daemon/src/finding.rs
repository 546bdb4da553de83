//! The findings of `gpu-dra-agent selftest` and `kubectl gpu doctor`. Their JSON form is public.

use serde::Serialize;

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Verdict {
    Failed,
    Warning,
    /// It cannot be seen from here.
    Unknown,
    Ok,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub result: Verdict,
    pub message: String,
    /// `None` where nothing needs doing, or where the message already says what.
    pub remedy: Option<String>,
}

impl Verdict {
    pub fn because(self, message: impl ToString) -> Finding {
        Finding { result: self, message: message.to_string(), remedy: None }
    }
}

impl Finding {
    pub fn remedy(self, remedy: impl ToString) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }
}

/// A finding with the name of the check that made it.
#[derive(Serialize)]
pub struct Entry {
    pub check: &'static str,
    #[serde(flatten)]
    pub finding: Finding,
}
