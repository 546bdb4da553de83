//! Names that manifests depend on. They are those of NVIDIA's current driver and device plugin.

use sha2::{Digest, Sha256};

pub use gpu_dra_model::classes::*;

/// On an allocated device that no other claim should get after this one. Its value is the reason.
pub const UNAVAILABLE_TAINT: &str = "gpu.nvidia.com/unavailable";

/// The API's limit on the name of a pool.
const LONGEST_POOL: usize = 253;
/// How much of a long node name is kept beside its digest. The admission policies know it too.
pub(crate) const NODE_STEM: usize = 200;

/// The pool of a node's devices. The scheduler mixes up the counters of pools that have the same
/// name, whatever their drivers, and most drivers name theirs after the node.
pub fn pool_name(node: &str) -> String {
    let plain = format!("{DRIVER}/{node}");
    if plain.len() <= LONGEST_POOL {
        return plain;
    }
    format!("{DRIVER}/long/{}{}", &node[..node.floor_char_boundary(NODE_STEM)], digest(node))
}

/// Whether this is the node's pool, under its present name or under the node's own, which is its
/// former one.
pub fn is_pool_of(node: &str, pool: &str) -> bool {
    pool == node || pool == pool_name(node)
}

pub(crate) fn digest(node: &str) -> String {
    Sha256::digest(node).iter().map(|byte| format!("{byte:02x}")).take(16).collect()
}

/// The device of the GPU with this number.
pub fn gpu_device(number: u32) -> String {
    format!("gpu-{number}")
}

/// The device of the GPU that this device is, or is a slice of.
pub fn gpu_of(device: &str) -> &str {
    device.split_once("-mig-").map_or(device, |(gpu, _)| gpu)
}

pub(crate) fn slice_device(gpu: &str, profile: &str, id: Option<u32>, start: u32) -> String {
    let profile = profile.replace('.', "").replace('+', "-");
    let id = id.map(|id| format!("{id}-")).unwrap_or_default();
    format!("{gpu}-mig-{profile}-{id}{start}")
}
