//! A node's report that steps can be carried out on, under the hardware's rules.

use gpu_dra_crds::{
    AllocatableGpu, AllocatableProfile, Engines, Instance, InstanceState, NodeAllocationStateSpec,
    NodeAllocationStateStatus, Placement, ReportedComputeInstance,
};
use gpu_dra_layout::{GpuPlan, Layouts, Node, NodePlan, Refusal, Step};
use nvml_sim::models::{self, Model};
use planner_bench::fixtures::{ReferenceGpu, placements};

#[derive(Clone)]
pub struct Rig {
    models: Vec<&'static Model>,
    pub status: NodeAllocationStateStatus,
    pub spec: NodeAllocationStateSpec,
}

/// A file with the one config `wanted`, whose entries are given in flow style.
pub fn config(entries: &str) -> Layouts {
    Layouts::parse(format!("version: v1\nmig-configs:\n  wanted: [{entries}]\n")).unwrap()
}

pub fn on_all(devices: &str) -> Layouts {
    config(&format!("{{devices: all, mig-enabled: true, mig-devices: {{{devices}}}}}"))
}

pub fn steps(gpu: &GpuPlan) -> Vec<String> {
    gpu.steps.iter().map(Step::to_string).collect()
}

impl Rig {
    /// Empty GPUs, in MIG mode if they have one. Each has the PCI id of an A100 SXM4 40GB.
    pub fn of(models: &[&'static Model]) -> Self {
        let gpus = (0..).zip(models).map(|(index, model)| AllocatableGpu {
            index,
            uuid: format!("GPU-{index}"),
            product_name: model.product_name.into(),
            mig_enabled: !model.profiles.is_empty(),
            mig_capable: Some(!model.profiles.is_empty()),
            pci_device_id: Some("0x20B010DE".into()),
            ..AllocatableGpu::default()
        });
        let profiles =
            models.iter().flat_map(|model| model.profiles.iter().map(|it| entry(model, it)));
        let allocatable_devices = gpus.map(Into::into).chain(profiles.map(Into::into)).collect();
        let status = NodeAllocationStateStatus { allocatable_devices, ..Default::default() };
        Self { models: models.to_vec(), status, spec: NodeAllocationStateSpec::default() }
    }

    pub fn node(&self) -> Node<'_> {
        Node { status: &self.status, spec: &self.spec }
    }

    pub fn gpu(&mut self, index: u32) -> &mut AllocatableGpu {
        self.status.allocatable_devices[index as usize].gpu.as_mut().unwrap()
    }

    pub fn idle(&mut self, index: u32, profile: &str, start: u32) -> &mut Instance {
        let instance = self.create(index, profile, start);
        instance.uuid = Some("MIG-1".into());
        instance
    }

    pub fn claimed(&mut self, index: u32, profile: &str, start: u32, claim: &str) {
        claim_it(self.idle(index, profile, start), claim);
    }

    pub fn release(&mut self, index: u32, claim: &str) {
        let instances = &mut self.gpu(index).instances;
        instances.retain(|it| it.claim_uid.as_deref() != Some(claim));
    }

    pub fn plan(&self, layouts: &Layouts) -> Result<NodePlan, Refusal> {
        layouts.plan("wanted", self.node())
    }

    /// Takes every step that may be taken, and gives the plan that is left.
    pub fn apply(&mut self, layouts: &Layouts) -> NodePlan {
        let plan = self.plan(layouts).unwrap();
        for gpu in plan.gpus.iter().filter(|gpu| gpu.waits.is_empty()) {
            gpu.steps.iter().for_each(|step| self.take(gpu.index, step));
        }
        self.plan(layouts).unwrap()
    }

    /// Such as `3g.20gb@4`, lowest first.
    pub fn instances(&mut self, index: u32) -> String {
        let instances = &mut self.gpu(index).instances;
        instances.sort_by_key(|it| it.placement);
        let draw = |it: &Instance| {
            let parts: String =
                it.compute_instances.iter().map(|part| &part.profile[..2]).collect();
            format!(
                "{}@{}{}{parts}",
                it.profile,
                it.placement.start,
                if parts.is_empty() { "" } else { ":" }
            )
        };
        instances.iter().map(draw).collect::<Vec<_>>().join(" ")
    }

    /// Panics on a step that the driver would refuse, or that would harm a user.
    pub fn take(&mut self, index: u32, step: &Step) {
        if let Step::Create(slice) = step {
            self.create(index, &slice.profile, slice.placement.start);
            return;
        }
        let gpu = self.gpu(index);
        let Some(slice) = step.slice() else {
            assert!(gpu.instances.is_empty() && gpu.claim.is_none(), "{step} on a GPU in use");
            gpu.mig_enabled = *step == Step::SetMigMode(true);
            return;
        };
        let position = gpu.instances.iter().position(|it| it.placement == slice.placement).unwrap();
        let instance = &mut gpu.instances[position];
        assert_eq!((instance.state, &instance.profile), (InstanceState::Offered, &slice.profile));
        let (uuid, parts) = (&mut instance.uuid, &mut instance.compute_instances);
        match step {
            Step::CreateCompute(_, it) => {
                assert!(
                    uuid.is_none()
                        && parts.iter().all(|part| !part.placement.overlaps(it.placement))
                );
                let (profile, placement) = (it.profile.clone(), it.placement);
                match profile == slice.profile {
                    true => *uuid = Some("MIG-2".into()),
                    false => parts.push(ReportedComputeInstance {
                        profile,
                        placement,
                        ..Default::default()
                    }),
                }
                parts.sort_by_key(|part| part.placement);
            }
            Step::DestroyCompute(_, it) if it.profile == slice.profile => {
                assert!(uuid.take().is_some())
            }
            Step::DestroyCompute(_, it) => {
                parts.remove(parts.iter().position(|part| part.placement == it.placement).unwrap());
            }
            _ => {
                assert!(uuid.is_none() && parts.is_empty(), "{step}, which is not empty");
                gpu.instances.remove(position);
            }
        }
    }

    fn create(&mut self, index: u32, name: &str, start: u32) -> &mut Instance {
        let model = self.models[index as usize];
        let site = |name: &str, start| {
            let profile = model.profiles.iter().find(|it| it.name == name).unwrap();
            (profile, gpu_dra_planner::Placement { start, size: profile.size })
        };
        let gpu = self.gpu(index);
        let instances =
            gpu.instances.iter().map(|it| site(&it.profile, it.placement.start)).collect();
        let (profile, at) = site(name, start);
        assert!(
            gpu.mig_enabled && ReferenceGpu { model, instances }.accepts(profile, at),
            "{name}@{start}"
        );
        gpu.instances.push(Instance {
            profile: name.into(),
            placement: Placement { start, size: at.size },
            state: InstanceState::Offered,
            ..Instance::default()
        });
        gpu.instances.last_mut().unwrap()
    }
}

pub fn claim_it(instance: &mut Instance, claim: &str) {
    instance.state = InstanceState::Claimed;
    instance.claim_uid = Some(claim.into());
    instance.claim = Some(format!("team/{claim}"));
}

fn entry(model: &Model, profile: &models::Profile) -> AllocatableProfile {
    let [copy, decoder, encoder, jpeg, ofa] = profile.engines;
    AllocatableProfile {
        profile: profile.name.into(),
        parent_product_name: model.product_name.into(),
        placements: placements(profile)
            .map(|at| Placement { start: at.start, size: at.size })
            .collect(),
        max_instances: Some(profile.max_instances()),
        engines: Some(Engines { copy, decoder, encoder, jpeg, ofa }),
        ..AllocatableProfile::default()
    }
}
