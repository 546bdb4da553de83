//! Working on the node itself, from inside a container.
//!
//! Namespaces belong to a thread, and a program inherits those of the thread that starts it. So each
//! operation gets a thread of its own, which ends with it.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, setns, unshare};

use crate::mounts::PrivateMounts;
use crate::process::{PATIENCE, command, run};
use crate::{Error, Output, Programs, Result, cannot};

const CGROUPS: &str = "/sys/fs/cgroup";

/// Where NVIDIA's programs run.
#[derive(Clone, Debug)]
pub struct Host {
    /// The `/proc` folder of a process whose namespaces and cgroups they get: `/proc/1`, in a privileged
    /// pod with `hostPID`. Without one they get this process's own, and end with its container.
    pub process: Option<PathBuf>,
    /// Holds a folder for each control daemon. Its path must be short: a socket's has 108 bytes.
    pub folder: PathBuf,
}

impl Host {
    /// Does the work with the node's files, not this container's.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            self.process.as_deref().map_or(Ok(()), enter)?;
            work()
        })
    }

    /// Runs one of the node's programs to its end.
    pub fn run(&self, program: &Path, arguments: &[&str]) -> Result<Output> {
        let mut command = command(program);
        command.args(arguments);
        self.within(|| run(command, "", PATIENCE))
    }

    /// Runs one of the driver's programs to its end.
    pub fn run_driver(
        &self,
        name: &str,
        arguments: &[&str],
        programs: &Programs,
    ) -> Result<Output> {
        let mut command = command(programs.file(name)?);
        // The file may be one program with many names, as kmod is.
        command.arg0(name).args(arguments);
        // The node's loader does not search a driver root.
        let nvml = programs.libraries.get("libnvidia-ml.so.1").filter(|_| name == "nvidia-smi");
        command.envs(nvml.map(|nvml| ("LD_PRELOAD", nvml)));
        self.within(|| {
            if let Some(root) = &programs.root {
                let entered = PrivateMounts::enter().and_then(|mounts| mounts.change_root(root));
                entered.map_err(cannot("enter", root))?;
            }
            run(command, "", PATIENCE)
        })
    }

    /// Takes a process out of this container's cgroups, whose members are killed when it ends.
    pub(crate) fn adopt(&self, pid: u32) -> Result {
        let Some(process) = &self.process else { return Ok(()) };
        let list = process.join("cgroup");
        let groups = fs::read_to_string(&list).map_err(cannot("read", &list))?;
        let is_unified = Path::new(CGROUPS).join("cgroup.procs").exists();
        let mut files: Vec<_> =
            groups.lines().filter_map(|it| members_file(it, is_unified)).collect();
        files.retain(|file| file.exists());
        if files.is_empty() {
            return Err(cannot("find the cgroups of", process)(format!("none is under {CGROUPS}")));
        }
        files
            .iter()
            .try_for_each(|file| fs::write(file, pid.to_string()).map_err(cannot("write", file)))
    }
}

pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work);
        let thread =
            thread.map_err(|cause| Error::failed(format!("cannot start a thread: {cause}")))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn enter(process: &Path) -> Result {
    let enter = || -> std::io::Result<()> {
        // A thread that shares its root folder with others may not change its mounts.
        unshare(CloneFlags::CLONE_FS)?;
        // The mounts come last: they replace /proc.
        for namespace in ["cgroup", "ipc", "net", "uts", "mnt"] {
            setns(File::open(process.join("ns").join(namespace))?, CloneFlags::empty())?;
        }
        Ok(())
    };
    enter().map_err(|cause| {
        cannot("enter the namespaces of", process)(format!(
            "{cause}; run the agent privileged, with hostPID"
        ))
    })
}

/// The file that admits a process to the cgroup in a line of `/proc/PID/cgroup`.
fn members_file(line: &str, is_unified: bool) -> Option<PathBuf> {
    let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
    let hierarchy = match controllers {
        "" if !is_unified => "unified",
        _ => controllers.trim_start_matches("name="),
    };
    Some([CGROUPS, hierarchy, path, "cgroup.procs"].iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cgroups_of_both_versions_are_found() {
        for (line, is_unified, folder) in [
            ("0::/init.scope", true, "init.scope"),
            ("0::/init.scope", false, "unified/init.scope"),
            ("1:name=systemd:/init.scope", false, "systemd/init.scope"),
            ("4:cpu,cpuacct:/", false, "cpu,cpuacct"),
        ] {
            let expected = Path::new(CGROUPS).join(folder).join("cgroup.procs");
            assert_eq!(members_file(line, is_unified), Some(expected));
        }
    }
}
