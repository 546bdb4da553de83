//! The controller beside the real scheduler's allocator, and on a cluster with neither API.

use std::time::Duration;

use gpu_dra_e2e::manifests::name;
use gpu_dra_e2e::{build, prelude::*};

use crate::allocation::{a100s, stays_silent};
use crate::monitoring::{get, start};

const COMPONENT: &str = "gpu-dra-controller";
const SMALL_CLASS: &str = "1g.10gb.mig.nvidia.com";

pub fn scenarios() -> Vec<Scenario> {
    scenarios![
        V1ControlPlane:
            allocations_show_in_the_ledger_the_metrics_and_the_uninstall_check,
            classes_follow_the_profiles_and_go_with_the_chart,
            waiting_pods_are_told_why_once_and_others_nothing,
            selectors_are_read_as_the_scheduler_reads_them,
            a_pod_that_the_scheduler_overlooks_is_told_the_way_out,
            the_controller_stops_and_resumes_with_its_api;
        V1Kubelets:
            a_pod_hears_of_a_wrong_configuration_and_of_a_failed_gpu;
        V1DefaultGates:
            gates_that_are_off_are_named_and_cause_no_loop;
        V1Capacity:
            distinct_attributes_capacity_and_taints_are_read_as_the_scheduler_reads_them;
        ControlPlane130:
            the_controller_stops_and_resumes_with_its_api;
        NoDra:
            both_daemons_stay_up_and_say_what_is_needed,
    ]
}

/// The controller's Events about a pod, as `Reason: message`.
async fn told(world: &World, pod: &str) -> Result<Vec<String>> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let events = world.list(kind::EVENT).await?.into_iter();
    let ours = events
        .filter(|it| it["source"]["component"] == COMPONENT && it["involvedObject"]["name"] == pod);
    Ok(ours.map(|it| format!("{}: {}", text(&it["reason"]), text(&it["message"]))).collect())
}

/// Waits until the pod has been told one thing, with this reason and these words.
async fn is_told(world: &World, pod: &str, reason: &str, words: &str) -> Result<()> {
    world
        .until(&format!("{reason} for {pod}"), async || {
            let told = told(world, pod).await?;
            ensure!(
                matches!(&told[..], [it] if it.starts_with(reason) && it.contains(words)),
                "{told:#?}"
            );
            Ok(())
        })
        .await
}

async fn pod_with(world: &World, pod: &str, claim: impl Into<Value>) -> Result<()> {
    world.create(claim).await?;
    world.create(world.pod(pod).claim("c", pod)).await.map(drop)
}

async fn plain_pod(world: &World, pod: &str, resource: &str) -> Result<()> {
    world.create(world.pod(pod).limit(resource, 1)).await.map(drop)
}

async fn class(world: &World, class: &str) -> Result<Value> {
    world.wait_for(kind::DEVICE_CLASS, class, |_| true).await
}

async fn serves(world: &World, address: &str, path: &str, code: u16, words: &str) -> Result<()> {
    world
        .until(&format!("{words:?} at {path}"), async || {
            let (own, body) = get(address, path, None)?;
            ensure!(own == code && body.contains(words), "{own}: {body}");
            Ok(())
        })
        .await
}

