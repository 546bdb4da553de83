//! The GPU models that can be simulated.

mod profiles;

#[derive(Debug)]
pub struct Model {
    /// A short name, such as `a100-sxm4-40gb`.
    pub key: &'static str,
    pub product_name: &'static str,
    pub memory_mib: u64,
    pub compute_capability: (i32, i32),
    /// Empty for a GPU without MIG. The last one is the whole GPU.
    pub profiles: &'static [Profile],
    pub(crate) architecture: u32,
    pub(crate) brand: u32,
    pub(crate) pci_device: u32,
    pub(crate) vgpu_guest: bool,
    /// Whether it sits on a board whose NVLink switches join all its GPUs.
    pub(crate) nvswitch: bool,
    /// The multiprocessors of a compute instance of 1, 2, 3 and 4 slices inside a larger GPU instance.
    part_multiprocessors: &'static [u32],
}

#[derive(Debug)]
pub struct Profile {
    /// As nvidia-smi shows it.
    pub name: &'static str,
    pub memory_mib: u64,
    pub multiprocessors: u32,
    /// In memory slices.
    pub size: u32,
    /// Copy, decoder, encoder, JPEG and optical flow.
    pub engines: [u32; 5],
    pub id: u32,
    pub(crate) constant: u32,
    positions: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ComputeProfile {
    /// Also its constant.
    pub id: u32,
    pub slices: u32,
    pub multiprocessors: u32,
    pub max_instances: u32,
}

const AMPERE: u32 = 7;
/// NVML's constants for a GPU instance of one slice with double memory, and for the compute instance
/// that has all its multiprocessors.
const WIDE_PROFILE: u32 = 9;
const WIDE_COMPUTE_PROFILE: u32 = 7;

pub const A30: &Model = &Model {
    key: "a30",
    product_name: "NVIDIA A30",
    memory_mib: 24576,
    compute_capability: (8, 0),
    profiles: profiles::A30,
    architecture: AMPERE,
    brand: 14,
    pci_device: 0x20B7,
    vgpu_guest: false,
    nvswitch: false,
    part_multiprocessors: &[14, 28, 42, 56],
};
pub const A100_PCIE_40GB: &Model =
    &board("a100-pcie-40gb", "NVIDIA A100-PCIE-40GB", 0x20F1, 40960, profiles::A100_40GB);
pub const A100_PCIE_80GB: &Model =
    &board("a100-pcie-80gb", "NVIDIA A100 80GB PCIe", 0x20B5, 81920, profiles::A100_80GB);
pub const A100_SXM4_40GB: &Model =
    &board("a100-sxm4-40gb", "NVIDIA A100-SXM4-40GB", 0x20B0, 40960, profiles::A100_40GB)
        .switched();
pub const A100_SXM4_80GB: &Model =
    &board("a100-sxm4-80gb", "NVIDIA A100-SXM4-80GB", 0x20B2, 81920, profiles::A100_80GB)
        .switched();
pub const H100_80GB: &Model =
    &board("h100-80gb", "NVIDIA H100 80GB HBM3", 0x2330, 81559, profiles::H100_80GB)
        .hopper()
        .switched();
pub const H100_NVL: &Model =
    &board("h100-nvl", "NVIDIA H100 NVL", 0x2321, 95830, profiles::H100_NVL).hopper();
pub const H200: &Model =
    &board("h200", "NVIDIA H200", 0x2335, 143771, profiles::H200).hopper().switched();
pub const B200: &Model = &board("b200", "NVIDIA B200", 0x2901, 183359, profiles::B200)
    .chip(10, (10, 0), &[18, 36, 70, 72])
    .switched();
pub const RTX_PRO_6000: &Model = &board(
    "rtx-pro-6000",
    "NVIDIA RTX PRO 6000 Blackwell Server Edition",
    0x2BB5,
    97887,
    profiles::RTX_PRO_6000,
)
.chip(10, (12, 0), &[46, 94]);
pub const T4: &Model = &board("t4", "Tesla T4", 0x1EB8, 15360, &[]).chip(6, (7, 5), &[]);
pub const L4: &Model = &board("l4", "NVIDIA L4", 0x27B8, 23034, &[]).chip(8, (8, 9), &[]);
pub const GRID_A100D_20C: &Model = &Model {
    vgpu_guest: true,
    brand: 9,
    ..board("grid-a100d-20c", "GRID A100D-20C", 0x20B5, 20480, &[])
};

/// It rejects every time slice. Only that is modelled with care, so it is not among [`ALL`].
pub const P4: &Model = &board("p4", "Tesla P4", 0x1BB3, 7680, &[]).chip(4, (6, 1), &[]);

pub const ALL: [&Model; 13] = [
    A30,
    A100_PCIE_40GB,
    A100_PCIE_80GB,
    A100_SXM4_40GB,
    A100_SXM4_80GB,
    H100_80GB,
    H100_NVL,
    H200,
    B200,
    RTX_PRO_6000,
    T4,
    L4,
    GRID_A100D_20C,
];

/// The model with this [`Model::key`].
pub fn named(key: &str) -> Option<&'static Model> {
    ALL.into_iter().chain([P4]).find(|model| model.key == key)
}

/// An Ampere card, until told otherwise.
const fn board(
    key: &'static str,
    product_name: &'static str,
    pci_device: u32,
    memory_mib: u64,
    profiles: &'static [Profile],
) -> Model {
    Model { key, product_name, pci_device, memory_mib, profiles, ..*A30 }
}

