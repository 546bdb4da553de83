//! What goes wrong. Each schedule draws its own few kinds, so that rare pairs of them meet often.

use std::time::Duration;

use gpu_dra_agent::Event;
use gpu_dra_crds::NodeAllocationState;
use gpu_dra_kube::Kind;
use gpu_dra_nvml::EventKind;

use crate::clock::Clock;
use crate::hardware::{Gpu, Maker, positions};
use crate::world::World;

macro_rules! faults {
    ($($(#[$doc:meta])* $fault:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Fault {
            $($(#[$doc])* $fault,)*
        }

        impl Fault {
            pub const ALL: [Self; [$(Self::$fault),*].len()] = [$(Self::$fault),*];
        }
    };
}

faults! {
    /// Its calls that are under way may land after its successor has started.
    ControllerKilled,
    /// Another takes over. The old one wakes and works on for a while, as if it had no Lease to check.
    LeaderFrozen,
    /// One watch of the controller or of an agent delivers nothing for a while.
    StaleCache,
    WatchExpired,
    /// The caller sees a timeout, and the call lands all the same, perhaps much later.
    ReplyLost,
    ApiServerAway,
    /// The scheduler keeps pods off a node, for a reason that the controller cannot see.
    NodeRefused,
    AgentKilled,
    Reboot,
    /// The agent is killed, and the checkpoint and its spare copy are gone.
    CheckpointLost,
    DiskFull,
    /// Its container lives on for a while.
    PodForceDeleted,
    /// Sometimes the claim is then deleted under its pods.
    FinalizerRemoved,
    LedgerDeleted,
    /// The class, some parameters or a Node, which is created again later.
    ObjectDeleted,
    CutByHand,
    DestroyedByHand,
    /// Destroying an instance fails with `IN_USE` for a while.
    InstanceHeld,
    CreatesFail,
    GpuHung,
    Xid,
    MpsDaemonKilled,
    LayoutChanged,
}

/// The faults of one schedule.
pub(crate) struct Weather {
    faults: Vec<Fault>,
    /// The chance that one strikes at a write.
    severity: f64,
    strikes_left: usize,
}

impl Weather {
    pub fn new(clock: &mut Clock) -> Self {
        let share = clock.pick(&[0.1, 0.2, 0.5]);
        let mut faults: Vec<Fault> =
            Fault::ALL.into_iter().filter(|_| clock.chance(share)).collect();
        faults.extend(clock.pick(&[
            None,
            Some(Fault::ControllerKilled),
            Some(Fault::LeaderFrozen),
            Some(Fault::AgentKilled),
        ]));
        // The ledger's version is all that stops a leader which ignores its Lease, so it must not be reset under one.
        if faults.contains(&Fault::LeaderFrozen) && faults.contains(&Fault::LedgerDeleted) {
            let spared = clock.pick(&[Fault::LeaderFrozen, Fault::LedgerDeleted]);
            faults.retain(|&fault| fault != spared);
        }
        Self { faults, severity: clock.pick(&[0.03, 0.1, 0.25]), strikes_left: 12 }
    }
}

impl World {
    /// Called at every write, which is when a fault hurts most. Returns whether one is about to strike.
    pub fn tempt_fate(&mut self) -> bool {
        let Weather { faults, severity, strikes_left } = &mut self.weather;
        let is_due = self.clock.is_stormy && *strikes_left > 0 && self.clock.chance(*severity);
        let Some(fault) = is_due.then(|| self.clock.choose(faults.iter().copied())).flatten()
        else {
            return false;
        };
        *strikes_left -= 1;
        let time = self.clock.now
            + if self.clock.chance(0.5) { Duration::ZERO } else { self.clock.delay() };
        self.plan_strike(fault, time);
        // A mistake shows only if someone else wants the devices.
        if self.clock.chance(0.25) {
            self.clock.within(0..3000, Self::create_pod);
        }
        true
    }

    /// For a fault whose victim is rare, called when there is one.
    pub fn invite(&mut self, fault: Fault) {
        if self.weather.faults.contains(&fault) {
            let time = self.clock.time_within(0..8000);
            self.plan_strike(fault, time);
        }
    }

    fn plan_strike(&mut self, fault: Fault, time: Duration) {
        self.clock.at(time, move |world| {
            if world.clock.is_stormy && world.strike(fault).is_some() {
                *world.tally.faults.entry(fault).or_default() += 1;
            }
            Ok(())
        });
    }

    pub fn loses_a_reply(&mut self) -> bool {
        let is_lost = self.clock.is_stormy
            && self.weather.faults.contains(&Fault::ReplyLost)
            && self.clock.chance(0.15);
        if is_lost {
            *self.tally.faults.entry(Fault::ReplyLost).or_default() += 1;
        }
        is_lost
    }

    /// Does nothing and returns nothing if the fault has no victim.
    fn strike(&mut self, fault: Fault) -> Option<()> {
        let node = self.clock.below(self.nodes.len());
        let gpu = self.clock.below(self.nodes[node].gpus.len());
        let longest = self.clock.pick(&[2000, 10_000, 30_000]);
        let end = self.clock.time_within(100..longest);
        let leader = self.controllers.keys().next_back().copied();
        let kind =
            self.clock.pick(&[Kind::Claim, Kind::Claim, Kind::NodeState, Kind::Pod, Kind::Context]);
        note!(
            self,
            "FAULT {fault:?} ({}, GPU {gpu}, {kind:?}, until {end:.3?})",
            self.nodes[node].name
        );
        match fault {
            Fault::ControllerKilled => {
                self.controllers.remove(&leader?);
                self.elect_another();
            }
            Fault::LeaderFrozen => self.freeze(leader?, end),
            Fault::StaleCache if self.clock.chance(0.3) => {
                self.nodes[node].watch_stalled_until = end
            }
            Fault::StaleCache => {
                let controller = self.clock.choose(self.controllers.values_mut())?;
                controller.watches.get_mut(&kind)?.stalled_until = end;
            }
            Fault::WatchExpired => self.relist(leader?, kind),
            Fault::ReplyLost => return None,
            Fault::ApiServerAway => self.api.away_until = end,
            Fault::NodeRefused => self.nodes[node].refused_until = end,
            Fault::AgentKilled => self.kill_agent(node),
            Fault::Reboot => self.reboot(node),
            Fault::CheckpointLost => self.lose_checkpoint(node),
            Fault::DiskFull => self.nodes[node].disk_full_until = end,
            Fault::PodForceDeleted => {
                let pod = self.clock.choose(self.api.pods.keys().cloned())?;
                self.delete_pod(&pod, true);
            }
            Fault::FinalizerRemoved => self.remove_finalizer(end)?,
            Fault::LedgerDeleted => self.api.remove::<NodeAllocationState>(&self.nodes[node].name),
            Fault::ObjectDeleted => {
                let index = self.clock.below(self.api.fixtures.len());
                self.api.set_fixture(index, false);
                self.clock.at(end, move |world| {
                    world.api.set_fixture(index, true);
                    Ok(())
                });
            }
            Fault::CutByHand => self.cut_by_hand(node, gpu, end)?,
            Fault::DestroyedByHand => self.destroy_by_hand(node, gpu)?,
            Fault::InstanceHeld => {
                self.clock.choose(&mut self.nodes[node].gpus[gpu].instances)?.held_until = end
            }
            Fault::CreatesFail => self.nodes[node].gpus[gpu].creates_fail_until = end,
            Fault::GpuHung => self.nodes[node].gpus[gpu].hung_until = end,
            Fault::MpsDaemonKilled => drop(self.nodes[node].daemons.pop_first()?),
            Fault::LayoutChanged => self.change_layout(node)?,
            Fault::Xid => {
                let uuid = self.nodes[node].gpus[gpu].uuid.clone();
                // This one ends by itself, and no admin comes to repair a GPU here.
                self.tell_agent(node, Event::Fault { uuid, kind: EventKind::Xid(74) })
                    .then_some(())?;
            }
        }
        Some(())
    }

    fn elect_another(&mut self) {
        let longest = self.clock.pick(&[20, 2000, 15_000]);
        self.clock.within(0..longest, |world| {
            world.start_controller();
            Ok(())
        });
    }

    fn freeze(&mut self, leader: u64, thaw: Duration) {
        let Some(controller) =
            self.controllers.get_mut(&leader).filter(|it| it.frozen_until.is_zero())
        else {
            return;
        };
        controller.frozen_until = thaw;
        self.elect_another();
        let notices = thaw + Duration::from_millis(self.clock.pick(&[100, 3000, 10_000]));
        self.clock.at(notices, move |world| {
            note!(world, "controller {leader} stops");
            world.controllers.remove(&leader);
            Ok(())
        });
    }

    fn reboot(&mut self, index: usize) {
        self.kill_agent(index);
        self.reboot_kubelet(index);
        let node = &mut self.nodes[index];
        node.boots += 1;
        node.specs.clear();
        node.daemons.clear();
        node.has_forgotten = false;
        node.gpus.iter_mut().for_each(Gpu::reboot);
    }

    pub fn lose_checkpoint(&mut self, index: usize) {
        self.kill_agent(index);
        let node = &mut self.nodes[index];
        (node.checkpoint, node.has_forgotten) = (None, true);
        for instance in node
            .gpus
            .iter_mut()
            .flat_map(|gpu| &mut gpu.instances)
            .filter(|it| it.maker == Maker::Agent)
        {
            instance.maker = Maker::Forgotten;
        }
    }

    fn remove_finalizer(&mut self, cleanup: Duration) -> Option<()> {
        let protected = self
            .api
            .claims
            .iter()
            .filter(|(_, claim)| claim.metadata.finalizers.iter().flatten().count() > 0);
        let (name, mut claim) =
            self.clock.choose(protected).map(|(name, claim)| (name.clone(), claim.clone()))?;
        claim.metadata.finalizers = None;
        self.api.store_claim(claim);
        let deletes = self.clock.chance(0.5);
        note!(self, "{name} loses its finalizer; deleted: {deletes}");
        if deletes {
            self.api.delete_claim(&name);
            for pod in self.pods_naming(&name) {
                self.clock.at(cleanup, move |world| {
                    world.delete_pod(&pod, false);
                    Ok(())
                });
            }
        }
        Some(())
    }

    pub fn cut_by_hand(&mut self, node: usize, gpu: usize, busy_until: Duration) -> Option<()> {
        let gpu = &mut self.nodes[node].gpus[gpu];
        let profile = self.clock.choose(gpu.model.profiles)?;
        let at = self
            .clock
            .choose(positions(profile).filter(|at| !gpu.destroyed_by_hand.contains(at)))?;
        let position = gpu.cut(profile.name, at, Maker::Person).ok()?;
        gpu.fill(position, None).ok()?;
        if self.clock.chance(0.3) {
            gpu.instances[position].busy_until = busy_until;
        }
        note!(self, "someone cuts {:?} on {}", gpu.instances[position].visible, gpu.uuid);
        Some(())
    }

    /// The hardware would allow more, but a container that loses its device to a person breaks no promise of ours.
    fn destroy_by_hand(&mut self, node: usize, gpu: usize) -> Option<()> {
        let node = &mut self.nodes[node];
        let gpu = &mut node.gpus[gpu];
        let is_held = |serial| {
            node.kubelet.holds().any(|hold| (hold.gpu, hold.instance) == (gpu.index, Some(serial)))
        };
        let position = self
            .clock
            .choose((0..gpu.instances.len()).filter(|&it| !is_held(gpu.instances[it].serial)))?;
        let instance = gpu.instances.remove(position);
        gpu.destroyed_by_hand.push(instance.visible.placement);
        note!(self, "someone destroys {:?} on {}", instance.visible, gpu.uuid);
        Some(())
    }
}
