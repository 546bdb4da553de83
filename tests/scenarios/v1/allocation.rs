//! Controller mode, on Kubernetes 1.34 with no feature gate.

use std::time::Duration;

use gpu_dra_crds::names::{MIG_MODE_LABEL, ON_DEMAND};
use gpu_dra_e2e::manifests::{self, items};
use gpu_dra_e2e::{build, prelude::*};

use crate::allocation::a100s;
use crate::examples::{self, devices, names, spread};
use crate::plugin::{assert_says, succeed};
use crate::trust::{AGENT, CONTROLLER, forbidden, log_in};
use crate::verdicts::bound_pods;

pub fn scenarios() -> Vec<Scenario> {
    let mut all = scenarios![
        StockControlPlane:
            a_pod_is_bound_with_three_requests_and_no_resource_slice,
            an_admins_own_class_is_served,
            a_claim_is_served_whatever_the_form_of_its_json,
            neither_daemon_may_do_more_with_claims_than_it_needs;
        StockKubelets:
            the_examples_run_and_the_agent_reads_no_claim,
            a_shared_claim_a_node_name_and_a_monitor_outlast_a_lost_ledger_and_a_reboot,
    ];
    if manifests::field_input("mig-on-demand.yaml").is_some() {
        all.extend(scenarios![StockControlPlane: f27_a_pod_that_is_a_slice_short_delays_no_other, f32_mig_mode_follows_demand]);
    }
    all
}

async fn a_pod_is_bound_with_three_requests_and_no_resource_slice(world: &World) -> Result<()> {
    world.add_node("a", &a100s(1)).await?;
    let controller = world.start_controller(&[]).await?;
    world.mig_pod("first", &["4g.40gb"]).await?;
    world.bound("first").await?;
    world.wait_for(kind::DEVICE_CLASS, "7g.80gb.mig.nvidia.com", |_| true).await?;
    let is_allocating = |it: &Seen| {
        ["resourceclaims", "resourceclaims/status", "nodeallocationstates"]
            .iter()
            .any(|kind| it.writes(kind))
    };
    controller.proxy().forget_requests();

    world.mig_pod("second", &["3g.40gb"]).await?;

    assert_eq!(world.bound("second").await?, "a");
    assert_eq!(controller.proxy().count(is_allocating), 3, "{:#?}", controller.proxy().requests());
    assert_eq!(world.list(kind::SLICE).await?, [Value::Null; 0]);
    world.mig_pod("third", &["3g.40gb"]).await?;
    world.event("third", "Full").await?;
    world.delete_pod("second").await?;
    world.bound("third").await?;
    world.leave_nothing().await
}

async fn an_admins_own_class_is_served(world: &World) -> Result<()> {
    world.add_node("a", &a100s(2)).await?;
    world.start_controller(&[]).await?;
    let small = format!(
        "device.driver == '{}' && {} == '1g.10gb'",
        v1::DRIVER,
        v1::attribute("?profile.orValue('')")
    );
    let spec = json!({"selectors": [{"cel": {"expression": small}}]});
    world.create(build::object(kind::DEVICE_CLASS, "small", spec)).await?;
    let claim = v1::claim("pair").request("r", "small").with_request(json!({"count": 2}));
    world.create(claim).await?;
    world.create(world.pod("p").claim("gpu", "pair")).await?;

    world.bound("p").await?;

    let allocation = world.allocated("pair").await?.allocation;
    assert_eq!(Vec::from_iter(allocation.slices().iter().map(|it| &it.profile)), ["1g.10gb"; 2]);
    world.leave_nothing().await
}

