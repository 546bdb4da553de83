//! What an API server keeps of a ResourceSlice. Its version does not tell, since the features are
//! behind gates, so it is shown one.

use k8s_openapi::api::resource::v1::ResourceSlice;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abilities {
    pub counters: Counters,
    pub taints: bool,
}

/// Where counter sets go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counters {
    /// Partitionable devices are switched off.
    Nowhere,
    /// Kubernetes 1.34.
    WithDevices,
    /// Kubernetes 1.35 and later.
    Apart,
}

impl Abilities {
    /// Judges the probe that the server would have stored.
    pub fn of(stored: &ResourceSlice) -> Self {
        let device = stored.spec.devices.iter().flatten().next();
        let consumes = device.is_some_and(|it| it.consumes_counters.is_some());
        let counters = match (consumes, &stored.spec.shared_counters) {
            (false, _) => Counters::Nowhere,
            (true, Some(_)) => Counters::WithDevices,
            (true, None) => Counters::Apart,
        };
        Self { counters, taints: device.is_some_and(|it| it.taints.is_some()) }
    }
}
