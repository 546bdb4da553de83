//! The kubelet's protobuf messages. Fields that we do not read are left out; prost skips them.

use prost::Message;

pub const GET_INFO: &str = "/pluginregistration.Registration/GetInfo";
pub const NOTIFY_REGISTRATION: &str = "/pluginregistration.Registration/NotifyRegistrationStatus";
/// Kubelet 1.27: one claim a call, and a failure is a gRPC error.
pub const PREPARE_ONE: &str = "/v1alpha2.Node/NodePrepareResource";
pub const UNPREPARE_ONE: &str = "/v1alpha2.Node/NodeUnprepareResource";
/// Kubelets 1.28 to 1.30: all of a pod's claims in one call, with a result for each.
pub const PREPARE_BATCH: &str = "/v1alpha3.Node/NodePrepareResources";
pub const UNPREPARE_BATCH: &str = "/v1alpha3.Node/NodeUnprepareResources";
/// Kubelets from 1.34: the same, with devices in place of CDI ids. 1.32 and 1.33 call it the beta.
pub const PREPARE_V1: &str = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources";
pub const UNPREPARE_V1: &str = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodeUnprepareResources";
pub const PREPARE_BETA: &str =
    "/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodePrepareResources";
pub const UNPREPARE_BETA: &str =
    "/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodeUnprepareResources";
/// Kubelets from 1.34 with the gate ResourceHealthStatus: a stream of every device's health.
pub const WATCH_HEALTH_ALPHA: &str = "/v1alpha1.DRAResourceHealth/NodeWatchResources";
pub const WATCH_HEALTH_V1: &str = "/v1.DRAResourceHealth/NodeWatchResources";

#[derive(Clone, Message)]
pub struct PluginInfo {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub endpoint: String,
    #[prost(string, repeated, tag = "4")]
    pub supported_versions: Vec<String>,
}

#[derive(Clone, Message)]
pub struct RegistrationStatus {
    #[prost(bool, tag = "1")]
    pub registered: bool,
    #[prost(string, tag = "2")]
    pub error: String,
}

/// Both the request of the one-claim service and an item of a batch.
#[derive(Clone, Message)]
pub struct Claim {
    #[prost(string, tag = "1")]
    pub namespace: String,
    #[prost(string, tag = "2")]
    pub uid: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub handle: String,
}

impl From<Claim> for crate::Claim {
    fn from(Claim { namespace, uid, name, handle }: Claim) -> Self {
        Self { namespace, name, uid, handle }
    }
}

#[derive(Clone, Message)]
pub struct Batch {
    #[prost(message, repeated, tag = "1")]
    pub claims: Vec<Claim>,
}

/// The one-claim service has no `error` field, and leaves it empty.
#[derive(Clone, Message)]
pub struct Prepared {
    #[prost(string, repeated, tag = "1")]
    pub cdi_ids: Vec<String>,
    #[prost(string, tag = "2")]
    pub error: String,
}

#[derive(Clone, Message)]
pub struct PreparedDevices {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<Device>,
    #[prost(string, tag = "2")]
    pub error: String,
}

/// The kubelet takes lists of requests and of CDI ids. On the wire, a list of one is a plain string.
#[derive(Clone, Message)]
pub struct Device {
    #[prost(string, tag = "1")]
    pub request: String,
    #[prost(string, tag = "2")]
    pub pool: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub cdi_id: String,
}

impl From<crate::Device> for Device {
    fn from(crate::Device { cdi_id, request, pool, name }: crate::Device) -> Self {
        Self { request, pool, name, cdi_id }
    }
}

#[derive(Clone, Message)]
pub struct Unprepared {
    #[prost(string, tag = "1")]
    pub error: String,
}

/// A map from claim UID to its result, spelt as the list of entries that a map
/// is on the wire. prost's own maps omit a value that equals its default, as a successful
/// unprepare does, and kubelet 1.30 crashes on such an entry.
#[derive(Clone, Message)]
pub struct Results {
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<Entry>,
}

#[derive(Clone, Message)]
pub struct Entry {
    #[prost(string, tag = "1")]
    pub uid: String,
    /// The encoded result. `Some` is written even when it is empty.
    #[prost(bytes = "vec", optional, tag = "2")]
    pub result: Option<Vec<u8>>,
}

#[derive(Clone, Message)]
pub struct HealthReport {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<DeviceHealth>,
}

#[derive(Clone, Message)]
pub struct DeviceHealth {
    #[prost(message, optional, tag = "1")]
    pub device: Option<DeviceId>,
    /// 0 is unknown, 1 healthy and 2 unhealthy.
    #[prost(int32, tag = "2")]
    pub health: i32,
    #[prost(int64, tag = "3")]
    pub unix_seconds: i64,
    #[prost(string, tag = "5")]
    pub message: String,
}

#[derive(Clone, Message)]
pub struct DeviceId {
    #[prost(string, tag = "1")]
    pub pool: String,
    #[prost(string, tag = "2")]
    pub name: String,
}
