//! The paths that led to one function, each with its slowest call.

use std::cmp::Reverse;
use std::io;

use rustc_hash::FxHashMap;

use super::Spot;
use crate::trace::Order;
use crate::walk::{Analysis, PlainCalls, analyse};
use crate::{Call, Close, Error, Nanos, Selection, SymbolId, TaskId, Trace, Visitor};

/// The calls that reached a function along one path.
#[derive(Clone, Debug)]
pub struct CallerPath {
    /// The callers, innermost first. The last is the function that the outermost recorded call returns to, if that is known.
    pub callers: Vec<SymbolId>,
    /// The number of calls.
    pub calls: u64,
    /// The sum of their durations.
    pub total: Nanos,
    /// The longest duration, and the call that had it.
    pub slowest: (Nanos, Spot),
}

#[derive(Clone, Copy)]
struct Sums {
    calls: u64,
    total: Nanos,
    slowest: (Nanos, Spot),
}

impl Sums {
    fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.total = self.total.plus(other.total);
        self.slowest =
            std::cmp::max_by_key(self.slowest, other.slowest, |&(duration, spot)| (duration, Reverse(spot.start)));
    }
}

struct Collector<'a> {
    /// Indexed by symbol.
    is_wanted: &'a [bool],
    /// The path to each task's innermost call, outermost first.
    paths: FxHashMap<TaskId, Vec<SymbolId>>,
    sums: FxHashMap<Vec<SymbolId>, Sums>,
}

impl Visitor for Collector<'_> {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let path = self.paths.entry(call.task).or_default();
        path.extend(call.caller.symbol.filter(|_| call.depth == 0));
        path.push(call.function);
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let path = self.paths.entry(call.task).or_default();
        path.pop();
        if self.is_wanted[call.function.0 as usize] {
            let one = Sums { calls: 1, total: close.duration, slowest: (close.duration, Spot::of(call)) };
            match self.sums.get_mut(path) {
                Some(sums) => sums.add(&one),
                None => _ = self.sums.insert(path.clone(), one),
            }
        }
        if call.depth == 0 {
            self.paths.remove(&call.task);
        }
        Ok(())
    }
}

impl PlainCalls for Collector<'_> {
    const ORDER: Order = Order::ByTask;

    #[inline(always)]
    fn needs_whole_call(&self, function: SymbolId) -> bool {
        self.is_wanted[function.0 as usize]
    }
}

impl Analysis for Collector<'_> {
    fn forget_open_calls(&mut self) {
        self.paths.clear();
    }

    fn merge(&mut self, other: Self) {
        for (path, more) in other.sums {
            self.sums.entry(path).and_modify(|sums| sums.add(&more)).or_insert(more);
        }
    }
}

/// Returns every path to the function that has this [`label`](crate::Symbols::label), with the most time first.
pub fn caller_paths(trace: &Trace, label: &str) -> Result<Vec<CallerPath>, Error> {
    let is_wanted = &Vec::from_iter(trace.symbols().ids().map(|id| trace.symbols().label(id) == label));
    let collector = || Collector { is_wanted, paths: FxHashMap::default(), sums: FxHashMap::default() };
    let sums = analyse(trace, &Selection::default(), collector)?.sums;
    let mut paths = Vec::from_iter(sums.into_iter().map(|(mut callers, Sums { calls, total, slowest })| {
        callers.reverse();
        CallerPath { callers, calls, total, slowest }
    }));
    paths.sort_unstable_by_key(|path| (Reverse(path.total), path.slowest.1.start));
    Ok(paths)
}
