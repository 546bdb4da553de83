//! What the daemons' accounts, and tenants, may not do on `resource.k8s.io/v1`.

use dev_cluster::Objects;
use gpu_dra_e2e::{build, manifests, prelude::*};

use crate::plugin::assert_says;
use crate::trust::{AGENT, CONTROLLER, SECRET, forbidden, log_in};

const FOREIGN: &str = "nic.example.com";

pub fn scenarios() -> Vec<Scenario> {
    scenarios![V1ControlPlane:
        an_agent_is_kept_to_its_own_nodes_slices,
        an_agent_reports_only_its_own_devices_and_changes_nothing_else_of_a_claim,
        the_controller_can_allocate_only_admin_access_and_cannot_publish,
        the_controller_is_kept_to_its_own_classes,
        the_guard_refuses_all_of_a_class_that_may_have_slices_and_nothing_else,
    ]
}

fn slice(name: &str, driver: &str, node: &str, pool: &str) -> Value {
    let pool = json!({"name": pool, "generation": 1, "resourceSliceCount": 1});
    build::object(kind::SLICE, name, json!({"driver": driver, "nodeName": node, "pool": pool}))
}

/// The agent of the node `own`, and one whose token names no node.
async fn agents(world: &World) -> Result<[Objects; 2]> {
    world.create(node("own")).await?;
    let agents = [log_in(world, AGENT, Some("own")).await?, log_in(world, AGENT, None).await?];
    Ok(agents.map(|agent| agent.in_namespace(world.namespace())))
}

fn denied<T>(outcome: Result<T>, words: &str) -> Result<()> {
    let denial = forbidden(outcome)?;
    ensure!(denial.contains(words), "{denial}");
    Ok(())
}

async fn an_agent_is_kept_to_its_own_nodes_slices(world: &World) -> Result<()> {
    const OWN_ONLY: &str = "the agent of node own may write only ResourceSlices";
    let [agent, unbound] = agents(world).await?;
    let others = world.create(slice("others", v1::DRIVER, "other", "other")).await?;
    // The API server takes a moment to load a new policy.
    let update = async || denied(agent.put(kind::SLICE, "others", &others).await, OWN_ONLY);
    world.until("the policy to act", update).await?;

    let mut everywhere = slice("new", v1::DRIVER, "own", "own");
    (everywhere["spec"]["nodeName"], everywhere["spec"]["allNodes"]) = (Value::Null, true.into());
    for foreign in [
        slice("new", v1::DRIVER, "other", "own"),
        slice("new", v1::DRIVER, "own", "other"),
        slice("new", v1::DRIVER, "own", "gpu.nvidia.com/other"),
        slice("new", v1::DRIVER, "own", "gpu.nvidia.com/own-2"),
        slice("new", FOREIGN, "own", "own"),
        everywhere,
    ] {
        denied(agent.create(foreign.clone()).await, OWN_ONLY)?;
        world.create(foreign).await?;
        denied(agent.delete(kind::SLICE, "new").await, OWN_ONLY)?;
        world.delete(kind::SLICE, "new").await?;
    }

    agent.create(slice("former", v1::DRIVER, "own", "own")).await?;
    let own = slice("own", v1::DRIVER, "own", "gpu.nvidia.com/own");
    denied(unbound.create(own.clone()).await, "names no node")?;
    let mut own = agent.create(own).await?;
    own["spec"]["pool"]["generation"] = 2.into();
    let mut moved = agent.put(kind::SLICE, "own", &own).await?;
    for field in ["/spec/nodeName", "/spec/pool/name", "/spec/driver"] {
        let was = std::mem::replace(moved.pointer_mut(field).context(field)?, "other".into());
        let refusal = agent.put(kind::SLICE, "own", &moved).await.err().context(field)?;
        ensure!(format!("{refusal:#}").contains("immutable"), "{refusal:#}");
        *moved.pointer_mut(field).context(field)? = was;
    }
    agent.delete(kind::SLICE, "own").await?;
    world.gone(kind::SLICE, "own").await?;
    forbidden(agent.delete(kind::DEVICE_CLASS, v1::GPU_CLASS).await).map(drop)
}

fn device(driver: &str, pool: &str) -> Value {
    json!({"driver": driver, "pool": pool, "device": "d0"})
}

fn allocation(devices: &[&Value]) -> Value {
    let result = |device: &&Value| {
        let mut result = (*device).clone();
        result["request"] = "gpu".into();
        result
    };
    json!({"allocation": {"devices": {"results": devices.iter().map(result).collect::<Vec<_>>()}}})
}

