//! The selector language: which GPUs a claim accepts.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use crate::quantity::{Version, format_bytes};
use crate::{Gpu, GpuFacts, Map};

/// A test on a GPU's facts. Empty lists match nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Selector {
    All(Vec<Selector>),
    Any(Vec<Selector>),
    Index(i64),
    /// Case-sensitive.
    Uuid(String),
    /// The UUIDs of the GPUs that some other test has picked.
    Among(Arc<BTreeSet<String>>),
    MigEnabled(bool),
    /// Matches anywhere in the name and in any case; `*` is the only wildcard.
    ProductName(String),
    /// Matches as `ProductName` does.
    Brand(String),
    /// Matches as `ProductName` does.
    Architecture(String),
    /// Total bytes.
    Memory(Comparison, u64),
    CudaComputeCapability(Comparison, String),
    DriverVersion(Comparison, String),
    CudaDriverVersion(Comparison, String),
}

/// The GPU's value stands on the left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Comparison {
    Equals,
    LessThan,
    LessThanOrEqualTo,
    GreaterThan,
    GreaterThanOrEqualTo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verdict {
    Rejected,
    Matched,
    /// Matched by way of a `migEnabled` term, so the GPU's mode is what the user asked for.
    MatchedWithMode,
}

impl Selector {
    /// Whether the facts pass the test. A whole GPU in MIG mode must also pass by way of a `migEnabled` term.
    pub fn matches(&self, facts: &GpuFacts) -> bool {
        self.judge(facts) != Verdict::Rejected
    }

    fn judge(&self, facts: &GpuFacts) -> Verdict {
        let matched = match self {
            Self::All(terms) => {
                let strongest = terms.iter().try_fold(Verdict::Rejected, |so_far, term| match term
                    .judge(facts)
                {
                    Verdict::Rejected => None,
                    verdict => Some(verdict.max(so_far)),
                });
                return strongest.unwrap_or(Verdict::Rejected);
            }
            Self::Any(terms) => {
                return terms
                    .iter()
                    .map(|term| term.judge(facts))
                    .max()
                    .unwrap_or(Verdict::Rejected);
            }
            Self::MigEnabled(enabled) if *enabled == facts.mig_enabled => {
                return Verdict::MatchedWithMode;
            }
            Self::MigEnabled(_) => false,
            Self::Index(index) => *index == i64::from(facts.index),
            Self::Uuid(uuid) => *uuid == facts.uuid,
            Self::Among(uuids) => uuids.contains(&facts.uuid),
            Self::ProductName(pattern) => contains_pattern(&facts.product_name, pattern),
            Self::Brand(pattern) => contains_pattern(&facts.brand, pattern),
            Self::Architecture(pattern) => contains_pattern(&facts.architecture, pattern),
            Self::Memory(comparison, bytes) => comparison.holds(facts.memory_bytes.cmp(bytes)),
            Self::CudaComputeCapability(comparison, version) => {
                comparison.holds_for_versions(&facts.cuda_compute_capability, version)
            }
            Self::DriverVersion(comparison, version) => {
                comparison.holds_for_versions(&facts.driver_version, version)
            }
            Self::CudaDriverVersion(comparison, version) => {
                comparison.holds_for_versions(&facts.cuda_driver_version, version)
            }
        };
        if matched { Verdict::Matched } else { Verdict::Rejected }
    }

    /// Every term, this one included, with the number of lists around it.
    pub(crate) fn terms(&self) -> impl Iterator<Item = (&Selector, usize)> {
        let mut stack = vec![(self, 0)];
        std::iter::from_fn(move || {
            let (term, depth) = stack.pop()?;
            if let Self::All(inner) | Self::Any(inner) = term {
                stack.extend(inner.iter().rev().map(|term| (term, depth + 1)));
            }
            Some((term, depth))
        })
    }

