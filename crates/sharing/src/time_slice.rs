//! How long a process runs on a GPU before the next has its turn.

use gpu_dra_crds::TimeSlice;

use crate::{Error, Host, Programs, Result};

/// nvidia-smi's exit code for "not available on this device".
const NOT_SUPPORTED: i32 = 3;
/// Each with its name and its number in nvidia-smi.
const SLICES: [(TimeSlice, &str, &str); 4] = [
    (TimeSlice::Default, "Default", "0"),
    (TimeSlice::Short, "Short", "1"),
    (TimeSlice::Medium, "Medium", "2"),
    (TimeSlice::Long, "Long", "3"),
];

impl Host {
    /// That of the GPU with this index, if nvidia-smi lists one.
    pub fn time_slice(&self, index: u32, programs: &Programs) -> Result<Option<TimeSlice>> {
        let table = self.run_driver("nvidia-smi", &["compute-policy", "-l"], programs)?.text;
        let row = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["|", gpu, "Timeslice", name, ..] if gpu.parse() == Ok(index) => {
                SLICES.iter().find(|it| it.1 == name).map(|it| it.0)
            }
            _ => None,
        };
        Ok(table.lines().find_map(row))
    }

    /// Puts the default back. On a GPU that cannot have another, there is nothing to do.
    pub fn reset_time_slice(&self, gpu_uuid: &str, programs: &Programs) -> Result {
        match self.set_time_slice(gpu_uuid, TimeSlice::Default, programs) {
            Err(error) if error.unsupported => Ok(()),
            outcome => outcome,
        }
    }

    pub fn set_time_slice(&self, gpu: &str, slice: TimeSlice, programs: &Programs) -> Result {
        let number = SLICES.iter().find(|it| it.0 == slice).map_or("0", |it| it.2);
        let arguments = ["compute-policy", "-i", gpu, "--set-timeslice", number];
        let output = self.run_driver("nvidia-smi", &arguments, programs)?;
        match output.status.code() {
            Some(0) => Ok(()),
            Some(NOT_SUPPORTED) => Err(Error::unsupported(format!(
                "{gpu} does not support the time slice {slice:?}; remove timeSlicingConfig, or select \
                 a newer GPU"
            ))),
            _ => Err(Error::failed(format!(
                "nvidia-smi could not set the time slice of {gpu}: {output}"
            ))),
        }
    }
}
