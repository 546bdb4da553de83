//! The front door for `resource.k8s.io/v1`, where the scheduler allocates and the agents need no
//! controller. It mirrors allocations into the ledgers, keeps a DeviceClass for each MIG profile,
//! and tells pods what keeps them from their devices. It allocates nothing but admin access.
//!
//! It is level-triggered in the same way as [`crate::classic`].

mod admin;
mod advice;
mod cache;
mod cel;
mod classes;
mod demand;
mod explain;
mod mirror;
mod observe;
mod search;
mod sieve;
mod tell;
mod writes;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpu_dra_planner::{Planner, Policy};

use crate::agenda::{AUDIT_PERIOD, Agenda};
use crate::fleet::Fleet;
use crate::hosts::Hosts;
use crate::picture::{Picture, Survey};
use crate::protocol::{Call, Door, Reply, Target};
use crate::traffic::Traffic;
use crate::{Change, Key, Kind};
use cache::Cache;
use sieve::Sieves;
use tell::{Case, Round};
use writes::Writes;

const KINDS: [Kind; 5] = [Kind::Claim, Kind::Class, Kind::Node, Kind::NodeState, Kind::Pod];

/// Takes all of the controller's decisions on v1.
pub(crate) struct Companion {
    now: Duration,
    /// Nothing is decided until each of these has been listed.
    unlisted: BTreeSet<Kind>,
    cache: Cache,
    /// Knows nothing of the ledgers, which only show what it has from the claims.
    fleet: Fleet,
    hosts: Hosts,
    planner: Planner,
    sieves: RefCell<Sieves>,
    /// By pod.
    cases: BTreeMap<Key, Case>,
    /// By name: since when no GPU has had the profile of one of our classes.
    unwanted_since: BTreeMap<String, Duration>,
    /// Whether the last round left pods for the next.
    is_behind: bool,
    agenda: Agenda<Task>,
    traffic: Traffic<Task>,
    writes: Writes,
}

/// Classes come before pods, so that no pod hears of one that is being made.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    Audit,
    /// Look at every pod that is not bound, since the cluster has changed.
    Review,
    Classes,
    Ledger(String),
    Pod(Key),
}

impl Companion {
    pub fn new() -> Self {
        let mut agenda = Agenda::default();
        agenda.add(Task::Audit);
        Self {
            now: Duration::ZERO,
            unlisted: KINDS.into(),
            cache: Cache::default(),
            fleet: Fleet::default(),
            hosts: Hosts::default(),
            planner: Planner::new(Policy::Pack),
            sieves: RefCell::default(),
            cases: BTreeMap::new(),
            unwanted_since: BTreeMap::new(),
            is_behind: false,
            agenda,
            traffic: Traffic::default(),
            writes: Writes::default(),
        }
    }

    fn picture(&self) -> Picture<'_> {
        Picture { fleet: &self.fleet, hosts: &self.hosts }
    }

    fn review(&mut self) {
        // Starting over would keep the last pods from ever having their turn.
        if self.is_behind {
            return self.agenda.add_soon(self.now, Task::Review);
        }
        for key in &self.cache.unbound {
            self.agenda.add(Task::Pod(key.clone()));
        }
    }

    fn audit(&mut self) {
        self.agenda.add_at(self.now + AUDIT_PERIOD, Task::Audit);
        self.agenda.add(Task::Classes);
        self.traffic.forget_old_failures(self.now);
        self.sieves.get_mut().forget_unused();
        for (key, case) in &mut self.cases {
            if case.told.expire(self.now) {
                self.agenda.add(Task::Pod(key.clone()));
            }
        }
    }
}

impl Door for Companion {
    fn observe(&mut self, change: Change, now: Duration) {
        self.now = now;
        self.take_in(change);
    }

    fn decide(&mut self, now: Duration) -> Vec<Call> {
        self.now = now;
        if !self.is_synced() {
            return Vec::new();
        }
        self.agenda.advance(now);
        let mut round = Round::default();
        while let Some(task) = self.agenda.next() {
            match task {
                Task::Audit => self.audit(),
                Task::Review => self.review(),
                Task::Classes => self.keep_classes(),
                Task::Ledger(node) => self.mirror(&node),
                Task::Pod(key) => {
                    self.allocate_admin_access(&key);
                    self.look_after(&key, &mut round);
                }
            }
        }
        self.is_behind = round.ran_out;
        self.traffic.take_calls()
    }

    fn completed(&mut self, target: &Target, reply: Reply, now: Duration) {
        self.now = now;
        let Some((task, retry_at)) = self.traffic.completed(target, &reply, now) else { return };
        if let Some(time) = retry_at {
            self.agenda.add_at(time, task.clone());
        }
        self.writes.completed(target, &reply);
        match (target, reply) {
            (Target::Event(involved), Reply::Failed { .. }) => {
                self.cases.get_mut(&involved.key).into_iter().for_each(|case| case.told.forget())
            }
            (Target::DeviceClass(_), _) => self.agenda.add_soon(now, Task::Review),
            _ => {}
        }
        self.agenda.add(task);
    }

    fn next_deadline(&self) -> Option<Duration> {
        self.agenda.next_deadline().filter(|_| self.is_synced())
    }

    fn is_synced(&self) -> bool {
        self.unlisted.is_empty()
    }

    fn survey(&self) -> Survey {
        self.picture().survey(self.cases.values().filter(|it| it.is_waiting).map(Case::reason))
    }

    /// The scheduler allocates, so there are none.
    fn take_latencies(&mut self) -> Vec<Duration> {
        Vec::new()
    }
}

#[cfg(test)]
mod tests;
