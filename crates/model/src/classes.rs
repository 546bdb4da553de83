//! The classes and extended resources of our devices. Manifests depend on these names.

pub const DRIVER: &str = "gpu.nvidia.com";

/// The DeviceClass of whole GPUs, and the extended resource that it serves.
pub const GPU_CLASS: &str = "gpu.nvidia.com";
pub const GPU_RESOURCE: &str = "nvidia.com/gpu";

/// The DeviceClass of all MIG slices, and what the extended resource of each profile begins with.
pub const MIG_CLASS: &str = "mig.nvidia.com";
pub const MIG_RESOURCE_PREFIX: &str = "nvidia.com/mig-";

/// A class's selector that leaves the scheduler nothing to pick. The controller passes over it.
pub const LEFT_TO_CONTROLLER: &str = "false // gpu-dra-controller allocates";

/// Who allocates. With `resource.k8s.io/v1`, that is the controller if [`GPU_CLASS`] has the selector
/// [`LEFT_TO_CONTROLLER`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    Controller,
    /// The engine only shows and explains what the scheduler does.
    #[default]
    Scheduler,
}

/// What NVIDIA's device plugin adds to the name of a resource that has replicas.
pub const SHARED_SUFFIX: &str = ".shared";

/// Whether NVIDIA's device plugin could offer a resource of this name.
pub fn is_gpu_resource(name: &str) -> bool {
    name.trim_end_matches(SHARED_SUFFIX) == GPU_RESOURCE || name.starts_with(MIG_RESOURCE_PREFIX)
}

/// The extended resource of a MIG profile, such as `nvidia.com/mig-1g.10gb.me`.
pub fn resource_name(profile: &str) -> String {
    format!("{MIG_RESOURCE_PREFIX}{}", profile.replace('+', "."))
}

/// The DeviceClass of a MIG profile, such as `1g.10gb.me.mig.nvidia.com`.
pub fn class_name(profile: &str) -> String {
    format!("{}.{MIG_CLASS}", profile.replace('+', "."))
}

/// The profile that a class's or a resource's name stands for.
pub fn profile_named(written: &str) -> String {
    written.replacen("gb.", "gb+", 1)
}

/// The selector of a profile's class.
pub fn profile_selector(profile: &str) -> String {
    let attributes = format!("device.attributes['{DRIVER}']");
    format!(
        "device.driver == '{DRIVER}' && {attributes}.type == 'mig' && {attributes}.profile == {profile:?}"
    )
}
