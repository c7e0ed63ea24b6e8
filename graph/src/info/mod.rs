//! A trace's metadata, and the totals of what it holds.
//!
//! [`Info::of`] is the analysis. Its result renders as text through `Display`, and as JSON through `Serialize`.

mod render;

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use rustc_hash::FxHashSet;
use serde::Serialize;

use crate::branch::{Seen, Source};
use crate::trace::index::Totals;
use crate::walk::walk_spans_with_log;
use crate::warnings::{self, Warning};
use crate::{
    Architecture, Branch, Call, Close, Damage, Ending, Error, Header, Nanos, Note, Origin, Selection, Summary, Symbols,
    TaskId, Trace, Visitor, walk,
};

/// The calls of one task that were past the depth limit.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TaskOverruns {
    /// The task's number in the trace.
    pub task: u32,
    /// The task's pid, where known.
    pub pid: Option<u32>,
    /// The task's name, where known.
    pub comm: Option<String>,
    /// How many calls were left out.
    pub overruns: u64,
}

/// Totals over a whole trace.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// The number of recorded calls.
    pub calls: u64,
    /// The number of recorded entries, returns and kernel events together.
    pub events: u64,
    /// The number of kernel events alone.
    pub kernel_events: u64,
    /// The number of intervals in which some calls could not be seen.
    pub gaps: u64,
    /// The number of calls inside interrupts.
    pub irq_calls: u64,
    /// The number of calls that ended with no return seen, including those that a task exited in.
    pub inferred: u64,
    /// The number of calls that had not returned when the trace ended.
    pub open: u64,
    /// The number of probe hits that could not be recorded.
    pub lost: u64,
    /// The number of calls past the depth limit.
    pub overruns: u64,
    /// The calls past the depth limit, for each task that had any.
    pub overruns_by_task: Vec<TaskOverruns>,
    /// The number of tasks that made a recorded call.
    pub tasks: u64,
    /// The number of calls that were seen in branch records, and by no probe.
    pub branch_calls: u64,
    /// The number of recorded branches.
    pub branches: u64,
    /// The number of places where branches are missing.
    pub branch_gaps: u64,
    /// The sources that the branches and gaps came from.
    pub branch_sources: BTreeSet<Source>,
}

impl Counts {
    /// A trace that has overruns has no totals in its index.
    fn from_totals(totals: &Totals) -> Self {
        let sources = totals.branch_sources.iter().filter_map(|&number| Source::ALL.get(usize::from(number)));
        Self {
            calls: totals.calls,
            events: totals.calls.saturating_add(totals.returns).saturating_add(totals.events),
            kernel_events: totals.events,
            gaps: totals.gaps,
            irq_calls: totals.irq_calls,
            inferred: totals.inferred,
            open: totals.open_calls(),
            lost: totals.lost,
            overruns: 0,
            overruns_by_task: Vec::new(),
            tasks: totals.tasks,
            branch_calls: totals.branch_calls,
            branches: totals.branches,
            branch_gaps: totals.branch_gaps,
            branch_sources: sources.copied().collect(),
        }
    }
}

/// Everything that `guestgraph info` shows.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Info {
    /// The version of the file's format.
    pub format_version: u32,
    /// The guest's architecture, if the trace names it. A trace that names none is from x86-64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arch: Option<Architecture>,
    /// What was known when the run began.
    #[serde(flatten)]
    pub header: Header,
    /// The totals over the whole trace.
    #[serde(flatten)]
    pub counts: Counts,
    /// How the run ended. This is the default value if the trace is truncated.
    #[serde(flatten)]
    pub summary: Summary,
    /// The warnings that the guest's kernel has given.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<Warning>,
    /// Whether the file ends before its run did.
    pub truncated: bool,
    /// The damaged chunks that were skipped.
    pub damaged: Vec<Damage>,
    /// Whether the totals come from the index, so that there may be damage which has not been found.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unverified: bool,
    /// The size of the file.
    pub bytes: u64,
    /// The guest's console output, if it was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<Vec<String>>,
}

