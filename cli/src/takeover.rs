//! `kubectl gpu takeover`: from NVIDIA's classic driver to gpu-dra, and back.
//!
//! The two versions of NodeAllocationState cannot be converted in place, since one's status is a string. So either
//! direction saves the objects, deletes the CRD, creates the other, and creates the objects again. The backup says how
//! far a run has come, and every step can be repeated.

mod backup;
mod cluster;
mod convert;
mod running;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use gpu_dra_crds::DraApi;
use gpu_dra_crds::names::DEFAULT_NAMESPACE;
use kube::Client;
use serde_json::Value;

use crate::output::{self, say};
use backup::{Backup, TakeoverPhase};
use cluster::{Cluster, Definition, NODE_STATES};
use convert::Converted;

/// The versions of the NodeAllocationState in NVIDIA's driver and in gpu-dra.
const CLASSIC: &str = "v1alpha1";
const OURS: &str = "v1alpha2";

#[derive(clap::Args)]
pub struct Options {
    /// Where the old objects and the progress are saved. Keep it: it is the way back
    #[arg(long, value_name = "FILE", default_value = "gpu-dra-takeover.json")]
    backup: PathBuf,
    /// Go back to NVIDIA's driver, with the allocations of today
    #[arg(long)]
    revert: bool,
    /// Go ahead although a node's object says Ready, as it does when NVIDIA's plugin was killed
    #[arg(long, conflicts_with = "revert")]
    assume_stopped: bool,
}

struct Takeover {
    cluster: Cluster,
    options: Options,
    /// Where gpu-dra is to run, if that was given.
    namespace: Option<String>,
}

pub async fn run(client: Client, namespace: Option<String>, options: Options) -> Result<()> {
    let api = DraApi::discover(&client).await.context("cannot reach the API server")?;
    ensure!(
        api != Some(DraApi::V1),
        "this cluster serves resource.k8s.io/v1, where NVIDIA's classic driver cannot run, so there is nothing to take \
         over or go back to; install gpu-dra, and bring manifests over with `kubectl gpu convert`"
    );
    let takeover = Takeover { cluster: Cluster::new(client), options, namespace };
    let backup = takeover.load().await?;
    if takeover.options.revert {
        takeover.revert(backup).await
    } else {
        takeover.advance(backup).await
    }
}

impl Takeover {
    async fn load(&self) -> Result<Option<Backup>> {
        let (path, namespace) = (&self.options.backup, &self.namespace);
        let Some(backup) = Backup::load(path)? else { return Ok(None) };
        ensure!(
            backup.cluster == self.cluster.id().await?,
            "{path:?} belongs to another cluster; check --context, or name another file with --backup"
        );
        ensure!(
            backup.phase == TakeoverPhase::Reverted
                || namespace.as_ref().is_none_or(|asked| *asked == backup.namespace),
            "this takeover began with --namespace {}; go on with that",
            backup.namespace
        );
        Ok(Some(backup))
    }

    async fn advance(&self, earlier: Option<Backup>) -> Result<()> {
        let path = &self.options.backup;
        let present = self.cluster.definition(NODE_STATES).await?;
        let classic = present.as_ref().filter(|it| it.serves(CLASSIC));
        let mut backup = match (earlier, classic) {
            (Some(Backup { phase: TakeoverPhase::Reverting { .. }, .. }), _) => {
                bail!(
                    "a revert was interrupted; finish it first with `kubectl gpu takeover --revert`"
                )
            }
            (
                Some(
                    backup @ Backup {
                        phase: TakeoverPhase::Saved | TakeoverPhase::Restored, ..
                    },
                ),
                Some(classic),
            ) if Some(classic.uid()) != backup.classic_uid() => {
                bail!(
                    "NVIDIA's CRD was installed again halfway through the takeover, and lacks the allocations; put them \
                     back with `kubectl gpu takeover --revert`, then start over"
                )
            }
            // Nothing is deleted yet, and NVIDIA's driver may have run since an earlier attempt.
            (earlier, Some(classic)) => self.save(classic, earlier).await?,
            (Some(Backup { phase: TakeoverPhase::TakenOver, .. }), None) => {
                return say("The takeover is already complete.");
            }
            (
                Some(
                    backup @ Backup {
                        phase: TakeoverPhase::Saved | TakeoverPhase::Restored, ..
                    },
                ),
                None,
            ) => {
                running::refuse_pods(&self.cluster, running::NVIDIA).await?;
                say(&format!("Going on from {path:?}."))?;
                backup
            }
            (_, None) => bail!(
                "this cluster has no NodeAllocationState {CLASSIC} to take over, and no takeover is under way in \
                 {path:?}; if one was interrupted, name its file with --backup"
            ),
        };

        let ours: Vec<_> =
            gpu_dra_crds::definitions().into_iter().map(|it| Definition(it.object)).collect();
        if backup.phase == TakeoverPhase::Saved {
            let states = convert::to_ours(&backup.node_states, &backup.namespace)?.objects;
            self.cluster.create_namespace(&backup.namespace).await?;
            // Until it has a status subresource, an object's ledger and status are written together, and no agent can
            // report its node ready. So daemons that already run allocate nothing before all is restored.
            let staged = node_states_of(&ours)?.without_subresources();
            self.refill(present, &staged, OURS, &states).await?;
            backup.enter(TakeoverPhase::Restored, path)?;
        }
        self.install(&ours).await?;
        backup.enter(TakeoverPhase::TakenOver, path)?;
        say(&format!(
            "Done. Start gpu-dra in namespace {}, and keep {path:?} as the way back.",
            backup.namespace
        ))
    }

