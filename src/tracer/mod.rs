//! Turns probe hits into the graph.

mod arming;
mod output;
mod tasks;

use std::time::{Duration, Instant};

use guestgraph_graph::builder::{At, Builder, Entry, Stack};
use guestgraph_graph::{Comm, Identity, Nanos, Summary};
use guestgraph_guest::Prologue;
use guestgraph_guest::tasks::{Cpu, Layout};
use guestgraph_vmm::breakpoint::{Breakpoints, Hit, Kind, ProbeId};
use guestgraph_vmm::{Error, PhysAddr, SlowClock, Speed, Vcpu, VirtAddr, Vm};

use self::arming::Arming;
pub use self::output::Output;
use self::tasks::Tasks;
use crate::plan::Tracing;
use crate::probes::{Hook, Role};

/// Where a running kernel is.
#[derive(Clone, Copy)]
pub struct Placement {
    /// How far it is from its link address.
    pub slide: u64,
    /// The physical address of its text.
    pub text: PhysAddr,
}

pub struct Tracer<'a> {
    tracing: &'a Tracing,
    slide: u64,
    layout: Layout,
    engine: Breakpoints,
    arming: Arming<'a>,
    clock: SlowClock,
    tasks: Tasks,
    builder: Builder,
    /// The frame of the guest's latest call to a function that patches text, until that returns.
    patching: Option<VirtAddr>,
    stopped: bool,
    /// The counts that the trace ends with.
    totals: Summary,
    since: Instant,
}

struct Stopped<'a, 'b>(&'a Vcpu<'b>);

impl Cpu for Stopped<'_, '_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.0.read(VirtAddr(address), into)
    }

    fn gs_base(&self) -> u64 {
        self.0.gs_base()
    }

    fn exception_stacks(&self) -> [u64; 7] {
        self.0.exception_stacks()
    }
}

impl<'a> Tracer<'a> {
    /// Guards the kernel's text, and arms the first probes.
    pub fn new(
        tracing: &'a Tracing,
        vm: &Vm,
        Placement { slide, text }: Placement,
        speed: Speed,
    ) -> Result<Self, Error> {
        let kernel = &tracing.kernel;
        let entry = if kernel.prologue() == Prologue::Fentry { Kind::Entry } else { Kind::EntryAfterPrologue };
        let sites = tracing.probes.iter().map(|probe| {
            let kind = match probe.role {
                Role::Entry { .. } => entry,
                Role::Exit { .. } => Kind::Exit,
                Role::ReturnStub => Kind::ReturnStub,
            };
            (VirtAddr(probe.address) + slide, kind)
        });
        let extent = VirtAddr(kernel.text().start) + slide..VirtAddr(kernel.text().end) + slide;
        let mut engine = Breakpoints::new(vm, &vm.pause(), extent, text, sites)?;
        Ok(Self {
            tracing,
            slide,
            layout: kernel.tasks().slid(slide),
            arming: Arming::new(&tracing.probes, &mut engine, vm),
            engine,
            clock: SlowClock::new(vm, speed),
            tasks: Tasks::default(),
            builder: Builder::new(tracing.max_depth),
            patching: None,
            stopped: false,
            totals: Summary::default(),
            since: Instant::now(),
        })
    }

    pub fn port_write(&mut self, vcpu: &mut Vcpu<'_>, port: u16, output: &mut Output) -> Result<(), Error> {
        let Some(hit) = self.engine.hit(vcpu, port).filter(|_| !self.stopped) else { return Ok(()) };
        self.totals.vm_exits += 1;
        let (probe, slot, return_address) = match hit {
            Hit::Entry { probe, slot, return_address } => (probe, slot, Some(return_address)),
            Hit::Exit { probe, slot } => (probe, slot, None),
            Hit::Lost => {
                output.lost(vcpu.index());
                return Ok(());
            }
            Hit::Stale => return Ok(()),
        };
        if self.arming.is_waiting()
            && matches!(self.tracing.probes[probe as usize].role, Role::Entry { root: true, .. })
        {
            // This can take longer than a tick. It must neither count towards the call nor bring an interrupt into it.
            self.clock.expect_hits(vcpu.vm())?;
            self.arming.arm_for_call(&mut self.engine, vcpu.vm());
            self.clock.expect_hits(vcpu.vm())?;
        }
        let now = Instant::now();
        if self.record(vcpu, (now - output.epoch()).into(), probe, slot, return_address, output).is_none() {
            output.lost(vcpu.index());
        }
        if return_address.is_none() && self.patching.take_if(|frame| *frame == slot).is_some() {
            self.engine.rearm_lifted(vcpu.vm());
        }
        self.arming.after_hit(&mut self.engine, vcpu.vm(), probe, self.builder.any_open());
        self.clock.hit(vcpu, now)
    }

