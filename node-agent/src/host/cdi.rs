//! CDI specs: all that a container runtime adds to a container for one claim.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpu_dra_agent::{Device, StepResult};
use serde_json::{Value, json};

use super::containers::marker;
use super::nodes::{Nodes, graphics_nodes};
use super::{Installation, files};

/// As NVIDIA's classic driver has them, so that the kubelet's stored ids outlive a takeover.
const KIND: &str = "k8s.gpu.resource.nvidia.com/claim";
/// As NVIDIA's current driver has it.
const V1_KIND: &str = "k8s.gpu.nvidia.com/claim";
const FILE_PREFIX: &str = "k8s.gpu.resource.nvidia.com-claim_";
/// The newest that every containerd 1.7 reads.
const CDI_VERSION: &str = "0.5.0";

/// The id of one of a claim's named devices, or else of all its devices together.
pub fn cdi_id(uid: &str, device: Option<&str>) -> String {
    let (kind, name) = kind_and_name(uid, device);
    format!("{kind}={name}")
}

fn kind_and_name(uid: &str, device: Option<&str>) -> (&'static str, String) {
    device.map_or_else(|| (KIND, uid.into()), |device| (V1_KIND, format!("{uid}-{device}")))
}

/// The folder of specs. Ours are JSON; those of NVIDIA's driver are YAML.
#[derive(Clone)]
pub struct Specs {
    pub folder: PathBuf,
}

impl Specs {
    fn file(&self, uid: &str, extension: &str) -> PathBuf {
        self.folder.join(format!("{FILE_PREFIX}{uid}.{extension}"))
    }

    pub fn sweep(&self) {
        files::sweep(&self.folder.join(FILE_PREFIX));
    }

    pub fn list(&self) -> StepResult<BTreeSet<String>> {
        let uid = |name: &String| match name.strip_prefix(FILE_PREFIX)?.rsplit_once('.')? {
            (uid, "json" | "yaml") => Some(uid.to_owned()),
            _ => None,
        };
        Ok(files::names(&self.folder)?.iter().filter_map(uid).collect())
    }

    pub fn write(&self, uid: &str, spec: &Value) -> StepResult {
        files::write(&self.file(uid, "json"), format!("{spec:#}\n").as_bytes())?;
        // A runtime refuses an id that two files define.
        Ok(files::remove(&self.file(uid, "yaml"))?)
    }

    pub fn remove(&self, uid: &str) -> StepResult {
        files::remove(&self.file(uid, "yaml"))?;
        Ok(files::remove(&self.file(uid, "json"))?)
    }
}

/// A claim's spec, less the edits that all claims have in common.
pub fn claim_spec(
    uid: &str,
    devices: &[Device],
    driver: &Installation,
    nodes: &Nodes,
    mps: &gpu_dra_sharing::Host,
) -> anyhow::Result<Value> {
    let (mut kind, mut entries) = (KIND, Vec::new());
    for together in devices.chunk_by(|one, other| one.name == other.name) {
        let mut own_nodes = Vec::new();
        for device in together {
            own_nodes.extend(nodes.of(device)?);
            let graphics = device.graphics_bus_id.iter();
            own_nodes.extend(graphics.flat_map(|id| graphics_nodes(&driver.root, id)));
        }
        let mut own_mounts = vec![mount("/dev/null".as_ref(), &marker(uid), "ro")];
        if together[0].is_watched {
            own_nodes.extend(nodes.mig_monitor());
            own_mounts.clear();
        }
        let mut edits = json!({"deviceNodes": own_nodes});
        if let Some(daemon) = &together[0].mps {
            let client = mps.mps_edits(daemon)?;
            own_mounts.extend(client.mounts.iter().map(|(folder, at)| mount(folder, at, "rw")));
            edits["env"] = client.env.into();
        }
        edits["mounts"] = own_mounts.into();
        let name;
        (kind, name) = kind_and_name(uid, together[0].name.as_deref());
        entries.push(json!({"name": name, "containerEdits": edits}));
    }
    Ok(json!({"cdiVersion": CDI_VERSION, "kind": kind, "devices": entries}))
}

pub(super) fn mount(on_host: &Path, in_container: &Path, access: &str) -> Value {
    json!({
        "hostPath": on_host.to_string_lossy(),
        "containerPath": in_container.to_string_lossy(),
        "options": [access, "nosuid", "nodev", "bind"],
    })
}
