//! One GPU, as far as the agent's steps can tell.

use std::time::Duration;

use gpu_dra_agent::{GpuResult, GpuStep, Scan};
use gpu_dra_nvml::{
    self as nvml, ComputeInstance, ErrorKind, GpuInfo, GpuInstance, Placement, Process,
};
use nvml_sim::models::{Model, Profile};
use planner_bench::fixtures::ReferenceGpu;

use crate::kubelet::Hold;

pub(crate) struct Gpu {
    pub index: u32,
    pub uuid: String,
    pub model: &'static Model,
    pub mig_enabled: bool,
    /// Like Hopper and later, it needs no reset to change its MIG mode, and loses that mode at a reboot.
    pub is_modern: bool,
    /// The uid of the claim whose time slice or compute mode is set.
    pub tuned_for: Option<String>,
    pub instances: Vec<Instance>,
    pub creates_fail_until: Duration,
    pub hung_until: Duration,
    /// Where a person has destroyed an instance. One cut there again could not be told from the first.
    pub destroyed_by_hand: Vec<Placement>,
    /// Whether an instance gets the UUID of the last one with its id, as on real GPUs it may.
    repeats_uuids: bool,
    serial: u32,
}

pub(crate) struct Instance {
    /// Never repeats on a GPU, unlike the id and the UUID.
    pub serial: u32,
    pub visible: GpuInstance,
    pub maker: Maker,
    /// Until then a monitoring tool makes destroying it fail.
    pub held_until: Duration,
    /// Until then a process from outside the cluster runs on it.
    pub busy_until: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Maker {
    Agent,
    /// The agent, which has since lost the proof together with its checkpoint.
    Forgotten,
    Person,
}

fn error(kind: ErrorKind) -> nvml::Error {
    nvml::Error { call: "the model", kind }
}

impl Gpu {
    pub fn new(node: &str, index: u32, model: &'static Model, repeats_uuids: bool) -> Self {
        Self {
            index,
            uuid: format!("GPU-{node}-{index}"),
            model,
            mig_enabled: !model.profiles.is_empty(),
            is_modern: false,
            tuned_for: None,
            instances: Vec::new(),
            creates_fail_until: Duration::ZERO,
            hung_until: Duration::ZERO,
            destroyed_by_hand: Vec::new(),
            repeats_uuids,
            serial: 0,
        }
    }

    /// Makes a GPU instance with the lowest free id, and returns its position in `instances`.
    pub fn cut(&mut self, profile: &str, at: Placement, maker: Maker) -> nvml::Result<usize> {
        let find = |name: &str| self.model.profile(name).ok_or(error(ErrorKind::InvalidArgument));
        let convert = |Placement { start, size }| gpu_dra_planner::Placement { start, size };
        let mut card = ReferenceGpu::new(self.model);
        for Instance { visible, .. } in &self.instances {
            card.instances.push((find(&visible.profile)?, convert(visible.placement)));
        }
        let profile = find(profile)?;
        if !self.mig_enabled || !card.accepts(profile, convert(at)) {
            return Err(error(ErrorKind::InsufficientResources));
        }
        self.serial += 1;
        let visible = GpuInstance {
            id: (1..).find(|&id| self.with_id(id).is_none()).unwrap_or_default(),
            profile: profile.name.into(),
            profile_id: 0,
            compute_slices: profile.slices(),
            placement: at,
            compute_instances: Vec::new(),
        };
        let (held_until, busy_until) = Default::default();
        self.instances.push(Instance {
            serial: self.serial,
            visible,
            maker,
            held_until,
            busy_until,
        });
        Ok(self.instances.len() - 1)
    }

    /// Adds a compute instance on these compute slices, or on all.
    pub fn fill(
        &mut self,
        position: usize,
        at: Option<Placement>,
    ) -> nvml::Result<ComputeInstance> {
        let Instance { visible, maker, .. } = &mut self.instances[position];
        let Placement { start, size } =
            at.unwrap_or(Placement { start: 0, size: visible.compute_slices });
        let devices = &mut visible.compute_instances;
        if devices.iter().any(|it| it.start < start + size && start < it.start + it.compute_slices)
        {
            return Err(error(ErrorKind::InsufficientResources));
        }
        self.serial += 1;
        let id = (0..).find(|&id| devices.iter().all(|it| it.id != id)).unwrap_or_default();
        let uuid = match self.repeats_uuids && *maker != Maker::Person {
            true => format!("MIG-{}-id{}-{id}", self.uuid, visible.id),
            false => format!("MIG-{}-{}", self.uuid, self.serial),
        };
        let device = ComputeInstance { id, uuid, start, compute_slices: size };
        devices.push(device.clone());
        devices.sort_by_key(|device| device.id);
        Ok(device)
    }

    pub fn reboot(&mut self) {
        self.instances.clear();
        self.tuned_for = None;
        self.mig_enabled &= !self.is_modern;
    }

    pub fn with_id(&self, id: u32) -> Option<&Instance> {
        self.instances.iter().find(|instance| instance.visible.id == id)
    }

    /// What the agent makes of the device nodes in a container, which NVML knows nothing of.
    pub fn access_of(&self, hold: &Hold) -> Option<Process> {
        let instance = self.instances.iter().find(|instance| hold.is_on(instance, None))?;
        Some(Process { pid: 1, gpu_instance: Some(instance.visible.id), compute_instance: None })
    }

