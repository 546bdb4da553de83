//! Brings changes into the caches, and notes what each of them makes worth looking at.

use std::collections::BTreeSet;
use std::time::Duration;

use gpu_dra_crds::NodeAllocationState;
use gpu_dra_crds::classic::ResourceClass;

use super::agenda::Task;
use super::applicant::Subject;
use super::cache::{Claim, Context};
use super::satisfiable::Parameters;
use super::{Allocator, Change, Kind, Object, Target};
use crate::fleet::Holding;
use crate::hosts::{Node, PodInfo};
use crate::key::{self, Key, Version};
use crate::requests::{Ask, invalid};
use crate::{Notice, picture};

impl Allocator {
    /// Takes what a watch has delivered. Call [`Self::decide`] afterwards.
    pub fn observe(&mut self, change: Change, now: Duration) {
        self.now = now;
        match change {
            Change::Applied(object) => self.apply_if_newer(object),
            Change::Deleted(object) => self.remove(object.kind(), &object.identity()),
            Change::Listed(kind, objects) => {
                let listed: BTreeSet<_> = objects.iter().map(Object::identity).collect();
                for key in self.keys(kind).into_iter().filter(|key| !listed.contains(key)) {
                    self.remove(kind, &key);
                }
                objects.into_iter().for_each(|object| self.apply_if_newer(object));
                self.unlisted.remove(&kind);
            }
        }
    }

    /// Takes the object that a call returned, which is often ahead of its watch.
    pub(super) fn learn(&mut self, target: &Target, object: Object) {
        let (uid, version) = (key::uid_of(object.metadata()), key::version_of(object.metadata()));
        match target {
            Target::Claim(asked) if asked.uid != uid => return self.learn_absence(target),
            Target::Claim(_) if !self.cache.claims.contains_key(&uid) => {
                let task = Task::Claim(uid);
                let until = self.traffic.wait_for_cache(target.clone(), task.clone(), self.now);
                return self.agenda.add_at(until, task);
            }
            Target::Pod(key) => self.confirm_withdrawal(key),
            _ => {}
        }
        // Only a watch may add an object: a late reply must not bring a deleted one back. An equal
        // version counts, since removing the last finalizer returns the object without a new one.
        if self.version(object.kind(), &object.identity()).is_some_and(|known| known <= version) {
            self.apply(object);
        }
    }

    /// Whether the watch has delivered an object of this name since a call found none.
    pub(super) fn has_come_back(&self, target: &Target, planned_on: Version) -> bool {
        let cached = match target {
            Target::Context(key) => self.version(Kind::Context, key),
            Target::NodeState(node) => self.version(Kind::NodeState, &Key::new("", node)),
            Target::Parameters(kind, key) => self.version(*kind, key),
            Target::Pod(key) => self.version(Kind::Pod, key),
            Target::Claim(_) | Target::V1Claim(_) | Target::DeviceClass(_) | Target::Event(_) => {
                None
            }
        };
        cached.is_some_and(|version| version > planned_on)
    }

    pub(super) fn learn_absence(&mut self, target: &Target) {
        match target {
            Target::Claim(claim) => self.remove_claim(&claim.uid),
            Target::Context(key) => self.remove(Kind::Context, key),
            Target::Pod(key) => self.remove(Kind::Pod, key),
            Target::NodeState(node) => self.set_node_state(node, None),
            // Deletions come by the watch. This is also the answer of a CRD without a status.
            Target::Parameters(kind, key) => {
                if let Some(parameters) = self.cache.parameters.get_mut(&(*kind, key.clone())) {
                    parameters.status = None;
                }
            }
            Target::V1Claim(_) | Target::DeviceClass(_) | Target::Event(_) => {}
        }
    }

    fn apply_if_newer(&mut self, object: Object) {
        let known = self.version(object.kind(), &object.identity());
        if known.is_none_or(|known| known < key::version_of(object.metadata())) {
            self.apply(object);
        }
    }

