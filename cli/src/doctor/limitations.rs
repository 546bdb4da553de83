//! The check for Kubernetes' faults that pods have run into, and for settings without effect. No I/O.

use gpu_dra_engine::Limitation;

use super::facts::Facts;
use super::{Findings, Verdict, unless_any};

/// None of them means that the installation is broken, so each is a warning.
pub fn check(facts: &Facts) -> Findings<'_> {
    let finding = |(subject, Limitation { what, way_out }): &(String, Limitation)| {
        Verdict::Warning.because(format!("{subject}: {what}")).remedy(way_out)
    };
    let findings = facts.limitations.as_ref()?.iter().map(finding).collect();
    unless_any(
        findings,
        "no pod is caught in a known fault of Kubernetes, and no label is without effect",
    )
}