async fn allocations_show_in_the_ledger_the_metrics_and_the_uninstall_check(
    world: &World,
) -> Result<()> {
    let check_uninstall = async || {
        let check = world.new_controller().await?;
        check.start(&["check-uninstall"]).await?;
        anyhow::Ok((check.exited().await?.success(), check.log()))
    };
    world.add_node("a", &a100s(1).gpus(1, models::T4)).await?;
    let info = json!({"namespace": "ml", "name": "old", "uid": "old"});
    let entry = json!({"claimInfo": info, "gpu": {"devices": [{"uuid": "GPU-0"}]}});
    let classic = json!({"spec": {"allocatedClaims": {"old": entry}, "migModes": {"GPU-0": true}}});
    let driver = world.in_driver_namespace();
    driver.patch(kind::NODE_STATE, "a", classic).await?;
    let controller = world.new_controller().await?;
    let address = start(&controller).await?;

    pod_with(world, "p", v1::claim("p").gpu("gpu").mig("slice", "3g.40gb")).await?;
    let given = world.allocated("p").await?.allocation;
    let uid = world.get(kind::V1_CLAIM, "p").await?["metadata"]["uid"].take();
    let mirrored = async || {
        let spec = world.node_state("a").await?.spec;
        let entries: Vec<_> = spec.allocated_claims.values().collect();
        let [entry] = entries[..] else { bail!("{spec:?}") };
        ensure!(spec.mig_modes.is_empty() && entry.claim_info.uid == uid, "{spec:?}");
        ensure!(
            (&entry.allocation.gpu, &entry.allocation.mig) == (&given.gpu, &given.mig),
            "{spec:?}"
        );
        Ok(())
    };
    world.until("the claim to be mirrored", mirrored).await?;
    for line in ["gpu_dra_gpus{state=\"used\"} 1", "gpu_dra_profile_used{profile=\"3g.40gb\"} 1"] {
        serves(world, &address, "/metrics", 200, line).await?;
    }
    stays_silent(world, &controller).await?;
    let (passed, printed) = check_uninstall().await?;
    ensure!(!passed && printed.contains("/p on node a, used by p\n"), "{printed}");

    world.delete_pod("p").await?;
    driver.wait_for(kind::NODE_STATE, "a", |it| it["spec"]["allocatedClaims"] == json!({})).await?;
    let (passed, printed) = check_uninstall().await?;
    ensure!(passed, "{printed}");
    Ok(())
}

async fn classes_follow_the_profiles_and_go_with_the_chart(world: &World) -> Result<()> {
    let mut theirs = world.get(kind::DEVICE_CLASS, v1::MIG_CLASS).await?["spec"].take();
    theirs["extendedResourceName"] = "nvidia.com/mig-7g.80gb".into();
    let theirs = world.create(build::object(kind::DEVICE_CLASS, "theirs", theirs)).await?;
    world.add_node("a", &a100s(1)).await?;
    world.add_node("b", &Spec::new().mig_gpus(1, models::A30)).await?;
    world.start_controller(&[]).await?;
    for (name, resource) in [
        (SMALL_CLASS, json!("nvidia.com/mig-1g.10gb")),
        ("1g.10gb.me.mig.nvidia.com", json!("nvidia.com/mig-1g.10gb.me")),
        ("1g.6gb.mig.nvidia.com", json!("nvidia.com/mig-1g.6gb")),
        ("7g.80gb.mig.nvidia.com", Value::Null),
    ] {
        let class = class(world, name).await?;
        ensure!(class["spec"]["extendedResourceName"] == resource, "{class}");
    }
    plain_pod(world, "p", "nvidia.com/mig-1g.10gb.me").await?;
    let given = world.allocated(&world.plain_claim_of("p").await?).await?.allocation;
    ensure!(given.slices()[0].profile == "1g.10gb+me", "{given:?}");

    world.create(v1::claim("keeper").request("r", "2g.12gb.mig.nvidia.com")).await?;
    world.delete(kind::NODE, "b").await?;
    let patient = world.with_patience(Duration::from_secs(90));
    patient.gone(kind::DEVICE_CLASS, "1g.6gb.mig.nvidia.com").await?;
    world.get(kind::DEVICE_CLASS, "2g.12gb.mig.nvidia.com").await?;
    world.delete(kind::V1_CLAIM, "keeper").await?;
    world.gone(kind::DEVICE_CLASS, "2g.12gb.mig.nvidia.com").await?;

    world.delete(kind::DEVICE_CLASS, v1::MIG_CLASS).await?;
    let only_others_remain = async || {
        let classes = world.list(kind::DEVICE_CLASS).await?;
        let names: Vec<_> = classes.iter().map(name).collect();
        ensure!(names == [v1::GPU_CLASS, "theirs"], "{names:?}");
        Ok(())
    };
    patient.until("our classes to be collected", only_others_remain).await?;
    world.throughout(Duration::from_secs(2), only_others_remain).await?;
    ensure!(world.get(kind::DEVICE_CLASS, "theirs").await? == theirs);
    ensure!(told(world, "p").await?.is_empty());
    Ok(())
}

