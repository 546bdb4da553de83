//! The next write that one claim needs.
//!
//! To allocate: finalizer, ledger, status. To release: status, ledger, finalizer.

use std::time::Duration;

use gpu_dra_crds::Handle;
use gpu_dra_crds::classic::AllocationResult;
use gpu_dra_crds::names::{ABANDONED_ANNOTATION, DRIVER, FINALIZER, REFUSED_ANNOTATION};
use serde_json::{Value, json};

use super::agenda::Task;
use super::booking::Booking;
use super::cache::Claim;
use super::ledger::planned_on;
use super::{Allocator, Target, Verb};
use crate::traffic::fenced;

/// The garbage collector is about to delete an ended pod's own claim, and racing it wastes a write.
const COLLECTOR_TIME: Duration = Duration::from_millis(30);

enum Step {
    Protect,
    Allocate(Value),
    Release,
    /// Moves the claim to a new version, so that a status write which someone may still have in
    /// flight for its ledger entry can never land.
    Abandon,
    NoteRefusal(String),
    Unprotect,
}

impl Allocator {
    pub(super) fn settle_claim(&mut self, uid: &str) {
        if self.is_no_longer_wanted(uid) {
            self.cancel_bookings_with(uid);
        }
        let entered_on = self.fleet.entries(uid).map(|(node, _)| node);
        let allocated_on = self.cache.claims.get(uid).and_then(Claim::node);
        for node in entered_on.chain(self.fleet.held_on(uid)).chain(allocated_on) {
            self.agenda.add(Task::Ledger(node.into()));
        }
        let Some(claim) = self.cache.claims.get(uid) else { return self.look_up(uid) };
        let Some(step) = self.next_step(claim) else { return };
        if matches!(step, Step::Release)
            && claim.owning_pod.is_some()
            && !claim.deleting
            && self.cache.live_users(claim).next().is_none()
        {
            let until = claim.seen_at + COLLECTOR_TIME;
            if self.now < until {
                return self.agenda.add_at(until, Task::Claim(uid.into()));
            }
        }
        let commits = matches!(step, Step::Allocate(_));
        let releases = matches!(step, Step::Release);
        let call = step.verb(claim).on(Target::Claim(claim.info()));
        if self.traffic.send(call, claim.version, Task::Claim(uid.into()), self.now) {
            if let Some(booking) = self.bookings.get_mut(uid).filter(|_| commits) {
                booking.committed_on = Some(claim.version);
            }
            if releases {
                tracing::info!(claim = %claim.key, node = claim.node(), "releasing");
            }
        }
    }

    fn is_no_longer_wanted(&self, uid: &str) -> bool {
        let (Some(booking), Some(claim)) = (self.bookings.get(uid), self.cache.claims.get(uid))
        else {
            return false;
        };
        let node = self.fleet.held_on(uid);
        let consumer_is_live = booking.consumer.as_ref().is_none_or(|consumer| {
            self.cache.live_users(claim).any(|(_, pod)| {
                pod.uid == consumer.uid
                    && pod.node.as_deref().is_none_or(|bound| Some(bound) == node)
            })
        });
        booking.committed_on.is_none() && (claim.deleting || !consumer_is_live)
    }

