//! What can go wrong, told apart by what the caller should do about it.

use std::path::PathBuf;

use nvml_wrapper_sys::bindings as sys;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why there is no usable NVML. Each message names the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    #[error(
        "{path:?} is not a file; install the NVIDIA driver, or give the path of its libnvidia-ml.so.1"
    )]
    NotFound { path: PathBuf },
    #[error(
        "cannot load {path:?}: {cause}; check that it is the NVIDIA driver's libnvidia-ml.so.1"
    )]
    Unloadable { path: PathBuf, cause: String },
    #[error("{path:?} was loaded, but {cause}")]
    Init { path: PathBuf, cause: Error },
}

/// A failed NVML call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed: {kind}")]
pub struct Error {
    /// The C function's name.
    pub call: &'static str,
    pub kind: ErrorKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    #[error(
        "the NVIDIA kernel module is not loaded; load it with `modprobe nvidia`, or wait for the driver's installer"
    )]
    DriverNotLoaded,
    #[error(
        "the NVML library and the kernel module differ in version; reboot the node, or reload the module"
    )]
    VersionMismatch,
    #[error("permission denied; run as root in a privileged container")]
    NoPermission,
    #[error("the driver has no such function; upgrade it to 470 or later")]
    MissingFunction,
    #[error("the GPU has fallen off the bus; reset it, or reboot the node")]
    Lost,
    #[error("the GPU needs a reset; run `nvidia-smi --gpu-reset`, or reboot the node")]
    ResetRequired,
    #[error("the GPU has too little power; check its power cables")]
    InsufficientPower,
    #[error("the kernel has a problem with the GPU's interrupts; see the node's kernel log")]
    InterruptProblem,
    /// Worth retrying. A monitoring daemon can cause it with no process listed.
    #[error("in use by a process, or held by a monitoring tool")]
    InUse,
    /// Also the answer when the very same instance already exists.
    #[error("the slices or engines that it needs are taken")]
    InsufficientResources,
    #[error("not found")]
    NotFound,
    #[error("not supported by this GPU in its present mode")]
    NotSupported,
    #[error("invalid argument or stale handle")]
    InvalidArgument,
    #[error("the answer does not fit its buffer")]
    InsufficientSize,
    #[error("timed out")]
    Timeout,
    #[error("NVML error {0}")]
    Other(u32),
}

impl Error {
    pub(crate) fn check(call: &'static str, code: sys::nvmlReturn_t) -> Result<()> {
        let kind = match code {
            sys::nvmlReturn_enum_NVML_SUCCESS => return Ok(()),
            sys::nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED => ErrorKind::DriverNotLoaded,
            sys::nvmlReturn_enum_NVML_ERROR_LIB_RM_VERSION_MISMATCH => ErrorKind::VersionMismatch,
            sys::nvmlReturn_enum_NVML_ERROR_NO_PERMISSION => ErrorKind::NoPermission,
            sys::nvmlReturn_enum_NVML_ERROR_FUNCTION_NOT_FOUND => ErrorKind::MissingFunction,
            sys::nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST => ErrorKind::Lost,
            sys::nvmlReturn_enum_NVML_ERROR_RESET_REQUIRED => ErrorKind::ResetRequired,
            sys::nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_POWER => ErrorKind::InsufficientPower,
            sys::nvmlReturn_enum_NVML_ERROR_IRQ_ISSUE => ErrorKind::InterruptProblem,
            sys::nvmlReturn_enum_NVML_ERROR_IN_USE => ErrorKind::InUse,
            sys::nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_RESOURCES => {
                ErrorKind::InsufficientResources
            }
            sys::nvmlReturn_enum_NVML_ERROR_NOT_FOUND => ErrorKind::NotFound,
            sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED => ErrorKind::NotSupported,
            sys::nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT => ErrorKind::InvalidArgument,
            sys::nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE => ErrorKind::InsufficientSize,
            sys::nvmlReturn_enum_NVML_ERROR_TIMEOUT => ErrorKind::Timeout,
            other => ErrorKind::Other(other),
        };
        Err(Self { call, kind })
    }
}

/// Turns the errors that only mean "there is none" into `None`.
pub(crate) trait Absent<T>: Sized {
    fn absent_on(self, kinds: &[ErrorKind]) -> Result<Option<T>>;

    /// For what only some GPUs or drivers can tell.
    fn if_supported(self) -> Result<Option<T>> {
        self.absent_on(&[ErrorKind::NotSupported, ErrorKind::MissingFunction])
    }

    /// For lookups by a constant or an index that this driver may not know yet.
    fn if_known(self) -> Result<Option<T>> {
        self.absent_on(&[ErrorKind::NotSupported, ErrorKind::InvalidArgument])
    }

    fn if_found(self) -> Result<Option<T>> {
        self.absent_on(&[ErrorKind::NotFound])
    }

    /// For what allocation can do without. A real failure is added to `unanswered`.
    fn or_note(self, unanswered: &mut Vec<Error>) -> Option<T> {
        self.if_supported().map_err(|error| unanswered.push(error)).ok().flatten()
    }
}

impl<T> Absent<T> for Result<T> {
    fn absent_on(self, kinds: &[ErrorKind]) -> Result<Option<T>> {
        match self {
            Err(error) if kinds.contains(&error.kind) => Ok(None),
            other => other.map(Some),
        }
    }
}

pub(crate) fn not_found(call: &'static str) -> Error {
    Error { call, kind: ErrorKind::NotFound }
}
