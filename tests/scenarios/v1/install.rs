//! The released files on Kubernetes 1.34, and on a cluster that serves neither API.

use gpu_dra_e2e::{manifests, prelude::*};
use nvml_sim::Layout;

use super::convert::{
    run_gpu_test1_to_gpu_test4, run_gpu_test6_and_gpu_test_mps, run_nvidias_with_their_parameters,
};
use super::manifests::{a100s, run_nvidias_manifests, run_plain_requests};
use crate::install::{
    bare_cluster_with_release, check_uninstalled, helm, kubectl, only_the_agent_is_privileged,
    refused,
};
use crate::real_driver::{
    check_libcuda, driver_values, install_chart_on, install_driver, mode_value, show_kernel,
};

const NEITHER: &str = "serves neither resource.k8s.io/v1";

pub fn scenarios() -> Vec<Scenario> {
    scenarios![
        V1Kubelets: the_charts_daemons_serve_claims_and_plain_requests_and_uninstall_leaves_nothing,
            the_chart_serves_nvidias_manifests_with_debians_and_red_hats_driver;
        StockKubelets: the_chart_runs_every_manifest_with_no_feature_gate;
        V1DefaultGates: the_chart_and_the_plain_manifests_install_without_the_optional_features;
        NoDra: the_chart_installs_with_no_right_to_either_api_and_says_what_is_needed,
    ]
}

async fn the_charts_daemons_serve_claims_and_plain_requests_and_uninstall_leaves_nothing(
    world: &World,
) -> Result<()> {
    for node in ["n1", "n2"] {
        // For its hardware only: the agent that runs is the chart's.
        let node = world.new_agent(node, &a100s().layout(Layout::GpuOperator)).await?;
        show_kernel(&node)?;
        install_driver(&node, Layout::GpuOperator)?;
    }
    let release = bare_cluster_with_release(world).await?;
    let (system, users) = (world.in_namespace("gpu-system"), world.with_driver_in("gpu-system"));
    kubectl(world, "label nodes n1 n2 nvidia.com/dra.kubelet-plugin=true", None).await?;
    let install = format!(
        "install --create-namespace --wait {} {} gpu-dra",
        driver_values(Layout::GpuOperator),
        mode_value(world)
    );
    let notes = helm(&system, &install, Some(&release.chart)).await?;
    ensure!(notes.contains("kubectl gpu doctor") && !notes.contains(NEITHER), "{notes}");
    only_the_agent_is_privileged(&system, 2).await?;

    run_plain_requests(&users).await?;
    if manifests::compat("manifests-v1").is_some() {
        run_nvidias_manifests(&users).await?;
        run_gpu_test1_to_gpu_test4(&users).await?;
        run_gpu_test6_and_gpu_test_mps(&users).await?;
    }

    world.mig_pod("train", &["2g.10gb"]).await?;
    users.seen("train", "main").await?;
    check_libcuda(world, "train", "main").await?;
    let refusal = refused(helm(&system, "uninstall gpu-dra", None)).await?;
    let (claim, node) = (world.claim_of("train", "c0").await?, world.bound("train").await?);
    ensure!(refusal.contains(&format!("{claim} on node {node}, used by train\n")), "{refusal}");
    users.leave_nothing().await?;
    for pod in system.list(kind::POD).await? {
        let restarts = &pod["status"]["containerStatuses"][0]["restartCount"];
        ensure!(restarts == 0, "{} has restarted", manifests::name(&pod));
    }

    helm(&system, "uninstall gpu-dra", None).await?;
    // The kubelets withdraw the slices of a driver that has been gone for a while.
    let uninstalled = async || check_uninstalled(&system, "deviceclasses,resourceslices").await;
    world.until("the installation to go", uninstalled).await?;
    world.check_clean().await
}

async fn the_chart_serves_nvidias_manifests_with_debians_and_red_hats_driver(
    world: &World,
) -> Result<()> {
    let users = install_chart_on(world, &a100s()).await?;
    if manifests::compat("manifests-v1").is_some() {
        run_nvidias_manifests(&users).await?;
    }
    users.leave_nothing().await
}

