//! What the engine writes only to show it: the classes of profiles, and the scheduler's allocations.
//!
//! A write is not repeated while its watch lags, or when the API server stores something else than
//! it was sent, as it does with a field whose feature gate is off.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use gpu_dra_crds::NodeAllocationStateSpec;
use gpu_dra_model::classes::GPU_CLASS;
use gpu_dra_model::{Class, ObjectMeta, Version, key};

use crate::engine::Engine;
use crate::work_queue::Task;
use crate::write::{Reply, Target, Write};

#[derive(Default)]
pub struct Shown {
    /// By node. The snapshot knows nothing of them, since they only repeat what the claims say.
    pub(super) ledgers: BTreeMap<String, NodeAllocationStateSpec>,
    /// By name: since when no GPU has had the profile of one of our classes.
    pub(super) unwanted_since: BTreeMap<String, Duration>,
    /// A digest of each last write, and the newest version that it is known to account for.
    pub(super) written: BTreeMap<Target, (u64, Version)>,
}

impl Shown {
    pub fn has_unwanted_classes(&self) -> bool {
        !self.unwanted_since.is_empty()
    }

    pub fn set_ledger(&mut self, node: &str, ledger: Option<NodeAllocationStateSpec>) {
        if let Some(ledger) = ledger {
            self.ledgers.insert(node.into(), ledger);
        } else {
            self.ledgers.remove(node);
            self.written.remove(&Target::NodeState(node.into()));
        }
    }

    pub fn class_changed(&mut self, name: &str, old: Option<&Class>, new: Option<&Class>) {
        let has_resource = |class: Option<&Class>| class.is_some_and(|it| it.resource.is_some());
        if new.is_none() {
            self.written.remove(&Target::Class(name.into()));
        } else if name == GPU_CLASS && has_resource(new) && !has_resource(old) {
            // The feature gate is on now, so what it has dropped can be written again.
            self.forget_classes();
        }
    }

    pub fn completed(&mut self, target: &Target, reply: &Reply<impl AsRef<ObjectMeta>>) {
        match (reply, self.written.get_mut(target)) {
            (Reply::Object(object), Some((_, version))) => {
                *version = key::version_of(object.as_ref())
            }
            (Reply::Object(_) | Reply::Done | Reply::NotFound, _) => {}
            _ => _ = self.written.remove(target),
        }
    }

    fn forget_classes(&mut self) {
        self.written.retain(|target, _| !matches!(target, Target::Class(_)));
    }
}

impl Engine {
    /// The API server may have been restarted with other feature gates.
    pub fn classes_relisted(&mut self) {
        self.shown.forget_classes();
        self.tasks.add(Task::Classes);
    }

    /// Sends the write, unless one with the same `aim` has led to this `version` or a later one.
    pub(super) fn send_once(
        &mut self,
        target: Target,
        version: Version,
        write: Write,
        aim: &str,
        task: Task,
    ) {
        let aim = BuildHasherDefault::<DefaultHasher>::new().hash_one(aim);
        let is_done =
            self.shown.written.get(&target).is_some_and(|it| it.0 == aim && version <= it.1);
        if !is_done && self.send(target.clone(), version, write, task) {
            self.shown.written.insert(target, (aim, version));
        }
    }
}
