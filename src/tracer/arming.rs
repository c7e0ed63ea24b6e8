//! Which probes are armed at any moment.
//!
//! Most probes matter only while some task is inside a recorded call. Arming a hundred thousand of them for each such
//! call would cost more than the call, so they are armed once, and afterwards lifted only as they prove to be in the
//! way: code that runs outside recorded calls soon runs free, and the next call has just that much to arm again.

use guestgraph_vmm::Vm;
use guestgraph_vmm::breakpoint::{Breakpoints, ProbeId};

use crate::probes::{Probe, Role, When};

/// Lifting stops every vCPU, so it waits for this many useless hits in a row.
const PATIENCE: usize = 64;

#[derive(Default)]
pub struct Arming {
    /// To be armed when a task next enters a recorded call.
    waiting: Vec<ProbeId>,
    /// Hit since a task was last inside one.
    in_the_way: Vec<ProbeId>,
    watching_patches: bool,
}

fn ids<'a>(probes: &'a [Probe], wanted: impl Fn(&Probe) -> bool + 'a) -> impl Iterator<Item = ProbeId> {
    (0..).zip(probes).filter(move |(_, probe)| wanted(probe)).map(|(id, _)| id)
}

fn arm(engine: &mut Breakpoints, vm: &Vm, ids: impl IntoIterator<Item = ProbeId>) {
    let paused = vm.pause();
    for id in ids {
        engine.arm(&paused, id);
    }
}

fn ends_patch(probe: &Probe) -> bool {
    matches!(probe.role, Role::Exit { ends_patch: true })
}

impl Arming {
    /// Arms what is needed from the start.
    pub fn new(probes: &[Probe], engine: &mut Breakpoints, vm: &Vm) -> Self {
        let mut arming = Self { in_the_way: Vec::with_capacity(PATIENCE), ..Self::default() };
        arming.change(probes, engine, vm, false);
        arming
    }

    /// The same probes are wanted at other times now. `inside` says whether any task is inside a recorded call.
    pub fn change(&mut self, probes: &[Probe], engine: &mut Breakpoints, vm: &Vm, inside: bool) {
        let paused = vm.pause();
        self.waiting.clear();
        self.in_the_way.clear();
        for (id, probe) in (0..).zip(probes) {
            match probe.when {
                When::Always => _ = engine.arm(&paused, id),
                When::OnceStarted | When::Inside => self.waiting.push(id),
                When::OnceLifted if self.watching_patches => {}
                When::OnceLifted | When::Never => engine.disarm(&paused, id),
            }
        }
        if inside {
            self.arm_for_call(engine, vm);
        }
    }

    /// Whether [`Self::arm_for_call`] has anything to do.
    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// A task is entering a recorded call.
    pub fn arm_for_call(&mut self, engine: &mut Breakpoints, vm: &Vm) {
        arm(engine, vm, self.waiting.drain(..));
    }

    /// Call after each hit, with whether any task is now inside a recorded call.
    pub fn after_hit(&mut self, probes: &[Probe], engine: &mut Breakpoints, vm: &Vm, id: ProbeId, inside: bool) {
        if inside {
            return self.in_the_way.clear();
        }
        let probe = &probes[id as usize];
        if probe.when == When::Inside && !(self.watching_patches && ends_patch(probe)) {
            self.in_the_way.push(id);
        }
        if self.in_the_way.len() == PATIENCE {
            let paused = vm.pause();
            self.in_the_way.iter().for_each(|&id| engine.disarm(&paused, id));
            self.waiting.append(&mut self.in_the_way);
        }
    }

    /// The guest has overwritten a probe, so from now on the returns of its patching functions are wanted.
    pub fn watch_patches(&mut self, probes: &[Probe], engine: &mut Breakpoints, vm: &Vm) {
        if !std::mem::replace(&mut self.watching_patches, true) {
            self.in_the_way.clear();
            arm(engine, vm, ids(probes, ends_patch));
        }
    }

    /// Lifts everything but the return stub, which frames may still be pointing at.
    pub fn disarm_all(&mut self, probes: &[Probe], engine: &mut Breakpoints, vm: &Vm) {
        let paused = vm.pause();
        ids(probes, |probe| !matches!(probe.role, Role::ReturnStub)).for_each(|id| engine.disarm(&paused, id));
    }
}
