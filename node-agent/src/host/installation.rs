//! Loads the NVIDIA driver's NVML, or says what is wrong with the installation.

use std::fs;
use std::path::{Path, PathBuf};

use gpu_dra_agent::{Driver, NodeReason};
use gpu_dra_crds::Failure;
use gpu_dra_nvml::{ErrorKind, LoadError, Nvml};
use gpu_dra_sharing::Programs;

use super::DriverRoot;
use super::driver_files::DriverFiles;

const NVML: &str = "libnvidia-ml.so.1";
const NVIDIA_PCI_VENDOR: &str = "10de";

/// A loaded driver.
#[derive(Debug)]
pub struct Installation {
    pub root: DriverRoot,
    pub nvml: Nvml,
    /// The file that `nvml` came from, as this process sees it.
    pub nvml_file: PathBuf,
    pub driver: Driver,
    pub files: DriverFiles,
    pub programs: Programs,
}

impl Installation {
    pub fn load(root: &DriverRoot, proc_root: &Path) -> Result<Self, Failure> {
        let nvml_file = root.nvml_library.clone().map_or_else(|| find_nvml(root), Ok)?;
        let nvml = Nvml::load(&nvml_file).map_err(|error| explain(&error, proc_root))?;
        let gpu_count = nvml.gpu_count().map_err(|cause| {
            explain(&LoadError::Init { path: nvml_file.clone(), cause }, proc_root)
        })?;
        if gpu_count == 0 {
            let message = "the NVIDIA driver sees no GPU; check `lspci` and the node's kernel log";
            return Err(NodeReason::NoDevices.because(message));
        }
        // NVML starts only if the version in its file's name is the kernel module's.
        let by_name = || Some(nvml_file.to_str()?.rsplit_once(".so.")?.1.to_owned());
        let version = nvml.driver_version().ok().or_else(by_name).unwrap_or_default();
        let cuda_version = nvml.cuda_driver_version().unwrap_or_default();
        let files = DriverFiles::find(root, &nvml_file, &version);
        Ok(Self {
            driver: Driver { version, cuda_version, gpu_count },
            programs: files.programs_on_node(root),
            root: root.clone(),
            files,
            nvml,
            nvml_file,
        })
    }
}

fn find_nvml(root: &DriverRoot) -> Result<PathBuf, Failure> {
    let folders = root.library_folders();
    let found = folders.iter().find_map(|folder| root.file(&folder.join(NVML)));
    found.map(|path| root.here(&path)).ok_or_else(|| {
        let tried: Vec<_> = folders.iter().map(|it| root.here(it).display().to_string()).collect();
        let message = format!(
            "{NVML} is not under the driver root {}; tried {}. Install the NVIDIA driver, set \
             --driver-root to where it is installed, or add its folder to --driver-search-path",
            root.on_host.display(),
            tried.join(", ")
        );
        NodeReason::LibraryNotFound.because(message)
    })
}

fn explain(error: &LoadError, proc_root: &Path) -> Failure {
    let reason = match error {
        LoadError::NotFound { .. } => NodeReason::LibraryNotFound,
        LoadError::Init { cause, .. } => match cause.kind {
            ErrorKind::DriverNotLoaded => NodeReason::DriverNotLoaded,
            ErrorKind::VersionMismatch => NodeReason::DriverMismatch,
            ErrorKind::NoPermission => NodeReason::NoPermission,
            _ => NodeReason::NvmlFailed,
        },
        _ => NodeReason::LibraryUnloadable,
    };
    let mut message = error.to_string();
    if reason == NodeReason::DriverNotLoaded && has_nvidia_device(proc_root) == Some(false) {
        message += ". The node's PCI bus has no NVIDIA device, so first give it a GPU, or keep the agent off it";
    }
    reason.because(message)
}

fn has_nvidia_device(proc_root: &Path) -> Option<bool> {
    let table = fs::read_to_string(proc_root.join("bus/pci/devices")).ok()?;
    let mut ids = table.lines().filter_map(|line| line.split_whitespace().nth(1));
    Some(ids.any(|id| id.starts_with(NVIDIA_PCI_VENDOR)))
}
