//! The kubelet and the container runtime. A pod has one container, which names all of its claims.

use std::collections::BTreeMap;

use gpu_dra_agent::{Device, Event, decode_handle};
use gpu_dra_crds::ClaimInfo;
use gpu_dra_crds::classic::ResourceClaim;
use gpu_dra_nvml::ComputeInstance;

use crate::api::{NAMESPACE, Pod, name_of, uid_of};
use crate::hardware::Instance;
use crate::promises::Verdict;
use crate::world::World;

#[derive(Default)]
pub(crate) struct Kubelet {
    /// By the pod's name. A force-deleted pod stays here until its container ends.
    pub pods: BTreeMap<String, Worker>,
    /// Prepare calls under way, by number.
    pub calls: BTreeMap<u64, Caller>,
}

#[derive(Default)]
pub(crate) struct Worker {
    /// The uids of the claims that were last prepared for it.
    claims: Vec<String>,
    is_prepared: bool,
    is_stopping: bool,
    pub container: Option<Container>,
}

pub(crate) enum Caller {
    Pod(String),
    /// A check that the claim with this name can be prepared.
    Probe(String),
}

pub(crate) struct Container {
    pub holds: Vec<Hold>,
    /// Only then can NVML see it, and only then does the hardware refuse to destroy its instance.
    runs_cuda: bool,
}

/// A device that a container got through a claim's CDI spec.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Hold {
    pub claim: String,
    pub gpu: u32,
    /// The instance's serial, or none for the whole GPU.
    pub instance: Option<u32>,
    /// Its compute instance. An uninitialized slice has none.
    pub device: Option<ComputeInstance>,
}

impl Hold {
    /// Whether it has this compute instance or, with none named, anything of the instance. The GPU is the same.
    pub fn is_on(&self, instance: &Instance, device: Option<u32>) -> bool {
        self.instance == Some(instance.serial)
            && (device.is_none() || self.device.as_ref().map(|it| it.id) == device)
    }
}

impl Kubelet {
    fn containers(&self) -> impl Iterator<Item = &Container> {
        self.pods.values().filter_map(|worker| worker.container.as_ref())
    }

    pub fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.containers().flat_map(|container| &container.holds)
    }

    pub fn cuda_users(&self, gpu: u32) -> Vec<Hold> {
        let holds = self
            .containers()
            .filter(|container| container.runs_cuda)
            .flat_map(|container| &container.holds);
        holds.filter(|hold| hold.gpu == gpu).cloned().collect()
    }
}

impl World {
    pub fn node_named(&self, name: &str) -> usize {
        self.nodes
            .iter()
            .position(|node| node.name == name)
            .expect("only the model's nodes are named")
    }

    fn node_of_pod(&self, pod: &str) -> Option<usize> {
        self.nodes.iter().position(|node| node.kubelet.pods.contains_key(pod))
    }

    pub fn is_running(&self, pod: &str) -> bool {
        self.nodes
            .iter()
            .any(|node| node.kubelet.pods.get(pod).is_some_and(|worker| worker.container.is_some()))
    }

    pub fn admit_pod(&mut self, name: &str) {
        let Some(node) = self.api.pods[name].node.as_deref().map(|node| self.node_named(node))
        else {
            return;
        };
        self.nodes[node].kubelet.pods.insert(name.into(), Worker::default());
        let name = name.to_owned();
        self.clock.soon(move |world| world.sync_pod(node, name));
    }

    /// Takes the pod one step towards running, and comes back for as long as the pod is there.
    fn sync_pod(&mut self, node: usize, name: String) -> Verdict {
        let kubelet = &self.nodes[node].kubelet;
        let Some(worker) = kubelet.pods.get(&name).filter(|worker| !worker.is_stopping) else {
            return Ok(());
        };
        let is_calling =
            kubelet.calls.values().any(|caller| matches!(caller, Caller::Pod(pod) if *pod == name));
        if worker.container.is_none() && !is_calling {
            if worker.is_prepared {
                self.start_container(node, &name)?;
            } else {
                self.prepare_pod(node, &name);
            }
        }
        let pause = if self.is_running(&name) { 3000..6000 } else { 10..1500 };
        self.clock.within(pause, move |world| world.sync_pod(node, name));
        Ok(())
    }

    fn prepare_pod(&mut self, node: usize, name: &str) {
        let Some(pod) = self.api.pods.get(name) else { return };
        let reserved = |(_, claim): &(String, String)| {
            let claim = self.api.claims.get(claim)?;
            claim
                .status
                .reserved_for
                .iter()
                .any(|consumer| consumer.name == name)
                .then(|| claim.clone())
        };
        let Some(claims) = pod.claims.iter().map(reserved).collect::<Option<Vec<_>>>() else {
            return;
        };
        if let Some(worker) = self.nodes[node].kubelet.pods.get_mut(name) {
            worker.claims = claims.iter().map(|claim| uid_of(&claim.metadata).into()).collect();
            // Any call that fails takes this back.
            worker.is_prepared = true;
        }
        claims.iter().for_each(|claim| self.prepare(node, claim, Caller::Pod(name.into())));
    }

