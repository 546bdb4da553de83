//! Nodes, and on each the real [`Agent`] with its steps carried out on model hardware and a model disk.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use gpu_dra_agent::{
    Agent, Checkpoint, Config, Device, Driver, Event, GpuResult, GpuStep, LiveClaim, NodeSettings,
    Now, Step, StepError, StepResult, Stored,
};
use gpu_dra_crds::{DraApi, NodeAllocationState};
use gpu_dra_nvml::{Error, ErrorKind};
use gpu_dra_sharing::Settings;

use crate::describe;
use crate::hardware::Gpu;
use crate::kubelet::Kubelet;
use crate::promises::Verdict;
use crate::world::World;
use crate::{Fault, Sabotage};

#[derive(Default)]
pub(crate) struct Node {
    pub name: String,
    pub gpus: Vec<Gpu>,
    pub agent: Option<Process>,
    pub kubelet: Kubelet,
    pub checkpoint: Option<Checkpoint>,
    /// The CDI specs, by the claim's uid.
    pub specs: BTreeMap<String, Vec<Device>>,
    /// The uids of the claims whose MPS control daemon runs.
    pub daemons: BTreeSet<String>,
    /// A checkpoint has been lost in this boot, and with it the only record of what was set for sharing.
    pub has_forgotten: bool,
    /// What the Node's labels say.
    pub labels: NodeSettings,
    pub boots: u32,
    pub disk_full_until: Duration,
    pub watch_stalled_until: Duration,
    /// Until then a listing of the CDI specs gets no answer.
    pub listing_hung_until: Duration,
    /// Until then the scheduler keeps pods away, for a reason that the controller cannot see.
    pub refused_until: Duration,
}

pub(crate) struct Process {
    id: u64,
    agent: Agent,
    watch: VecDeque<Option<Box<NodeAllocationState>>>,
    alarm: Option<Duration>,
    /// Under sabotage: the checkpoint that was confirmed and is not on disk yet.
    unflushed: Option<Checkpoint>,
}

/// One run of an agent on the node with this index.
#[derive(Clone, Copy)]
struct Pid {
    node: usize,
    id: u64,
}

impl World {
    pub fn start_agent(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if node.agent.is_some() {
            return;
        }
        note!(self, "agent {} starts", node.name);
        let mut config = Config::new(&node.name, &node.boots.to_string());
        (config.existing_mig, config.fault_hold) = (self.existing_mig, Duration::from_secs(15));
        config.follows_layouts = node.labels.layout.is_some();
        config.dra_api = Some(if self.api.is_v1 { DraApi::V1 } else { DraApi::Classic });
        let agent =
            Agent::new(config, Stored { checkpoint: node.checkpoint.clone(), damage: None });
        let pid = Pid { node: index, id: self.clock.serial() };
        node.agent = Some(Process {
            id: pid.id,
            agent,
            watch: VecDeque::new(),
            alarm: None,
            unflushed: None,
        });
        let state = self.api.states.get(&node.name).cloned();
        if self.api.is_v1 {
            self.tell(pid, Event::Mode(gpu_dra_model::Mode::Controller));
            self.tell(pid, Event::Slices(Vec::new()));
        }
        self.show_state(index, state.map(Box::new));
        self.show_labels(index);
        self.show_layouts(index);
        self.let_agent_decide(pid);
    }

    /// Its steps on the node end with it. Its requests to the API server may still land.
    pub fn kill_agent(&mut self, index: usize) {
        self.nodes[index].agent = None;
        self.fail_kubelet_calls(index);
        self.clock.within(10..8000, move |world| {
            world.start_agent(index);
            Ok(())
        });
    }

    /// Returns whether an agent is there to hear it.
    pub fn tell_agent(&mut self, node: usize, event: Event) -> bool {
        let pid = self.nodes[node].agent.as_ref().map(|process| Pid { node, id: process.id });
        pid.inspect(|&pid| self.tell(pid, event)).is_some()
    }

    pub fn show_state(&mut self, node: usize, state: Option<Box<NodeAllocationState>>) {
        if let Some(process) = &mut self.nodes[node].agent {
            process.watch.push_back(state);
            let pid = Pid { node, id: process.id };
            self.clock.soon(move |world| world.deliver_state(pid));
        }
    }

    fn deliver_state(&mut self, pid: Pid) -> Verdict {
        let resumes = self.nodes[pid.node].watch_stalled_until.max(self.api.away_until);
        if resumes > self.clock.now {
            let time = resumes + self.clock.delay();
            self.clock.at(time, move |world| world.deliver_state(pid));
        } else if let Some(state) = self.process(pid).and_then(|process| process.watch.pop_front())
        {
            let version =
                state.as_ref().and_then(|state| state.metadata.resource_version.as_deref());
            note!(
                self,
                "agent {} sees its NodeState v{}",
                self.nodes[pid.node].name,
                version.unwrap_or(" none")
            );
            self.tell(pid, Event::NodeState(state));
        }
        Ok(())
    }

