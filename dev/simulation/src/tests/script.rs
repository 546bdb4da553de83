//! Schedules that are written down step by step.

use std::time::Duration;

use gpu_dra_agent::ExistingMig;
use gpu_dra_crds::Allocation;
use gpu_dra_crds::classic::{AllocationMode, ResourceClaim};
use nvml_sim::models::A30;

use crate::agents::Node;
use crate::api::{self, Pod, uid_of};
use crate::hardware::Gpu;
use crate::promises::{Broken, Promise, Verdict, handle_of};
use crate::workload::{self, SHARED};
use crate::world::World;

pub const NODE: &str = "n0";
/// How often each script is played, with other delays of its messages.
const TIMINGS: u64 = 5;
const PATIENCE: Duration = Duration::from_secs(60);

/// Plays `script` on one node with one A30 in MIG mode, and then the calm and the drain. Nothing
/// runs until the script starts it, and no fault strikes but those that it causes.
pub fn play(script: impl Fn(&mut World) -> Verdict) {
    for timing in 0..TIMINGS {
        let mut world = World::new(timing, Default::default(), Some(Vec::new()));
        world.clock.is_stormy = false;
        let gpus = vec![Gpu::new(NODE, 0, A30, false)];
        world.nodes = vec![Node { name: NODE.into(), gpus, ..Node::default() }];
        world.api.fixtures = workload::fixtures([NODE].into_iter(), false);
        (world.settings, world.existing_mig) = (Default::default(), ExistingMig::Keep);

        let verdict = script(&mut world).and_then(|()| world.calm()).and_then(|()| world.drain());
        if let Err(Broken(promise, detail)) = verdict {
            let trace = world.trace.unwrap_or_default().join("\n");
            panic!("{trace}\n\nthe script breaks {promise:?}: {detail}");
        }
    }
}

impl World {
    /// Starts the agent and a controller, and lets them settle.
    pub fn start(&mut self) -> Verdict {
        self.start_agent(0);
        self.start_controller();
        self.wait(10)
    }

    pub fn wait(&mut self, seconds: u64) -> Verdict {
        self.run_for(Duration::from_secs(seconds))
    }

    pub fn after(&self, seconds: u64) -> Duration {
        self.clock.now + Duration::from_secs(seconds)
    }

    /// Runs until `condition` holds, and hardly any further.
    pub fn until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) -> Verdict {
        let deadline = self.clock.now + PATIENCE;
        while !condition(self) && self.clock.now < deadline {
            self.run_for(Duration::from_millis(1))?;
        }
        let in_vain = || format!("it waits in vain until {what}");
        Promise::CanBePrepared.unless((!condition(self)).then(in_vain))
    }

    pub fn gpu(&mut self) -> &mut Gpu {
        &mut self.nodes[0].gpus[0]
    }

    pub fn set_layout(&mut self, layout: Option<&str>) {
        self.nodes[0].labels.layout = layout.map(String::from);
        self.show_labels(0);
    }

    pub fn allow_switches(&mut self, on_demand: bool) {
        self.nodes[0].labels.switches_on_demand = on_demand;
        self.show_labels(0);
    }

    /// Creates a pod with a claim of its own for each of these parameters.
    pub fn add_pod(&mut self, name: &str, parameters: &[&str]) {
        let pod = self.api.put(Pod {
            metadata: api::metadata(name, None, self.clock.wall()),
            claims: parameters.iter().map(|&it| (it.into(), format!("{name}-{it}"))).collect(),
            ..Pod::default()
        });
        for (parameters, claim) in &pod.claims {
            self.create_claim(claim, parameters, Some(&pod));
        }
        let name = name.to_owned();
        self.clock.soon(move |world| world.schedule(name));
    }

    /// Like [`Self::add_pod`], and waits until it runs.
    pub fn run_pod(&mut self, name: &str, parameters: &[&str]) -> Verdict {
        self.add_pod(name, parameters);
        self.until(&format!("{name} runs"), |world| world.is_running(name))
    }

    /// Has a 1g.6gb allocated to the claim that needs no pod, so that no kubelet tells the agent of it.
    pub fn allocate_lone_claim(&mut self) -> Verdict {
        self.create_claim(SHARED, SHARED, None);
        self.api.edit(SHARED, |claim: &mut ResourceClaim| {
            claim.spec.allocation_mode = AllocationMode::Immediate;
        });
        self.until("the claim is allocated", |world| world.lone_allocation().is_some())
    }

    pub fn lone_allocation(&self) -> Option<Allocation> {
        Some(handle_of(self.api.claims.get(SHARED)?)?.allocation)
    }

    /// Waits until the claim without a pod has a CDI spec. It must not have been allocated anew.
    pub fn lone_claim_is_prepared(&mut self) -> Verdict {
        let uid = uid_of(&self.api.claims[SHARED].metadata).to_owned();
        let version = self.api.claims[SHARED].metadata.resource_version.clone();
        self.until("the claim is prepared", |world| world.nodes[0].specs.contains_key(&uid))?;
        let has_changed = self.api.claims[SHARED].metadata.resource_version != version;
        Promise::KeepsDevice.unless(has_changed.then(|| "the claim was allocated anew".into()))
    }
}
