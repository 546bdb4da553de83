//! Refuses sharing settings that no device could take, before any is given to them.
//!
//! On either API, nothing else stands between what a tenant writes and a node's ledger. So this
//! takes no more than the ledger's schema does, and bounds every size.

use gpu_dra_crds::{MpsConfig, Sharing, SharingStrategy};

use super::bytes;
use crate::reason::{Cause, Reason};

const MEBIBYTE: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Shared {
    Gpus(u32),
    Slice,
}

/// The settings as the ledger carries them: not at all if they are the default.
pub fn checked(sharing: Option<&Sharing>, shared: Shared) -> Result<Option<Sharing>, Cause> {
    let Some(sharing) = sharing.filter(|sharing| !sharing.is_default()) else { return Ok(None) };
    match (sharing.strategy, &sharing.mps_config, &sharing.time_slicing_config) {
        (SharingStrategy::Mps, _, Some(_)) => {
            Err(Cause::invalid("timeSlicingConfig needs strategy TimeSlicing"))
        }
        (SharingStrategy::Mps, config, None) => {
            config.iter().try_for_each(|it| check_mps(it, shared))
        }
        (SharingStrategy::TimeSlicing, Some(_), _) => {
            Err(Cause::invalid("mpsConfig needs strategy MPS"))
        }
        (SharingStrategy::TimeSlicing, ..) if shared == Shared::Slice => Err(Cause::new(
            Reason::UnsupportedParameters,
            "the time slice can be set on whole GPUs only; remove timeSlicingConfig, or use MPS",
        )),
        (SharingStrategy::TimeSlicing, ..) => Ok(()),
    }?;
    Ok(Some(sharing.clone()))
}

fn check_mps(config: &MpsConfig, shared: Shared) -> Result<(), Cause> {
    if let Some(percent) =
        config.default_active_thread_percentage.filter(|it| !(1..=100).contains(it))
    {
        return Err(Cause::invalid(format!(
            "defaultActiveThreadPercentage is {percent}; make it 1 to 100"
        )));
    }
    let devices = if let Shared::Gpus(count) = shared { count } else { 1 };
    let by_device = config.default_per_device_pinned_memory_limit.iter().flatten();
    // The settings travel in the claim's handle, which has a size limit.
    let is_uuid = |key: &str| {
        let kind = key.trim().get(..4).unwrap_or_default().to_ascii_uppercase();
        key.len() <= 64 && ["GPU-", "MIG-"].contains(&&*kind) && !key.contains(char::is_control)
    };
    let is_position =
        |key: &str| key.len() <= 3 && key.trim().parse::<u32>().is_ok_and(|it| it < devices);
    if let Some((key, _)) = by_device.clone().find(|(key, _)| !is_uuid(key) && !is_position(key)) {
        return Err(Cause::invalid(format!(
            "defaultPerDevicePinnedMemoryLimit has the key {key:?}; use a device's UUID, or its \
             position in the claim, from 0 to {}",
            devices - 1
        )));
    }
    if by_device.clone().count() > devices as usize {
        return Err(Cause::invalid(
            "defaultPerDevicePinnedMemoryLimit has more keys than the claim has devices",
        ));
    }
    for limit in config.default_pinned_device_memory_limit.iter().chain(by_device.map(|(_, it)| it))
    {
        let text = limit.to_string();
        // The parser passes over white space, and the schema does not.
        let is_plain = text.len() <= 32 && text.trim() == text;
        if !is_plain || !bytes(limit).is_ok_and(|it| it >= MEBIBYTE) {
            return Err(Cause::invalid(format!(
                "{text:?} is no pinned memory limit; give 1Mi or more, such as 4Gi or 4G (not 4GB)"
            )));
        }
    }
    Ok(())
}
