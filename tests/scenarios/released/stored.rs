//! What the release left in a cluster, or beside it.

use std::fs;

use gpu_dra_e2e::manifests::{items, name};
use gpu_dra_e2e::prelude::*;
use gpu_dra_e2e::released::{self, Build, check_whole};

use super::{kubectl_gpu, record};
use crate::takeover::classic;

const BACKUP: &str = "gpu-dra-takeover.json";

/// The API server drops a field that the CRD no longer has, and refuses one that it has narrowed.
pub async fn the_api_server_keeps_all_of_a_released_node_state(world: &World) -> Result<()> {
    let driver = world.in_driver_namespace();
    for file in ["classic/node-states.json", "v1/node-states.json"] {
        for state in items(&released::read_json(file)?) {
            let mut object = state.clone();
            object["metadata"] = json!({"name": name(state)});
            driver.create(object).await?;
            let kept =
                driver.patch_status(kind::NODE_STATE, name(state), state["status"].clone()).await?;
            for part in ["spec", "status"] {
                check_whole(&state[part], &kept[part]).context(file)?;
            }
            driver.delete(kind::NODE_STATE, name(state)).await?;
        }
    }
    Ok(())
}

pub async fn a_takeover_that_the_release_began_is_finished_and_reverted(
    world: &World,
) -> Result<()> {
    let build = &Build::under_test()?;
    let path = world.cluster().dir().join(BACKUP);
    // The backup has every CRD that it finds, and those of the parameters are large.
    world.spoil_cluster();
    for definition in world.list(kind::CRD).await? {
        if name(&definition) != classic::STATE_CRD {
            world.delete(kind::CRD, name(&definition)).await?;
            world.gone(kind::CRD, name(&definition)).await?;
        }
    }
    classic::install(world, classic::minimal_crds()?).await?;
    let hardware = Spec::new().gpus(1, models::T4).mig_gpus(1, models::A30);
    let mut node = classic::Node::new(world, "n1", &hardware).await?;
    if released::is_recording() {
        node.give_gpu("whole", 0).await?;
        node.give_slice("slice", 1, "2g.12gb", 2).await?;
        node.report("NotReady").await?;
        let plugin = world.new_plugin().await?;
        let deletes = |request: &Seen| request.method == http::Method::DELETE;
        plugin.proxy().inject(Rule::new(Fault::KillClient, deletes));
        plugin.start_build(build, &["takeover", "--backup", &path.to_string_lossy()], &[]).await?;
        plugin.exited().await?;
        record(world, "takeover-interrupted.json", &fs::read_to_string(&path)?)?;
    }
    world.delete(kind::CRD, classic::STATE_CRD).await?;
    world.gone(kind::CRD, classic::STATE_CRD).await?;
    let interrupted = backup_for(world, "takeover-interrupted.json").await?;
    fs::write(&path, interrupted.to_string())?;
    let saved = &interrupted["nodeStates"][0]["spec"];

    // The file is now the only copy of the ledger.
    kubectl_gpu(world, build, "takeover").await?;

    let written = fs::read_to_string(&path)?;
    record(world, "takeover-finished.json", &written)?;
    let finished = backup_for(world, "takeover-finished.json").await?;
    check_whole(&finished, &serde_json::from_str(&written)?)?;
    let ledger = world.node_state("n1").await?.spec.allocated_claims;
    let uids = saved["allocatedClaims"].as_object().context("the backup has no ledger")?.keys();
    assert_eq!(Vec::from_iter(ledger.keys()), Vec::from_iter(uids));

    fs::write(&path, finished.to_string())?;
    kubectl_gpu(world, build, "takeover --revert").await?;

    let reverted = world.in_namespace(classic::NAMESPACE).get(classic::STATE, "n1").await?;
    check_whole(saved, &reverted["spec"])
}

/// A released backup, as if it had been made of this cluster and its Node.
async fn backup_for(world: &World, file: &str) -> Result<Value> {
    let mut backup = released::read_json(&format!("classic/{file}"))?;
    backup["cluster"] = world.get(kind::NAMESPACE, "kube-system").await?["metadata"]["uid"].take();
    backup["nodeStates"][0]["metadata"]["ownerReferences"][0]["uid"] =
        world.get(kind::NODE, "n1").await?["metadata"]["uid"].take();
    Ok(backup)
}
