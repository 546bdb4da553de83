//! A node's ResourceSlices, and the writes that lead to them.
//!
//! Before 1.36 the scheduler keeps only the order within a slice. So each slice holds as many GPUs
//! as the API's limits allow.

use gpu_dra_planner::parse_quantity;
use k8s_openapi::api::resource::v1::{
    Counter, CounterSet, Device, DeviceCounterConsumption, ResourcePool, ResourceSlice,
    ResourceSliceSpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::catalog::quantity;
use crate::names::{DRIVER, NODE_STEM, digest, pool_name};
use crate::offer::{Board, taint};
use crate::{Abilities, Counters, Offer};

const DEVICES: usize = 128;
/// From 1.35, in a slice with a taint or a device that consumes counters.
const ADVANCED_DEVICES: usize = 64;
/// On 1.34, in one slice.
const COUNTERS_DEFINED: usize = 32;
const COUNTERS_CONSUMED: usize = 1024;
/// From 1.35, in one slice.
const COUNTER_SETS: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub enum SliceWrite {
    Create(ResourceSlice),
    Replace(ResourceSlice),
    Delete(String),
}

/// The slices that the node should have, at generation 1. `published` are those that it has.
pub fn slices(
    node: &str,
    offer: &Offer,
    abilities: Abilities,
    published: &[ResourceSlice],
) -> Vec<ResourceSlice> {
    let known = published.iter().flat_map(|slice| &slice.spec.devices).flatten();
    let mut boards = offer.boards(abilities, known);
    let mut contents = Vec::new();
    if abilities.counters == Counters::Apart {
        let sets: Vec<_> = boards.iter_mut().filter_map(|board| board.counters.take()).collect();
        contents.extend(sets.chunks(COUNTER_SETS).map(|sets| (Vec::new(), sets.to_vec())));
    }
    let mut rest = &boards[..];
    while !rest.is_empty() {
        let count = (2..=rest.len()).take_while(|count| fit(&rest[..*count], abilities)).last();
        let (group, later) = rest.split_at(count.unwrap_or(1));
        let mut devices: Vec<_> = group.iter().flat_map(|board| &board.devices).collect();
        devices.sort_by_key(|(precedence, _)| precedence);
        let sets: Vec<_> = group.iter().filter_map(|board| board.counters.clone()).collect();
        // Devices whose counters are elsewhere can be dealt out over slices.
        for part in devices.chunks(if sets.is_empty() { ADVANCED_DEVICES } else { usize::MAX }) {
            contents.push((part.iter().map(|(_, device)| device.clone()).collect(), sets.clone()));
        }
        rest = later;
    }
    let count = contents.len();
    let numbered = contents.into_iter().enumerate();
    numbered
        .map(|(number, (devices, sets))| slice(node, &format!("{number:02}"), count, devices, sets))
        .collect()
}

/// The slices that still have the former name of the node's pool, emptied. `None` if they are empty
/// already. The scheduler would take a device that is in both pools for two devices.
pub fn emptied_former_pool(node: &str, published: &[ResourceSlice]) -> Option<Vec<ResourceSlice>> {
    let mut former: Vec<_> =
        published.iter().filter(|it| it.spec.pool.name == node).cloned().collect();
    let mut had_devices = false;
    for ResourceSlice { spec, .. } in &mut former {
        had_devices |= spec.devices.take().is_some();
        spec.shared_counters = None;
    }
    had_devices.then_some(former)
}

impl Abilities {
    /// Slices to create in a dry run, the second only if the first is refused as invalid.
    pub fn probes(node: &str) -> [ResourceSlice; 2] {
        const NAME: &str = "probe";
        let counters = || [(NAME.into(), Counter { value: quantity(1) })].into();
        let consumption =
            DeviceCounterConsumption { counter_set: NAME.into(), counters: counters() };
        let device = Device {
            name: NAME.into(),
            consumes_counters: Some(vec![consumption]),
            taints: Some(vec![taint(NAME)]),
            ..Device::default()
        };
        [vec![CounterSet { name: NAME.into(), counters: counters() }], Vec::new()]
            .map(|sets| slice(node, NAME, 1, vec![device.clone()], sets))
    }
}

fn fit(boards: &[Board], abilities: Abilities) -> bool {
    let devices = || boards.iter().flat_map(|board| &board.devices).map(|(_, device)| device);
    let consumed = devices().flat_map(|device| &device.consumes_counters).flatten();
    let defined = boards.iter().flat_map(|board| &board.counters);
    let most = if abilities.counters == Counters::WithDevices { DEVICES } else { ADVANCED_DEVICES };
    devices().count() <= most
        && defined.map(|set| set.counters.len()).sum::<usize>() <= COUNTERS_DEFINED
        && consumed.map(|set| set.counters.len()).sum::<usize>() <= COUNTERS_CONSUMED
}

fn slice(
    node: &str,
    suffix: &str,
    count: usize,
    devices: Vec<Device>,
    sets: Vec<CounterSet>,
) -> ResourceSlice {
    let stem = if node.len() <= NODE_STEM { node.to_owned() } else { digest(node) };
    // A slice cannot change its pool, so those of the former pool have other names than these.
    let name = Some(format!("{stem}.{DRIVER}-{suffix}"));
    let spec = ResourceSliceSpec {
        driver: DRIVER.into(),
        node_name: Some(node.into()),
        pool: ResourcePool {
            name: pool_name(node),
            generation: 1,
            resource_slice_count: count as i64,
        },
        devices: Some(devices).filter(|it| !it.is_empty()),
        shared_counters: Some(sets).filter(|it| !it.is_empty()),
        ..ResourceSliceSpec::default()
    };
    ResourceSlice { metadata: ObjectMeta { name, ..ObjectMeta::default() }, spec }
}

/// What turns `published` into `wanted`; nothing if they say the same. A change to more than one
/// slice raises the generation of all, so that the scheduler never mixes old with new.
pub fn writes(wanted: &[ResourceSlice], published: &[ResourceSlice]) -> Vec<SliceWrite> {
    let latest = published.iter().map(|it| it.spec.pool.generation).max().unwrap_or(0);
    let at_generation = |generation| -> Vec<_> {
        let changed = wanted.iter().filter_map(|slice| {
            let mut spec = slice.spec.clone();
            spec.pool.generation = generation;
            match published.iter().find(|old| is_same_object(old, slice)) {
                None => Some(SliceWrite::Create(ResourceSlice { spec, ..slice.clone() })),
                Some(old) if as_written(&old.spec) == as_written(&spec) => None,
                Some(old) => Some(SliceWrite::Replace(ResourceSlice { spec, ..old.clone() })),
            }
        });
        let spare = published.iter().filter(|old| !wanted.iter().any(|it| is_same_object(old, it)));
        changed
            .chain(spare.filter_map(|old| old.metadata.name.clone()).map(SliceWrite::Delete))
            .collect()
    };
    let in_place = at_generation(latest);
    if in_place.is_empty() || (in_place.len() == 1 && !published.is_empty()) {
        in_place
    } else {
        at_generation(latest.saturating_add(1))
    }
}

fn is_same_object(one: &ResourceSlice, other: &ResourceSlice) -> bool {
    one.metadata.name == other.metadata.name
}

/// Undoes what the server does to a slice: it dates taints and respells quantities.
fn as_written(spec: &ResourceSliceSpec) -> ResourceSliceSpec {
    let mut spec = spec.clone();
    for device in spec.devices.iter_mut().flatten() {
        device.taints.iter_mut().flatten().for_each(|taint| taint.time_added = None);
        for capacity in device.capacity.iter_mut().flat_map(|all| all.values_mut()) {
            if let Ok(amount) = parse_quantity(&capacity.value.0) {
                capacity.value = quantity(amount);
            }
        }
    }
    spec
}
