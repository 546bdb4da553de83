//! Chooses a node for a demand, or works out what to tell the scheduler. Changes nothing.

use std::borrow::Cow;
use std::cell::{RefCell, RefMut};

use gpu_dra_crds::Allocation;
use gpu_dra_crds::names::RECONFIGURING_REASON;
use gpu_dra_crds::planning::{Card, allocation_of};
use gpu_dra_planner::{Gpu, Parent, Plan, Query, Request, Want};

use super::Allocator;
use super::applicant::{Applicant, Subject};
use super::cache::Context;
use super::demand::Demand;
use crate::fleet::{GpuNode, Lens};
use crate::hosts::PodInfo;
use crate::{Key, Placement};

/// The scheduler stops looking for more nodes once it has this many, so a shorter list is complete.
const SCHEDULER_SAMPLE: usize = 100;

/// Devices for all claims of a demand, in its order.
#[derive(PartialEq)]
pub(super) struct Spot {
    pub node: String,
    pub allocations: Vec<Allocation>,
}

pub(super) enum Verdict {
    /// `steered` if the node is our choice, and so can turn out wrong.
    Book {
        spot: Spot,
        steered: bool,
    },
    /// The demand fits at least here, and the scheduler has yet to select a node that suits.
    Negotiate(Spot),
    Stuck,
}

pub(super) struct Search<'a> {
    pub allocator: &'a Allocator,
    pub applicant: &'a Applicant,
    pub demand: &'a Demand,
    pub pod: Option<(&'a Key, &'a PodInfo)>,
    pub context: Option<&'a Context>,
    /// One for all nodes, so that they share the planner's limit on effort.
    query: RefCell<Option<Query<'a>>>,
}

impl Allocator {
    pub(super) fn search<'a>(
        &'a self,
        subject: &'a Subject,
        demand: &'a Demand,
    ) -> Option<Search<'a>> {
        let pod = match subject {
            Subject::Pod(key) => Some((key, self.cache.pod(key)?)),
            Subject::Claim(_) => None,
        };
        let context = pod.and_then(|(key, pod)| self.cache.context_of(key, pod));
        Some(Search {
            allocator: self,
            applicant: self.applicants.get(subject)?,
            demand,
            pod,
            context,
            query: RefCell::default(),
        })
    }

    /// Whether a wrong pick for this pod would be ours alone to undo, and none has been wrong yet.
    pub(super) fn may_pick_for(&self, key: &Key, pod: &PodInfo) -> bool {
        let applicant = self.applicants.get(&Subject::Pod(key.clone()));
        self.settings.placement != Placement::Scheduler
            && !pod.has_volume_claims
            && applicant.is_some_and(|applicant| applicant.refused_on.is_none())
            && self.cache.claims_of(key, pod).all(|claim| {
                !claim.was_refused_for(pod)
                    && (!claim.is_unallocated() || self.cache.our_class(claim).is_some())
            })
    }
}

impl<'a> Search<'a> {
    /// Whether it is time to allocate: delayed claims wait until the scheduler has seen their pod.
    pub fn is_due(&self) -> bool {
        self.context.is_some() || self.bound_to().is_some() || self.demand.has_immediate_claim()
    }

    pub fn verdict(&self) -> Verdict {
        let book = |steered| move |spot| Verdict::Book { spot, steered };
        if let Some(node) = self.bound_to() {
            let spot = match self.still_prepared(node) {
                Some(claims) => self.given_again(node, &claims),
                None => self.best([node]),
            };
            return spot.map_or(Verdict::Stuck, book(false));
        }
        let (Some((key, pod)), Some(context)) = (self.pod, self.context) else {
            return self.steer(self.all_nodes()).map_or(Verdict::Stuck, book(true));
        };
        let may_pick = self.allocator.may_pick_for(key, pod);
        let listed =
            || context.potential.iter().map(String::as_str).chain(context.selected.as_deref());
        let unlisted = || self.steer(self.all_nodes().filter(|node| !context.lists(node)));
        if may_pick && !pod.has_wishes {
            return self.steer(listed()).or_else(unlisted).map_or(Verdict::Stuck, book(true));
        }
        if let Some(spot) = self.best(context.selected.as_deref()) {
            return book(false)(spot);
        }
        match self.best(listed().chain(self.refused_before())) {
            Some(spot) => Verdict::Negotiate(spot),
            None if may_pick && self.list_is_partial() => {
                unlisted().map_or(Verdict::Stuck, book(true))
            }
            None => Verdict::Stuck,
        }
    }

