//! NVML's error codes.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

pub(crate) type Answer<T = ()> = Result<T, Code>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Code(pub u32);

impl Code {
    pub const UNINITIALIZED: Self = Self(1);
    pub const INVALID_ARGUMENT: Self = Self(2);
    pub const NOT_SUPPORTED: Self = Self(3);
    pub const NO_PERMISSION: Self = Self(4);
    pub const NOT_FOUND: Self = Self(6);
    pub const INSUFFICIENT_SIZE: Self = Self(7);
    pub const DRIVER_NOT_LOADED: Self = Self(9);
    pub const TIMEOUT: Self = Self(10);
    pub const LIBRARY_NOT_FOUND: Self = Self(12);
    pub const GPU_IS_LOST: Self = Self(15);
    pub const RESET_REQUIRED: Self = Self(16);
    pub const OPERATING_SYSTEM: Self = Self(17);
    pub const LIB_RM_VERSION_MISMATCH: Self = Self(18);
    pub const IN_USE: Self = Self(19);
    pub const INSUFFICIENT_RESOURCES: Self = Self(23);
    pub const UNKNOWN: Self = Self(999);

    pub(crate) fn unless(self, condition: bool) -> Answer {
        if condition { Ok(()) } else { Err(self) }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "NVML error {}", self.0)
    }
}

impl std::error::Error for Code {}

impl From<io::Error> for Code {
    /// The code cannot carry the cause, so that goes to stderr.
    fn from(error: io::Error) -> Self {
        eprintln!("nvml-sim: cannot use the machine's state: {error}");
        Self::OPERATING_SYSTEM
    }
}
