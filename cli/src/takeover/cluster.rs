//! The takeover's API calls. Each can be repeated.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use gpu_dra_crds::describe_error;
use gpu_dra_crds::names::NODE_STATE_GROUP;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ObjectMeta, Patch, PatchParams,
    PostParams, Preconditions,
};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::connect::{answered, definitions, list};
use crate::json::{includes, items, text};

pub const NODE_STATES: &str = "nodeallocationstates.nas.gpu.resource.nvidia.com";

/// How long the API server may take to act on a changed CRD.
const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(200);

/// A CustomResourceDefinition, kept as JSON so that a saved one loses no field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Definition(pub Value);

impl Definition {
    pub fn name(&self) -> &str {
        text(&self.0, "/metadata/name")
    }

    pub fn uid(&self) -> &str {
        text(&self.0, "/metadata/uid")
    }

    /// Whether it has this version, and is not being deleted.
    pub fn serves(&self, version: &str) -> bool {
        !self.is_leaving()
            && items(&self.0["spec"]["versions"]).iter().any(|it| it["name"] == version)
    }

    /// Whether it is the one with this uid, and is not being deleted.
    pub fn is_still(&self, uid: Option<&str>) -> bool {
        Some(self.uid()) == uid && !self.is_leaving()
    }

    /// Whether it is being deleted, so that some of its objects may be gone.
    fn is_leaving(&self) -> bool {
        !self.0["metadata"]["deletionTimestamp"].is_null()
    }

    pub fn without_subresources(&self) -> Self {
        let mut bare = self.clone();
        if let Some(version) = bare.0.pointer_mut("/spec/versions/0").and_then(Value::as_object_mut)
        {
            version.remove("subresources");
        }
        bare
    }
}

pub struct Cluster {
    pub client: Client,
    definitions: Api<DynamicObject>,
}

impl Cluster {
    pub fn new(client: Client) -> Self {
        Self { definitions: definitions(&client), client }
    }

    /// Something that no other cluster has.
    pub async fn id(&self) -> Result<String> {
        let namespace = Api::<Namespace>::all(self.client.clone()).get("kube-system").await;
        Ok(namespace.context("cannot read namespace kube-system")?.metadata.uid.unwrap_or_default())
    }

    pub async fn definition(&self, name: &str) -> Result<Option<Definition>> {
        let found = self.definitions.get_opt(name).await;
        let found = found.with_context(|| format!("cannot read CRD {name}"))?;
        Ok(found.map(|definition| Definition(json!(definition))))
    }

    /// All the objects of `definition`, in every namespace.
    pub async fn node_states(&self, definition: &Definition, version: &str) -> Result<Vec<Value>> {
        let api =
            Api::<DynamicObject>::all_with(self.client.clone(), &node_state_resource(version));
        let states = list(&api).await.context("cannot list NodeAllocationStates")?;
        // The delete of a run that was killed may have arrived only now.
        let present = self.definition(NODE_STATES).await?;
        ensure!(
            present.is_some_and(|it| it.is_still(Some(definition.uid()))),
            "the NodeAllocationState CRD was deleted while its objects were read; run this again"
        );
        Ok(states.iter().map(|state| json!(state)).collect())
    }

    pub async fn create_namespace(&self, name: &str) -> Result<()> {
        let api = Api::<Namespace>::all(self.client.clone());
        let failed = || format!("cannot create namespace {name}");
        if let Some(present) = api.get_opt(name).await.with_context(failed)? {
            ensure!(
                present.metadata.deletion_timestamp.is_none(),
                "namespace {name} is being deleted; run this again once it is gone"
            );
            return Ok(());
        }
        let metadata = ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() };
        api.create(&PostParams::default(), &Namespace { metadata, ..Namespace::default() })
            .await
            .with_context(failed)?;
        Ok(())
    }

    /// Deletes a CRD with all its objects, and waits until it is gone.
    pub async fn delete(&self, definition: &Definition) -> Result<()> {
        let name = definition.name();
        if !definition.is_leaving() {
            let only_this =
                Preconditions { uid: Some(definition.uid().into()), resource_version: None };
            let options = DeleteParams::default().preconditions(only_this);
            let deleted = self.definitions.delete(name, &options).await;
            deleted.with_context(|| format!("cannot delete CRD {name}"))?;
        }
        persist(&format!("delete CRD {name}"), async || {
            let left = self.definitions.get_opt(name).await?;
            Ok(left.map(|_| "it is still there, perhaps because an object of it has a finalizer"))
        })
        .await
    }

    /// Creates a CRD, or gives it this spec. Its objects stay.
    pub async fn install(&self, definition: &Definition) -> Result<()> {
        let name = definition.name();
        let wanted: DynamicObject =
            serde_json::from_value(super::convert::recreatable(&definition.0))?;
        persist(&format!("install CRD {name}"), async || {
            match self.definitions.get_opt(name).await? {
                None => self.definitions.create(&PostParams::default(), &wanted).await?,
                Some(mut present) => {
                    present.data["spec"] = wanted.data["spec"].clone();
                    self.definitions.replace(name, &PostParams::default(), &present).await?
                }
            };
            Ok(None)
        })
        .await
    }

    /// Creates a NodeAllocationState, or merges it into the one that an earlier run or a running agent made.
    pub async fn restore(&self, state: &Value, version: &str) -> Result<()> {
        let (namespace, name) = (text(state, "/metadata/namespace"), text(state, "/metadata/name"));
        let resource = node_state_resource(version);
        let api = Api::<DynamicObject>::namespaced_with(self.client.clone(), namespace, &resource);
        let object = serde_json::from_value(state.clone())?;
        let content = json!({"spec": state["spec"], "status": state["status"]});
        persist(&format!("restore the NodeAllocationState of {name}"), async || {
            let stored = match api.create(&PostParams::default(), &object).await {
                Err(error) if answered(&error, 409) => {
                    api.patch(name, &PatchParams::default(), &Patch::Merge(&content)).await
                }
                created => created,
            };
            // For a moment after a CRD changes, the API server goes by the old one and drops fields in silence.
            let is_whole = includes(&stored?.data, &content);
            Ok((!is_whole).then_some("the API server does not store all of it"))
        })
        .await
    }
}

fn node_state_resource(version: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(NODE_STATE_GROUP, version, "NodeAllocationState"))
}

/// Repeats an attempt while it says why it is not done yet, or fails as calls do around a change of a CRD.
async fn persist(
    what: &str,
    attempt: impl AsyncFn() -> kube::Result<Option<&'static str>>,
) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let (cause, may_pass) = match attempt().await {
            Ok(None) => return Ok(()),
            Ok(Some(not_yet)) => (not_yet.to_owned(), true),
            Err(error) => (
                describe_error(&error),
                matches!(&error, kube::Error::Api(it) if matches!(it.code, 404 | 405 | 409 | 429 | 500..)),
            ),
        };
        if !may_pass || Instant::now() > deadline {
            bail!(
                "cannot {what}: {cause}. Nothing is lost: mend that, and run the same command again"
            );
        }
        tokio::time::sleep(POLL).await;
    }
}
