//! `gpu-dra-agent cdi-hook`: the work of NVIDIA's hook program, for nodes that lack it.
//!
//! The runtime runs it as root, after the container's mounts are made and before the container starts.
//! The image is not trusted, so nothing in it is run, and no path may lead out of it.

mod ld_cache;
mod rootfs;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use self::ld_cache::LdCache;
use self::rootfs::Rootfs;

const CACHE: &str = "/etc/ld.so.cache";
/// Keeps the libraries in the cache if the container runs ldconfig itself.
const CONFIGURATION: &str = "/etc/ld.so.conf.d/00-gpu-dra.conf";
/// Where CUDA images keep a newer libcuda for use with an older driver.
const COMPAT_FOLDER: &str = "/usr/local/cuda/compat";
const PARAMETERS: &str = "/proc/driver/nvidia/params";

/// CDI specs on the node hold these arguments, so later releases must take them too.
#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, value_name = "VERSION")]
    host_driver_version: String,
    /// A link to make
    #[arg(long = "link", value_name = "TARGET::PATH")]
    links: Vec<String>,
    /// A library for the loader's cache, by its path in the container
    #[arg(long = "library", value_name = "PATH")]
    libraries: Vec<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let rootfs = Rootfs::open(&container_root().context("this must run as an OCI hook")?)?;
    add_libraries(&rootfs, arguments).context(
        "gpu-dra cannot add the NVIDIA driver's libraries to the container; mount no read-only \
         volume over /etc or over the folders of those libraries",
    )?;
    // The container works without this, so it must not fail over it.
    if let Err(error) = forbid_new_device_nodes(&rootfs) {
        eprintln!("warning: {error:#}");
    }
    Ok(())
}

fn container_root() -> Result<PathBuf> {
    let state: Value = serde_json::from_reader(std::io::stdin())?;
    let bundle = Path::new(state["bundle"].as_str().context("the state names no bundle")?);
    let config: Value = serde_json::from_slice(&std::fs::read(bundle.join("config.json"))?)?;
    Ok(bundle.join(config["root"]["path"].as_str().context("the bundle names no root")?))
}

fn add_libraries(rootfs: &Rootfs, arguments: &Arguments) -> Result<()> {
    for link in &arguments.links {
        let (target, path) = link.split_once("::").context("a link is not TARGET::PATH")?;
        rootfs.link(target.as_ref(), path.as_ref())?;
    }
    let compat = rootfs.names(COMPAT_FOLDER.as_ref());
    let mut libraries = compat_libraries(&compat, &arguments.host_driver_version);
    libraries.extend_from_slice(&arguments.libraries);

    // The loader ignores a cache that it cannot read, and so do we.
    let old = rootfs.read(CACHE.as_ref()).and_then(|bytes| LdCache::decode(&bytes));
    rootfs.write(CACHE.as_ref(), &old.unwrap_or_default().preferring(&libraries).encode())?;

    let mut folders: Vec<_> = libraries.iter().filter_map(|it| it.parent()).collect();
    folders.dedup();
    let lines: String = folders.iter().map(|folder| format!("{}\n", folder.display())).collect();
    rootfs.write(CONFIGURATION.as_ref(), lines.as_bytes())
}

/// The image's own driver libraries, if they are of a later branch than the node's driver.
fn compat_libraries(names: &[String], driver_version: &str) -> Vec<PathBuf> {
    let branch = |version: &str| version.split_once('.')?.0.parse::<u32>().ok();
    let newest = names.iter().filter_map(|it| branch(it.strip_prefix("libcuda.so.")?)).max();
    let is_newer = newest.zip(branch(driver_version)).is_some_and(|(image, node)| image > node);
    let libraries =
        names.iter().filter(|it| is_newer && it.starts_with("lib") && it.contains(".so"));
    libraries.map(|name| Path::new(COMPAT_FOLDER).join(name)).collect()
}

/// NVIDIA's libraries make nodes for devices that the container may not open, unless this parameter
/// says no. The agent would then take the container for a user of those devices.
fn forbid_new_device_nodes(rootfs: &Rootfs) -> Result<()> {
    let Some(parameters) = rootfs.read_from_proc(PARAMETERS.as_ref()) else { return Ok(()) };
    let changed = parameters.replace("ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0");
    if changed == parameters {
        Ok(())
    } else {
        rootfs.cover(PARAMETERS.as_ref(), changed.as_bytes())
    }
}