    /// Our cache may only be behind, so an entry of an unknown claim goes after a live read.
    fn look_up(&mut self, uid: &str) {
        let Some((_, entry)) = self.fleet.entries(uid).next() else { return };
        let mut claim = entry.claim_info.clone();
        claim.uid = uid.into();
        let could_exist = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '.'))
        };
        if !could_exist(&claim.namespace) || !could_exist(&claim.name) {
            self.gone.insert(claim.uid);
        } else if !self.gone.contains(uid) {
            self.traffic.send(
                Verb::Get.on(Target::Claim(claim)),
                0,
                Task::Claim(uid.into()),
                self.now,
            );
        }
    }

    fn next_step(&self, claim: &Claim) -> Option<Step> {
        if claim.is_ours() {
            return (self.is_due_for_release(claim) && !self.has_child_due_for_release(claim))
                .then_some(Step::Release);
        }
        let booking = self.bookings.get(&claim.uid);
        if booking.is_none_or(|booking| booking.committed_on.is_none())
            && let Some(note) = self.refusal_to_note(claim)
        {
            return Some(Step::NoteRefusal(note));
        }
        if let Some(booking) = booking {
            return self.next_step_of_booking(claim, booking);
        }
        let mut entries = self.fleet.entries(&claim.uid).map(|(_, entry)| entry).peekable();
        if entries.peek().is_none() {
            return self.has_idle_finalizer(claim).then_some(Step::Unprotect);
        }
        entries.any(|entry| planned_on(entry) == claim.version).then_some(Step::Abandon)
    }

    /// Whether the claim has our finalizer and no allocation.
    pub(super) fn has_idle_finalizer(&self, claim: &Claim) -> bool {
        // The scheduler uses this finalizer's name too, for claims that it allocates itself.
        let class = self.cache.classes.get(&claim.class);
        claim.is_protected()
            && claim.is_unallocated()
            && class.is_none_or(|it| it.structured_parameters != Some(true))
    }

    fn next_step_of_booking(&self, claim: &Claim, booking: &Booking) -> Option<Step> {
        if !claim.is_protected() {
            return Some(Step::Protect);
        }
        let (node, allocation) = (self.fleet.held_on(&claim.uid)?, self.fleet.held(&claim.uid)?);
        // A crash must not leave a slice allocated and its parent not.
        let parent_is_done =
            allocation.parent_claim.as_ref().is_none_or(|it| !self.bookings.contains_key(it));
        if booking.committed_on.is_none() && !(self.is_recorded(&claim.uid) && parent_is_done) {
            return None;
        }
        let handle = Handle { node: node.into(), allocation: allocation.clone() };
        Some(Step::Allocate(json!({
            "driverName": DRIVER,
            "allocation": AllocationResult::new(&handle, booking.shareable),
            "reservedFor": booking.consumer.as_ref().map(|consumer| [consumer]),
        })))
    }

    fn is_due_for_release(&self, claim: &Claim) -> bool {
        let unused = || !claim.immediate && self.cache.live_users(claim).next().is_none();
        self.is_withdrawn(claim)
            || self.is_out_of_reach(claim)
            || self.has_lost_its_place(claim)
            || claim.reserved_for.is_empty()
                && (claim.deleting || claim.deallocation_requested || unused())
    }

    /// Whether the GPU changed before the agent could make the claim's devices. No container has
    /// had them, so the claim can have others even if its pods are bound.
    pub(super) fn has_lost_its_place(&self, claim: &Claim) -> bool {
        let node = claim.node().and_then(|name| self.ready_node(name));
        let Some((node, devices)) = node.zip(claim.devices()) else { return false };
        let Some(report) = node.report.as_ref().filter(|it| !it.prepared.contains_key(&claim.uid))
        else {
            return false;
        };
        let is_lost = |claim: &Claim| {
            // A pod that is not bound yet could take the claim away from the node of one that is.
            let has_user =
                |bound| self.cache.live_users(claim).any(|(_, it)| it.node.is_some() == bound);
            // The report must also show the cause, or its failure may be that of an earlier allocation.
            report.found_place_taken(&claim.uid)
                && claim.devices().is_some_and(|it| !node.could_keep(&claim.uid, it))
                && !(has_user(true) && has_user(false))
        };
        let parent = devices.parent_claim.as_ref().and_then(|uid| self.cache.claims.get(uid));
        is_lost(claim) || parent.is_some_and(is_lost)
    }

    fn has_child_due_for_release(&self, parent: &Claim) -> bool {
        let holdings =
            parent.node().and_then(|node| self.fleet.node(node)).map(|node| &node.holdings);
        let held = holdings.into_iter().flatten();
        held.filter(|(_, holding)| holding.allocation.parent_claim.as_ref() == Some(&parent.uid))
            .filter_map(|(uid, _)| self.cache.claims.get(uid))
            .any(|child| {
                child.is_ours() && child.uid != parent.uid && self.is_due_for_release(child)
            })
    }
}

impl Step {
    fn verb(self, claim: &Claim) -> Verb {
        let metadata =
            |metadata: Value| Verb::Patch(fenced(json!({"metadata": metadata}), claim.version));
        let status =
            |status: Value| Verb::PatchStatus(fenced(json!({"status": status}), claim.version));
        let others = || claim.finalizers.iter().map(String::as_str).filter(|it| *it != FINALIZER);
        match self {
            Self::Protect => {
                metadata(json!({"finalizers": others().chain([FINALIZER]).collect::<Vec<_>>()}))
            }
            Self::Unprotect => metadata(json!({"finalizers": others().collect::<Vec<_>>()})),
            Self::Abandon => {
                metadata(json!({"annotations": {ABANDONED_ANNOTATION: claim.version.to_string()}}))
            }
            Self::NoteRefusal(note) => metadata(json!({"annotations": {REFUSED_ANNOTATION: note}})),
            Self::Allocate(allocated) => status(allocated),
            Self::Release => status(json!({
                "driverName": null,
                "allocation": null,
                "reservedFor": null,
                "deallocationRequested": null,
            })),
        }
    }
}
