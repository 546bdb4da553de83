//! Each node gets a cgroup of its own in every hierarchy, so that its kubelet's `/kubepods` is not
//! the machine's.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub(crate) const ROOT: &str = "/sys/fs/cgroup";
/// The controllers of version 2 that a kubelet sets limits in.
const CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];

/// A node's cgroup in one hierarchy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cgroup {
    pub mount_point: PathBuf,
    /// The mount options of a version 1 hierarchy; `None` for version 2.
    pub controllers: Option<String>,
    pub path: PathBuf,
}

/// Why the hierarchy of version 2 at `top`, if there is one, cannot give a node its controllers.
pub(crate) fn obstacle(top: &Path) -> Option<String> {
    let read = |file| fs::read_to_string(top.join(file));
    let (offered, place) = (read("cgroup.controllers").ok()?, top.display());
    let is_missing = |name: &&str| !offered.split_whitespace().any(|it| it == *name);
    if let Some(missing) = CONTROLLERS.into_iter().find(is_missing) {
        return Some(format!("kubelets need the {missing} controller, which {place} lacks"));
    }
    // Only the machine's root cgroup, which has no type, may both hold processes and hand
    // controllers down. A container's processes are not ours to move.
    let is_occupied = read("cgroup.type").is_ok() && !read("cgroup.procs").ok()?.is_empty();
    is_occupied.then(|| {
        format!(
            "kubelets need this container's top cgroup to hold no process; run `cd {place} && \
             mkdir -p rest && for p in $(cat cgroup.procs); do echo $p >rest/cgroup.procs; done \
             2>/dev/null`"
        )
    })
}

pub(crate) fn plan(name: &str) -> Result<Vec<Cgroup>> {
    let cgroups = layout(
        &fs::read_to_string("/proc/self/cgroup")?,
        &fs::read_to_string("/proc/self/mounts")?,
        name,
    );
    ensure!(!cgroups.is_empty(), "no cgroup hierarchy is mounted under {ROOT}");
    Ok(cgroups)
}

fn layout(memberships: &str, mounts: &str, name: &str) -> Vec<Cgroup> {
    let place = |membership: &str| {
        let (controllers, own) = membership.split_once(':')?.1.split_once(':')?;
        let mount_point = mounts.lines().find_map(|mount| {
            let [_, point, kind, options, ..] = mount.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let matches = match controllers.split(',').next() {
                Some("") | None => kind == "cgroup2",
                Some(first) => kind == "cgroup" && options.split(',').any(|option| option == first),
            };
            (matches && point.starts_with(ROOT)).then(|| PathBuf::from(point))
        })?;
        // Version 2 hands no controller down from a cgroup that has processes, as ours has. Inside
        // a container, the mount may already be our own cgroup.
        let own = mount_point.join(own.trim_start_matches('/'));
        let parent =
            if mount_point == Path::new(ROOT) || !own.exists() { &mount_point } else { &own };
        let path = parent.join(name);
        Some(Cgroup {
            mount_point,
            controllers: (!controllers.is_empty()).then(|| controllers.to_owned()),
            path,
        })
    };
    memberships.lines().filter_map(place).collect()
}

impl Cgroup {
    /// Whether this is the only hierarchy, as on a machine with cgroup version 2.
    pub fn is_unified(&self) -> bool {
        self.mount_point == Path::new(ROOT)
    }

    /// Creates the cgroup and moves the calling process into it.
    pub fn create_and_join(&self) -> Result<()> {
        if self.is_unified() {
            // systemd enables only those that its units use, and may disable the others again
            // while no node runs.
            hand_down_controllers(&self.mount_point)?;
        }
        fs::create_dir(&self.path)
            .with_context(|| format!("cannot create cgroup {}", self.path.display()))?;
        if self
            .controllers
            .as_ref()
            .is_some_and(|list| list.split(',').any(|name| name == "cpuset"))
        {
            for file in ["cpuset.cpus", "cpuset.mems"] {
                fs::write(self.path.join(file), fs::read(self.path.with_file_name(file))?)?;
            }
        }
        join(&self.path)
    }

