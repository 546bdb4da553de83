//! Reaching the cluster as kubectl would.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use gpu_dra_crds::{NodeAllocationState, describe_error, lacks_right};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::DeserializeGuard;
use kube::{Api, Client, Config, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use crate::output::complain;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The kubeconfig file, instead of $KUBECONFIG or ~/.kube/config
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context, instead of its current one
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The namespace. For `takeover`, the one that gpu-dra will run in [default: gpu-dra]
    #[arg(short, long, global = true, value_name = "NAME")]
    pub namespace: Option<String>,
    /// All namespaces, whatever --namespace says
    #[arg(short = 'A', long, global = true)]
    pub all_namespaces: bool,
}

impl Options {
    pub async fn client(&self) -> Result<Client> {
        let mut config = self
            .config()
            .await
            .context("no usable kubeconfig; check --kubeconfig, --context and $KUBECONFIG")?;
        if let Some(namespace) = &self.namespace {
            ensure!(
                is_dns_label(namespace),
                "{namespace:?} cannot be a namespace; use lower-case letters, digits and dashes"
            );
            config.default_namespace.clone_from(namespace);
        }
        Ok(gpu_dra_client::connect(config)?)
    }

    async fn config(&self) -> Result<Config> {
        let choice =
            KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        Ok(match &self.kubeconfig {
            Some(path) => Config::from_custom_kubeconfig(kubeconfig(path)?, &choice).await?,
            // A broken kubeconfig must not fall back on the cluster that this happens to run in.
            None if choice.context.is_some() || std::env::var_os("KUBECONFIG").is_some() => {
                Config::from_kubeconfig(&choice).await?
            }
            None => Config::infer().await?,
        })
    }
}

fn kubeconfig(path: &std::path::Path) -> Result<Kubeconfig> {
    let text = crate::files::text_of(path).with_context(|| format!("cannot read {path:?}"))?;
    // Only this way resolves the paths in it, and a pipe cannot be read twice.
    Ok(if path.is_file() { Kubeconfig::read_from(path)? } else { Kubeconfig::from_yaml(&text)? })
}

fn is_dns_label(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=63).contains(&name.len()) && name.bytes().all(is_allowed) && name.trim_matches('-') == name
}

/// Visits objects a page at a time. What cannot be read of one is left out, with a warning.
pub async fn pages<K: Resource + Clone + DeserializeOwned>(
    api: &Api<K>,
    choice: ListParams,
    mut visit: impl FnMut(K),
) -> kube::Result<()> {
    gpu_dra_client::pages(api, choice, |it| complain("warning", it), |it| visit(it.object)).await
}

pub async fn list<K: Resource + Clone + DeserializeOwned>(api: &Api<K>) -> kube::Result<Vec<K>> {
    let mut objects = Vec::new();
    pages(api, ListParams::default(), |object| objects.push(object)).await?;
    Ok(objects)
}

/// CustomResourceDefinitions, as plain JSON.
pub fn definitions(client: &Client) -> Api<DynamicObject> {
    let kind = GroupVersionKind::gvk("apiextensions.k8s.io", "v1", "CustomResourceDefinition");
    Api::all_with(client.clone(), &ApiResource::from_gvk(&kind))
}

/// The NodeAllocationStates of all namespaces. One that cannot be read is left out, with a warning.
pub async fn node_states(client: &Client) -> Result<Vec<NodeAllocationState>> {
    match list(&Api::all(client.clone())).await {
        Err(error) if answered(&error, 404) => bail!(
            "gpu-dra is not installed in this cluster; install its chart, or run `kubectl apply -f manifests/crds`, or \
             `kubectl gpu takeover` if it has NVIDIA's classic driver"
        ),
        listed => Ok(listed
            .context("cannot list NodeAllocationStates")?
            .into_iter()
            .filter_map(readable)
            .collect()),
    }
}

pub fn readable(state: DeserializeGuard<NodeAllocationState>) -> Option<NodeAllocationState> {
    let name = state.name_any();
    state
        .0
        .inspect_err(|bad| complain("warning", &format!("node {name} is left out: {}", bad.error)))
        .ok()
}

pub fn unknown_node(name: &str) -> anyhow::Error {
    anyhow!(
        "no agent has reported a node named {name:?}; `kubectl gpu status` lists those that have"
    )
}

/// An error in one line, with the remedy for a missing right.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let remedy = if lacks_right(error) { "; ask for a role that allows it" } else { "" };
    describe_error(error) + remedy
}

/// Whether the API server answered with this HTTP status.
pub fn answered(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}
