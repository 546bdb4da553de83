//! Controller mode: what a claim gets, and how that is written.

use gpu_dra_crds::names::COMPLETE_ANNOTATION;
use gpu_dra_engine::WorkloadStatus;

use super::world::*;

/// Each as `request node/device`.
pub fn results(world: &World, claim: &str) -> Vec<String> {
    let all =
        world.get(Kind::Claim, claim)["status"]["allocation"]["devices"]["results"].as_array();
    let text = |it: &Value, field: &str| it[field].as_str().unwrap().replace("gpu.nvidia.com/", "");
    let written =
        |it| format!("{} {}/{}", text(it, "request"), text(it, "pool"), text(it, "device"));
    all.into_iter().flatten().map(written).collect()
}

fn run(world: &mut World, name: &str, devices: Value) -> Vec<String> {
    world.new_pod(name, devices);
    world.settle();
    results(world, name)
}

fn entry<'w>(world: &'w World, claim: &str) -> &'w Value {
    &world.get(Kind::NodeState, "n1")["spec"]["allocatedClaims"][claim]
}

/// What the pod was told, which is also what `why` says.
fn refusal(world: &mut World, name: &str, devices: Value) -> String {
    assert_eq!(run(world, name, devices), [""; 0]);
    let WorkloadStatus::Stuck(cause) = world.advisor().status(&WorkloadId::Pod(key(name))) else {
        panic!("{name} fits")
    };
    assert_eq!(world.told(name), [format!("{}: {}", cause.reason.name(), cause.message)]);
    world.told(name)[0].into()
}

fn at_least(memory: &str) -> Value {
    from(
        MIG,
        &[&format!(
            "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('{memory}')) >= 0"
        )],
    )
}

fn naming(kind: &str, name: &str, request: Value) -> Value {
    let parameters =
        json!({"apiVersion": "gpu.resource.nvidia.com/v1alpha1", "kind": kind, "name": name});
    with(
        exactly(&[request]),
        json!({"config": [{"opaque": {"driver": GPU, "parameters": parameters}}]}),
    )
}

#[test]
fn a_claim_is_protected_recorded_and_allocated_in_that_order() {
    let mut world = World::in_controller_mode(&[true]);
    world.new_pod("p", exactly(&[slice("7g.80gb")]));

    assert_eq!(world.calls_in(5.0), ["patch p", "patch n1", "patch p"]);
    assert_eq!(results(&world, "p"), ["r0 n1/gpu-0-mig-7g80gb-0"]);
    let claim = world.get(Kind::Claim, "p");
    assert_eq!(
        claim["metadata"]["finalizers"],
        json!(["resource.kubernetes.io/delete-protection"])
    );
    assert_eq!(claim["status"]["reservedFor"][0]["uid"], "p");
}

#[test]
fn the_smallest_profile_that_is_enough_wins_on_whichever_node() {
    let mut world = World::in_controller_mode(&[true]);
    world.node("n2", &[true]);
    assert_eq!(run(&mut world, "a", exactly(&[at_least("15Gi")])).len(), 1);
    assert!(results(&world, "a")[0].contains("-2g20gb-"));
    for name in ["b", "c", "d", "e", "f"] {
        assert!(
            run(&mut world, name, exactly(&[at_least("15Gi")]))[0].contains("-2g20gb-"),
            "{name}"
        );
    }
}

#[test]
fn an_earlier_alternative_wins_over_a_fuller_node() {
    let mut world = World::in_controller_mode(&[true]);
    world.node("n2", &[true]);
    assert_eq!(run(&mut world, "a", exactly(&[slice("4g.40gb")])), ["r0 n1/gpu-0-mig-4g40gb-0"]);
    let choices = first_available(&[slice("7g.80gb"), slice("3g.40gb")]);
    assert_eq!(run(&mut world, "b", choices.clone()), ["r0/c0 n2/gpu-0-mig-7g80gb-0"]);
    assert_eq!(run(&mut world, "c", choices), ["r0/c1 n1/gpu-0-mig-3g40gb-4"]);
    assert_eq!(entry(&world, "c")["named"][0]["request"], "r0");
}

