//! What an operator can choose.

use std::time::Duration;

pub use gpu_dra_model::Mode;

#[derive(Clone, Debug)]
pub struct Settings {
    pub mode: Mode,
    /// The engine is only asked, so what is set aside is what the leader shows.
    pub is_observer: bool,
    pub placement: Strategy,
    /// How long a pod waits before slices are set aside for it.
    pub starvation_after: Duration,
    /// How long the scheduler has to bind a pod to the node that we picked.
    pub bind_timeout: Duration,
    /// How long a GPU keeps a MIG mode that it was switched to on demand.
    pub mode_dwell: Duration,
    /// The date and time at offset zero of the engine's clock, for conditions alone.
    pub started: jiff::Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Strategy {
    /// Fill GPUs, so that large slices and whole GPUs stay free.
    Pack,
    /// Use the emptiest GPUs first.
    Spread,
    /// Take the node that the scheduler selects, and pack its GPUs.
    Scheduler,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Controller,
            is_observer: false,
            placement: Strategy::Pack,
            starvation_after: Duration::from_secs(60),
            bind_timeout: Duration::from_secs(30),
            mode_dwell: Duration::from_secs(60),
            started: jiff::Timestamp::UNIX_EPOCH,
        }
    }
}
