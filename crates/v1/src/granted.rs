//! What a claim has been given, in the ledger's terms.

use gpu_dra_crds::{
    AllocatedClaim, Allocation, ClaimInfo, Devices, Failure, Handle, NamedDevice, WatchedDevice,
    WholeGpu,
};
use k8s_openapi::api::resource::v1::{
    AllocationResult, DeviceAllocationConfiguration, DeviceRequestAllocationResult, ResourceClaim,
};

use crate::allocation::handle_in;
use crate::names::{DRIVER, is_pool_of, pool_name};
use crate::{Catalog, Config, ConfigError, DeviceReport, Entry, watches_every_gpu};

/// An error may quote a tenant's 10 KiB, and goes into the status that all claims of the node share.
const LONGEST_ERROR: usize = 400;

/// This driver's part of a claim's allocation.
#[derive(Clone, Debug, PartialEq)]
pub struct Granted {
    pub claim: ClaimInfo,
    /// The claim's `resourceVersion`.
    pub version: String,
    pub node: String,
    /// The node's pool, by the name that it had when the claim was allocated.
    pub pool: String,
    /// What the claim's status says of these devices.
    pub reported: Vec<DeviceReport>,
    pub watched: Vec<WatchedDevice>,
    /// What it takes, if a ledger or a handle spells that out. Otherwise the names must be looked up.
    spelled_out: Option<Result<Allocation, Failure>>,
    /// Those without admin access.
    results: Vec<DeviceRequestAllocationResult>,
    /// Those of classes come first, so that the last one that applies wins.
    configs: Vec<DeviceAllocationConfiguration>,
}

/// The reasons that [`Granted::allocation`] fails with.
#[derive(Clone, Copy, strum::AsRefStr)]
pub enum Refusal {
    /// This one can pass, because the node may not have reported its GPUs yet.
    UnknownDevice,
    InvalidConfig,
}

impl Refusal {
    fn because(self, message: String) -> Failure {
        Failure { reason: self.as_ref().into(), message }
    }
}

impl Granted {
    /// `None` unless the claim has devices of this driver.
    pub fn of(claim: &ResourceClaim) -> Option<Self> {
        let status = claim.status.as_ref()?;
        let allocation = status.allocation.as_ref()?;
        let devices = allocation.devices.as_ref()?;
        let results: Vec<_> =
            devices.results.iter().flatten().filter(|it| it.driver == DRIVER).cloned().collect();
        let pool = results.first()?.pool.clone();
        let node = node_of(allocation, &pool).to_owned();
        let (admin, results): (Vec<_>, Vec<_>) =
            results.into_iter().partition(|it| it.admin_access == Some(true));
        let requests = || claim.spec.devices.iter().flat_map(|it| &it.requests).flatten();
        let watched = |result: DeviceRequestAllocationResult| WatchedDevice {
            is_every_gpu: requests().any(|it| it.name == result.request && watches_every_gpu(it)),
            request: result.request,
            name: result.device,
        };
        let watched = admin.into_iter().map(watched).collect();
        let is_ours = |it: &&DeviceAllocationConfiguration| {
            it.opaque.as_ref().is_some_and(|opaque| opaque.driver == DRIVER)
        };
        let mut configs: Vec<_> =
            devices.config.iter().flatten().filter(is_ours).cloned().collect();
        configs.sort_by_key(|config| config.source != "FromClass");
        let reported = status.devices.iter().flatten().filter(|it| it.driver == DRIVER);
        let metadata = &claim.metadata;
        let claim = ClaimInfo {
            name: metadata.name.clone()?,
            namespace: metadata.namespace.clone()?,
            uid: metadata.uid.clone()?,
        };
        let reported = reported.filter_map(DeviceReport::read).collect();
        let version = metadata.resource_version.clone().unwrap_or_default();
        let spelled_out = configs.iter().find_map(handle_in).map(|handle| {
            let unreadable = |error: gpu_dra_crds::HandleError| {
                Refusal::InvalidConfig.because(error.to_string())
            };
            Handle::decode(handle).map(|it| it.allocation).map_err(unreadable)
        });
        Some(Self { claim, version, node, pool, reported, watched, spelled_out, results, configs })
    }

    /// What the node's ledger says of a claim.
    pub fn of_entry(entry: AllocatedClaim, node: &str) -> Self {
        let AllocatedClaim { claim_info: claim, mut allocation, .. } = entry;
        let result = |it: &NamedDevice| DeviceRequestAllocationResult {
            request: it.request.clone(),
            device: it.name.clone(),
            ..Default::default()
        };
        Self {
            claim,
            version: String::new(),
            node: node.into(),
            pool: pool_name(node),
            reported: Vec::new(),
            watched: std::mem::take(&mut allocation.watched).into(),
            results: allocation.named.iter().map(result).collect(),
            spelled_out: Some(Ok(allocation)),
            configs: Vec::new(),
        }
    }