    /// The cached version, for the kinds that replies can bring in ahead of their watch.
    fn version(&self, kind: Kind, key: &Key) -> Option<Version> {
        match kind {
            Kind::Claim => Some(self.cache.claim_named(key)?.version),
            Kind::Context => Some(self.cache.contexts.get(key)?.version),
            Kind::Pod => Some(self.cache.pods.get(key)?.0),
            Kind::NodeState => self
                .fleet
                .report(&key.name)
                .and(self.fleet.node(&key.name))
                .map(|node| node.version),
            _ => Some(self.cache.parameters.get(&(kind, key.clone()))?.version),
        }
    }

    fn keys(&self, kind: Kind) -> Vec<Key> {
        let by_name = |name: &str| Key::new("", name);
        let cache = &self.cache;
        match kind {
            Kind::Claim => cache.claim_uids.keys().cloned().collect(),
            Kind::Context => cache.contexts.keys().cloned().collect(),
            Kind::Pod => cache.pods.keys().cloned().collect(),
            Kind::Class => cache.classes.keys().map(|name| by_name(name)).collect(),
            Kind::ClassParameters => cache.sharable.keys().map(|name| by_name(name)).collect(),
            Kind::Node => self.hosts.names().map(|name| by_name(name)).collect(),
            Kind::NodeState => self.fleet.reported().map(|(name, _)| by_name(name)).collect(),
            Kind::ComputeParameters | Kind::GpuParameters | Kind::MigParameters => {
                let of_kind = cache.parameters.keys().filter(|(own, _)| *own == kind);
                of_kind.map(|(_, key)| key.clone()).collect()
            }
        }
    }

    fn apply(&mut self, object: Object) {
        let (kind, key) = (object.kind(), object.identity());
        let version = key::version_of(object.metadata());
        let generation = object.metadata().generation.unwrap_or(0);
        let set_parameters = |this: &mut Self, ask, status| {
            this.set_parameters(
                kind,
                key.clone(),
                Some(Parameters { version, generation, ask, status }),
            );
        };
        match object {
            Object::Claim(claim) => self.set_claim(Claim { seen_at: self.now, ..(*claim).into() }),
            Object::Class(class) => self.set_class(&key.name, Some(*class)),
            Object::ClassParameters(it) => {
                self.set_sharable(&key.name, Some(Ok(it.spec.sharable.unwrap_or(true))))
            }
            Object::Context(context) => self.set_context(&key, Some((*context).into())),
            Object::ComputeParameters(it) => {
                set_parameters(self, Ask::compute_instance(&it.spec), Some(it.status))
            }
            Object::GpuParameters(it) => set_parameters(self, Ask::gpus(&it.spec), Some(it.status)),
            Object::MigParameters(it) => {
                set_parameters(self, Ask::slice(&it.spec), Some(it.status))
            }
            Object::Node(node) => self.set_node(&key.name, Some(*node)),
            Object::NodeState(state) => self.set_node_state(&key.name, Some(*state)),
            // Here the scheduler speaks through contexts, so its condition must stir nothing.
            Object::Pod(pod) => {
                let pod = PodInfo::of(*pod).map(PodInfo::without_verdict);
                self.set_pod(&key, pod.map(|pod| (version, pod)))
            }
            Object::V1Claim(_) | Object::DeviceClass(_) => {}
            Object::Malformed(_, _, error) => {
                tracing::warn!(?kind, %key, ?error, "cannot read an object");
                let notice =
                    invalid(format!("{:?} cannot be read ({error}); correct it", key.name));
                match kind {
                    Kind::ComputeParameters | Kind::GpuParameters | Kind::MigParameters => {
                        set_parameters(self, Err(notice), None)
                    }
                    Kind::ClassParameters => self.set_sharable(&key.name, Some(Err(notice))),
                    Kind::NodeState => self.set_node_state(&key.name, None),
                    _ => {}
                }
            }
        }
    }

