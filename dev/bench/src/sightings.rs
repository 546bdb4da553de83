//! Notes the moment at which each object first meets a condition, from one watch and no polling.

use std::collections::HashMap;
use std::fmt::Debug;
use std::time::Instant;

use anyhow::{Context, Result};
use futures::StreamExt;
use gpu_dra_crds::classic::{PodSchedulingContext, ResourceClaim};
use gpu_dra_e2e::World;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::{self, Event};
use kube::runtime::{WatchStreamExt, watcher as watch_objects};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use crate::rig::PATIENCE;

type Moments = HashMap<String, Instant>;

pub struct Sightings {
    moments: watch::Receiver<Moments>,
    _watcher: JoinSet<()>,
}

impl Sightings {
    /// Of the pods of the world's namespace being bound. Only the metadata of bound pods is sent.
    pub async fn bindings(world: &World) -> Result<Self> {
        let bound = watcher::Config::default().fields("spec.nodeName!=");
        Self::start::<PartialObjectMeta<Pod>>(world, bound, |_| true).await
    }

    /// Of the scheduler asking drivers about the pods of the world's namespace.
    pub async fn contexts(world: &World) -> Result<Self> {
        let all = watcher::Config::default();
        Self::start::<PartialObjectMeta<PodSchedulingContext>>(world, all, |_| true).await
    }

    /// Of the claims of the world's namespace being allocated.
    pub async fn allocations(world: &World) -> Result<Self> {
        let allocated = |claim: &ResourceClaim| claim.status.allocation.is_some();
        Self::start(world, watcher::Config::default(), allocated).await
    }

    /// Of the scheduler binding or refusing the pods of the world's namespace.
    pub async fn verdicts(world: &World) -> Result<Self> {
        let is_judged = |pod: &Pod| {
            let mut conditions = pod.status.iter().flat_map(|it| &it.conditions).flatten();
            conditions.any(|it| {
                it.type_ == "PodScheduled"
                    && (it.status == "True" || it.reason.as_deref() == Some("Unschedulable"))
            })
        };
        Self::start(world, watcher::Config::default(), is_judged).await
    }

    /// Of the `resource.k8s.io/v1` claims of the world's namespace being gone.
    pub async fn claim_deletions(world: &World) -> Result<Self> {
        let deleted = |event| match event {
            Event::<PartialObjectMeta<v1::ResourceClaim>>::Delete(claim) => Some(claim.name_any()),
            _ => None,
        };
        Self::of_events(world, watcher::Config::default(), deleted).await
    }

    /// Of the controller telling why this pod waits.
    pub async fn explanations(world: &World, pod: &str) -> Result<Self> {
        let ours = format!("involvedObject.name={pod},source=gpu-dra-controller");
        let config = watcher::Config::default().fields(&ours);
        Self::start::<k8s_openapi::api::core::v1::Event>(world, config, |_| true).await
    }

    /// The same for any pod, by the pod's name.
    pub async fn explained_pods(world: &World) -> Result<Self> {
        let about = |event| match event {
            Event::<k8s_openapi::api::core::v1::Event>::Apply(it) => it.involved_object.name,
            _ => None,
        };
        Self::of_events(
            world,
            watcher::Config::default().fields("source=gpu-dra-controller"),
            about,
        )
        .await
    }

    async fn start<K>(world: &World, config: watcher::Config, meets: fn(&K) -> bool) -> Result<Self>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let sighted = move |event| match event {
            Event::Apply(object) | Event::InitApply(object) if meets(&object) => {
                Some(object.name_any())
            }
            _ => None,
        };
        Self::of_events(world, config, sighted).await
    }

    async fn of_events<K>(
        world: &World,
        config: watcher::Config,
        sighted: impl Fn(Event<K>) -> Option<String> + Send + 'static,
    ) -> Result<Self>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let api = Api::<K>::namespaced(world.client(), world.namespace());
        let mut events = watch_objects(api, config).default_backoff().boxed();
        let (sender, moments) = watch::channel(Moments::new());
        let (listed, is_listed) = oneshot::channel();
        let (mut listed, mut watcher) = (Some(listed), JoinSet::new());
        watcher.spawn(async move {
            while let Some(event) = events.next().await {
                if let Ok(Event::InitDone) = event {
                    let _ = listed.take().map(|listed| listed.send(()));
                } else if let Some(name) = event.ok().and_then(&sighted) {
                    sender.send_modify(|moments| {
                        moments.entry(name).or_insert_with(Instant::now);
                    });
                }
            }
        });
        tokio::time::timeout(PATIENCE, is_listed).await.context("cannot start a watch")??;
        Ok(Self { moments, _watcher: watcher })
    }

    pub async fn of(&self, name: &str) -> Result<Instant> {
        let mut moments = self.moments.clone();
        let seen = tokio::time::timeout(PATIENCE, moments.wait_for(|seen| seen.contains_key(name)));
        Ok(seen.await.with_context(|| format!("{name} is still waiting"))??[name])
    }

    /// The moment of the last of `count` sightings. It gives up only when they stop coming.
    pub async fn last_of(&self, count: usize, report: impl Fn(usize)) -> Result<Instant> {
        let mut moments = self.moments.clone();
        loop {
            let seen = moments.borrow_and_update().len();
            report(seen);
            if seen >= count {
                return moments.borrow().values().max().copied().context("nothing was awaited");
            }
            let changed = tokio::time::timeout(PATIENCE, moments.changed()).await;
            changed.with_context(|| format!("only {seen} of {count} pods were bound"))??;
        }
    }
}
