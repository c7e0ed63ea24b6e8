//! Carries out the tracer's decisions with QEMU's plugin.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use guestgraph_bts as bts;
use guestgraph_fetch::Input;
use guestgraph_guest::tasks::Layout;
use guestgraph_plugin::protocol::{Change, Recipe, Word};
use guestgraph_qemu::{Error, Paused, Vm};
use guestgraph_tracer::{
    self as tracer, CpuSnapshot, FetchPoint, Fetched, HitSink, InlineSupport, KernelMemory, Overhead, ProbeForm,
    ProbeId, ProbeKind, RecipeId, Step, StoppedCpu, Target, TextOwner, stored_identity,
};

use super::pace::Pace;
use super::probes::Probes;
use super::rings::Rings;
use super::{KernelSpace, QemuVcpu};
use crate::branch_tracers::VcpuTracers;
use crate::host_symbols::HostSymbols;

/// One of QEMU's vCPUs, as the one source of branches sees it. The plugin decodes each branch, so no code is read.
struct SteppedVcpu(Arc<Vm>, u16);

impl bts::Code for SteppedVcpu {
    fn read(&self, _: u64, _: &mut [u8]) -> usize {
        0
    }
}

impl bts::arch::Registers for SteppedVcpu {}

impl bts::Vcpu for SteppedVcpu {
    fn thread(&self) -> i32 {
        -1
    }

    fn while_stopped(&self, job: &mut dyn FnMut()) {
        let _pause = self.0.pause();
        job();
    }

    fn wake(&self) {}

    fn set_stepping(&self, on: bool) -> io::Result<()> {
        self.0.change(Change::SetStepping(self.1, on));
        Ok(())
    }
}

pub struct QemuTarget<'a> {
    vm: &'a Vm,
    kernel_space: KernelSpace,
    layout: Layout,
    probes: Probes<'a>,
    recipes: Vec<Recipe>,
    rings: Rings<'a>,
    pace: Pace,
    /// Indexed by vCPU, or empty if no branch tracer can be attached.
    branch_tracers: Vec<VcpuTracers>,
    /// How many times a vCPU has stopped for the tracer while that was recording.
    pub stops: u64,
}

impl<'a> QemuTarget<'a> {
    /// `layout` is that of the running kernel, and `epoch` is the instant that the trace's times count from.
    pub fn new(vm: &'a Arc<Vm>, kernel_space: KernelSpace, layout: Layout, may_branch: bool, epoch: Instant) -> Self {
        let cpus = (0..vm.rings().len() as u16).filter(|_| may_branch);
        Self {
            vm,
            probes: Probes::new(vm, kernel_space.clone()),
            kernel_space,
            recipes: Vec::new(),
            rings: Rings::new(vm, layout.clone(), epoch),
            pace: Pace::new(Instant::now(), vm.rings().len()),
            layout,
            branch_tracers: cpus.map(|cpu| VcpuTracers::new(SteppedVcpu(vm.clone(), cpu), epoch)).collect(),
            stops: 0,
        }
    }

    /// Says whether the probe at which `vcpu` has stopped is still there.
    pub fn holds(&self, probe: ProbeId, vcpu: &QemuVcpu<'_>) -> bool {
        let is_it = |(address, kind)| address == vcpu.address || matches!(kind, ProbeKind::Exit { .. });
        self.probes.address_and_kind(probe).is_some_and(is_it)
    }

    /// Says how soon the rings should be drained again, if they have had any record since the last call.
    pub fn time_until_drain(&mut self) -> Option<Duration> {
        self.pace.next_interval(Instant::now(), self.vm.rings().iter().map(|ring| ring.written()))
    }
}

impl<'a> Target for QemuTarget<'a> {
    type Error = Error;
    type Pause = Paused<'a>;
    type Vcpu<'v> = QemuVcpu<'a>;
    type BranchTracers = VcpuTracers;

    fn cpu_count(&self) -> u16 {
        self.vm.rings().len() as u16
    }

