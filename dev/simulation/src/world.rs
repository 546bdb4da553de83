//! One schedule: the cluster, and its three acts.

use std::collections::BTreeMap;
use std::time::Duration;

use gpu_dra_agent::ExistingMig;
use gpu_dra_crds::Allocation;
use gpu_dra_engine::{Settings, Strategy};
use gpu_dra_kube::{Change, Kind, Object};
use nvml_sim::models::{A30, Model, T4};

use crate::agents::Node;
use crate::api::{Api, name_of};
use crate::clock::Clock;
use crate::controllers::Controller;
use crate::describe;
use crate::faults::Weather;
use crate::hardware::{Gpu, Maker};
use crate::kubelet::Caller;
use crate::policies::Policies;
use crate::promises::{Promise, Verdict, handle_of};
use crate::workload::{self, SHARED};
use crate::{Sabotage, Tally, Variant};

const STORM: Duration = Duration::from_secs(40);
/// Longer than any fault lasts, plus the longest that the product waits before it tries again.
const CALM: Duration = Duration::from_secs(120);
/// Longer than the agent keeps a prepare waiting.
const PROBE: Duration = Duration::from_secs(45);
/// For the next pod to start, or for the last traces to go.
const PATIENCE: Duration = Duration::from_secs(600);
const TICK: Duration = Duration::from_secs(3);
/// Far more than any schedule needs.
const MAX_STEPS: u64 = 200_000;

pub(crate) struct World {
    pub clock: Clock,
    pub api: Api,
    /// By a number that grows with each start.
    pub controllers: BTreeMap<u64, Controller>,
    pub nodes: Vec<Node>,
    pub settings: Settings,
    pub existing_mig: ExistingMig,
    pub policies: Option<Policies>,
    pub weather: Weather,
    pub sabotage: Option<Sabotage>,
    /// By a claim's uid: every allocation that it has had.
    pub allocations: BTreeMap<String, Vec<Allocation>>,
    pub pods_created: u32,
    pub tally: Tally,
    pub trace: Option<Vec<String>>,
    last_write: Duration,
}

impl World {
    pub fn new(
        seed: u64,
        Variant { v1, policies, sabotage }: Variant,
        trace: Option<Vec<String>>,
    ) -> Self {
        let mut clock = Clock::new(seed);
        // Few and small GPUs, so that claims keep meeting on the same slices.
        let models: &[&Model] = clock.pick(&[&[A30][..], &[A30], &[A30, A30], &[A30, T4]]);
        let (names, repeats_uuids) = (clock.pick(&[&["n0"][..], &["n0", "n1"]]), clock.chance(0.5));
        let node = |&name: &&str| {
            let gpus =
                (0..).zip(models).map(|(index, model)| Gpu::new(name, index, model, repeats_uuids));
            Node { name: name.into(), gpus: gpus.collect(), ..Node::default() }
        };
        let mut api = Api::default();
        api.fixtures = workload::fixtures(names.iter().copied(), v1);
        api.is_v1 = v1;
        api.ignores_versions = sabotage == Some(Sabotage::NoVersionFence);
        let mut world = Self {
            policies: None,
            api,
            controllers: BTreeMap::new(),
            nodes: names.iter().map(node).collect(),
            settings: Settings {
                placement: clock.pick(&[
                    Strategy::Pack,
                    Strategy::Pack,
                    Strategy::Spread,
                    Strategy::Scheduler,
                ]),
                starvation_after: Duration::from_secs(clock.pick(&[5, 60])),
                bind_timeout: Duration::from_secs(clock.pick(&[5, 30])),
                mode_dwell: Duration::from_secs(clock.pick(&[5, 60])),
                ..Settings::default()
            },
            existing_mig: clock.pick(&[
                ExistingMig::Keep,
                ExistingMig::Reclaim,
                ExistingMig::Ignore,
            ]),
            weather: Weather::new(&mut clock),
            sabotage,
            allocations: BTreeMap::new(),
            pods_created: 0,
            tally: Tally::default(),
            trace,
            last_write: Duration::ZERO,
            clock,
        };
        if policies {
            world.set_policies();
        }
        world
    }

    pub fn play(&mut self) -> Verdict {
        self.storm()?;
        self.calm()?;
        self.drain()
    }

    fn storm(&mut self) -> Verdict {
        self.label_nodes();
        note!(self, "STORM with {:?} and --existing-mig {:?}", self.settings, self.existing_mig);
        for node in 0..self.nodes.len() {
            if self.clock.chance(0.2) {
                self.cut_by_hand(node, 0, STORM / 2);
            }
            self.start_agent(node);
        }
        self.start_controller();
        self.plan_workload();
        self.run_for(STORM)
    }

