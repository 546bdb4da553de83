//! Provides the program that a runtime runs to finish a container's libraries: NVIDIA's, or this one.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, anyhow};
use gpu_dra_sharing::Host;
use nix::mount::{MsFlags, mount};
use nix::sys::statvfs::{FsFlags, statvfs};
use serde_json::{Value, json};

use super::driver_files::DriverFiles;
use super::{DriverRoot, files};

const NVIDIAS: [&str; 2] = ["nvidia-cdi-hook", "nvidia-ctk"];
/// Where the GPU Operator installs the container toolkit.
const OPERATORS_TOOLKIT: &str = "/usr/local/nvidia/toolkit";
const OURS: &str = "gpu-dra-agent";
const LOADER: &str = "ld.so";
const THIS_PROGRAM: &str = "/proc/self/exe";
/// A hook without an environment inherits the container's, whose LD_PRELOAD would run on the node.
const ENVIRONMENT: [&str; 1] = ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"];

/// Paths are as the host sees them.
#[derive(Clone)]
pub struct Hooks {
    pub host: Host,
    /// The program of NVIDIA's that the administrator has named.
    pub named: Option<PathBuf>,
    /// Where this program is copied to.
    pub folder: PathBuf,
}

/// A hook program that has run on the node.
#[derive(Clone, Debug)]
pub struct Hook {
    pub program: PathBuf,
    /// The arguments that come before those of a command.
    arguments: Vec<String>,
    /// What NVIDIA's program prints as its help, which lists the commands of its version.
    nvidias_help: Option<String>,
}

impl Hooks {
    /// The first hook that runs. The GPU Operator's comes last, because it is gone for a while
    /// whenever the toolkit's pod restarts.
    pub fn provide(&self, root: &DriverRoot) -> anyhow::Result<Hook> {
        let hook = self.nvidias(root).map_or_else(|| self.install(), Ok).or_else(|error| {
            let mut programs = NVIDIAS.iter().map(|name| Path::new(OPERATORS_TOOLKIT).join(name));
            let cause =
                format!("gpu-dra's hook does not run from {}: {error:#}", self.folder.display());
            programs.find_map(|program| self.try_nvidias(program).ok()).context(cause)
        })?;
        tracing::info!(hook = ?hook.program, "chose the CDI hook");
        Ok(hook)
    }

    /// The one that was named, or else one under the driver root.
    pub fn nvidias(&self, root: &DriverRoot) -> Option<Hook> {
        let found = NVIDIAS.iter().filter_map(|name| root.find_program(name));
        let mut programs = self.named.clone().into_iter().chain(found.map(|it| root.on_host(&it)));
        programs.find_map(|program| {
            self.try_nvidias(program).inspect_err(|error| tracing::warn!("{error}")).ok()
        })
    }

    pub fn try_nvidias(&self, program: PathBuf) -> anyhow::Result<Hook> {
        let is_ctk =
            program.file_name().is_some_and(|it| it.to_string_lossy().starts_with("nvidia-ctk"));
        let arguments = Vec::from_iter(is_ctk.then(|| "hook".into()));
        let mut hook = Hook { program, arguments, nvidias_help: None };
        hook.nvidias_help = Some(self.help(&hook)?);
        Ok(hook)
    }

