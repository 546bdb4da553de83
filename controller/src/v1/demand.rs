//! What a pod or a claim needs from us, worked out from its claims, its plain requests and their classes.

use gpu_dra_v1::names::{
    DRIVER, GPU_CLASS, GPU_RESOURCE, MIG_CLASS, MIG_RESOURCE_PREFIX, class_name,
};
use gpu_dra_v1::{Config, watches_every_gpu};
use k8s_openapi::api::core::v1::NodeSelector;
use k8s_openapi::api::resource::v1::{
    DeviceClass, DeviceRequest, DeviceSelector, DeviceSubRequest, OpaqueDeviceConfiguration,
};
use kube::ResourceExt;

use super::cache::{Claim, ClaimState};
use super::sieve::Sieve;
use super::{Companion, classes};
use crate::hosts::PodInfo;
use crate::key::{Key, Uid};
use crate::{Notice, requests};

/// The API's limit on the devices of one claim.
const MOST_DEVICES: i64 = 32;

/// All that has yet to be allocated for one subject. It gets devices together or not at all.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Demand {
    pub asks: Vec<Ask>,
    /// It wants admin access to all GPUs, for which any ready node will do.
    pub watches: bool,
    /// For each `matchAttribute` constraint, its attribute.
    pub ties: Vec<String>,
    /// What other drivers' allocations require of the node.
    pub selectors: Vec<NodeSelector>,
    /// The node on which the subject's other claims are already allocated.
    pub pinned: Option<String>,
    /// What stops it whatever the GPUs are like.
    pub refusal: Option<Notice>,
    /// What stops it if the GPUs do not: no class serves one of the asks.
    pub unserved: Option<Notice>,
    /// Its only sign of being ours is a class that does not exist, and may be any driver's.
    pub is_doubtful: bool,
}

/// One request of a claim, or one plain resource.
#[derive(Clone, PartialEq)]
pub(super) struct Ask {
    /// The claim's name in the pod, or the resource's.
    pub entry: String,
    /// What messages call it.
    pub name: String,
    pub is_plain: bool,
    /// The first that can be had will do.
    pub choices: Vec<Choice>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Choice {
    /// Its attributes are those of `ties`.
    pub sieve: Sieve,
    /// `None` for all that match on the node.
    pub count: Option<u32>,
    /// Indexes into [`Demand::ties`].
    pub ties: Vec<usize>,
}

impl Demand {
    /// Whether messages can speak of claims, as each ask is one.
    pub fn has_only_whole_claims(&self) -> bool {
        self.asks.iter().all(|ask| !ask.is_plain && ask.name == ask.entry)
    }

    pub fn is_empty(&self) -> bool {
        self.asks.is_empty() && !self.watches && self.refusal.is_none()
    }
}

impl Companion {
    /// `entries` are the subject's claims, by name.
    pub(super) fn demand(&self, entries: &[(&str, &Claim)], pod: Option<&PodInfo>) -> Demand {
        let mut demand = Demand { is_doubtful: true, ..Demand::default() };
        let mut seen = Vec::<&Uid>::new();
        for (entry, claim) in entries {
            match &claim.state {
                _ if seen.contains(&&claim.uid) => {}
                ClaimState::Unallocated => self.add_claim(&mut demand, entry, claim),
                ClaimState::Foreign(nodes) => demand.selectors.extend(nodes.clone()),
                _ => demand.pinned = demand.pinned.take().or(claim.node().cloned()),
            }
            seen.push(&claim.uid);
        }
        if entries.iter().all(|(_, claim)| claim.plain_for.is_none()) {
            for (resource, count) in pod.into_iter().flat_map(PodInfo::extended_resources) {
                self.add_plain(&mut demand, resource, count, pod);
            }
        }
        demand
    }

    /// `None` while a claim of the pod does not exist.
    pub(super) fn claims_of<'a>(
        &'a self,
        key: &Key,
        pod: &'a PodInfo,
    ) -> Option<Vec<(&'a str, &'a Claim)>> {
        self.cache.entries_of(key, pod).into_iter().map(|(name, it)| Some((name, it?))).collect()
    }

