use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use guestgraph::graph::export::{self, perfetto, trace_dat};
use guestgraph::graph::{branch_list, jsonl};

use super::say;
use super::source::Source;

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
    #[command(flatten)]
    source: Source,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let (opened, selection) = args.source.open()?;
    let (trace, is_binary) = (&opened.0, matches!(args.format, Format::Perfetto | Format::TraceDat));
    let file_id = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let mut out: Box<dyn Write> = match args.output.as_deref().filter(|path| *path != "-") {
        Some(path) if file_id(path) == file_id(&args.source.file) => {
            Err(guestgraph::Error::Usage(format!("{} is the trace itself; choose another -o", path.display())))?
        }
        Some(path) => {
            Box::new(File::create(path).map_err(|cause| anyhow!("cannot write {}: {cause}", path.display()))?)
        }
        None if is_binary && io::stdout().is_terminal() => {
            Err(guestgraph::Error::Usage("that format is not text; give -o FILE".into()))?
        }
        None => Box::new(io::stdout().lock()),
    };
    match args.format {
        Format::Jsonl => jsonl::write(trace, &selection, &mut out)?,
        Format::Branches => {
            args.source.expect_branches(trace);
            branch_list::write_json(trace, &selection, &mut out)?;
        }
        Format::Perfetto => {
            if let slices @ perfetto::WEB_VIEWER_SLICES.. = perfetto::write(trace, &selection, &mut out)? {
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
