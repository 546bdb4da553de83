//! Checks a value against our CRDs without an API server.

use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex_automata::nfa::thompson::pikevm::PikeVM;
use serde_json::Value;

use crate::manifests::items;

/// Whether the object, or the merge patch for it, is valid by the CRD of `kind`. A keyword that is
/// not known here is an error, so that a stricter CRD cannot go unnoticed.
pub fn check(kind: &str, object: &Value) -> Result<()> {
    static CRDS: LazyLock<Vec<Value>> =
        LazyLock::new(|| gpu_dra_crds::definitions().into_iter().map(|it| it.object).collect());
    let crd = CRDS.iter().find(|it| it["spec"]["names"]["kind"] == kind).context("no such CRD")?;
    let parts = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"];
    ["spec", "status"].iter().try_for_each(|part| walk(&parts[part], &object[part]).context(*part))
}

fn walk(schema: &Value, value: &Value) -> Result<()> {
    if value.is_null() {
        return Ok(());
    }
    for (keyword, rule) in schema.as_object().context("the schema has no such field")? {
        let holds = match keyword.as_str() {
            "type" if rule == "integer" => value.is_i64(),
            "type" if rule == "string" => value.is_string(),
            "type" if rule == "boolean" => value.is_boolean(),
            "type" if rule == "array" => value.is_array(),
            "type" if rule == "object" => value.is_object(),
            "x-kubernetes-int-or-string" => value.is_i64() || value.is_string(),
            "enum" => items(rule).contains(value),
            "minimum" => value.as_f64() >= rule.as_f64(),
            "maximum" => value.as_f64() <= rule.as_f64(),
            "format" => {
                rule != "int32" || value.as_i64().is_some_and(|it| i32::try_from(it).is_ok())
            }
            "required" => {
                items(rule).iter().filter_map(Value::as_str).all(|it| !value[it].is_null())
            }
            "pattern" => {
                let pattern = PikeVM::new(rule.as_str().unwrap_or_default())?;
                value.as_str().is_none_or(|it| pattern.is_match(&mut pattern.create_cache(), it))
            }
            "properties"
            | "additionalProperties"
            | "items"
            | "description"
            | "default"
            | "nullable" => true,
            "x-kubernetes-map-type" | "x-kubernetes-list-type" | "x-kubernetes-list-map-keys" => {
                true
            }
            other => bail!("cannot check the keyword {other}"),
        };
        ensure!(holds, "{value} breaks {keyword}: {rule}");
    }
    for (name, field) in value.as_object().into_iter().flatten() {
        let own = schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]);
        walk(own, field).with_context(|| name.clone())?;
    }
    items(value).iter().try_for_each(|item| walk(&schema["items"], item))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn what_the_api_server_refuses_in_a_ledger_is_refused() {
        let ledger = |limit| {
            let sharing =
                json!({"strategy": "MPS", "mpsConfig": {"defaultPinnedDeviceMemoryLimit": limit}});
            let claim = json!({"name": "c", "namespace": "ml", "uid": "u"});
            let entries = json!({"u": {"claimInfo": claim, "sharing": sharing}, "gone": null});
            super::check("NodeAllocationState", &json!({"spec": {"allocatedClaims": entries}}))
        };
        ledger("8G").unwrap();
        assert!(format!("{:#}", ledger("8GB").unwrap_err()).contains("breaks pattern"));
    }
}
