//! Compute instances: their profiles, and their positions inside a MIG slice.
//!
//! NVML tells a slice's compute profiles only once the slice exists, so this goes by the names.

use gpu_dra_crds::Placement;
use gpu_dra_planner::canonical_profile;

/// As many as NVML has a profile for, and few enough to search exhaustively.
const MAX_COMPUTE_SLICES: u32 = 8;

/// Such as `1c.3g.40gb`.
#[derive(Clone, Debug, PartialEq)]
pub struct ComputeProfile {
    /// The compute slices that it takes.
    pub size: u32,
    /// The compute slices that its MIG slice has.
    pub of: u32,
    /// The profile of its MIG slice.
    pub slice: String,
}

impl ComputeProfile {
    pub fn parse(typed: &str) -> Option<Self> {
        let name = canonical_profile(typed);
        let (size, slice) = match name.split_once("c.") {
            Some((size, slice)) => (Some(size.parse().ok()?), slice),
            None => (None, name.as_str()),
        };
        let of = slice.split_once("g.")?.0.parse().ok().filter(|of| *of <= MAX_COMPUTE_SLICES)?;
        let size = size.unwrap_or(of);
        (1..=of).contains(&size).then(|| Self { size, of, slice: slice.into() })
    }

    /// As nvidia-smi shows it, which is without the prefix for one that fills its slice.
    pub fn name(&self) -> String {
        if self.size == self.of {
            self.slice.clone()
        } else {
            format!("{}c.{}", self.size, self.slice)
        }
    }
}

/// Positions for compute instances of these sizes, in their order, in a slice with `of` compute
/// slices. One that exists and is `spare` is used as it is; new ones keep clear of those and of
/// what is `taken`.
pub fn positions(
    of: u32,
    sizes: &[u32],
    taken: &[Placement],
    spare: &[Placement],
) -> Option<Vec<Placement>> {
    let Some((&size, rest)) = sizes.split_first() else { return Some(Vec::new()) };
    if sizes.iter().sum::<u32>() > of {
        return None;
    }
    // Like MIG slices, they start at a multiple of their size, rounded up to a power of two.
    let starts = (0..=of - size).step_by(size.next_power_of_two() as usize);
    let new = starts.map(|start| Placement { start, size });
    let new = new.filter(|at| !spare.iter().any(|it| it.overlaps(*at)));
    let candidates = spare.iter().copied().filter(|it| it.size == size).chain(new);
    candidates.filter(|at| !taken.iter().any(|it| it.overlaps(*at))).find_map(|at| {
        let others = positions(of, rest, &[taken, &[at]].concat(), spare)?;
        Some([vec![at], others].concat())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(start: u32, size: u32) -> Placement {
        Placement { start, size }
    }

    #[test]
    fn profiles_are_read_as_people_type_them() {
        let name = |typed| ComputeProfile::parse(typed).map(|it| (it.name(), it.size, it.of));
        assert_eq!(name(" MIG-1C.3G.40GB"), Some(("1c.3g.40gb".into(), 1, 3)));
        assert_eq!(name("3c.3g.40gb"), Some(("3g.40gb".into(), 3, 3)));
        assert_eq!(name("2g.20gb"), Some(("2g.20gb".into(), 2, 2)));
        for bad in ["", "1c", "0c.3g.40gb", "4c.3g.40gb", "xc.3g.40gb", "1c.4000000000g.1gb"] {
            assert_eq!(name(bad), None, "{bad}");
        }
    }

    #[test]
    fn positions_are_found_whenever_there_are_some() {
        assert_eq!(positions(7, &[3, 2, 2], &[], &[]), Some(vec![at(4, 3), at(0, 2), at(2, 2)]));
        assert_eq!(positions(3, &[2], &[at(1, 1)], &[]), None);
        assert_eq!(positions(3, &[2, 2], &[], &[]), None);
    }

    #[test]
    fn a_spare_instance_is_used_as_it_is_or_left_alone() {
        assert_eq!(positions(3, &[1, 1], &[at(0, 1)], &[at(2, 1)]), Some(vec![at(2, 1), at(1, 1)]));
        assert_eq!(positions(3, &[2], &[], &[at(1, 1)]), None);
    }
}
