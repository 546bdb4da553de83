//! The part of the test that changes a GPU: sharing, and every MIG profile at every position.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gpu_dra_agent::{Device, Scan};
use gpu_dra_crds::{MpsConfig, NodeAllocationStateStatus, Sharing, SharingStrategy, TimeSlice};
use gpu_dra_nvml::{ComputeInstance, ComputeMode, ErrorKind, Gpu, GpuInstance, Placement, Profile};
use gpu_dra_sharing::Settings;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use super::original::{MPS_NAME, Original};
use super::report::{Report, Verdict};
use super::smi::{self, REPORT_IT};
use crate::host::{Installation, Nodes, find_containers, holders};
use crate::options::Options;

/// MPS runs its server as its client's user, and most clients are not root.
const NOBODY: u32 = 65534;

/// What the read-only checks have found.
pub struct Node<'a> {
    pub options: &'a Options,
    pub driver: &'a Installation,
    pub status: &'a NodeAllocationStateStatus,
    pub scans: &'a [Scan],
}

pub fn run(node: &Node, name: &str, has_lock: bool, report: &mut Report) {
    let mut test = match Test::begin(node, name, has_lock) {
        Ok(test) => test,
        Err(refusal) => {
            return report.add("changes", Verdict::Failed.because(format!("{refusal:#}")));
        }
    };
    if let Err(error) = test.try_everything(report) {
        report
            .add("changes", Verdict::Failed.because(format!("the test stopped early: {error:#}")));
    }
    let Test { original, gpu, .. } = test;
    let finding = match original.restore(gpu.info().index, node.options, node.driver) {
        Ok(()) => Verdict::Ok.because(format!("{} is as it was", original.uuid)),
        Err(error) => {
            Verdict::Failed.because(node.with_holders(&error, &gpu)).remedy(original.unfinished())
        }
    };
    report.add("restore", finding);
}

impl Node<'_> {
    fn find(&self, name: &str) -> Result<&Scan> {
        let name = name.trim();
        let is_it = |scan: &&Scan| {
            scan.info.uuid.eq_ignore_ascii_case(name) || name.parse() == Ok(scan.info.index)
        };
        let unknown = || {
            format!("no GPU that answers is {name:?}; give a UUID or an index from `nvidia-smi -L`")
        };
        self.scans.iter().find(is_it).with_context(unknown)
    }

    /// What an earlier test has left does not count as use.
    fn check_idle(&self, scan: &Scan, leftover: Option<&Original>) -> Result<()> {
        let uuid = &scan.info.uuid;
        let mut claims = self.status.prepared_claims.iter();
        let gpu = vec![Device::of(scan, None, None)];
        let user = if let Some((uid, _)) =
            claims.find(|it| it.1.allocation().gpu_uuids().any(|it| it == uuid))
        {
            format!("claim {uid} has it")
        } else if let Some(process) = scan.processes.first() {
            format!("process {} runs on it", process.pid)
        } else if let Some(it) =
            scan.instances.iter().find(|it| !leftover.is_some_and(|old| old.has_made(it)))
        {
            format!("it has a {} instance", it.profile)
        } else if !find_containers(&self.options.proc_root, &[(MPS_NAME.into(), gpu)].into())
            .is_empty()
        {
            "a container has it".into()
        } else if scan.mig_pending.is_some() && leftover.is_none() {
            "a change of its MIG mode waits for a reset".into()
        } else {
            return Ok(());
        };
        bail!("{uuid} is in use: {user}; nothing was changed. Name an idle GPU, or end that first")
    }

    fn with_holders(&self, error: &anyhow::Error, gpu: &Gpu) -> String {
        let of_call = error.downcast_ref::<gpu_dra_nvml::Error>().map(|it| it.kind);
        let kind = error.downcast_ref().copied().or(of_call);
        let holders = holders(&self.options.proc_root, gpu.info().minor);
        if kind == Some(ErrorKind::InUse) && !holders.is_empty() {
            format!("{error:#} (the GPU is open in {})", holders.join(", "))
        } else {
            format!("{error:#}")
        }
    }
}

struct Test<'a> {
    node: &'a Node<'a>,
    gpu: Gpu,
    original: Original,
    is_interrupted: Arc<AtomicBool>,
}

