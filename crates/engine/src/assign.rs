//! Chooses a node and devices for a workload. It changes nothing.

mod admin;
mod alternatives;
mod negotiation;
mod plain;
mod preference;
mod room;
mod supposition;
mod switching;
mod trials;

use std::borrow::Cow;
use std::cell::{Cell, OnceCell, RefCell, RefMut};

use gpu_dra_crds::{Allocation, Instance};
use gpu_dra_model::gpu::allocation_of;
use gpu_dra_model::{
    Cause, Heir, HostNeeds, Key, PodInfo, Reservation, SchedulingContext, Shortfall, WorkloadId,
};
use gpu_dra_planner::{Gpu, Parent, Plan, Query, Request, Want};

use crate::queue::{QueuedWorkload, Rank};
use crate::settings::Mode;
use crate::snapshot::matcher::{EFFORT, Grant, SelectorError};
use crate::snapshot::{Assignment, GpuNode, Overlay};
use crate::view::View;
use crate::workload::{SelectedRequest, Workload};
pub use alternatives::{Taints, among, planner_requests};
pub use negotiation::Choice;
pub use supposition::Supposition;
pub use switching::{SWITCH_TIME, SwitchPlan};
pub use trials::{
    LACKS_ONLY_DEVICES, needs_schedulers_judgement, scheduler_has_a_node, scheduler_may_object,
};

/// Up to this many nodes are all compared for each workload.
pub const SMALL_CLUSTER: usize = 100;

pub struct Search<'a> {
    pub view: View<'a>,
    pub id: &'a WorkloadId,
    pub workload: &'a Workload,
    /// `None` for a claim that is only asked about.
    pub queued: Option<&'a QueuedWorkload>,
    pub pod: Option<(&'a Key, &'a PodInfo)>,
    pub context: Option<&'a SchedulingContext>,
    /// What is taken to have happened before.
    pub supposed: &'a Supposition,
    /// The search is for the pod that will replace `pod`, and so is not bound.
    pub is_for_replacement: bool,
    /// Only the GPUs of this NVLink group count.
    pub nvlink_group: Option<u32>,
    /// The nodes on which something is supposed to be placed do not count.
    pub keeps_apart: bool,
    /// What is left for selectors and their alternatives.
    pub effort: Cell<u64>,
    /// Whether a node counts on which the scheduler would first have to preempt pods.
    counts_on_preemption: Cell<bool>,
    /// One for all nodes, so that they share the planner's limit on effort.
    query: RefCell<Option<Query<'a>>>,
    selector_error: OnceCell<Option<(&'a SelectedRequest, SelectorError)>>,
}

/// The planner's plan for one node.
pub struct Fit {
    plan: Plan,
    /// What the selection's grants are for. They follow those of the workload's other requests.
    picks: Vec<Pick>,
    /// The devices of the plain requests, where the node's settings keep those from the plan.
    plain: Vec<Allocation>,
}

impl Fit {
    fn new(plan: Plan, picks: Vec<Pick>) -> Self {
        Self { plan, picks, plain: Vec::new() }
    }
}

/// Indexes of a request of the selection and of its alternative, and the size of the device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Pick {
    request: usize,
    alternative: usize,
    size: (bool, u32),
}

impl<'a> View<'a> {
    pub fn workload(self, id: &WorkloadId) -> Option<Workload> {
        Workload::of(id, self.cache, self.snapshot, self.settings.mode)
    }

    pub fn search(self, id: &'a WorkloadId, workload: &'a Workload) -> Search<'a> {
        let pod = self.cache.pod_of(id);
        Search {
            view: self,
            id,
            workload,
            queued: self.queue.get(id),
            pod,
            // The scheduler does not negotiate while an Immediate claim lacks its devices.
            context: (pod.filter(|_| !workload.has_immediate_claim()))
                .and_then(|(key, pod)| self.cache.context_of(key, pod)),
            supposed: &supposition::NOTHING,
            is_for_replacement: false,
            nvlink_group: None,
            keeps_apart: false,
            effort: Cell::new(EFFORT),
            counts_on_preemption: Cell::new(false),
            query: RefCell::default(),
            selector_error: OnceCell::new(),
        }
    }
}

