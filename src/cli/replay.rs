//! `guestgraph replay`: prints a trace's call graph.

use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::ColorChoice;
use guestgraph::consumers::Topic;
use guestgraph::graph::pattern::Pattern;
use guestgraph::graph::text::printable;
use guestgraph::graph::warnings::Warning;
use guestgraph::graph::{self, Selection, Trace, branch_list, replay};
use guestgraph::script::Script;

use super::misses::{self, Sought};
use super::progress::ViewOutput;
use super::source::TraceArgs;
use super::{pager, say};

#[derive(clap::Args)]
pub struct Args {
    /// Show where each call came from
    #[arg(long)]
    caller: bool,
    /// Show the source line of each call and of its return; with --errors, print the line that an error starts at
    #[arg(long)]
    lines: bool,
    /// The kernel's source tree, if that is neither where the kernel was built nor here
    #[arg(long, value_name = "DIR", requires = "lines")]
    source: Option<PathBuf>,
    /// Show only the last N calls and the kernel log among them, with repeats folded
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    last: Option<u32>,
    /// Show only the calls that led to the kernel's first WARN, oops or sanitizer report, or to the Nth that `info` lists
    #[arg(long, value_name = "N", require_equals = true, value_parser = clap::value_parser!(u32).range(1..))]
    before_warning: Option<Option<u32>>,
    /// Show a repeated call once, with a count
    #[arg(long)]
    fold: bool,
    /// Begin each line with its time, in seconds from the guest's first instruction
    #[arg(short = 'T', long, aliases = ["timestamp", "abstime"])]
    timestamps: bool,
    /// Say how much of each duration was spent blocked, runnable and in interrupts
    #[arg(long)]
    split_time: bool,
    /// List the taken branches inside each call
    #[arg(long, conflicts_with = "time")]
    branches: bool,
    /// Instead of the graph, list each vCPU's last N branches
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), conflicts_with_all = ["branches", "time"])]
    last_branches: Option<u32>,
    /// Instead of printing the graph, run this rhai script over it
    #[arg(long, value_name = "FILE", conflicts_with_all = ["branches", "last_branches"])]
    script: Option<PathBuf>,
    /// Show the kernel log among the calls
    #[arg(short, long)]
    verbose: bool,
    /// When to use colour
    #[arg(long, value_name = "WHEN", default_value_t)]
    color: ColorChoice,
    /// Do not use a pager
    #[arg(long)]
    no_pager: bool,
    #[command(flatten)]
    trace: TraceArgs,
}

fn run_script(path: &Path, trace: &Trace, selection: &Selection) -> anyhow::Result<()> {
    let mut script = Script::load(path, BufWriter::new(ViewOutput::new(io::stdout())))?;
    let mut sought = Sought::default();
    for topic in script.topics() {
        match topic {
            Topic::Calls(pattern) => sought.functions.push(Pattern::new(&pattern)),
            Topic::Events(pattern) => sought.events.push(pattern),
            _ => {}
        }
    }
    if script.takes_any_event() && sought.events.is_empty() {
        sought.events.push("*".into());
    }
    misses::warn(trace, None, selection, &sought);
    match graph::walk(trace, selection, &mut script) {
        Ok(()) => Ok(script.end()?),
        // The script's own errors arrive as output errors, and must not be described as such.
        Err(graph::Error::Output(cause)) => Err(cause.into()),
        Err(error) => Err(error.into()),
    }
}

/// Finds the warning with this number, or else the first one since recording began.
fn find_warning(trace: &Trace, number: Option<u32>) -> anyhow::Result<Warning> {
    let mut all = Warning::all(trace)?;
    let began = trace.summary().and_then(|summary| summary.recording_began_ns).unwrap_or(0);
    let index =
        number.map_or_else(|| all.partition_point(|warning| warning.time_ns < began), |number| number as usize - 1);
    match all.len() {
        count if index < count => Ok(all.swap_remove(index)),
        0 => anyhow::bail!("the kernel gave no warning in this trace"),
        count if number.is_some() => {
            anyhow::bail!("the last warning in this trace is number {count}; `guestgraph info` lists them")
        }
        _ => anyhow::bail!("the kernel gave its only warnings before recording began; `record --boot` begins earlier"),
    }
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let (opened, mut selection) = args.trace.open()?;
    let trace = &opened.trace;
    selection.fold = args.fold || args.last.is_some();
    selection.last = args.last.map(|count| count as usize);
    let warning = args.before_warning.map(|number| find_warning(trace, number)).transpose()?;
    warning.iter().for_each(|warning| warning.select_calls_before(&mut selection));
    if let Some(path) = &args.script {
        return run_script(path, trace, &selection);
    }
    misses::warn(trace, None, &selection, &Sought::default());
    if args.branches || args.last_branches.is_some() {
        opened.warn_if_no_branches();
    }
    if args.lines && !trace.symbols().has_lines() {
        say(format_args!(
            "this trace has no source lines; record it with the kernel's DWARF at hand, or with --debug-info"
        ));
    }
    if let Some(directory) = &args.source {
        directory.read_dir().with_context(|| format!("cannot read {}", directory.display()))?;
    }
    let style = replay::Style {
        lines: args.lines,
        colour: pager::colour(args.color),
        callers: args.caller,
        log: args.verbose || args.last.is_some(),
        branches: args.branches,
        split_time: args.split_time,
        timestamps: args.timestamps,
    };
    pager::with_output(!args.no_pager, |out| {
        match args.last_branches {
            Some(count) => branch_list::write_last(trace, &selection, count as usize, out)?,
            None => replay::write_with_source(trace, &selection, style, args.source.as_deref(), out)?,
        }
        if let Some(warning) = &warning {
            writeln!(out, "# the warning that followed: {}", printable(&warning.title))?;
        }
        Ok(())
    })
}
