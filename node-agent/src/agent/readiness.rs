//! How far a claim's devices are from being usable.

use gpu_dra_crds::{Allocation, ClaimInfo};

use super::Agent;
use super::gpus::{Gpu, Presence};
use super::needs::Need;
use super::sharing::is_mps;
use crate::checkpoint::Record;
use crate::claim_error::{ClaimError, NotReady};
use crate::{Device, Scan};

impl Agent {
    /// Whether a container that is given the claim's CDI id would get these devices.
    pub(super) fn servable(
        &self,
        uid: &str,
        claim: &ClaimInfo,
        wanted: &Allocation,
    ) -> Result<(), NotReady> {
        if !self.checkpoint.holds(uid, wanted) {
            self.admissible(uid, claim, wanted)?;
            return Err(NotReady::Soon);
        }
        let unwritable = |error: Option<&str>| match error {
            Some(error) => ClaimError::CannotWrite(error.into()).into(),
            None => NotReady::Soon,
        };
        let record = &self.checkpoint.claims[uid];
        match self.devices(record).and_then(|devices| self.is_shared(record).map(|()| devices)) {
            Ok(_) if self.progress[uid].release.is_some() => Err(NotReady::Soon),
            Ok(devices) if self.specs.has(uid, &devices) => Ok(()),
            Ok(_) if let Some(cause) = &self.specs.common.no_cuda => {
                Err(ClaimError::NoDriver(cause.message.clone()).into())
            }
            Ok(_) => Err(unwritable(self.journal.error().or(self.specs.error(uid)))),
            Err(NotReady::Soon) => Err(match self.progress[uid].create.lasting() {
                Some(error) => ClaimError::CreateFailed(error.into()).into(),
                None => unwritable(self.journal.error()),
            }),
            Err(blocked) => Err(blocked),
        }
    }

    /// The claim's devices, if all of them exist.
    pub(super) fn devices(&self, record: &Record) -> Result<Vec<Device>, NotReady> {
        let gpus = record.allocation.gpus().iter().map(|whole| {
            let (gpu, scan) = self.working(&whole.uuid)?;
            let mode = record.mig_enabled.get(&whole.uuid);
            mode.map_or(Ok(()), |enabled| self.check_mode(gpu, scan, *enabled))?;
            Ok(Device::of(scan, None, None))
        });
        let cuts = record.cuts().map(|cut| {
            let (gpu, scan) = self.working(&cut.slice.parent_uuid)?;
            match self.need(&cut, gpu, scan)? {
                Need::Nothing(instance, compute) => Ok(Device::of(scan, Some(instance), compute)),
                _ => Err(NotReady::Soon),
            }
        });
        let of_claim = |(position, device): (usize, Result<Device, NotReady>)| {
            let name = record.allocation.named.get(position).map(|it| it.name.clone());
            let mps = record.share_of(position).filter(|(_, sharing)| is_mps(sharing));
            Ok(Device { name, mps: mps.map(|(id, _)| id), ..device? })
        };
        gpus.chain(cuts).enumerate().map(of_claim).collect()
    }

    /// Those of the claim's devices that exist, whoever made them.
    pub(super) fn devices_in_place(&self, record: &Record) -> Vec<Device> {
        let scan = |uuid: &str| self.working(uuid).ok().map(|(_, scan)| scan);
        let gpus = record.allocation.gpus().iter().filter_map(|gpu| scan(&gpu.uuid));
        let cuts = record.cuts().filter_map(|cut| {
            let scan = scan(&cut.slice.parent_uuid)?;
            let instance = scan.instance_for(&cut.slice)?;
            Some(Device::of(scan, Some(instance), cut.find_in(instance)?))
        });
        gpus.map(|scan| Device::of(scan, None, None)).chain(cuts).collect()
    }

    pub(super) fn working(&self, uuid: &str) -> Result<(&Gpu, &Scan), NotReady> {
        Err(match (self.presence(uuid), &self.driver.outcome) {
            (Presence::Working(gpu, scan), _) => return Ok((gpu, scan)),
            (Presence::Failing(gpu), _) => {
                let cause = gpu.outage().unwrap_or_default().message;
                ClaimError::GpuUnavailable { gpu: uuid.into(), cause }.into()
            }
            (Presence::Missing, _) => ClaimError::GpuMissing(uuid.into()).into(),
            (_, Some(Err(failure))) => ClaimError::NoDriver(failure.message.clone()).into(),
            (Presence::Unknown, _) => NotReady::Soon,
        })
    }
}
