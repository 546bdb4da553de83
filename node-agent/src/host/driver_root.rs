//! Finds the NVIDIA driver's files, and loads its NVML.

use std::fs;
use std::path::{Component, Path, PathBuf};

use gpu_dra_agent::Driver;
use gpu_dra_crds::Failure;
use gpu_dra_nvml::{ErrorKind, LoadError, Nvml};
use gpu_dra_sharing::Programs;

use super::driver_files::DriverFiles;
use super::files;

const NVML: &str = "libnvidia-ml.so.1";
const PROGRAM_FOLDERS: [&str; 5] = ["/usr/bin", "/usr/sbin", "/bin", "/sbin", "/usr/local/bin"];
const NVIDIA_PCI_VENDOR: &str = "10de";
const MAX_LINKS: u32 = 40;

/// The folder that the driver is installed under. Paths "in the root" begin with its `/`.
#[derive(Clone, Debug)]
pub struct DriverRoot {
    pub on_host: PathBuf,
    /// The same folder as this process sees it.
    pub here: PathBuf,
    pub search_path: Vec<PathBuf>,
    pub nvml_library: Option<PathBuf>,
}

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

/// The folders that the loader of a container searches by itself, whichever its distribution.
pub fn system_library_folders() -> [PathBuf; 2] {
    ["/usr/lib64".into(), format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH).into()]
}

fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

impl DriverRoot {
    pub fn on_host(&self, path: &Path) -> PathBuf {
        under(&self.on_host, path)
    }

    pub fn here(&self, path: &Path) -> PathBuf {
        under(&self.here, path)
    }

    pub fn load(&self, proc_root: &Path) -> Result<Installation, Failure> {
        let nvml_file = self.nvml_library.clone().map_or_else(|| self.find_nvml(), Ok)?;
        let nvml = Nvml::load(&nvml_file).map_err(|error| explain(&error, proc_root))?;
        let gpu_count = nvml.gpu_count().map_err(|cause| {
            explain(&LoadError::Init { path: nvml_file.clone(), cause }, proc_root)
        })?;
        if gpu_count == 0 {
            let message = "the NVIDIA driver sees no GPU; check `lspci` and the node's kernel log";
            return Err(Failure { reason: "NoDevices".into(), message: message.into() });
        }
        // NVML starts only if the version in its file's name is the kernel module's.
        let by_name = || Some(nvml_file.to_str()?.rsplit_once(".so.")?.1.to_owned());
        let version = nvml.driver_version().ok().or_else(by_name).unwrap_or_default();
        let cuda_version = nvml.cuda_driver_version().unwrap_or_default();
        let files = DriverFiles::find(self, &nvml_file, &version);
        Ok(Installation {
            driver: Driver { version, cuda_version, gpu_count },
            programs: files.programs_on_node(self),
            root: self.clone(),
            files,
            nvml,
            nvml_file,
        })
    }

    /// Whether it is the root of a driver's container, and not the node's own or a mere folder.
    pub fn is_container(&self) -> bool {
        self.on_host != Path::new("/")
            && self.file("/bin/sh".as_ref()).is_some()
            && self.here("/dev/nvidiactl".as_ref()).exists()
    }

    pub(super) fn library_folders(&self) -> Vec<PathBuf> {
        let system = system_library_folders();
        let without_usr =
            system.iter().flat_map(|it| it.strip_prefix("/usr")).map(|it| Path::new("/").join(it));
        self.search_path.iter().chain(&system).cloned().chain(without_usr).collect()
    }

    fn find_nvml(&self) -> Result<PathBuf, Failure> {
        let folders = self.library_folders();
        let found = folders.iter().find_map(|folder| self.file(&folder.join(NVML)));
        found.map(|path| self.here(&path)).ok_or_else(|| {
            let tried: Vec<_> =
                folders.iter().map(|it| self.here(it).display().to_string()).collect();
            let message = format!(
                "{NVML} is not under the driver root {}; tried {}. Install the NVIDIA driver, set \
                 --driver-root to where it is installed, or add its folder to --driver-search-path",
                self.on_host.display(),
                tried.join(", ")
            );
            Failure { reason: "LibraryNotFound".into(), message }
        })
    }

    pub(super) fn find_program(&self, name: &str) -> Option<PathBuf> {
        let mut folders =
            self.search_path.iter().cloned().chain(PROGRAM_FOLDERS.map(PathBuf::from));
        folders.find_map(|folder| self.file(&folder.join(name)))
    }

    /// Each name in the folder that leads to a file, with that file.
    pub(super) fn files_in(
        &self,
        folder: &Path,
    ) -> impl Iterator<Item = (String, PathBuf)> + use<'_> {
        let folder = self.resolve(folder);
        let names = folder.as_ref().and_then(|folder| files::names(&self.here(folder)).ok());
        let mut names = names.unwrap_or_default();
        names.sort();
        names.into_iter().filter_map(move |name| {
            let file = self.file(&folder.as_ref()?.join(&name))?;
            Some((name, file))
        })
    }

    /// Where the path leads, if to a file. A mount of a missing file leaves a folder of its name.
    pub(super) fn file(&self, path: &Path) -> Option<PathBuf> {
        self.resolve(path).filter(|file| self.here(file).is_file())
    }

    /// Follows links as if the root were `/`. The kernel would take absolute ones out of it.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let (mut done, mut rest, mut links) = (PathBuf::from("/"), path.to_owned(), 0);
        loop {
            let mut parts = rest.components();
            let Some(part) = parts.next() else { return Some(done) };
            let mut after = parts.as_path().to_owned();
            match part {
                Component::RootDir => done = "/".into(),
                Component::ParentDir => _ = done.pop(),
                Component::Normal(name) => match fs::read_link(self.here(&done.join(name))) {
                    Ok(_) if links == MAX_LINKS => return None,
                    Ok(target) => (after, links) = (target.join(after), links + 1),
                    Err(_) => done.push(name),
                },
                Component::CurDir | Component::Prefix(_) => {}
            }
            rest = after;
        }
    }
}

fn explain(error: &LoadError, proc_root: &Path) -> Failure {
    let reason = match error {
        LoadError::NotFound { .. } => "LibraryNotFound",
        LoadError::Init { cause, .. } => match cause.kind {
            ErrorKind::DriverNotLoaded => "DriverNotLoaded",
            ErrorKind::VersionMismatch => "DriverMismatch",
            ErrorKind::NoPermission => "NoPermission",
            _ => "NvmlFailed",
        },
        _ => "LibraryUnloadable",
    };
    let mut message = error.to_string();
    if reason == "DriverNotLoaded" && has_nvidia_device(proc_root) == Some(false) {
        message += ". The node's PCI bus has no NVIDIA device, so first give it a GPU, or keep the agent off it";
    }
    Failure { reason: reason.into(), message }
}

fn has_nvidia_device(proc_root: &Path) -> Option<bool> {
    let table = fs::read_to_string(proc_root.join("bus/pci/devices")).ok()?;
    let mut ids = table.lines().filter_map(|line| line.split_whitespace().nth(1));
    Some(ids.any(|id| id.starts_with(NVIDIA_PCI_VENDOR)))
}
