//! Other ways to place slices, to measure the planner against.

use gpu_dra_planner::Placement;
use nvml_sim::models::Profile;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use crate::fixtures::placements;
use crate::packing::{GPUS, GPUS_PER_NODE, Placer};

type Mask = usize;

fn mask(placement: Placement) -> Mask {
    ((1 << placement.size) - 1) << placement.start
}

/// NVIDIA's classic driver: the scheduler picks any node with room, the driver its first GPU and lowest position.
pub(crate) struct AnyNodeFirstFit<'a> {
    profiles: &'a [&'static Profile],
    used: [Mask; GPUS],
    rng: StdRng,
}

impl<'a> AnyNodeFirstFit<'a> {
    pub fn new(profiles: &'a [&'static Profile]) -> Self {
        Self { profiles, used: [0; GPUS], rng: StdRng::seed_from_u64(0) }
    }
}

impl Placer for AnyNodeFirstFit<'_> {
    type Assignment = (usize, Mask);

    fn admit(&mut self, profile: usize) -> Option<Self::Assignment> {
        let mut nodes: Vec<usize> = (0..GPUS).step_by(GPUS_PER_NODE).collect();
        nodes.shuffle(&mut self.rng);
        let (gpu, position) =
            nodes.into_iter().flat_map(|first| first..first + GPUS_PER_NODE).find_map(|gpu| {
                let mut positions = placements(self.profiles[profile]).map(mask);
                Some((gpu, positions.find(|position| position & self.used[gpu] == 0)?))
            })?;
        self.used[gpu] |= position;
        Some((gpu, position))
    }

    fn release(&mut self, (gpu, position): Self::Assignment) {
        self.used[gpu] &= !position;
    }
}

/// Takes the position that least lowers the compute slices that each profile alone could still use.
pub(crate) struct LeastLoss<'a> {
    profiles: &'a [&'static Profile],
    used: [Mask; GPUS],
    /// That sum, for each set of used slices.
    room: Vec<u32>,
}

impl<'a> LeastLoss<'a> {
    pub fn new(profiles: &'a [&'static Profile]) -> Self {
        let slices = profiles.iter().map(|profile| profile.size).max().unwrap_or(0);
        let usable = |used: Mask, profile: &Profile| {
            placements(profile).filter(|&position| mask(position) & used == 0).count() as u32
                * profile.slices()
        };
        let room = (0..1 << slices)
            .map(|used| profiles.iter().map(|profile| usable(used, profile)).sum())
            .collect();
        Self { profiles, used: [0; GPUS], room }
    }
}

impl Placer for LeastLoss<'_> {
    type Assignment = (usize, Mask);

    fn admit(&mut self, profile: usize) -> Option<Self::Assignment> {
        let positions = (0..GPUS)
            .flat_map(|gpu| placements(self.profiles[profile]).map(move |at| (gpu, mask(at))));
        let free = positions.filter(|&(gpu, position)| self.used[gpu] & position == 0);
        let (gpu, position) = free.min_by_key(|&(gpu, position)| {
            let before = self.room[self.used[gpu]];
            (before - self.room[self.used[gpu] | position], before)
        })?;
        self.used[gpu] |= position;
        Some((gpu, position))
    }

    fn release(&mut self, (gpu, position): Self::Assignment) {
        self.used[gpu] &= !position;
    }
}

/// Moves running instances for free, so it marks the limit of any policy that admits whatever fits.
pub(crate) struct FreeRepacking<'a> {
    profiles: &'a [&'static Profile],
    running: Vec<usize>,
}

impl<'a> FreeRepacking<'a> {
    pub fn new(profiles: &'a [&'static Profile]) -> Self {
        Self { profiles, running: vec![0; profiles.len()] }
    }
}

impl Placer for FreeRepacking<'_> {
    type Assignment = usize;

    fn admit(&mut self, profile: usize) -> Option<usize> {
        self.running[profile] += 1;
        let fits = fit_on_empty_gpus(self.profiles, &self.running, GPUS);
        self.running[profile] -= usize::from(!fits);
        fits.then_some(profile)
    }

    fn release(&mut self, profile: usize) {
        self.running[profile] -= 1;
    }
}

/// Whether so many instances of each of a model's plain profiles fit on empty GPUs, by counting alone.
pub fn fit_on_empty_gpus(profiles: &[&Profile], counts: &[usize], gpus: usize) -> bool {
    let total = |amount: fn(&Profile) -> u32| -> usize {
        profiles.iter().zip(counts).map(|(profile, count)| amount(profile) as usize * count).sum()
    };
    let Some(whole) = profiles.last() else { return true };
    if total(|profile| profile.size) > gpus * whole.size as usize {
        return false;
    }
    // Where every size divides the next and may start at any multiple of itself, that was the only condition.
    let &[_, wide_ones, twos, threes, fours, sevens] = counts else { return true };
    // With seven compute slices, a 4g needs the left half. The right half's last pair of memory slices takes no 2g,
    // and is half unused unless a 7g, a 3g or a 1g with double memory ends on it.
    let bare_ends = gpus.saturating_sub(sevens + threes + wide_ones);
    let in_pairs = twos + wide_ones + 2 * (threes + fours) + 4 * sevens;
    fours + sevens <= gpus
        && in_pairs + bare_ends <= 4 * gpus
        && total(|profile| profile.size) + bare_ends <= 8 * gpus
}
