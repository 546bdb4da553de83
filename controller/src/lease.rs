//! Leader election on a Lease.
//!
//! It keeps replicas from getting in each other's way. Safety does not rest on it: the version
//! fences hold even while two of them think that they lead.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use gpu_dra_crds::describe_error;
use gpu_dra_crds::names::LEASE;
use gpu_dra_kube::watch::Complaints;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// How long others wait for a silent leader.
const LEASE_SECONDS: i32 = 15;
/// How long a leader works on without a renewal. Less than the above, to allow for slow clocks.
const TERM: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_millis(500);
const CALL_TIMEOUT: Duration = Duration::from_secs(4);
/// Two minutes of renewals.
const MOST_UNHEARD: u32 = 60;

#[derive(Debug, PartialEq)]
enum Ending {
    Lost,
    Hung,
}

/// The time for which we may act as the leader, on this machine's monotonic clock.
#[derive(Clone)]
pub struct Term(Arc<Mutex<Option<Instant>>>);

#[derive(Clone)]
pub struct Election {
    leases: Api<Lease>,
    namespace: String,
    identity: String,
}

/// The Lease as it was first seen, since clocks on other machines mean nothing here.
#[derive(Default)]
struct Sighting(Option<(LeaseSpec, Instant)>);

impl Term {
    pub fn endless() -> Self {
        Self(Arc::default())
    }

    fn end(&self) -> Option<Instant> {
        *self.0.lock()
    }

    pub fn is_running(&self) -> bool {
        self.end().is_none_or(|end| Instant::now() < end)
    }
}

impl Sighting {
    fn is_free_for(&mut self, identity: &str, lease: &LeaseSpec, now: Instant) -> bool {
        self.0.take_if(|(seen, _)| seen != lease);
        let (_, since) = self.0.get_or_insert_with(|| (lease.clone(), now));
        let seconds = lease.lease_duration_seconds.unwrap_or(LEASE_SECONDS).max(0).unsigned_abs();
        lease
            .holder_identity
            .as_deref()
            .is_none_or(|holder| holder.is_empty() || holder == identity)
            || now - *since >= Duration::from_secs(seconds.into())
    }
}