async fn waiting_pods_are_told_why_once_and_others_nothing(world: &World) -> Result<()> {
    world.add_node("a", &a100s(1)).await?;
    world.add_node("off", &Spec::new().gpus(1, models::A30)).await?;
    let controller = world.start_controller(&[]).await?;
    class(world, SMALL_CLASS).await?;
    let tenants: Vec<_> = (0..7).map(|number| format!("t{number}")).collect();
    for pod in &tenants {
        plain_pod(world, pod, "nvidia.com/mig-1g.10gb").await?;
    }
    let mut by_start = Vec::new();
    for pod in &tenants {
        let given = world.allocated(&world.plain_claim_of(pod).await?).await?.allocation;
        by_start.push((given.slices()[0].placement.start, pod));
    }
    world.mig_pod("unknown", &["1g.5gb"]).await?;
    plain_pod(world, "plain-unknown", "nvidia.com/mig-9g.90gb").await?;
    world.create(world.pod("off").limit("nvidia.com/mig-1g.10gb", 1).only_on("off")).await?;
    world.mig_pod("full", &["1g.10gb"]).await?;
    plain_pod(world, "plain-full", "nvidia.com/mig-1g.10gb").await?;
    pod_with(world, "typo", v1::claim("typo").request("r", "gpus.nvidia.com")).await?;
    let expected = [
        ("unknown", "UnknownProfile", "the closest is 1g.10gb"),
        ("plain-unknown", "UnknownProfile", "request \"nvidia.com/mig-9g.90gb\""),
        ("off", "MigDisabled", "A30"),
        ("full", "Full", "has room for 1g.10gb"),
        ("plain-full", "Full", "has room for 1g.10gb"),
        ("typo", "MissingClass", "gpus.nvidia.com"),
    ];
    for (pod, reason, words) in expected {
        is_told(world, pod, reason, words).await?;
    }

    // What is freed goes to the two that wait, and then leaves gaps that are no use to a 2g.
    by_start.sort();
    for (_, pod) in by_start.iter().filter(|(start, _)| start % 2 == 0) {
        world.delete_pod(pod).await?;
    }
    world.bound("full").await?;
    world.bound("plain-full").await?;
    world.mig_pod("wide", &["2g.20gb"]).await?;
    is_told(world, "wide", "Fragmented", "not at a position").await?;
    stays_silent(world, &controller).await?;
    for (pod, reason, words) in expected {
        is_told(world, pod, reason, words).await?;
    }
    for pod in &tenants {
        ensure!(told(world, pod).await?.is_empty(), "{pod} was warned");
    }
    Ok(())
}

