//! The health of a pod's devices, as a real kubelet shows it.

use std::time::Duration;

use gpu_dra_e2e::prelude::*;

use crate::plugin::succeed;

pub fn scenarios() -> Vec<Scenario> {
    scenarios![V1Kubelets: a_fault_shows_in_the_status_of_its_own_pods_until_it_is_repaired]
}

/// The kubelet forgets a device's health after 30 s, and shows that at its next sync.
const PAST_THE_TIMEOUT: Duration = Duration::from_secs(40);

/// Of the pods `slice` and `whole`.
async fn has_health(world: &World, expected: [&str; 2]) -> Result<()> {
    for (pod, expected) in ["slice", "whole"].into_iter().zip(expected) {
        let object = world.get(kind::POD, pod).await?;
        let shown = &object["status"]["containerStatuses"][0]["allocatedResourcesStatus"];
        ensure!(shown[0]["resources"][0]["health"] == expected, "{pod} has {shown}");
    }
    Ok(())
}

async fn a_fault_shows_in_the_status_of_its_own_pods_until_it_is_repaired(
    world: &World,
) -> Result<()> {
    let agent =
        world.new_agent("n1", &Spec::new().mig_gpus(1, models::A30).gpus(1, models::T4)).await?;
    agent.start(&["--rescan-interval=1"]).await?;
    world.create(v1::claim("slice").mig("gpu", "2g.12gb")).await?;
    world.create(v1::claim("whole").gpu("gpu")).await?;
    for name in ["slice", "whole"] {
        // The kubelet of 1.34 looks a claim up by its name in the pod.
        world.create(v1::pod(name).claim(name, name)).await?;
    }
    let becomes = async |expected| {
        world.until(&format!("{expected:?}"), async || has_health(world, expected).await).await
    };
    becomes(["Healthy", "Healthy"]).await?;

    succeed(world, &["cordon", "n1", "1"]).await?;
    agent.machine().raise_xid(0, 48, None)?;
    becomes(["Unhealthy", "Healthy"]).await?;
    let lasts = async || has_health(world, ["Unhealthy", "Healthy"]).await;
    world.throughout(PAST_THE_TIMEOUT, lasts).await?;

    agent.kill().await;
    becomes(["Unknown", "Unknown"]).await?;
    agent.restart().await?;
    becomes(["Unhealthy", "Healthy"]).await?;

    agent.machine().repair(0)?;
    becomes(["Healthy", "Healthy"]).await?;
    world.leave_nothing().await
}
