//! How long the planner takes. Each timing includes making the query, so no cache is warm.

use std::fmt;
use std::hint::black_box;
use std::time::{Duration, Instant};

use gpu_dra_planner::{Gpu, Parent, Planner, Policy, Request, Selector, SliceSize, Unfit};
use nvml_sim::models::{A100_PCIE_80GB as A100, Model, RTX_PRO_6000};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use crate::fixtures::{
    ReferenceGpu, child, mig_gpus, parent, plain_gpus, slice, slice_with, whole,
};
use crate::packing::{GPUS_PER_NODE, busy_gpus};

const ONE_CLAIM_TARGET: Duration = Duration::from_micros(200);
const ONE_NODE_TARGET: Duration = Duration::from_millis(5);
const CASES: u64 = 300;
/// A virtual machine can run at half of its speed for seconds on end, so all work is timed in several rounds.
const ROUNDS: usize = 5;

/// Times over the cases of one kind of work. A case counts with the fastest of a few runs.
#[derive(Clone, Debug)]
pub struct Row {
    pub work: &'static str,
    pub median: Duration,
    pub worst: Duration,
    pub target: Option<Duration>,
    pub cases: usize,
    pub fitted: usize,
    /// Cases that were refused at the limit on search effort.
    pub undecided: usize,
}

impl Row {
    pub fn met(&self) -> bool {
        self.undecided == 0 && self.target.is_none_or(|target| self.worst <= target)
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { work, median, worst, cases, fitted, undecided, .. } = self;
        write!(
            f,
            "{work}: median {median:.0?}, worst {worst:.0?} ({fitted} of {cases} fit, {undecided} undecided)"
        )
    }
}

/// A pod and the node to try it on.
pub struct Case {
    pub gpus: Vec<Gpu>,
    pub requests: Vec<Request>,
}

/// Each kind of work as its fastest round had it.
pub fn rows() -> Vec<Row> {
    let faster = |(old, new)| std::cmp::min_by_key(old, new, |row: &Row| row.worst);
    (1..ROUNDS).fold(round(), |rows, _| rows.into_iter().zip(round()).map(faster).collect())
}

fn round() -> Vec<Row> {
    let slices: Vec<_> = A100.profiles.iter().map(|profile| vec![slice(profile.name)]).collect();
    let by_name = Selector::ProductName("a100".into());
    let selected = [vec![slice_with(SliceSize::Memory(8 << 30), Some(by_name.clone()), None)]];
    let wholes = [vec![whole(1, None)], vec![whole(1, Some(by_name))]];
    let three = [vec![slice("1g.10gb"), slice("2g.20gb"), slice("3g.40gb")]];
    let busy = busy_gpus(8000);
    let equal = |count| Case { gpus: mig_gpus(8, A100), requests: vec![slice("1g.10gb"); count] };
    let seeded = |case: fn(&mut StdRng) -> Case| {
        (0..CASES).map(move |seed| case(&mut StdRng::seed_from_u64(seed)))
    };
    let target = Some(ONE_CLAIM_TARGET);
    vec![
        over_cluster("one slice over 8,000 empty GPUs", target, &slices, &mig_gpus(8000, A100)),
        over_cluster("one slice over 8,000 busy GPUs", target, &slices, &busy),
        over_cluster(
            "one slice by size and selector over 8,000 busy GPUs",
            target,
            &selected,
            &busy,
        ),
        over_cluster("one whole GPU over 8,000 GPUs", target, &wholes, &plain_gpus(8000, A100)),
        over_cluster("three slices over 8,000 busy GPUs", None, &three, &busy),
        on_one_node("56 and 57 equal claims on 8 GPUs", [equal(56), equal(57)].into_iter()),
        on_one_node(
            "mixed claims at the capacity of 8 partly used GPUs",
            seeded(|rng| tight(A100, 8, rng)),
        ),
        on_one_node("the same on 16 GPUs, up to 56 claims", seeded(|rng| tight(A100, 16, rng))),
        on_one_node(
            "the same on 8 GPUs of 12 slices and 11 profiles",
            seeded(|rng| tight(RTX_PRO_6000, 8, rng)),
        ),
        on_one_node(
            "the same on 8 GPUs, each claim with its own selector",
            seeded(|rng| choosy(rng, true)),
        ),
        on_one_node(
            "parents, their children and other slices on 8 GPUs",
            seeded(|rng| families(rng, true)),
        ),
    ]
}

fn over_cluster(
    work: &'static str,
    target: Option<Duration>,
    pods: &[Vec<Request>],
    gpus: &[Gpu],
) -> Row {
    let planner = Planner::new(Policy::Pack);
    let runs = pods.iter().map(|pod| {
        fastest(50, || {
            let best = planner.query(pod)?.best(gpus.chunks(GPUS_PER_NODE).enumerate());
            black_box(best).map(drop).ok_or(Unfit::NotTogether)
        })
    });
    summarize(work, target, runs.collect())
}

