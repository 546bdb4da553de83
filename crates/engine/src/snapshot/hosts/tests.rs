use gpu_dra_model::Node;
use serde_json::{Value, from_value, json};

use super::*;

fn hosts(spec: Value) -> Hosts {
    let node: Node = from_value(json!({
        "metadata": {"labels": {"zone": "a", "rack": "7"}},
        "spec": spec,
        "status": {"allocatable": {"cpu": "4", "memory": "8Gi", "pods": "3"}},
    }))
    .unwrap();
    let mut hosts = Hosts::default();
    hosts.set_node("n1", Some(node.into()));
    hosts
}

fn pod(mut spec: Value) -> PodInfo {
    spec["resourceClaims"] = json!([{"name": "gpu", "source": {"resourceClaimName": "gpu"}}]);
    PodInfo::of(from_value(json!({"spec": spec})).unwrap()).unwrap()
}

fn cpu(amount: &str) -> Value {
    json!({"resources": {"requests": {"cpu": amount}}})
}

fn has_room(hosts: &Hosts, spec: Value) -> bool {
    hosts.shortfall("n1", (&Key::new("ml", "new"), &pod(spec)), |_| false).is_none()
}

#[test]
fn a_seated_pod_takes_room_until_it_leaves() {
    let (mut hosts, key) = (hosts(json!({})), Key::new("ml", "old"));
    hosts.seat(&key, Some(("n1", &pod(json!({"containers": [cpu("2500m")]})))));
    assert!(has_room(&hosts, json!({"containers": [cpu("1"), cpu("0.5")]})));
    assert!(!has_room(&hosts, json!({"containers": [cpu("1"), cpu("501m")]})));

    assert_eq!(hosts.seat(&key, None).as_deref(), Some("n1"));
    assert!(has_room(&hosts, json!({"containers": [cpu("4")]})));
    assert!(hosts.used.is_empty());
}

#[test]
fn pods_without_requests_still_count_against_the_pod_limit() {
    let mut hosts = hosts(json!({}));
    for name in ["a", "b", "c"] {
        assert!(has_room(&hosts, json!({})));
        hosts.seat(&Key::new("ml", name), Some(("n1", &pod(json!({})))));
    }
    assert!(!has_room(&hosts, json!({})));
}

#[test]
fn init_containers_sidecars_and_overhead_count_as_in_the_scheduler() {
    let hosts = hosts(json!({}));
    let sidecar = json!({"restartPolicy": "Always", "resources": {"requests": {"cpu": "1"}}});
    let fits = |init: Value, main| {
        has_room(&hosts, json!({"initContainers": init, "containers": [cpu(main)]}))
    };
    assert!(fits(json!([cpu("4"), cpu("4")]), "4"));
    assert!(fits(json!([cpu("4"), sidecar]), "3"));
    assert!(!fits(json!([sidecar, cpu("4")]), "1"));
    assert!(!fits(json!([sidecar]), "4"));
    assert!(!has_room(&hosts, json!({"containers": [cpu("4")], "overhead": {"cpu": "1m"}})));
}

#[test]
fn a_resource_that_the_node_lacks_passes_only_on_the_schedulers_word() {
    let pod =
        pod(json!({"containers": [{"resources": {"requests": {"example.com/dongle": "1"}}}]}));
    let fits =
        |vouched| hosts(json!({})).shortfall("n1", (&Key::default(), &pod), |_| vouched).is_none();
    assert!(fits(true) && !fits(false));
}

#[test]
fn host_ports_collide_by_number_protocol_and_address() {
    let on = |port: Value| json!({"containers": [{"ports": [port]}]});
    let mut hosts = hosts(json!({}));
    let first = pod(on(json!({"hostPort": 80, "hostIP": "192.0.2.1"})));
    hosts.seat(&Key::new("ml", "old"), Some(("n1", &first)));
    assert!(!has_room(&hosts, on(json!({"hostPort": 80, "protocol": "TCP"}))));
    assert!(has_room(&hosts, on(json!({"hostPort": 80, "hostIP": "192.0.2.2"}))));
    assert!(has_room(&hosts, on(json!({"hostPort": 80, "protocol": "UDP"}))));
    assert!(has_room(&hosts, on(json!({"containerPort": 80}))));
}

#[test]
fn taints_and_cordons_need_a_toleration() {
    let tainted = json!({"taints": [{"key": "team", "value": "ml", "effect": "NoSchedule"}]});
    let allows = |node: &Value, toleration: Value| {
        hosts(node.clone()).allows("n1", Some(&pod(json!({"tolerations": [toleration]}))), &[])
    };
    assert!(allows(&tainted, json!({"key": "team", "value": "ml"})));
    assert!(allows(&tainted, json!({"operator": "Exists"})));
    assert!(!allows(&tainted, json!({"key": "team", "value": "web"})));
    assert!(!allows(&tainted, json!({"key": "team", "operator": "Exists", "effect": "NoExecute"})));

    let cordoned = json!({"unschedulable": true});
    assert!(!allows(&cordoned, json!({"key": "team", "operator": "Exists"})));
    assert!(allows(&cordoned, json!({"operator": "Exists"})));
    assert!(!hosts(cordoned).allows("n1", None, &[]));
}

#[test]
fn node_affinity_follows_the_schedulers_operators() {
    let allows = |term: Value| {
        let required = json!({"nodeSelectorTerms": [term]});
        let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": required});
        hosts(json!({})).allows(
            "n1",
            Some(&pod(json!({"affinity": {"nodeAffinity": affinity}}))),
            &[],
        )
    };
    for (key, operator, values, expected) in [
        ("zone", "In", vec!["a", "b"], true),
        ("zone", "NotIn", vec!["a"], false),
        ("absent", "NotIn", vec!["a"], true),
        ("zone", "Exists", vec![], true),
        ("zone", "DoesNotExist", vec![], false),
        ("rack", "Gt", vec!["6"], true),
        ("rack", "Lt", vec!["7"], false),
        ("zone", "Gt", vec!["0"], false),
    ] {
        let term =
            json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        assert_eq!(allows(term), expected, "{key} {operator}");
    }
    assert!(allows(
        json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]})
    ));
    assert!(!allows(json!({})));
}
