//! Carries out the tracer's decisions with the VMM's probes, rings and clock.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use guestgraph_guest::tasks::{ExceptionStacks, Layout};
use guestgraph_guest::{Detour, Kernel, Prologue};
use guestgraph_tracer::{
    self as tracer, CpuSnapshot, FetchPoint, Fetched, HitSink, InlineSupport, KernelMemory, Overhead, ProbeForm,
    ProbeId, ProbeKind, RecipeId, StoppedCpu, TakenBranch, Target, TextOwner,
};
use guestgraph_vmm::fetch::AtProbe;
use guestgraph_vmm::inline::{self, Inline};
use guestgraph_vmm::probe::{self, Form, Probes};
use guestgraph_vmm::{Error, Paused, SlowClock, Speed, Vcpu, VirtAddr, Vm};

use super::Placement;
use super::branches::{GuestText, GuestVcpu};
use super::detours;
use super::inline::{InlineEngine, TaskContext, translate_recipe};
use super::meter::Meter;
use super::rings::{ProbedGuest, Rings};
use super::vcpu::{self, ExitedVcpu, KernelSpace};
use crate::branch_tracers::VcpuTracers;
use crate::host_symbols::HostSymbols;
use crate::sync::lock;

/// This many returns are searched for the guest's return thunk. With its mitigation for ITS, only half go through it.
const RETURNS_SAMPLED: usize = 512;

/// What a [`KvmTarget`] is made from.
pub struct KvmSetup<'a> {
    pub vm: &'a Arc<Vm>,
    pub speed: Speed,
    pub kernel: &'a Kernel,
    pub placement: Placement,
    pub kernel_space: KernelSpace,
    /// `None` if probes are always traps.
    pub inline: Option<InlineEngine>,
    pub has_probes: bool,
    pub may_attach_branch_tracers: bool,
    /// The instant that the trace's times count from.
    pub epoch: Instant,
}

pub struct KvmTarget<'a> {
    setup: KvmSetup<'a>,
    layout: Layout,
    pub(super) probes: Probes,
    recipes: Vec<inline::Recipe>,
    /// The kernel's first few return probes.
    sampled_returns: Vec<probe::ProbeId>,
    /// `None` until inline probes are enabled.
    pub(super) rings: Option<Box<Rings>>,
    /// Indexed by vCPU, or empty if no branch tracer can be attached.
    branch_tracers: Vec<VcpuTracers>,
    /// The text as those see it.
    text: GuestText,
    pub(super) clock: SlowClock,
    pub(super) meter: Meter,
    pub(super) vm_exits: u64,
    /// Whether the host has only one CPU, so that draining keeps the guest from running.
    pub(super) shares_cpu_with_guest: bool,
    created_at: Instant,
}

/// The parts of a target that its rings need.
pub(super) struct RunningGuest<'a> {
    vm: &'a Vm,
    probes: &'a Probes,
    layout: &'a Layout,
}

impl ProbedGuest for RunningGuest<'_> {
    #[inline(always)]
    fn layout(&self) -> &Layout {
        self.layout
    }

    #[inline(always)]
    fn probe_at(&self, site: VirtAddr) -> Option<(ProbeId, bool)> {
        let probe = self.probes.at(site)?;
        Some((ProbeId(probe), matches!(self.probes.kind(probe), probe::Kind::Inside { .. })))
    }

    #[inline(always)]
    fn swapped_return_address(&self, slot: VirtAddr, found: VirtAddr) -> Option<VirtAddr> {
        self.probes.is_return_stub(found).then(|| self.probes.real_return_address(slot, found))
    }

    fn origin(&self, site: VirtAddr) -> Option<VirtAddr> {
        Some(self.probes.origin(site)?.address)
    }

    fn exception_stacks(&self, cpu: u16) -> ExceptionStacks {
        let vcpu = self.vm.vcpu(cpu);
        ExceptionStacks::new(vcpu.while_stopped(|| vcpu.exception_stacks()))
    }
}

fn virtual_range(range: Range<u64>) -> Range<VirtAddr> {
    VirtAddr(range.start)..VirtAddr(range.end)
}