#[test]
fn each_device_serves_the_request_that_it_matches() {
    let mut world = World::in_controller_mode(&[true, false, false]);
    let all_gpus = with(from(GPU, &[]), json!({"allocationMode": "All"}));
    assert_eq!(
        run(&mut world, "p", exactly(&[slice("7g.80gb"), all_gpus])),
        ["r1 n1/gpu-1", "r1 n1/gpu-2", "r0 n1/gpu-0-mig-7g80gb-0"]
    );
}

#[test]
fn a_selector_for_one_instance_gets_that_position() {
    let mut world = World::in_controller_mode(&[true]);
    let instance = |start| json!({"profile": "1g.10gb", "placement": {"start": start, "size": 1}, "state": "Offered", "uuid": format!("MIG-{start}")});
    world.report_gpu(0, json!({"instances": [instance(0), instance(3), instance(6)]}));
    for start in [3, 0] {
        let named = from(MIG, &[&format!("{OURS}.?uuid.orValue('') == 'MIG-{start}'")]);
        assert_eq!(
            run(&mut world, &format!("p{start}"), exactly(&[named])),
            [format!("r0 n1/gpu-0-mig-1g10gb-{start}")]
        );
    }
}

#[test]
fn requests_for_named_instances_and_for_any_slice_share_a_gpu() {
    let mut world = World::in_controller_mode(&[true]);
    let instance = |start| json!({"profile": "1g.10gb", "placement": {"start": start, "size": 1}, "state": "Offered", "uuid": format!("MIG-{start}")});
    world.report_gpu(0, json!({"instances": [instance(0), instance(3), instance(6)]}));
    let named = |start| from(MIG, &[&format!("{OURS}.?uuid.orValue('') == 'MIG-{start}'")]);
    let mut got = run(&mut world, "p", exactly(&[slice("1g.10gb"), named(6), named(0)]));
    got.sort();
    assert_eq!(
        got,
        [(0, 3), (1, 6), (2, 0)].map(|(r, at)| format!("r{r} n1/gpu-0-mig-1g10gb-{at}"))
    );
}

#[test]
fn f27_a_pod_that_does_not_fit_hides_no_freed_slice_from_those_behind_it() {
    let mut world = World::in_controller_mode(&[true]);
    for (name, profile) in
        [("a", "4g.40gb"), ("b", "3g.40gb"), ("large", "7g.80gb"), ("small", "1g.10gb")]
    {
        run(&mut world, name, exactly(&[slice(profile)]));
    }
    assert_eq!(results(&world, "small"), [""; 0]);
    world.delete(Kind::Pod, "b");
    world.delete(Kind::Claim, "b");
    world.settle();
    assert_eq!(results(&world, "small").len(), 1);
}

