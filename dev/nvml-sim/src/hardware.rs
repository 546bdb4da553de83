//! One GPU and the rules by which it accepts or refuses a change. No I/O.

use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use crate::code::{Answer, Code};
use crate::driver::{Driver, GPU_MAJOR, capability_device};
use crate::models::{self, ComputeProfile, Model, Profile};

pub(crate) const XID_EVENT: u64 = 0x8;
pub(crate) const DOUBLE_BIT_ECC_EVENT: u64 = 0x2;
pub(crate) const SINGLE_BIT_ECC_EVENT: u64 = 0x1;
const EVENTS_KEPT: usize = 64;

/// The truth about one GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub index: usize,
    pub minor: u32,
    pub uuid: String,
    pub mig_enabled: bool,
    pub mig_pending: bool,
    pub lost: bool,
    /// NVML's number: 0 is the default, and 3 admits one process.
    pub compute_mode: u32,
    /// Ordered by position.
    pub instances: Vec<Instance>,
    pub processes: Vec<Process>,
    pub(crate) model: String,
    pub(crate) numa_node: u32,
    pub(crate) profile_id_shift: u32,
    pub(crate) repeats_mig_uuids: bool,
    pub(crate) reset_forbidden: bool,
    /// A monitoring daemon has the GPU and all its instances open.
    pub(crate) monitored: bool,
    /// Handles from before the last reset are stale.
    pub(crate) resets: u16,
    pub(crate) uncorrected_ecc_errors: u64,
    pub(crate) needs_recovery: bool,
    pub(crate) events: Vec<Event>,
    /// The last number given to an instance, a process or an event.
    pub(crate) serial: u32,
}

