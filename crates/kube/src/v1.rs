//! The adapter for `resource.k8s.io/v1`.
//!
//! A claim names its devices, and only its node's report says what those names mean. So this keeps
//! both, and tells the engine of the claim again when the report changes.

mod cel;
mod convert;
mod grants;
mod selectors;

use std::collections::BTreeMap;
use std::sync::Arc;

use gpu_dra_crds::{Allocation, Devices, NodeAllocationState, WholeGpu};
use gpu_dra_engine::Engine;
use gpu_dra_engine::matcher::DeviceMatcher;
use gpu_dra_model::{Claim, ClaimState, Class, Key, Mode};
use gpu_dra_v1::names::{DRIVER, GPU_CLASS, gpu_device, pool_name};
use gpu_dra_v1::{Catalog, Granted, on_node};
use serde_json::{Value, json};

use crate::protocol::{Kind, Object};
pub(crate) use convert::profile_class;
use selectors::{Inventory, Selectors};

pub(crate) struct Adapter {
    mode: Mode,
    is_superseded: bool,
    selectors: Arc<Selectors>,
    granted: BTreeMap<Key, Granted>,
}

impl Adapter {
    pub fn new(mode: Mode) -> Self {
        Self { mode, is_superseded: false, selectors: Arc::default(), granted: BTreeMap::new() }
    }

    pub fn is_superseded(&self) -> bool {
        self.is_superseded
    }

    pub fn matcher(&self) -> Arc<dyn DeviceMatcher> {
        self.selectors.clone()
    }

    /// Tells the engine of an object, or with `None` of its deletion.
    pub fn set(&mut self, engine: &mut Engine, kind: Kind, key: &Key, object: Option<Object>) {
        let (object, flaw) = Object::and_flaw(object);
        let unreadable =
            flaw.as_ref().map(|it| format!("the object cannot be read ({})", it.cause));
        match (kind, object) {
            (_, Some(Object::V1Claim(it))) => {
                let mut granted = Granted::of(&it).map(|mut granted| {
                    (granted.reported, granted.version) = Default::default();
                    granted
                });
                let spec =
                    (self.mode == Mode::Controller).then(|| it.spec.devices.clone()).flatten();
                let mut claim = convert::claim(*it, self.mode);
                claim.device_claim.config_error = unreadable.or(claim.device_claim.config_error);
                if flaw.is_some_and(|it| it.hides_allocation()) {
                    let known = self.granted.get(key).filter(|it| it.claim.uid == claim.uid);
                    granted = known.cloned().or(granted);
                    // What is missing must not look like a reason to take its devices back.
                    claim.reserved_for.push("unknown".into());
                }
                self.selectors.specs().set_claim(key, spec.filter(|_| claim.is_unallocated()));
                self.selectors.set_claim(key, Some(&claim).filter(|it| it.is_unallocated()));
                let is_same = self.granted.remove(key) == granted;
                if let Some(granted) = granted {
                    let known =
                        engine.claim(key).filter(|_| is_same).and_then(Claim::devices).cloned();
                    let devices = known.or_else(|| self.devices(&granted));
                    claim.state = ClaimState::Ours { node: Some(granted.node.clone()), devices };
                    self.granted.insert(key.clone(), granted);
                }
                engine.set_claim(key, Some(claim));
            }
            (Kind::Claim, _) => {
                self.granted.remove(key);
                self.selectors.set_claim(key, None);
                self.selectors.specs().set_claim(key, None);
                engine.set_claim(key, None);
            }
            (Kind::Class, object) => {
                let class = if let Some(Object::DeviceClass(it)) = object {
                    self.selectors.specs().set_class(&key.name, it.spec.config.clone());
                    let class = convert::class(*it);
                    self.is_superseded |= key.name == GPU_CLASS && class.mode != self.mode;
                    Some(Class { config_error: unreadable.or(class.config_error), ..class })
                } else {
                    self.selectors.specs().set_class(&key.name, None);
                    None
                };
                self.selectors
                    .set_class(&key.name, class.as_ref().map(|it| it.expressions.clone()));
                engine.set_class(&key.name, class);
            }
            (_, Some(Object::NodeState(it))) => self.set_node_state(engine, &key.name, Some(*it)),
            (Kind::NodeState, _) => self.set_node_state(engine, &key.name, None),
            (_, Some(Object::ServerVersion(it))) => engine.set_init_containers_share(it.minor > 34),
            (Kind::TaintRule, object) => {
                let rule = if let Some(Object::TaintRule(it)) = object { Some(*it) } else { None };
                self.selectors.set_taint_rule(&key.name, rule);
                engine.devices_changed();
            }
            _ => {}
        }
    }

