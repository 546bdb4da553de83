//! Admin access: when the controller allocates it, and that it holds nothing.

use super::world::*;

fn every_gpu() -> Value {
    with(from(GPU, &[]), json!({"adminAccess": true, "allocationMode": "All"}))
}

/// The node that the controller allocates the claim of the waiting pod `p` on.
fn allocated_on(mig_modes: &[bool], devices: Value, arrange: fn(&mut World)) -> Option<String> {
    let mut world = World::new(mig_modes);
    world.waiting_pod("p", devices);
    let owner =
        json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "p", "controller": true});
    world.put(Kind::Claim, "p", json!({"metadata": {"ownerReferences": [owner]}}));
    arrange(&mut world);
    let writes = world.calls_in(600.0).iter().filter(|call| *call == "patch p").count();
    let terms = &world.get(Kind::Claim, "p")["status"]["allocation"]["nodeSelector"];
    let node = terms["nodeSelectorTerms"][0]["matchFields"][0]["values"][0].as_str();
    assert_eq!(writes, usize::from(node.is_some()));
    node.map(String::from)
}

#[test]
fn it_is_allocated_only_where_the_scheduler_cannot_and_the_pod_can_run() {
    let (watch, n1) = (|| exactly(&[every_gpu()]), Some("n1".to_owned()));
    let fault: fn(&mut World) =
        |world| world.report_gpu(0, json!({"unavailable": {"reason": "Xid", "message": "48"}}));
    assert_eq!(allocated_on(&[true, true], watch(), |_| {}), n1);
    assert_eq!(allocated_on(&[false, false], watch(), fault), n1);
    assert_eq!(allocated_on(&[false], watch(), |world| world.tenant("gpu-0")), n1);
    assert_eq!(allocated_on(&[true, false], watch(), |_| {}), None);

    let obstacles: [fn(&mut World); 5] = [
        |world| world.put(Kind::Claim, "p", json!({"metadata": {"ownerReferences": []}})),
        |world| world.put(Kind::Pod, "p", json!({"status": {"conditions": []}})),
        |world| world.put(Kind::Pod, "p", json!({"spec": {"nodeSelector": {"zone": "b"}}})),
        |world| world.put(Kind::Node, "n1", json!({"status": {"allocatable": {"pods": "0"}}})),
        |world| world.report("n1", json!({"conditions": []})),
    ];
    for (number, obstacle) in obstacles.into_iter().enumerate() {
        assert_eq!(allocated_on(&[true], watch(), obstacle), None, "{number}");
    }
    for requests in [
        vec![with(every_gpu(), json!({"adminAccess": null}))],
        vec![with(every_gpu(), json!({"allocationMode": "ExactCount"}))],
        vec![with(every_gpu(), from(GPU, &["true"]))],
        vec![every_gpu(), slice("1g.10gb")],
    ] {
        assert_eq!(allocated_on(&[true], exactly(&requests), |_| {}), None, "{requests:?}");
    }
}

#[test]
fn it_is_in_no_ledger_and_no_count_and_hears_of_no_shortage() {
    let mut world = World::new(&[false, false]);
    world.tenant("gpu-0");
    world.waiting_pod("p", exactly(&[every_gpu()]));
    world.wait(600.0);
    let (ledger, before) =
        (world.get(Kind::NodeState, "n1").clone(), world.allocator.engine().stats());

    let result = |it| json!({"request": "r0", "driver": GPU, "pool": "n1", "device": it, "adminAccess": true});
    let results = ["gpu-0", "gpu-1"].map(result);
    world.put(
        Kind::Claim,
        "p",
        json!({"status": {"allocation": {"devices": {"results": results}}}}),
    );
    world.bind("p");
    world.wait(600.0);

    assert_eq!((world.get(Kind::NodeState, "n1"), world.told("p")), (&ledger, vec![]));
    let after = world.allocator.engine().stats();
    assert_eq!((after.capacity, after.pending.len()), (before.capacity, 0));
}

#[test]
fn a_monitor_hears_why_no_node_is_ready_for_it() {
    let mut world = World::new(&[true]);
    world.report("n1", json!({"conditions": []}));
    world.waiting_pod("p", exactly(&[every_gpu()]));
    world.wait(2.0);
    assert_eq!(world.reasons("p"), ["NodeNotReady"]);
}
