//! Streams a trace's calls to a view, holding only those that are open.

mod choice;
mod failures;
mod live;
mod stack;
mod walker;

use std::io;
use std::sync::Arc;

pub use self::live::Live;
use self::walker::Walker;
use crate::branch::{Seen, Source};
use crate::{
    Ending, Error, Event, Identity, Location, Nanos, Origin, Patch, Selection, SymbolId, Symbols, TaskId, Trace,
};

/// A call, as known at its entry.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// Its place among all the trace's calls, in entry order.
    pub index: u64,
    /// The function called.
    pub function: SymbolId,
    /// Its return address.
    pub caller: Location,
    /// How many shown calls of its task enclose it.
    pub depth: usize,
    /// The vCPU that entered it.
    pub cpu: u16,
    /// The task that made it.
    pub task: TaskId,
    /// That task's pid and name at the time, where known.
    pub identity: Option<Identity>,
    /// When it was entered. A task's outermost call starts at its real time, and the tracer's cost is taken out of all
    /// that happens inside.
    pub start: Nanos,
    /// The same in real time.
    pub real_start: Nanos,
    /// Whether it ran inside a hard or soft interrupt or an NMI.
    pub irq: bool,
    /// How it was seen.
    pub origin: Origin,
    /// The registers of its arguments, if they were recorded.
    pub arguments: Option<Arc<[u64]>>,
}

/// A branch, or a gap in the branches.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Branch {
    /// The vCPU.
    pub cpu: u16,
    /// The source that recorded it.
    pub source: Source,
    /// When it was taken, in real time, as nearly as its source knows.
    pub time: Nanos,
    /// What it is.
    pub seen: Seen,
}

/// What the end of a call adds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Close {
    /// How it ended.
    pub ending: Ending,
    /// The vCPU that its task was last seen on.
    pub cpu: u16,
    /// The task's pid and name by then.
    pub identity: Option<Identity>,
    /// From entry to end.
    pub duration: Nanos,
    /// The end, in real time.
    pub real_end: Nanos,
    /// `duration` less that of the recorded calls directly inside it, shown or not.
    pub self_time: Nanos,
    /// The part of `duration` in which other tasks had the CPU.
    pub asleep: Nanos,
    /// The part that was spent in recorded interrupts, unless it is in one itself.
    pub interrupted: Nanos,
    /// Calls past the depth limit, of which this is the innermost shown ancestor.
    pub overruns: u64,
    /// The register of its result, if that was recorded.
    pub result: Option<u64>,
    /// With [`Selection::errors_only`]: whether the error of an outermost failed call started here.
    pub starts_error: bool,
    /// How many more times it was made just so, in calls that [`Selection::fold`] leaves out.
    pub repeats: u64,
}

/// When, where and in which task something happened.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Moment {
    /// On the same scale as the task's calls.
    pub time: Nanos,
    /// In real time.
    pub real_time: Nanos,
    /// The vCPU.
    pub cpu: u16,
    /// The task.
    pub task: TaskId,
    /// Its pid and name, where known.
    pub identity: Option<Identity>,
    /// How many shown calls it is inside.
    pub depth: usize,
}

/// What a trace holds besides calls and branches.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Note<'a> {
    /// A line of the guest's log.
    Log(&'a str),
    /// What is recorded changes from here on.
    Change(&'a str),
    /// For a while from here on, some calls cannot be seen, as these words say.
    Gap(&'a str),
    /// An event that this vCPU could not record.
    Lost(u16),
    /// The task will make no more calls.
    TaskExit(TaskId),
    /// The chunk at this offset is damaged. All calls have been closed as inferred, and it is skipped.
    Damaged(u64),
    /// One of the kernel's events.
    Event(&'a Moment, &'a Event),
    /// The guest wrote to its text.
    Patch(&'a Moment, &'a Patch),
    /// A task that is inside a call leaves its CPU.
    Off(&'a Moment),
    /// It has one again.
    On(&'a Moment),
}

/// A view of a trace. Each task's calls come properly nested, and every call that is entered is left.
pub trait Visitor {
    /// These are the symbols that what follows refers to. A live trace has more as it goes on.
    fn symbols(&mut self, _symbols: &Symbols) {}
    /// A call begins.
    fn enter(&mut self, _call: &Call) -> io::Result<()> {
        Ok(())
    }
    /// The innermost open call of `call.task` ends.
    fn leave(&mut self, _call: &Call, _close: &Close) -> io::Result<()> {
        Ok(())
    }
    /// A branch is taken, directly `inside` a shown call or else outside any.
    fn branch(&mut self, _branch: &Branch, _inside: Option<&Call>) -> io::Result<()> {
        Ok(())
    }
    /// Something else happened, at this real time.
    fn note(&mut self, _time: Nanos, _note: Note<'_>) -> io::Result<()> {
        Ok(())
    }
    /// A live trace has nothing more for now, or any trace has ended.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Shows `visitor` the calls of `trace` that `selection` keeps.
pub fn walk(trace: &Trace, selection: &Selection, visitor: &mut impl Visitor) -> Result<(), Error> {
    walk_chosen(trace, selection, choice::Choice::of(trace, selection)?, visitor)
}

fn walk_chosen(
    trace: &Trace,
    selection: &Selection,
    choice: choice::Choice,
    visitor: &mut impl Visitor,
) -> Result<(), Error> {
    selection.check(trace)?;
    let mut walker = Walker::new(selection.clone(), choice);
    walker.learn(trace.symbols(), visitor);
    trace.bodies(|offset, body| match body {
        Some(body) => walker.take_body(body, visitor),
        None => walker.skip_damage(offset, visitor).map(|()| true),
    })?;
    Ok(walker.finish(Nanos(trace.summary().map_or(0, |summary| summary.end_ns)), visitor)?)
}
