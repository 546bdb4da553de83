//! Which GPUs are near each other.

use std::collections::BTreeSet;

use crate::GpuInfo;

/// For each GPU, the lowest index among those that it reaches over NVLink, directly or through
/// switches and other GPUs, itself included. `None` for a GPU that reaches no other.
pub fn nvlink_groups(gpus: &[&GpuInfo]) -> Vec<Option<u32>> {
    fn ends(gpu: &GpuInfo) -> impl Iterator<Item = &String> {
        gpu.nvlink_peers.iter().chain([&gpu.pci_bus_id]).filter(|id| !id.is_empty())
    }
    let group_of = |start: &GpuInfo| {
        let mut members = BTreeSet::from([start.index]);
        let mut reached: BTreeSet<_> = ends(start).collect();
        while let Some(next) = gpus
            .iter()
            .find(|gpu| !members.contains(&gpu.index) && ends(gpu).any(|end| reached.contains(end)))
        {
            members.insert(next.index);
            reached.extend(ends(next));
        }
        members.first().copied().filter(|_| members.len() > 1)
    };
    gpus.iter().map(|gpu| group_of(gpu)).collect()
}

/// A bus id as Linux writes it. NVML uses capitals, and pads the domain to eight digits.
pub fn pci_address(bus_id: &str) -> String {
    bus_id.strip_prefix("0000").filter(|it| !it.starts_with(':')).unwrap_or(bus_id).to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_grouped_through_bridges_and_switches() {
        let links: [&[&str]; 6] =
            [&["gpu3"], &["switch"], &[], &["gpu0"], &["switch"], &["lone switch"]];
        let gpus: Vec<_> = (0..)
            .zip(links)
            .map(|(index, peers)| GpuInfo {
                index,
                pci_bus_id: format!("gpu{index}"),
                nvlink_peers: peers.iter().map(ToString::to_string).collect(),
                ..GpuInfo::default()
            })
            .collect();
        let groups = nvlink_groups(&gpus.iter().collect::<Vec<_>>());
        assert_eq!(groups, [Some(0), Some(1), None, Some(0), Some(1), None]);
    }
}
