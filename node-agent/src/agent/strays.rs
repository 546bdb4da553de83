//! CDI specs whose claim neither the checkpoint nor the NodeAllocationState knows.
//!
//! When both are lost, a spec is all that is left of a claim whose containers may still run. So it
//! stays for as long as they do. Their instances are safe, since those count as in use. Which whole
//! GPU they have is not known, so no other claim gets one meanwhile, and none changes its mode.

use gpu_dra_crds::{Allocation, ClaimInfo};

use super::Agent;
use super::v1::is_admin_spec;
use crate::claim_error::ClaimError;

impl Agent {
    pub(super) fn strays(&self) -> impl Iterator<Item = &String> {
        self.specs
            .uids()
            .filter(|uid| !self.checkpoint.claims.contains_key(*uid) && !is_admin_spec(uid))
    }

    /// One whose containers are not known to have ended.
    pub(super) fn live_stray(&self) -> Option<&String> {
        self.strays().find(|uid| self.containers.hold(uid) != Some(false))
    }

    /// Refuses whole GPUs to a claim that has not had them before, while they may be a stray's.
    pub(super) fn check_strays(&self, uid: &str, wanted: &Allocation) -> Result<(), ClaimError> {
        let gpu = wanted.gpus().first().filter(|_| !self.specs.exists(uid));
        gpu.zip(self.live_stray()).map_or(Ok(()), |(gpu, stray)| {
            Err(ClaimError::HeldByAnotherClaim {
                gpu: gpu.uuid.clone(),
                holder: ClaimInfo { uid: stray.clone(), ..ClaimInfo::default() },
                lasting: self.containers.hold(stray) == Some(true),
            })
        })
    }
}
