//! A node's agent, with the simulated hardware under it.

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nvml_sim::Machine;

use crate::{Daemon, Site, World};

const KUBELET_ROOT: &str = "/var/lib/kubelet";
const CDI_ROOT: &str = "/var/run/cdi";

/// Dereferences to its [`Daemon`].
#[derive(Clone)]
pub struct Agent {
    pub(crate) daemon: Daemon,
    pub(crate) host: Arc<Host>,
}

/// The node an agent runs on. Without a kubelet, folders under `dir` stand in for the node's own.
pub(crate) struct Host {
    pub site: Arc<Site>,
    pub node: String,
    pub machine: Machine,
    pub dir: PathBuf,
}

impl Host {
    fn real_node(&self) -> Option<&dev_cluster::Node> {
        self.site.cluster.nodes().iter().find(|node| node.name() == self.node)
    }

    fn path(&self, on_node: &str) -> Result<PathBuf> {
        let stand_in = || Ok(self.dir.join(Path::new(on_node).file_name().unwrap_or_default()));
        self.real_node().map_or_else(stand_in, |node| node.path(on_node))
    }

    /// Makes a real node's `/proc` show the simulated driver, until its next boot.
    pub fn load_kernel_module(&self) -> Result<()> {
        let Some(node) = self.real_node() else { return Ok(()) };
        let identity = |path: PathBuf| fs::metadata(path).map(|it| (it.dev(), it.ino()));
        for name in ["devices", "driver"] {
            let (simulated, place) = (self.machine.proc_root().join(name), format!("/proc/{name}"));
            if identity(node.path(&place)?)? != identity(simulated.clone())? {
                node.run(Command::new("mount").arg("--bind").arg(simulated).arg(place))?;
            }
        }
        Ok(())
    }

    pub fn flags(&self) -> Result<Vec<OsString>> {
        let mut flags = vec![("--driver-root", self.machine.driver_root().into())];
        if self.real_node().is_none() {
            fs::create_dir_all(self.path(KUBELET_ROOT)?.join("plugins_registry"))?;
            flags.extend([
                ("--kubelet-root", self.path(KUBELET_ROOT)?),
                ("--cdi-root", self.path(CDI_ROOT)?),
                ("--mps-root", self.dir.join("mps")),
                ("--hook-root", self.dir.join("hook")),
                // It has no processes. The machine's own would show the containers of other clusters.
                ("--proc-root", self.machine.proc_root()),
            ]);
        }
        Ok(flags
            .into_iter()
            .flat_map(|(flag, path): (_, PathBuf)| [flag.into(), path.into()])
            .collect())
    }
}

impl Deref for Agent {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.daemon
    }
}

impl Agent {
    pub fn node_name(&self) -> &str {
        &self.host.node
    }

    pub fn machine(&self) -> &Machine {
        &self.host.machine
    }

    /// Its node, which must be one with a kubelet.
    pub fn node(&self) -> Result<&dev_cluster::Node> {
        self.host.real_node().with_context(|| format!("{} has no kubelet", self.node_name()))
    }

    /// For a node whose agent is a pod. One that is started from here does this by itself.
    pub fn load_kernel_module(&self) -> Result<()> {
        self.host.load_kernel_module()
    }

    /// Where the scenario finds the node's `/var/lib/kubelet`.
    pub fn kubelet_root(&self) -> Result<PathBuf> {
        self.host.path(KUBELET_ROOT)
    }

    pub fn checkpoint(&self) -> Result<PathBuf> {
        Ok(self.kubelet_root()?.join("plugins/gpu.resource.nvidia.com/checkpoint.json"))
    }

    /// Where the scenario finds the node's `/var/run/cdi`.
    pub fn cdi_root(&self) -> Result<PathBuf> {
        self.host.path(CDI_ROOT)
    }

    pub fn cdi_files(&self) -> Result<Vec<PathBuf>> {
        match fs::read_dir(self.cdi_root()?) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries?.map(|entry| Ok(entry?.path())).collect(),
        }
    }

    /// Waits until the node's NodeAllocationState says Ready.
    pub async fn ready(&self, world: &World) -> Result<()> {
        let what = format!("the agent of {} to be ready", self.node_name());
        let ready = world.until(&what, async || {
            let status = world.node_state(self.node_name()).await?.status;
            ensure!(status.is_ready(), "its conditions are {:?}", status.conditions);
            Ok(())
        });
        self.process()?.while_running(ready).await
    }

    /// Cuts the power: processes, CDI files and MIG instances are gone, while `/var/lib` stays.
    pub async fn power_off(&self) -> Result<()> {
        self.kill().await;
        match self.host.real_node() {
            Some(node) => node.power_off().await?,
            None => self.cdi_files()?.iter().try_for_each(fs::remove_file)?,
        }
        self.machine().reboot()
    }

    /// Boots the node and starts its kubelet, then the agent, as a DaemonSet would be.
    pub async fn power_on(&self) -> Result<()> {
        if let Some(node) = self.host.real_node() {
            node.power_on().await?;
        }
        self.restart().await
    }

    pub async fn reboot(&self) -> Result<()> {
        self.power_off().await?;
        self.power_on().await
    }
}
