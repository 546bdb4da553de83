//! The adapter for `resource.k8s.io/v1`, where the scheduler allocates.
//!
//! The claims that name this node take the ledger's place, and the status is published a second
//! time, as ResourceSlices. All between the two is the same as on classic DRA.

mod admin;
mod claims;
mod names;
mod pool;

use gpu_dra_crds::DraApi;
use gpu_dra_v1::{Healths, healths};

use super::Agent;

pub(super) use admin::{admin_spec, is_admin_spec};
pub(super) use claims::Claims;
pub(super) use pool::Pool;

impl Agent {
    /// For the kubelet. It is empty until the GPUs and the claims are known.
    pub fn device_health(&self) -> Healths {
        let known = self.report.composed().zip(self.claims.granted.as_ref());
        known.map(|(status, claims)| healths(status, claims.values())).unwrap_or_default()
    }

    pub(super) fn is_v1(&self) -> bool {
        self.config.dra_api == Some(DraApi::V1)
    }
}
