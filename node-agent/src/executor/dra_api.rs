//! Finds out which DRA API the cluster serves, and notices when that changes.

use std::time::Duration;

use gpu_dra_crds::DraApi;
use tokio::time::{sleep, timeout};

use super::api::Api;

const ASK_AGAIN: Duration = Duration::from_secs(2);
/// One API server of several can be replaced without breaking any watch.
const RECHECK_PERIOD: Duration = Duration::from_secs(300);
const TIMEOUT: Duration = Duration::from_secs(5);

impl Api {
    /// `None` if the server does not answer, and `Some(None)` if it serves neither API.
    pub async fn served(&self) -> Option<Option<DraApi>> {
        timeout(TIMEOUT, DraApi::discover(&self.client)).await.ok()?.ok()
    }

    /// Whether the DRA API is the right one. Waits for the server to say.
    pub async fn confirm_dra_api(&self) -> bool {
        let mut has_said_so = false;
        loop {
            if let Some(served) = self.served().await {
                return served == self.dra_api;
            }
            if !std::mem::replace(&mut has_said_so, true) {
                tracing::warn!("cannot ask the API server which DRA API it serves; trying again");
            }
            sleep(ASK_AGAIN).await;
        }
    }

    pub async fn until_dra_api_changes(&self) {
        loop {
            if self.dra_api.is_some() {
                let _ = timeout(RECHECK_PERIOD, self.watch_failed.notified()).await;
            }
            sleep(ASK_AGAIN).await;
            if !self.confirm_dra_api().await {
                return;
            }
        }
    }
}
