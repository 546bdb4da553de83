//! The cheapest pods to evict for one workload: the lowest that will do, then the fewest, then the
//! youngest.
//!
//! One device has only a few positions, and the pods that lie on each are tried as a set. For several
//! devices a set is whittled down, and smaller ones are then tried for as long as the effort lasts.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use gpu_dra_crds::{Allocation, Placement};
use gpu_dra_model::gpu::position;
use gpu_dra_model::{HostNeeds, Key};

use super::grounds::{Aim, Grounds, Level, Pod};
use crate::assign::{SMALL_CLUSTER, Search};
use crate::snapshot::{Assignment, GpuNode};

/// How many sets are tried in one search, beyond those of positions and of whittling.
const SETS_TO_TRY: usize = 2000;

/// Its highest level, how many pods it has, and when the oldest was created.
type Cost = (Option<Level>, usize, Reverse<i64>);

/// What is evicted as one: a pod or a gang.
#[derive(Clone)]
pub struct Candidate<'a> {
    pub pods: Vec<Pod<'a>>,
    pub level: Level,
}

pub struct Found<'a, T> {
    pub victims: Vec<Candidate<'a>>,
    pub assignment: Assignment,
    pub outcome: T,
}

/// Has the last word on a set of victims and the place that they free.
pub type Accept<'f, 'a, T> = &'f dyn Fn(&[Candidate<'a>], &Assignment) -> Option<T>;

/// Who holds what on one node.
pub struct Tenants<'r, 's, 'a> {
    search: &'r Search<'s>,
    node: &'s GpuNode,
    candidates: Vec<Candidate<'a>>,
    /// The claims that can end, each with the candidates that must go for that.
    claims: BTreeMap<&'s str, BTreeSet<usize>>,
    leaving: Vec<&'a Key>,
    coming: HostNeeds,
    lacks_only_gpus: bool,
}

impl<'a> Grounds<'a> {
    /// In a large cluster it ends once a hundred nodes have been found that would do.
    pub fn cheapest<T>(&self, search: &Search, accept: Accept<'_, 'a, T>) -> Option<Found<'a, T>> {
        let hosts = &self.view.snapshot.hosts;
        let goes_by_priority = self.aim == Aim::Preempt { reclaims: false };
        let cache = self.view.cache;
        let emptying = BTreeSet::from_iter(
            cache.ending.iter().filter_map(|it| cache.pod(it)?.node.as_deref()),
        );
        // No set of victims on the node has a lower level.
        let floor = |node| {
            hosts
                .lowest_priority(node)
                .filter(|_| goes_by_priority && !emptying.contains(node))
                .map(Level::Priority)
        };
        let mut nodes = Vec::from_iter(search.all_nodes().map(|it| (floor(it), it)));
        nodes.sort();

