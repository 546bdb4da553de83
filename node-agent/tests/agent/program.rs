//! A node on which the real program runs, with the simulator and an API server that hangs up on
//! every call.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gpu_dra_crds::names::DRIVER;
use gpu_dra_crds::{Allocation, Handle, Placement};
use gpu_dra_kubelet::client::Client;
use gpu_dra_kubelet::{Claim, Plugin};
use nvml_sim::{Machine, Spec, models};
use serde_json::{Value, json};

pub const DEADLINE: Duration = Duration::from_secs(90);

pub struct Node {
    dir: tempfile::TempDir,
    pub machine: Machine,
    api_server: SocketAddr,
    agent: Option<Child>,
}

impl Node {
    pub fn new(spec: Spec) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let machine = Machine::create(dir.path().join("driver"), &spec).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let api_server = listener.local_addr().unwrap();
        std::thread::spawn(move || listener.incoming().for_each(drop));
        Self { dir, machine, api_server, agent: None }
    }

    pub fn a100() -> Self {
        Self::new(Spec::new().mig_gpus(1, models::A100_SXM4_40GB))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn plugin(&self) -> Plugin {
        Plugin::new(&self.path("kubelet"), DRIVER)
    }

    /// Variables name the node's own places, so that a test's flags can override them.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-dra-agent"));
        let places = [
            ("DRIVER_ROOT", "driver"),
            ("PROC_ROOT", "driver/proc"),
            ("KUBELET_ROOT", "kubelet"),
            ("CDI_ROOT", "cdi"),
            ("HOOK_ROOT", "hook"),
            ("MPS_ROOT", "mps"),
            ("KUBECONFIG", "kubeconfig"),
        ];
        command.env_clear().envs(places.map(|(name, place)| (name, self.path(place))));
        command.args(arguments).stdin(Stdio::null());
        command
    }

    /// What the program prints, or what it complains of.
    pub fn run(&self, arguments: &[&str]) -> Result<String, String> {
        let output = self.command(arguments).output().unwrap();
        let text = |bytes| self.anonymous(&String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    /// Takes out what differs from run to run.
    pub fn anonymous(&self, text: &str) -> String {
        let mut text = text.replace(self.dir.path().to_str().unwrap(), "/node");
        for gpu in self.machine.gpus().unwrap() {
            text = text.replace(&gpu.uuid, &format!("GPU-{}", gpu.index));
            for device in gpu.instances.iter().flat_map(|it| &it.compute_instances) {
                text = text.replace(&device.uuid, "MIG-x");
            }
        }
        text.replace(std::env::consts::ARCH, "ARCH")
    }

    pub fn slice(&self, profile: &str, start: u32, size: u32) -> Allocation {
        Allocation::slice(&self.machine.gpu(0).unwrap().uuid, profile, Placement { start, size })
    }

    /// Writes a checkpoint from before a reboot that gives the claim `c1` these devices.
    pub fn remember_claim(&self, devices: &Allocation) {
        let mut record = serde_json::to_value(devices).unwrap();
        record["claimInfo"] = json!({"namespace": "ml", "name": "train", "uid": "c1"});
        let checkpoint = json!({
            "version": 1, "bootId": "earlier", "claims": {"c1": record}, "instances": [], "faults": {},
        });
        fs::create_dir_all(self.plugin().directory()).unwrap();
        fs::write(self.plugin().directory().join("checkpoint.json"), checkpoint.to_string())
            .unwrap();
    }

    /// Starts the agent with that checkpoint.
    pub async fn boot(&mut self, devices: &Allocation, arguments: &[&str]) -> (Client, Claim) {
        self.remember_claim(devices);
        let server = format!("http://{}", self.api_server);
        let kubeconfig = json!({
            "clusters": [{"name": "c", "cluster": {"server": server}}],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "current-context": "c",
        });
        fs::write(self.path("kubeconfig"), kubeconfig.to_string()).unwrap();
        let log = fs::File::create(self.path("log")).unwrap();
        self.agent =
            Some(self.command(arguments).env("NODE_NAME", "n1").stderr(log).spawn().unwrap());

        let started = Instant::now();
        let client = loop {
            match Client::connect(&self.plugin()).await {
                Ok(client) => break client,
                Err(error) => assert!(started.elapsed() < DEADLINE, "{error}: {}", self.log()),
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        };
        let handle = Handle { node: "n1".into(), allocation: devices.clone() }.encode();
        (client, Claim { namespace: "ml".into(), name: "train".into(), uid: "c1".into(), handle })
    }

    /// Prepares a claim for these devices, and returns its CDI spec.
    pub async fn spec(&mut self, devices: &Allocation, arguments: &[&str]) -> Value {
        let (kubelet, claim) = self.boot(devices, arguments).await;
        let ids = kubelet.prepare(&[claim]).await.unwrap().remove("c1").unwrap();
        assert_eq!(ids, Ok(vec!["k8s.gpu.resource.nvidia.com/claim=c1".into()]), "{}", self.log());
        self.written_spec()
    }

    pub fn written_spec(&self) -> Value {
        let file = self.path("cdi/k8s.gpu.resource.nvidia.com-claim_c1.json");
        serde_json::from_str(&self.anonymous(&fs::read_to_string(file).unwrap())).unwrap()
    }

    pub fn log(&self) -> String {
        self.anonymous(&fs::read_to_string(self.path("log")).unwrap())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Some(agent) = &mut self.agent {
            agent.kill().unwrap();
            agent.wait().unwrap();
        }
    }
}

/// Waits until the condition holds.
#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < DEADLINE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn each<'a>(list: &'a Value, key: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|item| item[key].as_str().unwrap()).collect()
}

pub fn host_path_of<'a>(spec: &'a Value, in_container: &str) -> Option<&'a str> {
    let mut mounts = spec["containerEdits"]["mounts"].as_array().unwrap().iter();
    mounts.find(|mount| mount["containerPath"] == in_container)?["hostPath"].as_str()
}
