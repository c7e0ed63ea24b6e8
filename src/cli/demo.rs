//! `guestgraph demo`.

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::ColorChoice;
use guestgraph::bts::Source;
use guestgraph::graph::{Selection, Trace, replay};
use guestgraph::{Branches, Engine, Options, Recording, Streams, TraceFile};

use super::shared_args::TracingArgs;
use super::{outcome, pager, record};

/// The demo shows a read, and the worker that serves it.
const DEFAULT_ROOTS: [&str; 2] = ["sys_read", "disk_work"];
/// The demo needs a fraction of a second, so this only ends one that has hung.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// Keep the trace in this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    tracing: TracingArgs,
}

pub fn run(args: Args) -> anyhow::Result<u8> {
    let started = Instant::now();
    let mut options = args.tracing.into_options("builtin".into());
    let is_default_demo =
        options.filter.roots.is_empty() && options.filter.only.is_empty() && options.engine != Engine::None;
    if is_default_demo {
        trace_the_read(&mut options);
    }
    options.timeout.get_or_insert(TIMEOUT);

    // This file has no name, so nothing is left of it however the run ends.
    let scratch = tempfile::tempfile()?;
    let mut streams = match &args.output {
        Some(path) => Streams::to_file(TraceFile::new(path)?),
        None => Streams::new(scratch.try_clone()?),
    };
    let path = args.output.unwrap_or_else(|| format!("/proc/self/fd/{}", scratch.as_raw_fd()).into());
    let recording = Recording::prepare(&options)?;
    record::connect(&recording, &mut streams)?;
    let outcome = recording.run(streams)?;
    outcome::report(&outcome, &path, false);
    if !outcome::has_trace(&outcome) {
        return Ok(outcome.exit_status());
    }

    let mut out = io::stdout().lock();
    let calls = outcome.calls;
    let seconds = started.elapsed().as_secs_f64();
    writeln!(out, "# Booted the built-in kernel, and recorded {calls} of its calls from the host, in {seconds:.2} s.")?;
    if is_default_demo {
        writeln!(
            out,
            "# A read sleeps, and returns on another CPU. The lib_ functions have no site: a branch tracer saw them."
        )?;
    }
    let style = replay::Style { colour: pager::colour(ColorChoice::Auto), log: options.verbose, ..Default::default() };
    replay::write(&Trace::open(&path)?, &Selection::default(), style, &mut out)?;
    writeln!(out, "# Now Linux: guestgraph record -k VMLINUZ -g __x64_sys_mkdir -- mkdir /x && guestgraph replay")?;
    Ok(outcome.exit_status())
}

/// Records the read and its worker. Unless the user chose branch tracers, the first vCPU is stepped as well.
fn trace_the_read(options: &mut Options) {
    options.filter.roots = DEFAULT_ROOTS.map(String::from).into();
    if options.branches.is_none() {
        let mut branches = Branches::default();
        branches.source = Some(Source::Step);
        branches.vcpus = vec![0];
        options.branches = Some(branches);
    }
}