    /// Where the node's own processes live.
    pub fn home(&self) -> PathBuf {
        if self.is_unified() { self.path.join("system") } else { self.path.clone() }
    }

    /// Under version 2, moves the calling process aside so that the kubelet may use the
    /// controllers.
    pub fn delegate(&self) -> Result<()> {
        if self.is_unified() {
            fs::create_dir(self.home())?;
            join(&self.home())?;
            hand_down_controllers(&self.path)?;
        }
        Ok(())
    }
}

fn hand_down_controllers(cgroup: &Path) -> Result<()> {
    // One write enables all or none. Without `memory`, the others would turn a cgroup that has
    // processes into a threaded one, whose children can hold no process.
    let request = CONTROLLERS.map(|name| format!("+{name}")).join(" ");
    fs::write(cgroup.join("cgroup.subtree_control"), &request)
        .with_context(|| format!("cannot enable `{request}` in cgroup {}", cgroup.display()))
}

pub(crate) fn join(cgroup: &Path) -> Result<()> {
    fs::write(cgroup.join("cgroup.procs"), "0")
        .with_context(|| format!("cannot join cgroup {}", cgroup.display()))
}

/// Removes `cgroup` and all below it. Fails while a process is in there.
pub(crate) fn remove(cgroup: &Path) -> Result<()> {
    let entries = match fs::read_dir(cgroup) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries?,
    };
    for entry in entries.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
    {
        remove(&entry.path())?;
    }
    fs::remove_dir(cgroup).with_context(|| format!("cannot remove cgroup {}", cgroup.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_version_2_a_node_sits_at_the_top_and_its_processes_in_a_leaf() {
        let mounts = "sysfs /sys sysfs rw 0 0\ncgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0\n";
        let cgroups = layout("0::/user.slice/session-2.scope\n", mounts, "node");
        assert_eq!(cgroups.len(), 1);
        assert_eq!(cgroups[0].path, Path::new("/sys/fs/cgroup/node"));
        assert_eq!(cgroups[0].home(), Path::new("/sys/fs/cgroup/node/system"));
    }

    #[test]
    fn version_2_needs_the_controllers_and_in_a_container_an_empty_top() {
        let top = tempfile::tempdir().unwrap();
        let after_writing = |file, content| {
            fs::write(top.path().join(file), content).unwrap();
            obstacle(top.path()).unwrap_or_default()
        };
        assert_eq!(after_writing("cgroup.procs", "1\n"), "", "version 1 has no such rules");
        assert!(after_writing("cgroup.controllers", "cpuset memory pids\n").contains("the cpu "));
        assert_eq!(after_writing("cgroup.controllers", "cpuset cpu io memory pids\n"), "");
        assert!(after_writing("cgroup.type", "domain\n").contains("hold no process"));
        assert_eq!(after_writing("cgroup.procs", ""), "");
    }

    #[test]
    fn under_version_1_each_mounted_hierarchy_is_matched_by_its_controllers() {
        let mounts = "cgroup /sys/fs/cgroup/cpuset cgroup rw,cpuset 0 0\n\
                      cgroup /sys/fs/cgroup/cpu,cpuacct cgroup rw,cpu,cpuacct 0 0\n\
                      cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0\n";
        let cgroups = layout("3:rdma:/\n2:cpu,cpuacct:/\n0::/\n", mounts, "node");
        let found: Vec<_> =
            cgroups.iter().map(|cgroup| (cgroup.controllers.as_deref(), cgroup.home())).collect();
        let expected = [
            (Some("cpu,cpuacct"), "/sys/fs/cgroup/cpu,cpuacct/node"),
            (None, "/sys/fs/cgroup/unified/node"),
        ];
        assert_eq!(found, expected.map(|(controllers, home)| (controllers, PathBuf::from(home))));
    }
}
