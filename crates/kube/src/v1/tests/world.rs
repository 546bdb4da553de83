use std::collections::BTreeMap;
use std::time::Duration;

use gpu_dra_crds::DraApi;
use gpu_dra_engine::Settings;
pub use gpu_dra_engine::Target;
use gpu_dra_model::Key;
pub use gpu_dra_model::Mode;
pub use gpu_dra_model::WorkloadId;
use gpu_dra_model::classes::LEFT_TO_CONTROLLER;
pub use serde_json::{Value, from_value, json};

use crate::classic::tests::world::{self as classic, a100s, merge};
use crate::{Advisor, Allocator};
pub use crate::{Call, Change, Kind, Object, Reply, Verb};

pub const GPU: &str = "gpu.nvidia.com";
pub const MIG: &str = "mig.nvidia.com";
pub const OURS: &str = "device.attributes['gpu.nvidia.com']";

/// All objects lie in one namespace, and their uid is their name.
pub struct World {
    pub allocator: Allocator,
    mode: Mode,
    objects: BTreeMap<(Kind, String), Value>,
    version: u64,
    pub now: Duration,
    /// Whether the API server keeps a class's `extendedResourceName`.
    pub has_extended_resources: bool,
    /// Every call so far, as `verb name`.
    pub log: Vec<String>,
    /// The pod, and `Reason: message`.
    events: Vec<(String, String)>,
}

pub fn key(name: &str) -> Key {
    Key::new("ml", name)
}

pub fn selectors(expressions: &[&str]) -> Value {
    expressions.iter().map(|it| json!({"cel": {"expression": it}})).collect()
}

/// The body of a request.
pub fn from(class: &str, expressions: &[&str]) -> Value {
    json!({"deviceClassName": class, "selectors": selectors(expressions)})
}

pub fn slice(profile: &str) -> Value {
    from(MIG, &[&format!("{OURS}.profile == '{profile}'")])
}

pub fn with(mut value: Value, patch: Value) -> Value {
    merge(&mut value, patch);
    value
}

/// A claim's `spec.devices`, with requests named r0, r1 and so on.
pub fn exactly(requests: &[Value]) -> Value {
    let named =
        requests.iter().enumerate().map(|(n, it)| json!({"name": format!("r{n}"), "exactly": it}));
    json!({"requests": Vec::from_iter(named)})
}

pub fn first_available(choices: &[Value]) -> Value {
    let named = choices
        .iter()
        .enumerate()
        .map(|(n, it)| with(it.clone(), json!({"name": format!("c{n}")})));
    json!({"requests": [{"name": "r0", "firstAvailable": Vec::from_iter(named)}]})
}

pub fn on_one_gpu(devices: Value) -> Value {
    with(devices, json!({"constraints": [{"matchAttribute": "gpu.nvidia.com/parentUUID"}]}))
}

impl World {
    /// The chart's classes, and the node n1 with A100s in these MIG modes.
    pub fn new(mig_modes: &[bool]) -> Self {
        let mut world = Self {
            allocator: Allocator::new(DraApi::V1, Default::default()),
            mode: Mode::Scheduler,
            objects: BTreeMap::new(),
            version: 0,
            now: Duration::ZERO,
            has_extended_resources: true,
            log: Vec::new(),
            events: Vec::new(),
        };
        for (class, kind, resource) in [(GPU, "gpu", Some("nvidia.com/gpu")), (MIG, "mig", None)] {
            let selector = format!("device.driver == 'gpu.nvidia.com' && {OURS}.type == '{kind}'");
            let spec =
                json!({"selectors": selectors(&[&selector]), "extendedResourceName": resource});
            world.put(Kind::Class, class, json!({"spec": spec}));
        }
        world.node("n1", mig_modes);
        world.restart();
        world
    }

    /// The same in controller mode, with its classes made.
    pub fn in_controller_mode(mig_modes: &[bool]) -> Self {
        let mut world = Self::new(mig_modes);
        world.switch_to(Mode::Controller);
        world.wait(2.0);
        world
    }

    pub fn switch_to(&mut self, mode: Mode) {
        for class in [GPU, MIG] {
            let own = self.get(Kind::Class, class)["spec"]["selectors"]
                .as_array()
                .unwrap()
                .last()
                .cloned();
            let left = (mode == Mode::Controller)
                .then(|| json!({"cel": {"expression": LEFT_TO_CONTROLLER}}));
            self.put(
                Kind::Class,
                class,
                json!({"spec": {"selectors": Value::from_iter(left.into_iter().chain(own))}}),
            );
        }
        assert!(self.allocator.is_superseded() && self.decide().is_empty());
        self.mode = mode;
        self.restart();
    }

