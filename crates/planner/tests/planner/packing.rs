//! Where slices and whole GPUs go when there is a choice.

use std::sync::Arc;

use gpu_dra_planner::*;
use nvml_sim::models::*;
use planner_bench::fixtures::*;
use planner_bench::packing;

use crate::{GIB, allocate, at, cut, place};

#[test]
fn f6_seven_small_slices_share_one_gpu_and_leave_three_whole() {
    let mut nodes = [mig_gpus(4, H100_80GB)];
    for _ in 0..7 {
        assert_eq!(allocate(Policy::Pack, &mut nodes, slice("1g.10gb")), Some((0, 0)));
    }
    for gpu in 1..4 {
        assert_eq!(allocate(Policy::Pack, &mut nodes, slice("7g.80gb")), Some((0, gpu)));
    }
}

#[test]
fn small_slices_leave_room_for_a_large_one_on_every_model() {
    for model in ALL.into_iter().filter(|model| !model.profiles.is_empty()) {
        let profiles = packing::plain_profiles(model);
        let (small, half) = (profiles[0], profiles[profiles.len() - 2]);
        let mut nodes = [mig_gpus(1, model)];
        for _ in half.slices()..profiles[profiles.len() - 1].slices() {
            allocate(Policy::Pack, &mut nodes, slice(small.name)).unwrap();
        }
        assert!(allocate(Policy::Pack, &mut nodes, slice(half.name)).is_some(), "{}", model.key);
    }
}

#[test]
fn a_burst_of_303_slices_touches_at_most_48_gpus() {
    for seed in 0..20 {
        assert!((44..=48).contains(&packing::gpus_touched_by_burst(seed)), "seed {seed}");
    }
}

#[test]
fn the_planner_turns_away_less_than_simple_least_loss_and_far_less_than_first_fit() {
    let rows = packing::MIXES.map(|mix| packing::measure(mix, 0..1, 6000));
    let total = |policy: fn(&packing::Row) -> f64| rows.iter().map(policy).sum::<f64>();
    assert!(total(|row| row.planner) < total(|row| row.least_loss));
    for row in rows {
        assert!(row.planner < 0.75 * row.original, "{row}");
    }
}

#[test]
fn room_is_kept_for_the_profile_that_is_asked_for() {
    // A 3g must take the last place of either a 4g or a 7g.
    let mut gpus = mig_gpus(2, A100_PCIE_80GB);
    gpus[0].occupy("3g.40gb", at(4, 4));
    let mut planner = Planner::new(Policy::Pack);
    for (popular, expected) in
        [("7G.80GB", cut(0, "3g.40gb", at(0, 4))), ("4g.40gb", cut(1, "3g.40gb", at(4, 4)))]
    {
        let pod = [slice(popular)];
        (0..2000).for_each(|_| planner.note_demand(&pod));
        let plan = planner.query(&[slice("3g.40gb")]).unwrap().place(&gpus).unwrap();
        assert_eq!(plan.grants, [expected], "after demand for {popular}");
    }
}

#[test]
fn spreading_takes_every_node_and_then_every_gpu_before_it_shares_one() {
    let mut nodes = [mig_gpus(2, A100_PCIE_80GB), mig_gpus(2, A100_PCIE_80GB)];
    let assignments =
        [(); 5].map(|()| allocate(Policy::Spread, &mut nodes, slice("1g.10gb")).unwrap());
    assert_eq!(assignments, [(0, 0), (1, 0), (0, 1), (1, 1), (0, 0)]);
}

#[test]
fn whole_gpus_fill_a_node_when_packing_and_alternate_when_spreading() {
    for (policy, expected) in [(Policy::Pack, [1, 1, 0]), (Policy::Spread, [0, 0, 1])] {
        let mut nodes = [plain_gpus(3, T4), plain_gpus(3, T4)];
        nodes[1][0].dedicate("earlier");
        assert_eq!(
            [(); 3].map(|()| allocate(policy, &mut nodes, whole(1, None)).unwrap().0),
            expected
        );
    }
}

