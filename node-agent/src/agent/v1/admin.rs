//! Admin access, which is a CDI spec and nothing else.
//!
//! It has no record, so nothing waits for it, and its spec follows from the claim after any restart.
//! Its containers get a GPU's own node and the capability to monitor MIG, but never an instance's
//! node: instances come and go while a monitor runs, and one that a container can open is in use.

use gpu_dra_crds::{Failure, WatchedDevice};
use gpu_dra_v1::Granted;
use gpu_dra_v1::names::gpu_of;

use crate::claim_error::{ClaimError, NotReady};
use crate::{Agent, Device, Scan, is_plain_uid};

/// Sets this spec apart from the one for the devices that the same claim takes.
const PREFIX: &str = "admin-";

pub(in crate::agent) fn admin_spec(granted: &Granted) -> String {
    format!("{PREFIX}{}", granted.claim.uid)
}

pub(in crate::agent) fn is_admin_spec(id: &str) -> bool {
    id.starts_with(PREFIX)
}

impl Agent {
    /// The specs that should exist and can be written, by id.
    pub(in crate::agent) fn admin_specs(&self) -> impl Iterator<Item = (String, Vec<Device>)> {
        let claims = self.claims.granted.iter().flatten().map(|(_, granted)| granted);
        claims
            .filter(|granted| !granted.watched.is_empty())
            .filter_map(|granted| Some((admin_spec(granted), self.watched_devices(granted).ok()?)))
            .filter(|(id, _)| is_plain_uid(id))
    }

    pub(in crate::agent) fn is_stale_admin_spec(&self, id: &str) -> bool {
        let claims = self
            .claims
            .granted
            .as_ref()
            .filter(|_| !self.claims.is_partial)
            .zip(id.strip_prefix(PREFIX));
        claims.is_some_and(|(claims, uid)| claims.get(uid).is_none_or(|it| it.watched.is_empty()))
    }

    /// Whether the claim's admin access, if it has any, can be given to a container.
    pub(in crate::agent) fn can_watch(&self, granted: &Granted) -> Result<(), NotReady> {
        let id = admin_spec(granted);
        if granted.watched.is_empty() || self.specs.has(&id, &self.watched_devices(granted)?) {
            return Ok(());
        }
        let error = self.specs.error(&id);
        Err(error.map_or(NotReady::Soon, |it| ClaimError::CannotWrite(it.into()).into()))
    }

    fn watched_devices(&self, granted: &Granted) -> Result<Vec<Device>, NotReady> {
        if let Some(Err(Failure { message, .. })) = &self.driver.outcome {
            return Err(ClaimError::NoDriver(message.clone()).into());
        }
        let status =
            self.report.previous.as_ref().filter(|_| self.is_surveyed()).ok_or(NotReady::Soon)?;
        let mut devices = Vec::new();
        for WatchedDevice { name, is_every_gpu, .. } in &granted.watched {
            let named = status.gpus().find(|gpu| gpu.device_name.as_deref() == Some(gpu_of(name)));
            let is_meant =
                |scan: &&Scan| *is_every_gpu || named.is_some_and(|it| it.uuid == scan.info.uuid);
            let mut scans = self.scans().filter(is_meant).peekable();
            scans.peek().ok_or_else(|| ClaimError::GpuMissing(name.clone()))?;
            devices.extend(scans.map(|scan| Device {
                gpu_minor: scan.info.minor,
                name: Some(name.clone()),
                is_watched: true,
                ..Device::default()
            }));
        }
        Ok(devices)
    }
}
