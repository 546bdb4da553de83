//! A whole plan for a pod or a gang: who is evicted, where the workload goes, and where those go that
//! only move.

use gpu_dra_model::{Key, PodInfo, Quota, Reservation, Rule, Uid, Victim, WorkloadId};

use super::gangs::Group;
use super::grounds::{Aim, Grounds};
use super::victims::Candidate;
use crate::assign::{Choice, Supposition, scheduler_may_object};
use crate::snapshot::Assignment;
use crate::view::View;
use crate::workload::Workload;

#[derive(Default)]
pub struct RoomPlan {
    pub places: Vec<(WorkloadId, Assignment)>,
    pub victims: Vec<Victim>,
    /// For each victim that moves: the place of its replacement.
    pub new_places: Vec<(Key, Assignment)>,
}

impl<'a> View<'a> {
    /// What is borrowed goes first, if the group then stays within its guarantee.
    pub fn preemption_for(self, group: &'a Group) -> Option<RoomPlan> {
        let (key, _) = self.cache.pod_of(&group.first()?.0)?;
        if !group.iter().all(|(id, _)| self.cache.pod_of(id).is_some_and(|(_, it)| it.may_preempt))
        {
            return None;
        }
        let has_guarantee = self.quota_of(&key.namespace).is_some_and(|it| it.guaranteed > 0);
        let reclaiming = has_guarantee.then(|| self.plan(group, Aim::Preempt { reclaims: true }));
        reclaiming.flatten().or_else(|| self.plan(group, Aim::Preempt { reclaims: false }))
    }

    /// It has no victims if those who are leaving make enough room.
    pub fn plan(self, group: &'a Group, aim: Aim) -> Option<RoomPlan> {
        let (first, _) = group.first()?;
        let grounds = self.grounds(self.cache.pod_of(first)?, aim);
        let quota = self.quota_of(&first.key().namespace);
        let held = quota.map_or(0, |it| {
            let coming = self.promised(it, first).saturating_add(self.awaited_ahead(it, first));
            grounds.staying(it).saturating_add(coming)
        });
        let guaranteed =
            quota.filter(|_| aim == Aim::Preempt { reclaims: true }).map(|it| it.guaranteed);
        if guaranteed.is_some_and(|it| held >= it) {
            return None;
        }
        let most =
            guaranteed.into_iter().chain(quota.and_then(|it| self.limit_for(it, first))).min();

        let (mut plan, mut supposed, mut evicted) =
            (RoomPlan::default(), Supposition::default(), Vec::new());
        for (id, workload) in group {
            let (search, (_, pod)) =
                (self.search(id, workload).supposing(&supposed), self.cache.pod_of(id)?);
            if self.snapshot.is_sole_allocator && pod.node.is_none() && scheduler_may_object(pod) {
                return None;
            }
            let accept = |victims: &[Candidate<'a>], assignment: &Assignment| {
                let all = Vec::from_iter(
                    evicted.iter().chain(victims).map(|it: &Candidate| &it.pods[..]),
                );
                let own = all.iter().filter(|pods| {
                    matches!(aim, Aim::Preempt { .. })
                        && pods.iter().all(|(it, _)| grounds.is_own(self.quota_of(&it.namespace)))
                });
                let after = || {
                    let wanted = self
                        .memory_of_all(plan.places.iter().map(|(_, it)| it).chain([assignment]));
                    own.map(|it| grounds.memory_of(it))
                        .fold(held.saturating_add(wanted), u64::saturating_sub)
                };
                if most.is_some_and(|it| after() > it) || !grounds.allow(&all) {
                    return None;
                }
                let mut next = supposed.clone();
                victims.iter().flat_map(|it| &it.pods).for_each(|(key, _)| next.evict(self, key));
                next.place(assignment, Some(pod));
                let new_places = grounds.new_places(id, victims, &mut next)?;
                Some((next, new_places))
            };
            let free = search.choose().map(Choice::assignment);
            let (victims, assignment, (next, new_places)) = match free {
                Some(assignment) => (Vec::new(), assignment.clone(), accept(&[], &assignment)?),
                None => grounds
                    .cheapest(&search, &accept)
                    .map(|it| (it.victims, it.assignment, it.outcome))?,
            };
            drop(search);
            supposed = next;
            evicted.extend(victims);
            plan.places.push((id.clone(), assignment));
            plan.new_places.extend(new_places);
        }
        for Candidate { pods, level } in evicted {
            let victims = pods.into_iter().map(|(key, pod)| Victim {
                pod: key.clone(),
                uid: pod.uid.clone(),
                rule: level.rule(),
            });
            plan.victims.extend(victims);
        }
        Some(plan)
    }

