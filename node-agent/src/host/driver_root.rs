//! Finds files under the folder that the NVIDIA driver is installed in.

use std::fs;
use std::path::{Component, Path, PathBuf};

use super::files;

const PROGRAM_FOLDERS: [&str; 5] = ["/usr/bin", "/usr/sbin", "/bin", "/sbin", "/usr/local/bin"];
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
