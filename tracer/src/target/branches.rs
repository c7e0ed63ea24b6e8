//! What the tracer needs from a target's branch tracers.

use guestgraph_graph::branch::{Gap, Source, Transfer};
use guestgraph_graph::{Nanos, Symbol};

/// A branch that a vCPU took.
#[derive(Clone, Copy, Debug)]
pub struct TakenBranch {
    /// The address of the branch instruction, or of the instruction that was interrupted.
    pub from: u64,
    /// The branch's target.
    pub to: u64,
    /// When it was taken.
    pub time: Nanos,
    /// What kind of branch it is.
    pub transfer: Transfer,
    /// The length of the instruction at `from`, or 0 if that is not known.
    pub length: u8,
}

/// What a branch tracer records.
#[derive(Clone, Copy, Debug)]
pub enum BranchRecord {
    /// A branch was taken.
    Branch(TakenBranch),
    /// Branches are missing between the record before and the record after.
    Gap(Gap),
}

/// A single step that did more than go on to the next instruction.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// The vCPU took a branch.
    Branch {
        /// The address of the instruction that was stepped.
        from: u64,
        /// Where the vCPU is now.
        to: u64,
        /// Whether an interrupt or an exception came first, so that the instruction did not run.
        interrupted: bool,
    },
    /// The vCPU took this branch, which the target has decoded and timed by itself.
    Taken(TakenBranch),
    /// The vCPU ran on for more than one instruction.
    Lost,
}

/// Why the tracer collects a vCPU's branch records. Some hardware can be read only on the vCPU's own thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CollectReason {
    /// The vCPU has trapped at a probe, and this is its thread.
    Trap,
    /// The branch tracers have woken the vCPU, and this is its thread.
    Woken,
    /// Time has passed, or the guest's code is about to change. This may be any thread.
    Poll,
}

/// The branch tracers of one vCPU. They all have the same source, and the trace takes each record once.
///
/// A target may let other users attach to the same source. Those count only for [`Self::recording_source`].
pub trait BranchTracers {
    /// Why a tracer could not be attached.
    type Error;

    /// Attaches a tracer with a buffer of this size, and calls it `id`.
    fn attach(&mut self, id: u64, source: Source, buffer_bytes: usize) -> Result<(), Self::Error>;
    /// Detaches a tracer. If it was the last, returns the records that have not been read.
    fn detach(&mut self, id: u64) -> Vec<BranchRecord>;
    /// Returns the ids of the attached tracers, oldest first.
    fn ids(&self) -> Vec<u64>;
    /// Returns the source of the attached tracers, whether or not they are paused.
    fn attached_source(&self) -> Option<Source>;
    /// Returns the source that is running now, for the trace or for any other user.
    fn recording_source(&self) -> Option<Source>;
    /// Says whether the tracers are paused.
    fn is_paused(&self) -> bool;
    /// Pauses or resumes the tracers, and those that are attached later.
    fn set_paused(&mut self, paused: bool);
    /// Says whether the vCPU is doing anything of interest. It is single-stepped only while it is.
    fn set_focus(&mut self, focused: bool);
    /// Moves a batch of records from the hardware to where [`Self::next_record`] finds them, and says whether there may
    /// be more.
    fn collect(&mut self, reason: CollectReason) -> bool;
    /// Returns the oldest record that has not been read.
    fn next_record(&mut self) -> Option<BranchRecord>;
    /// Adds a record for what no hardware saw: a single step, or a branch that a probe displaced.
    fn report(&mut self, step: Step);
}

/// The names of the host's own functions.
pub trait HostSymbols: Send {
    /// Returns the start of the function that holds `address`.
    fn function_start(&self, address: u64) -> Option<u64>;
    /// Describes the function whose start [`Self::function_start`] returned.
    fn symbol(&self, start: u64) -> Symbol;
}
