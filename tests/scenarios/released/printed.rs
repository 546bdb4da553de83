//! What scripts and dashboards read: the output of `-o json`, and the metrics.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use gpu_dra_crds::names::DEFAULT_NAMESPACE;
use gpu_dra_e2e::prelude::*;
use gpu_dra_e2e::released::{self, Build};
use nvml_sim::{Calls, Code};

use super::{data_file, divided_pod, install, kubectl_gpu, record, run, time_sliced_pod};
use crate::layouts::{WITH_LAYOUTS, allow_layouts};
use crate::monitoring::get;

const LAYOUTS: &str = "version: v1
mig-configs:
  halves: [{devices: [0], mig-enabled: true, mig-devices: {2g.12gb: 2}}]
  too-much: [{devices: [0], mig-enabled: true, mig-devices: {4g.24gb: 2}}]
";

/// The name of each output's file, and the arguments that print it.
const COMMANDS: [(&str, &str); 8] = [
    ("status", "status"),
    ("profiles", "profiles"),
    ("why-all", "why"),
    ("why-waiting", "why waiting"),
    ("why-allocated", "why slice"),
    ("fit", "fit -f fit.json"),
    ("layout-check", "layout check layouts.yaml"),
    ("doctor", "doctor"),
];

pub async fn every_json_field_and_metric_is_still_printed(world: &World) -> Result<()> {
    let build = &Build::under_test()?;
    if released::is_recording() {
        install(world, build).await?;
    }
    allow_layouts(world).await?;
    let hardware = Spec::new().mig_gpus(3, models::A30).gpus(2, models::T4);
    let (controller, agent) =
        (world.new_controller().await?, world.new_agent("n1", &hardware).await?);
    let addresses =
        [start(&controller, build, &[]).await?, start(&agent, build, &WITH_LAYOUTS).await?];
    agent.ready(world).await?;
    fill_every_field(world, &agent).await?;

    for (name, arguments) in COMMANDS {
        // With a namespace, the status leaves out the GPUs that it has no claim on.
        let namespace = if name == "status" { DEFAULT_NAMESPACE } else { world.namespace() };
        let arguments = format!("{arguments} -o json -n {namespace}");
        check_output(world, name, async || kubectl_gpu(world, build, &arguments).await).await?;
    }
    let inspect = async || {
        let mut command = build.command("gpu-dra-agent", Some(agent.machine()))?;
        command.arg("--driver-root").arg(agent.machine().driver_root());
        command.arg("--proc-root").arg(agent.machine().proc_root());
        command.arg("--kubelet-root").arg(agent.kubelet_root()?);
        command.arg("--cdi-root").arg(agent.cdi_root()?).args(["inspect", "-o", "json"]);
        run(world, command).await
    };
    check_output(world, "inspect", inspect).await?;
    let has_metrics = async || {
        let metrics = metrics_at(&addresses)?;
        record(world, "metrics.txt", &Vec::from_iter(metrics.clone()).join("\n"))?;
        released::check_lines(&data_file(world, "metrics.txt"), &metrics)
    };
    world.until("every released metric", has_metrics).await?;
    record(world, "checkpoint-faults.json", &fs::read_to_string(agent.checkpoint()?)?)
}

/// Starts a daemon, and returns the address of its metrics.
async fn start(daemon: &Daemon, build: &Build, flags: &[&str]) -> Result<String> {
    let flags = [flags, &["--http-endpoint=127.0.0.1:0", "--log-format=json"]].concat();
    daemon.start_build(build, &flags, &[]).await?;
    daemon.logged("serving /healthz").await?;
    let address = |line| Some(serde_json::from_str::<Value>(line).ok()?["address"].take());
    let log = daemon.log();
    let found = log.lines().filter_map(address).find(Value::is_string);
    Ok(serde_json::from_value(found.context("it logged no address")?)?)
}

/// Many fields are empty on a sound and idle cluster, so this gives it work and trouble.
async fn fill_every_field(world: &World, agent: &Agent) -> Result<()> {
    let (machine, driver) = (agent.machine(), world.in_driver_namespace());
    let reports = async |word: &str| {
        let has_it = |state: &Value| state["status"].to_string().contains(word);
        driver.wait_for(kind::NODE_STATE, "n1", has_it).await.map(drop)
    };

    // GPU 0 gets a slice of ours and a stranger's, GPU 1 is divided, and GPU 2 has a failed layout.
    machine.cut(0, "1g.6gb", 3)?;
    reports("Offered").await?;
    machine.fail(Calls::to("nvmlGpuInstanceCreateComputeInstance").on_gpu(2), Code::UNKNOWN)?;
    let layout = json!({"metadata": {"labels": {"nvidia.com/mig.config": "third-1g"}}});
    world.patch(kind::NODE, "n1", layout).await?;
    reports("StepFailed").await?;
    machine.clear_faults()?;
    machine.raise_xid(2, 48, None)?;
    reports("Xid").await?;
    if world.is_v1() {
        world.mig_pod("large", &["4g.24gb"]).await?;
    } else {
        divided_pod(world, "large", "n1").await?;
    }
    world.granted("large", "main").await?;
    world.mig_pod("slice", &["2g.12gb"]).await?;
    time_sliced_pod(world, "whole").await?;
    tokio::try_join!(world.bound("slice"), world.bound("whole"))?;
    tokio::try_join!(world.granted("slice", "main"), world.granted("whole", "main"))?;
    world.mig_pod("waiting", &["2g.12gb"]).await?;
    world.event("waiting", "2g.12gb").await?;

    let template = world.mig_template("1g.6gb").await?;
    let pods = [("fits", &*template), ("too-late", "2g.12gb"), ("shares", "whole")];
    let pods = pods.map(|(name, template)| Value::from(world.pod(name).template("c0", template)));
    let list = json!({"apiVersion": "v1", "kind": "List", "items": pods});
    fs::write(world.cluster().dir().join("fit.json"), list.to_string())?;
    fs::write(world.cluster().dir().join("layouts.yaml"), LAYOUTS)?;
    if released::is_recording() {
        // A check waits for what it expects, but a recording cannot know when reports have settled.
        tokio::time::sleep(Duration::from_secs(6)).await;
    }
    Ok(())
}

async fn check_output(
    world: &World,
    name: &str,
    print: impl AsyncFn() -> Result<String>,
) -> Result<()> {
    let name = format!("{name}.json");
    let has_fields = async || {
        let printed = print().await?;
        record(world, &name, &printed)?;
        let kept = released::read_json(&data_file(world, &name))?;
        released::check_fields(&kept, &serde_json::from_str(&printed)?)
    };
    world.until(&format!("every field of the release's {name}"), has_fields).await
}

/// A line for each metric with its type, and one for each series with the names of its labels.
fn metrics_at(addresses: &[String]) -> Result<BTreeSet<String>> {
    let mut metrics = BTreeSet::new();
    for address in addresses {
        for line in get(address, "/metrics", None)?.1.lines() {
            if let Some(typed) = line.strip_prefix("# TYPE ") {
                metrics.insert(typed.to_owned());
            } else if let Some((name, labels)) = line.split_once('{') {
                let names = labels.split(',').filter_map(|label| Some(label.split_once('=')?.0));
                metrics.extend(names.map(|label| format!("{name}{{{label}}}")));
            }
        }
    }
    Ok(metrics)
}
