//! Looks up the claim that another is cut from.
//!
//! Only the pod's own claims count, so no claim can reach another pod's or namespace's devices.

use gpu_dra_planner::Parent;

use gpu_dra_model::{Cause, Claim, ClaimSource, Key, ParametersKind, Reason};

use crate::cache::Cache;

/// A claim and the name that its workload knows it by.
pub type Entry<'a> = (&'a str, &'a Claim);

/// A field that names a parent, and the words for what it must name.
pub struct Link {
    field: &'static str,
    kind: ParametersKind,
    noun: &'static str,
    devices: &'static str,
    or_else: &'static str,
    reason: Reason,
}

pub const GPU_CLAIM_NAME: Link = Link {
    field: "gpuClaimName",
    kind: ParametersKind::Gpu,
    noun: "GPU claim",
    devices: "whole GPUs",
    or_else: " or remove gpuClaimName",
    reason: Reason::MissingGpuClaim,
};

pub const MIG_CLAIM_NAME: Link = Link {
    field: "migDeviceClaimName",
    kind: ParametersKind::Mig,
    noun: "MIG claim",
    devices: "a MIG slice",
    or_else: "",
    reason: Reason::MissingMigClaim,
};

pub struct Family<'a> {
    pub pod: Option<&'a Key>,
    pub entries: &'a [Entry<'a>],
    /// The entries that are being allocated, in the order of their requests.
    pub pending: &'a [Entry<'a>],
    pub cache: &'a Cache,
}

impl Family<'_> {
    pub fn parent(&self, link: &Link, name: &str) -> Result<Parent, Cause> {
        let Link { field, noun, devices, or_else, .. } = link;
        let refusal = |what: String| Cause::new(link.reason, format!("{field} {name:?} {what}"));
        let Some(pod) = self.pod else {
            return Err(refusal(
                "names a claim of the same pod; create a pod that has both claims".into(),
            ));
        };
        let prefixed = format!("{}-{name}", pod.name);
        let by_entry = self.entries.iter().find(|(entry, _)| *entry == name);
        let by_claim =
            || self.entries.iter().find(|(_, it)| it.key.name == name || it.key.name == prefixed);
        // One of the original's own examples names the template. That works if it is used once.
        let by_template = || {
            let source = ClaimSource::Template(name.into());
            let mut users = self.cache.pod(pod)?.claims.iter().filter(|it| it.source == source);
            let only = users.next().filter(|_| users.next().is_none())?;
            self.entries.iter().find(|(entry, _)| *entry == only.entry)
        };
        let will_do = |claim: &Claim| {
            (claim.is_ours() || self.cache.goes_by_parameters(claim))
                && claim.has_parameters_of(link.kind)
        };
        let advice = || {
            let candidates = self.entries.iter().filter(|(_, claim)| will_do(claim));
            match candidates.map(|(entry, _)| *entry).collect::<Vec<_>>().join(", ") {
                none if none.is_empty() => format!("the pod has no {noun}, so add one{or_else}"),
                names => format!("use one of the pod's {noun}s ({names}){or_else}"),
            }
        };
        match by_entry.or_else(by_claim).or_else(by_template) {
            Some((_, parent)) if will_do(parent) => {
                let position = self.pending.iter().position(|(_, claim)| claim.uid == parent.uid);
                Ok(position.map_or_else(|| Parent::Allocated(parent.uid.clone()), Parent::Request))
            }
            Some(_) => {
                Err(refusal(format!("names a claim that is not for {devices}; {}", advice())))
            }
            None => Err(refusal(format!("matches no claim of the pod; {}", advice()))),
        }
    }
}
