//! Manifests as users write them, judged by what their containers print: our own examples, and
//! those of NVIDIA's classic driver where they lie beside the checkout.

use std::collections::BTreeSet;

use gpu_dra_e2e::manifests::{self, name};
use gpu_dra_e2e::{Device, prelude::*};

use crate::sharing::served;

pub fn scenarios() -> Vec<Scenario> {
    let mut all = scenarios![Kubelets:
        two_pods_get_a_gpu_each,
        containers_and_pods_that_name_one_claim_share_its_gpu,
        slices_are_cut_by_profile_and_by_size_from_one_gpu,
        a_pod_divides_its_own_gpu_between_its_containers,
        two_pods_share_a_gpu_through_mps_and_two_containers_split_a_slice,
    ];
    if manifests::compat("manifests").is_some() {
        all.extend(scenarios![Kubelets:
            gpu_test1_to_gpu_test3_run_unchanged,
            gpu_test4_runs_unchanged,
            gpu_test5_runs_unchanged,
            gpu_test6_and_gpu_test_mps_run_unchanged,
        ]);
    }
    all
}

/// Starts the driver on two nodes with this hardware each, and applies the files.
pub async fn run(world: &World, hardware: &Spec, files: &[&str]) -> Result<()> {
    world.start_controller(&[]).await?;
    tokio::try_join!(world.start_agent("n1", hardware), world.start_agent("n2", hardware))?;
    apply(world, files).await
}

/// The objects of an example, or of `compat/NAME`, in the form that the cluster takes.
fn read(world: &World, file: &str) -> Result<Vec<Value>> {
    let (ours, theirs) =
        if world.is_v1() { ("examples/v1", "manifests-v1") } else { ("examples", "manifests") };
    let path = match file.strip_prefix("compat/") {
        Some(upstream) => manifests::compat(&format!("{theirs}/{upstream}.yaml")),
        None => Some(format!("manifests/{ours}/{file}.yaml").into()),
    };
    manifests::read(path.context("the test data is gone")?)
}

pub async fn apply(world: &World, files: &[&str]) -> Result<()> {
    for file in files {
        world.apply_all(read(world, file)?).await?;
    }
    Ok(())
}

/// Gives the nodes a stand-in for the CUDA sample that the file's pod runs.
pub async fn import_sample_of(world: &World, file: &str) -> Result<()> {
    import_sample(world, &read(world, file)?).await
}

pub async fn import_sample(world: &World, objects: &[Value]) -> Result<()> {
    let image = objects.iter().find_map(|it| it["spec"]["containers"][0]["image"].as_str());
    let sample =
        dev_cluster::build_sample_image(world.cluster().dir(), image.context("no image")?)?;
    for node in world.cluster().nodes() {
        node.import_images(&sample).await?;
    }
    Ok(())
}

/// The one device that each of these `pod/container` lists.
pub async fn devices(world: &World, containers: &[impl AsRef<str>]) -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    for place in containers.iter().map(AsRef::as_ref) {
        let (pod, container) = place.split_once('/').context("no container is named")?;
        let seen = world.seen(pod, container).await?;
        assert_eq!(seen.len(), 1, "{place} sees {seen:?}");
        devices.extend(seen);
    }
    Ok(devices)
}

/// Waits until the namespace has this many pods, and returns their names.
pub async fn replicas(world: &World, count: usize) -> Result<Vec<String>> {
    let names = async || {
        let pods = world.list(kind::POD).await?;
        ensure!(pods.len() == count, "there are {}", pods.len());
        Ok(pods.iter().map(|pod| name(pod).to_owned()).collect())
    };
    world.until(&format!("{count} replicas"), names).await
}

pub fn names(devices: &[Device]) -> Vec<&str> {
    devices.iter().map(|device| device.name.as_str()).collect()
}

/// How many different devices there are, and on how many GPUs.
pub fn spread(devices: &[Device]) -> (usize, usize) {
    let count = |of: fn(&Device) -> &String| devices.iter().map(of).collect::<BTreeSet<_>>().len();
    (count(|device| &device.uuid), count(|device| &device.gpu))
}

