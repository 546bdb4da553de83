//! The present build against the release, and against what that stored and printed.

mod printed;
mod stored;
mod upgrade;

use gpu_dra_e2e::prelude::*;
use gpu_dra_e2e::released::{self, Build};

use self::printed::every_json_field_and_metric_is_still_printed;
use self::stored::{
    a_takeover_that_the_release_began_is_finished_and_reverted,
    the_api_server_keeps_all_of_a_released_node_state,
};
use self::upgrade::pods_keep_their_devices_through_an_upgrade;

pub fn scenarios() -> Vec<Scenario> {
    scenarios![
        ControlPlane130:
            every_json_field_and_metric_is_still_printed,
            the_api_server_keeps_all_of_a_released_node_state,
            a_takeover_that_the_release_began_is_finished_and_reverted;
        V1ControlPlane: every_json_field_and_metric_is_still_printed;
        Kubelets: pods_keep_their_devices_through_an_upgrade;
        V1Kubelets: pods_keep_their_devices_through_an_upgrade,
    ]
}

/// The name of a file of the release's data for the cluster's API.
fn data_file(world: &World, name: &str) -> String {
    format!("{}/{name}", if world.is_v1() { "v1" } else { "classic" })
}

/// While recording, keeps `text` without the paths and the boot id of the machine that it was made on.
fn record(world: &World, name: &str, text: &str) -> Result<()> {
    let cluster = world.cluster().dir().to_string_lossy();
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let text = text.replace(&*cluster, "/cluster").replace(boot_id.trim(), "boot");
    released::record(&data_file(world, name), &text)
}

/// Installs the build's CRDs, roles, policies and classes over those that are there.
async fn install(world: &World, build: &Build) -> Result<()> {
    world.spoil_cluster();
    world.apply_all(build.manifests(world.cluster().version())?).await
}

/// Runs a program of the build as the administrator, and returns what it printed. An answer of "no"
/// is no failure.
async fn run(world: &World, command: std::process::Command) -> Result<String> {
    let mut command = tokio::process::Command::from(command);
    command.env("KUBECONFIG", world.cluster().kubeconfig()).current_dir(world.cluster().dir());
    let output = command.stdin(std::process::Stdio::null()).kill_on_drop(true).output().await?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(matches!(output.status.code(), Some(0 | 3)), "{command:?} failed: {errors}");
    Ok(String::from_utf8(output.stdout)?)
}

async fn kubectl_gpu(world: &World, build: &Build, arguments: &str) -> Result<String> {
    let mut command = build.command("kubectl-gpu", None)?;
    command.args(arguments.split(' '));
    run(world, command).await
}

/// Creates a pod with a claim for one whole GPU, which its containers take long turns on.
async fn time_sliced_pod(world: &World, name: &str) -> Result<()> {
    let field = if world.is_v1() { "interval" } else { "timeSlice" };
    let sharing = json!({"strategy": "TimeSlicing", "timeSlicingConfig": {field: "Long"}});
    sharing_pod(world, name, sharing).await
}

/// Creates a pod with a claim for one whole GPU, which is shared in this way.
async fn sharing_pod(world: &World, name: &str, sharing: Value) -> Result<()> {
    if world.is_v1() {
        let claim = v1::claim(name).gpu("gpu").sharing("GpuConfig", &[], sharing);
        world.apply(claim.template()).await?;
    } else {
        world.template(gpu_parameters(name, json!({"sharing": sharing}))).await?;
    }
    world.create(world.pod(name).template("c0", name)).await.map(drop)
}

/// Creates a pod that takes all of an A30 on `node`, and divides it into two compute instances.
async fn divided_pod(world: &World, name: &str, node: &str) -> Result<()> {
    let bare = json!({"profile": "4g.24gb", "uninitialized": true});
    let template = world.template(mig_parameters("bare", bare)).await?;
    let mut pod = pod(name).only_on(node).template("slice", &template);
    for (part, profile) in [("large", "2c.4g.24gb"), ("small", "1c.4g.24gb")] {
        let spec = json!({"profile": profile, "migDeviceClaimName": "slice"});
        let parameters = gpu_dra_e2e::build::object(kind::COMPUTE_PARAMETERS, part, spec);
        pod = pod.template(part, &world.template(parameters).await?);
    }
    world.create(pod).await?;
    world.bound(name).await.map(drop)
}
