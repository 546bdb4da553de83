//! Faults as they happen, and the lasting marks by which a recheck tells that a GPU was repaired.

use std::time::{Duration, Instant};

use nvml_wrapper_sys::bindings as sys;

use crate::error::{Absent, Error, ErrorKind, Result};
use crate::gpu::instance_id;
use crate::{Gpu, ffi};

const XID: u64 = sys::nvmlEventTypeXidCriticalError as u64;
const DOUBLE_BIT_ECC: u64 = sys::nvmlEventTypeDoubleBitEccError as u64;

/// What a GPU that answers says of itself. A mark that it cannot tell is not set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// Since the last reset or driver load.
    pub uncorrected_ecc_errors: u64,
    /// A bad memory row stays in use until the next reset.
    pub row_remap_pending: bool,
    /// A bad memory row could not be replaced. No reset clears this.
    pub row_remap_failed: bool,
    /// The driver asks for a reset, a reboot or a drain. Drivers before 570 never do.
    pub recovery_needed: bool,
    /// The three marks of memory faults prove nothing. NVML hides the error count in MIG mode, and
    /// the rows too while there are instances.
    pub memory_unknown: bool,
    /// The first query that failed.
    pub unanswered: Option<Error>,
}

impl Health {
    /// Whether no mark of a fault shows.
    pub fn is_clean(&self) -> bool {
        Self { memory_unknown: false, unanswered: None, ..*self } == Self::default()
    }

    /// Keeps the marks of an earlier check that this one could not look for.
    pub fn with_marks_of(mut self, earlier: &Self) -> Self {
        if self.memory_unknown {
            self.uncorrected_ecc_errors =
                self.uncorrected_ecc_errors.max(earlier.uncorrected_ecc_errors);
            self.row_remap_pending |= earlier.row_remap_pending;
            self.row_remap_failed |= earlier.row_remap_failed;
        }
        self.recovery_needed |= self.unanswered.is_some() && earlier.recovery_needed;
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    pub kind: EventKind,
    /// `None` when it concerns the whole GPU.
    pub gpu_instance: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    Xid(u64),
    DoubleBitEcc,
}

impl EventKind {
    /// Whether a program caused it, so that the GPU is as healthy as before.
    pub fn is_application_error(self) -> bool {
        // Engine exception, page fault, stopped processing, preemptive cleanup, video decoder, and
        // context-switch timeout.
        matches!(self, Self::Xid(13 | 31 | 43 | 45 | 68 | 109))
    }

    pub fn is_memory_error(self) -> bool {
        // Double-bit error, row remapping and its failure, a high rate of single-bit errors,
        // contained and uncontained errors, and an unrecovered one.
        matches!(self, Self::DoubleBitEcc | Self::Xid(48 | 63 | 64 | 92 | 94 | 95 | 140))
    }
}

/// One GPU's XID and uncorrectable ECC events, from the moment of subscribing.
#[derive(Debug)]
pub struct Events {
    gpu: Gpu,
    set: ffi::EventSet,
}

impl Gpu {
    /// Fails with [`ErrorKind::Lost`] while the GPU is off the bus.
    pub fn health(&self) -> Result<Health> {
        let (library, device) = (&self.library, self.device);
        self.probe()?;
        let mut unanswered = Vec::new();
        let rows = library.row_remapping(device).or_note(&mut unanswered);
        let uncorrected = sys::nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_UNCORRECTED;
        let ecc_errors = library
            .ecc_errors(device, uncorrected, sys::nvmlEccCounterType_enum_NVML_VOLATILE_ECC)
            .or_note(&mut unanswered);
        // A GPU that remaps no rows is judged by its count, unless MIG mode is what hides them.
        let is_counted = || {
            ecc_errors.is_some() && self.mig_mode().is_ok_and(|it| it.is_none_or(|it| !it.current))
        };
        let memory_unknown = !unanswered.is_empty() || (rows.is_none() && !is_counted());
        let recovery_action = library
            .field(device, sys::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)
            .if_known()
            .or_note(&mut unanswered);
        let (row_remap_pending, row_remap_failed) = rows.unwrap_or_default();
        Ok(Health {
            uncorrected_ecc_errors: ecc_errors.unwrap_or(0),
            row_remap_pending,
            row_remap_failed,
            recovery_needed: recovery_action.flatten().is_some_and(|action| action != 0),
            memory_unknown,
            unanswered: unanswered.first().copied(),
        })
    }

    /// Subscribes to the GPU's faults. `None` if it reports none, as in a vGPU guest.
    pub fn events(&self) -> Result<Option<Events>> {
        // One unsupported bit would fail the whole registration.
        let mask = self.library.supported_events(self.device).if_supported()?.unwrap_or(0)
            & (XID | DOUBLE_BIT_ECC);
        if mask == 0 {
            return Ok(None);
        }
        let events = Events { set: self.library.create_event_set()?, gpu: self.clone() };
        let registered = self.library.register_events(self.device, mask, &events.set);
        Ok(registered.if_supported()?.map(|()| events))
    }

    /// A query that has to reach the hardware.
    fn probe(&self) -> Result<()> {
        self.library.memory(self.device).if_supported().map(drop)
    }
}

impl Events {
    /// The next event, or `None` after at most `timeout`. [`ErrorKind::Lost`] means this very GPU.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Event>> {
        let started = Instant::now();
        let timeout_ms = timeout.as_millis().try_into().unwrap_or(u32::MAX);
        match self.gpu.library.wait_for_event(&mut self.set, timeout_ms) {
            Ok(raw) => {
                let kind = match raw.eventType {
                    XID => EventKind::Xid(raw.eventData),
                    DOUBLE_BIT_ECC => EventKind::DoubleBitEcc,
                    _ => return Ok(None),
                };
                Ok(Some(Event { kind, gpu_instance: instance_id(raw.gpuInstanceId) }))
            }
            Err(error) if error.kind == ErrorKind::Timeout => Ok(None),
            // NVML says this at once if any GPU of the node is lost. Sleeping keeps the caller from spinning.
            Err(error) if error.kind == ErrorKind::Lost => {
                self.gpu.probe()?;
                std::thread::sleep(timeout.saturating_sub(started.elapsed()));
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        // Nothing can be done about a set that cannot be freed.
        let _ = self.gpu.library.free_event_set(&mut self.set);
    }
}
