//! Makes room for a workload that waits.
//!
//! ```text
//! plan ──▶ reserve ──▶ the nodes show it ──▶ evict ──▶ the workload is served as usual
//! ```
//!
//! Nobody is evicted before the whole plan is stored, so a new leader goes on with the same victims.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpu_dra_model::{Budget, Cause, Heir, Key, Reason, Reservation, Rule, Uid, Victim, WorkloadId};

use super::Engine;
use crate::policy::{Aim, Group, RoomPlan};
use crate::snapshot::Assignment;
use crate::work_queue::Task;
use crate::write::{Action, Involved, Reply, Target, Write};

/// How long a plan lasts while none of its victims is in its grace period.
const PLAN_TIME: Duration = Duration::from_secs(60);
/// Doubles with each plan that has not got its workload running.
const PAUSE_AFTER_PLAN: Duration = Duration::from_secs(15);
const RECHECK_SECONDS: u64 = 10;
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(300);
/// After so many plans, nobody moves for the workload any more.
const MOST_MOVE_PLANS: u32 = 3;

#[derive(Default)]
pub(super) struct Evictions {
    /// By a victim's uid: for whom it goes, by which rule, and what it is told once it does.
    in_flight: BTreeMap<Uid, (WorkloadId, Rule, Cause)>,
    next_move: Duration,
    done: Vec<Rule>,
}

impl Engine {
    /// The rule of each eviction since the last call.
    pub fn take_evictions(&mut self) -> Vec<Rule> {
        std::mem::take(&mut self.evictions.done)
    }

    /// Whether room is kept for an eviction, or for the replacement of a pod that has moved.
    pub fn has_plans(&self) -> bool {
        !self.queue.plans.is_empty()
    }

    pub fn set_budget(&mut self, key: &Key, budget: Option<Budget>) {
        let is_news = self.cache.budgets.remove(key) != budget;
        self.cache.budgets.extend(budget.map(|it| (key.clone(), it)));
        if is_news && self.may_evict() {
            self.room_changed();
        }
    }

    pub(super) fn may_evict(&self) -> bool {
        self.settings.preemption || !self.cache.movable.is_empty()
    }

    /// For a group that is stuck. Moves come first, since nobody loses their devices by them.
    pub(super) fn make_room(&mut self, group: &Group) {
        let Some((first, _)) = group.first().filter(|_| self.may_evict()) else { return };
        let Some(queued) = self.queue.get(first) else { return };
        // A node that was only just refused may yet do.
        let ready_at = queued.node_backoff.values().fold(queued.next_plan, |all, it| all.max(*it));
        if self.queue.plans.for_workload(first).is_some() {
            return;
        } else if self.now < ready_at {
            return self.tasks.add_at(ready_at, Task::Serve(first.clone()));
        }
        let could_move = !self.cache.movable.is_empty() && queued.plans_made < MOST_MOVE_PLANS;
        let (rank, may_move) = (queued.rank, could_move && self.evictions.next_move <= self.now);
        if could_move && !may_move {
            self.tasks.add_at(self.evictions.next_move, Task::Explain);
        }
        if self.is_known_hopeless(group) {
            return;
        }
        let view = self.view();
        let moves = may_move.then(|| view.plan(group, Aim::Move { unmarked: false })).flatten();
        let plan =
            moves.or_else(|| self.settings.preemption.then(|| view.preemption_for(group))?);
        self.round.note_search(rank, None, 0);
        match plan {
            Some(plan) if !plan.victims.is_empty() => self.reserve_plan(plan),
            Some(plan) => self.keep_until_vacated(plan.places, PLAN_TIME),
            None => self.round.note_hopeless(rank, group),
        }
    }

    fn reserve_plan(&mut self, RoomPlan { places, mut victims, new_places }: RoomPlan) {
        let Some((first, _)) = places.first().cloned() else { return };
        let Some(queued) = self.queue.get_mut(&first) else { return };
        queued.next_plan = self.now + PAUSE_AFTER_PLAN * 2u32.pow(queued.plans_made.min(10));
        queued.plans_made += 1;
        let plan = format!("{}-{}", queued.uid, queued.plans_made);
        if !new_places.is_empty() {
            self.evictions.next_move = self.now + self.settings.move_interval;
        }
        let heir = |key: &Key| Heir::of(key, self.cache.pod(key)?);
        let moved =
            Vec::from_iter(new_places.into_iter().map(|(key, it)| (first.clone(), it, heir(&key))));
        for (id, Assignment { node, devices, .. }, heir) in
            places.into_iter().map(|(id, it)| (id, it, None)).chain(moved)
        {
            self.lift_reservation(&id);
            let uid = self.queue.get(&id).map(|it| it.uid.clone()).unwrap_or_default();
            let place = Reservation::new(id, uid, devices.into_iter().map(|(_, it)| it).collect());
            let (plan, victims) = (Some(plan.clone()), std::mem::take(&mut victims));
            self.queue.plans.insert(&node, Reservation { plan, victims, heir, ..place });
            self.tasks.add(Task::Ledger(node));
        }
        self.renew_plan(&plan);
    }

