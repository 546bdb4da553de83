//! Moving a cluster from NVIDIA's classic driver to gpu-dra, and back.

pub mod classic;

use std::collections::BTreeSet;
use std::sync::Mutex;

use gpu_dra_e2e::manifests::{items, name};
use gpu_dra_e2e::prelude::*;

use crate::plugin::{refusal, succeed};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![
        ControlPlane130:
            a_takeover_and_its_revert_survive_a_kill_after_every_request,
            daemons_that_already_run_wait_for_the_ledgers_and_a_revert_keeps_their_work;
        Kubelets: running_pods_keep_their_devices_and_release_them_later,
    ]
}

/// A pod that names a claim and is not scheduled until its gate is taken away.
fn gated_pod(name: &str) -> gpu_dra_e2e::build::Pod {
    pod(name)
        .claim("c0", name)
        .with(json!({"spec": {"schedulingGates": [{"name": "example.com/later"}]}}))
}

async fn running_pods_keep_their_devices_and_release_them_later(world: &World) -> Result<()> {
    classic::install(world, classic::best_crds()?).await?;
    let hardware = Spec::new().gpus(1, models::T4).mig_gpus(2, models::A100_SXM4_40GB);
    let mut node = classic::Node::new(world, "n1", &hardware).await?;
    node.give_gpu("whole", 0).await?;
    let slice = node.give_slice("slice", 1, "4g.20gb", 0).await?;
    node.promise_slice("late", 1, "2g.10gb", 4).await?;
    node.give_gpu("parent", 2).await?;
    let child = node.give_slice("child", 2, "1g.5gb", 3).await?;
    node.report("Ready").await?;
    let mut plugin = node.serve_kubelet()?;
    world.create(pod("whole").claim("c0", "whole")).await?;
    world.create(pod("slice").claim("c0", "slice")).await?;
    world.create(pod("family").claim("c0", "parent").claim("c1", "child")).await?;
    world.create(gated_pod("late")).await?;

    let (agent, machine) = (&node.agent, node.agent.machine());
    let smi = async |pod| world.exec(pod, "main", &["nvidia-smi", "-L"]).await;
    let whole = machine.gpu(0)?.uuid;
    let mut before = Vec::new();
    for (pod, uuid) in [("whole", Some(&*whole)), ("slice", slice.uuid()), ("family", child.uuid())]
    {
        let containers = world.running(pod).await?["status"]["containerStatuses"].take();
        let devices = smi(pod).await?;
        ensure!(devices.contains(uuid.context("a bare instance")?), "{pod} sees {devices}");
        before.push((pod, containers, devices));
    }

    plugin.shutdown().await;
    node.report("NotReady").await?;
    succeed(world, &["takeover"]).await?;
    world.start_controller(&[]).await?;
    agent.start(&[]).await?;
    agent.ready(world).await?;

    // New work goes around what was inherited, and what was only promised is cut where it was promised.
    world.mig_pod("new", &["1g.5gb"]).await?;
    let new = world.allocated_to("new", "c0").await?.allocation;
    assert_eq!(
        (&new.slices()[0].parent_uuid, new.slices()[0].placement.start),
        (&machine.gpu(1)?.uuid, 6)
    );
    world.patch(kind::POD, "late", json!({"spec": {"schedulingGates": null}})).await?;
    world.running("late").await?;
    let promised = machine.gpu(1)?.instances.remove(1);
    assert_eq!((&*promised.profile, promised.start), ("2g.10gb", 4));
    assert!(smi("late").await?.contains(promised.uuid().context("a bare instance")?));
    for (pod, containers, devices) in &before {
        assert_eq!(&world.running(pod).await?["status"]["containerStatuses"], containers);
        assert_eq!(&smi(pod).await?, devices);
    }

    // The kubelet starts a container again with the CDI id that it got from NVIDIA's plugin.
    let _ = world.exec("slice", "main", &["bash", "-c", "kill 1"]).await;
    world
        .wait_for(kind::POD, "slice", |pod| {
            pod["status"]["containerStatuses"][0]["restartCount"] == 1
        })
        .await?;
    world.running("slice").await?;
    assert_eq!(smi("slice").await?, before[1].2);
    assert_eq!([&machine.gpu(1)?.instances[0], &machine.gpu(2)?.instances[0]], [&slice, &child]);

    world.leave_nothing().await?;
    assert_eq!(machine.instances()?, []);
    Ok(())
}

