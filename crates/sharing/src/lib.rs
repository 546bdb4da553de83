//! Runs NVIDIA's programs on the node, above all to set a claim's devices up for sharing and to put
//! them back.
//!
//! [`Settings`] is the decision, and is pure. [`Host`] carries it out with NVIDIA's own programs, since
//! NVML can neither set a time slice nor start MPS. Its methods block, and each may be repeated after a
//! crash at any point. Compute modes are left to the caller, who has NVML open.

mod host;
mod mounts;
mod mps;
mod process;
mod settings;
mod time_slice;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

pub use host::Host;
pub use mps::ContainerEdits;
pub use process::Output;
pub use settings::{Device, Mps, Refusal, Settings};

type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// This GPU or driver cannot do it, so trying again will not help.
    pub unsupported: bool,
    pub message: String,
}

/// The driver's files, as its programs see them.
#[derive(Clone, Debug, Default)]
pub struct Programs {
    /// The root of the driver's container, if it has one. Its programs then run in there, because
    /// only that root has the C library, the kernel modules and the device nodes that they need.
    pub root: Option<PathBuf>,
    /// By name, such as `nvidia-smi`.
    pub files: BTreeMap<&'static str, PathBuf>,
    /// By each name that programs load them by, such as `libcuda.so.1`.
    pub libraries: BTreeMap<String, PathBuf>,
}

impl Programs {
    fn file(&self, name: &str) -> Result<&Path> {
        self.files.get(name).map(PathBuf::as_path).ok_or_else(|| {
            Error::unsupported(format!(
                "{name} is not under the driver root; install the driver's utilities, or add their \
                 folder to --driver-search-path"
            ))
        })
    }
}

impl Host {
    /// Makes the settings hold. A control daemon is ready when this returns: one that runs with these
    /// settings is left alone, and one that has died is replaced, behind the same pipe directory.
    pub fn apply(&self, claim_uid: &str, settings: &Settings, programs: &Programs) -> Result {
        match settings {
            Settings::Untouched => Ok(()),
            Settings::TimeSlice { gpus, slice } => {
                gpus.iter().try_for_each(|gpu| self.set_time_slice(gpu, *slice, programs))
            }
            Settings::Mps(mps) => self.start_mps(claim_uid, mps, programs),
        }
    }
}

impl Error {
    pub fn failed(message: String) -> Self {
        Self { unsupported: false, message }
    }

    fn unsupported(message: String) -> Self {
        Self { unsupported: true, message }
    }
}

/// For `map_err`: names the step and its file.
fn cannot<E: Display>(verb: &str, path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::failed(format!("cannot {verb} {}: {cause}", path.display()))
}

/// Whether it can stand in a path or a command without meaning anything there.
fn is_identifier(text: &str) -> bool {
    text.starts_with(|it: char| it.is_ascii_alphanumeric())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || it == '-')
}
