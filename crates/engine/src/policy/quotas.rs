//! How much GPU memory the namespaces of a quota hold, and whether they may have more.

use gpu_dra_crds::Allocation;
use gpu_dra_model::quota::amount;
use gpu_dra_model::{Cause, Claim, Heir, Key, Quota, Reason, Reservation, WorkloadId};

use crate::snapshot::{Assignment, Memory};
use crate::view::View;

impl<'a> View<'a> {
    /// Of several quotas that name the namespace, the oldest.
    pub fn quota_of(self, namespace: &str) -> Option<&'a Quota> {
        let naming = self.cache.quotas.values().filter(|it| it.namespaces.contains(namespace));
        naming.min_by_key(|it| it.created)
    }

    pub fn is_under(self, quota: &Quota, namespace: &str) -> bool {
        self.quota_of(namespace).is_some_and(|it| it.name == quota.name)
    }

    pub fn memory_of(self, node: &str, devices: &Allocation) -> u64 {
        share_of(devices, |uuid| self.snapshot.memory_of(node, uuid))
    }

    pub fn memory_of_all<'s>(self, assignments: impl IntoIterator<Item = &'s Assignment>) -> u64 {
        let each = |it: &'s Assignment| {
            it.devices.iter().map(move |(_, devices)| self.memory_of(&it.node, devices))
        };
        assignments.into_iter().flat_map(each).fold(0, u64::saturating_add)
    }

    pub fn memory_held_by(self, claim: &Claim) -> u64 {
        let held = self.snapshot.held_on(&claim.uid).zip(self.snapshot.held(&claim.uid));
        held.map_or(0, |(node, devices)| self.memory_of(node, devices))
    }

    fn claims_under(self, quota: &Quota) -> impl Iterator<Item = &'a Claim> {
        let namespaces = quota.namespaces.iter().filter(move |it| self.is_under(quota, it));
        namespaces.flat_map(move |namespace| {
            let all = self.cache.claim_uids.range(Key::new(namespace, "")..);
            let own = all.take_while(move |(key, _)| key.namespace == *namespace);
            own.filter_map(move |(_, (uid, _))| self.cache.claims.get(uid))
        })
    }

    /// What those of the quota's claims hold that `counts` picks.
    pub fn usage(self, quota: &Quota, counts: impl Fn(&Claim) -> bool) -> u64 {
        let claims = self.claims_under(quota).filter(|it| counts(it));
        claims.map(|it| self.memory_held_by(it)).fold(0, u64::saturating_add)
    }

    /// What its claims hold beyond `usage`, if each GPU of unknown size is as the largest. That counts against
    /// the limit alone, because a guess must not make a borrower of anyone.
    pub fn uncounted(self, quota: &Quota) -> u64 {
        let (snapshot, largest) = (self.snapshot, self.snapshot.largest());
        let at_most = |claim: &Claim| {
            let node = claim.node()?;
            let if_unknown =
                |uuid: &str| snapshot.memory_of(node, uuid).is_none().then_some(largest);
            Some(match snapshot.held(&claim.uid) {
                Some(devices) => share_of(devices, if_unknown),
                None => largest.whole.saturating_mul(claim.device_claim.most_devices()),
            })
        };
        self.claims_under(quota).filter_map(at_most).fold(0, u64::saturating_add)
    }

    /// The room that is being made for others of the quota than `id` and its gang, and that is kept for
    /// those of its pods that move.
    pub fn promised(self, quota: &Quota, id: &WorkloadId) -> u64 {
        let own = self.queue.plans.for_workload(id);
        let as_heir = || self.cache.pod_of(id).and_then(|(key, pod)| Heir::of(key, pod));
        let others = self.queue.plans.all().filter(|(_, it)| match &it.heir {
            Some(heir) => self.is_under(quota, &heir.namespace) && as_heir().as_ref() != Some(heir),
            None => it.plan.as_ref() != own && self.is_under(quota, &it.workload.key().namespace),
        });
        self.memory_reserved(others)
    }

    /// What those of the quota that are ahead of `id` will take once some pods have ended.
    pub fn awaited_ahead(self, quota: &Quota, id: &WorkloadId) -> u64 {
        let ahead =
            self.queue.get(id).into_iter().flat_map(|it| self.queue.reservations.ahead_of(it.rank));
        self.memory_reserved(ahead.filter(|(_, Reservation { workload, .. })| {
            self.queue.get(workload).is_some_and(|it| it.awaits_ending_pods)
                && self.is_under(quota, &workload.key().namespace)
        }))
    }

    /// Each comes with its node.
    pub fn memory_reserved<'r>(self, all: impl Iterator<Item = (&'r str, &'r Reservation)>) -> u64 {
        let each =
            all.flat_map(|(node, it)| it.devices.iter().map(move |it| self.memory_of(node, it)));
        each.fold(0, u64::saturating_add)
    }

    pub fn is_below_guarantee(self, id: &WorkloadId) -> bool {
        let quota = self.quota_of(&id.key().namespace).filter(|it| it.guaranteed > 0);
        quota.is_some_and(|it| self.usage(it, |_| true) < it.guaranteed)
    }

    /// Why the workload, or its gang, may not have these devices, and how much memory they are.
    pub fn over_limit<'s>(
        self,
        id: &WorkloadId,
        assignments: impl IntoIterator<Item = &'s Assignment>,
    ) -> Option<(Cause, u64)> {
        let quota = self.quota_of(&id.key().namespace)?;
        let (name, limit) = (&quota.name, quota.limit?);
        let wanted = Some(self.memory_of_all(assignments)).filter(|it| *it > 0)?;
        let after = self
            .usage(quota, |_| true)
            .saturating_add(self.promised(quota, id))
            .saturating_add(wanted);
        let (needs, most) = (amount(wanted), amount(limit));
        let message = if wanted > limit {
            format!(
                "it needs {needs} of GPU memory, and GpuQuota {name} allows only {most} in all. Ask for less, or have an admin raise the limit."
            )
        } else if after > limit {
            format!(
                "its {needs} of GPU memory would take GpuQuota {name} beyond its limit of {most}. It starts when other pods under that quota end; or have an admin raise the limit."
            )
        } else if after <= self.limit_for(quota, id)? {
            return None;
        } else if after.saturating_add(self.uncounted(quota)) > limit {
            format!(
                "its {needs} of GPU memory might take GpuQuota {name} beyond its limit of {most}, because pods under that quota hold GPUs that their node does not report. It starts when they end, or an admin repairs the node."
            )
        } else {
            format!(
                "what GpuQuota {name} has left of its {most} is kept for a pod that has a higher priority or has waited longer; this one follows it."
            )
        };
        Some((Cause::new(Reason::QuotaExceeded, message), wanted))
    }

    /// The limit, less what is kept for one that is ahead and what cannot be counted.
    pub fn limit_for(self, quota: &Quota, id: &WorkloadId) -> Option<u64> {
        let limit = quota.limit?;
        let kept = self.kept_under_limit(quota, limit, id).unwrap_or(0);
        Some((limit - kept).saturating_sub(self.uncounted(quota)))
    }

    /// What the first one needs that has long waited for this limit, or small pods would starve it.
    fn kept_under_limit(self, quota: &Quota, limit: u64, id: &WorkloadId) -> Option<u64> {
        let own = self.queue.get(id)?.rank;
        let ahead = self.queue.waiting.range(..own).filter(|(rank, _)| !rank.is_together_with(own));
        { ahead }.find_map(|(_, (other, _))| {
            let queued = self.queue.get(other)?;
            let wanted = queued.over_quota.filter(|it| *it <= limit)?;
            let is_starving = queued.stuck_since? + self.settings.starvation_after <= self.now;
            (is_starving && self.is_under(quota, &other.key().namespace)).then_some(wanted)
        })
    }
}

/// A slice counts as its share of the GPU's memory slices, and a replica as its share of the device. What
/// is cut from another claim's device is counted with that claim.
fn share_of(devices: &Allocation, memory_of: impl Fn(&str) -> Option<Memory>) -> u64 {
    if devices.parent_claim.is_some() {
        return 0;
    }
    let mut replicas = devices.replicas_taken().map(|(_, taken)| taken.len() as u64);
    let of = devices.replicas.as_ref().map_or(1, |it| it.of.max(1));
    let shares = devices.device_ids().filter_map(|(uuid, slice)| {
        let (taken, memory) = (replicas.next().unwrap_or(1), memory_of(uuid)?);
        let device =
            slice.map_or(memory.whole, |it| memory.slice.saturating_mul(it.placement.size.into()));
        Some((device.min(memory.whole) / u64::from(of)).saturating_mul(taken))
    });
    shares.fold(0, u64::saturating_add)
}
