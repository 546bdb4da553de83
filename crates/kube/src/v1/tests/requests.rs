//! All that a request can say besides its selectors, and whose request it is.

use gpu_dra_engine::WorkloadStatus;

use super::world::*;

/// The devices, as `gpu` or `profile@gpu:start`, or the cause why there are none.
fn gets(world: &mut World, devices: Value) -> String {
    world.delete(Kind::Claim, "p");
    world.new_pod("p", devices);
    match world.advisor().status(&WorkloadId::Pod(key("p"))) {
        WorkloadStatus::Fits(fit) => {
            let all = &fit.devices[0].1;
            let slice = |it: &gpu_dra_crds::Slice| {
                format!("{}@{}:{}", it.profile, it.parent_uuid, it.placement.start)
            };
            let whole = all.gpus().iter().map(|it| it.uuid.clone());
            Vec::from_iter(whole.chain(all.slices().iter().map(slice))).join(" ")
        }
        WorkloadStatus::Stuck(cause) => format!("{}: {}", cause.reason.name(), cause.message),
        other => format!("{other:?}"),
    }
}

fn times(count: u32, request: Value) -> Value {
    with(request, json!({"count": count}))
}

fn taint(world: &mut World, effect: &str, devices: Value) {
    world.delete(Kind::TaintRule, "repair");
    let spec = json!({"deviceSelector": devices, "taint": {"key": "repair", "value": "fan", "effect": effect}});
    world.put(Kind::TaintRule, "repair", json!({"spec": spec}));
}

#[test]
fn distinct_attribute_spreads_devices_or_is_named_as_the_cause() {
    let mut world = World::new(&[true, true]);
    let apart = |requests: &[Value]| {
        with(
            exactly(requests),
            json!({"constraints": [{"distinctAttribute": "gpu.nvidia.com/parentUUID"}]}),
        )
    };
    let small = || slice("1g.10gb");
    for two in [apart(&[small(), small()]), apart(&[times(2, small())])] {
        assert_eq!(gets(&mut world, two), "1g.10gb@n1-0:6 1g.10gb@n1-1:6");
    }
    let three = gets(&mut world, apart(&[small(), small(), small()]));
    assert!(
        three.contains(
            "with different gpu.nvidia.com/parentUUID, as distinctAttribute demands, even if"
        ),
        "{three}"
    );
    world.tenant("gpu-1-mig-7g80gb-0");
    assert!(
        gets(&mut world, apart(&[small(), small()]))
            .contains("The pod starts when enough is released")
    );
}

#[test]
fn capacity_rules_out_the_devices_that_have_less() {
    let mut world = World::new(&[true]);
    let needing = |name: &str, amount| {
        exactly(&[with(from(MIG, &[]), json!({"capacity": {"requests": {name: amount}}}))])
    };
    assert_eq!(gets(&mut world, needing("memory", "20Gi")), "2g.20gb@n1-0:4");
    assert_eq!(gets(&mut world, needing("memory", "21Gi")), "3g.40gb@n1-0:4");
    assert_eq!(
        gets(&mut world, needing("memory", "81Gi")),
        "SelectorMatchesNothing: claim \"p\": no device that its class and selectors match has a \
         capacity of memory 81Gi. Found: memory 10Gi, 20Gi, 40Gi, 80Gi. Ask for less."
    );
    assert!(gets(&mut world, needing("lanes", "1")).contains("a capacity of lanes 1."));
}

