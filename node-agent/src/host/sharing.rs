//! Sets time slices, compute modes and MPS up, and puts them back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use gpu_dra_agent::Unshare;
use gpu_dra_nvml::{ComputeMode, ErrorKind, Gpu};
use gpu_dra_sharing::{Error, Host, Settings};
use parking_lot::Mutex;

use super::Installation;

pub struct Sharing {
    pub host: Host,
    /// By UUID, for as long as their workers keep them open.
    gpus: Mutex<BTreeMap<String, Weak<Gpu>>>,
}

impl Sharing {
    pub fn new(host: Host) -> Self {
        Self { host, gpus: Mutex::default() }
    }

    pub fn opened(&self, gpu: &Arc<Gpu>) {
        self.gpus.lock().insert(gpu.info().uuid.clone(), Arc::downgrade(gpu));
    }

    pub fn apply(
        &self,
        uid: &str,
        settings: &Settings,
        is_recheck: bool,
        driver: &Installation,
    ) -> Result<(), Error> {
        if is_recheck {
            if !matches!(settings, Settings::Mps(_)) || self.host.mps_is_running(uid)? {
                return Ok(());
            }
            tracing::warn!(uid, "the MPS control daemon has died; starting it again");
        }
        for (uuid, exclusive) in settings.compute_modes() {
            self.set_compute_mode(uuid, exclusive)?;
        }
        self.host.apply(uid, settings, &driver.programs)
    }

    pub fn undo(
        &self,
        uid: &str,
        Unshare { gpus, mps }: &Unshare,
        exclusive: &BTreeSet<String>,
        driver: Option<&Installation>,
    ) -> Result<(), Error> {
        if *mps {
            self.host.stop_mps(uid)?;
        }
        // What cannot be set was never set.
        let if_supported = |error: Error| if error.unsupported { Ok(()) } else { Err(error) };
        gpus.iter().try_for_each(|uuid| {
            if !mps {
                let programs = driver.map(|it| it.programs.clone()).unwrap_or_default();
                self.host.reset_time_slice(uuid, &programs)?;
            }
            self.set_compute_mode(uuid, exclusive.contains(uuid)).or_else(if_supported)
        })
    }

    fn set_compute_mode(&self, uuid: &str, exclusive: bool) -> Result<(), Error> {
        let failed = |unsupported, cause: String| Error {
            unsupported,
            message: format!("cannot set the compute mode of {uuid}: {cause}"),
        };
        let gpu = self.gpus.lock().get(uuid).and_then(Weak::upgrade);
        let gpu = gpu.ok_or_else(|| failed(false, "it does not answer".into()))?;
        gpu.set_compute_mode(ComputeMode::of(exclusive))
            .map_err(|it| failed(it.kind == ErrorKind::NotSupported, it.to_string()))
    }
}
