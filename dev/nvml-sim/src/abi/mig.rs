//! MIG mode, profiles and instances.

use std::sync::Arc;

use nvml_wrapper_sys::bindings as sys;

use super::types::{Handle, Kind, Pointer};
use crate::code::{Answer, Code};
use crate::hardware::{Gpu, Instance};
use crate::models::{ComputeProfile, Profile};
use crate::state::State;

type Placement = sys::nvmlGpuInstancePlacement_t;
type ComputePlacement = sys::nvmlComputeInstancePlacement_t;

exports! {
    fn nvmlDeviceGetMigMode(sim, device: Handle, current: Pointer<u32>, pending: Pointer<u32>) {
        let gpu = device.read(&sim, Kind::Gpu)?;
        Code::NOT_SUPPORTED.unless(!gpu.model().profiles.is_empty())?;
        current.put(gpu.mig_enabled.into())?;
        pending.put(gpu.mig_pending.into())
    }

    fn nvmlDeviceSetMigMode(sim, device: Handle, mode: u32, activation: Pointer<u32>) {
        Code::INVALID_ARGUMENT.unless(mode <= 1 && !activation.is_null())?;
        let is_subscribed = super::events::is_subscribed(device);
        activation.put(super::status(device.change(&sim, Kind::Gpu, |gpu| gpu.set_mig_mode(mode == 1, is_subscribed))?))
    }

    fn nvmlDeviceGetGpuInstanceProfileInfo(
        sim, device: Handle, constant: u32, info: Pointer<sys::nvmlGpuInstanceProfileInfo_t>
    ) {
        Code::INVALID_ARGUMENT.unless(constant < sim.node()?.driver.profile_constants())?;
        let gpu = listing_profiles(&sim, device)?;
        let profile = gpu.model().profiles.iter().find(|profile| profile.constant == constant).ok_or(Code::NOT_SUPPORTED)?;
        let [copy, decoder, encoder, jpeg, ofa] = profile.engines;
        info.put(sys::nvmlGpuInstanceProfileInfo_t {
            id: gpu.profile_id(profile),
            isP2pSupported: 0,
            sliceCount: profile.slices(),
            instanceCount: profile.max_instances(),
            multiprocessorCount: profile.multiprocessors,
            copyEngineCount: copy,
            decoderCount: decoder,
            encoderCount: encoder,
            jpegCount: jpeg,
            ofaCount: ofa,
            memorySizeMB: profile.memory_mib,
        })
    }

    fn nvmlDeviceGetGpuInstancePossiblePlacements_v2(
        sim, device: Handle, profile_id: u32, list: Pointer<Placement>, count: Pointer<u32>
    ) {
        let profile = profile(&sim, &*listing_profiles(&sim, device)?, profile_id)?;
        let placements: Vec<_> = profile.starts().map(|start| Placement { start, size: profile.size }).collect();
        if list.is_null() { count.put(placements.len() as u32) } else { list.put_list(&placements, &count) }
    }

    fn nvmlDeviceCreateGpuInstanceWithPlacement(
        sim, device: Handle, profile_id: u32, placement: Pointer<Placement>, created: Pointer<Handle>
    ) {
        let profile = profile(&sim, &*in_mig_mode(&sim, device)?, profile_id)?;
        let Placement { start, size } = placement.get()?;
        device.change(&sim, Kind::Gpu, |gpu| {
            let id = gpu.create_instance(profile, start, size)?.id;
            created.put(Handle::new(Kind::Instance, gpu, id, 0))
        })
    }

    fn nvmlDeviceGetGpuInstances(sim, device: Handle, profile_id: u32, list: Pointer<Handle>, count: Pointer<u32>) {
        let gpu = in_mig_mode(&sim, device)?;
        let name = profile(&sim, &gpu, profile_id)?.name;
        let alike = gpu.instances.iter().filter(|instance| instance.profile == name);
        list.put_list(&alike.map(|instance| Handle::new(Kind::Instance, &gpu, instance.id, 0)).collect::<Vec<_>>(), &count)
    }

    fn nvmlDeviceGetGpuInstanceById(sim, device: Handle, id: u32, found: Pointer<Handle>) {
        let gpu = in_mig_mode(&sim, device)?;
        Code::NOT_FOUND.unless(gpu.instance(id).is_some())?;
        found.put(Handle::new(Kind::Instance, &gpu, id, 0))
    }

    fn nvmlGpuInstanceGetInfo(sim, handle: Handle, info: Pointer<sys::nvmlGpuInstanceInfo_t>) {
        let gpu = handle.read(&sim, Kind::Instance)?;
        let instance = handle.instance(&gpu)?;
        info.put(sys::nvmlGpuInstanceInfo_t {
            device: Handle::of(&gpu).raw(),
            id: instance.id,
            profileId: gpu.profile_id(gpu.profile_of(instance)),
            placement: Placement { start: instance.start, size: instance.size },
        })
    }

    fn nvmlGpuInstanceDestroy(sim, handle: Handle) {
        handle.change(&sim, Kind::Instance, |gpu| gpu.destroy_instance(handle.instance(gpu)?.id))
    }

    fn nvmlGpuInstanceGetComputeInstanceProfileInfo(
        sim, handle: Handle, constant: u32, engine_profile: u32, info: Pointer<sys::nvmlComputeInstanceProfileInfo_t>
    ) {
        Code::INVALID_ARGUMENT.unless(engine_profile == sys::NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED)?;
        let gpu = handle.read(&sim, Kind::Instance)?;
        let instance = handle.instance(&gpu)?;
        let profile = compute_profile(&sim, &gpu, instance, constant)?;
        let [copy, decoder, encoder, jpeg, ofa] = gpu.profile_of(instance).engines;
        info.put(sys::nvmlComputeInstanceProfileInfo_t {
            id: profile.id,
            sliceCount: profile.slices,
            instanceCount: profile.max_instances,
            multiprocessorCount: profile.multiprocessors,
            sharedCopyEngineCount: copy,
            sharedDecoderCount: decoder,
            sharedEncoderCount: encoder,
            sharedJpegCount: jpeg,
            sharedOfaCount: ofa,
        })
    }

    fn nvmlGpuInstanceCreateComputeInstance(sim, handle: Handle, profile_id: u32, created: Pointer<Handle>) {
        create_compute_instance(&sim, handle, profile_id, None, &created)
    }

    fn nvmlGpuInstanceCreateComputeInstanceWithPlacement(
        sim, handle: Handle, profile_id: u32, placement: Pointer<ComputePlacement>, created: Pointer<Handle>
    ) {
        create_compute_instance(&sim, handle, profile_id, Some(placement.get()?), &created)
    }

    fn nvmlGpuInstanceGetComputeInstancePossiblePlacements(
        sim, handle: Handle, profile_id: u32, list: Pointer<ComputePlacement>, count: Pointer<u32>
    ) {
        let gpu = handle.read(&sim, Kind::Instance)?;
        let instance = handle.instance(&gpu)?;
        let profile = compute_profile(&sim, &gpu, instance, profile_id)?;
        let starts = profile.starts(gpu.profile_of(instance));
        let placements: Vec<_> = starts.map(|start| ComputePlacement { start, size: profile.slices }).collect();
        if list.is_null() { count.put(placements.len() as u32) } else { list.put_list(&placements, &count) }
    }

    fn nvmlGpuInstanceGetComputeInstances(sim, handle: Handle, profile_id: u32, list: Pointer<Handle>, count: Pointer<u32>) {
        let gpu = handle.read(&sim, Kind::Instance)?;
        let instance = handle.instance(&gpu)?;
        compute_profile(&sim, &gpu, instance, profile_id)?;
        let alike = instance.compute_instances.iter().filter(|compute| compute.profile_id == profile_id);
        let handles = alike.map(|compute| Handle::new(Kind::ComputeInstance, &gpu, instance.id, compute.id));
        list.put_list(&handles.collect::<Vec<_>>(), &count)
    }

    fn nvmlGpuInstanceGetComputeInstanceById(sim, handle: Handle, id: u32, found: Pointer<Handle>) {
        let gpu = handle.read(&sim, Kind::Instance)?;
        let instance = handle.instance(&gpu)?;
        Code::NOT_FOUND.unless(instance.compute_instance(id).is_some())?;
        found.put(Handle::new(Kind::ComputeInstance, &gpu, instance.id, id))
    }

    fn nvmlComputeInstanceGetInfo_v2(sim, handle: Handle, info: Pointer<sys::nvmlComputeInstanceInfo_t>) {
        let gpu = handle.read(&sim, Kind::ComputeInstance)?;
        let (instance, compute) = handle.compute_instance(&gpu)?;
        info.put(sys::nvmlComputeInstanceInfo_t {
            // The parent, as the header says, and not the MIG device.
            device: Handle::of(&gpu).raw(),
            gpuInstance: Handle::new(Kind::Instance, &gpu, instance.id, 0).raw(),
            id: compute.id,
            profileId: compute.profile_id,
            placement: ComputePlacement { start: compute.start, size: compute.slices },
        })
    }

    fn nvmlComputeInstanceDestroy(sim, handle: Handle) {
        handle.change(&sim, Kind::ComputeInstance, |gpu| {
            let (instance, compute) = handle.compute_instance(gpu)?;
            gpu.destroy_compute_instance(instance.id, compute.id)
        })
    }

    fn nvmlDeviceGetMaxMigDeviceCount(sim, device: Handle, count: Pointer<u32>) {
        count.put(slots(&*device.read(&sim, Kind::Gpu)?))
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(sim, device: Handle, slot: u32, found: Pointer<Handle>) {
        let gpu = in_mig_mode(&sim, device)?;
        Code::INVALID_ARGUMENT.unless(slot < slots(&gpu))?;
        let (instance, compute) = *gpu.mig_devices().get(slot as usize).ok_or(Code::NOT_FOUND)?;
        found.put(Handle::new(Kind::MigDevice, &gpu, instance.id, compute.id))
    }

    fn nvmlDeviceGetGpuInstanceId(sim, device: Handle, id: Pointer<u32>) {
        id.put(device.compute_instance(&*device.read(&sim, Kind::MigDevice)?)?.0.id)
    }

    fn nvmlDeviceGetComputeInstanceId(sim, device: Handle, id: Pointer<u32>) {
        id.put(device.compute_instance(&*device.read(&sim, Kind::MigDevice)?)?.1.id)
    }
}

fn create_compute_instance(
    sim: &State,
    handle: Handle,
    profile_id: u32,
    at: Option<ComputePlacement>,
    created: &Pointer<Handle>,
) -> Answer {
    handle.change(sim, Kind::Instance, |gpu| {
        let instance = handle.instance(gpu)?;
        let (instance_id, profile) =
            (instance.id, compute_profile(sim, gpu, instance, profile_id)?);
        Code::INVALID_ARGUMENT.unless(at.is_none_or(|at| at.size == profile.slices))?;
        let id = gpu.create_compute_instance(instance_id, profile, at.map(|at| at.start))?;
        created.put(Handle::new(Kind::ComputeInstance, gpu, instance_id, id))
    })
}

fn slots(gpu: &Gpu) -> u32 {
    gpu.model().profiles.last().map_or(0, Profile::slices)
}

fn in_mig_mode(sim: &State, device: Handle) -> Answer<Arc<Gpu>> {
    let gpu = device.read(sim, Kind::Gpu)?;
    Code::NOT_SUPPORTED.unless(gpu.mig_enabled)?;
    Ok(gpu)
}

fn listing_profiles(sim: &State, device: Handle) -> Answer<Arc<Gpu>> {
    if sim.node()?.driver.lists_profiles_with_mig_off() {
        device.read(sim, Kind::Gpu)
    } else {
        in_mig_mode(sim, device)
    }
}

fn profile(sim: &State, gpu: &Gpu, id: u32) -> Answer<&'static Profile> {
    let known = sim.node()?.driver.profile_constants();
    let mut profiles = gpu.model().profiles.iter();
    profiles
        .find(|profile| gpu.profile_id(profile) == id && profile.constant < known)
        .ok_or(Code::INVALID_ARGUMENT)
}

fn compute_profile(sim: &State, gpu: &Gpu, instance: &Instance, id: u32) -> Answer<ComputeProfile> {
    Code::INVALID_ARGUMENT.unless(id < sim.node()?.driver.compute_profile_constants())?;
    let profiles = gpu.model().compute_profiles(gpu.profile_of(instance));
    profiles.into_iter().find(|profile| profile.id == id).ok_or(Code::NOT_SUPPORTED)
}
