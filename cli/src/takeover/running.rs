//! Signs that a driver is still at work. What it wrote after the objects were saved would be lost.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::cluster::Cluster;
use crate::daemons::lease::{Lead, Lookout};
use crate::daemons::{self, AGENT, CONTROLLER};
use crate::json::text;
use crate::output::some_of;

#[derive(Clone, Copy)]
pub struct Driver {
    name: &'static str,
    programs: [&'static str; 2],
}

pub const NVIDIA: Driver =
    Driver { name: "NVIDIA's driver", programs: ["nvidia-dra-controller", "nvidia-dra-plugin"] };
pub const GPU_DRA: Driver = Driver { name: "gpu-dra", programs: [CONTROLLER, AGENT] };

pub async fn refuse_pods(cluster: &Cluster, driver: Driver) -> Result<()> {
    let found =
        daemons::find(&cluster.client, &driver.programs).await.context("cannot list pods")?;
    let running: Vec<_> = found.into_iter().map(|daemon| daemon.pod).collect();
    ensure!(
        running.is_empty(),
        "{} is still running, in pods {}; delete its Deployment and DaemonSet, and run this again once their pods are gone",
        driver.name,
        some_of(&running)
    );
    Ok(())
}

/// NVIDIA's plugin writes NotReady as it stops. This also finds one that runs outside a pod.
pub fn refuse_ready_nodes(classic: &[Value]) -> Result<()> {
    let ready = classic.iter().filter(|state| state["status"] == "Ready");
    let nodes: Vec<_> = ready.map(|state| text(state, "/metadata/name").to_owned()).collect();
    ensure!(
        nodes.is_empty(),
        "NVIDIA's plugin still reports Ready on {}; stop it there, or pass --assume-stopped if it was killed or the node is down",
        some_of(&nodes)
    );
    Ok(())
}

pub async fn refuse_leader(cluster: &Cluster, namespace: &str) -> Result<()> {
    let leader = Lookout::new(&cluster.client, namespace).lead().await;
    match leader.context("cannot read the controller's Lease")? {
        Lead::By(leader) => bail!(
            "gpu-dra is still running: controller {leader} renews its Lease; stop it and the agents first"
        ),
        Lead::Vacant(_) => Ok(()),
    }
}