async fn an_agent_reports_only_its_own_devices_and_changes_nothing_else_of_a_claim(
    world: &World,
) -> Result<()> {
    const OWN_ONLY: &str = "the agent of node own may report only";
    const DEVICES_ONLY: &str = "nothing of a ResourceClaim but status.devices";
    let [agent, unbound] = agents(world).await?;
    let (own, other, nic) = (
        device(v1::DRIVER, "gpu.nvidia.com/own"),
        device(v1::DRIVER, "gpu.nvidia.com/own-2"),
        device(FOREIGN, "own"),
    );
    for (claim, status) in
        [("here", allocation(&[&own, &nic])), ("there", allocation(&[&other])), ("free", json!({}))]
    {
        world.create(v1::claim(claim).gpu("gpu")).await?;
        world.patch_status(kind::V1_CLAIM, claim, status).await?;
    }
    let write = async |claim, status| agent.patch_status(kind::V1_CLAIM, claim, status).await;
    let report = async |claim, devices: &[&Value]| write(claim, json!({"devices": devices})).await;

    let report_other = async || {
        world.patch_status(kind::V1_CLAIM, "there", json!({"devices": null})).await?;
        denied(report("there", &[&other]).await, OWN_ONLY)
    };
    world.until("the policy to act", report_other).await?;
    let refusal = report("there", &[&own]).await.err().context("it was allowed")?;
    ensure!(format!("{refusal:#}").contains("must be an allocated device"), "{refusal:#}");
    denied(report("here", &[&own, &nic]).await, OWN_ONLY)?;
    let by_unbound = unbound.patch_status(kind::V1_CLAIM, "here", json!({"devices": [own]}));
    denied(by_unbound.await, "names no node")?;

    world.patch_status(kind::V1_CLAIM, "here", json!({"devices": [nic]})).await?;
    report("here", &[&own, &nic]).await?;
    let mut altered = nic.clone();
    altered["data"] = json!({"speed": 0});
    denied(report("here", &[&own, &altered]).await, OWN_ONLY)?;
    denied(report("here", &[&own]).await, OWN_ONLY)?;
    report("here", &[&nic]).await?;

    let user = json!([{"resource": "pods", "name": "p", "uid": "u"}]);
    denied(write("free", allocation(&[&own])).await, DEVICES_ONLY)?;
    denied(write("there", json!({"allocation": null})).await, DEVICES_ONLY)?;
    denied(write("here", json!({"reservedFor": user})).await, DEVICES_ONLY)?;
    let marks = json!({"metadata": {"labels": {"a": "b"}, "finalizers": ["example.com/stay"]}});
    forbidden(agent.patch(kind::V1_CLAIM, "here", marks.clone()).await)?;
    let unmarked = agent.patch(kind::V1_CLAIM, "here/status", marks).await?["metadata"].take();
    ensure!(unmarked["labels"].is_null() && unmarked["finalizers"].is_null(), "{unmarked}");
    forbidden(agent.delete(kind::V1_CLAIM, "here").await)?;
    forbidden(agent.list(kind::POD).await).map(drop)
}

