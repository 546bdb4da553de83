//! The name of a node's pool, and claims from the time when that was the node's own.

use std::time::Duration;

use gpu_dra_e2e::manifests::name;
use gpu_dra_e2e::prelude::*;
use gpu_dra_e2e::{Device, made_up_slices};

use crate::plugin::{assert_says, succeed};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![
        V1ControlPlane: a_node_with_the_longest_name_is_served;
        V1Kubelets: claims_on_the_former_pool_run_on_and_their_devices_are_not_given_again,
    ]
}

async fn pool_of(world: &World, pod: &str) -> Result<Value> {
    let claim = world.claim_of(pod, "c0").await?;
    let is_ready = |it: &Value| it["status"]["devices"][0]["conditions"][0]["status"] == "True";
    let mut claim = world.wait_for(kind::V1_CLAIM, &claim, is_ready).await?;
    Ok(claim["status"]["devices"][0]["pool"].take())
}

async fn a_node_with_the_longest_name_is_served(world: &World) -> Result<()> {
    // The part that its pool's name keeps ends in a dot.
    let name = format!("{}.{}", "n".repeat(199), "m".repeat(53));
    let unlabelled = json!({"metadata": {"labels": {"kubernetes.io/hostname": "long"}}});
    world.create(node(&name).with(unlabelled)).await?;
    world.start_agent(&name, &Spec::new().mig_gpus(1, models::A30)).await?;
    world.start_controller(&[]).await?;

    world.mig_pod("p", &["2g.12gb"]).await?;

    assert_eq!(world.bound("p").await?, name);
    assert_eq!(pool_of(world, "p").await?, world.slices(&name).await?[0]["spec"]["pool"]["name"]);
    let is_mirrored = async || {
        ensure!(world.node_state(&name).await?.spec.allocated_claims.len() == 1, "it is not");
        Ok(())
    };
    world.until("the claim to be in the ledger", is_mirrored).await?;
    world.leave_nothing().await
}

async fn claims_on_the_former_pool_run_on_and_their_devices_are_not_given_again(
    world: &World,
) -> Result<()> {
    let hardware = Spec::new().mig_gpus(1, models::A30).gpus(1, models::T4);
    let agent = world.start_agent("n1", &hardware).await?;
    world.start_controller(&[]).await?;
    world.published("n1").await?;
    agent.kill().await;
    for slice in world.slices("n1").await? {
        world.delete(kind::SLICE, name(&slice)).await?;
    }
    let status = world.node_state("n1").await?.status;
    for (number, mut slice) in made_up_slices("n1", &status, true).into_iter().enumerate() {
        slice.metadata.name = Some(format!("n1-gpu.nvidia.com-{number:02}"));
        slice.spec.pool.name = "n1".into();
        world.create(json!(slice)).await?;
    }
    world.mig_pod("half", &["2g.12gb"]).await?;
    world.gpu_pod("whole").await?;
    let (half, _) = tokio::try_join!(world.allocated_to("half", "c0"), world.bound("whole"))?;
    world.mig_pod("all", &["4g.24gb"]).await?;
    world.gpu_pod("second").await?;

    agent.restart().await?;

    for pod in ["half", "whole"] {
        assert_eq!(pool_of(world, pod).await?, "n1");
        world.running(pod).await?;
    }
    let printed = Device::parse_listing(&world.printed("half", "main").await?)?;
    assert_eq!(printed, world.devices_at(&half)?);
    let is_renamed = async || {
        let slices = world.slices("n1").await?;
        let pools: Vec<_> = slices.iter().map(|it| &it["spec"]["pool"]["name"]).collect();
        ensure!(pools == ["gpu.nvidia.com/n1"], "{pools:?}");
        Ok(())
    };
    world.until("the pool to be renamed", is_renamed).await?;
    world.mig_pod("beside", &["2g.12gb"]).await?;
    assert_eq!(pool_of(world, "beside").await?, "gpu.nvidia.com/n1");
    assert_ne!(world.seen("beside", "main").await?, printed);
    world.event("second", "Full").await?;
    let wait = async || {
        for pod in ["all", "second"] {
            ensure!(world.node_of(pod).await?.is_none(), "{pod} was bound");
        }
        Ok(())
    };
    world.throughout(Duration::from_secs(2), wait).await?;
    assert_eq!(world.node_state("n1").await?.spec.allocated_claims.len(), 3);
    assert_says(&succeed(world, &["doctor"]).await?, "ok       slices ");

    tokio::try_join!(
        world.delete_pod("half"),
        world.delete_pod("whole"),
        world.delete_pod("beside")
    )?;
    tokio::try_join!(world.seen("all", "main"), world.seen("second", "main"))?;
    world.leave_nothing().await
}
