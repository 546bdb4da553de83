//! One tenant's objects harm nobody else, on the real API server.

use dev_cluster::Kind;
use gpu_dra_e2e::Event;
use gpu_dra_e2e::manifests::{self, items};
use gpu_dra_e2e::prelude::*;
use gpu_dra_e2e::tenant::Tenant;
use http::Request;

use crate::plugin::assert_says;

const ODD_CLAIMS: usize = 24;

pub fn scenarios() -> Vec<Scenario> {
    scenarios![
        ControlPlane130: f47_f48_a_good_tenant_is_served_beside_odd_objects_and_after_a_restart;
        V1ControlPlane:
            f47_f48_a_good_tenant_is_served_beside_odd_objects_and_after_a_restart,
            f47_half_a_character_is_named_and_stops_nothing,
            f48_f49_a_claim_gets_its_status_in_any_json_form_and_a_wrong_one_fails_alone,
            f50_costly_selectors_cost_no_lease_and_every_pod_is_told,
            a_report_that_a_policy_denies_is_logged_once_and_sent_when_the_claim_changes,
    ]
}

/// Posts the bytes as they are. Returns whether the API server took them.
async fn post(world: &World, kind: Kind<'_>, body: Vec<u8>) -> Result<bool> {
    let request = Request::post(world.path(kind).await?).header("content-type", "application/json");
    let status = world.client().send(request.body(body.into())?).await?.status();
    ensure!(status.is_success() || [400, 422].contains(&status.as_u16()), "{status}");
    Ok(status.is_success())
}

/// The harness cannot list what lies here, so that goes before it looks, whatever the outcome.
async fn without_claims(world: &World, outcome: Result<()>) -> Result<()> {
    let delete = async |kind| {
        let request = Request::delete(world.path(kind).await? + "?gracePeriodSeconds=0");
        anyhow::Ok(world.client().send(request.body(Vec::new().into())?).await?)
    };
    delete(kind::POD).await?;
    delete(world.claim_kind()).await?;
    let are_gone = async || {
        ensure!(world.list(world.claim_kind()).await?.is_empty(), "claims are left");
        Ok(())
    };
    outcome.and(world.until("the claims to go", are_gone).await)
}

/// Less its spec and its allocation, which may hold anything.
async fn reports(world: &World, claim: &str) -> Result<Vec<Value>> {
    let request = Request::get(format!("{}/{claim}", world.path(kind::V1_CLAIM).await?));
    let answer = world.client().send(request.body(Vec::new().into())?).await?;
    let stored = gpu_dra_client::read::<Value>(&answer.into_body().collect_bytes().await?)?;
    let devices = &stored.object["status"]["devices"];
    ensure!(!items(devices).is_empty(), "claim {claim} has no status.devices");
    Ok(items(devices).to_vec())
}

async fn start(world: &World, gpus: usize) -> Result<(Daemon, Agent)> {
    let agent =
        world.start_agent("n1", &Spec::new().mig_gpus(gpus, models::A100_PCIE_80GB)).await?;
    Ok((world.start_controller(&[]).await?, agent))
}

/// A new pod gets a slice, which the ledger and the node's status show.
async fn serve(world: &World, pod: &str) -> Result<()> {
    world.mig_pod(pod, &["1g.10gb"]).await?;
    world.bound(pod).await?;
    let claim = world.get(world.claim_kind(), &world.claim_of(pod, "c0").await?).await?;
    let uid = claim["metadata"]["uid"].as_str().context("no uid")?;
    let is_shown = async || {
        let state = world.node_state("n1").await?;
        ensure!(state.spec.allocated_claims.contains_key(uid), "it is not in the ledger");
        ensure!(state.status.prepared_claims.contains_key(uid), "it is not prepared");
        Ok(())
    };
    world.until("the node to show the claim", is_shown).await
}

/// Runs the plugin, and returns its warnings.
async fn warnings(world: &World, arguments: &[&str]) -> Result<String> {
    let output = world.kubectl_gpu(arguments).await?;
    let warnings = String::from_utf8(output.stderr)?;
    ensure!(!output.stdout.is_empty() && !warnings.contains("error"), "{arguments:?}: {warnings}");
    Ok(warnings)
}

fn refused_writes(daemon: &Daemon) -> Vec<String> {
    let is_refused =
        |it: &Seen| it.is_write() && matches!(it.status, Some(400 | 403 | 413 | 422 | 500));
    // The agent learns what the server can do from dry runs that may fail.
    let is_real = |it: &Seen| !it.uri.to_string().contains("dryRun");
    let all = daemon.proxy().requests().into_iter();
    all.filter(is_refused).filter(is_real).map(|it| it.to_string()).collect()
}

