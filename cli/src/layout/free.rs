//! `kubectl gpu layout free`. It annotates the Node, and the agent does the rest.

use anyhow::{Context, Result, ensure};
use gpu_dra_crds::names::FREE_LAYOUT_ANNOTATION;
use gpu_dra_crds::{InstanceState, NodeAllocationState};
use gpu_dra_layout::CONFIG_LABEL;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::output::{say, some_of};

pub async fn run(client: Client, name: &str, states: &[NodeAllocationState]) -> Result<()> {
    let nodes = Api::<Node>::all(client);
    let node =
        nodes.get_metadata(name).await.with_context(|| format!("cannot read Node {name}"))?;
    let is_labelled = node.labels().get(CONFIG_LABEL).is_some_and(|config| !config.is_empty());
    let Some(outcome) = outcome(name, is_labelled, states)? else {
        return say(&format!("{name} has no instance that its agent knows as a layout's"));
    };
    let annotations = json!({FREE_LAYOUT_ANNOTATION: jiff::Timestamp::now().to_string()});
    let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
    let patched = nodes.patch_metadata(name, &PatchParams::default(), &patch).await;
    patched.with_context(|| format!("cannot annotate Node {name}"))?;
    say(&outcome)
}

/// What the agent will do, or `None` if there is nothing to free.
pub fn outcome(
    node: &str,
    is_labelled: bool,
    states: &[NodeAllocationState],
) -> Result<Option<String>> {
    let gpus = states.iter().flat_map(|state| state.status.gpus());
    let laid_out = gpus.flat_map(|gpu| &gpu.instances).filter(|it| it.layout.is_some());
    // The report may not show yet that the label has gone.
    let (going, staying): (Vec<_>, Vec<_>) = laid_out.partition(|it| it.left_over || !is_labelled);
    if going.is_empty() {
        ensure!(
            staying.is_empty(),
            "{node} still follows a layout; end that first with `kubectl label node {node} {CONFIG_LABEL}-`"
        );
        return Ok(None);
    }
    let plural = if going.len() == 1 { "" } else { "s" };
    let mut text =
        format!("the agent of {node} will destroy {} instance{plural} of a layout", going.len());
    let in_use = going.iter().filter(|it| it.state == InstanceState::Claimed);
    let claims: Vec<_> = in_use.filter_map(|it| it.claim.clone()).collect();
    if !claims.is_empty() {
        text += &format!("; these claims keep theirs until they end: {}", some_of(&claims));
    }
    Ok(Some(text))
}
