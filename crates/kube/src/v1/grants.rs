//! Turns the devices that the engine has chosen into a claim's allocation and its ledger entry.

use std::collections::BTreeMap;

use gpu_dra_crds::{Allocation, NodeAllocationStateStatus};
use gpu_dra_engine::matcher::Grant;
use gpu_dra_model::{Cause, Claim, Key, MOST_DEVICES, ObjectMeta, Reason};
use gpu_dra_v1::{Catalog, Granted, Picked, allocation_result};
use k8s_openapi::api::resource::v1::{
    DeviceClaim, DeviceClassConfiguration, ResourceClaim, ResourceClaimSpec, ResourceClaimStatus,
};

/// What an allocation copies from: the claims that wait, and the configuration of each class.
#[derive(Default)]
pub struct Specs {
    claims: BTreeMap<Key, DeviceClaim>,
    classes: BTreeMap<String, Vec<DeviceClassConfiguration>>,
}

impl Specs {
    pub fn set_claim(&mut self, key: &Key, waiting: Option<DeviceClaim>) {
        self.claims.remove(key);
        self.claims.extend(waiting.map(|it| (key.clone(), it)));
    }

    pub fn set_class(&mut self, name: &str, config: Option<Vec<DeviceClassConfiguration>>) {
        self.classes.remove(name);
        self.classes.extend(config.map(|it| (name.into(), it)));
    }

    /// The entry is read back from the allocation, so that the two cannot differ.
    pub fn grant(
        &self,
        claim: &Claim,
        picked: &Picked,
        status: &NodeAllocationStateStatus,
    ) -> Result<Grant, Cause> {
        let count = picked.devices.gpu_uuids().count() + picked.watched.len();
        if count as i64 > MOST_DEVICES {
            let message = format!(
                "it would get {count} devices, and Kubernetes gives a claim at most {MOST_DEVICES}; ask for \
                 fewer, or use several claims"
            );
            return Err(Cause::new(Reason::LimitExceeded, message));
        }
        if let Some(error) = &claim.device_claim.config_error {
            return Err(Cause::invalid(error));
        }
        let catalog = Catalog::of(status);
        let config_of_class = |name: &str| self.classes.get(name).map_or(&[][..], Vec::as_slice);
        let written = self.claims.get(&claim.key).and_then(|spec| {
            let result = allocation_result(picked, spec, &catalog, config_of_class)?;
            let Key { namespace, name } = claim.key.clone();
            let (name, namespace, uid) = (Some(name), Some(namespace), Some(claim.uid.clone()));
            let granted = Granted::of(&ResourceClaim {
                metadata: ObjectMeta { name, namespace, uid, ..Default::default() },
                spec: ResourceClaimSpec { devices: Some(spec.clone()) },
                status: Some(ResourceClaimStatus {
                    allocation: Some(result.clone()),
                    ..Default::default()
                }),
            })?;
            Some((result, granted))
        });
        let (result, granted) = written.ok_or_else(|| {
            let message = format!("the report of node {} names its devices in no way that a claim can; have an admin restart its agent", picked.node);
            Cause::new(Reason::NodeNotReady, message)
        })?;
        let taken = granted.allocation(&catalog).map_err(|it| Cause::invalid(it.message))?;
        let allocation = Allocation { watched: granted.watched.into(), ..taken };
        Ok(Grant { allocation, result: serde_json::json!(result) })
    }
}
