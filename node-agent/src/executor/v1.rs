//! All that the agent asks of `resource.k8s.io/v1`.

use std::collections::BTreeMap;
use std::fmt::Debug;

use gpu_dra_agent::{Event, LiveClaim, StepError, StepResult};
use gpu_dra_client::{Guarded, Named};
use gpu_dra_crds::ClaimInfo;
use gpu_dra_model::Mode;
use gpu_dra_v1::names::DRIVER;
use gpu_dra_v1::{Abilities, DeviceReport, Granted, SliceWrite, protobuf};
use http::Request;
use http::header::{ACCEPT, CONTENT_TYPE};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceSlice};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{DeleteParams, PostParams};
use kube::core::Status;
use kube::runtime::watcher::{self, watcher};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::Events;
use super::api::{Api, request};

impl Api {
    /// Drops `first` once the first answer, or the first error, has been passed on. The API has no
    /// way to select claims by their node, so all pass by and only this node's are kept.
    pub async fn watch_claims(self, events: Events, first: oneshot::Sender<()>) {
        let ours = |claim: Guarded<ResourceClaim>, known: Option<&Granted>| {
            let known = known.filter(|_| claim.flaw.is_some_and(|it| it.hides_allocation()));
            known.cloned().or_else(|| Granted::of(&claim.object)).filter(|it| it.node == self.node)
        };
        let mut first = Some(first);
        self.mirror(watcher::Config::default(), ours, |claims| {
            let _ = events.send(claims.cloned().map_or_else(Event::WatchFailed, Event::Claims));
            first.take();
        })
        .await;
    }

    pub async fn watch_slices(self, events: Events) {
        let ours = format!("spec.nodeName={},spec.driver={DRIVER}", self.node);
        let lean = |Guarded::<ResourceSlice> { object: mut slice, .. }, _: Option<&_>| {
            slice.metadata.managed_fields = None;
            Some(slice)
        };
        self.mirror(watcher::Config::default().fields(&ours), lean, |slices| {
            let all = slices.map(|slices| slices.values().cloned().collect());
            let _ = events.send(all.map_or_else(Event::WatchFailed, Event::Slices));
        })
        .await;
    }

    /// Shows `see` what `keep` makes of the objects, by uid, whenever that changes. `keep` is also
    /// given what it made of the object before.
    async fn mirror<K, T: PartialEq + Clone>(
        &self,
        config: watcher::Config,
        keep: impl Fn(Guarded<K>, Option<&T>) -> Option<T>,
        mut see: impl FnMut(StepResult<&BTreeMap<String, T>>),
    ) where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let (mut kept, mut listed) = (BTreeMap::new(), BTreeMap::new());
        let uid = |object: &Guarded<K>| object.uid().unwrap_or_default();
        let changes = watcher(kube::Api::<Guarded<K>>::all(self.client.clone()), config);
        let kind = format!("{}s", K::kind(&()));
        let mut named = Named::default();
        self.follow(&kind, changes, |change| {
            if let Some(news) = change.as_ref().ok().and_then(|it| named.news(&K::plural(&()), it))
            {
                tracing::warn!("{news}");
            }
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
                    return listed.extend(keep(object, kept.get(&uid)).map(|it| (uid, it)));
                }
                Ok(watcher::Event::InitDone) => {
                    kept = std::mem::take(&mut listed);
                    true
                }
                Ok(watcher::Event::Apply(object)) => {
                    let uid = uid(&object);
                    match keep(object, kept.get(&uid)) {
                        Some(new) => kept.insert(uid, new.clone()) != Some(new),
                        None => kept.remove(&uid).is_some(),
                    }
                }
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
        let devices = devices.iter().map(|it| it.status(pool, now.clone())).collect();
        let path =
            format!("{}/{}", ResourceClaim::url_path(&(), Some(&claim.namespace)), claim.name);
        let what = format!("write the status of ResourceClaim {}/{}", claim.namespace, claim.name);
        let stored = request(&what, self.send_protobuf(Request::get(&path), Vec::new())).await?;
        let changed = protobuf::with_devices(&stored, &claim.uid, devices)
            .map_err(|error| StepError::Refused(format!("cannot {what}: {error}")))?;
        let put = Request::put(format!("{path}/status?fieldManager={DRIVER}"));
        request(&what, self.send_protobuf(put, changed)).await.map(drop)
    }

    async fn send_protobuf(
        &self,
        head: http::request::Builder,
        body: Vec<u8>,
    ) -> kube::Result<Vec<u8>> {
        // Errors are read as JSON, so only the read asks for protobuf.
        let format = if body.is_empty() { ACCEPT } else { CONTENT_TYPE };
        let request = head.header(format, protobuf::MEDIA_TYPE).body(body.into());
        let (head, body) =
            self.client.send(request.map_err(kube::Error::HttpError)?).await?.into_parts();
        let body = body.collect_bytes().await?;
        if head.status.is_success() {
            return Ok(body.into());
        }
        let bare =
            |_| Status::failure(&head.status.to_string(), "").with_code(head.status.as_u16());
        Err(kube::Error::Api(serde_json::from_slice(&body).unwrap_or_else(bare).boxed()))
    }

    pub async fn read_v1(&self, claim: &ClaimInfo) -> StepResult<LiveClaim> {
        let granted = match self.mode.get() {
            Some(Mode::Scheduler) => self.get(claim).await?.and_then(|it| Granted::of(&it)),
            Some(Mode::Controller) => return self.read_ledger(claim).await,
            None => {
                return Err(StepError::Failed(
                    "the API server has yet to say who allocates".into(),
                ));
            }
        };
        let here = granted.filter(|it| it.claim == *claim && it.node == self.node);
        Ok(here.map_or(LiveClaim::Gone, |granted| LiveClaim::Granted(Box::new(granted))))
    }

    async fn read_ledger(&self, claim: &ClaimInfo) -> StepResult<LiveClaim> {
        let state = request("read the node's ledger", self.states.get(&self.node)).await?;
        // Part of a ledger would look like claims that are gone.
        let is_partial = state.flaw.as_ref().is_some_and(|it| it.affects("spec"));
        match state.complaint("nodeallocationstates").filter(|_| is_partial) {
            Some(complaint) => Err(StepError::Failed(complaint)),
            None => LiveClaim::in_ledger(state.object, claim, &self.node),
        }
    }

    pub async fn pods_v1(&self, claim: &ClaimInfo) -> Option<Vec<String>> {
        self.mode.get().filter(|it| **it == Mode::Scheduler)?;
        let pods = self.get::<ResourceClaim>(claim).await.ok()??.status?.reserved_for?;
        Some(pods.into_iter().map(|pod| pod.name).collect())
    }

    fn slices(&self) -> kube::Api<ResourceSlice> {
        kube::Api::all(self.client.clone())
    }
}