#[test]
fn parameters_are_no_way_round_an_admins_change_to_the_class() {
    let config = json!({"opaque": {"driver": GPU, "parameters": {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"}}});
    let narrowed =
        selectors(&[gpu_dra_model::classes::LEFT_TO_CONTROLLER, &format!("{OURS}.index > 0")]);
    for change in [json!({"config": [config]}), json!({"selectors": narrowed})] {
        let mut world = World::in_controller_mode(&[false]);
        world.put(Kind::GpuParameters, "any", json!({"spec": {}}));
        world.put(Kind::Class, GPU, json!({"spec": change}));
        let told = refusal(&mut world, "p", naming("GpuClaimParameters", "any", from(GPU, &[])));
        assert!(told.contains("Ask by selectors instead"), "{told}");
    }
}

#[test]
fn a_new_ledger_is_complete_only_once_the_node_has_reported_its_gpus() {
    let mut world = World::in_controller_mode(&[true, false]);
    let every = with(from(GPU, &[]), json!({"allocationMode": "All", "adminAccess": true}));
    run(&mut world, "monitor", exactly(&[every]));
    run(&mut world, "p", exactly(&[slice("7g.80gb")]));
    let status = world.get(Kind::NodeState, "n1")["status"].clone();
    let is_complete = |world: &World| {
        !world.get(Kind::NodeState, "n1")["metadata"]["annotations"][COMPLETE_ANNOTATION].is_null()
    };
    assert!(is_complete(&world));

    world.delete(Kind::NodeState, "n1");
    world.put(Kind::NodeState, "n1", json!({}));
    world.restart();
    world.settle();
    assert!(entry(&world, "p").is_null() && !is_complete(&world));
    world.report("n1", status);
    world.settle();
    assert!(entry(&world, "p")["named"].is_array() && is_complete(&world));
}

#[test]
fn a_device_that_no_report_identifies_counts_against_the_limit_as_a_whole_gpu() {
    let mut world = World::in_controller_mode(&[true]);
    world.put(Kind::Quota, "ml", json!({"spec": {"namespaces": ["ml"], "limit": "85Gi"}}));
    assert_eq!(run(&mut world, "a", exactly(&[slice("3g.40gb")])).len(), 1);
    world.node("n2", &[true]);
    world.delete(Kind::NodeState, "n1");
    world.restart();

    world.new_pod("b", exactly(&[slice("1g.10gb")]));
    world.wait(2.0);
    assert_eq!(results(&world, "b"), [""; 0]);
    let told = world.told("b")[0];
    assert!(told.contains("hold GPUs that their node does not report"), "{told}");

    world.node("n1", &[true]);
    world.wait(6.0);
    assert_eq!(results(&world, "b").len(), 1);
}

#[test]
fn a_claim_counts_in_full_when_one_of_its_gpus_drops_out_of_the_report() {
    let mut world = World::in_controller_mode(&[false; 2]);
    world.put(Kind::Quota, "ml", json!({"spec": {"namespaces": ["ml"], "limit": "160Gi"}}));
    let two = exactly(&[with(from(GPU, &[]), json!({"count": 2}))]);
    assert_eq!(run(&mut world, "a", two).len(), 2);
    world.node("n2", &[false]);
    world.node("n1", &[false]);
    assert_eq!(run(&mut world, "b", exactly(&[from(GPU, &[])])), [""; 0]);
    world.wait(2.0);
    assert_eq!(world.reasons("b"), ["QuotaExceeded"]);
}

#[test]
fn a_taint_keeps_off_all_but_those_that_tolerate_it() {
    let mut world = World::in_controller_mode(&[false]);
    let rule = json!({"deviceSelector": {"driver": GPU}, "taint": {"key": "repair", "effect": "NoSchedule"}});
    world.put(Kind::TaintRule, "rule", json!({"spec": rule}));
    assert!(refusal(&mut world, "plain", exactly(&[from(GPU, &[])])).starts_with("DeviceTainted"));
    let tolerations = json!({"tolerations": [{"key": "repair", "operator": "Exists"}]});
    assert_eq!(
        run(&mut world, "brave", exactly(&[with(from(GPU, &[]), tolerations)])),
        ["r0 n1/gpu-0"]
    );
}

#[test]
fn a_claims_configuration_comes_after_its_classs() {
    let mut world = World::in_controller_mode(&[false, false]);
    let config = |interval| {
        let sharing =
            json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}});
        let parameters = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing});
        json!({"opaque": {"driver": GPU, "parameters": parameters}})
    };
    world.put(Kind::Class, GPU, json!({"spec": {"config": [config("Short")]}}));
    let own = json!({"config": [with(config("Long"), json!({"requests": ["r1"]}))]});
    run(&mut world, "p", with(exactly(&[from(GPU, &[]), from(GPU, &[])]), own));

    let named = &entry(&world, "p")["named"];
    let time_slice = |index: usize| &named[index]["sharing"]["timeSlicingConfig"]["timeSlice"];
    assert_eq!([time_slice(0), time_slice(1)], ["Short", "Long"]);
}

#[test]
fn admin_access_takes_nothing_and_reaches_the_agent_by_the_ledger() {
    let mut world = World::in_controller_mode(&[true, false]);
    let every = with(from(GPU, &[]), json!({"allocationMode": "All", "adminAccess": true}));
    assert_eq!(run(&mut world, "monitor", exactly(&[every])), ["r0 n1/gpu-0", "r0 n1/gpu-1"]);
    assert_eq!(entry(&world, "monitor")["watched"][0]["isEveryGpu"], true);
    assert_eq!(run(&mut world, "p", exactly(&[from(GPU, &[])])), ["r0 n1/gpu-1"]);

    let three = with(from(GPU, &[]), json!({"count": 3, "adminAccess": true}));
    assert!(refusal(&mut world, "greedy", exactly(&[three])).contains("asks admin access to"));
}

