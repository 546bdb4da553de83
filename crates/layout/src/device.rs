//! The names in a config: MIG devices, and PCI ids.

use std::collections::BTreeMap;
use std::fmt;

use gpu_dra_crds::AllocatableGpu;
use gpu_dra_planner::canonical_profile;

use crate::RefusalCause;

/// What a container can use: a compute instance in a GPU instance of some profile.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Device {
    /// The compute slices of the GPU instance.
    pub whole: u32,
    /// The profile of the GPU instance.
    pub profile: String,
    /// The compute slices of the device.
    pub slices: u32,
}

/// How many of each. No count is zero.
pub(crate) type Devices = BTreeMap<Device, u32>;

impl Device {
    /// Reads `3g.20gb`, `1g.5gb+me` or `1c.3g.20gb`.
    pub fn parse(name: &str) -> Option<Self> {
        let count = |digits: &str| digits.parse::<u8>().ok().filter(|&it| it > 0).map(u32::from);
        let name = canonical_profile(name);
        let (slices, profile) = match name.split_once("c.") {
            Some((slices, profile)) => (Some(count(slices)?), profile),
            None => (None, name.as_str()),
        };
        let (whole, rest) = profile.split_once("g.")?;
        let (gigabytes, suffix) = rest.split_once("gb")?;
        let whole = count(whole)?;
        let slices = slices.unwrap_or(whole);
        let is_sound = slices <= whole
            && gigabytes.parse::<u32>().is_ok()
            && suffix.len() <= 32
            && (suffix.is_empty() || suffix.starts_with(['+', '-']))
            && suffix.chars().all(|c| c.is_ascii_alphanumeric() || "+-.,".contains(c));
        is_sound.then(|| Self { whole, profile: profile.into(), slices })
    }

    pub fn fills_its_instance(&self) -> bool {
        self.slices == self.whole
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if !self.fills_its_instance() {
            write!(f, "{}c.", self.slices)?;
        }
        f.write_str(&self.profile)
    }
}

/// Such as `2 x 1g.5gb + 1 x 3g.20gb`.
pub(crate) fn describe(devices: &Devices) -> String {
    let parts: Vec<_> =
        devices.iter().map(|(device, count)| format!("{count} x {device}")).collect();
    parts.join(" + ")
}

/// One id of a `device-filter`: device and vendor, and after a colon those of the subsystem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PciId {
    device: u32,
    subsystem: Option<u32>,
}

impl PciId {
    pub fn parse(text: &str) -> Option<Self> {
        let (device, subsystem) = match text.split_once(':') {
            Some((device, subsystem)) => (device, Some(number(subsystem)?)),
            None => (text, None),
        };
        // A device id without its vendor would match nothing, and nobody would know why.
        Some(Self { device: number(device).filter(|&id| id > 0xffff)?, subsystem })
    }

    pub fn matches(self, gpu: &AllocatableGpu) -> Result<bool, RefusalCause> {
        let reported =
            |id: &Option<String>| id.as_deref().and_then(number).ok_or(RefusalCause::UnknownPciId);
        if reported(&gpu.pci_device_id)? != self.device {
            return Ok(false);
        }
        self.subsystem.map_or(Ok(true), |id| Ok(reported(&gpu.pci_subsystem_id)? == id))
    }
}

/// YAML turns an unquoted `0x20B010DE` into a decimal number.
fn number(text: &str) -> Option<u32> {
    let text = text.trim().to_ascii_lowercase();
    match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}
