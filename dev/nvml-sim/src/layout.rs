//! Where real installations keep the driver's files, beyond the two main folders.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

/// None of them has NVIDIA's container toolkit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The root of the driver's container: an Ubuntu, with the only device nodes of the node.
    GpuOperator,
    /// Debian's packages, which reach the usual folders through `/etc/alternatives`.
    Debian,
    RedHat,
}

fn multiarch() -> String {
    format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH)
}

impl Layout {
    pub(crate) fn library_dir(self) -> String {
        match self {
            Self::GpuOperator => multiarch(),
            Self::Debian => multiarch() + "/nvidia/current",
            Self::RedHat => "usr/lib64".into(),
        }
    }

    /// Rearranges a root whose programs are all in `usr/bin`.
    pub(crate) fn arrange(self, root: &Path) -> Result<()> {
        let relocate = |from: &str, to: &str| {
            fs::create_dir_all(root.join(to).with_file_name(""))?;
            fs::rename(root.join(from), root.join(to))
        };
        fs::remove_file(root.join("usr/bin/nvidia-cdi-hook"))?;
        relocate("lib/firmware", "usr/lib/firmware")?;
        fs::remove_dir(root.join("lib"))?;
        symlink("usr/lib", root.join("lib"))?;
        symlink("usr/bin", root.join("bin"))?;
        match self {
            Self::GpuOperator => {
                for folder in ["tmp", "dev/shm"] {
                    fs::create_dir(root.join(folder))?;
                }
                fs::write(root.join("usr/bin/sh"), "")?;
                let null = root.join("dev/null");
                // Without root, nothing can enter this root and look for it.
                let _ = mknod(&null, SFlag::S_IFCHR, Mode::S_IRUSR | Mode::S_IWUSR, makedev(1, 3));
            }
            Self::Debian => {
                relocate("usr/bin/nvidia-cuda-mps-server", "usr/sbin/nvidia-cuda-mps-server")?;
                relocate("usr/bin/nvidia-smi", "usr/lib/nvidia/current/nvidia-smi")?;
                Self::choose_alternatives(root)?;
            }
            Self::RedHat => {}
        }
        Ok(())
    }

    /// Makes the links that Debian's `nvidia-alternative` makes when it is installed.
    pub fn choose_alternatives(root: &Path) -> Result<()> {
        fs::create_dir_all(root.join("etc/alternatives"))?;
        let library = |name| (name, multiarch(), Self::Debian.library_dir());
        for (name, usual, actual) in [
            library("libcuda.so.1"),
            library("libnvidia-ml.so.1"),
            ("nvidia-smi", "usr/bin".into(), "usr/lib/nvidia/current".into()),
        ] {
            let alternative = format!("etc/alternatives/nvidia--{name}");
            symlink(format!("/{actual}/{name}"), root.join(&alternative))?;
            symlink(format!("/{alternative}"), root.join(usual).join(name))?;
        }
        Ok(())
    }
}
