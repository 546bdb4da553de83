use super::world::*;

fn spec(world: &World) -> &Value {
    &world.get(Kind::NodeState, "n1")["spec"]
}

fn settled(mig_modes: &[bool]) -> World {
    let mut world = World::new(mig_modes);
    world.wait(2.0);
    world
}

#[test]
fn allocations_come_and_go_with_one_write_each_and_no_other() {
    let mut world = settled(&[false, true]);
    world.allocate("a", &["gpu-0", "gpu-1-mig-3g40gb-4"]);
    world.allocate("b", &["gpu-1-mig-1g10gb-0"]);
    assert_eq!(world.calls_in(0.0), ["patch n1"]);
    let entry = &spec(&world)["allocatedClaims"]["a"];
    assert_eq!(entry["claimInfo"], json!({"namespace": "ml", "name": "a", "uid": "a"}));
    assert_eq!(entry["gpu"]["devices"], json!([{"uuid": "n1-0"}]));
    let slice =
        json!({"parentUUID": "n1-1", "profile": "3g.40gb", "placement": {"start": 4, "size": 4}});
    assert_eq!(entry["mig"]["devices"], json!([slice]));

    world.put(Kind::Claim, "a", json!({"metadata": {"labels": {"team": "x"}}}));
    world.report("n1", json!({"summary": null}));
    assert_eq!(world.calls_in(3600.0), [""; 0]);
    world.restart();
    assert_eq!(world.calls_in(3600.0), [""; 0]);

    world.put(Kind::Claim, "a", json!({"status": null}));
    world.delete(Kind::Claim, "b");
    assert_eq!(world.calls_in(3600.0), ["patch n1"]);
    assert_eq!(spec(&world)["allocatedClaims"], json!({}));
    assert_eq!(world.allocator.engine().stats().capacity.used_slices, 0);
}

#[test]
fn what_classic_left_in_a_ledger_goes_and_takes_no_gpu_meanwhile() {
    let mut world = settled(&[false]);
    let info = json!({"namespace": "ml", "name": "old", "uid": "old"});
    let entry =
        json!({"claimInfo": info, "claimVersion": "7", "gpu": {"devices": [{"uuid": "n1-0"}]}});
    let left = json!({"allocatedClaims": {"old": entry}, "migModes": {"n1-0": true}});
    world.put(Kind::NodeState, "n1", json!({"spec": left}));
    assert_eq!(world.allocator.engine().stats().capacity.free_gpus, 1);
    assert_eq!(world.calls_in(100.0), ["patch n1"]);
    assert_eq!(*spec(&world), json!({"allocatedClaims": {}}));
}

#[test]
fn an_entry_returns_when_it_is_removed_or_its_write_fails() {
    let mut world = settled(&[false]);
    world.allocate("a", &["gpu-0"]);
    let failed = world.decide().remove(0);
    world.allocator.completed(&failed.target, Reply::Failed { retry_after: None }, world.now);
    assert_eq!(world.calls_in(0.0), [""; 0]);
    assert_eq!(world.calls_in(1.0), ["patch n1"]);
    let whole = spec(&world).clone();

    world.put(Kind::NodeState, "n1", json!({"spec": null}));
    world.wait(0.0);
    assert_eq!(*spec(&world), whole);
    world.delete(Kind::NodeState, "n1");
    world.node("n1", &[false]);
    world.wait(0.0);
    assert_eq!(*spec(&world), whole);
}

#[test]
fn an_entry_stays_while_its_agent_reports_no_gpus() {
    let mut world = settled(&[false]);
    world.allocate("a", &["gpu-0"]);
    world.wait(1.0);
    world.report("n1", json!({"allocatableDevices": []}));
    world.restart();
    assert_eq!(world.calls_in(100.0), [""; 0]);
    assert!(spec(&world)["allocatedClaims"]["a"].is_object());
}

#[test]
fn a_claim_with_a_wrong_configuration_still_takes_its_device() {
    let mut world = settled(&[false]);
    world.allocate("a", &["gpu-0"]);
    let config =
        json!([{"source": "FromClaim", "opaque": {"driver": GPU, "parameters": {"kind": 1}}}]);
    world.put(Kind::Claim, "a", json!({"status": {"allocation": {"devices": {"config": config}}}}));
    world.wait(0.0);
    assert_eq!(spec(&world)["allocatedClaims"]["a"]["gpu"]["devices"], json!([{"uuid": "n1-0"}]));
    assert_eq!(world.allocator.engine().stats().capacity.used_gpus, 1);
}
