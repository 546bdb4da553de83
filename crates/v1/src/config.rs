//! The opaque configuration of a claim or a class.

use gpu_dra_crds::{MpsConfig, Sharing, SharingStrategy, TimeSlice, TimeSlicingConfig};
use gpu_dra_model::ParametersKind;
use gpu_dra_model::sharing::{self, Shared};
use k8s_openapi::api::resource::v1::DeviceClaim;
use serde::Deserialize;
use serde_json::{Value, json};

const API_VERSION: &str = "resource.nvidia.com/v1beta1";
const PARAMETERS_VERSION: &str = "gpu.resource.nvidia.com/v1alpha1";
const GPU_KIND: &str = "GpuConfig";
const MIG_KIND: &str = "MigDeviceConfig";
const MPS_KEYS: [&str; 4] = [
    "defaultActiveThreadPercentage",
    "defaultPinnedDeviceMemoryLimit",
    "defaultPerDevicePinnedMemoryLimit",
    "multiUser",
];
/// The API's limit on the devices of one claim.
const MOST_DEVICES: u32 = 32;
const PASSTHROUGH: &str = "it binds the GPU to another kernel driver, as for a virtual machine";
const COMPUTE_DOMAINS: &str = "it joins nodes over NVLink, through compute-domain.nvidia.com";
/// NVIDIA's other kinds of that version, each with what it is for.
const UNSUPPORTED_KINDS: [(&str, &str); 4] = [
    ("VfioDeviceConfig", PASSTHROUGH),
    ("GpuDriverConfig", PASSTHROUGH),
    ("ComputeDomainChannelConfig", COMPUTE_DOMAINS),
    ("ComputeDomainDaemonConfig", COMPUTE_DOMAINS),
];

/// A GpuConfig or a MigDeviceConfig.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub is_for_slices: bool,
    pub sharing: Sharing,
}

/// An entry that names claim parameters in the claim's namespace.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ParametersReference {
    api_version: String,
    kind: String,
    name: String,
}

impl ParametersReference {
    /// As `opaque.parameters`.
    pub fn to(kind: ParametersKind, name: &str) -> Value {
        json!({"apiVersion": PARAMETERS_VERSION, "kind": kind.to_string(), "name": name})
    }

    /// `None` if the claim has no such entry.
    pub fn in_claim(claim: &DeviceClaim) -> Option<Result<(ParametersKind, String), ConfigError>> {
        let all = claim.config.iter().flatten().filter_map(|it| it.opaque.as_ref());
        let ours = all.filter(|it| it.driver == crate::names::DRIVER).map(|it| &it.parameters.0);
        let reference = ours.clone().find(|it| is_reference(it))?;
        let read = || {
            let Self { api_version, kind, name } = serde_path_to_error::deserialize(reference)?;
            match kind.parse() {
                _ if ours.count() > 1 => Err(ConfigError::BesideParameters),
                Ok(kind) if api_version == PARAMETERS_VERSION => Ok((kind, name)),
                _ => Err(ConfigError::UnknownParameters { kind, api_version }),
            }
        };
        Some(read())
    }
}

fn is_reference(parameters: &Value) -> bool {
    parameters["kind"].as_str().is_some_and(|it| it.ends_with("ClaimParameters"))
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(
        "claim parameters count only in a claim, and only where the controller allocates; use CEL \
         selectors, or have an admin switch to controller mode"
    )]
    MisplacedParameters,
    #[error(
        "a claim that names parameters takes no other configuration; put its sharing into them"
    )]
    BesideParameters,
    #[error(
        "kind {kind:?} of {api_version:?} is unknown; use GpuClaimParameters, MigDeviceClaimParameters \
         or ComputeInstanceClaimParameters of {PARAMETERS_VERSION}"
    )]
    UnknownParameters { kind: String, api_version: String },
    #[error(
        "gpu-dra cannot apply a {kind}: {purpose}, which needs NVIDIA's own DRA driver; remove it, \
         or use a node that runs that driver"
    )]
    Unsupported { kind: &'static str, purpose: &'static str },
    #[error(transparent)]
    Malformed(#[from] serde_path_to_error::Error<serde_json::Error>),
    #[error(
        "kind {kind:?} of {api_version:?} is unknown; use {GPU_KIND} or {MIG_KIND} of {API_VERSION}"
    )]
    UnknownKind { kind: String, api_version: String },
    #[error("mpsConfig has no field {0:?}; it has {known}", known = MPS_KEYS.join(", "))]
    UnknownMpsField(String),
    #[error("a MIG slice has no time slice; remove timeSlicingConfig")]
    TimeSliceOfMig,
    #[error("{0}")]
    Impossible(String),
    #[error("a {kind} does not apply to {device}")]
    WrongDevice { kind: &'static str, device: &'static str },
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct OpaqueParameters {
    api_version: String,
    kind: String,
    sharing: Option<SharingParameters>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct SharingParameters {
    strategy: Option<SharingStrategy>,
    time_slicing_config: Option<Interval>,
    mps_config: Option<MpsConfig>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Interval {
    interval: Option<TimeSlice>,
}

impl Config {
    /// No schema has checked these parameters, so whatever is not understood is refused.
    pub fn parse(parameters: &Value) -> Result<Self, ConfigError> {
        if let Some(&(kind, purpose)) =
            UNSUPPORTED_KINDS.iter().find(|it| parameters["kind"] == it.0)
        {
            return Err(ConfigError::Unsupported { kind, purpose });
        }
        if is_reference(parameters) {
            return Err(ConfigError::MisplacedParameters);
        }
        let OpaqueParameters { api_version, kind, sharing } =
            serde_path_to_error::deserialize(parameters)?;
        if api_version != API_VERSION || ![GPU_KIND, MIG_KIND].contains(&&*kind) {
            return Err(ConfigError::UnknownKind { kind, api_version });
        }
        let mps = parameters["sharing"]["mpsConfig"].as_object();
        if let Some(key) = mps.and_then(|it| it.keys().find(|key| !MPS_KEYS.contains(&&***key))) {
            return Err(ConfigError::UnknownMpsField(key.clone()));
        }
        let SharingParameters { strategy, time_slicing_config, mps_config } =
            sharing.unwrap_or_default();
        let (strategy, is_for_slices) = (strategy.unwrap_or_default(), kind == MIG_KIND);
        if is_for_slices && time_slicing_config.is_some() {
            return Err(ConfigError::TimeSliceOfMig);
        }
        let time_slicing_config = time_slicing_config
            .map(|it| TimeSlicingConfig { time_slice: it.interval.unwrap_or_default() });
        let sharing = Sharing { strategy, time_slicing_config, mps_config };
        sharing::checked(Some(&sharing), Shared::Gpus(MOST_DEVICES))
            .map_err(|cause| ConfigError::Impossible(cause.message))?;
        Ok(Self { is_for_slices, sharing })
    }

    pub fn kind(&self) -> &'static str {
        if self.is_for_slices { MIG_KIND } else { GPU_KIND }
    }

    /// As `opaque.parameters`. A MigDeviceConfig cannot hold a time slice.
    pub fn parameters(&self) -> Value {
        let Sharing { strategy, time_slicing_config, mps_config } = &self.sharing;
        let mut sharing = json!({"strategy": strategy});
        if let Some(config) = time_slicing_config.as_ref().filter(|_| !self.is_for_slices) {
            sharing["timeSlicingConfig"] = json!({"interval": config.time_slice});
        }
        if let Some(config) = mps_config {
            sharing["mpsConfig"] = json!(config);
        }
        json!({"apiVersion": API_VERSION, "kind": self.kind(), "sharing": sharing})
    }
}
