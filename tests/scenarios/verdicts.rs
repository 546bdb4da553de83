//! A pod that does not run has one cause, and every view gives it.

mod random;
mod scheduler_mode;
pub mod views;

use gpu_dra_crds::names::{MIG_MODE_LABEL, ON_DEMAND, RESERVED_ANNOTATION};
use gpu_dra_e2e::manifests::{self, items, name};
use gpu_dra_e2e::{build, prelude::*};

use crate::allocation::a100s;
use views::{Views, ask, fit};

pub fn scenarios() -> Vec<Scenario> {
    let mut all = scenarios![ControlPlane130: f37_room_that_is_set_aside_is_free_in_no_view; StockControlPlane: f37_room_that_is_set_aside_is_free_in_no_view];
    for stage in [Stage::ControlPlane130, Stage::V1ControlPlane, Stage::StockControlPlane] {
        all.extend([
            Scenario::new("f34_a_closed_node_is_named_and_not_counted", stage, f34),
            Scenario::new(
                "f36_a_shared_claims_fault_is_named_with_a_remedy_that_works",
                stage,
                f36,
            ),
            Scenario::new("f38_every_pod_that_does_not_run_is_listed", stage, f38),
            Scenario::new("f44_a_stuck_update_names_the_old_replica_and_the_way_out", stage, f44),
        ]);
    }
    if manifests::field_input("classic-sweep.yaml").is_some() {
        all.extend(scenarios![ControlPlane130: f33_fit_counts_mig_mode_on_demand]);
    }
    all.extend(scheduler_mode::scenarios());
    all.extend(random::scenarios());
    all
}

fn input(file: &str) -> Result<String> {
    Ok(manifests::field_input(file).context("the test data is gone")?.display().to_string())
}

pub async fn bound_pods(world: &World, count: usize) -> Result<()> {
    let are_bound = async || {
        let pods = world.list(kind::POD).await?;
        let bound = pods.iter().filter(|it| it["spec"]["nodeName"].is_string()).count();
        ensure!(bound == count, "{bound} are");
        Ok(())
    };
    world.until(&format!("{count} pods to be bound"), are_bound).await
}

async fn f33_fit_counts_mig_mode_on_demand(world: &World) -> Result<()> {
    let views = Views::start(world, &[]).await?;
    world.create(node("n1").label(MIG_MODE_LABEL, ON_DEMAND)).await?;
    world
        .start_agent("n1", &Spec::new().mig_gpus(1, models::H100_80GB).gpus(1, models::H100_80GB))
        .await?;
    views.offer("1g.10gb", 14).await?;
    let file = input("classic-sweep.yaml")?;

    let foretold = ask(world, &["fit", "-f", &file]).await?;

    assert_eq!(
        (&foretold["fits"], items(&foretold["items"]).len()),
        (&json!(true), 10),
        "{foretold:#}"
    );
    world.apply_all(manifests::read(file)?).await?;
    bound_pods(world, 10).await?;
    views.offer("1g.10gb", 4).await
}

