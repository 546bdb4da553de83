//! A node in memory: two small GPUs, a disk and an API server, with steps done in order and at once.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use gpu_dra_agent::{StepError, *};
use gpu_dra_crds::{
    AllocatedClaim, Allocation, ClaimInfo, DraApi, Handle, InstanceState, NodeAllocationState,
    NodeAllocationStateStatus, Placement,
};
use gpu_dra_model::Mode;
use gpu_dra_nvml::{
    self as nvml, ComputeInstance, ErrorKind, GpuInfo, GpuInstance, Process, Profile,
};
use gpu_dra_sharing::Settings;

pub struct Node {
    pub config: Config,
    pub agent: Agent,
    elapsed: Duration,
    queue: VecDeque<Step>,
    /// Every step that was carried out.
    pub done: Vec<Step>,
    pub answers: BTreeMap<u64, Result<(), String>>,
    calls: u64,

    pub gpus: Vec<Scan>,
    serial: u32,
    pub disk: Option<Checkpoint>,
    pub disk_is_full: bool,
    pub specs: BTreeMap<String, Vec<Device>>,
    /// The uids of the claims that running containers hold.
    pub containers: BTreeSet<String>,
    pub claims: BTreeMap<String, Option<Allocation>>,
    /// The settings that hold, by their id, and why none can be made if that is so.
    pub shared: BTreeMap<String, Settings>,
    pub sharing_error: Option<gpu_dra_sharing::Error>,
    pub settings: NodeSettings,
    pub layouts: Option<String>,
    pub api_is_down: bool,
    pub state: NodeAllocationState,
    pub v1: crate::server::Server,
    /// Steps for which this holds wait, until it no longer does.
    pub delays: fn(&Step) -> bool,
    /// The error, if any, of a step on the GPU with this index.
    pub fails: fn(usize, &GpuStep) -> Option<ErrorKind>,
}

pub fn info(uid: &str) -> ClaimInfo {
    ClaimInfo { name: format!("claim-{uid}"), namespace: "ml".into(), uid: uid.into() }
}

/// A slice of GPU-0.
pub fn slice(start: u32, size: u32) -> Allocation {
    Allocation::slice("GPU-0", &profile_name(size), Placement { start, size })
}

fn profile_name(size: u32) -> String {
    format!("{size}g.{size}gb")
}

fn gpu(index: u32) -> Scan {
    let profile = |size| Profile {
        name: profile_name(size),
        id: size,
        compute_slices: size,
        multiprocessors: 14 * size,
        memory_bytes: u64::from(size) << 30,
        max_instances: 4 / size,
        engines: Default::default(),
        placements: (0..4 / size).map(|n| nvml::Placement { start: n * size, size }).collect(),
    };
    Scan {
        info: GpuInfo {
            index,
            minor: 9 - index,
            uuid: format!("GPU-{index}"),
            cuda_compute_capability: "9.0".into(),
            ..Default::default()
        },
        mig_enabled: Some(index == 0),
        profiles: [1, 2, 4].map(profile).into(),
        ..Scan::default()
    }
}

impl Node {
    /// GPU-0 is in MIG mode, and GPU-1 is not.
    pub fn new() -> Self {
        Self::behind(Some(DraApi::Classic))
    }

    pub fn behind(dra_api: Option<DraApi>) -> Self {
        let mut config = Config::new("n1", "boot-1");
        config.dra_api = dra_api;
        let mut node = Self {
            agent: Agent::new(config.clone(), Stored::default()),
            config,
            elapsed: Duration::ZERO,
            queue: VecDeque::new(),
            done: Vec::new(),
            answers: BTreeMap::new(),
            calls: 0,
            gpus: vec![gpu(0), gpu(1)],
            serial: 0,
            disk: None,
            disk_is_full: false,
            specs: BTreeMap::new(),
            containers: BTreeSet::new(),
            claims: BTreeMap::new(),
            shared: BTreeMap::new(),
            sharing_error: None,
            settings: NodeSettings::default(),
            layouts: None,
            api_is_down: false,
            state: NodeAllocationState::default(),
            v1: Default::default(),
            delays: |_| false,
            fails: |_, _| None,
        };
        node.restart();
        node.run(1);
        node
    }

    /// Kills the agent, with whatever it had started, and starts another.
    pub fn restart(&mut self) {
        let checkpoint = self.disk.as_ref().map(|it| Checkpoint::decode(&it.encode()).unwrap());
        self.config.follows_layouts = self.layouts.is_some();
        self.agent = Agent::new(self.config.clone(), Stored { checkpoint, damage: None });
        self.queue.clear();
        self.edit_settings(|_| {});
        if let Some(file) = self.layouts.clone() {
            self.observe(Event::Layouts(Ok([("config.yaml".into(), file)].into())));
        }
        if self.config.dra_api == Some(DraApi::V1) {
            self.observe(Event::Mode(self.v1.mode));
            if self.v1.mode == Mode::Scheduler {
                self.show_claims();
            }
            self.show_slices();
        }
        self.show_state();
    }

