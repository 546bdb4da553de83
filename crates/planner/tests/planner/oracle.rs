//! The planner against brute force. The rules are written here a second time, as plainly as they can be.

use std::sync::Arc;

use gpu_dra_planner::*;
use nvml_sim::models::{self, Model};
use planner_bench::fixtures::*;
use planner_bench::{packing, timings};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

const MODELS: [&Model; 5] = [
    models::A30,
    models::A100_PCIE_40GB,
    models::A100_PCIE_80GB,
    models::H100_80GB,
    models::RTX_PRO_6000,
];

#[derive(Clone, Debug)]
struct Device {
    mig: bool,
    healthy: bool,
    owner: Option<&'static str>,
    /// The request of this pod that holds it whole.
    holder: Option<usize>,
    carries_slices: bool,
    /// Instances that cannot be destroyed.
    card: ReferenceGpu,
    /// Those of them that are idle.
    kept: Vec<(&'static str, Placement)>,
}

type Node = Vec<Device>;

fn selects(selector: &Option<Selector>, index: usize, device: &Device) -> bool {
    fn holds(term: &Selector, index: usize, device: &Device) -> bool {
        match term {
            Selector::Any(terms) => terms.iter().any(|term| holds(term, index, device)),
            Selector::All(terms) => terms.iter().all(|term| holds(term, index, device)),
            Selector::Index(wanted) => *wanted == index as i64,
            Selector::MigEnabled(wanted) => *wanted == device.mig,
            other => panic!("{other} is not generated here"),
        }
    }
    selector.as_ref().is_none_or(|selector| holds(selector, index, device))
}

fn profile_for(size: &SliceSize, model: &'static Model) -> Option<&'static models::Profile> {
    match size {
        SliceSize::Profile(name) => model.profile(name),
        SliceSize::Memory(bytes) => {
            packing::plain_profiles(model).into_iter().find(|p| p.memory_mib << 20 >= *bytes)
        }
    }
}

/// The node after a grant, if the grant is allowed. Whole GPUs must be granted before slices.
fn apply(node: &Node, number: usize, want: &Want, grant: &Grant) -> Option<Node> {
    let mut node = node.clone();
    match (want, grant) {
        (Want::Gpus { count, selector }, Grant::Gpus(gpus)) if gpus.len() == *count as usize => {
            let asks_for_mode =
                matches!(selector, Some(Selector::MigEnabled(_) | Selector::All(_)));
            for &index in gpus {
                let device = &mut node[index];
                let idle =
                    device.owner.is_none() && device.holder.is_none() && !device.carries_slices;
                let allowed = selects(selector, index, device) && (!device.mig || asks_for_mode);
                (idle && device.healthy && allowed).then(|| device.holder = Some(number))?;
            }
        }
        (Want::Slice { size, selector, parent }, Grant::Slice { gpu, profile, placement }) => {
            let device = &mut node[*gpu];
            let profile =
                profile_for(size, device.card.model).filter(|wanted| wanted.name == profile)?;
            let is_home = match parent {
                None => device.owner.is_none() && device.holder.is_none(),
                Some(Parent::Request(request)) => device.holder == Some(*request),
                Some(Parent::Allocated(owner)) => device.owner == Some(owner),
            };
            (is_home && device.mig && device.healthy && selects(selector, *gpu, device))
                .then_some(())?;
            match device.kept.iter().position(|&kept| kept == (profile.name, *placement)) {
                Some(position) => drop(device.kept.remove(position)),
                None if device.card.accepts(profile, *placement) => {
                    device.card.instances.push((profile, *placement))
                }
                None => return None,
            }
        }
        _ => return None,
    }
    Some(node)
}

fn wholes_first(requests: &[Request]) -> Vec<(usize, &Want)> {
    let mut wants: Vec<_> = requests.iter().map(|request| &request.want).enumerate().collect();
    wants.sort_by_key(|(_, want)| matches!(want, Want::Slice { .. }));
    wants
}

fn is_valid(node: &Node, requests: &[Request], grants: &[Grant]) -> bool {
    let step =
        |node: Node, (number, want): (usize, &Want)| apply(&node, number, want, &grants[number]);
    grants.len() == requests.len()
        && wholes_first(requests).into_iter().try_fold(node.clone(), step).is_some()
}

fn conceivable_grants(node: &Node, want: &Want) -> Vec<Grant> {
    match want {
        Want::Gpus { count, .. } => (0..1u32 << node.len())
            .filter(|set| set.count_ones() == *count)
            .map(|set| Grant::Gpus((0..node.len()).filter(|gpu| set >> gpu & 1 == 1).collect()))
            .collect(),
        Want::Slice { size, .. } => (0..node.len())
            .filter_map(|gpu| Some((gpu, profile_for(size, node[gpu].card.model)?)))
            .flat_map(|(gpu, profile)| {
                placements(profile).map(move |at| crate::cut(gpu, profile.name, at))
            })
            .collect(),
    }
}

fn can_place(node: &Node, wants: &[(usize, &Want)]) -> bool {
    let outcomes = |&(number, want): &(usize, &Want)| -> Vec<Node> {
        conceivable_grants(node, want)
            .iter()
            .filter_map(|grant| apply(node, number, want, grant))
            .collect()
    };
    wants
        .split_first()
        .is_none_or(|(first, rest)| outcomes(first).iter().any(|node| can_place(node, rest)))
}

fn random_gpu(index: usize, model: &'static Model, rng: &mut StdRng) -> (Device, Gpu) {
    let (mig, healthy) = (rng.random_bool(0.9), rng.random_bool(0.97));
    let owner = rng.random_bool(0.1).then(|| if rng.random_bool(0.8) { "ours" } else { "theirs" });
    let mut reported = profiles(model);
    if rng.random_bool(0.3) {
        reported.iter_mut().for_each(|profile| profile.engines = None);
    }
    let mut gpu =
        Gpu::new(Arc::new(facts(model, index, mig)), Some(Arc::new(Geometry::new(reported))));
    let mut device = Device {
        mig,
        healthy,
        owner,
        holder: None,
        carries_slices: false,
        card: ReferenceGpu::new(model),
        kept: Vec::new(),
    };
    owner.inspect(|owner| gpu.dedicate(owner));
    if !healthy {
        gpu.withdraw("broken");
    }
    let density = if mig { *[0.0, 0.3, 0.6].choose(rng).unwrap() } else { 0.0 };
    for (profile, placement) in ReferenceGpu::full(model, rng).instances {
        match rng.random_bool(density).then(|| rng.random_range(0..4)) {
            None => continue,
            Some(0) => {
                gpu.offer(profile.name, placement, true);
                continue;
            }
            Some(1) => {
                gpu.offer(profile.name, placement, false);
                device.kept.push((profile.name, placement));
            }
            Some(_) => {
                gpu.occupy(profile.name, placement);
                device.carries_slices = true;
            }
        }
        device.card.instances.push((profile, placement));
    }
    (device, gpu)
}

fn random_requests(node: &Node, rng: &mut StdRng) -> Vec<Request> {
    let some_gpus = |rng: &mut StdRng| {
        Selector::Any(
            (0..node.len() as i64).filter(|_| rng.random_bool(0.7)).map(Selector::Index).collect(),
        )
    };
    let mut is_whole: Vec<bool> =
        (0..rng.random_range(1..=5)).map(|_| rng.random_bool(0.15)).collect();
    is_whole.shuffle(rng);
    let parents: Vec<usize> = (0..is_whole.len()).filter(|&number| is_whole[number]).collect();
    let request = |&is_whole: &bool| {
        if is_whole {
            let in_mig_mode = Selector::MigEnabled(true);
            let selector = match rng.random_range(0..8) {
                0 => None,
                1 => Some(some_gpus(rng)),
                2 | 3 => Some(Selector::All(vec![some_gpus(rng), in_mig_mode])),
                _ => Some(in_mig_mode),
            };
            return whole(if rng.random_bool(0.2) { 2 } else { 1 }, selector);
        }
        let device = node.choose(rng).unwrap();
        let size = match rng.random_bool(0.15) {
            true => SliceSize::Memory(rng.random_range(1..40) * crate::GIB),
            false => {
                SliceSize::Profile(device.card.model.profiles.choose(rng).unwrap().name.into())
            }
        };
        let parent = match (device.owner, parents.choose(rng)) {
            (Some("ours"), _) => Some(Parent::Allocated("ours".into())),
            (_, Some(&request)) if rng.random_bool(0.6) => Some(Parent::Request(request)),
            _ => None,
        };
        slice_with(size, rng.random_bool(0.25).then(|| some_gpus(rng)), parent)
    };
    is_whole.iter().map(request).collect()
}

fn random_node(rng: &mut StdRng) -> (Node, Vec<Gpu>) {
    let usual = *MODELS.choose(rng).unwrap();
    let gpu = |index| {
        random_gpu(index, if rng.random_bool(0.8) { usual } else { MODELS[index % 5] }, rng)
    };
    (0..3).map(gpu).unzip()
}

#[test]
fn a_plan_is_found_exactly_when_brute_force_finds_one_and_it_is_valid() {
    const CASES: u64 = 20_000;
    let mut fitting = 0;
    for seed in 0..CASES {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (node, gpus) = random_node(rng);
        let requests = random_requests(&node, rng);
        let fits = can_place(&node, &wholes_first(&requests));
        fitting += u64::from(fits);
        for policy in [Policy::Pack, Policy::Spread] {
            let planner = Planner::new(policy);
            match planner.query(&requests).unwrap().place(&gpus) {
                Ok(plan) => {
                    assert!(is_valid(&node, &requests, &plan.grants), "seed {seed}: {plan:?}")
                }
                Err(unfit) => {
                    assert!(!fits, "seed {seed}: refused with {unfit:?}");
                    let blocked_alone = |request: usize| match &requests[request].want {
                        Want::Slice { parent: Some(Parent::Request(_)), .. } => true,
                        want => !can_place(&node, &[(request, want)]),
                    };
                    assert!(
                        unfit.request().is_none_or(blocked_alone),
                        "seed {seed}: {unfit:?} blames the wrong claim"
                    );
                }
            }
            let explanation = planner.explain(&requests, [gpus.as_slice()]);
            assert_eq!(explanation.unfit.is_none(), fits, "seed {seed}: {explanation:?}");
        }
    }
    assert!(
        (CASES / 4..CASES * 3 / 4).contains(&fitting),
        "{fitting} cases fit: one outcome is hardly tested"
    );
}

#[test]
fn a_grant_passes_the_recheck_exactly_when_the_rules_allow_it() {
    for seed in 0..3000 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (node, gpus) = random_node(rng);
        let owner = rng.random_bool(0.3).then_some("ours");
        let size = SliceSize::Profile(node[0].card.model.profiles.choose(rng).unwrap().name.into());
        let any_mode = Selector::All(vec![Selector::MigEnabled(node[0].mig)]);
        let slice = slice_with(size, None, owner.map(|owner| Parent::Allocated(owner.into())));
        for Request { want, .. } in [slice, whole(1, Some(any_mode))] {
            for grant in conceivable_grants(&node, &want) {
                let passes = match &grant {
                    Grant::Gpus(given) => {
                        gpus[given[0]].can_dedicate() && node[given[0]].mig == node[0].mig
                    }
                    Grant::Slice { gpu, profile, placement } => {
                        gpus[*gpu].can_host(profile, *placement, owner)
                    }
                };
                assert_eq!(
                    passes,
                    apply(&node, 0, &want, &grant).is_some(),
                    "seed {seed}: {grant:?}"
                );
            }
        }
    }
}

#[test]
fn the_best_node_is_the_first_with_the_cheapest_plan() {
    for seed in 0..3000 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (devices, nodes): (Vec<_>, Vec<_>) = (0..4).map(|_| random_node(rng)).unzip();
        let requests = random_requests(&devices[0], rng);
        let planner = Planner::new(if seed % 2 == 0 { Policy::Pack } else { Policy::Spread });
        let place = |(node, gpus): (usize, &Vec<Gpu>)| {
            Some((node, planner.query(&requests).ok()?.place(gpus).ok()?))
        };
        let expected = nodes.iter().enumerate().filter_map(place).min_by_key(|(_, plan)| plan.cost);
        let best =
            planner.query(&requests).unwrap().best(nodes.iter().map(Vec::as_slice).enumerate());
        assert_eq!(best, expected, "seed {seed}");
    }
}

