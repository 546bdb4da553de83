use super::world::*;
use gpu_dra_engine::WorkloadStatus;

/// The devices, as `gpu` or `profile@gpu`, or the reason why there are none.
fn short(status: WorkloadStatus) -> String {
    let placed = match status {
        WorkloadStatus::Fits(placed) | WorkloadStatus::Allocated(placed) => placed,
        WorkloadStatus::Stuck(cause) => return cause.reason.name().into(),
        WorkloadStatus::NotOurs => return "not ours".into(),
    };
    let devices = placed.devices.iter().flat_map(|(_, it)| {
        let slices = it.slices().iter().map(|it| format!("{}@{}", it.profile, it.parent_uuid));
        it.gpus().iter().map(|gpu| gpu.uuid.clone()).chain(slices)
    });
    Vec::from_iter(devices).join(" ")
}

fn gets(world: &mut World, devices: Value) -> String {
    world.delete(Kind::Claim, "p");
    world.new_pod("p", devices);
    short(world.advisor().status(&WorkloadId::Pod(key("p"))))
}

#[test]
fn each_kind_of_request_is_placed() {
    let mut world = World::new(&[true, true, false, false]);
    world.tenant("gpu-0-mig-4g40gb-0");
    let mut gets = |devices| gets(&mut world, devices);
    let two = exactly(&[with(slice("3g.40gb"), json!({"count": 2}))]);
    assert_eq!(gets(on_one_gpu(two)), "3g.40gb@n1-1 3g.40gb@n1-1");
    assert_eq!(
        gets(first_available(&[slice("9g.90gb"), slice("7g.80gb"), from(GPU, &[])])),
        "7g.80gb@n1-1"
    );
    assert_eq!(
        gets(exactly(&[with(from(GPU, &[]), json!({"allocationMode": "All"}))])),
        "n1-2 n1-3"
    );
    assert_eq!(gets(exactly(&[slice("7g.80gb"), from(GPU, &[])])), "n1-2 7g.80gb@n1-1");

    let three = exactly(&[slice("4g.40gb"), slice("3g.40gb"), slice("3g.40gb")]);
    assert_eq!(gets(on_one_gpu(three.clone())), "NotTogether");
    let two_of_them =
        json!([{"matchAttribute": "gpu.nvidia.com/parentUUID", "requests": ["r0", "r2"]}]);
    let placed = gets(with(three, json!({"constraints": two_of_them})));
    assert_eq!(placed, "4g.40gb@n1-1 3g.40gb@n1-0 3g.40gb@n1-1");
}

#[test]
fn without_partitioning_only_the_instances_that_exist_are_placed() {
    let mut world = World::new(&[true]);
    let instance = |profile, start, size| json!({"profile": profile, "placement": {"start": start, "size": size}, "state": "Reclaimable"});
    world.report_gpu(
        0,
        json!({"instances": [instance("2g.20gb", 0, 2), instance("3g.40gb", 4, 4)]}),
    );
    world.switch_partitioning_off();
    let any = |count| exactly(&[with(from(MIG, &[]), json!({"count": count}))]);
    assert_eq!(gets(&mut world, any(2)), "2g.20gb@n1-0 3g.40gb@n1-0");
    assert_eq!(gets(&mut world, any(3)), "FeatureGateOff");
    assert_eq!(gets(&mut world, exactly(&[slice("1g.10gb")])), "FeatureGateOff");
}

#[test]
fn what_is_rehearsed_counts_as_taken() {
    let mut world = World::new(&[true]);
    world.wait(1.0);
    for pod in ["a", "c"] {
        world.plain_pod(pod, "nvidia.com/mig-3g.40gb", 1);
    }
    world.new_pod("b", exactly(&[slice("3g.40gb")]));
    let entries = json!([{"name": "same", "resourceClaimName": "b"}]);
    world.put(Kind::Pod, "sharer", json!({"spec": {"resourceClaims": entries}}));
    let mut advisor = world.advisor();
    let outcomes = ["a", "a", "b", "sharer", "c"]
        .map(|pod| short(advisor.rehearse(&WorkloadId::Pod(key(pod)))));
    assert_eq!(outcomes, ["3g.40gb@n1-0", "3g.40gb@n1-0", "3g.40gb@n1-0", "3g.40gb@n1-0", "Full"]);
    let pending: Vec<_> = advisor
        .pending()
        .into_iter()
        .map(|(it, cause)| (it.key().clone(), cause.reason.name()))
        .collect();
    let expected =
        [("a", "Negotiating"), ("b", "Negotiating"), ("c", "Full"), ("sharer", "Negotiating")];
    assert_eq!(pending, expected.map(|(pod, reason)| (key(pod), reason)));
}

#[test]
fn each_node_has_a_verdict_with_the_fewest_pods_to_move() {
    let mut world = World::new(&[true]);
    world.node("n2", &[false]);
    ["gpu-0-mig-1g10gb-2", "gpu-0-mig-1g10gb-6"].iter().for_each(|device| world.tenant(device));
    world.new_pod("p", exactly(&[slice("4g.40gb")]));
    let verdicts = world.advisor().by_node(&WorkloadId::Pod(key("p"))).into_iter();
    let verdicts: Vec<_> =
        verdicts.map(|it| (it.outcome.unwrap_err().reason.name(), it.pods_to_move)).collect();
    assert_eq!(
        verdicts,
        [("Fragmented", vec![key("gpu-0-mig-1g10gb-2")]), ("MigDisabled", vec![])]
    );
}

#[test]
fn what_is_missing_is_named_even_if_it_may_be_another_drivers() {
    let mut world = World::new(&[false]);
    assert_eq!(gets(&mut world, exactly(&[from("gpus", &[])])), "MissingClass");
    assert_eq!(gets(&mut world, exactly(&[from(GPU, &[])])), "n1-0");
    assert_eq!(short(world.advisor().status(&WorkloadId::Claim(key("p")))), "n1-0");
    world.delete(Kind::Claim, "p");
    assert_eq!(short(world.advisor().status(&WorkloadId::Pod(key("p")))), "MissingClaim");
    world.plain_pod("fpga", "example.com/fpga", 1);
    assert_eq!(short(world.advisor().status(&WorkloadId::Pod(key("fpga")))), "not ours");
}
