//! What Kubernetes does wrong, and the settings that have no effect, where we cannot help it.
//! Causes mention them, and `doctor` lists them.

use std::fmt;

use gpu_dra_crds::names::{MIG_MODE_LABEL, ON_DEMAND};
use gpu_dra_model::classes::{DRIVER, GPU_RESOURCE, is_gpu_resource};
use gpu_dra_model::{Cause, Claim, PodInfo, Reason, WorkloadId};
use gpu_dra_planner::Obstacle;

use crate::assign::{LACKS_ONLY_DEVICES, Search};
use crate::settings::Mode;
use crate::snapshot::{Assignment, GpuNode};
use crate::view::View;
use crate::workload::{SelectedRequest, Workload};

/// What the scheduler says when its search for devices has run into its `filterTimeout`.
const TIMED_OUT: &str = "timed out trying to allocate devices";

/// Both parts are clauses, to be set in sentences.
#[derive(Clone, Debug, PartialEq)]
pub struct Limitation {
    pub what: String,
    pub way_out: String,
}

impl fmt::Display for Limitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.what, self.way_out)
    }
}

impl Limitation {
    fn new(what: impl Into<String>, way_out: impl Into<String>) -> Self {
        Self { what: what.into(), way_out: way_out.into() }
    }

    fn add_to(cause: Cause, limitation: Self) -> Cause {
        cause.and(format_args!("Also, {limitation}."))
    }
}

impl View<'_> {
    /// All that there are, each with the object that it is about.
    pub fn limitations(&self) -> Vec<(String, Limitation)> {
        let of_pod = |id: &WorkloadId| {
            let (key, pod) = self.cache.pod_of(id).filter(|(_, pod)| !pod.deleting)?;
            let by_name = pod
                .node
                .as_ref()
                .and_then(|_| self.passed_over_by_name(id, &self.workload(id)?).map(|(_, it)| it));
            let all = by_name.into_iter().chain(self.limitations_of(pod));
            Some(Vec::from_iter(all.map(|it| (format!("pod {key}"), it))))
        };
        let of_claim = |claim: &Claim| {
            let what = "it keeps its devices although its pod has ended, which Kubernetes 1.34 can overlook";
            let way_out = "check that gpu-dra-controller and kube-controller-manager run, and run `helm upgrade`, \
                           which lets the one remind the other";
            let subject = format!("ResourceClaim {}", claim.key);
            self.has_outlived_its_pod(claim).then(|| (subject, Limitation::new(what, way_out)))
        };
        let of_node =
            |node: &GpuNode| Some((format!("node {}", node.name), self.idle_mode_label(node)?));
        let pods = self.queue.ids().filter_map(of_pod).flatten();
        let claims = self.cache.claims.values().filter_map(of_claim);
        pods.chain(claims).chain(self.snapshot.ready_nodes().filter_map(of_node)).collect()
    }

    /// Those that follow from the pod alone.
    pub fn limitations_of(&self, pod: &PodInfo) -> Vec<Limitation> {
        let is_slow = pod.node.is_none() && pod.turned_down.iter().any(|it| it.contains(TIMED_OUT));
        let slow = is_slow.then(|| {
            Limitation::new(
                "the scheduler's search for its devices times out, and holds up every other pod meanwhile",
                "delete the pod or scale its workload down until there is room, or ask for fewer devices in one pod",
            )
        });
        let is_ours = |resource: &str| {
            self.settings.mode == Mode::Scheduler
                && is_gpu_resource(resource)
                && (pod.has_plain_claim || !self.snapshot.hosts.have_plugin_for(pod, resource))
        };
        let mut counted = self.cache.plain_requests(pod).into_iter().filter(|(it, _)| is_ours(it));
        let twice =
            counted.find(|counted| pod.extended_resources().all(|needed| needed != *counted));
        let twice = twice.map(|(resource, count)| {
            Limitation::new(
                format!("Kubernetes 1.34 gives init containers devices of their own, so the pod takes {count} {resource}"),
                "take the limit off the init containers, or let all containers use one ResourceClaim",
            )
        });
        slow.into_iter().chain(twice).collect()
    }

    /// Whether a claim for plain requests still has its devices, although its pod has finished or gone.
    pub fn has_outlived_its_pod(&self, claim: &Claim) -> bool {
        let has_ended =
            |key| self.cache.pod(key).is_none_or(|it| claim.owning_pod.as_ref() != Some(&it.uid));
        claim.is_ours() && claim.plain_for.as_ref().is_some_and(has_ended)
    }

    pub(super) fn passed_over_by_name<'w>(
        &self,
        id: &WorkloadId,
        workload: &'w Workload,
    ) -> Option<(&'w SelectedRequest, Limitation)> {
        let bound = self
            .cache
            .pod_of(id)?
            .1
            .node
            .as_deref()
            .filter(|_| self.settings.mode == Mode::Scheduler)?;
        let request = workload.selection.requests.iter().min_by_key(|it| it.is_plain)?;
        let outcome = if request.is_plain { "it runs without a GPU" } else { "it gets no device" };
        let limitation = Limitation::new(
            format!(
                "{outcome}, since only the scheduler allocates, and it passes over a pod with nodeName"
            ),
            format!("create the pod with the nodeSelector kubernetes.io/hostname: {bound} instead"),
        );
        Some((request, limitation))
    }

    fn idle_mode_label(&self, node: &GpuNode) -> Option<Limitation> {
        let value = self.snapshot.hosts.node(&node.name)?.labels.get(MIG_MODE_LABEL)?;
        let (why, way_out) = if value != ON_DEMAND {
            ("with that value", format!("have an admin set it to {ON_DEMAND}, or remove it"))
        } else if self.settings.mode == Mode::Scheduler {
            (
                "where the scheduler allocates",
                "have an admin switch to controller mode, or set the MIG mode with a layout".into(),
            )
        } else if !node.has_switchable_gpu() {
            (
                "on GPUs that are older than Hopper or have a layout",
                "have an admin set the MIG mode with a layout, and remove the label".into(),
            )
        } else {
            return None;
        };
        let what =
            format!("the label {MIG_MODE_LABEL}={value} on node {} has no effect {why}", node.name);
        Some(Limitation::new(what, way_out))
    }
}

