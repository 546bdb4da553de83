//! Our choice of node must never cost a pod its place.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use gpu_dra_e2e::build::{HOSTNAME, Pod};
use gpu_dra_e2e::prelude::*;

use crate::allocation::{a100s, counted_controller, gpu_of};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![
        ControlPlane:
            bursts_bind_wherever_the_scheduler_alone_would_find_room,
            a_pick_that_the_scheduler_refuses_is_withdrawn_and_negotiated,
            placement_scheduler_follows_the_selected_node;
        ControlPlane130:
            a_pick_that_is_never_bound_is_given_back,
            the_one_node_with_room_is_found_among_hundreds,
            a_burst_is_packed_onto_few_gpus,
    ]
}

fn apart_from(app: &str) -> Value {
    let term = json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": HOSTNAME});
    json!({"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}})
}

/// Each kind of pod fits only if it is spread over the nodes, while packing would use one.
async fn bursts_bind_wherever_the_scheduler_alone_would_find_room(world: &World) -> Result<()> {
    world.add_node(node("n1").cpu("8"), &a100s(4)).await?;
    world.add_node(node("n2").cpu("8"), &a100s(4)).await?;
    world.add_node(node("n3").cpu("8").label("pool", "own"), &a100s(4)).await?;
    world.add_node(node("a-tainted").taint("private"), &a100s(4)).await?;
    world.start_controller(&[]).await?;
    let slice = world.mig_template("1g.10gb").await?;
    let spread = json!({"spec": {"topologySpreadConstraints": [{
        "maxSkew": 1, "topologyKey": HOSTNAME, "whenUnsatisfiable": "DoNotSchedule",
        "nodeTaintsPolicy": "Honor", "labelSelector": {"matchLabels": {"app": "spread"}},
    }]}});
    let tolerant = json!({"spec": {"tolerations": [{"key": "private", "operator": "Exists"}]}});
    type Shape<'a> = &'a dyn Fn(Pod) -> Pod;
    let kinds: [(&str, Shape, &[usize]); 6] = [
        ("cpu", &|pod| pod.cpu("4"), &[2, 2, 2]),
        (
            "port",
            &|pod| pod.with_container(json!({"ports": [{"containerPort": 80, "hostPort": 80}]})),
            &[1, 1, 1],
        ),
        ("apart", &|pod| pod.with(apart_from("apart")), &[1, 1, 1]),
        ("spread", &|pod| pod.with(spread.clone()), &[1, 1, 1]),
        ("selector", &|pod| pod.with(json!({"spec": {"nodeSelector": {"pool": "own"}}})), &[3]),
        ("tolerant", &|pod| pod.with(tolerant.clone()).cpu("16"), &[3]),
    ];
    let names = |app: &str, expected: &[usize]| -> Vec<_> {
        (0..expected.iter().sum()).map(|index: usize| format!("{app}-{index}")).collect()
    };
    for (app, shape, expected) in kinds {
        let pods = names(app, expected)
            .into_iter()
            .map(|name| shape(pod(&name).label("app", app).template("gpu", &slice)));
        try_join_all(pods.map(|pod| world.create(pod))).await?;
    }
    for (app, _, expected) in kinds {
        let mut by_node = BTreeMap::<_, usize>::new();
        for name in names(app, expected) {
            *by_node.entry(world.bound(&name).await?).or_default() += 1;
        }
        assert_eq!(Vec::from_iter(by_node.into_values()), expected, "{app}");
    }
    world.leave_nothing().await
}

/// Makes `n1` a wrong pick in a way that the controller cannot see: a pod that is there already
/// will not have the newcomer beside it.
async fn pod_that_n1_repels(world: &World, flags: &[&str]) -> Result<()> {
    let controller = world.new_controller().await?;
    let slice = world.mig_template("2g.20gb").await?;
    world.create(pod("p").label("app", "new").template("a", &slice).template("b", &slice)).await?;
    world.wait_for(kind::CONTEXT, "p", |_| true).await?;
    world.create(pod("resident").with(apart_from("new")).only_on("n1")).await?;
    world.bound("resident").await?;
    controller.start(flags).await?;
    controller.logged("withdrawing").await
}

async fn a_pick_that_the_scheduler_refuses_is_withdrawn_and_negotiated(
    world: &World,
) -> Result<()> {
    world.add_node("n1", &a100s(1)).await?;
    world.add_node("n2", &a100s(1)).await?;
    pod_that_n1_repels(world, &["--bind-timeout", "3600"]).await?;

    assert_eq!(world.bound("p").await?, "n2");
    let claim = world.get(kind::CLAIM, &world.claim_of("p", "a").await?).await?;
    let note = claim["metadata"]["annotations"][gpu_dra_crds::names::REFUSED_ANNOTATION].as_str();
    ensure!(note.is_some_and(|note| note.ends_with("/n1")), "the note is {note:?}");
    assert!(world.node_state("n1").await?.spec.allocated_claims.is_empty());
    world.leave_nothing().await
}

async fn a_pick_that_is_never_bound_is_given_back(world: &World) -> Result<()> {
    world.add_node("n1", &a100s(1)).await?;
    pod_that_n1_repels(world, &["--bind-timeout", "3"]).await?;
    world.event("p", "PlacementTimedOut").await?;

    world.mig_pod("other", &["7g.80gb"]).await?;
    world.bound("other").await?;
    world.delete_pod("other").await?;
    world.delete_pod("resident").await?;
    world.bound("p").await?;
    world.leave_nothing().await
}

async fn placement_scheduler_follows_the_selected_node(world: &World) -> Result<()> {
    world.add_node(node("n1").cpu("4"), &a100s(1)).await?;
    world.add_node("n2", &a100s(1)).await?;
    world.add_node("no-gpu", &Spec::new()).await?;
    world.start_controller(&["--placement", "scheduler"]).await?;
    let slice = world.mig_template("1g.10gb").await?;
    world.create(pod("first").template("a", &slice).only_on("n1")).await?;
    world.bound("first").await?;

    // Packing would take n1. The scheduler prefers the node with more CPU to spare.
    world.create(pod("second").template("a", &slice).template("b", &slice).cpu("3")).await?;
    assert_eq!(world.bound("second").await?, "n2");
    world.leave_nothing().await
}

async fn the_one_node_with_room_is_found_among_hundreds(world: &World) -> Result<()> {
    world.spoil_cluster();
    let unfit = Spec::new().gpus(1, models::T4);
    for batch in 0..10 {
        let names: Vec<_> = (0..30).map(|index| format!("n{batch}-{index}")).collect();
        try_join_all(names.iter().map(|name| world.add_node(name.as_str(), &unfit))).await?;
    }
    world.add_node("roomy", &a100s(1)).await?;
    world.mig_template("1g.10gb").await?;
    let controller = counted_controller(world).await?;
    // The scheduler samples another part of the cluster for each pod.
    let pods = ["a", "b", "c", "d"];
    try_join_all(pods.map(|name| world.mig_pod(name, &["1g.10gb"]))).await?;
    assert_eq!(try_join_all(pods.map(|name| world.bound(name))).await?, ["roomy"; 4]);
    assert_eq!(
        controller.proxy().count(|seen| seen.is_work() && seen.resource != "nodeallocationstates"),
        2 * 4
    );
    Ok(())
}

async fn a_burst_is_packed_onto_few_gpus(world: &World) -> Result<()> {
    for index in 0..4 {
        world.add_node(format!("n{index}").as_str(), &a100s(8)).await?;
    }
    world.start_controller(&[]).await?;
    let mix = ["1g.10gb", "2g.20gb", "1g.10gb", "3g.40gb", "1g.10gb", "2g.20gb", "1g.10gb"];
    let pods: Vec<_> = (0..35).map(|index| format!("p{index}")).collect();
    for (name, profile) in pods.iter().zip(mix.iter().cycle()) {
        world.mig_pod(name, &[profile]).await?;
    }
    try_join_all(pods.iter().map(|name| world.bound(name))).await?;
    let gpus =
        BTreeSet::from_iter(try_join_all(pods.iter().map(|name| gpu_of(world, name, "c0"))).await?);
    ensure!(gpus.len() <= 9, "55 compute slices need 8 GPUs, and took {}", gpus.len());
    world.leave_nothing().await
}
