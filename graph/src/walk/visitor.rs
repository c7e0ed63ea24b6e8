//! The sink for a walk's calls, and the values that it receives.

use std::io;
use std::sync::Arc;

use super::trail::Followed;
use crate::branch::{Seen, Source};
use crate::value::{Occurrence, Value};
use crate::{Ending, Event, Identity, Location, Nanos, Origin, Patch, StackFrame, SymbolId, Symbols, TaskId};

/// A call, as known at its entry.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// The call's number among all of the trace's calls, in entry order.
    pub index: u64,
    /// The function called.
    pub function: SymbolId,
    /// The call's return address.
    pub caller: Location,
    /// How many shown calls of the same task enclose it.
    pub depth: usize,
    /// The vCPU that entered it.
    pub cpu: u16,
    /// The task that made it.
    pub task: TaskId,
    /// That task's pid and name at the time, where known.
    pub identity: Option<Identity>,
    /// When the call was entered, in corrected time. A task's outermost call starts at its real time, and the tracer's
    /// cost is subtracted from the time of everything inside it.
    pub start: Nanos,
    /// When the call was entered, in real time.
    pub real_start: Nanos,
    /// Whether it ran inside a hard or soft interrupt or an NMI.
    pub irq: bool,
    /// How the call was seen.
    pub origin: Origin,
    /// The raw arguments, if they were recorded.
    pub arguments: Option<Arc<[u64]>>,
    /// What was read from memory at its entry. [`Symbols::values`] names these, and adds the arguments.
    pub values: Option<Arc<[Value]>>,
    /// What was read at its return. This is set only once the call has ended.
    pub return_values: Option<Arc<[Value]>>,
    /// This is set only for a visitor that wants return sites.
    pub(super) followed: Option<Box<Followed>>,
}

/// A branch, or a gap in the branches.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Branch {
    /// The vCPU that took the branch.
    pub cpu: u16,
    /// The source that recorded it.
    pub source: Source,
    /// When the branch was taken, in real time, as precisely as its source knows.
    pub time: Nanos,
    /// The branch or the gap.
    pub seen: Seen,
}

/// What becomes known about a call when it ends.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Close {
    /// How the call ended.
    pub ending: Ending,
    /// The vCPU that the task was last seen on.
    pub cpu: u16,
    /// The task's pid and name at the end of the call.
    pub identity: Option<Identity>,
    /// The corrected time from the call's entry to its end.
    pub duration: Nanos,
    /// When the call ended, in real time.
    pub real_end: Nanos,
    /// `duration` minus the durations of the recorded calls directly inside this one, whether shown or not.
    pub self_time: Nanos,
    /// The part of `duration` in which other tasks had the CPU, whether this one was asleep or preempted.
    pub asleep: Nanos,
    /// The part of `self_time` for which that is so.
    pub self_asleep: Nanos,
    /// The part of `duration` that was spent in recorded interrupts. It is zero if the call is itself in one.
    pub interrupted: Nanos,
    /// The number of calls past the depth limit whose innermost shown ancestor is this call.
    pub overruns: u64,
    /// The raw result, if it was recorded.
    pub result: Option<u64>,
    /// The instruction that the call left through, if that was recorded. After a tail call it is in another function.
    pub exit_site: Option<Location>,
    /// Whether an error started in this call that was passed up to a system call or to the outermost call. This is set only with
    /// [`Selection::errors_only`](crate::Selection::errors_only).
    pub starts_error: bool,
    /// The number of identical calls after this one that [`Selection::fold`](crate::Selection::fold) left out.
    pub repeats: u64,
    /// The number of calls so far in all tasks.
    pub(super) calls_entered: u64,
}

/// When, where and in which task something happened.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Moment {
    /// The corrected time, on the same scale as [`Call::start`] for this task.
    pub time: Nanos,
    /// The real time.
    pub real_time: Nanos,
    /// The vCPU that it happened on.
    pub cpu: u16,
    /// The task that it happened in.
    pub task: TaskId,
    /// The task's pid and name, where known.
    pub identity: Option<Identity>,
    /// How many shown calls the task was inside.
    pub depth: usize,
}

