//! Tells the cluster of a clean stop.

use std::time::Duration;

use gpu_dra_agent::{StepError, stopped};
use gpu_dra_crds::NodeAllocationState;
use kube::api::ListParams;

use super::api::{Api, request};

/// The successor waits for this, and so do its pods.
const PATIENCE: Duration = Duration::from_secs(2);

impl Api {
    pub async fn report_stop(&self, namespace: &str) {
        let states = kube::Api::<NodeAllocationState>::namespaced(self.client.clone(), namespace);
        // The agent's role has no `get`.
        let own = ListParams::default().fields(&format!("metadata.name={}", self.node));
        let write = async {
            loop {
                let mut found = request("read the NodeAllocationState", states.list(&own)).await?;
                let Some(state) = found.items.pop() else { return Ok(()) };
                let Some(status) = stopped(state.status, jiff::Timestamp::now()) else {
                    return Ok(());
                };
                let version = state.metadata.resource_version.unwrap_or_default();
                match self.publish(version, status).await {
                    Err(StepError::Conflict) => {}
                    outcome => return outcome,
                }
            }
        };
        let cause = match tokio::time::timeout(PATIENCE, write).await {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the API server does not answer in time".into(),
        };
        tracing::warn!("the node's status will not show this stop: {cause}");
    }
}
