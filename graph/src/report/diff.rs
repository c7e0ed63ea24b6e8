//! The differences between two runs, or between two kernels.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::names::Names;
use crate::tree::{CallCount, CallTree};
use crate::{Error, Selection, Symbol, Trace};

/// How a function or a call edge differs between two traces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Change {
    /// Only the second trace has it.
    Added,
    /// Only the first trace has it.
    Removed,
    /// Both have it, with different numbers of calls.
    Changed,
}

impl Change {
    /// Returns the name that the report shows.
    pub fn name(self) -> &'static str {
        match self {
            Self::Added => "added",
            Self::Removed => "removed",
            Self::Changed => "changed",
        }
    }
}

/// A function or a call edge whose number of calls differs between two traces.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiffRow {
    /// The calling function if the row is for an edge, or `None` if it is for all calls to `function`.
    pub caller: Option<String>,
    /// The function that was called, without the suffixes that the compiler added to its name.
    pub function: String,
    /// The number of calls in the first trace.
    pub calls_before: u64,
    /// The number of calls in the second trace.
    pub calls_after: u64,
}

impl DiffRow {
    /// Returns the kind of difference.
    pub fn change(&self) -> Change {
        match (self.calls_before, self.calls_after) {
            (0, _) => Change::Added,
            (_, 0) => Change::Removed,
            _ => Change::Changed,
        }
    }

    /// Returns how many more calls the second trace has than the first.
    pub fn difference(&self) -> i64 {
        self.calls_after.wrapping_sub(self.calls_before).cast_signed()
    }
}

/// Returns the function's name in the source. A `.part` suffix stays, since a part exists beside its original function.
fn source_name(symbol: &Symbol, sympos: Option<u32>) -> String {
    let is_compiler_suffix =
        |part: &str| matches!(part, "isra" | "constprop" | "lto_priv" | "llvm") || part.parse::<u64>().is_ok();
    let parts: Vec<&str> = symbol.name.split('.').filter(|part| !is_compiler_suffix(part)).collect();
    Symbol { name: parts.join("."), module: symbol.module.clone(), sympos, ..Symbol::default() }.numbered_name()
}

/// Returns the names that several functions share, as far as their numbers mean the same in both traces.
fn shared_names(traces: [&Trace; 2]) -> BTreeSet<String> {
    let [before, after] = traces.map(Trace::header);
    if before.kernel_release != after.kernel_release {
        return BTreeSet::new();
    }
    let mut numbers = BTreeMap::<String, BTreeSet<Option<u32>>>::new();
    for symbols in traces.map(Trace::symbols) {
        for id in symbols.ids() {
            numbers.entry(symbols[id].full_name()).or_default().insert(symbols.recorded_sympos(id));
        }
    }
    numbers.retain(|_, numbers| numbers.len() > 1 && !numbers.contains(&None));
    numbers.into_keys().collect()
}

/// Counts the selected calls of one of the two traces, which may lack some of the selection's roots.
fn call_counts(trace: &Trace, selection: &Selection, shared_names: &BTreeSet<String>) -> Result<Vec<CallCount>, Error> {
    let mut own_selection = selection.clone();
    own_selection.roots.retain(|root| trace.symbols().iter().any(|symbol| root.names(symbol)));
    if own_selection.roots.is_empty() && !selection.roots.is_empty() {
        // An empty list of roots would select every call, and here none is wanted.
        own_selection.max_depth = Some(0);
    }
    let names = Names::of(trace.symbols(), |id| {
        let symbol = &trace.symbols()[id];
        source_name(symbol, symbol.sympos.filter(|_| shared_names.contains(&symbol.full_name())))
    });
    Ok(CallTree::build(trace, &own_selection, names, |_| String::new())?.call_counts())
}

/// Returns the functions and call edges that `after` has more or fewer of than `before`.
///
/// Functions come before edges. Within each, rows are ordered by [`Change`], and then with the largest difference first.
pub fn diff_rows(before: &Trace, after: &Trace, selection: &Selection) -> Result<Vec<DiffRow>, Error> {
    // A root that only one trace has is a difference, not a mistake.
    for root in &selection.roots {
        root.check(before.symbols()).or_else(|_| root.check(after.symbols()))?;
    }
    let shared_names = shared_names([before, after]);

    #[derive(Default)]
    struct Calls {
        before: u64,
        after: u64,
    }
    let mut counts = BTreeMap::<(Option<String>, String), Calls>::new();
    for count in call_counts(before, selection, &shared_names)? {
        counts.entry((count.caller, count.function)).or_default().before = count.calls;
    }
    for count in call_counts(after, selection, &shared_names)? {
        counts.entry((count.caller, count.function)).or_default().after = count.calls;
    }

    let mut rows: Vec<DiffRow> = counts
        .into_iter()
        .filter(|(_, calls)| calls.before != calls.after)
        .map(|((caller, function), calls)| DiffRow {
            caller,
            function,
            calls_before: calls.before,
            calls_after: calls.after,
        })
        .collect();
    rows.sort_by_key(|row| (row.caller.is_some(), row.change(), Reverse(row.calls_before.abs_diff(row.calls_after))));
    Ok(rows)
}
