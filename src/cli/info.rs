//! `guestgraph info`: prints a trace's metadata and totals.

use std::io::{self, Write};
use std::path::PathBuf;

use guestgraph::graph::info::Info;

use super::DEFAULT_TRACE;
use super::progress::ProgressLine;
use super::source::open_trace;

/// A trace of up to this size takes so little time to read that it is always checked for damage.
const MAX_BYTES_ALWAYS_VERIFIED: u64 = 4 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The trace, or - for standard input
    #[arg(default_value = DEFAULT_TRACE)]
    file: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Add the guest's kernel log
    #[arg(short, long)]
    verbose: bool,

    /// Read all of a large trace, which finds any damage in it, and do not take the totals from its index
    #[arg(long)]
    verify: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let trace = open_trace(&args.file)?;
    let progress = ProgressLine::of_reading(&trace);
    let analyse = if args.verify || trace.bytes() <= MAX_BYTES_ALWAYS_VERIFIED { Info::of } else { Info::from_index };
    let info = analyse(&trace, args.verbose)?;
    drop(progress);
    let text = if args.json { serde_json::to_string_pretty(&info)? + "\n" } else { info.to_string() };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
