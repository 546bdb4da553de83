//! Starting and stopping the whole.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::control_plane::{ControlPlane, dra_gates, private_loopback};
use crate::endpoint::random_uuid;
use crate::network::Network;
use crate::node::{self, Node, check_kubelets_can_run};
use crate::process::isolate_environment;
use crate::reaper::{self, Reaper};
use crate::tools::Sources;
use crate::{Endpoint, Kind, Objects, Process, Version, cgroups, images, until};

/// For any one step of starting, on a busy machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(180);

#[derive(Clone, Debug, Default)]
pub struct Spec {
    pub version: Version,
    /// Nodes with a real kubelet, named `n1`, `n2` and so on. Any at all need root.
    pub kubelets: u8,
    pub gates: crate::Gates,
    /// Applied before the controller-manager starts, so that its garbage collector knows their CRDs
    /// at once.
    pub manifests: Vec<Value>,
}

/// A running cluster. Dropping it removes it in the background; [`Cluster::stop`] also waits for
/// that.
pub struct Cluster {
    host: Host,
    endpoint: Endpoint,
    objects: Objects,
    api_server: Mutex<Process>,
    others: [Process; 3],
    nodes: Vec<Node>,
    _forwarder: JoinSet<()>,
}

/// Starts the processes that run outside the nodes.
struct Host {
    control_plane: ControlPlane,
    hub: Option<Network>,
    reaper: Reaper,
}

impl Cluster {
    /// Fetches the programs if need be, and returns once pods can be scheduled.
    pub async fn start(spec: Spec) -> Result<Self> {
        let id = format!("gpu-dra-{}", &random_uuid()?[..8]);
        let dir = std::path::absolute(std::env::temp_dir())?.join(&id);
        let sources = Sources::from_environment()?;
        let hub =
            (spec.kubelets > 0).then(|| check_kubelets_can_run().and_then(|()| Network::hub()));
        let hub = hub.transpose()?;
        let programs = sources.kubernetes(spec.version)?;
        let runtime = hub.is_some().then(|| sources.container_runtime()).transpose()?;

        let kubelets = (1..=spec.kubelets).map(|number| Ok((format!("n{number}"), random_uuid()?)));
        let kubelets = kubelets.collect::<Result<Vec<_>>>()?;
        let cgroups = kubelets.iter().map(|(name, _)| cgroups::plan(&format!("{id}-{name}")));
        let cgroups = cgroups.collect::<Result<Vec<_>>>()?;
        let paths = cgroups.iter().flatten().map(|cgroup| cgroup.path.clone()).collect();
        // It holds the administrator's token.
        fs::DirBuilder::new().mode(0o700).create(&dir)?;
        let reaper = Reaper::start(reaper::Job { dir: dir.clone(), cgroups: paths })?;
        fs::create_dir(dir.join("logs"))?;
        let gates = dra_gates(spec.version, spec.gates);
        let host = Host {
            control_plane: ControlPlane::prepare(programs, gates.clone(), dir.clone(), &kubelets)?,
            hub,
            reaper,
        };

        let mut cluster = Self::start_control_plane(host, &spec.manifests).await?;
        if let (Some(hub), Some(runtime)) = (&cluster.host.hub, runtime) {
            let shared = node::Shared {
                programs: cluster.host.control_plane.programs.clone(),
                gates,
                runtime,
                images: images::build(&dir)?,
                hub: hub.clone(),
                api_server: cluster.host.control_plane.endpoint.clone(),
                objects: cluster.objects.clone(),
                dir,
            };
            for (number, ((name, token), cgroups)) in (1..).zip(kubelets.into_iter().zip(cgroups)) {
                cluster.nodes.push(Node::prepare(shared.clone(), number, name, &token, cgroups)?);
            }
            futures::future::try_join_all(cluster.nodes.iter().map(Node::power_on)).await?;
        }
        Ok(cluster)
    }

    async fn start_control_plane(host: Host, manifests: &[Value]) -> Result<Self> {
        let plane = &host.control_plane;
        let mut endpoint = plane.endpoint.clone();
        let mut forwarder = JoinSet::new();
        if let Some(hub) = &host.hub {
            let listener = TcpListener::bind((private_loopback()?, 0)).await?;
            let inside = std::mem::replace(&mut endpoint.address, listener.local_addr()?);
            forwarder.spawn(hub.clone().forward(listener, inside));
        }
        endpoint.write_kubeconfig(&plane.dir.join("kubeconfig"), &plane.admin_token)?;

        let etcd = host.component("etcd", &plane.etcd())?;
        let api_server = etcd.while_running(host.start_api_server(&endpoint)).await?;
        let objects = Objects::new(endpoint.client(&plane.admin_token)?);
        for manifest in manifests {
            install(&objects, manifest).await?;
        }
        let scheduler = host.component("kube-scheduler", &plane.scheduler()?)?;
        let manager = host.component("kube-controller-manager", &plane.controller_manager())?;
        let (api_server, others) = (Mutex::new(api_server), [etcd, scheduler, manager]);
        Ok(Self {
            host,
            endpoint,
            objects,
            api_server,
            others,
            nodes: Vec::new(),
            _forwarder: forwarder,
        })
    }

