//! NVIDIA's real libraries and programs, as Debian packages them. Tests unpack them, and nothing
//! installs or ships them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use nix::unistd::geteuid;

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

    /// Like [`Self::fetch`], for a test that runs them outside a node. As root they make device
    /// nodes, so the calling thread and its children get a `/dev` of their own.
    pub fn fetch_to_run_here(branch: u32) -> Result<Self> {
        let driver = Self::fetch(branch)?;
        if geteuid().is_root() {
            unshare(CloneFlags::CLONE_NEWNS)
                .map_err(|error| Unavailable(format!("cannot hide /dev from them ({error})")))?;
            let none = None::<&str>;
            mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
            mount(Some("tmpfs"), "/dev", Some("tmpfs"), MsFlags::empty(), none)?;
            for (path, minor) in [("/dev/null", 3), ("/dev/zero", 5), ("/dev/urandom", 9)] {
                mknod(path, SFlag::S_IFCHR, Mode::empty(), makedev(1, minor))?;
                fs::set_permissions(path, Permissions::from_mode(0o666))?;
            }
            fs::create_dir("/dev/shm")?;
        }
        Ok(driver)
    }

    /// The text of `nvml.h`.
    pub fn header() -> Result<String> {
        let root = unpack("nvml-header-12.4", "trixie non-free", &["libnvidia-ml-dev"])?;
        Ok(String::from_utf8_lossy(&fs::read(root.join("usr/include/nvml.h"))?).into_owned())
    }
}

fn unpack(name: &str, section: &str, packages: &[&str]) -> Result<PathBuf> {
    let mirror = debian::mirror()
        .ok_or_else(|| Unavailable("NVIDIA's programs are fetched on Debian 12 or later".into()))?;
    cache::provide(&Sources::from_environment()?.cache, name, |dir| {
        debian::unpack(&mirror, section, packages, dir)
    })
}
