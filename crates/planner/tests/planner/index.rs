//! The shortlist against a scan of every node.

use gpu_dra_planner::*;
use nvml_sim::models::{A30, A100_PCIE_80GB};
use planner_bench::fixtures::*;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::allocate;

#[test]
fn the_shortlist_has_the_node_that_a_full_scan_picks_for_one_device() {
    const NODES: usize = 60;
    let name = |number: usize| format!("{number:02}");
    let empty = |number: usize| match number % 3 {
        0 => plain_gpus(2, A100_PCIE_80GB),
        1 => mig_gpus(2, A30),
        _ => mig_gpus(3, A100_PCIE_80GB),
    };
    let profiles = ["1g.10gb", "2g.20gb", "3g.40gb", "7g.80gb", "1g.6gb", "2g.12gb"];
    let requests = Vec::from_iter(profiles.map(slice).into_iter().chain([whole(1, None)]));
    for (seed, policy) in [(1, Policy::Pack), (2, Policy::Spread)] {
        let (mut rng, mut index) = (StdRng::seed_from_u64(seed), NodeIndex::new(policy));
        let mut nodes = Vec::from_iter((0..NODES).map(empty));
        (0..NODES).for_each(|number| index.update(&name(number), &[], &nodes[number]));
        for _ in 0..600 {
            let (request, closed) = (requests.choose(&mut rng).unwrap(), rng.random_range(0..7));
            let is_open = |number: &usize| number % 7 != closed;
            let shortlist = index.shortlist(|it| is_open(&it.parse().unwrap()));
            assert!(shortlist.len() < NODES * 2 / 3, "{shortlist:?}");
            let best = |numbers: Vec<usize>| {
                let planner = Planner::new(policy);
                let mut query = planner.query(std::slice::from_ref(request)).unwrap();
                query.best(numbers.into_iter().map(|it| (it, &nodes[it][..])))
            };
            assert_eq!(
                best(shortlist.iter().map(|it| it.parse().unwrap()).collect()),
                best((0..NODES).filter(is_open).collect())
            );

            let before = nodes.clone();
            allocate(policy, &mut nodes, request.clone());
            if rng.random_ratio(1, 10) {
                let number = rng.random_range(0..NODES);
                nodes[number] = empty(number);
            }
            for number in (0..NODES).filter(|it| before[*it] != nodes[*it]) {
                index.update(&name(number), &before[number], &nodes[number]);
            }
        }
    }
}
