use std::path::PathBuf;

use guestgraph::graph::pattern::Pattern;
use guestgraph::graph::report;

use super::pager;
use super::source::{Opened, Source};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Csv,
    Json,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Sort {
    Calls,
    Total,
    #[value(name = "self")]
    SelfTime,
    #[value(alias = "average")]
    Avg,
    P50,
    P99,
    Max,
    Name,
}

#[derive(clap::Args)]
pub struct Args {
    /// The column to order functions by
    #[arg(short, long, value_enum, default_value = "total", conflicts_with = "other_table")]
    sort: Sort,
    /// A row for each task and function
    #[arg(long, conflicts_with = "other_table")]
    by_task: bool,
    /// Instead, every path that led to this function
    #[arg(long, value_name = "FN", group = "other_table")]
    callers: Option<String>,
    /// Instead, the functions and call edges that OTHER has more or fewer of
    #[arg(long, value_name = "OTHER", group = "other_table")]
    diff: Option<PathBuf>,
    /// Instead, the guest's writes to its own text
    #[arg(long, group = "other_table")]
    patches: bool,
    /// Only the first N rows
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// How to write it
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// Do not use a pager
    #[arg(long)]
    no_pager: bool,
    #[command(flatten)]
    source: Source,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let opened = Opened::new(&args.source.file)?;
    let (trace, selection) = (&opened.0, args.source.selection(&opened.0)?);
    let sort = match args.sort {
        Sort::Calls => report::Sort::Calls,
        Sort::Total => report::Sort::Total,
        Sort::SelfTime => report::Sort::SelfTime,
        Sort::Avg => report::Sort::Average,
        Sort::P50 => report::Sort::P50,
        Sort::P99 => report::Sort::P99,
        Sort::Max => report::Sort::Max,
        Sort::Name => report::Sort::Name,
    };
    let mut table = match (&args.callers, &args.diff) {
        (Some(function), _) => report::callers(trace, &selection, &Pattern::new(function))?,
        (_, Some(other)) => report::diff(trace, &Opened::new(other)?.0, &selection)?,
        _ if args.patches => report::patches(trace, &selection)?,
        _ => report::functions(trace, &selection, sort, args.by_task)?,
    };
    table.truncate(args.top.unwrap_or(usize::MAX));
    let format = match args.format {
        Format::Text => report::Format::Text,
        Format::Csv => report::Format::Csv,
        Format::Json => report::Format::Json,
    };
    Ok(pager::with_output(!args.no_pager && args.format == Format::Text, |out| table.write(format, out))?)
}