async fn a_takeover_and_its_revert_survive_a_kill_after_every_request(world: &World) -> Result<()> {
    assert!(
        refusal(world, &["takeover"])
            .await?
            .contains("no NodeAllocationState v1alpha1 to take over")
    );
    classic::install(world, classic::minimal_crds()?).await?;
    let mut nodes = Vec::new();
    for name in ["a", "b"] {
        let mut node = classic::Node::new(
            world,
            name,
            &Spec::new().gpus(1, models::T4).mig_gpus(1, models::A30),
        )
        .await?;
        node.give_gpu(&format!("whole-{name}"), 0).await?;
        node.give_slice(&format!("slice-{name}"), 1, "2g.12gb", 2).await?;
        node.report("NotReady").await?;
        nodes.push(node);
    }
    nodes[1].report("Ready").await?;
    let saved = classic_objects(world).await?;

    let backup = world.cluster().dir().join("saved.json");
    let backup = backup.to_str().context("not UTF-8")?;
    let takeover = ["takeover", "--backup", backup, "--assume-stopped"];
    refusals_change_nothing(world, &takeover).await?;
    assert_eq!(classic_objects(world).await?, saved);

    kill_after_every_request(world, &takeover).await?;
    for (node, saved) in ["a", "b"].into_iter().zip(&saved.1) {
        let state = world.node_state(node).await?;
        let uids = saved["spec"]["allocatedClaims"]
            .as_object()
            .context("no ledger")?
            .keys()
            .collect::<BTreeSet<_>>();
        assert_eq!(state.spec.allocated_claims.keys().collect::<BTreeSet<_>>(), uids);
        for uid in uids {
            let prepared = &state.status.prepared_claims[uid];
            assert!(
                prepared.inherited
                    && prepared.allocation() == state.spec.allocated_claims[uid].allocation
            );
            assert_eq!(json!(prepared.mig), saved["spec"]["preparedClaims"][uid]["mig"]);
        }
    }
    for ours in gpu_dra_crds::definitions() {
        let installed = world.get(kind::CRD, name(&ours.object)).await?;
        assert_eq!(
            installed["spec"]["versions"][0]["subresources"],
            ours.object["spec"]["versions"][0]["subresources"]
        );
    }
    assert_eq!(succeed(world, &takeover).await?, "The takeover is already complete.\n");

    kill_after_every_request(world, &["takeover", "--revert", "--backup", backup]).await?;
    let mut expected = saved;
    expected.1[1]["status"] = "NotReady".into();
    assert_eq!(classic_objects(world).await?, expected);

    stop_halfway_and_revert(world, backup).await?;
    assert_eq!(classic_objects(world).await?, expected);
    Ok(())
}

/// The file is the only copy of the ledgers when somebody installs NVIDIA's CRD again.
async fn stop_halfway_and_revert(world: &World, backup: &str) -> Result<()> {
    let (takeover, revert) =
        (["takeover", "--backup", backup], ["takeover", "--backup", backup, "--revert"]);
    let interrupt = async |fault| {
        let plugin = world.new_plugin().await?;
        plugin.proxy().inject(Rule::new(fault, |request| request.method == http::Method::DELETE));
        plugin.start(&takeover).await?;
        ensure!(!plugin.exited().await?.success(), "it was not interrupted");
        Ok(())
    };
    interrupt(Fault::Disconnect).await?;
    assert_eq!(succeed(world, &revert).await?, "The takeover had changed nothing yet.\n");

    interrupt(Fault::KillClient).await?;
    classic::install(world, classic::minimal_crds()?).await?;
    assert!(refusal(world, &takeover).await?.contains("installed again halfway"));
    succeed(world, &revert).await.map(drop)
}

async fn refusals_change_nothing(world: &World, takeover: &[&str; 4]) -> Result<()> {
    assert!(refusal(world, &["status"]).await?.contains("`kubectl gpu takeover`"));
    assert!(refusal(world, &takeover[..3]).await?.contains("still reports Ready on b;"));
    assert!(refusal(world, &["takeover", "--revert"]).await?.contains("does not exist"));
    assert!(
        refusal(world, &["takeover", "--assume-stopped", "--backup", "missing/file"])
            .await?
            .contains("cannot write")
    );
    assert!(
        refusal(world, &["takeover", "--assume-stopped", "-n", "../x"])
            .await?
            .contains("cannot be a namespace")
    );

    let foreign = json!({
        "version": 1, "cluster": "other", "namespace": "gpu-dra", "phase": "Saved", "definitions": [], "nodeStates": [],
    });
    std::fs::write(world.cluster().dir().join("foreign.json"), foreign.to_string())?;
    assert!(
        refusal(world, &["takeover", "--backup", "foreign.json"])
            .await?
            .contains("belongs to another cluster")
    );

    let controller = world.create(pod("controller").script("nvidia-dra-controller -v 6")).await?;
    assert!(
        refusal(world, takeover)
            .await?
            .contains(&format!("still running, in pods {}/controller;", world.namespace()))
    );
    world.delete_pod(name(&controller)).await
}

