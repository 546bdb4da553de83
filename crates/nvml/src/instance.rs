//! Listing, creating and destroying MIG instances, one hardware step per method.
//!
//! Instance handles are not kept. Anyone with nvidia-smi can destroy an instance, and NVML then gives
//! its handle and id to another, so each step looks the id up and checks what it found.

use nvml_wrapper_sys::bindings as sys;

use crate::error::{Absent, Error, ErrorKind, Result, not_found};
use crate::profile::placement;
use crate::{Gpu, Placement, Profile, ffi};

/// More than any driver knows.
const COMPUTE_PROFILE_CONSTANTS: std::ops::Range<u32> = 0..12;

/// A slice of a GPU's memory and engines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuInstance {
    /// Reused after the instance is destroyed.
    pub id: u32,
    /// The profile's name.
    pub profile: String,
    pub profile_id: u32,
    pub compute_slices: u32,
    pub placement: Placement,
    /// As they were when read. An instance without any still holds its slices.
    pub compute_instances: Vec<ComputeInstance>,
}

/// What a container is given: a MIG device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ComputeInstance {
    pub id: u32,
    /// `MIG-…`. An instance made later may or may not get the same one, so it proves no ownership.
    pub uuid: String,
    /// Fewer than the GPU instance's if that was divided further.
    pub compute_slices: u32,
    /// Its first compute slice within the GPU instance.
    pub start: u32,
}

impl Gpu {
    /// Every GPU instance, bare ones included, ordered by position. Empty with MIG off.
    pub fn instances(&self) -> Result<Vec<GpuInstance>> {
        if !self.mig_mode()?.is_some_and(|mode| mode.current) {
            return Ok(Vec::new());
        }
        // Instances are listed by profile, so without any the GPU would pass for empty.
        let profiles = Some(self.profiles()?).filter(|it| !it.is_empty());
        let mut instances = Vec::new();
        for profile in profiles.ok_or(not_found("nvmlDeviceGetGpuInstanceProfileInfo"))? {
            for handle in self.library.gpu_instances(self.device, profile.id)? {
                let info = self.library.gpu_instance_info(handle)?;
                let compute_instances = self.compute_instances(handle, info.id)?;
                instances.push(GpuInstance { compute_instances, ..bare(&info, profile) });
            }
        }
        instances.sort_by_key(|instance| instance.placement);
        Ok(instances)
    }

    /// The GPU instance that has this id now, if any.
    pub fn instance(&self, id: u32) -> Result<Option<GpuInstance>> {
        let Some(handle) = self.library.gpu_instance(self.device, id).if_found()? else {
            return Ok(None);
        };
        let info = self.library.gpu_instance_info(handle)?;
        let profile = self.profiles()?.iter().find(|profile| profile.id == info.profileId);
        let profile = profile.ok_or(not_found("nvmlDeviceGetGpuInstanceProfileInfo"))?;
        let compute_instances = self.compute_instances(handle, id)?;
        Ok(Some(GpuInstance { compute_instances, ..bare(&info, profile) }))
    }

    /// Creates a bare GPU instance. After an error it may exist all the same: list the instances.
    pub fn create_gpu_instance(&self, profile: &Profile, at: Placement) -> Result<GpuInstance> {
        let at = sys::nvmlGpuInstancePlacement_t { start: at.start, size: at.size };
        let handle = self.library.create_gpu_instance(self.device, profile.id, at)?;
        Ok(bare(&self.library.gpu_instance_info(handle)?, profile))
    }

    /// Creates the compute instance that fills a bare GPU instance.
    pub fn create_compute_instance(&self, instance: &GpuInstance) -> Result<ComputeInstance> {
        let handle = self.find(instance)?.ok_or(not_found("nvmlDeviceGetGpuInstanceById"))?;
        // Hopper's double-memory 1g has two one-slice profiles, and the first leaves 10 of 26 SMs idle.
        let profile = self
            .compute_profiles(handle)?
            .into_iter()
            .filter(|profile| profile.sliceCount == instance.compute_slices)
            .min_by_key(|profile| std::cmp::Reverse(profile.multiprocessorCount))
            .ok_or(not_found("nvmlGpuInstanceGetComputeInstanceProfileInfo"))?;
        let created = self.library.create_compute_instance(handle, profile.id)?;
        self.describe(created, instance.id, &profile)
    }

