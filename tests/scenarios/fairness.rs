//! Preemption, starvation, gangs, quotas and moves under the real scheduler, on both APIs and made-up nodes.

use std::time::Duration;

use gpu_dra_crds::names::{GANG_LABEL, GANG_SIZE_ANNOTATION};
use gpu_dra_e2e::build::{Pod, object};
use gpu_dra_e2e::kind::Kind;
use gpu_dra_e2e::manifests::{self, name};
use gpu_dra_e2e::prelude::*;

use crate::install::kubectl;
use crate::monitoring::{get, start_with};

const BUDGET: Kind = Kind::new("policy/v1", "PodDisruptionBudget");
const REPLICA_SET: Kind = Kind::new("apps/v1", "ReplicaSet");

pub fn scenarios() -> Vec<Scenario> {
    scenarios![
        ControlPlane130: a_new_leader_finishes_a_preemption_with_the_same_victims,
            small_pods_do_not_starve_a_large_one,
            two_gangs_run_one_after_the_other, a_quota_limits_lends_and_takes_back,
            defrag_moves_one_pod_to_a_reserved_place, a_plain_request_preempts_once_it_may_and_a_budget_allows;
        StockControlPlane: a_new_leader_finishes_a_preemption_with_the_same_victims,
            small_pods_do_not_starve_a_large_one,
            two_gangs_run_one_after_the_other, a_quota_limits_lends_and_takes_back,
            defrag_moves_one_pod_to_a_reserved_place, a_plain_request_preempts_once_it_may_and_a_budget_allows,
    ]
}

fn a100s(count: usize) -> Spec {
    Spec::new().mig_gpus(count, models::A100_PCIE_80GB)
}

async fn allow_evictions(world: &World) -> Result<()> {
    world.apply_all(manifests::read("manifests/evictions")?).await
}

async fn slice_pod(world: &World, name: &str, profile: &str) -> Result<Pod> {
    Ok(world.pod(name).template("c0", &world.mig_template(profile).await?))
}

async fn urgent(world: &World, pod: Pod) -> Result<Pod> {
    let mut class = object(kind::PRIORITY_CLASS, "urgent", Value::Null);
    class["value"] = json!(1000);
    world.apply(class).await?;
    // Admission finds classes in a cache of its own.
    let fields = json!({"spec": {"priorityClassName": "urgent"}});
    let trial = format!("run trial --image=none --dry-run=server --overrides={fields}");
    world.until("the class to be known", async || kubectl(world, &trial, None).await).await?;
    Ok(pod.with(fields))
}

/// No kubelet runs, so an evicted pod stays until it is ended here.
async fn evicted(world: &World, count: usize) -> Result<Vec<String>> {
    let check = async || {
        let pods = world.list(kind::POD).await?;
        let ending = pods.iter().filter(|it| it["metadata"]["deletionTimestamp"].is_string());
        let ending = Vec::from_iter(ending.map(|it| name(it).to_owned()));
        ensure!(ending.len() == count, "these are: {ending:?}");
        Ok(ending)
    };
    world.until(&format!("{count} pods to be evicted"), check).await
}

async fn printed(world: &World, arguments: &[&str]) -> Result<String> {
    let output = world.kubectl_gpu(&[arguments, &["-n", world.namespace()]].concat()).await?;
    Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
}

async fn a_new_leader_finishes_a_preemption_with_the_same_victims(world: &World) -> Result<()> {
    world.add_node("a", &a100s(1)).await?;
    allow_evictions(world).await?;
    let controller = world.new_controller().await?;
    let address = start_with(&controller, &["--preemption", "--leader-elect=false"]).await?;
    let batch = Vec::from_iter((0..7).map(|it| format!("batch-{it}")));
    for pod in &batch {
        world.mig_pod(pod, &["1g.10gb"]).await?;
    }
    for pod in &batch {
        world.bound(pod).await?;
    }
    world.create(urgent(world, slice_pod(world, "urgent", "3g.40gb").await?).await?).await?;
    let victims = evicted(world, 3).await?;
    for victim in &victims {
        ensure!(
            world.allocated_to(victim, "c0").await?.allocation.slices()[0].placement.start >= 4
        );
        world.event(victim, "preempted for pod urgent").await?;
    }
    world.event("urgent", "room is being made").await?;
    let are_counted = async || {
        let (_, metrics) = get(&address, "/metrics", None)?;
        let series = [
            r#"gpu_dra_evictions_total{rule="priority"} 3"#,
            r#"gpu_dra_longest_wait_seconds{reason="MakingRoom"}"#,
        ];
        ensure!(series.iter().all(|it| metrics.contains(it)), "{metrics}");
        Ok(())
    };
    world.until("the metrics to show it", are_counted).await?;

    controller.kill().await;
    world.delete_pod(&victims[0]).await?;
    controller.proxy().forget_requests();
    controller.restart().await?;
    world.mig_pod("replacement", &["1g.10gb"]).await?;
    world.event("replacement", "").await?;
    for victim in &victims[1..] {
        world.delete_pod(victim).await?;
    }
    world.bound("urgent").await?;
    assert_eq!(controller.proxy().count(|it| it.to_string().contains("/eviction")), 0);
    assert_eq!(world.node_of("replacement").await?, None);
    world.leave_nothing().await
}

