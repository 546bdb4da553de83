//! All that the agent asks of the API server.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::{Stream, StreamExt};
use gpu_dra_agent::{Event, LiveClaim, NodeSettings};
use gpu_dra_crds::classic::ResourceClaim;
use gpu_dra_crds::{ClaimInfo, DraApi, NodeAllocationState, NodeAllocationStateStatus};
use gpu_dra_layout::{STATE_LABEL, State};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::watcher::{self, watch_object};
use kube::{Client, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, oneshot};

use super::Events;
use crate::options::Options;

/// The error of a write that lost a race, which is routine.
pub const CONFLICT: &str = "the object has changed";

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const FIRST_WATCH_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_WATCH_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Api {
    pub client: Client,
    pub dra_api: Option<DraApi>,
    pub watch_failed: Arc<Notify>,
    states: kube::Api<NodeAllocationState>,
    namespace: String,
    pub node: String,
}

impl Api {
    pub async fn connect(options: &Options, node: &str) -> anyhow::Result<Self> {
        let connect = async {
            let config = match &options.kubeconfig {
                None => kube::Config::infer().await?,
                Some(path) => {
                    let file = Kubeconfig::read_from(path)?;
                    kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
                        .await?
                }
            };
            anyhow::Ok(Client::try_from(config)?)
        };
        let client = connect.await.context(
            "cannot find the cluster; set KUBECONFIG or --kubeconfig, or run in a pod with a service account",
        )?;
        let states = kube::Api::namespaced(client.clone(), &options.namespace);
        let (namespace, node) = (options.namespace.clone(), node.into());
        Ok(Self { client, dra_api: None, watch_failed: Arc::default(), states, namespace, node })
    }

    pub async fn watch_node_state(self, events: Events) {
        self.follow(
            "NodeAllocationState",
            watch_object(self.states.clone(), &self.node),
            |state| {
                if let Ok(state) = state {
                    let _ = events.send(Event::NodeState(state.map(Box::new)));
                }
            },
        )
        .await;
    }

    /// Drops `first` once the first answer, or the first error, has been passed on.
    pub async fn watch_node(self, events: Events, first: oneshot::Sender<()>) {
        let (mut last, mut first) = (None, Some(first));
        let nodes = kube::Api::<Node>::all(self.client.clone());
        self.follow("Node", watch_object(nodes, &self.node), |node| {
            // A Node's status changes all the time, and a deleted Node takes nothing back.
            if let Ok(Some(settings)) = node.map(|node| node.as_ref().map(NodeSettings::of))
                && last.replace(settings.clone()).as_ref() != Some(&settings)
            {
                let _ = events.send(Event::Node(settings));
            }
            first.take();
        })
        .await;
    }

    pub async fn watch_layouts(self, name: String, events: Events) {
        let maps = kube::Api::<ConfigMap>::namespaced(self.client.clone(), &self.namespace);
        let (place, mut has_answered) = (format!("ConfigMap {}/{name}", self.namespace), false);
        self.follow(&place, watch_object(maps, &name), |map| {
            let data = match map {
                Ok(Some(map)) => Ok(map.data.unwrap_or_default()),
                Ok(None) => {
                    Err(format!("there is no {place}; create it, or correct --layout-config"))
                }
                // What was read last still stands.
                Err(_) if has_answered => return,
                Err(error) => Err(format!("cannot read the {place}: {error}")),
            };
            has_answered = true;
            let _ = events.send(Event::Layouts(data));
        })
        .await;
    }

    pub async fn set_layout_state(&self, state: State) -> Result<(), String> {
        let label = Patch::Merge(
            serde_json::json!({"metadata": {"labels": {STATE_LABEL: state.as_str()}}}),
        );
        let (nodes, options) =
            (kube::Api::<Node>::all(self.client.clone()), PatchParams::default());
        request("label the Node", nodes.patch(&self.node, &options, &label)).await.map(drop)
    }

