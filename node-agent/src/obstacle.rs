//! Why a claim's devices cannot be had at present, in words for the pod's owner.

use gpu_dra_crds::names::{MODE_CHANGED_REASON, OCCUPIED_REASON};
use gpu_dra_crds::{Allocation, ClaimInfo, Failure, Placement};

use crate::checkpoint::cuts;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Obstacle {
    #[error("{0}; delete the claim and create it again")]
    Invalid(&'static str),
    #[error("the node has no usable NVIDIA driver: {0}")]
    NoDriver(String),
    #[error(
        "{0} is not on this node, or does not answer; repair it, or delete the pod so that its claim is allocated anew"
    )]
    GpuMissing(String),
    #[error("{gpu} is unavailable: {cause}")]
    GpuUnavailable { gpu: String, cause: String },
    #[error(
        "MIG mode of {gpu} is {} now, and was not when the claim was allocated; restore it with \
         `nvidia-smi -i {gpu} -mig {}`, or delete the pod so that its claim is allocated anew",
        if *enabled { "on" } else { "off" }, u8::from(!enabled)
    )]
    MigModeChanged { gpu: String, enabled: bool },
    #[error("{gpu} offers no profile {profile:?} at {}; delete the pod so that its claim is allocated anew", slices(*at))]
    UnknownProfile { gpu: String, profile: String, at: Placement },
    /// `lasting` is false while the holder is on its way out and nothing stands in its way.
    #[error(
        "{gpu} is still held by claim {}; it is released when that claim is deallocated and its containers and processes have ended",
        named(holder)
    )]
    Held { gpu: String, holder: ClaimInfo, lasting: bool },
    #[error(
        "a {profile} instance that gpu-dra did not make is in the way at {} of {gpu}; destroy it \
         with `nvidia-smi mig`, or delete the pod so that its claim is allocated anew", slices(*at)
    )]
    Occupied { gpu: String, profile: String, at: Placement },
    #[error(
        "cannot create the MIG instance: {0}; see the node's kernel log. The agent keeps trying"
    )]
    CreateFailed(String),
    #[error("{0}")]
    Unwritable(String),
    #[error("{0}")]
    SharingUnsupported(String),
    #[error("{0}. The agent keeps trying")]
    SharingFailed(String),
}

impl Obstacle {
    pub fn failure(&self) -> Failure {
        let reason = match self {
            Self::Invalid(_) => "InvalidAllocation",
            Self::NoDriver(_) => "NoDriver",
            Self::GpuMissing(_) | Self::GpuUnavailable { .. } => "GpuUnavailable",
            Self::MigModeChanged { .. } => MODE_CHANGED_REASON,
            Self::UnknownProfile { .. } => "UnknownProfile",
            Self::Held { .. } => "HeldByAnotherClaim",
            Self::Occupied { .. } => OCCUPIED_REASON,
            Self::CreateFailed(_) => "CreateFailed",
            Self::Unwritable(_) => "CannotWrite",
            Self::SharingUnsupported(_) => "SharingUnsupported",
            Self::SharingFailed(_) => "SharingFailed",
        };
        Failure { reason: reason.into(), message: self.to_string() }
    }

    /// Whether it is worth moving a pod for.
    pub fn is_lasting(&self) -> bool {
        !matches!(self, Self::Held { lasting: false, .. })
    }
}

pub(crate) fn named(claim: &ClaimInfo) -> String {
    match claim.name.as_str() {
        "" => claim.uid.clone(),
        name => format!("{}/{name} ({})", claim.namespace, claim.uid),
    }
}

pub(crate) fn slices(at: Placement) -> String {
    match at.size {
        0 | 1 => format!("slice {}", at.start),
        size => format!("slices {} to {}", at.start, at.start.saturating_add(size - 1)),
    }
}

/// Whether a uid is fit to be part of a file's name and of a CDI id.
pub fn is_plain_uid(uid: &str) -> bool {
    uid.len() <= 64 && is_plain(uid, b"-")
}

fn is_plain(text: &str, punctuation: &[u8]) -> bool {
    let bytes = text.as_bytes();
    [bytes.first(), bytes.last()].iter().all(|end| end.is_some_and(u8::is_ascii_alphanumeric))
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(byte))
}

/// Whether a claim's names are fit to be part of a URL.
pub(crate) fn is_readable(claim: &ClaimInfo) -> bool {
    is_plain_uid(&claim.uid) && is_plain(&claim.namespace, b"-") && is_plain(&claim.name, b"-.")
}

/// Refuses what no controller writes, before any of it reaches a path or the hardware.
pub(crate) fn validate(uid: &str, claim: &ClaimInfo, devices: &Allocation) -> Result<(), Obstacle> {
    let cuts: Vec<_> = cuts(claim, devices).collect();
    let overlap = (1..cuts.len()).any(|at| cuts[..at].iter().any(|it| it.collides_with(&cuts[at])));
    if uid != claim.uid || !is_readable(claim) {
        Err(Obstacle::Invalid("the allocation does not name a valid claim"))
    } else if devices.gpu_uuids().next().is_none() {
        Err(Obstacle::Invalid("the allocation has no devices"))
    } else if overlap {
        Err(Obstacle::Invalid("the allocation's slices overlap"))
    } else {
        Ok(())
    }
}