async fn f34(world: &World) -> Result<()> {
    world.add_node("large", &a100s(1)).await?;
    world
        .add_node("small", &Spec::new().mig_gpus(1, models::A30).gpus(1, models::A100_SXM4_80GB))
        .await?;
    let views = Views::start(world, &[]).await?;
    views.offer("3g.40gb", 2).await?;
    let set = async |spec: Value| world.patch(kind::NODE, "large", json!({"spec": spec})).await;
    let ready = async |status| {
        let conditions = json!({"conditions": [{"type": "Ready", "status": status}]});
        world.patch_status(kind::NODE, "large", conditions).await
    };

    set(json!({"unschedulable": true})).await?;
    world.mig_pod("p", &["3g.40gb"]).await?;
    views.list(&[("p", "NodeUnsuitable", "Node large is cordoned")]).await?;
    views.offer("3g.40gb", 0).await?;
    let status = ask(&world.in_driver_namespace(), &["status"]).await?;
    ensure!(status["nodes"][0]["closed"].to_string().contains("large is cordoned"), "{status:#}");
    assert_eq!(views.metric(r#"gpu_dra_slices{state="withheld"}"#)?, 8);

    let taint = json!({"key": "team", "value": "red", "effect": "NoSchedule"});
    set(json!({"unschedulable": false, "taints": [taint]})).await?;
    views.list(&[("p", "NodeUnsuitable", "Node large has the taint team=red:NoSchedule")]).await?;
    views.offer("3g.40gb", 0).await?;

    ready("False").await?;
    views.list(&[("p", "NodeNotReady", "Node large itself is not ready")]).await?;
    ready("True").await?;

    let tolerations = json!({"spec": {"tolerations": [taint]}});
    world.patch(kind::POD, "p", tolerations).await?;
    assert_eq!(world.bound("p").await?, "large");
    views.list(&[]).await
}

async fn f36(world: &World) -> Result<()> {
    let agent = world.start_agent("a", &Spec::new().gpus(2, models::T4)).await?;
    let views = Views::start(world, &[]).await?;
    let shared = if world.is_v1() {
        Value::from(v1::claim("shared").gpu("gpu"))
    } else {
        claim("shared").into()
    };
    world.create(shared).await?;
    let user = |name| world.pod(name).claim("gpu", "shared");
    world.create(user("first")).await?;
    world.bound("first").await?;
    let broken = world.allocated("shared").await?.allocation.gpus()[0].uuid.clone();
    let index =
        agent.machine().gpus()?.iter().position(|it| it.uuid == broken).context("no such GPU")?;
    agent.machine().raise_xid(index, 48, None)?;
    world.event("first", "DeviceUnhealthy").await?;

    let foretold = fit(world, user("second")).await?;
    assert_eq!([&foretold["result"], &foretold["reason"]], ["DoesNotFit", "DeviceUnhealthy"]);
    world.create(user("second")).await?;
    let remedy = "so delete all its pods before you create one again";
    views
        .list(&[("first", "DeviceUnhealthy", remedy), ("second", "DeviceUnhealthy", "48")])
        .await?;

    world.delete_pod("first").await?;
    world.delete_pod("second").await?;
    world.wait_for(world.claim_kind(), "shared", |it| it["status"]["allocation"].is_null()).await?;
    world.create(user("third")).await?;
    world.bound("third").await?;
    assert_ne!(world.allocated("shared").await?.allocation.gpus()[0].uuid, broken);
    Ok(())
}

async fn f38(world: &World) -> Result<()> {
    world.add_node("a", &a100s(1).gpus(1, models::T4)).await?;
    let mut expected = vec![
        ("no-claim", "MissingClaim", "has no ResourceClaim \"typo\""),
        ("no-template", "MissingClaim", "ResourceClaimTemplate \"typo\""),
        ("no-class", "MissingClass", "Class \"typo\""),
        ("gated", "SchedulingGated", "example.com/queue"),
        ("lonely", "NotScheduled", "didn't match pod affinity rules"),
        ("no-volume", "NotScheduled", "persistentvolumeclaim \"data\" not found"),
        ("large", "NodeUnsuitable", "Node a has no room for 200 cpu"),
        ("elsewhere", "NodeUnsuitable", "lacks the label kubernetes.io/hostname=b"),
    ];
    let slice = world.mig_template("1g.10gb").await?;
    let with = |name, spec| world.pod(name).template("gpu", &slice).with(json!({"spec": spec}));
    let near = json!([{"labelSelector": {"matchLabels": {"app": "none"}}, "topologyKey": build::HOSTNAME}]);
    let odd = if world.is_v1() {
        Value::from(v1::claim("odd").request("r", "typo"))
    } else {
        claim("odd").class("typo").into()
    };
    world.create(odd).await?;
    for pod in [
        world.pod("no-claim").claim("gpu", "typo"),
        world.pod("no-template").template("gpu", "typo"),
        world.pod("no-class").claim("gpu", "odd"),
        with("gated", json!({"schedulingGates": [{"name": "example.com/queue"}]})),
        with(
            "lonely",
            json!({"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": near}}}),
        ),
        with(
            "no-volume",
            json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}),
        ),
        with("large", json!({})).cpu("200"),
        with("elsewhere", json!({})).only_on("b"),
        world.pod("plain").limit("nvidia.com/mig-2g.20gb", 1),
    ] {
        world.create(pod).await?;
    }
    world.event("plain", "FailedScheduling").await?;
    if world.site().scheduler_allocates() {
        expected.push(("plain", "NotScheduled", "its DeviceClass came after the pod"));
        if let Some(file) = manifests::field_input("bad-config.yaml") {
            world.apply_all(manifests::read(file)?).await?;
            expected.push(("bad", "InvalidParameters", "its configuration is wrong"));
        }
    } else {
        expected.push(("plain", "ResourceNotServed", "serves only ResourceClaims"));
    }
    Views::start(world, &[]).await?.list(&expected).await
}

