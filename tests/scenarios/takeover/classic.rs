//! Plays NVIDIA's classic driver, which is not run here: it leaves the objects, instances and files that that would.

use std::collections::BTreeMap;
use std::fs;

use gpu_dra_crds::names::{DRIVER, FINALIZER};
use gpu_dra_e2e::kind::Kind;
use gpu_dra_e2e::manifests::{self, name};
use gpu_dra_e2e::{build, prelude::*};
use gpu_dra_kubelet::{Claim, Device, Driver, Plugin};
use nvml_sim::Instance;
use tokio::task::JoinSet;

pub const STATE: Kind = Kind::new("nas.gpu.resource.nvidia.com/v1alpha1", "NodeAllocationState");
pub const STATE_CRD: &str = "nodeallocationstates.nas.gpu.resource.nvidia.com";
pub const NAMESPACE: &str = "nvidia-dra-driver";
const CDI_KIND: &str = "k8s.gpu.resource.nvidia.com/claim";

/// As little of the classic CRD as tells it from ours: its version, its singular, and a status that is a string.
pub fn minimal_crds() -> Result<Vec<Value>> {
    let properties = json!({
        "spec": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
        "status": {"type": "string"},
    });
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": properties}});
    let spec = json!({
        "group": "nas.gpu.resource.nvidia.com",
        "names": {"kind": STATE.kind, "plural": "nodeallocationstates", "singular": "nas"},
        "scope": "Namespaced",
        "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
    });
    Ok(vec![build::object(kind::CRD, STATE_CRD, spec)])
}

/// NVIDIA's own CRDs if they lie beside the checkout.
pub fn best_crds() -> Result<Vec<Value>> {
    manifests::compat("crds").map_or_else(minimal_crds, manifests::read)
}

/// Turns the cluster into one that NVIDIA's driver was installed in.
pub async fn install(world: &World, crds: Vec<Value>) -> Result<()> {
    world.spoil_cluster();
    world.delete(kind::CRD, STATE_CRD).await?;
    world.gone(kind::CRD, STATE_CRD).await?;
    world.apply_all(crds).await?;
    world.apply_all([build::object(kind::NAMESPACE, NAMESPACE, Value::Null)]).await?;
    world.until("the classic CRD", async || world.list(STATE).await).await.map(drop)
}

/// A node as the classic driver keeps it. Its `agent` is only the hardware until the scenario starts it.
pub struct Node {
    pub agent: Agent,
    world: World,
    spec: Value,
    /// The device nodes of each prepared claim, by its uid.
    device_nodes: BTreeMap<String, Vec<Value>>,
}

impl Node {
    pub async fn new(world: &World, name: &str, hardware: &Spec) -> Result<Self> {
        let agent = world.new_agent(name, hardware).await?;
        let spec = json!({"allocatedClaims": {}, "preparedClaims": {}});
        Ok(Self { agent, world: world.clone(), spec, device_nodes: BTreeMap::new() })
    }

    /// Allocates and prepares a whole GPU.
    pub async fn give_gpu(&mut self, claim: &str, gpu: usize) -> Result<()> {
        let gpu = self.agent.machine().gpu(gpu)?;
        let devices = json!([{"uuid": gpu.uuid}]);
        let sharing = json!({"strategy": "TimeSlicing"});
        let uid =
            self.allocate(claim, "gpu", json!({"devices": devices, "sharing": sharing})).await?;
        self.spec["preparedClaims"][&uid] = json!({"gpu": {"devices": devices}});
        self.device_nodes
            .insert(uid, vec![device_node(&format!("nvidia{}", gpu.minor), 195, gpu.minor)]);
        Ok(())
    }

    /// Allocates a slice. The classic driver cuts it only at prepare.
    pub async fn promise_slice(
        &mut self,
        claim: &str,
        gpu: usize,
        profile: &str,
        start: u32,
    ) -> Result<String> {
        let gpu = self.agent.machine().gpu(gpu)?;
        let size = gpu.model().profile(profile).context("no such profile")?.size;
        let slice = json!({"parentUUID": gpu.uuid, "profile": profile, "placement": {"start": start, "size": size}});
        self.allocate(claim, "mig", json!({"devices": [slice]})).await
    }

