//! Streams of slice requests through the planner and the baselines, on 8 nodes of 8 GPUs.
//!
//! Requests arrive at random and stay for a random time with a mean of 1. One that does not fit is turned away.

use std::collections::BTreeMap;
use std::fmt;

use gpu_dra_planner::{Gpu, Grant, Placement, Planner, Policy, Request};
use nvml_sim::models::{self, Model, Profile};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

pub use crate::baselines::fit_on_empty_gpus;
use crate::baselines::{AnyNodeFirstFit, FreeRepacking, LeastLoss};
use crate::fixtures::{mig_gpus, slice};

pub const GPUS_PER_NODE: usize = 8;
pub(crate) const GPUS: usize = 64;
/// The share of all compute slices that would be in use if nothing were turned away.
pub const LOAD: f64 = 0.85;
/// Requests before this time only fill the cluster.
const WARM_UP: f64 = 3.0;
const REQUESTS: usize = 20_000;
/// None of these was used to fit the planner's constants.
pub const SEEDS: std::ops::Range<u64> = 1000..1012;
pub const BURST_SLICES: usize = 303;

/// How often each profile of a model is asked for.
#[derive(Clone, Copy, Debug)]
pub struct Mix {
    pub name: &'static str,
    pub model: &'static Model,
    /// For the profiles without a suffix, smallest first.
    pub weights: &'static [u32],
}

pub const MIXES: [Mix; 10] = [
    Mix { name: "uniform", model: models::A100_PCIE_80GB, weights: &[1, 1, 1, 1, 1, 1] },
    Mix { name: "small-heavy", model: models::A100_PCIE_80GB, weights: &[45, 10, 20, 12, 8, 5] },
    Mix { name: "bimodal", model: models::A100_PCIE_80GB, weights: &[60, 0, 0, 0, 15, 25] },
    Mix { name: "small only", model: models::A100_PCIE_80GB, weights: &[4, 0, 2, 1, 0, 0] },
    Mix { name: "uniform", model: models::A30, weights: &[1, 1, 1] },
    Mix { name: "small-heavy", model: models::A30, weights: &[65, 25, 10] },
    Mix { name: "bimodal", model: models::A30, weights: &[70, 0, 30] },
    Mix { name: "uniform", model: models::RTX_PRO_6000, weights: &[1, 1, 1] },
    Mix { name: "small-heavy", model: models::RTX_PRO_6000, weights: &[55, 30, 15] },
    Mix { name: "bimodal", model: models::RTX_PRO_6000, weights: &[80, 0, 20] },
];

/// The percentage of requested compute slices that each policy turned away, on the same streams.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub mix: Mix,
    pub original: f64,
    pub least_loss: f64,
    pub planner: f64,
    pub repacking: f64,
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mix, original, least_loss, planner, repacking } = self;
        write!(f, "{mix}: planner {planner:.2}%, original {original:.2}%, ")?;
        write!(f, "least loss {least_loss:.2}%, free repacking {repacking:.2}%")
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} slices, {}",
            self.model.profiles.last().map_or(0, |whole| whole.size),
            self.name
        )
    }
}

/// Every mix, at full length.
pub fn rows() -> Vec<Row> {
    MIXES.into_iter().map(|mix| measure(mix, SEEDS, REQUESTS)).collect()
}

/// The mean over one stream for each seed.
pub fn measure(mix: Mix, seeds: std::ops::Range<u64>, requests: usize) -> Row {
    let profiles = &plain_profiles(mix.model);
    let mut row = Row { mix, original: 0.0, least_loss: 0.0, planner: 0.0, repacking: 0.0 };
    let streams = seeds.clone().count() as f64;
    for seed in seeds {
        let stream = &stream(mix, GPUS, seed, requests);
        row.original += turned_away(AnyNodeFirstFit::new(profiles), stream) / streams;
        row.least_loss += turned_away(LeastLoss::new(profiles), stream) / streams;
        row.planner += turned_away(Cluster::new(mix.model, GPUS), stream) / streams;
        row.repacking += turned_away(FreeRepacking::new(profiles), stream) / streams;
    }
    row
}

/// How many of 256 GPUs get a slice when 200 pods ask for 1g, 2g and 3g in the ratio 4:2:1, in a seeded order.
/// 44 would be enough.
pub fn gpus_touched_by_burst(seed: u64) -> usize {
    let mut pods = [vec![0; 120], vec![2; 57], vec![3; 23]].concat();
    pods.shuffle(&mut StdRng::seed_from_u64(seed));
    let mut cluster = Cluster::new(models::A100_PCIE_80GB, 256);
    for profile in pods {
        cluster.admit(profile).expect("the cluster is mostly empty");
    }
    cluster.running.iter().filter(|instances| !instances.is_empty()).count()
}

/// GPUs in the states that the small-heavy mix leaves behind.
pub(crate) fn busy_gpus(count: usize) -> Vec<Gpu> {
    let mix = MIXES[1];
    let stream = stream(mix, GPUS, 0, 1000 + 3 * count);
    let (mut cluster, mut running) = (Cluster::new(mix.model, GPUS), BTreeMap::new());
    let mut gpus = Vec::new();
    for (number, arrival) in stream.iter().enumerate() {
        serve(&mut cluster, &mut running, number, arrival);
        if number >= 1000 && number % (3 * GPUS) == 0 {
            gpus.extend_from_slice(&cluster.gpus);
        }
    }
    gpus.truncate(count);
    gpus
}

