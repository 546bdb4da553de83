//! Controller mode: pods that only the scheduler can judge.

use std::time::Duration;

use gpu_dra_e2e::build::{self, HOSTNAME, Pod};
use gpu_dra_e2e::kind::Kind;
use gpu_dra_e2e::prelude::*;

use crate::allocation::a100s;

const ZONE: &str = "topology.kubernetes.io/zone";

pub fn scenarios() -> Vec<Scenario> {
    scenarios![StockControlPlane:
        affinity_anti_affinity_and_spread_find_their_nodes,
        a_pod_follows_its_volume_and_another_drivers_device,
        a_pod_that_cannot_run_holds_nothing_until_it_can,
        a_pick_that_the_scheduler_neither_takes_nor_clears_is_given_back,
        the_scheduler_preempts_for_cpu_where_the_devices_are,
        a_late_bind_to_the_old_node_is_repaired,
    ]
}

async fn three_zones(world: &World, flags: &[&str]) -> Result<Daemon> {
    for name in ["a", "b", "c"] {
        world.add_node(node(name).cpu("8").label(ZONE, name), &a100s(1)).await?;
    }
    world.mig_template("1g.10gb").await?;
    world.start_controller(flags).await
}

fn slice_pod(world: &World, name: &str, spec: Value) -> Pod {
    world.pod(name).template("c0", "1g.10gb").with(json!({"spec": spec}))
}

fn near(kind: &str, app: &str) -> Value {
    let term = json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": HOSTNAME});
    json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}})
}

async fn runs_on(world: &World, pod: &str) -> Result<String> {
    let node = world.bound(pod).await?;
    assert_eq!(world.allocated_to(pod, "c0").await?.node, node);
    Ok(node)
}

async fn holds_nothing(world: &World, pod: &str) -> Result<()> {
    let claim = world.claim_of(pod, "c0").await?;
    let is_unallocated =
        async || world.handle(&claim).await?.is_none().then_some(()).context("it is allocated");
    world.throughout(Duration::from_secs(6), is_unallocated).await
}

async fn affinity_anti_affinity_and_spread_find_their_nodes(world: &World) -> Result<()> {
    three_zones(world, &[]).await?;
    world.create(world.pod("cache").label("app", "cache").only_on("c")).await?;
    world.create(slice_pod(world, "near", near("podAffinity", "cache"))).await?;
    assert_eq!(runs_on(world, "near").await?, "c");

    let spread = json!({"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "spread"}}});
    for (app, spec) in [
        ("apart", near("podAntiAffinity", "apart")),
        ("spread", json!({"topologySpreadConstraints": [spread]})),
    ] {
        let (pods, mut nodes) = ([1, 2, 3].map(|it| format!("{app}-{it}")), Vec::new());
        for pod in &pods {
            world.create(slice_pod(world, pod, spec.clone()).label("app", app)).await?;
        }
        for pod in &pods {
            nodes.push(runs_on(world, pod).await?);
        }
        nodes.sort();
        assert_eq!(nodes, ["a", "b", "c"], "{app}");
    }
    world.leave_nothing().await
}

async fn a_pod_follows_its_volume_and_another_drivers_device(world: &World) -> Result<()> {
    const VOLUME: Kind = Kind::new("v1", "PersistentVolume");
    const VOLUME_CLAIM: Kind = Kind::new("v1", "PersistentVolumeClaim");
    three_zones(world, &[]).await?;
    let (name, size, access) = (world.namespace(), json!({"storage": "1Gi"}), ["ReadWriteOnce"]);
    let in_zone = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["c"]}]}]});
    let volume = json!({"capacity": size, "accessModes": access, "local": {"path": "/data"}, "nodeAffinity": {"required": in_zone}});
    world.create(build::object(VOLUME, name, volume)).await?;
    let mut claim = build::object(
        VOLUME_CLAIM,
        "data",
        json!({"accessModes": access, "resources": {"requests": size}, "volumeName": name}),
    );
    claim["metadata"]["annotations"] = json!({"pv.kubernetes.io/bind-completed": "yes"});
    world.create(claim).await?;
    let volumes =
        json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]});
    world.create(slice_pod(world, "reader", volumes)).await?;
    assert_eq!(runs_on(world, "reader").await?, "c");

    let selectors =
        json!({"selectors": [{"cel": {"expression": "device.driver == 'nic.example.com'"}}]});
    world.create(build::object(kind::DEVICE_CLASS, "nic", selectors)).await?;
    let pool = json!({"name": "b", "generation": 1, "resourceSliceCount": 1});
    let slice = json!({"driver": "nic.example.com", "nodeName": "b", "pool": pool, "devices": [{"name": "nic-0"}]});
    world.create(build::object(kind::SLICE, "b-nic", slice)).await?;
    world.create(v1::claim("both").mig("gpu", "1g.10gb").request("nic", "nic")).await?;
    world.create(world.pod("mixed").claim("c0", "both")).await?;
    world.event("mixed", "Move that request into a second claim").await?;
    world.create(v1::claim("nic").request("nic", "nic")).await?;
    world.create(slice_pod(world, "fast", json!({})).claim("nic", "nic")).await?;
    assert_eq!(runs_on(world, "fast").await?, "b");
    world.leave_nothing().await
}