pub fn mixed() -> Spec {
    Spec::new().mig_gpus(2, models::A100_SXM4_80GB).gpus(2, models::T4)
}

async fn two_pods_get_a_gpu_each(world: &World) -> Result<()> {
    run(world, &mixed(), &["whole-gpus"]).await?;
    check_whole_gpus(world).await?;
    world.leave_nothing().await
}

pub async fn check_whole_gpus(world: &World) -> Result<()> {
    let got = devices(world, &["render/main", "transcode/main"]).await?;
    assert_eq!((names(&got), spread(&got)), (vec!["Tesla T4"; 2], (2, 2)));
    Ok(())
}

async fn containers_and_pods_that_name_one_claim_share_its_gpu(world: &World) -> Result<()> {
    run(world, &mixed(), &["shared-gpu"]).await?;
    check_shared_gpu(world).await?;
    world.leave_nothing().await
}

pub async fn check_shared_gpu(world: &World) -> Result<()> {
    let got = devices(world, &["notebook/kernel", "notebook/plots", "experiment/main"]).await?;
    assert_eq!((names(&got), spread(&got)), (vec!["Tesla T4"; 3], (1, 1)));
    Ok(())
}

async fn slices_are_cut_by_profile_and_by_size_from_one_gpu(world: &World) -> Result<()> {
    run(world, &mixed(), &["mig-slices"]).await?;
    let got = devices(world, &["fine-tune/main", "classify/main"]).await?;
    assert_eq!((names(&got), spread(&got)), (vec!["3g.40gb", "1g.10gb"], (2, 1)));
    world.leave_nothing().await
}

async fn a_pod_divides_its_own_gpu_between_its_containers(world: &World) -> Result<()> {
    run(world, &mixed(), &["partitioned-gpu"]).await?;
    let got = check_partitioned_gpu(world).await?;
    let board = world.allocated_to("assistant", "board").await?;
    assert_eq!(board.allocation.gpus()[0].uuid, got[0].gpu);
    world.leave_nothing().await
}

pub async fn check_partitioned_gpu(world: &World) -> Result<Vec<Device>> {
    let got = devices(world, &["assistant/model", "assistant/speech", "assistant/search"]).await?;
    assert_eq!((names(&got), spread(&got)), (vec!["4g.40gb", "1g.10gb", "1g.10gb"], (3, 1)));
    Ok(got)
}

async fn two_pods_share_a_gpu_through_mps_and_two_containers_split_a_slice(
    world: &World,
) -> Result<()> {
    run(world, &mixed(), &["sharing/mps", "sharing/compute-instances"]).await?;
    check_mps(world).await?;
    let got = devices(world, &["pipeline/detect", "pipeline/track"]).await?;
    assert_eq!((names(&got), spread(&got)), (vec!["2c.3g.40gb", "1c.3g.40gb"], (2, 1)));
    world.leave_nothing().await
}

pub async fn check_mps(world: &World) -> Result<()> {
    let got = devices(world, &["embed/main", "rerank/main"]).await?;
    assert_eq!((names(&got), spread(&got)), (vec!["Tesla T4"; 2], (1, 1)));
    for pod in ["embed", "rerank"] {
        served(world, pod, "main", 50, &[4096]).await?;
    }
    Ok(())
}

async fn gpu_test1_to_gpu_test3_run_unchanged(world: &World) -> Result<()> {
    let files = ["compat/gpu-test1", "compat/gpu-test2", "compat/gpu-test3"];
    run(world, &Spec::new().gpus(2, models::A100_SXM4_40GB), &files).await?;
    check_gpu_test1_to_gpu_test3(world).await?;
    world.leave_nothing().await
}