async fn the_controller_can_allocate_only_admin_access_and_cannot_publish(
    world: &World,
) -> Result<()> {
    const ADMIN_ONLY: &str = "may only allocate admin access";
    // The policy of both modes refuses these too, and the API server quotes either.
    const BY_EITHER: &str = "denied request: the controller may";
    world.create(v1::claim("train").gpu("gpu")).await?;
    let controller = log_in(world, CONTROLLER, None).await?.in_namespace(world.namespace());
    controller.list(kind::V1_CLAIM).await?;

    let allocated = allocation(&[&device(v1::DRIVER, "a")]);
    let allocate = async |claim, status: &Value| {
        controller.patch_status(kind::V1_CLAIM, claim, status.clone()).await
    };
    let is_refused = async || {
        world.patch_status(kind::V1_CLAIM, "train", json!({"allocation": null})).await?;
        denied(allocate("train", &allocated).await, ADMIN_ONLY)
    };
    world.until("the policy to act", is_refused).await?;

    let label = json!({"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}});
    world.patch(kind::NAMESPACE, world.namespace(), label).await?;
    world.create(v1::claim("watch").gpu("gpu").with_request(json!({"adminAccess": true}))).await?;
    let admin = |driver| {
        let mut result = device(driver, "a");
        result["adminAccess"] = true.into();
        allocation(&[&result])
    };
    denied(allocate("train", &admin(v1::DRIVER)).await, BY_EITHER)?;
    denied(allocate("watch", &allocated).await, ADMIN_ONLY)?;
    denied(allocate("watch", &admin(FOREIGN)).await, BY_EITHER)?;
    allocate("watch", &admin(v1::DRIVER)).await?;
    let user = json!({"reservedFor": [{"resource": "pods", "name": "p", "uid": "u"}]});
    denied(allocate("watch", &user).await, BY_EITHER)?;
    denied(allocate("watch", &json!({"allocation": null})).await, ADMIN_ONLY)?;
    let change =
        async |it| controller.patch(kind::V1_CLAIM, "train", json!({"metadata": it})).await;
    for metadata in [
        json!({"finalizers": ["a.b/c"]}),
        json!({"labels": {"a": "b"}}),
        json!({"annotations": {"a": "b"}}),
    ] {
        denied(change(metadata).await, "may only add Kubernetes' finalizer")?;
    }
    change(json!({"annotations": {"gpu.resource.nvidia.com/reminders": "1"}})).await?;
    forbidden(controller.delete(kind::V1_CLAIM, "train").await)?;
    forbidden(controller.create(slice("a", v1::DRIVER, "a", "a")).await)?;
    forbidden(controller.list(SECRET).await).map(drop)
}

async fn the_controller_is_kept_to_its_own_classes(world: &World) -> Result<()> {
    const LABELLED_ONLY: &str = "may write only DeviceClasses with the label";
    let controller = log_in(world, CONTROLLER, None).await?;
    let metadata = json!({"labels": {"app.kubernetes.io/managed-by": CONTROLLER}});
    let class = |resource: &str| {
        let mut class =
            build::object(kind::DEVICE_CLASS, "made", json!({"extendedResourceName": resource}));
        class["metadata"]["labels"] = metadata["labels"].clone();
        class
    };
    let touch = async |change| controller.patch(kind::DEVICE_CLASS, v1::GPU_CLASS, change).await;
    world
        .until("the policy to act", async || denied(touch(json!({})).await, LABELLED_ONLY))
        .await?;

    denied(touch(json!({"metadata": metadata})).await, LABELLED_ONLY)?;
    denied(controller.delete(kind::DEVICE_CLASS, v1::GPU_CLASS).await, LABELLED_ONLY)?;
    denied(
        controller.create(build::object(kind::DEVICE_CLASS, "made", json!({}))).await,
        LABELLED_ONLY,
    )?;
    denied(controller.create(class("nvidia.com/gpu")).await, "begins with nvidia.com/mig-")?;
    controller.create(class("nvidia.com/mig-1g.10gb")).await?;
    controller.delete(kind::DEVICE_CLASS, "made").await
}

async fn the_guard_refuses_all_of_a_class_that_may_have_slices_and_nothing_else(
    world: &World,
) -> Result<()> {
    const CRASHES: &str = "crashes the scheduler";
    world.spoil_cluster();
    let ours = |test: &str| format!("device.driver == '{}' && {}", v1::DRIVER, v1::attribute(test));
    for (name, expression) in [
        ("nic", format!("device.driver == '{FOREIGN}'")),
        ("large-gpus", ours("type == 'gpu'")),
        ("ampere", ours("architecture == 'Ampere'")),
        ("either", ours("type == 'gpu' || true")),
        ("anything", "true".into()),
    ] {
        let spec = json!({"selectors": [{"cel": {"expression": expression}}]});
        world.create(build::object(kind::DEVICE_CLASS, name, spec)).await?;
    }
    let all = |class: &str| {
        let claim = v1::claim(class).gpu("first").request("all", class);
        claim.with_request(json!({"allocationMode": "All"}))
    };
    world.create(all(v1::MIG_CLASS)).await?;

    world.apply_all(manifests::read("manifests/admission/allocation-mode-all")?).await?;
    let is_refused = async || denied(world.create(all("anything")).await, CRASHES);
    let acts = async || world.delete(kind::V1_CLAIM, "anything").await.and(is_refused().await);
    world.until("the policy to act", acts).await?;

    for class in [v1::MIG_CLASS, "9g.90gb.mig.nvidia.com", "ampere", "either"] {
        denied(world.create(all(class)).await, CRASHES)?;
        denied(world.create(all(class).template()).await, CRASHES)?;
    }
    let choices = json!([
        {"name": "one", "deviceClassName": v1::GPU_CLASS},
        {"name": "all", "deviceClassName": v1::MIG_CLASS, "allocationMode": "All"},
    ]);
    let devices = json!({"requests": [{"name": "any", "firstAvailable": choices}]});
    denied(
        world.create(v1::claim("any").with(json!({"spec": {"devices": devices}}))).await,
        CRASHES,
    )?;

    let counted = v1::claim("counted").mig("slices", "1g.10gb").with_request(json!({"count": 2}));
    for claim in [all(v1::GPU_CLASS), all("nic"), all("large-gpus"), counted, v1::claim("empty")] {
        world.create(claim.clone().template()).await?;
        world.create(claim).await?;
    }
    let label = json!({"metadata": {"labels": {"from": "before"}}});
    world.patch(kind::V1_CLAIM, v1::MIG_CLASS, label).await?;
    let doctor = String::from_utf8(world.kubectl_gpu(&["doctor"]).await?.stdout)?;
    assert_says(&doctor, "warning  scheduler      gpu-dra-allocation-mode-all refuses claims");
    Ok(())
}