/// Runs the plugin until it finishes, killing it each time that it makes a request it has not made before.
async fn kill_after_every_request(world: &World, arguments: &[&str]) -> Result<()> {
    let plugin = world.new_plugin().await?;
    let made = Mutex::new(BTreeSet::new());
    plugin.proxy().inject(Rule::new(Fault::KillClient, move |request| {
        let request = format!("{} {} {}", request.method, request.uri, request.json()["spec"]);
        made.lock().expect("not poisoned").insert(request)
    }));
    for kills in 0..100 {
        plugin.start(arguments).await?;
        if let Some(code) = plugin.exited().await?.code() {
            ensure!(
                code == 0 && kills >= 10,
                "it exited with {code} after {kills} kills: {}",
                plugin.log()
            );
            return Ok(());
        }
    }
    bail!("it makes no progress")
}

/// The classic CRD's spec, and its objects less what the API server adds.
async fn classic_objects(world: &World) -> Result<(Value, Vec<Value>)> {
    let content = |state: &Value| json!({"name": name(state), "owners": state["metadata"]["ownerReferences"], "spec": state["spec"], "status": state["status"]});
    let states = world.in_namespace(classic::NAMESPACE).list(classic::STATE).await?;
    Ok((
        world.get(kind::CRD, classic::STATE_CRD).await?["spec"].take(),
        states.iter().map(content).collect(),
    ))
}

async fn daemons_that_already_run_wait_for_the_ledgers_and_a_revert_keeps_their_work(
    world: &World,
) -> Result<()> {
    classic::install(world, classic::best_crds()?).await?;
    let mut node = classic::Node::new(world, "a", &Spec::new().mig_gpus(1, models::A30)).await?;
    let kept = node.give_slice("kept", 0, "2g.12gb", 0).await?;
    node.give_slice("ended", 0, "1g.6gb", 2).await?;
    node.report("NotReady").await?;
    for name in ["kept", "ended"] {
        world.create(gated_pod(name)).await?;
    }
    // Were the node ready too early, the idle instance of `kept` would be offered to this pod.
    world.mig_pod("new", &["2g.12gb"]).await?;
    let crds = world.list(kind::CRD).await?;

    let (agent, controller) = (&node.agent, world.start_controller(&[]).await?);
    agent.start(&[]).await?;
    let plugin = world.new_plugin().await?;
    let backup = world.cluster().dir().join("gpu-dra-takeover.json");
    let restore = plugin
        .proxy()
        .inject(Rule::new(Fault::Hold, |request| request.writes("nodeallocationstates")));
    plugin.start(&["takeover", "--backup", backup.to_str().context("not UTF-8")?]).await?;
    let is_turned_away = |request: &Seen| {
        request.writes("nodeallocationstates/status") && request.status == Some(404)
    };
    world
        .until("the agent to try to report", async || {
            (agent.proxy().count(is_turned_away) > 0).then_some(()).context("it has not")
        })
        .await?;
    restore.lift();
    ensure!(plugin.exited().await?.success(), "{}", plugin.log());
    agent.ready(world).await?;

    world.delete_pod("ended").await?;
    world.delete(kind::CLAIM, "ended").await?;
    assert_eq!(world.allocated_to("new", "c0").await?.allocation.slices()[0].placement.start, 2);
    let new = world.claim_of("new", "c0").await?;
    world
        .until("the new claim to be prepared", async || {
            let prepared = world.node_state("a").await?.status.prepared_claims;
            ensure!(
                prepared.values().flat_map(|it| &it.claim_info).any(|claim| claim.name == new),
                "only {prepared:?}"
            );
            Ok(())
        })
        .await?;

    assert!(refusal(world, &["takeover", "--revert"]).await?.contains("gpu-dra is still running"));
    controller.stop().await?;
    agent.stop().await?;
    succeed(world, &["takeover", "--revert"]).await?;

    let instances = agent.machine().instances()?;
    assert_eq!((instances.len(), &instances[0]), (2, &kept));
    let spec = classic_objects(world).await?.1.remove(0)["spec"].take();
    let ledger = spec["allocatedClaims"].as_object().context("no ledger")?;
    let uuid_of = |uid: &str| {
        items(&spec["preparedClaims"][uid]["mig"]["devices"])
            .first()
            .and_then(|it| it["uuid"].as_str())
    };
    let held: BTreeSet<_> = ledger
        .iter()
        .map(|(uid, entry)| (entry["claimInfo"]["name"].as_str(), uuid_of(uid)))
        .collect();
    assert_eq!(held, [(Some("kept"), kept.uuid()), (Some(&*new), instances[1].uuid())].into());
    for before in crds {
        assert_eq!(world.get(kind::CRD, name(&before)).await?["spec"], before["spec"]);
    }
    Ok(())
}
