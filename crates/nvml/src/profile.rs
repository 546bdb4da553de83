//! The shapes that a GPU can be cut into.

use gpu_dra_crds::{Engines, Placement};
use nvml_wrapper_sys::bindings as sys;

use crate::error::{Absent, Result};
use crate::ffi;

/// More than any driver knows, so that instances of a future profile are still seen.
const PROFILE_CONSTANTS: std::ops::Range<u32> = 0..32;

/// A GPU instance profile of one particular GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    /// As nvidia-smi shows it: `1g.10gb+me`.
    pub name: String,
    /// The GPU's own number for the profile. It is not NVML's constant, and differs between models.
    pub id: u32,
    pub compute_slices: u32,
    pub multiprocessors: u32,
    pub memory_bytes: u64,
    pub max_instances: u32,
    pub engines: Engines,
    /// Every position that the profile allows, taken or not.
    pub placements: Vec<Placement>,
}

pub(crate) fn read_all(
    library: &ffi::Library,
    device: ffi::Device,
    gpu_bytes: u64,
) -> Result<Vec<Profile>> {
    let mut profiles = Vec::new();
    for constant in PROFILE_CONSTANTS {
        let Some(raw) = library.profile(device, constant).if_known()? else { continue };
        let memory_bytes = raw.memorySizeMB.saturating_mul(1 << 20);
        let gigabytes = nominal_gigabytes(memory_bytes, gpu_bytes);
        profiles.push(Profile {
            name: format!("{}g.{gigabytes}gb{}", raw.sliceCount, suffix(constant)),
            id: raw.id,
            compute_slices: raw.sliceCount,
            multiprocessors: raw.multiprocessorCount,
            memory_bytes,
            max_instances: raw.instanceCount,
            engines: Engines {
                copy: raw.copyEngineCount,
                decoder: raw.decoderCount,
                encoder: raw.encoderCount,
                jpeg: raw.jpegCount,
                ofa: raw.ofaCount,
            },
            placements: library.placements(device, raw.id)?.into_iter().map(placement).collect(),
        });
    }
    Ok(profiles)
}

pub(crate) fn placement(raw: sys::nvmlGpuInstancePlacement_t) -> Placement {
    Placement { start: raw.start, size: raw.size }
}

/// A profile is named for its share of the GPU in eighths, not for its own size: the H200's `1g.18gb`
/// holds 16 GiB. The driver's own name for it cannot be read on 470, nor with MIG off.
fn nominal_gigabytes(profile_bytes: u64, gpu_bytes: u64) -> u64 {
    let gpu_bytes = gpu_bytes.max(profile_bytes).max(1);
    let eighths = profile_bytes.saturating_mul(8).div_ceil(gpu_bytes);
    (eighths * gpu_bytes.div_ceil(1 << 30) + 4) / 8
}

fn suffix(constant: u32) -> String {
    match constant {
        0..=6 | 9 => String::new(),
        7 | 8 => "+me".into(),
        10..=12 | 17 => "+gfx".into(),
        13 | 14 => "-me".into(),
        15 | 16 => "+me.all".into(),
        // Unknown to this release. It must not pass for the plain profile of its size.
        _ => format!("+profile{constant}"),
    }
}
