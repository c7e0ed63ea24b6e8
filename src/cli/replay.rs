use std::path::PathBuf;
use std::time::Duration;

use clap::ColorChoice;
use guestgraph::graph::pattern::Pattern;
use guestgraph::graph::{Selection, Trace, branch_list, replay};

use super::{DEFAULT_TRACE, pager, say, values};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// Show where each call came from
    #[arg(long)]
    caller: bool,
    /// List the taken branches inside each call
    #[arg(long, conflicts_with = "time")]
    branches: bool,
    /// Instead of the graph, list each vCPU's last N branches
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), conflicts_with_all = ["branches", "time"])]
    last_branches: Option<u32>,
    /// Show the kernel log among the calls
    #[arg(short, long)]
    verbose: bool,
    /// When to use colour
    #[arg(long, value_name = "WHEN", default_value_t)]
    color: ColorChoice,
    /// Do not use a pager
    #[arg(long)]
    no_pager: bool,
}

/// A trace, and which of its calls to take. `dump` has these options too.
#[derive(clap::Args)]
pub struct Source {
    /// The trace
    #[arg(default_value = DEFAULT_TRACE)]
    pub file: PathBuf,
    /// Show only these functions and what they call
    #[arg(short, long, value_name = "GLOB", value_delimiter = ',')]
    graph: Vec<String>,
    /// Show only calls whose depth is less than N
    #[arg(short = 'D', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    depth: Option<u16>,
    /// Show only calls that took at least this long
    #[arg(short, long, value_name = "TIME", value_parser = values::threshold)]
    time: Option<Duration>,
    /// Show only these pids
    #[arg(long, value_delimiter = ',')]
    pid: Vec<u32>,
    /// Show only tasks with these names
    #[arg(long, value_name = "GLOB", value_delimiter = ',')]
    comm: Vec<String>,
    /// Show only calls entered on these vCPUs
    #[arg(long, value_delimiter = ',')]
    cpu: Vec<u16>,
    /// Leave out interrupts
    #[arg(long)]
    no_irqs: bool,
}

impl Source {
    pub fn open(&self) -> anyhow::Result<(Trace, Selection)> {
        let trace = Trace::open(&self.file)?;
        let cpus = trace.header().cpus;
        if let Some(cpu) = self.cpu.iter().find(|&&cpu| cpu >= cpus) {
            Err(guestgraph::Error::Usage(format!("there is no vCPU {cpu}: the guest had {cpus}, numbered from 0")))?;
        }
        if trace.summary().is_none() {
            say(format_args!("{} is truncated; it is read up to its last whole chunk", self.file.display()));
        }
        let selection = Selection {
            no_irqs: self.no_irqs,
            pids: self.pid.clone(),
            comms: self.comm.clone(),
            cpus: self.cpu.clone(),
            min_duration: self.time.unwrap_or_default().into(),
            max_depth: self.depth.map(usize::from),
            roots: self.graph.iter().map(|text| Pattern::new(text)).collect(),
            ..Selection::default()
        };
        selection.check(&trace)?;
        Ok((trace, selection))
    }

    /// Explains the empty output that is about to come, if it is.
    pub fn expect_branches(&self, trace: &Trace) {
        if trace.summary().is_some_and(|summary| summary.branch_tracers == 0) {
            say(format_args!("{} has no branches; record with --branches, or use `ctl attach`", self.file.display()));
        }
    }
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let (trace, selection) = args.source.open()?;
    if args.branches || args.last_branches.is_some() {
        args.source.expect_branches(&trace);
    }
    let colour = pager::colour(args.color);
    let style = replay::Style { colour, callers: args.caller, log: args.verbose, branches: args.branches, ..Default::default() };
    Ok(pager::with_output(!args.no_pager, |out| match args.last_branches {
        Some(count) => branch_list::write_last(&trace, &selection, count as usize, out),
        None => replay::write(&trace, &selection, style, out),
    })?)
}