impl<'a> KvmTarget<'a> {
    pub fn new(setup: KvmSetup<'a>) -> Result<Self, Error> {
        let vm = setup.vm;
        let mut branch_tracers = Vec::new();
        let text = GuestText::new(setup.kernel, setup.placement, setup.has_probes);
        if setup.may_attach_branch_tracers {
            branch_tracers.extend((0..vm.cpus()).map(|cpu| {
                VcpuTracers::new(GuestVcpu { vm: vm.clone(), index: cpu, text: text.clone() }, setup.epoch)
            }));
        }
        let mut probes = Probes::new(vm)?;
        if setup.may_attach_branch_tracers {
            probes.expect_stepping();
        }
        if setup.has_probes {
            let exit_count = setup.kernel.exits().map_or(0, |exits| exits.sites().len());
            probes.reserve(setup.kernel.sites().len() + exit_count + setup.kernel.found_hooks().len());
        }
        Ok(Self {
            layout: setup.kernel.tasks().slid(setup.placement.slide),
            probes,
            recipes: Vec::new(),
            sampled_returns: Vec::new(),
            rings: None,
            branch_tracers,
            text,
            clock: SlowClock::new(vm, setup.speed),
            meter: Meter::new(setup.speed.exit, vm.cpus()),
            vm_exits: 0,
            shares_cpu_with_guest: std::thread::available_parallelism().is_ok_and(|count| count.get() == 1),
            created_at: Instant::now(),
            setup,
        })
    }

    pub(super) fn vm(&self) -> &'a Vm {
        self.setup.vm
    }

    /// Runs `read` on the rings. Returns `None` if there are none yet.
    #[inline]
    pub(super) fn read_rings<R>(&mut self, read: impl FnOnce(&mut Rings, &RunningGuest<'_>) -> R) -> Option<R> {
        Some(read(
            self.rings.as_mut()?,
            &RunningGuest { vm: self.setup.vm, probes: &self.probes, layout: &self.layout },
        ))
    }

    /// Makes trampolines return through the same thunk as the guest's own functions, so that its mitigations hold.
    fn adopt_return_thunk(&mut self) {
        let thunk = self.sampled_returns.iter().find_map(|&probe| self.probes.jump_target(probe));
        if let Some(trampolines) = self.probes.trampolines() {
            trampolines.set_return_thunk(thunk);
        }
    }
}

impl<'a> Target for KvmTarget<'a> {
    type Error = Error;
    type Pause = Paused<'a>;
    type Vcpu<'v> = Vcpu<'v>;
    type BranchTracers = VcpuTracers;

    fn cpu_count(&self) -> u16 {
        self.vm().cpus()
    }

