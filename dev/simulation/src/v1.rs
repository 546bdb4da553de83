//! `resource.k8s.io/v1` in controller mode: how claims look there, and what Kubernetes does with them.
//!
//! The model stores claims in the classic form, so that one judge serves both APIs. An allocation
//! has two handles: what the model reads from the devices' names, and the allocation as it was written.

use gpu_dra_crds::classic::{AllocationResult, ResourceClaim, ResourceHandle};
use gpu_dra_crds::names::DRIVER;
use gpu_dra_crds::{Allocation, Handle, Placement};
use gpu_dra_kube::{Change, Object};
use gpu_dra_model::classes::{GPU_CLASS, LEFT_TO_CONTROLLER, MIG_CLASS};
use nvml_sim::models::A30;
use serde_json::{Value, json};

use crate::api::{Pod, name_of, parse, uid_of};
use crate::hardware::Gpu;
use crate::scheduler::node_of;
use crate::world::World;

const ATTRIBUTES: &str = "device.attributes['gpu.nvidia.com']";
const HAS_A_NODE: &str = "1 cannot allocate all claims";
const IS_ELSEWHERE: &str = "1 resourceclaim not available on the node";
const HAS_NO_NODE: &str = "2 node(s) didn't match pod topology spread constraints";

pub(crate) fn classes() -> Vec<Object> {
    let class = |(name, kind)| {
        let selectors = [
            LEFT_TO_CONTROLLER.into(),
            format!("device.driver == 'gpu.nvidia.com' && {ATTRIBUTES}.type == '{kind}'"),
        ];
        let spec = json!({"selectors": selectors.map(|it| json!({"cel": {"expression": it}}))});
        // One that is being deleted gets no classes of profiles, which the model does not store.
        let metadata = json!({"name": name, "deletionTimestamp": jiff::Timestamp::UNIX_EPOCH});
        Object::DeviceClass(parse(json!({"metadata": metadata, "spec": spec})))
    };
    [(GPU_CLASS, "gpu"), (MIG_CLASS, "mig")].map(class).into()
}

pub(crate) fn served_change(change: Change) -> Change {
    match change {
        Change::Applied(object) => Change::Applied(served(object)),
        Change::Deleted(object) => Change::Deleted(served(object)),
        Change::Listed(kind, all) => Change::Listed(kind, all.into_iter().map(served).collect()),
    }
}

/// Some claims ask by selectors, and the others name their parameters.
pub(crate) fn served(object: Object) -> Object {
    let Object::Claim(claim) = object else { return object };
    let ResourceClaim { metadata, spec, status } = *claim;
    let reference = spec.parameters_ref.unwrap_or_default();
    let class = if reference.kind == "GpuClaimParameters" { GPU_CLASS } else { MIG_CLASS };
    let mut devices = json!({"requests": [{"name": "r", "exactly": {"deviceClassName": class}}]});
    let mut select = |profile| {
        let expression = format!("{ATTRIBUTES}.profile == '{profile}'");
        devices["requests"][0]["exactly"]["selectors"] =
            json!([{"cel": {"expression": expression}}]);
    };
    match &*reference.name {
        "small" | "shared" => select("1g.6gb"),
        "media" => select("1g.6gb+me"),
        "full" => select("4g.24gb"),
        "whole" => {}
        name => {
            let parameters = json!({"apiVersion": format!("{DRIVER}/v1alpha1"), "kind": reference.kind, "name": name});
            devices["config"] =
                json!([{"opaque": {"driver": GPU_CLASS, "parameters": parameters}}]);
        }
    }
    let written = status
        .allocation
        .and_then(|it| serde_json::from_str::<Value>(&it.resource_handles[1].data).ok());
    let status = json!({"allocation": written, "reservedFor": status.reserved_for});
    Object::V1Claim(parse(
        json!({"metadata": metadata, "spec": {"devices": devices}, "status": status}),
    ))
}