async fn small_pods_do_not_starve_a_large_one(world: &World) -> Result<()> {
    world.add_node("n1", &a100s(1)).await?;
    world.start_controller(&["--starvation-after", "3"]).await?;
    world.mig_pod("small-0", &["1g.10gb"]).await?;
    world.bound("small-0").await?;
    world.mig_pod("large", &["7g.80gb"]).await?;
    world.event("large", "Full").await?;

    // Each small pod ends only once the next has been judged, so the GPU is never empty by chance.
    for index in 1..200 {
        let name = format!("small-{index}");
        world.mig_pod(&name, &["1g.10gb"]).await?;
        let passed = world
            .until("a verdict", async || {
                let passed = world.node_of(&name).await?.is_some();
                let events = world.events().await?;
                ensure!(
                    passed
                        || events
                            .iter()
                            .any(|it| it.object == name && it.reason == "WaitingInLine")
                );
                Ok(passed)
            })
            .await?;
        world.delete_pod(&format!("small-{}", index - 1)).await?;
        if !passed {
            world.bound("large").await?;
            return world.leave_nothing().await;
        }
    }
    bail!("small pods keep passing the large one")
}

async fn two_gangs_run_one_after_the_other(world: &World) -> Result<()> {
    world.add_node("a", &a100s(2)).await?;
    world.add_node("b", &a100s(2)).await?;
    world.start_controller(&[]).await?;
    for pod in ["x-1", "y-1", "x-2", "y-2", "x-3", "y-3"] {
        let gang = json!({"metadata": {"labels": {GANG_LABEL: pod[..1]}, "annotations": {GANG_SIZE_ANNOTATION: "3"}}});
        world.create(slice_pod(world, pod, "7g.80gb").await?.with(gang)).await?;
        if pod == "y-2" {
            world.event("x-1", "gang x needs 3 pods and has 2").await?;
        } else if pod == "x-3" {
            world.bound(pod).await?;
        }
    }
    assert_eq!(world.event("y-3", "room for 1 of the 3 pods").await?.place_in_queue, Some(3));
    ensure!(printed(world, &["why", "y-3"]).await?.contains("It is number 3 in the queue."));
    let held = async |node| anyhow::Ok(world.node_state(node).await?.spec.allocated_claims.len());
    assert_eq!(held("a").await? + held("b").await?, 3);
    for pod in ["x-1", "x-2", "x-3"] {
        world.bound(pod).await?;
        world.delete_pod(pod).await?;
    }
    for pod in ["y-1", "y-2", "y-3"] {
        world.bound(pod).await?;
    }
    world.leave_nothing().await
}

