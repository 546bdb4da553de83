//! What a claim's status says of each of its devices.

use gpu_dra_crds::names::READY;
use gpu_dra_crds::{Failure, PreparedClaim};
use k8s_openapi::api::resource::v1::AllocatedDeviceStatus;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::apimachinery::pkg::runtime::RawExtension;
use serde_json::{Value, json};

use crate::names::DRIVER;

#[derive(Clone, Debug, PartialEq)]
pub struct DeviceReport {
    pub name: String,
    /// The device as it exists, or why it cannot be had.
    pub outcome: Result<Value, Failure>,
}

impl DeviceReport {
    /// `names` are those of the claim's whole GPUs, then those of its slices.
    pub fn ready<'a>(names: impl Iterator<Item = &'a str>, claim: &PreparedClaim) -> Vec<Self> {
        let gpus = claim.gpus().iter().map(|gpu| json!(gpu));
        let devices = gpus.chain(claim.slices().iter().map(|slice| json!(slice)));
        names.zip(devices).map(|(name, it)| Self { name: name.into(), outcome: Ok(it) }).collect()
    }

    pub(crate) fn read(status: &AllocatedDeviceStatus) -> Option<Self> {
        let ready = status.conditions.iter().flatten().find(|it| it.type_ == READY)?;
        let data = status.data.clone().filter(|_| ready.status == "True");
        let failure = || Failure { reason: ready.reason.clone(), message: ready.message.clone() };
        let outcome = data.ok_or_else(failure);
        Some(Self { name: status.device.clone(), outcome: outcome.map(|data| data.0) })
    }

    pub fn status(&self, pool: &str, now: Time) -> AllocatedDeviceStatus {
        let (status, reason, message) = match &self.outcome {
            Ok(_) => ("True", READY.into(), String::new()),
            Err(failure) => ("False", failure.reason.clone(), failure.message.clone()),
        };
        let ready = Condition {
            type_: READY.into(),
            status: status.into(),
            reason,
            message,
            last_transition_time: now,
            observed_generation: None,
        };
        AllocatedDeviceStatus {
            driver: DRIVER.into(),
            pool: pool.into(),
            device: self.name.clone(),
            conditions: Some(vec![ready]),
            data: self.outcome.clone().ok().map(RawExtension),
            ..AllocatedDeviceStatus::default()
        }
    }
}
