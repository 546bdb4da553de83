//! The health of allocated devices, as their pods' status shows it.

use std::collections::BTreeMap;

use gpu_dra_crds::NodeAllocationStateStatus;
use gpu_dra_crds::names::READY;

use crate::Granted;
use crate::names::gpu_of;

/// Best first. The text is the cause.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Healthy,
    Unknown(String),
    Unhealthy(String),
}

/// By the names of a pool and a device.
pub type Healths = BTreeMap<(String, String), Health>;

pub fn healths<'a>(
    status: &NodeAllocationStateStatus,
    claims: impl Iterator<Item = &'a Granted>,
) -> Healths {
    let mut all = Healths::new();
    for granted in claims {
        // A claim that waits for a device says nothing of it to the claim that still has it.
        let uid = &granted.claim.uid;
        let failure =
            status.failed_claims.get(uid).filter(|_| status.prepared_claims.contains_key(uid));
        let held = granted.held_devices().map(|device| (device, failure));
        for (device, failure) in held.chain(granted.watched.iter().map(|it| (&*it.name, None))) {
            let health = match (of_gpu(status, gpu_of(device)), failure) {
                (Health::Healthy, Some(failure)) => Health::Unhealthy(failure.message.clone()),
                (health, _) => health,
            };
            let worst = all.entry((granted.pool.clone(), device.into())).or_insert(Health::Healthy);
            *worst = health.max(worst.clone());
        }
    }
    all
}

fn of_gpu(status: &NodeAllocationStateStatus, name: &str) -> Health {
    if let Some(gpu) = status.gpus().find(|gpu| gpu.device_name.as_deref() == Some(name)) {
        let fault = gpu.unavailable.as_ref().filter(|it| it.is_fault());
        return fault.map_or(Health::Healthy, |fault| Health::Unhealthy(fault.message.clone()));
    }
    match status.condition(READY).filter(|_| !status.is_ready()) {
        // Without the driver, or while the node is paused, no GPU is listed.
        Some(not_ready) => Health::Unknown(not_ready.message.clone()),
        None => Health::Unhealthy(format!("the node no longer has {name}; see its kernel log")),
    }
}