    fn process(&mut self, pid: Pid) -> Option<&mut Process> {
        self.nodes[pid.node].agent.as_mut().filter(|process| process.id == pid.id)
    }

    fn agent_time(&self) -> Now {
        Now { elapsed: self.clock.now, wall: self.clock.wall() }
    }

    fn tell(&mut self, pid: Pid, event: Event) {
        let now = self.agent_time();
        if let Some(process) = self.process(pid) {
            process.agent.observe(event, now);
            self.let_agent_decide(pid);
        }
    }

    fn let_agent_decide(&mut self, pid: Pid) {
        let now = self.agent_time();
        let Some(process) = self.process(pid) else { return };
        let decision = process.agent.decide(now);
        if let Some(time) =
            decision.wake_at.filter(|&time| process.alarm.is_none_or(|alarm| time < alarm))
        {
            process.alarm = Some(time);
            self.clock.at(time, move |world| {
                if world
                    .process(pid)
                    .and_then(|process| process.alarm.take_if(|alarm| *alarm == time))
                    .is_some()
                {
                    world.let_agent_decide(pid);
                }
                Ok(())
            });
        }
        for step in decision.steps {
            let hung_until = match step {
                Step::Gpu { index, .. } => self.nodes[pid.node].gpus[index as usize].hung_until,
                Step::ListSpecs => self.nodes[pid.node].listing_hung_until,
                _ => Duration::ZERO,
            };
            let time = hung_until.max(self.clock.now) + self.clock.delay();
            self.clock.at(time, move |world| world.perform(pid, step));
        }
    }

    /// A step takes effect at one moment, and the agent hears of it at a later one.
    fn perform(&mut self, pid: Pid, step: Step) -> Verdict {
        let outlives_agent = matches!(step, Step::CreateNodeState | Step::PublishStatus { .. });
        if !outlives_agent && self.process(pid).is_none() {
            return Ok(());
        }
        let is_routine = matches!(
            step,
            Step::ListSpecs
                | Step::Share { is_recheck: true, .. }
                | Step::Gpu { step: GpuStep::Scan, .. }
        );
        let description = if self.trace.is_some() { describe::step(&step) } else { String::new() };
        let event = match step {
            Step::Answer { call, result } => {
                note!(self, "agent {}: answers call {call}: {result:?}", self.nodes[pid.node].name);
                return self.prepare_answered(
                    pid.node,
                    call,
                    result.map(drop).map_err(|it| it.to_string()),
                );
            }
            Step::Gpu { index, step } => {
                Event::GpuDone { index, result: self.touch_gpu(pid.node, index, &step)? }
            }
            Step::Share { uid, settings, .. } => {
                let modes = settings.values().flat_map(Settings::compute_modes);
                let gpus = modes.map(|(uuid, _)| uuid.to_owned()).collect();
                let mps = settings.values().any(|it| matches!(it, Settings::Mps(_)));
                self.share(pid.node, uid, gpus, mps)?
            }
            Step::Unshare { uid, shares, .. } => {
                let gpus = shares.values().flat_map(|it| it.gpus.clone()).collect();
                self.unshare(pid.node, uid, gpus, shares.values().any(|it| it.mps))?
            }
            Step::FindPods(claim) => {
                Event::PodsFound { pods: self.pods_naming(&claim.name), uid: claim.uid }
            }
            Step::SetLayoutState(state) => {
                self.nodes[pid.node].labels.layout_state = Some(state.as_str().into());
                self.show_labels(pid.node);
                if state.as_str() == "success" {
                    self.invite(Fault::LayoutChanged);
                }
                Event::Labelled(Ok(()))
            }
            Step::SaveCheckpoint(checkpoint) => Event::Saved(self.save(pid, checkpoint)),
            Step::ReadClaim { .. } | Step::CreateNodeState | Step::PublishStatus { .. } => {
                self.request(pid.node, step)
            }
            _ => self.nodes[pid.node].perform(step, self.clock.now),
        };
        note!(
            self,
            "agent {}: {description}: {}",
            self.nodes[pid.node].name,
            describe::event(&event)
        );
        self.clock.soon(move |world| {
            world.tell(pid, event);
            Ok(())
        });
        if !is_routine {
            self.tempt_fate();
        }
        Ok(())
    }

