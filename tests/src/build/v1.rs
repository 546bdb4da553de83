//! Builders for `resource.k8s.io/v1`. The names are spelled out here, as users spell them.

use serde_json::{Value, json};

use super::{Pod, merge, object, push};
use crate::kind;
use crate::manifests::name;

pub const DRIVER: &str = "gpu.nvidia.com";
pub const GPU_CLASS: &str = "gpu.nvidia.com";
pub const MIG_CLASS: &str = "mig.nvidia.com";

/// Like [`super::pod`], with claims named as Kubernetes has them since 1.31.
pub fn pod(name: &str) -> Pod {
    Pod { is_v1: true, ..super::pod(name) }
}

/// One of our attributes, in CEL.
pub fn attribute(name: &str) -> String {
    format!("device.attributes['{DRIVER}'].{name}")
}

/// A claim without requests.
pub fn claim(name: &str) -> Claim {
    Claim(object(kind::V1_CLAIM, name, json!({"devices": {}})))
}

#[derive(Clone)]
pub struct Claim(Value);

impl Claim {
    /// Adds a request for one device of `class`.
    pub fn request(self, request: &str, class: &str) -> Self {
        self.add("requests", json!({"name": request, "exactly": {"deviceClassName": class}}))
    }

    /// Adds a request for one whole GPU.
    pub fn gpu(self, request: &str) -> Self {
        self.request(request, GPU_CLASS)
    }

    /// Adds a request for one slice of `profile`.
    pub fn mig(self, request: &str, profile: &str) -> Self {
        self.request(request, MIG_CLASS)
            .selector(&format!("{} == '{profile}'", attribute("profile")))
    }

    /// Narrows the last request with a CEL expression.
    pub fn selector(mut self, expression: &str) -> Self {
        push(&mut self.last_request()["selectors"], json!({"cel": {"expression": expression}}));
        self
    }

    /// Sets fields of the last request, such as `count` or `tolerations`.
    pub fn with_request(mut self, fields: Value) -> Self {
        merge(self.last_request(), fields);
        self
    }

    /// Keeps all its slices on one GPU.
    pub fn same_parent(self) -> Self {
        self.add("constraints", json!({"matchAttribute": format!("{DRIVER}/parentUUID")}))
    }

    /// Adds a `GpuConfig` or a `MigDeviceConfig` for `requests`, or for all if none is named.
    pub fn sharing(self, kind: &str, requests: &[&str], sharing: Value) -> Self {
        let parameters =
            json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, "sharing": sharing});
        self.config(requests, parameters)
    }

    /// Adds any opaque configuration for our driver.
    pub fn config(self, requests: &[&str], parameters: Value) -> Self {
        let opaque = json!({"driver": DRIVER, "parameters": parameters});
        self.add("config", json!({"requests": requests, "opaque": opaque}))
    }

    /// Names these claim parameters, with the one request that goes with them.
    pub fn parameters(self, parameters: &Value) -> Self {
        let class = if parameters["kind"] == "GpuClaimParameters" { GPU_CLASS } else { MIG_CLASS };
        let reference = json!({"apiVersion": parameters["apiVersion"], "kind": parameters["kind"], "name": name(parameters)});
        self.request("r", class)
            .with_request(json!({"count": parameters["spec"]["count"]}))
            .config(&[], reference)
    }

    pub fn with(mut self, fields: Value) -> Self {
        merge(&mut self.0, fields);
        self
    }

    /// A template of this name for such claims.
    pub fn template(self) -> Value {
        object(kind::V1_TEMPLATE, name(&self.0), json!({"spec": self.0["spec"]}))
    }

    fn add(mut self, list: &str, item: Value) -> Self {
        push(&mut self.0["spec"]["devices"][list], item);
        self
    }

    fn last_request(&mut self) -> &mut Value {
        let requests = self.0["spec"]["devices"]["requests"].as_array_mut();
        &mut requests.and_then(|all| all.last_mut()).expect("a request was added first")["exactly"]
    }
}

impl From<Claim> for Value {
    fn from(claim: Claim) -> Self {
        claim.0
    }
}