    pub fn edit_settings(&mut self, change: impl FnOnce(&mut NodeSettings)) {
        change(&mut self.settings);
        self.observe(Event::Node(self.settings.clone()));
    }

    pub fn reboot(&mut self) {
        self.config.boot_id.push('1');
        self.gpus[0].instances.clear();
        self.specs.clear();
        self.shared.clear();
        self.restart();
    }

    pub fn observe(&mut self, event: Event) {
        self.agent.observe(event, self.now());
    }

    fn now(&self) -> Now {
        Now { elapsed: self.elapsed, wall: jiff::Timestamp::UNIX_EPOCH + self.elapsed }
    }

    pub fn show_state(&mut self) {
        self.serial += 1;
        self.state.metadata.resource_version = Some(self.serial.to_string());
        if !self.api_is_down {
            self.observe(Event::NodeState(Some(Box::new(self.state.clone()))));
        }
    }

    pub fn allocate(&mut self, uid: &str, allocation: Allocation) {
        self.claims.insert(uid.into(), Some(allocation.clone()));
        let entry = AllocatedClaim { claim_info: info(uid), allocation, ..Default::default() };
        self.state.spec.allocated_claims.insert(uid.into(), entry);
        self.show_state();
    }

    pub fn delist(&mut self, uid: &str) {
        self.state.spec.allocated_claims.remove(uid);
        self.show_state();
    }

    pub fn deallocate(&mut self, uid: &str) {
        self.claims.remove(uid);
        self.delist(uid);
    }

    pub fn call_prepare(&mut self, uid: &str) -> u64 {
        let handle = self
            .claims
            .get(uid)
            .cloned()
            .flatten()
            .map(|allocation| Handle { node: "n1".into(), allocation });
        self.calls += 1;
        self.observe(Event::Prepare { call: self.calls, claim: info(uid), handle });
        self.calls
    }

    pub fn prepare(&mut self, uid: &str) -> Result<(), String> {
        let call = self.call_prepare(uid);
        self.run_until(45, |step| matches!(step, Step::Answer { call: it, .. } if *it == call));
        self.answers[&call].clone()
    }

    /// Runs `story` again and again, with a crash after its first step, its second, and so on.
    /// The story lets time pass through the function that it is given. Returns the number of steps.
    pub fn with_a_crash_after_each_step(
        story: impl Fn(&mut Self, &mut dyn FnMut(&mut Self)),
    ) -> u32 {
        Self::with_crashes(Self::new, story)
    }

    pub fn with_crashes(
        new: fn() -> Self,
        story: impl Fn(&mut Self, &mut dyn FnMut(&mut Self)),
    ) -> u32 {
        (1..)
            .find(|crash_after| {
                let mut steps = 0;
                story(&mut new(), &mut |node| {
                    let mut is_time = |_: &Step| {
                        steps += 1;
                        steps == *crash_after
                    };
                    if node.run_until(8, &mut is_time) {
                        node.restart();
                        node.run(30);
                    }
                });
                steps < *crash_after
            })
            .unwrap()
    }

    pub fn run(&mut self, seconds: u64) {
        self.run_until(seconds, |_| false);
    }

    pub fn run_for(&mut self, span: Duration) {
        self.advance(span, |_| false);
    }

    /// Stops once such a step has been carried out, and says whether one was.
    pub fn run_until(&mut self, seconds: u64, stop: impl FnMut(&Step) -> bool) -> bool {
        self.advance(Duration::from_secs(seconds), stop)
    }

    fn advance(&mut self, span: Duration, mut stop: impl FnMut(&Step) -> bool) -> bool {
        let end = self.elapsed + span;
        for _ in 0..100_000 {
            let decision = self.agent.decide(self.now());
            self.queue.extend(decision.steps);
            let next = self.queue.iter().position(|step| !(self.delays)(step));
            if let Some(step) = next.and_then(|position| self.queue.remove(position)) {
                self.carry_out(step.clone());
                self.done.push(step.clone());
                if stop(&step) {
                    return true;
                }
            } else if let Some(wake_at) = decision.wake_at.filter(|at| *at <= end) {
                self.elapsed = wake_at;
            } else {
                self.elapsed = end;
                return false;
            }
        }
        panic!("the agent never rests: {:?}", self.done.last());
    }