impl<'a> Test<'a> {
    fn begin(node: &'a Node, name: &str, has_lock: bool) -> Result<Self> {
        let (scan, Node { options, driver, .. }) = (node.find(name)?, node);
        ensure!(
            has_lock,
            "an agent or another test runs on this node, and could use the GPU meanwhile; nothing \
             was changed. Take the agent's label off the Node for the test; pods keep their devices"
        );
        let is_interrupted = Arc::<AtomicBool>::default();
        for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
            signal_hook::flag::register(signal, is_interrupted.clone())?;
        }
        let leftover = Original::leftover(options)?;
        let mut scan = scan.clone();
        if let Some(leftover) = &leftover {
            ensure!(leftover.uuid == scan.info.uuid, leftover.unfinished());
            // Its MPS server would count as a user.
            options.host().stop_mps(MPS_NAME)?;
            scan.processes =
                driver.nvml.gpu(scan.info.index)?.processes().unwrap_or(scan.processes);
        }
        node.check_idle(&scan, leftover.as_ref())?;
        leftover.map_or(Ok(()), |it| it.restore(scan.info.index, options, driver))?;
        let gpu = driver.nvml.gpu(scan.info.index)?;
        let original = Original::of(&gpu, options, driver)?;
        original.save(options)?;
        Ok(Self { node, gpu, original, is_interrupted })
    }

    fn try_everything(&mut self, report: &mut Report) -> Result<()> {
        if self.original.mig_enabled != Some(true) {
            self.step(report, "time slice", Self::time_slice)?;
            self.step(report, "MPS", Self::mps_on_the_whole_gpu)?;
        }
        if self.original.mig_enabled.is_none() || self.gpu.info().vgpu_guest {
            report.add("MIG", Verdict::Ok.because("this GPU cannot be partitioned"));
            return Ok(());
        }
        if self.original.mig_enabled == Some(false)
            && !self.step(report, "MIG", Self::turn_mig_on)?
        {
            return Ok(());
        }
        let profiles = self.gpu.profiles()?.to_vec();
        for profile in &profiles {
            self.step(report, "MIG", |test| test.every_position(profile))?;
        }
        if let Some(largest) = profiles.iter().max_by_key(|it| it.compute_slices) {
            self.step(report, "MIG", |test| test.compute_instances(largest))?;
            self.step(report, "MPS", |test| test.mps_on_a_slice(largest))?;
        }
        Ok(())
    }

    /// Returns whether the attempt worked. An error means that the test cannot go on.
    fn step(
        &mut self,
        report: &mut Report,
        check: &'static str,
        attempt: impl FnOnce(&mut Self) -> Result<String>,
    ) -> Result<bool> {
        self.go_on()?;
        let outcome = attempt(self);
        self.go_on()?;
        let finding = match &outcome {
            Ok(message) => Verdict::Ok.because(message),
            Err(error) if is_unsupported(error) => Verdict::Warning.because(error),
            Err(error) => {
                let remedy =
                    format!("see the node's kernel log, and if that explains nothing, {REPORT_IT}");
                Verdict::Failed.because(self.node.with_holders(error, &self.gpu)).remedy(remedy)
            }
        };
        report.add(check, finding);
        self.original.clear(&self.gpu, self.node.options)?;
        Ok(outcome.is_ok())
    }

    fn go_on(&self) -> Result<()> {
        ensure!(!self.is_interrupted.load(SeqCst), "it was interrupted");
        Ok(())
    }

    fn time_slice(&mut self) -> Result<String> {
        let (host, programs) = (self.node.options.host(), &self.node.driver.programs);
        let unlisted = || unsupported("nvidia-smi lists no time slice for it");
        let before = self.original.time_slice.ok_or_else(unlisted)?;
        let other = if before == TimeSlice::Long { TimeSlice::Short } else { TimeSlice::Long };
        for slice in [other, before] {
            host.set_time_slice(&self.original.uuid, slice, programs)?;
            let found = host.time_slice(self.gpu.info().index, programs)?;
            ensure!(found == Some(slice), "{slice:?} was set, but nvidia-smi does not list it");
        }
        Ok(format!("{other:?} was set and read back"))
    }

    fn mps_on_the_whole_gpu(&mut self) -> Result<String> {
        let ruled_out = || unsupported("its compute mode rules MPS out");
        let before = self.original.was_exclusive.ok_or_else(ruled_out)?;
        self.gpu.set_compute_mode(ComputeMode::ExclusiveProcess)?;
        let outcome = self.mps(&self.original.uuid);
        self.node.options.host().stop_mps(MPS_NAME)?;
        self.gpu.set_compute_mode(ComputeMode::of(before))?;
        outcome
    }

    fn mps_on_a_slice(&mut self, profile: &Profile) -> Result<String> {
        let instance = self.create_somewhere(profile)?;
        self.mps(&self.gpu.create_compute_instance(&instance)?.uuid)
    }

    fn mps(&self, uuid: &str) -> Result<String> {
        let limits = serde_json::json!({"defaultActiveThreadPercentage": 50, "defaultPinnedDeviceMemoryLimit": "1Gi"});
        let mps_config = Some(serde_json::from_value::<MpsConfig>(limits)?);
        let sharing = Sharing { strategy: SharingStrategy::Mps, mps_config, ..Sharing::default() };
        let device = gpu_dra_sharing::Device {
            uuid,
            compute_capability: &self.gpu.info().cuda_compute_capability,
        };
        let (settings, host) =
            (Settings::new(&sharing, &[device]).map_err(unsupported)?, self.node.options.host());
        host.apply(MPS_NAME, &settings, &self.node.driver.programs)?;
        host.try_mps_server(MPS_NAME, NOBODY)?;
        Ok(format!(
            "on {uuid} both limits read back, and a server runs for a user that is not root"
        ))
    }

    fn turn_mig_on(&mut self) -> Result<String> {
        let change = self.gpu.set_mig_mode(true);
        self.gpu = self.node.driver.nvml.gpu(self.gpu.info().index)?;
        change?.obstacle.map_or(Ok(()), Err).context("cannot turn MIG mode on")?;
        Ok("MIG mode was turned on".into())
    }

    fn every_position(&mut self, profile: &Profile) -> Result<String> {
        for &at in &profile.placements {
            self.go_on()?;
            self.one_position(profile, at)
                .with_context(|| format!("{} at {}", profile.name, at.start))?;
        }
        let starts: Vec<_> = profile.placements.iter().map(|at| at.start.to_string()).collect();
        Ok(format!("{} was made and destroyed at {}", profile.name, starts.join(", ")))
    }

    fn one_position(&mut self, profile: &Profile, at: Placement) -> Result<()> {
        let Node { options, driver, .. } = self.node;
        let bare = self.create(profile, at)?;
        let made = self.gpu.create_compute_instance(&bare)?;
        let ComputeInstance { id, uuid, .. } = made.clone();
        let instance = GpuInstance { compute_instances: vec![made], ..bare };
        let listed = self.gpu.instances()?;
        ensure!(listed == std::slice::from_ref(&instance), "NVML does not list it as it was made");
        let mut device = Device { gpu_minor: self.gpu.info().minor, ..Device::default() };
        (device.gpu_instance, device.compute_instance) = (Some(instance.id), Some(id));
        Nodes(&options.proc_root).of(&device)?;
        // nvidia-smi is slow, so it is asked once for each profile.
        if profile.placements.first() == Some(&at)
            && driver.programs.files.contains_key("nvidia-smi")
        {
            let listed = smi::mig_uuids(&options.host(), driver)?;
            ensure!(listed.contains(&uuid), "nvidia-smi does not list {uuid}");
        }
        self.original.clear(&self.gpu, options)?;
        ensure!(self.gpu.instances()?.is_empty(), "NVML still lists it after it was destroyed");
        Ok(())
    }

    fn compute_instances(&mut self, profile: &Profile) -> Result<String> {
        let instance = self.create_somewhere(profile)?;
        // Backwards, since a driver that ignores the position would fill the slice from its start.
        for start in (0..profile.compute_slices).rev() {
            let made =
                self.gpu.create_compute_instance_at(&instance, Placement { start, size: 1 })?;
            if made.start != start {
                return Err(unsupported(
                    "the driver places compute instances itself, so a mix of sizes may not fit",
                ));
            }
        }
        let Profile { name, compute_slices, .. } = profile;
        Ok(format!("{name} was divided into {compute_slices} compute instances"))
    }

    fn create_somewhere(&mut self, profile: &Profile) -> Result<GpuInstance> {
        self.create(profile, *profile.placements.first().context("NVML lists no position for it")?)
    }

    fn create(&mut self, profile: &Profile, at: Placement) -> Result<GpuInstance> {
        self.original.instance = Some((profile.name.clone(), at.start));
        self.original.save(self.node.options)?;
        let instance = self.gpu.create_gpu_instance(profile, at)?;
        // Should the driver have put it elsewhere, it is the test's all the same.
        self.original.instance = Some((profile.name.clone(), instance.placement.start));
        ensure!(instance.placement == at, "the driver put it at {}", instance.placement.start);
        Ok(instance)
    }
}

/// What this GPU or driver lacks is no failure of the node.
fn unsupported(message: impl ToString) -> anyhow::Error {
    anyhow!(gpu_dra_sharing::Error { unsupported: true, message: message.to_string() })
}

fn is_unsupported(error: &anyhow::Error) -> bool {
    error.downcast_ref::<gpu_dra_sharing::Error>().is_some_and(|it| it.unsupported)
}
