//! Saves the checkpoint, and knows what a crash at this moment would leave of it.

use super::{Retry, Turn};
use crate::checkpoint::{Owned, Record};
use crate::{Checkpoint, Now, Step, StepResult};

#[derive(Clone, Debug)]
pub(super) struct Journal {
    /// The entries that are on disk whether or not the last write took effect.
    durable: Checkpoint,
    /// Whether the disk holds `durable` and nothing more.
    exact: bool,
    saving: Option<Checkpoint>,
    retry: Retry,
}

impl Journal {
    pub fn new(stored: &Checkpoint) -> Self {
        Self { durable: stored.clone(), exact: false, saving: None, retry: Retry::default() }
    }

    pub fn has_record(&self, record: &Record) -> bool {
        let uid = &record.claim_info.uid;
        self.durable.holds(uid, &record.allocation)
            && self.durable.claims[uid].was_exclusive == record.was_exclusive
    }

    pub fn has_instance(&self, owned: &Owned) -> bool {
        self.durable.instances.contains(owned)
    }

    /// Whether the disk knows what to roll this GPU back to, if the layout fails.
    pub fn has_way_back(&self, wanted: &Checkpoint, gpu: &str) -> bool {
        let both = wanted.layout.as_ref().zip(self.durable.layout.as_ref());
        both.is_some_and(|(wanted, saved)| {
            wanted.version == saved.version && saved.before.contains_key(gpu)
        })
    }

    pub fn error(&self) -> Option<&str> {
        self.retry.lasting()
    }

    pub fn save(&mut self, wanted: &Checkpoint, turn: &mut Turn) {
        let is_saved = self.exact && self.durable == *wanted;
        if self.saving.is_some() || is_saved || !turn.reached(self.retry.at) {
            return;
        }
        self.durable.claims.retain(|uid, record| wanted.holds(uid, &record.allocation));
        self.durable.instances.retain(|owned| wanted.instances.contains(owned));
        self.durable.layout.take_if(|saved| Some(&*saved) != wanted.layout.as_ref());
        self.exact = false;
        self.saving = Some(wanted.clone());
        turn.start(Step::SaveCheckpoint(wanted.clone()));
    }

    pub fn saved(&mut self, result: StepResult, now: Now) {
        match (self.saving.take(), result) {
            (Some(saved), Ok(())) => *self = Self { exact: true, ..Self::new(&saved) },
            (Some(_), Err(error)) => self.retry.failed(error, now),
            (None, _) => {}
        }
    }
}