    fn carry_out(&mut self, step: Step) {
        let denied = || Err(StepError::Refused("a policy denies it".into()));
        let event = match step {
            Step::WriteSlices(_) if self.v1.denies_writes => Event::SlicesWritten(denied()),
            Step::PublishStatus { .. } if self.v1.denies_writes => Event::Published(denied()),
            Step::ReportDevices { claim, .. } if self.v1.denies_writes => {
                Event::DevicesReported { uid: claim.uid, result: denied() }
            }
            Step::Answer { call, result } => {
                return drop(
                    self.answers.insert(call, result.map(drop).map_err(|it| it.to_string())),
                );
            }
            Step::LoadDriver => {
                Event::DriverLoaded(Ok(Driver { gpu_count: 2, ..Driver::default() }))
            }
            Step::Gpu { index, step } => {
                Event::GpuDone { index, result: self.on_gpu(index as usize, step) }
            }
            Step::SaveCheckpoint(_) if self.disk_is_full => {
                Event::Saved(Err(StepError::Failed("no space".into())))
            }
            Step::SaveCheckpoint(checkpoint) => {
                self.disk = Some(checkpoint).filter(|it| !it.is_empty());
                Event::Saved(Ok(()))
            }
            Step::ListSpecs => Event::SpecsListed(Ok(self.specs.keys().cloned().collect())),
            Step::WriteSpec { uid, devices } => {
                self.specs.insert(uid, devices);
                Event::SpecChanged(Ok(()))
            }
            Step::RemoveSpec { uid } => {
                self.specs.remove(&uid);
                Event::SpecChanged(Ok(()))
            }
            Step::Share { uid, settings, .. } => {
                for (uuid, exclusive) in settings.values().flat_map(Settings::compute_modes) {
                    let gpu = self.gpus.iter_mut().find(|gpu| gpu.info.uuid == uuid);
                    gpu.unwrap().is_exclusive = exclusive;
                }
                let result = self.sharing_error.clone().map_or(Ok(()), Err);
                self.shared.extend(settings.into_iter().filter(|_| result.is_ok()));
                Event::Shared { uid, result }
            }
            Step::Unshare { uid, shares, exclusive } => {
                let gpus: Vec<_> = shares.values().flat_map(|it| it.gpus.clone()).collect();
                for gpu in self.gpus.iter_mut().filter(|gpu| gpus.contains(&gpu.info.uuid)) {
                    gpu.is_exclusive = exclusive.contains(&gpu.info.uuid);
                }
                let result =
                    self.sharing_error.clone().filter(|it| !it.unsupported).map_or(Ok(()), Err);
                self.shared.retain(|it, _| !shares.contains_key(it) || result.is_err());
                Event::Shared { uid, result }
            }
            Step::FindPods(claim) => {
                Event::PodsFound { pods: vec![format!("ml/pod-{}", claim.uid)], uid: claim.uid }
            }
            Step::SetLayoutState(state) => {
                self.edit_settings(|it| it.layout_state = Some(state.as_str().into()));
                Event::Labelled(Ok(()))
            }
            Step::FindContainers(_) => Event::ContainersFound(self.containers.clone()),
            Step::ReadClaim { ticket, claim } => {
                let live =
                    self.claims.get(&claim.uid).cloned().map_or(LiveClaim::Gone, LiveClaim::Here);
                let live = self.v1.read(&claim.uid).unwrap_or(live);
                let result = if self.api_is_down {
                    Err(StepError::Failed("unreachable".into()))
                } else if self.v1.mode == Mode::Controller {
                    LiveClaim::in_ledger(self.state.clone(), &claim, "n1")
                } else {
                    Ok(live)
                };
                Event::ClaimRead { ticket, result }
            }
            Step::PublishStatus { version, status }
                if !self.api_is_down
                    && Some(&version) == self.state.metadata.resource_version.as_ref() =>
            {
                self.state.status = status;
                self.show_state();
                Event::Published(Ok(()))
            }
            Step::ProbeSlices => Event::SlicesProbed(Ok(self.v1.abilities)),
            Step::WriteSlices(writes) => Event::SlicesWritten(self.write_slices(writes)),
            Step::ReportDevices { claim, pool, devices } => {
                self.report_devices(claim.uid, &pool, &devices)
            }
            Step::PublishStatus { .. } | Step::CreateNodeState => {
                Event::Published(Err(StepError::Failed("refused".into())))
            }
        };
        self.observe(event);
    }