    /// The instance that a step aims at, by the same test as the real calls.
    pub fn position_of(&self, aim: &GpuInstance) -> Option<usize> {
        let key = |instance: &GpuInstance| (instance.id, instance.placement);
        self.instances
            .iter()
            .position(|it| key(&it.visible) == key(aim) && it.visible.profile == aim.profile)
    }

    /// `users` are the containers that run CUDA here.
    pub fn perform(
        &mut self,
        step: &GpuStep,
        users: &[Hold],
        now: Duration,
    ) -> nvml::Result<GpuResult> {
        let processes = self.processes(users, now);
        let target = |aim| self.position_of(aim).ok_or(error(ErrorKind::NotFound));
        Ok(match step {
            GpuStep::Scan => GpuResult::Scanned(Box::new(self.scan(processes))),
            GpuStep::ListProcesses => GpuResult::Processes(processes),
            GpuStep::ReadInstance(id) => {
                GpuResult::Instance(self.with_id(*id).map(|it| it.visible.clone()))
            }
            GpuStep::CreateGpuInstance(profile, at) => {
                let position = self.cut(&profile.name, *at, Maker::Agent)?;
                GpuResult::Instance(Some(self.instances[position].visible.clone()))
            }
            GpuStep::CreateComputeInstance(aim) => {
                GpuResult::ComputeInstance(self.fill(target(aim)?, None)?)
            }
            GpuStep::CreatePart(aim, at) => {
                GpuResult::ComputeInstance(self.fill(target(aim)?, Some(*at))?)
            }
            GpuStep::DestroyComputeInstance(aim, id) => {
                self.destroy(aim, Some(*id), &processes, now)?
            }
            GpuStep::DestroyGpuInstance(aim) => self.destroy(aim, None, &processes, now)?,
            GpuStep::SetMigMode(_) if !self.instances.is_empty() || !processes.is_empty() => {
                return Err(error(ErrorKind::InUse));
            }
            GpuStep::SetMigMode(enabled) => {
                self.mig_enabled = *enabled;
                GpuResult::ModeSet
            }
        })
    }

    fn processes(&self, users: &[Hold], now: Duration) -> Vec<Process> {
        let process =
            |gpu_instance, compute_instance| Process { pid: 1, gpu_instance, compute_instance };
        let on_whole = users.iter().filter(|hold| hold.instance.is_none() && !self.mig_enabled);
        let on_devices = self.instances.iter().flat_map(|instance| {
            let is_busy = move |device: &&ComputeInstance| {
                instance.busy_until > now
                    || users.iter().any(|it| it.is_on(instance, Some(device.id)))
            };
            let busy = instance.visible.compute_instances.iter().filter(is_busy);
            busy.map(move |device| process(Some(instance.visible.id), Some(device.id)))
        });
        on_whole.map(|_| process(None, None)).chain(on_devices).collect()
    }

    /// Destroys one compute instance or, with none named, the GPU instance.
    fn destroy(
        &mut self,
        aim: &GpuInstance,
        device: Option<u32>,
        processes: &[Process],
        now: Duration,
    ) -> nvml::Result<GpuResult> {
        let Some(position) = self.position_of(aim) else { return Ok(GpuResult::Destroyed) };
        let Instance { visible, held_until, .. } = &mut self.instances[position];
        let is_busy = processes
            .iter()
            .any(|it| (it.gpu_instance, it.compute_instance) == (Some(aim.id), device));
        match device {
            _ if is_busy || *held_until > now => return Err(error(ErrorKind::InUse)),
            Some(id) => visible.compute_instances.retain(|device| device.id != id),
            None if visible.compute_instances.is_empty() => drop(self.instances.remove(position)),
            None => return Err(error(ErrorKind::InUse)),
        }
        Ok(GpuResult::Destroyed)
    }

    fn scan(&self, processes: Vec<Process>) -> Scan {
        let mut instances: Vec<_> =
            self.instances.iter().map(|instance| instance.visible.clone()).collect();
        instances.sort_by_key(|instance| instance.placement);
        let info = GpuInfo {
            index: self.index,
            minor: self.index,
            uuid: self.uuid.clone(),
            product_name: self.model.product_name.into(),
            memory_bytes: self.model.memory_mib << 20,
            cuda_compute_capability: if self.is_modern { "9.0" } else { "8.0" }.into(),
            ..GpuInfo::default()
        };
        Scan {
            info,
            mig_enabled: (!self.model.profiles.is_empty()).then_some(self.mig_enabled),
            profiles: self.model.profiles.iter().map(describe).collect(),
            instances,
            processes,
            ..Scan::default()
        }
    }
}

pub(crate) fn positions(profile: &Profile) -> impl Iterator<Item = Placement> {
    profile.starts().map(|start| Placement { start, size: profile.size })
}

fn describe(profile: &Profile) -> nvml::Profile {
    let [copy, decoder, encoder, jpeg, ofa] = profile.engines;
    nvml::Profile {
        name: profile.name.into(),
        id: 0,
        compute_slices: profile.slices(),
        multiprocessors: profile.multiprocessors,
        memory_bytes: profile.memory_mib << 20,
        max_instances: profile.max_instances(),
        engines: nvml::Engines { copy, decoder, encoder, jpeg, ofa },
        placements: positions(profile).collect(),
    }
}
