//! Refusals.

use serde::Serialize;
use strum::IntoStaticStr;

use crate::limits;

/// Why requests cannot be placed on a node. `request` is an index into the requests of the query.
///
/// For a message to show to a pod's owner, see [`Planner::explain`](crate::Planner::explain).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[serde(tag = "kind")]
pub enum Unfit {
    #[error("{limit}")]
    LimitExceeded { request: Option<usize>, limit: Limit },
    #[error("count is 0; ask for at least one GPU")]
    ZeroCount { request: usize },
    #[error(
        "gpuClaimName does not name a claim for whole GPUs; name a claim of this pod that has GpuClaimParameters"
    )]
    InvalidParent { request: usize },
    /// This request does not fit even alone.
    #[error("{obstacle}")]
    Blocked { request: usize, obstacle: Obstacle },
    #[error("the claims fit one by one, but not together")]
    NotTogether,
}

/// One of the [`limits`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[non_exhaustive]
pub enum Limit {
    #[error(
        "the pod has more than the limit of {} GPU claims; split it into several pods",
        limits::CLAIMS_PER_POD
    )]
    ClaimsPerPod,
    #[error(
        "count is above the limit of {}; ask for no more GPUs than one node has",
        limits::GPUS_PER_CLAIM
    )]
    GpusPerClaim,
    #[error(
        "the pod's selectors have more than the limit of {} terms; shorten them",
        limits::SELECTOR_TERMS
    )]
    SelectorTerms,
    #[error(
        "the selector is nested deeper than the limit of {} lists; flatten it",
        limits::SELECTOR_DEPTH
    )]
    SelectorDepth,
    #[error(
        "a profile or selector value is longer than the limit of {} bytes; shorten it",
        limits::TEXT_BYTES
    )]
    TextBytes,
    #[error(
        "the search for a placement reached its limit of {} steps on a node or {} in all; \
         use fewer different profiles and selectors in one pod",
        limits::STEPS_PER_NODE,
        limits::STEPS_PER_POD
    )]
    SearchEffort,
}

/// What stops one request. A later variant is nearer to fitting, so the greatest speaks for a node or a cluster.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, IntoStaticStr, thiserror::Error,
)]
pub enum Obstacle {
    #[error("there are no GPUs")]
    NoGpus,
    #[error("the GPUs of the parent claim are not here")]
    ParentElsewhere,
    #[error("the selector matches no GPU")]
    SelectorMatchesNothing,
    #[error("fewer GPUs match than the claim asks for")]
    TooFewGpus,
    #[error("the matching GPUs are in MIG mode")]
    GpusInMigMode,
    #[error("no matching GPU supports MIG")]
    NoMigCapableGpu,
    #[error("MIG is off on every matching GPU that supports it")]
    MigDisabled,
    #[error("the GPUs of the parent claim are not in MIG mode")]
    ParentNotInMigMode,
    #[error("no matching GPU offers such a profile")]
    UnknownProfile,
    #[error("the matching GPUs are unhealthy")]
    GpuUnhealthy,
    #[error("the matching GPUs are full")]
    Full,
    #[error("instances that were there before hold the slices")]
    ExistingInstances,
    #[error("enough slices are free, but not at a position that the profile allows")]
    Fragmented,
    #[error("slices are free, but the profile's instance limit or engines are used up")]
    InstanceLimit,
}

impl Unfit {
    /// Whether the same requests may fit once claims are released or GPUs recover.
    pub fn can_wait(&self) -> bool {
        match self {
            Self::Blocked { obstacle, .. } => *obstacle >= Obstacle::GpuUnhealthy,
            Self::NotTogether | Self::LimitExceeded { limit: Limit::SearchEffort, .. } => true,
            Self::LimitExceeded { .. } | Self::ZeroCount { .. } | Self::InvalidParent { .. } => {
                false
            }
        }
    }

    /// The index of the request at fault, if it is a single one.
    pub fn request(&self) -> Option<usize> {
        match *self {
            Self::LimitExceeded { request, .. } => request,
            Self::ZeroCount { request }
            | Self::InvalidParent { request }
            | Self::Blocked { request, .. } => Some(request),
            Self::NotTogether => None,
        }
    }
}
