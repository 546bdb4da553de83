//! What Kubernetes 1.34 does wrong with plain requests is worked around, or else said.

use gpu_dra_crds::names::{MIG_MODE_LABEL, ON_DEMAND};
use gpu_dra_e2e::manifests::{self, items};
use gpu_dra_e2e::prelude::*;

use super::views::{Causes, Views, ask};
use super::{bound_pods, input};
use crate::allocation::a100s;

pub fn scenarios() -> Vec<Scenario> {
    let mut all = scenarios![
        V1ControlPlane: f24_a_pod_that_has_ended_gives_its_slice_back;
        V1Kubelets: f46_a_claim_that_was_deleted_before_its_pod_is_freed,
    ];
    if manifests::field_input("sweep-job.yaml").is_some() {
        all.extend(scenarios![
            V1ControlPlane:
                f25_an_init_container_is_counted_as_kubernetes_counts_it,
                f27_a_search_that_holds_up_the_scheduler_is_named,
                f28_the_device_plugins_settings_are_said_not_to_apply,
                f32_a_label_without_effect_is_reported;
            V1Kubelets:
                f24_a_job_of_plain_pods_completes,
                f26_a_pod_with_a_node_name_hears_that_it_has_no_gpu,
        ]);
    }
    all
}

async fn apply(world: &World, file: &str) -> Result<()> {
    world.apply_all(manifests::read(input(file)?)?).await
}

/// Waits for a warning with these words, and with those in its remedy.
async fn doctor_warns(world: &World, words: &str, remedy: &str) -> Result<()> {
    let warns = async || {
        let report = ask(world, &["doctor"]).await?;
        let has = |it: &Value, words| it.as_str().is_some_and(|it| it.contains(words));
        let mut findings =
            items(&report["findings"]).iter().filter(|it| it["check"] == "limitations");
        ensure!(
            findings.any(|it| has(&it["message"], words) && has(&it["remedy"], remedy)),
            "{report:#}"
        );
        Ok(())
    };
    world.until(&format!("doctor to say {words:?}"), warns).await
}

fn all_say(count: usize, words: &str) -> impl Fn(&Causes) -> Result<()> {
    move |causes| {
        let saying = causes.values().filter(|(_, message)| message.contains(words));
        ensure!(saying.count() == count, "{causes:#?}");
        Ok(())
    }
}

async fn f24_a_pod_that_has_ended_gives_its_slice_back(world: &World) -> Result<()> {
    world.add_node("a", &a100s(1)).await?;
    let controller = world.start_controller(&[]).await?;
    world.profile_classes().await?;
    for (pod, phase) in [("succeeds", "Succeeded"), ("fails", "Failed")] {
        world.create(world.pod(pod).limit("nvidia.com/mig-7g.80gb", 1)).await?;
        world.bound(pod).await?;
        controller.kill().await;
        world.patch_status(kind::POD, pod, json!({"phase": phase})).await?;
        doctor_warns(world, "keeps its devices although its pod has ended", "gpu-dra-controller")
            .await?;
        controller.start(&["--leader-elect=false"]).await?;
    }
    world.create(world.pod("last").limit("nvidia.com/mig-7g.80gb", 1)).await?;
    world.bound("last").await.map(drop)
}

async fn f24_a_job_of_plain_pods_completes(world: &World) -> Result<()> {
    world.start_agent("n1", &a100s(1)).await?;
    world.start_controller(&[]).await?;
    world.profile_classes().await?;
    apply(world, "sweep-job.yaml").await?;
    for count in [8, 16, 24] {
        world
            .wait_for(kind::JOB, "sweep", |it| it["status"]["succeeded"].as_u64() >= Some(count))
            .await?;
    }
    world.leave_nothing().await
}

async fn f46_a_claim_that_was_deleted_before_its_pod_is_freed(world: &World) -> Result<()> {
    let agent = world.start_agent("n1", &a100s(1)).await?;
    world.start_controller(&[]).await?;
    world.profile_classes().await?;
    world.create(world.pod("p").limit("nvidia.com/mig-1g.10gb", 1)).await?;
    world.running("p").await?;
    let claim = world.plain_claim_of("p").await?;

    world.delete(kind::V1_CLAIM, &claim).await?;
    world.delete_pod("p").await?;

    world.gone(kind::V1_CLAIM, &claim).await?;
    let is_free =
        async || agent.machine().instances()?.is_empty().then_some(()).context("it is still cut");
    world.until("the slice to be freed", is_free).await
}

