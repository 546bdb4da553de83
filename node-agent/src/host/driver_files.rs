//! Which of the driver's files containers get. The choice is that of NVIDIA's container toolkit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use gpu_dra_sharing::Programs;

use super::DriverRoot;

const CONTAINER_PROGRAMS: [&str; 7] = [
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
];
const MODULE_LOADERS: [&str; 2] = ["nvidia-modprobe", "modprobe"];
/// The driver's libraries carry its version in their name, except these.
const OTHER_LIBRARIES: [&str; 3] =
    ["libnvidia-nvvm70", "libnvidia-egl-gbm", "libnvidia-egl-wayland"];
/// Names that programs load a library by, and that not every installation has.
const EXPECTED_NAMES: [(&str, &str); 7] = [
    ("libcuda", "libcuda.so"),
    ("libcuda", "libcuda.so.1"),
    ("libnvidia-ml", "libnvidia-ml.so.1"),
    ("libGLX_nvidia", "libGLX_indirect.so.0"),
    ("libnvidia-opticalflow", "libnvidia-opticalflow.so"),
    ("libnvidia-vulkan-producer", "libnvidia-vulkan-producer.so"),
    ("libglxserver_nvidia", "libglxserver_nvidia.so"),
];
const DATA_FOLDERS: [&str; 4] = ["/etc", "/usr/local/share", "/usr/share", "/"];
/// Each with the folder in which a container's programs look for it.
const DATA_FILES: [(&str, &str); 11] = [
    ("glvnd/egl_vendor.d/10_nvidia.json", "/usr/share"),
    ("egl/egl_external_platform.d/10_nvidia_wayland.json", "/usr/share"),
    ("egl/egl_external_platform.d/15_nvidia_gbm.json", "/usr/share"),
    ("nvidia/nvoptix.bin", "/usr/share"),
    ("X11/xorg.conf.d/10-nvidia.conf", "/usr/share"),
    ("X11/xorg.conf.d/nvidia-drm-outputclass.conf", "/usr/share"),
    ("vulkan/icd.d/nvidia_icd.json", "/etc"),
    ("vulkan/icd.d/nvidia_icd.x86_64.json", "/etc"),
    ("vulkan/icd.d/nvidia_icd.aarch64.json", "/etc"),
    ("vulkan/icd.d/nvidia_layers.json", "/etc"),
    ("vulkan/implicit_layer.d/nvidia_layers.json", "/etc"),
];
/// Where, under a folder of libraries, those of VDPAU and of the X server are.
const PLUGIN_FOLDERS: [&str; 4] =
    ["vdpau", "nvidia/xorg", "xorg/modules/drivers", "xorg/modules/extensions"];
const X_DRIVER: &str = "nvidia_drv.so";
const FIRMWARE_FOLDERS: [&str; 2] = ["/lib/firmware/updates/nvidia", "/lib/firmware/nvidia"];

/// Paths are in the driver root.
#[derive(Debug)]
pub struct DriverFiles {
    /// Each library, with the other names that programs load it by.
    pub libraries: BTreeMap<PathBuf, BTreeSet<String>>,
    /// By name.
    pub programs: BTreeMap<&'static str, PathBuf>,
    /// Firmware and configuration, by their path in a container.
    pub data: BTreeMap<PathBuf, PathBuf>,
}

impl DriverFiles {
    pub fn find(root: &DriverRoot, nvml_file: &Path, version: &str) -> Self {
        let firmware = FIRMWARE_FOLDERS.iter().flat_map(|folder| {
            let folder = Path::new(folder).join(version);
            root.files_in(&folder).map(move |(name, file)| (folder.join(name), file))
        });
        let configuration = DATA_FILES.iter().filter_map(|(name, in_container)| {
            let file = DATA_FOLDERS.iter().find_map(|it| root.file(&Path::new(it).join(name)))?;
            Some((Path::new(in_container).join(name), file))
        });
        Self {
            libraries: libraries(root, nvml_file, version),
            programs: programs(root, &CONTAINER_PROGRAMS).collect(),
            data: firmware.chain(configuration).collect(),
        }
    }

    /// Each name of each library, with its file.
    pub fn library_names(&self) -> impl Iterator<Item = (&str, &Path)> {
        self.libraries.iter().flat_map(|(file, aliases)| {
            let own_name = file.file_name().and_then(|name| name.to_str());
            let names = own_name.into_iter().chain(aliases.iter().map(String::as_str));
            names.map(|name| (name, &**file))
        })
    }

    pub fn library(&self, name: &str) -> Option<&Path> {
        self.library_names().find(|it| it.0 == name).map(|it| it.1)
    }

    pub(super) fn programs_on_node(&self, root: &DriverRoot) -> Programs {
        let is_container = root.is_container();
        let as_seen = |file: &Path| if is_container { file.into() } else { root.on_host(file) };
        let files = self.programs.clone().into_iter().chain(programs(root, &MODULE_LOADERS));
        let libraries = self.library_names().map(|(name, file)| (name.into(), as_seen(file)));
        Programs {
            root: is_container.then(|| root.on_host.clone()),
            files: files.map(|(name, file)| (name, as_seen(&file))).collect(),
            libraries: libraries.collect(),
        }
    }
}

fn programs(
    root: &DriverRoot,
    names: &[&'static str],
) -> impl Iterator<Item = (&'static str, PathBuf)> {
    names.iter().filter_map(|&name| Some((name, root.find_program(name)?)))
}

fn libraries(
    root: &DriverRoot,
    nvml_file: &Path,
    version: &str,
) -> BTreeMap<PathBuf, BTreeSet<String>> {
    let beside_nvml = nvml_file.parent().and_then(|it| it.strip_prefix(&root.here).ok());
    let folders: Vec<_> =
        beside_nvml.map(PathBuf::from).into_iter().chain(root.library_folders()).collect();
    let parents = folders.iter().map(PathBuf::as_path).chain(["/usr/lib".as_ref()]);
    let plugins = parents.flat_map(|folder| PLUGIN_FOLDERS.map(|it| folder.join(it)));
    let suffix = format!(".so.{version}");
    let mut by_name = BTreeMap::<String, PathBuf>::new();
    for folder in folders.iter().cloned().chain(plugins) {
        for (name, file) in root.files_in(&folder) {
            let Some((stem, _)) = name.split_once(".so") else { continue };
            if file.to_string_lossy().ends_with(&suffix)
                || OTHER_LIBRARIES.contains(&stem)
                || name == X_DRIVER
            {
                by_name.entry(name).or_insert(file);
            }
        }
    }
    for (stem, name) in EXPECTED_NAMES {
        if let Some(file) = by_name.get(&format!("{stem}{suffix}")).cloned() {
            by_name.entry(name.into()).or_insert(file);
        }
    }
    let mut libraries = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, file) in by_name {
        let alias = Some(name).filter(|name| !file.ends_with(name));
        libraries.entry(file).or_default().extend(alias);
    }
    libraries
}
