//! What a trace holds, in numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, io};

use rustc_hash::FxHashSet;
use serde::Serialize;

use crate::branch::{Seen, Source};
use crate::text::printable;
use crate::{
    Branch, Call, Close, Ending, Error, Header, Nanos, Note, Origin, Selection, Summary, TaskId, Trace, Visitor, walk,
};

/// The calls of one task that were past the depth limit.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TaskOverruns {
    /// The task's number in the trace.
    pub task: u32,
    /// Its pid, where known.
    pub pid: Option<u32>,
    /// Its name, where known.
    pub comm: Option<String>,
    /// How many calls were left out.
    pub overruns: u64,
}

/// Totals over a whole trace.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// Calls recorded.
    pub calls: u64,
    /// Entries, returns and events of the kernel's recorded.
    pub events: u64,
    /// Of those, the events of the kernel's.
    pub kernel_events: u64,
    /// Stretches in which some calls could not be seen.
    pub gaps: u64,
    /// Calls inside interrupts.
    pub irq_calls: u64,
    /// Calls whose return was not seen, though they ended: those that a task exited in, too.
    pub inferred: u64,
    /// Calls that had not returned when the trace ended.
    pub open: u64,
    /// Probe hits that could not be recorded.
    pub lost: u64,
    /// Calls past the depth limit.
    pub overruns: u64,
    /// The same, by task.
    pub overruns_by_task: Vec<TaskOverruns>,
    /// Tasks that made a recorded call.
    pub tasks: u64,
    /// Calls that were seen in branch records, and by no probe.
    pub branch_calls: u64,
    /// Branches recorded.
    pub branches: u64,
    /// Places where branches are missing.
    pub branch_gaps: u64,
    /// The sources that they came from.
    pub branch_sources: BTreeSet<Source>,
}

/// Everything that `guestgraph info` shows. It serialises to the `--json` form, and displays as the text form.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Info {
    /// The version of the file's format.
    pub format_version: u32,
    /// What was known when the run began.
    #[serde(flatten)]
    pub header: Header,
    /// The totals.
    #[serde(flatten)]
    pub counts: Counts,
    /// How the run ended; the default if the trace is truncated.
    #[serde(flatten)]
    pub summary: Summary,
    /// Whether the file ends before its run did.
    pub truncated: bool,
    /// The chunks that were skipped.
    pub damaged: Vec<crate::Damage>,
    /// The size of the file.
    pub bytes: u64,
    /// The guest's console output, if it was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<Vec<String>>,
}

#[derive(Default)]
struct Tally {
    counts: Counts,
    live: FxHashSet<TaskId>,
    overruns: BTreeMap<TaskId, TaskOverruns>,
    log: Option<Vec<String>>,
}

impl Visitor for Tally {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.counts.calls += 1;
        self.counts.events += 1;
        self.counts.irq_calls += u64::from(call.irq);
        self.counts.branch_calls += u64::from(call.origin == Origin::Branch);
        self.counts.tasks += u64::from(call.depth == 0 && self.live.insert(call.task));
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        *match close.ending {
            Ending::Returned => &mut self.counts.events,
            Ending::Inferred | Ending::TaskExited => &mut self.counts.inferred,
            Ending::Open => &mut self.counts.open,
        } += 1;
        if close.overruns > 0 {
            self.counts.overruns += close.overruns;
            let new = || TaskOverruns {
                task: call.task.0,
                pid: call.identity.map(|identity| identity.pid),
                comm: call.identity.map(|identity| identity.comm.to_text().into()),
                overruns: 0,
            };
            self.overruns.entry(call.task).or_insert_with(new).overruns += close.overruns;
        }
        Ok(())
    }

    fn branch(&mut self, branch: &Branch, _: Option<&Call>) -> io::Result<()> {
        self.counts.branch_sources.insert(branch.source);
        *match branch.seen {
            Seen::Branch { .. } => &mut self.counts.branches,
            Seen::Gap(_) => &mut self.counts.branch_gaps,
        } += 1;
        Ok(())
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        match note {
            Note::Log(line) => self.log.iter_mut().for_each(|log| log.push(line.into())),
            Note::Gap(_) => self.counts.gaps += 1,
            Note::Event(..) => {
                self.counts.events += 1;
                self.counts.kernel_events += 1;
            }
            Note::Lost(_) => self.counts.lost += 1,
            Note::TaskExit(task) => _ = self.live.remove(&task),
            _ => {}
        }
        Ok(())
    }
}

