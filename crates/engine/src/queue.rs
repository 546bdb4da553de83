//! Who goes first, and what is remembered about each workload.

mod plans;
mod reservations;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpu_dra_model::{Cause, PodInfo, Uid, WorkloadId};

use crate::workload::Workload;
use plans::Plans;
use reservations::Reservations;

/// A place in the queue. Ranks compare field by field, and the smaller is ahead. Nothing else orders
/// the workloads that we allocate, so a new rule about who goes first is a new field here, filled in
/// by [`Queue::admit`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    priority: Reverse<i32>,
    created: i64,
    /// Breaks ties, since creation times are whole seconds.
    arrival: u64,
    /// The members of a gang differ in this alone, so that nobody stands between them.
    member: u64,
}

impl Rank {
    pub fn is_together_with(self, other: Self) -> bool {
        self.arrival == other.arrival
    }
}

#[derive(Default)]
pub struct Queue {
    all: BTreeMap<WorkloadId, QueuedWorkload>,
    /// Those whose claims are neither allocated nor assumed.
    pub waiting: BTreeMap<Rank, (WorkloadId, Workload)>,
    /// Those that have waited so long that nobody behind them may go first unopposed.
    pub starving: BTreeSet<Rank>,
    pub reservations: Reservations,
    pub plans: Plans,
    arrivals: u64,
}

#[derive(Default)]
pub struct QueuedWorkload {
    pub uid: Uid,
    pub rank: Rank,
    pub first_seen: Duration,
    /// Whether the planner has counted it as demand.
    pub counted: bool,
    /// With the time when it was sent.
    pub last_event: Option<(Cause, Duration)>,
    /// Since when nothing has fitted.
    pub stuck_since: Option<Duration>,
    /// Why it does not run, and when that is due to be told.
    pub cause: Option<(Cause, Duration)>,
    /// Why the API server does not take a claim for its plain requests.
    pub claim_refusal: Option<Cause>,
    /// How many Events it has been sent.
    pub events: u32,
    /// Nothing is assumed for it before this time.
    pub backoff_until: Duration,
    /// Nodes to stay away from, and until when.
    pub node_backoff: BTreeMap<String, Duration>,
    /// When the scheduler may next be given a list of refusals that had to be cut short.
    pub next_partial_answer: Duration,
    pub partial_answers: u32,
    /// When the scheduler is next reminded of a pod that it has not tried, and how often it has been.
    pub next_reminder: Option<Duration>,
    pub reminders: u32,
    pub pick: Option<Pick>,
    pub withdrawal: Option<Withdrawal>,
    /// The node of the last pick that the scheduler did not take.
    pub refused_on: Option<String>,
    /// By node: how many trials there have failed.
    pub refusals: BTreeMap<String, u32>,
    pub timeouts: u32,
    /// How often it was moved because its devices failed.
    pub failures: u32,
    /// Until when its reservation, or its last try at one, stands.
    pub reservation_until: Option<Duration>,
    pub reservations_made: u32,
    /// Its reservation is of room that pods which are ending will leave.
    pub awaits_ending_pods: bool,
    /// How much GPU memory it would take, if its quota's limit has ever stopped it.
    pub over_quota: Option<u64>,
    /// How often room was made for it, and when that may next be done.
    pub plans_made: u32,
    pub next_plan: Duration,
    /// By uid: the pods that could not be evicted for it, and until when its plans leave them out.
    pub spared: BTreeMap<Uid, Duration>,
    /// The API server has taken its eviction, whether or not the watch has shown that.
    pub is_evicted: bool,
}

/// The node where an unbound pod's devices are.
pub struct Pick {
    pub node: String,
    /// When its last claim was allocated.
    pub complete_since: Option<Duration>,
    /// Whether the node was our choice rather than the scheduler's.
    pub steered: bool,
    /// What the scheduler had last said of the pod when it was picked.
    pub said_before: Option<String>,
    /// The scheduler has cleared one of its allocations.
    pub is_cleared: bool,
}

/// An unbound pod's devices are being taken back.
pub struct Withdrawal {
    /// Whether we have made sure that the pod is not bound after all.
    pub confirmed: bool,
    /// What to tell the user once we have.
    pub cause: Option<Cause>,
}

impl Queue {
    /// Adds the workload if it is new. A lone claim has no `pod`. It stands `beside` an earlier member
    /// of its gang.
    pub fn admit(
        &mut self,
        id: WorkloadId,
        uid: &str,
        created: i64,
        pod: Option<&PodInfo>,
        beside: Option<Rank>,
        now: Duration,
    ) {
        self.arrivals += 1;
        let priority = Reverse(pod.map_or(0, |pod| pod.priority));
        let alone = Rank { priority, created, arrival: self.arrivals, member: 0 };
        let rank = Rank {
            member: self.arrivals,
            ..beside.filter(|it| it.priority == priority).unwrap_or(alone)
        };
        let new =
            || QueuedWorkload { uid: uid.into(), rank, first_seen: now, ..Default::default() };
        self.all.entry(id).or_insert_with(new);
    }

    pub fn get(&self, id: &WorkloadId) -> Option<&QueuedWorkload> {
        self.all.get(id)
    }

    pub fn get_mut(&mut self, id: &WorkloadId) -> Option<&mut QueuedWorkload> {
        self.all.get_mut(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&WorkloadId, &QueuedWorkload)> {
        self.all.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&WorkloadId, &mut QueuedWorkload)> {
        self.all.iter_mut()
    }

    pub fn ids(&self) -> impl Iterator<Item = &WorkloadId> {
        self.all.keys()
    }

    pub fn stop_waiting(&mut self, rank: Rank) {
        self.waiting.remove(&rank);
        self.starving.remove(&rank);
    }

    pub fn remove(&mut self, id: &WorkloadId) {
        if let Some(queued) = self.all.remove(id) {
            self.stop_waiting(queued.rank);
        }
    }
}
