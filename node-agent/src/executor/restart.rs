//! Starts the program anew in the same process: to use another DRA API, or to let go of the
//! NVIDIA driver.
//!
//! Unloading the library would not do: a thread inside a call, or a file that NVML keeps open after
//! its shutdown, would still keep the kernel module from being replaced. To the agent this is a crash,
//! which it survives at any point.

use std::os::unix::process::CommandExt;
use std::process::Command;

use gpu_dra_agent::NodeSettings;

/// Keeps the new program from loading the driver before it has seen the Node.
const PAUSED: &str = "GPU_DRA_STARTS_PAUSED";

pub fn settings_at_start() -> Option<NodeSettings> {
    let mut settings = NodeSettings::default();
    settings.paused = true;
    std::env::var_os(PAUSED).map(|_| settings)
}

/// Returns only if it fails.
pub fn start_anew(is_paused: bool) -> anyhow::Error {
    let mut arguments = std::env::args_os();
    let mut command = Command::new("/proc/self/exe");
    command.arg0(arguments.next().unwrap_or_default()).args(arguments);
    command.env_remove(PAUSED).envs(is_paused.then_some((PAUSED, "1")));
    anyhow::Error::from(command.exec()).context("cannot start anew")
}
