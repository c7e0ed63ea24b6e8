//! `guestgraph tui`: opens the viewer.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, bail};
use guestgraph::Error::Usage;

use super::DEFAULT_TRACE;
use super::source::open_trace;

#[derive(clap::Args)]
pub struct Args {
    /// The trace, or - for standard input
    #[arg(default_value = DEFAULT_TRACE)]
    file: PathBuf,
    /// The kernel's source tree, if that is neither where the kernel was built nor here
    #[arg(long, value_name = "DIR")]
    source: Option<PathBuf>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let trace = open_trace(&args.file)?;
    if !io::stdout().is_terminal() {
        bail!(Usage("the viewer needs a terminal; `guestgraph replay` prints the same calls as text".into()));
    }
    if let Some(directory) = &args.source {
        directory.read_dir().with_context(|| format!("cannot read {}", directory.display()))?;
    }
    crate::tui::run(&trace, &args.file, args.source.as_deref())
}