    async fn save(&self, classic: &Definition, earlier: Option<Backup>) -> Result<Backup> {
        let Options { backup: path, assume_stopped, .. } = &self.options;
        running::refuse_pods(&self.cluster, running::NVIDIA).await?;
        let node_states = self.cluster.node_states(classic, CLASSIC).await?;
        if !assume_stopped {
            running::refuse_ready_nodes(&node_states)?;
        }
        let before = earlier.as_ref().map(|it| &*it.namespace);
        let namespace = self.namespace.as_deref().or(before).unwrap_or(DEFAULT_NAMESPACE);
        warn(convert::to_ours(&node_states, namespace)?);

        let mut definitions = Vec::new();
        for ours in gpu_dra_crds::definitions() {
            definitions.extend(self.cluster.definition(Definition(ours.object).name()).await?);
        }
        let backup =
            Backup::new(self.cluster.id().await?, namespace.into(), definitions, node_states);
        if earlier.is_some_and(|earlier| earlier.node_states != backup.node_states) {
            say(&format!("Kept the earlier backup as {:?}.", backup::set_aside(path)?))?;
        }
        backup.store(path)?;
        let (definitions, nodes) = (backup.definitions.len(), backup.node_states.len());
        say(&format!("Saved {definitions} CRDs and {nodes} NodeAllocationStates to {path:?}."))?;
        Ok(backup)
    }

    async fn revert(&self, backup: Option<Backup>) -> Result<()> {
        let path = &self.options.backup;
        let mut backup = backup.with_context(|| {
            format!("{path:?} does not exist; name the takeover's file with --backup")
        })?;
        if backup.phase == TakeoverPhase::Reverted {
            return say("The takeover is already reverted.");
        }
        let present = self.cluster.definition(NODE_STATES).await?;
        if present.as_ref().is_some_and(|it| it.is_still(backup.classic_uid())) {
            backup.enter(TakeoverPhase::Reverted, path)?;
            return say("The takeover had changed nothing yet.");
        }
        running::refuse_pods(&self.cluster, running::NVIDIA).await?;
        running::refuse_pods(&self.cluster, running::GPU_DRA).await?;
        running::refuse_leader(&self.cluster, &backup.namespace).await?;

        let ours = present.as_ref().filter(|it| it.serves(OURS));
        let (node_states, source) = match (&backup.phase, ours) {
            (TakeoverPhase::Reverting { node_states, source }, _)
                if ours.is_none_or(|it| source.as_deref() != Some(it.uid())) =>
            {
                (node_states.clone(), source.clone())
            }
            (TakeoverPhase::Saved, _) | (TakeoverPhase::Restored, None) => {
                (backup.node_states.clone(), None)
            }
            // The saved ledgers are out of date, and would give slices twice.
            (_, Some(ours)) => {
                let mut today = self.cluster.node_states(ours, OURS).await?;
                today.retain(|state| state["metadata"]["namespace"] == backup.namespace);
                let classic = warn(convert::to_classic(&today, &backup.node_states)?);
                (classic, Some(ours.uid().to_owned()))
            }
            (_, None) => bail!(
                "gpu-dra's NodeAllocationState CRD is gone, and the ledgers in {path:?} may be out of date; apply \
                 manifests/crds and let gpu-dra rebuild its ledgers, then revert"
            ),
        };
        backup
            .enter(TakeoverPhase::Reverting { node_states: node_states.clone(), source }, path)?;
        say(&format!("Saved the ledgers of {} nodes to {path:?}.", node_states.len()))?;

        let states: Vec<_> = node_states.iter().map(convert::recreatable).collect();
        for namespace in convert::namespaces(&states) {
            self.cluster.create_namespace(namespace).await?;
        }
        self.refill(present, node_states_of(&backup.definitions)?, CLASSIC, &states).await?;
        self.install(&backup.definitions).await?;
        backup.enter(TakeoverPhase::Reverted, path)?;
        say("Done. Start NVIDIA's driver.")
    }

    /// Puts `wanted` in the place of the `present` NodeAllocationState CRD, and restores `states` under it.
    async fn refill(
        &self,
        present: Option<Definition>,
        wanted: &Definition,
        version: &str,
        states: &[Value],
    ) -> Result<()> {
        if let Some(old) = present.filter(|it| !it.serves(version)) {
            self.cluster.delete(&old).await?;
            say("Deleted the old NodeAllocationState CRD.")?;
        }
        self.cluster.install(wanted).await?;
        for state in states {
            self.cluster.restore(state, version).await?;
        }
        say(&format!("Restored the ledgers of {} nodes as {version}.", states.len()))
    }

    async fn install(&self, definitions: &[Definition]) -> Result<()> {
        for definition in definitions {
            self.cluster.install(definition).await?;
        }
        say(&format!("Installed {} CRDs.", definitions.len()))
    }
}

fn node_states_of(definitions: &[Definition]) -> Result<&Definition> {
    let found = definitions.iter().find(|it| it.name() == NODE_STATES);
    found.context("the backup lacks the NodeAllocationState CRD")
}

fn warn(converted: Converted) -> Vec<Value> {
    converted.warnings.iter().for_each(|warning| output::complain("warning", warning));
    converted.objects
}