        let (mut best, mut hopeful, effort) = (None::<Found<T>>, 0, Cell::new(SETS_TO_TRY));
        for (floor, name) in nodes {
            let bound = best.as_ref().map(|it| cost(&it.victims));
            let ceiling = bound
                .map_or(Some(Level::Priority(self.claimant.1.priority.saturating_sub(1))), |it| {
                    it.0
                });
            if bound.is_some_and(|it| it.1 == 0 || hopeful >= SMALL_CLUSTER) || floor > ceiling {
                break;
            }
            let Some(node) = search.reachable(name) else { continue };
            let tenants = self.tenants(search, node, true);
            let everyone = Vec::from_iter(0..tenants.candidates.len());
            let Some(at_most) = tenants.fit(&everyone) else { continue };
            hopeful += 1;
            let attempt = |set: &[usize]| {
                let victims = tenants.pick(set);
                let sets = Vec::from_iter(victims.iter().map(|it| &it.pods[..]));
                let assignment = self.allow(&sets).then(|| tenants.fit(set))??;
                Some(Found { outcome: accept(&victims, &assignment)?, victims, assignment })
            };
            best = tenants.cheaper_than(bound, &at_most, &effort, &attempt).or(best);
        }
        best
    }

    /// Without `evicts`, nobody is a candidate, and only those who leave anyway make room.
    pub fn tenants<'r, 's>(
        &self,
        search: &'r Search<'s>,
        node: &'s GpuNode,
        evicts: bool,
    ) -> Tenants<'r, 's, 'a> {
        let (view, coming) = (self.view, search.needs_coming_to(&node.name));
        let mut tenants = Tenants {
            search,
            node,
            candidates: Vec::new(),
            claims: BTreeMap::new(),
            leaving: Vec::new(),
            lacks_only_gpus: search.bound_to().is_some()
                || search.shortfall_after(&node.name, Some(&coming), [].into_iter()).is_none(),
            coming,
        };
        let mut known = BTreeMap::new();
        // What an agent still keeps of a deleted claim goes in a moment, unless a process holds on to it.
        let stuck_since = search.queued.and_then(|it| it.stuck_since).unwrap_or(view.now);
        let is_patient = !evicts || view.now < stuck_since + view.settings.starvation_after;
        'claims: for uid in BTreeSet::from_iter(search.others_on(node)) {
            let claim = view.cache.claims.get(uid).filter(|_| node.holdings.contains_key(uid));
            if claim.map_or(!is_patient, |it| it.immediate) {
                continue;
            }
            let mut needed = BTreeSet::new();
            for key in claim.into_iter().flat_map(|it| view.cache.users(it)) {
                let Some(pod) = view.cache.pod(key).filter(|_| !search.supposed.gone.contains(key))
                else {
                    continue;
                };
                if view.is_leaving(pod) {
                    tenants.leaving.push(key);
                    continue;
                }
                if !known.contains_key(key) {
                    let Some(level) = evicts.then(|| self.level_of((key, pod))).flatten() else {
                        continue 'claims;
                    };
                    let pods = self.with_its_gang((key, pod));
                    known.extend(pods.iter().map(|(key, _)| (*key, tenants.candidates.len())));
                    tenants.candidates.push(Candidate { pods, level });
                }
                needed.extend(known.get(key));
            }
            tenants.claims.insert(uid, needed);
        }
        tenants
    }
}

fn cost<'c>(set: impl IntoIterator<Item = &'c Candidate<'c>>) -> Cost {
    set.into_iter().fold((None, 0, Reverse(i64::MAX)), |(level, count, oldest), it| {
        let created = it.pods.iter().map(|(_, pod)| Reverse(pod.created));
        (level.max(Some(it.level)), count + it.pods.len(), created.fold(oldest, Ord::max))
    })
}

impl<'a> Tenants<'_, '_, 'a> {
    /// Where the workload goes without the candidates of these indexes.
    pub fn fit(&self, set: &[usize]) -> Option<Assignment> {
        let ends = |needed: &BTreeSet<usize>| needed.iter().all(|it| set.contains(it));
        let claims = self.claims.iter().filter(|(_, it)| ends(it)).map(|(uid, _)| *uid);
        let assignment = self.search.assignment_without(self.node, claims)?;
        let pods = set.iter().flat_map(|it| &self.candidates[*it].pods).map(|(key, _)| *key);
        let gone = pods.chain(self.leaving.iter().copied());
        let shortfall = || self.search.shortfall_after(&self.node.name, Some(&self.coming), gone);
        (self.lacks_only_gpus || shortfall().is_none()).then_some(assignment)
    }

