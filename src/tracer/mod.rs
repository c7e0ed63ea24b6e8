//! Everything that records while the guest runs: the probes, the branch tracers, and the graph that they feed.

mod arming;
mod branches;
mod calls;
mod hits;
mod merge;
mod output;
mod tasks;
mod verbs;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use guestgraph_bts::Tracers;
use guestgraph_graph::{Comm, Identity, Summary};
use guestgraph_guest::tasks::{Cpu, Layout, Whereabouts};
use guestgraph_guest::{FunctionId, Kernel, Prologue};
use guestgraph_vmm::breakpoint::{Breakpoints, Kind, ProbeId};
use guestgraph_vmm::{Error, Paused, PhysAddr, SlowClock, Speed, Vcpu, VirtAddr, Vm};

use self::arming::Arming;
use self::calls::Calls;
use self::merge::Merge;
pub use self::output::Output;
use crate::Filter;
use crate::branches::{GuestText, GuestVcpu, Lane};
use crate::plan::Tracing;
use crate::probes::{Means, Role, Rule, Table};

/// Where a running kernel is.
#[derive(Clone, Copy)]
pub struct Placement {
    /// How far it is from its link address.
    pub slide: u64,
    /// The physical address of its text.
    pub text: PhysAddr,
}

pub struct Tracer<'a> {
    vm: Arc<Vm>,
    kernel: &'a Kernel,
    slide: u64,
    layout: Layout,
    means: Means,
    filter: Filter,
    table: Cow<'a, Table>,
    engine: Breakpoints,
    arming: Arming,
    clock: SlowClock,
    calls: Calls<'a>,
    /// By vCPU. There are none unless branch tracers can be attached.
    lanes: Vec<Lane>,
    merge: Merge,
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
    /// Guards the kernel's text, and arms the first probes. Its times count from `epoch`.
    pub fn new(
        tracing: &'a Tracing,
        vm: &Arc<Vm>,
        Placement { slide, text }: Placement,
        speed: Speed,
        epoch: Instant,
    ) -> Result<Self, Error> {
        let Tracing { kernel, table, means, filter, may_branch } = tracing;
        let entry = if kernel.prologue() == Prologue::Fentry { Kind::Entry } else { Kind::EntryAfterPrologue };
        let sites = table.probes.iter().map(|probe| {
            let kind = match probe.role {
                Role::Entry(_) => entry,
                Role::Exit { .. } => Kind::Exit,
                Role::ReturnStub => Kind::ReturnStub,
            };
            (VirtAddr(probe.address) + slide, kind)
        });
        let extent = VirtAddr(kernel.text().start) + slide..VirtAddr(kernel.text().end) + slide;
        let return_stub = sites.clone().next_back().filter(|site| site.1 == Kind::ReturnStub).map(|site| site.0.0);
        let guest_text = GuestText { extent: extent.start.0..extent.end.0, physical: text, return_stub };

        let (mut clock, since) = (SlowClock::new(vm, speed), Instant::now());
        let set_up = |paused: &Paused<'_>| {
            let mut engine = Breakpoints::new(vm, paused, extent, text, sites)?;
            Ok((Arming::new(&table.probes, &mut engine, vm), engine))
        };
        // Taking the clock over is slow the first time, and would bring a tick into the first call. But only while KVM
        // has the clock can the guest be told that it was held.
        let (arming, engine) =
            if means.probes && !means.live { clock.hiding(vm, set_up)? } else { set_up(&vm.pause()) }?;

        let lane =
            |index| Lane::new(Tracers::new(GuestVcpu { vm: vm.clone(), index, text: guest_text.clone() }, epoch));
        let mut lanes: Vec<Lane> = (0..vm.cpus()).filter(|_| *may_branch).map(lane).collect();
        lanes.iter_mut().for_each(|lane| lane.set_focus(!table.focused));
        Ok(Self {
            vm: vm.clone(),
            kernel,
            slide,
            layout: kernel.tasks().slid(slide),
            means: *means,
            filter: filter.clone(),
            table: Cow::Borrowed(table),
            engine,
            arming,
            clock,
            calls: Calls::new(kernel, slide, vm.cpus(), filter.depth),
            lanes,
            merge: Merge::new(vm.cpus()),
            patching: None,
            stopped: false,
            totals: Summary::default(),
            since,
        })
    }

    fn rule(&self, function: FunctionId) -> Rule {
        self.table.rules[function.index()]
    }

    /// Notes the pid and name of the task at `place`, which `vcpu` is running.
    fn identify(&mut self, vcpu: &Vcpu<'_>, place: &Whereabouts) {
        let identity = self.layout.identity(&Stopped(vcpu), place.task);
        self.calls.running[usize::from(vcpu.index())].identity =
            identity.map(|(pid, comm)| Identity { pid, comm: Comm::new(&comm) });
    }

    /// A task is entering a root.
    fn arm_for_call(&mut self) -> Result<(), Error> {
        if self.arming.is_waiting() {
            // This can take longer than a tick. It must neither count towards the call nor bring an interrupt into it.
            self.clock.expect_hits(&self.vm)?;
            self.arming.arm_for_call(&mut self.engine, &self.vm);
            self.clock.expect_hits(&self.vm)?;
        }
        Ok(())
    }

    pub fn memory_write(&mut self, address: PhysAddr, bytes: &[u8], output: &mut Output<'_>) -> Result<(), Error> {
        // What has run so far has to be decoded against the code as it was.
        if self.engine.guards(address) {
            self.poll_branches(output)?;
        }
        let Some(lifted) = self.engine.guest_write(&self.vm, address, bytes).filter(|_| !self.stopped) else {
            return Ok(());
        };
        self.totals.vm_exits += 1;
        self.totals.text_writes += 1;
        self.totals.probes_lifted += lifted as u64;
        if lifted > 0 {
            self.arming.watch_patches(&self.table.probes, &mut self.engine, &self.vm);
        }
        Ok(())
    }

    pub fn msr_write(&mut self, vcpu: &mut Vcpu<'_>, index: u32, value: u64) -> Result<(), Error> {
        self.totals.vm_exits += u64::from(!self.stopped);
        self.clock.write_msr(vcpu, index, value)
    }

    /// Says how soon it needs the next call, if it cares.
    pub fn tick(&mut self, output: &mut Output<'_>) -> Result<Option<Duration>, Error> {
        Ok([self.poll_branches(output)?, self.clock.tick(&self.vm)?].into_iter().flatten().min())
    }

    /// Records nothing more, and lets the guest run free.
    pub fn stop(&mut self, output: &mut Output<'_>) -> Result<(), Error> {
        self.take_stock(output)?;
        self.arming.disarm_all(&self.table.probes, &mut self.engine, &self.vm);
        Ok(())
    }

    fn take_stock(&mut self, output: &mut Output<'_>) -> Result<(), Error> {
        if self.stopped {
            return Ok(());
        }
        let released = self.release_branches(output);
        self.stopped = true;
        let (withheld, real) = (self.clock.withheld(), self.since.elapsed());
        self.totals.clock_dilation = real.as_secs_f64() / real.saturating_sub(withheld).as_secs_f64().max(1e-9);
        let name = |id: ProbeId| match self.table.probes[id as usize].role {
            Role::Entry(function) if self.rule(function).shown => Some(self.kernel.functions()[function].name().into()),
            _ => None,
        };
        self.totals.unprobed = self.engine.unarmed().filter_map(name).collect();
        released
    }

    /// Closes what dead tasks left open, and gives the tracer's counts.
    pub fn finish(mut self, output: &mut Output<'_>) -> Summary {
        // Only arming can fail, and there is no guest left to arm.
        _ = self.take_stock(output);
        self.calls.finish(output);
        self.totals
    }
}