    /// What the agent will refuse in one of these claims, wherever it is allocated.
    pub(super) fn bad_settings(&self, entries: &[(&str, &Claim)]) -> Option<Notice> {
        let check = |whose: &str, opaque: &Option<OpaqueDeviceConfiguration>| {
            let opaque = opaque.as_ref().filter(|it| it.driver == DRIVER)?;
            let error = Config::parse(&opaque.parameters.0).err()?;
            Some(requests::invalid(format!(
                "{whose} is wrong: {error}. Correct it, and create the claim again"
            )))
        };
        let in_request = |request: &DeviceRequest| {
            let exactly = request.exactly.as_ref().filter(|_| !is_admin(request))?;
            let class = self.cache.classes.get(&exactly.device_class_name)?;
            let whose = format!("the configuration in DeviceClass {}", exactly.device_class_name);
            class.spec.config.iter().flatten().find_map(|config| check(&whose, &config.opaque))
        };
        entries.iter().find_map(|(entry, claim)| {
            let mut own = claim.spec.config.iter().flatten();
            let notice = own.find_map(|config| check("its configuration", &config.opaque));
            // An allocation has a copy of its classes' configuration, which may have changed since.
            let mut requests =
                claim.spec.requests.iter().flatten().filter(|_| claim.is_unallocated());
            Some(notice.or_else(|| requests.find_map(in_request))?.about_claim(entry))
        })
    }

    fn add_claim(&self, demand: &mut Demand, entry: &str, claim: &Claim) {
        let constraints = claim.spec.constraints.iter().flatten();
        let constraints: Vec<_> = constraints
            .filter_map(|it| {
                Some((it.match_attribute.as_ref()?, it.requests.as_deref().unwrap_or_default()))
            })
            .collect();
        let first_tie = demand.ties.len();
        demand.ties.extend(constraints.iter().map(|(attribute, _)| (*attribute).clone()));
        let requests = claim.spec.requests.as_deref().unwrap_or_default();
        if requests.iter().any(watches_every_gpu) {
            (demand.watches, demand.is_doubtful) = (true, false);
        }
        // Admin access takes nothing, so no lack of room can stop it.
        for request in requests.iter().filter(|it| !is_admin(it)) {
            let alternatives = alternatives(request);
            let choice = |alternative: &DeviceSubRequest| {
                let names =
                    [request.name.clone(), format!("{}/{}", request.name, alternative.name)];
                let applies =
                    |to: &[String]| to.is_empty() || names.iter().any(|it| to.contains(it));
                let ties = (first_tie..).zip(&constraints).filter(|(_, (_, to))| applies(to));
                let (ties, attributes) =
                    ties.map(|(tie, (name, _))| (tie, (*name).clone())).unzip();
                let expressions = self.selectors_of(demand, entry, alternative)?;
                let count = count_of(alternative).unwrap_or_else(|notice| {
                    demand.refusal.get_or_insert(notice.about_claim(entry));
                    Some(1)
                });
                Some(Choice { sieve: Sieve { expressions, attributes }, count, ties })
            };
            // With another driver's devices among the alternatives, we cannot tell that none will do.
            let choices: Option<Vec<_>> = alternatives.iter().map(choice).collect();
            let Some(choices) = choices.filter(|it| !it.is_empty()) else { continue };
            let name = match requests {
                [_] => entry.into(),
                _ => format!("{entry}/{}", request.name),
            };
            demand.is_doubtful = false;
            demand.asks.push(Ask { entry: entry.into(), name, is_plain: false, choices });
        }
    }

    /// `None` if the request is not for our devices, or its class is not known.
    fn selectors_of(
        &self,
        demand: &mut Demand,
        entry: &str,
        request: &DeviceSubRequest,
    ) -> Option<Vec<String>> {
        let (name, own) = (&request.device_class_name, expressions(&request.selectors));
        if let Some(class) = self.cache.classes.get(name) {
            return Some([expressions(&class.spec.selectors), own].concat())
                .filter(|it| is_ours(it));
        }
        let message = format!("there is no DeviceClass {name:?}; see `kubectl get deviceclasses`");
        let missing = Notice::new("MissingClass", message).about_claim(entry);
        if let Some(profile) = name.strip_suffix(MIG_CLASS).and_then(|it| it.strip_suffix('.')) {
            demand.unserved.get_or_insert(missing);
            return Some([vec![classes::selecting(&profile_named(profile))], own].concat());
        }
        demand.is_doubtful &= !(name.contains("nvidia") || is_ours(&own));
        demand.refusal.get_or_insert(missing);
        None
    }

