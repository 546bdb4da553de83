//! Serves one applicant: books its devices, or answers the scheduler and the user.

use super::agenda::Task;
use super::answer::Prospect;
use super::applicant::{Rank, Subject};
use super::demand::Demand;
use super::explain::Obstacle;
use super::handover::Handover;
use super::search::Verdict;
use super::{Allocator, Involved};
use crate::Notice;

impl Allocator {
    pub(super) fn serve(&mut self, subject: &Subject) {
        let Some(rank) = self.applicants.get(subject).map(|it| it.rank) else { return };
        self.applicants.stop_waiting(rank);
        self.expire_earmark(subject);
        if let Subject::Pod(key) = subject {
            self.follow_up(key);
        }
        let Some(demand) = Demand::of(subject, &self.cache) else {
            return self.lift_earmark(subject);
        };
        if !self.may_book(subject, &demand) {
            return;
        }
        self.count_demand(subject, &demand);
        let shortage = self.search(subject, &demand).and_then(|it| self.known_shortage(&it));
        let verdict = |this: &Self| this.search(subject, &demand).map(|search| search.verdict());
        let mut outcome = if shortage.is_some() { Some(Verdict::Stuck) } else { verdict(self) };
        if matches!(outcome, Some(Verdict::Book { .. })) && self.protect_starving_from(rank) {
            outcome = verdict(self);
        }
        let prospect = match outcome {
            Some(Verdict::Book { spot, steered }) => {
                return self.book(subject, &demand, spot, steered);
            }
            Some(Verdict::Negotiate(spot)) => {
                self.keep_for_negotiation(subject, spot);
                Prospect::Listed
            }
            Some(Verdict::Stuck) => self.switch_or_explain(subject, rank, &demand, shortage),
            None => return,
        };
        self.answer_scheduler(subject, &demand, prospect);
        self.applicants.waiting.insert(rank, (subject.clone(), demand));
    }

    fn switch_or_explain(
        &mut self,
        subject: &Subject,
        rank: Rank,
        demand: &Demand,
        known: Option<Obstacle>,
    ) -> Prospect {
        let search =
            self.search(subject, demand).filter(|_| known.as_ref().is_none_or(|it| it.may_switch));
        let plan = search.as_ref().and_then(|search| search.switch_plan(search.all_nodes()));
        let is_known = known.is_some();
        let obstacle = known.or_else(|| search.as_ref()?.obstacle());
        drop(search);
        if !is_known {
            self.round.note_fruitless_search(rank, obstacle.as_ref());
        }
        let lacks_gpus = obstacle.as_ref().is_some_and(|it| it.lacks_gpus);
        if let Some(plan) = plan {
            self.start_switch(subject, plan);
        } else if let Some(obstacle) = obstacle {
            self.note_stuck(subject, obstacle.can_wait);
            self.warn(subject, obstacle.notice);
        }
        if lacks_gpus { Prospect::None } else { Prospect::Unlisted }
    }

    /// A claim starts afresh only when nothing is left of its last attempt, nor of its family's.
    fn may_book(&self, subject: &Subject, demand: &Demand) -> bool {
        let is_clean = |uid: &str| {
            !self.bookings.contains_key(uid) && self.fleet.entries(uid).next().is_none()
        };
        matches!(self.handover, Handover::Done)
            && demand.claims.iter().all(|claim| is_clean(&claim.uid))
            && self.search(subject, demand).is_some_and(|search| {
                let mut claims =
                    search.pod.iter().flat_map(|(key, pod)| self.cache.claims_of(key, pod));
                search.is_due()
                    && !claims.any(|claim| self.has_lost_its_place(claim))
                    && search.applicant.withdrawal.is_none()
                    && search.applicant.rest_until <= self.now
            })
    }

    fn count_demand(&mut self, subject: &Subject, demand: &Demand) {
        if let (Some(applicant), Ok(requests)) =
            (self.applicants.get_mut(subject), &demand.requests)
            && !std::mem::replace(&mut applicant.counted, true)
        {
            self.planner.note_demand(requests);
        }
    }

    pub(super) fn dismiss(&mut self, subject: &Subject) {
        self.lift_earmark(subject);
        self.applicants.remove(subject);
    }

    /// Sends an Event, unless it would repeat the last one.
    pub(super) fn warn(&mut self, subject: &Subject, notice: Notice) {
        let Some(applicant) = self.applicants.get_mut(subject) else { return };
        let (about, task) = (subject.involved(&applicant.uid), Task::Serve(subject.clone()));
        applicant.told.warn(about, notice, &mut self.traffic, task, self.now);
    }

    pub(super) fn forget_notice(&mut self, involved: &Involved) {
        if let Some(applicant) = self.applicants.get_mut(&Subject::of(involved)) {
            applicant.told.forget();
        }
    }

    pub(super) fn renew_notices(&mut self) {
        for (subject, applicant) in self.applicants.iter_mut() {
            if applicant.told.expire(self.now) {
                self.agenda.add(Task::Serve(subject.clone()));
            }
        }
    }
}
