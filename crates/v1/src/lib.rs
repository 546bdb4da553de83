//! GPUs as the devices of `resource.k8s.io/v1`, and that API's claims as allocations.
//!
//! Everything here follows from a node's status, so the agent, the controller and the plugin agree
//! on what a device's name means. Nothing does I/O.

mod abilities;
mod admin;
mod allocation;
mod catalog;
mod config;
mod granted;
mod health;
mod mode;
pub mod names;
mod offer;
mod pool;
pub mod protobuf;
mod report;
mod taint_rule;

pub use abilities::{Abilities, Counters};
pub use admin::watches_every_gpu;
pub use allocation::{Picked, allocation_result, on_node};
pub use catalog::{Catalog, Entry};
pub use config::{Config, ConfigError, ParametersReference};
pub use granted::{Granted, Refusal};
pub use health::{Health, Healths, healths};
pub use mode::{has_complete_ledger, mode_of};
pub use offer::Offer;
pub use pool::{SliceWrite, emptied_former_pool, slices, writes};
pub use report::DeviceReport;
pub use taint_rule::{TaintRule, TaintRuleSpec};
