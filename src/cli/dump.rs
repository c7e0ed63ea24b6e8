//! `guestgraph dump`: exports a trace for other programs.

use std::fmt::Display;
use std::fs::{File, TryLockError};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
use guestgraph::Error::Usage;
use guestgraph::graph::export::{self, perfetto, trace_dat};
use guestgraph::graph::{Error, Trace, branch_list, jsonl};

use super::misses::{self, Sought};
use super::progress::ViewOutput;
use super::say;
use super::source::{OpenTrace, TraceArgs};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// One JSON object for each call and event
    Jsonl,
    /// One JSON object for each branch, and for each gap in them
    Branches,
    /// For ui.perfetto.dev and trace_processor
    Perfetto,
    /// For trace-cmd and KernelShark
    TraceDat,
    /// Paths and self times, for flamegraph.pl
    Folded,
    /// A flame graph, as one HTML page
    Flamegraph,
    /// The call graph, for Graphviz
    Dot,
}

#[derive(clap::Args)]
pub struct Args {
    /// What to write
    #[arg(long, value_enum, default_value = "jsonl")]
    format: Format,
    /// Where to write it [default: standard output]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Colour the flame graph by what OTHER takes more or less time for
    #[arg(long, value_name = "OTHER")]
    diff: Option<PathBuf>,
    #[command(flatten)]
    trace: TraceArgs,
}

/// Says whether `path` holds a trace, even one that is damaged or too new to read.
fn is_trace(path: &Path) -> bool {
    path.is_file() && !matches!(Trace::open(path), Err(Error::NotATrace(_) | Error::Read { .. }))
}

fn open_output(args: &Args) -> anyhow::Result<Box<dyn Write>> {
    let Some(path) = args.output.as_deref().filter(|path| *path != "-") else {
        if matches!(args.format, Format::Perfetto | Format::TraceDat) && io::stdout().is_terminal() {
            bail!(Usage("that format is not text; give -o FILE".into()));
        }
        return Ok(Box::new(ViewOutput::new(io::stdout().lock())));
    };
    if is_trace(path) {
        let path = path.display();
        bail!(Usage(format!(
            "{path} is a trace, and -o names where the export goes; to read that trace, leave out the -o"
        )));
    }
    let unwritable = |cause: &dyn Display| anyhow!("cannot write {}: {cause}", path.display());
    let file =
        File::options().write(true).create(true).truncate(false).open(path).map_err(|cause| unwritable(&cause))?;
    if file.metadata()?.is_file() {
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(unwritable(&"a run is writing it, or has it as a disk"));
        }
        file.set_len(0)?;
    }
    Ok(Box::new(file))
}

fn run_diff(args: &Args, other: &Path) -> anyhow::Result<()> {
    if !matches!(args.format, Format::Flamegraph) {
        bail!(Usage("--diff needs --format flamegraph; `report --diff` gives a table".into()));
    }
    let (before, after) = (OpenTrace::new(&args.trace.file)?, OpenTrace::new(other)?);
    let selection = args.trace.selection(&before.trace)?;
    // The page is made first, so that a mistake in a pattern leaves an earlier file alone.
    let mut page = Vec::new();
    export::flamegraph_diff(&before.trace, &after.trace, &selection, &mut page)?;
    misses::warn(&before.trace, Some(&after.trace), &selection, &Sought::default());
    let mut out = open_output(args)?;
    Ok(out.write_all(&page).and_then(|()| out.flush())?)
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    if let Some(other) = &args.diff {
        return run_diff(args, other);
    }
    let (opened, selection) = args.trace.open()?;
    let trace = &opened.trace;
    let mut out = open_output(args)?;
    misses::warn(trace, None, &selection, &Sought::default());
    match args.format {
        Format::Jsonl => jsonl::write(trace, &selection, &mut out)?,
        Format::Branches => {
            opened.warn_if_no_branches();
            branch_list::write_json(trace, &selection, &mut out)?;
        }
        Format::Perfetto => {
            let slices = perfetto::write(trace, &selection, &mut out)?;
            if slices >= perfetto::WEB_VIEWER_SLICES {
                say(format_args!(
                    "{slices} slices are too many for the web viewer; use trace_processor, or -t, -D or -r"
                ));
            }
        }
        Format::TraceDat => trace_dat::write(trace, &selection, &mut out)?,
        Format::Folded => export::folded(trace, &selection, &mut out)?,
        Format::Flamegraph => export::flamegraph(trace, &selection, &mut out)?,
        Format::Dot => export::dot(trace, &selection, &mut out)?,
    }
    Ok(out.flush()?)
}
