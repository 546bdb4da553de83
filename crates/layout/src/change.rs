//! The way from what is on one GPU to its target.

use std::fmt;

use gpu_dra_crds::{AllocatableGpu, Placement, Slice};
use gpu_dra_planner::Geometry;

use crate::present::{Present, Standing};
use crate::{Arrangement, Compute, Slot, User};

/// A GPU changes all at once or not at all: no step may be taken while there is a wait.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GpuPlan {
    pub index: u32,
    pub uuid: String,
    /// A cordon keeps claims away, but not a layout.
    pub is_cordoned: bool,
    pub target: Arrangement,
    /// What to go back to if a step fails. It leaves out the dynamic instances.
    pub before: Arrangement,
    /// What is left to do, in order.
    pub steps: Vec<Step>,
    pub waits: Vec<Wait>,
    /// The slices on which nothing new may be allocated meanwhile.
    pub reserved: Vec<Placement>,
    /// The mode is to change, so nothing new may be allocated on the GPU at all.
    pub withdraws: bool,
    /// The GPU tells its profiles only in MIG mode, so the instances are checked and placed then.
    pub is_provisional: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    DestroyCompute(Slice, Compute),
    /// Its compute instances are gone by then.
    Destroy(Slice),
    SetMigMode(bool),
    /// Without any compute instance.
    Create(Slice),
    CreateCompute(Slice, Compute),
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// An instance that is in the way, or else the whole GPU, is in use.
    InUse { instance: Option<Slot>, user: User },
    /// The driver has taken the new mode, and applies it at the next reset.
    Reset,
    /// The GPU is faulty, with the agent's message.
    Unavailable(String),
}

pub(crate) struct Change<'a> {
    pub gpu: &'a AllocatableGpu,
    pub present: Present,
    pub geometry: Option<&'a Geometry>,
}

impl Change<'_> {
    /// The way that waits for the fewest instances, and then takes the fewest steps. A step towards
    /// it brings no other way nearer by more than it does this one, which keeps the choice stable.
    pub fn nearest<'w>(&self, ways: &'w [Vec<Slot>]) -> &'w [Slot] {
        let distance = |way: &&Vec<Slot>| {
            let blockers = self.blockers(way);
            let additions = self.additions(way).len();
            // Like mig-parted, fill an instance before cutting another, but accept what stands.
            let instances = if additions == 0 { 0 } else { way.len() };
            (blockers.len(), instances, self.removals(way, &blockers).len() + additions)
        };
        ways.iter().min_by_key(distance).map_or(&[], Vec::as_slice)
    }

    pub fn to(&self, target: Arrangement) -> GpuPlan {
        let Self { gpu, present, .. } = self;
        let mode = target.mig_enabled;
        let withdraws = gpu.mig_enabled != mode || gpu.mig_pending == Some(!mode);
        let awaits_reset = gpu.mig_enabled != mode && gpu.mig_pending == Some(mode);
        let blockers = match withdraws {
            true => present.instances.iter().filter(|it| it.is_in_use()).collect(),
            false => self.blockers(&target.instances),
        };
        let steps = match (withdraws, gpu.mig_enabled) {
            _ if awaits_reset => Vec::new(),
            // Calling off a pending change may reset the GPU, which then has to be read again.
            (true, _) if gpu.mig_enabled == mode => vec![Step::SetMigMode(mode)],
            _ => {
                let mut steps = self.removals(&target.instances, &blockers);
                steps.extend(withdraws.then_some(Step::SetMigMode(mode)));
                steps.extend(self.additions(&target.instances));
                steps
            }
        };
        let waits = match &steps[..] {
            _ if awaits_reset => vec![Wait::Reset],
            [] => Vec::new(),
            _ => self.waits(&blockers),
        };
        let lasting = present
            .instances
            .iter()
            .filter(|it| !it.is_in_use() || target.holds(&it.slot.profile, it.slot.placement));
        GpuPlan {
            index: gpu.index,
            uuid: gpu.uuid.clone(),
            is_cordoned: gpu.is_cordoned(),
            before: Arrangement {
                mig_enabled: gpu.mig_enabled,
                instances: lasting.map(|it| it.slot.clone()).collect(),
            },
            reserved: self.reserved(&target.instances, &steps, &blockers),
            target,
            steps,
            waits,
            withdraws,
            is_provisional: false,
        }
    }

    /// The instances in use that cannot stay. The others are kept, or are dynamic.
    fn blockers(&self, target: &[Slot]) -> Vec<&Standing> {
        let mut staying: Vec<&Slot> = target.iter().collect();
        let mut blockers = Vec::new();
        let in_use = self.present.instances.iter().filter(|it| it.is_in_use());
        for standing in in_use.filter(|it| !target.contains(&it.slot)) {
            let slot = &standing.slot;
            // Of a profile that the model does not list, only the slices are known.
            let counted = self.geometry.filter(|geometry| geometry.holds([slot.site()]));
            let together = staying.iter().chain([&slot]).map(|it| it.site());
            if target.iter().any(|it| it.placement.overlaps(slot.placement))
                || counted.is_some_and(|geometry| !geometry.holds(together))
            {
                blockers.push(standing);
            } else if counted.is_some() {
                staying.push(slot);
            }
        }
        blockers
    }

    /// These include the blockers, as if they were idle already.
    fn removals(&self, target: &[Slot], blockers: &[&Standing]) -> Vec<Step> {
        let blocks = |it: &Standing| blockers.iter().any(|blocker| blocker.slot == it.slot);
        let mut steps = Vec::new();
        for Standing { slot, .. } in
            self.present.instances.iter().filter(|it| !it.is_in_use() || blocks(it))
        {
            let wanted = target.iter().find(|it| it.is_at(&slot.profile, slot.placement));
            let slice = || slot.on(&self.gpu.uuid);
            let unwanted = beyond(slot, wanted);
            steps.extend(unwanted.map(|compute| Step::DestroyCompute(slice(), compute)));
            steps.extend(wanted.is_none().then(|| Step::Destroy(slice())));
        }
        steps
    }

    fn additions(&self, target: &[Slot]) -> Vec<Step> {
        let mut steps = Vec::new();
        for slot in target {
            let standing = self.present.at(slot).map(|it| &it.slot);
            let slice = || slot.on(&self.gpu.uuid);
            steps.extend(standing.is_none().then(|| Step::Create(slice())));
            steps.extend(
                beyond(slot, standing).map(|compute| Step::CreateCompute(slice(), compute)),
            );
        }
        steps
    }

    fn waits(&self, blockers: &[&Standing]) -> Vec<Wait> {
        let whole = self.present.holders.iter().map(|user| (None, user));
        let slices =
            blockers.iter().flat_map(|it| it.users.iter().map(|user| (Some(&it.slot), user)));
        let in_use = whole
            .chain(slices)
            .map(|(slot, user)| Wait::InUse { instance: slot.cloned(), user: user.clone() });
        let fault = self.gpu.fault().filter(|_| self.gpu.mig_pending.is_none());
        in_use.chain(fault.map(|it| Wait::Unavailable(it.message.clone()))).collect()
    }

    /// The slices that a step touches, as runs. When engines are short, a new instance on any
    /// other slice could take them again, so then it is all that the target does not keep.
    fn reserved(&self, target: &[Slot], steps: &[Step], blockers: &[&Standing]) -> Vec<Placement> {
        let on_target = |at: Placement| target.iter().any(|slot| slot.placement.overlaps(at));
        let lacks_engines = blockers.iter().any(|it| !on_target(it.slot.placement));
        let touched = |at| steps.iter().filter_map(Step::slice).any(|it| it.placement.overlaps(at));
        let slices = (0..self.geometry.map_or(0, Geometry::slices))
            .map(|start| Placement { start, size: 1 })
            .filter(|&at| touched(at) || (lacks_engines && !on_target(at)));
        let mut runs: Vec<Placement> = Vec::new();
        for slice in slices {
            match runs.last_mut() {
                Some(run) if run.start + run.size == slice.start => run.size += 1,
                _ => runs.push(slice),
            }
        }
        runs
    }
}