    pub fn restart(&mut self) {
        self.allocator =
            Allocator::new(DraApi::V1, Settings { mode: self.mode, ..Default::default() });
        Kind::of(DraApi::V1, self.mode).iter().for_each(|kind| self.relist(*kind));
    }

    pub fn relist(&mut self, kind: Kind) {
        let of_kind = self.objects.iter().filter(|((own, _), _)| *own == kind);
        let objects = of_kind.map(|(_, value)| typed(kind, value)).collect();
        self.allocator.observe(Change::Listed(kind, objects), self.now);
    }

    /// Creates the object, or merges `patch` into it, without the watch telling yet.
    pub fn put_unseen(&mut self, kind: Kind, name: &str, patch: Value) -> Object {
        self.version += 1;
        let object = self.objects.entry((kind, name.into())).or_insert_with(|| {
            let namespace =
                (!matches!(kind, Kind::Class | Kind::Node | Kind::TaintRule)).then_some("ml");
            json!({"metadata": {"name": name, "namespace": namespace, "uid": name}})
        });
        merge(object, patch);
        if kind == Kind::Class && !self.has_extended_resources {
            merge(object, json!({"spec": {"extendedResourceName": null}}));
        }
        object["metadata"]["resourceVersion"] = json!(self.version.to_string());
        typed(kind, object)
    }

    pub fn put(&mut self, kind: Kind, name: &str, patch: Value) {
        let object = self.put_unseen(kind, name, patch);
        self.allocator.observe(Change::Applied(object), self.now);
    }

    pub fn delete(&mut self, kind: Kind, name: &str) {
        if let Some(object) = self.objects.remove(&(kind, name.into())) {
            self.allocator.observe(Change::Deleted(typed(kind, &object)), self.now);
        }
    }

    pub fn get(&self, kind: Kind, name: &str) -> &Value {
        self.objects.get(&(kind, name.into())).unwrap_or(&Value::Null)
    }

    pub fn names(&self, kind: Kind) -> Vec<&str> {
        self.objects.keys().filter(|(own, _)| *own == kind).map(|(_, name)| name.as_str()).collect()
    }

    pub fn node(&mut self, name: &str, mig_modes: &[bool]) {
        let mut status = a100s(name, mig_modes);
        for device in status["allocatableDevices"].as_array_mut().unwrap() {
            if let Some(size) = device["mig"]["placements"][0]["size"].as_u64() {
                device["mig"]["memoryBytes"] = json!((size * 10) << 30);
            }
        }
        self.put(Kind::Node, name, json!({"status": {"allocatable": {"cpu": "8", "pods": "110"}}}));
        self.report(name, status);
    }

    pub fn report(&mut self, node: &str, status: Value) {
        self.put(Kind::NodeState, node, json!({"status": status}));
    }

    /// Merges `patch` into what n1's agent reports about one GPU.
    pub fn report_gpu(&mut self, index: usize, patch: Value) {
        let mut devices = self.get(Kind::NodeState, "n1")["status"]["allocatableDevices"].clone();
        merge(&mut devices[index]["gpu"], patch);
        self.report("n1", json!({"allocatableDevices": devices}));
    }

    pub fn switch_partitioning_off(&mut self) {
        let off = json!({"type": "Partitionable", "status": "False", "reason": "FeatureGateOff"});
        self.report("n1", json!({"conditions": [{"type": "Ready", "status": "True"}, off]}));
    }

    /// A pod with one claim of the same name, which the scheduler has yet to see.
    pub fn new_pod(&mut self, name: &str, devices: Value) {
        self.put(Kind::Claim, name, json!({"spec": {"devices": devices}}));
        let entry = json!({"name": name, "resourceClaimName": name});
        self.put(Kind::Pod, name, json!({"spec": {"resourceClaims": [entry]}}));
    }

    pub fn turn_down(&mut self, pod: &str) {
        self.turn_down_saying(pod, "");
    }

    pub fn turn_down_saying(&mut self, pod: &str, message: &str) {
        let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
        self.put(Kind::Pod, pod, json!({"status": {"conditions": [condition]}}));
    }

    pub fn waiting_pod(&mut self, name: &str, devices: Value) {
        self.new_pod(name, devices);
        self.turn_down(name);
    }

    pub fn plain_pod(&mut self, name: &str, resource: &str, count: u32) {
        let container = json!({"resources": {"requests": {resource: count.to_string()}}});
        self.put(Kind::Pod, name, json!({"spec": {"containers": [container]}}));
        self.turn_down(name);
    }

