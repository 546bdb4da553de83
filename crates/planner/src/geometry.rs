//! How one model of GPU can be cut, worked out from the profiles that its driver reports.

use std::hash::{Hash, Hasher};

use serde::Serialize;

use crate::{digest, limits};

/// A run of memory slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Placement {
    pub start: u32,
    pub size: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Engines {
    pub copy: u32,
    pub decoder: u32,
    pub encoder: u32,
    pub jpeg: u32,
    pub ofa: u32,
}

/// A MIG profile as the driver reports it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Profile {
    pub name: String,
    pub placements: Vec<Placement>,
    pub max_instances: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub engines: Option<Engines>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum SliceSize {
    /// A profile's name, in any spelling that [`canonical_profile`] knows.
    Profile(String),
    /// On each model, the smallest profile without a suffix that has this many usable bytes.
    Memory(u64),
}

/// The profiles of one model and what they compete for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Geometry {
    /// Smallest first.
    pub(crate) shapes: Vec<Shape>,
    /// What an empty GPU has.
    pub(crate) empty: Room,
    pub(crate) digest: u64,
}

/// A set of memory slices, one bit each.
pub(crate) type Mask = u32;

const MAX_SLICES: usize = Mask::BITS as usize;
pub(crate) const MAX_PROFILES: usize = 32;
pub(crate) const ENGINE_KINDS: usize = 5;

/// Amounts of all that is counted on a GPU: each kind of engine, then the instances of each limited profile.
pub(crate) type Counters = [u8; 16];

/// A profile in the form that placement works with.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub name: String,
    /// The positions it may take, lowest first.
    pub masks: Vec<Mask>,
    pub memory_slices: u32,
    pub compute_slices: u32,
    pub memory_bytes: u64,
    pub takes: Counters,
}

/// What is left of a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Room {
    pub free: Mask,
    /// The first slice of each instance.
    pub starts: Mask,
    pub left: Counters,
}

/// A profile's name as the driver spells it, from `1G.10GB`, `mig-1g.10gb`, `nvidia.com/mig-1g.10gb` and the like.
pub fn canonical_profile(typed: &str) -> String {
    let invisible = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}');
    let name = typed.replace(invisible, "").to_lowercase();
    let name = name.strip_prefix("nvidia.com/").unwrap_or(&name);
    let name = name.strip_prefix("mig").map_or(name, |rest| rest.trim_start_matches('-'));
    // Resource names cannot hold a plus sign, so the device plugin writes `1g.10gb.me`.
    name.replacen("gb.", "gb+", 1)
}

/// What a name such as `3g.40gb+me` says.
pub(crate) struct NameParts<'a> {
    pub compute_slices: u32,
    pub gigabytes: u32,
    pub suffix: &'a str,
}

impl<'a> NameParts<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (compute, rest) = name.split_once("g.")?;
        let (gigabytes, suffix) = rest.split_once("gb")?;
        Some(Self {
            compute_slices: compute.parse::<u8>().ok()?.into(),
            gigabytes: gigabytes.parse().ok()?,
            suffix,
        })
    }
}

impl Placement {
    pub(crate) fn mask(self) -> Option<Mask> {
        let fits = self.size > 0 && self.start.checked_add(self.size)? <= Mask::BITS;
        fits.then(|| (Mask::MAX >> (Mask::BITS - self.size)) << self.start)
    }

    pub(crate) fn of(mask: Mask) -> Self {
        Self { start: mask.trailing_zeros(), size: mask.count_ones() }
    }
}

impl Geometry {
    /// Leaves out what no GPU could have, such as a profile without a name or a valid placement.
    pub fn new(profiles: Vec<Profile>) -> Self {
        let mut profiles: Vec<(Shape, Profile)> = profiles
            .into_iter()
            .filter_map(|profile| Some((Shape::new(&profile)?, profile)))
            .collect();
        profiles.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
        profiles.dedup_by(|(a, _), (b, _)| a.name == b.name);
        profiles.sort_by_key(|(shape, _)| (shape.memory_slices, shape.compute_slices));
        profiles.truncate(MAX_PROFILES);

        let covered =
            profiles.iter().flat_map(|(shape, _)| &shape.masks).fold(0, |all, mask| all | mask);
        // Only a profile that spans the GPU shows how many engines there are.
        let by_engines = profiles
            .iter()
            .all(|(_, profile)| profile.engines.and_then(Engines::counters).is_some())
            && profiles.iter().any(|(shape, _)| shape.masks == [covered]);

        let free = Mask::MAX.checked_shr(covered.leading_zeros()).unwrap_or(0);
        let mut geometry =
            Self { shapes: Vec::new(), digest: 0, empty: Room { free, ..Room::default() } };
        let mut next_counter = ENGINE_KINDS;
        for (mut shape, profile) in profiles {
            let (takes, whole) = match profile.engines.and_then(Engines::counters) {
                Some(engines) if by_engines => (engines, engines),
                _ => engines_by_name(&shape.name),
            };
            shape.takes[..ENGINE_KINDS].copy_from_slice(&takes);
            for (budget, amount) in geometry.empty.left.iter_mut().zip(whole) {
                *budget = amount.max(*budget);
            }
            if let Some(limit) =
                profile.max_instances.filter(|&limit| limit < shape.positions_in(free))
            {
                let Some(budget) = geometry.empty.left.get_mut(next_counter) else { continue };
                *budget = limit as u8;
                shape.takes[next_counter] = 1;
                next_counter += 1;
            }
            geometry.shapes.push(shape);
        }
        Self { digest: digest(&geometry), ..geometry }
    }

