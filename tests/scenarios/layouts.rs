//! Layouts and MIG mode on demand, with real agents.

mod admin;
mod changes;
mod faults;
mod on_demand;

use gpu_dra_crds::names::DEFAULT_NAMESPACE;
use gpu_dra_crds::{AllocatableGpu, NodeAllocationStateStatus};
use gpu_dra_e2e::kind::Kind;
use gpu_dra_e2e::{build, prelude::*};
use nvml_sim::{Calls, Machine};

pub fn scenarios() -> Vec<Scenario> {
    [admin::scenarios(), changes::scenarios(), faults::scenarios(), on_demand::scenarios()].concat()
}

const CONFIG_MAP: &str = "gpu-dra-layouts";
pub const WITH_LAYOUTS: [&str; 2] = ["--layout-config=gpu-dra-layouts", "--rescan-interval=1"];
const STATE: &str = "nvidia.com/mig.config.state";
const CONDITION: &str = "LayoutApplied";

/// Long enough for two rescans, and for the controller to have acted if it were going to.
const A_WHILE: std::time::Duration = std::time::Duration::from_millis(2500);

const FILE: &str = r#"version: v1
mig-configs:
  all-disabled: [{devices: all, mig-enabled: false}]
  one-4g: [{devices: all, mig-enabled: true, mig-devices: {4g.20gb: 1}}]
  two-4g: [{devices: all, mig-enabled: true, mig-devices: {4g.20gb: 2}}]
  two-3g: [{devices: all, mig-enabled: true, mig-devices: {3g.20gb: 2}}]
  all-1g: [{devices: all, mig-enabled: true, mig-devices: {1g.5gb: 7}}]
  divided: [{devices: all, mig-enabled: true, mig-devices: {1c.2g.10gb: 2, 4g.20gb: 1}}]
  second-3g: [{devices: [1], mig-enabled: true, mig-devices: {3g.20gb: 2}}]
  third-1g: [{devices: [2], mig-enabled: true, mig-devices: {1g.6gb: 4}}]
  hopper: [{devices: [1], mig-enabled: true, mig-devices: {3g.40gb: 1, 1g.10gb: 1}}]
  by-model:
    - {device-filter: "0x20B010DE", devices: all, mig-enabled: false}
    - {device-filter: "0x20B510DE", devices: [0], mig-enabled: true, mig-devices: {7g.80gb: 1}}
    - {device-filter: ["0x20B510DE"], devices: [1], mig-enabled: true, mig-devices: {1g.10gb+me: 1}}
"#;

fn a100s(count: usize) -> Spec {
    Spec::new().mig_gpus(count, models::A100_PCIE_40GB)
}

fn mode_calls() -> Calls {
    Calls::to("nvmlDeviceSetMigMode")
}

async fn save(world: &World, file: &str) -> Result<()> {
    let mut map = build::object(kind::CONFIG_MAP, CONFIG_MAP, Value::Null);
    map["data"] = json!({"config.yaml": file});
    world.in_driver_namespace().apply(map).await.map(drop)
}

/// Saves [`FILE`] and grants the agents what layouts need.
pub async fn allow_layouts(world: &World) -> Result<()> {
    save(world, FILE).await?;
    world.apply_all(world.site().layout_manifests()?).await?;
    let review = Kind::new("authorization.k8s.io/v1", "SubjectAccessReview");
    let user = format!("system:serviceaccount:{DEFAULT_NAMESPACE}:gpu-dra-agent");
    for action in [
        json!({"verb": "patch", "resource": "nodes"}),
        json!({"verb": "watch", "resource": "configmaps", "namespace": DEFAULT_NAMESPACE, "name": CONFIG_MAP}),
    ] {
        let question =
            build::object(review, "", json!({"user": user, "resourceAttributes": action}));
        let is_granted = async || {
            ensure!(world.create(question.clone()).await?["status"]["allowed"] == true);
            Ok(())
        };
        world.until("the roles to act", is_granted).await?;
    }
    Ok(())
}

fn mentions(text: &str, parts: &[&str]) -> Result<()> {
    let missing: Vec<_> = parts.iter().filter(|part| !text.contains(**part)).collect();
    ensure!(missing.is_empty(), "{missing:?} is not in:\n{text}");
    Ok(())
}

/// A node with an agent, as its administrator sees it.
struct Host<'a> {
    world: &'a World,
    agent: Agent,
}

impl<'a> Host<'a> {
    async fn start(world: &'a World, name: &str, hardware: &Spec, flags: &[&str]) -> Result<Self> {
        let agent = world.new_agent(name, hardware).await?;
        agent.start(flags).await?;
        agent.ready(world).await?;
        Ok(Self { world, agent })
    }

    /// The node `n1` with layouts switched on, and a controller.
    async fn with_layouts(world: &'a World, hardware: &Spec) -> Result<Self> {
        allow_layouts(world).await?;
        world.start_controller(&["--leader-elect=false"]).await?;
        Self::start(world, "n1", hardware, &WITH_LAYOUTS).await
    }

