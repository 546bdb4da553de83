//! Brings changes into the caches, and notes what each of them makes worth looking at.

use std::collections::BTreeSet;

use gpu_dra_crds::{NodeAllocationState, NodeAllocationStateStatus};
use gpu_dra_v1::Catalog;
use gpu_dra_v1::names::GPU_CLASS;
use k8s_openapi::api::resource::v1::DeviceClass;

use super::cache::{Claim, ClaimState, State};
use super::{Companion, Task, mirror};
use crate::fleet::Holding;
use crate::hosts::PodInfo;
use crate::key::{self, Key};
use crate::protocol::Target;
use crate::{Change, Kind, Node, Object, picture};

impl Companion {
    pub(super) fn take_in(&mut self, change: Change) {
        match change {
            Change::Applied(object) => self.apply(object),
            Change::Deleted(object) => self.remove(object.kind(), &object.identity()),
            Change::Listed(kind, objects) => {
                let listed: BTreeSet<_> = objects.iter().map(Object::identity).collect();
                for key in self.keys(kind).into_iter().filter(|key| !listed.contains(key)) {
                    self.remove(kind, &key);
                }
                objects.into_iter().for_each(|object| self.apply(object));
                self.unlisted.remove(&kind);
                if kind == Kind::Class {
                    // The API server may have been restarted with other feature gates.
                    self.writes.forget_classes();
                    self.agenda.add(Task::Classes);
                }
            }
        }
    }

    fn keys(&self, kind: Kind) -> Vec<Key> {
        let by_name = |name: &String| Key::new("", name);
        match kind {
            Kind::Claim => self.cache.claim_uids.keys().cloned().collect(),
            Kind::Class => self.cache.classes.keys().map(by_name).collect(),
            Kind::Node => self.hosts.names().map(by_name).collect(),
            Kind::NodeState => self.cache.states.keys().map(by_name).collect(),
            Kind::Pod => self.cache.pods.keys().cloned().collect(),
            _ => Vec::new(),
        }
    }

    fn apply(&mut self, object: Object) {
        let key = object.identity();
        match object {
            Object::V1Claim(claim) => self.set_claim(&key, Some((*claim).into())),
            Object::DeviceClass(class) => self.set_class(&key.name, Some(*class)),
            Object::Node(node) => self.set_node(&key.name, Some(*node)),
            Object::NodeState(state) => self.set_state(&key.name, Some(*state)),
            Object::Pod(pod) => self.set_pod(&key, PodInfo::of(*pod)),
            Object::Malformed(kind, _, error) => {
                tracing::warn!(?kind, %key, ?error, "cannot read an object");
                self.remove(kind, &key);
            }
            _ => {}
        }
    }

    fn remove(&mut self, kind: Kind, key: &Key) {
        match kind {
            Kind::Claim => self.set_claim(key, None),
            Kind::Class => self.set_class(&key.name, None),
            Kind::Node => self.set_node(&key.name, None),
            Kind::NodeState => self.set_state(&key.name, None),
            Kind::Pod => self.set_pod(key, None),
            _ => {}
        }
    }

    pub(super) fn set_claim(&mut self, key: &Key, mut new: Option<Claim>) {
        let old = self.cache.claim_uids.remove(key).and_then(|uid| self.cache.claims.remove(&uid));
        if let Some(old) = old {
            self.index_claim(&old, false);
            if new.as_ref().is_none_or(|new| (&new.uid, new.version) != (&old.uid, old.version)) {
                self.writes.forget(&Target::V1Claim(old.info()));
            }
            match new.as_mut().filter(|new| (&new.uid, &new.state) == (&old.uid, &old.state)) {
                Some(same) => same.devices = old.devices,
                None => self.hold(&old.uid, None),
            }
        }
        let Some(new) = new else {
            if !self.unwanted_since.is_empty() {
                self.agenda.add_soon(self.now, Task::Classes);
            }
            return;
        };
        self.index_claim(&new, true);
        let (uid, node) = (new.uid.clone(), new.node().filter(|_| new.devices.is_none()).cloned());
        self.cache.claim_uids.insert(key.clone(), uid.clone());
        self.cache.claims.insert(uid.clone(), new);
        if let Some(node) = node {
            self.resolve(&node, &[uid]);
        }
    }

    fn index_claim(&mut self, claim: &Claim, present: bool) {
        if let Some(node) = claim.node() {
            self.cache.claims_on.set(node, &claim.uid, present);
            self.agenda.add(Task::Ledger(node.clone()));
        }
        if let Some(pod) = &claim.plain_for {
            self.cache.plain_claims.set(pod, &claim.uid, present);
        }
        self.cache.users(claim).for_each(|pod| self.agenda.add(Task::Pod(pod.clone())));
    }