    /// The names of the devices that it takes.
    pub fn held_devices(&self) -> impl Iterator<Item = &str> {
        self.results.iter().map(|result| result.device.as_str())
    }

    /// Whether it has admin access and nothing else.
    pub fn only_watches(&self) -> bool {
        self.results.is_empty() && self.spelled_out.iter().flatten().all(Allocation::takes_nothing)
    }

    /// Whether `allocation` was made from this.
    pub fn led_to(&self, allocation: &Allocation) -> bool {
        let is_named = |result: &DeviceRequestAllocationResult| {
            let mut named = allocation.named.iter();
            named.any(|it| it.name == result.device && it.request == request_of(result))
        };
        self.spelled_out.is_none()
            && self.results.len() == allocation.named.len()
            && self.results.iter().all(is_named)
    }

    /// The devices that it takes and their settings, or why the claim cannot be served.
    pub fn allocation(&self, catalog: &Catalog) -> Result<Allocation, Failure> {
        if let Some(devices) = &self.spelled_out {
            return devices.clone();
        }
        let mut found = Vec::new();
        for result in &self.results {
            let entry = self.entry(result, catalog)?;
            let config = self.config(result, entry).map_err(|error| {
                let (request, error) = (request_of(result), clipped(error.to_string()));
                let message = format!(
                    "the configuration of request {request:?} is wrong: {error}. Correct it, and \
                     create the claim again"
                );
                Refusal::InvalidConfig.because(message)
            })?;
            let (config, sharing) = config.filter(|(_, it)| !it.sharing.is_default()).unzip();
            let named = NamedDevice {
                name: result.device.clone(),
                request: request_of(result).into(),
                config,
                sharing: sharing.map(|it| it.sharing),
            };
            found.push((entry, named));
        }
        found.sort_by_key(|(entry, _)| entry.cut.is_some());
        let whole = found.iter().filter(|(entry, _)| entry.cut.is_none());
        Ok(Allocation {
            gpu: group(whole.map(|(entry, _)| WholeGpu { uuid: entry.gpu.uuid.clone() })),
            mig: group(found.iter().filter_map(|(entry, _)| entry.slice())),
            named: found.into_iter().map(|(_, named)| named).collect(),
            ..Allocation::default()
        })
    }

    fn entry<'c>(
        &self,
        result: &DeviceRequestAllocationResult,
        catalog: &'c Catalog,
    ) -> Result<&'c Entry<'c>, Failure> {
        let device = &result.device;
        catalog.get(device).filter(|_| result.pool == self.pool).ok_or_else(|| {
            let message = format!(
                "node {} has no device {device:?} at present; see its conditions, or delete the \
                 pod so that its claim is allocated anew",
                self.node
            );
            Refusal::UnknownDevice.because(message)
        })
    }

    /// The configuration that counts for a device, and its number.
    fn config(
        &self,
        result: &DeviceRequestAllocationResult,
        entry: &Entry,
    ) -> Result<Option<(u32, Config)>, ConfigError> {
        let mut last = None;
        for (number, listed) in (0..).zip(&self.configs) {
            let requests = listed.requests.as_deref().unwrap_or_default();
            let is_named =
                requests.iter().any(|it| [&result.request, request_of(result)].contains(&&**it));
            let Some(opaque) = listed.opaque.as_ref().filter(|_| is_named || requests.is_empty())
            else {
                continue;
            };
            let config = Config::parse(&opaque.parameters.0)?;
            if config.is_for_slices == entry.cut.is_some() {
                last = Some((number, config));
            } else if is_named && listed.source != "FromClass" {
                let device = if entry.cut.is_some() { "a MIG slice" } else { "a whole GPU" };
                return Err(ConfigError::WrongDevice { kind: config.kind(), device });
            }
        }
        Ok(last)
    }
}

fn clipped(mut error: String) -> String {
    if error.len() > LONGEST_ERROR {
        error.truncate(error.floor_char_boundary(LONGEST_ERROR));
        error.push_str("...");
    }
    error
}

/// A pool's name has no room for the whole of a long node name, which the node selector has.
fn node_of<'a>(allocation: &'a AllocationResult, pool: &'a str) -> &'a str {
    let terms = allocation.node_selector.iter().flat_map(|it| &it.node_selector_terms);
    let fields = terms.flat_map(|term| &term.match_fields).flatten();
    let selected = fields.flat_map(|it| &it.values).flatten().find(|node| is_pool_of(node, pool));
    let named = || pool.strip_prefix(DRIVER)?.strip_prefix('/');
    selected.map(String::as_str).or_else(named).unwrap_or(pool)
}

/// Without the alternative that was chosen, which a container cannot name.
fn request_of(result: &DeviceRequestAllocationResult) -> &str {
    result.request.split_once('/').map_or(&result.request, |(request, _)| request)
}

fn group<T>(devices: impl Iterator<Item = T>) -> Option<Devices<T>> {
    Some(Devices { devices: devices.collect() }).filter(|group| !group.devices.is_empty())
}
