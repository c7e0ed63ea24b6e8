//! `guestgraph why`: says where the time of one call went, and whom it waited for.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::bail;
use guestgraph::Error::Usage;
use guestgraph::graph::pattern::Pattern;
use guestgraph::graph::why::Explanation;
use guestgraph::graph::{Nanos, Selection};

use super::source::OpenTrace;
use super::{DEFAULT_TRACE, pager, say, values};

#[derive(clap::Args)]
#[command(allow_missing_positional = true)]
pub struct Args {
    /// The trace, or - for standard input
    #[arg(default_value = DEFAULT_TRACE)]
    file: PathBuf,
    /// The function, or a glob for several, whose slowest call is explained
    function: String,
    /// Instead, explain the call that is open at this time, as `replay --timestamps` shows it
    #[arg(long, value_name = "TIME", value_parser = values::instant)]
    at: Option<Nanos>,
    /// Choose only among the calls of these pids
    #[arg(long, value_parser = values::pids)]
    pid: Vec<Vec<u32>>,
    /// Choose only among the calls of tasks with these names
    #[arg(long, value_name = "GLOB", value_parser = values::names)]
    comm: Vec<Vec<String>>,
    /// Print one JSON object, which has every wait
    #[arg(long)]
    json: bool,
    /// Do not use a pager
    #[arg(long)]
    no_pager: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    if args.file == Path::new(DEFAULT_TRACE) && args.function.ends_with(".trace") {
        bail!(Usage(format!("name a function after the trace, as in `guestgraph why {} vfs_fsync`", args.function)));
    }
    let texts = values::patterns(&args.function).map_err(|_| Usage("the function's name is empty".into()))?;
    let functions = Vec::from_iter(texts.iter().map(|text| Pattern::new(text)));
    let opened = OpenTrace::new(&args.file)?;
    let selection = Selection { pids: args.pid.concat(), comms: args.comm.concat(), ..Selection::default() };
    let explanation = Explanation::of(&opened.trace, &selection, &functions, args.at)?;

    opened.trace.header().time_caveat().into_iter().for_each(say);
    if explanation.blocked_ns.is_none() && explanation.off_cpu_ns > 0 {
        say(opened.explain_no_wakeups());
    }
    Ok(pager::with_output(!args.no_pager && !args.json, |out| {
        let mut out = io::BufWriter::new(out);
        if args.json {
            serde_json::to_writer_pretty(&mut out, &explanation)?;
            writeln!(out)?;
        } else {
            write!(out, "{explanation}")?;
        }
        out.flush()
    })?)
}
