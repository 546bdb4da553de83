//! The part of the model that serves `resource.k8s.io/v1`.

use std::collections::BTreeMap;

use gpu_dra_agent::{Event, LiveClaim, StepError, StepResult};
use gpu_dra_crds::DraApi;
use gpu_dra_model::Mode;
use gpu_dra_v1::{Abilities, Counters, DeviceReport, Granted, SliceWrite};
use k8s_openapi::api::resource::v1::{Device, ResourceClaim, ResourceSlice};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use crate::model::{Node, info};

pub struct Server {
    pub mode: Mode,
    pub abilities: Abilities,
    pub keeps_device_status: bool,
    pub refuses_slices: bool,
    pub refuses_claims: bool,
    /// Writes of slices, and of the status of claims and of the node, are refused for good.
    pub denies_writes: bool,
    /// The pool that the scheduler allocates from.
    pub pool: &'static str,
    pub claims: BTreeMap<String, ResourceClaim>,
    pub slices: Vec<ResourceSlice>,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            mode: Mode::Scheduler,
            abilities: Abilities { counters: Counters::WithDevices, taints: true },
            keeps_device_status: true,
            refuses_slices: false,
            refuses_claims: false,
            denies_writes: false,
            pool: "gpu.nvidia.com/n1",
            claims: BTreeMap::new(),
            slices: Vec::new(),
        }
    }
}

impl Server {
    pub fn read(&self, uid: &str) -> Option<LiveClaim> {
        Granted::of(self.claims.get(uid)?).map(Box::new).map(LiveClaim::Granted)
    }

    /// Each device serves the request that is named after its position.
    pub fn allocate(&mut self, uid: &str, devices: &[&str], config: Value) {
        let result = |(position, device)| json!({"driver": "gpu.nvidia.com", "pool": self.pool, "device": device, "request": format!("r{position}")});
        let results: Vec<_> = devices.iter().enumerate().map(result).collect();
        let status = json!({"allocation": {"devices": {"results": results, "config": config}}});
        let claim = json!({"metadata": info(uid), "spec": {}, "status": status});
        self.claims.insert(uid.into(), serde_json::from_value(claim).unwrap());
    }

    /// Makes the claim's first request one for admin access.
    pub fn make_admin(&mut self, uid: &str, mode: &str) {
        let mut claim = json!(self.claims[uid]);
        claim["status"]["allocation"]["devices"]["results"][0]["adminAccess"] = true.into();
        let exactly = json!({"deviceClassName": "gpu.nvidia.com", "allocationMode": mode, "adminAccess": true});
        claim["spec"] = json!({"devices": {"requests": [{"name": "r0", "exactly": exactly}]}});
        self.claims.insert(uid.into(), serde_json::from_value(claim).unwrap());
    }

    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.slices.iter().flat_map(|slice| &slice.spec.devices).flatten()
    }
}

impl Node {
    /// GPU-0 is `gpu-9`, and GPU-1 is `gpu-8`.
    pub fn v1() -> Self {
        Self::behind(Some(DraApi::V1))
    }

    pub fn grant(&mut self, uid: &str, devices: &[&str]) {
        self.v1.allocate(uid, devices, json!([]));
        self.show_claims();
    }

    pub fn revoke(&mut self, uid: &str) {
        self.v1.claims.remove(uid);
        self.show_claims();
    }

    pub fn show_claims(&mut self) {
        if self.v1.refuses_claims {
            return self.observe(Event::WatchFailed(StepError::Failed("forbidden".into())));
        }
        let claims = self.v1.claims.iter().map(|(uid, it)| (uid.clone(), Granted::of(it).unwrap()));
        self.observe(Event::Claims(claims.collect()));
    }

    pub fn show_slices(&mut self) {
        self.observe(Event::Slices(self.v1.slices.clone()));
    }

    pub fn write_slices(&mut self, writes: Vec<SliceWrite>) -> StepResult {
        if self.v1.refuses_slices {
            return Err(StepError::Failed("forbidden".into()));
        }
        for write in writes {
            let (name, mut slice) = match write {
                SliceWrite::Create(it) | SliceWrite::Replace(it) => {
                    (it.metadata.name.clone(), Some(it))
                }
                SliceWrite::Delete(name) => (Some(name), None),
            };
            let devices = slice.iter_mut().flat_map(|it| &mut it.spec.devices).flatten();
            devices.for_each(|it| drop(it.taints.take_if(|_| !self.v1.abilities.taints)));
            self.v1.slices.retain(|it| it.metadata.name != name);
            self.v1.slices.extend(slice);
            self.show_slices();
        }
        Ok(())
    }

    pub fn report_devices(&mut self, uid: String, pool: &str, devices: &[DeviceReport]) -> Event {
        let status = self.v1.claims.get_mut(&uid).and_then(|claim| claim.status.as_mut());
        if let Some(status) = status.filter(|_| self.v1.keeps_device_status) {
            let now = Time(jiff::Timestamp::UNIX_EPOCH);
            status.devices = Some(devices.iter().map(|it| it.status(pool, now.clone())).collect());
            self.show_claims();
        }
        Event::DevicesReported { uid, result: Ok(()) }
    }
}