impl Search<'_> {
    pub(super) fn with_limitations(&self, cause: Cause) -> Cause {
        let all = self.pod.iter().flat_map(|(_, pod)| self.view.limitations_of(pod));
        all.fold(cause, Limitation::add_to)
    }

    /// Adds to a shortage on these nodes which settings someone may have expected to prevent it.
    pub(super) fn with_idle_settings(&self, mut cause: Cause, nodes: &[&GpuNode]) -> Cause {
        use Obstacle::{Fragmented, Full, GpusInMigMode, MigDisabled, UnknownProfile};
        let is = |obstacles: &[Obstacle]| obstacles.iter().any(|it| cause.reason == (*it).into());
        let could_be_mode = is(&[Full, Fragmented, GpusInMigMode, MigDisabled, UnknownProfile]);
        let is_for_one_gpu = |it: &SelectedRequest| it.is_plain && it.name == GPU_RESOURCE;
        if is(&[Full, GpusInMigMode]) && self.workload.selection.requests.iter().any(is_for_one_gpu)
        {
            cause = cause.and(format_args!(
                "Here {GPU_RESOURCE} is a whole GPU for one pod, as the device plugin's replicas and its \
                 single strategy do not apply."
            ));
        }
        let label =
            nodes.iter().filter(|_| could_be_mode).find_map(|it| self.view.idle_mode_label(it));
        label.into_iter().fold(cause, Limitation::add_to)
    }

    /// The known ways in which the scheduler leaves a pod waiting although it fits.
    pub(super) fn overlooked(&self, fit: &Assignment) -> Option<Cause> {
        let (selection, pod) = (&self.workload.selection, self.pod?.1);
        let said =
            pod.turned_down.as_deref().filter(|_| self.view.settings.mode == Mode::Scheduler)?;
        let must_match = |request: &&SelectedRequest| {
            let mut constraints = request.alternatives.iter().flat_map(|it| &it.constraints);
            said.contains(LACKS_ONLY_DEVICES)
                && constraints.any(|it| !selection.constraints[*it].is_distinct)
        };
        let mut tied =
            selection.requests.iter().filter(must_match).map(|it| &fit.devices[it.claim]);
        if let Some((entry, slice)) =
            tied.find_map(|(entry, it)| Some((entry, it.slices().first()?)))
        {
            let message = format!(
                "it fits on node {}, but Kubernetes 1.34 to 1.36 can miss such a place for slices with \
                 matchAttribute. Give the requests the selector device.attributes['{DRIVER}'].parentUUID == '{}'.",
                fit.node, slice.parent_uuid
            );
            return Some(Cause::new(Reason::NotScheduled, message).about_claim(entry));
        }
        let late = selection.requests.iter().filter(|it| it.is_plain).find(|it| {
            let class = self.view.cache.class_serving(&it.name);
            said.contains(&format!("Insufficient {}", it.name))
                && class.is_some_and(|class| class.created >= pod.created)
        })?;
        let message = "it fits, but its DeviceClass came after the pod, and the scheduler of Kubernetes \
                       1.34 does not notice that. Wait for its periodic retry, or create the pod again.";
        Some(Cause::new(Reason::NotScheduled, message).about("request", &late.name))
    }
}
