//! How a scenario is declared.

use std::sync::Arc;

use anyhow::Result;
use dev_cluster::Gates;
use futures::future::LocalBoxFuture;

use crate::{Version, World};

/// The cluster that a scenario needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The control plane alone. The scenario runs on Kubernetes 1.29 and again on 1.30.
    ControlPlane,
    /// The control plane of Kubernetes 1.30 alone.
    ControlPlane130,
    /// Kubernetes 1.30 with the nodes `n1` and `n2`, each with a kubelet.
    Kubelets,
    /// The control plane of Kubernetes 1.34 as it comes, in controller mode.
    StockControlPlane,
    /// The same with the nodes `n1` and `n2`, each with a kubelet.
    StockKubelets,
    /// The control plane of Kubernetes 1.34 in scheduler mode, with partitionable devices, extended
    /// resources and device taints.
    V1ControlPlane,
    /// The same with the nodes `n1` and `n2`, each with a kubelet.
    V1Kubelets,
    /// The control plane of Kubernetes 1.34 in scheduler mode, without those features.
    V1DefaultGates,
    /// The control plane of Kubernetes 1.34 with those features and consumable capacity.
    V1Capacity,
    /// The control plane of Kubernetes 1.33, which serves neither API.
    NoDra,
}

/// What tells one cluster from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    pub kubelets: u8,
    pub version: Version,
    pub gates: Gates,
    /// Whether a cluster that serves `resource.k8s.io/v1` is in scheduler mode.
    pub scheduler_allocates: bool,
}

impl Shape {
    pub fn stock(kubelets: u8) -> Self {
        Self { kubelets, version: Version::V1_34, gates: Gates::Stock, scheduler_allocates: false }
    }

    pub fn with_features(kubelets: u8, version: Version) -> Self {
        Self {
            kubelets,
            version,
            gates: Gates::Optional,
            scheduler_allocates: version.has_v1_dra(),
        }
    }
}

impl Stage {
    pub(crate) fn shapes(self) -> Vec<Shape> {
        let shape = Shape::with_features;
        match self {
            Self::ControlPlane => vec![shape(0, Version::V1_30), shape(0, Version::V1_29)],
            Self::ControlPlane130 => vec![shape(0, Version::V1_30)],
            Self::Kubelets => vec![shape(2, Version::V1_30)],
            Self::StockControlPlane => vec![Shape::stock(0)],
            Self::StockKubelets => vec![Shape::stock(2)],
            Self::V1ControlPlane => vec![shape(0, Version::V1_34)],
            Self::V1Kubelets => vec![shape(2, Version::V1_34)],
            Self::V1DefaultGates => vec![Shape { gates: Gates::Stock, ..shape(0, Version::V1_34) }],
            Self::V1Capacity => {
                vec![Shape { gates: Gates::WithCapacity, ..shape(0, Version::V1_34) }]
            }
            Self::NoDra => vec![shape(0, Version::V1_33)],
        }
    }
}

#[derive(Clone)]
pub struct Scenario {
    pub(crate) name: String,
    pub(crate) stage: Stage,
    pub(crate) body: Arc<dyn Fn(World) -> LocalBoxFuture<'static, Result<()>> + Send + Sync>,
}

impl Scenario {
    /// For scenarios made in a loop; [`scenarios!`](crate::scenarios) names the others after their
    /// functions.
    pub fn new(
        name: &str,
        stage: Stage,
        body: impl AsyncFn(&World) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let body = Arc::new(body);
        let run = move |world: World| -> LocalBoxFuture<'static, _> {
            let body = body.clone();
            Box::pin(async move { body(&world).await })
        };
        Self { name: name.to_owned(), stage, body: Arc::new(run) }
    }

    /// Puts the name of a subtopic before its own.
    pub fn under(self, subtopic: &str) -> Self {
        Self { name: format!("{subtopic}::{}", self.name), ..self }
    }
}

/// Lists functions `async fn(&World) -> Result<()>` by the [`Stage`] they need:
/// `scenarios![ControlPlane: first, second; Kubelets: third]`.
#[macro_export]
macro_rules! scenarios {
    ($($stage:ident: $($function:ident),+ $(,)?);+ $(;)?) => {
        vec![$($($crate::Scenario::new(stringify!($function), $crate::Stage::$stage, $function)),+),+]
    };
}