impl<'a> Search<'a> {
    /// The best of all nodes. A large cluster is searched in full only if its shortlist will not do.
    pub fn anywhere(&self) -> Option<Assignment> {
        let snapshot = self.view.snapshot;
        if let Some(pinned) = self.workload.pinned.as_deref() {
            return self.best([pinned]);
        }
        let is_open = |node: &str| {
            self.ready_node(node).is_some()
                && self.may_use(node)
                && self.reserved_on(node).next().is_none()
                && self.pod.is_none_or(|(_, pod)| !snapshot.hosts.discourages(node, pod))
        };
        // An earlier alternative on any node beats a later one on the shortlist.
        let has_no_choice =
            self.workload.selection.requests.iter().all(|it| it.alternatives.len() == 1);
        (has_no_choice && snapshot.node_count() > SMALL_CLUSTER)
            .then(|| self.best(snapshot.index.shortlist(is_open)))
            .flatten()
            .or_else(|| self.steer(self.all_nodes()))
    }

    /// The best of these nodes, where those tainted `PreferNoSchedule` are the last resort.
    pub fn steer<'n>(&self, nodes: impl Iterator<Item = &'n str>) -> Option<Assignment> {
        let hosts = &self.view.snapshot.hosts;
        let (discouraged, welcoming): (Vec<_>, Vec<_>) =
            nodes.partition(|node| self.pod.is_some_and(|(_, pod)| hosts.discourages(node, pod)));
        self.best(welcoming).or_else(|| self.best(discouraged))
    }

    pub fn best<'n>(&self, nodes: impl IntoIterator<Item = &'n str>) -> Option<Assignment> {
        let open = nodes.into_iter().filter_map(|node| self.open_gpus(node));
        let (with_settings, open): (Vec<_>, Vec<_>) =
            open.partition(|(node, _)| self.settings_apply(node));
        // A replica or a slice costs the cluster less than what the same request takes elsewhere.
        if let Some(assignment) = self.best_by_settings(&with_settings) {
            return Some(assignment);
        }
        let open = open.iter().map(|(node, gpus)| (*node, gpus.as_ref()));
        let ((node, gpus), fit) = if self.workload.selection.requests.is_empty() {
            let (best, plan) = self.query()?.best(open.map(|it| (it, it.1)))?;
            (best, Fit::new(plan, Vec::new()))
        } else {
            self.best_for_selection(open)?
        };
        self.assignment(node, gpus, &fit)
    }

    pub fn fits_on<'n>(&self, nodes: impl IntoIterator<Item = &'n str>) -> bool {
        let mut open = nodes.into_iter().filter_map(|node| self.open_gpus(node));
        open.any(|(node, gpus)| self.place(node, &gpus).is_some())
    }

    /// Where the workload goes if these are the node's GPUs.
    pub fn place(&self, node: &GpuNode, gpus: &[Gpu]) -> Option<Fit> {
        if self.rules_out(gpus) {
            None
        } else if self.settings_apply(node) {
            self.place_by_settings(node, gpus).map(|(_, fit)| fit)
        } else if self.workload.selection.requests.is_empty() {
            Some(Fit::new(self.query()?.place(gpus).ok()?, Vec::new()))
        } else {
            self.place_selection(node, gpus, Taints::Respected)
        }
    }

    /// Most nodes of a busy cluster are full, and need no search.
    fn rules_out(&self, gpus: &[Gpu]) -> bool {
        let Workload { requests, selection, .. } = self.workload;
        let takes_one = |it: &SelectedRequest| it.alternatives.iter().all(|it| it.count != Some(0));
        gpus.iter().all(Gpu::is_full)
            && (requests.iter().any(|it| !it.is_empty())
                || selection.requests.iter().any(takes_one))
    }

    /// The same for a node as it is, unless this search could see more room on it.
    fn is_ruled_out(&self, node: &GpuNode) -> bool {
        self.rules_out(&node.gpus)
            && !self.supposed.touches(&node.name)
            && !self.workload.divides_slices()
    }

    /// The node's GPUs as they are for this workload, after the overlay's changes.
    pub fn gpus<'n>(&self, node: &'n GpuNode, overlay: &Overlay) -> Cow<'n, [Gpu]> {
        let can_use: &dyn Fn(&Instance) -> bool = &|it| self.workload.can_use(it);
        let mut gpus = overlay.gpus(node, self.workload.divides_slices().then_some(can_use));
        if self.view.settings.mode == Mode::Scheduler {
            node.hide_what_is_not_published(&mut gpus);
        }
        gpus
    }

    /// For a search that answers several questions, each with the effort of a whole search.
    pub fn renew_effort(&self) {
        self.effort.set(EFFORT);
    }

    pub fn fits_after(&self, node: &GpuNode, overlay: &Overlay) -> bool {
        self.place(node, &self.gpus(node, overlay)).is_some()
    }

    /// The devices of a plan, as the ledger writes them.
    fn assignment(&self, node: &GpuNode, gpus: &[Gpu], fit: &Fit) -> Option<Assignment> {
        let mut grants = fit.plan.grants.iter().map(|grant| allocation_of(gpus, grant));
        let requests = self.workload.requests.as_deref().ok()?;
        let requests = requests[..requests.len() - fit.plain.len()].iter();
        let with_parent =
            |(request, it)| Allocation { parent_claim: self.parent_of(request), ..it };
        let mut allocations: Vec<_> = requests.zip(&mut grants).map(with_parent).collect();
        allocations.extend_from_slice(&fit.plain);
        for part in &self.workload.parts {
            allocations.push(self.workload.place_part(part, node, &allocations)?);
        }
        allocations.resize_with(self.workload.claims.len(), Allocation::default);
        let mut served = self.admin_access(node)?;
        let mut picked = Vec::from_iter(fit.picks.iter().zip(grants));
        picked.sort_by_key(|(_, more)| more.gpus().is_empty());
        for (pick, more) in picked {
            let request = &self.workload.selection.requests[pick.request];
            let name = &request.alternatives[pick.alternative].name;
            served[request.claim].requests.extend(more.gpu_uuids().map(|_| name.clone()));
            alternatives::join(&mut allocations[request.claim], more);
        }
        Some(Assignment { served, ..self.with_settings(&node.name, allocations) })
    }

    fn with_settings(&self, node: &str, allocations: Vec<Allocation>) -> Assignment {
        let devices = self.workload.claims.iter().zip(allocations).map(|(claim, allocation)| {
            let sharing = if claim.plain.is_some() { &allocation.sharing } else { &claim.sharing };
            let (sharing, uninitialized) = (sharing.clone(), claim.uninitialized);
            (claim.entries.join(","), Allocation { sharing, uninitialized, ..allocation })
        });
        Assignment { node: node.into(), devices: devices.collect(), served: Vec::new() }
    }

    /// For each claim, what the adapter makes of its devices. It is empty if handles will do.
    pub fn grants(&self, assignment: &Assignment) -> Result<Vec<Grant>, Cause> {
        let View { snapshot, cache, .. } = self.view;
        let Some(matcher) = snapshot.matcher.as_ref().filter(|_| snapshot.is_sole_allocator) else {
            return Ok(Vec::new());
        };
        let claims = self.workload.claims.iter().filter_map(|it| cache.claims.get(&it.uid));
        let grant = |((claim, (entry, devices)), served): ((_, &(String, _)), _)| {
            matcher
                .grant(claim, &assignment.node, devices, served)
                .map_err(|it| it.about_claim(entry))
        };
        claims.zip(&assignment.devices).zip(&assignment.served).map(grant).collect()
    }

    fn parent_of(&self, request: &Request) -> Option<String> {
        let Want::Slice { parent: Some(parent), .. } = &request.want else { return None };
        match parent {
            Parent::Request(index) => Some(self.workload.claims[*index].uid.clone()),
            Parent::Allocated(uid) => Some(uid.clone()),
        }
    }

    fn query(&self) -> Option<RefMut<'_, Query<'a>>> {
        let mut query = self.query.borrow_mut();
        if query.is_none() {
            *query = self.view.planner.query(self.workload.requests.as_ref().ok()?).ok();
        }
        RefMut::filter_map(query, Option::as_mut).ok()
    }

    /// The node and its GPUs as this workload may use them, if it may use the node and that is not full.
    fn open_gpus(&self, name: &str) -> Option<(&'a GpuNode, Cow<'a, [Gpu]>)> {
        let Workload { requests, selection, pinned, .. } = self.workload;
        let node =
            self.ready_node(name).filter(|it| !self.is_ruled_out(it) && self.may_use(name))?;
        // We pass over a node on which a selector fails, where the scheduler would give up.
        let stops_scheduler =
            self.view.settings.mode == Mode::Scheduler && self.selector_error().is_some();
        if requests.is_err() || selection.unserved.is_some() || stops_scheduler {
            return None;
        }
        self.workload.check_parts_on(node).ok()?;
        if self.unwatchable(node).is_some() {
            return None;
        }
        // A pod that holds devices already may be what the reservation's owner is waiting for.
        let has_to_yield = self.bound_to().is_none() && pinned.is_none();
        let reserved = self.reserved_on(name).filter(|_| has_to_yield).flat_map(|it| &it.devices);
        let overlay = self.view.snapshot.overlay().remove(self.supposed.freed_on(name));
        let mut gpus =
            self.gpus(node, &overlay.assume(reserved.chain(self.supposed.placed_on(name))));
        if self.nvlink_group.is_some() {
            let others =
                gpus.to_mut().iter_mut().filter(|it| it.facts().nvlink_group != self.nvlink_group);
            others.for_each(|gpu| gpu.withdraw(""));
        }
        Some((node, gpus))
    }

    /// What is kept on the node for those who rank ahead, and the room that is made for others.
    pub fn reserved_on(&self, node: &str) -> impl Iterator<Item = &'a Reservation> + use<'a> {
        let rank = self.queued.map(|queued| queued.rank);
        let pod = self.pod.filter(|_| !self.is_for_replacement);
        let (view, id) = (self.view, self.id);
        let borrows_from_us = move |it: &Reservation| {
            view.is_below_guarantee(id) && !view.is_below_guarantee(&it.workload)
        };
        let binds = move |(other, it): &(Rank, &Reservation)| match &it.heir {
            Some(heir) => pod.and_then(|(key, pod)| Heir::of(key, pod)).as_ref() != Some(heir),
            None => rank.is_none_or(|own| {
                !own.is_together_with(*other)
                    && (it.plan.is_some() || *other < own && !borrows_from_us(it))
            }),
        };
        self.view.reservations(node).filter(binds).map(|(_, it)| it)
    }

    /// Whether the pod could get to this node now, GPUs aside.
    fn may_use(&self, name: &str) -> bool {
        // A bound pod has nowhere else to go.
        self.is_allowed_on(name)
            && !self.must_avoid(name)
            && (self.bound_to().is_some()
                || self.nominated() == Some(name)
                || !self.is_backed_off(name)
                    && (self.shortfall(name).is_none() || self.can_preempt_on(name)))
    }

    /// Whether the workload could ever run on this node, as it is labelled and tainted now.
    pub fn is_allowed_on(&self, node: &str) -> bool {
        let Self { view, workload, pod, .. } = self;
        workload.pinned.as_ref().is_none_or(|pinned| pinned == node)
            && self.plain_refusal(node).is_none()
            && match self.bound_to() {
                Some(bound) => bound == node,
                None => {
                    view.snapshot.hosts.allows(node, pod.map(|(_, pod)| pod), &workload.selectors)
                }
            }
    }

    /// What the pod lacks on the node, GPUs aside.
    pub fn shortfall(&self, node: &str) -> Option<Shortfall<'a>> {
        if self.supposed.touches(node) {
            return self.shortfall_after(node, self.supposed.needs_on(node), [].into_iter());
        }
        self.view.snapshot.hosts.shortfall(node, self.pod?, |it| self.may_lack(node, it))
    }

    /// The same once pods with these needs have come, and these have ended.
    pub fn shortfall_after<'o>(
        &self,
        node: &str,
        come: Option<&HostNeeds>,
        gone: impl Iterator<Item = &'o Key>,
    ) -> Option<Shortfall<'a>>
    where
        'a: 'o,
    {
        let gone = gone.chain(&self.supposed.gone);
        self.view
            .snapshot
            .hosts
            .shortfall_after(node, self.pod?, come, gone, |it| self.may_lack(node, it))
    }

    /// The same if the node were empty.
    pub fn lasting_shortfall(&self, node: &str) -> Option<Shortfall<'a>> {
        self.view.snapshot.hosts.lasting_shortfall(node, self.pod?.1, |it| self.may_lack(node, it))
    }

    fn may_lack(&self, node: &str, resource: &str) -> bool {
        let mut requests = self.workload.selection.requests.iter();
        // If the scheduler offers a node that lacks a resource, it is set to ignore that resource.
        self.context.is_some_and(|context| context.lists(node))
            || self.view.cache.class_serving(resource).is_some()
            || requests.any(|it| it.is_plain && it.name == resource)
// Its upper bound follows the node's GPUs, and those have the last word.
|| self.pod.is_some_and(|(_, pod)| pod.plain.iter().any(|it| it.resource == resource))
    }

    pub fn is_backed_off(&self, node: &str) -> bool {
        let until = self.queued.and_then(|queued| queued.node_backoff.get(node));
        until.is_some_and(|until| *until > self.view.now)
    }

    /// Whether both ask for the same GPUs and are allowed on the same nodes.
    pub fn is_like(&self, other: &Search<'a>) -> bool {
        let (ours, theirs) = (self.workload, other.workload);
        // A bound pod may have devices waiting for it, parts depend on their slices, and a message
        // may name another driver's claim.
        let is_simple = |search: &Search| {
            let mut claims =
                search.pod.iter().flat_map(|(key, pod)| self.view.cache.claims_of(key, pod));
            search.bound_to().is_none()
                && (search.workload.selectors.is_empty()
                    || claims.all(|it| it.is_unallocated() || it.is_ours()))
                && search.workload.parts.is_empty()
                && !search.workload.divides_slices()
        };
        // A message may name an older replica, which is nobody else's business.
        let traits = |(key, pod): (&'a Key, &'a PodInfo)| {
            (
                &pod.node_constraints,
                &pod.needs,
                pod.revision.as_ref().map(|it| (&key.namespace, it)),
            )
        };
        (&ours.requests, &ours.selection, &ours.selectors, &ours.pinned)
            == (&theirs.requests, &theirs.selection, &theirs.selectors, &theirs.pinned)
            && self.pod.map(traits) == other.pod.map(traits)
            && is_simple(self)
            && is_simple(other)
    }

    /// The claims on the node that are not the pod's own.
    pub fn others_on<'n>(&self, node: &'n GpuNode) -> impl Iterator<Item = &'n str> {
        let own = self.pod.iter().flat_map(|(key, pod)| self.view.cache.claims_of(key, pod));
        let own: Vec<_> = own.map(|claim| claim.uid.as_str()).collect();
        node.claims().filter(move |uid| !own.contains(uid))
    }

    pub fn bound_to(&self) -> Option<&'a str> {
        self.pod?.1.node.as_deref().filter(|_| !self.is_for_replacement)
    }

    pub fn all_nodes(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.view.snapshot.reported().map(|(name, _)| name)
    }

    pub fn ready_node(&self, name: &str) -> Option<&'a GpuNode> {
        self.view.snapshot.ready_node(name)
    }
}
