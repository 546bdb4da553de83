//! What the kernel shows of the driver under `/proc`.

use std::fmt::Write;
use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::driver::{CAPS_MAJOR, Driver, GPU_MAJOR, capability_device};
use crate::hardware::Gpu;
use crate::traces::Traces;

/// As after a boot, `nvidia-uvm` is not loaded.
pub fn install(root: &Path, driver: &Driver, gpus: &[Gpu]) -> io::Result<()> {
    for folder in ["proc/driver/nvidia-caps", "proc/bus/pci"] {
        fs::create_dir_all(root.join(folder))?;
    }
    fs::write(root.join("proc/devices"), devices(driver))?;
    // A program that runs inside the root has the real /proc, and reaches the file by this name.
    fs::hard_link(root.join("proc/devices"), Traces::of(root).devices_file())?;
    fs::write(root.join("proc/driver/nvidia-caps/mig-minors"), mig_minors(gpus))?;
    fs::write(root.join("proc/bus/pci/devices"), pci_devices(gpus))
}

/// Shows DCGM's daemon with the GPU's node open, or takes it away.
pub fn show_monitor(proc: &Path, gpu: &Gpu, is_running: bool) -> io::Result<()> {
    let process = proc.join((4000 + gpu.index).to_string());
    if !is_running {
        return fs::remove_dir_all(process);
    }
    fs::create_dir_all(process.join("fd"))?;
    fs::write(process.join("comm"), "nv-hostengine\n")?;
    symlink(format!("/dev/nvidia{}", gpu.minor), process.join("fd/3"))
}

fn devices(driver: &Driver) -> String {
    let main = driver.name_in_proc_devices();
    format!(
        "Character devices:\n  1 mem\n  5 /dev/tty\n{GPU_MAJOR} {main}\n{GPU_MAJOR} nvidia-modeset\n226 drm\n\
         506 nvidia-caps-imex-channels\n{CAPS_MAJOR} nvidia-caps\n508 nvidia-nvlink\n\n\
         Block devices:\n  8 sd\n259 blkext\n"
    )
}

fn pci_devices(gpus: &[Gpu]) -> String {
    let line =
        |gpu: &Gpu| format!("{:02x}00\t10de{:04x}\t0\n", gpu.pci_bus(), gpu.model().pci_device);
    "0000\t80860d57\t0\n".to_owned() + &gpus.iter().map(line).collect::<String>()
}

fn mig_minors(gpus: &[Gpu]) -> String {
    let mut lines = String::from("config 1\nmonitor 2\n");
    for gpu in 0..=gpus.iter().map(|gpu| gpu.minor).max().unwrap_or(0) {
        for instance in 0..15 {
            let _ = writeln!(
                lines,
                "gpu{gpu}/gi{instance}/access {}",
                capability_device(gpu, instance, None).1
            );
            for compute in 0..8 {
                let (_, minor) = capability_device(gpu, instance, Some(compute));
                let _ = writeln!(lines, "gpu{gpu}/gi{instance}/ci{compute}/access {minor}");
            }
        }
    }
    lines
}