/// Each claim is either bound by the scheduler, or turned down by it and explained by us.
async fn selectors_are_read_as_the_scheduler_reads_them(world: &World) -> Result<()> {
    world.add_node("a", &a100s(2).gpus(2, models::T4)).await?;
    world.start_controller(&[]).await?;
    let cel = |name, expression: &str| {
        let expression = expression.replace('$', "device.attributes['gpu.nvidia.com']");
        v1::claim(name).request("r", v1::MIG_CLASS).selector(&expression)
    };
    let memory = |at_least| {
        format!("device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('{at_least}')) >= 0")
    };
    let choice = |name, profile| {
        let expression = format!("{} == '{profile}'", v1::attribute("profile"));
        json!({"name": name, "deviceClassName": v1::MIG_CLASS, "selectors": [{"cel": {"expression": expression}}]})
    };
    let either = |name| {
        let request = json!({"name": "r", "firstAvailable": [choice("a", "9g.90gb"), choice("b", "4g.40gb")]});
        v1::claim(name).with(json!({"spec": {"devices": {"requests": [request]}}}))
    };
    let all = |name| v1::claim(name).gpu("r").with_request(json!({"allocationMode": "All"}));
    let pair = |name| v1::claim(name).mig("r", "3g.40gb").with_request(json!({"count": 2}));
    let cases = [
        (either("first"), None),
        (either("second"), None),
        (either("third"), Some(("Fragmented", "4g.40gb"))),
        (pair("tied").same_parent(), Some(("NotTogether", "parentUUID"))),
        (cel("huge", &memory("100Gi")), Some(("SelectorMatchesNothing", "Found: memory"))),
        (cel("typo", "$.profil == '1g.10gb'"), Some(("InvalidParameters", "\"profil\""))),
        (cel("large", &memory("50Gi")), Some(("Full", "7g.80gb"))),
        (
            cel(
                "bound",
                "cel.bind(it, $, it.?numaNode.orValue(0) >= 0 && it.profile == '4g.40gb')",
            ),
            Some(("Fragmented", "4g.40gb")),
        ),
        (
            cel("new", "$.cudaComputeCapability.isGreaterThan(semver('8.0.0'))"),
            Some(("SelectorMatchesNothing", "8.0.0")),
        ),
        (pair("loose"), None),
        (v1::claim("one").gpu("r"), None),
        (all("all"), Some(("Full", "allocationMode All"))),
    ];
    for (claim, expected) in cases {
        let claim = Value::from(claim);
        let pod = name(&claim).to_owned();
        pod_with(world, &pod, claim).await?;
        match expected {
            Some((reason, words)) => is_told(world, &pod, reason, words).await?,
            None => world.bound(&pod).await.map(drop)?,
        }
        ensure!(
            told(world, &pod).await?.len() == usize::from(expected.is_some()),
            "{pod} was warned"
        );
        // The scheduler would try it again and again.
        if expected.is_some() {
            world.delete_pod(&pod).await?;
        }
    }
    Ok(())
}

/// Both faults are those of Kubernetes 1.34.3. No claim, however odd, may stop the controller.
async fn distinct_attributes_capacity_and_taints_are_read_as_the_scheduler_reads_them(
    world: &World,
) -> Result<()> {
    world.add_node("a", &a100s(2).gpus(2, models::T4)).await?;
    world.start_controller(&[]).await?;
    let taint = json!({"key": "repair", "value": "fan", "effect": "NoSchedule"});
    let devices = json!({"pool": "gpu.nvidia.com/a", "device": "gpu-2"});
    let rule = json!({"deviceSelector": devices, "taint": taint});
    world.create(build::object(kind::TAINT_RULE, "repair", rule)).await?;
    let apart = |name, count, attribute: &str| {
        let constraints = json!([{"distinctAttribute": format!("gpu.nvidia.com/{attribute}")}]);
        let claim =
            (0..count).fold(v1::claim(name), |claim, n| claim.mig(&format!("r{n}"), "1g.10gb"));
        claim.with(json!({"spec": {"devices": {"constraints": constraints}}}))
    };
    let needing = |name, capacity: &str, amount| {
        let claim = v1::claim(name).request("r", v1::MIG_CLASS);
        claim.with_request(json!({"capacity": {"requests": {capacity: amount}}}))
    };
    let both = |name, key| {
        let tolerations = json!([{"key": key, "operator": "Exists"}]);
        v1::claim(name).gpu("r").with_request(json!({"count": 2, "tolerations": tolerations}))
    };
    let cases = [
        (apart("two", 2, "parentUUID"), None),
        (apart("lacking", 2, "lanes"), Some(("NotTogether", "distinctAttribute"))),
        // There are two such GPUs, but 1.34.3 takes equal values for distinct ones.
        (apart("three", 3, "parentUUID"), None),
        (needing("enough", "memory", "8Gi"), None),
        // 1.34.3 overlooks a device that has enough if one with less comes before it.
        (needing("overlooked", "memory", "30Gi"), Some(("NotScheduled", "it lacks no GPU"))),
        (v1::claim("half").mig("r", "3g.40gb"), None),
        (needing("large", "memory", "50Gi"), Some(("Full", "7g.80gb"))),
        (needing("huge", "memory", "90Gi"), Some(("SelectorMatchesNothing", "memory 90Gi"))),
        (needing("odd", "lanes", "1"), Some(("SelectorMatchesNothing", "lanes 1"))),
        (both("careful", "other"), Some(("DeviceTainted", "repair=fan:NoSchedule"))),
        (both("tolerant", "repair"), None),
    ];
    for (claim, expected) in cases {
        let claim = Value::from(claim);
        let pod = name(&claim).to_owned();
        pod_with(world, &pod, claim).await?;
        if let Some((reason, words)) = expected {
            is_told(world, &pod, reason, words).await?;
            ensure!(world.node_of(&pod).await?.is_none(), "the scheduler has placed {pod}");
            world.delete_pod(&pod).await?;
        } else {
            world.bound(&pod).await?;
            ensure!(told(world, &pod).await?.is_empty(), "{pod} was warned");
        }
    }
    world.delete(kind::TAINT_RULE, "repair").await
}

