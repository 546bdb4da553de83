//! Whether a controller leads. A holder may have been killed, and its clock is not ours, so only a
//! renewal counts.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpu_dra_crds::names::LEASE;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::{Api, Client};
use tokio::time::{sleep, timeout};

/// More than two of a leader's renewals.
const FIRST_LOOK: Duration = Duration::from_secs(5);
/// How long a leader works on without a renewal.
const TERM: Duration = Duration::from_secs(10);
const JUST_NOW: SignedDuration = SignedDuration::from_secs(3);
const POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq)]
pub enum Lead {
    By(String),
    /// With the time of the last renewal. `None` if nobody has ever led.
    Vacant(Option<Timestamp>),
}

pub struct Lookout {
    leases: Api<Lease>,
    sighting: Sighting,
}

#[derive(Default)]
struct Sighting {
    /// Whether a renewal of a moment ago by our clock counts, though we have not seen it happen.
    is_hasty: bool,
    /// The Lease, and when it counts as abandoned if it stays so.
    last: Option<(LeaseSpec, Instant)>,
    has_seen_renewal: bool,
}

impl Lookout {
    pub fn new(client: &Client, namespace: &str) -> Self {
        Self { leases: Api::namespaced(client.clone(), namespace), sighting: Sighting::default() }
    }

    /// One that answers at once while all is well, and may miss a kill of the last few seconds.
    pub fn hasty(mut self) -> Self {
        self.sighting.is_hasty = true;
        self
    }

    /// The first answer may take a few seconds.
    pub async fn lead(&mut self) -> Result<Lead> {
        loop {
            let asked = Instant::now();
            let answer = timeout(TERM, self.leases.get_opt(LEASE)).await;
            let lease = answer.context("the API server does not answer")??;
            let spec = lease.and_then(|it| it.spec).unwrap_or_default();
            if let Some(lead) = self.sighting.see(spec, asked, Timestamp::now()) {
                return Ok(lead);
            }
            sleep(POLL).await;
        }
    }
}

impl Sighting {
    /// `None` while it is too early to tell.
    fn see(&mut self, spec: LeaseSpec, now: Instant, wall: Timestamp) -> Option<Lead> {
        let renewed = spec.renew_time.as_ref().map(|it| it.0);
        let holder = spec.holder_identity.clone().filter(|it| !it.is_empty());
        let is_fresh = renewed.is_some_and(|it| wall.duration_since(it).abs() < JUST_NOW);
        let is_renewal = match &self.last {
            Some((last, _)) => *last != spec,
            None => self.is_hasty && is_fresh,
        };
        if is_renewal {
            (self.last, self.has_seen_renewal) = (Some((spec.clone(), now + TERM)), true);
        }
        let (_, deadline) = self.last.get_or_insert((spec, now + FIRST_LOOK));
        match holder {
            Some(holder) if now < *deadline => self.has_seen_renewal.then_some(Lead::By(holder)),
            _ => Some(Lead::Vacant(renewed)),
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// What is made of each `(second, holder, renewal by the holder's clock)`.
    fn verdicts(is_hasty: bool, looks: &[(u64, &str, i64)]) -> Vec<Option<Lead>> {
        let (mut sighting, start) = (Sighting { is_hasty, ..Sighting::default() }, Instant::now());
        let see = |&(second, holder, renewed): &(u64, &str, i64)| {
            let spec = LeaseSpec {
                holder_identity: Some(holder.into()),
                renew_time: Some(MicroTime(at(renewed))),
                ..LeaseSpec::default()
            };
            sighting.see(spec, start + Duration::from_secs(second), at(second as i64))
        };
        looks.iter().map(see).collect()
    }

    #[test]
    fn f39_a_leader_is_known_by_its_renewals_whatever_its_clock_says() {
        let (led, vacant) = (Some(Lead::By("a".into())), |it| Some(Lead::Vacant(Some(at(it)))));
        for is_hasty in [false, true] {
            let skewed = [(0, "a", 900), (2, "a", 902), (11, "a", 902), (12, "a", 902)];
            assert_eq!(verdicts(is_hasty, &skewed), [None, led.clone(), led.clone(), vacant(902)]);
            let killed = [(0, "a", -60), (5, "a", -60), (6, "a", 6)];
            assert_eq!(verdicts(is_hasty, &killed), [None, vacant(-60), led.clone()]);
            assert_eq!(verdicts(is_hasty, &[(0, "", 0)]), [vacant(0)]);
        }
        assert_eq!([true, false].map(|it| verdicts(it, &[(0, "a", -1)]).remove(0)), [led, None]);
    }
}
