//! Calls and times for each function.

use std::io;

use rustc_hash::FxHashMap;

use super::spread::Spread;
use super::table::{Cell, Table};
use crate::text::task_name;
use crate::tree::Names;
use crate::{Call, Close, Error, Identity, Selection, Symbol, TaskId, Trace, Visitor, walk};

/// The column that rows are ordered by: the largest first, or for names the alphabet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are the columns' names")]
pub enum Sort {
    Calls,
    #[default]
    Total,
    SelfTime,
    Average,
    P50,
    P99,
    Max,
    Name,
}

#[derive(Default)]
struct Row {
    calls: u64,
    /// Of the calls that are not inside another of the same function, and of all.
    total: u64,
    sum: u64,
    self_time: u64,
    max: u64,
    spread: Spread,
    /// How many of its calls one task has open, and the task of each other that is.
    open: (TaskId, u32),
    others: Vec<TaskId>,
}

impl Row {
    #[inline(never)]
    fn turn_to(&mut self, task: TaskId) {
        self.others.extend((0..self.open.1).map(|_| self.open.0));
        self.open = (task, self.others.extract_if(.., |it| *it == task).count() as u32);
    }

    /// A call that is not counted in `open` ends. Says whether its task has another open.
    #[inline(never)]
    fn leave_other(&mut self, task: TaskId) -> bool {
        if let Some(index) = self.others.iter().rposition(|&it| it == task) {
            self.others.swap_remove(index);
        }
        self.others.contains(&task)
    }
}

struct Rows {
    names: Names,
    /// By name, unless there is one for each name and task.
    rows: Vec<Row>,
    by_task: Option<FxHashMap<(TaskId, usize), usize>>,
    identities: FxHashMap<TaskId, Option<Identity>>,
}

impl Rows {
    #[inline(always)]
    fn row(&mut self, call: &Call) -> &mut Row {
        let name = self.names.of_symbol[call.function.0 as usize];
        let index = if self.by_task.is_some() { self.row_of_task(call, name) } else { name };
        &mut self.rows[index]
    }

    #[inline(never)]
    fn row_of_task(&mut self, call: &Call, name: usize) -> usize {
        *self.by_task.get_or_insert_default().entry((call.task, name)).or_insert_with(|| {
            self.identities.insert(call.task, call.identity);
            self.rows.push(Row::default());
            self.rows.len() - 1
        })
    }
}

impl Visitor for Rows {
    #[inline(always)]
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let row = self.row(call);
        if row.open.0 != call.task {
            row.turn_to(call.task);
        }
        row.open.1 += 1;
        Ok(())
    }

    #[inline(always)]
    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let (row, duration) = (self.row(call), close.duration.0);
        let is_inside_another = if row.open.0 == call.task {
            row.open.1 -= 1;
            row.open.1 > 0
        } else {
            row.leave_other(call.task)
        };
        row.total = row.total.saturating_add(if is_inside_another { 0 } else { duration });
        (row.calls, row.max) = (row.calls + 1, row.max.max(duration));
        (row.sum, row.self_time) = (row.sum.saturating_add(duration), row.self_time.saturating_add(close.self_time.0));
        row.spread.add(duration);
        Ok(())
    }
}

/// A row for each function, or with `by_task` for each task and function.
pub fn functions(trace: &Trace, selection: &Selection, sort: Sort, by_task: bool) -> Result<Table, Error> {
    let names = Names::of(trace.symbols(), Symbol::full_name);
    let rows = names.names.iter().filter(|_| !by_task).map(|_| Row::default()).collect();
    let mut rows = Rows { names, rows, by_task: by_task.then(FxHashMap::default), identities: FxHashMap::default() };
    walk(trace, selection, &mut rows)?;

    let Rows { names, mut rows, by_task: keys, identities } = rows;
    let keys = keys.map_or_else(|| (0..rows.len()).map(|name| ((TaskId(0), name), name)).collect(), Vec::from_iter);
    let figures = |((task, name), index): ((TaskId, usize), usize)| {
        let Row { calls, total, sum, self_time, max, spread, .. } = &mut rows[index];
        let [p50, p99] = [50, 99].map(|percent| spread.percentile(percent).min(*max));
        Some((task, &names.names[name], [*calls, *total, *self_time, sum.checked_div(*calls)?, p50, p99, *max]))
    };
    let mut found: Vec<_> = keys.into_iter().filter_map(figures).collect();
    found.sort_by_key(|&(task, name, figures)| (task, std::cmp::Reverse(figures.get(sort as usize).copied()), name));

    let columns = ["calls", "total_ns", "self_ns", "avg_ns", "p50_ns", "p99_ns", "max_ns", "task", "fn"];
    let mut table = Table::new("functions", &Vec::from_iter(columns.into_iter().filter(|&it| by_task || it != "task")));
    let sum = |column: usize| found.iter().fold(0, |sum: u64, row| sum.saturating_add(row.2[column]));
    table.facts = vec![("calls", Cell::Count(sum(0))), ("total_ns", Cell::Time(sum(2)))];
    for &(task, name, [calls, ref times @ ..]) in &found {
        let task = identities.get(&task).map(|&identity| Cell::Text(task_name(task, identity)));
        table.push(
            [Cell::Count(calls)]
                .into_iter()
                .chain(times.map(Cell::Time))
                .chain(task)
                .chain([Cell::Text(name.clone())])
                .collect(),
        );
    }
    Ok(table)
}
