//! What differs between two runs, or two kernels.

use std::collections::BTreeSet;

use super::table::{Cell, Table};
use crate::tree::{Names, Tree};
use crate::{Error, Selection, Symbol, Trace};

/// The name in the source. A `.part` stays, since that is a function beside the one that it was cut from.
fn source_name(symbol: &Symbol) -> String {
    let is_compilers =
        |word: &&str| matches!(*word, "isra" | "constprop" | "lto_priv" | "llvm") || word.parse::<u64>().is_ok();
    let name = Vec::from_iter(symbol.name.split('.').filter(|word| !is_compilers(word))).join(".");
    Symbol { name, module: symbol.module.clone(), ..Symbol::default() }.full_name()
}

/// The functions, and the calls from one to another, that `after` has more or fewer of than `before`.
pub fn diff(before: &Trace, after: &Trace, selection: &Selection) -> Result<Table, Error> {
    // A root that only one of them has is a difference, and no mistake.
    selection.check(before).or_else(|_| selection.check(after))?;
    let tree = |trace: &Trace| {
        let names = Names::of(trace.symbols(), source_name);
        let mut selection = selection.clone();
        let had_roots = !selection.roots.is_empty();
        selection.roots.retain(|root| trace.symbols().iter().any(|symbol| root.names(symbol)));
        selection.max_depth = if had_roots && selection.roots.is_empty() { Some(0) } else { selection.max_depth };
        Tree::of(trace, &selection, names, |_| String::new())
    };
    let (before, after) = (tree(before)?, tree(after)?);
    let (before, after) = (before.counts(), after.counts());
    let mut rows = Vec::new();
    for key @ (caller, name) in before.keys().chain(after.keys()).copied().collect::<BTreeSet<_>>() {
        let (rank, change, was, is) = match [&before, &after].map(|counts| counts.get(&key).copied().unwrap_or(0)) {
            [was, is] if was == is => continue,
            [0, is] => (0, "added", 0, is),
            [was, 0] => (1, "removed", was, 0),
            [was, is] => (2, "changed", was, is),
        };
        let (kind, name) =
            caller.map_or(("function", name.to_owned()), |caller| ("edge", format!("{caller} -> {name}")));
        let counts = [Cell::Count(was), Cell::Count(is), Cell::Change(is.wrapping_sub(was).cast_signed())];
        let cells = [change, kind].map(|it| Cell::Text(it.into())).into_iter().chain(counts).chain([Cell::Text(name)]);
        rows.push(((caller.is_some(), rank, std::cmp::Reverse(was.abs_diff(is))), cells.collect()));
    }
    rows.sort_by_key(|&(order, _)| order);
    let mut table = Table::new("differences", &["change", "kind", "calls_before", "calls_after", "difference", "name"]);
    rows.into_iter().for_each(|(_, row)| table.push(row));
    Ok(table)
}
