//! The slices against the API's documented limits, and the writes that keep them up to date.

use std::collections::BTreeSet;

use gpu_dra_crds::InstanceState::{Offered, Reclaimable, Withheld};
use gpu_dra_crds::Unavailable;
use gpu_dra_v1::{SliceWrite, writes};
use nvml_sim::Spec;

use crate::*;

fn is_dns_label(name: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
    name.len() <= 63 && name.ends_with(is_plain) && name.chars().all(|it| is_plain(it) || it == '-')
}

#[track_caller]
fn assert_within_limits(pool: &[ResourceSlice], layout: Counters) {
    for ResourceSlice { spec, .. } in pool {
        assert_eq!(spec.pool.resource_slice_count as usize, pool.len());
        let devices = spec.devices.as_deref().unwrap_or_default();
        let sets = spec.shared_counters.as_deref().unwrap_or_default();
        let uses = || devices.iter().flat_map(|it| &it.consumes_counters).flatten();
        assert!(sets.iter().all(|it| is_dns_label(&it.name) && it.counters.len() <= 32));
        assert!(sets.iter().flat_map(|it| it.counters.keys()).all(|it| is_dns_label(it)));
        assert!(uses().all(|it| (1..=32).contains(&it.counters.len())));
        if layout == Counters::Apart {
            assert!(devices.is_empty() || sets.is_empty());
            assert!(devices.len() <= 64 && sets.len() <= 8);
        } else {
            assert!(devices.len() <= 128);
            assert!(sets.iter().map(|it| it.counters.len()).sum::<usize>() <= 32);
            assert!(uses().map(|it| it.counters.len()).sum::<usize>() <= 1024);
            assert!(uses().all(|it| sets.iter().any(|set| set.name == it.counter_set)));
        }
        for device in devices {
            let attributes = device.attributes.as_ref().unwrap();
            assert!(is_dns_label(&device.name), "{}", device.name);
            assert!(attributes.len() + device.capacity.as_ref().unwrap().len() <= 32);
            assert!(attributes.keys().all(|it| it.rsplit('/').next().unwrap().len() <= 32));
            assert!(attributes.values().flat_map(|it| &it.string).all(|it| it.len() <= 64));
        }
    }
    let names: BTreeSet<_> = crate::devices(pool).map(|device| &device.name).collect();
    assert_eq!(names.len(), crate::devices(pool).count());
}

#[test]
fn every_profile_of_every_model_is_there_at_every_position_within_the_limits() {
    for (model, count) in mig_models().flat_map(|model| [1, 5, 16].map(|count| (model, count))) {
        let mut offer = offer(&Spec::new().mig_gpus(count, model).gpus(2, model));
        gpu(&mut offer, count).product_name = "é".repeat(40);
        let positions: usize = model.profiles.iter().map(|it| it.starts().count()).sum();
        for abilities in [V1_34, V1_35] {
            let pool = pool(&offer, abilities);
            assert_within_limits(&pool, abilities.counters);
            assert_eq!(devices(&pool).count(), count * positions + 2, "{}", model.key);
        }
    }
}

#[test]
fn eight_a100s_need_two_slices_on_1_34() {
    assert_eq!(pool(&a100s(8), V1_34).len(), 2);
}

#[test]
fn a_device_has_the_names_and_attributes_of_nvidias_driver() {
    let mut offer = offer(&Spec::new().gpus(1, models::T4).mig_gpus(1, models::A30));
    (0..2).for_each(|index| gpu(&mut offer, index).numa_node = Some(index as u32));
    let pool = pool(&offer, V1_34);
    let find = |name| devices(&pool).find(|it| it.name == name).unwrap();
    let (whole, slice) = (find("gpu-0"), find("gpu-1-mig-2g12gb-me-6-2"));
    let values = |device, names: [&str; 3]| names.map(|name| attribute(device, name).unwrap());

    assert_eq!(values(whole, ["type", "uuid", "driverVersion"]), ["gpu", "GPU-n1-0", "535.104.5"]);
    assert_eq!(values(slice, ["type", "profile", "parentUUID"]), ["mig", "2g.12gb+me", "GPU-n1-1"]);
    assert_eq!(
        (attribute(slice, "cudaComputeCapability"), attribute(slice, "uuid")),
        (Some("8.0.0"), None)
    );
    for name in ["numaNode", "resource.kubernetes.io/numaNode"] {
        let node = |device: &Device| device.attributes.as_ref().unwrap()[name].int;
        assert_eq!([whole, slice].map(node), [Some(0), Some(1)], "{name}");
    }
    let capacity = |name| &slice.capacity.as_ref().unwrap()[name].value.0;
    assert_eq!(["memory", "multiprocessors", "ofaEngines"].map(capacity), ["11968Mi", "28", "1"]);
}

