//! All that the agent asks of `resource.k8s.io/v1`.

use std::collections::BTreeMap;
use std::fmt::Debug;

use gpu_dra_agent::{Event, LiveClaim, StepError, StepResult};
use gpu_dra_crds::{ClaimInfo, Shallow};
use gpu_dra_v1::names::DRIVER;
use gpu_dra_v1::{Abilities, DeviceReport, Granted, SliceWrite};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceSlice};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::runtime::watcher::{self, watcher};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::Events;
use super::api::{Api, request};

type Claim = Shallow<ResourceClaim>;

impl Api {
    /// Drops `first` once the first answer, or the first error, has been passed on. The API has no
    /// way to select claims by their node, so all pass by and only this node's are kept.
    pub async fn watch_claims(self, events: Events, first: oneshot::Sender<()>) {
        let ours = |claim: Claim| Granted::of(&claim.0).filter(|it| it.node == self.node);
        let mut first = Some(first);
        self.mirror(watcher::Config::default(), ours, |claims| {
            let _ = events.send(claims.cloned().map_or_else(Event::WatchFailed, Event::Claims));
            first.take();
        })
        .await;
    }

    pub async fn watch_slices(self, events: Events) {
        let ours = format!("spec.nodeName={},spec.driver={DRIVER}", self.node);
        let lean = |mut slice: ResourceSlice| {
            slice.metadata.managed_fields = None;
            Some(slice)
        };
        self.mirror(watcher::Config::default().fields(&ours), lean, |slices| {
            let all = slices.map(|slices| slices.values().cloned().collect());
            let _ = events.send(all.map_or_else(Event::WatchFailed, Event::Slices));
        })
        .await;
    }

    /// Shows `see` what `keep` makes of the objects, by uid, whenever that changes.
    async fn mirror<K, T: PartialEq + Clone>(
        &self,
        config: watcher::Config,
        keep: impl Fn(K) -> Option<T>,
        mut see: impl FnMut(StepResult<&BTreeMap<String, T>>),
    ) where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let (mut kept, mut listed) = (BTreeMap::new(), BTreeMap::new());
        let uid = |object: &K| object.uid().unwrap_or_default();
        let changes = watcher(kube::Api::<K>::all(self.client.clone()), config);
        let kind = format!("{}s", K::kind(&()));
        self.follow(&kind, changes, |change| {
            let has_changed = match change {
                Err(error) => {
                    return see(Err(StepError::Failed(format!(
                        "cannot watch the {kind}: {}",
                        gpu_dra_crds::describe_error(&error)
                    ))));
                }
                Ok(watcher::Event::Init) => return listed.clear(),
                Ok(watcher::Event::InitApply(object)) => {
                    let uid = uid(&object);
                    return listed.extend(keep(object).map(|it| (uid, it)));
                }
                Ok(watcher::Event::InitDone) => {
                    kept = std::mem::take(&mut listed);
                    true
                }
                Ok(watcher::Event::Apply(object)) => match (uid(&object), keep(object)) {
                    (uid, Some(new)) => kept.insert(uid, new.clone()) != Some(new),
                    (uid, None) => kept.remove(&uid).is_some(),
                },
                Ok(watcher::Event::Delete(object)) => kept.remove(&uid(&object)).is_some(),
            };
            if has_changed {
                see(Ok(&kept));
            }
        })
        .await;
    }

    pub async fn probe_slices(&self) -> StepResult<Abilities> {
        let (slices, [together, apart]) = (self.slices(), Abilities::probes(&self.node));
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        let probe = async {
            match slices.create(&dry_run, &together).await {
                Err(kube::Error::Api(status)) if status.code == 422 => {
                    slices.create(&dry_run, &apart).await
                }
                stored => stored,
            }
        };
        request("create a ResourceSlice", probe).await.map(|stored| Abilities::of(&stored))
    }

    pub async fn write_slices(&self, writes: Vec<SliceWrite>) -> StepResult {
        let (slices, options) = (self.slices(), PostParams::default());
        for write in writes {
            let write = async {
                match write {
                    SliceWrite::Create(mut slice) => {
                        slice.metadata.owner_references = self.owner().await?;
                        slices.create(&options, &slice).await.map(drop)
                    }
                    SliceWrite::Replace(slice) => {
                        slices.replace(&slice.name_any(), &options, &slice).await.map(drop)
                    }
                    SliceWrite::Delete(name) => {
                        slices.delete(&name, &DeleteParams::default()).await.map(drop)
                    }
                }
            };
            request("write a ResourceSlice", write).await?;
        }
        Ok(())
    }

    /// Leaves the entries of other drivers as they are.
    pub async fn report_devices(
        &self,
        claim: &ClaimInfo,
        pool: &str,
        devices: &[DeviceReport],
    ) -> StepResult {
        let now = Time(jiff::Timestamp::now());
        let devices: Vec<_> = devices.iter().map(|it| it.status(pool, now.clone())).collect();
        let status = Patch::Apply(serde_json::json!({
            "apiVersion": ResourceClaim::api_version(&()),
            "kind": ResourceClaim::kind(&()),
            "metadata": {"uid": claim.uid},
            "status": {"devices": devices},
        }));
        let claims = kube::Api::<Claim>::namespaced(self.client.clone(), &claim.namespace);
        let options = PatchParams::apply(DRIVER).force();
        let write = claims.patch_status(&claim.name, &options, &status);
        request("write a ResourceClaim's status", write).await.map(drop)
    }

    pub async fn read_v1(&self, claim: &ClaimInfo) -> StepResult<LiveClaim> {
        let granted = self.get::<Claim>(claim).await?.and_then(|it| Granted::of(&it.0));
        let here = granted.filter(|it| it.claim == *claim && it.node == self.node);
        Ok(here.map_or(LiveClaim::Gone, |granted| LiveClaim::Granted(Box::new(granted))))
    }

    pub async fn pods_v1(&self, claim: &ClaimInfo) -> Option<Vec<String>> {
        let pods = self.get::<Claim>(claim).await.ok()??.0.status?.reserved_for?;
        Some(pods.into_iter().map(|pod| pod.name).collect())
    }

    fn slices(&self) -> kube::Api<ResourceSlice> {
        kube::Api::all(self.client.clone())
    }
}