    fn touch_gpu(
        &mut self,
        node: usize,
        index: u32,
        step: &GpuStep,
    ) -> Result<gpu_dra_nvml::Result<GpuResult>, crate::promises::Broken> {
        let now = self.clock.now;
        self.check_gpu_step(node, index, step)?;
        let in_use = self.nodes[node].kubelet.cuda_users(index);
        let gpu = &mut self.nodes[node].gpus[index as usize];
        let creates = matches!(
            step,
            GpuStep::CreateGpuInstance(..)
                | GpuStep::CreateComputeInstance(_)
                | GpuStep::CreatePart(..)
        );
        if creates && gpu.creates_fail_until > now {
            // A call that fails may have had its effect all the same.
            if self.clock.chance(0.3) {
                let _ = gpu.perform(step, &in_use, now);
            }
            return Ok(Err(Error { call: "the model", kind: ErrorKind::ResetRequired }));
        }
        let mut result = gpu.perform(step, &in_use, now);
        let processes = match &mut result {
            Ok(GpuResult::Scanned(scan)) => &mut scan.processes,
            Ok(GpuResult::Processes(processes)) => processes,
            _ => return Ok(result),
        };
        let Node { gpus, kubelet, .. } = &self.nodes[node];
        let holds = kubelet.holds().filter(|hold| hold.gpu == index);
        processes.extend(holds.filter_map(|hold| gpus[index as usize].access_of(hold)));
        Ok(result)
    }

    fn save(&mut self, pid: Pid, checkpoint: Checkpoint) -> StepResult {
        let checkpoint = Checkpoint::decode(&checkpoint.encode()).expect("a checkpoint reads back");
        if self.sabotage == Some(Sabotage::CheckpointLast) {
            self.process(pid)
                .into_iter()
                .for_each(|process| process.unflushed = Some(checkpoint.clone()));
            self.clock.within(500..2000, move |world| {
                if let Some(checkpoint) =
                    world.process(pid).and_then(|process| process.unflushed.take())
                {
                    world.nodes[pid.node].store(checkpoint);
                }
                Ok(())
            });
            return Ok(());
        }
        let node = &mut self.nodes[pid.node];
        let is_full = node.disk_full_until > self.clock.now;
        // It may fail after the rename, when the folder is synced.
        if !is_full || self.clock.chance(0.2) {
            node.store(checkpoint);
        }
        if is_full { Err(StepError::Failed("no space left".into())) } else { Ok(()) }
    }

    fn request(&mut self, node: usize, step: Step) -> Event {
        let is_lost = self.loses_a_reply();
        let name = &self.nodes[node].name;
        let reach = if self.api.away_until > self.clock.now {
            Err(StepError::Failed("connection refused".into()))
        } else {
            Ok(())
        };
        let reply = if is_lost { Err(StepError::Failed("timed out".into())) } else { Ok(()) };
        match step {
            Step::ReadClaim { ticket, claim } if self.api.is_v1 => {
                let state =
                    self.api.states.get(name).cloned().ok_or(StepError::Failed("not found".into()));
                let live = state.and_then(|it| LiveClaim::in_ledger(it, &claim, name));
                Event::ClaimRead { ticket, result: reach.and(reply).and(live) }
            }
            Step::ReadClaim { ticket, claim } => {
                let live = LiveClaim::of(self.api.claims.get(&claim.name), &claim.uid, name);
                let result =
                    reach.and(reply).and(live.map_err(|it| StepError::Failed(it.to_string())));
                Event::ClaimRead { ticket, result }
            }
            Step::PublishStatus { version, status } => Event::Published(
                reach.and_then(|()| self.api.publish(name, &version, status)).and(reply),
            ),
            _ => Event::Published(reach.and_then(|()| self.api.create_state(name)).and(reply)),
        }
    }
}

impl Node {
    fn store(&mut self, checkpoint: Checkpoint) {
        self.checkpoint = Some(checkpoint).filter(|checkpoint| !checkpoint.is_empty());
    }

    fn perform(&mut self, step: Step, now: Duration) -> Event {
        match step {
            Step::ListSpecs => Event::SpecsListed(Ok(self.specs.keys().cloned().collect())),
            Step::WriteSpec { .. } if self.disk_full_until > now => {
                Event::SpecChanged(Err(StepError::Failed("no space left".into())))
            }
            Step::WriteSpec { uid, devices } => {
                self.specs.insert(uid, devices);
                Event::SpecChanged(Ok(()))
            }
            Step::RemoveSpec { uid } => {
                self.specs.remove(&uid);
                Event::SpecChanged(Ok(()))
            }
            Step::FindContainers(claims) => {
                let running = |uid: &String| self.kubelet.holds().any(|hold| hold.claim == *uid);
                Event::ContainersFound(claims.into_keys().filter(running).collect())
            }
            Step::LoadDriver => Event::DriverLoaded(Ok(Driver {
                gpu_count: self.gpus.len() as u32,
                ..Driver::default()
            })),
            other => unreachable!("{other:?} needs more than the node"),
        }
    }
}
