//! Claims, templates and classes of `v1alpha3`, `v1beta1` and `v1beta2` as those of `v1`.
//!
//! They mean the same in all. Until `v1beta2`, a request had the fields of `exactly` beside its name.

use anyhow::{Result, bail, ensure};
use gpu_dra_crds::DraApi;
use gpu_dra_v1::Config;
use gpu_dra_v1::names::{DRIVER, GPU_CLASS, MIG_CLASS};
use k8s_openapi::api::resource::{v1beta1, v1beta2};
use serde_json::{Map, Value, json};

use super::{Gap, claims};
use crate::files::typed::strictly;
use crate::json::{drop_nulls, items, text};

const V1ALPHA3: &str = "resource.k8s.io/v1alpha3";
const V1BETA1: &str = "resource.k8s.io/v1beta1";
const V1BETA2: &str = "resource.k8s.io/v1beta2";

/// What NVIDIA's driver first called the version of its configuration, and what it calls it now.
const CONFIG_VERSIONS: [&str; 2] = ["gpu.nvidia.com/v1alpha1", "resource.nvidia.com/v1beta1"];

pub fn is_between(version: &str) -> bool {
    [V1ALPHA3, V1BETA1, V1BETA2].contains(&version)
}

/// Refuses a claim or template whose fields are those of classic DRA, under another version.
pub fn check_not_classic(object: &Value) -> Result<()> {
    ensure!(
        object["spec"].get("spec").unwrap_or(&object["spec"]).get("resourceClassName").is_none(),
        "it has resourceClassName, so its apiVersion must be {}",
        DraApi::Classic.api_version()
    );
    Ok(())
}

/// The object in `v1`, unless it is left out, and what is lost.
pub fn upgrade(old: &Value) -> Result<(Option<Value>, Vec<Gap>)> {
    check_not_classic(old)?;
    let (version, kind) = (text(old, "/apiVersion"), text(old, "/kind"));
    let (mut spec, mut gaps) = (old["spec"].clone(), Vec::new());
    drop_nulls(&mut spec);
    let inner = if kind == "ResourceClaimTemplate" { "/spec" } else { "" };
    if let Some(Value::Object(fields)) = spec.pointer_mut(inner).filter(|_| version == V1ALPHA3) {
        gaps.extend(without_classic_fields(fields));
    }
    check_fields(version, kind, &spec)?;

    let requests = spec.pointer_mut(&format!("{inner}/devices/requests"));
    for request in requests.and_then(Value::as_array_mut).into_iter().flatten() {
        if version != V1BETA2 {
            nest(request);
        }
        if request["exactly"]["adminAccess"] == true {
            gaps.push(Gap::Weaker(format!(
                "request {} has adminAccess, for which its namespace needs the label \
                 resource.kubernetes.io/admin-access=true",
                request["name"]
            )));
        }
    }
    let config =
        if kind == "DeviceClass" { "/config".into() } else { format!("{inner}/devices/config") };
    for entry in spec.pointer_mut(&config).and_then(Value::as_array_mut).into_iter().flatten() {
        gaps.extend(entry.get_mut("opaque").and_then(upgrade_config));
    }
    if let Some(metadata) = spec.get_mut("metadata").filter(|_| !inner.is_empty()) {
        *metadata = claims::metadata(metadata);
    }

    if kind == "DeviceClass" && [GPU_CLASS, MIG_CLASS].contains(&text(old, "/metadata/name")) {
        if !items(&spec["config"]).is_empty() {
            gaps.push(Gap::Missing(
                "its config is lost; give it to a class of another name".into(),
            ));
        }
        gaps.push(claims::installed_class());
        return Ok((None, gaps));
    }
    let (version, metadata) = (DraApi::V1.api_version(), claims::metadata(&old["metadata"]));
    let spec = if spec.is_null() { json!({}) } else { spec };
    Ok((
        Some(json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})),
        gaps,
    ))
}

/// Kubernetes 1.31 still had two fields for drivers that allocate by themselves.
fn without_classic_fields(spec: &mut Map<String, Value>) -> Vec<Gap> {
    let controller = spec.remove("controller").filter(|name| name != "").map(|name| {
        Gap::Weaker(format!("controller {name} has no equivalent, so its requests alone decide"))
    });
    let nodes = spec.remove("suitableNodes").map(|_| Gap::Missing(claims::SUITABLE_NODES.into()));
    controller.into_iter().chain(nodes).collect()
}

/// By the types of the file's own version, so that an error names the field as it is written there.
fn check_fields(version: &str, kind: &str, spec: &Value) -> Result<()> {
    // What is left of `v1alpha3` is a part of `v1beta1`.
    let version = if version == V1ALPHA3 { V1BETA1 } else { version };
    let mut object = json!({"apiVersion": version, "kind": kind, "spec": spec});
    if let Some(Value::Object(spec)) = object.get_mut("spec").filter(|_| kind.ends_with("Template"))
    {
        spec.remove("metadata");
    }
    macro_rules! check {
        ($version:ident) => {
            match kind {
                "ResourceClaim" => strictly::<$version::ResourceClaim>(&object, json!({})).map(drop),
                "ResourceClaimTemplate" => {
                    strictly::<$version::ResourceClaimTemplate>(&object, json!({})).map(drop)
                }
                "DeviceClass" => strictly::<$version::DeviceClass>(&object, json!({})).map(drop),
                _ => bail!(
                    "its version has no such kind; it has ResourceClaim, ResourceClaimTemplate and DeviceClass"
                ),
            }
        };
    }
    if version == V1BETA1 { check!(v1beta1) } else { check!(v1beta2) }
}

fn nest(request: &mut Value) {
    let Value::Object(fields) = request else { return };
    let (mut own, mut exactly): (Map<_, _>, Map<_, _>) = std::mem::take(fields)
        .into_iter()
        .partition(|(key, _)| key == "name" || key == "firstAvailable");
    // The API server prints an empty deviceClassName beside firstAvailable.
    exactly.retain(|_, value| *value != "");
    if !exactly.is_empty() {
        own.insert("exactly".into(), exactly.into());
    }
    *fields = own;
}

/// Says so if the agent would refuse it.
fn upgrade_config(opaque: &mut Value) -> Option<Gap> {
    let is_ours = opaque["driver"] == DRIVER;
    let parameters = opaque.get_mut("parameters").filter(|_| is_ours)?;
    if let Some(version) = parameters.get_mut("apiVersion").filter(|it| **it == CONFIG_VERSIONS[0])
    {
        *version = CONFIG_VERSIONS[1].into();
    }
    let error = Config::parse(parameters).err()?;
    Some(Gap::Missing(format!("its config would be refused: {error}")))
}
