//! A container's files, reached so that no link leads out of them, even one that changes meanwhile.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use pathrs::flags::OpenFlags;
use pathrs::flags::ResolverFlags;
use pathrs::{InodeType, Root};

/// The cache of a full desktop has 200 kB.
const LARGEST_FILE: u64 = 16 << 20;
const MOST_NAMES: usize = 1000;
/// `/dev` is in memory, and goes with the container.
const SCRATCH_FILE: &str = "/dev/.gpu-dra";

pub struct Rootfs(Root);

impl Rootfs {
    pub fn open(path: &Path) -> Result<Self> {
        Root::open(path).map(Self).with_context(|| format!("cannot open {}", path.display()))
    }

    /// `None` for all but a plain file, since a pipe or a device might never answer. A file of
    /// `/proc` might not either, and reads as empty by its size.
    pub fn read(&self, path: &Path) -> Option<Vec<u8>> {
        let found = self.0.resolve(path).ok()?;
        let size = fs::metadata(by_descriptor(&found)).ok().filter(|it| it.is_file())?.len();
        let file = File::open(by_descriptor(&found)).ok()?;
        let mut content = Vec::new();
        file.take(size.min(LARGEST_FILE)).read_to_end(&mut content).ok()?;
        Some(content)
    }

    /// A file of the kernel's, which has no size. No link of the image may lead to it.
    pub fn read_from_proc(&self, path: &Path) -> Option<String> {
        let root = self.0.as_ref().with_resolver_flags(ResolverFlags::NO_SYMLINKS);
        let found = root.resolve(path).ok().filter(|it| by_descriptor(it).is_file())?;
        io::read_to_string(File::open(by_descriptor(&found)).ok()?.take(LARGEST_FILE)).ok()
    }

    /// A folder that does not exist has none.
    pub fn names(&self, folder: &Path) -> Vec<String> {
        let entries =
            self.0.resolve(folder).ok().and_then(|it| fs::read_dir(by_descriptor(&it)).ok());
        let entries = entries.into_iter().flatten().take(MOST_NAMES).flatten();
        entries.flat_map(|entry| entry.file_name().into_string()).collect()
    }

    pub fn write(&self, path: &Path, content: &[u8]) -> Result<()> {
        self.create(path, content).map(drop)
    }

    pub fn link(&self, target: &Path, path: &Path) -> Result<()> {
        let link = |()| self.0.create(path, &InodeType::Symlink(target.into()));
        self.make_room(path)
            .and_then(link)
            .with_context(|| format!("cannot make {}", path.display()))
    }

    /// Mounts other content over a file.
    pub fn cover(&self, path: &Path, content: &[u8]) -> Result<()> {
        let (place, cover) = (self.0.resolve(path)?, self.create(SCRATCH_FILE.as_ref(), content)?);
        let none = None::<&str>;
        let mounted = mount(
            Some(&by_descriptor(&cover)),
            &by_descriptor(&place),
            none,
            MsFlags::MS_BIND,
            none,
        );
        self.0.remove_file(SCRATCH_FILE)?;
        mounted.with_context(|| format!("cannot mount over {}", path.display()))
    }

    fn create(&self, path: &Path, content: &[u8]) -> Result<File> {
        let create = || -> Result<File> {
            self.make_room(path)?;
            let (flags, mode) =
                (OpenFlags::O_WRONLY | OpenFlags::O_EXCL, Permissions::from_mode(0o644));
            let mut file = self.0.create_file(path, flags, &mode)?;
            file.write_all(content)?;
            Ok(file)
        };
        create().with_context(|| format!("cannot write {}", path.display()))
    }

    fn make_room(&self, path: &Path) -> Result<(), pathrs::error::Error> {
        self.0.mkdir_all(path.parent().unwrap_or(path), &Permissions::from_mode(0o755))?;
        // If something stays in the way, making the new file says so.
        let _ = self.0.remove_file(path);
        Ok(())
    }
}

/// A path that leads to this very file, whatever has its name by now.
fn by_descriptor(file: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_proc_is_read_only_on_purpose_and_never_through_a_link() {
        let root = Rootfs::open("/".as_ref()).unwrap();
        assert_eq!(root.read("/proc/version".as_ref()), Some(Vec::new()));
        assert!(root.read_from_proc("/proc/version".as_ref()).unwrap().starts_with("Linux"));
        assert_eq!(root.read_from_proc("/proc/self/status".as_ref()), None);
    }
}
