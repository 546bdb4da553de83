//! Writes v1 claims, templates and classes.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use gpu_dra_crds::classic::ResourceClass;
use gpu_dra_crds::names as classic;
use gpu_dra_planner::{Selector, SliceSize, Want, canonical_profile};
use gpu_dra_v1::names::{DRIVER, GPU_CLASS, MIG_CLASS};
use gpu_dra_v1::{Config, ParametersReference};
use serde_json::{Map, Value, json};

use super::Gap;
use super::cel::{Device, Test, admits_mig_mode};
use super::families::Family;
use super::library::{Library, Source, Wish};
use crate::json::{drop_nulls, items};

const API_VERSION: &str = "resource.k8s.io/v1";
/// The API's limits.
const MAX_DEVICES: usize = 32;
const MAX_SELECTORS: usize = 32;
const MAX_EXPRESSION: usize = 10 << 10;

pub const ALWAYS_SHARABLE: &str = "sharable: false has no equivalent, and all pods that name one claim share it; give each its own from a template";
const NOT_IMMEDIATE: &str =
    "allocationMode Immediate has no equivalent, so nothing is held until a pod is scheduled";
pub const SUITABLE_NODES: &str =
    "suitableNodes has no equivalent; give its pods that node affinity";
/// Kubernetes keeps an allocated claim with this one.
const FINALIZER: &str = "resource.kubernetes.io/delete-protection";

/// The `devices` of a claim's spec.
struct Devices<'a> {
    library: &'a Library<'a>,
    gaps: &'a mut Vec<Gap>,
    said: BTreeSet<String>,
    requests: Vec<Value>,
    config: Vec<Value>,
    count: usize,
}

/// A claim or template on its own, or why there can be none.
pub fn single(
    old: &Value,
    source: &Source,
    library: &Library,
    gaps: &mut Vec<Gap>,
) -> Result<Value> {
    let wish = library.wish(source)?;
    let mut devices = Devices::new(library, gaps);
    let finish =
        |spec| claim(source, metadata(&old["metadata"]), metadata(&old["spec"]["metadata"]), spec);
    if let Some((kind, key)) = library.parameters_of(source).filter(|_| library.keeps_parameters) {
        devices.refer(&wish, ParametersReference::to(kind.parse()?, &key.name));
        return Ok(finish(devices.into_spec(false)));
    }
    if wish.ask.part.is_some() {
        bail!("v1 has no compute instances; ask for a smaller slice, or share one through MPS");
    }
    if let Want::Gpus { selector: Some(selector), .. } = &wish.ask.want
        && admits_mig_mode(selector)
    {
        ensure!(
            Test::of(selector, Device::Gpu) != Test::NEVER,
            "on v1 a GPU in MIG mode is never given whole; ask for its largest profile. If slices \
             name it in gpuClaimName, convert it together with their pod"
        );
        devices.weaker(
            "on v1 a GPU in MIG mode is never given whole, so only those with MIG off match",
        );
    }
    if let Some(parent) = &wish.ask.parent_name {
        devices.gaps.push(Gap::Missing(format!(
            "gpuClaimName {parent:?} has no effect, and the slice may be cut from any GPU; convert it together with \
             the pod and the GPU claim of that name, and their parameters"
        )));
    }
    let request = if matches!(wish.ask.want, Want::Gpus { .. }) { "gpu" } else { "mig" };
    devices.request(request, &wish, None);
    Ok(finish(devices.into_spec(false)))
}

/// The claim or template that takes the place of a parent and its slices.
pub fn merged(family: &Family, library: &Library, gaps: &mut Vec<Gap>) -> Value {
    let mut devices = Devices::new(library, gaps);
    let (entry, parent) = (&family.parent_entry, library.wish(&family.parent).ok());
    let (count, selector) = match parent.as_ref().map(|wish| &wish.ask.want) {
        Some(Want::Gpus { count, selector }) => (*count, selector.as_ref()),
        _ => (1, None),
    };
    devices.weaker(&format!(
        "it takes the place of GPU claim {entry:?} and its slices, and holds only the slices: other pods may get the \
         rest of the GPU"
    ));
    if count > 1 {
        devices.weaker(&format!(
            "no constraint can say \"on {count} GPUs\", so the slices may be on any of the node's"
        ));
    }
    if family.is_split {
        devices.weaker(&format!(
            "no constraint spans claims, so other slices of {entry:?} may be on another GPU"
        ));
    }
    if let Some(parent) = &parent {
        devices.note_gaps_of(parent);
        if parent.ask.sharing.is_some() {
            devices.weaker(&format!(
                "the sharing of {entry:?} is gone with that claim; set it on the slices"
            ));
        }
    }
    let slices = family
        .slices
        .iter()
        .filter_map(|(request, source)| Some((request, library.wish(source).ok()?)));
    let mut slices: Vec<_> = slices.collect();
    // The scheduler of 1.34 can give up on a claim whose first request fits on a GPU where the rest do not.
    slices.sort_by_key(|(_, wish)| Reverse(rough_bytes(&wish.ask.want)));
    slices.iter().for_each(|(request, wish)| devices.request(request, wish, selector));
    let old = || slices.iter().map(|(_, wish)| wish).chain(&parent).map(|wish| wish.object);
    for field in ["ownerReferences", "finalizers"] {
        if old().any(|object| metadata(&object["metadata"]).get(field).is_some()) {
            devices.weaker(&format!(
                "the {field} of the claims that it replaces are not carried over"
            ));
        }
    }
    let spec = devices.into_spec(count == 1);

    let mut own = united(old().map(|object| &object["metadata"]));
    own["name"] = json!(family.source.key.name);
    own["namespace"] =
        old().find_map(|object| object["metadata"].get("namespace")).cloned().unwrap_or_default();
    claim(&family.source, own, united(old().map(|object| &object["spec"]["metadata"])), spec)
}

