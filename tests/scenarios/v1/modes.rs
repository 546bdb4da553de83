//! Switching between controller mode and scheduler mode under running pods.

use gpu_dra_e2e::kind::Kind;
use gpu_dra_e2e::manifests::{self, name};
use gpu_dra_e2e::{CONTROLLER_MODE, Device, SCHEDULER_MODE, prelude::*};

use crate::allocation::a100s;
use crate::examples::spread;
use crate::plugin::{assert_says, succeed};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![V1Kubelets: a_switch_either_way_gives_nothing_twice_and_loses_nothing]
}

/// What each container can use at this moment, and how often it has been restarted.
async fn in_use(world: &World, pods: &[&str]) -> Result<Vec<(Device, Value)>> {
    let mut all = Vec::new();
    for pod in pods {
        let restarts =
            world.running(pod).await?["status"]["containerStatuses"][0]["restartCount"].take();
        let listing = world.exec(pod, "main", &["nvidia-smi", "-L"]).await?;
        let devices = Device::parse_listing(&Vec::from_iter(listing.lines().map(str::to_owned)))?;
        ensure!(devices.len() == 1, "{pod} has {devices:?}");
        all.extend(devices.into_iter().map(|it| (it, restarts.clone())));
    }
    Ok(all)
}

async fn doctor_says(world: &World, words: &str) -> Result<()> {
    let is_quiet = async || {
        let findings = succeed(world, &["doctor"]).await?;
        ensure!(!findings.contains("warning"), "{findings}");
        Ok(findings)
    };
    assert_says(&world.until("the doctor to find nothing", is_quiet).await?, words);
    Ok(())
}

async fn a_switch_either_way_gives_nothing_twice_and_loses_nothing(world: &World) -> Result<()> {
    world.spoil_cluster();
    // In the moment of a switch, an agent may still ask for what it no longer may.
    let world = &world.without_proxies();
    world.start_agent("n1", &a100s(1).gpus(1, models::T4)).await?;
    world.start_controller(&[]).await?;
    world.profile_classes().await?;
    world.mig_pod("old", &["2g.20gb"]).await?;
    world.create(world.pod("plain").limit("nvidia.com/gpu", 1)).await?;
    let before = in_use(world, &["old", "plain"]).await?;

    world.apply_all(manifests::read(CONTROLLER_MODE)?).await?;
    for object in manifests::read(SCHEDULER_MODE)?.iter().filter(|it| it["kind"] != "DeviceClass") {
        world.delete(Kind::of(object)?, name(object)).await?;
    }
    world.mig_pod("during", &["1g.10gb"]).await?;
    let by_size = world.template(mig_parameters("by-size", json!({"memory": "15Gi"}))).await?;
    world.create(world.pod("sized").template("c0", &by_size)).await?;
    world.gpu_pod("waits").await?;
    let between = in_use(world, &["old", "plain", "during", "sized"]).await?;
    assert_eq!(between[..2], before);
    assert_eq!(world.slices("n1").await?, [Value::Null; 0]);
    world.event("waits", "Full").await?;
    doctor_says(world, "the controller allocates").await?;
    world.delete_pod("plain").await?;
    let between = in_use(world, &["old", "during", "sized", "waits"]).await?;

    world.apply_all(manifests::read(SCHEDULER_MODE)?).await?;
    world.mig_pod("new", &["1g.10gb"]).await?;
    world.mig_pod("too-large", &["7g.80gb"]).await?;
    let after = in_use(world, &["old", "during", "sized", "waits", "new"]).await?;
    assert_eq!(after[..4], between);
    assert_eq!(spread(&Vec::from_iter(after.into_iter().map(|(device, _)| device))).0, 5);
    world.event("too-large", "Full").await?;
    doctor_says(world, "the scheduler allocates").await?;
    world.leave_nothing().await
}
