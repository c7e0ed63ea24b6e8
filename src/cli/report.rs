//! `guestgraph report`: sums a trace up in a table.

use std::path::PathBuf;

use anyhow::bail;
use guestgraph::Error::Usage;
use guestgraph::graph::pattern::Pattern;
use guestgraph::graph::report;

use super::misses::{self, Sought};
use super::source::{OpenTrace, TraceArgs};
use super::{pager, values};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Csv,
    Json,
}

impl From<Format> for report::Format {
    fn from(format: Format) -> Self {
        match format {
            Format::Text => Self::Text,
            Format::Csv => Self::Csv,
            Format::Json => Self::Json,
        }
    }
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
    Runnable,
    Blocked,
    Name,
}

impl From<Sort> for report::Sort {
    fn from(sort: Sort) -> Self {
        match sort {
            Sort::Calls => Self::Calls,
            Sort::Total => Self::Total,
            Sort::SelfTime => Self::SelfTime,
            Sort::Avg => Self::Average,
            Sort::P50 => Self::P50,
            Sort::P99 => Self::P99,
            Sort::Max => Self::Max,
            Sort::Runnable => Self::Runnable,
            Sort::Blocked => Self::Blocked,
            Sort::Name => Self::Name,
        }
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// The column to order functions by
    #[arg(short, long, value_enum, default_value = "total", conflicts_with = "other_table")]
    sort: Sort,
    /// Show a row for each task and function
    #[arg(long, conflicts_with = "other_table")]
    by_task: bool,
    /// Instead, list every path that led to these functions
    #[arg(long, value_name = "FN", value_parser = values::patterns, group = "other_table")]
    callers: Vec<Vec<String>>,
    /// Instead, list the functions and call edges that differ in OTHER, with those first that explain its time
    #[arg(long, value_name = "OTHER", group = "other_table")]
    diff: Option<PathBuf>,
    /// Instead, list the guest's writes to its own text
    #[arg(long, group = "other_table")]
    patches: bool,
    /// Show only the first N rows
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// The output format
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// Do not use a pager
    #[arg(long)]
    no_pager: bool,
    #[command(flatten)]
    trace: TraceArgs,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    // Each report checks the selection's patterns itself, since those of a diff may match in either trace.
    let opened = OpenTrace::new(&args.trace.file)?;
    let trace = &opened.trace;
    let selection = args.trace.selection(trace)?;
    if matches!(args.sort, Sort::Runnable | Sort::Blocked) && !trace.header().wakeups {
        bail!(Usage(opened.explain_no_wakeups()));
    }
    let other = args.diff.as_deref().map(OpenTrace::new).transpose()?;
    let other = other.as_ref().map(|opened| &opened.trace);
    let functions: Vec<Pattern> = args.callers.iter().flatten().map(|text| Pattern::new(text)).collect();
    let mut table = if !functions.is_empty() {
        report::Table::of_callers(&report::caller_rows_of_any(trace, &selection, &functions)?)
    } else if let Some(other) = other {
        report::diff(trace, other, &selection)?
    } else if args.patches {
        report::patches(trace, &selection)?
    } else {
        report::functions(trace, &selection, args.sort.into(), args.by_task)?
    };
    misses::warn(trace, other, &selection, &Sought { functions, ..Sought::default() });
    if let Some(rows) = args.top {
        table.truncate(rows);
    }
    let wants_pager = !args.no_pager && args.format == Format::Text;
    Ok(pager::with_output(wants_pager, |out| table.write(args.format.into(), out))?)
}
