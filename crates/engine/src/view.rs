//! All that a decision may read.

use std::time::Duration;

use gpu_dra_planner::Planner;

use crate::cache::Cache;
use crate::queue::Queue;
use crate::settings::Settings;
use crate::snapshot::Snapshot;

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub settings: &'a Settings,
    pub now: Duration,
    pub cache: &'a Cache,
    pub snapshot: &'a Snapshot,
    pub queue: &'a Queue,
    pub planner: &'a Planner,
}
