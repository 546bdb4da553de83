//! Picks each GPU's next step. A GPU does one thing at a time and never waits for another.

use gpu_dra_nvml::GpuInstance;

use super::gpus::{Gpu, Purpose, Switch, Task};
use super::needs::Need;
use super::{Agent, Turn};
use crate::checkpoint::{Cut, Owned, Record};
use crate::{GpuStep, Scan, Step};

/// All that could be done on one GPU now.
#[derive(Default)]
pub(super) struct Work<'a> {
    unwanted: Vec<Unwanted<'a>>,
    /// The next instance to make. There is one such intent at most, so an instance that has
    /// appeared after a crash has one explanation.
    intent: Option<Owned>,
    /// A step that the checkpoint on disk already answers for, and the uid of its claim.
    create: Option<(GpuStep, String)>,
    /// A step of the layout, and what to call it.
    pub layout: Option<(GpuStep, String)>,
    switch: Option<bool>,
    wants_processes: bool,
}

struct Unwanted<'a> {
    instance: &'a GpuInstance,
    /// The id of the one compute instance that is to go, if the rest is to stay.
    only: Option<u32>,
    purpose: Purpose,
}

impl Agent {
    pub(super) fn drive_gpus(&mut self, turn: &mut Turn) {
        for index in 0..self.gpus.len() {
            if self.gpus[index].task.is_none()
                && let Some((step, purpose)) = self.next_step(index, turn)
            {
                self.start_task(index, step, purpose, turn);
            }
            let gpu = &mut self.gpus[index];
            gpu.just_read = None;
            let overdue = |task: &Task| turn.reached(task.since + self.config.nvml_timeout);
            if !gpu.is_hung && gpu.task.as_ref().is_some_and(overdue) {
                gpu.is_hung = true;
                self.report.touch(turn.now);
            }
        }
    }

    fn start_task(&mut self, index: usize, step: GpuStep, purpose: Purpose, turn: &mut Turn) {
        let ticket = self.ticket();
        let gpu = &mut self.gpus[index];
        match &step {
            GpuStep::Scan => gpu.needs_scan = false,
            GpuStep::CreateGpuInstance(..) | GpuStep::CreatePart(..) => {
                gpu.intent_is_untried = !matches!(purpose, Purpose::Claim(_));
            }
            GpuStep::DestroyComputeInstance(it, device) => {
                gpu.dismantling = Some((it.id, Some(*device)))
            }
            GpuStep::DestroyGpuInstance(it) => gpu.dismantling = Some((it.id, None)),
            GpuStep::SetMigMode(enabled) => {
                gpu.switch = Some(Switch { enabled: *enabled, error: None })
            }
            _ => {}
        }
        gpu.task = Some(Task { step: step.clone(), purpose, ticket, since: turn.now.elapsed });
        turn.start(Step::Gpu { index: index as u32, step });
    }

    fn next_step(&mut self, index: usize, turn: &mut Turn) -> Option<(GpuStep, Purpose)> {
        let gpu = &self.gpus[index];
        if let Some(scan) = gpu.scan.as_ref().filter(|_| !gpu.needs_scan && gpu.failure.is_none()) {
            // A released instance that the layout wants just as it is stays, and is the layout's.
            if let Some(plan) = self.layout.gpu(scan).filter(|plan| plan.is_done()) {
                self.checkpoint
                    .disown(&plan.uuid, |it| plan.target.holds(&it.profile, it.placement));
            }
            let mut work = self.work(gpu, scan, turn);
            let intent = work.intent.take();
            let step = work.first_step(gpu, intent.is_some() && self.journal.error().is_none());
            self.checkpoint.intend(&scan.info.uuid, intent);
            if step.is_some() {
                return step;
            }
        }
        // Only a scan brings the GPU back, and a slow one is scanned too seldom for that.
        let retry = gpu.create_broken.filter(|_| gpu.failure.is_none()).map(|(until, _)| until);
        let due = retry.map_or(gpu.next_scan, |until| until.min(gpu.next_scan));
        (gpu.needs_scan || turn.reached(due)).then_some((GpuStep::Scan, Purpose::Upkeep))
    }