    fn remove(&mut self, kind: Kind, key: &Key) {
        match kind {
            Kind::Claim => {
                if let Some(uid) = self.cache.claim_uids.get(key).cloned() {
                    self.remove_claim(&uid);
                }
            }
            Kind::Class => self.set_class(&key.name, None),
            Kind::ClassParameters => self.set_sharable(&key.name, None),
            Kind::Context => self.set_context(key, None),
            Kind::ComputeParameters | Kind::GpuParameters | Kind::MigParameters => {
                self.set_parameters(kind, key.clone(), None)
            }
            Kind::Node => self.set_node(&key.name, None),
            Kind::NodeState => self.set_node_state(&key.name, None),
            Kind::Pod => self.set_pod(key, None),
        }
    }

    fn set_claim(&mut self, claim: Claim) {
        let uid = claim.uid.clone();
        if let Some(earlier) =
            self.cache.claim_uids.get(&claim.key).filter(|it| **it != uid).cloned()
        {
            self.remove_claim(&earlier);
        }
        self.stir_claim(&uid);
        if claim.immediate {
            self.applicants.admit(
                Subject::Claim(claim.key.clone()),
                &uid,
                0,
                claim.created,
                self.now,
            );
        }
        self.close_booking_if_decided(&claim);
        if !self.bookings.contains_key(&uid) {
            let holding = claim
                .devices()
                .cloned()
                .map(|allocation| Holding { allocation, created: claim.created });
            self.hold(&uid, claim.node().zip(holding));
        }
        self.cache.claim_uids.insert(claim.key.clone(), uid.clone());
        self.cache.claims.insert(uid.clone(), claim);
        self.stir_claim(&uid);
    }

    fn remove_claim(&mut self, uid: &str) {
        self.stir_claim(uid);
        self.cancel_bookings_with(uid);
        self.bookings.remove(uid);
        self.hold(uid, None);
        if self.fleet.entries(uid).next().is_some() {
            self.gone.insert(uid.into());
        }
        if let Some(claim) = self.cache.claims.remove(uid) {
            self.cache.claim_uids.remove(&claim.key);
            self.dismiss(&Subject::Claim(claim.key));
        }
    }

    /// Puts a claim on the agenda, with everything that may be waiting for it to change.
    pub(super) fn stir_claim(&mut self, uid: &str) {
        self.agenda.add(Task::Claim(uid.into()));
        let Some(claim) = self.cache.claims.get(uid) else { return };
        for pod in self.cache.named_by.get(&claim.key).into_iter().flatten() {
            self.agenda.add(Task::Serve(Subject::Pod(pod.clone())));
        }
        if claim.immediate {
            self.agenda.add(Task::Serve(Subject::Claim(claim.key.clone())));
        }
        let parent = claim.devices().and_then(|devices| devices.parent_claim.as_ref());
        let peers = self.bookings.get(uid).into_iter().flat_map(|booking| booking.peers.iter());
        for other in parent.into_iter().chain(peers) {
            self.agenda.add(Task::Claim(other.clone()));
        }
    }

    pub(super) fn hold(&mut self, uid: &str, holding: Option<(&str, Holding)>) {
        if let Some(node) = self.fleet.hold(uid, holding) {
            self.agenda.add(Task::Offer(node));
        }
    }

    fn set_pod(&mut self, key: &Key, pod: Option<(Version, PodInfo)>) {
        let subject = Subject::Pod(key.clone());
        let old = self.cache.pods.remove(key).map(|(_, old)| old);
        let new = pod.as_ref().map(|(_, new)| new);
        if old.as_ref() != new {
            if old.as_ref().map(|old| &old.uid) != new.map(|new| &new.uid) {
                self.dismiss(&subject);
            }
            old.iter().for_each(|old| self.index_pod(key, old, false));
            if let Some(new) = new.filter(|new| !new.claims.is_empty()) {
                self.index_pod(key, new, true);
                self.applicants.admit(
                    subject.clone(),
                    &new.uid,
                    new.priority,
                    new.created,
                    self.now,
                );
                self.agenda.add(Task::Serve(subject));
            }
        }
        if let Some(pod) = pod {
            self.cache.pods.insert(key.clone(), pod);
        }
        self.reseat(key);
    }

