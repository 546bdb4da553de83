//! A node: containerd and a kubelet in namespaces of their own.

mod config;
pub(crate) mod enter;
pub(crate) mod init;

use std::env;
use std::fs::{self, File};
use std::io::{self, PipeWriter};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};
use serde_json::Value;

use crate::cgroups::{self, Cgroup};
use crate::cluster::PATIENCE;
use crate::helper::Helper;
use crate::network::Network;
use crate::process::{SYSTEM_PATH, isolate_environment, on_scratch_thread, output};
use crate::tools::{ContainerRuntime, Kubernetes, Sources, find_program};
use crate::{Endpoint, Kind, Objects, Process, Unavailable, until};

/// What all nodes of a cluster have in common.
#[derive(Clone)]
pub(crate) struct Shared {
    pub programs: Kubernetes,
    pub gates: String,
    pub runtime: ContainerRuntime,
    pub images: PathBuf,
    pub hub: Network,
    pub api_server: Endpoint,
    pub objects: Objects,
    pub dir: PathBuf,
}

pub struct Node {
    shared: Shared,
    number: u8,
    name: String,
    dir: PathBuf,
    cgroups: Vec<Cgroup>,
    boot: Mutex<Option<Boot>>,
}

/// What runs between power on and power off.
struct Boot {
    init: Process,
    _lifeline: PipeWriter,
    containerd: Option<Process>,
    kubelet: Option<Process>,
}

/// Fails with [`Unavailable`] if this user on this machine can have only a control plane.
pub fn check_kubelets_can_run() -> Result<()> {
    let unavailable = |reason: String| Err(Unavailable(reason).into());
    if !nix::unistd::geteuid().is_root() {
        return unavailable("kubelets need root".to_owned());
    }
    if find_program("ip", SYSTEM_PATH.as_ref()).is_none() {
        return unavailable("kubelets need the `ip` command; install iproute2".to_owned());
    }
    if let Err(error) = on_scratch_thread(|| Ok(unshare(CloneFlags::CLONE_NEWNET)?)) {
        return unavailable(format!("kubelets need the right to create namespaces ({error})"));
    }
    if let Some(obstacle) = cgroups::obstacle(cgroups::ROOT.as_ref()) {
        return unavailable(obstacle);
    }
    for path in [env::current_exe()?, env::temp_dir(), Sources::from_environment()?.cache] {
        if let Some(hidden) = init::PRIVATE.iter().find(|hidden| path.starts_with(hidden)) {
            return unavailable(format!(
                "nodes have their own {hidden} and cannot see {}; move it",
                path.display()
            ));
        }
    }
    Ok(())
}

