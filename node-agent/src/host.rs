//! Blocking access to the node: its driver, its GPUs, its disk and its processes.

mod cdi;
mod common_edits;
mod containers;
mod driver_files;
mod driver_root;
pub mod files;
mod gpu;
mod hook;
mod installation;
mod nodes;
mod sharing;
mod store;

use std::path::Path;

use anyhow::Context;

pub use cdi::{Specs, cdi_id, claim_spec};
pub use common_edits::CommonEdits;
pub use containers::{find_containers, holders, processes, processes_with_access};
pub use driver_root::DriverRoot;
pub use gpu::{GpuDriver, scan_all};
pub use hook::Hooks;
pub use installation::Installation;
pub use nodes::Nodes;
pub use sharing::Sharing;
pub use store::Store;

const OWN_PROC: &str = "/proc";

pub fn boot_id(proc_root: &Path) -> anyhow::Result<String> {
    let read = |root: &Path| std::fs::read_to_string(root.join("sys/kernel/random/boot_id"));
    let id = read(proc_root).or_else(|_| read(OWN_PROC.as_ref()));
    Ok(id.context("cannot read the kernel's boot id; mount /proc")?.trim().into())
}