/// A GPU instance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instance {
    pub id: u32,
    /// Never repeats on a GPU, so it tells an untouched instance from one made again.
    pub serial: u32,
    pub profile: String,
    pub start: u32,
    pub size: u32,
    /// Made through [`crate::Machine`], not through the library.
    pub by_hand: bool,
    pub held: bool,
    pub compute_instances: Vec<ComputeInstance>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ComputeInstance {
    pub id: u32,
    pub uuid: String,
    /// Its first compute slice.
    pub start: u32,
    pub slices: u32,
    pub multiprocessors: u32,
    pub(crate) profile_id: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// The ids of its GPU instance and compute instance.
    pub instance: Option<(u32, u32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Event {
    pub serial: u32,
    pub kind: u64,
    pub data: u64,
    pub instance: Option<u32>,
}

impl Instance {
    /// The MIG UUID of its first compute instance.
    pub fn uuid(&self) -> Option<&str> {
        self.compute_instances.first().map(|compute| compute.uuid.as_str())
    }

    pub(crate) fn compute_instance(&self, id: u32) -> Option<&ComputeInstance> {
        self.compute_instances.iter().find(|compute| compute.id == id)
    }
}

impl Gpu {
    pub fn model(&self) -> &'static Model {
        models::named(&self.model).expect("the state names only known models")
    }

    pub(crate) fn pci_bus(&self) -> u32 {
        0x1A + 8 * self.index as u32
    }

    pub(crate) fn profile_of(&self, instance: &Instance) -> &'static Profile {
        self.model().profile(&instance.profile).expect("an instance has a profile of its GPU")
    }

    pub(crate) fn profile_id(&self, profile: &Profile) -> u32 {
        profile.id + self.profile_id_shift
    }

    pub(crate) fn instance(&self, id: u32) -> Option<&Instance> {
        self.instances.iter().find(|instance| instance.id == id)
    }

    pub(crate) fn instance_mut(&mut self, id: u32) -> Answer<&mut Instance> {
        self.instances.iter_mut().find(|instance| instance.id == id).ok_or(Code::NOT_FOUND)
    }

    /// In the order of their slots, which shift as devices come and go.
    pub(crate) fn mig_devices(&self) -> Vec<(&Instance, &ComputeInstance)> {
        let mut devices: Vec<_> = (self.instances.iter())
            .flat_map(|instance| {
                instance.compute_instances.iter().map(move |compute| (instance, compute))
            })
            .collect();
        devices.sort_by_key(|(instance, compute)| (instance.id, compute.id));
        devices
    }

    pub(crate) fn mig_device_name(&self, instance: &Instance, compute: &ComputeInstance) -> String {
        // nvidia-smi leaves a profile's suffix out of a device's name.
        let name = instance.profile.split(['+', '-']).next().unwrap_or_default();
        if compute.slices < self.profile_of(instance).slices() {
            format!("{}c.{name}", compute.slices)
        } else {
            name.into()
        }
    }

    pub(crate) fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    pub(crate) fn create_instance(
        &mut self,
        profile: &Profile,
        start: u32,
        size: u32,
    ) -> Answer<&mut Instance> {
        Code::NOT_SUPPORTED.unless(self.mig_enabled)?;
        Code::INVALID_ARGUMENT
            .unless(size == profile.size && profile.starts().any(|allowed| allowed == start))?;
        let whole = self.model().profiles.last().ok_or(Code::NOT_SUPPORTED)?;
        let overlaps = self
            .instances
            .iter()
            .any(|other| other.start < start + size && start < other.start + other.size);
        let fits = |need: &dyn Fn(&Profile) -> u32| {
            self.instances.iter().map(|other| need(self.profile_of(other))).sum::<u32>()
                + need(profile)
                <= need(whole)
        };
        let engines_fit =
            (0..whole.engines.len()).all(|kind| fits(&|profile| profile.engines[kind]));
        Code::INSUFFICIENT_RESOURCES.unless(!overlaps && fits(&Profile::slices) && engines_fit)?;

        // Ids number the places of a binary tree over the slices, level by level.
        let id = whole.size / size - 1 + start / size;
        let serial = self.next_serial();
        let profile = profile.name.into();
        self.instances.push(Instance {
            id,
            serial,
            profile,
            start,
            size,
            by_hand: false,
            held: false,
            compute_instances: Vec::new(),
        });
        self.instances.sort_by_key(|instance| instance.start);
        self.instance_mut(id)
    }

    /// Without a `start`, it takes the first free position.
    pub(crate) fn create_compute_instance(
        &mut self,
        instance_id: u32,
        profile: ComputeProfile,
        start: Option<u32>,
    ) -> Answer<u32> {
        let instance = self.instance(instance_id).ok_or(Code::NOT_FOUND)?;
        let (room, others) = (self.profile_of(instance), &instance.compute_instances);
        let is_free = |&at: &u32| {
            others.iter().all(|it| it.start >= at + profile.slices || at >= it.start + it.slices)
        };
        let mut starts =
            profile.starts(room).filter(|&at| start.is_none_or(|start| start == at)).peekable();
        Code::INVALID_ARGUMENT.unless(starts.peek().is_some())?;
        let start = starts.find(is_free).ok_or(Code::INSUFFICIENT_RESOURCES)?;
        let multiprocessors: u32 = others.iter().map(|other| other.multiprocessors).sum();
        let alike = others.iter().filter(|other| other.profile_id == profile.id).count();
        Code::INSUFFICIENT_RESOURCES.unless(
            multiprocessors + profile.multiprocessors <= room.multiprocessors
                && alike < profile.max_instances as usize,
        )?;
        let id = (0..room.slices())
            .find(|&id| instance.compute_instance(id).is_none())
            .ok_or(Code::INSUFFICIENT_RESOURCES)?;
        let salt = if self.repeats_mig_uuids { 0 } else { self.next_serial() };
        let uuid = uuid("MIG", (&self.uuid, instance_id, id, salt));
        let ComputeProfile { id: profile_id, slices, multiprocessors, .. } = profile;
        self.instance_mut(instance_id)?.compute_instances.push(ComputeInstance {
            id,
            uuid,
            start,
            slices,
            multiprocessors,
            profile_id,
        });
        Ok(id)
    }

    pub(crate) fn destroy_compute_instance(&mut self, instance_id: u32, id: u32) -> Answer {
        let busy = self.monitored
            || self.processes.iter().any(|process| process.instance == Some((instance_id, id)));
        let instance = self.instance_mut(instance_id)?;
        Code::IN_USE.unless(!busy && !instance.held)?;
        instance.compute_instances.retain(|compute| compute.id != id);
        Ok(())
    }

    pub(crate) fn destroy_instance(&mut self, id: u32) -> Answer {
        let instance = self.instance_mut(id)?;
        Code::IN_USE.unless(instance.compute_instances.is_empty() && !instance.held)?;
        self.instances.retain(|instance| instance.id != id);
        Ok(())
    }

    /// The outer answer is the call's, and the inner one says whether the mode took effect.
    pub(crate) fn set_mig_mode(&mut self, enabled: bool, has_event_set: bool) -> Answer<Answer> {
        Code::NOT_SUPPORTED.unless(!self.model().profiles.is_empty())?;
        let stored = self.model().stores_mig_mode();
        let activation = if enabled == self.mig_enabled {
            Ok(())
        } else if !self.processes.is_empty() || !self.instances.is_empty() {
            Err(Code::IN_USE)
        } else if stored && (has_event_set || self.monitored) {
            // The reset needs every client gone, and an event set counts as one.
            Err(Code::IN_USE)
        } else {
            Code::RESET_REQUIRED.unless(!(stored && self.reset_forbidden))
        };
        if stored || activation.is_ok() {
            self.mig_pending = enabled;
        }
        if activation.is_ok() && enabled != self.mig_enabled {
            self.mig_enabled = enabled;
            if stored {
                self.reset();
            }
        }
        Ok(activation)
    }

    pub(crate) fn reset(&mut self) {
        self.resets = self.resets.wrapping_add(1);
        self.mig_enabled = self.mig_pending;
        self.lost = false;
        self.compute_mode = 0;
        self.needs_recovery = false;
        self.uncorrected_ecc_errors = 0;
        self.instances.clear();
        self.processes.clear();
    }

    pub(crate) fn reboot(&mut self) {
        self.mig_pending &= self.model().stores_mig_mode();
        self.reset();
    }

    pub(crate) fn raise(&mut self, kind: u64, data: u64, instance: Option<u32>) {
        let xid = (kind == XID_EVENT).then_some(data);
        if kind == DOUBLE_BIT_ECC_EVENT || matches!(xid, Some(48 | 64 | 95)) {
            self.uncorrected_ecc_errors += 1;
        }
        self.needs_recovery |=
            kind != SINGLE_BIT_ECC_EVENT && !matches!(xid, Some(13 | 31 | 43 | 45 | 68 | 109));
        let serial = self.next_serial();
        self.events.push(Event { serial, kind, data, instance });
        self.events.drain(..self.events.len().saturating_sub(EVENTS_KEPT));
    }

    /// A line for the GPU and for each MIG device: name, UUID, and the nodes that a container needs for
    /// it as `path:major:minor`, all separated by tabs.
    pub(crate) fn listing(&self) -> String {
        if self.lost {
            return String::new();
        }
        let minor = self.minor;
        let mut lines = format!(
            "{}\t{}\tnvidia{minor}:{GPU_MAJOR}:{minor}\n",
            self.model().product_name,
            self.uuid
        );
        for (instance, compute) in self.mig_devices() {
            let [outer, inner] = [None, Some(compute.id)].map(|compute| {
                let (major, capability) = capability_device(minor, instance.id, compute);
                format!("nvidia-caps/nvidia-cap{capability}:{major}:{capability}")
            });
            let _ = writeln!(
                lines,
                "{}\t{}\t{outer}\t{inner}",
                self.mig_device_name(instance, compute),
                compute.uuid
            );
        }
        lines
    }

    /// What else nvidia-smi tells: a line of properties by their names in `--query-gpu`, and then a
    /// line for each profile with its name and id.
    pub(crate) fn details(&self, driver: &Driver) -> String {
        let model = self.model();
        let mode = match (model.profiles.is_empty(), self.mig_enabled) {
            (true, _) => "[N/A]",
            (false, true) => "Enabled",
            (false, false) => "Disabled",
        };
        let mut lines = format!(
            "index={}\tuuid={}\tname={}\tmemory.total={}\tmig.mode.current={mode}\t\
             pci.bus_id=00000000:{:02X}:00.0\tdriver_version={}\n",
            self.index,
            self.uuid,
            model.product_name,
            model.memory_mib,
            self.pci_bus(),
            driver.version
        );
        let is_listed =
            |it: &&Profile| self.mig_enabled && it.constant < driver.profile_constants();
        for profile in model.profiles.iter().filter(is_listed) {
            let _ = writeln!(lines, "{}\t{}", profile.name, self.profile_id(profile));
        }
        lines
    }
}

pub(crate) fn uuid(prefix: &str, seed: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    let high = hasher.finish();
    high.hash(&mut hasher);
    let hex = format!("{high:016x}{:016x}", hasher.finish());
    format!(
        "{prefix}-{}-{}-{}-{}-{}",
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..]
    )
}