    fn on_gpu(&mut self, index: usize, step: GpuStep) -> nvml::Result<GpuResult> {
        let refuse = |kind| Err(nvml::Error { call: "nvmlCall", kind });
        if let Some(kind) = (self.fails)(index, &step) {
            return refuse(kind);
        }
        let gpu = &mut self.gpus[index];
        let position = |id| gpu.instances.iter().position(|it| it.id == id);
        Ok(match step {
            GpuStep::Scan => {
                let was_reset = std::mem::take(&mut gpu.was_reset);
                GpuResult::Scanned(Box::new(Scan { was_reset, ..gpu.clone() }))
            }
            GpuStep::ListProcesses => GpuResult::Processes(gpu.processes.clone()),
            GpuStep::ReadInstance(id) => {
                GpuResult::Instance(position(id).map(|at| gpu.instances[at].clone()))
            }
            GpuStep::CreateGpuInstance(_, at) => {
                let overlaps = |it: &GpuInstance| {
                    it.placement.start < at.start + at.size
                        && at.start < it.placement.start + it.placement.size
                };
                if gpu.instances.iter().any(overlaps) {
                    return refuse(ErrorKind::InsufficientResources);
                }
                GpuResult::Instance(Some(self.cut_bare(at.start, at.size)))
            }
            GpuStep::CreateComputeInstance(instance) | GpuStep::CreatePart(instance, _)
                if position(instance.id).is_none() =>
            {
                return refuse(ErrorKind::NotFound);
            }
            GpuStep::CreateComputeInstance(it) => {
                GpuResult::ComputeInstance(self.add_part(it.id, 0, it.compute_slices))
            }
            GpuStep::CreatePart(it, at) => {
                GpuResult::ComputeInstance(self.add_part(it.id, at.start, at.size))
            }
            GpuStep::SetMigMode(_) if !gpu.instances.is_empty() || !gpu.processes.is_empty() => {
                return refuse(ErrorKind::InUse);
            }
            GpuStep::SetMigMode(enabled) => {
                gpu.mig_enabled = Some(enabled);
                GpuResult::ModeSet
            }
            GpuStep::DestroyComputeInstance(instance, id) => {
                let ids = (Some(instance.id), Some(id));
                if gpu.processes.iter().any(|it| (it.gpu_instance, it.compute_instance) == ids) {
                    return refuse(ErrorKind::InUse);
                }
                position(instance.id)
                    .inspect(|at| gpu.instances[*at].compute_instances.retain(|it| it.id != id));
                GpuResult::Destroyed
            }
            GpuStep::DestroyGpuInstance(instance) => {
                gpu.instances.retain(|it| it.id != instance.id);
                GpuResult::Destroyed
            }
        })
    }

    /// As on real GPUs, the id follows from the position.
    pub fn cut_bare(&mut self, start: u32, size: u32) -> GpuInstance {
        let instance = GpuInstance {
            id: 10 * size + start,
            profile: profile_name(size),
            profile_id: size,
            compute_slices: size,
            placement: nvml::Placement { start, size },
            compute_instances: Vec::new(),
        };
        self.gpus[0].instances.push(instance.clone());
        self.gpus[0].instances.sort_by_key(|it| it.placement);
        instance
    }

    /// Its id is its position too.
    pub fn add_part(&mut self, instance: u32, start: u32, size: u32) -> ComputeInstance {
        self.serial += 1;
        let device = ComputeInstance {
            id: start,
            uuid: format!("MIG-{}", self.serial),
            compute_slices: size,
            start,
        };
        let instance = self.gpus[0].instances.iter_mut().find(|it| it.id == instance).unwrap();
        assert!(
            instance.compute_instances.iter().all(|it| it.id != start),
            "the position is taken"
        );
        instance.compute_instances.push(device.clone());
        instance.compute_instances.sort_by_key(|it| it.id);
        device
    }

    pub fn cut(&mut self, start: u32, size: u32) -> GpuInstance {
        let bare = self.cut_bare(start, size);
        GpuInstance { compute_instances: vec![self.add_part(bare.id, 0, size)], ..bare }
    }

    pub fn start_process(&mut self, gpu: usize, gpu_instance: Option<u32>) {
        self.gpus[gpu].processes.push(Process {
            pid: 1,
            gpu_instance,
            compute_instance: gpu_instance.map(|_| 0),
        });
    }

    pub fn instances(&self) -> Vec<GpuInstance> {
        self.gpus[0].instances.clone()
    }

    pub fn status(&self) -> &NodeAllocationStateStatus {
        &self.state.status
    }

    pub fn states(&self) -> Vec<InstanceState> {
        self.status().gpus().flat_map(|gpu| &gpu.instances).map(|it| it.state).collect()
    }

    pub fn failure(&self, uid: &str) -> Option<&str> {
        self.status().failed_claims.get(uid).map(|failure| &*failure.reason)
    }

    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        assert_eq!(self.instances(), []);
        assert_eq!((&self.disk, self.specs.len(), self.shared.len()), (&None, 0, 0));
        assert_eq!((self.status().prepared_claims.len(), self.states()), (0, vec![]));
    }
}