/// What a trace holds besides calls and branches.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Note<'a> {
    /// A line of the guest's log.
    Log(&'a str),
    /// What is being recorded changes from here on. The text says how.
    Change(&'a str),
    /// Some calls cannot be seen for a while from here on. The text says why.
    Gap(&'a str),
    /// A probe hit on this vCPU could not be recorded.
    Lost(u16),
    /// The task will make no more calls.
    TaskExit(TaskId),
    /// The chunk at this offset is damaged, and is skipped. All open calls have been closed as inferred.
    Damaged(u64),
    /// A kernel event.
    Event(&'a Moment, &'a Event),
    /// The guest wrote to its text.
    Patch(&'a Moment, &'a Patch),
    /// The kernel has logged this title of a `WARN`, an oops, or the report of a sanitizer or of lockdep.
    Warning(&'a Moment, &'a str),
    /// A task leaves its CPU. It is inside a call, unless the trace has [`Header::wakers`](crate::Header::wakers).
    Off(&'a Moment),
    /// That task is back on a CPU.
    On(&'a Moment),
    /// A task, or an interrupt that has come in it, wakes the task with this pid.
    Wakeup(&'a Moment, u32),
    /// A task that is off its CPU has been woken. A trace has this where the wake-up itself is missing, or comes out of order.
    Runnable(TaskId),
    /// All of the task's open calls at its next [`Self::Off`] or [`Self::Wakeup`], whether recorded or not, outermost first.
    Stack(TaskId, &'a [StackFrame]),
}

/// Receives the calls of a trace.
///
/// Each task's calls arrive properly nested. Every call that is entered is also left, unless the visitor ends the walk
/// first, by returning an error or through [`Self::is_done`].
pub trait Visitor {
    /// Receives the symbols that later calls refer to. A live trace calls this again when it has more.
    fn symbols(&mut self, _symbols: &Symbols) {}
    /// Returns whether the visitor will ask for [`Symbols::return_site`], which makes the walk slower.
    fn wants_return_sites(&self) -> bool {
        false
    }
    /// Returns whether the walk may use the trace's index to skip what [`Selection::range`](crate::Selection::range) and
    /// [`Selection::last`](crate::Selection::last) leave out.
    ///
    /// The same calls are shown either way. But one that began in a skipped part has an [`index`](Call::index) that is only
    /// unique, and the visitor misses the notes about scheduling, [`Note::TaskExit`] and [`Note::Damaged`] in those parts. A
    /// checkpoint does not hold what shows the way to a return, so nothing is skipped for a visitor that wants return sites.
    fn allows_skipping(&self) -> bool {
        false
    }

    /// Called when a call begins.
    fn enter(&mut self, _call: &Call) -> io::Result<()> {
        Ok(())
    }
    /// Called when the innermost open call of `call.task` ends.
    fn leave(&mut self, _call: &Call, _close: &Close) -> io::Result<()> {
        Ok(())
    }
    /// Called for each branch and gap. `inside` is the task's innermost call, if that is shown.
    fn branch(&mut self, _branch: &Branch, _inside: Option<&Call>) -> io::Result<()> {
        Ok(())
    }
    /// Called for each kernel event, with its typed values unless the trace is of format 1. By default the event is passed
    /// on to [`Self::note`].
    fn event(&mut self, moment: &Moment, event: &Event, _occurrence: Option<Occurrence<'_>>) -> io::Result<()> {
        self.note(moment.real_time, Note::Event(moment, event))
    }
    /// Called for anything else that happened, with its real time.
    fn note(&mut self, _time: Nanos, _note: Note<'_>) -> io::Result<()> {
        Ok(())
    }
    /// Called at the end of a walk, and whenever a live trace has nothing more for now.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
    /// Returns whether the visitor has seen all that it wants.
    ///
    /// The walk asks after each call, return, branch, event and note. Once the answer is `true`, it calls only
    /// [`Self::flush`], and succeeds without reading the rest of the trace.
    fn is_done(&self) -> bool {
        false
    }
}