    fn work<'a>(&'a self, gpu: &Gpu, scan: &'a Scan, turn: &mut Turn) -> Work<'a> {
        let uuid = &scan.info.uuid;
        let mut work = Work {
            switch: self.next_switch(gpu, scan),
            wants_processes: self.wants_processes(uuid, gpu.processes_as_of),
            ..Work::default()
        };
        for owned in self.checkpoint.owned_on(uuid) {
            let Some(instance) = scan.instances.iter().find(|it| Some(it.id) == owned.id) else {
                continue;
            };
            if !self.checkpoint.is_held(owned) {
                work.remove(instance, None);
            } else if let Some(part) = self.checkpoint.released_part(owned) {
                work.remove(instance, part.id);
            }
        }
        for cut in self.checkpoint.cuts_on(uuid) {
            let record = &self.checkpoint.claims[&cut.claim.uid];
            match self.need(&cut, gpu, scan) {
                Ok(Need::Processes) => work.wants_processes = true,
                Ok(Need::Nothing(..)) | Err(_) => {}
                Ok(need)
                    if self.is_wanted(record)
                        && turn.reached(self.progress[&cut.claim.uid].create.at) =>
                {
                    self.meet(need, &cut, record, &mut work);
                }
                Ok(_) => {}
            }
        }
        self.idle_freed(scan).for_each(|instance| work.remove(instance, None));
        self.layout_work(&mut work, gpu, scan, turn);
        let is_ours = |it: &Unwanted| self.checkpoint.owner(uuid, it.instance.id).is_some();
        let is_tidying =
            work.create.is_none() && work.layout.is_none() && work.unwanted.iter().all(is_ours);
        if !is_tidying && self.has_stale_specs() {
            (work.create, work.layout) = (None, None);
            work.unwanted.retain(is_ours);
        }
        let is_due = |it: &Unwanted| {
            gpu.stuck.get(&it.instance.id).is_none_or(|retry| turn.reached(retry.at))
        };
        work.unwanted.retain(is_due);
        work
    }

    /// Nothing is changed for a claim before the checkpoint on disk says that it is ours.
    fn meet<'a>(&self, need: Need<'a>, cut: &Cut, record: &Record, work: &mut Work<'a>) {
        let uid = || cut.claim.uid.clone();
        let (step, intent) = match need {
            Need::Room(instance) if self.journal.has_record(record) => {
                return work.remove(instance, None);
            }
            Need::Filling(bare, owned) if self.journal.has_instance(owned) => {
                work.create = Some((GpuStep::CreateComputeInstance(bare.clone()), uid()));
                return;
            }
            Need::GpuInstance(profile, at) => {
                (GpuStep::CreateGpuInstance(profile.clone(), at), self.checkpoint.intent_for(cut))
            }
            Need::Part(instance, at, intent) => (GpuStep::CreatePart(instance.clone(), at), intent),
            _ => return,
        };
        if work.intent.is_none() && self.journal.has_instance(work.intent.insert(intent)) {
            work.create.get_or_insert((step, uid()));
        }
    }

    /// A record alone may be a leftover, so something must show that the claim is still wanted.
    pub(super) fn is_wanted(&self, record: &Record) -> bool {
        let is_called = || self.calls.values().any(|call| call.claim == record.claim_info);
        self.progress[&record.claim_info.uid].release.is_none()
            && self.is_allocated(record).unwrap_or_else(is_called)
    }
}

impl<'a> Work<'a> {
    fn remove(&mut self, instance: &'a GpuInstance, only: Option<u32>) {
        self.unwanted.push(Unwanted { instance, only, purpose: Purpose::Upkeep });
    }

    pub fn remove_for_layout(
        &mut self,
        step: impl ToString,
        instance: &'a GpuInstance,
        only: Option<u32>,
    ) -> Option<()> {
        self.unwanted.push(Unwanted { instance, only, purpose: Purpose::Layout(step.to_string()) });
        Some(())
    }

    /// Destroying comes before creating, since it frees engines as well as slices. Retries come
    /// last, or an instance that is stuck on a slow GPU would stop all else.
    fn first_step(self, gpu: &Gpu, creates_soon: bool) -> Option<(GpuStep, Purpose)> {
        let read = |it: &Unwanted| (GpuStep::ReadInstance(it.instance.id), Purpose::Upkeep);
        if let Some(it) = self.unwanted.iter().find(|it| gpu.just_read == Some(it.instance.id)) {
            let step =
                match it.only.or(it.instance.compute_instances.first().map(|device| device.id)) {
                    Some(device) => GpuStep::DestroyComputeInstance(it.instance.clone(), device),
                    None => GpuStep::DestroyGpuInstance(it.instance.clone()),
                };
            return Some((step, it.purpose.clone()));
        }
        (self.wants_processes.then_some((GpuStep::ListProcesses, Purpose::Upkeep)))
            .or(self.unwanted.iter().find(|it| !gpu.stuck.contains_key(&it.instance.id)).map(read))
            .or(self.switch.map(|enabled| (GpuStep::SetMigMode(enabled), Purpose::Upkeep)))
            .or(self.create.map(|(step, uid)| (step, Purpose::Claim(uid))))
            .or(self.layout.map(|(step, name)| (step, Purpose::Layout(name))))
            .or(self.unwanted.first().filter(|_| !creates_soon).map(read))
    }
}
