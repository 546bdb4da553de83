//! What the agent knows of the driver and of each GPU.

use std::collections::BTreeMap;
use std::time::Duration;

use gpu_dra_crds::names::PAUSED_LABEL;
use gpu_dra_crds::{Failure, Placement, Slice};
use gpu_dra_nvml::{self as nvml, ErrorKind, GpuInstance};

use super::{Agent, Retry, Turn};
use crate::{Driver, GpuStep, NodeReason, Now, Scan, Step};

const RELOAD_PERIOD: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub(super) struct DriverState {
    pub outcome: Option<Result<Driver, Failure>>,
    loading_since: Option<Duration>,
    next_load: Duration,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Gpu {
    /// The last scan that succeeded, kept up to date with our own changes.
    pub scan: Option<Scan>,
    /// Why the last scan failed.
    pub failure: Option<nvml::Error>,
    pub task: Option<Task>,
    pub is_hung: bool,
    /// `scan` may be out of date, so nothing is changed before the next scan.
    pub needs_scan: bool,
    pub next_scan: Duration,
    /// The ticket of the step that last listed the processes.
    pub processes_as_of: u64,
    /// The intent in the checkpoint is known not to have been carried out.
    pub intent_is_untried: bool,
    /// The instance that was read a moment ago. No other may be destroyed.
    pub just_read: Option<u32>,
    /// The GPU instance that may have been destroyed, or its compute instance that may.
    pub dismantling: Option<(u32, Option<u32>)>,
    pub switch: Option<Switch>,
    /// Until when the mode is left as it is after a switch that failed, and why that did.
    pub failed_switch: Option<(Duration, String)>,
    /// Destroys that failed, by the instance's id.
    pub stuck: BTreeMap<u32, Retry>,
    /// Until when creating counts as broken, and why.
    pub create_broken: Option<(Duration, nvml::Error)>,
    pub last_fault: Duration,
    /// To add to a message: who had the GPU open when a step last failed, if that is known.
    pub holders: String,
}

/// The step that a GPU is working on.
#[derive(Clone, Debug)]
pub(super) struct Task {
    pub step: GpuStep,
    pub purpose: Purpose,
    pub ticket: u64,
    pub since: Duration,
}

#[derive(Clone, Debug)]
pub(super) enum Purpose {
    Upkeep,
    /// It creates something for the claim with this uid.
    Claim(String),
    /// It is this step of the layout.
    Layout(String),
}

/// A switch that was asked of the driver. Only the next scan tells how it went: the call can fail
/// and leave the mode pending, or succeed and change nothing.
#[derive(Clone, Debug)]
pub(super) struct Switch {
    pub enabled: bool,
    pub error: Option<nvml::Error>,
}

pub(super) enum Presence<'a> {
    Working(&'a Gpu, &'a Scan),
    Failing(&'a Gpu),
    Missing,
    /// The driver, or a GPU that may be this one, has not answered yet.
    Unknown,
}

impl Gpu {
    pub fn is_lost(&self) -> bool {
        self.failure.is_some_and(|error| error.kind == ErrorKind::Lost)
    }

    pub fn has_answered(&self) -> bool {
        self.scan.is_some() || self.failure.is_some() || self.is_hung
    }

    /// Why nothing can be done with it.
    pub fn outage(&self) -> Option<Failure> {
        if self.is_hung {
            return Some(not_responding());
        }
        let error = self.failure?;
        Some(match error.kind {
            ErrorKind::Lost => NodeReason::Lost.because(error),
            ErrorKind::NoPermission => NodeReason::NoPermission.because(error),
            ErrorKind::ResetRequired => NodeReason::ResetNeeded.because(error),
            _ => NodeReason::QueryFailed.because(format!("{error}; see the node's kernel log")),
        })
    }
}

impl Scan {
    pub(super) fn instance_at(&self, profile: &str, at: Placement) -> Option<&GpuInstance> {
        self.instances.iter().find(|it| it.profile == profile && it.placement == at)
    }

    pub(super) fn instance_for(&self, slice: &Slice) -> Option<&GpuInstance> {
        self.instance_at(&slice.profile, slice.placement)
    }

    /// Whether the container of some claim can open it.
    pub(super) fn is_in_a_container(&self, instance: &GpuInstance) -> bool {
        let ids = (Some(instance.id), None);
        self.processes.iter().any(|it| (it.gpu_instance, it.compute_instance) == ids)
    }

    pub(super) fn is_busy(&self, instance: &GpuInstance) -> bool {
        self.processes.iter().any(|process| process.gpu_instance == Some(instance.id))
    }
}

/// The MIG device of an instance that is neither bare nor divided further.
pub(super) fn sole_device(instance: &GpuInstance) -> Option<&nvml::ComputeInstance> {
    match instance.compute_instances.as_slice() {
        [device] if device.compute_slices == instance.compute_slices => Some(device),
        _ => None,
    }
}

fn not_responding() -> Failure {
    let message =
        "an NVML call does not return; see the node's kernel log, and reboot it if this lasts";
    NodeReason::NotResponding.because(message)
}

impl Agent {
    pub(super) fn presence(&self, uuid: &str) -> Presence<'_> {
        let mut known = self.gpus.iter().filter_map(|gpu| Some((gpu, gpu.scan.as_ref()?)));
        match known.find(|(_, scan)| scan.info.uuid == uuid) {
            Some((gpu, _)) if gpu.is_hung || gpu.failure.is_some() => Presence::Failing(gpu),
            Some((gpu, scan)) => Presence::Working(gpu, scan),
            None if self.is_surveyed() && !self.gpus.is_empty() => {
                // One that has never answered and is not lost may be this one, with work on it.
                let nameless = self.gpus.iter().find(|gpu| gpu.scan.is_none() && !gpu.is_lost());
                nameless.map_or(Presence::Missing, Presence::Failing)
            }
            None => Presence::Unknown,
        }
    }

    /// Whether the driver and every GPU have answered, failed or timed out.
    pub(super) fn is_surveyed(&self) -> bool {
        self.driver.outcome.is_some() && self.gpus.iter().all(Gpu::has_answered)
    }

    pub(super) fn watch_driver(&mut self, turn: &mut Turn) {
        let timeout = self.config.nvml_timeout;
        match (self.driver.loading_since, &self.driver.outcome) {
            (_, Some(Ok(_))) => {}
            (Some(since), outcome) => {
                if turn.reached(since + timeout) && *outcome != Some(Err(not_responding())) {
                    self.driver.outcome = Some(Err(not_responding()));
                    self.report.touch(turn.now);
                }
            }
            (None, _) if self.settings.as_ref().is_some_and(|settings| settings.paused) => {
                let message = format!(
                    "the agent has let go of the NVIDIA driver; when the driver is back, run \
                     `kubectl label node {} {PAUSED_LABEL}-`",
                    self.config.node
                );
                self.driver.outcome = Some(Err(NodeReason::Paused.because(message)));
            }
            (None, _) => {
                if turn.reached(self.driver.next_load) {
                    self.driver.loading_since = Some(turn.now.elapsed);
                    turn.reached(turn.now.elapsed + timeout);
                    turn.start(Step::LoadDriver);
                }
            }
        }
    }

    pub(super) fn driver_loaded(&mut self, result: Result<Driver, Failure>, now: Now) {
        let count = result.as_ref().map_or(0, |driver| driver.gpu_count as usize);
        self.gpus =
            vec![Gpu { needs_scan: true, last_fault: now.elapsed, ..Gpu::default() }; count];
        let next_load = now.elapsed + RELOAD_PERIOD;
        self.driver = DriverState { outcome: Some(result), loading_since: None, next_load };
    }

    pub(super) fn see_holders(&mut self, index: usize, holders: &[String]) {
        let Some(gpu) = self.gpus.get_mut(index) else { return };
        gpu.holders = match holders {
            [] => String::new(),
            _ => format!(" (the GPU is open in {})", holders.join(", ")),
        };
    }

    pub(super) fn gpu_mut(&mut self, uuid: &str) -> Option<&mut Gpu> {
        self.gpus.iter_mut().find(|gpu| gpu.scan.as_ref().is_some_and(|it| it.info.uuid == uuid))
    }

    pub(super) fn rescan(&mut self, uuid: &str) {
        if let Some(gpu) = self.gpu_mut(uuid) {
            gpu.needs_scan = true;
        }
    }
}
