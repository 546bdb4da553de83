//! Remembers which instances are a layout's, so that they are known once it has ended, and can be freed.

use gpu_dra_nvml::GpuInstance;

use super::Agent;
use crate::Scan;
use crate::checkpoint::LaidOut;

impl LaidOut {
    fn is(&self, found: &GpuInstance) -> bool {
        (self.id, self.placement, &self.profile) == (found.id, found.placement, &found.profile)
            && found.compute_instances.iter().all(|device| self.uuids.contains(&device.uuid))
    }
}

impl Agent {
    /// `changing` are the UUIDs of the GPUs that a layout or its rollback is working on.
    pub(super) fn remember_layout(&mut self, changing: &[String]) {
        let is_unseen = |it: &&LaidOut| self.scans().all(|scan| scan.info.uuid != it.gpu);
        let unseen = self.checkpoint.laid_out.iter().filter(is_unseen).cloned();
        let mut all: Vec<_> =
            unseen.chain(self.scans().flat_map(|it| self.laid_out_on(it, changing))).collect();
        all.sort_by(|a, b| (&a.gpu, a.placement).cmp(&(&b.gpu, b.placement)));
        self.checkpoint.laid_out = all;
    }

    fn laid_out_on(&self, scan: &Scan, changing: &[String]) -> Vec<LaidOut> {
        let gpu = &scan.info.uuid;
        let known = || self.checkpoint.laid_out.iter().filter(|it| it.gpu == *gpu);
        let is_changing = changing.contains(gpu);
        // A request that was made under a layout must not take effect when that ends.
        let voids_requests = self.has_judged_layout() && !self.leaves_alone(scan);
        let record = |found: &GpuInstance| {
            let mut earlier = known()
                .filter(|it| (it.placement, &it.profile) == (found.placement, &found.profile));
            // A rollback cuts the earlier layout's instances anew.
            let earlier = earlier.find(|it| is_changing || it.is(found));
            let present = self.config_in_force().filter(|_| self.layout.holds(scan, found));
            let kept = earlier.filter(|_| !voids_requests).map(|it| it.free_request.as_str());
            Some(LaidOut {
                config: present.or(earlier.map(|it| it.config.as_str()))?.into(),
                gpu: gpu.clone(),
                placement: found.placement,
                profile: found.profile.clone(),
                id: found.id,
                uuids: found.compute_instances.iter().map(|it| it.uuid.clone()).collect(),
                free_request: kept.unwrap_or(self.free_request()).into(),
            })
        };
        let is_gone = |it: &&LaidOut| scan.instance_at(&it.profile, it.placement).is_none();
        let may_return = known().filter(|it| is_changing && is_gone(it)).cloned();
        let standing =
            scan.instances.iter().filter(|it| self.checkpoint.owner(gpu, it.id).is_none());
        standing.filter_map(record).chain(may_return).collect()
    }

    fn free_request(&self) -> &str {
        self.settings.as_ref().map_or("", |settings| &settings.free_layout)
    }

    pub(super) fn laid_out(&self, scan: &Scan, found: &GpuInstance) -> Option<&LaidOut> {
        self.checkpoint.laid_out.iter().find(|it| it.gpu == scan.info.uuid && it.is(found))
    }

    /// The instance's record, if no layout governs its GPU any more.
    pub(super) fn leftover(&self, scan: &Scan, found: &GpuInstance) -> Option<&LaidOut> {
        self.laid_out(scan, found).filter(|_| self.settings.is_some() && self.leaves_alone(scan))
    }

    /// Whether an admin has asked for this leftover to go.
    pub(super) fn is_freed(&self, scan: &Scan, found: &GpuInstance) -> bool {
        let request = self.free_request();
        !request.is_empty()
            && self.leftover(scan, found).is_some_and(|it| it.free_request != request)
    }

    /// The freed instances that nothing uses. A claim that is given one meanwhile has it cut anew.
    pub(super) fn idle_freed<'a>(&self, scan: &'a Scan) -> impl Iterator<Item = &'a GpuInstance> {
        scan.instances.iter().filter(move |found| {
            let mut cuts = self.checkpoint.cuts_on(&scan.info.uuid);
            self.is_freed(scan, found)
                && !scan.is_busy(found)
                && !cuts.any(|cut| cut.slice.placement.overlaps(found.placement))
        })
    }
}
