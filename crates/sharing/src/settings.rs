//! From what a claim asks for to what its devices must be told. No I/O.

use std::collections::BTreeMap;

use gpu_dra_crds::{MpsConfig, Quantity, Sharing, SharingStrategy, TimeSlice};
use gpu_dra_planner::parse_quantity;

use crate::is_identifier;

/// One of a claim's devices.
#[derive(Clone, Copy, Debug)]
pub struct Device<'a> {
    /// `GPU-…` or `MIG-…`.
    pub uuid: &'a str,
    /// Its GPU's, such as `8.0`.
    pub compute_capability: &'a str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Settings {
    /// Nothing is set, so nothing can be refused and nothing is put back.
    Untouched,
    TimeSlice {
        gpus: Vec<String>,
        slice: TimeSlice,
    },
    Mps(Mps),
}

/// What one control daemon is told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mps {
    pub(crate) devices: Vec<String>,
    thread_percentage: Option<i64>,
    pinned_mebibytes: BTreeMap<String, u64>,
    pub(crate) is_multi_user: bool,
}

/// One limit in the words of `nvidia-cuda-mps-control`.
#[derive(Debug, PartialEq)]
pub(crate) struct Limit {
    pub set: String,
    pub get: String,
    /// What the daemon may answer if the limit holds.
    pub answers: Vec<String>,
}

/// Why these devices can never have these settings.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    #[error("defaultActiveThreadPercentage is {0}; give a number from 1 to 100")]
    ThreadPercentage(i64),
    #[error("{0:?} is not a pinned memory limit; give a quantity of at least 1Mi, such as 4Gi")]
    MemoryLimit(String),
    #[error(
        "defaultPerDevicePinnedMemoryLimit names {key:?}, which is not in this claim; use a position \
         counted from 0, or one of {}",
        .devices.join(", ")
    )]
    UnknownDevice { key: String, devices: Vec<String> },
    #[error(
        "{0} is older than Volta, so MPS cannot limit its clients or serve several users; remove mpsConfig, or select a newer GPU"
    )]
    NoLimits(String),
    #[error(
        "MPS needs a device that can run something; ask for it in the claims that are cut from this one"
    )]
    NoDevices,
    #[error("{0:?} is not a device's UUID")]
    Uuid(String),
}

impl Settings {
    /// `devices` are in the claim's order. A time slice means nothing to a MIG device.
    pub fn new(sharing: &Sharing, devices: &[Device]) -> Result<Self, Refusal> {
        if let Some(odd) = devices.iter().find(|device| !is_identifier(device.uuid)) {
            return Err(Refusal::Uuid(odd.uuid.into()));
        }
        if sharing.strategy == SharingStrategy::Mps {
            return Mps::new(&sharing.mps_config.clone().unwrap_or_default(), devices)
                .map(Self::Mps);
        }
        let slice =
            sharing.time_slicing_config.as_ref().map(|it| it.time_slice).unwrap_or_default();
        let gpus: Vec<_> =
            devices.iter().map(|it| it.uuid.to_owned()).filter(|uuid| is_whole(uuid)).collect();
        Ok(if slice == TimeSlice::Default || gpus.is_empty() {
            Self::Untouched
        } else {
            Self::TimeSlice { gpus, slice }
        })
    }

    /// The whole GPUs whose compute mode matters, and whether it must be exclusive, so that no process
    /// gets round the MPS server. Set these first, and put them back last.
    pub fn compute_modes(&self) -> impl Iterator<Item = (&str, bool)> {
        let (devices, exclusive): (&[String], _) = match self {
            Self::Untouched => (&[], false),
            Self::TimeSlice { gpus, .. } => (gpus, false),
            Self::Mps(mps) => (&mps.devices, true),
        };
        devices.iter().filter(|uuid| is_whole(uuid)).map(move |uuid| (uuid.as_str(), exclusive))
    }
}