    /// The copy of this program, if there is one that runs. The node need have no C library, so the
    /// copy comes with its own.
    pub fn ours(&self) -> anyhow::Result<Hook> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let (folder, copy) = (text(&self.folder), text(&self.folder.join(OURS)));
        let arguments = vec!["--library-path".into(), folder, copy, "cdi-hook".into()];
        let hook = Hook { program: self.folder.join(LOADER), arguments, nvidias_help: None };
        self.help(&hook).map(|_| hook)
    }

    pub fn has_ours(&self) -> bool {
        self.exists(&self.folder.join(OURS))
    }

    pub fn exists(&self, program: &Path) -> bool {
        self.host.within(|| Ok(program.exists())).unwrap_or(false)
    }

    fn help(&self, hook: &Hook) -> anyhow::Result<String> {
        let arguments: Vec<_> =
            hook.arguments.iter().map(String::as_str).chain(["--help"]).collect();
        let help = self.host.run(&hook.program, &arguments)?.success();
        help.map_err(|error| anyhow!("{} fails: {error}", hook.program.display()))
    }

    fn install(&self) -> anyhow::Result<Hook> {
        let contents = this_program()?;
        let copy = || -> anyhow::Result<()> {
            // In a pod with a user namespace, hooks do not run as the node's root.
            DirBuilder::new().recursive(true).mode(0o755).create(&self.folder)?;
            if statvfs(&self.folder)?.flags().contains(FsFlags::ST_NOEXEC) {
                let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
                mount(Some("tmpfs"), &self.folder, Some("tmpfs"), flags, Some("mode=755"))?;
            }
            contents.iter().try_for_each(|(name, content)| {
                let file = self.folder.join(name);
                files::write(&file, content)?;
                Ok(fs::set_permissions(file, Permissions::from_mode(0o755))?)
            })
        };
        self.host.within(|| Ok(copy()))??;
        self.ours()
    }
}

/// This program, its loader and its libraries, by the names of their copies.
fn this_program() -> anyhow::Result<BTreeMap<OsString, Vec<u8>>> {
    let listing = Command::new(THIS_PROGRAM).env("LD_TRACE_LOADED_OBJECTS", "1").output()?.stdout;
    let listing = String::from_utf8_lossy(&listing);
    let libraries = listing.split_whitespace().filter(|word| word.starts_with('/')).map(|path| {
        let name = path.rsplit('/').next().unwrap_or(path);
        (if name.starts_with("ld") { LOADER } else { name }, path)
    });
    let read = |(name, path): (&str, &str)| {
        Ok((name.into(), fs::read(path).with_context(|| format!("cannot read {path}"))?))
    };
    libraries.chain([(OURS, THIS_PROGRAM)]).map(read).collect()
}

impl Hook {
    /// The hooks of a CDI spec.
    pub fn entries(&self, files: &DriverFiles, driver_version: &str) -> Vec<Value> {
        fn each(flag: &str, values: impl IntoIterator<Item = String>) -> Vec<String> {
            values.into_iter().flat_map(|value| [flag.into(), value]).collect()
        }
        let entry = |arguments: Vec<String>| {
            let name = self.program.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let path = self.program.to_string_lossy();
            let args = [&[name][..], &self.arguments, &arguments].concat();
            json!({"hookName": "createContainer", "path": path, "args": args, "env": ENVIRONMENT})
        };
        if files.libraries.is_empty() {
            return Vec::new();
        }
        let links = each("--link", links(files));
        let version = vec![format!("--host-driver-version={driver_version}")];
        let Some(help) = &self.nvidias_help else {
            let libraries = files.library_names().map(|(name, file)| file.with_file_name(name));
            let libraries = each("--library", libraries.map(|it| it.display().to_string()));
            return vec![entry([version, links, libraries].concat())];
        };
        let folders =
            files.libraries.keys().filter_map(|it| Some(it.parent()?.display().to_string()));
        let commands = [
            ("create-symlinks", links),
            ("enable-cuda-compat", version),
            ("update-ldcache", each("--folder", folders.collect::<BTreeSet<_>>())),
            ("disable-device-node-modification", Vec::new()),
        ];
        // An older toolkit fails the container over a command that it does not know.
        let known = commands.into_iter().filter(|(command, _)| help.contains(command));
        known.map(|(command, flags)| entry([vec![command.into()], flags].concat())).collect()
    }
}

/// As `TARGET::PATH`.
fn links(files: &DriverFiles) -> Vec<String> {
    let link = |up: &str, file: &Path, name: &str| {
        let target = file.file_name().unwrap_or_default().display();
        format!("{up}{target}::{}", file.with_file_name(name).display())
    };
    let aliases = files.library_names().filter(|(name, file)| !file.ends_with(name));
    let gbm = files
        .library("libnvidia-allocator.so.1")
        .map(|it| link("../", it, "gbm/nvidia-drm_gbm.so"));
    aliases.map(|(name, file)| link("", file, name)).chain(gbm).collect()
}