#[test]
fn claims_that_fill_a_node_to_the_last_slice_are_placed_without_overlap() {
    for seed in 0..600 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let case = match seed % 4 {
            0 => timings::choosy(rng, false),
            1 => timings::families(rng, false),
            _ => timings::exact_fill(MODELS.choose(rng).unwrap(), 8, rng),
        };
        assert_placed_without_overlap(&case, seed);
    }
}

/// Bidding finds nearly all placements, so these are the cases that the search behind it has to solve.
#[test]
fn claims_that_bidding_cannot_place_are_placed_too() {
    for seed in [427, 664, 1031, 2818] {
        assert_placed_without_overlap(
            &timings::choosy(&mut StdRng::seed_from_u64(seed), true),
            seed,
        );
    }
}

fn assert_placed_without_overlap(case: &timings::Case, seed: u64) {
    let grants = crate::place(&case.gpus, &case.requests)
        .unwrap_or_else(|unfit| panic!("seed {seed}: {unfit}"));
    let mut used = std::collections::BTreeSet::new();
    for grant in grants {
        let Grant::Slice { gpu, placement: Placement { start, size }, .. } = grant else {
            continue;
        };
        assert!((start..start + size).all(|slice| used.insert((gpu, slice))), "seed {seed}");
    }
}

#[test]
fn large_pods_on_empty_gpus_fit_exactly_when_counting_says_so() {
    let model = models::A100_PCIE_80GB;
    let (profiles, gpus) = (packing::plain_profiles(model), mig_gpus(8, model));
    let rng = &mut StdRng::seed_from_u64(0);
    for _ in 0..200 {
        let (mut counts, mut requests) = (vec![0; profiles.len()], Vec::new());
        let kinds: Vec<usize> = (0..4).map(|_| rng.random_range(0..profiles.len())).collect();
        while packing::fit_on_empty_gpus(&profiles, &counts, 8) {
            assert!(crate::place(&gpus, &requests).is_ok(), "{counts:?}");
            let kind = *kinds.choose(rng).unwrap();
            counts[kind] += 1;
            requests.push(slice(profiles[kind].name));
        }
        assert_eq!(crate::place(&gpus, &requests), Err(Unfit::NotTogether), "{counts:?}");
    }
}
