//! The paths that led to a function.

use std::cmp::Reverse;

use crate::names::Names;
use crate::pattern::Pattern;
use crate::tree::CallTree;
use crate::{Call, Error, Nanos, Selection, Trace};

/// The calls that reached a function along one path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallerRow {
    /// The functions on the path, outermost first. The first is the one that the outermost recorded call returns to,
    /// or `?` if that is unknown. The last is the function that was asked about.
    pub path: Vec<String>,
    /// The number of calls.
    pub calls: u64,
    /// The sum of their durations.
    pub total: Nanos,
}

/// Returns every path that led to a function that `pattern` matches, with the most frequent first.
pub fn caller_rows(trace: &Trace, selection: &Selection, pattern: &Pattern) -> Result<Vec<CallerRow>, Error> {
    caller_rows_of_any(trace, selection, std::slice::from_ref(pattern))
}

/// Does what [`caller_rows`] does, for the functions that any of `patterns` matches.
pub fn caller_rows_of_any(trace: &Trace, selection: &Selection, patterns: &[Pattern]) -> Result<Vec<CallerRow>, Error> {
    let symbols = trace.symbols();
    patterns.iter().try_for_each(|pattern| pattern.check(symbols))?;
    let names = Names::labels(symbols);
    let mut is_wanted = vec![false; names.all().len()];
    for id in symbols.ids() {
        is_wanted[names.index_of(id)] |= patterns.iter().any(|pattern| pattern.names(&symbols[id]));
    }

    // The caller of an outermost call was not recorded as a call, but the return address identifies it.
    let root_name = |call: &Call| call.caller.symbol.map_or("?".into(), |id| symbols.label(id));
    let tree = CallTree::build(trace, selection, names, root_name)?;
    let mut rows: Vec<CallerRow> = tree
        .nodes()
        .iter()
        .filter(|node| node.parent.is_some() && is_wanted[node.name])
        .map(|node| CallerRow {
            path: tree.path(node).into_iter().map(String::from).collect(),
            calls: node.calls,
            total: node.total,
        })
        .collect();
    rows.sort_by_key(|row| Reverse((row.calls, row.total)));
    Ok(rows)
}
