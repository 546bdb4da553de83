//! The adapters: API objects in, and the engine's writes out as calls.
//!
//! `classic` is for `resource.k8s.io/v1alpha2`, and `v1` for `resource.k8s.io/v1`. Neither decides
//! anything. Only [`watch`] does I/O.

mod allocator;
mod calls;
mod classic;
mod parameters;
mod protocol;
mod refusals;
mod v1;
pub mod watch;

pub use allocator::{Advisor, Allocator};
pub use protocol::{Call, Change, Kind, Object, Reply, Verb};
