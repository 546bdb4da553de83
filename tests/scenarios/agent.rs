//! The node agent under faults. Where no container is needed, the scenario plays the kubelet.

mod hardware;
mod kubelets;
mod operations;
mod people;
mod protocol;

use std::path::PathBuf;

use gpu_dra_crds::names::DRIVER;
use gpu_dra_crds::{Handle, InstanceState, NodeAllocationStateStatus};
use gpu_dra_e2e::prelude::*;
use gpu_dra_kubelet::client::Client;
use gpu_dra_kubelet::{Claim, Plugin};
use nvml_sim::{Instance, Machine};

pub use kubelets::CRASH_POINTS;

pub fn scenarios() -> Vec<Scenario> {
    [
        kubelets::scenarios(),
        protocol::scenarios(),
        people::scenarios(),
        hardware::scenarios(),
        operations::scenarios(),
    ]
    .concat()
}

const QUICK_RESCAN: &str = "--rescan-interval=1";

fn a100s(count: usize) -> Spec {
    Spec::new().mig_gpus(count, models::A100_SXM4_40GB)
}

/// A node's agent, and what a scenario does to it.
#[derive(Clone)]
struct Node {
    world: World,
    agent: Agent,
}

impl Node {
    async fn new(world: &World, name: &str, hardware: &Spec) -> Result<Self> {
        Ok(Self { world: world.clone(), agent: world.new_agent(name, hardware).await? })
    }

    async fn started(world: &World, name: &str, hardware: &Spec, flags: &[&str]) -> Result<Self> {
        let node = Self::new(world, name, hardware).await?;
        node.start(flags).await?;
        Ok(node)
    }

    async fn start(&self, flags: &[&str]) -> Result<()> {
        self.agent.start(flags).await?;
        self.agent.ready(&self.world).await
    }

    fn name(&self) -> &str {
        self.agent.node_name()
    }

    fn machine(&self) -> &Machine {
        self.agent.machine()
    }

    fn plugin(&self) -> Result<Plugin> {
        Ok(Plugin::new(&self.agent.kubelet_root()?, DRIVER))
    }

    fn checkpoint(&self) -> Result<PathBuf> {
        self.agent.checkpoint()
    }

    /// Creates a pod that can run only here, with one claim of these parameters.
    async fn pod(&self, name: &str, parameters: Value) -> Result<()> {
        let template = self.world.template(parameters).await?;
        self.world.create(pod(name).only_on(self.name()).template("c0", &template)).await.map(drop)
    }

    /// Creates a pod with a slice of the GPU with this index, and waits for its allocation.
    async fn slice(&self, name: &str, profile: &str, gpu: usize) -> Result<Claim> {
        let spec = json!({"profile": profile, "selector": {"index": gpu}});
        self.pod(name, mig_parameters(name, spec)).await?;
        self.claim_of(name).await
    }

    /// The pod's claim as the kubelet would name it, once it is allocated.
    async fn claim_of(&self, pod: &str) -> Result<Claim> {
        let name = self.world.claim_of(pod, "c0").await?;
        let handle = self.world.allocated(&name).await?.encode();
        let uid = self.world.get(kind::CLAIM, &name).await?["metadata"]["uid"].take();
        let namespace = self.world.namespace().into();
        Ok(Claim { namespace, name, uid: serde_json::from_value(uid)?, handle })
    }

    async fn kubelet(&self) -> Result<Client> {
        let connect = async || Ok(Client::connect(&self.plugin()?).await?);
        self.world.until("the plugin's sockets", connect).await
    }

    async fn try_prepare(&self, claim: &Claim) -> Result<Result<Vec<String>, String>> {
        let mut outcomes = self.kubelet().await?.prepare(std::slice::from_ref(claim)).await?;
        let outcome = outcomes.remove(&claim.uid).context("no answer for the claim")?;
        Ok(outcome.map_err(|refused| refused.0))
    }

    async fn prepare(&self, claim: &Claim) -> Result<()> {
        let ids = self.try_prepare(claim).await?.map_err(anyhow::Error::msg)?;
        ensure!(ids == [format!("k8s.gpu.resource.nvidia.com/claim={}", claim.uid)], "{ids:?}");
        Ok(())
    }

