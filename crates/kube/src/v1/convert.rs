//! Claims and classes of `resource.k8s.io/v1` in the engine's terms.

use gpu_dra_crds::names::REMINDERS_ANNOTATION;
use gpu_dra_model::classes::{DRIVER, LEFT_TO_CONTROLLER, MIG_CLASS, class_name, profile_selector};
use gpu_dra_model::{
    Alternative, AttributeConstraint, Cause, Claim, ClaimState, Class, DeviceAccess, DeviceClaim,
    DeviceRequest, DeviceSelector, Mode, Toleration, key,
};
use gpu_dra_v1::{Config, ParametersReference, mode_of, watches_every_gpu};
use k8s_openapi::api::resource::v1;
use serde_json::{Value, json};

/// On the claim that the scheduler makes for a pod's plain requests.
const PLAIN_ANNOTATION: &str = "resource.kubernetes.io/extended-resource-claim";
const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "gpu-dra-controller");

/// An allocation counts as another driver's, until the caller finds our devices in it.
pub fn claim(v1::ResourceClaim { metadata, spec, status }: v1::ResourceClaim, mode: Mode) -> Claim {
    let (claim, spec) = (Claim::of(&metadata), spec.devices.unwrap_or_default());
    let is_plain = metadata.annotations.iter().any(|all| all.contains_key(PLAIN_ANNOTATION));
    let reminders = metadata.annotations.iter().find_map(|all| all.get(REMINDERS_ANNOTATION));
    let owner = metadata.owner_references.iter().flatten().find(|it| it.kind == "Pod");
    let v1::ResourceClaimStatus { allocation, reserved_for, .. } = status.unwrap_or_default();
    // A claim that has its devices keeps them when the scheduler takes over.
    let parameters = ParametersReference::in_claim(&spec)
        .filter(|it| mode == Mode::Controller || it.is_ok() && allocation.is_some());
    let (constraints, apply_to): (Vec<_>, Vec<_>) =
        spec.constraints.into_iter().flatten().filter_map(constraint).unzip();
    let requests =
        spec.requests.into_iter().flatten().map(|it| request(it, &constraints, &apply_to));
    let device_claim = DeviceClaim {
        requests: requests.collect(),
        constraints,
        config_error: match &parameters {
            Some(reference) => reference.as_ref().err().map(ToString::to_string),
            None => spec.config.iter().flatten().find_map(|it| config_error(&it.opaque)),
        },
    };
    Claim {
        plain_for: owner.filter(|_| is_plain).map(|pod| claim.key.sibling(&pod.name)),
        reminders: reminders.and_then(|it| it.parse().ok()).unwrap_or(0),
        device_claim,
        parameters: parameters.map(|it| it.map_err(|error| Cause::invalid(error.to_string()))),
        reserved_for: reserved_for.into_iter().flatten().map(|it| it.uid).collect(),
        state: allocation
            .map_or(ClaimState::Unallocated, |it| ClaimState::Foreign(it.node_selector)),
        ..claim
    }
}

/// With the names of the requests that it applies to, which are none for all.
fn constraint(given: v1::DeviceConstraint) -> Option<(AttributeConstraint, Vec<String>)> {
    let is_distinct = given.match_attribute.is_none();
    let attribute = given.match_attribute.or(given.distinct_attribute)?;
    Some((AttributeConstraint { attribute, is_distinct }, given.requests.unwrap_or_default()))
}