async fn a_quota_limits_lends_and_takes_back(world: &World) -> Result<()> {
    world.add_node("a", &a100s(2)).await?;
    allow_evictions(world).await?;
    world.start_controller(&["--preemption"]).await?;
    let web = world.new_namespace().await?;
    let typo = world
        .create(object(kind::GPU_QUOTA, "ml", json!({"namespaces": [], "limit": "80GB"})))
        .await;
    ensure!(format!("{:#}", typo.err().context("80GB was taken")?).contains("not 8GB"));
    world
        .create(object(
            kind::GPU_QUOTA,
            "ml",
            json!({"namespaces": [world.namespace()], "guaranteed": "80Gi", "limit": "120Gi"}),
        ))
        .await?;
    world
        .create(object(
            kind::GPU_QUOTA,
            "web",
            json!({"namespaces": [web.namespace()], "guaranteed": "80Gi"}),
        ))
        .await?;
    for (pod, profile) in [("own", "7g.80gb"), ("borrower", "3g.40gb")] {
        world.mig_pod(pod, &[profile]).await?;
        world.bound(pod).await?;
        // Creation times are whole seconds.
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    world.mig_pod("greedy", &["1g.10gb"]).await?;
    world.event("greedy", "beyond its limit of 120Gi").await?;
    let shows = |it: &Value| {
        let status = &it["status"];
        json!([status["used"], status["borrowed"], status["waiting"]])
            == json!(["120Gi", "40Gi", 1])
    };
    world.wait_for(kind::GPU_QUOTA, "ml", shows).await?;

    web.mig_pod("server", &["7g.80gb"]).await?;
    assert_eq!(evicted(world, 1).await?, ["borrower"]);
    world.event("borrower", "taken back for a pod of another namespace").await?;
    world.delete_pod("borrower").await?;
    web.bound("server").await?;
    assert_eq!(world.node_of("greedy").await?, None);
    web.delete_pod("server").await?;
    world.leave_nothing().await
}

async fn defrag_moves_one_pod_to_a_reserved_place(world: &World) -> Result<()> {
    world.add_node("a", &a100s(2)).await?;
    allow_evictions(world).await?;
    world.start_controller(&["--placement=spread"]).await?;
    let (labels, template) =
        (json!({"app": "web"}), Value::from(slice_pod(world, "web", "1g.10gb").await?));
    let spec = json!({"replicas": 2, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": template["spec"]}});
    world.create(object(REPLICA_SET, "web", spec)).await?;
    let are_bound = async |count: usize| {
        let check = async || {
            let pods = world.list(kind::POD).await?;
            ensure!(pods.iter().filter(|it| it["spec"]["nodeName"].is_string()).count() == count);
            Ok(())
        };
        world.until(&format!("{count} pods to be bound"), check).await
    };
    are_bound(2).await?;
    world.mig_pod("large", &["7g.80gb"]).await?;
    world.event("large", "7g.80gb").await?;

    let plan: Value = serde_json::from_str(&printed(world, &["defrag", "-o", "json"]).await?)?;
    let [moved] = manifests::items(&plan["items"][0]["moves"]) else { anyhow::bail!("{plan}") };
    evicted(world, 0).await?;
    ensure!(printed(world, &["defrag", "large", "--apply"]).await?.contains("are marked movable"));
    let victim = evicted(world, 1).await?.remove(0);
    assert_eq!(victim, moved["name"]);
    are_bound(3).await?;
    world.event(&victim, "in the way of pod large").await?;
    world.delete_pod(&victim).await?;
    world.bound("large").await?;
    evicted(world, 0).await?;
    world.patch(REPLICA_SET, "web", json!({"spec": {"replicas": 0}})).await?;
    for pod in evicted(world, 2).await? {
        world.delete_pod(&pod).await?;
    }
    world.leave_nothing().await
}

async fn a_plain_request_preempts_once_it_may_and_a_budget_allows(world: &World) -> Result<()> {
    const WHOLE: &str = "nvidia.com/mig-7g.80gb";
    world.add_node("a", &a100s(1)).await?;
    allow_evictions(world).await?;
    let controller = world.with_webhook().start_controller(&["--preemption"]).await?;
    controller
        .proxy()
        .inject(Rule::new(Fault::Status(403), |it| it.to_string().contains("/eviction")).times(1));
    world.advertises("a", WHOLE, 1).await?;
    world
        .create(
            pod("batch").limit(WHOLE, 1).with(json!({"metadata": {"labels": {"app": "batch"}}})),
        )
        .await?;
    world.bound("batch").await?;
    let small = |name| pod(name).limit("nvidia.com/mig-1g.10gb", 1);
    world.create(urgent(world, small("refused")).await?).await?;
    world.event("refused", "evictions=true").await?;
    ensure!(printed(world, &["why", "refused"]).await?.contains("/batch for this"));
    world.delete_pod("refused").await?;

    world
        .create(object(
            BUDGET,
            "batch",
            json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "batch"}}}),
        ))
        .await?;
    world.wait_for(BUDGET, "batch", |it| it["status"]["expectedPods"] == 1).await?;
    world.create(urgent(world, small("urgent")).await?).await?;
    world
        .wait_for(kind::POD, "urgent", |it| {
            it["status"]["conditions"][0]["reason"] == "Unschedulable"
        })
        .await?;
    assert_eq!(controller.proxy().count(|it| it.to_string().contains("/eviction")), 1);
    world.delete(BUDGET, "batch").await?;
    assert_eq!(evicted(world, 1).await?, ["batch"]);
    world.delete_pod("batch").await?;
    world.bound("urgent").await?;
    world.leave_nothing().await
}
