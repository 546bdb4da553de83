//! An upgrade from the release under running pods.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::Duration;

use futures::future::try_join_all;
use gpu_dra_e2e::Device;
use gpu_dra_e2e::manifests::items;
use gpu_dra_e2e::prelude::*;
use gpu_dra_e2e::released::Build;
use nvml_sim::{Gpu, MpsProcess};

use super::{divided_pod, install, record, sharing_pod, time_sliced_pod};

/// All that an upgrade must leave as it is.
#[derive(Debug, PartialEq)]
struct Workloads {
    /// By pod, with their ids and their counts of restarts.
    containers: BTreeMap<String, Value>,
    devices: BTreeMap<String, Vec<Device>>,
    /// By claim.
    allocations: BTreeMap<String, Value>,
    /// With their instances and compute modes, and each with its time slice.
    gpus: Vec<(Gpu, u32)>,
    mps: Vec<MpsProcess>,
}

impl Workloads {
    async fn of(world: &World, pods: &[&str]) -> Result<Self> {
        let (containers, devices, allocations, gpus, mps) = Default::default();
        let mut all = Self { containers, devices, allocations, gpus, mps };
        for &name in pods {
            let pod = world.running(name).await?;
            let statuses = items(&pod["status"]["containerStatuses"]).iter();
            let identity = |it: &Value| json!([it["containerID"], it["restartCount"]]);
            all.containers.insert(name.into(), statuses.map(identity).collect());
            all.devices.insert(name.into(), devices_in(world, name).await?);
            for entry in items(&pod["spec"]["resourceClaims"]) {
                let claim =
                    world.claim_of(name, entry["name"].as_str().unwrap_or_default()).await?;
                let mut status = world.get(world.claim_kind(), &claim).await?["status"].take();
                all.allocations.insert(claim, status["allocation"].take());
            }
        }
        for agent in world.agents() {
            for gpu in agent.machine().gpus()? {
                let time_slice = agent.machine().time_slice(gpu.index)?;
                all.gpus.push((gpu, time_slice));
            }
            all.mps.extend(agent.machine().mps_processes()?);
        }
        Ok(all)
    }
}

/// What the pod's container can use at this moment.
async fn devices_in(world: &World, pod: &str) -> Result<Vec<Device>> {
    world.running(pod).await?;
    let listing = world.exec(pod, "main", &["nvidia-smi", "-L"]).await?;
    let devices = Device::parse_listing(&Vec::from_iter(listing.lines().map(str::to_owned)))?;
    ensure!(!devices.is_empty(), "{pod} has no device");
    Ok(devices)
}

pub async fn pods_keep_their_devices_through_an_upgrade(world: &World) -> Result<()> {
    let release = Build::released()?;
    install(world, &release).await?;
    let controller = world.new_controller().await?;
    controller.start_build(&release, &[], &[]).await?;
    let first = Spec::new().gpus(4, models::T4).mig_gpus(1, models::A30);
    for (node, hardware) in [("n1", first), ("n2", Spec::new().mig_gpus(1, models::A30))] {
        let agent = world.new_agent(node, &hardware).await?;
        agent.start_build(&release, &[], &[]).await?;
        agent.ready(world).await?;
    }
    let old = start_pods(world).await?;
    let before = Workloads::of(world, &old).await?;
    assert_eq!(before.mps.len(), 1);
    assert_eq!(before.gpus.iter().filter(|(_, time_slice)| *time_slice == 3).count(), 1);
    check_pools(world, "").await?;
    record_what_is_stored(world, &before).await?;

    install(world, &Build::Present).await?;
    controller.stop().await?;
    controller.start(&[]).await?;
    for agent in world.agents() {
        agent.stop().await?;
        let earlier = agent.log().len();
        agent.start(&["--rescan-interval=1"]).await?;
        let has_registered = async || {
            ensure!(agent.log()[earlier..].contains("registered with the kubelet"), "it has not");
            Ok(())
        };
        world.until("the new agent to register", has_registered).await?;
        agent.ready(world).await?;
    }
    check_pools(world, "gpu.nvidia.com/").await?;

    // It lasts longer than an agent waits before it destroys what no claim has.
    let is_untouched = async || {
        assert_eq!(Workloads::of(world, &old).await?, before);
        Ok(())
    };
    world.throughout(Duration::from_secs(8), is_untouched).await?;
    new_pods_get_only_what_is_free(world, &before).await?;
    a_container_restarts_on_its_device(world, "small", &before.devices["small"]).await?;
    world.leave_nothing().await
}

