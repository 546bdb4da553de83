//! When a pod is told, and when it is not.

use super::world::*;

const NONE: [&str; 0] = [];

fn gpu() -> Value {
    exactly(&[from(GPU, &[])])
}

#[test]
fn nothing_is_said_before_the_scheduler_has_turned_the_pod_down() {
    let mut world = World::new(&[false]);
    world.tenant("gpu-0");
    world.new_pod("p", gpu());
    world.wait(100.0);
    assert_eq!(world.reasons("p"), NONE);
    assert_eq!(world.allocator.engine().stats().pending, [("Negotiating", 1)].into());
    world.turn_down("p");
    world.wait(1.0);
    assert_eq!(world.reasons("p"), ["Full"]);
    assert_eq!(world.allocator.engine().stats().pending, [("Full", 1)].into());
    assert_eq!(world.allocator.engine().stats().capacity.used_gpus, 1);

    world.delete(Kind::Pod, "gpu-0");
    world.delete(Kind::Claim, "gpu-0");
    world.allocate("p", &["gpu-0"]);
    world.wait(100.0);
    assert_eq!(world.reasons("p"), ["Full"]);
    assert_eq!(world.allocator.engine().stats().pending, [].into());
}

#[test]
fn a_shortage_that_only_a_lagging_watch_shows_is_not_told() {
    let mut world = World::new(&[false]);
    world.tenant("gpu-0");
    world.wait(1.0);
    world.waiting_pod("p", gpu());
    world.wait(0.3);
    world.delete(Kind::Claim, "gpu-0");
    world.wait(100.0);
    assert_eq!(world.reasons("p"), NONE);
}

#[test]
fn a_plain_pod_is_not_blamed_for_its_own_allocation() {
    let mut world = World::new(&[false]);
    for pod in ["p", "other"] {
        world.plain_pod(pod, "nvidia.com/gpu", 1);
    }
    let owner =
        json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "p", "controller": true});
    let annotations = json!({"resource.kubernetes.io/extended-resource-claim": "true"});
    let metadata = json!({"annotations": annotations, "ownerReferences": [owner]});
    world.put(Kind::Claim, "made", json!({"metadata": metadata, "spec": {"devices": gpu()}}));
    world.allocate("made", &["gpu-0"]);
    world.wait(100.0);
    assert_eq!((world.reasons("p"), world.reasons("other")), (vec![], vec!["Full"]));

    world.bind("p");
    world.report_gpu(0, json!({"unavailable": {"reason": "Xid"}}));
    world.wait(0.0);
    assert_eq!(world.reasons("p"), ["DeviceUnhealthy"]);
}

#[test]
fn a_pod_does_not_hear_of_a_class_that_is_being_made() {
    let mut world = World::new(&[true]);
    world.plain_pod("p", "nvidia.com/mig-1g.10gb", 1);
    let slow = world.decide();
    world.wait(5.0);
    slow.iter().for_each(|call| world.answer(call));
    world.wait(15.0);
    assert_eq!(world.reasons("p"), NONE);
}

#[test]
fn what_is_another_drivers_or_a_device_plugins_is_left_alone() {
    let mut world = World::new(&[true]);
    let theirs = selectors(&["device.driver == 'nic.example.com'"]);
    world.put(Kind::Class, "nic", json!({"spec": {"selectors": theirs}}));
    world.put(Kind::Node, "old", json!({"status": {"allocatable": {"nvidia.com/gpu": "8"}}}));
    world.waiting_pod("nic", exactly(&[from("nic", &[])]));
    world.waiting_pod("either", first_available(&[from(GPU, &[]), from("nic", &[])]));
    world.plain_pod("fpga", "example.com/fpga", 1);
    world.plain_pod("none", "nvidia.com/mig-9g.90gb", 0);
    world.plain_pod("plugin", "nvidia.com/gpu", 1);
    assert!(!world.calls_in(100.0).iter().any(|call| call.starts_with("warn")));
    assert_eq!(world.allocator.engine().stats().pending, [].into());
}