/// The DeviceClass, or none if the installation has it. `Err` says why there can be none.
pub fn class(
    old: &Value,
    class: &ResourceClass,
    library: &Library,
    gaps: &mut Vec<Gap>,
) -> Result<Option<Value>> {
    let driver = &class.driver_name;
    ensure!(driver == classic::DRIVER, "it belongs to driver {driver:?}; see that driver's manual");
    if class.suitable_nodes.is_some() {
        gaps.push(Gap::Missing(SUITABLE_NODES.into()));
    }
    match class.parameters_ref.as_ref().map(|it| (&it.name, library.sharable.get(it.name.as_str()))) {
        Some((_, Some(false))) => gaps.push(Gap::Weaker(ALWAYS_SHARABLE.into())),
        Some((name, None)) => gaps.push(Gap::Weaker(format!(
            "its DeviceClassParameters {name:?} are not in these files; if they say so, {ALWAYS_SHARABLE}"
        ))),
        _ => {}
    }
    if is_installed(class.metadata.name.as_deref().unwrap_or_default()) {
        gaps.push(installed_class());
        return Ok(None);
    }
    let spec =
        json!({"selectors": [{"cel": {"expression": format!("device.driver == '{DRIVER}'")}}]});
    Ok(Some(
        json!({"apiVersion": API_VERSION, "kind": "DeviceClass", "metadata": metadata(&old["metadata"]), "spec": spec}),
    ))
}

pub fn installed_class() -> Gap {
    Gap::Weaker(format!("left out: gpu-dra installs the DeviceClasses {GPU_CLASS} and {MIG_CLASS}"))
}

fn rough_bytes(slice: &Want) -> Option<u64> {
    match slice {
        Want::Slice { size: SliceSize::Memory(bytes), .. } => Some(*bytes),
        Want::Slice { size: SliceSize::Profile(typed), .. } => {
            let name = canonical_profile(typed);
            let (gigabytes, _) = name.split_once("g.")?.1.split_once("gb")?;
            Some(u64::from(gigabytes.parse::<u32>().ok()?) << 30)
        }
        Want::Gpus { .. } => None,
    }
}

fn is_installed(class: &str) -> bool {
    [GPU_CLASS, MIG_CLASS].contains(&class)
}

impl<'a> Devices<'a> {
    fn new(library: &'a Library<'a>, gaps: &'a mut Vec<Gap>) -> Self {
        Self {
            library,
            gaps,
            said: BTreeSet::new(),
            requests: Vec::new(),
            config: Vec::new(),
            count: 0,
        }
    }

    fn weaker(&mut self, what: &str) {
        if self.said.insert(what.into()) {
            self.gaps.push(Gap::Weaker(what.into()));
        }
    }

    fn note_gaps_of(&mut self, Wish { ask, class, is_immediate, .. }: &Wish) {
        if *is_immediate {
            self.weaker(NOT_IMMEDIATE);
        }
        if ask.uninitialized {
            self.weaker("uninitialized has no equivalent, so the slice gets one compute instance that fills it");
        }
        if *class != classic::CLASS && !self.library.classes.contains_key(class) {
            self.weaker(&format!(
                "its ResourceClass {class:?} is not in these files, so it uses gpu-dra's own classes; add it with \
                 another -f"
            ));
        }
    }

    fn refer(&mut self, wish: &Wish, reference: Value) {
        if wish.is_immediate {
            self.weaker(NOT_IMMEDIATE);
        }
        let (name, class, count) = match wish.ask.want {
            Want::Gpus { count, .. } => ("gpu", GPU_CLASS, count),
            Want::Slice { .. } => ("mig", MIG_CLASS, 1),
        };
        if wish.class != classic::CLASS {
            self.weaker(&format!(
                "a claim that names parameters uses DeviceClass {class}, not {:?}",
                wish.class
            ));
        }
        let exactly = json!({"deviceClassName": class, "count": (count > 1).then_some(count)});
        self.requests.push(json!({"name": name, "exactly": exactly}));
        self.config.push(json!({"opaque": {"driver": DRIVER, "parameters": reference}}));
        self.count = count as usize;
    }

