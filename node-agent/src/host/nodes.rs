//! The device nodes that make up a GPU or a MIG device.
//!
//! They are given by number, so the runtime makes them whether or not the host has them. It has none
//! for an instance that was just cut.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpu_dra_agent::Device;
use gpu_dra_nvml::pci_address;
use serde::Serialize;

use super::DriverRoot;

const GPU_MAJOR: u32 = 195;
const MIG_MINORS: &str = "driver/nvidia-caps/mig-minors";

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub path: PathBuf,
    #[serde(flatten)]
    source: Source,
}

#[derive(Debug, Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum Source {
    Numbers { r#type: &'static str, major: u32, minor: u32 },
    Host { host_path: PathBuf },
}

fn numbered(name: &str, major: u32, minor: u32) -> Node {
    let source = Source::Numbers { r#type: "c", major, minor };
    Node { path: Path::new("/dev").join(name), source }
}

impl Node {
    /// Major and minor, if the runtime is to make the node from them.
    pub fn numbers(&self) -> Option<(u32, u32)> {
        match self.source {
            Source::Numbers { major, minor, .. } => Some((major, minor)),
            Source::Host { .. } => None,
        }
    }
}

fn capability(minor: u32) -> String {
    format!("nvidia-caps/nvidia-cap{minor}")
}

/// Reads the numbers that the kernel has given the driver.
pub struct Nodes<'a>(pub &'a Path);

impl Nodes<'_> {
    /// What every container needs, whichever its GPU.
    pub fn control(&self) -> Result<Vec<Node>> {
        let uvm = self.major("nvidia-uvm")?;
        let modeset = self.major("nvidia-modeset").map(|it| numbered("nvidia-modeset", it, 254));
        let uvm = [numbered("nvidia-uvm", uvm, 0), numbered("nvidia-uvm-tools", uvm, 1)];
        Ok([numbered("nvidiactl", GPU_MAJOR, 255)].into_iter().chain(modeset).chain(uvm).collect())
    }

    /// The device's nodes. The last is the one that no other device has.
    pub fn of(&self, device: &Device) -> Result<Vec<Node>> {
        let gpu = device.gpu_minor;
        let mut nodes = vec![numbered(&format!("nvidia{gpu}"), GPU_MAJOR, gpu)];
        if let Some(instance) = device.gpu_instance {
            let major = self.major("nvidia-caps")?;
            let compute = device.compute_instance.map(|id| format!("gi{instance}/ci{id}"));
            for name in [format!("gi{instance}")].into_iter().chain(compute) {
                let name = format!("gpu{gpu}/{name}/access");
                let minor = self.number(MIG_MINORS, &name)?;
                nodes.push(numbered(&capability(minor), major, minor));
            }
        }
        Ok(nodes)
    }

    /// What lets a container list every instance and its usage. A driver without MIG has none.
    pub fn mig_monitor(&self) -> Option<Node> {
        let minor = self.number(MIG_MINORS, "monitor").ok()?;
        Some(numbered(&capability(minor), self.major("nvidia-caps").ok()?, minor))
    }

    /// For each id that an instance of this GPU can have: the node that gives access to it.
    pub fn of_gpu_instances(&self, gpu: u32) -> Vec<(u32, PathBuf)> {
        let table = fs::read_to_string(self.0.join(MIG_MINORS)).unwrap_or_default();
        let prefix = format!("gpu{gpu}/gi");
        let row = |line: &str| {
            let (id, minor) = line.trim().strip_prefix(&prefix)?.split_once("/access ")?;
            let path = Path::new("/dev").join(capability(minor.trim().parse().ok()?));
            Some((id.parse().ok()?, path))
        };
        table.lines().filter_map(row).collect()
    }

    fn major(&self, name: &str) -> Result<u32> {
        self.number("devices", name)
    }

    /// Looks a name up in a table of two columns. The kernel's tables differ in which comes first.
    fn number(&self, file: &str, name: &str) -> Result<u32> {
        let path = self.0.join(file);
        let table = fs::read_to_string(&path).unwrap_or_default();
        let number = |line: &str| match line.trim().split_once(' ')? {
            (it, number) | (number, it) if it == name => number.trim().parse().ok(),
            _ => None,
        };
        let remedy = "load the driver's kernel modules, and set --proc-root to the host's /proc";
        let missing = || format!("{} does not list {name}; {remedy}", path.display());
        table.lines().find_map(number).with_context(missing)
    }
}

/// The GPU's nodes under `/dev/dri`, each under both of its names. They exist where `nvidia-drm` is loaded.
pub fn graphics_nodes(root: &DriverRoot, bus_id: &str) -> Vec<Node> {
    let bus_id = pci_address(bus_id);
    let node = |kind| {
        let link = PathBuf::from(format!("/dev/dri/by-path/pci-{bus_id}-{kind}"));
        let path = root.resolve(&link).filter(|path| root.here(path).exists())?;
        let host_path = root.on_host(&path);
        let source = || Source::Host { host_path: host_path.clone() };
        Some([path, link].map(|path| Node { path, source: source() }))
    };
    ["card", "render"].into_iter().filter_map(node).flatten().collect()
}

/// The root complex, such as `pci0000:3a`, that the kernel shows above a GPU.
pub fn pcie_root(sysfs: &Path, bus_id: &str) -> Option<String> {
    let path = fs::read_link(sysfs.join("bus/pci/devices").join(pci_address(bus_id))).ok()?;
    path.iter().filter_map(|it| it.to_str()).find(|it| it.starts_with("pci")).map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_root_complex_is_read_off_the_link_to_the_device() {
        let sysfs = tempfile::tempdir().unwrap();
        let links = sysfs.path().join("bus/pci/devices");
        fs::create_dir_all(&links).unwrap();
        let device = "../../../devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0";
        std::os::unix::fs::symlink(device, links.join("0000:3b:00.0")).unwrap();

        assert_eq!(pcie_root(sysfs.path(), "00000000:3B:00.0").as_deref(), Some("pci0000:3a"));
        assert_eq!(pcie_root(sysfs.path(), "00000000:3C:00.0"), None);
    }
}