#[test]
fn a_taint_rule_keeps_requests_off_its_devices_unless_they_tolerate_it() {
    let mut world = World::new(&[false, false]);
    let gpus = |count, tolerations: Value| {
        exactly(&[with(times(count, from(GPU, &[])), json!({"tolerations": tolerations}))])
    };
    taint(
        &mut world,
        "NoSchedule",
        json!({"driver": GPU, "pool": "gpu.nvidia.com/n1", "device": "gpu-0"}),
    );
    assert_eq!(gets(&mut world, gpus(1, json!([]))), "n1-1");
    assert_eq!(
        gets(&mut world, gpus(2, json!([{"key": "repair", "value": "pump"}]))),
        "DeviceTainted: claim \"p\": it would fit on node n1, but DeviceTaintRule repair puts the taint \
         repair=fan:NoSchedule on devices there. Wait until the rule is deleted, or add a toleration to the request."
    );
    assert_eq!(
        gets(&mut world, gpus(2, json!([{"key": "repair", "operator": "Exists"}]))),
        "n1-0 n1-1"
    );
    assert!(gets(&mut world, gpus(3, json!([]))).starts_with("TooFewGpus"));
    let all = exactly(&[with(from(GPU, &[]), json!({"allocationMode": "All"}))]);
    assert!(gets(&mut world, all).starts_with("DeviceTainted"));

    for (effect, devices, applies) in [
        ("NoExecute", json!({}), true),
        ("None", json!({}), false),
        ("NoSchedule", Value::Null, false),
        ("NoSchedule", json!({"driver": "nic.example.com"}), false),
        ("NoSchedule", json!({"pool": "n1"}), false),
        ("NoSchedule", json!({"deviceClassName": GPU}), true),
        ("NoSchedule", json!({"deviceClassName": MIG}), false),
        ("NoSchedule", json!({"selectors": selectors(&[&format!("{OURS}.index == 1")])}), true),
        ("NoSchedule", json!({"selectors": selectors(&[&format!("{OURS}.index == 2")])}), false),
    ] {
        taint(&mut world, effect, devices.clone());
        assert_eq!(
            gets(&mut world, gpus(2, json!([]))).starts_with("DeviceTainted"),
            applies,
            "{devices}"
        );
    }
}

#[test]
fn a_taint_on_one_slice_leaves_the_other_positions_and_a_waiting_pod_hears_of_it() {
    let mut world = World::new(&[true]);
    taint(&mut world, "NoSchedule", json!({"device": "gpu-0-mig-3g40gb-4"}));
    assert_eq!(gets(&mut world, exactly(&[slice("3g.40gb")])), "3g.40gb@n1-0:0");
    assert_eq!(gets(&mut world, exactly(&[slice("7g.80gb")])), "7g.80gb@n1-0:0");
    world.turn_down("p");
    world.wait(2.0);
    taint(&mut world, "NoSchedule", json!({}));
    world.wait(2.0);
    assert_eq!(world.reasons("p"), ["DeviceTainted"]);
}

#[test]
fn the_one_way_that_fits_is_found_however_late_it_comes() {
    let mut world = World::new(&[true; 4]);
    // Only the last alternative of each leaves room for the last request: it is way 256 of 256.
    let on = |index, profile| {
        with(
            slice(profile),
            json!({"selectors": selectors(&[&format!("{OURS}.index == {index} && {OURS}.profile == '{profile}'")])}),
        )
    };
    let mut requests = Vec::new();
    for index in 0..4 {
        let choices =
            ["7g.80gb", "4g.40gb", "4g.40gb", "3g.40gb"].map(|profile| on(index, profile));
        requests.push(with(
            first_available(&choices)["requests"][0].clone(),
            json!({"name": format!("a{index}")}),
        ));
    }
    requests.push(exactly(&[times(4, slice("4g.40gb"))])["requests"][0].clone());
    let devices = gets(&mut world, json!({"requests": requests}));
    assert_eq!(
        (devices.matches("3g.40gb@").count(), devices.matches("4g.40gb@").count()),
        (4, 4),
        "{devices}"
    );
}

#[test]
fn a_search_that_is_cut_short_says_so_and_not_that_nothing_fits() {
    let mut world = World::new(&[true, true]);
    let cause = gets(&mut world, exactly(&vec![from(MIG, &[]); 15]));
    assert!(cause.starts_with("LimitExceeded: there are too many ways"), "{cause}");
}