    pub fn calm(&mut self) -> Verdict {
        note!(self, "CALM");
        self.clock.is_stormy = false;
        self.run_for(CALM)?;
        self.wait_until_none(CALM, Promise::WholeGangs, |it| it.partly_allocated_gang())?;
        Promise::KeepsDevice.unless(self.container_without_daemon())?;
        for (name, claim) in self.api.claims.clone() {
            if let Some(handle) = handle_of(&claim) {
                self.prepare(self.node_named(&handle.node), &claim, Caller::Probe(name));
            }
        }
        let is_probing = |world: &mut Self| {
            let mut callers = world.nodes.iter().flat_map(|node| node.kubelet.calls.values());
            callers
                .any(|caller| matches!(caller, Caller::Probe(_)))
                .then(|| "a prepare gets no answer".into())
        };
        self.wait_until_none(PROBE, Promise::CanBePrepared, is_probing)
    }

    pub fn drain(&mut self) -> Verdict {
        note!(self, "DRAIN");
        while !self.api.pods.is_empty() {
            let before = self.api.pods.len();
            let mut waited = Duration::ZERO;
            while self.api.pods.len() == before {
                let stuck = || format!("{:?} never run", self.api.pods.keys());
                Promise::CanBePrepared.unless((waited >= PATIENCE).then(stuck))?;
                self.make_room();
                self.run_for(TICK)?;
                waited += TICK;
            }
        }
        self.wait_until_none(PATIENCE, Promise::NothingLeft, |world| {
            world.make_room();
            world.leftover().or_else(|| world.reserved_room())
        })?;

        self.run_for(5 * TICK)?;
        let settled = self.clock.now;
        self.run_for(8 * TICK)?;
        Promise::ComesToRest
            .unless((self.last_write > settled).then(|| "an empty cluster is written to".into()))?;
        Promise::NothingLeft.unless(self.leftover())
    }

    /// Deletes the pods that have got to run, and clears away what is not gpu-dra's to remove.
    fn make_room(&mut self) {
        let running: Vec<String> =
            self.api.pods.keys().filter(|pod| self.is_running(pod)).cloned().collect();
        running.iter().for_each(|pod| self.delete_pod(pod, false));
        self.delete_lone_members();
        match self.pods_naming(SHARED).is_empty() {
            true => self.api.delete_claim(SHARED),
            false => self.create_claim(SHARED, SHARED, None),
        }
        (0..self.nodes.len()).for_each(|node| self.clear_layout(node));
        let reclaims = self.existing_mig == ExistingMig::Reclaim;
        // Reclaiming neither empties a GPU for a switch, nor finishes dividing an instance whose record is lost.
        let needs_help =
            |node: &&mut Node| !reclaims || node.labels.switches_on_demand || node.has_forgotten;
        for node in self.nodes.iter_mut().filter(needs_help) {
            for gpu in &mut node.gpus {
                let is_held = |serial| {
                    node.kubelet
                        .holds()
                        .any(|it| (it.gpu, it.instance) == (gpu.index, Some(serial)))
                };
                gpu.instances
                    .retain(|instance| instance.maker == Maker::Agent || is_held(instance.serial));
            }
        }
    }

    fn wait_until_none(
        &mut self,
        most: Duration,
        promise: Promise,
        obstacle: impl Fn(&mut Self) -> Option<String>,
    ) -> Verdict {
        let deadline = self.clock.now + most;
        while obstacle(self).is_some() && self.clock.now < deadline {
            self.run_for(TICK)?;
        }
        promise.unless(obstacle(self))
    }

    pub fn run_for(&mut self, span: Duration) -> Verdict {
        let end = self.clock.now + span;
        self.announce_changes()?;
        while let Some(step) = self.clock.next_before(end) {
            self.tally.steps += 1;
            Promise::ComesToRest
                .unless((self.tally.steps > MAX_STEPS).then(|| "the steps do not end".into()))?;
            step(self)?;
            self.announce_changes()?;
        }
        Ok(())
    }

    /// Checks what the last step wrote to the API server, and hands it to the watches.
    fn announce_changes(&mut self) -> Verdict {
        for (kind, change) in std::mem::take(&mut self.api.changes) {
            note!(self, "  stored: {}", describe::change(&change));
            self.last_write = self.clock.now;
            self.tell_controllers(kind, &change);
            if matches!(kind, Kind::Claim | Kind::Pod) {
                self.clock.soon(Self::collect_garbage);
            }
            match change {
                Change::Applied(Object::Claim(_)) => {
                    self.check_claims()?;
                    self.check_limit()?;
                }
                Change::Applied(Object::NodeState(state)) => {
                    self.check_ledgers()?;
                    self.note_plans(&state);
                    self.show_state(self.node_named(name_of(&state.metadata)), Some(state));
                }
                Change::Deleted(Object::Quota(_)) => self.excuse_the_limit(),
                Change::Deleted(Object::NodeState(state)) => {
                    self.show_state(self.node_named(name_of(&state.metadata)), None);
                }
                _ => {}
            }
        }
        Ok(())
    }
}