    /// Gives the claim these devices of n1.
    pub fn allocate(&mut self, claim: &str, devices: &[&str]) {
        let result = |it| json!({"request": "r0", "driver": GPU, "pool": "n1", "device": it});
        let results = Vec::from_iter(devices.iter().map(result));
        let status = json!({"allocation": {"devices": {"results": results}}});
        self.put(Kind::Claim, claim, json!({"spec": {}, "status": status}));
    }

    pub fn bind(&mut self, pod: &str) {
        self.put(Kind::Pod, pod, json!({"spec": {"nodeName": "n1"}, "status": {"conditions": []}}));
    }

    /// A pod that runs on one device, and is named after it.
    pub fn tenant(&mut self, device: &str) {
        self.new_pod(device, json!({}));
        self.allocate(device, &[device]);
        self.bind(device);
    }

    pub fn advisor(&self) -> Advisor {
        let mut advisor = Advisor::new(DraApi::V1, self.mode);
        for ((kind, _), value) in &self.objects {
            advisor.observe(Change::Applied(typed(*kind, value)));
        }
        advisor
    }

    pub fn decide(&mut self) -> Vec<Call> {
        self.allocator.decide(self.now)
    }

    pub fn settle(&mut self) {
        for _ in 0..1000 {
            let calls = self.decide();
            if calls.is_empty() {
                return;
            }
            calls.iter().for_each(|call| self.answer(call));
        }
        panic!("the allocator keeps calling: {:?}", self.log.last_chunk::<6>());
    }

    pub fn wait(&mut self, seconds: f64) {
        let end = self.now + Duration::from_secs_f64(seconds);
        self.settle();
        while let Some(deadline) = self.allocator.next_deadline().filter(|it| *it <= end) {
            self.now = self.now.max(deadline);
            self.settle();
        }
        self.now = end;
    }

    /// The reply comes first, and the watch only after the next decision.
    pub fn answer(&mut self, call: &Call) {
        let (kind, name) = match &call.target {
            Target::NodeState(node) => (Kind::NodeState, node),
            Target::Claim(claim) => (Kind::Claim, &claim.name),
            Target::Class(name) => (Kind::Class, name),
            Target::Quota(name) => (Kind::Quota, name),
            Target::Event(involved) => (Kind::Pod, &involved.id.key().name),
            Target::Pod(key) => (Kind::Pod, &key.name),
            Target::Parameters(kind, key) => ((*kind).into(), &key.name),
            other => panic!("the allocator may not touch {other:?}"),
        };
        let (verb, change) = match &call.verb {
            Verb::Create(body) | Verb::Patch(body) | Verb::PatchStatus(body) => {
                let verb = if self.get(kind, name).is_null() { "create" } else { "patch" };
                assert_eq!(verb == "create", matches!(call.verb, Verb::Create(_)), "{call:?}");
                (verb, Some(Change::Applied(self.put_unseen(kind, name, body.clone()))))
            }
            Verb::Delete(_) => {
                let gone = self.objects.remove(&(kind, name.clone())).unwrap();
                ("delete", Some(Change::Deleted(typed(kind, &gone))))
            }
            Verb::Warn(cause) => {
                self.events
                    .push((name.clone(), format!("{}: {}", cause.reason.name(), cause.message)));
                ("warn", None)
            }
            Verb::Get => ("get", Some(Change::Applied(typed(kind, self.get(kind, name))))),
        };
        self.log.push(format!("{verb} {name}"));
        let reply = match &change {
            Some(Change::Applied(object)) => Reply::Object(object.clone()),
            _ => Reply::Done,
        };
        self.allocator.completed(&call.target, reply, self.now);
        self.settle();
        change.into_iter().for_each(|change| self.allocator.observe(change, self.now));
    }

    /// The calls of the next so many seconds.
    pub fn calls_in(&mut self, seconds: f64) -> Vec<String> {
        self.log.clear();
        self.wait(seconds);
        std::mem::take(&mut self.log)
    }

    pub fn told(&self, pod: &str) -> Vec<&str> {
        self.events
            .iter()
            .filter(|(about, _)| about == pod)
            .map(|(_, text)| text.as_str())
            .collect()
    }

    pub fn reasons(&self, pod: &str) -> Vec<&str> {
        self.told(pod).into_iter().map(|text| text.split_once(':').unwrap().0).collect()
    }
}

fn typed(kind: Kind, value: &Value) -> Object {
    match kind {
        Kind::Claim => Object::V1Claim(from_value(value.clone()).unwrap()),
        Kind::Class => Object::DeviceClass(from_value(value.clone()).unwrap()),
        _ => classic::typed(kind, value),
    }
}