    fn index_pod(&mut self, key: &Key, pod: &PodInfo, present: bool) {
        for claim in pod.claims.iter().map(|entry| key.sibling(&entry.name)) {
            if let Some(uid) = self.cache.claim_uids.get(&claim).cloned() {
                // Its other pods care only whether they have it to themselves.
                if self.cache.named_by.get(&claim).is_none_or(|pods| pods.len() <= 2) {
                    self.stir_claim(&uid);
                }
                self.agenda.add(Task::Claim(uid));
            }
            let pods = self.cache.named_by.entry(claim.clone()).or_default();
            if present {
                pods.insert(key.clone());
            } else if pods.remove(key) && pods.is_empty() {
                self.cache.named_by.remove(&claim);
            }
        }
    }

    fn set_context(&mut self, key: &Key, context: Option<Context>) {
        let subject = Subject::Pod(key.clone());
        let old = match context {
            Some(context) => self.cache.contexts.insert(key.clone(), context),
            None => self.cache.contexts.remove(key),
        };
        if let (None, Some(applicant)) = (old, self.applicants.get(&subject)) {
            self.scheduler.reached(applicant.first_seen, self.now);
        }
        self.agenda.add(Task::Serve(subject));
    }

    fn set_node(&mut self, name: &str, node: Option<Node>) {
        if picture::set_node(&mut self.fleet, &mut self.hosts, name, node) {
            self.agenda.add(Task::Offer(name.into()));
            self.agenda.review_soon(self.now);
        }
    }

    fn set_node_state(&mut self, name: &str, state: Option<NodeAllocationState>) {
        let difference = self.fleet.set_state(name, state);
        self.agenda.add(Task::Ledger(name.into()));
        difference.entries.iter().for_each(|uid| self.stir_claim(uid));
        if difference.gained_room {
            self.agenda.add(Task::Offer(name.into()));
        }
        if difference.hardware {
            self.agenda.review_soon(self.now);
            let node = self.fleet.node(name).into_iter();
            let tenants = node.flat_map(|node| node.ledger.keys().chain(node.holdings.keys()));
            tenants.cloned().collect::<Vec<_>>().iter().for_each(|uid| self.stir_claim(uid));
        }
    }

    fn set_class(&mut self, name: &str, class: Option<ResourceClass>) {
        match class {
            Some(class) => self.cache.classes.insert(name.into(), class),
            None => self.cache.classes.remove(name),
        };
        for subject in self.applicants.subjects() {
            self.agenda.add(Task::Serve(subject.clone()));
        }
    }

    fn set_sharable(&mut self, name: &str, sharable: Option<Result<bool, Notice>>) {
        match sharable {
            Some(sharable) => self.cache.sharable.insert(name.into(), sharable),
            None => self.cache.sharable.remove(name),
        };
        self.agenda.add(Task::Review);
    }

    fn set_parameters(&mut self, kind: Kind, key: Key, parameters: Option<Parameters>) {
        self.agenda.add(Task::Parameters(kind, key.clone()));
        for (subject, demand) in self.applicants.waiting.values() {
            if demand.claims.iter().any(|claim| claim.parameters.as_ref() == Some(&key)) {
                self.agenda.add(Task::Serve(subject.clone()));
            }
        }
        match parameters {
            Some(parameters) => self.cache.parameters.insert((kind, key), parameters),
            None => self.cache.parameters.remove(&(kind, key)),
        };
    }
}