#[test]
fn a_whole_gpu_claim_gets_the_least_capable_gpu_that_matches() {
    let mut nodes = [H200, H100_80GB, A100_PCIE_80GB, T4, L4].map(|model| plain_gpus(1, model));
    let large = || whole(1, Some(Selector::Memory(Comparison::GreaterThan, 16 * GIB)));
    assert_eq!(
        [(); 4].map(|()| allocate(Policy::Pack, &mut nodes, large()).unwrap().0),
        [4, 2, 1, 0]
    );
}

fn wired(groups: &[(Option<u32>, u32)]) -> Vec<Gpu> {
    let gpu = |(index, &(nvlink_group, numa_node))| {
        let facts =
            GpuFacts { nvlink_group, numa_node: Some(numa_node), ..facts(H100_NVL, index, false) };
        Gpu::new(Arc::new(facts), None)
    };
    groups.iter().enumerate().map(gpu).collect()
}

#[test]
fn several_gpus_share_nvlink_if_they_can_and_else_a_numa_node() {
    let mut gpus = wired(&[(None, 0), (None, 1), (Some(7), 0), (None, 1), (Some(7), 1)]);
    assert_eq!(place(&gpus, &[whole(2, None)]), Ok(vec![Grant::Gpus(vec![2, 4])]));
    gpus[2].dedicate("other");
    assert_eq!(place(&gpus, &[whole(2, None)]), Ok(vec![Grant::Gpus(vec![1, 3])]));

    let mut nodes =
        [wired(&[(None, 0), (None, 1)]), wired(&[(None, 0), (None, 0)]), wired(&[(Some(0), 0); 2])];
    assert_eq!(
        [(); 3].map(|()| allocate(Policy::Pack, &mut nodes, whole(2, None)).unwrap().0),
        [2, 1, 0]
    );
}

#[test]
fn a_single_gpu_does_not_break_up_a_linked_pair() {
    let mut gpus = wired(&[(Some(0), 0), (Some(0), 0), (Some(1), 0), (Some(1), 0)]);
    gpus[2].dedicate("other");
    assert_eq!(place(&gpus, &[whole(1, None)]), Ok(vec![Grant::Gpus(vec![3])]));
}

#[test]
fn asking_by_size_gets_each_model_s_smallest_plain_profile_with_that_much_usable_memory() {
    let cases = [
        (A100_PCIE_40GB, 8, "1g.10gb"),
        (A100_PCIE_80GB, 8, "1g.10gb"),
        (H100_80GB, 8, "1g.10gb"),
        (A100_PCIE_80GB, 10, "1g.20gb"),
        (A100_PCIE_80GB, 20, "3g.40gb"),
        (A30, 8, "2g.12gb"),
        (RTX_PRO_6000, 0, "1g.24gb"),
    ];
    for (model, gibibytes, expected) in cases {
        let grants = place(
            &mig_gpus(1, model),
            &[slice_with(SliceSize::Memory(gibibytes * GIB), None, None)],
        )
        .unwrap();
        assert!(
            matches!(&grants[0], Grant::Slice { profile, .. } if profile == expected),
            "{grants:?}"
        );
    }
}

#[test]
fn asking_by_size_prefers_the_model_that_wastes_least_unless_a_selector_says_otherwise() {
    let mut nodes = [H200, A100_PCIE_80GB, A100_PCIE_40GB].map(|model| mig_gpus(1, model));
    let small = |selector| slice_with(SliceSize::Memory(4 * GIB), selector, None);
    assert_eq!(allocate(Policy::Pack, &mut nodes, small(None)), Some((2, 0)));
    assert_eq!(
        allocate(Policy::Pack, &mut nodes, small(Some(Selector::ProductName("h200".into())))),
        Some((0, 0))
    );
}