    fn machine(&self) -> &Machine {
        self.agent.machine()
    }

    async fn label(&self, key: &str, value: Value) -> Result<()> {
        let patch = json!({"metadata": {"labels": {key: value}}});
        self.world.patch(kind::NODE, self.agent.node_name(), patch).await.map(drop)
    }

    async fn ask_for(&self, config: &str) -> Result<()> {
        self.label("nvidia.com/mig.config", config.into()).await
    }

    async fn status(&self) -> Result<NodeAllocationStateStatus> {
        Ok(self.world.node_state(self.agent.node_name()).await?.status)
    }

    async fn state(&self) -> Result<Value> {
        Ok(self.world.get(kind::NODE, self.agent.node_name()).await?["metadata"]["labels"][STATE]
            .take())
    }

    /// Waits for this state label, and for a condition whose message has these parts.
    async fn says(&self, state: &str, parts: &[&str]) -> Result<String> {
        let said = async || {
            let condition =
                self.status().await?.condition(CONDITION).cloned().context("no condition")?;
            let label = self.state().await?;
            ensure!(label == state, "it is {label}, with {condition:?}");
            ensure!((condition.status == "True") == (state == "success"), "it has {condition:?}");
            mentions(&condition.message, parts).map(|()| condition.message)
        };
        self.world.until(&format!("the state {state}"), said).await
    }

    /// Waits until the hardware is like this, and then until the layout counts as applied.
    async fn applies(&self, config: &str, gpus: &[&str]) -> Result<()> {
        self.ask_for(config).await?;
        self.becomes(gpus).await?;
        self.says("success", &[]).await.map(drop)
    }

    /// Each GPU by the simulator's own state: `off`, or its profiles with the number of compute
    /// instances of those that have not exactly one.
    fn hardware(&self) -> Result<Vec<String>> {
        let describe = |it: &nvml_sim::Instance| match it.compute_instances.len() {
            1 => it.profile.clone(),
            count => format!("{}/{count}", it.profile),
        };
        let gpus = self.machine().gpus()?.into_iter().map(|gpu| {
            let mut profiles: Vec<_> = gpu.instances.iter().map(describe).collect();
            profiles.sort();
            if gpu.mig_enabled { profiles.join(" ") } else { "off".into() }
        });
        Ok(gpus.collect())
    }

    fn is(&self, gpus: &[&str]) -> Result<()> {
        let hardware = self.hardware()?;
        ensure!(hardware == gpus, "it is {hardware:?}");
        Ok(())
    }

    async fn becomes(&self, gpus: &[&str]) -> Result<()> {
        self.world.until(&format!("the GPUs to be {gpus:?}"), async || self.is(gpus)).await
    }

    /// Waits until the report of this GPU meets `condition`.
    async fn reports(
        &self,
        index: usize,
        condition: impl Fn(&AllocatableGpu) -> bool,
    ) -> Result<AllocatableGpu> {
        let reported = async || {
            let gpu = self.status().await?.gpus().nth(index).cloned().context("no such GPU")?;
            ensure!(condition(&gpu), "it is {}", json!(gpu));
            Ok(gpu)
        };
        self.world.until(&format!("the report of GPU {index}"), reported).await
    }

    /// Fails if a GPU is changed for a while, or if one of these pods is bound.
    async fn rests(&self, waiting: &[&str]) -> Result<()> {
        let changes = self.machine().count(Calls::changes())?;
        let is_quiet = async || {
            ensure!(self.machine().count(Calls::changes())? == changes, "a GPU was changed");
            for pod in waiting {
                ensure!(self.world.node_of(pod).await?.is_none(), "{pod} was bound");
            }
            Ok(())
        };
        self.world.throughout(A_WHILE, is_quiet).await
    }

    /// Creates a pod with a slice of one GPU, and waits until it is bound and has its device.
    async fn run(&self, name: &str, profile: &str, gpu: usize) -> Result<Vec<gpu_dra_e2e::Device>> {
        let spec = json!({"profile": profile, "selector": {"index": gpu}});
        let template = self.world.template(mig_parameters(name, spec)).await?;
        self.world
            .create(pod(name).only_on(self.agent.node_name()).template("c0", &template))
            .await?;
        self.world.bound(name).await?;
        self.world.granted(name, "main").await
    }

    /// Deletes a pod, and waits until the agent has let go of all claims but `others`.
    async fn end(&self, pod: &str, others: usize) -> Result<()> {
        self.world.delete_pod(pod).await?;
        let released = async || {
            let state = self.world.node_state(self.agent.node_name()).await?;
            let held = state.status.prepared_claims.len().max(state.spec.allocated_claims.len());
            ensure!(held == others, "{held} claims are left");
            Ok(())
        };
        self.world.until("the release", released).await
    }
}
