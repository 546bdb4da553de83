//! The part of a CDI spec that is the same for every claim: the driver's nodes, files and hooks.
//!
//! Modules are loaded and sockets come and go while the agent runs, so it is looked up again and again.

use std::path::{Path, PathBuf};

use gpu_dra_agent::{CommonEditsCheck, NodeReason};
use gpu_dra_crds::Failure;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::cdi::mount;
use super::driver_root::system_library_folders;
use super::hook::Hook;
use super::nodes::Node;
use super::{Hooks, Installation, Nodes};

const SOCKETS: [&str; 2] = ["/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket"];

pub struct CommonEdits {
    hooks: Hooks,
    proc_root: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    hook: Option<Hook>,
    edits: Value,
}

impl CommonEdits {
    pub fn new(hooks: Hooks, proc_root: PathBuf) -> Self {
        Self { hooks, proc_root, state: Mutex::default() }
    }

    /// As of the last check that found CUDA usable.
    pub fn get(&self) -> Value {
        self.state.lock().edits.clone()
    }

    /// Also loads `nvidia-uvm` and installs our hook, if they are needed and missing.
    pub fn check(&self, driver: &Installation) -> CommonEditsCheck {
        let mut state = self.state.lock();
        let kept = state.hook.take().filter(|hook| self.hooks.exists(&hook.program));
        let hook = kept.map_or_else(|| self.hooks.provide(&driver.root), Ok);
        state.hook = hook.as_ref().ok().cloned();
        let incomplete = no_libraries(driver).or(hook.err().map(no_hook));
        match self.control_nodes(driver) {
            Ok(nodes) => {
                let edits = edits(driver, &nodes, state.hook.as_ref());
                let has_changed = std::mem::replace(&mut state.edits, edits) != state.edits;
                CommonEditsCheck { has_changed, no_cuda: None, incomplete }
            }
            Err(failure) => {
                CommonEditsCheck { has_changed: false, no_cuda: Some(failure), incomplete }
            }
        }
    }

    /// CUDA loads `nvidia-uvm` when it first needs it, but cannot do that from inside a container.
    fn control_nodes(&self, driver: &Installation) -> Result<Vec<Node>, Failure> {
        let nodes = Nodes(&self.proc_root);
        let mut refusals = String::new();
        for (name, arguments) in
            [("nvidia-modprobe", &["-u", "-c=0"][..]), ("modprobe", &["nvidia-uvm"])]
        {
            if nodes.control().is_err() && driver.programs.files.contains_key(name) {
                let output = self.hooks.host.run_driver(name, arguments, &driver.programs);
                if let Err(error) = output.and_then(|it| it.success()) {
                    refusals += &format!(", and {name} failed: {error}");
                }
            }
        }
        let message = format!(
            "CUDA needs the kernel module nvidia-uvm, which {} does not list{refusals}; run \
             `modprobe nvidia-uvm` where the driver is installed",
            self.proc_root.join("devices").display()
        );
        nodes.control().map_err(|_| NodeReason::UvmNotLoaded.because(message))
    }
}

fn no_libraries(driver: &Installation) -> Option<Failure> {
    let message = format!(
        "containers get no libcuda.so.1, because none of version {} is under {}; install the \
         driver's compute libraries, or set --driver-root to where they are",
        driver.driver.version,
        driver.root.on_host.display()
    );
    driver.files.library("libcuda.so.1").is_none().then(|| NodeReason::NoLibcuda.because(message))
}

fn no_hook(cause: anyhow::Error) -> Failure {
    let message = format!(
        "containers get the driver's libraries, but not in their ld.so.cache, where Triton and \
         torch.compile look: {cause}. Set --hook-root to a folder that programs can run from, or \
         --cdi-hook to NVIDIA's nvidia-cdi-hook"
    );
    NodeReason::NoHook.because(message)
}

fn edits(driver: &Installation, nodes: &[Node], hook: Option<&Hook>) -> Value {
    json!({
        // Keeps NVIDIA's own runtime from adding the GPUs that an image asks for.
        "env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "deviceNodes": nodes,
        "mounts": mounts(driver, hook.is_some()),
        "hooks": hook.map(|hook| hook.entries(&driver.files, &driver.driver.version)).unwrap_or_default(),
    })
}

fn mounts(Installation { root, files, .. }: &Installation, has_hook: bool) -> Vec<Value> {
    let mut places: Vec<(&Path, PathBuf)> = Vec::new();
    if has_hook {
        places.extend(files.libraries.keys().map(|file| (&**file, file.clone())));
    } else {
        // With no hook to make links and update the loader's cache, each library is put under all
        // of its names where the loader looks anyway. LD_LIBRARY_PATH would replace the image's.
        for folder in system_library_folders() {
            places.extend(files.library_names().map(|(name, file)| (file, folder.join(name))));
        }
    }
    let programs = files.programs.iter();
    places.extend(programs.map(|(name, file)| (&**file, Path::new("/usr/bin").join(name))));
    places.extend(files.data.iter().map(|(place, file)| (&**file, place.clone())));
    let sockets = SOCKETS.iter().map(Path::new).filter(|socket| root.here(socket).exists());
    places.extend(sockets.map(|socket| (socket, socket.into())));
    places.iter().map(|(file, place)| mount(&root.on_host(file), place, "ro")).collect()
}
