//! Pods, their claims and their containers.

use anyhow::{Context, Result, ensure};
use gpu_dra_crds::Handle;
use serde_json::{Value, json};

use super::World;
use crate::build::v1;
use crate::manifests::{items, name};
use crate::{build, kind};

impl World {
    /// Applies `parameters` and a template of the same name that refers to them, and returns that
    /// name.
    pub async fn template(&self, parameters: Value) -> Result<String> {
        let template = match self.is_v1() {
            true => v1::claim(name(&parameters)).parameters(&parameters).template(),
            false => build::claim(name(&parameters)).parameters(&parameters).template(),
        };
        self.apply(template).await?;
        Ok(name(&self.apply(parameters).await?).to_owned())
    }

    /// A pod in the form that the cluster takes.
    pub fn pod(&self, name: &str) -> build::Pod {
        if self.is_v1() { v1::pod(name) } else { build::pod(name) }
    }

    /// A template for one slice of `profile`.
    pub async fn mig_template(&self, profile: &str) -> Result<String> {
        let template = profile.replace('+', "-");
        if self.is_v1() {
            self.apply(v1::claim(&template).mig("mig", profile).template()).await?;
            return Ok(template);
        }
        self.template(build::mig_parameters(&template, json!({"profile": profile}))).await
    }

    /// Creates a pod with one claim for each of `profiles`, known in the pod as `c0`, `c1` and so
    /// on.
    pub async fn mig_pod(&self, name: &str, profiles: &[&str]) -> Result<Value> {
        let mut pod = self.pod(name);
        for (index, profile) in profiles.iter().enumerate() {
            pod = pod.template(&format!("c{index}"), &self.mig_template(profile).await?);
        }
        self.create(pod).await
    }

    /// A template for one whole GPU.
    pub async fn gpu_template(&self) -> Result<String> {
        let template = if self.is_v1() {
            v1::claim("whole-gpu").gpu("gpu").template()
        } else {
            build::claim("whole-gpu").template()
        };
        Ok(name(&self.apply(template).await?).to_owned())
    }

    /// Creates a pod with a claim, known in the pod as `c0`, for one whole GPU.
    pub async fn gpu_pod(&self, name: &str) -> Result<Value> {
        self.create(self.pod(name).template("c0", &self.gpu_template().await?)).await
    }

    /// The pod's node, if it has one now.
    pub async fn node_of(&self, pod: &str) -> Result<Option<String>> {
        Ok(self.get(kind::POD, pod).await?["spec"]["nodeName"].as_str().map(str::to_owned))
    }

    /// Waits until the pod is bound, and returns its node.
    pub async fn bound(&self, pod: &str) -> Result<String> {
        self.until(&format!("pod {pod} to be bound"), async || {
            self.node_of(pod).await?.context("it is not")
        })
        .await
    }

    /// Waits until all the pod's containers run, and returns the pod.
    pub async fn running(&self, pod: &str) -> Result<Value> {
        self.wait_for(kind::POD, pod, |pod| {
            let containers = items(&pod["status"]["containerStatuses"]);
            !containers.is_empty()
                && containers.iter().all(|container| container["state"]["running"].is_object())
        })
        .await
    }

    /// Waits for the name of the claim that the pod knows as `entry`.
    pub async fn claim_of(&self, pod: &str, entry: &str) -> Result<String> {
        self.until(&format!("claim {entry} of pod {pod}"), async || {
            let pod = self.get(kind::POD, pod).await?;
            let find = |list| {
                items(list).iter().find(|item| item["name"] == entry).unwrap_or(&Value::Null)
            };
            let listed = find(&pod["spec"]["resourceClaims"]);
            let named = listed.get("source").unwrap_or(listed)["resourceClaimName"].as_str();
            let generated =
                find(&pod["status"]["resourceClaimStatuses"])["resourceClaimName"].as_str();
            named.or(generated).map(str::to_owned).context("it has not been created")
        })
        .await
    }

    /// The claim's node and devices, if it is allocated now.
    pub async fn handle(&self, claim: &str) -> Result<Option<Handle>> {
        let claim = self.get(self.claim_kind(), claim).await?;
        if self.is_v1() {
            return self.v1_handle(&claim, None).await;
        }
        Ok(claim["status"]["allocation"]["resourceHandles"][0]["data"]
            .as_str()
            .map(Handle::decode)
            .transpose()?)
    }

    /// Waits until the claim is allocated, and returns its node and devices.
    pub async fn allocated(&self, claim: &str) -> Result<Handle> {
        let allocated = async || self.handle(claim).await?.context("it is not");
        self.until(&format!("claim {claim} to be allocated"), allocated).await
    }

    /// [`Self::allocated`], for the claim that the pod knows as `entry`.
    pub async fn allocated_to(&self, pod: &str, entry: &str) -> Result<Handle> {
        self.allocated(&self.claim_of(pod, entry).await?).await
    }

    /// Deletes the pod and waits until it is gone.
    pub async fn delete_pod(&self, pod: &str) -> Result<()> {
        self.end_pod(&self.get(kind::POD, pod).await?).await?;
        self.gone(kind::POD, pod).await
    }

    /// Where no kubelet would ever confirm the end, deletes by force.
    pub(super) async fn end_pod(&self, pod: &Value) -> Result<()> {
        let has_kubelet =
            self.cluster().nodes().iter().any(|node| pod["spec"]["nodeName"] == node.name());
        self.beside(pod).delete_within(kind::POD, name(pod), has_kubelet.into()).await
    }

    /// What the container has printed so far.
    pub async fn logs(&self, pod: &str, container: &str) -> Result<String> {
        let path = format!("{}/{pod}/log?container={container}", self.path(kind::POD).await?);
        Ok(self.client().request_text(http::Request::get(path).body(Vec::new())?).await?)
    }

    /// Waits until the container has printed something, and returns its lines.
    pub async fn printed(&self, pod: &str, container: &str) -> Result<Vec<String>> {
        self.until(&format!("container {container} of pod {pod} to print"), async || {
            let log = self.logs(pod, container).await?;
            // Lines reach the log one by one.
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            ensure!(
                !log.is_empty() && log == self.logs(pod, container).await?,
                "it has printed {log:?}"
            );
            Ok(log.lines().map(str::to_owned).collect())
        })
        .await
    }

    /// Runs `command` in a container and returns what it printed. It fails if the command does.
    pub async fn exec(&self, pod: &str, container: &str, command: &[&str]) -> Result<String> {
        let mut kubectl = self.cluster().kubectl();
        kubectl
            .args(["exec", "--namespace", &self.namespace, pod, "--container", container, "--"])
            .args(command);
        tokio::task::spawn_blocking(move || dev_cluster::output(&mut kubectl)).await?
    }

    /// Runs `kubectl-gpu` as the administrator.
    pub async fn kubectl_gpu(&self, arguments: &[&str]) -> Result<std::process::Output> {
        let mut command = tokio::process::Command::new(self.site.program(crate::daemon::PLUGIN)?);
        command
            .env_clear()
            .env("KUBECONFIG", self.cluster().kubeconfig())
            .current_dir(self.cluster().dir());
        Ok(command
            .args(arguments)
            .stdin(std::process::Stdio::null())
            .kill_on_drop(true)
            .output()
            .await?)
    }
}
