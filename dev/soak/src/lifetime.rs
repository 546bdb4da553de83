//! One pod, from its creation until it is gone.

use std::time::Duration;

use anyhow::{Context, Result};
use gpu_dra_e2e::World;
use gpu_dra_e2e::prelude::json;
use rand::Rng;
use rand::rngs::StdRng;

use crate::judge::{Holder, Judge};

const WHOLE_GPU: &str = "whole-gpu";
const CLAIMS: [&[&str]; 12] = [
    &["1g.10gb"],
    &["1g.10gb"],
    &["1g.10gb"],
    &["1g.10gb"],
    &["1g.10gb+me"],
    &["1g.20gb"],
    &["2g.20gb"],
    &["2g.20gb"],
    &["3g.40gb"],
    &["4g.40gb"],
    &["1g.10gb", "2g.20gb"],
    &[WHOLE_GPU],
];
/// It lingers when told to stop, since a device must last until the very end.
const SCRIPT: &str = "trap 'sleep 0.3; exit' TERM; nvidia-smi -L; sleep infinity & wait";

pub struct Plan {
    name: String,
    claims: &'static [&'static str],
    stay: Duration,
}

impl Plan {
    pub fn draw(number: u64, rng: &mut StdRng) -> Self {
        let claims = CLAIMS[rng.random_range(0..CLAIMS.len())];
        let stay = Duration::from_secs(4).mul_f64(rng.random());
        Self { name: format!("soak-{number}"), claims, stay }
    }

    pub async fn live(&self, world: &World, judge: &Judge) -> Result<()> {
        let name = &self.name;
        let mut pod =
            world.pod(name).with_container(json!({"command": ["bash", "-c", SCRIPT, name]}));
        for (index, &wanted) in self.claims.iter().enumerate() {
            let template = match wanted {
                WHOLE_GPU => world.gpu_template().await,
                profile => world.mig_template(profile).await,
            };
            pod = pod.template(&format!("c{index}"), &template?);
        }
        world.create(pod).await?;

        let bound = world.bound(name).await?;
        let node = world.cluster().nodes().iter().find(|node| node.name() == bound);
        let proc = node.context("the pod is on an unknown node")?.path("/proc")?;
        let devices: Vec<_> =
            world.seen(name, "main").await?.into_iter().map(|device| device.uuid).collect();
        let find = async || Holder::find(&proc, name, devices.clone());
        judge.admit(world.until("the container's process", find).await?)?;

        tokio::time::sleep(self.stay).await;
        world.delete_pod(name).await
    }
}
