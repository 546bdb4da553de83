//! CDI specs: all that a container runtime adds to a container for one claim.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpu_dra_agent::Device;
use serde_json::{Value, json};

use super::containers::marker;
use super::driver_root::system_library_folders;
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

    pub fn list(&self) -> Result<BTreeSet<String>, String> {
        let uid = |name: &String| match name.strip_prefix(FILE_PREFIX)?.rsplit_once('.')? {
            (uid, "json" | "yaml") => Some(uid.to_owned()),
            _ => None,
        };
        Ok(files::names(&self.folder)?.iter().filter_map(uid).collect())
    }

    pub fn write(
        &self,
        uid: &str,
        devices: &[Device],
        driver: &Installation,
        proc_root: &Path,
        mps: &gpu_dra_sharing::Host,
    ) -> Result<(), String> {
        let spec = spec(uid, devices, driver, &Nodes(proc_root), mps)?;
        files::write(&self.file(uid, "json"), format!("{spec:#}\n").as_bytes())?;
        // A runtime refuses an id that two files define.
        files::remove(&self.file(uid, "yaml"))
    }

    pub fn remove(&self, uid: &str) -> Result<(), String> {
        files::remove(&self.file(uid, "yaml"))?;
        files::remove(&self.file(uid, "json"))
    }
}

fn spec(
    uid: &str,
    devices: &[Device],
    driver: &Installation,
    nodes: &Nodes,
    mps: &gpu_dra_sharing::Host,
) -> Result<Value, String> {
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
            let client = mps.mps_edits(daemon).map_err(|error| error.message)?;
            own_mounts.extend(client.mounts.iter().map(|(folder, at)| mount(folder, at, "rw")));
            edits["env"] = client.env.into();
        }
        edits["mounts"] = own_mounts.into();
        let name;
        (kind, name) = kind_and_name(uid, together[0].name.as_deref());
        entries.push(json!({"name": name, "containerEdits": edits}));
    }
    Ok(json!({
        "cdiVersion": CDI_VERSION,
        "kind": kind,
        "devices": entries,
        "containerEdits": {
            // Keeps NVIDIA's own runtime from adding the GPUs that an image asks for.
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": nodes.control(),
            "mounts": mounts(driver),
            "hooks": hooks(driver),
        },
    }))
}

fn mount(on_host: &Path, in_container: &Path, access: &str) -> Value {
    json!({
        "hostPath": on_host.to_string_lossy(),
        "containerPath": in_container.to_string_lossy(),
        "options": [access, "nosuid", "nodev", "bind"],
    })
}

fn mounts(driver: &Installation) -> Vec<Value> {
    let mut places = Vec::new();
    for (file, aliases) in &driver.libraries {
        if driver.hook.is_some() {
            places.push((file, file.clone()));
            continue;
        }
        // With no hook to make links and update the loader's cache, each library is put under all
        // of its names where the loader looks anyway. LD_LIBRARY_PATH would replace the image's.
        for folder in system_library_folders() {
            let names = file.file_name().into_iter().chain(aliases.iter().map(AsRef::as_ref));
            places.extend(names.map(|name| (file, folder.join(name))));
        }
    }
    places.extend(
        driver.programs.iter().map(|(name, file)| (file, Path::new("/usr/bin").join(name))),
    );
    places.extend(driver.firmware.iter().chain(&driver.sockets).map(|file| (file, file.clone())));
    places.iter().map(|(file, place)| mount(&driver.root.on_host(file), place, "ro")).collect()
}

fn hooks(driver: &Installation) -> Vec<Value> {
    let Some(program) = &driver.hook else { return Vec::new() };
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    let hook = |command: &str, flag: &str, values: BTreeSet<String>| {
        let mut args = vec![&*name];
        args.extend(name.starts_with("nvidia-ctk").then_some("hook"));
        args.push(command);
        args.extend(values.iter().flat_map(|value| [flag, value]));
        let path = program.to_string_lossy();
        (!values.is_empty())
            .then(|| json!({"hookName": "createContainer", "path": path, "args": args}))
    };
    let links = driver.libraries.iter().flat_map(|(file, aliases)| {
        let target = file.file_name().unwrap_or_default().display().to_string();
        aliases
            .iter()
            .map(move |alias| format!("{target}::{}", file.with_file_name(alias).display()))
    });
    let folders =
        driver.libraries.keys().filter_map(|file| Some(file.parent()?.display().to_string()));
    let hooks = [
        hook("create-symlinks", "--link", links.collect()),
        hook("update-ldcache", "--folder", folders.collect()),
    ];
    hooks.into_iter().flatten().collect()
}