    /// Creates a compute instance of `at.size` compute slices, beginning at slice `at.start`.
    ///
    /// The driver picks the position if it cannot be told one (before 525) or does not list this one,
    /// so know the result by its id.
    pub fn create_compute_instance_at(
        &self,
        instance: &GpuInstance,
        at: Placement,
    ) -> Result<ComputeInstance> {
        if at.size == instance.compute_slices {
            return self.create_compute_instance(instance);
        }
        let handle = self.find(instance)?.ok_or(not_found("nvmlDeviceGetGpuInstanceById"))?;
        // The first of its size: a wider one would take its neighbours' multiprocessors.
        let profile =
            self.compute_profiles(handle)?.into_iter().find(|it| it.sliceCount == at.size);
        let profile = profile.ok_or(Error {
            call: "nvmlGpuInstanceGetComputeInstanceProfileInfo",
            kind: ErrorKind::NotSupported,
        })?;
        let allowed = self.library.compute_placements(handle, profile.id).if_supported()?;
        let created = match allowed.into_iter().flatten().find(|it| it.start == at.start) {
            Some(at) => self.library.create_compute_instance_at(handle, profile.id, at)?,
            None => self.library.create_compute_instance(handle, profile.id)?,
        };
        self.describe(created, instance.id, &profile)
    }

    /// Destroys one compute instance. It is no error if that, or `instance`, is already gone.
    pub fn destroy_compute_instance(&self, instance: &GpuInstance, id: u32) -> Result<()> {
        let Some(parent) = self.find(instance)? else { return Ok(()) };
        let handle = self.library.compute_instance(parent, id).if_found()?;
        handle.map_or(Ok(()), |handle| self.library.destroy_compute_instance(handle))
    }

    /// Destroys a bare GPU instance. It is no error if it is already gone, and one of another profile or
    /// position that has since taken its id is left alone.
    pub fn destroy_gpu_instance(&self, instance: &GpuInstance) -> Result<()> {
        self.find(instance)?.map_or(Ok(()), |handle| self.library.destroy_gpu_instance(handle))
    }

    fn find(&self, instance: &GpuInstance) -> Result<Option<ffi::GpuInstance>> {
        let Some(handle) = self.library.gpu_instance(self.device, instance.id).if_found()? else {
            return Ok(None);
        };
        let info = self.library.gpu_instance_info(handle)?;
        let same = info.profileId == instance.profile_id
            && instance.placement == placement(info.placement);
        Ok(same.then_some(handle))
    }

    fn compute_profiles(
        &self,
        instance: ffi::GpuInstance,
    ) -> Result<Vec<sys::nvmlComputeInstanceProfileInfo_t>> {
        let shared = sys::NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED;
        let profiles: Vec<_> = COMPUTE_PROFILE_CONSTANTS
            .filter_map(|constant| {
                self.library.compute_profile(instance, constant, shared).if_known().transpose()
            })
            .collect::<Result<_>>()?;
        // Without any, the instance would pass for bare.
        Some(profiles)
            .filter(|it| !it.is_empty())
            .ok_or(not_found("nvmlGpuInstanceGetComputeInstanceProfileInfo"))
    }

    fn compute_instances(
        &self,
        instance: ffi::GpuInstance,
        instance_id: u32,
    ) -> Result<Vec<ComputeInstance>> {
        let mut found = Vec::new();
        for profile in self.compute_profiles(instance)? {
            for handle in self.library.compute_instances(instance, profile.id)? {
                found.push(self.describe(handle, instance_id, &profile)?);
            }
        }
        found.sort_by_key(|compute| compute.id);
        Ok(found)
    }

    fn describe(
        &self,
        handle: ffi::ComputeInstance,
        instance_id: u32,
        profile: &sys::nvmlComputeInstanceProfileInfo_t,
    ) -> Result<ComputeInstance> {
        let info = self.library.compute_instance_info(handle)?;
        Ok(ComputeInstance {
            id: info.id,
            uuid: self.mig_uuid(instance_id, info.id)?,
            compute_slices: profile.sliceCount,
            start: info.placement.start,
        })
    }

    /// Walks this GPU's MIG devices. The device in a compute instance's own info can be the parent, and
    /// a lookup by name visits every GPU and fails if any is lost.
    fn mig_uuid(&self, instance_id: u32, compute_id: u32) -> Result<String> {
        let library = &self.library;
        for slot in 0..library.mig_device_slots(self.device)? {
            let Some(device) = library.mig_device(self.device, slot).if_found()? else { continue };
            if library.gpu_instance_id(device)? == instance_id
                && library.compute_instance_id(device)? == compute_id
            {
                let uuid = library.uuid(device)?;
                let is_its_own = uuid.starts_with("MIG-");
                return is_its_own.then_some(uuid).ok_or(not_found("nvmlDeviceGetUUID"));
            }
        }
        Err(not_found("nvmlDeviceGetMigDeviceHandleByIndex"))
    }
}

fn bare(info: &sys::nvmlGpuInstanceInfo_t, profile: &Profile) -> GpuInstance {
    GpuInstance {
        id: info.id,
        profile: profile.name.clone(),
        profile_id: profile.id,
        compute_slices: profile.compute_slices,
        placement: placement(info.placement),
        compute_instances: Vec::new(),
    }
}
