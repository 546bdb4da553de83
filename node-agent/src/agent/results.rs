//! Updates what is known of a GPU with the result of its step.

use std::time::Duration;

use gpu_dra_nvml::{self as nvml, ErrorKind, GpuInstance};

use super::gpus::{Purpose, Task};
use super::{Agent, Retry};
use crate::{GpuResult, GpuStep, Now, Scan};

const FAILED_SCAN_PAUSE: Duration = Duration::from_secs(2);
/// A slow GPU is scanned less often, so that it spends most of its time on claims.
const IDLE_TIME_PER_SCAN_TIME: u32 = 4;
const CREATE_BROKEN_FOR: Duration = Duration::from_secs(50);

impl Agent {
    pub(super) fn gpu_done(&mut self, index: usize, result: nvml::Result<GpuResult>, now: Now) {
        let Some(gpu) = self.gpus.get_mut(index) else { return };
        let Some(task) = gpu.task.take() else { return };
        gpu.is_hung = false;
        match result {
            Ok(GpuResult::Scanned(scan)) => self.scanned(index, *scan, &task, now),
            Ok(result) => self.changed(index, result, task),
            Err(error) => self.failed(index, error, task, now),
        }
    }

    fn scanned(&mut self, index: usize, mut scan: Scan, task: &Task, now: Now) {
        let gpu = &mut self.gpus[index];
        let took = now.elapsed.saturating_sub(task.since).min(self.config.nvml_timeout);
        gpu.next_scan =
            now.elapsed + self.config.rescan_interval.max(took * IDLE_TIME_PER_SCAN_TIME);
        gpu.stuck.retain(|id, _| scan.instances.iter().any(|instance| instance.id == *id));
        if let Some(earlier) = gpu.scan.as_ref().filter(|_| !scan.was_reset) {
            scan.health = scan.health.with_marks_of(&earlier.health);
        }
        let reset = scan.was_reset.then(|| scan.info.uuid.clone());
        (gpu.scan, gpu.failure, gpu.dismantling) = (Some(scan), None, None);
        gpu.processes_as_of = task.ticket;
        self.verify_ownership(index, |_| true);
        self.gpus[index].intent_is_untried = true;
        self.recheck_health(index, now);
        self.judge_switch(index, now);
        reset.inspect(|uuid| self.forget_sharing_on(uuid));
    }

    fn changed(&mut self, index: usize, result: GpuResult, task: Task) {
        let gpu = &mut self.gpus[index];
        let Some(scan) = &mut gpu.scan else { return };
        let (id, found) = match (task.step, result) {
            (_, GpuResult::Processes(processes)) => {
                (scan.processes, gpu.processes_as_of) = (processes, task.ticket);
                return;
            }
            (GpuStep::ReadInstance(id), GpuResult::Instance(found)) => {
                let is_as_known = scan.instances.iter().find(|it| it.id == id) == found.as_ref();
                gpu.just_read = Some(id).filter(|_| is_as_known);
                gpu.needs_scan |= !is_as_known;
                return;
            }
            (_, GpuResult::Instance(Some(created))) => (created.id, Some(created)),
            (
                GpuStep::CreateComputeInstance(mut instance) | GpuStep::CreatePart(mut instance, _),
                GpuResult::ComputeInstance(device),
            ) => {
                instance.compute_instances.retain(|it| it.id != device.id);
                instance.compute_instances.push(device);
                instance.compute_instances.sort_by_key(|it| it.id);
                gpu.create_broken = None;
                (instance.id, Some(instance))
            }
            (GpuStep::DestroyComputeInstance(mut instance, device), _) => {
                instance.compute_instances.retain(|it| it.id != device);
                gpu.stuck.remove(&instance.id);
                gpu.just_read = Some(instance.id);
                (instance.id, Some(instance))
            }
            (GpuStep::DestroyGpuInstance(instance), _) => {
                gpu.stuck.remove(&instance.id);
                (instance.id, None)
            }
            _ => {
                gpu.needs_scan = true;
                return;
            }
        };
        // A GPU instance that still lacks its compute instance is no success yet.
        if let Purpose::Claim(uid) = &task.purpose
            && let Some(progress) = self.progress.get_mut(uid)
            && (self.checkpoint.claims[uid].allocation.uninitialized
                || found.as_ref().is_some_and(|it| !it.compute_instances.is_empty()))
        {
            progress.create = Retry::default();
        }
        // If the new instance took the id or the place of a known one, someone destroyed that.
        let at = found.as_ref().map(|found| found.placement);
        let is_replaced = |other: Option<u32>, there| {
            other == Some(id) || at.is_some_and(|at| at.overlaps(there))
        };
        scan.instances.retain(|it| !is_replaced(Some(it.id), it.placement));
        scan.instances.extend(found);
        scan.instances.sort_by_key(|instance| instance.placement);
        gpu.dismantling = None;
        self.verify_ownership(index, |owned| is_replaced(owned.id, owned.placement));
        self.gpus[index].intent_is_untried = true;
    }

    fn failed(&mut self, index: usize, error: nvml::Error, task: Task, now: Now) {
        let gpu = &mut self.gpus[index];
        match task.step {
            GpuStep::Scan => {
                gpu.failure = Some(error);
                gpu.next_scan = now.elapsed + FAILED_SCAN_PAUSE.min(self.config.rescan_interval);
                return;
            }
            GpuStep::ReadInstance(id)
            | GpuStep::DestroyComputeInstance(GpuInstance { id, .. }, _)
            | GpuStep::DestroyGpuInstance(GpuInstance { id, .. }) => {
                gpu.stuck.entry(id).or_default().failed(format!("{error}{}", gpu.holders), now);
                if error.kind == ErrorKind::InUse {
                    gpu.dismantling = None;
                    // What runs on someone else's instance decides whether it may be reclaimed.
                    let uuid = gpu.scan.as_ref().map_or("", |scan| &scan.info.uuid);
                    gpu.needs_scan |= self.checkpoint.owner(uuid, id).is_none();
                    return;
                }
            }
            GpuStep::SetMigMode(_) => {
                gpu.switch.iter_mut().for_each(|switch| switch.error = Some(error));
                gpu.needs_scan = true;
                return;
            }
            _ => {}
        }
        // After any other error the change may have happened all the same.
        gpu.needs_scan = true;
        let is_taken = error.kind == ErrorKind::InsufficientResources;
        gpu.intent_is_untried |= is_taken;
        match task.purpose {
            Purpose::Upkeep => {}
            Purpose::Claim(uid) => {
                let Some(progress) = self.progress.get_mut(&uid) else { return };
                progress.create.failed(error, now);
                // These two say something about the claim, and nothing about the GPU.
                if progress.create.lasting().is_some()
                    && !is_taken
                    && error.kind != ErrorKind::NotSupported
                {
                    gpu.create_broken = Some((now.elapsed + CREATE_BROKEN_FOR, error));
                }
            }
            Purpose::Layout(step) => {
                self.layout_step_failed(index, format!("GPU {index}: cannot {step}: {error}"), now)
            }
        }
    }
}