    fn pick(&self, set: &[usize]) -> Vec<Candidate<'a>> {
        set.iter().map(|it| self.candidates[*it].clone()).collect()
    }

    fn cost(&self, set: &[usize]) -> Cost {
        cost(set.iter().map(|it| &self.candidates[*it]))
    }

    /// `at_most` is where the workload would go without any of the candidates.
    fn cheaper_than<T>(
        &self,
        bound: Option<Cost>,
        at_most: &Assignment,
        effort: &Cell<usize>,
        attempt: &dyn Fn(&[usize]) -> Option<T>,
    ) -> Option<T> {
        let is_cheaper = |set: &[usize]| bound.is_none_or(|it| self.cost(set) < it);
        if let Some(sets) = self.on_each_position(at_most) {
            let cheaper = Vec::from_iter(sets.iter().filter(|it| is_cheaper(it)));
            // More than the positions may be in the way: CPU, or a limit on a profile's instances.
            let is_about_positions = || sets.iter().any(|it| self.fit(it).is_some());
            let found = cheaper.iter().find_map(|it| attempt(it));
            if found.is_some() || cheaper.is_empty() || is_about_positions() {
                return found;
            }
        }
        let whittled = self.whittled();
        let found = is_cheaper(&whittled).then(|| attempt(&whittled)).flatten();
        let bound = if found.is_some() { Some(self.cost(&whittled)) } else { bound };
        self.smallest(self.cost(&whittled).0, bound, effort, attempt).or(found)
    }

    /// For a workload of one device: who lies on each of its positions, the cheapest first.
    fn on_each_position(&self, at_most: &Assignment) -> Option<Vec<Vec<usize>>> {
        let [(_, device)] = &at_most.devices[..] else { return None };
        let (None, [(_, slice)]) = (&device.replicas, &Vec::from_iter(device.device_ids())[..])
        else {
            return None;
        };
        let mut sets = BTreeSet::new();
        for gpu in self.node.reported_gpus() {
            let is_here = |it: &Allocation| it.gpu_uuids().any(|it| it == gpu.facts.uuid);
            let held = self.node.holdings.iter().filter(|(_, it)| is_here(&it.allocation));
            let held = Vec::from_iter(
                held.filter_map(|(uid, it)| Some((&it.allocation, self.claims.get(&**uid)?))),
            );
            let lying_on = |at: Option<Placement>| {
                let overlaps = |it: &Allocation| {
                    let slices = it
                        .slices()
                        .iter()
                        .cloned()
                        .chain(it.compute_instances().iter().map(|it| it.slice()));
                    let is_under = { slices }.any(|it| {
                        it.parent_uuid == gpu.facts.uuid
                            && at.is_none_or(|at| it.placement.overlaps(at))
                    });
                    is_under || it.gpus().iter().any(|it| it.uuid == gpu.facts.uuid)
                };
                let needed =
                    held.iter().filter(|(it, _)| overlaps(it)).flat_map(|(_, needed)| *needed);
                Vec::from_iter(BTreeSet::from_iter(needed.copied()))
            };
            sets.insert(lying_on(None));
            let (Some(slice), Some(geometry)) = (slice, &gpu.geometry) else { continue };
            let (bare, size) = (gpu.bare(), slice.placement.size);
            let positions = (0..geometry.slices()).map(|start| Placement { start, size });
            sets.extend(
                positions
                    .filter(|at| bare.can_host(&slice.profile, position(*at), None))
                    .map(|at| lying_on(Some(at))),
            );
        }
        let mut sets = Vec::from_iter(sets);
        sets.sort_by_cached_key(|it| self.cost(it));
        Some(sets)
    }

    /// Spares the dearest first, so the rest has the lowest level that will do.
    fn whittled(&self) -> Vec<usize> {
        let mut all = Vec::from_iter(0..self.candidates.len());
        all.sort_by_key(|it| Reverse(self.cost(&[*it])));
        all.iter().fold(all.clone(), |needed, spared| {
            let fewer = Vec::from_iter(needed.iter().copied().filter(|it| it != spared));
            if self.fit(&fewer).is_some() { fewer } else { needed }
        })
    }

    /// Tries the sets that reach at least `level` and cost less than `bound`, by their size.
    fn smallest<T>(
        &self,
        level: Option<Level>,
        mut bound: Option<Cost>,
        effort: &Cell<usize>,
        attempt: &dyn Fn(&[usize]) -> Option<T>,
    ) -> Option<T> {
        let (mut sets, mut best) = (vec![Vec::new()], None);
        while !sets.is_empty() && sets.len() * self.candidates.len() <= 8 * effort.get() {
            let grown = sets.iter().flat_map(|set: &Vec<usize>| {
                let later = set.last().map_or(0, |it| it + 1)..self.candidates.len();
                later.map(|it| [&set[..], &[it]].concat())
            });
            // A set of a lower level costs what the last one added makes of it.
            let least = |set: &[usize]| {
                let (own, count, oldest) = self.cost(set);
                (own.max(level), count, oldest)
            };
            sets = grown.filter(|it| bound.is_none_or(|bound| least(it) < bound)).collect();
            sets.sort_by_cached_key(|it| self.cost(it));
            for set in sets.iter().filter(|it| self.cost(it).0 >= level) {
                if effort.get() == 0 || bound.is_some_and(|it| self.cost(set) >= it) {
                    break;
                }
                effort.update(|it| it - 1);
                if let Some(found) = attempt(set) {
                    (best, bound) = (Some(found), Some(self.cost(set)));
                }
            }
        }
        best
    }
}