/// The compute instances that `slot` has and `other` lacks.
fn beyond(slot: &Slot, other: Option<&Slot>) -> impl Iterator<Item = Compute> {
    let is_extra = move |it: &&Compute| other.is_none_or(|other| !other.compute.contains(it));
    slot.compute.iter().filter(is_extra).cloned()
}

impl GpuPlan {
    pub fn is_done(&self) -> bool {
        self.steps.is_empty() && self.waits.is_empty()
    }

    /// What it waits for, if anything. `pods` gives the pods of a claim, by its uid.
    pub fn waiting(&self, pods: impl Fn(&str) -> Vec<String>) -> Option<String> {
        let waits: Vec<_> = self.waits.iter().map(|wait| wait.describe(&pods)).collect();
        (!waits.is_empty())
            .then(|| format!("GPU {} waits for {}", self.index, waits.join(" and for ")))
    }

    /// The step that may be taken now.
    pub fn next_step(&self) -> Option<&Step> {
        self.steps.first().filter(|_| self.waits.is_empty())
    }
}

impl Step {
    /// The GPU instance that it works on.
    pub fn slice(&self) -> Option<&Slice> {
        match self {
            Self::Create(slice) | Self::CreateCompute(slice, _) => Some(slice),
            Self::Destroy(slice) | Self::DestroyCompute(slice, _) => Some(slice),
            Self::SetMigMode(_) => None,
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::SetMigMode(on) => write!(f, "turn MIG {}", if *on { "on" } else { "off" }),
            Self::Create(_) => write!(f, "create"),
            Self::Destroy(_) => write!(f, "destroy"),
            Self::CreateCompute(_, it) => write!(f, "create compute instance {} in", it.profile),
            Self::DestroyCompute(_, it) => write!(f, "destroy compute instance {} in", it.profile),
        }?;
        self.slice()
            .map_or(Ok(()), |it| write!(f, " {} at slice {}", it.profile, it.placement.start))
    }
}

impl Wait {
    /// What the GPU waits for. `pods` gives the pods of a claim, by its uid.
    pub fn describe(&self, pods: impl Fn(&str) -> Vec<String>) -> String {
        let (instance, user) = match self {
            Self::InUse { instance, user } => (instance, user),
            Self::Reset => {
                return "a reset to change its MIG mode; reset it or reboot the node".into();
            }
            Self::Unavailable(message) => return format!("its return to service ({message})"),
        };
        let device = instance.as_ref().map_or("the whole GPU".into(), Slot::to_string);
        match user {
            User::Other(reason) => format!("{device} ({reason})"),
            User::Claim { uid, name } => {
                let claim = name.as_ref().unwrap_or(uid);
                match pods(uid).as_slice() {
                    [] => format!("claim {claim} on {device}"),
                    [pod] => format!("pod {pod} (claim {claim}) on {device}"),
                    pods => format!("pods {} (claim {claim}) on {device}", pods.join(", ")),
                }
            }
        }
    }
}
