//! Tells a pod what keeps it from its devices.
//!
//! Pods, claims and reports come by separate watches, so for a moment a pod's own allocation can
//! look like a lack of room. A shortage is therefore told only of a pod that the scheduler has
//! turned down, and only once it has lasted.

use std::time::Duration;

use gpu_dra_v1::names::DRIVER;

use super::cache::Claim;
use super::demand::{Ask, Demand};
use super::explain::Obstacle;
use super::search::Search;
use super::sieve::EFFORT;
use super::{Companion, Task};
use crate::hosts::PodInfo;
use crate::notice::Told;
use crate::{Involved, Key, Kind, Notice, Placed, key};

/// How long a shortage must last to be told.
const SETTLING: Duration = Duration::from_millis(500);
/// How long a bound pod's claim may seem unallocated, as it does while the claims' watch lags.
const LONGEST_LAG: Duration = Duration::from_secs(10);
/// Well over the scheduler's longest backoff, so a pod that has fitted this long was passed over.
const BACKOFF: Duration = Duration::from_secs(20);
/// How many searches of the whole cluster one `decide` makes. The rest follow in the next, so that
/// writes and the Lease's renewal get their turn.
const SEARCHES: usize = 50;

/// What we remember about one pod.
#[derive(Default)]
pub(super) struct Case {
    pub told: Told,
    /// Whether it has yet to get devices from us.
    pub is_waiting: bool,
    /// What is wrong at present, and since when.
    concern: Option<(Notice, Duration)>,
}

/// The searches that are made on one state of the cluster.
#[derive(Default)]
pub(super) struct Round {
    /// Whether pods were left for the next round.
    pub ran_out: bool,
    searches: usize,
    effort: u64,
    /// Many pods usually wait for the same thing.
    shortages: Vec<(Key, Demand, Notice)>,
}

impl Case {
    pub fn reason(&self) -> Option<&'static str> {
        self.concern.as_ref().and(self.told.reason())
    }
}

impl Companion {
    pub(super) fn look_after(&mut self, key: &Key, round: &mut Round) {
        let task = Task::Pod(key.clone());
        if round.searches >= SEARCHES || round.effort >= EFFORT / 4 {
            round.ran_out = true;
            return self.agenda.add_at(self.now, task);
        }
        let Some(pod) = self.cache.pods.get(key).filter(|pod| !pod.deleting) else {
            self.cases.remove(key);
            return;
        };
        // While a claim is missing, the scheduler does not try the pod and says why.
        let claims = self.claims_of(key, pod);
        let demand = claims.as_ref().map(|it| self.demand(it, Some(pod))).unwrap_or_default();
        let claims = claims.unwrap_or_default();
        let is_waiting = !demand.is_empty() && !demand.is_doubtful;
        let fault = self.bad_settings(&claims).or_else(|| self.hardware_trouble(&claims));
        let concern = match (fault, &pod.node) {
            (Some(notice), _) => Some((notice, Duration::ZERO)),
            (None, Some(node)) => bypassed(node, &claims, &demand).map(|it| (it, LONGEST_LAG)),
            (None, None) if is_waiting && pod.turned_down => {
                match self.verdict(key, pod, &demand, round) {
                    Ok(placed) => self.overlooked(pod, &demand, &placed).map(|it| (it, BACKOFF)),
                    Err(it) if it.reason == "MissingClass" && self.is_making_classes() => None,
                    Err(notice) => Some((notice, SETTLING)),
                }
            }
            (None, None) => None,
        };
        let about = Involved { kind: Kind::Pod, key: key.clone(), uid: pod.uid.clone() };
        let case = self.cases.entry(key.clone()).or_default();
        case.is_waiting = is_waiting && (pod.node.is_none() || concern.is_some());
        let earlier = case.concern.take();
        let Some((notice, patience)) = concern else { return };
        let since =
            earlier.filter(|(same, _)| *same == notice).map_or(self.now, |(_, since)| since);
        case.concern = Some((notice.clone(), since));
        if self.now < since + patience {
            self.agenda.add_at(since + patience, task);
        } else {
            case.told.warn(about, notice, &mut self.traffic, task, self.now);
        }
    }

