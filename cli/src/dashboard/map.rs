//! A node's GPUs as rows of cells, ready to be searched and drawn.

use gpu_dra_crds::{ClaimInfo, InstanceState};

use super::search::Keywords;
use crate::status::report::{Gpu, Slice, State};
use crate::status::text::{MAX_CELLS, RESERVED, holder, name, title};

pub struct Row {
    pub gpu: Gpu,
    pub cells: Vec<Cell>,
    pub keywords: Keywords,
}

/// An instance, an empty memory slice, or all of a GPU that is not in MIG mode.
pub struct Cell {
    pub look: Look,
    /// In memory slices.
    pub width: u32,
    /// The instance's profile, if it is one.
    pub profile: String,
    /// Who has it, and in what state.
    pub holder: String,
    pub namespace: Option<String>,
    pub keywords: Keywords,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Look {
    Free,
    /// Empty, and reserved or on a GPU that takes no claims.
    Closed,
    Claimed,
    /// Not made yet, or being released.
    Changing,
    /// Not made by gpu-dra, and unclaimed.
    Foreign,
}

impl From<Gpu> for Row {
    fn from(gpu: Gpu) -> Self {
        let keywords = Keywords::of([&*title(&gpu), &gpu.uuid]);
        Self { cells: cells(&gpu), keywords, gpu }
    }
}

fn cells(gpu: &Gpu) -> Vec<Cell> {
    let end = gpu.memory_slices.min(MAX_CELLS);
    if end == 0 {
        return vec![Cell::empty(gpu, "whole GPU")];
    }
    let (mut cells, mut at) = (Vec::new(), 0);
    for slice in gpu.slices.iter().take(MAX_CELLS as usize) {
        let start = slice.placement.start.min(end);
        cells.extend((at..start).map(|at| Cell::gap(gpu, at)));
        cells.push(Cell::instance(slice));
        // An instance that waits for another to be released overlaps it, and follows it here.
        at = at.max(start.saturating_add(slice.placement.size));
    }
    cells.extend((at..end).map(|at| Cell::gap(gpu, at)));
    cells
}

impl Cell {
    fn empty(gpu: &Gpu, profile: &str) -> Self {
        let (look, holder) = match (&gpu.claim, &gpu.unavailable) {
            (Some(claim), _) => (Look::Claimed, name(claim)),
            (None, Some(_)) => (Look::Closed, "unavailable".into()),
            (None, None) => (Look::Free, "free".into()),
        };
        Self::new(look, 1, profile, holder, gpu.claim.as_ref(), None)
    }

    fn gap(gpu: &Gpu, at: u32) -> Self {
        match Self::empty(gpu, "") {
            Self { look: Look::Free, .. } if gpu.is_reserved(at) => {
                Self::new(Look::Closed, 1, "", RESERVED.into(), None, None)
            }
            cell => cell,
        }
    }

    fn instance(slice: &Slice) -> Self {
        let look = match slice.state {
            State::Pending | State::Made(InstanceState::Releasing) => Look::Changing,
            State::Made(_) if slice.claim.is_some() => Look::Claimed,
            State::Made(_) => Look::Foreign,
        };
        let width = slice.placement.size.clamp(1, MAX_CELLS);
        let (claim, uuid) = (slice.claim.as_ref(), slice.uuid.as_deref());
        let parts = slice
            .compute_instances
            .iter()
            .filter_map(|it| Some(format!("{}: {}", it.profile, name(it.claim.as_ref()?))));
        let holder = [holder(slice)].into_iter().chain(parts).collect::<Vec<_>>().join("; ");
        Self::new(look, width, &slice.profile, holder, claim, uuid)
    }

    fn new(
        look: Look,
        width: u32,
        profile: &str,
        holder: String,
        claim: Option<&ClaimInfo>,
        uuid: Option<&str>,
    ) -> Self {
        let namespace = claim.map(|claim| claim.namespace.clone()).filter(|it| !it.is_empty());
        let words = Keywords::of([profile, &holder].into_iter().chain(uuid));
        let keywords = namespace.iter().fold(words, |words, it| words.with("namespace", it));
        Self { look, width, profile: profile.into(), holder, namespace, keywords }
    }
}
