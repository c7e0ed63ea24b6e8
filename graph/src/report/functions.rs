//! The number of calls and the times of each function.

use std::cmp::Reverse;
use std::io;

use rustc_hash::FxHashMap;

use super::Histogram;
use crate::names::Names;
use crate::{Call, Close, Error, Identity, Nanos, Selection, Symbols, TaskId, Trace, Visitor, walk};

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
}

/// The figures for one function, or for one function in one task.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FunctionRow {
    /// The function, as `name` or `name [module]`.
    pub function: String,
    /// The function's [`Symbol::sympos`](crate::Symbol::sympos).
    pub sympos: Option<u32>,
    /// The function's [`Symbols::label`], which tells it from others of that name.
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
        }
    }
}

/// Counts each task's open calls to one function, in order to recognise recursion.
#[derive(Default)]
struct OpenCalls {
    /// The task that entered the function last, and how many calls to it that task has open.
    latest_task: TaskId,
    latest_count: u32,
    /// The task of each other open call.
    others: Vec<TaskId>,
}

impl OpenCalls {
    #[inline(always)]
    fn enter(&mut self, task: TaskId) {
        if self.latest_task != task {
            self.switch_to(task);
        }
        self.latest_count += 1;
    }

    #[inline(never)]
    fn switch_to(&mut self, task: TaskId) {
        self.others.extend(std::iter::repeat_n(self.latest_task, self.latest_count as usize));
        self.latest_task = task;
        self.latest_count = self.others.extract_if(.., |other| *other == task).count() as u32;
    }

    /// Ends one of the task's calls, and returns whether the task has another open.
    #[inline(always)]
    fn leave(&mut self, task: TaskId) -> bool {
        if self.latest_task != task {
            return self.leave_other(task);
        }
        self.latest_count -= 1;
        self.latest_count > 0
    }

    #[inline(never)]
    fn leave_other(&mut self, task: TaskId) -> bool {
        if let Some(index) = self.others.iter().rposition(|&other| other == task) {
            self.others.swap_remove(index);
        }
        self.others.contains(&task)
    }
}

/// The running totals for one row.
#[derive(Default)]
struct Totals {
    /// The index of the function in [`Collector::names`].
    name: usize,
    task: Option<TaskId>,
    identity: Option<Identity>,
    /// The number of the pair of task and identity, in the order of their first calls.
    owner: usize,
    calls: u64,
    outermost: Nanos,
    /// The sum of the durations of the calls that are not recursive.
    total: Nanos,
    /// The sum of the durations of all calls.
    sum: Nanos,
    self_time: Nanos,
    max: Nanos,
    durations: Histogram,
    open: OpenCalls,
}

struct Collector {
    names: Names,
    by_task: bool,
    /// These are indexed by name, or in a report by task through `index_by_owner_and_name`.
    totals: Vec<Totals>,
    index_by_owner_and_name: FxHashMap<(usize, usize), usize>,
    owners: FxHashMap<(TaskId, Option<Identity>), usize>,
}

impl Collector {
    fn new(names: Names, by_task: bool) -> Self {
        let initial_rows = if by_task { 0 } else { names.all().len() };
        Self {
            names,
            by_task,
            totals: (0..initial_rows).map(|name| Totals { name, ..Totals::default() }).collect(),
            index_by_owner_and_name: FxHashMap::default(),
            owners: FxHashMap::default(),
        }
    }

    #[inline(always)]
    fn totals_for(&mut self, call: &Call) -> &mut Totals {
        let name = self.names.index_of(call.function);
        let index = if self.by_task { self.index_for_task(call, name) } else { name };
        &mut self.totals[index]
    }

    #[inline(never)]
    fn index_for_task(&mut self, call: &Call, name: usize) -> usize {
        let next_owner = self.owners.len();
        let owner = *self.owners.entry((call.task, call.identity)).or_insert(next_owner);
        *self.index_by_owner_and_name.entry((owner, name)).or_insert_with(|| {
            self.totals.push(Totals {
                name,
                task: Some(call.task),
                identity: call.identity,
                owner,
                ..Totals::default()
            });
            self.totals.len() - 1
        })
    }

    /// Returns each row with the number of its owner.
    fn into_rows(self, symbols: &Symbols) -> Vec<(usize, FunctionRow)> {
        let by_name: FxHashMap<_, _> = symbols.ids().map(|id| (self.names.index_of(id), &symbols[id])).collect();
        let row = |totals: Totals| FunctionRow {
            function: by_name[&totals.name].full_name(),
            sympos: by_name[&totals.name].sympos,
            label: self.names.all()[totals.name].clone(),
            task: totals.task,
            identity: totals.identity,
            outermost: totals.outermost,
            calls: totals.calls,
            total: totals.total,
            self_time: totals.self_time,
            average: Nanos(totals.sum.0 / totals.calls),
            // The middle of the last bucket can lie above the longest call.
            p50: totals.durations.percentile(50).min(totals.max),
            p99: totals.durations.percentile(99).min(totals.max),
            max: totals.max,
            durations: totals.durations,
        };
        self.totals.into_iter().filter(|totals| totals.calls > 0).map(|totals| (totals.owner, row(totals))).collect()
    }
}

impl Visitor for Collector {
    #[inline(always)]
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.totals_for(call).open.enter(call.task);
        Ok(())
    }

    #[inline(always)]
    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let totals = self.totals_for(call);
        let is_recursive = totals.open.leave(call.task);
        if !is_recursive {
            totals.total = totals.total.plus(close.duration);
        }
        if call.depth == 0 {
            totals.outermost = totals.outermost.plus(close.duration);
        }
        totals.calls += 1;
        totals.sum = totals.sum.plus(close.duration);
        totals.self_time = totals.self_time.plus(close.self_time);
        totals.max = totals.max.max(close.duration);
        totals.durations.add(close.duration);
        Ok(())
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
    let mut collector = Collector::new(Names::labels(trace.symbols()), by_task);
    walk(trace, selection, &mut collector)?;
    let mut rows = collector.into_rows(trace.symbols());
    let key = |(owner, row): &(usize, FunctionRow)| (row.task, *owner, Reverse(row.sort_value(sort)));
    rows.sort_unstable_by(|left, right| key(left).cmp(&key(right)).then_with(|| left.1.label.cmp(&right.1.label)));
    Ok(rows.into_iter().map(|(_, row)| row).collect())
}