    fn renew_plan(&mut self, plan: &Uid) {
        self.queue.plans.deadlines.insert(plan.clone(), self.now + PLAN_TIME);
        self.look_again(Task::Evict);
    }

    /// At fixed times, so that any number of calls leads to one look.
    pub(super) fn look_again(&mut self, task: Task) {
        let next = (self.now.as_secs() + 1).next_multiple_of(RECHECK_SECONDS);
        self.tasks.add_at(Duration::from_secs(next), task);
    }

    /// Takes over the plans that the node shows.
    pub(super) fn adopt_plans(&mut self, node: &str) {
        self.queue.plans.remove(|own, _| own == node);
        let shown = self.snapshot.node(node).into_iter().flat_map(|it| &it.shown_reservations);
        for reservation in Vec::from_iter(shown.cloned()) {
            if let Some(plan) = reservation.plan.clone() {
                self.queue.plans.insert(node, reservation);
                self.renew_plan(&plan);
                self.tasks.add(Task::Evict);
            }
        }
    }

    pub(super) fn advance_plans(&mut self) {
        for (plan, deadline) in self.queue.plans.deadlines.clone() {
            let (view, plans) = (self.view(), &self.queue.plans);
            let pod = |it: &Victim| self.cache.pod(&it.pod).filter(|pod| pod.uid == it.uid);
            let is_waiting_for_grace =
                plans.victims_of(&plan).filter_map(pod).any(|it| view.is_terminating(it));
            if plans.of(&plan).next().is_none() || deadline <= self.now && !is_waiting_for_grace {
                self.queue.plans.deadlines.remove(&plan);
                self.drop_reservations(|_, it| it.plan.as_ref() == Some(&plan));
                continue;
            }
            if !view.plan_stands(&plan) || !self.is_whole(&plan) {
                self.end_plan(&plan);
                continue;
            }
            let is_shown = |(node, it): (&str, _)| {
                self.snapshot.node(node).is_some_and(|node| node.shown_reservations.contains(it))
            };
            let is_stored = plans.of(&plan).all(is_shown);
            let due = plans.of(&plan).filter(|_| is_stored).flat_map(|(_, it)| {
                it.victims.iter().map(|victim| (victim.clone(), it.workload.clone()))
            });
            for (victim, claimant) in Vec::from_iter(due) {
                self.evict(&victim, &claimant, Task::Evict);
            }
            if is_waiting_for_grace {
                self.renew_plan(&plan);
            }
            self.look_again(Task::Evict);
        }
    }

    /// An earlier leader may have stored only some of a plan's reservations.
    fn is_whole(&self, plan: &Uid) -> bool {
        let (plans, view) = (&self.queue.plans, self.view());
        let Some((_, first)) = plans.of(plan).find(|(_, it)| it.heir.is_none()) else {
            return true;
        };
        let has_place = |(id, _): &(WorkloadId, _)| plans.for_workload(id) == Some(plan);
        let moving =
            plans.victims_of(plan).filter(|it| it.rule == Rule::Move && self.is_still_there(it));
        moving.count() <= plans.of(plan).filter(|(_, it)| it.heir.is_some()).count()
            && plans.victims_of(plan).next().is_some()
            && view
                .gang_to_place(&first.workload)
                .is_none_or(|it| it.is_ok_and(|group| group.iter().all(has_place)))
    }

    pub(super) fn is_still_there(&self, victim: &Victim) -> bool {
        let queued = self.queue.get(&WorkloadId::Pod(victim.pod.clone()));
        self.cache.pod(&victim.pod).is_some_and(|it| it.uid == victim.uid && !it.deleting)
            && queued.is_none_or(|it| !it.is_evicted)
    }

    /// Nobody more is evicted for it. Those who have moved already keep their new places.
    fn end_plan(&mut self, plan: &Uid) {
        let has_begun =
            self.queue.plans.victims_of(plan).any(|it| {
                !self.is_still_there(it) || self.evictions.in_flight.contains_key(&it.uid)
            });
        self.drop_reservations(|_, it| {
            it.plan.as_ref() == Some(plan) && !(has_begun && it.heir.is_some())
        });
        self.renew_plan(plan);
    }

