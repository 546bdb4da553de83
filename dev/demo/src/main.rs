//! Runs the pods of `manifests/examples` on a local cluster, and shows what each was given.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use gpu_dra_e2e::manifests::{self, items, name};
use gpu_dra_e2e::{Site, Unavailable, Version, World, kind};
use indicatif::ProgressBar;
use nvml_sim::{Spec, models};
use tokio::signal::unix::{SignalKind, signal};

/// Runs example pods on a local Kubernetes cluster with simulated GPUs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask demo")]
struct Options {
    /// Leave the cluster running until Ctrl-C, and print its KUBECONFIG and its dashboard's address.
    #[arg(long)]
    keep: bool,
    /// The version of Kubernetes: 1.27 to 1.30 for classic DRA, or 1.34 for resource.k8s.io/v1.
    #[arg(long, default_value_t = Version::V1_34)]
    kubernetes: Version,
    /// On 1.34, let the scheduler allocate, with the feature gates that it needs.
    #[arg(long)]
    scheduler_mode: bool,
}

fn main() -> Result<()> {
    dev_cluster::run_helper_if_asked();
    let options = Options::parse();
    tokio::runtime::Runtime::new()?.block_on(async {
        let site = Arc::new(start(options.kubernetes, options.scheduler_mode).await?);
        let mut interrupt = signal(SignalKind::interrupt())?;
        let result = tokio::select! {
            result = show(site.clone(), options.keep) => result,
            _ = interrupt.recv() => Ok(()),
        };
        step("Removing the cluster", site.cluster.stop()).await?;
        result
    })
}

async fn start(version: Version, scheduler_mode: bool) -> Result<Site> {
    ensure!(
        version.has_classic_dra() || version.has_v1_dra(),
        "Kubernetes {version} serves no DRA API that gpu-dra speaks; use --kubernetes 1.30 or 1.34"
    );
    let start = async |kubelets| match version.has_v1_dra() && !scheduler_mode {
        true => Site::start_stock(kubelets).await,
        false => Site::start(version, kubelets).await,
    };
    let full = format!("Starting Kubernetes {version} with two nodes");
    match step(&full, start(2)).await {
        Err(error) if error.is::<Unavailable>() => {
            let site = step("Starting its control plane alone", start(0)).await?;
            println!("Running without kubelets, since {error}.");
            println!("Pods are bound and MIG instances are made, but no container starts.");
            Ok(site)
        }
        result => result,
    }
}

async fn show(site: Arc<Site>, keep: bool) -> Result<()> {
    let world = World::new(site).await?.without_proxies().in_namespace("default");
    step("Starting the controller, and an agent on each node's simulated GPUs", async {
        world.start_controller(&[]).await?;
        let n1 = Spec::new().mig_gpus(2, models::A100_SXM4_80GB).gpus(1, models::T4);
        let n2 = Spec::new().mig_gpus(1, models::H100_80GB).gpus(2, models::L4);
        tokio::try_join!(world.start_agent("n1", &n1), world.start_agent("n2", &n2))
    })
    .await?;
    let examples = if world.is_v1() { "manifests/examples/v1" } else { "manifests/examples" };
    let rows = step(&format!("Running the pods of {examples}"), async {
        if world.site().scheduler_allocates() {
            // Both steps avoid a fault of the scheduler that docs/kubernetes.md describes.
            world.profile_classes().await?;
            world.apply_all(manifests::read(format!("{examples}/partitioned-gpu.yaml"))?).await?;
            world.bound("assistant").await?;
            world.apply_all(manifests::read(format!("{examples}/scheduler-mode"))?).await?;
        }
        world.apply_all(manifests::read(examples)?).await?;
        containers(&world).await
    })
    .await?;
    println!("\n{}", rows.join("\n"));
    println!("\n$ kubectl gpu status\n{}", picture(&world).await?);

    if keep {
        let kubectl = world.cluster().kubectl();
        let tools = [kubectl.get_program().as_ref(), &*world.site().program("kubectl-gpu")?]
            .map(|program: &std::path::Path| quoted(program.parent().unwrap_or(program)));
        let (_, address) = world.start_dashboard().await?;
        println!("The dashboard is at {address}");
        println!("The cluster runs until you press Ctrl-C. In another terminal:\n");
        println!("export KUBECONFIG={}", quoted(&world.cluster().kubeconfig()));
        println!("export PATH={}:\"$PATH\"", tools.join(":"));
        println!("kubectl get pods,resourceclaims\nkubectl gpu status");
        std::future::pending::<()>().await;
    }
    step("Deleting the pods, which destroys their slices", world.leave_nothing()).await?;
    world.finish().await
}

/// A table of every container's devices: as it lists them itself, where it can run.
async fn containers(world: &World) -> Result<Vec<String>> {
    let row = |[container, node, device, uuid]: [&str; 4]| {
        format!("{container:<18}{node:<6}{device:<11}{uuid}")
    };
    let mut rows = vec![row(["POD/CONTAINER", "NODE", "DEVICE", "UUID"])];
    for object in world.list(kind::POD).await? {
        let pod = name(&object);
        let node = world.bound(pod).await?;
        for container in items(&object["spec"]["containers"]) {
            let container = container["name"].as_str().unwrap_or_default();
            let devices = match world.cluster().nodes() {
                [] => world.granted(pod, container).await?,
                _ => world.seen(pod, container).await?,
            };
            let place = format!("{pod}/{container}");
            rows.extend(devices.iter().map(|got| row([&place, &node, &got.name, &got.uuid])));
        }
    }
    Ok(rows)
}

async fn picture(world: &World) -> Result<String> {
    let status = world.kubectl_gpu(&["status"]).await?;
    ensure!(status.status.success(), "{}", String::from_utf8_lossy(&status.stderr));
    Ok(String::from_utf8_lossy(&status.stdout).into_owned())
}

/// The path as one word of a shell command.
fn quoted(path: &std::path::Path) -> String {
    format!("'{}'", path.display().to_string().replace('\'', r"'\''"))
}

async fn step<T>(title: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    let spinner = ProgressBar::new_spinner().with_message(title.to_owned());
    spinner.enable_steady_tick(Duration::from_millis(100));
    let started = Instant::now();
    let result = work.await;
    spinner.finish_and_clear();
    if result.is_ok() {
        println!("{title}: {:.1} s", started.elapsed().as_secs_f32());
    }
    result
}