#[test]
fn parameters_and_selectors_meet_in_one_pod() {
    let mut world = World::in_controller_mode(&[true, true]);
    world.put(Kind::GpuParameters, "board", json!({"spec": {"selector": {"migEnabled": true}}}));
    world.put(
        Kind::MigParameters,
        "part",
        json!({"spec": {"memory": "15Gi", "gpuClaimName": "board"}}),
    );
    for (name, devices) in [
        ("other", exactly(&[slice("1g.10gb")])),
        ("part", naming("MigDeviceClaimParameters", "part", from(MIG, &[]))),
        ("board", naming("GpuClaimParameters", "board", from(GPU, &[]))),
    ] {
        world.put(Kind::Claim, name, json!({"spec": {"devices": devices}}));
    }
    let entries = ["other", "part", "board"].map(|it| json!({"name": it, "resourceClaimName": it}));
    world.put(Kind::Pod, "p", json!({"spec": {"resourceClaims": entries}}));
    world.settle();

    let gpu = |claim| entry(&world, claim)["mig"]["devices"][0]["parentUUID"].clone();
    assert_eq!(entry(&world, "board")["gpu"]["devices"][0]["uuid"], gpu("part"));
    assert_eq!(entry(&world, "part")["parentClaim"], "board");
    assert!(gpu("other").is_string() && gpu("other") != gpu("part"));

    let ledger = world.get(Kind::NodeState, "n1")["spec"].clone();
    world.put(Kind::NodeState, "n1", json!({"spec": {"allocatedClaims": null}}));
    world.restart();
    world.settle();
    assert_eq!(
        entry(&world, "part")["parentClaim"],
        ledger["allocatedClaims"]["part"]["parentClaim"]
    );
}

#[test]
fn what_cannot_be_honoured_is_refused_with_the_remedy() {
    let mut world = World::in_controller_mode(&[true; 6]);
    world.put(
        Kind::Class,
        "nic",
        json!({"spec": {"selectors": selectors(&["device.driver == 'nic.example.com'"])}}),
    );
    world.put(Kind::GpuParameters, "two", json!({"spec": {"count": 2}}));
    let sharing = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"});
    let misplaced =
        json!({"config": [{"requests": ["r0"], "opaque": {"driver": GPU, "parameters": sharing}}]});
    let forged = json!({"config": [{"opaque": {"driver": GPU, "parameters": {"handle": "{}"}}}]});
    for (index, (devices, words)) in [
        (exactly(&[slice("1g.10gb"), from("nic", &[])]), "Move that request into a second claim"),
        (
            exactly(&[with(slice("1g.10gb"), json!({"allocationMode": "All"}))]),
            "it would get 42 devices",
        ),
        (
            naming("GpuClaimParameters", "two", from(GPU, &[])),
            "deviceClassName gpu.nvidia.com and count 2",
        ),
        (naming("GpuClaimParameters", "none", from(GPU, &[])), "has no GpuClaimParameters named"),
        (naming("OddClaimParameters", "two", from(GPU, &[])), "is unknown; use GpuClaimParameters"),
        (with(exactly(&[slice("1g.10gb")]), misplaced), "does not apply to a MIG slice"),
        (
            on_one_gpu(exactly(&[with(slice("1g.10gb"), json!({"adminAccess": true}))])),
            "List only the other requests",
        ),
        (with(exactly(&[slice("1g.10gb")]), forged), "its configuration is wrong"),
    ]
    .into_iter()
    .enumerate()
    {
        let told = refusal(&mut world, &format!("p{index}"), devices);
        assert!(told.contains(words), "{told}");
    }
    let either = first_available(&[from("nic", &[]), slice("7g.80gb")]);
    assert_eq!(run(&mut world, "either", either).len(), 1);
}

#[test]
fn a_node_is_closed_for_as_long_as_the_scheduler_may_allocate_there() {
    let mut world = World::in_controller_mode(&[false]);
    let ready = json!({"type": "Ready", "status": "True"});
    world.report(
        "n1",
        json!({"conditions": [ready, {"type": "SlicesPublished", "status": "True"}]}),
    );
    assert!(
        refusal(&mut world, "p", exactly(&[from(GPU, &[])]))
            .contains("still offers its GPUs to the scheduler")
    );

    world.report("n1", json!({"conditions": [ready]}));
    world.settle();
    assert_eq!(results(&world, "p"), ["r0 n1/gpu-0"]);
}

