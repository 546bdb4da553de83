//! Every way in which a model can carry the devices of an entry.

use std::collections::BTreeSet;

use gpu_dra_crds::Placement;
use gpu_dra_planner::Geometry;

use crate::device::{Device, Devices, describe};
use crate::{Compute, RefusalCause, Slot};

/// Real models stay far below this. It bounds the work on a report that no GPU could give.
const MAX_WAYS: usize = 8192;

/// The largest profile that NVML has a name for.
const MAX_COMPUTE_SLICES: u64 = 8;

/// Those that leave the best room for dynamic slices come first. There is at least one.
pub(crate) fn ways(
    devices: &Devices,
    geometry: &Geometry,
    product: &str,
) -> Result<Vec<Vec<Slot>>, RefusalCause> {
    check_totals(devices, geometry, product)?;
    let mut ways = BTreeSet::from([Vec::new()]);
    for (device, &count) in devices.iter().rev() {
        for _ in 0..count {
            ways = ways.iter().flat_map(|way| with(way, device, geometry)).collect();
            ways = ways.into_iter().take(MAX_WAYS).collect();
        }
    }
    if ways.is_empty() {
        return Err(RefusalCause::NoArrangement {
            product: product.into(),
            wanted: describe(devices),
        });
    }
    let mut ways = Vec::from_iter(ways);
    ways.sort_by_cached_key(|way| {
        std::cmp::Reverse(geometry.worth_beside(way.iter().map(Slot::site)))
    });
    Ok(ways)
}

/// All that can be said of a GPU that tells its profiles only in MIG mode.
pub(crate) fn check_blindly(devices: &Devices) -> Result<(), RefusalCause> {
    if compute_slices(devices) > MAX_COMPUTE_SLICES {
        return Err(RefusalCause::TooMuch { wanted: describe(devices) });
    }
    Ok(())
}

fn compute_slices(devices: &Devices) -> u64 {
    devices.iter().map(|(device, &count)| u64::from(device.slices) * u64::from(count)).sum()
}

fn check_totals(devices: &Devices, geometry: &Geometry, product: &str) -> Result<(), RefusalCause> {
    let mut memory = 0;
    for (device, &count) in devices {
        let first = geometry.placements(&device.profile).next();
        let Some(first) = first.filter(|_| exists(device)) else {
            let plain = geometry.profiles().map(String::from);
            let parts = (1..device.whole).map(|slices| Device { slices, ..device.clone() });
            let parts = parts.filter(exists).map(|part| part.to_string());
            return Err(RefusalCause::UnknownProfile {
                product: product.into(),
                profile: device.to_string(),
                offered: if first.is_some() { parts.collect() } else { plain.collect() },
            });
        };
        // Devices of different sizes may share an instance, so this is the least that they need.
        let instances = u64::from(count) * u64::from(device.slices) / u64::from(device.whole);
        memory += instances * u64::from(first.size);
    }
    let largest = geometry.profiles().filter_map(Device::parse).map(|device| device.whole).max();
    let totals = [
        ("compute", compute_slices(devices), largest.unwrap_or(0)),
        ("memory", memory, geometry.slices()),
    ];
    match totals.into_iter().find(|&(_, needed, available)| needed > available.into()) {
        Some((kind, needed, available)) => Err(RefusalCause::TooManySlices {
            product: product.into(),
            wanted: describe(devices),
            kind,
            needed,
            available,
        }),
        None => Ok(()),
    }
}

/// The driver lists compute profiles only for an instance that exists, but all models agree on them.
fn exists(device: &Device) -> bool {
    device.fills_its_instance() || (device.slices <= 4 && (device.slices, device.whole) != (3, 4))
}

/// The ways to add one device: in an instance that has room for it, or in a new one.
fn with(way: &[Slot], device: &Device, geometry: &Geometry) -> Vec<Vec<Slot>> {
    let fresh = geometry.placements(&device.profile).filter_map(|at| {
        let placement = Placement { start: at.start, size: at.size };
        let is_free = way.iter().all(|slot| !slot.placement.overlaps(placement));
        let slot = || Slot { placement, profile: device.profile.clone(), compute: Vec::new() };
        is_free.then(slot).filter(|slot| geometry.holds(way.iter().chain([slot]).map(Slot::site)))
    });
    let standing = way.iter().filter(|slot| slot.profile == device.profile).cloned();
    let mut ways = Vec::new();
    for host in standing.chain(fresh) {
        let is_free = |at: &Placement| host.compute.iter().all(|it| !it.placement.overlaps(*at));
        for placement in compute_placements(device).filter(is_free) {
            let mut host = host.clone();
            host.compute.push(Compute { placement, profile: device.to_string() });
            host.compute.sort();
            let others = way.iter().filter(|slot| slot.placement != host.placement);
            let mut way: Vec<_> = others.cloned().collect();
            way.push(host);
            way.sort();
            ways.push(way);
        }
    }
    ways
}

/// A compute instance starts at a multiple of the power of two that holds it.
fn compute_placements(device: &Device) -> impl Iterator<Item = Placement> {
    let size = device.slices;
    let starts = (0..=device.whole - size).step_by(size.next_power_of_two() as usize);
    starts.map(move |start| Placement { start, size })
}