async fn f47_f48_a_good_tenant_is_served_beside_odd_objects_and_after_a_restart(
    world: &World,
) -> Result<()> {
    let (controller, agent) = start(&world.with_proxies(), 4).await?;
    let (odd, mut tenant) = (world.new_namespace().await?, Tenant::new(13));
    let run = async {
        let mut taken = Vec::new();
        for name in (0..10 * ODD_CLAIMS).map(|number| format!("odd{number}")) {
            let is_taken = taken.len() < ODD_CLAIMS
                && if world.is_v1() {
                    post(&odd, kind::V1_CLAIM, tenant.v1_claim(&name, None)).await?
                } else {
                    post(&odd, kind::MIG_PARAMETERS, tenant.mig_parameters(&name)).await?
                        && post(&odd, kind::CLAIM, tenant.classic_claim(&name)).await?
                };
            if is_taken {
                odd.create(odd.pod(&name).claim("c0", &name)).await?;
                taken.push(name);
            }
        }
        ensure!(taken.len() == ODD_CLAIMS, "the API server took only {taken:?}");
        for name in &taken {
            let is_answered = async || match world.is_v1() {
                true => reports(&odd, name).await.map(drop),
                false if odd.node_of(name).await?.is_some() => Ok(()),
                false => {
                    let is_told =
                        |it: &Event| it.object == *name && it.message.contains("claim \"c0\"");
                    odd.events().await?.into_iter().find(is_told).context("no Event").map(drop)
                }
            };
            odd.until(&format!("{name} to be served or told"), is_answered).await?;
        }
        serve(world, "before").await?;
        let held = world.node_state("n1").await?.spec.allocated_claims;

        controller.restart().await?;
        agent.restart().await?;
        serve(world, "after").await?;
        let ledger = world.node_state("n1").await?.spec.allocated_claims;
        ensure!(held.iter().all(|(uid, it)| ledger.get(uid) == Some(it)), "{held:?} {ledger:?}");
        warnings(world, &["why", "after", "-n", world.namespace()]).await?;
        warnings(world, &["doctor"]).await?;
        let refused = [refused_writes(&controller), refused_writes(&agent)].concat();
        ensure!(refused.is_empty(), "{refused:?}");
        Ok(())
    };
    without_claims(&odd, run.await).await?;
    world.leave_nothing().await
}

