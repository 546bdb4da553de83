//! Requests that pick devices by selectors.

use std::collections::BTreeMap;

use crate::reason::{Cause, Reason};
use crate::taint::Toleration;

/// The API's limit on the devices of one claim.
pub const MOST_DEVICES: i64 = 32;

#[derive(Clone, Debug, Default)]
pub struct DeviceClaim {
    pub requests: Vec<DeviceRequest>,
    pub constraints: Vec<AttributeConstraint>,
    /// What the agent will refuse in its configuration.
    pub config_error: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeviceRequest {
    pub name: String,
    pub access: DeviceAccess,
    /// The first that can be had will do.
    pub alternatives: Vec<Alternative>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum DeviceAccess {
    #[default]
    Exclusive,
    /// Admin access, which takes nothing.
    Admin,
    /// Admin access to whatever the node has.
    AdminToAll,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Alternative {
    /// As an allocation writes it: `request`, or `request/alternative`.
    pub name: String,
    pub class: String,
    pub selector: DeviceSelector,
    /// `None` for all that match on the node.
    pub count: Option<i64>,
    /// An `allocationMode` that we do not know.
    pub unknown_mode: Option<String>,
    pub tolerations: Vec<Toleration>,
    /// The indexes of the constraints that apply, one for each of the selector's attributes.
    pub constraints: Vec<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceSelector {
    /// In CEL. Each sees only the devices that those before it let through.
    pub expressions: Vec<String>,
    /// The least that a device must have of each capacity.
    pub capacity: BTreeMap<String, String>,
    /// The attributes whose values are wanted of each match.
    pub attributes: Vec<String>,
}

/// The devices must all have the same value of this attribute, or all different ones.
#[derive(Clone, Debug, PartialEq)]
pub struct AttributeConstraint {
    pub attribute: String,
    pub is_distinct: bool,
}

impl DeviceClaim {
    /// How many devices it can take, whichever alternatives it gets.
    pub fn most_devices(&self) -> u64 {
        let count = |it: &Alternative| it.count.unwrap_or(MOST_DEVICES).clamp(0, MOST_DEVICES);
        let taking = self.requests.iter().filter(|it| it.access == DeviceAccess::Exclusive);
        taking.filter_map(|it| it.alternatives.iter().map(count).max()).sum::<i64>().unsigned_abs()
    }
}

impl Alternative {
    pub fn check_count(&self) -> Result<(), Cause> {
        if let Some(mode) = &self.unknown_mode {
            return Err(Cause::invalid(format!(
                "allocationMode is {mode:?}; use ExactCount or All"
            )));
        }
        match self.count {
            None | Some(1..=MOST_DEVICES) => Ok(()),
            Some(count @ ..1) => {
                Err(Cause::invalid(format!("count is {count}; make it 1 or more, or leave it out")))
            }
            Some(count) => Err(Cause::new(
                Reason::LimitExceeded,
                format!(
                    "it asks for {count} devices, and Kubernetes gives a claim at most {MOST_DEVICES}; ask for fewer"
                ),
            )),
        }
    }
}