async fn a_pod_that_the_scheduler_overlooks_is_told_the_way_out(world: &World) -> Result<()> {
    let deep = (0..200).fold(json!(1), |inner, _| json!({"a": inner}));
    let deep = v1::claim("deep").gpu("r").config(&[], deep);
    // The reply is too deep for this client as well.
    _ = world.create(deep).await;
    world.add_node("a", &a100s(2)).await?;
    world.add_node("b", &Spec::new().mig_gpus(1, models::A30)).await?;
    let slices =
        |name, count| v1::claim(name).mig("r", "1g.10gb").with_request(json!({"count": count}));
    let on_gpu = |index| format!("{} == {index}", v1::attribute("index"));
    pod_with(world, "six", slices("six", 6).selector(&on_gpu(0))).await?;
    world.bound("six").await?;
    pod_with(world, "tied", slices("tied", 2).same_parent()).await?;
    plain_pod(world, "early", "nvidia.com/mig-1g.6gb").await?;
    world.event("early", "FailedScheduling").await?;
    world.create(world.pod("deep").claim("c", "deep").only_on("none")).await?;
    world.start_controller(&[]).await?;

    is_told(world, "deep", "InvalidParameters", "its configuration is wrong").await?;
    is_told(world, "early", "NotScheduled", "create the pod again").await?;
    is_told(world, "tied", "NotScheduled", "parentUUID").await?;
    let advice = told(world, "tied").await?.remove(0);
    let (_, selector) = advice.trim_end_matches('.').split_once("the selector ").context("none")?;
    pod_with(world, "advised", slices("advised", 2).selector(selector).same_parent()).await?;
    plain_pod(world, "again", "nvidia.com/mig-1g.6gb").await?;
    world.bound("advised").await?;
    world.bound("again").await?;
    world.delete_pod("deep").await?;
    _ = world.delete(kind::V1_CLAIM, "deep").await;
    Ok(())
}

async fn the_controller_stops_and_resumes_with_its_api(world: &World) -> Result<()> {
    world.add_node("a", &a100s(1)).await?;
    let controller = world.new_controller().await?;
    let address = start(&controller).await?;
    serves(world, &address, "/metrics", 200, "gpu_dra_leader 1").await?;

    let is_dra = |it: &Seen| it.uri.path().starts_with("/apis/resource.k8s.io/");
    let gone = controller.proxy().inject(Rule::new(Fault::Status(404), is_dra));
    controller.proxy().expire_watches();
    serves(world, &address, "/readyz", 503, "serves neither").await?;
    serves(world, &address, "/metrics", 200, "gpu_dra_leader 0").await?;

    world.mig_pod("p", &["1g.10gb"]).await?;
    gone.lift();
    serves(world, &address, "/readyz", 200, "ok").await?;
    let has_entry =
        |it: &Value| it["spec"]["allocatedClaims"].as_object().is_some_and(|it| it.len() == 1);
    world.in_driver_namespace().wait_for(kind::NODE_STATE, "a", has_entry).await.map(drop)
}

