//! `guestgraph stacks`: prints the calls that were open when a trace ended.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use guestgraph::graph::stacks::Stacks;

use super::DEFAULT_TRACE;
use super::source::OpenTrace;

#[derive(clap::Args)]
pub struct Args {
    /// The trace, or - for standard input
    #[arg(default_value = DEFAULT_TRACE)]
    file: PathBuf,
    /// Print one JSON array
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let stacks = Stacks::of(&OpenTrace::new(&args.file)?.trace)?;
    let mut out = BufWriter::new(io::stdout().lock());
    if args.json {
        serde_json::to_writer_pretty(&mut out, &stacks).map_err(io::Error::from)?;
        writeln!(out)?;
    } else {
        write!(out, "{stacks}")?;
    }
    Ok(out.flush()?)
}
