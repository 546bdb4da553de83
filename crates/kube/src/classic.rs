//! The adapter for classic DRA, `resource.k8s.io/v1alpha2`.

use gpu_dra_client::Flaw;
use gpu_dra_crds::Handle;
use gpu_dra_crds::classic::{
    AllocationMode, AllocationResult, ClaimSchedulingStatus, Consumer, ParametersRef,
    PodSchedulingContext, ResourceClaim, ResourceClass,
};
use gpu_dra_crds::names::{DRIVER, REFUSED_ANNOTATION};
use gpu_dra_engine::Engine;
use gpu_dra_model::{
    AllocatedBy, Cause, Claim, ClaimState, Class, Key, PodInfo, SchedulingContext, key,
};
use serde_json::{Value, json};

use crate::parameters;
use crate::protocol::{Kind, Object};

/// Tells the engine of an object, or with `None` of its deletion.
pub(crate) fn set(engine: &mut Engine, kind: Kind, key: &Key, object: Option<Object>) {
    let unreadable = |error| parameters::unreadable(key, error);
    let (object, flaw) = Object::and_flaw(object);
    match (kind, object) {
        (_, Some(Object::Claim(it))) => {
            let mut claim = claim(*it);
            if let Some(flaw) = flaw {
                keep_allocation(&mut claim, engine.claim(key), &flaw);
                claim.parameters = Some(Err(unreadable(flaw.cause)));
            }
            engine.set_claim(key, Some(claim))
        }
        (Kind::Claim, None) => engine.set_claim(key, None),
        (_, Some(Object::Class(it))) => {
            let mut class = class(&key.name, *it);
            class.parameters = flaw.map(|it| Err(unreadable(it.cause))).or(class.parameters);
            engine.set_class(&key.name, Some(class))
        }
        (Kind::Class, None) => engine.set_class(&key.name, None),
        (_, Some(Object::Context(it))) => engine.set_context(key, Some(context(*it))),
        (Kind::Context, None) => engine.set_context(key, None),
        (_, Some(Object::NodeState(it))) => engine.set_node_state(&key.name, Some(*it)),
        (Kind::NodeState, _) => engine.set_node_state(&key.name, None),
        (Kind::ClassParameters, object) => {
            let sharable = match object {
                Some(Object::ClassParameters(it)) => Some(Ok(it.spec.sharable.unwrap_or(true))),
                Some(Object::Malformed(.., error)) => Some(Err(unreadable(error))),
                _ => None,
            };
            engine.set_sharable(&key.name, sharable);
        }
        _ => {}
    }
}

/// That the scheduler waits for a driver is no news, and no cause.
pub(crate) fn without_echo(mut pod: PodInfo) -> PodInfo {
    pod.turned_down.take_if(|said| said.contains("waiting for resource driver"));
    pod
}

fn claim(ResourceClaim { metadata, spec, status }: ResourceClaim) -> Claim {
    let is_exclusive = status.allocation.as_ref().is_some_and(|it| !it.shareable);
    let state = match status.allocation {
        None => ClaimState::Unallocated,
        Some(result) if status.driver_name != DRIVER => {
            ClaimState::Foreign(result.available_on_nodes)
        }
        Some(result) => match result.handle() {
            Some(Ok(Handle { node, allocation })) => {
                ClaimState::Ours { node: Some(node), devices: Some(allocation) }
            }
            _ => ClaimState::Ours { node: result.node().map(String::from), devices: None },
        },
    };
    let parameters = spec.parameters_ref.map(|ParametersRef { api_group, kind, name, .. }| {
        let known = kind.parse().ok().filter(|_| api_group == DRIVER);
        known.map(|kind| (kind, name)).ok_or_else(|| {
            Cause::invalid(format!(
                "parametersRef has apiGroup {api_group:?} and kind {kind:?}; use apiGroup {DRIVER} with \
                 kind GpuClaimParameters, MigDeviceClaimParameters or ComputeInstanceClaimParameters"
            ))
        })
    });
    Claim {
        refusal: metadata.annotations.as_ref().and_then(|all| all.get(REFUSED_ANNOTATION).cloned()),
        immediate: spec.allocation_mode == AllocationMode::Immediate,
        class: Some(spec.resource_class_name),
        parameters,
        state,
        is_exclusive,
        reserved_for: status.reserved_for.into_iter().map(|consumer| consumer.uid).collect(),
        deallocation_requested: status.deallocation_requested,
        ..Claim::of(&metadata)
    }
}

/// What is missing from a claim must not look like a reason to take its devices back.
fn keep_allocation(claim: &mut Claim, known: Option<&Claim>, flaw: &Flaw) {
    let known = known.filter(|it| it.uid == claim.uid && it.is_ours());
    let may_be_ours = claim.is_protected() || flaw.affects("metadata");
    if flaw.hides_allocation() && may_be_ours && claim.devices().is_none() {
        let by_ledger = ClaimState::Ours { node: None, devices: None };
        claim.state = known.map_or(by_ledger, |it| it.state.clone());
    }
    if claim.is_ours() && (flaw.hides_allocation() || !claim.deleting) {
        claim.reserved_for.push("unknown".into());
    }
}

fn class(name: &str, class: ResourceClass) -> Class {
    let allocated_by = match class.structured_parameters {
        Some(true) => AllocatedBy::Scheduler,
        _ if class.driver_name == DRIVER => AllocatedBy::Us,
        _ => AllocatedBy::OtherDriver,
    };
    let parameters = class.parameters_ref.map(|it| match it.api_group.as_str() {
        DRIVER => Ok(it.name),
        group => Err(Cause::invalid(format!(
            "the parametersRef of ResourceClass {name} has apiGroup {group:?}; use {DRIVER}"
        ))),
    });
    Class { allocated_by, nodes: class.suitable_nodes, parameters, ..Class::default() }
}

fn context(
    PodSchedulingContext { metadata, mut spec, status }: PodSchedulingContext,
) -> SchedulingContext {
    spec.potential_nodes.sort_unstable();
    SchedulingContext {
        version: key::version_of(&metadata),
        owning_pod: key::owning_pod(&metadata).filter(|_| metadata.deletion_timestamp.is_none()),
        selected: Some(spec.selected_node).filter(|node| !node.is_empty()),
        potential: spec.potential_nodes,
        answers: status
            .resource_claims
            .into_iter()
            .map(|it| (it.name, it.unsuitable_nodes))
            .collect(),
    }
}

pub(crate) fn allocated(handle: &Handle, shareable: bool, pod: Option<(String, String)>) -> Value {
    json!({
        "driverName": DRIVER,
        "allocation": AllocationResult::new(handle, shareable),
        "reservedFor": pod.map(|(name, uid)| [Consumer::pod(&name, &uid)]),
    })
}

pub(crate) fn released() -> Value {
    json!({"driverName": null, "allocation": null, "reservedFor": null, "deallocationRequested": null})
}

pub(crate) fn answers(all: Vec<(String, Vec<String>)>) -> Value {
    let answer = |(name, unsuitable_nodes)| ClaimSchedulingStatus { name, unsuitable_nodes };
    json!({"resourceClaims": Vec::from_iter(all.into_iter().map(answer))})
}

#[cfg(test)]
pub(crate) mod tests;