    async fn prepared_slice(&self, name: &str, profile: &str, gpu: usize) -> Result<Claim> {
        let claim = self.slice(name, profile, gpu).await?;
        self.prepare(&claim).await?;
        Ok(claim)
    }

    async fn unprepare(&self, claim: &Claim) -> Result<()> {
        let outcomes = self.kubelet().await?.unprepare(std::slice::from_ref(claim)).await?;
        outcomes[&claim.uid].clone().map_err(anyhow::Error::msg)
    }

    /// Ends a pod as a kubelet would.
    async fn end(&self, pod: &str, claim: &Claim) -> Result<()> {
        self.unprepare(claim).await?;
        self.world.delete_pod(pod).await
    }

    /// The instance that lies at the claim's position, by the simulator's own state.
    fn instance_of(&self, claim: &Claim) -> Result<Instance> {
        let handle = Handle::decode(&claim.handle)?;
        let slice = handle.allocation.slices().first().context("the claim has no slice")?;
        let gpus = self.machine().gpus()?.into_iter().filter(|gpu| gpu.uuid == slice.parent_uuid);
        let mut instances = gpus.flat_map(|gpu| gpu.instances);
        let found =
            instances.find(|it| it.start == slice.placement.start && it.profile == slice.profile);
        found
            .filter(|it| it.compute_instances.len() == 1)
            .context("the claim has no complete instance")
    }

    async fn reports(
        &self,
        what: &str,
        holds: impl Fn(&NodeAllocationStateStatus) -> bool,
    ) -> Result<NodeAllocationStateStatus> {
        let check = async || {
            let mut status = self.world.node_state(self.name()).await?.status;
            let holds = holds(&status);
            status.allocatable_devices.retain(|device| holds || device.gpu.is_some());
            ensure!(holds, "its status is {}", json!(status));
            Ok(status)
        };
        self.world.until(&format!("{} to report {what}", self.name()), check).await
    }

    /// Waits until the condition is False for this reason, and returns its message.
    async fn complains(&self, condition: &str, reason: &str) -> Result<String> {
        let message = |status: &NodeAllocationStateStatus| {
            let found = status.condition(condition).filter(|it| it.status == "False");
            found.filter(|it| it.reason == reason).map(|it| it.message.clone())
        };
        message(&self.reports(reason, |it| message(it).is_some()).await?).context("it is gone")
    }

    /// Waits until the GPUs are unavailable for these reasons; `""` stands for available.
    async fn reports_gpus(&self, reasons: &[&str]) -> Result<NodeAllocationStateStatus> {
        let holds = |status: &NodeAllocationStateStatus| {
            let found =
                status.gpus().map(|gpu| gpu.unavailable.as_ref().map_or("", |it| &it.reason));
            found.eq(reasons.iter().copied())
        };
        self.reports(&format!("{reasons:?}"), holds).await
    }

    async fn reports_states(&self, expected: &[InstanceState]) -> Result<()> {
        let holds = |status: &NodeAllocationStateStatus| {
            status.gpus().flat_map(|gpu| &gpu.instances).map(|it| &it.state).eq(expected)
        };
        self.reports(&format!("{expected:?}"), holds).await.map(drop)
    }

    /// Waits until nothing of ours is left on the GPUs, in the status or on disk.
    async fn is_left_clean(&self) -> Result<()> {
        self.reports("no claims", |status| status.prepared_claims.is_empty()).await?;
        self.world
            .until(&format!("{} to be clean", self.name()), async || {
                let (instances, files) = (self.machine().instances()?, self.agent.cdi_files()?);
                ensure!(instances.iter().all(|it| it.by_hand), "it has {instances:?}");
                ensure!(
                    files.is_empty() && !self.checkpoint()?.exists(),
                    "a checkpoint or {files:?}"
                );
                Ok(())
            })
            .await
    }

    async fn leave_nothing(&self) -> Result<()> {
        self.world.leave_nothing().await?;
        self.is_left_clean().await
    }
}

fn contains(text: &str, parts: &[&str]) -> Result<()> {
    ensure!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
    Ok(())
}
