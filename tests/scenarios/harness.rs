//! The cluster and the harness themselves, on which every other scenario's verdict rests.

use std::process::Command;

use gpu_dra_e2e::{build, prelude::*};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![
        ControlPlane: the_scheduler_binds_a_pod_to_a_made_up_node;
        ControlPlane130: objects_outlive_a_restart_of_the_api_server;
        Kubelets: containers_outlive_their_kubelet_but_not_a_reboot, an_agent_sees_no_container_of_another_node;
        V1Kubelets: containers_outlive_their_kubelet_but_not_a_reboot;
        V1ControlPlane: the_scheduler_allocates_from_a_slice_and_serves_a_plain_request;
        NoDra: neither_api_is_served,
    ]
}

async fn the_scheduler_binds_a_pod_to_a_made_up_node(world: &World) -> Result<()> {
    let hardware = Spec::new().mig_gpus(2, models::A100_SXM4_40GB);
    world.add_node(node("small").cpu("1"), &hardware).await?;
    world.add_node("large", &hardware).await?;
    world.create(pod("plain").cpu("2")).await?;

    assert_eq!(world.bound("plain").await?, "large");
    assert_eq!(world.node_state("large").await?.status.gpus().count(), 2);
    ensure!(world.check_clean().await.is_err(), "a pod is not clean");
    world.leave_nothing().await
}

async fn objects_outlive_a_restart_of_the_api_server(world: &World) -> Result<()> {
    world.create(claim("kept")).await?;
    world.cluster().stop_api_server().await;
    ensure!(world.get(kind::CLAIM, "kept").await.is_err(), "the API server still answers");
    world.cluster().start_api_server().await?;
    world.get(kind::CLAIM, "kept").await.map(drop)
}

async fn containers_outlive_their_kubelet_but_not_a_reboot(world: &World) -> Result<()> {
    let node = &world.cluster().nodes()[1];
    world
        .create(pod("p").only_on("n2").script("cat /proc/sys/kernel/random/uuid; sleep infinity"))
        .await?;
    let first = world.printed("p", "main").await?;
    node.run(Command::new("sh").args(["-c", "echo >/var/run/cdi/lost; echo >/var/lib/kept"]))?;

    node.restart_kubelet().await?;
    assert_eq!(world.printed("p", "main").await?, first);
    assert_eq!(world.exec("p", "main", &["sh", "-c", "echo inside"]).await?, "inside\n");
    assert!(node.path("/var/run/cdi/lost")?.exists());

    node.power_off().await?;
    node.power_on().await?;
    assert!(!node.path("/var/run/cdi/lost")?.exists() && node.path("/var/lib/kept")?.exists());
    world
        .until("the container to start again", async || {
            let again = world.printed("p", "main").await?;
            ensure!(again != first && again[0].len() == first[0].len(), "it has printed {again:?}");
            Ok(())
        })
        .await?;
    world.leave_nothing().await
}

/// A made-up node's agent runs on the machine, as do the containers of every cluster.
async fn an_agent_sees_no_container_of_another_node(world: &World) -> Result<()> {
    let hardware = Spec::new().mig_gpus(1, models::A30);
    world.start_controller(&[]).await?;
    world.start_agent("n1", &hardware).await?;
    world.mig_pod("p", &["4g.24gb"]).await?;
    world.seen("p", "main").await?;

    // This instance has the same device nodes as that container's.
    let other = world.new_agent("made-up", &hardware).await?;
    other.machine().cut(0, "4g.24gb", 0)?;
    other.start(&[]).await?;
    other.ready(world).await?;

    let status = world.node_state("made-up").await?.status;
    let states: Vec<_> = status.gpus().flat_map(|gpu| &gpu.instances).map(|it| it.state).collect();
    assert_eq!(states, [gpu_dra_crds::InstanceState::Offered]);
    world.leave_nothing().await
}

async fn the_scheduler_allocates_from_a_slice_and_serves_a_plain_request(
    world: &World,
) -> Result<()> {
    world.create(node("a")).await?;
    let gpu = |index: u32| {
        let attributes =
            json!({"type": {"string": "gpu"}, "uuid": {"string": format!("GPU-{index}")}});
        json!({"name": format!("gpu-{index}"), "attributes": attributes})
    };
    let pool = json!({"name": "a", "generation": 1, "resourceSliceCount": 1});
    let spec =
        json!({"driver": v1::DRIVER, "nodeName": "a", "pool": pool, "devices": [gpu(0), gpu(1)]});
    world.create(build::object(kind::SLICE, "a", spec)).await?;

    world.gpu_pod("claimed").await?;
    assert_eq!(world.allocated_to("claimed", "c0").await?.allocation.gpus()[0].uuid, "GPU-0");
    world.create(v1::pod("plain").limit("nvidia.com/gpu", 1)).await?;
    let plain = world.allocated(&world.plain_claim_of("plain").await?).await?;
    assert_eq!((&*plain.node, &*plain.allocation.gpus()[0].uuid), ("a", "GPU-1"));
    world.leave_nothing().await
}

async fn neither_api_is_served(world: &World) -> Result<()> {
    for kind in [kind::CLAIM, kind::V1_CLAIM] {
        let refusal = world.list(kind).await.err().context("it is served")?;
        ensure!(refusal.to_string().contains("serves no"), "{refusal:#}");
    }
    world.create(node("a")).await?;
    world.create(pod("plain")).await?;
    world.bound("plain").await?;
    world.leave_nothing().await
}
