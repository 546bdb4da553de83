//! One physical GPU: its identity and what runs on it.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use nvml_wrapper_sys::bindings as sys;

use crate::error::{Absent, Error, Result};
use crate::{Profile, ffi, profile};

/// An open GPU. It keeps its handle and, once read, its profiles.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub(crate) library: Arc<ffi::Library>,
    pub(crate) device: ffi::Device,
    profiles: OnceLock<Vec<Profile>>,
    info: GpuInfo,
}

/// What does not change while a GPU is open.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuInfo {
    pub index: u32,
    /// The N of `/dev/nvidiaN` and of `gpuN` in `mig-minors`. It is not the index.
    pub minor: u32,
    pub uuid: String,
    pub product_name: String,
    pub brand: String,
    pub architecture: String,
    /// Such as `8.0`.
    pub cuda_compute_capability: String,
    /// Zero for a GPU that shares the system's memory.
    pub memory_bytes: u64,
    /// As NVML writes it: `00000000:3B:00.0`.
    pub pci_bus_id: String,
    /// The device id in the upper half, the vendor id in the lower.
    pub pci_device_id: u32,
    /// The same for the board.
    pub pci_subsystem_id: u32,
    /// A vGPU guest can neither change MIG mode nor create or destroy GPU instances.
    pub vgpu_guest: bool,
    pub numa_node: Option<u32>,
    /// The PCI bus ids of the GPUs and switches at the far ends of its active NVLinks.
    pub nvlink_peers: Vec<String>,
    /// The failed queries for values that only describe the GPU. Those values are empty or unknown.
    pub unanswered: Vec<Error>,
}

/// A process that has the GPU open for compute or graphics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process {
    pub pid: u32,
    /// `None` outside MIG mode.
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
}

impl Gpu {
    pub(crate) fn open(library: Arc<ffi::Library>, index: u32) -> Result<Self> {
        let device = library.device(index)?;
        let info = read_info(&library, device, index)?;
        Ok(Self { library, device, profiles: OnceLock::new(), info })
    }

    /// As it was read when the GPU was opened.
    pub fn info(&self) -> &GpuInfo {
        &self.info
    }

    /// The same, but asked for again if a query had failed.
    pub fn fullest_info(&self) -> Result<GpuInfo> {
        if self.info.unanswered.is_empty() {
            return Ok(self.info.clone());
        }
        read_info(&self.library, self.device, self.info.index)
    }

    /// The GPU's profiles, read once. There are none without MIG, nor with MIG off before driver 550.
    pub fn profiles(&self) -> Result<&[Profile]> {
        if let Some(profiles) = self.profiles.get() {
            return Ok(profiles);
        }
        let profiles = profile::read_all(&self.library, self.device, self.info.memory_bytes)?;
        // Finding none is not remembered, because MIG may be turned on later.
        Ok(if profiles.is_empty() { &[] } else { self.profiles.get_or_init(|| profiles) })
    }

    /// The processes on the GPU and on all its instances, ordered by pid.
    ///
    /// An empty list does not prove that an instance can be destroyed: see [`crate::ErrorKind::InUse`].
    pub fn processes(&self) -> Result<Vec<Process>> {
        let compute = self.library.compute_processes(self.device)?;
        let graphics =
            self.library.graphics_processes(self.device).if_supported()?.unwrap_or_default();
        let process = |found: &sys::nvmlProcessInfo_t| Process {
            pid: found.pid,
            gpu_instance: instance_id(found.gpuInstanceId),
            compute_instance: instance_id(found.computeInstanceId),
        };
        let mut processes: Vec<_> = compute.iter().chain(&graphics).map(process).collect();
        processes.sort();
        processes.dedup();
        Ok(processes)
    }
}

