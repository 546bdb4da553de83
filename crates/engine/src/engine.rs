//! The engine's loop.
//!
//! ```text
//! adapter ── set_* ──▶ cache, snapshot ──▶ work queue ── decide ──▶ actions
//!                             ▲                                        │
//!                             └──────────────── completed ─────────────┘
//! ```
//!
//! Everything is level-triggered. A change only enqueues tasks, and a task looks at the present
//! state and makes at most one call, so a stale cache needs no code of its own.

mod advice;
mod assume;
mod binding;
mod bounds;
mod classes;
mod events;
mod eviction;
mod gangs;
mod gate;
mod handover;
mod mig_modes;
mod negotiation;
mod observe;
mod parameters;
mod plain_claims;
mod quotas;
mod refusals;
mod reservations;
mod round;
mod scheduler_mode;
mod serve;
mod shown;
mod starvation;
mod stats;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use gpu_dra_planner::{NodeIndex, Planner, Policy};

use crate::cache::Cache;
use crate::calls::Calls;
use crate::queue::Queue;
use crate::settings::{Mode, Settings, Strategy};
use crate::snapshot::Snapshot;
use crate::snapshot::matcher::DeviceMatcher;
use crate::view::View;
use crate::work_queue::{Task, WorkQueue};
use crate::write::Action;
pub use advice::{NodeVerdict, WorkloadStatus};
pub use bounds::Webhook;
pub use stats::{NodeStats, Stats, WithdrawnGpu};

const AUDIT_PERIOD: Duration = Duration::from_secs(60);
/// The API server drops an Event after an hour, and a pod that still waits must still say why.
const EVENT_RENEWAL: Duration = Duration::from_secs(45 * 60);

/// Takes all of the controller's decisions. Times are offsets on any monotonic clock.
pub struct Engine {
    settings: Settings,
    now: Duration,
    cache: Cache,
    snapshot: Snapshot,
    queue: Queue,
    planner: Planner,
    tasks: WorkQueue,
    calls: Calls,
    round: round::Round,
    handover: handover::Handover,
    scheduler: binding::SchedulerProgress,
    shown: shown::Shown,
    admission: bounds::Admission,
    evictions: eviction::Evictions,
    broken_gangs: gangs::BrokenGangs,
    latencies: Vec<Duration>,
}

impl Engine {
    pub fn new(settings: Settings, matcher: Option<Arc<dyn DeviceMatcher>>) -> Self {
        let policy =
            if settings.placement == Strategy::Spread { Policy::Spread } else { Policy::Pack };
        let (mut tasks, mut snapshot) = (WorkQueue::default(), Snapshot::default());
        tasks.add(Task::Audit);
        snapshot.is_sole_allocator = settings.mode == Mode::Controller && matcher.is_some();
        (snapshot.matcher, snapshot.index) = (matcher, NodeIndex::new(policy));
        Self {
            settings,
            now: Duration::ZERO,
            cache: Cache::default(),
            snapshot,
            queue: Queue::default(),
            planner: Planner::new(policy),
            tasks,
            calls: Calls::default(),
            round: Default::default(),
            handover: handover::Handover::NotBegun,
            scheduler: Default::default(),
            shown: Default::default(),
            admission: Default::default(),
            evictions: Default::default(),
            broken_gangs: Default::default(),
            latencies: Vec::new(),
        }
    }

    /// The time for all that follows.
    pub fn set_time(&mut self, now: Duration) {
        self.now = now;
    }

    /// What to do now, in any order. Each must be answered with [`Self::completed`]. Call it only
    /// once the engine has been told of every object that exists.
    pub fn decide(&mut self) -> Vec<Action> {
        self.tasks.advance(self.now);
        self.advance_handover();
        self.round.begin();
        while let Some(task) = self.tasks.next() {
            match (task, self.settings.mode) {
                (Task::Audit, _) => self.audit(),
                (Task::Review, _) => self.review(),
                (Task::Explain, _) => self.explain_afresh(),
                (Task::Stale, _) => self.serve_stale(),
                (Task::Reserve, _) => self.reserve_early(),
                (Task::Evict, _) => self.advance_plans(),
                (Task::Gang(key), _) => self.look_after_gang(&key),
                (Task::Quotas, _) => self.write_quotas(),
                (task @ (Task::Serve(_) | Task::Offer(_)), _) => self.serve_in_order(task),
                (Task::Parameters(kind, key), _) => self.judge_parameters(kind, key),
                (Task::Claim(uid), Mode::Controller) => self.write_claim(&uid),
                (Task::Ledger(node), Mode::Controller) => self.write_ledger(&node),
                (Task::Ledger(node), Mode::Scheduler) => self.mirror(&node),
                (Task::Claim(uid), Mode::Scheduler) => self.remind_of_ended_pod(&uid),
                (Task::Classes, _) => self.keep_classes(),
                (Task::Bounds(node), _) => self.write_bounds(&node),
            }
        }
        self.calls.take_actions()
    }

    /// When to call [`Self::decide`] again if nothing else happens.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.tasks.next_deadline()
    }

    /// For each claim allocated since the last call: how long it took from choosing its devices.
    pub fn take_latencies(&mut self) -> Vec<Duration> {
        std::mem::take(&mut self.latencies)
    }

    fn view(&self) -> View<'_> {
        let Self { settings, now, cache, snapshot, queue, planner, .. } = self;
        View { settings, now: *now, cache, snapshot, queue, planner }
    }

    fn scheduler_allocates(&self) -> bool {
        self.settings.mode == Mode::Scheduler
    }

    fn review(&mut self) {
        self.usage_changed();
        self.tasks.add(Task::Explain);
        for (kind, key) in self.cache.parameters.keys() {
            self.tasks.add(Task::Parameters(*kind, key.clone()));
        }
    }

    fn audit(&mut self) {
        self.tasks.add_at(self.now + AUDIT_PERIOD, Task::Audit);
        self.tasks.add(Task::Classes);
        self.calls.forget_old_failures(self.now);
        self.snapshot.matcher.iter().for_each(|matcher| matcher.forget_unused());
        self.cache.gone.retain(|uid| self.snapshot.entries(uid).next().is_some());
        for uid in self.cache.claims.keys().chain(self.snapshot.entered_claims()) {
            self.tasks.add(Task::Claim(uid.clone()));
        }
        for (id, queued) in self.queue.iter_mut() {
            if queued.last_event.take_if(|(_, sent)| *sent + EVENT_RENEWAL <= self.now).is_some() {
                self.tasks.add(Task::Serve(id.clone()));
            }
        }
        // What was kept under a limit can lapse without any device coming free.
        if !self.cache.quotas.is_empty() {
            self.tasks.add(Task::Explain);
        }
        self.audit_refusals();
        self.review_bounds();
    }
}