    /// Allocates and prepares a slice.
    pub async fn give_slice(
        &mut self,
        claim: &str,
        gpu: usize,
        profile: &str,
        start: u32,
    ) -> Result<Instance> {
        let uid = self.promise_slice(claim, gpu, profile, start).await?;
        let machine = self.agent.machine();
        let (instance, minor) = (machine.cut(gpu, profile, start)?, machine.gpu(gpu)?.minor);
        let mut prepared = self.spec["allocatedClaims"][&uid]["mig"].clone();
        prepared["devices"][0]["uuid"] = instance.uuid().into();
        self.spec["preparedClaims"][&uid] = json!({"mig": prepared});

        let capability = |compute| {
            let (major, minor) = nvml_sim::capability_device(minor, instance.id, compute);
            device_node(&format!("nvidia-caps/nvidia-cap{minor}"), major, minor)
        };
        let nodes = vec![
            device_node(&format!("nvidia{minor}"), 195, minor),
            capability(None),
            capability(Some(0)),
        ];
        self.device_nodes.insert(uid, nodes);
        Ok(instance)
    }

    /// Creates a claim that is allocated here, without a handle.
    async fn allocate(
        &mut self,
        claim_name: &str,
        device_kind: &str,
        devices: Value,
    ) -> Result<String> {
        let created = self
            .world
            .create(claim(claim_name).with(json!({"metadata": {"finalizers": [FINALIZER]}})))
            .await?;
        let here =
            json!({"key": "metadata.name", "operator": "In", "values": [self.agent.node_name()]});
        let allocation = json!({"availableOnNodes": {"nodeSelectorTerms": [{"matchFields": [here]}]}, "shareable": true});
        self.world
            .patch_status(
                kind::CLAIM,
                claim_name,
                json!({"driverName": DRIVER, "allocation": allocation}),
            )
            .await?;
        let uid = created["metadata"]["uid"].as_str().context("no uid")?.to_owned();
        let info = json!({"namespace": self.world.namespace(), "name": name(&created), "uid": uid});
        self.spec["allocatedClaims"][&uid] = json!({"claimInfo": info, device_kind: devices});
        Ok(uid)
    }

    /// Writes the NodeAllocationState with this status, and returns it.
    pub async fn report(&self, status: &str) -> Result<Value> {
        let name = self.agent.node_name();
        let uid = self.world.get(kind::NODE, name).await?["metadata"]["uid"].take();
        let mut state = build::object(STATE, name, self.spec.clone());
        state["metadata"]["ownerReferences"] =
            json!([{"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}]);
        state["status"] = status.into();
        self.world.in_namespace(NAMESPACE).apply(state).await
    }

    /// Writes the prepared claims' CDI files, and serves the node's kubelet until the result is shut down.
    pub fn serve_kubelet(&self) -> Result<JoinSet<gpu_dra_kubelet::SocketError>> {
        let machine = self.agent.machine();
        let files = [machine.library(), machine.library().with_file_name("libcuda.so.1")];
        let mut mounts = vec![mount(&machine.driver_root().join("usr/bin/nvidia-smi"), "/usr/bin")];
        for library in files {
            mounts.push(mount(&library.canonicalize()?, "/usr/lib64"));
        }
        fs::create_dir_all(self.agent.cdi_root()?)?;
        for (uid, nodes) in &self.device_nodes {
            let spec = json!({
                "cdiVersion": "0.5.0",
                "kind": CDI_KIND,
                "devices": [{"name": uid, "containerEdits": {"deviceNodes": nodes}}],
                "containerEdits": {"deviceNodes": [device_node("nvidiactl", 195, 255)], "mounts": mounts},
            });
            let file = format!("{}_{uid}.yaml", CDI_KIND.replace('/', "-"));
            fs::write(self.agent.cdi_root()?.join(file), spec.to_string())?;
        }

        // The kubelet must find the plugin's socket under the path that this process knows it by.
        let root = self.world.cluster().dir().join("classic");
        fs::create_dir(&root)?;
        std::os::unix::fs::symlink(
            self.agent.kubelet_root()?.join("plugins_registry"),
            root.join("plugins_registry"),
        )?;
        let mut server = JoinSet::new();
        server.spawn(async move { Plugin::new(&root, DRIVER).serve(AlreadyPrepared).await });
        Ok(server)
    }
}

struct AlreadyPrepared;

impl Driver for AlreadyPrepared {
    async fn prepare(&self, claim: Claim) -> Result<Vec<Device>> {
        Ok(vec![format!("{CDI_KIND}={}", claim.uid).into()])
    }

    async fn unprepare(&self, _: Claim) -> Result<()> {
        anyhow::bail!("releasing is left to gpu-dra")
    }
}

fn device_node(name: &str, major: u32, minor: u32) -> Value {
    json!({"path": format!("/dev/{name}"), "type": "c", "major": major, "minor": minor})
}

fn mount(file: &std::path::Path, folder: &str) -> Value {
    let inside = std::path::Path::new(folder).join(file.file_name().unwrap_or_default());
    json!({"hostPath": file, "containerPath": inside, "options": ["ro", "bind"]})
}
