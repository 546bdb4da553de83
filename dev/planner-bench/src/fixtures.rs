//! The simulator's GPU models in the planner's terms, and short ways to write requests.

use std::sync::Arc;

use gpu_dra_planner::{
    Engines, Geometry, Gpu, GpuFacts, Parent, Placement, Profile, Request, Selector, SliceSize,
    Want,
};
use nvml_sim::models::{self, Model};

pub fn placements(profile: &models::Profile) -> impl Iterator<Item = Placement> {
    profile.starts().map(|start| Placement { start, size: profile.size })
}

/// As an agent would report them.
pub fn profiles(model: &Model) -> Vec<Profile> {
    let report = |profile: &models::Profile| {
        let [copy, decoder, encoder, jpeg, ofa] = profile.engines;
        Profile {
            name: profile.name.into(),
            placements: placements(profile).collect(),
            max_instances: Some(profile.max_instances()),
            memory_bytes: Some(profile.memory_mib << 20),
            engines: Some(Engines { copy, decoder, encoder, jpeg, ofa }),
        }
    };
    model.profiles.iter().map(report).collect()
}

pub fn facts(model: &Model, index: usize, mig_enabled: bool) -> GpuFacts {
    GpuFacts {
        index: index as u32,
        uuid: format!("GPU-{index}"),
        product_name: model.product_name.into(),
        memory_bytes: model.memory_mib << 20,
        mig_enabled,
        mig_capable: Some(!model.profiles.is_empty()),
        cuda_compute_capability: format!(
            "{}.{}",
            model.compute_capability.0, model.compute_capability.1
        ),
        ..GpuFacts::default()
    }
}

/// Empty GPUs in MIG mode.
pub fn mig_gpus(count: usize, model: &Model) -> Vec<Gpu> {
    let geometry = Arc::new(Geometry::new(profiles(model)));
    (0..count)
        .map(|index| Gpu::new(Arc::new(facts(model, index, true)), Some(geometry.clone())))
        .collect()
}

/// Idle GPUs with MIG off.
pub fn plain_gpus(count: usize, model: &Model) -> Vec<Gpu> {
    (0..count).map(|index| Gpu::new(Arc::new(facts(model, index, false)), None)).collect()
}

pub fn slice(profile: &str) -> Request {
    slice_with(SliceSize::Profile(profile.into()), None, None)
}

pub fn child(profile: &str, parent: Parent) -> Request {
    slice_with(SliceSize::Profile(profile.into()), None, Some(parent))
}

pub fn slice_with(size: SliceSize, selector: Option<Selector>, parent: Option<Parent>) -> Request {
    Request { name: "slice".into(), want: Want::Slice { size, selector, parent } }
}

pub fn whole(count: u32, selector: Option<Selector>) -> Request {
    Request { name: "gpu".into(), want: Want::Gpus { count, selector } }
}

/// Whole GPUs in MIG mode, to cut slices from.
pub fn parent(count: u32) -> Request {
    whole(count, Some(Selector::MigEnabled(true)))
}

/// The instances on one GPU, with the hardware's rules written out plainly and apart from the planner's.
#[derive(Clone, Debug)]
pub struct ReferenceGpu {
    pub model: &'static Model,
    pub instances: Vec<(&'static models::Profile, Placement)>,
}

impl ReferenceGpu {
    pub fn new(model: &'static Model) -> Self {
        Self { model, instances: Vec::new() }
    }

    pub fn accepts(&self, profile: &models::Profile, at: Placement) -> bool {
        let apart = |other: Placement| {
            other.start + other.size <= at.start || at.start + at.size <= other.start
        };
        let alike =
            self.instances.iter().filter(|(other, _)| other.name == profile.name).count() as u32;
        let engines_suffice = |kind: usize| {
            let in_use: u32 = self.instances.iter().map(|(other, _)| other.engines[kind]).sum();
            self.model
                .profiles
                .last()
                .is_some_and(|whole| in_use + profile.engines[kind] <= whole.engines[kind])
        };
        self.instances.iter().all(|&(_, other)| apart(other))
            && placements(profile).any(|allowed| allowed == at)
            && alike < profile.max_instances()
            && (0..profile.engines.len()).all(engines_suffice)
    }

    /// A card with random instances, to which no more can be added.
    pub fn full(model: &'static Model, rng: &mut impl rand::Rng) -> Self {
        use rand::seq::IndexedRandom;
        let mut card = Self::new(model);
        loop {
            let all = model
                .profiles
                .iter()
                .flat_map(|profile| placements(profile).map(move |at| (profile, at)));
            let possible: Vec<_> = all.filter(|&(profile, at)| card.accepts(profile, at)).collect();
            let Some(&instance) = possible.choose(rng) else { return card };
            card.instances.push(instance);
        }
    }
}