#[test]
fn a_status_write_that_may_still_land_is_fenced_off_before_its_entry_goes() {
    let mut world = World::in_controller_mode(&[false]);
    world.new_pod("p", exactly(&[from(GPU, &[])]));
    for _ in ["finalizer", "ledger"] {
        let [Call { target, verb: Verb::Patch(patch) }] = &world.decide()[..] else { panic!() };
        let (kind, name) = if matches!(target, Target::Claim(_)) {
            (Kind::Claim, "p")
        } else {
            (Kind::NodeState, "n1")
        };
        let object = world.put_unseen(kind, name, patch.clone());
        world.allocator.completed(target, Reply::Object(object), world.now);
    }
    assert!(matches!(&world.decide()[..], [Call { verb: Verb::PatchStatus(_), .. }]));

    world.switch_to(Mode::Scheduler);
    for call in world.decide() {
        let drops_it = |patch: &Value| patch["spec"]["allocatedClaims"].get("p").is_some();
        assert!(!matches!(&call.verb, Verb::Patch(patch) if drops_it(patch)), "{call:?}");
        world.answer(&call);
    }
    world.wait(3.0);
    assert!(
        world.get(Kind::Claim, "p")["metadata"]["annotations"]["gpu.resource.nvidia.com/abandoned"]
            .is_string()
    );
    assert_eq!(entry(&world, "p"), &Value::Null);
}

#[test]
fn the_entry_of_a_bound_pod_is_provisional_until_the_status_has_its_devices() {
    let mut world = World::in_controller_mode(&[true]);
    world.new_pod("p", exactly(&[slice("1g.10gb")]));
    world.bind("p");
    for _ in ["finalizer", "ledger"] {
        for call in world.decide() {
            let (Verb::Patch(patch), Target::Claim(_) | Target::NodeState(_)) =
                (call.verb, &call.target)
            else {
                continue;
            };
            let (kind, name) =
                if patch["spec"].is_null() { (Kind::Claim, "p") } else { (Kind::NodeState, "n1") };
            let stored = world.put_unseen(kind, name, patch);
            world.allocator.completed(&call.target, Reply::Object(stored), world.now);
        }
    }
    assert_eq!(entry(&world, "p")["provisional"], true);

    world.settle();
    assert_eq!(results(&world, "p").len(), 1);
    assert!(entry(&world, "p").is_object() && entry(&world, "p")["provisional"].is_null());
}

#[test]
fn a_claim_whose_container_runs_on_its_earlier_slice_gets_that_again() {
    let mut world = World::in_controller_mode(&[true, true]);
    let given = run(&mut world, "p", exactly(&[slice("7g.80gb")]));
    world.bind("p");
    assert!(given[0].starts_with("r0 n1/gpu-0-"));

    let earlier =
        json!({"parentUUID": "n1-1", "profile": "7g.80gb", "placement": {"start": 0, "size": 8}});
    let (prepared, failed) =
        (json!({"mig": {"devices": [earlier]}}), json!({"reason": "HeldByAnotherClaim"}));
    world.report("n1", json!({"preparedClaims": {"p": prepared}, "failedClaims": {"p": failed}}));
    world.wait(1.0);
    assert_eq!(results(&world, "p"), [given[0].replace("gpu-0", "gpu-1")]);
}

#[test]
fn a_shared_claim_goes_to_the_node_of_its_bound_pods() {
    let mut world = World::in_controller_mode(&[true]);
    world.node("n2", &[true]);
    let sharing = |node: &str| json!({"spec": {"nodeName": node, "resourceClaims": [{"name": "c", "resourceClaimName": "first"}]}});
    assert!(run(&mut world, "first", exactly(&[slice("1g.10gb")]))[0].starts_with("r0 n1/"));

    // Both binds land late.
    world.put(Kind::Pod, "second", sharing("n2"));
    world.put(Kind::Pod, "first", json!({"spec": {"nodeName": "n2"}}));
    world.wait(1.0);
    assert!(results(&world, "first")[0].starts_with("r0 n2/"));

    world.put(Kind::Pod, "urgent", with(sharing(""), json!({"spec": {"priority": 9}})));
    world.put(Kind::Claim, "first", json!({"status": null}));
    world.wait(1.0);
    assert!(results(&world, "first")[0].starts_with("r0 n2/"));
}