impl Mps {
    fn new(config: &MpsConfig, devices: &[Device]) -> Result<Self, Refusal> {
        if devices.is_empty() {
            return Err(Refusal::NoDevices);
        }
        let thread_percentage = config.default_active_thread_percentage;
        if let Some(percent) = thread_percentage.filter(|it| !(1..=100).contains(it)) {
            return Err(Refusal::ThreadPercentage(percent));
        }
        let uuids: Vec<_> = devices.iter().map(|device| device.uuid.to_owned()).collect();
        let pinned_mebibytes = pinned_limits(config, &uuids)?;
        let is_multi_user = config.multi_user == Some(true);
        let needs_volta = |it: &Device| {
            is_multi_user || thread_percentage.is_some() || pinned_mebibytes.contains_key(it.uuid)
        };
        if let Some(old) = devices.iter().find(|it| needs_volta(it) && it.is_before_volta()) {
            return Err(Refusal::NoLimits(old.uuid.into()));
        }
        Ok(Self { devices: uuids, thread_percentage, pinned_mebibytes, is_multi_user })
    }

    pub(crate) fn limits(&self) -> Vec<Limit> {
        let threads = self.thread_percentage.map(|percent| Limit {
            set: format!("set_default_active_thread_percentage {percent}"),
            get: "get_default_active_thread_percentage".into(),
            answers: vec![format!("{percent}.0")],
        });
        // A device is named by its place in CUDA_VISIBLE_DEVICES: the daemon ignores a UUID.
        let memory = self.devices.iter().enumerate().filter_map(|(ordinal, uuid)| {
            let size = self.pinned_mebibytes.get(uuid)?;
            // It keeps the exact size, but prints only the whole GiB of one that has any.
            let rounded = (*size >= 1024).then(|| format!("{}G", size / 1024));
            Some(Limit {
                set: format!("set_default_device_pinned_mem_limit {ordinal} {size}M"),
                get: format!("get_default_device_pinned_mem_limit {ordinal}"),
                answers: rounded.into_iter().chain([format!("{size}M")]).collect(),
            })
        });
        threads.into_iter().chain(memory).collect()
    }

    /// These settings as a daemon's record has them. A daemon whose record differs is replaced, so
    /// this text must stay the same in later releases.
    pub(crate) fn record(&self) -> String {
        let threads =
            self.thread_percentage.map(|it| format!("set_default_active_thread_percentage {it}"));
        let limits = self.pinned_mebibytes.iter();
        let limits = limits
            .map(|(uuid, size)| format!("set_default_device_pinned_mem_limit {uuid} {size}M"));
        let users = self.is_multi_user.then(|| "multi_user".into());
        let lines: Vec<_> = threads.into_iter().chain(limits).chain(users).collect();
        format!("{}\n{}", self.devices.join(","), lines.join("\n"))
    }
}

impl Device<'_> {
    fn is_before_volta(&self) -> bool {
        self.compute_capability.parse().is_ok_and(|capability: f32| capability < 7.0)
    }
}

fn is_whole(uuid: &str) -> bool {
    !uuid.starts_with("MIG-")
}

/// A device's own limit overrides the default, and one by UUID overrides one by position.
fn pinned_limits(config: &MpsConfig, uuids: &[String]) -> Result<BTreeMap<String, u64>, Refusal> {
    let mut limits = BTreeMap::new();
    if let Some(default) = &config.default_pinned_device_memory_limit {
        let size = mebibytes(default)?;
        limits.extend(uuids.iter().map(|uuid| (uuid.clone(), size)));
    }
    let mut own: Vec<_> = config.default_per_device_pinned_memory_limit.iter().flatten().collect();
    own.sort_by_key(|(key, _)| key.trim().parse::<usize>().is_err());
    for (key, limit) in own {
        let by_position = key.trim().parse().ok().and_then(|position: usize| uuids.get(position));
        let uuid = by_position
            .or_else(|| uuids.iter().find(|uuid| uuid.eq_ignore_ascii_case(key.trim())))
            .ok_or_else(|| Refusal::UnknownDevice { key: key.clone(), devices: uuids.into() })?;
        limits.insert(uuid.clone(), mebibytes(limit)?);
    }
    Ok(limits)
}

