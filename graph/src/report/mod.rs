//! Summaries of a trace, as typed rows and as tables.
//!
//! Each report has an analysis that returns rows, a [`Table`] constructor that renders those rows, and a function that
//! does both:
//!
//! | Analysis | Rendering | Both |
//! |---|---|---|
//! | [`function_rows`] | [`Table::of_functions`] | [`functions`] |
//! | [`caller_rows`] | [`Table::of_callers`] | [`callers`] |
//! | [`diff_rows`] | [`Table::of_diff`] | [`diff`] |
//! | [`patch_rows`] | [`Table::of_patches`] | [`patches`] |
//!
//! ```
//! use guestgraph_graph::report::{self, Format, Sort, Table};
//! use guestgraph_graph::{Selection, Trace};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/traces/v1/linux.trace");
//! let trace = Trace::open(path.as_ref())?;
//! let mut rows = report::function_rows(&trace, &Selection::default(), Sort::SelfTime, false)?;
//! rows.retain(|row| row.function.ends_with("_mkdir"));
//! assert_eq!((rows[0].function.as_str(), rows[0].calls), ("shmem_mkdir", 1));
//! Table::of_functions(&rows).write(Format::Csv, &mut std::io::stdout())?;
//! # Ok::<(), guestgraph_graph::Error>(())
//! ```
//!
//! The names in rows come from the guest, and are not escaped. A [`Table`] escapes them.

mod by_task;
mod callers;
mod functions;
mod histogram;
mod patches;
mod render;
mod table;
mod totals;

pub use self::callers::{CallerRow, caller_rows, caller_rows_of_any};
pub use self::functions::{FunctionRow, Sort, function_rows, sort_rows};
pub use self::histogram::{Bucket, Histogram};
pub use self::patches::{PatchRow, patch_rows};
pub use self::table::{Format, Table};
pub use crate::diff::{Change, DiffRow, diff_rows};
use crate::pattern::Pattern;
use crate::{Error, Selection, Trace};

/// Returns the table of [`function_rows`]. If there are many rows by task, those wait in a temporary file and not in memory.
pub fn functions(trace: &Trace, selection: &Selection, sort: Sort, by_task: bool) -> Result<Table, Error> {
    if by_task {
        let rows = by_task::TaskRows::collect(trace, selection, sort)?;
        return Ok(render::functions_by_task(rows, trace.header().wakeups));
    }
    Ok(Table::of_functions(&function_rows(trace, selection, sort, false)?))
}

/// Returns the table of [`caller_rows`].
pub fn callers(trace: &Trace, selection: &Selection, pattern: &Pattern) -> Result<Table, Error> {
    Ok(Table::of_callers(&caller_rows(trace, selection, pattern)?))
}

/// Returns the table of [`diff_rows`].
pub fn diff(before: &Trace, after: &Trace, selection: &Selection) -> Result<Table, Error> {
    Ok(Table::of_diff(&diff_rows(before, after, selection)?))
}

/// Returns the table of [`patch_rows`].
pub fn patches(trace: &Trace, selection: &Selection) -> Result<Table, Error> {
    Ok(Table::of_patches(&patch_rows(trace, selection)?))
}
