//! The check of the guard for schedulers that `allocationMode: All` crashes. No I/O.

use super::facts::{Facts, GUARD};
use super::gates::PARTITIONABLE;
use super::{Findings, Verdict};
use crate::output::some_of;

const MANIFESTS: &str = "manifests/admission/allocation-mode-all";

/// `None` where there is neither the fault nor its guard. The chart knows the same versions.
pub fn check(facts: &Facts) -> Option<Findings<'_>> {
    let version = &facts.kubernetes;
    let is_affected = matches!((facts.minor()?, facts.patch()?), (35, 0..=5) | (36, 0..=1));
    if !is_affected {
        let needless = Verdict::Warning
            .because(format!("{GUARD} refuses claims that Kubernetes {version} can serve"))
            .remedy(format!(
                "once the scheduler has that version too, run `helm upgrade`, or `kubectl delete -f {MANIFESTS}`"
            ));
        return matches!(facts.is_guarded, Ok(true)).then_some(Ok(vec![needless]));
    }
    let fault =
        format!("allocationMode All over MIG slices crashes the scheduler of Kubernetes {version}");
    let install = format!(
        "run `helm upgrade`, or `kubectl apply -f {MANIFESTS}`; 1.35.6 and 1.36.2 are fixed"
    );
    let has_counters = facts.api_server_gate(PARTITIONABLE) != Some(false);
    let mut findings = vec![match &facts.is_guarded {
        Ok(true) => Verdict::Ok.because(format!("{fault}, so {GUARD} refuses it")),
        _ if !has_counters => Verdict::Ok.because(format!("{fault} only with {PARTITIONABLE}")),
        Ok(false) => {
            Verdict::Failed.because(format!("{fault}, and anyone may ask for it")).remedy(install)
        }
        Err(why) => Verdict::Unknown.because(format!("{fault}; {why}")).remedy(install),
    }];
    if has_counters && !facts.claims_for_all_slices.is_empty() {
        let claims = some_of(&facts.claims_for_all_slices);
        let admitted =
            Verdict::Failed.because(format!("these claims ask for all MIG slices: {claims}"));
        findings
            .push(admitted.remedy("delete them with their pods, and give a count in their place"));
    }
    Some(Ok(findings))
}
