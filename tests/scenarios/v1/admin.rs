//! Admin access, as a monitor such as the GPU Operator's DCGM exporter asks for it.

use gpu_dra_e2e::manifests;
use gpu_dra_e2e::prelude::*;

use crate::layouts::{WITH_LAYOUTS, allow_layouts};
use crate::plugin::succeed;

pub fn scenarios() -> Vec<Scenario> {
    scenarios![
        V1Kubelets:
            f30_a_monitor_sees_every_gpu_takes_none_and_outlasts_a_reboot,
            f30_a_monitor_runs_where_all_gpus_are_in_mig_mode_and_stops_no_layout;
        V1ControlPlane: f30_a_monitor_is_placed_beside_a_pod_whose_gpu_has_failed,
    ]
}

const EXAMPLE: &str = "manifests/examples/v1/admin/monitor.yaml";
const POD: &str = "exporter";
/// The node of the capability `mig/monitor`.
const MONITOR: &str = "nvidia-cap2";

/// Creates the pod from the field's own manifest where that lies beside the checkout, and returns
/// the world as seen from its namespace.
async fn start_monitor(world: &World) -> Result<World> {
    start_monitor_from(world, manifests::field_input("admin-access.yaml").unwrap_or(EXAMPLE.into()))
        .await
}

async fn start_monitor_from(world: &World, file: impl AsRef<std::path::Path>) -> Result<World> {
    let objects = manifests::read(file)?;
    let watch = world.in_namespace(manifests::name(&objects[0]));
    world.apply_all(objects).await?;
    Ok(watch)
}

/// Waits until the monitor's container lists every GPU, and can open no instance.
pub async fn sees_every_gpu(watch: &World, agent: &Agent) -> Result<()> {
    let list = async || watch.exec(POD, "main", &["nvidia-smi", "-L"]).await;
    let listing = watch.until("the monitor to run", list).await?;
    for gpu in agent.machine().gpus()? {
        ensure!(listing.contains(&gpu.uuid), "{} is not in {listing}", gpu.uuid);
    }
    let capabilities = watch.exec(POD, "main", &["ls", "/dev/nvidia-caps"]).await?;
    assert_eq!(capabilities.trim(), MONITOR);
    ensure!(!watch.exec(POD, "main", &["ls", "/dev"]).await?.contains("gpu-dra"), "it is marked");
    Ok(())
}

/// Waits until the ledger and the agent's report each have this many claims.
async fn holders(world: &World, expected: usize) -> Result<()> {
    let count = async || {
        let state = world.node_state("n1").await?;
        let found = [state.spec.allocated_claims.len(), state.status.prepared_claims.len()];
        ensure!(found == [expected; 2] && state.status.failed_claims.is_empty(), "{state:?}");
        Ok(())
    };
    world.until(&format!("{expected} holders"), count).await
}

async fn f30_a_monitor_sees_every_gpu_takes_none_and_outlasts_a_reboot(
    world: &World,
) -> Result<()> {
    let hardware = Spec::new().gpus(2, models::A100_PCIE_40GB).mig_gpus(1, models::A30);
    let agent = world.start_agent("n1", &hardware).await?;
    world.start_controller(&[]).await?;
    let long = json!({"timeSlicingConfig": {"interval": "Long"}});
    world.create(v1::claim("before").gpu("gpu").sharing("GpuConfig", &[], long)).await?;
    world.create(v1::pod("before").claim("c0", "before")).await?;
    world.seen("before", "main").await?;
    holders(world, 1).await?;
    let time_slices =
        || (0..3).map(|gpu| agent.machine().time_slice(gpu)).collect::<Result<Vec<_>>>();
    let (settings, status) = (time_slices()?, succeed(world, &["status"]).await?);

    let watch = start_monitor(world).await?;

    sees_every_gpu(&watch, &agent).await?;
    assert_eq!((time_slices()?, succeed(world, &["status"]).await?), (settings, status));
    world.gpu_pod("after").await?;
    world.mig_pod("slice", &["4g.24gb"]).await?;
    tokio::try_join!(world.seen("after", "main"), world.seen("slice", "main"))?;
    holders(world, 3).await?;
    let doctor = succeed(world, &["doctor"]).await?;
    ensure!(doctor.contains("agree (3 allocated)"), "{doctor}");

    agent.restart().await?;
    tokio::try_join!(
        world.delete_pod("before"),
        world.delete_pod("after"),
        world.delete_pod("slice")
    )?;
    holders(world, 0).await?;
    sees_every_gpu(&watch, &agent).await?;
    agent.reboot().await?;
    sees_every_gpu(&watch, &agent).await?;
    world.leave_nothing().await
}

async fn f30_a_monitor_runs_where_all_gpus_are_in_mig_mode_and_stops_no_layout(
    world: &World,
) -> Result<()> {
    allow_layouts(world).await?;
    let agent = world.new_agent("n1", &Spec::new().mig_gpus(2, models::A100_PCIE_40GB)).await?;
    agent.start(&WITH_LAYOUTS).await?;
    world.start_controller(&[]).await?;
    world.mig_pod("slice", &["7g.40gb"]).await?;
    world.seen("slice", "main").await?;

    let watch = start_monitor(world).await?;

    sees_every_gpu(&watch, &agent).await?;
    holders(world, 1).await?;
    world.delete_pod("slice").await?;
    for (layout, instances) in [("two-3g", 4), ("all-disabled", 0)] {
        let label = json!({"metadata": {"labels": {"nvidia.com/mig.config": layout}}});
        world.patch(kind::NODE, "n1", label).await?;
        let is_applied = async || {
            let status = world.node_state("n1").await?.status;
            let has_mode = status.gpus().all(|gpu| gpu.mig_enabled == (instances > 0));
            ensure!(has_mode && agent.machine().instances()?.len() == instances, "{status:?}");
            Ok(())
        };
        world.until(layout, is_applied).await?;
    }
    sees_every_gpu(&watch, &agent).await?;
    world.leave_nothing().await
}

async fn f30_a_monitor_is_placed_beside_a_pod_whose_gpu_has_failed(world: &World) -> Result<()> {
    let agent = world.start_agent("n1", &Spec::new().gpus(2, models::T4)).await?;
    world.gpu_pod("victim").await?;
    world.bound("victim").await?;
    agent.machine().raise_xid(0, 48, None)?;
    let is_tainted = async || {
        ensure!(world.published("n1").await?.iter().any(|it| it.is_tainted()), "none is");
        Ok(())
    };
    world.until("a device to be tainted", is_tainted).await?;
    let watch = start_monitor_from(world, EXAMPLE).await?;
    watch.event(POD, "cannot allocate all claims").await?;

    world.start_controller(&[]).await?;

    assert_eq!(watch.bound(POD).await?, "n1");
    world.leave_nothing().await
}
