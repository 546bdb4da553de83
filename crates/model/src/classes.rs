//! The classes and extended resources of our devices. Manifests depend on these names.

pub const DRIVER: &str = "gpu.nvidia.com";

/// The DeviceClass of whole GPUs, and the extended resource that it serves.
pub const GPU_CLASS: &str = "gpu.nvidia.com";
pub const GPU_RESOURCE: &str = "nvidia.com/gpu";

/// The DeviceClass of all MIG slices, and what the extended resource of each profile begins with.
pub const MIG_CLASS: &str = "mig.nvidia.com";
pub const MIG_RESOURCE_PREFIX: &str = "nvidia.com/mig-";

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
