//! The seam between the tracer and whatever runs the guest.
//!
//! The tracer decides which probes there are, when each is armed and what a hit means. A [`Target`] knows how to stop a
//! guest, read its memory and put a probe into it. Every address here is a virtual one at which the guest runs.

mod branches;
mod hit;

use std::fmt::Display;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use guestgraph_graph::Identity;
use guestgraph_guest::tasks::{Cpu, Layout, TaskLocation};
use guestgraph_guest::{Detour, Memory};

pub use self::branches::{BranchRecord, BranchTracers, CollectReason, HostSymbols, Step, TakenBranch};
pub use self::hit::{
    Callee, EntryHit, Hit, HitKind, HitSink, HitTask, PlainEntry, PlainHit, PlainHits, ProbeCosts, stored_identity,
};
use crate::plan::Replacement;
use crate::recipes::{Recipe, RecipeId};

/// The kernel's address space, which can be read whatever the vCPUs are running.
#[derive(Clone)]
pub struct KernelMemory(Arc<dyn Memory + Send + Sync>);

impl KernelMemory {
    /// Wraps a target's own view of the kernel's address space.
    pub fn new(memory: impl Memory + Send + Sync + 'static) -> Self {
        Self(Arc::new(memory))
    }
}

impl Memory for KernelMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.0.read(address, into)
    }
}

/// The target's name for a probe. Ids are small numbers, and one may be used again once its text has been removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProbeId(pub u32);

/// What kind of instruction a probe stands in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeKind {
    /// A function's entry site.
    Entry,
    /// An instruction that leaves a function. An emulated kernel has only one such probe, which stands for every return.
    Exit {
        /// Whether the instruction is a return. Otherwise it is a jump into text that is never probed.
        is_return: bool,
    },
    /// Text that never runs, for [`Target::swap_return_address`] to point return addresses at.
    ReturnStub,
    /// An instruction near the start of any function. A hook is always a trap.
    Hook(guestgraph_guest::HookSite),
    /// An instruction in the middle of a function, as a [`guestgraph_guest::events::InnerSite`] has it.
    Inside {
        /// The instruction's length.
        len: u8,
    },
    /// An instruction that this one takes the place of while the probe is armed, in whichever form. It is never hit.
    Replacement(Replacement),
}

/// Where a vCPU that has stopped is to fetch a recipe.
#[derive(Clone, Copy, Debug)]
pub struct FetchPoint {
    /// The address of the probe or of the branch, or 0 if the vCPU has come from no known instruction.
    pub site: u64,
    /// The slot of the frame, or inside a function the stack pointer.
    pub slot: u64,
    /// At an exit, where the frame really returns to.
    pub return_address: Option<u64>,
}

/// Room for [`Hit::words`] and [`Hit::emitted`].
#[derive(Default)]
pub struct Fetched {
    /// The words that a recipe has fetched.
    pub words: Vec<u64>,
    /// The words that its programs have emitted.
    pub emitted: Vec<u64>,
}

/// How an armed probe reports a hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeForm {
    /// It stops its vCPU, and the target calls [`crate::Tracer::trap`].
    Trap,
    /// It fetches what the recipe names and buffers the hit for [`Target::drain`], while the vCPU runs on.
    Inline(RecipeId),
}

/// Whose text a range is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextOwner {
    /// The kernel image, which is contiguous in physical memory.
    Kernel,
    /// A module, whose pages are scattered.
    Module,
}

/// The answer to [`Target::enable_inline_probes`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InlineSupport {
    /// Probes can now take [`ProbeForm::Inline`].
    Enabled {
        /// The times of their hits are multiples of this many nanoseconds, because their clock has no finer steps.
        time_unit: NonZeroU32,
    },
    /// This guest does not allow inline probes, for this reason. The run goes on with traps.
    Unavailable(String),
}

/// Where a vCPU is, whatever mode it is in.
#[derive(Clone, Debug, Default)]
pub struct CpuSnapshot {
    /// The address of its next instruction.
    pub instruction_pointer: u64,
    /// Whether it is in user mode.
    pub user_mode: bool,
    /// Whether it is running the code of an inline probe.
    pub in_inline_probe: bool,
    /// The task that it is running, if that could be read.
    pub task: Option<TaskLocation>,
    /// The pid and name of that task, if those could be read.
    pub identity: Option<Identity>,
}

/// What tracing has cost the guest, as only the target can measure it.
#[derive(Clone, Copy, Debug)]
pub struct Overhead {
    /// How many times tracing has made a vCPU leave the guest.
    pub vm_exits: u64,
    /// Real time divided by the time that the guest has seen.
    pub clock_dilation: f64,
    /// The cost of one call's entry and exit as traps, or else of one single step.
    pub trapped_call: Duration,
    /// The cost of one call's entry and exit as inline probes, if those have been measured.
    pub inline_call: Option<Duration>,
}