#[test]
fn a_class_is_ours_by_the_devices_that_it_selects() {
    let mut world = World::new(&[false]);
    for (expression, expected) in [
        ("device.driver.startsWith('gpu.nvidia.')", "n1-0"),
        ("device.attributes['gpu.' + 'nvidia.com'].productName == 'A100'", "n1-0"),
        ("has(device.attributes['gpu.nvidia.com'].productName)", "n1-0"),
        ("device.attributes['gpu.nvidia.com'].productName == 'A100'", "n1-0"),
        (
            "device.driver.endsWith('nvidia.com') && device.attributes['gpu.nvidia.com'].index > 8",
            "SelectorMatchesNothing",
        ),
        ("device.attributes['gpu.nvidia.com'].productName == 'H100'", "SelectorMatchesNothing"),
        ("device.attributes['gpu.nvidia.com'].produce == 'A100'", "InvalidParameters"),
        ("device.driver == 'gpu.nvidia.com' && url('x').getHost() == ''", "SelectorNotUnderstood"),
        ("device.driver != 'gpu.nvidia.com'", "NotOurs"),
        ("device.driver == 'nic.example.com' && 'gpu.nvidia.com' != ''", "NotOurs"),
        ("device.attributes['nic.example.com'].beside == 'gpu.nvidia.com'", "NotOurs"),
        ("true", "NotOurs"),
    ] {
        world.put(Kind::Class, "custom", json!({"spec": {"selectors": selectors(&[expression])}}));
        let outcome = gets(&mut world, exactly(&[from("custom", &[])]));
        assert!(outcome.starts_with(expected), "{expression}: {outcome}");
    }
}

#[test]
fn other_extended_resources_and_the_pods_own_requests_need_room_on_the_node() {
    let mut world = World::new(&[false]);
    let nic = json!({"containers": [{"resources": {"requests": {"example.com/nic": "2"}}}]});
    let mut outcome = |spec: &Value, nics: Option<&str>| {
        world.delete(Kind::Pod, "p");
        world.put(Kind::Pod, "p", json!({"spec": spec}));
        world.put(Kind::Node, "n1", json!({"status": {"allocatable": {"example.com/nic": nics}}}));
        gets(&mut world, exactly(&[from(GPU, &[])])).split(':').next().unwrap().to_owned()
    };
    assert_eq!(outcome(&nic, None), "NodeUnsuitable");
    assert_eq!(outcome(&nic, Some("1")), "NodeUnsuitable");
    assert_eq!(outcome(&nic, Some("2")), "n1-0");
    assert_eq!(outcome(&json!({"resources": {"requests": {"cpu": "9"}}}), None), "NodeUnsuitable");
    assert_eq!(outcome(&json!({"resources": {"requests": {"cpu": "8"}}}), None), "n1-0");

    let spec = json!({"selectors": selectors(&["device.driver == 'nic'"]), "extendedResourceName": "example.com/nic"});
    world.put(Kind::Class, "nic", json!({"spec": spec}));
    world.put(Kind::Pod, "p", json!({"spec": nic}));
    assert_eq!(gets(&mut world, exactly(&[from(GPU, &[])])), "n1-0", "another driver serves it");
}

#[test]
fn a_large_full_cluster_is_said_to_be_full() {
    let mut world = World::new(&[true]);
    let taken =
        json!([{"profile": "7g.80gb", "placement": {"start": 0, "size": 8}, "state": "Claimed"}]);
    world.report_gpu(0, json!({"instances": taken}));
    let (node, state) =
        (world.get(Kind::Node, "n1").clone(), world.get(Kind::NodeState, "n1").clone());
    for name in (2..=500).map(|number| format!("n{number}")) {
        world.put(Kind::Node, &name, json!({"status": node["status"]}));
        world.report(&name, state["status"].clone());
    }
    assert!(gets(&mut world, exactly(&[times(7, from(MIG, &[]))])).starts_with("Full"));
}