    /// The names of the profiles, smallest first.
    pub fn profiles(&self) -> impl Iterator<Item = &str> {
        self.shapes.iter().map(|shape| shape.name.as_str())
    }

    /// The number of memory slices.
    pub fn slices(&self) -> u32 {
        self.empty.free.count_ones()
    }

    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        self.profiles().position(|known| known == name)
    }

    /// The shape that serves a size whose name is canonical.
    pub(crate) fn resolve(&self, size: &SliceSize) -> Option<usize> {
        match size {
            SliceSize::Profile(name) => self.find(name),
            SliceSize::Memory(bytes) => {
                self.shapes.iter().position(|s| s.is_plain() && s.memory_bytes >= *bytes)
            }
        }
    }
}

impl Engines {
    fn counters(self) -> Option<[u8; ENGINE_KINDS]> {
        let byte = |count| u8::try_from(count).ok();
        Some([
            byte(self.copy)?,
            byte(self.decoder)?,
            byte(self.encoder)?,
            byte(self.jpeg)?,
            byte(self.ofa)?,
        ])
    }
}

/// Stand-ins for what a profile takes and what the GPU has, which give the rules that suffixes stand for:
/// two `+me` profiles exclude each other, and `+me.all` leaves room only for `-me`.
fn engines_by_name(name: &str) -> ([u8; ENGINE_KINDS], [u8; ENGINE_KINDS]) {
    const ALL_MEDIA: u8 = u8::MAX;
    let (media, ofa) = match NameParts::parse(name).map(|parts| parts.suffix) {
        Some("+me.all") => (ALL_MEDIA, 1),
        Some("+me") => (1, 1),
        Some("-me") => (0, 0),
        _ => (1, 0),
    };
    ([0, media, 0, 0, ofa], [0, ALL_MEDIA, 0, 0, 1])
}

impl Shape {
    fn new(profile: &Profile) -> Option<Self> {
        let name = canonical_profile(&profile.name);
        let mut masks: Vec<Mask> =
            profile.placements.iter().filter_map(|placement| placement.mask()).collect();
        masks.sort_unstable();
        masks.dedup();
        let memory_slices = masks.first()?.count_ones();
        let sound = (1..=limits::TEXT_BYTES).contains(&name.len())
            && profile.max_instances != Some(0)
            && masks.iter().all(|mask| mask.count_ones() == memory_slices);

        let parts = NameParts::parse(&name);
        let compute_slices =
            parts.as_ref().map_or(memory_slices, |parts| parts.compute_slices.max(1));
        // Names round up: the usable memory of known models is at least seven eighths of what they say.
        let memory_bytes =
            profile.memory_bytes.or(parts.map(|parts| u64::from(parts.gigabytes) * (7 << 27)));
        let (memory_bytes, takes) = (memory_bytes.unwrap_or(0), Counters::default());
        sound.then_some(Self { name, masks, memory_slices, compute_slices, memory_bytes, takes })
    }

    pub fn is_plain(&self) -> bool {
        NameParts::parse(&self.name).is_some_and(|parts| parts.suffix.is_empty())
    }

    /// How many instances fit side by side in these slices.
    #[inline]
    pub fn positions_in(&self, mut free: Mask) -> u32 {
        let mut count = 0;
        // Without a branch, since the processor cannot guess which positions are free.
        for mask in &self.masks {
            let fits = u32::from(mask & !free == 0);
            free &= !(mask & fits.wrapping_neg());
            count += fits;
        }
        count
    }
}

/// As numbers, which hash several times faster than arrays.
impl Hash for Room {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.free, self.starts, u128::from_le_bytes(self.left)).hash(state);
    }
}

impl Room {
    pub fn has(&self, mask: Mask) -> bool {
        mask & !self.free == 0
    }

    pub fn affords(&self, takes: &Counters) -> bool {
        self.left.iter().zip(takes).fold(true, |enough, (left, taken)| enough & (left >= taken))
    }

    pub fn without(mut self, mask: Mask, takes: &Counters) -> Self {
        self.free &= !mask;
        self.starts |= lowest(mask);
        for (left, taken) in self.left.iter_mut().zip(takes) {
            *left = left.saturating_sub(*taken);
        }
        self
    }

    /// Tells how many instances lie on a run of slices, given by its first and its last.
    pub fn instance_counter(&self, slices: u32) -> impl Fn(usize, usize) -> u8 {
        // For each slice: the instances that start there or earlier, and those that end earlier.
        let (mut started, mut ended) = ([0; MAX_SLICES], [0; MAX_SLICES]);
        let mut count = 0;
        for slice in 0..MAX_SLICES.min(slices as usize) {
            count += (self.starts >> slice & 1) as u8;
            started[slice] = count;
            ended[slice] = count - (!self.free >> slice & 1) as u8;
        }
        move |first, last| started[last % MAX_SLICES] - ended[first % MAX_SLICES]
    }

    /// How many more instances of this shape fit, if nothing else is added.
    #[inline(always)]
    pub fn capacity(&self, shape: &Shape) -> u32 {
        let suffices = |count: u16| {
            let amounts = self.left.iter().zip(&shape.takes);
            amounts.fold(true, |enough, (&left, &taken)| {
                enough & (u16::from(left) >= count * u16::from(taken))
            })
        };
        let mut count = shape.positions_in(self.free);
        while !suffices(count as u16) {
            count -= 1;
        }
        count
    }
}

fn lowest(mask: Mask) -> Mask {
    mask & mask.wrapping_neg()
}