    /// Takes an entry, or an exit if there is no return address. `None` if the guest's state is not what it should be.
    fn record(
        &mut self,
        vcpu: &Vcpu<'_>,
        time: Nanos,
        probe: ProbeId,
        slot: VirtAddr,
        return_address: Option<VirtAddr>,
        output: &mut Output,
    ) -> Option<()> {
        let (state, cpu, sink) = (Stopped(vcpu), vcpu.index(), &mut output.sink(self.tracing, self.slide));
        let site = self.tracing.probes[probe as usize];
        let (root, shown, hook) = match site.role {
            Role::Entry { root, shown, hook, .. } => (root, shown, hook),
            Role::Exit { .. } | Role::ReturnStub => (false, false, None),
        };
        if hook == Some(Hook::Patcher) && self.engine.swap_return(vcpu, slot) {
            self.patching = Some(slot);
        }

        let place = self.layout.locate(&state, slot.0)?;
        while let Some(dead) = self.tasks.bury(cpu, &place, hook == Some(Hook::Birth)) {
            self.builder.end_task(&dead, sink);
        }
        if hook == Some(Hook::Birth) && place.other_stack.is_none() {
            // What the stack's last owner left. Its death is only inferred, and to forget a live frame would crash the
            // guest; but nothing below a running frame is live.
            self.engine.forget_stack(VirtAddr(place.task_stack)..slot);
        }
        let known = if root { Some(self.tasks.known_or_new(&place)) } else { self.tasks.known(&place) };
        let Some(task) = known else { return Some(()) };
        let at = At { time, cpu, task, stack: place.other_stack.map_or(Stack::Own, Stack::Other), slot: slot.0 };
        self.tasks.saw(&place, at, hook == Some(Hook::Death));

        let Some(VirtAddr(return_address)) = return_address else {
            self.builder.exit(&at, sink);
            return Some(());
        };
        let kernel = &self.tracing.kernel;
        let irq = self.layout.in_interrupt(&state)
            || kernel.is_irq_text(site.address)
            || kernel.is_irq_text(return_address.wrapping_sub(self.slide));
        let identity =
            self.layout.identity(&state, place.task).map(|(pid, comm)| Identity { pid, comm: Comm::new(&comm) });
        let opened = self.builder.enter(&Entry { at, site: probe, return_address, identity, irq, root, shown }, sink);
        (!opened || self.engine.swap_return(vcpu, slot)).then_some(())
    }

    pub fn memory_write(&mut self, vm: &Vm, address: PhysAddr, bytes: &[u8]) {
        let Some(lifted) = self.engine.guest_write(vm, address, bytes).filter(|_| !self.stopped) else { return };
        self.totals.vm_exits += 1;
        self.totals.text_writes += 1;
        self.totals.probes_lifted += lifted as u64;
        if lifted > 0 {
            self.arming.watch_patches(&mut self.engine, vm);
        }
    }

    pub fn msr_write(&mut self, vcpu: &mut Vcpu<'_>, index: u32, value: u64) -> Result<(), Error> {
        self.totals.vm_exits += u64::from(!self.stopped);
        self.clock.write_msr(vcpu, index, value)
    }

    pub fn tick(&mut self, vm: &Vm) -> Result<Option<Duration>, Error> {
        self.clock.tick(vm)
    }

    /// Records nothing more, and lets the guest run free.
    pub fn stop(&mut self, vm: &Vm) {
        self.take_stock();
        self.arming.disarm_all(&mut self.engine, vm);
    }

    fn take_stock(&mut self) {
        if std::mem::replace(&mut self.stopped, true) {
            return;
        }
        let (withheld, real) = (self.clock.withheld(), self.since.elapsed());
        self.totals.clock_dilation = real.as_secs_f64() / real.saturating_sub(withheld).as_secs_f64().max(1e-9);
        let name = |id: ProbeId| match self.tracing.probes[id as usize].role {
            Role::Entry { function, shown: true, .. } => Some(self.tracing.kernel.functions()[function].name().into()),
            _ => None,
        };
        self.totals.unprobed = self.engine.unarmed().filter_map(name).collect();
    }

    /// Closes what dead tasks left open, and adds the tracer's counts to `summary`.
    pub fn finish(mut self, output: &mut Output, summary: &mut Summary) {
        self.take_stock();
        for dead in self.tasks.into_dying() {
            self.builder.end_task(&dead, &mut output.sink(self.tracing, self.slide));
        }
        let Summary { end, exit_status, end_ns, recording_began_ns, .. } = *summary;
        *summary = Summary { end, exit_status, end_ns, recording_began_ns, ..self.totals };
    }
}