#[test]
fn without_partitionable_devices_there_are_whole_gpus_and_the_instances_that_exist() {
    let model = models::A100_PCIE_80GB;
    let mut offer = offer(&Spec::new().mig_gpus(1, model).gpus(1, model));
    gpu(&mut offer, 0).instances = vec![
        instance("2g.20gb", 0, 2, Offered),
        instance("2g.20gb", 2, 2, Withheld),
        instance("1g.10gb", 4, 1, Reclaimable),
    ];
    let pool = pool(&offer, GATES_OFF);

    let uuids: Vec<_> = devices(&pool).map(|it| attribute(it, "uuid").unwrap()).collect();
    assert_eq!(uuids, ["GPU-n1-1", "MIG-4", "MIG-0"]);
    assert!(devices(&pool).all(|it| it.consumes_counters.is_none()));
    assert!(pool.iter().all(|slice| slice.spec.shared_counters.is_none()));
}

/// Each write as its verb and generation.
fn summary(writes: &[SliceWrite]) -> Vec<(&'static str, i64)> {
    let summary = writes.iter().map(|write| match write {
        SliceWrite::Create(slice) => ("create", slice.spec.pool.generation),
        SliceWrite::Replace(slice) => ("replace", slice.spec.pool.generation),
        SliceWrite::Delete(_) => ("delete", 0),
    });
    summary.collect()
}

#[test]
fn only_a_change_is_written_and_one_to_several_slices_is_a_new_generation() {
    let mut offer = a100s(8);
    let published = pool(&offer, V1_34);
    let changes = |offer: &Offer, abilities| summary(&writes(&pool(offer, abilities), &published));
    assert_eq!(summary(&writes(&published, &[])), [("create", 1); 2]);

    offer.allocated.insert("gpu-7-mig-1g10gb-19-6".into());
    assert_eq!(changes(&offer, V1_34), []);
    gpu(&mut offer, 7).unavailable =
        Some(Unavailable { reason: "Xid".into(), ..Default::default() });
    assert_eq!(changes(&offer, V1_34), [("replace", 1)]);
    assert_eq!(changes(&a100s(1), V1_34), [("replace", 2), ("delete", 0)]);
    let upgrade = [vec![("replace", 2); 2], vec![("create", 2); 3]].concat();
    assert_eq!(changes(&a100s(8), V1_35), upgrade);
    assert_eq!(summary(&writes(&published, &published[..1])), [("create", 1)]);
}

#[test]
fn what_the_server_adds_or_respells_is_no_change() {
    let mut offer = offer(&Spec::new().gpus(1, models::T4));
    (gpu(&mut offer, 0).memory_bytes, offer.allocated) = (15_000, ["gpu-0".into()].into());
    offer.status.conditions.clear();
    let wanted = pool(&offer, V1_34);
    let stored = serde_json::to_string(&wanted).unwrap().replace("\"15000\"", "\"15k\"");
    let stored = stored.replace("\"effect\"", "\"timeAdded\":\"2026-01-01T00:00:00Z\",\"effect\"");
    assert!(stored.contains("15k") && stored.contains("timeAdded"));

    assert_eq!(writes(&wanted, &serde_json::from_str::<Vec<_>>(&stored).unwrap()), []);
}

#[test]
fn the_longest_node_name_still_gives_valid_and_distinct_slice_and_pool_names() {
    for length in [200, 201, 238, 239, 253] {
        let names = |last| {
            let slice = slices(&("n".repeat(length - 1) + last), &a100s(1), V1_34, &[]).remove(0);
            [slice.metadata.name.unwrap(), slice.spec.pool.name]
        };
        for (one, other) in names("a").iter().zip(&names("b")) {
            assert!(one.len() <= 253 && one != other && one.contains("gpu.nvidia.com"), "{one}");
        }
    }
}

#[test]
fn the_probes_tell_the_three_kinds_of_server_apart() {
    let [together, apart] = Abilities::probes("n1");
    let mut stripped = together.clone();
    stripped.spec.shared_counters = None;
    stripped.spec.devices = Some(vec![Device::default()]);

    assert_eq!([&together, &apart, &stripped].map(Abilities::of), [V1_34, V1_35, GATES_OFF]);
}