    /// A place where an unbound pod fits, or why there is none.
    pub(super) fn verdict(
        &self,
        key: &Key,
        pod: &PodInfo,
        demand: &Demand,
        round: &mut Round,
    ) -> Result<Placed, Notice> {
        let is_alike = |(other, theirs, _): &&(Key, Demand, Notice)| {
            theirs == demand
                && self.cache.pods.get(other).is_some_and(|it| it.is_allowed_where(pod))
        };
        if let Some((.., notice)) = round.shortages.iter().rev().take(SEARCHES).find(is_alike) {
            return Err(notice.clone());
        }
        let search = Search::new(self, demand, Some((key, pod)));
        let verdict = search.judge(search.all_nodes(), true);
        round.searches += 1;
        round.effort += EFFORT - search.effort.get();
        verdict.map_err(|Obstacle { notice, is_general }| {
            round
                .shortages
                .extend(is_general.then(|| (key.clone(), demand.clone(), notice.clone())));
            notice
        })
    }

    /// The known ways in which the scheduler leaves a pod waiting although it fits.
    fn overlooked(&self, pod: &PodInfo, demand: &Demand, placed: &Placed) -> Option<Notice> {
        let is_tied = |ask: &&Ask| ask.choices.iter().any(|choice| !choice.ties.is_empty());
        let tied_slice = demand.asks.iter().filter(is_tied).find_map(|ask| {
            let (_, devices) = placed.devices.iter().find(|(entry, _)| *entry == ask.entry)?;
            Some((&ask.entry, devices.slices().first()?))
        });
        if let Some((entry, slice)) = tied_slice {
            let message = format!(
                "it fits on node {}, and the scheduler has not placed it. If its FailedScheduling \
                 events say \"cannot allocate all claims\", the cause may be a fault of Kubernetes \
                 1.34 to 1.36, which can miss such a place for slices with matchAttribute. Then give the \
                 requests the selector device.attributes['{DRIVER}'].parentUUID == '{}'.",
                placed.node, slice.parent_uuid
            );
            return Some(Notice::new("NotScheduled", message).about_claim(entry));
        }
        let late = demand.asks.iter().filter(|ask| ask.is_plain).find(|ask| {
            let class = self.cache.class_serving(&ask.entry);
            class.is_some_and(|class| key::created(&class.metadata) >= pod.created)
        })?;
        let message = format!(
            "request {:?}: it fits, but its DeviceClass came after the pod, and the scheduler of \
             Kubernetes 1.34 does not notice that. Wait for its periodic retry, or create the pod again.",
            late.entry
        );
        Some(Notice::new("NotScheduled", message))
    }

    fn hardware_trouble(&self, claims: &[(&str, &Claim)]) -> Option<Notice> {
        claims.iter().find_map(|(name, claim)| {
            let (node, devices) = (claim.node()?, claim.devices.clone().unwrap_or_default());
            Some(self.fleet.report(node)?.trouble(node, &claim.uid, &devices)?.about_claim(name))
        })
    }
}

/// What is wrong with a pod that has come to its node without the scheduler, which alone allocates.
pub(super) fn bypassed(bound: &str, claims: &[(&str, &Claim)], demand: &Demand) -> Option<Notice> {
    let elsewhere = claims.iter().find_map(|(name, claim)| {
        Some(Notice::misplaced(name, claim.node().filter(|node| *node != bound)?, bound))
    });
    elsewhere.or_else(|| {
        // A plain request may have been served by a device plugin that has gone since.
        let ask = demand.asks.iter().find(|ask| !ask.is_plain)?;
        let message = format!(
            "only the scheduler allocates claims, and it passes over a pod with nodeName; create the \
             pod with the nodeSelector kubernetes.io/hostname: {bound} instead"
        );
        Some(Notice::new("NodeUnsuitable", message).about_claim(&ask.entry))
    })
}