/// Takes everything but one T4 and one slice, and returns the names of the pods.
async fn start_pods(world: &World) -> Result<Vec<&'static str>> {
    if world.is_v1() {
        let template = world.mig_template("4g.24gb").await?;
        world.create(world.pod("large").only_on("n1").template("c0", &template)).await?;
        world.bound("large").await?;
    } else {
        divided_pod(world, "large", "n1").await?;
    }
    world.mig_pod("half", &["2g.12gb"]).await?;
    world.bound("half").await?;
    world.mig_pod("small", &["1g.6gb"]).await?;
    world.gpu_pod("whole").await?;
    time_sliced_pod(world, "turns").await?;
    let limits = json!({"defaultActiveThreadPercentage": 40});
    sharing_pod(world, "mps", json!({"strategy": "MPS", "mpsConfig": limits})).await?;
    Ok(vec!["large", "half", "small", "whole", "turns", "mps"])
}

/// On v1, waits until each node has one pool, named after it with this prefix.
async fn check_pools(world: &World, prefix: &str) -> Result<()> {
    for node in ["n1", "n2"].into_iter().filter(|_| world.is_v1()) {
        let is_named = async || {
            let slices = world.slices(node).await?;
            let names = slices.iter().filter_map(|slice| slice["spec"]["pool"]["name"].as_str());
            let names = BTreeSet::from_iter(names);
            ensure!(names == [&*format!("{prefix}{node}")].into(), "its pools are {names:?}");
            Ok(())
        };
        world.until(&format!("the pool of {node}"), is_named).await?;
    }
    Ok(())
}

async fn record_what_is_stored(world: &World, workloads: &Workloads) -> Result<()> {
    let is_reported = async || {
        let mut states = world.in_driver_namespace().list(kind::NODE_STATE).await?;
        let count = |path| {
            let maps = states.iter().filter_map(|state| state.pointer(path)?.as_object());
            maps.map(serde_json::Map::len).sum::<usize>()
        };
        let counts = ["/spec/allocatedClaims", "/status/preparedClaims"].map(count);
        ensure!(counts == [workloads.allocations.len(); 2], "the nodes list {counts:?}");
        for metadata in states.iter_mut().filter_map(|state| state["metadata"].as_object_mut()) {
            metadata.remove("managedFields");
        }
        Ok(states)
    };
    let states = world.until("every claim to be reported", is_reported).await?;
    record(world, "node-states.json", &format!("{:#}", json!(states)))?;
    for agent in world.agents() {
        let name = format!("checkpoint-{}.json", agent.node_name());
        record(world, &name, &fs::read_to_string(agent.checkpoint()?)?)?;
    }
    if !world.is_v1() {
        let handles = workloads.allocations.values();
        let handles = handles.filter_map(|it| it["resourceHandles"][0]["data"].as_str());
        record(world, "handles.jsonl", &Vec::from_iter(handles).join("\n"))?;
    }
    Ok(())
}

async fn new_pods_get_only_what_is_free(world: &World, before: &Workloads) -> Result<()> {
    world.gpu_pod("new-gpu").await?;
    world.mig_pod("new-slice", &["1g.6gb"]).await?;
    let mut given: BTreeSet<_> = before.devices.values().flatten().cloned().collect();
    for pod in ["new-gpu", "new-slice"] {
        world.running(pod).await?;
        for device in world.seen(pod, "main").await? {
            ensure!(given.insert(device.clone()), "{pod} has got {device:?}, which is taken");
        }
    }

    world.gpu_pod("next-gpu").await?;
    world.mig_pod("next-slice", &["2g.12gb"]).await?;
    let next = ["next-gpu", "next-slice"];
    try_join_all(next.map(|pod| world.event(pod, "Full"))).await?;
    let both_wait = async || {
        for pod in next {
            ensure!(world.node_of(pod).await?.is_none(), "{pod} was bound on a full cluster");
        }
        Ok(())
    };
    world.throughout(Duration::from_secs(2), both_wait).await?;

    // The present build frees what the release gave, and undoes its sharing.
    tokio::try_join!(world.delete_pod("mps"), world.delete_pod("half"))?;
    assert_eq!(devices_in(world, "next-gpu").await?, before.devices["mps"]);
    assert_eq!(world.agents()[0].machine().mps_processes()?, []);
    world.running("next-slice").await?;
    assert_eq!(world.seen("next-slice", "main").await?[0].gpu, before.devices["half"][0].gpu);
    for pod in ["large", "small", "whole", "turns"] {
        let now = Workloads::of(world, &[pod]).await?;
        assert_eq!(now.containers[pod], before.containers[pod], "{pod}");
        assert_eq!(now.devices[pod], before.devices[pod], "{pod}");
    }
    Ok(())
}

/// The kubelet starts it again with the CDI id that it got from the released agent.
async fn a_container_restarts_on_its_device(
    world: &World,
    pod: &str,
    devices: &[Device],
) -> Result<()> {
    // The command may die with its container.
    let _ = world.exec(pod, "main", &["bash", "-c", "kill 1"]).await;
    let has_restarted = |it: &Value| it["status"]["containerStatuses"][0]["restartCount"] == 1;
    world.wait_for(kind::POD, pod, has_restarted).await?;
    assert_eq!(devices_in(world, pod).await?, devices);
    Ok(())
}
