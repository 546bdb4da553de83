//! Checks a config against a whole node, and plans each of its GPUs.

use std::collections::BTreeMap;

use gpu_dra_crds::{AllocatableGpu, NodeAllocationStateStatus};
use gpu_dra_model::gpu::{Geometries, ReportedGpu};
use gpu_dra_planner::Geometry;

use crate::change::Change;
use crate::format::Entry;
use crate::present::Present;
use crate::refusal::some_of;
use crate::ways::{check_blindly, ways};
use crate::{Arrangement, GpuPlan, Layouts, Node, Refusal, RefusalCause, Slot, User, Wait};

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct NodePlan {
    /// The GPUs that the config governs. The others are left alone.
    pub gpus: Vec<GpuPlan>,
}

/// By product and by the position of an entry, since a node's GPUs are mostly alike.
type KnownWays<'a> = BTreeMap<(&'a str, usize), Result<Vec<Vec<Slot>>, RefusalCause>>;

impl Layouts {
    /// The plan for a config, unless it fails on any GPU of the node.
    pub fn plan(&self, config: &str, node: Node) -> Result<NodePlan, Refusal> {
        let refuse = |gpus, cause| Refusal { config: config.into(), gpus, cause: Box::new(cause) };
        let Some(entries) = self.configs.get(config) else {
            let shown = |name: &String| name.escape_debug().take(64).collect();
            let known = some_of(self.configs.keys().map(shown));
            return Err(refuse(Vec::new(), RefusalCause::NoSuchConfig { known }));
        };
        let reported_gpus = ReportedGpu::all(node.status, &mut Geometries::default());
        let (mut plan, mut failures) = (NodePlan::default(), Vec::new());
        let (mut known, mut names_any) = (KnownWays::new(), false);
        for change in changes(node, &reported_gpus) {
            let planned = entry_for(change.gpu, entries).and_then(|entry| {
                names_any |= entry.is_some();
                entry.map_or(Ok(None), |entry| plan_gpu(&change, entry, &mut known))
            });
            match planned {
                Ok(gpu) => plan.gpus.extend(gpu),
                Err(cause) => failures.push((change.gpu.index, cause)),
            }
        }
        if let Some((_, first)) = failures.first() {
            let alike = failures.iter().filter(|(_, cause)| cause == first);
            return Err(refuse(alike.map(|(index, _)| *index).collect(), first.clone()));
        }
        if names_any { Ok(plan) } else { Err(refuse(Vec::new(), none_named(node.status))) }
    }
}

/// The plan that takes GPUs, by UUID, back to the [`GpuPlan::before`] of an earlier plan.
pub fn restore(node: Node, before: &BTreeMap<String, Arrangement>) -> NodePlan {
    let reported_gpus = ReportedGpu::all(node.status, &mut Geometries::default());
    let back = |change: Change| Some(change.to(before.get(&change.gpu.uuid)?.clone()));
    NodePlan { gpus: changes(node, &reported_gpus).filter_map(back).collect() }
}

fn changes<'a>(
    node: Node<'a>,
    reported_gpus: &'a [ReportedGpu],
) -> impl Iterator<Item = Change<'a>> {
    reported_gpus.iter().filter_map(move |reported| {
        let gpu = node.status.gpus().find(|gpu| gpu.uuid == reported.facts.uuid)?;
        Some(Change {
            gpu,
            present: Present::of(gpu, node),
            geometry: reported.geometry.as_deref(),
        })
    })
}

/// mig-parted applies the entries in order, so the last one that names a GPU decides.
fn entry_for<'e>(
    gpu: &AllocatableGpu,
    entries: &'e [Entry],
) -> Result<Option<(usize, &'e Entry)>, RefusalCause> {
    for (position, entry) in entries.iter().enumerate().rev() {
        if entry.names(gpu)? {
            return Ok(Some((position, entry)));
        }
    }
    Ok(None)
}

fn plan_gpu<'a>(
    change: &Change<'a>,
    (position, entry): (usize, &Entry),
    known: &mut KnownWays<'a>,
) -> Result<Option<GpuPlan>, RefusalCause> {
    let product = change.gpu.product_name.as_str();
    let bare = Arrangement { mig_enabled: entry.mig_enabled, instances: Vec::new() };
    if change.gpu.mig_capable == Some(false) {
        // As in mig-parted, `all` means all that can.
        let is_meant = entry.mig_enabled && entry.indexes.is_some();
        return if is_meant {
            Err(RefusalCause::NotMigCapable { product: product.into() })
        } else {
            Ok(None)
        };
    }
    let place = |geometry: &Geometry| ways(&entry.devices, geometry, product);
    Ok(Some(match change.geometry {
        _ if entry.devices.is_empty() => change.to(bare),
        Some(geometry) => {
            let ways = known.entry((product, position)).or_insert_with(|| place(geometry));
            let instances = change.nearest(ways.as_ref().map_err(RefusalCause::clone)?).to_vec();
            change.to(Arrangement { instances, ..bare })
        }
        None if change.gpu.mig_enabled => {
            return Err(RefusalCause::NoProfiles { product: product.into() });
        }
        None => {
            check_blindly(&entry.devices)?;
            GpuPlan { is_provisional: true, ..change.to(bare) }
        }
    }))
}

fn none_named(status: &NodeAllocationStateStatus) -> RefusalCause {
    let describe = |gpu: &AllocatableGpu| {
        format!("GPU {} ({})", gpu.index, gpu.pci_device_id.as_ref().unwrap_or(&gpu.product_name))
    };
    let present: Vec<_> = status.gpus().map(describe).collect();
    if present.is_empty() { RefusalCause::NoGpus } else { RefusalCause::NoGpuNamed { present } }
}

impl NodePlan {
    pub fn is_done(&self) -> bool {
        self.gpus.iter().all(GpuPlan::is_done)
    }

    pub fn gpu(&self, uuid: &str) -> Option<&GpuPlan> {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid)
    }

    /// The uid of each claim that is waited for.
    pub fn awaited_claims(&self) -> impl Iterator<Item = &str> {
        self.gpus.iter().flat_map(|gpu| &gpu.waits).filter_map(|wait| match wait {
            Wait::InUse { user: User::Claim { uid, .. }, .. } => Some(uid.as_str()),
            _ => None,
        })
    }

    /// What is not done yet. `pods` gives the pods of a claim, by its uid.
    pub fn message(&self, pods: impl Fn(&str) -> Vec<String>) -> String {
        let describe = |gpu: &GpuPlan| {
            gpu.waiting(&pods).unwrap_or_else(|| format!("GPU {} is being changed", gpu.index))
        };
        let unfinished: Vec<_> =
            self.gpus.iter().filter(|it| !it.is_done()).map(describe).collect();
        if unfinished.is_empty() { "it is applied".into() } else { unfinished.join("; ") }
    }
}