impl Node {
    pub(crate) fn prepare(
        shared: Shared,
        number: u8,
        name: String,
        token: &str,
        cgroups: Vec<Cgroup>,
    ) -> Result<Self> {
        let node = Self {
            dir: shared.dir.join(&name),
            shared,
            number,
            name,
            cgroups,
            boot: Mutex::new(None),
        };
        for folder in ["lib", "log", "cni", "masks"] {
            fs::create_dir_all(node.dir.join(folder))?;
        }
        node.shared.api_server.write_kubeconfig(&node.dir.join("kubeconfig"), token)?;
        node.write_configuration()?;
        Ok(node)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where the machine finds what the node calls `path`, until the node's next boot.
    pub fn path(&self, path: &str) -> Result<PathBuf> {
        // An absolute link, as /var/run is, would lead back to the machine.
        let path = path
            .strip_prefix("/var")
            .filter(|rest| Path::new(rest).starts_with("/run"))
            .unwrap_or(path);
        Ok(format!("/proc/{}/root{path}", self.init()?.id()).into())
    }

    /// Starts a program that sees the node's files and processes, and ends with the node. It keeps
    /// the machine's network, so it reaches whatever the caller does. It inherits no variable.
    pub fn spawn(&self, name: &str, command: &Command) -> Result<Process> {
        self.spawn_in(name, command, false)
    }

    /// Runs a program in the node and its network, and returns what it printed.
    pub fn run(&self, command: &Command) -> Result<String> {
        self.enter(command, true, |mut command| output(&mut command))
    }

    /// `kill -9` of the kubelet. Containers go on.
    pub async fn kill_kubelet(&self) -> Result<()> {
        if let Some(kubelet) = self.with_boot(|boot| boot.kubelet.take())? {
            kubelet.kill().await;
        }
        Ok(())
    }

    /// Starts the kubelet, unless it is running, and waits until it reports the node as ready.
    pub async fn start_kubelet(&self) -> Result<()> {
        if self.with_boot(|boot| {
            boot.kubelet.as_ref().is_some_and(|kubelet| kubelet.exit_status().is_none())
        })? {
            return Ok(());
        }
        let kubelet = self.spawn_in("kubelet", &self.kubelet_command(), true)?;
        self.with_boot(|boot| boot.kubelet = Some(kubelet.clone()))?;
        let boot_id = fs::read_to_string(self.dir.join("masks/boot_id"))?;
        let ready = until("the node to be ready", PATIENCE, async || {
            check_ready(
                &self.shared.objects.get(Kind::new("v1", "Node"), &self.name).await?,
                boot_id.trim(),
            )
        });
        kubelet
            .while_running(ready)
            .await
            .with_context(|| format!("cannot start the kubelet of {}", self.name))
    }

    pub async fn restart_kubelet(&self) -> Result<()> {
        self.kill_kubelet().await?;
        self.start_kubelet().await
    }

    /// Ends every process of the node at once. `/run`, and with it the CDI files, is lost;
    /// `/var/lib` stays.
    pub async fn power_off(&self) -> Result<()> {
        let boot = self.boot.lock().expect("not poisoned").take();
        if let Some(boot) = boot {
            boot.init.kill().await;
        }
        let remove =
            async || self.cgroups.iter().try_for_each(|cgroup| cgroups::remove(&cgroup.path));
        until("the node's cgroups to empty", PATIENCE, remove).await
    }

    /// Powers off and empties the node's disk.
    pub async fn erase(&self) -> Result<()> {
        self.power_off().await?;
        for folder in ["lib", "log"].map(|name| self.dir.join(name)) {
            fs::remove_dir_all(&folder)?;
            fs::create_dir(&folder)?;
        }
        Ok(())
    }

    pub(crate) fn cut_power(&self) {
        self.boot.lock().expect("not poisoned").take();
    }

    /// Boots the node, unless it is running, and starts its kubelet.
    pub async fn power_on(&self) -> Result<()> {
        self.boot().await?;
        self.start_kubelet().await
    }

    /// Boots the node as far as containerd, unless it is running.
    pub async fn boot(&self) -> Result<()> {
        if self.init().is_ok() {
            return Ok(());
        }
        let init = self.start_init().await?;
        self.shared.hub.plug_in(self.number, init.id())?;
        let containerd = self.spawn_in("containerd", &self.containerd_command(), true)?;
        self.with_boot(|boot| boot.containerd = Some(containerd.clone()))?;
        let listening =
            until("containerd", PATIENCE, async || Ok(fs::metadata(self.path(config::SOCKET)?)?));
        containerd.while_running(listening).await?;
        self.import_images(&self.shared.images).await
    }

    /// Loads an OCI or Docker archive into containerd, since a node can pull nothing.
    pub async fn import_images(&self, archive: &Path) -> Result<()> {
        let import = self.spawn_in("image-import", &self.import_command(archive), true)?;
        ensure!(
            import.exited().await.success(),
            "cannot import the images: {}",
            import.log_tail(5)
        );
        Ok(())
    }

    async fn start_init(&self) -> Result<Process> {
        let job = init::Job {
            dir: self.dir.clone(),
            hostname: self.name.clone(),
            cgroups: self.cgroups.clone(),
        };
        let booted = job.booted_marker();
        let _ = fs::remove_file(&booted);
        let (reader, lifeline) = io::pipe()?;
        let mut command = Helper::Init(job).command()?;
        command.stdin(reader).process_group(0);
        let init = on_scratch_thread(|| {
            unshare(CloneFlags::CLONE_NEWPID)?;
            Process::spawn(command, self.log("init"))
        })?;
        init.while_running(until("the node's mounts", PATIENCE, async || {
            Ok(fs::metadata(&booted)?)
        }))
        .await?;
        let boot =
            Boot { init: init.clone(), _lifeline: lifeline, containerd: None, kubelet: None };
        *self.boot.lock().expect("not poisoned") = Some(boot);
        Ok(init)
    }

    fn spawn_in(&self, name: &str, command: &Command, with_network: bool) -> Result<Process> {
        self.enter(command, with_network, |command| Process::spawn(command, self.log(name)))
    }

    /// Calls `start` so that the command it is given becomes `command` inside the node.
    fn enter<T: Send>(
        &self,
        command: &Command,
        with_network: bool,
        start: impl FnOnce(Command) -> Result<T> + Send,
    ) -> Result<T> {
        let init = self.init()?.id();
        let cgroups = self.cgroups.iter().map(Cgroup::home).collect();
        let mut helper = Helper::Enter(enter::Job { init, cgroups, with_network }).command()?;
        isolate_environment(command, &mut helper);
        helper
            .arg(command.get_program())
            .args(command.get_args())
            .stdin(Stdio::null())
            .process_group(0);
        on_scratch_thread(|| {
            // Only children move, so this half cannot be left to the helper.
            setns(File::open(format!("/proc/{init}/ns/pid"))?, CloneFlags::CLONE_NEWPID)?;
            start(helper)
        })
    }

    fn log(&self, program: &str) -> PathBuf {
        self.shared.dir.join(format!("logs/{}-{program}.log", self.name))
    }

    fn init(&self) -> Result<Process> {
        self.with_boot(|boot| boot.init.clone())
    }

    fn with_boot<T>(&self, look: impl FnOnce(&mut Boot) -> T) -> Result<T> {
        self.boot
            .lock()
            .expect("not poisoned")
            .as_mut()
            .map(look)
            .with_context(|| format!("{} is off", self.name))
    }
}

fn check_ready(node: &Value, boot_id: &str) -> Result<()> {
    let items = |pointer| node.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
    ensure!(node["status"]["nodeInfo"]["bootID"] == boot_id, "its status is from before the boot");
    let ready = items("/status/conditions")
        .find(|condition| condition["type"] == "Ready")
        .context("no condition")?;
    ensure!(ready["status"] == "True", "{}", ready["message"]);
    let unready = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];
    ensure!(
        !items("/spec/taints").any(|taint| unready.iter().any(|key| taint["key"] == *key)),
        "it is still tainted"
    );
    Ok(())
}
