//! The checks of the classes and ResourceSlices of `resource.k8s.io/v1`. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use gpu_dra_crds::NodeAllocationState;
use gpu_dra_model::Mode;
use gpu_dra_v1::names::{DRIVER, GPU_CLASS, GPU_RESOURCE, MIG_CLASS, pool_name, resource_name};
use gpu_dra_v1::{Abilities, Counters, Offer};
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::ResourceExt;

use super::daemons::Outages;
use super::facts::Facts;
use super::gates::EXTENDED_RESOURCE;
use super::{Finding, Findings, Verdict, unless_any};
use crate::output::some_of;

const INSTALL: &str = "run `helm upgrade`, or apply device-classes.yaml from manifests or, for scheduler \
    mode, from manifests/scheduler-mode";

pub fn classes(facts: &Facts) -> Findings<'_> {
    let (classes, mut problems) = (facts.device_classes.as_ref()?, Vec::new());
    let names: Vec<_> = classes.iter().map(ResourceExt::name_any).collect();
    for name in [GPU_CLASS, MIG_CLASS].into_iter().filter(|name| names.iter().all(|it| it != name))
    {
        let missing = Verdict::Failed.because(format!("DeviceClass {name} is missing"));
        problems.push(missing.remedy(INSTALL));
    }
    let served: BTreeSet<_> =
        classes.iter().filter_map(|it| it.spec.extended_resource_name.clone()).collect();
    // With the gate off, the API server drops that field.
    if problems.is_empty()
        && facts.mode() == Some(Mode::Scheduler)
        && facts.api_server_gate(EXTENDED_RESOURCE) == Some(true)
    {
        let unserved = |names: &str| {
            Verdict::Warning.because(format!("no DeviceClass serves plain requests for {names}"))
        };
        if !served.contains(GPU_RESOURCE) {
            problems.push(unserved(GPU_RESOURCE).remedy(INSTALL));
        }
        let devices = facts.slices.iter().flatten().flat_map(|slice| &slice.spec.devices).flatten();
        let profiles = devices
            .filter_map(|device| device.attributes.as_ref()?.get("profile")?.string.as_deref());
        let wanted: BTreeSet<_> = profiles.map(resource_name).collect();
        let lacking: Vec<_> = wanted.difference(&served).cloned().collect();
        if !lacking.is_empty() {
            problems
                .push(unserved(&some_of(&lacking)).remedy(Outages::of(facts).await_controller()));
        }
    }
    let of_profiles = names.iter().filter(|name| name.ends_with(&format!(".{MIG_CLASS}"))).count();
    unless_any(problems, format!("{GPU_CLASS}, {MIG_CLASS}, and {of_profiles} for MIG profiles"))
}

/// Where the controller allocates, the scheduler must find nothing to pick.
pub fn no_slices(facts: &Facts) -> Findings<'_> {
    let outages = Outages::of(facts);
    let closed = facts.states.as_ref()?.iter().filter(|it| it.status.is_published()).map(|state| {
        let node = state.name_any();
        let message = format!("{node} still offers its GPUs to the scheduler, so the controller gives out none of them");
        Verdict::Warning.because(message).remedy(outages.await_agent(&node))
    });
    unless_any(closed.collect(), "no agent offers its GPUs to the scheduler")
}

pub fn slices(facts: &Facts) -> Findings<'_> {
    let (states, slices, claims) =
        (facts.states.as_ref()?, facts.slices.as_ref()?, facts.claims.as_ref()?);
    let mut pools = BTreeMap::<&str, Vec<ResourceSlice>>::new();
    slices
        .iter()
        .for_each(|slice| pools.entry(&slice.spec.pool.name).or_default().push(slice.clone()));
    let mut allocated = BTreeMap::<&str, BTreeSet<String>>::new();
    for (pool, device) in claims.iter().flat_map(|claim| &claim.devices) {
        allocated.entry(pool).or_default().insert(device.clone());
    }
    let (outages, mut problems) = (Outages::of(facts), Vec::new());
    for state in states {
        let mut names = [pool_name(&state.name_any()), state.name_any()];
        // An agent that has yet to be upgraded names its pool after the node.
        if !pools.contains_key(names[0].as_str()) {
            names.reverse();
        }
        let pool = pools.remove(names[0].as_str()).unwrap_or_default();
        let [allocated, uncounted] =
            names.map(|name| allocated.remove(name.as_str()).unwrap_or_default());
        let offer =
            Offer { status: state.status.clone(), allocated, uncounted, ..Offer::default() };
        problems.extend(against_status(state, &pool, &offer, &outages));
    }
    for pool in pools.keys() {
        let strange = format!("pool {pool} of driver {DRIVER} belongs to no agent of gpu-dra");
        let remedy = "NVIDIA's driver has the same name; if that is not meant to run there, delete the pool's slices";
        problems.push(Verdict::Warning.because(strange).remedy(remedy));
    }
    let devices: usize = slices.iter().flat_map(|slice| &slice.spec.devices).map(Vec::len).sum();
    unless_any(problems, format!("ResourceSlices and hardware agree ({devices} published)"))
}

/// Works out the pool as the agent does.
fn against_status(
    state: &NodeAllocationState,
    pool: &[ResourceSlice],
    offer: &Offer,
    outages: &Outages,
) -> Option<Finding> {
    let node = state.name_any();
    let can_cut = state.status.condition("Partitionable").is_none_or(|it| it.status != "False");
    // Where the counters lie makes no difference to which devices there are.
    let abilities = Abilities {
        counters: if can_cut { Counters::WithDevices } else { Counters::Nowhere },
        taints: false,
    };
    let names = |slices: &[ResourceSlice]| -> BTreeSet<_> {
        let devices = slices.iter().flat_map(|slice| &slice.spec.devices).flatten();
        devices.map(|device| device.name.clone()).collect()
    };
    let (wanted, published) =
        (names(&gpu_dra_v1::slices(&node, offer, abilities, pool)), names(pool));
    if pool.is_empty() && !wanted.is_empty() && !outages.agents.contains_key(&node) {
        let silent = Verdict::Failed
            .because(format!("{node} has no ResourceSlice, so none of its GPUs is allocated"));
        return Some(silent.remedy(
            "read its agent's log; if it may not write them, run `helm upgrade`, or `kubectl apply -f manifests/scheduler-mode`",
        ));
    }
    let listed =
        |one: &BTreeSet<String>, other| some_of(&Vec::from_iter(one.difference(other).cloned()));
    let is_whole = |slice: &ResourceSlice| {
        slice.spec.pool == pool[0].spec.pool
            && slice.spec.pool.resource_slice_count == pool.len() as i64
    };
    let fault = if !pool.iter().all(is_whole) {
        "are half written".into()
    } else if !wanted.is_subset(&published) {
        format!("lack {}", listed(&wanted, &published))
    } else if wanted != published {
        format!("offer what cannot be had: {}", listed(&published, &wanted))
    } else {
        return None;
    };
    let apart = Verdict::Warning.because(format!("the ResourceSlices of {node} {fault}"));
    Some(apart.remedy(outages.await_agent(&node)))
}
