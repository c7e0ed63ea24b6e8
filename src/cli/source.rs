//! The options that every view of a trace shares.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::bail;
use guestgraph::Error::Usage;
use guestgraph::graph::pattern::Pattern;
use guestgraph::graph::{self, Damage, Nanos, Selection, Trace};

use super::progress::ProgressLine;
use super::{DEFAULT_TRACE, say, values};

/// A trace, and which of its calls to show.
#[derive(clap::Args)]
#[command(next_help_heading = "Which calls")]
pub struct TraceArgs {
    /// The trace, or - for standard input
    #[arg(default_value = DEFAULT_TRACE, help_heading = "Arguments")]
    pub file: PathBuf,
    /// Only these functions and what they call
    #[arg(short, long, value_name = "GLOB", value_parser = values::patterns)]
    graph: Vec<Vec<String>>,
    /// Only these functions
    #[arg(short = 'l', long, value_name = "GLOB", value_parser = values::patterns)]
    only: Vec<Vec<String>>,
    /// Hide these functions, but keep what they call
    #[arg(short = 'n', long, value_name = "GLOB", value_parser = values::patterns)]
    hide: Vec<Vec<String>>,
    /// Only calls whose depth is less than N
    #[arg(short = 'D', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    depth: Option<u16>,
    /// Only calls that took at least this long
    #[arg(short, long, value_name = "TIME", value_parser = values::threshold)]
    time: Option<Duration>,
    /// Only what overlaps this time, counted from the guest's first instruction
    #[arg(short = 'r', long, value_name = "FROM~TO", value_parser = values::range)]
    time_range: Option<Range<Nanos>>,
    /// Only these pids
    #[arg(long, value_parser = values::pids)]
    pid: Vec<Vec<u32>>,
    /// Only tasks with these names
    #[arg(long, value_name = "GLOB", value_parser = values::names)]
    comm: Vec<Vec<String>>,
    /// Include guestgraph's own init, which relays the command's input and output
    #[arg(long)]
    relay: bool,
    /// Only calls entered on these vCPUs
    #[arg(long, value_parser = values::vcpus)]
    cpu: Vec<Vec<u16>>,
    /// Only calls that failed, or failed with one of these errors; this needs a trace with --retval
    #[arg(long, value_name = "ERRNO", num_args = 0..=1, require_equals = true, value_parser = values::errors)]
    errors: Option<Vec<Vec<u16>>>,
    /// Leave out interrupts, both hard and soft
    #[arg(long)]
    no_irqs: bool,
    /// Leave out hard interrupts, but keep soft ones, in which the network receives
    #[arg(long, alias = "no-hardirqs")]
    no_hard_irqs: bool,
    /// Leave out the kernel's events
    #[arg(long, alias = "no-event")]
    no_events: bool,
    /// Leave the tracer's own cost in the times
    #[arg(long)]
    raw_time: bool,
    /// Subtract time off the CPU, asleep or preempted, from durations
    #[arg(long)]
    no_sleep_time: bool,
    /// Subtract time in interrupts from durations, and leave out interrupts
    #[arg(long)]
    no_irq_time: bool,
}

/// An open trace that warns the user about its flaws. Damage is reported on drop, since only a view finds all of it.
pub struct OpenTrace {
    pub trace: Trace,
    path: PathBuf,
    _progress: Option<ProgressLine>,
}

/// Opens a trace. `-` stands for standard input, unless there is a file of that name.
pub fn open_trace(path: &Path) -> Result<Trace, graph::Error> {
    Trace::open(if path == "-" && !path.exists() { "/dev/stdin".as_ref() } else { path })
}

impl OpenTrace {
    pub fn new(path: &Path) -> anyhow::Result<Self> {
        let trace = open_trace(path)?;
        match trace.summary() {
            None => say(format_args!("{} is truncated; it is read up to its last whole chunk", path.display())),
            Some(summary) if summary.spoiled > 0 => {
                say("the guest wrote to the inline engine's rings, so this trace may be wrong")
            }
            Some(_) => {}
        }
        Ok(Self { _progress: ProgressLine::of_reading(&trace), trace, path: path.into() })
    }

    /// Says what follows from a trace's having no wake-ups, and how to get them.
    pub fn explain_no_wakeups(&self) -> String {
        format!(
            "{} has no wake-ups, so it cannot tell runnable time from blocked time, or name a waker; record with --wakers",
            self.path.display()
        )
    }

    /// Explains why a view of branches will be empty, if no branch tracer was attached.
    pub fn warn_if_no_branches(&self) {
        if self.trace.summary().is_some_and(|summary| summary.branch_tracers == 0) {
            say(format_args!("{} has no branches; record with --branches, or use `ctl attach`", self.path.display()));
        }
    }
}

impl Drop for OpenTrace {
    fn drop(&mut self) {
        let path = self.path.display();
        for Damage { offset, fault, .. } in self.trace.damage() {
            say(format_args!("{path} is damaged: the chunk at byte {offset} {fault}, and is skipped"));
        }
    }
}

impl TraceArgs {
    /// Returns the selection that the options describe. Its patterns have not been checked against `trace`.
    pub fn selection(&self, trace: &Trace) -> anyhow::Result<Selection> {
        let cpus = trace.header().cpus;
        if let Some(cpu) = self.cpu.iter().flatten().find(|&&cpu| cpu >= cpus) {
            bail!(Usage(format!("there is no vCPU {cpu}: the guest had {cpus}, numbered from 0")));
        }
        let errors_only = self.errors.is_some();
        if errors_only && !trace.header().retval {
            bail!(Usage(format!("--errors needs results, and {} has none; record with --retval", self.file.display())));
        }
        if errors_only && trace.symbols().iter().all(|symbol| symbol.signature.is_none()) {
            say("no function in this trace has a type, so none is known to have failed; that takes a kernel with BTF");
        }
        trace.header().time_caveat().into_iter().for_each(say);
        let patterns = |lists: &[Vec<String>]| lists.iter().flatten().map(|text| Pattern::new(text)).collect();
        Ok(Selection {
            no_irqs: self.no_irqs,
            no_hard_irqs: self.no_hard_irqs,
            no_events: self.no_events,
            pids: self.pid.concat(),
            comms: self.comm.concat(),
            with_relay: self.relay,
            cpus: self.cpu.concat(),
            min_duration: self.time.unwrap_or_default().into(),
            max_depth: self.depth.map(usize::from),
            roots: patterns(&self.graph),
            only: patterns(&self.only),
            hidden: patterns(&self.hide),
            range: self.time_range.clone(),
            errors_only,
            error_numbers: self.errors.as_deref().unwrap_or_default().concat(),
            raw_time: self.raw_time,
            no_sleep_time: self.no_sleep_time,
            no_irq_time: self.no_irq_time,
            ..Selection::default()
        })
    }

    /// Opens the trace, and returns it with a selection whose patterns all match a function that it knows.
    pub fn open(&self) -> anyhow::Result<(OpenTrace, Selection)> {
        let opened = OpenTrace::new(&self.file)?;
        let selection = self.selection(&opened.trace)?;
        selection.check(&opened.trace)?;
        Ok((opened, selection))
    }
}
