//! When a GPU stops taking new claims, and when it returns.

use gpu_dra_crds::Failure;
use gpu_dra_crds::names::{CORDONED_REASON, RECONFIGURING_REASON};
use gpu_dra_nvml::{EventKind, Health};

use super::Agent;
use super::gpus::{Gpu, failure};
use crate::Now;
use crate::checkpoint::Fault;

const XID_OFF_THE_BUS: u64 = 79;
pub(super) const MIG_MODE_PENDING: &str = "MigModePending";

impl Fault {
    fn is_in_memory(&self) -> bool {
        self.memory_followed || self.xid.is_none_or(|xid| EventKind::Xid(xid).is_memory_error())
    }
}

impl Agent {
    pub(super) fn note_fault(&mut self, uuid: String, kind: EventKind, now: Now) {
        if kind.is_application_error() {
            return;
        }
        let is_first = !self.checkpoint.faults.contains_key(&uuid);
        if let Some(gpu) = self.gpu_mut(&uuid) {
            gpu.needs_scan |= is_first;
            gpu.last_fault = now.elapsed;
        }
        // The first fault is the cause. Keeping it also keeps a storm from causing any writes.
        let recheck =
            self.settings.as_ref().map(|it| it.rechecks.get(&uuid).cloned().unwrap_or_default());
        let first =
            Fault { xid: None, time: now.wall, marked: false, memory_followed: false, recheck };
        let fault = self.checkpoint.faults.entry(uuid).or_insert(first);
        if let EventKind::Xid(xid) = kind {
            fault.xid.get_or_insert(xid);
            // Any scan that succeeds after this one shows a repair.
            fault.marked |= xid == XID_OFF_THE_BUS;
        }
        fault.memory_followed |= kind.is_memory_error() && !fault.is_in_memory();
    }

    /// Forgets a GPU's fault if the scan that has just ended shows it repaired.
    pub(super) fn recheck_health(&mut self, index: usize, now: Now) {
        let gpu = &mut self.gpus[index];
        gpu.create_broken.take_if(|(until, _)| *until <= now.elapsed);
        // A scan that began before the fault knows nothing of it.
        let Some(scan) = gpu.scan.as_ref().filter(|_| !gpu.needs_scan) else { return };
        let Some(fault) = self.checkpoint.faults.get_mut(&scan.info.uuid) else { return };
        let is_quiet = now.elapsed >= gpu.last_fault + self.config.fault_hold;
        // No evidence is not good health. Instances hide all marks of a memory error, and MIG mode
        // alone hides the error count, which is the only mark of some.
        let is_hidden = fault.is_in_memory()
            && (scan.health.memory_unknown || (scan.mig_enabled == Some(true) && !fault.marked));
        let is_repaired =
            scan.health.unanswered.is_none() && !is_hidden && (fault.marked || is_quiet);
        if !scan.health.is_clean() {
            fault.marked = true;
        } else if scan.was_reset || is_repaired {
            self.checkpoint.faults.remove(&scan.info.uuid);
        }
    }

    /// Why the GPU takes no new claims.
    pub(super) fn unavailability(&self, gpu: &Gpu) -> Option<Failure> {
        let reconfiguring = || {
            let scan = gpu.scan.as_ref()?;
            let laid_out =
                self.layout.gpu(scan).filter(|it| it.withdraws).map(|it| it.target.mig_enabled);
            let enabled = gpu
                .switch
                .as_ref()
                .map(|it| it.enabled)
                .or(laid_out)
                .or(self.coming_mode(gpu, scan))?;
            let mode = if enabled { "on" } else { "off" };
            Some(failure(
                RECONFIGURING_REASON,
                format!("MIG is turned {mode} as soon as nothing uses it"),
            ))
        };
        self.defect(gpu).or_else(reconfiguring).or_else(|| {
            let (node, uuid) = (&self.config.node, &gpu.scan.as_ref()?.info.uuid);
            let message =
                || format!("it is cordoned; `kubectl gpu uncordon {node} {uuid}` brings it back");
            self.settings
                .as_ref()?
                .cordoned
                .contains(uuid)
                .then(|| failure(CORDONED_REASON, message()))
        })
    }

    /// What is wrong with the GPU itself.
    pub(super) fn defect(&self, gpu: &Gpu) -> Option<Failure> {
        const REMEDY: &str =
            "reset the GPU or reboot the node; it returns when a recheck finds it healthy";
        let Some(scan) = gpu.scan.as_ref().filter(|_| gpu.outage().is_none()) else {
            return gpu.outage();
        };
        if let Some(Fault { xid, time, .. }) = self.checkpoint.faults.get(&scan.info.uuid) {
            return Some(match xid {
                Some(xid) => failure("Xid", format!("XID {xid} at {time:.0}; {REMEDY}")),
                None => failure(
                    "EccError",
                    format!("uncorrectable memory error at {time:.0}; {REMEDY}"),
                ),
            });
        }
        if let Some(pending) = scan.mig_pending {
            let mode = if pending { "on" } else { "off" };
            let message = format!(
                "turning MIG {mode} waits for a reset{}; reset the GPU or reboot the node",
                gpu.holders
            );
            return Some(failure(MIG_MODE_PENDING, message));
        }
        match scan.health {
            Health { row_remap_failed: true, .. } => {
                Some(failure("EccError", "a bad memory row cannot be replaced; replace the GPU"))
            }
            Health { uncorrected_ecc_errors: 1.., .. } | Health { row_remap_pending: true, .. } => {
                Some(failure(
                    "EccError",
                    format!("it has had uncorrectable memory errors; {REMEDY}"),
                ))
            }
            Health { recovery_needed: true, .. } => {
                Some(failure("ResetNeeded", format!("the driver asks for a recovery; {REMEDY}")))
            }
            _ => gpu.create_broken.map(|(_, error)| {
                let remedy = "see the node's kernel log. It is tried again within a minute";
                failure("CreateFailing", format!("{error}; {remedy}"))
            }),
        }
    }
}
