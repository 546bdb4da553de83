//! The requests that pick devices by their classes and selectors: those of claims, and plain ones.

use std::cell::Cell;

use gpu_dra_model::classes::{
    DRIVER, GPU_CLASS, GPU_RESOURCE, MIG_CLASS, MIG_RESOURCE_PREFIX, SHARED_SUFFIX, class_name,
    profile_named, profile_selector,
};
use gpu_dra_model::{
    Alternative, AttributeConstraint, Cause, Claim, DeviceAccess, DeviceSelector, Key, PodInfo,
    Reason,
};

use super::{Wanted, Workload};
use crate::cache::Cache;
use crate::settings::Mode;
use crate::snapshot::Snapshot;

#[derive(Default, PartialEq)]
pub struct Selection {
    pub requests: Vec<SelectedRequest>,
    /// Those for admin access, where we allocate. They take nothing.
    pub watching: Vec<SelectedRequest>,
    pub constraints: Vec<AttributeConstraint>,
    /// What stops it if the GPUs do not: no class serves one of the requests.
    pub unserved: Option<Cause>,
    /// A class that does not exist may be any driver's, so that alone does not make it ours.
    pub is_ours: bool,
}

/// One request of a claim, or one plain resource.
#[derive(PartialEq)]
pub struct SelectedRequest {
    /// An index into the workload's claims.
    pub claim: usize,
    /// What messages call it.
    pub name: String,
    pub is_plain: bool,
    pub access: DeviceAccess,
    /// Their selectors include their classes', and their constraints are the selection's.
    pub alternatives: Vec<Alternative>,
}

pub(super) struct Sources<'a> {
    pub cache: &'a Cache,
    pub snapshot: &'a Snapshot,
    pub mode: Mode,
    /// One budget for telling whose all of a workload's requests are.
    pub effort: Cell<u64>,
}

impl Sources<'_> {
    fn selects_ours(&self, expressions: &[String]) -> bool {
        self.snapshot.matcher.as_ref().is_some_and(|it| it.selects_ours(expressions, &self.effort))
    }
}

impl Workload {
    pub(super) fn add_device_claim(&mut self, entry: &str, claim: &Claim, sources: &Sources) {
        let (requests, first) = (&claim.device_claim.requests, self.selection.constraints.len());
        self.selection.constraints.extend_from_slice(&claim.device_claim.constraints);
        self.selection.is_ours |= requests.iter().any(|it| it.access == DeviceAccess::AdminToAll);
        let (we_allocate, mut foreign) = (sources.mode == Mode::Controller, None);
        // Admin access takes nothing, so no lack of room can stop the scheduler from giving it.
        for request in
            requests.iter().filter(|it| we_allocate || it.access == DeviceAccess::Exclusive)
        {
            let resolve = |given: &Alternative| {
                let mut alternative = given.clone();
                alternative.selector.expressions =
                    self.expressions_of(given, entry, claim, sources)?;
                alternative.constraints.iter_mut().for_each(|index| *index += first);
                given.check_count().unwrap_or_else(|cause| self.refuse(cause.about_claim(entry)));
                Some(alternative)
            };
            let mut alternatives = Vec::from_iter(request.alternatives.iter().filter_map(resolve));
            // With another driver's devices among them, we cannot tell that the scheduler finds none.
            if !we_allocate && alternatives.len() < request.alternatives.len() {
                alternatives.clear();
            }
            if alternatives.is_empty() {
                foreign = Some(&request.name);
                continue;
            }
            let name = if requests.len() == 1 {
                entry.into()
            } else {
                format!("{entry}/{}", request.name)
            };
            let access = request.access;
            if access != DeviceAccess::Exclusive && !alternatives[0].constraints.is_empty() {
                let message = format!(
                    "a constraint applies to its request {:?} for admin access, which gpu-dra-controller cannot \
                     honour. List only the other requests in the constraint, and use selectors for this one.",
                    request.name
                );
                self.refuse(Cause::new(Reason::UnsupportedParameters, message).about_claim(entry));
            }
            self.select(
                claim.uid.clone(),
                entry,
                SelectedRequest { claim: 0, name, is_plain: false, access, alternatives },
            );
        }
        let has_ours = self.claims.last().is_some_and(|it| it.uid == claim.uid);
        if let Some(request) = foreign.filter(|_| we_allocate && has_ours) {
            let message = format!(
                "its request {request:?} is for another driver, and gpu-dra-controller can allocate only \
                 its own devices. Move that request into a second claim of the pod."
            );
            self.refuse(Cause::new(Reason::UnsupportedParameters, message).about_claim(entry));
        }
    }

