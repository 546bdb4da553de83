//! How much of each device is in use.

use std::collections::BTreeMap;

use crate::Gpu;

/// What the hardware does not tell is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub memory_used_bytes: Option<u64>,
    pub memory_total_bytes: Option<u64>,
    /// The share of the last sample period in which a kernel ran.
    pub utilization_percent: Option<u32>,
}

impl Gpu {
    /// For the GPU and each of its MIG devices, by UUID.
    pub fn usage(&self) -> BTreeMap<String, Usage> {
        let library = &self.library;
        let slots = 0..library.mig_device_slots(self.device).unwrap_or(0);
        let mig_devices = slots.filter_map(|slot| library.mig_device(self.device, slot).ok());
        let read = |device| {
            let memory = library.memory_in_use(device).ok();
            let usage = Usage {
                memory_used_bytes: memory.map(|it| it.used),
                memory_total_bytes: memory.map(|it| it.total),
                utilization_percent: library.utilization(device).ok().map(|it| it.gpu),
            };
            Some((library.uuid(device).ok()?, usage))
        };
        mig_devices.chain([self.device]).filter_map(read).collect()
    }
}