    fn add_plain(&self, demand: &mut Demand, resource: &str, count: u32, pod: Option<&PodInfo>) {
        let has_plugin = || {
            self.hosts
                .names()
                .any(|it| self.hosts.offers(it, resource) && self.hosts.allows(it, pod, &[]))
        };
        let profile = resource.strip_prefix(MIG_RESOURCE_PREFIX).map(profile_named);
        let class = self.cache.class_serving(resource);
        let expressions = match (class, &profile) {
            (Some(class), _) => expressions(&class.spec.selectors),
            (None, Some(profile)) => vec![classes::selecting(profile)],
            (None, None) if resource == GPU_RESOURCE => {
                vec![format!("device.attributes['{DRIVER}'].type == 'gpu'")]
            }
            (None, None) => return,
        };
        // Where a device plugin has the resource too, we cannot tell why the pod does not go there.
        if !is_ours(&expressions) || has_plugin() {
            return;
        }
        let about =
            |it: Notice| Notice::new(it.reason, format!("request {resource:?}: {}", it.message));
        if class.is_none() {
            demand.unserved.get_or_insert(about(self.without_class(profile.as_deref())));
        }
        if i64::from(count) > MOST_DEVICES {
            demand.refusal.get_or_insert(about(too_many(count.into())));
        }
        let sieve = Sieve { expressions, attributes: Vec::new() };
        let choices = vec![Choice { sieve, count: Some(count), ties: Vec::new() }];
        demand.is_doubtful = false;
        demand.asks.push(Ask {
            entry: resource.into(),
            name: resource.into(),
            is_plain: true,
            choices,
        });
    }

    /// Why no class serves the plain request for this profile, or for a whole GPU.
    fn without_class(&self, profile: Option<&str>) -> Notice {
        let installed = if profile.is_some() { MIG_CLASS } else { GPU_CLASS };
        let name = profile.map_or(GPU_CLASS.into(), class_name);
        let has_no_name = |it: &&DeviceClass| it.spec.extended_resource_name.is_none();
        if let Some(class) = self.cache.classes.get(&name).filter(has_no_name) {
            let message = format!(
                "DeviceClass {} has no extendedResourceName, as when the feature gate \
                 DRAExtendedResource is off. Turn it on in the API server, the scheduler and the \
                 kubelets and run `helm upgrade`, or ask through a ResourceClaim.",
                class.name_any()
            );
            return Notice::new("FeatureGateOff", message);
        }
        let remedy = if !self.cache.classes.contains_key(installed) {
            format!("run `helm upgrade`, which installs DeviceClass {installed}")
        } else if self.cache.classes.contains_key(&name) {
            format!(
                "DeviceClass {name} serves another, so ask for that, or through a ResourceClaim"
            )
        } else {
            format!(
                "gpu-dra-controller makes DeviceClass {name}, so check that it runs, and its log"
            )
        };
        Notice::new("MissingClass", format!("no DeviceClass serves this resource; {remedy}"))
    }
}

/// The profile that a class's or a resource's name stands for, in which `+` is written as `.`.
fn profile_named(written: &str) -> String {
    written.replacen("gb.", "gb+", 1)
}

fn is_admin(request: &DeviceRequest) -> bool {
    request.exactly.as_ref().is_some_and(|it| it.admin_access == Some(true))
}

/// A request for exactly one thing is a list of one alternative.
fn alternatives(request: &DeviceRequest) -> Vec<DeviceSubRequest> {
    let Some(exactly) = request.exactly.clone() else {
        return request.first_available.clone().unwrap_or_default();
    };
    vec![DeviceSubRequest {
        allocation_mode: exactly.allocation_mode,
        count: exactly.count,
        device_class_name: exactly.device_class_name,
        selectors: exactly.selectors,
        ..DeviceSubRequest::default()
    }]
}

fn count_of(request: &DeviceSubRequest) -> Result<Option<u32>, Notice> {
    match (request.allocation_mode.as_deref(), request.count.unwrap_or(1)) {
        (Some("All"), _) => Ok(None),
        (None | Some("ExactCount"), count @ 1..=MOST_DEVICES) => Ok(Some(count as u32)),
        (None | Some("ExactCount"), count @ 1..) => Err(too_many(count)),
        (None | Some("ExactCount"), count) => {
            Err(requests::invalid(format!("count is {count}; make it 1 or more, or leave it out")))
        }
        (Some(mode), _) => {
            Err(requests::invalid(format!("allocationMode is {mode:?}; use ExactCount or All")))
        }
    }
}

fn too_many(count: i64) -> Notice {
    let message = format!(
        "it asks for {count} devices, and Kubernetes gives a claim at most {MOST_DEVICES}; ask for fewer"
    );
    Notice::new("LimitExceeded", message)
}

fn expressions(selectors: &Option<Vec<DeviceSelector>>) -> Vec<String> {
    selectors.iter().flatten().filter_map(|it| Some(it.cel.as_ref()?.expression.clone())).collect()
}

/// Selectors that never name this driver may be served by any other.
fn is_ours(expressions: &[String]) -> bool {
    let is_quoted = |text: &str, quote| text.contains(&format!("{quote}{DRIVER}{quote}"));
    expressions.iter().any(|text| is_quoted(text, '\'') || is_quoted(text, '"'))
}
