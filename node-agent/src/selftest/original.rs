//! How a GPU was before the test. It is on disk until the GPU is back, so that even after `kill -9`
//! the next run can put it back.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use gpu_dra_crds::TimeSlice;
use gpu_dra_nvml::{ComputeMode, Gpu, GpuInstance, MigMode};
use serde::{Deserialize, Serialize};

use super::report::{Report, Verdict};
use crate::host::{Installation, boot_id, files};
use crate::options::Options;

const VERSION: u32 = 1;
/// Stands in for a claim's uid as the name of the test's MPS daemon.
pub const MPS_NAME: &str = "selftest";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Original {
    version: u32,
    boot_id: String,
    pub uuid: String,
    pub mig_enabled: Option<bool>,
    /// Whether its compute mode was exclusive. `None` for a mode that the test must leave alone.
    pub was_exclusive: Option<bool>,
    pub time_slice: Option<TimeSlice>,
    /// The profile and the start of the one instance that may be the test's.
    pub instance: Option<(String, u32)>,
}

fn file(options: &Options) -> PathBuf {
    options.store().beside("selftest.json")
}

impl Original {
    pub fn of(gpu: &Gpu, options: &Options, driver: &Installation) -> Result<Self> {
        let mode = gpu.compute_mode().ok().filter(|mode| *mode != ComputeMode::Prohibited);
        let time_slice = options.host().time_slice(gpu.info().index, &driver.programs);
        Ok(Self {
            version: VERSION,
            boot_id: boot_id(&options.proc_root)?,
            uuid: gpu.info().uuid.clone(),
            mig_enabled: gpu.mig_mode()?.map(|mode| mode.current),
            was_exclusive: mode.map(|mode| mode == ComputeMode::ExclusiveProcess),
            time_slice: time_slice.ok().flatten(),
            instance: None,
        })
    }

    /// What an earlier run has left to be put back.
    pub fn leftover(options: &Options) -> Result<Option<Self>> {
        let path = file(options);
        let read = || -> Result<_> {
            let mut original: Self = match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                bytes => serde_json::from_slice(&bytes?)?,
            };
            ensure!(original.version == VERSION, "it has format version {}", original.version);
            // No instance outlives a boot, so one that is there now is someone else's.
            let is_same_boot = original.boot_id == boot_id(&options.proc_root)?;
            original.instance.take_if(|_| !is_same_boot);
            Ok(Some(original))
        };
        let remedy = "check the GPUs with nvidia-smi, and remove it";
        read().map_err(|error| anyhow!("cannot read {}: {error}; {remedy}", path.display()))
    }

    pub fn report_leftover(options: &Options, report: &mut Report) {
        match Self::leftover(options) {
            Ok(None) => {}
            Ok(Some(original)) => {
                report.add("restore", Verdict::Failed.because(original.unfinished()))
            }
            Err(error) => report.add("restore", Verdict::Failed.because(error)),
        }
    }

    pub fn unfinished(&self) -> String {
        let uuid = &self.uuid;
        format!(
            "a test has not put {uuid} back yet; unless it still runs, run `selftest --gpu {uuid} --allow-changes`"
        )
    }

    pub fn save(&self, options: &Options) -> Result<()> {
        files::write(&file(options), &serde_json::to_vec(self)?)
    }

    pub fn has_made(&self, found: &GpuInstance) -> bool {
        self.instance.as_ref().is_some_and(|(profile, start)| {
            (profile, *start) == (&found.profile, found.placement.start)
        })
    }

    /// Stops the test's MPS daemon, and destroys its instance.
    pub fn clear(&self, gpu: &Gpu, options: &Options) -> Result<()> {
        options.host().stop_mps(MPS_NAME)?;
        for instance in gpu.instances()?.iter().filter(|it| self.has_made(it)) {
            for part in &instance.compute_instances {
                gpu.destroy_compute_instance(instance, part.id)?;
            }
            gpu.destroy_gpu_instance(instance)?;
        }
        Ok(())
    }

    pub fn restore(&self, index: u32, options: &Options, driver: &Installation) -> Result<()> {
        let mut gpu = driver.nvml.gpu(index)?;
        self.clear(&gpu, options)?;
        if let Some(enabled) = self.mig_enabled
            && gpu.mig_mode()? != Some(MigMode { current: enabled, pending: enabled })
        {
            let obstacle = gpu.set_mig_mode(enabled)?.obstacle;
            obstacle.map_or(Ok(()), Err).context("cannot change MIG mode")?;
            gpu = driver.nvml.gpu(index)?;
        }
        if self.mig_enabled != Some(true) {
            if let Some(is_exclusive) = self.was_exclusive {
                gpu.set_compute_mode(ComputeMode::of(is_exclusive))?;
            }
            let host = options.host();
            if let Some(slice) = self.time_slice
                && host.time_slice(index, &driver.programs)? != Some(slice)
            {
                host.set_time_slice(&self.uuid, slice, &driver.programs)?;
            }
        }
        files::remove(&file(options))
    }
}