pub async fn check_gpu_test1_to_gpu_test3(world: &World) -> Result<()> {
    let mut all = Vec::new();
    for (namespace, containers, gpus) in [
        ("gpu-test1", ["pod1/ctr", "pod2/ctr"], 2),
        ("gpu-test2", ["pod/ctr0", "pod/ctr1"], 1),
        ("gpu-test3", ["pod1/ctr", "pod2/ctr"], 1),
    ] {
        let got = devices(&world.in_namespace(namespace), &containers).await?;
        assert_eq!(spread(&got), (gpus, gpus), "{namespace}");
        all.extend(got);
    }
    assert_eq!((names(&all), spread(&all)), (vec!["NVIDIA A100-SXM4-40GB"; 6], (4, 4)));
    Ok(())
}

async fn gpu_test4_runs_unchanged(world: &World) -> Result<()> {
    run(world, &Spec::new().mig_gpus(2, models::A100_SXM4_40GB), &["compat/gpu-test4"]).await?;
    check_gpu_test4(world).await?;
    world.leave_nothing().await
}

pub async fn check_gpu_test4(world: &World) -> Result<()> {
    let world = world.in_namespace("gpu-test4");
    let mut all = Vec::new();
    for pod in replicas(&world, 4).await? {
        let got = devices(&world, &[0, 1, 2, 3].map(|n| format!("{pod}/ctr{n}"))).await?;
        assert_eq!(names(&got), ["3g.20gb", "2g.10gb", "1g.5gb", "1g.5gb"]);
        assert_eq!(spread(&got), (4, 1));
        all.extend(got);
    }
    assert_eq!(spread(&all), (16, 4));
    Ok(())
}

async fn gpu_test5_runs_unchanged(world: &World) -> Result<()> {
    run(world, &Spec::new().mig_gpus(1, models::A100_SXM4_40GB), &["compat/gpu-test5"]).await?;
    check_gpu_test5(world).await?;
    world.leave_nothing().await
}

pub async fn check_gpu_test5(world: &World) -> Result<()> {
    let world = world.in_namespace("gpu-test5");
    let mut all = Vec::new();
    for pod in replicas(&world, 6).await? {
        let got = devices(&world, &[0, 1].map(|n| format!("{pod}/ctr{n}"))).await?;
        let slice = world.allocated_to(&pod, "shared-2g").await?.allocation.slices()[0].clone();
        for entry in ["1c-0", "1c-1"] {
            let part = world.allocated_to(&pod, entry).await?.allocation;
            assert_eq!(part.compute_instances()[0].slice(), slice);
        }
        all.extend(got);
    }
    assert_eq!((names(&all), spread(&all)), (vec!["1c.2g.10gb"; 12], (12, 2)));
    Ok(())
}

async fn gpu_test6_and_gpu_test_mps_run_unchanged(world: &World) -> Result<()> {
    let hardware = Spec::new().gpus(2, models::A100_SXM4_40GB).mig_gpus(1, models::A100_SXM4_40GB);
    run(world, &hardware, &["compat/gpu-test6"]).await?;
    check_gpu_test6(world).await?;
    run_gpu_test_mps(world).await
}

pub async fn run_gpu_test_mps(world: &World) -> Result<()> {
    import_sample_of(world, "compat/gpu-test-mps").await?;
    apply(world, &["compat/gpu-test-mps"]).await?;
    served(&world.in_namespace("sharing-demo"), "pod1", "ctr", 50, &[10240]).await?;
    world.leave_nothing().await
}

/// For two nodes with three GPUs each.
pub async fn check_gpu_test6(world: &World) -> Result<()> {
    let sliced = world.in_namespace("gpu-test6");
    let pods: Vec<_> = replicas(&sliced, 4).await?.iter().map(|pod| format!("{pod}/ctr")).collect();
    let got = devices(&sliced, &pods).await?;
    for agent in world.agents() {
        let machine = agent.machine();
        let is_given = |gpu: &nvml_sim::Gpu| got.iter().any(|device| device.uuid == gpu.uuid);
        assert!(machine.gpus()?.into_iter().filter(is_given).map(|gpu| gpu.index).eq([0, 2]));
        assert_eq!((machine.time_slice(0)?, machine.time_slice(1)?), (3, 0));
    }
    Ok(())
}
