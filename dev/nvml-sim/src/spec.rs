//! What a machine is made of.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::hardware::{Gpu, uuid};
use crate::layout::Layout;
use crate::models::Model;
use crate::state::MAX_GPUS;

/// The hardware and driver of one node. GPUs get their indexes in the order in which they are added.
#[derive(Clone, Debug)]
pub struct Spec {
    pub(crate) driver_version: String,
    pub(crate) library_dir: PathBuf,
    pub(crate) program_dir: PathBuf,
    pub(crate) layout: Option<Layout>,
    gpus: Vec<(&'static Model, bool)>,
    other_profile_ids: Vec<usize>,
    repeats_mig_uuids: bool,
    reset_forbidden: bool,
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            driver_version: "580.65.06".into(),
            library_dir: "usr/lib64".into(),
            program_dir: "usr/bin".into(),
            layout: None,
            gpus: Vec::new(),
            other_profile_ids: Vec::new(),
            repeats_mig_uuids: false,
            reset_forbidden: false,
        }
    }
}

impl Spec {
    /// No GPUs yet, and a driver that knows every model.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds GPUs with MIG off.
    pub fn gpus(mut self, count: usize, model: &'static Model) -> Self {
        self.gpus.extend(std::iter::repeat_n((model, false), count));
        self
    }

    /// Adds empty GPUs in MIG mode.
    pub fn mig_gpus(mut self, count: usize, model: &'static Model) -> Self {
        self.gpus.extend(std::iter::repeat_n((model, true), count));
        self
    }

    /// A version from 470 on, such as `535.104.05`.
    pub fn driver(self, version: &str) -> Self {
        Self { driver_version: version.into(), ..self }
    }

    /// Where the libraries and the programs lie, relative to the driver root.
    pub fn folders(self, libraries: &str, programs: &str) -> Self {
        let relative = |path: &str| path.trim_start_matches('/').into();
        Self { library_dir: relative(libraries), program_dir: relative(programs), ..self }
    }

    /// The driver's files lie as in a real installation.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout: Some(layout), ..self.folders(&layout.library_dir(), "usr/bin") }
    }

    /// An instance made again in the same place gets the same MIG UUID. Otherwise none ever repeats.
    pub fn repeat_mig_uuids(self) -> Self {
        Self { repeats_mig_uuids: true, ..self }
    }

    /// The GPUs are passed through to a VM that may not reset them.
    pub fn forbid_resets(self) -> Self {
        Self { reset_forbidden: true, ..self }
    }

    /// This GPU numbers its profiles differently from others of its model.
    pub fn other_profile_ids(mut self, gpu: usize) -> Self {
        self.other_profile_ids.push(gpu);
        self
    }

    /// Each GPU's model, and whether it is in MIG mode.
    pub fn boards(&self) -> &[(&'static Model, bool)] {
        &self.gpus
    }

    /// The UUIDs depend on `root`, so that they differ between a cluster's nodes.
    pub(crate) fn build_gpus(&self, root: &Path) -> Result<Vec<Gpu>> {
        let count = self.gpus.len();
        ensure!(count <= MAX_GPUS, "a machine has at most {MAX_GPUS} GPUs, not {count}");
        let build = |(index, &(model, mig)): (usize, &(&Model, bool))| {
            ensure!(
                !mig || !model.profiles.is_empty(),
                "the {} has no MIG mode",
                model.product_name
            );
            Ok(Gpu {
                index,
                // Never the index, so that a mix-up shows.
                minor: ((index + 1) % count.max(2)) as u32,
                uuid: uuid("GPU", (root, index)),
                mig_enabled: mig,
                mig_pending: mig,
                model: model.key.into(),
                numa_node: (2 * index / count) as u32,
                profile_id_shift: self.other_profile_ids.contains(&index).into(),
                repeats_mig_uuids: self.repeats_mig_uuids,
                reset_forbidden: self.reset_forbidden,
                ..Gpu::default()
            })
        };
        self.gpus.iter().enumerate().map(build).collect()
    }
}
