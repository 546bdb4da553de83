//! One tenant's claim harms nobody else.

use gpu_dra_client::read;
use gpu_dra_crds::MigDeviceClaimParameters;
use gpu_dra_crds::classic::ResourceClaim;
use gpu_dra_e2e::{schema, tenant::Tenant};
use serde_json::json;

use super::world::*;
use crate::{Change, Object};

#[test]
fn f47_f48_any_parameters_are_served_or_refused_by_name_and_leave_the_ledger_valid() {
    let (mut malformed, mut served) = (0, 0);
    for seed in 0..300 {
        let mut world = World::new();
        world.node("n1", &[true]);
        world.slice_pod("odd", "1g.10gb", json!({}));
        let mut parameters =
            read::<MigDeviceClaimParameters>(&Tenant::new(seed).mig_parameters("odd")).unwrap();
        let stored = &mut parameters.object.metadata;
        (stored.namespace, stored.resource_version) = (Some("ml".into()), Some("1000".into()));
        let spec = json!(parameters.object.spec);
        match parameters.into() {
            Object::MigParameters(_) => {
                world.put_unseen(Kind::MigParameters, "odd", json!({"spec": null}));
                world.put(Kind::MigParameters, "odd", json!({"spec": spec}));
            }
            other => {
                malformed += 1;
                world.allocator.observe(Change::Applied(other), world.now);
            }
        }
        world.settle();

        assert!(world.run("good", "1g.10gb"), "{seed}");
        let state = world.get(Kind::NodeState, "n1");
        schema::check("NodeAllocationState", state).unwrap_or_else(|it| panic!("{seed}: {it:#}"));
        let status = json!({"status": world.get(Kind::MigParameters, "odd")["status"]});
        schema::check("MigDeviceClaimParameters", &status).unwrap();
        assert!(state["spec"].to_string().len() + status.to_string().len() < 8192, "{seed}");
        assert_ne!(world.handle("odd").is_some(), !world.reasons("odd").is_empty(), "{seed}");
        served += usize::from(world.handle("odd").is_some());
    }
    assert!(malformed > 10 && served > 10, "{malformed} {served}");
}

fn damage(world: &mut World, claim: &str, field: &str) {
    world.put_unseen(Kind::Claim, claim, json!({}));
    let mut stored = world.get(Kind::Claim, claim).clone();
    let (part, field) = field.split_once('.').unwrap();
    stored[part][field] = json!(7);
    let damaged = read::<ResourceClaim>(stored.to_string().as_bytes()).unwrap();
    world.allocator.observe(Change::Applied(damaged.into()), world.now);
}

#[test]
fn f47_a_claim_that_cannot_be_read_keeps_its_devices_also_after_a_restart() {
    for field in
        ["spec.allocationMode", "status.allocation", "status.driverName", "metadata.finalizers"]
    {
        for restarts in [false, true] {
            let mut world = World::new();
            world.node("n1", &[true]);
            assert!(world.run("odd", "7g.80gb"));
            if restarts {
                world.restart();
            }
            damage(&mut world, "odd", field);
            world.log.clear();
            world.wait(100);

            assert_eq!(world.log, [""; 0], "{field}");
            assert!(!world.run("next", "1g.10gb"), "{field}");
            assert_eq!(world.ledger("n1"), ["odd"], "{field}");
        }
    }
}

#[test]
fn f47_a_pod_hears_that_its_claim_cannot_be_read() {
    let mut world = World::new();
    world.node("n1", &[true]);
    world.slice_pod("odd", "7g.80gb", json!({}));
    damage(&mut world, "odd", "spec.parametersRef");

    assert!(world.run("next", "7g.80gb"));
    let message = world.last_message("odd");
    assert!(message.contains("cannot be read (spec.parametersRef: invalid type"), "{message}");
}