/// Allocation needs the UUID, the minor number for the device node, and the memory, after which
/// profiles are named. The rest only describes the GPU.
fn read_info(library: &ffi::Library, device: ffi::Device, index: u32) -> Result<GpuInfo> {
    let memory_bytes = library.memory(device).if_supported()?.map_or(0, |memory| memory.total);
    let mut unanswered = Vec::new();
    let pci = library.pci(device).or_note(&mut unanswered);
    let capability = library.compute_capability(device).or_note(&mut unanswered);
    let name = library.name(device).or_note(&mut unanswered);
    Ok(GpuInfo {
        index,
        minor: library.minor(device)?,
        uuid: library.uuid(device)?,
        // Profiles are published by product, so models without a name must still differ.
        product_name: name.unwrap_or_else(|| format!("Unknown {}MiB", memory_bytes >> 20)),
        brand: brand_name(library.brand(device).or_note(&mut unanswered)).into(),
        architecture: architecture_name(library.architecture(device).or_note(&mut unanswered))
            .into(),
        cuda_compute_capability: capability
            .map(|(major, minor)| format!("{major}.{minor}"))
            .unwrap_or_default(),
        memory_bytes,
        pci_bus_id: pci.map(|pci| ffi::text(&pci.busId)).unwrap_or_default(),
        pci_device_id: pci.map_or(0, |pci| pci.pciDeviceId),
        pci_subsystem_id: pci.map_or(0, |pci| pci.pciSubSystemId),
        vgpu_guest: library.virtualization(device).or_note(&mut unanswered)
            == Some(sys::nvmlGpuVirtualizationMode_NVML_GPU_VIRTUALIZATION_MODE_VGPU),
        numa_node: numa_node(library, device),
        nvlink_peers: nvlink_peers(library, device),
        unanswered,
    })
}

/// `nvmlDeviceGetNumaNodeId` would not do: it answers only where the GPU is a NUMA node itself.
fn numa_node(library: &ffi::Library, device: ffi::Device) -> Option<u32> {
    let nodes = library.memory_affinity(device).ok()?;
    nodes.is_power_of_two().then(|| nodes.trailing_zeros())
}

/// Nearness is only a preference, so a link that does not answer is left out.
fn nvlink_peers(library: &ffi::Library, device: ffi::Device) -> Vec<String> {
    let peers: BTreeSet<_> = (0..sys::NVML_NVLINK_MAX_LINKS)
        .filter(|&link| library.nvlink_state(device, link).is_ok_and(|active| active != 0))
        .filter_map(|link| library.nvlink_far_end(device, link).ok())
        .map(|pci| ffi::text(&pci.busId))
        .collect();
    peers.into_iter().collect()
}

/// NVML writes all ones where it means the whole GPU.
pub(crate) fn instance_id(raw: u32) -> Option<u32> {
    (raw != u32::MAX).then_some(raw)
}

/// Spelled as selectors written for NVIDIA's driver expect.
fn architecture_name(id: Option<u32>) -> &'static str {
    match id {
        Some(2) => "Kepler",
        Some(3) => "Maxwell",
        Some(4) => "Pascal",
        Some(5) => "Volta",
        Some(6) => "Turing",
        Some(7) => "Ampere",
        Some(8) => "Ada",
        Some(9) => "Hopper",
        Some(10) => "Blackwell",
        Some(13) => "Rubin",
        _ => "Unknown",
    }
}

fn brand_name(id: Option<u32>) -> &'static str {
    const NAMES: [&str; 17] = [
        "Unknown",
        "Quadro",
        "Tesla",
        "NVS",
        "Grid",
        "GeForce",
        "Titan",
        "NvidiaVApps",
        "NvidiaVPC",
        "NvidiaVCS",
        "NvidiaVWS",
        "NvidiaCloudGaming",
        "QuadroRTX",
        "NvidiaRTX",
        "Nvidia",
        "GeForceRTX",
        "TitanRTX",
    ];
    id.and_then(|id| NAMES.get(id as usize)).unwrap_or(&NAMES[0])
}