async fn f37_room_that_is_set_aside_is_free_in_no_view(world: &World) -> Result<()> {
    world.add_node("a", &a100s(1)).await?;
    let views = Views::start(world, &["--starvation-after=5"]).await?;
    world.mig_pod("tenant", &["1g.10gb"]).await?;
    world.bound("tenant").await?;
    world.mig_pod("large", &["7g.80gb"]).await?;
    views.offer("1g.10gb", 0).await?;

    let small = world.pod("small").template("c0", "1g.10gb");
    assert_eq!(fit(world, small.clone()).await?["reason"], "WaitingInLine");
    let mut urgent = build::object(kind::PRIORITY_CLASS, "urgent", Value::Null);
    urgent["value"] = 10.into();
    world.create(urgent).await?;
    let urgent = small.with(json!({"spec": {"priorityClassName": "urgent"}}));
    assert_eq!(fit(world, urgent).await?["result"], "Fits");
    let names = ["s1", "s2", "s3", "s4", "s5", "s6"];
    let mut expected = vec![("large", "Full", "7g.80gb")];
    for name in names {
        world.mig_pod(name, &["1g.10gb"]).await?;
        expected.push((name, "WaitingInLine", "set aside for pod large"));
    }
    views.list(&expected).await?;

    world.delete_pod("large").await?;
    bound_pods(world, 7).await?;
    let is_lifted = |it: &Value| it["metadata"]["annotations"][RESERVED_ANNOTATION].is_null();
    world.in_driver_namespace().wait_for(kind::NODE_STATE, "a", is_lifted).await.map(drop)
}

async fn f44(world: &World) -> Result<()> {
    world.add_node("a", &a100s(1)).await?;
    let views = Views::start(world, &[]).await?;
    let template = world.mig_template("7g.80gb").await?;
    let spec = Value::from(world.pod("").template("gpu", &template))["spec"].take();
    let labels = json!({"app": "serve"});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}});
    world.create(build::object(kind::DEPLOYMENT, "serve", spec)).await?;
    bound_pods(world, 1).await?;
    let old = name(&world.list(kind::POD).await?[0]).to_owned();
    let running = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    world.patch_status(kind::POD, &old, running).await?;

    let update = json!({"spec": {"template": {"metadata": {"labels": {"version": "2"}}}}});
    world.patch(kind::DEPLOYMENT, "serve", update).await?;
    let words = format!("held by pod {old}, an older replica of Deployment serve");
    let names_it = |causes: &views::Causes| {
        let mut messages = causes.values().map(|(_, message)| message);
        ensure!(
            messages.any(|it| it.contains(&words) && it.contains("maxSurge: 0")),
            "{causes:#?}"
        );
        Ok(())
    };
    let new = views.agree(names_it).await?.into_keys().next().context("no pod waits")?;

    let strategy = json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}});
    world.patch(kind::DEPLOYMENT, "serve", json!({"spec": {"strategy": strategy}})).await?;
    world.wait_for(kind::POD, &old, |it| it["metadata"]["deletionTimestamp"].is_string()).await?;
    world.delete_pod(&old).await?;
    world.bound(&new).await.map(drop)
}
