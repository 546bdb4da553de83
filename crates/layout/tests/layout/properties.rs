//! Random layouts on random GPUs. The rig panics on any step that is impossible or harmful.

use std::collections::BTreeMap;

use gpu_dra_crds::InstanceState;
use gpu_dra_layout::{GpuPlan, Layouts, Wait, export, restore};
use nvml_sim::models::{self, Model};
use planner_bench::fixtures::ReferenceGpu;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::rig::{Rig, claim_it, config, on_all};

/// Part of what one GPU is known to hold, with some instances divided.
fn feasible(model: &'static Model, rng: &mut StdRng) -> Layouts {
    if rng.random_bool(0.1) {
        return config("{devices: all, mig-enabled: false}");
    }
    let mut counts = BTreeMap::<String, u32>::new();
    for (profile, _) in ReferenceGpu::full(model, rng).instances {
        let slices: u32 = profile.name[..1].parse().unwrap();
        match rng.random_range(0..5) {
            0 => {}
            1 if slices > 1 => {
                *counts.entry(format!("1c.{}", profile.name)).or_default() +=
                    rng.random_range(1..=slices);
            }
            _ => *counts.entry(profile.name.into()).or_default() += 1,
        }
    }
    let devices: Vec<_> = counts.iter().map(|(name, count)| format!("{name}: {count}")).collect();
    on_all(&devices.join(", "))
}

/// Runs `check` on a GPU that has one layout, partly in use, and is asked for another.
fn for_random_changes(check: impl Fn(Rig, &Layouts, &mut StdRng)) {
    let capable: Vec<_> = models::ALL.into_iter().filter(|it| !it.profiles.is_empty()).collect();
    for seed in 0..120 {
        println!("seed {seed}");
        let rng = &mut StdRng::seed_from_u64(seed);
        let model = *capable.choose(rng).unwrap();
        let mut rig = Rig::of(&[model]);
        assert!(rig.apply(&feasible(model, rng)).is_done());
        for (number, instance) in rig.gpu(0).instances.iter_mut().enumerate() {
            if rng.random_bool(0.3) {
                claim_it(instance, &format!("claim-{number}"));
            }
        }
        check(rig, &feasible(model, rng), rng);
    }
}

fn only_gpu(rig: &Rig, layouts: &Layouts) -> GpuPlan {
    rig.plan(layouts).unwrap().gpus.remove(0)
}

/// Ends the claims that the plan waits for. Their instances go, or stay idle.
fn clear_the_way(rig: &mut Rig, layouts: &Layouts, rng: &mut StdRng) -> GpuPlan {
    loop {
        let plan = only_gpu(rig, layouts);
        let Some(Wait::InUse { instance: Some(slot), .. }) = plan.waits.first() else {
            return plan;
        };
        let instances = &mut rig.gpu(0).instances;
        let position = instances.iter().position(|it| it.placement == slot.placement).unwrap();
        let reserved = plan.reserved.iter().any(|run| run.overlaps(slot.placement));
        assert!(reserved, "{slot} could be given out again");
        if rng.random_bool(0.5) {
            instances.remove(position);
        } else {
            (instances[position].state, instances[position].claim_uid) =
                (InstanceState::Offered, None);
        }
    }
}

#[test]
fn after_any_step_the_plan_is_the_rest_of_the_same_plan() {
    for_random_changes(|mut rig, layouts, rng| {
        let plan = clear_the_way(&mut rig, layouts, rng);
        for (done, step) in plan.steps.iter().enumerate() {
            rig.take(0, step);
            rig.gpu(0).instances.reverse();
            let rest = only_gpu(&rig, layouts);
            assert_eq!((&rest.target, &rest.steps[..]), (&plan.target, &plan.steps[done + 1..]));
        }
        assert!(only_gpu(&rig, layouts).is_done());
    });
}

#[test]
fn a_finished_layout_has_every_device_and_beyond_them_only_what_is_claimed() {
    for_random_changes(|mut rig, layouts, rng| {
        let target = clear_the_way(&mut rig, layouts, rng).target;
        rig.apply(layouts);
        let instances = &mut rig.gpu(0).instances;
        instances.retain(|it| it.claim_uid.is_none() || target.holds(&it.profile, it.placement));
        assert_eq!(&Layouts::parse(export(&rig.status, "wanted")).unwrap(), layouts);
    });
}

#[test]
fn a_change_cut_short_at_any_step_can_be_rolled_back() {
    for_random_changes(|mut rig, layouts, rng| {
        let plan = clear_the_way(&mut rig, layouts, rng);
        let original = (rig.instances(0), rig.gpu(0).mig_enabled);
        let before = BTreeMap::from([(plan.uuid, plan.before)]);
        for step in &plan.steps {
            rig.take(0, step);
            let mut failed = rig.clone();
            while let Some(step) = restore(failed.node(), &before).gpus[0].next_step() {
                failed.take(0, step);
            }
            assert_eq!((failed.instances(0), failed.gpu(0).mig_enabled), original);
        }
    });
}

#[test]
fn an_export_reads_back_to_no_change() {
    for_random_changes(|rig, _, _| {
        let exported = Layouts::parse(export(&rig.status, "wanted")).unwrap();
        assert_eq!(only_gpu(&rig, &exported).steps, []);
    });
}

#[test]
fn a_damaged_file_is_read_or_refused_in_one_printable_line() {
    let mut rig = Rig::of(&[models::A30, models::T4]);
    rig.apply(&on_all("1c.2g.12gb: 2, 1g.6gb+me: 1"));
    let sound = export(&rig.status, "wanted").into_bytes();
    let rng = &mut StdRng::seed_from_u64(6);
    for _ in 0..2000 {
        let mut file = sound.clone();
        for _ in 0..rng.random_range(1..4) {
            file[rng.random_range(0..sound.len())] =
                *b"\n\t\x1b\xff \"&*!|[]{}:-#019cg".choose(rng).unwrap();
        }
        let message = match Layouts::parse(String::from_utf8_lossy(&file))
            .map(|layouts| rig.plan(&layouts))
        {
            Ok(Ok(plan)) => plan.message(|_| Vec::new()),
            Ok(Err(refusal)) => refusal.to_string(),
            Err(error) => error.to_string(),
        };
        assert!(!message.is_empty() && !message.contains(char::is_control), "{message:?}");
    }
}