async fn a_pod_that_cannot_run_holds_nothing_until_it_can(world: &World) -> Result<()> {
    three_zones(world, &[]).await?;
    world
        .create(slice_pod(
            world,
            "gated",
            json!({"schedulingGates": [{"name": "example.com/queue"}]}),
        ))
        .await?;
    world.create(slice_pod(world, "lonely", near("podAffinity", "cache"))).await?;
    world.event("lonely", "FailedScheduling").await?;
    tokio::try_join!(holds_nothing(world, "gated"), holds_nothing(world, "lonely"))?;

    world.patch(kind::POD, "gated", json!({"spec": {"schedulingGates": null}})).await?;
    world.create(world.pod("cache").label("app", "cache").only_on("b")).await?;

    runs_on(world, "gated").await?;
    assert_eq!(runs_on(world, "lonely").await?, "b");
    world.leave_nothing().await
}

/// Another pod's anti-affinity shows nowhere in the pod that it repels.
async fn a_pick_that_the_scheduler_neither_takes_nor_clears_is_given_back(
    world: &World,
) -> Result<()> {
    world.add_node("a", &a100s(1)).await?;
    world.mig_template("1g.10gb").await?;
    world.start_controller(&["--bind-timeout=4"]).await?;
    world
        .create(world.pod("hermit").with(json!({"spec": near("podAntiAffinity", "noisy")})))
        .await?;
    world.bound("hermit").await?;

    world.create(slice_pod(world, "p", json!({})).label("app", "noisy")).await?;

    world.event("p", "PlacementTimedOut").await?;
    world.event("p", "NotScheduled").await?;
    holds_nothing(world, "p").await?;
    world.mig_pod("whole", &["7g.80gb"]).await?;
    runs_on(world, "whole").await?;
    world.leave_nothing().await
}

async fn the_scheduler_preempts_for_cpu_where_the_devices_are(world: &World) -> Result<()> {
    world.add_node(node("a").cpu("8"), &a100s(1)).await?;
    world.create(node("no-gpu").cpu("8")).await?;
    world.mig_template("1g.10gb").await?;
    let controller = world.start_controller(&[]).await?;
    let slow_to_end = json!({"spec": {"terminationGracePeriodSeconds": 600}});
    world.create(world.pod("batch").cpu("8").only_on("a").with(slow_to_end)).await?;
    world.bound("batch").await?;
    let mut urgent = build::object(kind::PRIORITY_CLASS, "urgent", Value::Null);
    urgent["value"] = 10.into();
    world.create(urgent).await?;

    let pod = slice_pod(world, "p", json!({"priorityClassName": "urgent"})).cpu("8");
    world
        .until("the API server to know the class", async || world.create(pod.clone()).await)
        .await?;

    world
        .wait_for(kind::POD, "batch", |it| it["metadata"]["deletionTimestamp"].is_string())
        .await?;
    let (claim, controller) = (world.claim_of("p", "c0").await?, controller.proxy());
    tokio::time::sleep(Duration::from_secs(3)).await;
    let writes = controller.count(|it| it.writes("resourceclaims/status") && it.name == claim);
    assert!(writes <= 3, "it is allocated over and over: {writes} times");
    world.delete_pod("batch").await?;
    assert_eq!(runs_on(world, "p").await?, "a");
    world.leave_nothing().await
}

/// The test binds the pod, as a scheduler would that was slow in PreBind.
async fn a_late_bind_to_the_old_node_is_repaired(world: &World) -> Result<()> {
    three_zones(world, &["--bind-timeout=3"]).await?;
    world.create(slice_pod(world, "p", json!({"schedulerName": "slow"}))).await?;
    let old = world.allocated_to("p", "c0").await?.node;
    let lies = async |on_old: bool| {
        let there = async || {
            ensure!((world.allocated_to("p", "c0").await?.node == old) == on_old, "it has not");
            Ok(())
        };
        world.until("the allocation to move", there).await
    };
    let said = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "3 cannot allocate all claims"});
    world.patch_status(kind::POD, "p", json!({"conditions": [said]})).await?;
    lies(false).await?;

    let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "p"}, "target": {"name": old}});
    world.post(kind::POD, "p", "binding", binding).await?;

    lies(true).await?;
    world.leave_nothing().await
}
