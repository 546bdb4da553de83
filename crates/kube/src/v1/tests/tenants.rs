//! One tenant's claim harms nobody else.

use gpu_dra_client::{Guarded, read};
use gpu_dra_e2e::{schema, tenant::Tenant};
use k8s_openapi::api::resource::v1::ResourceClaim;

use super::world::*;

fn ledger(world: &World) -> Vec<&str> {
    let entries = world.get(Kind::NodeState, "n1")["spec"]["allocatedClaims"].as_object();
    entries.into_iter().flatten().map(|(uid, _)| uid.as_str()).collect()
}

#[test]
fn f47_f48_any_claim_is_read_keeps_its_device_and_leaves_the_ledger_valid() {
    let (mut flawed, mut shared, mut refused) = (0, 0, 0);
    for seed in 0..60 {
        let (mut world, mut tenant) = (World::new(&[true]), Tenant::new(seed));
        let names = ["0", "1", "2", "3", "4", "5", "6"];
        for name in names {
            let device = format!("gpu-0-mig-1g10gb-{name}");
            let claim =
                read::<ResourceClaim>(&tenant.v1_claim(name, Some(("n1", &device)))).unwrap();
            flawed += usize::from(claim.flaw.is_some());
            world.new_pod(name, json!({}));
            world.put(Kind::Claim, name, json!(claim.object));
            world.bind(name);
        }
        world.wait(1.0);

        let state = world.get(Kind::NodeState, "n1");
        schema::check("NodeAllocationState", state).unwrap_or_else(|it| panic!("{seed}: {it:#}"));
        assert_eq!(ledger(&world), names, "{seed}");
        assert!(state["spec"].to_string().len() < 7 * 4096, "{seed}");
        for name in names {
            let is_shared =
                !state["spec"]["allocatedClaims"][name]["named"][0]["sharing"].is_null();
            shared += usize::from(is_shared);
            refused += usize::from(world.reasons(name) == ["InvalidParameters"]);
        }
    }
    assert!(flawed > 40 && shared > 20 && refused > 100, "{flawed} {shared} {refused}");
}

#[test]
fn f47_a_claim_with_fields_of_the_wrong_type_keeps_its_device_and_its_pod_is_told() {
    for (spec, allocation) in [(json!({"devices": 1}), None), (json!({}), Some(json!("?")))] {
        let mut world = World::new(&[false]);
        world.tenant("gpu-0");
        world.wait(1.0);
        let mut claim = world.get(Kind::Claim, "gpu-0").clone();
        (claim["spec"], claim["metadata"]["resourceVersion"]) = (spec, json!("1000"));
        allocation.into_iter().for_each(|it| claim["status"]["allocation"] = it);
        let claim: Guarded<ResourceClaim> = serde_json::from_str(&claim.to_string()).unwrap();
        world.allocator.observe(Change::Applied(claim.into()), world.now);
        world.waiting_pod("next", exactly(&[from(GPU, &[])]));
        world.wait(100.0);

        assert_eq!((ledger(&world), world.reasons("next")), (vec!["gpu-0"], vec!["Full"]));
        assert!(world.told("gpu-0")[0].contains("cannot be read"), "{:?}", world.told("gpu-0"));
    }
}

/// How often the ledger is written in so many seconds, if each write meets this refusal.
fn refused_writes(world: &mut World, seconds: u32, why: &str) -> usize {
    let mut count = 0;
    for _ in 0..seconds {
        world.now += std::time::Duration::from_secs(1);
        for call in world.decide() {
            assert_eq!(call.target, Target::NodeState("n1".into()));
            world.allocator.completed(&call.target, Reply::Refused(why.into()), world.now);
            count += 1;
        }
    }
    count
}

#[test]
fn a_write_that_is_refused_for_good_rests_until_it_or_its_object_changes() {
    let mut world = World::new(&[false, false]);
    world.wait(1.0);
    world.tenant("gpu-0");
    assert_eq!(refused_writes(&mut world, 3 * 3600, "denied"), 7);
    world.put(Kind::NodeState, "n1", json!({"metadata": {"labels": {"a": "b"}}}));
    assert_eq!(refused_writes(&mut world, 3 * 3600, "denied"), 6);

    world.tenant("gpu-1");
    world.wait(11.0);
    assert_eq!(ledger(&world), ["gpu-0", "gpu-1"]);
}

#[test]
fn a_write_goes_through_soon_after_the_right_to_it_is_granted() {
    let mut world = World::new(&[false]);
    world.wait(1.0);
    world.tenant("gpu-0");
    let why = r#"nodeallocationstates "n1" is forbidden: User "c" cannot patch resource "n""#;
    refused_writes(&mut world, 3 * 3600, why);
    world.wait(11.0);
    assert_eq!(ledger(&world), ["gpu-0"]);
}