#[expect(clippy::too_many_arguments, reason = "the columns of a table")]
const fn row(
    name: &'static str,
    constant: u32,
    id: u32,
    memory_mib: u64,
    multiprocessors: u32,
    size: u32,
    positions: u32,
    engines: [u32; 5],
) -> Profile {
    Profile { name, memory_mib, multiprocessors, size, engines, constant, id, positions }
}

impl Model {
    const fn chip(
        self,
        architecture: u32,
        compute_capability: (i32, i32),
        part_multiprocessors: &'static [u32],
    ) -> Self {
        Self { architecture, compute_capability, part_multiprocessors, ..self }
    }

    const fn hopper(self) -> Self {
        self.chip(9, (9, 0), &[16, 32, 60, 64])
    }

    const fn switched(self) -> Self {
        Self { nvswitch: true, ..self }
    }

    pub fn profile(&self, name: &str) -> Option<&'static Profile> {
        self.profiles.iter().find(|profile| profile.name == name)
    }

    /// Ampere keeps MIG mode in its InfoROM: a change needs a reset, and then outlives a reboot.
    pub fn stores_mig_mode(&self) -> bool {
        self.architecture == AMPERE && !self.profiles.is_empty()
    }

    pub(crate) fn has_time_slices(&self) -> bool {
        self.compute_capability >= (7, 0) && !self.vgpu_guest
    }

    pub(crate) fn compute_profiles(&self, parent: &Profile) -> Vec<ComputeProfile> {
        let wide = self.profiles.iter().find(|profile| profile.constant == WIDE_PROFILE);
        let wide = wide
            .map(|wide| wide.multiprocessors)
            .filter(|&count| count > self.part_multiprocessors[0]);
        let mut found = Vec::new();
        for (id, slices) in (0..).zip([1, 2, 3, 4, 7]) {
            let multiprocessors = match slices {
                _ if slices > parent.slices() || (slices == 3 && parent.slices() == 4) => continue,
                _ if slices > 1 && slices == parent.slices() => parent.multiprocessors,
                _ => self.part_multiprocessors[slices as usize - 1],
            };
            found.push(ComputeProfile {
                id,
                slices,
                multiprocessors,
                max_instances: parent.slices() / slices,
            });
        }
        if let Some(multiprocessors) = wide.filter(|&count| count <= parent.multiprocessors) {
            let max_instances = parent.slices().div_ceil(2);
            found.push(ComputeProfile {
                id: WIDE_COMPUTE_PROFILE,
                slices: 1,
                multiprocessors,
                max_instances,
            });
        }
        found
    }
}

impl ComputeProfile {
    /// Side by side from the first slice on. No published listing confirms this.
    pub fn starts(self, parent: &Profile) -> impl Iterator<Item = u32> {
        (0..parent.slices() / self.slices).map(move |position| position * self.slices)
    }
}

impl Profile {
    /// Compute slices.
    pub fn slices(&self) -> u32 {
        u32::from(self.name.as_bytes()[0] - b'0')
    }

    pub fn starts(&self) -> impl Iterator<Item = u32> {
        (0..self.positions).map(|position| position * self.size)
    }

    /// A GPU has one optical flow engine.
    pub fn max_instances(&self) -> u32 {
        if self.engines[4] > 0 { 1 } else { self.positions }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn assert_holds(reference: &Value, ours: &Value, what: &str) {
        for (field, value) in ours.as_object().unwrap() {
            assert_eq!(&reference[field], value, "{field} of {what}");
        }
    }

    #[test]
    fn every_model_agrees_with_the_reference_listings_when_they_are_there() {
        let path = dev_cluster::shared("reference/gpus.json");
        let Some(path) = dev_cluster::or_skip(path) else { return };
        let text = std::fs::read_to_string(path).unwrap();
        let reference: serde_json::Map<String, Value> = serde_json::from_str(&text).unwrap();
        assert_eq!(reference.len(), ALL.len());
        for (key, expected) in &reference {
            let model = named(key).unwrap();
            let ours = json!({
                "product_name": model.product_name,
                "architecture_id": model.architecture,
                "compute_capability": format!("{}.{}", model.compute_capability.0, model.compute_capability.1),
                "pci_device_id": format!("0x{:04X}10DE", model.pci_device),
                "memory_mib": model.memory_mib,
                "virtualization": if model.vgpu_guest { "vgpu" } else { "none" },
                "mig_mode_needs_reset": model.stores_mig_mode(),
                "mig_mode_survives_reboot": model.stores_mig_mode(),
                "memory_slices": model.profiles.last().map_or(0, |whole| whole.size),
                "compute_slices": model.profiles.last().map_or(0, Profile::slices),
            });
            assert_holds(expected, &ours, key);
            let expected = expected["profiles"].as_array().unwrap();
            assert_eq!(expected.len(), model.profiles.len(), "{key}");
            for (expected, profile) in expected.iter().zip(model.profiles) {
                let mut parts = model.compute_profiles(profile);
                parts.sort_by_key(|part| part.slices);
                let part = |part: &ComputeProfile| json!({"id": part.id, "slices": part.slices, "sms": part.multiprocessors, "max": part.max_instances});
                let ours = json!({
                    "name": profile.name, "index": profile.constant, "id": profile.id, "slices": profile.slices(),
                    "memory_mib": profile.memory_mib, "sms": profile.multiprocessors, "max": profile.max_instances(),
                    "starts": profile.starts().collect::<Vec<_>>(), "size": profile.size, "engines": profile.engines,
                    "ci": parts.iter().map(part).collect::<Vec<_>>(),
                });
                assert_holds(expected, &ours, &format!("{key} {}", profile.name));
            }
        }
    }
}