    /// `parent` selects the GPUs that a slice may be cut from, besides its own selector.
    fn request(&mut self, name: &str, wish: &Wish, parent: Option<&Selector>) {
        self.note_gaps_of(wish);
        let (device, count, size, selector) = match &wish.ask.want {
            Want::Gpus { count, selector } => (Device::Gpu, *count, Test::ALWAYS, selector),
            Want::Slice { size, selector, .. } => (Device::Slice, 1, Test::size(size), selector),
        };
        // A classic class serves both types, and so does the one that is made of it.
        let (class, of_type) = match device {
            _ if self.library.classes.contains_key(wish.class) && !is_installed(wish.class) => {
                (wish.class, Test::is_of_type(device))
            }
            Device::Gpu => (GPU_CLASS, Test::ALWAYS),
            Device::Slice => (MIG_CLASS, Test::ALWAYS),
        };
        let selected = selector.iter().chain(parent).map(|selector| Test::of(selector, device));
        let selectors =
            self.selectors(name, Test::all([of_type, size].into_iter().chain(selected)));
        let exactly = json!({"deviceClassName": class, "count": (count > 1).then_some(count), "selectors": selectors});
        self.requests.push(json!({"name": name, "exactly": exactly}));
        self.count = self.count.saturating_add(count as usize);
        self.config.extend(wish.ask.sharing.iter().map(|sharing| {
            let config = Config { is_for_slices: device == Device::Slice, sharing: sharing.clone() };
            json!({"requests": [name], "opaque": {"driver": DRIVER, "parameters": config.parameters()}})
        }));
    }

    fn selectors(&mut self, request: &str, test: Test) -> Option<Vec<Value>> {
        if test == Test::NEVER {
            self.weaker(&format!("the selector of request {request:?} matches no GPU, as before"));
        }
        let conditions =
            Some(test.clone().into_conditions()).filter(|it| it.len() <= MAX_SELECTORS);
        let expressions: Vec<_> =
            conditions.unwrap_or(vec![test]).iter().map(Test::expression).collect();
        if expressions.iter().any(|it| it.len() > MAX_EXPRESSION) {
            self.gaps.push(Gap::Missing(format!(
                "the selector of request {request:?} is longer than the API's {MAX_EXPRESSION} bytes; shorten it"
            )));
        }
        (!expressions.is_empty())
            .then(|| expressions.iter().map(|it| json!({"cel": {"expression": it}})).collect())
    }

    fn into_spec(self, on_one_gpu: bool) -> Value {
        if self.count > MAX_DEVICES {
            self.gaps.push(Gap::Missing(format!(
                "it asks for {} devices, and a v1 claim holds at most {MAX_DEVICES}; split it",
                self.count
            )));
        }
        let constraints =
            on_one_gpu.then(|| json!([{"matchAttribute": format!("{DRIVER}/parentUUID")}]));
        let config = Some(self.config).filter(|it| !it.is_empty());
        json!({"devices": {"requests": self.requests, "constraints": constraints, "config": config}})
    }
}

fn claim(source: &Source, metadata: Value, claims_metadata: Value, spec: Value) -> Value {
    let claims_metadata = Some(claims_metadata).filter(|it| *it != json!({}));
    let spec =
        if source.is_template { json!({"metadata": claims_metadata, "spec": spec}) } else { spec };
    let mut claim = json!({"apiVersion": API_VERSION, "kind": source.kind(), "metadata": metadata, "spec": spec});
    drop_nulls(&mut claim);
    claim
}

/// What people wrote, without what the cluster and the classic controller add to an object.
pub fn metadata(old: &Value) -> Value {
    let mut new = united([old].into_iter());
    for field in ["name", "generateName", "namespace", "ownerReferences"] {
        new[field] = old[field].clone();
    }
    let finalizers: Vec<_> = items(&old["finalizers"])
        .iter()
        .filter(|it| *it != classic::FINALIZER && *it != FINALIZER)
        .collect();
    new["finalizers"] = json!(Some(finalizers).filter(|it| !it.is_empty()));
    drop_nulls(&mut new);
    new
}

/// The labels and annotations of all, where later ones win.
fn united<'a>(all: impl Iterator<Item = &'a Value> + Clone) -> Value {
    let added = [
        "kubectl.kubernetes.io/last-applied-configuration",
        classic::REFUSED_ANNOTATION,
        classic::ABANDONED_ANNOTATION,
    ];
    let field = |name: &str| {
        let pairs = all.clone().filter_map(|metadata| metadata[name].as_object()).flatten();
        let pairs = pairs.filter(|(key, _)| !added.contains(&key.as_str()));
        let pairs: Map<_, _> = pairs.map(|(key, value)| (key.clone(), value.clone())).collect();
        (!pairs.is_empty()).then(|| (name.to_owned(), Value::Object(pairs)))
    };
    ["labels", "annotations"].into_iter().filter_map(field).collect()
}