/// A vCPU that has stopped in the guest's kernel. Nothing that it returns is trusted.
pub trait StoppedCpu: Cpu + Sized {
    /// Returns the vCPU's number, counting from 0.
    fn index(&self) -> u16;
    /// Returns its stack pointer.
    fn stack_pointer(&self) -> u64;
    /// Returns the address of the instruction that stopped it, or of the one after that.
    fn instruction_pointer(&self) -> u64;
    /// Returns an argument of the function that it is entering, counting from 0.
    fn argument(&self, index: usize) -> u64;
    /// Says whether it stopped in the middle of a single step, which the target will go on to report.
    fn is_stepped(&self) -> bool;
    /// Returns where [`Target::resume`] has sent it, unless that is simply the next instruction.
    fn jump_target(&self) -> Option<u64>;

    /// Finds the task that it is running, and the stack that holds `slot`. A step that was buffered knows that as it was then.
    fn task(&self, layout: &Layout, slot: u64) -> Option<HitTask> {
        Some(HitTask::read(layout, self, layout.locate(self, slot)?))
    }

    /// Says whether it is handling an interrupt.
    fn in_interrupt(&self, layout: &Layout) -> bool {
        layout.in_interrupt(self)
    }
}

/// A machine whose guest can be traced.
///
/// The tracer is generic over its target, so that a buffered hit reaches the trace with no indirect call.
pub trait Target {
    /// Why an operation failed. An error ends the run, unless it concerns only one module.
    type Error: Display;
    /// Proof that no vCPU is running guest code. The vCPUs go on when the last one is dropped.
    type Pause;
    /// A vCPU that has stopped for the tracer.
    type Vcpu<'a>;
    /// The branch tracers of one vCPU.
    type BranchTracers: BranchTracers;

    // The machine.