fn mebibytes(limit: &Quantity) -> Result<u64, Refusal> {
    let text = limit.to_string();
    let size = parse_quantity(&text).ok().map(|bytes| bytes >> 20);
    size.filter(|&size| size > 0).ok_or(Refusal::MemoryLimit(text))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn settings(sharing: Value, uuids: &[&str]) -> Result<Settings, Refusal> {
        let capability = |uuid| if uuid == "GPU-p4" { "6.1" } else { "10.0" };
        let devices: Vec<_> = uuids
            .iter()
            .map(|&uuid| Device { uuid, compute_capability: capability(uuid) })
            .collect();
        Settings::new(&serde_json::from_value(sharing).unwrap(), &devices)
    }

    fn mps(config: Value, uuids: &[&str]) -> Result<Settings, Refusal> {
        settings(json!({"strategy": "MPS", "mpsConfig": config}), uuids)
    }

    #[test]
    fn only_a_whole_gpu_with_another_time_slice_than_the_default_is_touched() {
        let sliced =
            |slice, uuid| settings(json!({"timeSlicingConfig": {"timeSlice": slice}}), &[uuid]);
        assert_eq!(settings(json!({}), &["GPU-a"]), Ok(Settings::Untouched));
        assert_eq!(sliced("Default", "GPU-a"), Ok(Settings::Untouched));
        assert_eq!(sliced("Long", "MIG-a"), Ok(Settings::Untouched));
        assert!(sliced("Long", "GPU-a").unwrap().compute_modes().eq([("GPU-a", false)]));
    }

    #[test]
    fn mps_makes_whole_gpus_exclusive_but_not_mig_devices() {
        assert!(mps(json!({}), &["GPU-p4"]).unwrap().compute_modes().eq([("GPU-p4", true)]));
        assert_eq!(mps(json!({}), &["MIG-a"]).unwrap().compute_modes().count(), 0);
    }

    #[test]
    fn limits_are_whole_mebibytes_and_the_most_specific_one_wins() {
        let config = json!({
            "defaultActiveThreadPercentage": 50,
            "defaultPinnedDeviceMemoryLimit": "1G",
            "defaultPerDevicePinnedMemoryLimit": {"0": "2Gi", "2": "3Gi", " gpu-B": 5242880},
        });
        let Ok(Settings::Mps(mps)) = mps(config, &["GPU-c", "GPU-a", "GPU-b"]) else { panic!() };
        assert_eq!(
            Vec::from_iter(mps.limits().iter().map(|it| &it.set)),
            [
                "set_default_active_thread_percentage 50",
                "set_default_device_pinned_mem_limit 0 2048M",
                "set_default_device_pinned_mem_limit 1 953M",
                "set_default_device_pinned_mem_limit 2 5M",
            ]
        );
    }

    #[test]
    fn what_cannot_be_set_is_refused_and_never_reaches_a_command() {
        let refusal = |config, uuid| mps(config, &[uuid]).unwrap_err();
        let threads = |percent| json!({"defaultActiveThreadPercentage": percent});
        assert_eq!(refusal(threads(0), "GPU-a"), Refusal::ThreadPercentage(0));
        assert_eq!(refusal(threads(101), "GPU-a"), Refusal::ThreadPercentage(101));
        assert_eq!(refusal(threads(50), "GPU-p4"), Refusal::NoLimits("GPU-p4".into()));
        let for_all_users = json!({"multiUser": true});
        assert_eq!(refusal(for_all_users, "GPU-p4"), Refusal::NoLimits("GPU-p4".into()));
        assert_eq!(refusal(json!({}), "GPU-a\nquit"), Refusal::Uuid("GPU-a\nquit".into()));
        assert_eq!(mps(json!({}), &[]), Err(Refusal::NoDevices));
        for limit in ["1023Ki", "-1Gi", "8GB", "1Gi\nquit"] {
            let config = json!({"defaultPinnedDeviceMemoryLimit": limit});
            assert_eq!(refusal(config, "GPU-a"), Refusal::MemoryLimit(limit.into()));
        }
        for key in ["1", "GPU-b", "0\nquit"] {
            assert_eq!(
                refusal(json!({"defaultPerDevicePinnedMemoryLimit": {key: "1Gi"}}), "GPU-a"),
                Refusal::UnknownDevice { key: key.into(), devices: vec!["GPU-a".into()] }
            );
        }
    }
}