    pub fn version(&self) -> Version {
        self.host.control_plane.programs.version
    }

    /// A folder that goes with the cluster. Every process logs to `logs/NAME.log` in it.
    pub fn dir(&self) -> &Path {
        &self.host.control_plane.dir
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The administrator's kubeconfig, which works from anywhere on the machine.
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir().join("kubeconfig")
    }

    pub fn admin_token(&self) -> &str {
        &self.host.control_plane.admin_token
    }

    /// All objects, as the administrator.
    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    pub fn kubectl(&self) -> Command {
        let mut command = Command::new(self.host.control_plane.programs.bin.join("kubectl"));
        command
            .arg("--kubeconfig")
            .arg(self.kubeconfig())
            .arg("--cache-dir")
            .arg(self.dir().join("kubectl"));
        command
    }

    /// The nodes that have a kubelet.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Starts a program on the machine that ends with the cluster at the latest. It inherits no
    /// variable.
    pub fn spawn(&self, name: &str, command: &Command) -> Result<Process> {
        self.host.spawn(name, command)
    }

    /// Fails if a part of the control plane is not running.
    pub fn check_running(&self) -> Result<()> {
        self.api_server().check_running()?;
        self.others.iter().try_for_each(Process::check_running)
    }

    /// The control plane's processes, by name.
    pub fn control_plane(&self) -> [(&'static str, Process); 4] {
        let [etcd, scheduler, manager] = self.others.clone();
        [
            ("API server", self.api_server()),
            ("etcd", etcd),
            ("scheduler", scheduler),
            ("controller-manager", manager),
        ]
    }

    pub async fn stop_api_server(&self) {
        self.api_server().kill().await;
    }

    /// Starts the API server at its old address, unless it is running.
    pub async fn start_api_server(&self) -> Result<()> {
        if self.api_server().exit_status().is_some() {
            let started = self.host.start_api_server(&self.endpoint).await?;
            *self.api_server.lock().expect("not poisoned") = started;
        }
        Ok(())
    }

    fn api_server(&self) -> Process {
        self.api_server.lock().expect("not poisoned").clone()
    }

    /// Ends every process and removes every file and cgroup.
    pub async fn stop(&self) -> Result<()> {
        self.nodes.iter().for_each(Node::cut_power);
        self.host.reaper.finish().await
    }
}

impl Host {
    fn spawn(&self, name: &str, command: &Command) -> Result<Process> {
        let mut isolated = Command::new(command.get_program());
        isolate_environment(command, &mut isolated);
        isolated
            .args(command.get_args())
            .stdin(Stdio::null())
            .process_group(self.reaper.process_group());
        Process::spawn(isolated, self.control_plane.dir.join(format!("logs/{name}.log")))
    }

    fn component(&self, name: &str, command: &Command) -> Result<Process> {
        match &self.hub {
            Some(hub) => hub.within(|| self.spawn(name, command)),
            None => self.spawn(name, command),
        }
    }

    async fn start_api_server(&self, endpoint: &Endpoint) -> Result<Process> {
        let process = self.component("kube-apiserver", &self.control_plane.api_server())?;
        let ready = until("the API server", PATIENCE, async || {
            let client = endpoint.client(&self.control_plane.admin_token)?;
            Ok(client.request_text(http::Request::get("/readyz").body(Vec::new())?).await?)
        });
        process.while_running(ready).await?;
        Ok(process)
    }
}

/// Applies `manifest`; for a CRD, also waits until its kind is served.
async fn install(objects: &Objects, manifest: &Value) -> Result<()> {
    objects.apply(manifest.clone()).await?;
    if Kind::of(manifest)?.kind == "CustomResourceDefinition" {
        let text = |pointer| manifest.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let api_version = format!("{}/{}", text("/spec/group"), text("/spec/versions/0/name"));
        let kind = Kind::new(&api_version, text("/spec/names/kind"));
        ensure!(!kind.kind.is_empty(), "a CRD names no kind");
        until(kind.kind, PATIENCE, async || objects.list(kind).await).await?;
    }
    Ok(())
}