    fn set_node_state(
        &mut self,
        engine: &mut Engine,
        node: &str,
        state: Option<NodeAllocationState>,
    ) {
        let has_other_devices =
            self.selectors.set_node(node, state.as_ref().map(|it| Inventory::of(&it.status)));
        engine.set_node_state(node, state);
        if !has_other_devices {
            return;
        }
        engine.devices_changed();
        // Those that the report has lost stay as they were.
        for (key, granted) in self.granted.iter().filter(|(_, it)| it.node == node) {
            let count = |it: Option<&Allocation>| it.map(|it| it.gpu_uuids().count());
            if let (Some(claim), devices @ Some(_)) = (engine.claim(key), self.devices(granted))
                && count(claim.devices()) <= count(devices.as_ref())
            {
                let state = ClaimState::Ours { node: Some(node.into()), devices };
                engine.set_claim(key, Some(Claim { state, ..claim.clone() }));
            }
        }
    }

    /// What the claim takes, even if the agent will refuse its settings. `None` if that is nothing,
    /// or not known.
    fn devices(&self, granted: &Granted) -> Option<Allocation> {
        fn group<T>(devices: Vec<T>) -> Option<Devices<T>> {
            (!devices.is_empty()).then_some(Devices { devices })
        }
        let status = self.selectors.status(&granted.node).unwrap_or_default();
        let catalog = Catalog::of(&status);
        let taken =
            granted.allocation(&catalog).ok().filter(|_| !granted.only_watches()).or_else(|| {
                let held = || granted.held_devices().filter_map(|name| catalog.get(name));
                let whole = held().filter(|it| it.cut.is_none());
                held().next().map(|_| Allocation {
                    gpu: group(whole.map(|it| WholeGpu { uuid: it.gpu.uuid.clone() }).collect()),
                    mig: group(held().filter_map(|it| it.slice()).collect()),
                    ..Allocation::default()
                })
            });
        // An agent that does not see the claims learns of admin access from its ledger.
        match self.mode {
            Mode::Scheduler => taken,
            Mode::Controller => {
                let taken = taken.or_else(|| granted.only_watches().then(Allocation::default))?;
                Some(Allocation { watched: granted.watched.clone().into(), ..taken })
            }
        }
    }

    /// The status of a claim that has admin access to every GPU of the node.
    pub fn admin_access(&self, node: &str, request: &str) -> Value {
        let status = self.selectors.status(node).unwrap_or_default();
        let results = status.gpus().map(|gpu| {
            let device = gpu.device_name.clone().unwrap_or_else(|| gpu_device(gpu.index));
            json!({"request": request, "driver": DRIVER, "pool": pool_name(node), "device": device, "adminAccess": true})
        });
        json!({"allocation": {"devices": {"results": Vec::from_iter(results)}, "nodeSelector": on_node(node)}})
    }
}

/// Reserved for its pod at once, a claim costs the scheduler no write, and Kubernetes clears it
/// when the pod ends.
pub(crate) fn allocated(result: Value, pod: Option<(String, String)>) -> Value {
    let consumer = |(name, uid)| json!([{"resource": "pods", "name": name, "uid": uid}]);
    json!({"allocation": result, "reservedFor": pod.map(consumer)})
}

pub(crate) fn released() -> Value {
    json!({"allocation": null, "reservedFor": null, "devices": null})
}

#[cfg(test)]
mod tests;