    /// Works out the devices of claims on one node. Those that its report has lost stay as they were.
    fn resolve(&mut self, node: &str, uids: &[String]) {
        let Some(state) = self.cache.states.get(node) else { return };
        let catalog = Catalog::of(&state.inventory);
        let mut holdings = Vec::new();
        for uid in uids {
            let Some(claim) = self.cache.claims.get_mut(uid) else { continue };
            let ClaimState::Ours(granted) = &claim.state else { continue };
            claim.devices = mirror::devices(granted, &catalog).or(claim.devices.take());
            let holding = |allocation| (uid, Holding { allocation, created: claim.created });
            holdings.extend(claim.devices.clone().map(holding));
        }
        for (uid, holding) in holdings {
            self.hold(uid, Some((node, holding)));
        }
    }

    fn hold(&mut self, uid: &str, holding: Option<(&str, Holding)>) {
        let takes = holding.is_some();
        if self.fleet.hold(uid, holding).is_some() || takes {
            self.agenda.add_soon(self.now, Task::Review);
        }
    }

    fn set_pod(&mut self, key: &Key, new: Option<PodInfo>) {
        if self.cache.pods.get(key) == new.as_ref() {
            return;
        }
        let old = self.cache.pods.remove(key);
        if old.as_ref().map(|it| &it.uid) != new.as_ref().map(|it| &it.uid) {
            self.cases.remove(key);
        }
        for (pod, present) in [(&old, false), (&new, true)] {
            for entry in pod.iter().flat_map(|pod| &pod.claims) {
                self.cache.named_by.set(&key.sibling(&entry.name), key, present);
            }
        }
        self.cache.unbound.remove(key);
        let may_need_devices =
            |pod: &&PodInfo| !pod.claims.is_empty() || pod.extended_resources().next().is_some();
        if let Some(pod) = new.as_ref().filter(may_need_devices) {
            self.cache.unbound.extend(pod.node.is_none().then(|| key.clone()));
            self.agenda.add(Task::Pod(key.clone()));
        }
        let seat = new.as_ref().and_then(|pod| Some((pod.node.as_deref()?, pod)));
        if self.hosts.seat(key, seat).is_some_and(|left| self.fleet.report(&left).is_some()) {
            self.agenda.add_soon(self.now, Task::Review);
        }
        self.cache.pods.extend(new.map(|pod| (key.clone(), pod)));
    }

    fn set_node(&mut self, name: &str, node: Option<Node>) {
        if picture::set_node(&mut self.fleet, &mut self.hosts, name, node) {
            self.agenda.add_soon(self.now, Task::Review);
            self.agenda.add_soon(self.now, Task::Classes);
        }
    }

    fn set_state(&mut self, name: &str, mut state: Option<NodeAllocationState>) {
        let new = state.as_mut().map(|NodeAllocationState { metadata, spec, status }| State {
            version: key::version_of(metadata),
            spec: std::mem::take(spec),
            inventory: NodeAllocationStateStatus {
                allocatable_devices: status.allocatable_devices.clone(),
                ..Default::default()
            },
            can_cut: status
                .condition("Partitionable")
                .is_none_or(|it| it.reason != "FeatureGateOff"),
        });
        let old = self.cache.states.remove(name);
        let difference = self.fleet.set_state(name, state);
        let both = old.as_ref().zip(new.as_ref());
        let has_other_devices = difference.hardware
            || both.is_none_or(|(old, new)| {
                old.can_cut != new.can_cut
                    || !old.selectable_instances().eq(new.selectable_instances())
            });
        match new {
            Some(state) => self.cache.states.extend([(name.into(), state)]),
            None => self.writes.forget(&Target::NodeState(name.into())),
        }
        self.agenda.add(Task::Ledger(name.into()));
        if difference.gained_room || has_other_devices {
            self.agenda.add_soon(self.now, Task::Review);
        }
        if has_other_devices {
            self.sieves.get_mut().forget_node(name);
            self.agenda.add(Task::Classes);
            let tenants: Vec<_> = self.cache.claims_on.get(&name.into()).cloned().collect();
            self.resolve(name, &tenants);
            for claim in tenants.iter().filter_map(|uid| self.cache.claims.get(uid)) {
                self.cache.users(claim).for_each(|pod| self.agenda.add(Task::Pod(pod.clone())));
            }
        }
    }

    fn set_class(&mut self, name: &str, class: Option<DeviceClass>) {
        match class {
            Some(mut class) => {
                class.metadata.managed_fields = None;
                let has_resource = |it: &DeviceClass| it.spec.extended_resource_name.is_some();
                let had_resource = self.cache.classes.get(name).is_some_and(has_resource);
                if name == GPU_CLASS && has_resource(&class) && !had_resource {
                    // The feature gate is on now, so what it has dropped can be written again.
                    self.writes.forget_classes();
                }
                self.cache.classes.insert(name.into(), class);
            }
            None => {
                self.cache.classes.remove(name);
                self.writes.forget(&Target::DeviceClass(name.into()));
            }
        }
        self.agenda.add(Task::Classes);
        self.agenda.add_soon(self.now, Task::Review);
    }
}

impl State {
    /// The UUIDs of the instances that were there before their claims, which selectors can see.
    fn selectable_instances(&self) -> impl Iterator<Item = &Option<String>> {
        let instances = self.inventory.gpus().flat_map(|gpu| &gpu.instances);
        instances.filter(|it| it.when_idle().is_some()).map(|it| &it.uuid)
    }
}
