//! The number of calls and the times of each function.

use std::cmp::Reverse;
use std::io;

use super::Histogram;
use super::by_task::TaskRows;
use super::totals::{OpenCalls, RowNames, Totals};
use crate::trace::{Delays, Order};
use crate::walk::{Analysis, PlainCalls, analyse};
use crate::{Call, Close, Error, Identity, Nanos, Selection, SymbolId, TaskId, Trace, Visitor};

/// The field of a [`FunctionRow`] that rows are ordered by. The largest comes first, except with [`Sort::Name`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sort {
    /// The number of calls.
    Calls,
    /// The total time.
    #[default]
    Total,
    /// The self time.
    SelfTime,
    /// The average duration.
    Average,
    /// The median duration.
    P50,
    /// The 99th percentile of the durations.
    P99,
    /// The longest duration.
    Max,
    /// The function's name, in alphabetical order.
    Name,
    /// The time in which the task was runnable.
    Runnable,
    /// The time in which the task was blocked.
    Blocked,
}

/// The figures for one function, or for one function in one task.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FunctionRow {
    /// The function, as `name` or `name [module]`.
    pub function: String,
    /// The function's [`Symbol::sympos`](crate::Symbol::sympos).
    pub sympos: Option<u32>,
    /// The function's [`Symbols::label`](crate::Symbols::label), which tells it from others of that name.
    pub label: String,
    /// The task that made the calls, in a report by task.
    pub task: Option<TaskId>,
    /// That task's pid and name, where known. A task that was renamed has rows under each of its names.
    pub identity: Option<Identity>,
    /// The number of calls, which is at least 1.
    pub calls: u64,
    /// The time spent inside the function. A recursive call counts once, as a part of the outer one.
    pub total: Nanos,
    /// The part of `total` that is in outermost calls, which no selected call encloses.
    pub outermost: Nanos,
    /// The sum of the calls' self times.
    pub self_time: Nanos,
    /// The part of `total` in which the task waited for a CPU. This and the next are `None` if the trace has no wake-ups.
    pub runnable: Option<Nanos>,
    /// The part of `total` in which the task waited to be woken.
    pub blocked: Option<Nanos>,
    /// The mean duration.
    pub average: Nanos,
    /// The median duration.
    pub p50: Nanos,
    /// The 99th percentile of the durations.
    pub p99: Nanos,
    /// The longest duration.
    pub max: Nanos,
    /// The distribution of the durations.
    pub durations: Histogram,
}

impl FunctionRow {
    fn sort_value(&self, sort: Sort) -> u64 {
        match sort {
            Sort::Calls => self.calls,
            Sort::Total => self.total.0,
            Sort::SelfTime => self.self_time.0,
            Sort::Average => self.average.0,
            Sort::P50 => self.p50.0,
            Sort::P99 => self.p99.0,
            Sort::Max => self.max.0,
            Sort::Name => 0,
            Sort::Runnable => self.runnable.unwrap_or_default().0,
            Sort::Blocked => self.blocked.unwrap_or_default().0,
        }
    }
}

/// Orders rows by `sort`, and then by function.
pub fn sort_rows(rows: &mut [FunctionRow], sort: Sort) {
    let key = |row: &FunctionRow| Reverse(row.sort_value(sort));
    rows.sort_unstable_by(|left, right| key(left).cmp(&key(right)).then_with(|| left.label.cmp(&right.label)));
}

struct Collector<'a> {
    names: &'a RowNames,
    delays: Option<&'a Delays>,
    open: OpenCalls<()>,
    /// Indexed by name.
    totals: Vec<Totals>,
}

impl Visitor for Collector<'_> {
    fn allows_skipping(&self) -> bool {
        true
    }

    #[inline(always)]
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.open.enter(call.task, self.names.index_of(call.function), ());
        Ok(())
    }

    #[inline(always)]
    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        if let Some((name, (), is_recursive)) = self.open.leave(call.task) {
            self.totals[name as usize].add(call, close, is_recursive, self.delays);
        }
        Ok(())
    }
}

impl PlainCalls for Collector<'_> {
    const ORDER: Order = Order::ByTask;

    #[inline(always)]
    fn open(&mut self, function: SymbolId) -> io::Result<u32> {
        let name = self.names.index_of(function);
        *self.open.count_mut(name) += 1;
        Ok(name)
    }

    #[inline(always)]
    fn close(&mut self, name: u32, duration: Nanos, self_time: Nanos) -> io::Result<()> {
        let count = self.open.count_mut(name);
        *count -= 1;
        self.totals[name as usize].add_inner(duration, self_time, *count > 0);
        Ok(())
    }

    fn keep_open(&mut self, name: u32, call: &Call) -> io::Result<()> {
        *self.open.count_mut(name) -= 1;
        self.enter(call)
    }
}

impl Analysis for Collector<'_> {
    fn forget_open_calls(&mut self) {
        self.open = OpenCalls::new(self.names.len());
    }

    fn merge(&mut self, other: Self) {
        self.totals.iter_mut().zip(other.totals).for_each(|(totals, more)| totals.merge(more));
    }
}

/// Returns a row for each function that has a selected call, or with `by_task` for each task and function.
///
/// Rows are ordered by task, then by the task's names in the order that it had them, then by `sort`, and then by function.
pub fn function_rows(
    trace: &Trace,
    selection: &Selection,
    sort: Sort,
    by_task: bool,
) -> Result<Vec<FunctionRow>, Error> {
    if by_task {
        return Ok(TaskRows::collect(trace, selection, sort)?.by_task().collect::<io::Result<Vec<_>>>()?.concat());
    }
    let (names, delays) = (&RowNames::new(trace), trace.delays());
    let collector =
        || Collector { names, delays, open: OpenCalls::new(names.len()), totals: vec![Totals::default(); names.len()] };
    let totals = (0..).zip(analyse(trace, selection, collector)?.totals);
    let mut rows = Vec::from_iter(totals.filter_map(|(name, totals)| names.row(name, totals)));
    sort_rows(&mut rows, sort);
    Ok(rows)
}