    fn pause(&self) -> Paused<'a> {
        self.vm().pause()
    }

    #[inline]
    fn drain(&mut self, sink: &mut impl HitSink) {
        self.read_rings(|rings, guest| rings.drain(guest, sink));
    }

    fn kernel_memory(&self) -> KernelMemory {
        KernelMemory::new(self.setup.kernel_space.clone())
    }

    fn snapshot(&self, _: &Paused<'a>, cpu: u16) -> Option<CpuSnapshot> {
        vcpu::snapshot(self.vm().vcpu(cpu), &self.setup.kernel_space, &self.layout, &self.probes)
    }

    fn expect_traps(&mut self) -> Result<(), Error> {
        self.clock.expect_hits(self.setup.vm)
    }

    fn overhead(&self) -> Overhead {
        let real_time = self.created_at.elapsed();
        let guest_time = real_time.saturating_sub(self.clock.withheld()).max(Duration::from_nanos(1));
        Overhead {
            vm_exits: self.vm_exits,
            clock_dilation: real_time.div_duration_f64(guest_time),
            trapped_call: self.meter.cost_per_call(),
            inline_call: self.setup.inline.map(|inline| Duration::from_nanos(inline.costs.entry + inline.costs.exit)),
        }
    }

    fn doubt_about_times(&self) -> Option<String> {
        let fault = self.rings.as_ref()?.check_counters(&self.pause()).err()?;
        Some(format!("the times in this trace and the order among its vCPUs may be wrong: {fault}"))
    }

    fn add_text(&mut self, pause: &Paused<'a>, text: Range<u64>, owner: TextOwner) -> Result<(), Error> {
        let KvmSetup { vm, kernel, placement, ref kernel_space, .. } = self.setup;
        let translate = |page: VirtAddr| match owner {
            TextOwner::Kernel => Some(placement.physical(kernel, page.0.wrapping_sub(placement.slide))),
            TextOwner::Module => kernel_space.translate(page),
        };
        self.probes.add_text(vm, pause, virtual_range(text), translate)
    }

    fn add_detours(&mut self, pause: &Paused<'a>, all: &[Detour], slide: u64) -> Result<(), Error> {
        let Some(space) = self.setup.kernel_space.0.as_ref().filter(|_| !all.is_empty()) else { return Ok(()) };
        self.probes.add_detours(pause, space, all.iter().map(|detour| detours::translate(detour, slide)).collect())
    }

    fn remove_unused_detours(&mut self, pause: &Paused<'a>) {
        self.probes.uninstall_unused_detours(pause);
    }

    fn remove_text(&mut self, pause: &Paused<'a>, text: Range<u64>) -> Result<(), Error> {
        self.sampled_returns.retain(|&probe| !text.contains(&self.probes.address(probe).0));
        lock(&self.text.replacements).retain(|address, _| !text.contains(address));
        self.probes.remove_text(self.setup.vm, pause, virtual_range(text))
    }

    fn release_kernel(&mut self, pause: &Paused<'a>) -> Result<(), Error> {
        self.clock.release(self.setup.vm, pause)
    }

    fn add_recipe(&mut self, recipe: tracer::Recipe) {
        let recipe = translate_recipe(recipe);
        if let Some((rings, trampolines)) = self.rings.as_mut().zip(self.probes.trampolines()) {
            rings.add_recipe(&recipe);
            trampolines.add_recipe(recipe.clone());
        }
        self.recipes.push(recipe);
    }

    fn add_probe(&mut self, address: u64, kind: ProbeKind) -> ProbeId {
        let site_kind = match kind {
            ProbeKind::Entry if self.setup.kernel.prologue() == Prologue::Fentry => probe::Kind::Entry,
            ProbeKind::Entry => probe::Kind::EntryAfterPrologue,
            ProbeKind::Exit { .. } => probe::Kind::Exit,
            ProbeKind::ReturnStub => probe::Kind::ReturnStub,
            ProbeKind::Hook(site) => probe::Kind::Hook { len: site.len, pushed: site.pushed },
            ProbeKind::Inside { len } => probe::Kind::Inside { len },
            ProbeKind::Replacement(replacement) => {
                probe::Kind::Replacement(probe::Replacement::new(replacement.bytes()).expect("both hold as many bytes"))
            }
        };
        let id = self.probes.add(VirtAddr(address), site_kind);
        let is_return_in_place = kind == (ProbeKind::Exit { is_return: true }) && self.probes.address(id).0 == address;
        if is_return_in_place && self.sampled_returns.len() < RETURNS_SAMPLED {
            self.sampled_returns.push(id);
        }
        ProbeId(id)
    }

    fn set_probe(&mut self, pause: &Paused<'a>, probe: ProbeId, form: Option<ProbeForm>) {
        let form = form.map(|form| match form {
            ProbeForm::Trap => Form::Trap,
            ProbeForm::Inline(recipe) => Form::Inline(recipe.0),
        });
        self.probes.set(pause, probe.0, form);
        if let probe::Kind::Replacement(replacement) = self.probes.kind(probe.0) {
            let (mut replacements, address) = (lock(&self.text.replacements), self.probes.address(probe.0).0);
            _ = if form.is_some() { replacements.insert(address, replacement) } else { replacements.remove(&address) };
        }
        if !self.branch_tracers.is_empty() {
            let jumps = self.probes.springboards(probe.0).into_iter();
            lock(&self.text.replacements)
                .extend(jumps.filter_map(|(address, jump)| Some((address.0, probe::Replacement::new(&jump)?))));
        }
    }

    fn blocked_probes(&self) -> Vec<ProbeId> {
        self.probes.unarmed().map(ProbeId).collect()
    }

    fn probes_that_stayed_traps(&self) -> usize {
        self.probes.count_without_trampoline()
    }

    fn enable_inline_probes(&mut self, pause: &Paused<'a>, vcpu: &mut Vcpu<'_>) -> Result<InlineSupport, Error> {
        let (Some(engine), Some(offsets)) = (self.setup.inline, self.layout.offsets()) else {
            return Ok(InlineSupport::Unavailable("the run was planned without the inline engine".into()));
        };
        let setup = inline::Setup {
            per_cpu: TaskContext::reads(offsets),
            recipes: self.recipes.clone(),
            after_prologue: self.setup.kernel.prologue() == Prologue::Classic,
            direct_map_variable: (self.setup.kernel.direct_map_variable())
                .map(|address| VirtAddr(address.wrapping_add(self.setup.placement.slide))),
            ring_bytes: engine.ring_bytes,
            epoch: self.setup.epoch,
        };
        match Inline::new(vcpu, pause, setup) {
            Ok((trampolines, reader)) => {
                self.probes.use_trampolines(trampolines);
                let rings = Rings::new(reader, &self.recipes, engine.costs, self.setup.epoch)?;
                let time_unit = self.rings.insert(Box::new(rings)).time_unit();
                self.adopt_return_thunk();
                Ok(InlineSupport::Enabled { time_unit })
            }
            Err(Error::NoInline(reason)) if !engine.is_required => Ok(InlineSupport::Unavailable(reason)),
            Err(error) => Err(error),
        }
    }

    fn hide_probe(&mut self, pause: &Paused<'a>, probe: ProbeId) -> bool {
        self.probes.inhibit(pause, probe.0)
    }

    fn show_probe(&mut self, pause: &Paused<'a>, probe: ProbeId) {
        self.probes.uninhibit(pause, probe.0);
    }

    fn suspend_probes(&mut self, pause: &Paused<'a>) -> Result<(), Error> {
        self.probes.suspend(self.setup.vm, pause)
    }

    fn resume_probes(&mut self, pause: &Paused<'a>) -> Result<(), Error> {
        // A booting kernel chooses its return thunk while probes are suspended.
        self.adopt_return_thunk();
        self.probes.resume(self.setup.vm, pause)
    }

    fn expect_read_back(&mut self) {
        self.probes.expect_read_back();
    }

    fn rearm_overwritten_probes(&mut self) {
        self.probes.rearm_lifted(self.setup.vm);
    }

    fn inspect(vcpu: &Self::Vcpu<'_>) -> impl StoppedCpu {
        ExitedVcpu(vcpu)
    }

    fn fetch(&self, vcpu: &Vcpu<'_>, point: FetchPoint, recipe: RecipeId, fetched: &mut Fetched) {
        let FetchPoint { site, slot, return_address } = point;
        let at =
            AtProbe { vcpu, site: VirtAddr(site), slot: VirtAddr(slot), return_address: return_address.map(VirtAddr) };
        let recipe = &self.recipes[usize::from(recipe.0)];
        fetched.words.clear();
        fetched.words.extend(recipe.fetches.iter().map(|fetch| fetch.read(&at)));
        fetched.emitted.clear();
        recipe.programs.iter().for_each(|program| program.run(&at, &mut fetched.emitted));
    }

    fn trapped_slot(&self, vcpu: &Vcpu<'_>, probe: ProbeId) -> u64 {
        self.probes.trapped_slot(vcpu, probe.0).0
    }

    fn return_address(&self, vcpu: &Vcpu<'_>, slot: u64) -> Option<u64> {
        self.probes.return_address(vcpu, VirtAddr(slot)).map(|address| address.0)
    }

    fn swap_return_address(&mut self, vcpu: &Vcpu<'_>, slot: u64) -> bool {
        self.probes.swap_return(vcpu, VirtAddr(slot))
    }

    fn forget_return_addresses(&mut self, stack: Range<u64>) {
        self.probes.forget_stack(virtual_range(stack));
    }

    fn resume(&mut self, vcpu: &mut Vcpu<'_>, probe: ProbeId) -> bool {
        self.probes.emulate_displaced(vcpu, probe.0)
    }

    fn retry(&mut self, vcpu: &mut Vcpu<'_>, probe: ProbeId) {
        self.probes.restart_site(vcpu, probe.0);
    }

    fn show_fault_in_place(&self, vcpu: &Vcpu<'_>, registers: u64) {
        self.probes.show_fault_in_place(vcpu, VirtAddr(registers));
    }

    fn moved_site(&self, probe: ProbeId) -> Option<u64> {
        Some(self.probes.address(probe.0).0)
    }

    fn without_detours(&self, branch: TakenBranch) -> Option<TakenBranch> {
        detours::own_branch(&self.probes, branch)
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
