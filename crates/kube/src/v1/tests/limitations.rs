//! What Kubernetes leaves undone or does wrong.

use super::world::*;

fn plain_claim(world: &mut World, pod: &str) {
    let owner =
        json!({"apiVersion": "v1", "kind": "Pod", "name": pod, "uid": pod, "controller": true});
    let annotations = json!({"resource.kubernetes.io/extended-resource-claim": "true"});
    let metadata = json!({"annotations": annotations, "ownerReferences": [owner]});
    world.put(Kind::Claim, "made", json!({"metadata": metadata}));
    world.allocate("made", &["gpu-0"]);
}

#[test]
fn f24_kubernetes_is_reminded_of_an_ended_pod_ever_more_slowly_until_it_frees_the_claim() {
    let mut world = World::new(&[false]);
    world.plain_pod("p", "nvidia.com/gpu", 1);
    plain_claim(&mut world, "p");
    world.bind("p");
    assert!(!world.calls_in(100.0).contains(&"patch made".into()));

    world.delete(Kind::Pod, "p");
    assert_eq!(world.calls_in(0.6), ["patch made"]);
    assert_eq!(world.advisor().limitations()[0].0, "ResourceClaim ml/made");
    assert_eq!(world.calls_in(100.0).len(), 6);

    world.put(Kind::Claim, "made", json!({"status": null}));
    assert!(!world.calls_in(2000.0).contains(&"patch made".into()));
}

#[test]
fn f25_init_containers_count_as_the_version_of_kubernetes_counts_them() {
    for (minor, reasons) in [(34, vec!["TooFewGpus"]), (35, vec![])] {
        let mut world = World::new(&[false]);
        world.put(Kind::ServerVersion, "", json!({"minor": minor}));
        world.plain_pod("p", "nvidia.com/gpu", 1);
        let init = world.get(Kind::Pod, "p")["spec"]["containers"].clone();
        world.put(Kind::Pod, "p", json!({"spec": {"initContainers": init}}));
        world.wait(2.0);
        assert_eq!(world.reasons("p"), reasons);
        assert_eq!(world.advisor().limitations().len(), reasons.len());
    }
}

#[test]
fn f26_only_a_pod_that_nothing_can_have_served_hears_that_it_has_no_gpu() {
    let served_by_plugin =
        (Kind::Node, "n1", json!({"status": {"allocatable": {"nvidia.com/gpu": "0"}}}));
    let served_by_us = (Kind::Pod, "p", json!({"status": {"extendedResourceClaimStatus": {}}}));
    let unserved = (Kind::Pod, "p", json!({"status": {"phase": "Running"}}));
    for ((kind, name, patch), count) in [(served_by_plugin, 0), (served_by_us, 0), (unserved, 1)] {
        let mut world = World::new(&[false]);
        world.plain_pod("p", "nvidia.com/gpu", 1);
        world.bind("p");
        world.put(kind, name, patch);
        world.wait(11.0);
        assert_eq!(
            world.told("p").iter().filter(|it| it.contains("runs without a GPU")).count(),
            count
        );
    }
}

#[test]
fn a_class_that_does_not_exist_is_named_though_it_may_be_another_drivers() {
    let mut world = World::new(&[false]);
    world.waiting_pod("p", exactly(&[from("nics", &[])]));
    world.wait(11.0);
    assert_eq!(world.reasons("p"), ["MissingClass"]);
}

#[test]
fn what_the_scheduler_cannot_give_is_not_counted_as_free() {
    let mut world = World::new(&[true, false]);
    let free = |world: &World| {
        let all = world.advisor().capacity();
        [all.free_gpus, all.withheld_gpus, all.profiles["1g.10gb"].available]
    };
    assert_eq!(free(&world), [1, 0, 7]);
    for device in ["gpu-1", "gpu-0-mig-1g10gb-3"] {
        let spec = json!({"deviceSelector": {"device": device}, "taint": {"key": "k", "effect": "NoSchedule"}});
        world.put(Kind::TaintRule, device, json!({"spec": spec}));
    }
    assert_eq!(free(&world), [0, 1, 6]);
    world.switch_partitioning_off();
    assert_eq!(free(&world), [0, 1, 0]);
}
