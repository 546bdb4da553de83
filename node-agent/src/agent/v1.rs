//! The adapter for `resource.k8s.io/v1`.
//!
//! Where the controller allocates, the claims are known from the ledger, as on classic DRA. Where
//! the scheduler does, the claims that name this node take the ledger's place, and the status is
//! published a second time, as ResourceSlices.

mod admin;
mod claims;
mod names;
mod pool;

use gpu_dra_crds::DraApi;
use gpu_dra_model::Mode;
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

    pub(super) fn scheduler_allocates(&self) -> bool {
        self.is_v1() && self.mode == Mode::Scheduler
    }

    pub(super) fn is_v1(&self) -> bool {
        self.config.dra_api == Some(DraApi::V1)
    }
}
