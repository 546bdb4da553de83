//! Every device that a node could have, and how selectors see it.

use std::collections::BTreeMap;

use gpu_dra_crds::{
    AllocatableGpu, AllocatableProfile, NodeAllocationStateStatus, Placement, Slice,
};
use k8s_openapi::api::resource::v1::{Device, DeviceAttribute, DeviceCapacity};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::names::{gpu_device, slice_device};

const LONGEST_VALUE: usize = 64;

/// Each GPU whole and as every profile at every position, whatever its MIG mode and its health.
#[derive(Default)]
pub struct Catalog<'a>(BTreeMap<String, Entry<'a>>);

#[derive(Clone, Debug)]
pub struct Entry<'a> {
    pub name: String,
    pub gpu: &'a AllocatableGpu,
    /// `None` for the whole GPU.
    pub cut: Option<(&'a AllocatableProfile, Placement)>,
    smaller_profile_bytes: Option<u64>,
}

impl<'a> Catalog<'a> {
    pub fn of(status: &'a NodeAllocationStateStatus) -> Self {
        let mut entries = BTreeMap::new();
        for gpu in status.gpus() {
            let whole = gpu.device_name.clone().unwrap_or_else(|| gpu_device(gpu.index));
            for profile in status.profiles_of(&gpu.product_name) {
                let smaller_profile_bytes = smaller_profile_bytes(profile, status);
                for at in &profile.placements {
                    let name = slice_device(&whole, &profile.profile, profile.id, at.start);
                    let cut = Some((profile, *at));
                    entries.insert(name.clone(), Entry { name, gpu, cut, smaller_profile_bytes });
                }
            }
            let entry = Entry { name: whole.clone(), gpu, cut: None, smaller_profile_bytes: None };
            entries.insert(whole, entry);
        }
        Self(entries)
    }

    pub fn get(&self, name: &str) -> Option<&Entry<'a>> {
        self.0.get(name)
    }

    /// Of a GPU, or of the slice of it with this profile and position.
    pub fn name_of(&self, uuid: &str, cut: Option<(&str, Placement)>) -> Option<&str> {
        let is_it = |it: &&Entry| {
            it.gpu.uuid == uuid && it.cut.map(|(profile, at)| (&*profile.profile, at)) == cut
        };
        self.entries().find(is_it).map(|it| &*it.name)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry<'a>> {
        self.0.values()
    }
}

impl Entry<'_> {
    pub fn slice(&self) -> Option<Slice> {
        let (profile, placement) = self.cut?;
        Some(Slice {
            parent_uuid: self.gpu.uuid.clone(),
            profile: profile.profile.clone(),
            placement,
        })
    }

    /// The device with its attributes and capacities.
    pub fn device(&self) -> Device {
        let capacity = self.capacity().into_iter().filter_map(|(name, amount)| {
            Some((name.into(), DeviceCapacity { value: quantity(amount?), request_policy: None }))
        });
        let attributes =
            self.attributes().into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        Device {
            name: self.name.clone(),
            attributes: Some(attributes.collect()),
            capacity: Some(capacity.collect::<BTreeMap<_, _>>()).filter(|it| !it.is_empty()),
            ..Device::default()
        }
    }

    fn attributes(&self) -> Vec<(&str, Option<DeviceAttribute>)> {
        let gpu = self.gpu;
        let mut attributes = vec![
            ("productName", text(&gpu.product_name)),
            ("brand", text(&gpu.brand)),
            ("architecture", text(&gpu.architecture)),
            ("cudaComputeCapability", version(&gpu.cuda_compute_capability)),
            ("driverVersion", version(&gpu.driver_version)),
            ("cudaDriverVersion", version(&gpu.cuda_driver_version)),
            ("resource.kubernetes.io/pciBusID", gpu.pci_bus_id.as_deref().and_then(text)),
            ("resource.kubernetes.io/pcieRoot", gpu.pcie_root.as_deref().and_then(text)),
            ("resource.kubernetes.io/numaNode", gpu.numa_node.map(number)),
            ("index", Some(number(gpu.index))),
            ("numaNode", gpu.numa_node.map(number)),
            ("nvlinkGroup", gpu.nvlink_group.map(number)),
        ];
        let Some((profile, placement)) = self.cut else {
            attributes.extend([("type", text("gpu")), ("uuid", text(&gpu.uuid))]);
            return attributes;
        };
        let mut existing = gpu.instances.iter().filter(|it| it.when_idle().is_some());
        let instance =
            existing.find(|it| it.profile == profile.profile && it.placement == placement);
        attributes.extend([
            ("type", text("mig")),
            ("profile", text(&profile.profile)),
            ("parentUUID", text(&gpu.uuid)),
            ("parentMemoryBytes", Some(number(gpu.memory_bytes))),
            ("smallerProfileBytes", self.smaller_profile_bytes.map(number)),
            ("uuid", instance.and_then(|it| text(it.uuid.as_deref()?))),
        ]);
        attributes
    }

    fn capacity(&self) -> Vec<(&str, Option<u64>)> {
        let Some((profile, _)) = self.cut else {
            return vec![("memory", Some(self.gpu.memory_bytes))];
        };
        let engines = profile.engines.as_ref();
        vec![
            ("memory", profile.memory_bytes),
            ("multiprocessors", profile.multiprocessors.map(u64::from)),
            ("copyEngines", engines.map(|it| it.copy.into())),
            ("decoders", engines.map(|it| it.decoder.into())),
            ("encoders", engines.map(|it| it.encoder.into())),
            ("jpegEngines", engines.map(|it| it.jpeg.into())),
            ("ofaEngines", engines.map(|it| it.ofa.into())),
        ]
    }
}

/// For a plain profile, the most memory that a smaller plain one has. With it, a selector can ask
/// for the smallest slice that has enough, on any model.
fn smaller_profile_bytes(
    profile: &AllocatableProfile,
    status: &NodeAllocationStateStatus,
) -> Option<u64> {
    fn size(it: &AllocatableProfile) -> Option<(u32, &str)> {
        Some((it.placements.first()?.size, it.profile.strip_suffix("gb")?))
    }
    let own = size(profile)?;
    let smaller = status
        .profiles_of(&profile.parent_product_name)
        .filter(|other| size(other).is_some_and(|size| size < own));
    Some(smaller.filter_map(|other| other.memory_bytes).max().unwrap_or(0))
}

fn text(text: &str) -> Option<DeviceAttribute> {
    let string = Some(text[..text.floor_char_boundary(LONGEST_VALUE)].into());
    Some(DeviceAttribute { string, ..DeviceAttribute::default() })
}

fn number(number: impl TryInto<i64>) -> DeviceAttribute {
    let int = Some(number.try_into().unwrap_or(i64::MAX));
    DeviceAttribute { int, ..DeviceAttribute::default() }
}

/// As strict semver: `535.104.05` is `535.104.5`, and `8.0` is `8.0.0`.
fn version(text: &str) -> Option<DeviceAttribute> {
    let mut parts = text.split('.').chain(["0", "0"]).map(|part| part.parse::<u32>().ok());
    let version = Some(format!("{}.{}.{}", parts.next()??, parts.next()??, parts.next()??));
    Some(DeviceAttribute { version, ..DeviceAttribute::default() })
}

/// With the largest binary suffix that loses nothing.
pub(crate) fn quantity(amount: u64) -> Quantity {
    let steps = if amount == 0 { 0 } else { (amount.trailing_zeros() / 10).min(4) };
    let suffix = ["", "Ki", "Mi", "Gi", "Ti"][steps as usize];
    Quantity(format!("{}{suffix}", amount >> (10 * steps)))
}
