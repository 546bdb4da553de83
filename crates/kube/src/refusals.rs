//! Keeps a call that was refused for good from the API server, until it or its object changes.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use gpu_dra_engine::Target;
use gpu_dra_model::{Version, refusal};

use crate::protocol::{Call, Reply, Verb};

/// A call that the engine has not asked for in this long is wanted no more.
const REMEMBERED: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct Refusals(BTreeMap<Target, Refused>);

struct Refused {
    why: String,
    /// Of the last call and the version that it was planned on. It is taken from the second on, so
    /// that calls which succeed cost nothing.
    digest: Option<u64>,
    times: u32,
    until: Duration,
    asked_at: Duration,
}

impl Refusals {
    /// The refusal that this call would meet, if it is not to be sent.
    pub fn standing(&mut self, call: &Call, version: Version, now: Duration) -> Option<String> {
        let refused = self.0.get_mut(&call.target)?;
        let (Verb::Patch(body) | Verb::PatchStatus(body) | Verb::Create(body) | Verb::Delete(body)) =
            &call.verb
        else {
            return None;
        };
        let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one((body, version));
        if refused.digest.replace(digest) != Some(digest) {
            (refused.times, refused.until) = (0, now);
        }
        refused.asked_at = now;
        (now < refused.until).then(|| refused.why.clone())
    }

    /// Returns the refusal if it is news.
    pub fn completed<'r>(
        &mut self,
        target: &Target,
        reply: &'r Reply,
        now: Duration,
    ) -> Option<&'r str> {
        let Reply::Refused(why) = reply else {
            if !matches!(reply, Reply::Failed { .. }) {
                self.0.remove(target);
            }
            return None;
        };
        self.0.retain(|_, it| now < it.asked_at + REMEMBERED);
        let last = self.0.remove(target);
        let (digest, times) = last.as_ref().map_or((None, 1), |it| (it.digest, it.times + 1));
        let until = if refusal::is_for_good(why) { now + refusal::pause(times) } else { now };
        self.0.insert(
            target.clone(),
            Refused { why: why.clone(), digest, times, until, asked_at: now },
        );
        last.is_none_or(|it| it.why != *why).then_some(why)
    }
}