    /// The names of the demand's claims in the pod's `spec.resourceClaims`.
    pub fn entries(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.demand.claims.iter().flat_map(|claim| &claim.entries).map(String::as_str)
    }

    pub fn fits_on<'n>(&self, nodes: impl IntoIterator<Item = &'n str>) -> bool {
        nodes
            .into_iter()
            .any(|node| self.open_gpus(node).is_some_and(|gpus| self.place(&gpus).is_some()))
    }

    pub fn place(&self, gpus: &[Gpu]) -> Option<Plan> {
        self.query()?.place(gpus).ok()
    }

    fn query(&self) -> Option<RefMut<'_, Query<'a>>> {
        let mut query = self.query.borrow_mut();
        if query.is_none() {
            *query = self.allocator.planner.query(self.demand.requests.as_ref().ok()?).ok();
        }
        RefMut::filter_map(query, Option::as_mut).ok()
    }

    /// Whether the claim is one of the pod's own.
    pub fn holds(&self, uid: &str) -> bool {
        self.pod.is_some_and(|(key, pod)| {
            self.allocator.cache.claims_of(key, pod).any(|it| it.uid == uid)
        })
    }

    /// Whether the pod could get to this node now, GPUs aside.
    pub fn may_use(&self, name: &str) -> bool {
        // A bound pod has nowhere else to go.
        self.is_allowed_on(name)
            && (self.bound_to().is_some() || !self.is_shunned(name) && self.has_room_on(name))
    }

    /// Whether, if the demand fitted on this node, the pod would get there.
    pub fn would_be_accepted_on(&self, name: &str) -> bool {
        self.pod.zip(self.context).is_none_or(|((key, pod), context)| {
            let may_pick = self.allocator.may_pick_for(key, pod)
                && (!pod.has_wishes || self.list_is_partial());
            may_pick
                || self.bound_to().is_some()
                || context.lists(name)
                || self.refused_before().any(|node| node == name)
        })
    }

    /// The node's GPUs without the claims that `is_gone` picks. With `switching`, as they will be
    /// once those GPUs, and any that are asked to already, have changed their MIG mode.
    pub fn picture(
        &self,
        node: &GpuNode,
        is_gone: &dyn Fn(&str) -> bool,
        switching: Option<&[String]>,
    ) -> Vec<Gpu> {
        let switched = |card: &Card| {
            let uuid = &card.facts.uuid;
            let is_sound = card.unavailable.iter().all(|it| it.reason == RECONFIGURING_REASON);
            let is_asked =
                card.switchable && is_sound && node.switches().any(|(asked, _)| asked == uuid);
            (switching?.contains(uuid) || is_asked)
                .then(|| card.switched(self.allocator.fleet.geometry_of(card)))
        };
        node.picture(Lens {
            is_gone,
            is_usable: &|it| self.demand.can_use(it),
            switched: &switched,
        })
    }

    /// The node's GPUs as they are for this demand.
    pub fn present(&self, node: &'a GpuNode) -> Cow<'a, [Gpu]> {
        if self.demand.divides_slices() {
            self.picture(node, &|_| false, None).into()
        } else {
            node.gpus.as_slice().into()
        }
    }

    pub fn bound_to(&self) -> Option<&'a str> {
        self.pod?.1.node.as_deref()
    }

    pub fn all_nodes(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.allocator.fleet.reported().map(|(name, _)| name)
    }

    /// Whether the subject could ever run on this node, as it is labelled and tainted now.
    pub fn is_allowed_on(&self, node: &str) -> bool {
        let Self { allocator, demand, pod, .. } = self;
        demand.pinned.as_ref().is_none_or(|pinned| pinned == node)
            && match self.bound_to() {
                Some(bound) => bound == node,
                None => allocator.hosts.allows(node, pod.map(|(_, pod)| pod), &demand.selectors),
            }
    }

    pub fn ready_node(&self, name: &str) -> Option<&'a GpuNode> {
        self.allocator.ready_node(name)
    }

    pub fn has_room_on(&self, node: &str) -> bool {
        let vouched = self.context.is_some_and(|context| context.lists(node));
        self.pod.is_none_or(|(key, pod)| self.allocator.hosts.has_room(node, key, pod, vouched))
    }

    pub fn is_shunned(&self, node: &str) -> bool {
        self.applicant.shunned.get(node).is_some_and(|until| *until > self.allocator.now)
    }

    /// The devices of a plan, as the ledger writes them.
    pub fn spot(&self, name: &str, gpus: &[Gpu], plan: &Plan) -> Option<Spot> {
        let requests = self.demand.requests.iter().flatten();
        let devices = plan.grants.iter().zip(requests).map(|(grant, request)| Allocation {
            parent_claim: self.parent_of(request),
            ..allocation_of(gpus, grant)
        });
        let mut allocations: Vec<_> = devices.collect();
        for part in &self.demand.parts {
            allocations.push(self.demand.place_part(
                part,
                self.allocator.fleet.node(name)?,
                &allocations,
            )?);
        }
        Some(self.with_settings(name, allocations))
    }

    fn with_settings(&self, node: &str, mut allocations: Vec<Allocation>) -> Spot {
        for (allocation, claim) in allocations.iter_mut().zip(&self.demand.claims) {
            (allocation.sharing, allocation.uninitialized) =
                (claim.sharing.clone(), claim.uninitialized);
        }
        Spot { node: node.into(), allocations }
    }

    fn parent_of(&self, request: &Request) -> Option<String> {
        let Want::Slice { parent: Some(parent), .. } = &request.want else { return None };
        match parent {
            Parent::Request(index) => Some(self.demand.claims[*index].uid.clone()),
            Parent::Allocated(uid) => Some(uid.clone()),
        }
    }

    fn list_is_partial(&self) -> bool {
        self.context.is_some_and(|context| context.potential.len() >= SCHEDULER_SAMPLE)
    }

    pub fn refused_before(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let answer = self
            .context
            .zip(self.entries().next())
            .and_then(|(context, entry)| context.answer(entry));
        answer.into_iter().flatten().map(String::as_str)
    }

    /// The node's GPUs as this subject may use them, if it may use the node.
    fn open_gpus(&self, name: &str) -> Option<Cow<'a, [Gpu]>> {
        let node = self.ready_node(name).filter(|_| self.may_use(name))?;
        self.demand.check_parts_on(node).ok()?;
        let (gpus, earmarks) = (self.present(node), &self.allocator.earmarks);
        // A pod that holds devices already may be what the earmark's owner is waiting for.
        Some(if self.bound_to().is_some() || self.demand.pinned.is_some() {
            gpus
        } else {
            earmarks.apply(name, self.applicant.rank, gpus)
        })
    }

    fn best<'n>(&self, nodes: impl IntoIterator<Item = &'n str>) -> Option<Spot> {
        let open: Vec<_> =
            nodes.into_iter().filter_map(|node| Some((node, self.open_gpus(node)?))).collect();
        let candidates = open.iter().map(|(node, gpus)| ((*node, gpus.as_ref()), gpus.as_ref()));
        let ((node, gpus), plan) = self.query()?.best(candidates)?;
        self.spot(node, gpus, &plan)
    }

    /// The best of these nodes, where those tainted `PreferNoSchedule` are the last resort.
    pub fn steer<'n>(&self, nodes: impl Iterator<Item = &'n str>) -> Option<Spot> {
        let hosts = &self.allocator.hosts;
        let (discouraged, welcoming): (Vec<_>, Vec<_>) =
            nodes.partition(|node| self.pod.is_some_and(|(_, pod)| hosts.discourages(node, pod)));
        self.best(welcoming).or_else(|| self.best(discouraged))
    }

    /// The devices that the agent still keeps for these claims. A pod can be bound in the very
    /// moment that we withdraw its allocation, and may be running on them. Until the agent lets go
    /// of them, it could prepare no others for the same claims.
    pub fn still_prepared(&self, name: &str) -> Option<Vec<(&'a str, &'a Allocation)>> {
        let prepared = &self.ready_node(name)?.report.as_ref()?.prepared;
        let uids = self.demand.claims.iter().map(|claim| claim.uid.as_str());
        uids.map(|uid| Some((uid, prepared.get(uid)?))).collect()
    }

    fn given_again(&self, name: &str, claims: &[(&str, &Allocation)]) -> Option<Spot> {
        let allocations = claims.iter().map(|(_, allocation)| (*allocation).clone()).collect();
        self.ready_node(name)?.could_give(claims).then(|| self.with_settings(name, allocations))
    }
}
