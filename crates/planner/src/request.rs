//! What a pod asks for.

use crate::{Selector, SliceSize};

/// One claim of a pod.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    /// What messages call this claim.
    pub name: String,
    pub want: Want,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Want {
    /// Whole GPUs. One in MIG mode qualifies only through a `migEnabled` term of the selector.
    Gpus { count: u32, selector: Option<Selector> },
    /// One MIG instance, on a GPU that the selector matches.
    Slice { size: SliceSize, selector: Option<Selector>, parent: Option<Parent> },
}

/// The whole-GPU claim that a slice is cut from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Parent {
    /// The request at this index, which is placed together with the slice.
    Request(usize),
    /// The owner that was given to [`Gpu::dedicate`](crate::Gpu::dedicate).
    Allocated(String),
}
