//! What the status says of each problem. The reasons are API; the messages are for people.

use gpu_dra_agent::{Event, GpuStep, Step, StepError};
use gpu_dra_crds::Allocation;
use gpu_dra_nvml::{ErrorKind, EventKind};
use gpu_dra_v1::Counters;
use serde_json::json;

use crate::layouts::follow;
use crate::model::{Node, slice};
use crate::modes::request;
use crate::sharing::with_mps;

fn fault(node: &mut Node, kind: EventKind) {
    node.observe(Event::Fault { uuid: "GPU-1".into(), kind });
}

/// Gives claim `a` its slice, and takes it away again.
fn release(node: &mut Node) {
    node.allocate("a", slice(0, 2));
    node.run(1);
    node.deallocate("a");
}

fn ask_for_mig(node: &mut Node) {
    node.edit_settings(|it| it.switches_on_demand = true);
    request(node, "GPU-1", true);
}

type Situation = (&'static str, fn(&mut Node));

const SITUATIONS: &[Situation] = &[
    ("an XID", |it| fault(it, EventKind::Xid(48))),
    ("a double-bit error", |it| fault(it, EventKind::DoubleBitEcc)),
    ("past memory errors", |it| it.gpus[1].health.row_remap_pending = true),
    ("worn-out memory", |it| it.gpus[1].health.row_remap_failed = true),
    ("a recovery", |it| it.gpus[1].health.recovery_needed = true),
    ("a pending mode on every GPU", |it| {
        (it.gpus[0].mig_pending, it.gpus[1].mig_pending) = (Some(false), Some(true));
    }),
    ("a vGPU", |it| {
        (it.gpus[1].info.vgpu_guest, it.gpus[1].info.product_name) =
            (true, "GRID A100D-20C".into());
    }),
    ("a cordon", |it| it.edit_settings(|it| it.cordoned = ["GPU-1".into()].into())),
    ("a device plugin", |it| it.edit_settings(|it| it.advertised = vec!["nvidia.com/gpu".into()])),
    ("a pause", |it| {
        it.allocate("a", slice(0, 2));
        it.restart();
        it.edit_settings(|it| it.paused = true);
    }),
    ("a lost GPU", |it| {
        it.allocate("a", Allocation::whole(["GPU-1"]));
        it.fails = |gpu, _| (gpu == 1).then_some(ErrorKind::Lost);
    }),
    ("failing queries", |it| it.fails = |gpu, _| (gpu == 1).then_some(ErrorKind::Other(999))),
    ("no permission", |it| {
        it.fails = |_, _| Some(ErrorKind::NoPermission);
        it.restart();
    }),
    ("a hung GPU", |it| it.delays = |step| matches!(step, Step::Gpu { index: 1, .. })),
    ("a failing create", |it| {
        it.fails = |_, step| {
            matches!(step, GpuStep::CreateGpuInstance(..)).then_some(ErrorKind::Other(999))
        };
        it.allocate("a", slice(0, 2));
    }),
    ("a stuck destroy", |it| {
        it.fails =
            |_, step| matches!(step, GpuStep::DestroyGpuInstance(_)).then_some(ErrorKind::InUse);
        release(it);
    }),
    ("a switch that a monitor blocks", |it| {
        it.fails = |_, step| matches!(step, GpuStep::SetMigMode(_)).then_some(ErrorKind::InUse);
        it.observe(Event::HoldersFound { index: 1, holders: vec!["nv-hostengine, pid 7".into()] });
        ask_for_mig(it);
    }),
    ("a query that fails", |it| {
        let error = gpu_dra_nvml::Error { call: "nvmlDeviceGetBrand", kind: ErrorKind::Other(999) };
        it.gpus[1].unanswered = vec![error];
    }),
    ("a container that lives on", |it| {
        it.containers.insert("a".into());
        release(it);
        it.allocate("b", slice(1, 1));
    }),
    ("a hand-cut instance", |it| {
        it.cut(1, 1);
        it.allocate("a", slice(0, 2));
    }),
    ("MIG turned off", |it| {
        it.gpus[0].mig_enabled = Some(false);
        it.restart();
        it.allocate("a", slice(0, 2));
    }),
    ("a wrong ledger", |it| {
        it.allocate("a", slice(1, 3));
        it.allocate("b", Allocation::default());
        it.allocate("c", Allocation::whole(["GPU-9"]));
    }),
    ("a layout that waits", |it| {
        it.allocate("a", slice(0, 2));
        it.run(1);
        follow(it, "all-small");
    }),
    ("a layout that fails", |it| {
        it.fails =
            |_, step| matches!(step, GpuStep::CreatePart(..)).then_some(ErrorKind::Other(999));
        follow(it, "all-small");
    }),
    ("a layout without its ConfigMap", |it| {
        follow(it, "all-small");
        it.observe(Event::Layouts(Err(StepError::Failed("there is no ConfigMap".into()))));
    }),
    ("a missing checkpoint", |it| {
        it.allocate("a", slice(0, 2));
        it.run(1);
        it.disk = None;
        it.restart();
    }),
    ("a full disk", |it| {
        it.disk_is_full = true;
        it.allocate("a", slice(0, 2));
    }),
    ("sharing that the GPU lacks", |it| {
        it.gpus[1].info.cuda_compute_capability = "6.1".into();
        it.restart();
        let limited =
            json!({"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": 50}});
        let sharing = serde_json::from_value(limited).unwrap();
        it.allocate("a", Allocation { sharing, ..Allocation::whole(["GPU-1"]) });
    }),
    ("sharing that fails", |it| {
        let message = "the MPS control daemon does not answer".into();
        it.sharing_error = Some(gpu_dra_sharing::Error { unsupported: false, message });
        it.allocate("a", with_mps(slice(0, 2)));
    }),
    ("a switch under way", |it| {
        it.delays = |step| matches!(step, Step::Gpu { step: GpuStep::SetMigMode(_), .. });
        it.config.nvml_timeout *= 10;
        it.restart();
        ask_for_mig(it);
    }),
    ("a switch that fails", |it| {
        it.fails = |_, step| matches!(step, GpuStep::SetMigMode(_)).then_some(ErrorKind::InUse);
        ask_for_mig(it);
    }),
    ("neither DRA API", |it| *it = Node::behind(None)),
    ("no partitionable devices, and slices that are refused", |it| {
        *it = Node::v1();
        (it.v1.abilities.counters, it.v1.refuses_slices) = (Counters::Nowhere, true);
        it.observe(Event::WatchFailed(StepError::Failed("it is away".into())));
    }),
    ("a device that is not there", |it| {
        *it = Node::v1();
        it.grant("a", &["gpu-3"]);
    }),
];

#[test]
fn each_problem_names_its_cause_and_its_remedy() {
    let mut text = String::new();
    for (name, arrange) in SITUATIONS {
        let mut node = Node::new();
        arrange(&mut node);
        node.run(90);

        text += &format!("# {name}\n");
        let status = node.status();
        for it in status.conditions.iter().filter(|condition| condition.status != "True") {
            text += &format!("{}=False, {}: {}\n", it.type_, it.reason, it.message);
        }
        let outages = status.gpus().flat_map(|gpu| &gpu.unavailable);
        for it in outages.filter(|it| ["Cordoned", "Reconfiguring"].contains(&&*it.reason)) {
            text += &format!("unavailable, {}: {}\n", it.reason, it.message);
        }
        for (uid, it) in &status.failed_claims {
            text += &format!("claim {uid}, {}: {}\n", it.reason, it.message);
        }
    }
    insta::assert_snapshot!(text);
}
