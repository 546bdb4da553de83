//! Checks what a container would get: libraries, device nodes and the hook.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use gpu_dra_agent::{Device, Scan};
use nix::sys::stat::makedev;

use super::report::{Report, Verdict};
use crate::host::{Installation, Nodes};
use crate::options::Options;

const INSTALL: &str = "install that part of the driver, or add its folder to --driver-search-path";

pub fn check_libraries(driver: &Installation, report: &mut Report) {
    let has =
        |name| driver.files.library(name).is_some() || driver.files.programs.contains_key(name);
    let wanted = [
        ("libcuda.so.1", Verdict::Failed, "CUDA"),
        ("libnvidia-ml.so.1", Verdict::Failed, "nvidia-smi in a container"),
        (
            "libnvidia-ptxjitcompiler.so.1",
            Verdict::Warning,
            "a kernel that is compiled at run time",
        ),
        ("nvidia-cuda-mps-control", Verdict::Warning, "MPS"),
        ("nvidia-cuda-mps-server", Verdict::Warning, "MPS"),
    ];
    for (name, verdict, user) in wanted.iter().filter(|it| !has(it.0)) {
        let missing =
            format!("{name} is not under {}, so {user} cannot run", driver.root.on_host.display());
        report.add("libraries", verdict.because(missing).remedy(INSTALL));
    }
    if wanted.iter().all(|it| has(it.0)) {
        let (libraries, programs) = (driver.files.libraries.len(), driver.files.programs.len());
        let found = format!("containers get {libraries} libraries and {programs} programs");
        report.add("libraries", Verdict::Ok.because(found));
    }
}

/// The runtime makes nodes from the numbers that we work out. They are held against those that the
/// driver has made itself.
pub fn check_device_nodes(
    options: &Options,
    driver: &Installation,
    scans: &[Scan],
    report: &mut Report,
) {
    let numbers = Nodes(&options.proc_root);
    let (mut nodes, mut is_right) = (Vec::new(), true);
    let mut add = |finding| {
        is_right = false;
        report.add("device nodes", finding);
    };
    let has = |program| driver.programs.files.contains_key(program);
    match numbers.control() {
        Ok(control) => nodes = control,
        Err(_) if has("nvidia-modprobe") || has("modprobe") => {
            let unloaded = Verdict::Warning.because("nvidia-uvm is not loaded yet");
            add(unloaded.remedy("the agent loads it when it starts"));
        }
        Err(error) => add(Verdict::Failed.because(error)),
    }
    for device in scans.iter().flat_map(devices) {
        numbers
            .of(&device)
            .map_or_else(|error| add(Verdict::Failed.because(error)), |its| nodes.extend(its));
    }
    for node in &nodes {
        let made = fs::metadata(driver.root.here(&node.path))
            .ok()
            .filter(|it| it.file_type().is_char_device());
        if let Some((made, (major, minor))) = made.zip(node.numbers())
            && made.rdev() != makedev(major.into(), minor.into())
        {
            let differs =
                format!("the driver's {} is not device {major}:{minor}", node.path.display());
            add(Verdict::Failed
                .because(differs)
                .remedy("set --proc-root to the host's /proc, or reboot the node"));
        }
    }
    if is_right {
        let listed = "the kernel lists the numbers of all that containers need";
        report.add("device nodes", Verdict::Ok.because(listed));
    }
}

fn devices(scan: &Scan) -> Vec<Device> {
    let parts = scan.instances.iter().flat_map(|instance| {
        instance.compute_instances.iter().map(|it| Device::of(scan, Some(instance), Some(it)))
    });
    parts.chain([Device::of(scan, None, None)]).collect()
}

pub fn check_hook(options: &Options, report: &mut Report) {
    let hooks = options.hooks();
    if let Some(Err(error)) = hooks.named.clone().map(|named| hooks.try_nvidias(named)) {
        let remedy = "correct --cdi-hook, or leave it out";
        report.add("hook", Verdict::Warning.because(error).remedy(remedy));
    }
    let finding = match hooks.nvidias(&options.driver_root()).map_or_else(|| hooks.ours(), Ok) {
        Ok(hook) => Verdict::Ok.because(format!("{} runs on the node", hook.program.display())),
        Err(error) if hooks.has_ours() => Verdict::Failed
            .because(error)
            .remedy("set --hook-root to a folder that programs can run from"),
        Err(_) => Verdict::Unknown
            .because(format!("the agent has not put its hook in {} yet", hooks.folder.display()))
            .remedy("run this again once it has started"),
    };
    report.add("hook", finding);
}
