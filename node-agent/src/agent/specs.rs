//! Keeps one CDI spec for each claim whose devices exist, and none for any other.
//!
//! A spec is written as soon as its devices exist, not at prepare: after a reboot the kubelet may
//! start a container without preparing its claim again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::gpus::Presence;
use super::v1::is_admin_spec;
use super::{Agent, Retry, Turn};
use crate::{CommonEditsCheck, Config, Device, Now, Step, StepResult, is_plain_uid};

#[derive(Clone, Debug, Default)]
pub(super) struct Specs {
    /// The specs that may exist, by uid, with their devices if we know them.
    files: BTreeMap<String, Option<Vec<Device>>>,
    is_listed: bool,
    next_listing: Duration,
    in_flight: Option<Step>,
    retries: BTreeMap<String, Retry>,
    pub common: CommonEditsCheck,
}

impl Specs {
    pub fn see_common_edits(&mut self, check: CommonEditsCheck) {
        if check.has_changed {
            self.files.values_mut().for_each(|devices| *devices = None);
        }
        self.common = check;
    }

    pub fn has(&self, uid: &str, devices: &[Device]) -> bool {
        self.files.get(uid).is_some_and(|known| known.as_deref() == Some(devices))
    }

    pub fn exists(&self, uid: &str) -> bool {
        self.files.contains_key(uid)
    }

    pub fn uids(&self) -> impl Iterator<Item = &String> {
        self.files.keys()
    }

    pub fn is_absent(&self, uid: &str) -> bool {
        self.is_listed && !self.exists(uid)
    }

    /// Whether the folder has neither been read yet, nor found unreadable.
    pub fn is_unknown(&self) -> bool {
        !self.is_listed && self.listing_error().is_none()
    }

    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    pub fn error(&self, uid: &str) -> Option<&str> {
        self.retries.get(uid)?.lasting()
    }

    /// Why the folder cannot be read, if it never could.
    pub fn listing_error(&self) -> Option<&str> {
        self.error("").filter(|_| !self.is_listed)
    }

    pub fn listed(&mut self, result: StepResult<BTreeSet<String>>, config: &Config, now: Now) {
        self.in_flight = None;
        match result {
            Ok(uids) => {
                let mut known = std::mem::take(&mut self.files);
                let plain = uids.into_iter().filter(|uid| is_plain_uid(uid));
                self.files = plain.map(|uid| (uid.clone(), known.remove(&uid).flatten())).collect();
                self.is_listed = true;
                self.next_listing = now.elapsed + config.rescan_interval;
            }
            Err(error) => {
                let retry = self.retries.entry(String::new()).or_default();
                retry.failed(error, now);
                self.next_listing = retry.at;
            }
        }
    }

    fn changed(&mut self, result: StepResult, now: Now) {
        match (self.in_flight.take(), result) {
            (Some(Step::WriteSpec { uid, devices }), Ok(())) => {
                self.retries.remove(&uid);
                self.files.insert(uid, Some(devices));
            }
            (Some(Step::RemoveSpec { uid }), Ok(())) => {
                self.retries.remove(&uid);
                self.files.remove(&uid);
            }
            (Some(Step::WriteSpec { uid, .. } | Step::RemoveSpec { uid }), Err(error)) => {
                self.retries.entry(uid).or_default().failed(error, now);
            }
            _ => {}
        }
    }
}

impl Agent {
    pub(super) fn spec_changed(&mut self, result: StepResult, now: Now) {
        // Its instance vanished, and until now containers could get whichever has taken its id.
        if let Some(Step::RemoveSpec { uid }) = &self.specs.in_flight
            && let Some(record) = self.checkpoint.claims.get(uid)
            && self.progress[uid].release.is_none()
        {
            let gpus: Vec<_> = record.allocation.gpu_uuids().map(String::from).collect();
            gpus.iter().for_each(|uuid| self.rescan(uuid));
        }
        self.specs.changed(result, now);
    }

    pub(super) fn sync_specs(&mut self, turn: &mut Turn) {
        for (uid, progress) in &mut self.progress {
            progress.served |= matches!(self.specs.files.get(uid), Some(Some(_)));
        }
        if self.specs.in_flight.is_some() {
            return;
        }
        let (files, claims) = (&self.specs.files, &self.checkpoint.claims);
        let is_relevant =
            |uid: &String| uid.is_empty() || files.contains_key(uid) || claims.contains_key(uid);
        self.specs.retries.retain(|uid, _| is_relevant(uid));
        let change = self.next_spec_change(turn);
        let step =
            change.or_else(|| turn.reached(self.specs.next_listing).then_some(Step::ListSpecs));
        if let Some(Step::WriteSpec { uid, .. } | Step::RemoveSpec { uid }) = &step {
            self.specs.files.insert(uid.clone(), None);
        }
        self.specs.in_flight.clone_from(&step);
        turn.decision.steps.extend(step);
    }

    fn next_spec_change(&self, turn: &mut Turn) -> Option<Step> {
        let mut is_due =
            |uid: &str| self.specs.retries.get(uid).is_none_or(|it| turn.reached(it.at));
        if let Some(uid) = self.specs.files.keys().find(|uid| self.is_stale(uid) && is_due(uid)) {
            return Some(Step::RemoveSpec { uid: uid.clone() });
        }
        let can_write = self.specs.is_listed && self.specs.common.no_cuda.is_none();
        let held = self.checkpoint.claims.iter().filter_map(|(uid, record)| {
            let stands = self.progress[uid].release.is_none() && self.journal.has_record(record);
            let devices =
                self.devices(record).ok().filter(|it| stands && !self.specs.has(uid, it))?;
            self.is_shared(record).ok().map(|()| (uid.clone(), devices))
        });
        let watched = self.admin_specs().filter(|(id, devices)| !self.specs.has(id, devices));
        let (uid, devices) = held.chain(watched).find(|(uid, _)| can_write && is_due(uid))?;
        Some(Step::WriteSpec { uid, devices })
    }

    /// Whether a spec must go. While a GPU does not answer, its specs are left as they are.
    fn is_stale(&self, uid: &str) -> bool {
        match self.checkpoint.claims.get(uid) {
            None if is_admin_spec(uid) => self.is_stale_admin_spec(uid),
            // Until then it may belong to a claim that is about to be adopted.
            None => self.report.has_node_state() && self.containers.hold(uid) == Some(false),
            Some(_) if self.progress[uid].release.is_some() => true,
            Some(record) => {
                let answers =
                    |uuid| matches!(self.presence(uuid), Presence::Working(..) | Presence::Missing);
                record.allocation.gpu_uuids().all(answers) && self.devices(record).is_err()
            }
        }
    }

    /// A new instance may get the id of a vanished one, and a spec that still names that id would
    /// let its claim's containers in. So until it is gone, none is made and no stranger's is destroyed.
    pub(super) fn has_stale_specs(&self) -> bool {
        let is_going = |uid| self.specs.error(uid).is_none() && !is_admin_spec(uid);
        !self.specs.is_listed
            || self.strays().any(|uid| self.containers.hold(uid).is_none())
            || self.specs.files.keys().any(|uid| self.is_stale(uid) && is_going(uid))
    }
}
