//! What a first-fit scheduler makes of the slices, judged by the hardware's own rules.

use gpu_dra_crds::InstanceState::{Offered, Reclaimable, Withheld};
use gpu_dra_crds::{Allocation, Placement, Unavailable};
use gpu_dra_v1::{Catalog, Entry};
use nvml_sim::Spec;
use nvml_sim::models::{self, Model, Profile};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::scheduler::Scheduler;
use crate::*;

type Cut = (&'static Profile, u32);

fn can_coexist(model: &Model, cuts: &[Cut]) -> bool {
    let at = |(profile, start): &Cut| Placement { start: *start, size: profile.size };
    let whole = model.profiles.last().unwrap();
    let engines = |kind: usize| cuts.iter().map(|it| it.0.engines[kind]).sum::<u32>();
    let count = |name| cuts.iter().filter(|it| it.0.name == name).count() as u32;
    (0..cuts.len()).all(|one| cuts[..one].iter().all(|other| !at(&cuts[one]).overlaps(at(other))))
        && (0..5).all(|kind| engines(kind) <= whole.engines[kind])
        && cuts.iter().all(|(profile, _)| count(profile.name) <= profile.max_instances())
}

fn cut_of(model: &Model, entry: &Entry) -> Option<Cut> {
    entry.cut.map(|(profile, at)| (model.profile(&profile.profile).unwrap(), at.start))
}

#[test]
fn the_counters_admit_exactly_what_the_hardware_can_hold() {
    for (model, seed) in mig_models().flat_map(|model| (0..16).map(move |seed| (model, seed))) {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut offer = offer(&Spec::new().mig_gpus(1, model));
        let status = offer.status.clone();
        let catalog = Catalog::of(&status);
        let all: Vec<_> =
            catalog.entries().filter_map(|it| Some((it, cut_of(model, it)?))).collect();
        let (mut existing, mut on_offer) = (Vec::new(), Vec::new());
        for &(entry, (profile, start)) in all.choose_multiple(random, seed as usize % 3) {
            if can_coexist(model, &[&existing[..], &[(profile, start)]].concat()) {
                let state = *[Offered, Withheld].choose(random).unwrap();
                gpu(&mut offer, 0).instances.push(instance(
                    profile.name,
                    start,
                    profile.size,
                    state,
                ));
                existing.push((profile, start));
                on_offer.extend((state == Offered).then_some(&entry.name));
            }
        }
        let mut scheduler = Scheduler::new(pool(&offer, [V1_34, V1_35][seed as usize % 2]));
        loop {
            let fits = |(entry, cut): &&(&Entry, Cut)| {
                on_offer.contains(&&entry.name)
                    || can_coexist(model, &[&existing[..], &[*cut]].concat())
            };
            let possible: Vec<_> = all.iter().filter(fits).collect();
            let mut admitted: Vec<_> = devices(&scheduler.pool)
                .filter(|it| scheduler.admits(it))
                .map(|it| &it.name)
                .collect();
            admitted.sort();
            let names: Vec<_> = possible.iter().map(|(entry, _)| &entry.name).collect();
            assert_eq!(
                admitted, names,
                "{} seed {seed} after {:?}",
                model.key, scheduler.allocated
            );

            let Some((entry, cut)) = possible.choose(random) else { break };
            existing.extend((!on_offer.contains(&&entry.name)).then_some(*cut));
            on_offer.retain(|name| **name != entry.name);
            scheduler.allocated.push(entry.name.clone());
        }
    }
}

#[test]
fn whatever_befalls_a_gpu_its_allocated_devices_stay_and_nothing_that_overlaps_them_is_admitted() {
    let model = models::H100_80GB;
    for seed in 0..200 {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut offer = offer(&Spec::new().gpus(1, model).mig_gpus(1, model));
        let mut scheduler = Scheduler::new(pool(&offer, V1_34));
        for _ in 0..4 {
            let names: Vec<_> = devices(&scheduler.pool).map(|it| it.name.clone()).collect();
            let name = names.choose(random).unwrap();
            scheduler.first_fit(|device| device.name == *name);
        }
        offer.allocated = scheduler.allocated.iter().cloned().collect();
        let (status, start) = (offer.status.clone(), random.random_range(0..7));
        let struck = gpu(&mut offer, random.random_range(0..2));
        match random.random_range(0..9) {
            0 => {
                struck.unavailable =
                    Some(Unavailable { reason: "Xid".into(), ..Default::default() })
            }
            1 => struck.mig_enabled ^= true,
            2 => struck.reserved = vec![Placement { start, size: 1 }],
            3 => struck.instances = vec![instance("1g.10gb", start, 1, Offered)],
            4 => offer.status.conditions.clear(),
            5 => offer.status.allocatable_devices.clear(),
            _ => {
                let held = Allocation::slice("GPU-n1-1", "1g.10gb", Placement { start, size: 1 });
                offer.lingering.insert("gone".into(), held);
            }
        }
        let abilities = *[V1_34, V1_35, GATES_OFF].choose(random).unwrap();
        scheduler.pool = slices("n1", &offer, abilities, &scheduler.pool);

        let catalog = Catalog::of(&status);
        for name in &scheduler.allocated {
            assert_eq!(
                devices(&scheduler.pool).filter(|it| it.name == *name).count(),
                1,
                "seed {seed}"
            );
            for device in devices(&scheduler.pool).filter(|it| scheduler.admits(it)) {
                let [one, other] = [name, &device.name].map(|it| catalog.get(it).unwrap());
                let cuts = [cut_of(model, one), cut_of(model, other)];
                let is_apart = one.gpu.uuid != other.gpu.uuid
                    || matches!(cuts, [Some(a), Some(b)] if can_coexist(model, &[a, b]));
                assert!(is_apart, "seed {seed}: {} beside {name}", device.name);
            }
        }
    }
}

#[test]
fn what_was_allocated_under_the_former_pool_name_leaves_just_what_its_counters_would() {
    for (seed, model) in (0..).zip(mig_models().flat_map(|model| [model; 20])) {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut offer = offer(&Spec::new().mig_gpus(2, model).gpus(1, model));
        let mut before = Scheduler::new(pool(&offer, V1_34));
        let names: Vec<_> = devices(&before.pool).map(|it| it.name.clone()).collect();
        for _ in 0..6 {
            let name = names.choose(random).unwrap();
            before.first_fit(|device| device.name == *name);
        }

        offer.uncounted.extend(before.allocated.clone());
        let after = Scheduler::new(pool(&offer, V1_34));

        let free = |scheduler: &Scheduler| {
            let free = devices(&scheduler.pool).filter(|it| scheduler.admits(it));
            free.map(|it| it.name.clone()).collect::<std::collections::BTreeSet<_>>()
        };
        assert_eq!(free(&after), free(&before), "seed {seed}");
    }
}

#[test]
fn devices_that_were_allocated_as_the_slices_changed_free_nothing_and_overdraw_no_counter() {
    let held = Allocation::slice("GPU-n1-0", "1g.10gb", Placement { start: 0, size: 1 });
    for (allocated, lingering, next) in [
        (["gpu-0-mig-3g40gb-9-4", "gpu-0-mig-4g40gb-5-0"], Some(held), None),
        (["gpu-0-mig-3g40gb-9-4", "gpu-0-mig-1g10gb-19-5"], None, Some("gpu-0-mig-1g10gb-19-0")),
    ] {
        let mut offer = a100s(1);
        offer.allocated = allocated.map(String::from).into();
        offer.lingering.extend(lingering.map(|it| ("gone".into(), it)));
        let mut scheduler = Scheduler::new(pool(&offer, V1_34));
        scheduler.allocated = allocated.map(String::from).into();

        let barred = devices(&scheduler.pool).filter(|it| it.taints.is_some());
        assert_eq!(barred.filter(|it| it.consumes_counters.is_none()).count(), 2);
        assert_eq!(scheduler.cut("1g.10gb").as_deref(), next);
    }
}

#[test]
fn a_device_of_a_faulty_gpu_is_not_handed_on_when_its_claim_ends_with_or_without_taints() {
    for taints in [true, false] {
        let mut offer = a100s(1);
        offer.allocated = ["gpu-0-mig-1g10gb-19-6".into()].into();
        gpu(&mut offer, 0).unavailable = Some(Unavailable::default());
        let mut scheduler = Scheduler::new(pool(&offer, Abilities { taints, ..V1_34 }));

        assert_eq!((devices(&scheduler.pool).count(), scheduler.cut("1g.10gb")), (1, None));
    }
}

#[test]
fn small_slices_never_block_a_4g_slice_on_an_otherwise_empty_gpu() {
    for model in mig_models().filter(|model| model.profiles.last().unwrap().slices() == 7) {
        let large = model.profiles.iter().find(|it| it.slices() == 4).unwrap().name;
        for small in model.profiles.iter().filter(|it| it.slices() < 4) {
            let mut scheduler =
                Scheduler::new(pool(&offer(&Spec::new().mig_gpus(1, model)), V1_34));
            let beside = small.starts().filter(|start| *start >= 4).count();
            for _ in 0..beside.min(small.max_instances() as usize) {
                scheduler.cut(small.name).unwrap();
            }
            assert!(scheduler.cut(large).is_some(), "{}: {:?}", model.key, scheduler.allocated);
        }
    }
}

#[test]
fn small_slices_fill_one_gpu_before_they_open_the_next() {
    for abilities in [V1_34, V1_35] {
        let mut scheduler = Scheduler::new(pool(&a100s(8), abilities));
        for count in 0..56 {
            let name = scheduler.cut("1g.10gb").unwrap();
            assert!(
                name.starts_with(&format!("gpu-{}-", count / 7)),
                "{name} came as number {count}"
            );
        }
        assert_eq!(scheduler.cut("1g.10gb"), None);
    }
}

#[test]
fn a_loose_request_gets_the_least_that_matches_and_an_instance_that_exists_first() {
    let hardware = Spec::new().gpus(1, models::H200).gpus(1, models::A30);
    let mut offer = offer(&hardware.mig_gpus(2, models::A100_PCIE_80GB));
    gpu(&mut offer, 3).instances = vec![instance("1g.10gb", 1, 1, Reclaimable)];
    let mut scheduler = Scheduler::new(pool(&offer, V1_34));
    let mut any = |kind| scheduler.first_fit(|it| attribute(it, "type") == Some(kind)).unwrap();

    assert_eq!([any("gpu"), any("gpu")], ["gpu-1", "gpu-0"]);
    assert_eq!([any("mig"), any("mig")], ["gpu-3-mig-1g10gb-19-1", "gpu-2-mig-1g10gb-19-6"]);
}
