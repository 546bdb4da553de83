use super::world::*;

const SMALL: &str = "1g.10gb.mig.nvidia.com";
const NONE: [&str; 0] = [];

fn resource<'a>(world: &'a World, class: &str) -> &'a Value {
    &world.get(Kind::Class, class)["spec"]["extendedResourceName"]
}

#[test]
fn classes_come_with_mig_mode_and_go_a_while_after_it() {
    let mut world = World::new(&[false]);
    assert_eq!(world.calls_in(100.0), NONE);
    world.report_gpu(0, json!({"migEnabled": true}));
    assert_eq!(world.calls_in(0.0).len(), 5);
    insta::assert_snapshot!(format!(
        "{:#}",
        with(
            world.get(Kind::Class, SMALL).clone(),
            json!({"metadata": {"resourceVersion": null, "namespace": null}})
        )
    ));
    world.restart();
    assert_eq!(world.calls_in(3600.0), NONE);

    world.report_gpu(0, json!({"migEnabled": false}));
    assert_eq!(world.calls_in(29.0), NONE);
    world.report_gpu(0, json!({"migEnabled": true}));
    assert_eq!(world.calls_in(29.0), NONE);
    world.delete(Kind::Node, "n1");
    assert_eq!(world.calls_in(29.0), NONE);
    assert_eq!(world.calls_in(3.0).len(), 5);
    assert_eq!(world.names(Kind::Class), [GPU, MIG]);
}

#[test]
fn classes_outlast_an_agent_that_is_away_but_not_for_ever() {
    let mut world = World::new(&[true]);
    world.wait(1.0);
    let not_ready = json!([{"type": "Ready", "status": "False"}]);
    world.report("n1", json!({"conditions": not_ready, "allocatableDevices": []}));
    world.restart();
    assert_eq!(world.calls_in(3500.0), NONE);
    assert_eq!(world.calls_in(200.0).len(), 5);
}

#[test]
fn a_class_stays_while_a_claim_names_it() {
    let mut world = World::new(&[true]);
    world.wait(1.0);
    world.new_pod("p", first_available(&[from(GPU, &[]), from(SMALL, &[])]));
    world.report_gpu(0, json!({"migEnabled": false}));
    world.wait(3600.0);
    assert_eq!(world.names(Kind::Class), [SMALL, GPU, MIG]);
    world.delete(Kind::Claim, "p");
    assert_eq!(world.calls_in(1.0), [format!("delete {SMALL}")]);
}

#[test]
fn others_keep_their_classes_and_their_resource_names() {
    let mut world = World::new(&[false]);
    world.put(Kind::Class, SMALL, json!({"spec": {}}));
    world.put(
        Kind::Class,
        "first",
        json!({"spec": {"extendedResourceName": "nvidia.com/mig-2g.20gb"}}),
    );
    world.report_gpu(0, json!({"migEnabled": true}));
    world.wait(1.0);
    assert!(resource(&world, "2g.20gb.mig.nvidia.com").is_null());

    world.put(
        Kind::Class,
        "later",
        json!({"spec": {"extendedResourceName": "nvidia.com/mig-3g.40gb"}}),
    );
    world.delete(Kind::Class, "first");
    world.wait(1.0);
    assert_eq!(resource(&world, "2g.20gb.mig.nvidia.com"), "nvidia.com/mig-2g.20gb");
    assert!(resource(&world, "3g.40gb.mig.nvidia.com").is_null());

    world.delete(Kind::NodeState, "n1");
    world.wait(100.0);
    assert_eq!(world.names(Kind::Class), [SMALL, GPU, "later", MIG]);
    assert!(!world.log.iter().any(|call| call.ends_with(SMALL)), "{:?}", world.log);
}

#[test]
fn a_dropped_resource_name_is_tried_again_only_when_the_api_server_may_have_changed() {
    let mut world = World::new(&[true]);
    world.has_extended_resources = false;
    assert_eq!(world.calls_in(86400.0).len(), 5);
    world.relist(Kind::Class);
    assert_eq!(world.calls_in(86400.0).len(), 5);
    world.has_extended_resources = true;
    world.relist(Kind::Class);
    world.wait(0.0);
    assert_eq!(resource(&world, SMALL), "nvidia.com/mig-1g.10gb");
}

#[test]
fn a_class_is_put_right_unless_the_driver_is_being_uninstalled() {
    let mut world = World::new(&[true]);
    world.wait(1.0);
    let made = world.get(Kind::Class, SMALL)["spec"].clone();
    world.put(Kind::Class, SMALL, json!({"spec": {"selectors": selectors(&["true"])}}));
    assert_eq!(world.calls_in(100.0), [format!("patch {SMALL}")]);
    assert_eq!(world.get(Kind::Class, SMALL)["spec"], made);
    world.delete(Kind::Class, SMALL);
    assert_eq!(world.calls_in(100.0), [format!("create {SMALL}")]);

    world.delete(Kind::Class, MIG);
    world.delete(Kind::Class, SMALL);
    assert_eq!(world.calls_in(100.0), NONE);
}

#[test]
fn a_suffix_becomes_part_of_the_names_and_an_impossible_name_is_passed_over() {
    let mut world = World::new(&[true]);
    let mut devices = world.get(Kind::NodeState, "n1")["status"]["allocatableDevices"].clone();
    (devices[1]["mig"]["profile"], devices[2]["mig"]["profile"]) =
        ("1g.10gb+me".into(), "2g/../x".into());
    world.report("n1", json!({"allocatableDevices": devices}));
    assert_eq!(world.calls_in(100.0).len(), 4);
    assert_eq!(resource(&world, "1g.10gb.me.mig.nvidia.com"), "nvidia.com/mig-1g.10gb.me");
}

#[test]
fn a_dropped_resource_name_returns_with_that_of_the_charts_class() {
    let mut world = World::new(&[true]);
    world.has_extended_resources = false;
    world.put(Kind::Class, GPU, json!({}));
    world.wait(100.0);
    world.has_extended_resources = true;
    world.put(Kind::Class, GPU, json!({"spec": {"extendedResourceName": "nvidia.com/gpu"}}));
    assert_eq!(world.calls_in(100.0).len(), 5);
    assert_eq!(resource(&world, SMALL), "nvidia.com/mig-1g.10gb");
}
