//! Tables that sum a trace up.

mod diff;
mod functions;
mod spread;
mod table;

use std::io;

pub use self::diff::diff;
pub use self::functions::{Sort, functions};
use self::table::Cell;
pub use self::table::{Format, Table};
use crate::pattern::Pattern;
use crate::text::task_name;
use crate::tree::{Names, Tree};
use crate::{Error, Location, Moment, Nanos, Note, Patch, Selection, Symbol, Trace, Visitor, walk};

/// Every path that led to a function that `pattern` names, with the calls that came that way.
pub fn callers(trace: &Trace, selection: &Selection, pattern: &Pattern) -> Result<Table, Error> {
    Selection { roots: vec![pattern.clone()], ..Selection::default() }.check(trace)?;
    let (symbols, names) = (trace.symbols(), Names::of(trace.symbols(), Symbol::full_name));
    let mut is_wanted = vec![false; names.names.len()];
    symbols.iter().zip(&names.of_symbol).for_each(|(symbol, &name)| is_wanted[name] |= pattern.names(symbol));
    // An outermost call's caller was not recorded as a call, but is known by its return address.
    let tree =
        Tree::of(trace, selection, names, |call| call.caller.symbol.map_or("?".into(), |id| symbols[id].full_name()))?;
    let mut found: Vec<_> =
        tree.nodes.iter().enumerate().filter(|(_, it)| it.parent.is_some() && is_wanted[it.name]).collect();
    found.sort_by_key(|(_, node)| std::cmp::Reverse((node.calls, node.total)));

    let mut table = Table::new("paths", &["calls", "total_ns", "path"]);
    for (index, node) in found {
        let path = tree.path(index).into_iter().map(String::from).collect();
        table.push(vec![Cell::Count(node.calls), Cell::Time(node.total), Cell::Path(path)]);
    }
    Ok(table)
}

#[derive(Default)]
struct Patches(Vec<(Moment, Patch)>);

impl Visitor for Patches {
    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        let Note::Patch(moment, patch) = note else { return Ok(()) };
        let follows = |(at, last): &&mut (Moment, Patch)| {
            let end = Location { offset: last.target.offset.wrapping_add(last.bytes.len() as u64), ..last.target };
            (at.task, last.writer, end) == (moment.task, patch.writer, patch.target)
        };
        match self.0.last_mut().filter(follows) {
            Some((_, last)) => last.bytes.extend(&patch.bytes),
            None => self.0.push((*moment, patch.clone())),
        }
        Ok(())
    }
}

/// The guest's writes to its guarded text, in order. One that goes on from the one before is joined to it.
pub fn patches(trace: &Trace, selection: &Selection) -> Result<Table, Error> {
    let (mut patches, symbols) = (Patches::default(), trace.symbols());
    walk(trace, selection, &mut patches)?;
    let mut table = Table::new("patches", &["time_ns", "cpu", "task", "writer", "target", "bytes"]);
    for (at, Patch { target, bytes, writer }) in patches.0 {
        let bytes = Vec::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))).join(" ");
        let words = [
            task_name(at.task, at.identity),
            symbols.show(writer).to_string(),
            symbols.show(target).to_string(),
            bytes,
        ];
        table.push(
            [Cell::Instant(at.real_time.0), Cell::Count(at.cpu.into())]
                .into_iter()
                .chain(words.map(Cell::Text))
                .collect(),
        );
    }
    Ok(table)
}