impl Info {
    /// Reads all of `trace`, and keeps its log if `with_log`.
    pub fn of(trace: &Trace, with_log: bool) -> Result<Self, Error> {
        let mut tally = Tally { log: with_log.then(Vec::new), ..Tally::default() };
        walk(trace, &Selection::default(), &mut tally)?;
        let mut header = trace.header().clone();
        if trace.summary().is_some_and(|summary| summary.engine_fallback.is_some()) {
            header.engine = "breakpoint".into();
        }
        Ok(Self {
            format_version: trace.format_version(),
            header,
            damaged: trace.damage(),
            counts: Counts { overruns_by_task: tally.overruns.into_values().collect(), ..tally.counts },
            summary: trace.summary().cloned().unwrap_or_default(),
            truncated: trace.summary().is_none(),
            bytes: trace.bytes(),
            log: tally.log,
        })
    }
}

impl fmt::Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { header, counts, summary, .. } = self;
        let mut row = |name: &str, value: String| {
            if value.is_empty() { Ok(()) } else { writeln!(f, "{name:<16}{}", printable(&value)) }
        };
        row("kernel", header.kernel.clone())?;
        row("release", header.kernel_release.clone().unwrap_or_default())?;
        row("cmdline", header.cmdline.clone())?;
        row("command", header.command.join(" "))?;
        row("filter", header.filter.join(" "))?;
        row("host", header.host.clone())?;
        row("cpus", header.cpus.to_string())?;
        let returns = header.returns.as_ref().map(|returns| format!(" (returns: {returns})"));
        row("engine", header.engine.clone() + &returns.unwrap_or_default())?;
        row("", summary.engine_fallback.clone().unwrap_or_default())?;
        let status = summary.exit_status.map(|status| format!(" (status {status})"));
        let cut = self.truncated.then(|| " (the trace is truncated)".into());
        row("end", summary.end.name().to_owned() + &status.or(cut).unwrap_or_default())?;
        if let Some(began) = summary.recording_began_ns {
            row("recorded", format!("{:.3} s", summary.end_ns.saturating_sub(began) as f64 / 1e9))?;
        }
        row(
            "window",
            summary.window_began_ns.map(|began| format!("from {:.3} s", began as f64 / 1e9)).unwrap_or_default(),
        )?;
        row("calls", format!("{} ({} in interrupts)", counts.calls, counts.irq_calls))?;
        if !counts.branch_sources.is_empty() {
            let sources = counts.branch_sources.iter().map(|source| source.name()).collect::<Vec<_>>().join(", ");
            row("branches", format!("{} from {sources}, with {} gaps", counts.branches, counts.branch_gaps))?;
            row("", format!("{} calls were seen only there", counts.branch_calls))?;
        }
        let unless_none = |count: u64, what: &str| if count > 0 { format!("{count}{what}") } else { String::new() };
        row("events", unless_none(counts.kernel_events, ""))?;
        row("tasks", counts.tasks.to_string())?;
        row("open", counts.open.to_string())?;
        row("inferred", counts.inferred.to_string())?;
        row("lost", counts.lost.to_string())?;
        row("gaps", counts.gaps.to_string())?;
        row("spoiled", unless_none(summary.spoiled, " parts of the rings, by the guest's own writes"))?;
        self.damaged
            .iter()
            .try_for_each(|it| row("damaged", format!("the chunk at byte {} {}", it.offset, it.fault)))?;
        row("overruns", format!("{} (depth limit {})", counts.overruns, header.depth_limit))?;
        for TaskOverruns { task, pid, comm, overruns } in &counts.overruns_by_task {
            let name = comm.as_ref().zip(*pid).map_or(format!("task {task}"), |(comm, pid)| format!("{comm}-{pid}"));
            row("", format!("{overruns} in {name}"))?;
        }
        if !self.truncated {
            row("unprobed", summary.unprobed.join(" "))?;
            row("unmatched", summary.unmatched.join(" "))?;
            row("probe cost", unless_none(summary.probe_cost_ns, " ns for each call, taken out of durations"))?;
            row("text writes", format!("{} ({} lifted a probe)", summary.text_writes, summary.probes_lifted))?;
            row("vm exits", summary.vm_exits.to_string())?;
            row("clock dilation", format!("{:.1}", summary.clock_dilation))?;
        }
        row("file", format!("{} bytes, format {}", self.bytes, self.format_version))?;
        if let Some(log) = &self.log {
            writeln!(f, "\nkernel log:")?;
            log.iter().try_for_each(|line| writeln!(f, "{}", printable(line)))?;
        }
        Ok(())
    }
}
