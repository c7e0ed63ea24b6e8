//! The one description of a function's entry or exit, whether a trap, a ring or a branch record showed it.

use guestgraph_graph::builder::Stack;
use guestgraph_graph::{Comm, Identity, Nanos, Origin};
use guestgraph_guest::FunctionId;
use guestgraph_guest::tasks::{Cpu, Layout, TaskIdentity, TaskLocation};

use super::ProbeId;
use crate::recipes::RecipeId;
use crate::recorder::RecorderSink;

/// A vCPU has entered or left a function, or has reached an event.
#[derive(Clone, Copy, Debug)]
pub struct Hit<'a> {
    /// The vCPU.
    pub cpu: u16,
    /// When it happened.
    pub time: Nanos,
    /// The frame's slot, which identifies the frame among those on its stack.
    pub slot: u64,
    /// What the source knows about the running task.
    pub task: HitTask,
    /// What happened.
    pub kind: HitKind,
    /// The recipe that says what `words` and `emitted` are.
    pub recipe: RecipeId,
    /// The words that were fetched at that moment.
    pub words: &'a [u64],
    /// The words that the recipe's programs emitted, which a few meaningless ones may follow.
    pub emitted: &'a [u64],
}

/// What the source of a [`Hit`] knows about the running task.
#[derive(Clone, Copy, Debug)]
pub enum HitTask {
    /// The source has read the current task.
    Known {
        /// The task and its stack.
        location: TaskLocation,
        /// The task's pid and name, or `None` if those cannot be read in this kernel.
        identity: Option<Identity>,
    },
    /// The source has only the slot, as at an inline exit. The task is found from the stack that holds the slot.
    ByStack {
        /// The number of the stack that holds the slot, if the source has reason to think it is no task's own.
        other_stack: Option<u64>,
    },
    /// The task is that of the vCPU's last hit. A hardware branch record has no stack pointer, so the slot is made up.
    Unchanged {
        /// The stack that the made-up slot is on.
        stack: Stack,
    },
}

impl HitTask {
    /// Reads the pid and name of the task at `location`, which `cpu` is running.
    pub fn read(layout: &Layout, cpu: &impl Cpu, location: TaskLocation) -> Self {
        Self::Known { location, identity: layout.identity(cpu, location.task).map(stored_identity) }
    }
}

/// Turns a pid and a name that were read from the guest into the form that the trace stores.
pub fn stored_identity(identity: TaskIdentity) -> Identity {
    Identity { pid: identity.pid, comm: Comm::new(&identity.comm) }
}

/// What a [`Hit`] reports.
#[derive(Clone, Copy, Debug)]
pub enum HitKind {
    /// A function was entered.
    Entry(EntryHit),
    /// A function was left, whether or not it is a traced one. On a CPU with a link register, this has where it returns to.
    Exit(Origin, Option<u64>),
    /// A stepped vCPU has reached an exit probe. The frame stays open until a branch shows whether the way out is a
    /// return or a tail call.
    ExitBegins,
    /// This probe inside a function was hit. The slot is some address on the stack that is in use.
    Event(ProbeId),
}

/// What a [`Hit`] knows at a function's entry.
#[derive(Clone, Copy, Debug)]
pub struct EntryHit {
    /// The function.
    pub callee: Callee,
    /// Where the function will really return to.
    pub return_address: u64,
    /// Whether the kernel's preempt count says that the vCPU is inside an interrupt.
    pub in_interrupt: bool,
    /// The [`PlainEntry::key`] of later entries from the same call site, if the target can deliver them as plain hits.
    pub plain_key: Option<u64>,
}

/// How the source of a [`Hit`] names the function that was entered.
#[derive(Clone, Copy, Debug)]
pub enum Callee {
    /// By the probe at its mcount site.
    Probe(ProbeId),
    /// By the function that a branch led to.
    Branch(FunctionId),
}

/// A buffered hit that has fetched nothing, and whose task is that of the hit before it.
#[derive(Clone, Copy, Debug)]
pub struct PlainHit {
    /// When it happened.
    pub time: Nanos,
    /// The frame's slot.
    pub slot: u64,
    /// What is known of the entry, or `None` if this is an exit.
    pub entry: Option<PlainEntry>,
    /// Where an exit returns to, on a CPU with a link register.
    pub returns_to: Option<u64>,
}

/// What a [`PlainHit`] knows at a function's entry.
#[derive(Clone, Copy, Debug)]
pub struct PlainEntry {
    /// One number that stands for both the probe and the return address.
    pub key: u64,
    /// Whether the kernel's preempt count says that the vCPU is inside an interrupt.
    pub in_interrupt: bool,
}

/// What inline probes cost the guest, in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProbeCosts {
    /// The cost of an entry probe that fetches nothing.
    pub entry: u64,
    /// The cost of an exit probe that fetches nothing.
    pub exit: u64,
}

/// A batch of one vCPU's plain hits, which come before any hit of another vCPU's.
///
/// Nearly all hits are plain, so the tracer reads them in place. An implementation should fit in a few registers.
pub trait PlainHits {
    /// What [`Self::consume`] needs to know about the hit that it passes.
    type Position;

    /// Returns the next hit, unless the batch is over.
    fn peek(&self) -> Option<(PlainHit, Self::Position)>;
    /// Moves past the hit that [`Self::peek`] has just returned.
    fn consume(&mut self, position: &Self::Position);

    /// Guesses the [`PlainEntry::key`] of a hit that is several places ahead, so that its call can be fetched from memory in
    /// time. A wrong guess does no harm.
    #[inline(always)]
    fn upcoming_key(&self) -> Option<u64> {
        None
    }
}

/// Takes the hits that a target has buffered.
pub trait HitSink {
    /// Takes one hit.
    fn hit(&mut self, hit: &Hit<'_>);

    /// Takes as many hits from the start of `hits` as can be recorded quickly, and returns the rest. The target must
    /// give the next of those to [`Self::hit`]. The vCPU is running `task`, whose pid and name are `identity`.
    fn plain_hits<H: PlainHits>(
        &mut self,
        cpu: u16,
        task: u64,
        identity: Option<Identity>,
        costs: ProbeCosts,
        hits: H,
    ) -> H;

    /// Notes that tracing has cost the vCPU this many nanoseconds since its last hit.
    fn charge(&mut self, cpu: u16, nanoseconds: u64);

    /// Notes that this many units of the vCPU's buffer made no sense, because the guest has written to it.
    fn corrupt(&mut self, cpu: u16, units: u64);

    /// Returns the address of the task that the vCPU's last hit was of, or 0 if there is none.
    fn running_task(&self, cpu: u16) -> u64;

    /// Gives `deliver` a sink for each vCPU, which other threads can use at the same time. It is not called if hits have to come in
    /// one order now.
    ///
    /// A vCPU's hits go only to its own sink. Before one gets the first hit of a task, the sink that has had that task last must have
    /// got the first hit of another.
    fn fork(&mut self, deliver: impl FnOnce(&mut [RecorderSink<'_, '_>]));
}
