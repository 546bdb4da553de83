//! Controller processes: the real [`Allocator`] behind slow watches and unreliable calls.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use gpu_dra_crds::DraApi;
use gpu_dra_crds::names::RESERVED_ANNOTATION;
use gpu_dra_engine::Target;
use gpu_dra_kube::{Allocator, Call, Change, Kind, Reply};

use crate::promises::{Promise, Verdict};
use crate::world::World;
use crate::{describe, v1};

pub(crate) struct Controller {
    allocator: Allocator,
    pub frozen_until: Duration,
    /// Another has started since, so a real one would find its Lease gone and send nothing.
    is_deposed: bool,
    /// Each watch keeps its own order, and none keeps step with another.
    pub watches: BTreeMap<Kind, Watch>,
    alarm: Option<Duration>,
}

#[derive(Default)]
pub(crate) struct Watch {
    pub stalled_until: Duration,
    pending: VecDeque<Change>,
}

impl World {
    pub fn start_controller(&mut self) {
        let id = self.clock.serial();
        note!(self, "controller {id} starts");
        self.controllers.values_mut().for_each(|it| it.is_deposed = true);
        let api = if self.api.is_v1 { DraApi::V1 } else { DraApi::Classic };
        let allocator = Allocator::new(api, self.settings.clone());
        let watches = BTreeMap::new();
        self.controllers.insert(
            id,
            Controller {
                allocator,
                frozen_until: Duration::ZERO,
                is_deposed: false,
                watches,
                alarm: None,
            },
        );
        for &kind in Kind::of(api, self.settings.mode) {
            self.clock.soon(move |world| {
                world.relist(id, kind);
                Ok(())
            });
        }
    }

    /// A moved pod's new place is kept for a while, even if no replacement comes.
    pub fn reserved_room(&mut self) -> Option<String> {
        let is_kept = self.controllers.values_mut().any(|it| it.allocator.engine().has_plans());
        let mut annotations = self.api.states.values().flat_map(|it| &it.metadata.annotations);
        (is_kept || annotations.any(|all| all.contains_key(RESERVED_ANNOTATION)))
            .then(|| "reserved room".into())
    }

    /// Starts a watch afresh. What it had not delivered is lost.
    pub fn relist(&mut self, id: u64, kind: Kind) {
        let Some(controller) = self.controllers.get_mut(&id) else { return };
        controller.watches.entry(kind).or_default().pending =
            [Change::Listed(kind, self.api.list(kind))].into();
        self.clock.soon(move |world| world.deliver(id, kind));
    }

    pub fn tell_controllers(&mut self, kind: Kind, change: &Change) {
        for (&id, controller) in &mut self.controllers {
            if let Some(watch) = controller.watches.get_mut(&kind) {
                watch.pending.push_back(change.clone());
                self.clock.soon(move |world| world.deliver(id, kind));
            }
        }
    }

    fn deliver(&mut self, id: u64, kind: Kind) -> Verdict {
        let Some(controller) = self.controllers.get_mut(&id) else { return Ok(()) };
        let watch = controller.watches.entry(kind).or_default();
        let resumes = controller.frozen_until.max(watch.stalled_until).max(self.api.away_until);
        if resumes > self.clock.now {
            let time = resumes + self.clock.delay();
            self.clock.at(time, move |world| world.deliver(id, kind));
        } else if let Some(change) = watch.pending.pop_front() {
            note!(self, "controller {id} sees {}", describe::change(&change));
            let change = if self.api.is_v1 { v1::served_change(change) } else { change };
            controller.allocator.observe(change, self.clock.now);
            self.let_controller_decide(id);
        }
        Ok(())
    }

    fn let_controller_decide(&mut self, id: u64) {
        let Some(controller) = self.controllers.get_mut(&id) else { return };
        let calls = controller.allocator.decide(self.clock.now);
        if let Some(time) = controller.allocator.next_deadline()
            && controller.alarm.is_none_or(|alarm| time < alarm)
        {
            controller.alarm = Some(time);
            self.when_awake(id, time, move |controller, _| {
                controller.alarm.take_if(|alarm| *alarm == time).is_some()
            });
        }
        calls.into_iter().for_each(|call| self.send(id, call));
    }

    /// Does something to a controller at this time or once it thaws, and lets it decide if that returns true.
    fn when_awake(
        &mut self,
        id: u64,
        time: Duration,
        act: impl FnOnce(&mut Controller, Duration) -> bool + 'static,
    ) {
        self.clock.at(time, move |world| {
            let Some(controller) = world.controllers.get_mut(&id) else { return Ok(()) };
            if controller.frozen_until > world.clock.now {
                let thaw = controller.frozen_until + world.clock.delay();
                world.when_awake(id, thaw, act);
            } else if act(controller, world.clock.now) {
                world.let_controller_decide(id);
            }
            Ok(())
        });
    }

    /// A call that has been sent lands even if its sender has given up on it, or died.
    fn send(&mut self, id: u64, call: Call) {
        if self.controllers.get(&id).is_some_and(|it| it.is_deposed) {
            self.excuse_the_limit();
        }
        let is_lost = self.loses_a_reply();
        if is_lost {
            self.answer(id, call.target.clone(), Reply::Failed { retry_after: None });
        }
        let meets_fault = !matches!(call.target, Target::Parameters(..)) && self.tempt_fate();
        // A write that outlasts the fault is the one that a fence has to stop.
        let lands = match meets_fault && self.clock.chance(0.5) {
            true => self.clock.time_within(0..20_000),
            false => self.clock.now + self.clock.delay(),
        };
        self.clock.at(lands, move |world| {
            let reply = match world.api.away_until > world.clock.now {
                true => Reply::Failed {
                    retry_after: world.clock.pick(&[None, Some(Duration::from_secs(1))]),
                },
                false => match &call.target {
                    Target::Eviction(victim) => world.evict(victim)?,
                    _ => world.api.serve(&call),
                },
            };
            note!(world, "controller {id}: {}: {}", describe::call(&call), describe::reply(&reply));
            if let (Reply::Refused(why), false) = (&reply, world.api.ignores_versions) {
                return Err(
                    Promise::ValidWrites.broken(format!("{}: {why}", describe::call(&call)))
                );
            }
            if !is_lost {
                world.answer(id, call.target, reply);
            }
            Ok(())
        });
    }

    fn answer(&mut self, id: u64, target: Target, reply: Reply) {
        let time = self.clock.now + self.clock.delay();
        let reply = match reply {
            Reply::Object(object) if self.api.is_v1 => Reply::Object(v1::served(object)),
            other => other,
        };
        self.when_awake(id, time, move |controller, now| {
            controller.allocator.completed(&target, reply, now);
            true
        });
    }
}
