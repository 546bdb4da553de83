//! What keeps a pod from devices other than a lack of room.

use gpu_dra_crds::Allocation;
use gpu_dra_model::{Cause, Claim, DeviceAccess, Reason, WorkloadId};

use crate::settings::Mode;
use crate::view::View;
use crate::workload::Workload;

impl View<'_> {
    pub fn hardware_trouble(&self, id: &WorkloadId) -> Option<Cause> {
        self.in_any_claim(id, |claim| {
            let (node, unknown) = (self.snapshot.node(claim.node()?)?, Allocation::default());
            let entered = || Some(&node.ledger.get(&claim.uid)?.allocation);
            let devices = claim.devices().or_else(entered).unwrap_or(&unknown);
            node.report.as_ref()?.trouble(&node.name, &claim.uid, devices)
        })
    }

    /// What the agent will refuse in one of the claims, wherever it is allocated.
    pub fn wrong_configuration(&self, id: &WorkloadId) -> Option<Cause> {
        let wrong = |whose: String, error: &String| {
            Cause::invalid(format!(
                "{whose} is wrong: {error}. Correct it, and create the claim again"
            ))
        };
        self.in_any_claim(id, |claim| {
            // An allocation has a copy of its classes' configuration, which may have changed since.
            let mut requests =
                claim.device_claim.requests.iter().filter(|_| claim.is_unallocated());
            let own = claim.device_claim.config_error.as_ref();
            own.map(|error| wrong("its configuration".into(), error)).or_else(|| {
                requests.find_map(|request| {
                    let ([only], DeviceAccess::Exclusive) =
                        (&request.alternatives[..], request.access)
                    else {
                        return None;
                    };
                    let error = self.cache.classes.get(&only.class)?.config_error.as_ref()?;
                    Some(wrong(format!("the configuration in DeviceClass {}", only.class), error))
                })
            })
        })
    }

    /// What is wrong with a pod that was given its node by hand.
    pub fn misplaced(&self, id: &WorkloadId, workload: Option<&Workload>) -> Option<Cause> {
        let bound = self.cache.pod_of(id)?.1.node.as_deref()?;
        let elsewhere = self.in_any_claim(id, |claim| {
            let will_move =
                self.settings.mode == Mode::Controller && self.cache.is_out_of_reach(claim);
            let node = claim.node().filter(|node| *node != bound && !will_move)?;
            let message = format!(
                "it is allocated on node {node}, but the pod's nodeName is {bound}; create the pod \
                 without nodeName, or give it a claim of its own"
            );
            Some(Cause::new(Reason::NodeUnsuitable, message))
        });
        elsewhere.or_else(|| {
            // A plain request may have been served by a device plugin that has gone since.
            let request = workload?.selection.requests.iter().find(|it| !it.is_plain)?;
            let message = format!(
                "only the scheduler allocates claims, and it passes over a pod with nodeName; create the \
                 pod with the nodeSelector kubernetes.io/hostname: {bound} instead"
            );
            let entry = &workload?.claims[request.claim].entries[0];
            Some(Cause::new(Reason::NodeUnsuitable, message).about_claim(entry))
        })
    }

    fn in_any_claim(
        &self,
        id: &WorkloadId,
        check: impl Fn(&Claim) -> Option<Cause>,
    ) -> Option<Cause> {
        let mut entries = self.cache.entries(id).into_iter();
        entries.find_map(|(name, claim)| Some(check(claim?)?.about_claim(name)))
    }
}
