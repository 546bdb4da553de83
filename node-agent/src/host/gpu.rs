//! Carries out steps on one GPU.

#[cfg(test)]
mod tests;
mod watcher;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use gpu_dra_agent::{GpuResult, GpuStep, Scan};
use gpu_dra_nvml::{ComputeMode, Error, ErrorKind, Gpu, Nvml, Process, Result};

use self::watcher::{Report, Watcher};
use super::Installation;
use super::nodes::pcie_root;

/// One GPU, opened by its first scan and kept open.
pub struct GpuDriver {
    nvml: Nvml,
    index: u32,
    gpu: Option<Arc<Gpu>>,
    was_reset: bool,
    /// Without it, faults are not waited for.
    report: Option<Report>,
    watcher: Option<Watcher>,
}

/// Scans all GPUs at once, and does not wait for one that hangs.
pub fn scan_all(installation: &Installation, timeout: Duration) -> Vec<Result<Scan>> {
    let deadline = Instant::now() + timeout;
    let start = |index| {
        let (sender, scan) = mpsc::channel();
        let mut gpu = GpuDriver::new(installation.nvml.clone(), index, None);
        std::thread::spawn(move || _ = sender.send(gpu.scan_twice()));
        scan
    };
    let finish = |scan: mpsc::Receiver<_>| {
        let result = scan.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        result.unwrap_or(Err(Error { call: "the scan", kind: ErrorKind::Timeout }))
    };
    let running: Vec<_> = (0..installation.driver.gpu_count).map(start).collect();
    running.into_iter().map(finish).collect()
}

impl GpuDriver {
    pub fn new(nvml: Nvml, index: u32, report: Option<Report>) -> Self {
        Self { nvml, index, gpu: None, was_reset: false, report, watcher: None }
    }

    /// `None` until a scan has opened it.
    pub fn gpu(&self) -> Option<&Arc<Gpu>> {
        self.gpu.as_ref()
    }

    pub fn run(&mut self, step: &GpuStep) -> Result<GpuResult> {
        let closed =
            Error { call: "nvmlDeviceGetHandleByIndex_v2", kind: ErrorKind::InvalidArgument };
        let gpu = self.gpu.as_ref().ok_or(closed);
        Ok(match step {
            GpuStep::Scan => GpuResult::Scanned(Box::new(self.scan_twice()?)),
            GpuStep::ListProcesses => GpuResult::Processes(processes(gpu?)?),
            GpuStep::ReadInstance(id) => GpuResult::Instance(gpu?.instance(*id)?),
            GpuStep::CreateGpuInstance(profile, at) => {
                GpuResult::Instance(Some(gpu?.create_gpu_instance(profile, *at)?))
            }
            GpuStep::CreateComputeInstance(instance) => {
                GpuResult::ComputeInstance(gpu?.create_compute_instance(instance)?)
            }
            GpuStep::CreatePart(instance, at) => {
                GpuResult::ComputeInstance(gpu?.create_compute_instance_at(instance, *at)?)
            }
            GpuStep::SetMigMode(enabled) => {
                // The next scan opens it again: this may reset the GPU, and changes its profiles.
                let gpu = self.gpu.take().ok_or(closed)?;
                // The driver refuses a reset while an event set is open on the GPU.
                if let Some(watcher) =
                    self.watcher.take_if(|_| !gpu.info().switches_without_reset())
                {
                    watcher.stop();
                }
                let change = gpu.set_mig_mode(*enabled)?;
                let refusal = |kind| Err(Error { call: "nvmlDeviceSetMigMode", kind });
                change.obstacle.map_or(Ok(GpuResult::ModeSet), refusal)?
            }
            GpuStep::DestroyComputeInstance(instance, id) => {
                gpu?.destroy_compute_instance(instance, *id).map(|()| GpuResult::Destroyed)?
            }
            GpuStep::DestroyGpuInstance(instance) => {
                gpu?.destroy_gpu_instance(instance).map(|()| GpuResult::Destroyed)?
            }
        })
    }

    /// A scan fails if the GPU was reset, or if someone destroys an instance under it.
    fn scan_twice(&mut self) -> Result<Scan> {
        self.scan().or_else(|_| self.scan())
    }

    fn scan(&mut self) -> Result<Scan> {
        let gpu = self.gpu.take().map_or_else(|| self.open(), Ok)?;
        let health = gpu.health().inspect_err(|error| {
            self.was_reset |= matches!(error.kind, ErrorKind::InvalidArgument | ErrorKind::Lost);
        })?;
        self.gpu = Some(gpu.clone());
        let (info, mode) = (gpu.fullest_info()?, gpu.mig_mode()?);
        let (profiles, compute_mode) = (gpu.profiles(), gpu.compute_mode());
        // In MIG mode the instances cannot be listed without the profiles, and the scan fails there.
        let failures =
            [health.unanswered, profiles.err(), compute_mode.err(), self.watch(&gpu).err()];
        let failures =
            failures.into_iter().flatten().filter(|it| it.kind != ErrorKind::NotSupported);
        Ok(Scan {
            unanswered: info.unanswered.iter().copied().chain(failures).collect(),
            pcie_root: pcie_root("/sys".as_ref(), &info.pci_bus_id),
            info,
            mig_enabled: mode.map(|mode| mode.current),
            mig_pending: mode.filter(|mode| mode.pending != mode.current).map(|mode| mode.pending),
            is_exclusive: compute_mode == Ok(ComputeMode::ExclusiveProcess),
            profiles: profiles.unwrap_or_default().to_vec(),
            instances: gpu.instances()?,
            processes: processes(&gpu)?,
            health,
            was_reset: std::mem::take(&mut self.was_reset),
        })
    }

    fn open(&mut self) -> Result<Arc<Gpu>> {
        // A reset ends a subscription without a word.
        self.watcher = None;
        self.nvml.gpu(self.index).map(Arc::new)
    }

    /// Subscribes to the GPU's faults, unless that is done. Fails while they would go unseen.
    fn watch(&mut self, gpu: &Gpu) -> Result<()> {
        let Some(report) = &self.report else { return gpu.events().map(drop) };
        if self.watcher.is_none() {
            self.watcher = Watcher::start(gpu, report.clone())?;
        }
        self.watcher.as_ref().and_then(Watcher::failure).map_or(Ok(()), Err)
    }
}

/// A vGPU guest, or a GPU that shares the system's memory, may not tell.
fn processes(gpu: &Gpu) -> Result<Vec<Process>> {
    match gpu.processes() {
        Err(error) if error.kind == ErrorKind::NotSupported => Ok(Vec::new()),
        processes => processes,
    }
}