fn on_one_node(work: &'static str, cases: impl Iterator<Item = Case>) -> Row {
    let planner = Planner::new(Policy::Pack);
    let runs = cases.map(|case| {
        fastest(3, || black_box(planner.query(&case.requests)?.place(&case.gpus)).map(drop))
    });
    summarize(work, Some(ONE_NODE_TARGET), runs.collect())
}

type Run = (Duration, Result<(), Unfit>);

fn fastest(runs: usize, work: impl Fn() -> Result<(), Unfit>) -> Run {
    let run = |_| {
        let start = Instant::now();
        let outcome = work();
        (start.elapsed(), outcome)
    };
    (0..runs).map(run).min_by_key(|(time, _)| *time).expect("there is at least one run")
}

fn summarize(work: &'static str, target: Option<Duration>, mut runs: Vec<Run>) -> Row {
    runs.sort_by_key(|(time, _)| *time);
    Row {
        work,
        median: runs[runs.len() / 2].0,
        worst: runs[runs.len() - 1].0,
        target,
        cases: runs.len(),
        fitted: runs.iter().filter(|(_, outcome)| outcome.is_ok()).count(),
        undecided: runs
            .iter()
            .filter(|(_, outcome)| matches!(outcome, Err(Unfit::LimitExceeded { .. })))
            .count(),
    }
}

/// Fills GPUs to the brim, leaves some instances on them, and returns the others with the GPU they came from.
fn take_apart(
    model: &'static Model,
    count: usize,
    rng: &mut StdRng,
) -> (Vec<Gpu>, Vec<(usize, &'static str)>) {
    let (mut gpus, mut loose) = (mig_gpus(count, model), Vec::new());
    let staying = rng.random_range(0.0..0.4);
    for (index, gpu) in gpus.iter_mut().enumerate() {
        for (profile, placement) in ReferenceGpu::full(model, rng).instances {
            if rng.random_bool(staying) || loose.len() == 56 {
                gpu.occupy(profile.name, placement);
            } else {
                loose.push((index, profile.name));
            }
        }
    }
    loose.shuffle(rng);
    (gpus, loose)
}

/// Gives a few claims another profile, after which they may or may not fit.
fn disturb(loose: &mut [(usize, &'static str)], model: &Model, rng: &mut StdRng) {
    for (_, name) in loose.iter_mut().take(rng.random_range(0..3)) {
        let size = model.profile(name).map_or(0, |profile| profile.size);
        let similar: Vec<_> =
            model.profiles.iter().filter(|profile| profile.size <= 2 * size).collect();
        *name = similar.choose(rng).map_or(name, |profile| profile.name);
    }
}

fn tight(model: &'static Model, count: usize, rng: &mut StdRng) -> Case {
    let (gpus, mut loose) = take_apart(model, count, rng);
    disturb(&mut loose, model, rng);
    Case { gpus, requests: loose.into_iter().map(|(_, profile)| slice(profile)).collect() }
}

/// Claims that fill partly used GPUs to the brim, and so are known to fit.
pub fn exact_fill(model: &'static Model, count: usize, rng: &mut StdRng) -> Case {
    let (gpus, loose) = take_apart(model, count, rng);
    Case { gpus, requests: loose.into_iter().map(|(_, profile)| slice(profile)).collect() }
}

/// Each claim accepts only some of the GPUs. Known to fit unless disturbed.
pub fn choosy(rng: &mut StdRng, disturbed: bool) -> Case {
    let (gpus, mut loose) = take_apart(A100, 8, rng);
    if disturbed {
        disturb(&mut loose, A100, rng);
    }
    let request = |(home, profile): (usize, &str)| {
        let accepted = (0..8)
            .filter(|&index| index == home as i64 || rng.random_bool(0.3))
            .map(Selector::Index);
        slice_with(
            SliceSize::Profile(profile.into()),
            Some(Selector::Any(accepted.collect())),
            None,
        )
    };
    Case { gpus, requests: loose.into_iter().map(request).collect() }
}

/// Idle GPUs go to parents of one or two GPUs, or to no parent. Known to fit unless disturbed.
pub fn families(rng: &mut StdRng, disturbed: bool) -> Case {
    let (mut requests, mut parent_of, mut loose) = (Vec::new(), Vec::new(), Vec::new());
    while parent_of.len() < 8 {
        let count = rng.random_range(1..=2).min(8 - parent_of.len());
        let has_parent = rng.random_bool(0.7);
        parent_of.extend(vec![has_parent.then_some(requests.len()); count]);
        requests.extend(has_parent.then(|| parent(count as u32)));
    }
    for gpu in 0..8 {
        loose.extend(
            ReferenceGpu::full(A100, rng)
                .instances
                .into_iter()
                .map(|(profile, _)| (gpu, profile.name)),
        );
    }
    loose.shuffle(rng);
    if disturbed {
        disturb(&mut loose, A100, rng);
    }
    requests.extend(loose.into_iter().map(|(gpu, profile)| match parent_of[gpu] {
        Some(request) => child(profile, Parent::Request(request)),
        None => slice(profile),
    }));
    Case { gpus: mig_gpus(8, A100), requests }
}
