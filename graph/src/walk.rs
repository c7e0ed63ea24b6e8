//! Streams a trace's calls to a view, holding only those that are open.

use std::io;

use rustc_hash::FxHashMap;

use crate::branch::{Seen, Source};
use crate::{Ending, Error, Identity, Kind, Location, Nanos, Origin, Record, Selection, SymbolId, TaskId, Trace};

/// A call, as known at its entry.
#[derive(Clone, Copy, Debug)]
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
    /// When it was entered.
    pub start: Nanos,
    /// Whether it ran inside a hard or soft interrupt or an NMI.
    pub irq: bool,
    /// How it was seen.
    pub origin: Origin,
}

/// A branch, or a gap in the branches.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Branch {
    /// The vCPU.
    pub cpu: u16,
    /// The source that recorded it.
    pub source: Source,
    /// When it was taken, as nearly as its source knows.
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
    /// `duration` less that of the recorded calls directly inside it, shown or not.
    pub self_time: Nanos,
    /// Calls past the depth limit, of which this is the innermost shown ancestor.
    pub overruns: u64,
}

/// What a trace holds besides calls.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Note<'a> {
    /// A line on the guest's console.
    Log(&'a str),
    /// What is recorded changes from here on.
    Change(&'a str),
    /// An event that this vCPU could not record.
    Lost(u16),
    /// The task will make no more calls.
    TaskExit(TaskId),
}

/// A view of a trace. Each task's calls come properly nested, and every call that is entered is left.
pub trait Visitor {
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
    /// Something else happened.
    fn note(&mut self, _time: Nanos, _note: Note<'_>) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Hidden,
    /// Selected, but not yet known to last long enough.
    Waiting,
    Shown,
}

struct Frame {
    call: Call,
    state: State,
    in_root: bool,
    in_callees: Nanos,
    overruns: u64,
}

struct Task {
    frames: Vec<Frame>,
    identity: Option<Identity>,
    admitted: bool,
    cpu: u16,
}

struct Walker<'a, V> {
    selection: &'a Selection,
    roots: Vec<bool>,
    visitor: &'a mut V,
    calls: u64,
}

/// Shows `visitor` the calls of `trace` that `selection` keeps.
pub fn walk(trace: &Trace, selection: &Selection, visitor: &mut impl Visitor) -> Result<(), Error> {
    let mut walker = Walker { selection, roots: selection.root_symbols(trace.symbols())?, visitor, calls: 0 };
    let mut tasks = FxHashMap::default();
    let mut end = Nanos(trace.summary().map_or(0, |summary| summary.end_ns));
    trace.records(|record| {
        end = end.max(record.time);
        walker.take(&mut tasks, record)
    })?;

    let mut tasks: Vec<_> = tasks.into_iter().collect();
    tasks.sort_unstable_by_key(|&(id, _)| id);
    for (_, mut task) in tasks {
        while walker.leave(&mut task, end, Ending::Open)? {}
    }
    Ok(())
}

impl<V: Visitor> Walker<'_, V> {
    /// Returns `false` for a record that cannot be.
    fn take(&mut self, tasks: &mut FxHashMap<TaskId, Task>, record: Record) -> io::Result<bool> {
        let Record { time, cpu, task: id, kind } = record;
        let selection = self.selection;
        let new = || Task { frames: Vec::new(), identity: None, admitted: selection.admits_task(None), cpu };
        match kind {
            Kind::Enter { function, caller, irq, origin } => {
                let task = tasks.entry(id).or_insert_with(new);
                let (index, identity) = (self.calls, task.identity);
                self.calls += 1;
                let call =
                    Call { index, function, caller, depth: 0, cpu, task: id, identity, start: time, irq, origin };
                self.enter(task, call)?;
            }
            Kind::Leave(ending) => {
                let Some(task) = tasks.get_mut(&id) else { return Ok(false) };
                task.cpu = cpu;
                return self.leave(task, time, ending);
            }
            Kind::Name(identity) => {
                let task = tasks.entry(id).or_insert_with(new);
                task.identity = Some(identity);
                task.admitted = selection.admits_task(task.identity);
            }
            Kind::Overrun => match tasks.get_mut(&id).and_then(|task| task.frames.last_mut()) {
                Some(frame) => frame.overruns += 1,
                None => return Ok(false),
            },
            Kind::TaskExit => {
                if tasks.remove(&id).is_some_and(|task| !task.frames.is_empty()) {
                    return Ok(false);
                }
                self.visitor.note(time, Note::TaskExit(id))?;
            }
            Kind::Branch(source, seen) => {
                let task = tasks.get(&id);
                let frame = task.and_then(|task| task.frames.last());
                let inside = frame.filter(|frame| frame.state == State::Shown).map(|frame| &frame.call);
                let admitted = || task.map_or_else(|| selection.admits_task(None), |task| task.admitted);
                let wanted = match seen {
                    Seen::Gap(_) => true,
                    Seen::Branch { .. } if selection.goes_by_calls() => inside.is_some(),
                    Seen::Branch { .. } => admitted(),
                };
                if wanted && selection.admits_cpu(cpu) {
                    self.visitor.branch(&Branch { cpu, source, time, seen }, inside)?;
                }
            }
            Kind::Change(words) => self.visitor.note(time, Note::Change(&words))?,
            Kind::Lost => self.visitor.note(time, Note::Lost(cpu))?,
            Kind::Log(line) => self.visitor.note(time, Note::Log(&line))?,
        }
        Ok(true)
    }

    fn enter(&mut self, task: &mut Task, mut call: Call) -> io::Result<()> {
        let mut in_root = self.roots[call.function.0 as usize];
        if let Some(parent) = task.frames.last() {
            in_root |= parent.in_root;
            call.depth = parent.call.depth + usize::from(parent.state != State::Hidden);
        }
        let state = if !(in_root && task.admitted && self.selection.admits_call(&call)) {
            State::Hidden
        } else if self.selection.min_duration > Nanos(0) {
            State::Waiting
        } else {
            self.visitor.enter(&call)?;
            State::Shown
        };
        task.cpu = call.cpu;
        task.frames.push(Frame { call, state, in_root, in_callees: Nanos(0), overruns: 0 });
        Ok(())
    }

    /// Ends the task's innermost call. Returns `false` if it has none.
    fn leave(&mut self, task: &mut Task, time: Nanos, ending: Ending) -> io::Result<bool> {
        let Some(frame) = task.frames.last() else { return Ok(false) };
        let duration = time.since(frame.call.start);
        if frame.state == State::Waiting && duration >= self.selection.min_duration {
            // Whatever encloses a call lasts at least as long.
            for frame in task.frames.iter_mut().filter(|frame| frame.state == State::Waiting) {
                frame.state = State::Shown;
                self.visitor.enter(&frame.call)?;
            }
        }
        let Some(Frame { call, state, in_callees, overruns, .. }) = task.frames.pop() else { return Ok(false) };
        if let Some(parent) = task.frames.last_mut() {
            parent.in_callees.0 = parent.in_callees.0.saturating_add(duration.0);
            // Overruns are reported once, by the innermost call that is shown.
            if state != State::Shown {
                parent.overruns += overruns;
            }
        }
        if state == State::Shown {
            let self_time = duration.since(in_callees);
            let close = Close { ending, cpu: task.cpu, identity: task.identity, duration, self_time, overruns };
            self.visitor.leave(&call, &close)?;
        }
        Ok(true)
    }
}
