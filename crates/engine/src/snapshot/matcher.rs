//! Which devices of a node pass a selector. An adapter knows how devices look to selectors.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gpu_dra_crds::Placement;
use gpu_dra_model::{DeviceSelector, Taint};

/// How much work may go into one workload, in steps of about a microsecond.
pub const EFFORT: u64 = 4_000_000;

pub trait DeviceMatcher: Send + Sync {
    /// What has to be worked out is paid for from `effort`.
    fn matches(
        &self,
        selector: &DeviceSelector,
        node: &str,
        effort: &Cell<u64>,
    ) -> Result<Arc<Matches>, SelectorError>;
    /// Whether these expressions stand for this driver's devices, and not for any driver's.
    fn selects_ours(&self, expressions: &[String], effort: &Cell<u64>) -> bool;
    /// Whether any rule may put a taint on a device.
    fn has_taints(&self) -> bool;
    fn reads(&self, expression: &str, effort: &Cell<u64>) -> Reads;
    /// Drops what it has remembered and has not been asked for since the last call.
    fn forget_unused(&self);
}

/// What a selector lets through on one node, in either MIG mode.
#[derive(Default)]
pub struct Matches {
    /// In the order of their kinds.
    pub passed: Vec<Match>,
    /// The kinds that some GPU has, and that do not pass there.
    pub rejected: BTreeSet<DeviceKind>,
}

/// Sorts as the agents publish devices: plain profiles first, and small before large.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceKind {
    Slice { has_suffix: bool, memory_slices: u32, profile: String },
    Whole,
}

/// One GPU as one kind of device.
pub struct Match {
    pub uuid: String,
    pub kind: DeviceKind,
    /// Whether the GPU is healthy, and in the MIG mode for this kind.
    pub is_published: bool,
    /// How many devices that is.
    pub positions: usize,
    /// One for each of the selector's attributes.
    pub values: Vec<Option<String>>,
    pub taints: Vec<DeviceTaint>,
}

pub struct DeviceTaint {
    /// `None` on a whole GPU.
    pub position: Option<Placement>,
    pub taint: Taint,
    /// The name of the rule that puts it there.
    pub rule: String,
}

/// What can be told of an expression without running it.
#[derive(Clone, Default)]
pub struct Reads {
    /// Among these are all attributes and capacities that it reads. `None` if it may read any.
    pub names: Option<BTreeSet<String>>,
    /// The domains of attributes and capacities that it looks into.
    pub domains: BTreeSet<String>,
    /// By name: the text that an attribute must equal for the whole to be true.
    pub required: BTreeMap<String, String>,
}

pub struct SelectorError {
    pub expression: String,
    pub fault: SelectorFault,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SelectorFault {
    /// It reads this attribute or capacity, and the device has none.
    Lacks(String),
    TooCostly,
    /// Why we cannot tell. The scheduler may be able to.
    Unsupported(String),
}
