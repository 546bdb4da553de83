//! Event sets. They belong to the process, so they live in memory.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nvml_wrapper_sys::bindings as sys;

use super::device::physical;
use super::types::{Handle, Pointer, Subject};
use crate::code::{Answer, Code};
use crate::faults::POLL;
use crate::hardware::{DOUBLE_BIT_ECC_EVENT, SINGLE_BIT_ECC_EVENT, XID_EVENT};
use crate::state::State;

const SUPPORTED: u64 = XID_EVENT | DOUBLE_BIT_ECC_EVENT | SINGLE_BIT_ECC_EVENT;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
struct Set(usize);

impl Subject for Set {}

struct Subscription {
    device: Handle,
    mask: u64,
    /// Events up to this serial came before the subscription, or were delivered.
    seen: u32,
}

fn sets() -> MutexGuard<'static, BTreeMap<Set, Vec<Subscription>>> {
    static SETS: Mutex<BTreeMap<Set, Vec<Subscription>>> = Mutex::new(BTreeMap::new());
    SETS.lock().unwrap_or_else(PoisonError::into_inner)
}

exports! {
    fn nvmlEventSetCreate(_, created: Pointer<Set>) {
        let mut sets = sets();
        let set = Set(sets.keys().next_back().map_or(1, |last| last.0 + 1));
        created.put(set)?;
        sets.insert(set, Vec::new());
        Ok(())
    }

    fn nvmlEventSetFree(_, set: Set) {
        Code::INVALID_ARGUMENT.unless(sets().remove(&set).is_some())
    }

    fn nvmlDeviceGetSupportedEventTypes(sim, device: Handle, mask: Pointer<u64>) {
        physical(&sim, device)?;
        mask.put(SUPPORTED)
    }

    fn nvmlDeviceRegisterEvents(sim, device: Handle, mask: u64, set: Set) {
        let seen = physical(&sim, device)?.serial;
        Code::NOT_SUPPORTED.unless(mask & !SUPPORTED == 0)?;
        sets().get_mut(&set).ok_or(Code::INVALID_ARGUMENT)?.push(Subscription { device, mask, seen });
        Ok(())
    }

    fn nvmlEventSetWait_v2(sim, set: Set, data: Pointer<sys::nvmlEventData_t>, timeout_ms: u32) {
        let deadline = Instant::now() + Duration::from_millis(timeout_ms.into());
        loop {
            if let Some(event) = next_event(&sim, set)? {
                return data.put(event);
            }
            // Any lost GPU ends the wait, not only one of this set.
            for index in 0..sim.node()?.gpu_count {
                Code::GPU_IS_LOST.unless(!sim.gpu(index)?.lost)?;
            }
            std::thread::sleep(deadline.checked_duration_since(Instant::now()).ok_or(Code::TIMEOUT)?.min(POLL));
        }
    }
}

/// Whether this process has an event set open on the GPU.
pub fn is_subscribed(device: Handle) -> bool {
    sets().values().flatten().any(|it| it.device.raw::<()>() == device.raw())
}

fn next_event(sim: &State, set: Set) -> Answer<Option<sys::nvmlEventData_t>> {
    for subscription in sets().get_mut(&set).ok_or(Code::INVALID_ARGUMENT)? {
        let gpu = sim.gpu(subscription.device.index())?;
        let next = gpu
            .events
            .iter()
            .find(|event| event.serial > subscription.seen && event.kind & subscription.mask != 0);
        // A reset ends the subscription without a word.
        if let Some(event) = next.filter(|_| subscription.device.is_current(&gpu)) {
            subscription.seen = event.serial;
            return Ok(Some(sys::nvmlEventData_t {
                device: subscription.device.raw(),
                eventType: event.kind,
                eventData: event.data,
                gpuInstanceId: event.instance.unwrap_or(u32::MAX),
                computeInstanceId: event.instance.map_or(u32::MAX, |_| 0),
            }));
        }
    }
    Ok(None)
}
