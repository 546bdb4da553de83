//! DeviceTaintRules, which come in several versions of the API and have the same fields in all.

use k8s_openapi::api::resource::v1::DeviceSelector;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;

use gpu_dra_model::Taint;

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct TaintRule {
    pub metadata: ObjectMeta,
    pub spec: TaintRuleSpec,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaintRuleSpec {
    /// Without one, the rule applies to no device.
    pub device_selector: Option<TaintedDevices>,
    pub taint: Taint,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaintedDevices {
    pub driver: Option<String>,
    pub pool: Option<String>,
    pub device: Option<String>,
    /// This and `selectors` were removed in Kubernetes 1.35.
    pub device_class_name: Option<String>,
    pub selectors: Option<Vec<DeviceSelector>>,
}