    /// None if the claim cannot be read: the names only adorn a message.
    pub async fn pods_of(&self, claim: &ClaimInfo) -> Vec<String> {
        let pods = if self.dra_api == Some(DraApi::V1) {
            self.pods_v1(claim).await
        } else {
            let found = self.get::<ResourceClaim>(claim).await.ok().flatten();
            found.map(|it| it.status.reserved_for.into_iter().map(|pod| pod.name).collect())
        };
        pods.iter().flatten().map(|pod| format!("{}/{pod}", claim.namespace)).collect()
    }

    /// What makes an object go with the Node.
    pub async fn owner(&self) -> kube::Result<Option<Vec<OwnerReference>>> {
        let node = kube::Api::<Node>::all(self.client.clone()).get(&self.node).await?;
        Ok(node.owner_ref(&()).map(|owner| vec![owner]))
    }

    /// Creates the NodeAllocationState, to be deleted with its Node.
    pub async fn create(&self) -> Result<(), String> {
        let create = async {
            let metadata = ObjectMeta {
                name: Some(self.node.clone()),
                owner_references: self.owner().await?,
                ..ObjectMeta::default()
            };
            let state = NodeAllocationState { metadata, ..Default::default() };
            self.states.create(&PostParams::default(), &state).await.map(drop)
        };
        request("create the NodeAllocationState of NODE_NAME", create).await
    }

    pub async fn publish(
        &self,
        version: String,
        status: NodeAllocationStateStatus,
    ) -> Result<(), String> {
        let metadata = ObjectMeta {
            name: Some(self.node.clone()),
            resource_version: Some(version),
            ..ObjectMeta::default()
        };
        let (state, options) =
            (NodeAllocationState { metadata, status, ..Default::default() }, PostParams::default());
        let write = self.states.replace_status(&self.node, &options, &state);
        request("write the NodeAllocationState's status", write).await.map(drop)
    }

    pub async fn read(&self, claim: &ClaimInfo) -> Result<LiveClaim, String> {
        if self.dra_api == Some(DraApi::V1) {
            return self.read_v1(claim).await;
        }
        LiveClaim::of(self.get(claim).await?.as_ref(), &claim.uid, &self.node)
    }

    pub async fn get<K>(&self, claim: &ClaimInfo) -> Result<Option<K>, String>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + Debug + DeserializeOwned,
    {
        let claims = kube::Api::<K>::namespaced(self.client.clone(), &claim.namespace);
        let get = async {
            match claims.get(&claim.name).await {
                // A server that does not serve this API says 404 too, but names no object.
                Err(kube::Error::Api(status))
                    if status.code == 404
                        && status.details.iter().any(|it| it.name == claim.name) =>
                {
                    Ok(None)
                }
                found => found.map(Some),
            }
        };
        request("read a ResourceClaim", get).await
    }

    pub async fn follow<T>(
        &self,
        kind: &str,
        changes: impl Stream<Item = watcher::Result<T>>,
        mut see: impl FnMut(watcher::Result<T>),
    ) {
        let (mut changes, mut pause) = (std::pin::pin!(changes), FIRST_WATCH_PAUSE);
        while let Some(change) = changes.next().await {
            let error = change.as_ref().err().map(ToString::to_string);
            see(change);
            let Some(error) = error else {
                pause = FIRST_WATCH_PAUSE;
                continue;
            };
            tracing::warn!(
                "cannot watch the {kind}: {error}; check that the API server is up, and that \
             gpu-dra's CRDs and roles are installed"
            );
            self.watch_failed.notify_one();
            tokio::time::sleep(pause).await;
            pause = LONGEST_WATCH_PAUSE.min(2 * pause);
        }
    }
}

pub async fn request<T>(
    what: &str,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, String> {
    match tokio::time::timeout(REQUEST_TIMEOUT, call).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) if status.code == 409 => Err(CONFLICT.into()),
        Ok(Err(kube::Error::Api(status))) => Err(format!("cannot {what}: {}", status.message)),
        Ok(Err(error)) => Err(format!("cannot {what}: {error}")),
        Err(_) => Err(format!("cannot {what}: the API server does not answer")),
    }
}