    fn pause(&self) -> Paused<'a> {
        self.vm.pause()
    }

    #[inline]
    fn drain(&mut self, sink: &mut impl HitSink) {
        self.rings.drain(sink);
    }

    fn take_buffered_step<'v>(&mut self) -> Option<(Self::Vcpu<'v>, Step)> {
        self.rings.take_branch(|| self.kernel_space.get()).map(|(vcpu, branch)| (vcpu, Step::Taken(branch)))
    }

    fn kernel_memory(&self) -> KernelMemory {
        KernelMemory::new(self.kernel_space.clone())
    }

    /// The registers that lead to the current task hold something else in user mode.
    fn snapshot(&self, _: &Paused<'a>, cpu: u16) -> Option<CpuSnapshot> {
        let vcpu = &QemuVcpu::parked(self.vm, cpu, self.vm.parked(cpu)?, self.kernel_space.get().mmu());
        let user_mode = vcpu.address < self.vm.kernel_start();
        let task = self.layout.locate(&vcpu, vcpu.stack_pointer()).filter(|_| !user_mode);
        let identity = task.and_then(|location| self.layout.identity(&vcpu, location.task)).map(stored_identity);
        Some(CpuSnapshot { instruction_pointer: vcpu.address, user_mode, in_inline_probe: false, task, identity })
    }

    fn expect_traps(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn overhead(&self) -> Overhead {
        let costs = self.rings.costs();
        let inline_call = Some(Duration::from_nanos(costs.entry + costs.exit));
        Overhead { vm_exits: self.stops, clock_dilation: 1.0, trapped_call: Duration::ZERO, inline_call }
    }

    fn add_text(&mut self, _: &Paused<'a>, _: Range<u64>, _: TextOwner) -> Result<(), Error> {
        Ok(())
    }

    fn remove_text(&mut self, _: &Paused<'a>, text: Range<u64>) -> Result<(), Error> {
        self.probes.remove_text(&text);
        Ok(())
    }

    fn add_recipe(&mut self, recipe: tracer::Recipe) {
        let translate = |fetch| match fetch {
            tracer::Fetch::Argument(index) => Word::Input(Input::Argument(index)),
            tracer::Fetch::Stack(offset) => Word::Input(Input::Stack(offset)),
            tracer::Fetch::Result => Word::Input(Input::Result),
            tracer::Fetch::Site => Word::Site,
        };
        let recipe = self.recipes.push_mut(Recipe {
            words: recipe.fetches.into_iter().map(translate).collect(),
            programs: recipe.programs.into_iter().map(Arc::unwrap_or_clone).collect(),
            rereads_task: recipe.rereads_task,
        });
        self.rings.word_counts.push(recipe.words.len());
        self.vm.change(Change::AddRecipe(recipe.clone()));
    }

    fn add_probe(&mut self, address: u64, kind: ProbeKind) -> ProbeId {
        self.probes.add(address, kind)
    }

    fn set_probe(&mut self, _: &Paused<'a>, probe: ProbeId, form: Option<ProbeForm>) {
        self.probes.set(probe, form);
    }

    fn blocked_probes(&self) -> Vec<ProbeId> {
        Vec::new()
    }

    fn probes_that_stayed_traps(&self) -> usize {
        0
    }

    fn enable_inline_probes(&mut self, _: &Paused<'a>, _: &mut QemuVcpu<'a>) -> Result<InlineSupport, Error> {
        Ok(InlineSupport::Enabled { time_unit: self.rings.time_unit })
    }

    fn hide_probe(&mut self, _: &Paused<'a>, probe: ProbeId) -> bool {
        self.probes.set_hidden(probe, true)
    }

    fn show_probe(&mut self, _: &Paused<'a>, probe: ProbeId) {
        self.probes.set_hidden(probe, false);
    }

    fn release_kernel(&mut self, _: &Paused<'a>) -> Result<(), Error> {
        Ok(())
    }

    fn inspect(vcpu: &Self::Vcpu<'_>) -> impl StoppedCpu {
        vcpu
    }

    fn fetch(&self, vcpu: &QemuVcpu<'a>, at: FetchPoint, recipe: RecipeId, fetched: &mut Fetched) {
        let recipe = &self.recipes[usize::from(recipe.0)];
        fetched.words.clear();
        vcpu.probed(at).fetch(recipe, &mut fetched.words);
        fetched.emitted.clear();
        fetched.emitted.extend(fetched.words.drain(recipe.words.len()..));
    }

    fn trapped_slot(&self, vcpu: &QemuVcpu<'a>, probe: ProbeId) -> u64 {
        match self.probes.address_and_kind(probe) {
            Some((_, ProbeKind::Inside { .. })) => vcpu.stack_pointer(),
            _ => self.vm.cpu().slot(vcpu.stack_pointer()),
        }
    }

    fn return_address(&self, vcpu: &QemuVcpu<'a>, slot: u64) -> Option<u64> {
        match &vcpu.recorded {
            Some(recorded) => Some(recorded.return_address),
            None => vcpu.probed(FetchPoint { site: 0, slot, return_address: None }).return_address(),
        }
    }

    fn resume(&mut self, _: &mut QemuVcpu<'a>, _: ProbeId) -> bool {
        true
    }

    fn retry(&mut self, vcpu: &mut QemuVcpu<'a>, _: ProbeId) {
        vcpu.retries = true;
    }

    fn branch_tracers(&self) -> &[VcpuTracers] {
        &self.branch_tracers
    }

    fn branch_tracers_mut(&mut self) -> &mut [VcpuTracers] {
        &mut self.branch_tracers
    }

    fn host_symbols(&self) -> Box<dyn tracer::HostSymbols> {
        Box::new(HostSymbols::read())
    }
}
