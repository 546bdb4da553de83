//! Compute-instance claims, which are parts of another claim's slice rather than of a GPU.

use gpu_dra_crds::{Allocation, ComputeInstance, Devices, Instance, Placement, Slice};
use gpu_dra_planner::{Obstacle, Parent, SliceSize, Want, canonical_profile};

use gpu_dra_model::Cause;
use gpu_dra_model::compute::positions;

use super::{Part, Workload};
use crate::snapshot::GpuNode;

impl Workload {
    fn parts_of<'a>(&'a self, parent: &'a Parent) -> impl Iterator<Item = &'a Part> {
        self.parts.iter().filter(move |part| part.parent == *parent)
    }

    /// Whether it wants any slice without a compute instance of its own.
    pub fn divides_slices(&self) -> bool {
        self.claims.iter().any(|claim| claim.uninitialized)
    }

    /// Whether an idle instance on offer suits every request that the planner could give it to.
    pub fn can_use(&self, instance: &Instance) -> bool {
        let existing: Vec<_> = instance.compute_instances.iter().map(|it| it.placement).collect();
        let requests = self.requests.iter().flatten().zip(&self.claims).enumerate();
        let mut takers = requests.filter(|(_, (request, _))| match &request.want {
            Want::Slice { size: SliceSize::Profile(name), .. } => {
                canonical_profile(name) == instance.profile
            }
            Want::Slice { .. } => true,
            Want::Gpus { .. } => false,
        });
        takers.all(|(index, (_, claim))| {
            let parent = Parent::Request(index);
            let count =
                |size| self.parts_of(&parent).filter(|part| part.profile.size == size).count();
            let has = |size| existing.iter().filter(|it| it.size == size).count();
            claim.uninitialized != existing.is_empty()
                && self
                    .parts_of(&parent)
                    .all(|part| count(part.profile.size) <= has(part.profile.size))
        })
    }

    /// Whether the parts of slices that are already allocated still find room in them.
    pub fn check_parts_on(&self, node: &GpuNode) -> Result<(), Cause> {
        let allocated =
            self.parts.iter().filter(|part| matches!(part.parent, Parent::Allocated(_)));
        allocated.into_iter().try_for_each(|part| match self.place_part(part, node, &[]) {
            Some(_) => Ok(()),
            None => {
                let message = format!(
                    "its slice has no room for {}. The pod starts when another compute instance \
                     in it is released; or use another slice.",
                    part.profile.name()
                );
                Err(Cause::new(Obstacle::Full, message).about_claim(&part.name))
            }
        })
    }

    /// The compute instance for `part`, where `planned` are the allocations of the requests.
    pub fn place_part(
        &self,
        part: &Part,
        node: &GpuNode,
        planned: &[Allocation],
    ) -> Option<Allocation> {
        let (uid, parent) = match &part.parent {
            Parent::Request(index) => (&self.claims[*index].uid, planned.get(*index)?),
            Parent::Allocated(uid) => (uid, &node.holdings.get(uid)?.allocation),
        };
        let slice = parent.slices().first()?;
        // Whatever is in a slice that has yet to be allocated is spare, or about to go.
        let taken = match part.parent {
            Parent::Request(_) => Vec::new(),
            Parent::Allocated(_) => node.compute_taken(slice, |_| false),
        };
        let siblings: Vec<_> = self.parts_of(&part.parent).collect();
        let sizes: Vec<_> = siblings.iter().map(|it| it.profile.size).collect();
        let places = positions(part.profile.of, &sizes, &taken, &existing_in(node, slice))?;
        let own = siblings.iter().position(|it| std::ptr::eq(*it, part))?;
        let instance = ComputeInstance {
            parent_uuid: slice.parent_uuid.clone(),
            slice: slice.placement,
            profile: part.profile.name(),
            placement: places[own],
        };
        Some(Allocation {
            compute: Some(Devices { devices: vec![instance] }),
            parent_claim: Some(uid.clone()),
            ..Allocation::default()
        })
    }
}

/// The compute instances that the agent reports in this slice.
fn existing_in(node: &GpuNode, slice: &Slice) -> Vec<Placement> {
    let instances =
        node.reported_gpu(&slice.parent_uuid).into_iter().flat_map(|gpu| &gpu.instances);
    let here =
        instances.filter(|it| it.placement == slice.placement && it.profile == slice.profile);
    let stays = here.filter(|it| it.state != gpu_dra_crds::InstanceState::Reclaimable);
    stays.flat_map(|it| &it.compute_instances).map(|it| it.placement).collect()
}
