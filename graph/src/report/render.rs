//! The columns of each report.

use super::by_task::TaskRows;
use super::table::{Cell, Table};
use super::{CallerRow, DiffRow, FunctionRow, PatchRow};
use crate::Nanos;
use crate::text::task_name;

fn function_table(has_task_column: bool, has_wakeups: bool, calls: u64, time: Nanos) -> Table {
    let mut columns = vec!["calls", "total_ns", "self_ns", "avg_ns", "p50_ns", "p99_ns", "max_ns"];
    if has_task_column {
        columns.push("task");
    }
    columns.push("fn");
    let mut table = Table::new("functions", &columns);
    if has_wakeups {
        table.add_figures(&["runnable_ns", "blocked_ns"]);
    }
    table.totals = vec![("calls", Cell::Count(calls)), ("total_ns", Cell::Duration(time))];
    table
}

pub(super) fn function_cells(row: &FunctionRow, has_task_column: bool) -> Vec<Cell> {
    let mut cells = vec![Cell::Count(row.calls)];
    cells.extend([row.total, row.self_time, row.average, row.p50, row.p99, row.max].map(Cell::Duration));
    if has_task_column {
        cells.push(Cell::Text(row.task.map(|task| task_name(task, row.identity)).unwrap_or_default()));
    }
    cells.push(Cell::Function { name: row.function.clone(), sympos: row.sympos, label: row.label.clone() });
    cells.extend([row.runnable, row.blocked].into_iter().flatten().map(Cell::Duration));
    cells
}

pub(super) fn functions_by_task(rows: TaskRows, has_wakeups: bool) -> Table {
    function_table(true, has_wakeups, rows.calls, rows.outermost).with_task_rows(rows)
}

impl Table {
    /// Renders rows from [`function_rows`](super::function_rows), with the totals of their calls and outermost times.
    /// There is a task column if any row has a task.
    pub fn of_functions(rows: &[FunctionRow]) -> Self {
        let has_task_column = rows.iter().any(|row| row.task.is_some());
        let calls = rows.iter().map(|row| row.calls).fold(0, u64::saturating_add);
        let outermost = rows.iter().map(|row| row.outermost).fold(Nanos(0), Nanos::plus);
        // The rows may be only some of a report's, without the outermost calls.
        let time = rows.iter().map(|row| row.total).fold(outermost, Nanos::max);
        let mut table =
            function_table(has_task_column, rows.iter().all(|row| row.blocked.is_some()) && calls > 0, calls, time);
        rows.iter().for_each(|row| table.push(function_cells(row, has_task_column)));
        table
    }

    /// Renders rows from [`caller_rows`](super::caller_rows).
    pub fn of_callers(rows: &[CallerRow]) -> Self {
        let mut table = Self::new("paths", &["calls", "total_ns", "path"]);
        for row in rows {
            table.push(vec![Cell::Count(row.calls), Cell::Duration(row.total), Cell::Path(row.path.clone())]);
        }
        table
    }

    /// Renders rows from [`diff_rows`](super::diff_rows).
    pub fn of_diff(rows: &[DiffRow]) -> Self {
        let mut table =
            Self::new("differences", &["change", "kind", "calls_before", "calls_after", "difference", "name"]);
        table.add_figures(&["total_before_ns", "total_after_ns", "self_difference_ns"]);
        for row in rows {
            let (kind, name) = match &row.caller {
                Some(caller) => ("edge", format!("{caller} -> {}", row.function)),
                None => ("function", row.function.clone()),
            };
            table.push(vec![
                Cell::Text(row.change().name().into()),
                Cell::Text(kind.into()),
                Cell::Count(row.calls_before),
                Cell::Count(row.calls_after),
                Cell::Difference(row.difference()),
                match &row.old_name {
                    Some(old_name) => Cell::Renamed { name, old_name: old_name.clone() },
                    None => Cell::Text(name),
                },
                Cell::Duration(row.total_before),
                Cell::Duration(row.total_after),
                Cell::TimeDifference(row.self_difference),
            ]);
        }
        table
    }

    /// Renders rows from [`patch_rows`](super::patch_rows).
    pub fn of_patches(rows: &[PatchRow]) -> Self {
        let mut table = Self::new("patches", &["time_ns", "cpu", "task", "writer", "target", "bytes"]);
        for row in rows {
            let bytes: Vec<String> = row.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            table.push(vec![
                Cell::Instant(row.time),
                Cell::Count(row.cpu.into()),
                Cell::Text(task_name(row.task, row.identity)),
                Cell::Text(row.writer.clone()),
                Cell::Text(row.target.clone()),
                Cell::Text(bytes.join(" ")),
            ]);
        }
        table
    }
}