fn request(
    given: v1::DeviceRequest,
    all: &[AttributeConstraint],
    apply_to: &[Vec<String>],
) -> DeviceRequest {
    let access = match given.exactly.as_ref().and_then(|it| it.admin_access) {
        _ if watches_every_gpu(&given) => DeviceAccess::AdminToAll,
        Some(true) => DeviceAccess::Admin,
        _ => DeviceAccess::Exclusive,
    };
    // A request for exactly one thing is a list of one alternative.
    let only = given.exactly.map(|it| v1::DeviceSubRequest {
        allocation_mode: it.allocation_mode,
        capacity: it.capacity,
        count: it.count,
        device_class_name: it.device_class_name,
        selectors: it.selectors,
        tolerations: it.tolerations,
        ..Default::default()
    });
    let alternative = |it: v1::DeviceSubRequest| {
        let names = [given.name.clone(), format!("{}/{}", given.name, it.name)];
        let applies = |to: &[String]| to.is_empty() || names.iter().any(|name| to.contains(name));
        let constraints: Vec<_> =
            (0..all.len()).filter(|index| applies(&apply_to[*index])).collect();
        let capacity = it.capacity.and_then(|it| it.requests).into_iter().flatten();
        let toleration = |it: v1::DeviceToleration| Toleration {
            key: it.key.unwrap_or_default(),
            operator: it.operator.unwrap_or_default(),
            value: it.value.unwrap_or_default(),
            effect: it.effect.unwrap_or_default(),
        };
        Alternative {
            name: names[usize::from(!it.name.is_empty())].clone(),
            class: it.device_class_name,
            selector: DeviceSelector {
                expressions: expressions(&it.selectors),
                capacity: capacity.map(|(name, amount)| (name, amount.0)).collect(),
                attributes: constraints.iter().map(|index| all[*index].attribute.clone()).collect(),
            },
            count: (it.allocation_mode.as_deref() != Some("All")).then_some(it.count.unwrap_or(1)),
            unknown_mode: it
                .allocation_mode
                .filter(|mode| !["All", "ExactCount"].contains(&mode.as_str())),
            tolerations: it.tolerations.into_iter().flatten().map(toleration).collect(),
            constraints,
        }
    };
    let alternatives = only.into_iter().chain(given.first_available.into_iter().flatten());
    DeviceRequest {
        alternatives: alternatives.map(alternative).collect(),
        name: given.name,
        access,
    }
}

pub fn class(class: v1::DeviceClass) -> Class {
    let (mode, v1::DeviceClass { metadata, spec }) = (mode_of(&class), class);
    let mut expressions = expressions(&spec.selectors);
    expressions.retain(|it| it.trim() != LEFT_TO_CONTROLLER);
    let kind = if metadata.name.as_deref() == Some(MIG_CLASS) { "mig" } else { "gpu" };
    let installed =
        format!("device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == '{kind}'");
    Class {
        mode,
        is_as_installed: expressions == [installed] && spec.config.iter().all(Vec::is_empty),
        uid: key::uid_of(&metadata),
        version: key::version_of(&metadata),
        created: key::created(&metadata),
        deleting: metadata.deletion_timestamp.is_some(),
        expressions,
        resource: spec.extended_resource_name,
        config_error: spec.config.iter().flatten().find_map(|it| config_error(&it.opaque)),
        is_generated: metadata
            .labels
            .iter()
            .any(|all| all.get(MANAGED_BY.0).is_some_and(|it| it == MANAGED_BY.1)),
        owners: metadata.owner_references.into_iter().flatten().map(|it| it.uid).collect(),
        ..Class::default()
    }
}

pub fn profile_class(profile: &str, resource: Option<String>, mode: Mode, owner: &str) -> Value {
    let left = (mode == Mode::Controller).then(|| LEFT_TO_CONTROLLER.into());
    let selectors = left
        .into_iter()
        .chain([profile_selector(profile)])
        .map(|it| json!({"cel": {"expression": it}}));
    let (api_version, kind) = ("resource.k8s.io/v1", "DeviceClass");
    let owners =
        json!([{"apiVersion": api_version, "kind": kind, "name": MIG_CLASS, "uid": owner}]);
    json!({
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": class_name(profile), "labels": {MANAGED_BY.0: MANAGED_BY.1}, "ownerReferences": owners},
        "spec": {"selectors": Value::from_iter(selectors), "extendedResourceName": resource},
    })
}

pub fn expressions(selectors: &Option<Vec<v1::DeviceSelector>>) -> Vec<String> {
    selectors.iter().flatten().filter_map(|it| Some(it.cel.as_ref()?.expression.clone())).collect()
}

fn config_error(opaque: &Option<v1::OpaqueDeviceConfiguration>) -> Option<String> {
    let ours = opaque.as_ref().filter(|it| it.driver == DRIVER)?;
    Some(Config::parse(&ours.parameters.0).err()?.to_string())
}