    /// The workload has its devices, or is gone.
    pub(super) fn end_plan_for(&mut self, id: &WorkloadId) {
        if let Some(plan) = self.queue.plans.for_workload(id).cloned() {
            self.end_plan(&plan);
        }
    }

    /// The pod has got devices, so one of the places that were kept for a pod like it is needed no more.
    pub(super) fn settle_heir(&mut self, id: &WorkloadId, assignment: &Assignment) {
        let pod = self.cache.pod_of(id).filter(|_| !self.queue.plans.is_empty());
        let Some(heir) = pod.and_then(|(key, pod)| Heir::of(key, pod)) else { return };
        let kept = self.queue.plans.all().filter(|(_, it)| it.heir.as_ref() == Some(&heir));
        let is_taken = |(_, it): &(_, &Reservation)| {
            it.devices.iter().eq(assignment.devices.iter().map(|(_, it)| it))
        };
        if let Some(place) = kept.max_by_key(is_taken).map(|(_, it)| it.clone()) {
            self.drop_reservations(|_, it| *it == place);
        }
    }

    fn drop_reservations(&mut self, is_over: impl Fn(&str, &Reservation) -> bool) {
        let over = self.queue.plans.all().filter(|(node, it)| is_over(node, it));
        for id in BTreeSet::from_iter(over.map(|(_, it)| it.workload.clone())) {
            self.tasks.add(Task::Serve(id));
        }
        for node in self.queue.plans.remove(is_over) {
            self.tasks.add(Task::Ledger(node.clone()));
            self.tasks.add(Task::Offer(node));
        }
    }

    pub(super) fn evict(&mut self, victim: &Victim, claimant: &WorkloadId, task: Task) {
        let Victim { pod, uid, rule } = victim.clone();
        let target =
            Target::Eviction(Involved { id: WorkloadId::Pod(pod.clone()), uid: uid.clone() });
        if self.is_still_there(victim)
            && self.send(target, 0, Write::Eviction(pod, uid.clone()), task)
        {
            let cause = self.view().eviction(victim, claimant);
            self.evictions.in_flight.insert(uid, (claimant.clone(), rule, cause));
        }
    }

    /// A budget that says no shows as a failure, and the call is repeated while the plan lasts.
    pub(super) fn eviction_answered<T>(&mut self, victim: &Involved, reply: &Reply<T>) {
        let Some((claimant, rule, cause)) = self.evictions.in_flight.remove(&victim.uid) else {
            return;
        };
        let has_failed = matches!(reply, Reply::Refused(_) | Reply::Failed { .. });
        if let Some(queued) = self.queue.get_mut(&claimant).filter(|_| has_failed) {
            let pause =
                if matches!(reply, Reply::Refused(_)) { PAUSE_AFTER_REFUSAL } else { PLAN_TIME };
            queued.spared.insert(victim.uid.clone(), self.now + 2 * pause);
            self.tasks.add_at(self.now + 2 * pause, Task::Serve(claimant.clone()));
        }
        match reply {
            Reply::Done | Reply::NotFound => {
                match self.queue.get_mut(&victim.id).filter(|it| it.uid == victim.uid) {
                    Some(queued) => queued.is_evicted = true,
                    // A member without GPUs has no place for that mark.
                    None => {
                        _ = self.calls.wait_for_cache(
                            Target::Eviction(victim.clone()),
                            Task::Evict,
                            self.now,
                        )
                    }
                }
                if matches!(reply, Reply::Done) {
                    tracing::info!(pod = %victim.id.key(), claimant = %claimant.key(), ?rule, "evicted");
                    self.evictions.done.push(rule);
                    let announcement = Action {
                        target: Target::Event(victim.clone()),
                        version: 0,
                        write: Write::Event(cause),
                    };
                    self.calls.send(announcement, Task::Evict, self.now);
                }
            }
            Reply::Refused(_) => {
                self.end_plan_for(&claimant);
                self.broken_gangs.spare(&victim.uid);
                self.queue
                    .get_mut(&claimant)
                    .into_iter()
                    .for_each(|it| it.next_plan = self.now + PAUSE_AFTER_REFUSAL);
                // The answer names the victim, which may be another tenant's.
                let message = "an eviction for this pod was refused. An admin gives the controller the right with the \
                               chart's value evictions=true, and finds the API server's answer in its log.";
                self.warn(&claimant, Cause::new(Reason::WriteRefused, message));
            }
            _ => {}
        }
    }
}
