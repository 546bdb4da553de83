//! Manifests of any version, as the cluster at hand takes them.

use anyhow::{Context, Result, bail};
use gpu_dra_crds::DraApi;
use gpu_dra_model::Mode;
use serde_json::Value;

use super::{AS_IT_WAS, Converted, Gap, convert, pods, versions};
use crate::files::Document;
use crate::json::text;

/// The documents as a cluster with this API takes them, and warnings. What cannot be had there is an error.
pub fn for_cluster(
    documents: Vec<Document>,
    namespace: &str,
    api: DraApi,
    mode: Mode,
) -> Result<(Vec<Document>, Vec<String>)> {
    if api == DraApi::Classic {
        return documents.iter().try_for_each(check_classic).map(|()| (documents, Vec::new()));
    }
    let keeps_parameters = mode == Mode::Controller;
    let is_kept = |object| keeps_parameters && text(object, "/kind").ends_with("ClaimParameters");
    if !documents.iter().any(|it| is_older(&it.object) && !is_kept(&it.object)) {
        return Ok((documents, Vec::new()));
    }
    let flag = if keeps_parameters { " --keep-parameters" } else { "" };
    let mut warnings = vec![format!(
        "these manifests are for an older DRA API, and were tried as `kubectl gpu convert{flag}` prints them; apply that"
    )];
    let mut documents_now = Vec::new();
    for Converted { source, title, object, gaps } in
        convert(documents, Some(namespace), keeps_parameters)?
    {
        for gap in gaps {
            match gap {
                Gap::Weaker(what) => warnings.push(format!("{title}: {what}")),
                Gap::Missing(what) => bail!(
                    "{title} in {source} cannot be converted for this cluster, which serves resource.k8s.io/v1: {}",
                    what.trim_start_matches(AS_IT_WAS)
                ),
            }
        }
        documents_now.extend(object.map(|object| Document { source, object }));
    }
    Ok((documents_now, warnings))
}

fn is_older(object: &Value) -> bool {
    let version = text(object, "/apiVersion");
    let is_dra = matches!(
        version.split_once('/'),
        Some((gpu_dra_crds::names::DRIVER | "resource.k8s.io", _))
    );
    let is_current = version == DraApi::V1.api_version() || object["kind"] == "DeviceTaintRule";
    (is_dra && !is_current) || pods::has_source(object)
}

/// Nothing is converted back: CEL can say much that parameters cannot.
fn check_classic(Document { source, object }: &Document) -> Result<()> {
    let (version, kind) = (text(object, "/apiVersion"), text(object, "/kind"));
    if version == DraApi::V1.api_version() || versions::is_between(version) {
        let title = || format!("{kind} {} in {source}", text(object, "/metadata/name"));
        versions::check_not_classic(object).with_context(title)?;
        bail!(
            "{}: it is written for {version}, and this cluster serves only classic DRA (resource.k8s.io/v1alpha2). \
             Choose a cluster of Kubernetes 1.34 or later with --context, or ask with resourceClassName and \
             parametersRef, as in gpu-dra's manifests/examples",
            title()
        );
    }
    Ok(())
}