async fn the_chart_runs_every_manifest_with_no_feature_gate(world: &World) -> Result<()> {
    let users = install_chart_on(world, &a100s()).await?;
    if manifests::compat("manifests-v1").is_some() {
        run_nvidias_manifests(&users).await?;
        run_nvidias_with_their_parameters(&users).await?;
    }
    users.leave_nothing().await
}

async fn the_chart_and_the_plain_manifests_install_without_the_optional_features(
    world: &World,
) -> Result<()> {
    let (release, system) = (bare_cluster_with_release(world).await?, world.in_driver_namespace());
    kubectl(&system, "apply --validate=strict --filename", Some(&release.install_v1_yaml)).await?;
    helm(&system, "install --take-ownership gpu-dra", Some(&release.chart)).await?;
    world.get(kind::DEVICE_CLASS, v1::MIG_CLASS).await?;
    ensure!(may(&system, "agent", "create resourceslices").await?);
    ensure!(!may(&system, "controller", "delete resourceclaims").await?);

    let is_controllers = async || {
        let class = world.get(kind::DEVICE_CLASS, v1::GPU_CLASS).await?.to_string();
        anyhow::Ok(class.contains("gpu-dra-controller allocates"))
    };
    for (values, expected) in
        [("", false), ("--set=allocator=controller", true), ("--reset-values", true)]
    {
        helm(
            &system,
            format!("upgrade {values} gpu-dra").replace("  ", " ").as_str(),
            Some(&release.chart),
        )
        .await?;
        assert_eq!(is_controllers().await?, expected, "{values}");
        assert_eq!(may(&system, "agent", "get resourceclaims").await?, !expected, "{values}");
    }

    // Without a kubelet, the hook's Job would never end.
    helm(&system, "uninstall --no-hooks gpu-dra", None).await?;
    let uninstalled = async || check_uninstalled(&system, "deviceclasses").await;
    world.until("the installation to go", uninstalled).await
}

async fn the_chart_installs_with_no_right_to_either_api_and_says_what_is_needed(
    world: &World,
) -> Result<()> {
    let (release, system) = (bare_cluster_with_release(world).await?, world.in_driver_namespace());
    let notes = helm(&system, "install gpu-dra", Some(&release.chart)).await?;
    ensure!(notes.contains(NEITHER) && notes.contains("helm upgrade"), "{notes}");
    for daemon in ["agent", "controller"] {
        ensure!(may(&system, daemon, "list nodes").await?);
        ensure!(!may(&system, daemon, "get resourceclaims").await?);
    }

    // What the hook runs, under the chart's account.
    let check = world.new_controller().await?;
    check.start(&["check-uninstall"]).await?;
    ensure!(check.exited().await?.success(), "{}", check.log());
    helm(&system, "uninstall --no-hooks gpu-dra", None).await?;

    let printed =
        refused(kubectl(&system, "apply --filename", Some(&release.install_v1_yaml))).await?;
    let unknown = |kind: &str| printed.matches(&format!("no matches for kind \"{kind}")).count();
    ensure!(unknown("") == 2 && unknown("DeviceClass") == 2, "{printed}");
    ensure!(printed.contains("daemonset.apps/gpu-dra-agent created"), "{printed}");
    Ok(())
}

/// Whether RBAC lets a daemon do `what`, which is a verb and a resource.
async fn may(system: &World, daemon: &str, what: &str) -> Result<bool> {
    let (verb, resource) = what.split_once(' ').context("no resource")?;
    let group = if resource == "nodes" { "" } else { "resource.k8s.io" };
    let review = json!({
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SubjectAccessReview",
        "spec": {
            "user": format!("system:serviceaccount:{}:gpu-dra-{daemon}", system.namespace()),
            "resourceAttributes": {"verb": verb, "group": group, "resource": resource},
        },
    });
    Ok(system.create(review).await?["status"]["allowed"] == true)
}