    /// Returns the number of vCPUs.
    fn cpu_count(&self) -> u16;
    /// Stops every vCPU. Pauses can nest.
    fn pause(&self) -> Self::Pause;
    /// Gives `sink` every hit that inline probes had buffered before this call: in the order of their times, or through
    /// [`HitSink::fork`].
    fn drain(&mut self, sink: &mut impl HitSink);
    /// Takes the step at which [`Self::drain`] has stopped, in a target that buffers steps among its hits. The vCPU is as that
    /// step left it.
    fn take_buffered_step<'v>(&mut self) -> Option<(Self::Vcpu<'v>, Step)> {
        None
    }

    /// Returns the kernel's address space.
    fn kernel_memory(&self) -> KernelMemory;
    /// Says where a vCPU is, or returns `None` if it is not running code that the target understands.
    fn snapshot(&self, pause: &Self::Pause, cpu: u16) -> Option<CpuSnapshot>;
    /// Warns the target that many traps are about to come, whose time it may hide from the guest.
    fn expect_traps(&mut self) -> Result<(), Self::Error>;
    /// Returns what tracing has cost so far.
    fn overhead(&self) -> Overhead;

    /// Says why the times of buffered hits cannot be trusted, if they cannot.
    fn doubt_about_times(&self) -> Option<String> {
        None
    }

    // Text and probes.

    /// Makes `text` ready to take probes, and starts to report the guest's writes to it.
    fn add_text(&mut self, pause: &Self::Pause, text: Range<u64>, owner: TextOwner) -> Result<(), Self::Error>;
    /// Takes the detours of text that has been added, with addresses that KASLR has moved by `slide`. A probe that one of them has
    /// a site for is still added by the address of the guest's own instruction. An emulator is given none.
    fn add_detours(&mut self, _pause: &Self::Pause, _detours: &[Detour], _slide: u64) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Takes the detours that have no armed probe out of the text, once recording has stopped.
    fn remove_unused_detours(&mut self, _pause: &Self::Pause) {}

    /// Gives the guest back text that was added, as the guest believes it to be, and forgets the probes in it.
    fn remove_text(&mut self, pause: &Self::Pause, text: Range<u64>) -> Result<(), Self::Error>;
    /// Takes the recipe that has the next id.
    fn add_recipe(&mut self, recipe: Recipe);
    /// Adds a probe to text that has been added. The probe overlaps no other, and is not armed.
    fn add_probe(&mut self, address: u64, kind: ProbeKind) -> ProbeId;
    /// Arms a probe, or disarms it if `form` is `None`.
    fn set_probe(&mut self, pause: &Self::Pause, probe: ProbeId, form: Option<ProbeForm>);
    /// Returns the probes that should be armed, but whose sites hold code that a probe cannot stand in for.
    fn blocked_probes(&self) -> Vec<ProbeId>;
    /// Returns how many probes are traps although they are armed as inline ones.
    fn probes_that_stayed_traps(&self) -> usize;
    /// Sets up inline probes. `vcpu` has trapped at a function's entry, so it has the kernel's page tables.
    fn enable_inline_probes(
        &mut self,
        pause: &Self::Pause,
        vcpu: &mut Self::Vcpu<'_>,
    ) -> Result<InlineSupport, Self::Error>;

    // Keeping probes out of the way while the guest patches its own text. An emulator changes no guest byte but those of a
    // replacement, and so needs only the first two of these.

    /// Takes a probe out of the text until [`Self::show_probe`], and says whether it was armed. Calls can nest.
    fn hide_probe(&mut self, pause: &Self::Pause, probe: ProbeId) -> bool;
    /// Undoes one call of [`Self::hide_probe`].
    fn show_probe(&mut self, pause: &Self::Pause, probe: ProbeId);
    /// Takes out every probe but the return stub, and stops reporting the guest's writes to its text.
    fn suspend_probes(&mut self, _pause: &Self::Pause) -> Result<(), Self::Error> {
        Ok(())
    }
    /// Undoes [`Self::suspend_probes`], over the bytes that the guest has left.
    fn resume_probes(&mut self, _pause: &Self::Pause) -> Result<(), Self::Error> {
        Ok(())
    }
    /// Arms no probe over what the guest writes next, until [`Self::rearm_overwritten_probes`]. The guest will read that back.
    fn expect_read_back(&mut self) {}

    /// Arms again the probes that the guest has overwritten, where the bytes that it left allow that.
    fn rearm_overwritten_probes(&mut self) {}

    // A vCPU that has stopped.

    /// Lets go of whatever else the target uses in the kernel's memory, once all text has been removed. Another kernel
    /// is about to take that memory over.
    fn release_kernel(&mut self, pause: &Self::Pause) -> Result<(), Self::Error>;

    /// Gives access to the vCPU's registers and memory.
    fn inspect(vcpu: &Self::Vcpu<'_>) -> impl StoppedCpu;
    /// Replaces the contents of `fetched` with what an inline probe with this recipe would have fetched.
    fn fetch(&self, vcpu: &Self::Vcpu<'_>, at: FetchPoint, recipe: RecipeId, fetched: &mut Fetched);
    /// Returns the slot of the frame in which the vCPU has trapped at `probe`.
    fn trapped_slot(&self, vcpu: &Self::Vcpu<'_>, probe: ProbeId) -> u64;
    /// Returns where the frame at `slot` really returns to, or `None` if its stack is not mapped.
    fn return_address(&self, vcpu: &Self::Vcpu<'_>, slot: u64) -> Option<u64>;
    /// Makes the frame at `slot` return through the [`ProbeKind::ReturnStub`], and says whether that was possible.
    fn swap_return_address(&mut self, _vcpu: &Self::Vcpu<'_>, _slot: u64) -> bool {
        false
    }
    /// Forgets the swapped return addresses in a part of a stack that will never be returned on.
    fn forget_return_addresses(&mut self, _stack: Range<u64>) {}
    /// Carries out the instruction that the probe displaced. Returns `false` if the vCPU's stack does not allow that.
    fn resume(&mut self, vcpu: &mut Self::Vcpu<'_>, probe: ProbeId) -> bool;
    /// Makes the vCPU run the probe's site again, with whatever is there now.
    fn retry(&mut self, vcpu: &mut Self::Vcpu<'_>, probe: ProbeId);

    /// If the `struct pt_regs` at `registers` is of a fault in a detour, makes it show the guest's own instruction.
    fn show_fault_in_place(&self, _vcpu: &Self::Vcpu<'_>, _registers: u64) {}

    // Branch tracers.

    /// Returns the address at which a branch tracer sees a probe, if that is in a detour.
    fn moved_site(&self, _probe: ProbeId) -> Option<u64> {
        None
    }

    /// Returns the branch as the guest would have taken it with no detours, or `None` if it only leads into one or out of one.
    fn without_detours(&self, branch: TakenBranch) -> Option<TakenBranch> {
        Some(branch)
    }

    /// Returns the branch tracers of each vCPU, or an empty slice if this run can have none.
    fn branch_tracers(&self) -> &[Self::BranchTracers];
    /// Returns the same for changing.
    fn branch_tracers_mut(&mut self) -> &mut [Self::BranchTracers];
    /// Reads the host's own symbols, for the sources that record the host's side of a vCPU.
    fn host_symbols(&self) -> Box<dyn HostSymbols>;
}