async fn f47_half_a_character_is_named_and_stops_nothing(world: &World) -> Result<()> {
    let with_note = |name: &str, note: &[u8]| {
        let config =
            json!([{"opaque": {"driver": "other.example.com", "parameters": {"a": "NOTE"}}}]);
        let claim =
            Value::from(v1::claim(name).with(json!({"spec": {"devices": {"config": config}}})))
                .to_string();
        let (before, after) = claim.split_once("\"NOTE\"").unwrap_or_default();
        [before.as_bytes(), note, after.as_bytes()].concat()
    };
    let field = manifests::field_input("half-a-character.json").map(std::fs::read).transpose()?;
    for claim in [
        field.unwrap_or_else(|| with_note("half", br#""\ud83d""#)),
        with_note("byte", b"\"\xff\""),
        with_note("key", br#"{"$serde_json::private::RawValue": 1}"#),
    ] {
        ensure!(post(world, kind::V1_CLAIM, claim).await?, "the API server refuses it");
    }
    let named = format!("resourceclaims/half in namespace {}: it holds text", world.namespace());
    let run = async {
        let (controller, agent) = start(world, 1).await?;
        // On a pod, a map with keys of the tenant's choice.
        let attributes = json!({"$serde_json::private::RawValue": "x"});
        let volumes = json!([{"name": "v", "csi": {"driver": "csi.example.com", "volumeAttributes": attributes}}]);
        let pod = Value::from(v1::pod("key").with(json!({"spec": {"volumes": volumes}})));
        ensure!(post(world, kind::POD, pod.to_string().into()).await?, "the API server refuses it");
        serve(world, "good").await?;
        world.mig_pod("large", &["7g.80gb"]).await?;
        world.event("large", "7g.80gb").await?;
        controller.logged(&named).await?;
        agent.logged(&named).await?;
        agent.logged("resourceclaims/byte").await?;
        warnings(world, &["why", "large", "-n", world.namespace()]).await?;
        let doctor = warnings(world, &["doctor"]).await?;
        ensure!(doctor.contains(&named), "{doctor}");
        Ok(())
    };
    without_claims(world, run.await).await?;
    world.leave_nothing().await
}

async fn f48_f49_a_claim_gets_its_status_in_any_json_form_and_a_wrong_one_fails_alone(
    world: &World,
) -> Result<()> {
    start(world, 1).await?;
    let condition = async |name: &str, limit: &str| {
        let parameters = format!(
            r#"{{ "sharing": {{"strategy": "\u004dPS", "mpsConfig": {{"defaultPinnedDeviceMemoryLimit": "{limit}"}}}},
                 "kind": "MigDeviceConfig", "apiVersion": "resource.nvidia.com\/v1beta1" }}"#
        );
        let claim = Value::from(v1::claim(name).mig("r0", "1g.10gb").config(&[], "HERE".into()));
        let claim = claim.to_string().replace("\"HERE\"", &parameters);
        ensure!(post(world, kind::V1_CLAIM, claim.into()).await?, "the API server refuses it");
        world.create(v1::pod(name).claim("c0", name)).await?;
        let mut reports = world.until("its status", async || reports(world, name).await).await?;
        Ok(reports[0]["conditions"][0].take())
    };

    let wrong = condition("wrong", "8GB").await?;
    assert_eq!([&wrong["status"], &wrong["reason"]], ["False", "InvalidConfig"]);
    assert_says(&world.event("wrong", "8GB").await?.message, "such as 4Gi or 4G");
    assert_eq!(condition("right", "8G").await?["status"], "True");
    serve(world, "other").await?;
    world.leave_nothing().await
}

async fn f50_costly_selectors_cost_no_lease_and_every_pod_is_told(world: &World) -> Result<()> {
    let (controller, _) = start(world, 1).await?;
    let pod_with = async |name: &str, selectors: &[String]| {
        let claim = v1::claim(name).request("r0", v1::MIG_CLASS);
        world.create(selectors.iter().fold(claim, |claim, it| claim.selector(it))).await?;
        world.create(v1::pod(name).claim("c0", name)).await
    };
    let pods = ["c0", "c1", "c2", "c3", "c4"];
    for pod in pods {
        let pattern = |it| format!(r"(?i)(\\pL{{30}}\\w{{99}}){{9}}{pod}{it}");
        let costly = |it| format!("{}.matches('{}')", v1::attribute("productName"), pattern(it));
        pod_with(pod, &Vec::from_iter((0..8).map(costly))).await?;
    }
    let memory = format!("device.capacity['{}'].memory", v1::DRIVER);
    pod_with("huge", &[format!("{memory}.compareTo(quantity('1e9999')) >= 0")]).await?;

    serve(world, "good").await?;
    world.event("huge", "beyond 64 bits").await?;
    for pod in pods {
        world.event(pod, "gpu-dra cannot evaluate selector").await?;
    }
    assert_eq!(controller.log().matches("caches are filled").count(), 1, "it led a second time");
    world.leave_nothing().await
}

async fn a_report_that_a_policy_denies_is_logged_once_and_sent_when_the_claim_changes(
    world: &World,
) -> Result<()> {
    world.spoil_cluster();
    world
        .apply_yaml(
            r#"
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: approval}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceclaims/status]}
  validations:
    - expression: '!request.userInfo.username.endsWith("gpu-dra-agent") && request.name != "probe" || has(object.metadata.labels)'
      message: it is not approved
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: approval}
spec: {policyName: approval, validationActions: [Deny]}
"#,
        )
        .await?;
    world.create(v1::claim("probe")).await?;
    let acts = async || {
        world.patch_status(kind::V1_CLAIM, "probe", json!({})).await.err().context("allowed")
    };
    world.until("the policy to act", acts).await?;
    let (_, agent) = start(&world.with_proxies(), 1).await?;

    serve(world, "p").await?;
    let is_refused_twice = async || {
        ensure!(refused_writes(&agent).len() >= 2, "not yet");
        Ok(())
    };
    world.until("a second try", is_refused_twice).await?;
    let claim = world.claim_of("p", "c0").await?;
    world
        .patch(kind::V1_CLAIM, &claim, json!({"metadata": {"labels": {"approved": "yes"}}}))
        .await?;
    world.until("its status", async || reports(world, &claim).await).await?;
    assert_eq!(agent.log().matches("it is not approved").count(), 1);
    world.leave_nothing().await
}