pub fn plain_profiles(model: &'static Model) -> Vec<&'static Profile> {
    let mut plain: Vec<_> =
        model.profiles.iter().filter(|profile| profile.name.ends_with("gb")).collect();
    plain.sort_by_key(|profile| (profile.slices(), profile.size));
    plain
}

pub(crate) trait Placer {
    type Assignment;
    fn admit(&mut self, profile: usize) -> Option<Self::Assignment>;
    fn release(&mut self, assignment: Self::Assignment);
}

pub struct Arrival {
    pub time: f64,
    pub leaves: f64,
    /// An index into [`plain_profiles`].
    pub profile: usize,
    compute_slices: u32,
}

/// Requests that put [`LOAD`] on this many GPUs.
pub fn stream(mix: Mix, gpus: usize, seed: u64, requests: usize) -> Vec<Arrival> {
    let profiles = plain_profiles(mix.model);
    let urn: Vec<usize> =
        mix.weights.iter().enumerate().flat_map(|(i, &weight)| vec![i; weight as usize]).collect();
    let mean_slices =
        f64::from(urn.iter().map(|&i| profiles[i].slices()).sum::<u32>()) / urn.len() as f64;
    let capacity = gpus as f64 * f64::from(profiles.last().map_or(0, |whole| whole.slices()));
    let (mut rng, mut time) = (StdRng::seed_from_u64(seed), 0.0);
    let arrive = |_| {
        let mut exponential = || -(1.0 - rng.random::<f64>()).ln();
        time += exponential() * mean_slices / (LOAD * capacity);
        let leaves = time + exponential();
        let profile = urn[rng.random_range(0..urn.len())];
        Arrival { time, leaves, profile, compute_slices: profiles[profile].slices() }
    };
    (0..requests).map(arrive).collect()
}

/// The percentage that the planner turns away from this many GPUs.
pub fn turned_away_by_planner(mix: Mix, gpus: usize, stream: &[Arrival]) -> f64 {
    turned_away(Cluster::new(mix.model, gpus), stream)
}

fn turned_away(mut placer: impl Placer, stream: &[Arrival]) -> f64 {
    let mut running = BTreeMap::new();
    let admit = |(number, arrival)| serve(&mut placer, &mut running, number, arrival);
    percent_lost(stream, stream.iter().enumerate().map(admit))
}

/// The percentage of compute slices turned away after the warm-up, given each request's verdict.
pub fn percent_lost(stream: &[Arrival], admitted: impl IntoIterator<Item = bool>) -> f64 {
    let (mut asked, mut lost) = (0, 0);
    for (arrival, admitted) in stream.iter().zip(admitted) {
        if arrival.time > WARM_UP {
            asked += arrival.compute_slices;
            lost += if admitted { 0 } else { arrival.compute_slices };
        }
    }
    100.0 * f64::from(lost) / f64::from(asked)
}

/// Releases what has ended, then tries to admit. `running` is keyed by the bits of the time to leave.
fn serve<P: Placer>(
    placer: &mut P,
    running: &mut BTreeMap<(u64, usize), P::Assignment>,
    number: usize,
    arrival: &Arrival,
) -> bool {
    while let Some(ended) =
        running.first_entry().filter(|first| first.key().0 <= arrival.time.to_bits())
    {
        placer.release(ended.remove());
    }
    let Some(assignment) = placer.admit(arrival.profile) else { return false };
    running.insert((arrival.leaves.to_bits(), number), assignment);
    true
}

/// The real planner, used as the controller uses it.
struct Cluster {
    planner: Planner,
    requests: Vec<Request>,
    empty: Gpu,
    gpus: Vec<Gpu>,
    running: Vec<Vec<(String, Placement)>>,
}

impl Cluster {
    fn new(model: &'static Model, count: usize) -> Self {
        let gpus = mig_gpus(count, model);
        Self {
            planner: Planner::new(Policy::Pack),
            requests: plain_profiles(model).iter().map(|profile| slice(profile.name)).collect(),
            empty: gpus[0].clone(),
            gpus,
            running: vec![Vec::new(); count],
        }
    }
}

impl Placer for Cluster {
    type Assignment = (usize, Placement);

    fn admit(&mut self, profile: usize) -> Option<Self::Assignment> {
        let pod = &self.requests[profile..=profile];
        self.planner.note_demand(pod);
        let (node, mut plan) =
            self.planner.query(pod).ok()?.best(self.gpus.chunks(GPUS_PER_NODE).enumerate())?;
        let Grant::Slice { gpu, profile, placement } = plan.grants.pop()? else { return None };
        let gpu = node * GPUS_PER_NODE + gpu;
        self.gpus[gpu].occupy(&profile, placement);
        self.running[gpu].push((profile, placement));
        Some((gpu, placement))
    }

    fn release(&mut self, (gpu, placement): Self::Assignment) {
        self.running[gpu].retain(|(_, other)| *other != placement);
        self.gpus[gpu] = self.empty.clone();
        for (profile, placement) in &self.running[gpu] {
            self.gpus[gpu].occupy(profile, *placement);
        }
    }
}
