//! The adapter for `resource.k8s.io/v1alpha2`: its claims and handles in the agent's terms.

use gpu_dra_crds::classic::ResourceClaim;
use gpu_dra_crds::names::DRIVER;
use gpu_dra_crds::{Handle, HandleError};

use crate::LiveClaim;

impl LiveClaim {
    /// Judges what the API server holds under the name of the claim with this uid.
    pub fn of(claim: Option<&ResourceClaim>, uid: &str, node: &str) -> Result<Self, HandleError> {
        let claim = claim.filter(|claim| claim.metadata.uid.as_deref() == Some(uid));
        let ours = claim.filter(|claim| claim.status.driver_name == DRIVER);
        let Some(allocation) = ours.and_then(|claim| claim.status.allocation.as_ref()) else {
            return Ok(Self::Gone);
        };
        Ok(match allocation.handle().transpose()? {
            Some(handle) if handle.node == node => Self::Here(Some(handle.allocation)),
            None if allocation.node().is_none_or(|pinned| pinned == node) => Self::Here(None),
            _ => Self::Gone,
        })
    }
}

/// Reads the handle that the kubelet passes on. A claim from before a takeover has none.
pub fn decode_handle(data: &str) -> Result<Option<Handle>, HandleError> {
    (!data.is_empty()).then(|| Handle::decode(data)).transpose()
}