async fn a_pod_hears_of_a_wrong_configuration_and_of_a_failed_gpu(world: &World) -> Result<()> {
    let agent = world.start_agent("n1", &Spec::new().gpus(3, models::T4)).await?;
    world.start_controller(&[]).await?;
    let sharing = |pod, sharing| v1::claim(pod).gpu("r").sharing("GpuConfig", &[], sharing);
    pod_with(world, "typo", sharing("typo", json!({"stratgey": "MPS"}))).await?;
    is_told(world, "typo", "InvalidParameters", "stratgey").await?;
    pod_with(
        world,
        "kind",
        v1::claim("kind").gpu("r").sharing("MigDeviceConfig", &["r"], json!({})),
    )
    .await?;
    is_told(world, "kind", "PrepareFailed", "does not apply to a whole GPU").await?;

    plain_pod(world, "p", "nvidia.com/gpu").await?;
    world.running("p").await?;
    let given = world.allocated(&world.plain_claim_of("p").await?).await?.allocation;
    let status = world.node_state("n1").await?.status;
    let gpu = status.gpus().find(|it| it.uuid == given.gpus()[0].uuid).context("no such GPU")?;
    agent.machine().raise_xid(gpu.index as usize, 48, None)?;
    is_told(world, "p", "DeviceUnhealthy", &gpu.uuid).await
}

async fn gates_that_are_off_are_named_and_cause_no_loop(world: &World) -> Result<()> {
    let agent = world.new_agent("a", &a100s(1)).await?;
    agent.machine().cut(0, "3g.40gb", 4)?;
    agent.start(&[]).await?;
    agent.ready(world).await?;
    let controller = world.start_controller(&[]).await?;
    ensure!(class(world, SMALL_CLASS).await?["spec"]["extendedResourceName"].is_null());
    world.mig_pod("exists", &["3g.40gb"]).await?;
    world.bound("exists").await?;
    world.mig_pod("uncut", &["1g.10gb"]).await?;
    is_told(world, "uncut", "FeatureGateOff", "DRAPartitionableDevices").await?;
    plain_pod(world, "plain", "nvidia.com/mig-1g.10gb").await?;
    is_told(world, "plain", "FeatureGateOff", "DRAExtendedResource").await?;
    let rewrites = controller.proxy().count(|it| it.writes("deviceclasses") && !it.name.is_empty());
    ensure!(rewrites == 0, "classes were rewritten {rewrites} times");
    stays_silent(world, &controller).await
}

async fn both_daemons_stay_up_and_say_what_is_needed(world: &World) -> Result<()> {
    const NEEDED: &str = "needs Kubernetes 1.34 or later, or 1.27 to 1.30";
    let (controller, agent) =
        (world.new_controller().await?, world.new_agent("a", &a100s(1)).await?);
    for daemon in [&controller, &*agent] {
        let address = start(daemon).await?;
        serves(world, &address, "/readyz", 503, NEEDED).await?;
        serves(world, &address, "/healthz", 200, "ok").await?;
        daemon.logged(NEEDED).await?;
    }
    let ready = world.until("the agent's report", async || {
        world.node_state("a").await?.status.condition("Ready").cloned().context("it has none")
    });
    ensure!(ready.await?.reason == "NoDraApi");
    let still_up = async || {
        ensure!(controller.is_running() && agent.is_running());
        ensure!(controller.log().matches(NEEDED).count() == 1, "{}", controller.log());
        Ok(())
    };
    world.throughout(Duration::from_secs(3), still_up).await?;

    let check = world.new_controller().await?;
    check.start(&["check-uninstall"]).await?;
    ensure!(check.exited().await?.success(), "{}", check.log());
    Ok(())
}
