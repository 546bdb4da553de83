//! Mounts that only one thread and the programs that it starts can see.

use std::io;
use std::path::Path;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

const NONE: Option<&str> = None;

/// Proves that the calling thread's mounts no longer reach the node. The thread must end with it.
pub struct PrivateMounts(());

impl PrivateMounts {
    pub fn enter() -> io::Result<Self> {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
        Ok(Self(()))
    }

    pub fn bind(&self, folder: &Path, at: &Path) -> io::Result<()> {
        Ok(mount(Some(folder), at, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?)
    }

    pub fn tmpfs(&self, at: &Path) -> io::Result<()> {
        Ok(mount(Some("tmpfs"), at, Some("tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, NONE)?)
    }

    /// The root gets the node's processes, among which MPS looks its clients up.
    pub fn change_root(self, root: &Path) -> io::Result<()> {
        self.bind("/proc".as_ref(), &root.join("proc"))?;
        std::os::unix::fs::chroot(root)
    }
}