#[test]
fn a_pod_hears_again_of_a_new_cause_a_lost_event_and_one_about_to_be_dropped() {
    let mut world = World::new(&[false]);
    world.waiting_pod("p", exactly(&[slice("4g.40gb")]));
    world.wait(0.4);
    world.now += std::time::Duration::from_secs(1);
    let lost = world.decide().remove(0);
    world.allocator.completed(&lost.target, Reply::Failed { retry_after: None }, world.now);
    world.wait(1.0);
    assert_eq!(world.reasons("p"), ["MigDisabled"]);

    world.report_gpu(0, json!({"migEnabled": true}));
    world.tenant("gpu-0-mig-1g10gb-0");
    world.wait(2.0);
    assert_eq!(world.reasons("p"), ["MigDisabled", "Fragmented"]);
    world.tenant("gpu-0-mig-1g10gb-6");
    world.wait(44.0 * 60.0);
    assert_eq!(world.reasons("p").len(), 2);
    world.wait(2.0 * 60.0);
    assert_eq!(world.reasons("p"), ["MigDisabled", "Fragmented", "Fragmented"]);
}

#[test]
fn many_different_pods_are_judged_over_several_rounds_and_all_are_told() {
    let mut world = World::new(&[false]);
    for number in 0..60 {
        let selector = format!("{OURS}.index == {}", number + 1);
        world.waiting_pod(&format!("p{number}"), exactly(&[from(GPU, &[&selector])]));
    }
    world.decide();
    assert_eq!(world.allocator.next_deadline(), Some(world.now));
    assert_eq!(world.calls_in(2.0).len(), 60);

    // On a slow machine, in a cluster that never rests, the last pod still has its turn.
    world.report_gpu(0, json!({"index": 99}));
    for second in 0..6 {
        world.put(Kind::Node, "n1", json!({"metadata": {"labels": {"at": second.to_string()}}}));
        world.now += std::time::Duration::from_secs(1);
        for call in world.decide() {
            world.allocator.completed(&call.target, Reply::Done, world.now);
            world.log.push(format!("{:?}", call.target));
        }
    }
    assert_eq!(world.log.len(), 60);
}

#[test]
fn a_pod_that_waits_for_nothing_of_ours_any_more_is_not_counted() {
    let mut world = World::new(&[true]);
    world.waiting_pod("p", gpu());
    world.plain_pod("served", "nvidia.com/gpu", 1);
    world.wait(2.0);
    assert_eq!(world.allocator.engine().stats().pending, [("GpusInMigMode", 2)].into());
    world.delete(Kind::Claim, "p");
    world.put(Kind::Node, "n1", json!({"status": {"allocatable": {"nvidia.com/gpu": "1"}}}));
    world.bind("served");
    world.wait(0.0);
    assert_eq!(world.allocator.engine().stats().pending, [].into());
}

#[test]
fn a_pod_that_fits_and_is_passed_over_hears_of_the_schedulers_known_faults() {
    let mut world = World::new(&[true]);
    world.plain_pod("early", "nvidia.com/mig-1g.10gb", 1);
    world.plain_pod("late", "nvidia.com/mig-1g.10gb", 1);
    let later = json!({"creationTimestamp": "2030-01-01T00:00:00Z"});
    world.put(Kind::Pod, "late", json!({"metadata": later}));
    let two = exactly(&[slice("1g.10gb"), slice("1g.10gb")]);
    world.waiting_pod("loose", two.clone());
    world.waiting_pod("tied", on_one_gpu(two));
    for pod in ["early", "late"] {
        world.turn_down_saying(
            pod,
            "0/1 nodes are available: 1 Insufficient nvidia.com/mig-1g.10gb.",
        );
    }
    for pod in ["loose", "tied"] {
        world.turn_down_saying(pod, "0/1 nodes are available: 1 cannot allocate all claims.");
    }
    assert!(!world.calls_in(19.0).iter().any(|call| call.starts_with("warn")));
    assert_eq!(world.calls_in(600.0).len(), 4);
    for pod in ["late", "loose"] {
        assert!(world.told(pod)[0].contains("it lacks no GPU. The scheduler says: 0/1 nodes"));
    }
    assert!(world.told("early")[0].contains("its DeviceClass came after the pod"));
    assert!(world.told("tied")[0].contains(".parentUUID == 'n1-0'"));
}