#[derive(Default)]
struct Counter {
    counts: Counts,
    /// The tasks that have been counted and have not exited.
    live_tasks: FxHashSet<TaskId>,
    overruns: BTreeMap<TaskId, TaskOverruns>,
    log: Option<Vec<String>>,
    warnings: warnings::Finder,
}

impl Visitor for Counter {
    fn symbols(&mut self, symbols: &Symbols) {
        self.warnings.symbols(symbols);
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.warnings.enter(call)?;
        self.counts.calls += 1;
        self.counts.events += 1;
        self.counts.irq_calls += u64::from(call.irq);
        self.counts.branch_calls += u64::from(call.origin == Origin::Branch);
        if call.depth == 0 && self.live_tasks.insert(call.task) {
            self.counts.tasks += 1;
        }
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        self.warnings.leave(call, close)?;
        match close.ending {
            Ending::Returned => self.counts.events += 1,
            Ending::Inferred | Ending::TaskExited => self.counts.inferred += 1,
            Ending::Open => self.counts.open += 1,
        }
        if close.overruns > 0 {
            self.counts.overruns += close.overruns;
            let task = self.overruns.entry(call.task).or_insert_with(|| TaskOverruns {
                task: call.task.0,
                pid: call.identity.map(|identity| identity.pid),
                comm: call.identity.map(|identity| identity.comm.to_text().into()),
                overruns: 0,
            });
            task.overruns += close.overruns;
        }
        Ok(())
    }

    fn branch(&mut self, branch: &Branch, _: Option<&Call>) -> io::Result<()> {
        self.counts.branch_sources.insert(branch.source);
        match branch.seen {
            Seen::Branch { .. } => self.counts.branches += 1,
            Seen::Gap(_) => self.counts.branch_gaps += 1,
        }
        Ok(())
    }

    fn note(&mut self, time: Nanos, note: Note<'_>) -> io::Result<()> {
        self.warnings.note(time, note)?;
        match note {
            Note::Log(line) => {
                if let Some(log) = &mut self.log {
                    log.push(line.into());
                }
            }
            Note::Gap(_) => self.counts.gaps += 1,
            Note::Event(..) => {
                self.counts.events += 1;
                self.counts.kernel_events += 1;
            }
            Note::Lost(_) => self.counts.lost += 1,
            Note::TaskExit(task) => {
                self.live_tasks.remove(&task);
            }
            _ => {}
        }
        Ok(())
    }
}

impl Info {
    /// Reads all of `trace`. With `with_log`, the result includes the guest's log.
    pub fn of(trace: &Trace, with_log: bool) -> Result<Self, Error> {
        let mut counter = Counter { log: with_log.then(Vec::new), ..Counter::default() };
        walk(trace, &Selection::everything(), &mut counter)?;
        trace.check_index()?;
        Ok(Self::new(trace, counter))
    }

    /// Does the same from the trace's index, and reads only the parts that have the warnings and the log. A trace whose index
    /// has no totals is read whole.
    pub fn from_index(trace: &Trace, with_log: bool) -> Result<Self, Error> {
        let Some(totals) = &trace.index().totals else { return Self::of(trace, with_log) };
        let mut counter = Counter { log: with_log.then(Vec::new), ..Counter::default() };
        let needs_log = with_log || totals.warnings > 0;
        if needs_log && !walk_spans_with_log(trace, &mut counter, |counter| counter.warnings.forget_open_calls())? {
            return Self::of(trace, with_log);
        }
        counter.counts = Counts::from_totals(totals);
        Ok(Self { unverified: true, ..Self::new(trace, counter) })
    }

    fn new(trace: &Trace, counter: Counter) -> Self {
        let mut header = trace.header().clone();
        if trace.summary().is_some_and(|summary| summary.engine_fallback.is_some()) {
            header.engine = "breakpoint".into();
        }
        Self {
            unverified: false,
            format_version: trace.format_version(),
            arch: trace.recorded_architecture().cloned(),
            header,
            damaged: trace.damage(),
            counts: Counts { overruns_by_task: counter.overruns.into_values().collect(), ..counter.counts },
            summary: trace.summary().cloned().unwrap_or_default(),
            warnings: counter.warnings.found,
            truncated: trace.summary().is_none(),
            bytes: trace.bytes(),
            log: counter.log,
        }
    }
}
