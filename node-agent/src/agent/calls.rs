//! The kubelet's calls. Prepare changes nothing by itself: it waits for the claim's CDI spec.

use std::time::Duration;

use gpu_dra_crds::{Allocation, ClaimInfo, Handle};
use gpu_dra_v1::Granted;

use super::v1::admin_spec;
use super::{Agent, Turn};
use crate::checkpoint::same_devices;
use crate::claim_error::NotReady;
use crate::names::is_readable;
use crate::{LiveClaim, Now, PrepareError, Prepared, Step};

/// The kubelet waits 45 s, and after a failure it may not try again for 90 s. So a call waits even
/// when it is blocked, long enough for a holder that is on its way out.
const PATIENCE_WHEN_BLOCKED: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(40);

#[derive(Clone, Debug)]
pub(super) struct Call {
    pub claim: ClaimInfo,
    handle: Option<Handle>,
    since: Duration,
}

impl Agent {
    pub(super) fn open_call(
        &mut self,
        id: u64,
        claim: ClaimInfo,
        handle: Option<Handle>,
        now: Now,
    ) {
        // The kubelet has seen the claim allocated, perhaps later than we saw it gone.
        self.inquiries.remove(&claim);
        self.calls.insert(id, Call { claim, handle, since: now.elapsed });
    }

    pub(super) fn unprepare(&mut self, uid: &str) {
        if let Some(progress) = self.progress.get_mut(uid) {
            progress.prepared = false;
        }
    }

    /// The devices that the call asks for, if the ledger or a standing record gives the claim those.
    pub(super) fn known_devices(&self, call: &Call) -> Option<&Allocation> {
        // Such a call does not say, and the claim may have been allocated anew since the watch saw it.
        if self.is_v1() {
            return None;
        }
        let uid = &call.claim.uid;
        let listed = self.ledger.get(uid).map(|entry| (&entry.claim_info, &entry.allocation));
        let record =
            self.checkpoint.claims.get(uid).filter(|_| self.progress[uid].release.is_none());
        let recorded = record.map(|record| (&record.claim_info, &record.allocation));
        let agrees = |(claim, devices): &(&ClaimInfo, &Allocation)| {
            **claim == call.claim
                && call.handle.iter().all(|handle| same_devices(&handle.allocation, devices))
        };
        listed.into_iter().chain(recorded).find(agrees).map(|(_, devices)| devices)
    }

    /// The devices that are allocated to the call's claim on this node: `None` while that is not
    /// known, and an error if there are none or they are not those asked for.
    pub(super) fn verify(&self, call: &Call) -> Result<Option<&Allocation>, PrepareError> {
        if !is_readable(&call.claim) {
            return Err(PrepareError::InvalidClaim);
        }
        let (claim, node) = (&call.claim, &self.config.node);
        let refusal = || PrepareError::OtherDevices { claim: claim.clone(), node: node.clone() };
        if call.handle.as_ref().is_some_and(|handle| handle.node != *node) {
            return Err(refusal());
        }
        if let Some(devices) = self.known_devices(call) {
            return Ok(Some(devices));
        }
        match (self.inquiries.get(claim).and_then(|it| it.answer.as_ref()), &call.handle) {
            (None, _) | (Some(LiveClaim::Here(None)), None) => Ok(None),
            (Some(LiveClaim::Here(Some(live))), Some(asked)) if *live == asked.allocation => {
                Ok(Some(live))
            }
            (Some(LiveClaim::Here(Some(live))), None) if self.is_v1() => Ok(Some(live)),
            (Some(LiveClaim::Refused(cause)), _) => Err(PrepareError::Unverified(cause.clone())),
            _ => Err(refusal()),
        }
    }

    pub(super) fn answer_calls(&mut self, turn: &mut Turn) {
        let answer = |(id, call): (&u64, &Call)| Some((*id, self.answer(call, turn)?));
        let answers: Vec<_> = self.calls.iter().filter_map(answer).collect();
        for (id, result) in answers {
            if let Some(call) = self.calls.remove(&id).filter(|_| result.is_ok())
                && let Some(progress) = self.progress.get_mut(&call.claim.uid)
            {
                progress.prepared = true;
            }
            turn.start(Step::Answer { call: id, result });
        }
    }

    fn answer(&self, call: &Call, turn: &mut Turn) -> Option<Result<Vec<Prepared>, PrepareError>> {
        let (patience, error) = match self.verify(call) {
            Err(refusal) => return Some(Err(refusal)),
            Ok(None) => (PATIENCE, PrepareError::Unverified(self.why_unverified(call))),
            Ok(Some(devices)) => match self.can_answer(call, devices) {
                Ok(()) => return Some(Ok(self.prepared_devices(call, devices))),
                Err(NotReady::Blocked(it)) => (PATIENCE_WHEN_BLOCKED, PrepareError::Blocked(it)),
                Err(NotReady::Soon) => (PATIENCE, PrepareError::Unfinished),
            },
        };
        turn.reached(call.since + patience).then_some(Err(error))
    }

    /// The claim as it was read for this call, on `resource.k8s.io/v1`.
    fn granted(&self, call: &Call) -> Option<&Granted> {
        self.inquiries.get(&call.claim)?.granted.as_deref()
    }

    fn can_answer(&self, call: &Call, devices: &Allocation) -> Result<(), NotReady> {
        let granted = self.granted(call);
        if !granted.is_some_and(Granted::only_watches) {
            self.servable(&call.claim.uid, &call.claim, devices)?;
        }
        granted.map_or(Ok(()), |granted| self.can_watch(granted))
    }

    fn prepared_devices(&self, call: &Call, devices: &Allocation) -> Vec<Prepared> {
        let Some(granted) = self.granted(call) else { return Vec::new() };
        let held = devices.named.iter().map(|it| (call.claim.uid.clone(), &it.request, &it.name));
        let watched = granted.watched.iter().map(|it| (admin_spec(granted), &it.request, &it.name));
        let prepared = held.chain(watched).map(|(spec, request, name)| Prepared {
            spec,
            request: request.clone(),
            pool: granted.pool.clone(),
            name: name.clone(),
        });
        prepared.collect()
    }

    fn why_unverified(&self, call: &Call) -> String {
        let unlisted = "the node's ledger does not list the claim";
        match self.inquiries.get(&call.claim).and_then(|inquiry| inquiry.retry.lasting()) {
            error if self.is_v1() => error.unwrap_or("the API server does not answer").into(),
            Some(error) => format!("{unlisted}, and the claim cannot be read: {error}"),
            None => format!("{unlisted}; check that gpu-dra-controller is running"),
        }
    }
}
