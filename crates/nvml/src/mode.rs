//! A GPU's two modes: whether MIG is on, and how many processes may use it.

use nvml_wrapper_sys::bindings as sys;

use crate::error::{Absent, Error, ErrorKind, Result};
use crate::{Gpu, GpuInfo};

/// Whether MIG is on. The two differ while a change waits for a reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MigMode {
    pub current: bool,
    pub pending: bool,
}

/// What came of a request to change MIG mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ModeChange {
    /// As read back afterwards.
    pub mode: MigMode,
    /// Why the GPU is not in the mode that was asked for. `None` if it is.
    pub obstacle: Option<ErrorKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ComputeMode {
    /// Any number of processes, in turns.
    Default,
    /// One process, which under MPS is the server.
    ExclusiveProcess,
    Prohibited,
}

impl ComputeMode {
    pub fn of(is_exclusive: bool) -> Self {
        if is_exclusive { Self::ExclusiveProcess } else { Self::Default }
    }
}

impl GpuInfo {
    /// Whether a change of MIG mode, if it has one, needs no reset: true from Hopper on.
    pub fn switches_without_reset(&self) -> bool {
        let major = self.cuda_compute_capability.split('.').next().and_then(|it| it.parse().ok());
        major >= Some(9_u32) && !self.vgpu_guest
    }
}

impl From<(u32, u32)> for MigMode {
    fn from((current, pending): (u32, u32)) -> Self {
        Self { current: current != 0, pending: pending != 0 }
    }
}

impl Gpu {
    /// `None` for a GPU without MIG.
    pub fn mig_mode(&self) -> Result<Option<MigMode>> {
        Ok(self.library.mig_mode(self.device).if_supported()?.map(MigMode::from))
    }

    /// Asks for MIG on or off. On Ampere this resets the GPU, so drop its [`Events`](crate::Events)
    /// first, and open it again afterwards.
    pub fn set_mig_mode(&self, enabled: bool) -> Result<ModeChange> {
        let activation = self.library.set_mig_mode(self.device, enabled.into())?;
        // Both answers can be success while the mode stays as it was.
        let mode = MigMode::from(self.library.mig_mode(self.library.device(self.info().index)?)?);
        let obstacle = Error::check("nvmlDeviceSetMigMode", activation)
            .map_or_else(|error| error.kind, |()| ErrorKind::ResetRequired);
        Ok(ModeChange { mode, obstacle: (mode.current != enabled).then_some(obstacle) })
    }

    pub fn compute_mode(&self) -> Result<ComputeMode> {
        Ok(match self.library.compute_mode(self.device)? {
            sys::nvmlComputeMode_enum_NVML_COMPUTEMODE_DEFAULT => ComputeMode::Default,
            sys::nvmlComputeMode_enum_NVML_COMPUTEMODE_PROHIBITED => ComputeMode::Prohibited,
            _ => ComputeMode::ExclusiveProcess,
        })
    }

    /// Lasts until the next reset. A GPU that is in this mode already is left alone.
    pub fn set_compute_mode(&self, mode: ComputeMode) -> Result<()> {
        if self.compute_mode().if_supported().map(|it| it.unwrap_or(ComputeMode::Default))
            == Ok(mode)
        {
            return Ok(());
        }
        let raw = match mode {
            ComputeMode::Default => sys::nvmlComputeMode_enum_NVML_COMPUTEMODE_DEFAULT,
            ComputeMode::ExclusiveProcess => {
                sys::nvmlComputeMode_enum_NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
            }
            ComputeMode::Prohibited => sys::nvmlComputeMode_enum_NVML_COMPUTEMODE_PROHIBITED,
        };
        self.library.set_compute_mode(self.device, raw)
    }
}
