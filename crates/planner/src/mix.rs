//! Which slices have been asked for lately.

use std::collections::BTreeMap;

use crate::{Geometry, Request, SliceSize, Want};

/// Counts are halved when they add up to this, so the mix follows the last few hundred slices.
const WINDOW: u32 = 512;

/// Halving drops what was seen once, so made-up names cannot make this grow past the window.
#[derive(Clone, Debug, Default)]
pub(crate) struct ProfileMix {
    counts: BTreeMap<SliceSize, u32>,
    total: u32,
}

impl ProfileMix {
    pub fn note(&mut self, requests: &[Request]) {
        for request in requests {
            let Want::Slice { size, parent: None, .. } = &request.want else { continue };
            let Some(size) = size.canonical() else { continue };
            *self.counts.entry(size).or_default() += 1;
            self.total += 1;
            if self.total >= WINDOW {
                self.counts.values_mut().for_each(|count| *count /= 2);
                self.counts.retain(|_, count| *count > 0);
                self.total = self.counts.values().sum();
            }
        }
    }

    /// How often each shape of a geometry was asked for.
    pub fn by_shape(&self, geometry: &Geometry) -> Vec<u32> {
        let mut counts = vec![0; geometry.shapes.len()];
        for (size, count) in &self.counts {
            if let Some(shape) = geometry.resolve(size) {
                counts[shape] += count;
            }
        }
        counts
    }
}