impl Election {
    pub fn new(client: Client, namespace: &str) -> Self {
        // A pod's name is unique, and lets a restarted container carry on without waiting.
        let identity = std::env::var("POD_NAME").unwrap_or_else(|_| {
            let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "controller".into());
            format!("{host}-{}-{:x}", std::process::id(), jiff::Timestamp::now().as_microsecond())
        });
        Self { leases: Api::namespaced(client, namespace), namespace: namespace.into(), identity }
    }

    pub async fn win(&self) -> Term {
        tracing::info!(identity = self.identity, "waiting for the Lease");
        let (mut sighting, mut complaints) = (Sighting::default(), Complaints::default());
        loop {
            let asked = Instant::now();
            match timeout(CALL_TIMEOUT, self.try_to_take(&mut sighting)).await {
                Ok(Ok(true)) => {
                    tracing::info!("leading");
                    return Term(Arc::new(Mutex::new(Some(asked + TERM))));
                }
                Ok(Ok(false)) => {}
                Ok(Err(error)) => complaints.log(format!(
                    "cannot take Lease {LEASE}; namespace {} must exist and allow it: {}",
                    self.namespace,
                    describe_error(&error)
                )),
                Err(_) => complaints.log(format!("no answer about Lease {LEASE}")),
            }
            sleep(POLL_EVERY).await;
        }
    }

    /// Renews the Lease until the result is dropped, and ends when the term is over. The renewals
    /// are a task of their own, so they go on while the caller's thread is busy. If that thread
    /// hangs, the process ends, since it would otherwise lead for ever and do nothing.
    pub fn hold(&self, term: &Term) -> impl Future<Output = ()> {
        let (mut renewals, unheard) = (JoinSet::new(), Arc::new(AtomicU32::new(0)));
        let renew = self.clone().renew(term.clone(), unheard.clone());
        renewals.spawn(async {
            if renew.await == Ending::Hung {
                tracing::error!(
                    "one decision has taken minutes; ending, so that another process leads"
                );
                std::process::exit(1);
            }
        });
        async move {
            while timeout(RENEW_EVERY, renewals.join_next()).await.is_err() {
                unheard.store(0, Relaxed);
            }
        }
    }

    /// `unheard` counts the renewals since the deciding thread was last heard from.
    async fn renew(self, term: Term, unheard: Arc<AtomicU32>) -> Ending {
        let mut pause = RENEW_EVERY;
        while let Some(end) = term.end().filter(|_| term.is_running()) {
            if unheard.fetch_add(1, Relaxed) >= MOST_UNHEARD {
                return Ending::Hung;
            }
            let renewal = async {
                sleep(pause).await;
                (Instant::now(), timeout(CALL_TIMEOUT, self.rewrite_ours(Self::renewed)).await)
            };
            pause = match timeout_at(end, renewal).await {
                Ok((asked, Ok(Ok(true)))) if term.is_running() => {
                    *term.0.lock() = Some(asked + TERM);
                    RENEW_EVERY
                }
                Ok((_, Ok(Ok(false)))) => break,
                _ => POLL_EVERY,
            };
        }
        tracing::warn!("the Lease was not renewed in time; no longer leading");
        Ending::Lost
    }

    /// Frees the Lease if it is ours, so that another replica need not wait for it to run out.
    pub async fn resign(&self) {
        let vacated = |_: &Self, held| LeaseSpec { holder_identity: None, ..held };
        // A renewal that was cut off may still land, and cause one conflict.
        for _ in 0..2 {
            if !matches!(timeout(RENEW_EVERY, self.rewrite_ours(vacated)).await, Ok(Err(_))) {
                return;
            }
        }
    }

    async fn try_to_take(&self, sighting: &mut Sighting) -> kube::Result<bool> {
        let written = match self.leases.get_opt(LEASE).await? {
            None => {
                let metadata = ObjectMeta { name: Some(LEASE.into()), ..ObjectMeta::default() };
                let lease = Lease { metadata, spec: Some(self.taken(LeaseSpec::default())) };
                self.leases.create(&PostParams::default(), &lease).await
            }
            Some(mut lease) => {
                let spec = lease.spec.take().unwrap_or_default();
                if !sighting.is_free_for(&self.identity, &spec, Instant::now()) {
                    return Ok(false);
                }
                lease.spec = Some(self.taken(spec));
                self.leases.replace(LEASE, &PostParams::default(), &lease).await
            }
        };
        match written {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
            written => written.map(|_| true),
        }
    }

    /// Returns false if the Lease is not ours.
    async fn rewrite_ours(&self, change: fn(&Self, LeaseSpec) -> LeaseSpec) -> kube::Result<bool> {
        let Some(mut lease) = self.leases.get_opt(LEASE).await? else { return Ok(false) };
        let ours = lease.spec.take_if(|spec| spec.holder_identity.as_ref() == Some(&self.identity));
        let Some(spec) = ours else { return Ok(false) };
        lease.spec = Some(change(self, spec));
        self.leases.replace(LEASE, &PostParams::default(), &lease).await.map(|_| true)
    }

    fn taken(&self, before: LeaseSpec) -> LeaseSpec {
        self.renewed(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(LEASE_SECONDS),
            acquire_time: Some(MicroTime(jiff::Timestamp::now())),
            lease_transitions: Some(
                before.lease_transitions.map_or(0, |count| count.saturating_add(1)),
            ),
            ..before
        })
    }

    fn renewed(&self, held: LeaseSpec) -> LeaseSpec {
        LeaseSpec { renew_time: Some(MicroTime(jiff::Timestamp::now())), ..held }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held_by(holder: &str, renewals: i32) -> LeaseSpec {
        LeaseSpec {
            holder_identity: Some(holder.into()),
            lease_duration_seconds: Some(15),
            lease_transitions: Some(renewals),
            ..LeaseSpec::default()
        }
    }

    #[test]
    fn a_lease_is_free_once_it_has_stood_still_for_its_duration() {
        let (mut sighting, start) = (Sighting::default(), Instant::now());
        let mut free_at = |seconds, lease| {
            sighting.is_free_for("us", &lease, start + Duration::from_secs(seconds))
        };
        assert!(!free_at(0, held_by("them", 0)));
        assert!(!free_at(14, held_by("them", 1)));
        assert!(!free_at(28, held_by("them", 1)));
        assert!(free_at(29, held_by("them", 1)));
    }

    #[test]
    fn a_vacated_lease_and_our_own_are_free_at_once() {
        for lease in [LeaseSpec::default(), held_by("", 0), held_by("us", 0)] {
            assert!(Sighting::default().is_free_for("us", &lease, Instant::now()));
        }
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn the_lease_is_renewed_while_the_deciding_thread_is_busy_but_not_for_ever() {
        let (renewals, renewed) = std::sync::mpsc::channel();
        let api_server = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            if request.method() == http::Method::PUT {
                _ = renewals.send(());
            }
            let lease = Lease { spec: Some(held_by("us", 0)), ..Lease::default() };
            let body = kube::client::Body::from(serde_json::to_vec(&lease).unwrap());
            std::future::ready(Ok::<_, std::convert::Infallible>(http::Response::new(body)))
        });
        let election = Election {
            identity: "us".into(),
            ..Election::new(Client::new(api_server, "ml"), "ml")
        };
        let term = Term(Arc::new(Mutex::new(Some(Instant::now() + 60 * TERM))));

        let _holding = election.hold(&term);

        // Like a slow decision, this never yields.
        renewed.recv_timeout(6 * TERM).unwrap();

        let unheard = Arc::new(AtomicU32::new(MOST_UNHEARD));
        assert_eq!(election.clone().renew(term.clone(), unheard).await, Ending::Hung);
    }
}