async fn f25_an_init_container_is_counted_as_kubernetes_counts_it(world: &World) -> Result<()> {
    let words = "gives init containers devices of their own, so the pod takes 2 nvidia.com/gpu";
    world.add_node("one", &Spec::new().gpus(1, models::T4)).await?;
    let views = Views::start(world, &[]).await?;
    let fit = async || {
        anyhow::Ok(
            ask(world, &["fit", "-f", &input("init-container.yaml")?]).await?["items"][0].take(),
        )
    };
    assert_eq!(fit().await?["result"], "DoesNotFit");
    apply(world, "init-container.yaml").await?;
    views.list(&[("warmup", "TooFewGpus", words)]).await?;

    world.add_node("two", &Spec::new().gpus(2, models::T4)).await?;
    assert_eq!(world.bound("warmup").await?, "two");
    let verdict = fit().await?;
    assert_eq!(items(&verdict["claims"][0]["gpu"]["devices"]).len(), 2, "{verdict}");
    ensure!(verdict["notes"].to_string().contains(words), "{verdict}");
    doctor_warns(world, words, "take the limit off the init containers").await
}

async fn f26_a_pod_with_a_node_name_hears_that_it_has_no_gpu(world: &World) -> Result<()> {
    world.start_agent("n1", &a100s(1)).await?;
    world.start_controller(&[]).await?;
    world.profile_classes().await?;
    apply(world, "node-name.yaml").await?;
    world.running("a5").await?;

    let event = world.event("a5", "it runs without a GPU").await?;
    assert_eq!(ask(world, &["why", "a5"]).await?["message"], event.message);
    doctor_warns(world, "a5: it runs without a GPU", "nodeSelector kubernetes.io/hostname: n1")
        .await
}

async fn f27_a_search_that_holds_up_the_scheduler_is_named(world: &World) -> Result<()> {
    // The scheduler would still be searching when the next scenario began.
    world.spoil_cluster();
    world.add_node("a", &Spec::new().mig_gpus(8, models::H100_80GB)).await?;
    let views = Views::start(world, &[]).await?;
    world.profile_classes().await?;
    apply(world, "one-slice-short.yaml").await?;
    bound_pods(world, 3).await?;

    let words = "times out, and holds up every other pod meanwhile";
    let waiting = views.agree(all_say(2, words)).await?;
    for pod in waiting.keys() {
        doctor_warns(world, &format!("{pod}: the scheduler's search"), "scale its workload down")
            .await?;
    }
    Ok(())
}

async fn f28_the_device_plugins_settings_are_said_not_to_apply(world: &World) -> Result<()> {
    world.add_node("a", &a100s(1).gpus(1, models::T4)).await?;
    let views = Views::start(world, &[]).await?;
    apply(world, "replicas-and-single.yaml").await?;
    bound_pods(world, 1).await?;

    let causes = views.agree(all_say(3, "replicas and its single strategy do not apply")).await?;
    let (reason, message) = &causes["renamed"];
    ensure!(reason == "ResourceNotServed" && message.contains("without .shared"), "{causes:#?}");
    Ok(())
}

async fn f32_a_label_without_effect_is_reported(world: &World) -> Result<()> {
    let hardware = Spec::new().mig_gpus(1, models::H100_80GB).gpus(7, models::H100_80GB);
    world.add_node(node("a").label(MIG_MODE_LABEL, ON_DEMAND), &hardware).await?;
    let views = Views::start(world, &[]).await?;
    world.profile_classes().await?;
    apply(world, "mig-on-demand.yaml").await?;
    bound_pods(world, 2).await?;

    let words = "on-demand on node a has no effect where the scheduler allocates";
    views.agree(all_say(1, words)).await?;
    doctor_warns(world, words, "with a layout").await
}