/// The controller's patch of a claim's status, for the form in which it is stored.
pub(crate) fn classic_patch(patch: &Value) -> Value {
    let written = &patch["allocation"];
    let stored = (!written.is_null()).then(|| {
        let mut result =
            AllocationResult::new(&read(written).expect("the allocation names one device"), true);
        result
            .resource_handles
            .push(ResourceHandle { driver_name: String::new(), data: written.to_string() });
        result
    });
    json!({"driverName": stored.as_ref().map(|_| DRIVER), "allocation": stored, "reservedFor": patch["reservedFor"]})
}

fn read(allocation: &Value) -> Option<Handle> {
    if let Some(handle) =
        allocation["devices"]["config"][0]["opaque"]["parameters"]["handle"].as_str()
    {
        return Handle::decode(handle).ok();
    }
    let node =
        allocation.pointer("/nodeSelector/nodeSelectorTerms/0/matchFields/0/values/0")?.as_str()?;
    let name = allocation["devices"]["results"][0]["device"].as_str()?.strip_prefix("gpu-")?;
    let (minor, cut) = name.split_once("-mig-").unwrap_or((name, ""));
    let uuid = Gpu::new(node, minor.parse().ok()?, A30, false).uuid;
    let allocation = match Vec::from_iter(cut.rsplitn(3, '-'))[..] {
        [start, _, written] => {
            let mut profiles = A30.profiles.iter();
            let profile =
                profiles.find(|it| it.name.replace('.', "").replace('+', "-") == written)?;
            Allocation::slice(
                &uuid,
                profile.name,
                Placement { start: start.parse().ok()?, size: profile.size },
            )
        }
        _ => Allocation::whole([uuid]),
    };
    Some(Handle { node: node.into(), allocation })
}

impl World {
    /// The node to bind the pod to, if all its claims are there.
    pub fn attempt_on_v1(&mut self, pod: &Pod, claims: &[ResourceClaim]) -> Option<String> {
        let open = self.nodes.iter().filter(|node| node.refused_until <= self.clock.now);
        let open = Vec::from_iter(open.map(|node| node.name.clone()));
        let has_all = |node: &&String| claims.iter().all(|it| node_of(it) == Some(node));
        if let Some(node) = open.iter().find(has_all) {
            claims.iter().for_each(|claim| self.reserve(pod, claim));
            return Some(node.clone());
        }
        let said = match claims.iter().all(|it| node_of(it).is_some()) {
            _ if open.is_empty() => HAS_NO_NODE,
            true => IS_ELSEWHERE,
            false => HAS_A_NODE,
        };
        let is_only_ours = |claim: &&ResourceClaim| {
            said == IS_ELSEWHERE
                && claim.status.reserved_for.iter().all(|it| it.uid == uid_of(&pod.metadata))
        };
        if let Some(claim) = self.clock.choose(claims.iter().filter(is_only_ours)) {
            note!(self, "the scheduler clears {}", uid_of(&claim.metadata));
            self.api.put(ResourceClaim { status: Default::default(), ..claim.clone() });
        }
        self.api.edit(name_of(&pod.metadata), |pod: &mut Pod| pod.turned_down = Some(said));
        None
    }

    /// For a claim whose last pod has ended. Without its finalizer, Kubernetes leaves the allocation.
    pub fn release_on_v1(&mut self, mut claim: ResourceClaim) {
        if claim.metadata.finalizers.iter().all(Vec::is_empty) {
            return drop(self.api.put(claim));
        }
        claim.status = Default::default();
        let mut claim = self.api.put(claim);
        claim.metadata.finalizers = None;
        self.api.store_claim(claim);
    }

    pub fn finalize_on_v1(&mut self) {
        let is_due = |it: &&ResourceClaim| {
            it.metadata.deletion_timestamp.is_some() && it.status.reserved_for.is_empty()
        };
        for claim in Vec::from_iter(self.api.claims.values().filter(is_due).cloned()) {
            self.release_on_v1(claim);
        }
    }
}