    pub fn prepare(&mut self, node: usize, claim: &ResourceClaim, caller: Caller) {
        let mut handles =
            claim.status.allocation.iter().flat_map(|allocation| &allocation.resource_handles);
        let handle = handles
            .next()
            .filter(|_| !self.api.is_v1)
            .and_then(|handle| decode_handle(&handle.data).expect("the agent reads every handle"));
        let (name, uid) = (name_of(&claim.metadata).into(), uid_of(&claim.metadata).into());
        let (call, claim) =
            (self.clock.serial(), ClaimInfo { name, namespace: NAMESPACE.into(), uid });
        self.nodes[node].kubelet.calls.insert(call, caller);
        self.clock.soon(move |world| {
            if !world.nodes[node].kubelet.calls.contains_key(&call) {
                return Ok(());
            }
            note!(world, "kubelet {}: call {call} prepares {}", world.nodes[node].name, claim.uid);
            match world.tell_agent(node, Event::Prepare { call, claim, handle }) {
                true => Ok(()),
                false => world.prepare_answered(node, call, Err("no agent is running".into())),
            }
        });
    }

    pub fn prepare_answered(
        &mut self,
        node: usize,
        call: u64,
        result: Result<(), String>,
    ) -> Verdict {
        let kubelet = &mut self.nodes[node].kubelet;
        match (kubelet.calls.remove(&call), result) {
            (Some(Caller::Probe(claim)), result) => return self.check_probe(node, &claim, result),
            (Some(Caller::Pod(pod)), Err(_)) => {
                kubelet.pods.get_mut(&pod).into_iter().for_each(|it| it.is_prepared = false)
            }
            _ => {}
        }
        Ok(())
    }

    pub fn fail_kubelet_calls(&mut self, node: usize) {
        let kubelet = &mut self.nodes[node].kubelet;
        for caller in std::mem::take(&mut kubelet.calls).into_values() {
            if let Caller::Pod(pod) = caller {
                kubelet
                    .pods
                    .get_mut(&pod)
                    .into_iter()
                    .for_each(|worker| worker.is_prepared = false);
            }
        }
    }

    /// The runtime gives the container whatever the CDI specs name at this moment.
    fn start_container(&mut self, index: usize, name: &str) -> Verdict {
        let node = &self.nodes[index];
        let resolve = |claim: &String, device: &Device| {
            let gpu = &node.gpus[device.gpu_minor as usize];
            let mut hold =
                Hold { claim: claim.clone(), gpu: gpu.index, instance: None, device: None };
            if let Some(id) = device.gpu_instance {
                let Instance { serial, visible, .. } = gpu.with_id(id)?;
                hold.instance = Some(*serial);
                if let Some(id) = device.compute_instance {
                    hold.device =
                        Some(visible.compute_instances.iter().find(|it| it.id == id)?.clone());
                }
            }
            Some(hold)
        };
        let of_claim =
            |claim| node.specs.get(claim)?.iter().map(|device| resolve(claim, device)).collect();
        let holds: Option<Vec<Vec<Hold>>> =
            node.kubelet.pods[name].claims.iter().map(of_claim).collect();
        let container = holds
            .map(|holds| Container { holds: holds.concat(), runs_cuda: self.clock.chance(0.5) });
        if let Some(container) = &container {
            note!(self, "kubelet {}: {name} starts with {:?}", node.name, container.holds);
            self.tally.containers_started += 1;
            self.check_start(index, &container.holds)?;
        }
        // A container that cannot start is tried again, with or without another prepare.
        let stays_prepared = container.is_some() || self.clock.chance(0.7);
        if let Some(worker) = self.nodes[index].kubelet.pods.get_mut(name) {
            (worker.container, worker.is_prepared) = (container, stays_prepared);
        }
        Ok(())
    }

    /// All containers are gone. The kubelet may start them again without preparing their claims.
    pub fn reboot_kubelet(&mut self, node: usize) {
        for worker in self.nodes[node].kubelet.pods.values_mut() {
            worker.container = None;
            worker.is_prepared &= self.clock.chance(0.5);
        }
    }

    pub fn delete_pod(&mut self, name: &str, by_force: bool) {
        if !self
            .api
            .pods
            .get(name)
            .is_some_and(|pod| by_force || pod.metadata.deletion_timestamp.is_none())
        {
            return;
        }
        note!(self, "{name} is deleted{}", if by_force { " by force" } else { "" });
        let node = self.node_of_pod(name);
        match node.filter(|_| !by_force) {
            Some(_) => self.api.edit(name, |pod: &mut Pod| {
                pod.metadata.deletion_timestamp.clone_from(&pod.metadata.creation_timestamp);
            }),
            None => self.api.remove::<Pod>(name),
        }
        if let Some(node) = node {
            let (name, grace) = (name.to_owned(), if by_force { 0..25_000 } else { 0..1000 });
            self.clock.within(grace, move |world| world.stop_pod(node, name));
        }
    }

    fn stop_pod(&mut self, node: usize, name: String) -> Verdict {
        let has_agent = self.nodes[node].agent.is_some();
        let kubelet = &mut self.nodes[node].kubelet;
        let Some(worker) = kubelet.pods.get_mut(&name) else { return Ok(()) };
        if worker.container.take().is_some() {
            note!(self, "the container of {name} ends");
        }
        worker.is_stopping = true;
        // Unprepare may never come, for example after a restart of the kubelet.
        let unprepares = !self.clock.chance(0.15);
        if unprepares && !has_agent {
            self.clock.within(500..2000, move |world| world.stop_pod(node, name));
            return Ok(());
        }
        let mut claims = kubelet.pods.remove(&name).map_or(Vec::new(), |worker| worker.claims);
        claims.retain(|uid| {
            unprepares && kubelet.pods.values().all(|other| !other.claims.contains(uid))
        });
        for uid in claims {
            self.tell_agent(node, Event::Unprepare { uid });
        }
        self.api.remove::<Pod>(&name);
        Ok(())
    }
}
