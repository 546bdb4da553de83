//! Finds out which DRA API the cluster serves and who allocates, and notices when that changes.

use std::time::Duration;

use gpu_dra_client::Guarded;
use gpu_dra_crds::{DraApi, lacks_right};
use gpu_dra_v1::mode_of;
use gpu_dra_v1::names::GPU_CLASS;
use k8s_openapi::api::resource::v1::DeviceClass;
use kube::runtime::watcher::watch_object;
use tokio::sync::Notify;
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

    /// Sets `mode`, and returns when the class tells another. A class that is deleted tells nothing.
    pub async fn until_mode_changes(&self) {
        let classes = kube::Api::<Guarded<DeviceClass>>::all(self.client.clone());
        let has_changed = Notify::new();
        let follow = self.follow("DeviceClass", watch_object(classes, GPU_CLASS), |class| {
            let told = match class {
                Ok(class) => class.map(|it| mode_of(&it.object)),
                // The roles of a release that had no other mode.
                Err(error) if lacks_right(&error) => None,
                Err(_) => return,
            };
            if self.mode.set(told.unwrap_or_default()).is_err()
                && told.is_some_and(|it| self.mode.get() != Some(&it))
            {
                has_changed.notify_one();
            }
        });
        tokio::select! { () = follow => {}, () = has_changed.notified() => {} }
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