    pub(crate) fn text(&self) -> Option<&str> {
        match self {
            Self::Uuid(text)
            | Self::ProductName(text)
            | Self::Brand(text)
            | Self::Architecture(text)
            | Self::CudaComputeCapability(_, text)
            | Self::DriverVersion(_, text)
            | Self::CudaDriverVersion(_, text) => Some(text),
            Self::All(_)
            | Self::Any(_)
            | Self::Among(_)
            | Self::Index(_)
            | Self::MigEnabled(_)
            | Self::Memory(..) => None,
        }
    }
}

/// In the field names of the claim API.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |terms: &[Selector]| {
            terms.iter().map(Selector::to_string).collect::<Vec<_>>().join(", ")
        };
        match self {
            Self::All(terms) => write!(f, "andExpression [{}]", list(terms)),
            Self::Any(terms) => write!(f, "orExpression [{}]", list(terms)),
            Self::Index(index) => write!(f, "index {index}"),
            Self::Uuid(uuid) => write!(f, "uuid {uuid:?}"),
            Self::Among(uuids) => write!(f, "uuid in {uuids:?}"),
            Self::MigEnabled(enabled) => write!(f, "migEnabled {enabled}"),
            Self::ProductName(pattern) => write!(f, "productName {pattern:?}"),
            Self::Brand(pattern) => write!(f, "brand {pattern:?}"),
            Self::Architecture(pattern) => write!(f, "architecture {pattern:?}"),
            Self::Memory(comparison, bytes) => {
                write!(f, "memory {comparison:?} {}", format_bytes(*bytes))
            }
            Self::CudaComputeCapability(comparison, text) => {
                write!(f, "cudaComputeCapability {comparison:?} {text:?}")
            }
            Self::DriverVersion(comparison, text) => {
                write!(f, "driverVersion {comparison:?} {text:?}")
            }
            Self::CudaDriverVersion(comparison, text) => {
                write!(f, "cudaDriverVersion {comparison:?} {text:?}")
            }
        }
    }
}

impl Comparison {
    fn holds(self, ordering: Ordering) -> bool {
        match self {
            Self::Equals => ordering.is_eq(),
            Self::LessThan => ordering.is_lt(),
            Self::LessThanOrEqualTo => ordering.is_le(),
            Self::GreaterThan => ordering.is_gt(),
            Self::GreaterThanOrEqualTo => ordering.is_ge(),
        }
    }

    /// What is no version compares with nothing.
    fn holds_for_versions(self, left: &str, right: &str) -> bool {
        Version::parse(left)
            .zip(Version::parse(right))
            .is_some_and(|(left, right)| self.holds(left.cmp(&right)))
    }
}

fn contains_pattern(text: &str, pattern: &str) -> bool {
    let (text, pattern) = (text.to_lowercase(), pattern.to_lowercase());
    pattern
        .split('*')
        .try_fold(text.as_str(), |rest, piece| Some(rest.split_once(piece)?.1))
        .is_some()
}

/// A selector that remembers its verdict on each model, since a cluster has many GPUs and few models.
pub(crate) struct Matcher {
    pub selector: Selector,
    /// Absent if the selector tells GPUs of one model apart.
    by_model: Option<Map<u64, Verdict>>,
}

impl Matcher {
    pub fn new(selector: Selector) -> Self {
        let singles_out = selector.terms().any(|(term, _)| {
            matches!(term, Selector::Index(_) | Selector::Uuid(_) | Selector::Among(_))
        });
        Self { selector, by_model: (!singles_out).then(Map::default) }
    }

    pub fn singles_out(&self) -> bool {
        self.by_model.is_none()
    }

    pub fn judge(&mut self, gpu: &Gpu) -> Verdict {
        match &mut self.by_model {
            Some(verdicts) => {
                *verdicts.entry(gpu.model).or_insert_with(|| self.selector.judge(gpu.facts()))
            }
            None => self.selector.judge(gpu.facts()),
        }
    }
}