    /// The class's and then the request's own. `None` if they are not for our devices.
    fn expressions_of(
        &mut self,
        request: &Alternative,
        entry: &str,
        claim: &Claim,
        sources: &Sources,
    ) -> Option<Vec<String>> {
        let (name, own) = (&request.class, request.selector.expressions.as_slice());
        if let Some(class) = sources.cache.classes.get(name) {
            let all = [&class.expressions, own].concat();
            return (sources.selects_ours(&class.expressions) || sources.selects_ours(&all))
                .then_some(all);
        }
        let missing = claim.missing_class(name).about_claim(entry);
        if let Some(profile) = name.strip_suffix(MIG_CLASS).and_then(|it| it.strip_suffix('.')) {
            self.selection.unserved.get_or_insert(missing);
            return Some([&[profile_selector(&profile_named(profile))], own].concat());
        }
        self.selection.is_ours |= name.contains("nvidia") || sources.selects_ours(own);
        self.refuse(missing);
        None
    }

    pub(super) fn add_plain_requests(&mut self, key: &Key, pod: &PodInfo, sources: &Sources) {
        let (cache, hosts) = (sources.cache, &sources.snapshot.hosts);
        for (resource, count) in cache.plain_requests(pod) {
            let profile = resource.strip_prefix(MIG_RESOURCE_PREFIX);
            let profile = profile.filter(|it| !it.ends_with(SHARED_SUFFIX)).map(profile_named);
            let class = cache.class_serving(resource);
            let expressions = match (class, &profile) {
                (Some(class), _) if sources.selects_ours(&class.expressions) => {
                    class.expressions.clone()
                }
                (None, Some(profile)) => vec![profile_selector(profile)],
                (None, None) if resource == GPU_RESOURCE => {
                    vec![format!("device.attributes['{DRIVER}'].type == 'gpu'")]
                }
                _ => continue,
            };
            // Where a device plugin has the resource too, we cannot tell why the pod does not go there.
            if hosts.have_plugin_for(pod, resource) {
                continue;
            }
            if class.is_none() {
                let cause = without_class(cache, profile.as_deref());
                self.selection.unserved.get_or_insert(cause.about("request", resource));
            }
            let selector = DeviceSelector { expressions, ..DeviceSelector::default() };
            let only =
                Alternative { selector, count: Some(count.into()), ..Alternative::default() };
            only.check_count()
                .unwrap_or_else(|cause| self.refuse(cause.about("request", resource)));
            let request = SelectedRequest {
                claim: 0,
                name: resource.into(),
                is_plain: true,
                access: DeviceAccess::Exclusive,
                alternatives: vec![only],
            };
            // The scheduler makes the claim only when it allocates, so there is no uid yet.
            self.select(format!("{key}/{resource}"), resource, request);
        }
    }

    fn select(&mut self, uid: String, entry: &str, request: SelectedRequest) {
        if self.claims.last().is_none_or(|last| last.uid != uid) {
            let entries = vec![entry.into()];
            self.claims.push(Wanted { uid, entries, shareable: true, ..Wanted::default() });
        }
        let Selection { requests, watching, .. } = &mut self.selection;
        let list = if request.access == DeviceAccess::Exclusive { requests } else { watching };
        list.push(SelectedRequest { claim: self.claims.len() - 1, ..request });
        self.selection.is_ours = true;
    }
}

/// Why no class serves the plain request for this profile, or for a whole GPU.
fn without_class(cache: &Cache, profile: Option<&str>) -> Cause {
    let installed = if profile.is_some() { MIG_CLASS } else { GPU_CLASS };
    let name = profile.map_or(GPU_CLASS.into(), class_name);
    if cache.classes.get(&name).is_some_and(|class| class.resource.is_none()) {
        let message = format!(
            "DeviceClass {name} has no extendedResourceName, as when the feature gate \
             DRAExtendedResource is off. Ask through a ResourceClaim, or have an admin turn the gate \
             on in the API server, the scheduler and the kubelets and run `helm upgrade`."
        );
        return Cause::new(Reason::FeatureGateOff, message);
    }
    let remedy = if !cache.classes.contains_key(installed) {
        format!("have an admin run `helm upgrade`, which installs DeviceClass {installed}")
    } else if cache.classes.contains_key(&name) {
        format!("DeviceClass {name} serves another, so ask for that, or through a ResourceClaim")
    } else {
        format!("gpu-dra-controller makes DeviceClass {name}, so have an admin check that it runs")
    };
    Cause::new(Reason::MissingClass, format!("no DeviceClass serves this resource; {remedy}"))
}