    /// Whether all that wait for the plan still fit on their nodes once its victims have gone, and
    /// those may still be evicted. Anyone who can write a NodeAllocationState may have made it up.
    pub fn plan_stands(self, plan: &Uid) -> bool {
        let waiting = || self.queue.plans.of(plan).filter(|(_, it)| it.heir.is_none());
        let mut supposed = Supposition::default();
        let mut fits = |(node, it): (&str, &Reservation)| {
            let (workload, claimant) =
                (self.workload(&it.workload)?, self.cache.pod_of(&it.workload)?);
            let is_lawful = |victim: &Victim| {
                let Some(pod) = self.cache.pod(&victim.pod).filter(|it| it.uid == victim.uid)
                else {
                    return true;
                };
                let preempts = self.settings.preemption && claimant.1.may_preempt;
                let quota =
                    |key: &Key| self.quota_of(&key.namespace).map(|it| (&it.name, it.guaranteed));
                pod.deleting
                    || match victim.rule {
                        Rule::Move => pod.is_movable && pod.priority <= claimant.1.priority,
                        Rule::Priority => preempts && pod.priority < claimant.1.priority,
                        Rule::Quota => {
                            preempts
                                && quota(claimant.0)
                                    .is_some_and(|own| own.1 > 0 && Some(own) != quota(&victim.pod))
                        }
                        Rule::Gang => false,
                    }
            };
            if claimant.1.uid != it.uid || !it.victims.iter().all(is_lawful) {
                return None;
            }
            let search = self.search(&it.workload, &workload).supposing(&supposed);
            let grounds = self.grounds(claimant, Aim::Preempt { reclaims: false });
            let quota = self.quota_of(&claimant.0.namespace).filter(|_| !it.victims.is_empty());
            let is_over_limit = |quota: &'a Quota| {
                let own = self.memory_reserved(waiting()).saturating_add(self.uncounted(quota));
                let held =
                    grounds.staying(quota).saturating_add(self.promised(quota, &it.workload));
                quota.limit.is_some_and(|limit| held.saturating_add(own) > limit)
            };
            if quota.is_some_and(is_over_limit) {
                return None;
            }
            let assignment = grounds.tenants(&search, search.reachable(node)?, false).fit(&[])?;
            drop(search);
            supposed.place(&assignment, Some(claimant.1));
            Some(())
        };
        waiting().all(|it| fits(it).is_some())
    }
}

impl Grounds<'_> {
    /// A place for the replacement of each victim that moves, the largest first.
    fn new_places(
        &self,
        claimant: &WorkloadId,
        victims: &[Candidate],
        supposed: &mut Supposition,
    ) -> Option<Vec<(Key, Assignment)>> {
        let view = self.view;
        let mut moving = Vec::from_iter(
            victims.iter().filter(|it| it.level.rule() == Rule::Move).flat_map(|it| &it.pods),
        );
        let size =
            |(key, pod)| view.cache.claims_of(key, pod).map(|it| view.memory_held_by(it)).max();
        moving.sort_by_key(|it| std::cmp::Reverse(size(**it)));
        let place = |&(key, pod): &(&Key, &PodInfo)| {
            let id = WorkloadId::Pod(key.clone());
            let mut workload = Workload::of_replacement(&id, view.cache, view.snapshot)?;
            // Its present node is the only one that the scheduler is known to accept.
            if pod.has_scheduling_constraints || pod.has_volume_claims {
                workload.pinned.clone_from(&pod.node);
            }
            let mut search = view.search(&id, &workload).supposing(supposed);
            (search.is_for_replacement, search.keeps_apart) = (true, false);
            search.queued = view.queue.get(claimant);
            let assignment = { search }.anywhere()?;
            supposed.place(&assignment, Some(pod));
            Some((key.clone(), assignment))
        };
        moving.into_iter().map(place).collect()
    }
}
