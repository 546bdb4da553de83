//! Which of the instances on a GPU are ours.
//!
//! NVML keeps no owner, and reuses ids and even UUIDs. So the proof is a chain: an intent saved
//! before the instance was made, in this boot, and nothing seen since that contradicts it. Whatever
//! fails the test is someone else's from then on.

use gpu_dra_nvml::{ComputeInstance, GpuInstance};

use super::Agent;
use super::gpus::sole_device;
use crate::checkpoint::{Owned, Part};

impl Agent {
    /// Holds the proofs that `selected` picks against the last scan of their GPU.
    pub(super) fn verify_ownership(&mut self, index: usize, selected: impl Fn(&Owned) -> bool) {
        let gpu = &self.gpus[index];
        let Some(scan) = &gpu.scan else { return };
        let instances = std::mem::take(&mut self.checkpoint.instances).into_iter();
        let verified = instances.filter_map(|owned| {
            if owned.gpu != scan.info.uuid || !selected(&owned) {
                return Some(owned);
            }
            let found = scan.instance_at(&owned.profile, owned.placement)?;
            verified(owned, found, !gpu.intent_is_untried)
        });
        self.checkpoint.instances = verified.collect();
    }
}

/// The proof brought up to date, if it holds for `found`, which has its profile and its position.
fn verified(owned: Owned, found: &GpuInstance, intent_was_tried: bool) -> Option<Owned> {
    let is_bare = found.compute_instances.is_empty();
    let uuid = sole_device(found).map(|device| device.uuid.clone());
    let id = Some(found.id);
    let holds = match (owned.id, &owned.uuid) {
        // We save the id before we add a compute instance, so a complete one is not ours.
        (None, None) => is_bare && intent_was_tried,
        // Handed over by a takeover.
        (None, Some(_)) => uuid == owned.uuid,
        (Some(_), _) if owned.id != id => false,
        (Some(_), _) if owned.divided => {
            let parts = verified_parts(&owned.parts, &found.compute_instances, intent_was_tried)?;
            return Some(Owned { parts, ..owned });
        }
        (Some(_), None) => is_bare || uuid.is_some(),
        (Some(_), Some(_)) => is_bare || uuid == owned.uuid,
    };
    holds.then_some(Owned { id, uuid, ..owned })
}

/// `None` if there is a compute instance that we did not make.
fn verified_parts(
    parts: &[Part],
    found: &[ComputeInstance],
    intent_was_tried: bool,
) -> Option<Vec<Part>> {
    // An old driver picks the position itself, so an intent goes by the size alone.
    let mut intent = parts.iter().find(|part| part.id.is_none() && intent_was_tried);
    let part_of = |device: &ComputeInstance| {
        let (id, uuid) = (Some(device.id), Some(device.uuid.clone()));
        let known = parts.iter().find(|part| (part.id, &part.uuid) == (id, &uuid));
        let part =
            known.or_else(|| intent.take_if(|it| it.placement.size == device.compute_slices))?;
        Some(Part { id, uuid, ..part.clone() })
    };
    found.iter().map(part_of).collect()
}
