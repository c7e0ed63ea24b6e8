//! `guestgraph info`: prints a trace's metadata and totals.

use std::io::{self, Write};
use std::path::PathBuf;

use guestgraph::graph::info::Info;

use super::DEFAULT_TRACE;
use super::source::open_trace;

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
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let info = Info::of(&open_trace(&args.file)?, args.verbose)?;
    let text = if args.json { serde_json::to_string_pretty(&info)? + "\n" } else { info.to_string() };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
