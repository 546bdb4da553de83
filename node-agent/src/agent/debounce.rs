//! Debounces status writes while new claims arrive in a burst.
//!
//! A status write makes the ledger write in flight conflict, and a pod whose allocation is late
//! costs the scheduler another, longer backoff. So a status that tells only what the ledger says
//! already waits for the burst to end.

use std::time::Duration;

use gpu_dra_crds::{AllocatableDevice, AllocatableGpu, InstanceState, NodeAllocationStateStatus};

/// A burst begins with two new sets of claims less than this apart, and ends this long after the last.
const QUIET_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_HOLD: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub(super) struct Debounce {
    last_arrival: Option<Duration>,
    ends: Duration,
    /// Since when a status has been held back.
    holding_since: Option<Duration>,
}

impl Debounce {
    pub fn claims_arrived(&mut self, now: Duration) {
        if self.last_arrival.replace(now).is_some_and(|last| now < last + QUIET_PERIOD) {
            self.ends = now + QUIET_PERIOD;
        }
    }

    /// When the status that is held back is due.
    pub fn deadline(&self) -> Option<Duration> {
        Some(self.ends.min(self.holding_since? + LONGEST_HOLD))
    }

    /// Whether `new` is to wait, until the [`Self::deadline`] at most.
    pub fn holds(
        &mut self,
        published: &NodeAllocationStateStatus,
        new: &NodeAllocationStateStatus,
        now: Duration,
    ) -> bool {
        self.holding_since.get_or_insert(now);
        self.deadline() > Some(now) && only_adds_claims(published, new)
    }

    /// Until then the hold goes on counting, or conflicts could keep a status back for ever.
    pub fn status_is_published(&mut self) {
        self.holding_since = None;
    }
}

fn only_adds_claims(old: &NodeAllocationStateStatus, new: &NodeAllocationStateStatus) -> bool {
    let mut devices = old.allocatable_devices.iter().zip(&new.allocatable_devices);
    let is_routine = |(old, new): (&AllocatableDevice, &AllocatableDevice)| {
        old == new || old.gpu.as_ref().zip(new.gpu.as_ref()).is_some_and(only_gains_claims)
    };
    (&old.conditions, &old.failed_claims) == (&new.conditions, &new.failed_claims)
        && old.prepared_claims.iter().all(|(uid, it)| new.prepared_claims.get(uid) == Some(it))
        && old.allocatable_devices.len() == new.allocatable_devices.len()
        && devices.all(is_routine)
}

fn only_gains_claims((old, new): (&AllocatableGpu, &AllocatableGpu)) -> bool {
    let mut undone = new.clone();
    undone.instances.retain(|it| it.state != InstanceState::Claimed || old.instances.contains(it));
    undone.claim.take_if(|_| old.claim.is_none());
    undone == *old
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_burst_holds_a_status_for_five_seconds_and_not_again_after_a_conflict() {
        let (mut debounce, status) = (Debounce::default(), NodeAllocationStateStatus::default());
        let mut tried_at = Vec::new();
        for millis in (0..15_000).step_by(500) {
            let now = Duration::from_millis(millis);
            debounce.claims_arrived(now);
            if !debounce.holds(&status, &status, now) {
                tried_at.push(millis);
                if millis != 5500 {
                    debounce.status_is_published();
                }
            }
        }
        assert_eq!(tried_at, [0, 5500, 6000, 11_500]);
    }
}
