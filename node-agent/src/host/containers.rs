//! Finds the claims that running containers hold, by looking into each process's own `/dev`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use gpu_dra_agent::Device;
use gpu_dra_nvml::Process;

use super::{Nodes, files};

const MARKERS: &str = "/dev/gpu-dra";
const HOLDERS_SHOWN: usize = 5;

/// The file that a claim's CDI spec mounts into its containers.
pub fn marker(uid: &str) -> PathBuf {
    Path::new(MARKERS).join(uid)
}

pub fn find_containers(
    proc_root: &Path,
    claims: &BTreeMap<String, Vec<Device>>,
) -> BTreeSet<String> {
    let roots: Vec<_> = roots(proc_root).into_iter().map(|(_, root)| root).collect();
    let is_held = |(uid, devices): &(&String, &Vec<Device>)| {
        let nodes: Vec<_> =
            devices.iter().filter_map(|it| Nodes(proc_root).of(it).ok()?.pop()).collect();
        let was_given = |root| nodes.iter().any(|it| has(root, &it.path)) && !has_every_node(root);
        let marker = marker(uid);
        roots.iter().any(|root| has(root, &marker) || was_given(root))
    };
    claims.iter().filter(is_held).map(|(uid, _)| uid.clone()).collect()
}

/// A process for each of the GPU's instances that the container of a claim can open. NVML shows one
/// only while it runs CUDA, and the instance need not be the claim's: ids are reused.
pub fn processes_with_access(proc_root: &Path, gpu_minor: u32) -> Vec<Process> {
    let mut roots = roots(proc_root);
    roots.retain(|(_, root)| has(root, MARKERS.as_ref()) && !has_every_node(root));
    if roots.is_empty() {
        return Vec::new();
    }
    let process = |(instance, node): (u32, PathBuf)| {
        let &(pid, _) = roots.iter().find(|(_, root)| has(root, &node))?;
        Some(Process { pid, gpu_instance: Some(instance), compute_instance: None })
    };
    Nodes(proc_root).of_gpu_instances(gpu_minor).into_iter().filter_map(process).collect()
}

/// The other processes that have the GPU open, as a monitoring daemon does. Those of claims are left
/// out, since a GPU in MIG mode is open in all of its tenants.
pub fn holders(proc_root: &Path, gpu_minor: u32) -> Vec<String> {
    let node = format!("dev/nvidia{gpu_minor}");
    let holder = |(pid, process): (u32, PathBuf)| {
        let descriptors = fs::read_dir(process.join("fd")).ok()?.flatten();
        let has_it =
            descriptors.flat_map(|it| fs::read_link(it.path())).any(|it| it.ends_with(&node));
        let is_tenant = || has(&process.join("root"), MARKERS.as_ref());
        if !has_it || is_tenant() || pid == std::process::id() {
            return None;
        }
        let name = String::from_utf8_lossy(&fs::read(process.join("comm")).ok()?).into_owned();
        Some(format!("{}, pid {pid}", name.trim().escape_debug()))
    };
    processes(proc_root).into_iter().filter_map(holder).take(HOLDERS_SHOWN).collect()
}

/// Each process, by its id, with its folder.
pub fn processes(proc_root: &Path) -> BTreeMap<u32, PathBuf> {
    let names = files::names(proc_root).unwrap_or_default();
    names.iter().filter_map(|name| Some((name.parse().ok()?, proc_root.join(name)))).collect()
}

/// Each process, with the root of the files that it sees.
fn roots(proc_root: &Path) -> Vec<(u32, PathBuf)> {
    processes(proc_root).into_iter().map(|(pid, process)| (pid, process.join("root"))).collect()
}

fn has(root: &Path, path: &Path) -> bool {
    root.join(path.strip_prefix("/").unwrap_or(path)).symlink_metadata().is_ok()
}

/// The host and privileged containers have every node without holding any claim. They alone also
/// have the kernel's log.
fn has_every_node(root: &Path) -> bool {
    has(root, "/dev/kmsg".as_ref())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_known_by_its_marker_or_else_by_its_device_unless_it_is_privileged() {
        let proc = tempfile::tempdir().unwrap();
        let nodes = ["1/root/dev/kmsg", "1/root/dev/nvidia71", "2/root/dev/nvidia72"];
        for node in nodes.into_iter().chain(["1/root/dev/gpu-dra/marked"]) {
            files::write(&proc.path().join(node), b"").unwrap();
        }
        let gpu = |gpu_minor| vec![Device { gpu_minor, ..Device::default() }];
        let claims = [("marked", vec![]), ("unused", vec![]), ("host", gpu(71)), ("old", gpu(72))];

        let held = find_containers(proc.path(), &claims.map(|(uid, it)| (uid.into(), it)).into());

        assert_eq!(held, ["marked".into(), "old".into()].into());
    }

    #[test]
    fn a_gpus_holders_are_the_processes_outside_claims_that_have_its_node_open() {
        let proc = tempfile::tempdir().unwrap();
        for (pid, name, node) in [
            ("7", "dcgm\nforged", "/run/nvidia/driver/dev/nvidia1"),
            ("8", "other", "/dev/nvidia11"),
            ("9", "tenant", "/dev/nvidia1"),
        ] {
            let process = proc.path().join(pid);
            files::write(&process.join("comm"), name.as_bytes()).unwrap();
            fs::create_dir(process.join("fd")).unwrap();
            std::os::unix::fs::symlink(node, process.join("fd/3")).unwrap();
        }
        files::write(&proc.path().join("9/root/dev/gpu-dra/a"), b"").unwrap();

        assert_eq!(holders(proc.path(), 1), [r"dcgm\nforged, pid 7"]);
    }

    #[test]
    fn an_instance_is_in_use_if_the_unprivileged_container_of_any_claim_has_its_node() {
        let proc = tempfile::tempdir().unwrap();
        let minors = "config 1\ngpu71/gi1/access 9001\ngpu71/gi1/ci0/access 9002\n\
                      gpu71/gi2/access 9003\ngpu71/gi3/access 9004\ngpu7/gi4/access 9005\n";
        files::write(&proc.path().join("driver/nvidia-caps/mig-minors"), minors.as_bytes())
            .unwrap();
        let claims = ["10/root/dev/gpu-dra/a", "30/root/dev/gpu-dra/b", "30/root/dev/kmsg"];
        let nodes = [(10, 9001), (10, 9002), (10, 9005), (20, 9003), (30, 9004)]
            .map(|(pid, minor)| format!("{pid}/root/dev/nvidia-caps/nvidia-cap{minor}"));
        for file in claims.into_iter().chain(nodes.iter().map(String::as_str)) {
            files::write(&proc.path().join(file), b"").unwrap();
        }

        let found = processes_with_access(proc.path(), 71);

        assert_eq!(found, [Process { pid: 10, gpu_instance: Some(1), compute_instance: None }]);
    }
}
