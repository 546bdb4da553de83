//! The files that NVIDIA's driver would install.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use crate::driver::{Driver, GPU_MAJOR};
use crate::hardware::Gpu;
use crate::traces::UVM_MAJOR;

const DRIVER_TOOLS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/driver-tools"));

/// Everything but NVML itself.
pub fn install(
    root: &Path,
    libraries: &Path,
    programs: &Path,
    driver: &Driver,
    hardware_file: &Path,
    gpus: &[Gpu],
) -> Result<()> {
    let firmware = root.join("lib/firmware/nvidia").join(&driver.version);
    for folder in [libraries, programs, &firmware, &root.join("dev")] {
        fs::create_dir_all(folder)?;
    }
    // Whoever mounts the driver's libraries into a container thereby lets nvidia-smi see the hardware.
    fs::hard_link(hardware_file, link_library(libraries, "libcuda", driver)?)?;
    fs::write(link_library(libraries, "libnvidia-ptxjitcompiler", driver)?, "")?;
    // Its name does not carry the driver's version.
    fs::write(libraries.join("libnvidia-nvvm70.so.4"), "")?;
    fs::write(firmware.join("gsp_ga10x.bin"), "")?;

    let smi = programs.join("nvidia-smi");
    fs::write(&smi, DRIVER_TOOLS)?;
    fs::set_permissions(&smi, fs::Permissions::from_mode(0o755))?;
    for name in
        ["nvidia-cdi-hook", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server", "nvidia-modprobe"]
    {
        fs::hard_link(&smi, programs.join(name))?;
    }

    crate::proc::install(root, driver, gpus)?;
    make_device_nodes(&root.join("dev"), gpus)
}

/// A copy, not a link: the loader shares one instance among all paths to an inode.
pub fn install_nvml(libraries: &Path, driver: &Driver) -> Result<()> {
    let mut library = fs::read(built_library()?)?;
    for function in driver.missing_functions() {
        // Misspelling its name in the symbol table takes a function away as an old driver would.
        let name = format!("\0{function}\0").into_bytes();
        let at = library.windows(name.len()).position(|window| window == name);
        library[at.with_context(|| format!("{function} is not exported"))? + 1] = b'_';
    }
    // Renamed into place, because an agent may be waiting to load it.
    let unfinished = libraries.join(".installing");
    fs::write(&unfinished, library)?;
    Ok(fs::rename(unfinished, link_library(libraries, "libnvidia-ml", driver)?)?)
}

pub fn remove_nvml(libraries: &Path, driver: &Driver) -> Result<()> {
    fs::remove_file(libraries.join("libnvidia-ml.so.1"))?;
    Ok(fs::remove_file(libraries.join(format!("libnvidia-ml.so.{}", driver.version)))?)
}

/// Makes the `.so.1` link, and returns the versioned path that it points to.
fn link_library(libraries: &Path, name: &str, driver: &Driver) -> Result<PathBuf> {
    let versioned = format!("{name}.so.{}", driver.version);
    symlink(&versioned, libraries.join(format!("{name}.so.1")))?;
    Ok(libraries.join(versioned))
}

/// Cargo builds the shared library along with the Rust one, so it lies near whatever links this crate.
fn built_library() -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    ["deps/libnvml_sim.so", "libnvml_sim.so"]
        .into_iter()
        .map(|name| program.with_file_name(name))
        .find(|path| path.is_file())
        .with_context(|| {
            format!(
                "no libnvml_sim.so beside {}; run it from cargo's target folder",
                program.display()
            )
        })
}

/// As on a real host, a new instance's capability nodes do not exist. Without root, empty files stand in.
fn make_device_nodes(dev: &Path, gpus: &[Gpu]) -> Result<()> {
    let shared = [
        ("nvidiactl", GPU_MAJOR, 255),
        ("nvidia-modeset", GPU_MAJOR, 254),
        ("nvidia-uvm", UVM_MAJOR, 0),
        ("nvidia-uvm-tools", UVM_MAJOR, 1),
    ];
    let shared = shared.map(|(name, major, minor)| (name.to_owned(), major, minor));
    for (name, major, minor) in
        gpus.iter().map(|gpu| (format!("nvidia{}", gpu.minor), GPU_MAJOR, gpu.minor)).chain(shared)
    {
        let path = dev.join(name);
        if mknod(
            &path,
            SFlag::S_IFCHR,
            Mode::from_bits_truncate(0o666),
            makedev(major.into(), minor.into()),
        )
        .is_err()
        {
            fs::write(path, "")?;
        }
    }
    Ok(())
}
