//! GPUs as the devices of `resource.k8s.io/v1`, and that API's claims as allocations.
//!
//! Everything here follows from a node's status, so the agent, the controller and the plugin agree
//! on what a device's name means. Nothing does I/O.

mod abilities;
mod admin;
mod catalog;
mod config;
mod granted;
mod health;
pub mod names;
mod offer;
mod pool;
pub mod protobuf;
mod report;
mod taint_rule;

pub use abilities::{Abilities, Counters};
pub use admin::{Watched, watches_every_gpu};
pub use catalog::{Catalog, Entry};
pub use config::{Config, ConfigError};
pub use granted::{Granted, Refusal};
pub use health::{Health, Healths, healths};
pub use offer::Offer;
pub use pool::{SliceWrite, emptied_former_pool, slices, writes};
pub use report::DeviceReport;
pub use taint_rule::{TaintRule, TaintRuleSpec};
