//! What passes between a front door and the API server.

use std::time::Duration;

use gpu_dra_crds::classic::{PodSchedulingContext, ResourceClaim, ResourceClass};
use gpu_dra_crds::{
    ClaimInfo, ComputeInstanceClaimParameters, DeviceClassParameters, GpuClaimParameters,
    MigDeviceClaimParameters, NodeAllocationState,
};
use k8s_openapi::api::resource::v1;
use kube::api::ObjectMeta;
use serde_json::Value;

use crate::picture::Survey;
use crate::{Key, Node, Notice, Pod};

/// A state machine that takes the decisions for one DRA API. Times are offsets on any monotonic clock.
pub(crate) trait Door {
    fn observe(&mut self, change: Change, now: Duration);
    fn decide(&mut self, now: Duration) -> Vec<Call>;
    fn completed(&mut self, target: &Target, reply: Reply, now: Duration);
    fn next_deadline(&self) -> Option<Duration>;
    fn is_synced(&self) -> bool;
    fn survey(&self) -> Survey;
    /// For each claim allocated since the last call: how long it took from its booking.
    fn take_latencies(&mut self) -> Vec<Duration>;
}

macro_rules! kinds {
    ($($kind:ident($type:ty),)*) => {
        /// The kinds of object that are watched. On v1, `Claim` and `Class` are that API's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Kind {
            $($kind,)*
        }

        impl Kind {
            pub const ALL: [Self; [$(Self::$kind),*].len()] = [$(Self::$kind),*];
        }

        #[derive(Clone, Debug)]
        pub enum Object {
            $($kind(Box<$type>),)*
            V1Claim(Box<v1::ResourceClaim>),
            DeviceClass(Box<v1::DeviceClass>),
            /// An object that could not be read, and why.
            Malformed(Kind, Box<ObjectMeta>, String),
        }

        impl Object {
            pub fn kind(&self) -> Kind {
                match self {
                    $(Self::$kind(_) => Kind::$kind,)*
                    Self::V1Claim(_) => Kind::Claim,
                    Self::DeviceClass(_) => Kind::Class,
                    Self::Malformed(kind, ..) => *kind,
                }
            }

            pub fn metadata(&self) -> &ObjectMeta {
                match self {
                    $(Self::$kind(object) => &object.metadata,)*
                    Self::V1Claim(object) => &object.metadata,
                    Self::DeviceClass(object) => &object.metadata,
                    Self::Malformed(_, metadata, _) => metadata,
                }
            }
        }

        $(impl From<$type> for Object {
            fn from(object: $type) -> Self {
                Self::$kind(Box::new(object))
            }
        })*
    };
}

kinds! {
    Claim(ResourceClaim),
    Class(ResourceClass),
    ClassParameters(DeviceClassParameters),
    ComputeParameters(ComputeInstanceClaimParameters),
    Context(PodSchedulingContext),
    GpuParameters(GpuClaimParameters),
    MigParameters(MigDeviceClaimParameters),
    Node(Node),
    NodeState(NodeAllocationState),
    Pod(Pod),
}

impl From<v1::ResourceClaim> for Object {
    fn from(claim: v1::ResourceClaim) -> Self {
        Self::V1Claim(Box::new(claim))
    }
}

impl From<v1::DeviceClass> for Object {
    fn from(class: v1::DeviceClass) -> Self {
        Self::DeviceClass(Box::new(class))
    }
}

impl Object {
    /// A NodeAllocationState goes by its node's name, since all lie in one namespace.
    pub(crate) fn identity(&self) -> Key {
        let key = Key::of(self.metadata());
        if self.kind() == Kind::NodeState { Key::new("", &key.name) } else { key }
    }
}

/// What a watch delivers.
#[derive(Clone, Debug)]
pub enum Change {
    /// All objects of a kind, when its watch starts or starts over.
    Listed(Kind, Vec<Object>),
    Applied(Object),
    Deleted(Object),
}

/// A request to the API server. A target has at most one in flight.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub target: Target,
    pub verb: Verb,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Claim(ClaimInfo),
    V1Claim(ClaimInfo),
    Context(Key),
    DeviceClass(String),
    NodeState(String),
    Parameters(Kind, Key),
    Pod(Key),
    Event(Involved),
}

/// The pod or claim that an Event is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Involved {
    pub kind: Kind,
    pub key: Key,
    pub uid: String,
}

/// Patches are JSON merge patches. One that must not land late names the `resourceVersion` that it
/// was planned on.
#[derive(Clone, Debug, PartialEq)]
pub enum Verb {
    Get,
    Patch(Value),
    PatchStatus(Value),
    Create(Value),
    /// With these DeleteOptions.
    Delete(Value),
    Warn(Notice),
}

#[derive(Clone, Debug)]
pub enum Reply {
    /// The object as it is after the call.
    Object(Object),
    /// The Event was created, or the object deleted.
    Done,
    /// The API server says that this very object does not exist.
    NotFound,
    Conflict,
    /// The call was not carried out, and sending it again will not help soon.
    Refused(String),
    /// The call may or may not have been carried out.
    Failed {
        retry_after: Option<Duration>,
    },
}
