//! NVIDIA's real libraries and programs, as Debian packages them. Tests unpack them, and nothing
//! installs or ships them.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Sources, cache, debian};
use crate::Unavailable;

const COMPUTE: [&str; 4] = ["libnvidia-ml1", "libcuda1", "nvidia-smi", "nvidia-cuda-mps"];

/// The unpacked packages of one driver.
#[derive(Clone, Debug)]
pub struct NvidiaDriver {
    pub root: PathBuf,
    /// The folder of its libraries.
    pub libraries: PathBuf,
}

impl NvidiaDriver {
    /// The branches that come with libcuda, nvidia-smi and MPS. Of 470 there is only NVML.
    pub const BRANCHES: [u32; 2] = [535, 550];

    pub fn fetch(branch: u32) -> Result<Self> {
        if Path::new("/proc/driver/nvidia").exists() {
            let cause = "NVIDIA's programs would reach this machine's own GPUs";
            return Err(Unavailable(cause.into()).into());
        }
        let (section, packages, folder) = match branch {
            470 => ("bookworm non-free", &["libnvidia-tesla-470-ml1"][..], "tesla-470"),
            535 => ("bookworm non-free", &COMPUTE[..], "current"),
            550 => ("trixie non-free", &COMPUTE[..], "current"),
            _ => anyhow::bail!("Debian has no driver {branch}"),
        };
        let root = unpack(&format!("nvidia-{branch}"), section, packages)?;
        let libraries = format!("usr/lib/{}-linux-gnu/nvidia/{folder}", std::env::consts::ARCH);
        Ok(Self { libraries: root.join(libraries), root })
    }

    /// The text of `nvml.h`.
    pub fn header() -> Result<String> {
        let root = unpack("nvml-header-12.4", "trixie non-free", &["libnvidia-ml-dev"])?;
        Ok(String::from_utf8_lossy(&std::fs::read(root.join("usr/include/nvml.h"))?).into_owned())
    }
}

fn unpack(name: &str, section: &str, packages: &[&str]) -> Result<PathBuf> {
    let mirror = debian::mirror()
        .ok_or_else(|| Unavailable("NVIDIA's programs are fetched on Debian 12 or later".into()))?;
    cache::provide(&Sources::from_environment()?.cache, name, |dir| {
        debian::unpack(&mirror, section, packages, dir)
    })
}