/// As most client libraries send it: with spaces, and keys in their own order.
async fn a_claim_is_served_whatever_the_form_of_its_json(world: &World) -> Result<()> {
    world.add_node("a", &Spec::new().gpus(1, models::T4)).await?;
    world.start_controller(&[]).await?;
    let parameters = r#"{ "kind": "GpuConfig",  "apiVersion": "resource.nvidia.com/v1beta1" }"#;
    let claim = Value::from(v1::claim("spaced").gpu("r").config(&[], json!("PARAMETERS")));
    let body = claim.to_string().replace(r#""PARAMETERS""#, parameters);
    let post = http::Request::post(world.path(kind::V1_CLAIM).await?)
        .header("content-type", "application/json");
    world.client().request_text(post.body(body.into())?).await?;

    world.create(world.pod("p").claim("gpu", "spaced")).await?;

    world.bound("p").await?;
    world.leave_nothing().await
}

async fn neither_daemon_may_do_more_with_claims_than_it_needs(world: &World) -> Result<()> {
    world.create(v1::claim("c").gpu("r")).await?;
    let controller = log_in(world, CONTROLLER, None).await?.in_namespace(world.namespace());
    let allocate = async |driver: &str| {
        world.patch_status(kind::V1_CLAIM, "c", json!({"allocation": null})).await?;
        let result = json!({"request": "r", "driver": driver, "pool": "p", "device": "d"});
        let status = json!({"allocation": {"devices": {"results": [result]}}});
        controller.patch_status(kind::V1_CLAIM, "c", status).await
    };
    let is_refused = async || forbidden(allocate("nic.example.com").await);
    let refusal = world.until("the policy to act", is_refused).await?;
    assert_says(&refusal, "may only allocate devices of gpu.nvidia.com");
    allocate(v1::DRIVER).await?;
    let finalizer = json!({"metadata": {"finalizers": ["example.com/stay"]}});
    let refusal = forbidden(controller.patch(kind::V1_CLAIM, "c", finalizer).await)?;
    assert_says(&refusal, "may only add Kubernetes' finalizer");

    world.create(node("own")).await?;
    let agent = log_in(world, AGENT, Some("own")).await?.in_namespace(world.namespace());
    forbidden(agent.get(kind::V1_CLAIM, "c").await)?;
    forbidden(agent.list(kind::V1_CLAIM).await).map(drop)
}

/// The field's manifest, with claims in the place of its plain requests.
fn with_claims(file: &str) -> Result<Vec<Value>> {
    let mut objects =
        manifests::read(manifests::field_input(file).context("the test data is gone")?)?;
    let mut templates = Vec::new();
    for object in &mut objects {
        let name = manifests::name(object).to_owned();
        let pointer = if object["kind"] == "Pod" { "/spec" } else { "/spec/template/spec" };
        let Some(spec) = object.pointer_mut(pointer) else { continue };
        let Some(limits) = spec["containers"][0]["resources"]["limits"].as_object().cloned() else {
            continue;
        };
        let mut claim = v1::claim(&name);
        for (index, (resource, count)) in limits.iter().enumerate() {
            let request = format!("r{index}");
            claim = match resource.strip_prefix("nvidia.com/mig-") {
                Some(profile) => claim.mig(&request, profile),
                None => claim.gpu(&request),
            };
            claim = claim.with_request(json!({"count": count}));
        }
        templates.push(claim.template());
        spec["resourceClaims"] = json!([{"name": "gpus", "resourceClaimTemplateName": name}]);
        spec["containers"][0]["resources"] = json!({"claims": [{"name": "gpus"}]});
    }
    Ok([templates, objects].concat())
}

async fn f27_a_pod_that_is_a_slice_short_delays_no_other(world: &World) -> Result<()> {
    world.add_node("a", &Spec::new().mig_gpus(8, models::H100_80GB)).await?;
    world.start_controller(&[]).await?;
    world.apply_all(with_claims("one-slice-short.yaml")?).await?;
    bound_pods(world, 3).await?;

    world.create(world.pod("other")).await?;

    world.bound("other").await?;
    let pods = world.list(kind::POD).await?;
    for pod in pods.iter().filter(|it| it["spec"]["nodeName"].is_null()) {
        world.event(manifests::name(pod), "NotTogether").await?;
        // What holds up the scheduler is a search that runs into its timeout.
        let said = world.event(manifests::name(pod), "FailedScheduling").await?.message;
        assert_says(&said, "cannot allocate all claims");
    }
    assert!(world.events().await?.iter().all(|it| !it.message.contains("timed out")));
    Ok(())
}

async fn f32_mig_mode_follows_demand(world: &World) -> Result<()> {
    world.create(node("a").label(MIG_MODE_LABEL, ON_DEMAND)).await?;
    let hardware = Spec::new().mig_gpus(1, models::H100_80GB).gpus(7, models::H100_80GB);
    let agent = world.start_agent("a", &hardware).await?;
    world.start_controller(&[]).await?;

    world.apply_all(with_claims("mig-on-demand.yaml")?).await?;

    bound_pods(world, 3).await?;
    assert_eq!(agent.machine().gpus()?.iter().filter(|it| it.mig_enabled).count(), 2);
    world.leave_nothing().await
}

async fn the_examples_run_and_the_agent_reads_no_claim(world: &World) -> Result<()> {
    let files = ["mig-slices", "partitioned-gpu", "shared-gpu", "whole-gpu", "sharing/mps"];
    examples::run(world, &examples::mixed(), &files).await?;
    examples::check_shared_gpu(world).await?;
    examples::check_partitioned_gpu(world).await?;
    examples::check_mps(world).await?;
    let got = devices(world, &["fine-tune/main", "classify/main", "render/main"]).await?;
    assert_eq!((names(&got), spread(&got).0), (vec!["3g.40gb", "1g.10gb", "Tesla T4"], 3));

    let findings =
        world.until("the doctor to pass", async || succeed(world, &["doctor"]).await).await?;
    assert_says(&findings, "the controller allocates");
    world.leave_nothing().await?;
    for agent in world.agents() {
        assert_eq!(agent.proxy().count(|it| format!("{it:?}").contains("resourceclaims")), 0);
    }
    Ok(())
}

async fn a_shared_claim_a_node_name_and_a_monitor_outlast_a_lost_ledger_and_a_reboot(
    world: &World,
) -> Result<()> {
    let agent = world.start_agent("n1", &a100s(1).gpus(1, models::T4)).await?;
    let controller = world.start_controller(&[]).await?;
    let monitor = manifests::read("manifests/examples/v1/admin/monitor.yaml")?;
    let watch = world.in_namespace(manifests::name(&monitor[0]));
    world.apply_all(monitor).await?;
    world.create(v1::claim("shared").mig("r", "3g.40gb")).await?;
    world.create(world.pod("first").claim("c0", "shared")).await?;
    world
        .create(
            world.pod("by-name").claim("c0", "shared").with(json!({"spec": {"nodeName": "n1"}})),
        )
        .await?;
    let got = devices(world, &["first/main", "by-name/main"]).await?;
    assert_eq!((names(&got), spread(&got)), (vec!["3g.40gb"; 2], (1, 1)));
    super::admin::sees_every_gpu(&watch, &agent).await?;

    controller.kill().await;
    let files = agent.cdi_files()?;
    world.in_driver_namespace().delete(kind::NODE_STATE, "n1").await?;
    agent.restart().await?;
    let is_untouched = async || {
        ensure!(
            agent.cdi_files()? == files && agent.machine().instances()?.len() == 1,
            "a device was taken away"
        );
        Ok(())
    };
    world.throughout(Duration::from_secs(8), is_untouched).await?;

    controller.start(&["--leader-elect=false"]).await?;
    let is_restored =
        |it: &Value| it["spec"]["allocatedClaims"].as_object().is_some_and(|it| it.len() == 2);
    world.in_driver_namespace().wait_for(kind::NODE_STATE, "n1", is_restored).await?;
    agent.reboot().await?;
    let has_restarted = |it: &Value| {
        items(&it["status"]["containerStatuses"])
            .iter()
            .any(|it| it["restartCount"] != 0 && it["ready"] == true)
    };
    world.wait_for(kind::POD, "first", has_restarted).await?;
    assert_eq!(names(&devices(world, &["first/main"]).await?), ["3g.40gb"]);
    super::admin::sees_every_gpu(&watch, &agent).await?;
    world.leave_nothing().await
}
