use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::ColorChoice;
use guestgraph::bts::Source;
use guestgraph::graph::{Selection, Trace, replay};
use guestgraph::{Branches, Engine, Filter, Streams, TraceFile};

use super::record::{self, Tracing};
use super::{outcome, pager};

/// The read, and the worker that serves it.
const ROOTS: [&str; 2] = ["sys_read", "disk_work"];
/// The demo needs a fraction of a second, so this only ends one that has hung.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// Keep the trace, in this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    tracing: Tracing,
}

pub fn run(args: Args) -> anyhow::Result<u8> {
    let started = Instant::now();
    let mut options = args.tracing.options("builtin".into());
    let Filter { roots, only, .. } = &mut options.filter;
    let as_designed = roots.is_empty() && only.is_empty() && options.engine != Engine::None;
    if as_designed {
        *roots = ROOTS.map(String::from).into();
        options.branches.get_or_insert_with(|| {
            let mut branches = Branches::default();
            (branches.source, branches.vcpus) = (Some(Source::Step), vec![0]);
            branches
        });
    }
    options.timeout.get_or_insert(TIMEOUT);

    // It has no name, so nothing is left of it however the run ends.
    let scratch = tempfile::tempfile()?;
    let (path, (recording, streams)) = match args.output {
        Some(path) => (path.clone(), record::prepare(&options, Streams::to_file(TraceFile::new(&path)?))?),
        None => (
            format!("/proc/self/fd/{}", scratch.as_raw_fd()).into(),
            record::prepare(&options, Streams::new(scratch.try_clone()?))?,
        ),
    };
    let outcome = recording.run(streams)?;
    outcome::report(&outcome, &path, false);
    if outcome.summary.end_ns == 0 {
        return Ok(outcome.exit_status());
    }

    let mut out = io::stdout().lock();
    let (calls, seconds) = (outcome.calls, started.elapsed().as_secs_f64());
    writeln!(out, "# Booted the built-in kernel, and recorded {calls} of its calls from the host, in {seconds:.2} s.")?;
    if as_designed {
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
