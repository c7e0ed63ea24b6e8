use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use guestgraph::graph::{branch_list, jsonl};

use super::replay::Source;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// One JSON object for each call
    Jsonl,
    /// One JSON object for each branch, and for each gap in them
    Branches,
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
    let (trace, selection) = args.source.open()?;
    let file_id = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let mut out: Box<dyn Write> = match args.output.as_deref().filter(|path| *path != "-") {
        Some(path) if file_id(path) == file_id(&args.source.file) => {
            Err(guestgraph::Error::Usage(format!("{} is the trace itself; choose another -o", path.display())))?
        }
        Some(path) => {
            Box::new(File::create(path).map_err(|cause| anyhow!("cannot write {}: {cause}", path.display()))?)
        }
        None => Box::new(io::stdout().lock()),
    };
    match args.format {
        Format::Jsonl => Ok(jsonl::write(&trace, &selection, &mut out)?),
        Format::Branches => {
            args.source.expect_branches(&trace);
            Ok(branch_list::write_json(&trace, &selection, &mut out)?)
        }
    }
}
