//! A controller or agent process that a scenario starts, stops and interferes with.

use std::ffi::OsString;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};
use dev_cluster::{Process, Signal};
use gpu_dra_crds::names::DEFAULT_NAMESPACE;
use serde_json::json;

use crate::agent::Host;
use crate::released::Build;
use crate::world::PATIENCE;
use crate::{Proxy, Site};

pub(crate) const CONTROLLER: &str = "gpu-dra-controller";
pub(crate) const AGENT: &str = "gpu-dra-agent";
pub(crate) const PLUGIN: &str = "kubectl-gpu";

/// Who a daemon is to the API server. Each has a ServiceAccount of its own name; the plugin is run
/// by the administrator.
#[derive(Clone)]
pub(crate) struct Identity {
    pub site: Arc<Site>,
    pub program: &'static str,
    pub node: Option<String>,
}

impl Identity {
    async fn token(&self) -> Result<String> {
        match self.program {
            PLUGIN => Ok(self.site.cluster.admin_token().to_owned()),
            account => self.site.token(account, self.node.as_deref()).await,
        }
    }

    pub async fn client(&self) -> Result<kube::Client> {
        self.site.cluster.endpoint().client(&self.token().await?)
    }
}

/// One daemon through all its restarts, which share a log and a proxy.
#[derive(Clone)]
pub struct Daemon(Arc<Inner>);

struct Inner {
    name: String,
    identity: Identity,
    /// The node of an agent.
    host: Option<Arc<Host>>,
    proxy: Option<Proxy>,
    last: Mutex<Run>,
}

#[derive(Default)]
struct Run {
    process: Option<Process>,
    flags: Vec<String>,
}

impl Daemon {
    pub(crate) async fn new(
        name: String,
        identity: Identity,
        host: Option<Arc<Host>>,
        proxied: bool,
    ) -> Result<Self> {
        let proxy = if proxied { Some(Proxy::start(identity.clone()).await?) } else { None };
        Ok(Self(Arc::new(Inner { name, identity, host, proxy, last: Mutex::default() })))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Kills the running process, if any, and starts one with `flags`.
    pub async fn start(&self, flags: &[&str]) -> Result<()> {
        self.start_with_env(flags, &[]).await
    }

    /// Like [`Self::start`]. The variables apply to this process only, not to a later restart.
    pub async fn start_with_env(&self, flags: &[&str], env: &[(&str, &str)]) -> Result<()> {
        self.start_build(&Build::Present, flags, env).await
    }

    /// Like [`Self::start_with_env`], for either build. A later restart runs the present one.
    pub async fn start_build(
        &self,
        build: &Build,
        flags: &[&str],
        env: &[(&str, &str)],
    ) -> Result<()> {
        self.kill().await;
        let Inner { name, identity, host, proxy, .. } = &*self.0;
        host.iter().try_for_each(|host| host.load_kernel_module())?;
        let fixed_flags = host.as_ref().map_or(Ok(Vec::new()), |host| host.flags())?;
        let cluster = &identity.site.cluster;
        let kubeconfig = cluster.dir().join(format!("{name}.kubeconfig"));
        match proxy {
            Some(proxy) => dev_cluster::write_kubeconfig(
                &kubeconfig,
                json!({"server": proxy.url()}),
                json!({}),
            )?,
            None => cluster.endpoint().write_kubeconfig(&kubeconfig, &identity.token().await?)?,
        }

        let mut command = build.command(identity.program, host.as_ref().map(|it| &it.machine))?;
        let given = |fixed: &[OsString]| {
            flags.iter().any(|flag| fixed[0] == flag.split('=').next().unwrap_or(flag))
        };
        let is_needed = |fixed: &&[OsString]| !given(fixed) && build.has_flag(&fixed[0]);
        command.args(fixed_flags.chunks(2).filter(is_needed).flatten()).args(flags);
        command.env("KUBECONFIG", kubeconfig).env("NAMESPACE", DEFAULT_NAMESPACE);
        command.envs(identity.node.iter().map(|node| ("NODE_NAME", node)));
        command
            .envs(std::env::var("RUST_LOG").ok().map(|filter| ("RUST_LOG", filter)))
            .envs(env.iter().copied());
        let process =
            match cluster.nodes().iter().find(|node| Some(node.name()) == identity.node.as_deref())
            {
                Some(node) => node.spawn(name, &command)?,
                None => cluster.spawn(name, &command)?,
            };
        if let Some(proxy) = proxy {
            proxy.set_client(process.clone());
        }
        *self.last() = Run {
            process: Some(process),
            flags: flags.iter().map(|&flag| flag.to_owned()).collect(),
        };
        Ok(())
    }

    /// Kills the running process, if any, and starts one with the same flags.
    pub async fn restart(&self) -> Result<()> {
        let flags = self.last().flags.clone();
        self.start(&flags.iter().map(String::as_str).collect::<Vec<_>>()).await
    }

    /// `kill -9`.
    pub async fn kill(&self) {
        if let Ok(process) = self.process() {
            process.kill().await;
        }
    }

    /// Asks it to stop, as the kubelet does, and waits for that.
    pub async fn stop(&self) -> Result<ExitStatus> {
        self.process()?.signal(Signal::SIGTERM);
        self.exited().await
    }

    pub fn freeze(&self) -> Result<()> {
        self.process().map(|process| process.signal(Signal::SIGSTOP))
    }

    pub fn thaw(&self) -> Result<()> {
        self.process().map(|process| process.signal(Signal::SIGCONT))
    }

    /// Waits for the process to end.
    pub async fn exited(&self) -> Result<ExitStatus> {
        tokio::time::timeout(PATIENCE, self.process()?.exited())
            .await
            .context(format!("{} goes on", self.name()))
    }

    pub fn is_running(&self) -> bool {
        self.process().is_ok_and(|process| process.exit_status().is_none())
    }

    /// The newest process.
    pub fn process(&self) -> Result<Process> {
        self.last().process.clone().with_context(|| format!("{} has not been started", self.name()))
    }

    pub fn log(&self) -> String {
        self.process().map(|process| process.log()).unwrap_or_default()
    }

    /// Waits until the log holds `text`.
    pub async fn logged(&self, text: &str) -> Result<()> {
        let found = async || self.log().find(text).map(drop).context("it has not");
        dev_cluster::until(&format!("{} to log {text:?}", self.name()), PATIENCE, found).await
    }

    /// # Panics
    /// In a world without proxies.
    pub fn proxy(&self) -> &Proxy {
        self.0.proxy.as_ref().expect("this world connects its daemons directly")
    }

    /// Fails if it has ever panicked, or made a request that its ServiceAccount may not.
    pub(crate) fn check_conduct(&self) -> Result<()> {
        ensure!(!self.log().contains("panicked at"), "{} panicked", self.name());
        let denials = self.0.proxy.iter().flat_map(Proxy::denials).take(1).collect::<String>();
        ensure!(
            denials.is_empty(),
            "manifests/rbac does not allow what {} asked: {denials}",
            self.name()
        );
        Ok(())
    }

    pub(crate) fn recent_requests(&self) -> Vec<String> {
        let work: Vec<_> =
            self.0.proxy.iter().flat_map(Proxy::requests).filter(crate::Seen::is_work).collect();
        work[work.len().saturating_sub(12)..].iter().map(ToString::to_string).collect()
    }

    fn last(&self) -> MutexGuard<'_, Run> {
        self.0.last.lock().expect("not poisoned")
    }
}
