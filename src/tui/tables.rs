//! Opens the lists: the report, a function's callers, the tasks, and the views that are only text.

use guestgraph::graph::info::Info;
use guestgraph::graph::report::{self, FunctionRow, Sort};
use guestgraph::graph::text::{short_time, timestamp};
use guestgraph::graph::{Nanos, Selection};
use guestgraph_graph::browse;

use super::list::{List, Purpose, Target};
use super::tree::task_label;
use super::{Viewer, keys};

const COLUMN_WIDTH: usize = 11;

/// The name and the order of each of the report's columns of times, and how to get it from a row.
type Column = (&'static str, Sort, fn(&FunctionRow) -> Option<Nanos>);

const COLUMNS: [Column; 5] = [
    ("TOTAL", Sort::Total, |row| Some(row.total)),
    ("SELF", Sort::SelfTime, |row| Some(row.self_time)),
    ("MAX", Sort::Max, |row| Some(row.max)),
    ("RUNNABLE", Sort::Runnable, |row| row.runnable),
    ("BLOCKED", Sort::Blocked, |row| row.blocked),
];

/// A narrower window has only the first three of those, unless the report is in the order of another.
const MIN_WIDTH_FOR_ALL_COLUMNS: u16 = 100;

pub fn help() -> List {
    let lines = keys::HELP.map(|(keys, meaning)| format!("{keys:<18}{meaning}"));
    List::text("The keys for the calls".into(), Purpose::Help, &lines.join("\n"))
}

fn time(time: Nanos) -> String {
    format!("{:>COLUMN_WIDTH$}", short_time(time.0))
}

fn report_list(rows: &[FunctionRow], sort: Sort, width: u16) -> List {
    let has_room = |index: usize| index < 3 || width >= MIN_WIDTH_FOR_ALL_COLUMNS;
    let is_shown = |&(index, (_, order, get)): &(usize, Column)| {
        (has_room(index) || order == sort) && rows.iter().any(|row| get(row).is_some())
    };
    let columns = Vec::from_iter(COLUMNS.into_iter().enumerate().filter(is_shown).map(|(_, column)| column));
    let title =
        |name: &str, order| format!("{:>COLUMN_WIDTH$}", format!("{}{name}", if order == sort { "*" } else { "" }));
    let titles = String::from_iter(columns.iter().map(|&(name, order, _)| title(name, order)));
    let item = |row: &FunctionRow| {
        let times = String::from_iter(columns.iter().map(|(_, _, get)| time(get(row).unwrap_or_default())));
        (format!("{:>COLUMN_WIDTH$}{times}  {}", row.calls, row.label), Target::Function(row.label.clone()))
    };
    let heading = format!("{}{titles}  FUNCTION", title("CALLS", Sort::Calls));
    List::table("Functions".into(), Purpose::Report, heading, rows.iter().map(item).collect())
}

impl Viewer<'_> {
    pub(super) fn open_report(&mut self) -> anyhow::Result<()> {
        let trace = self.trace;
        let (rows, sort) = match &mut self.report {
            Some(report) => report,
            unread => {
                let job = |_: &_| report::function_rows(trace, &Selection::default(), Sort::Total, false);
                unread.insert((self.console.work("Reading the whole trace", job)??, Sort::Total))
            }
        };
        self.lists = vec![report_list(rows, *sort, self.console.area()?.width)];
        Ok(())
    }

    /// Orders the report by its next column.
    pub(super) fn sort_report(&mut self) -> anyhow::Result<()> {
        let Some((rows, sort)) = &mut self.report else { return Ok(()) };
        let known = COLUMNS.into_iter().filter(|(_, _, get)| rows.iter().any(|row| get(row).is_some()));
        let mut orders = known.map(|(_, order, _)| order).chain([Sort::Calls]).skip_while(|order| order != sort);
        *sort = orders.nth(1).unwrap_or(Sort::Total);
        report::sort_rows(rows, *sort);
        self.lists = vec![report_list(rows, *sort, self.console.area()?.width)];
        Ok(())
    }

    pub(super) fn open_callers(&mut self) -> anyhow::Result<()> {
        let (trace, function) = (self.trace, self.selected_function()?);
        let paths = self.console.work("Reading the whole trace", |_| browse::caller_paths(trace, &function))??;
        let items = paths.into_iter().map(|path| {
            let callers = Vec::from_iter(path.callers.iter().map(|&id| trace.symbols().label(id))).join(" < ");
            let (longest, spot) = path.slowest;
            (
                format!("{:>COLUMN_WIDTH$}{}{}  {callers}", path.calls, time(path.total), time(longest)),
                Target::Call(spot),
            )
        });
        let heading = format!("{:>COLUMN_WIDTH$}{:>COLUMN_WIDTH$}{:>COLUMN_WIDTH$}  CALLERS", "CALLS", "TOTAL", "MAX");
        self.lists.push(List::table(format!("Callers of {function}"), Purpose::Callers, heading, items.collect()));
        Ok(())
    }

    pub(super) fn open_tasks(&mut self) -> anyhow::Result<()> {
        let (trace, current) = (self.trace, self.tree.row()?.spot.task);
        let tasks = self.console.work("Reading the whole trace", |_| browse::task_rows(trace))??;
        let items = tasks.into_iter().map(|task| {
            let (first, name) = (timestamp(task.first.start), task_label(task.first.task, task.identity));
            (
                format!("{first:>COLUMN_WIDTH$}{:>COLUMN_WIDTH$}{}  {name}", task.calls, time(task.on_cpu)),
                Target::Call(task.first),
            )
        });
        let heading =
            format!("{:>COLUMN_WIDTH$}{:>COLUMN_WIDTH$}{:>COLUMN_WIDTH$}  TASK", "FIRST SEEN", "CALLS", "ON CPU");
        let mut list = List::table("Tasks".into(), Purpose::Tasks, heading, items.collect());
        list.select(|target| matches!(target, Target::Call(spot) if spot.task == current));
        self.lists = vec![list];
        Ok(())
    }

    pub(super) fn open_info(&mut self) -> anyhow::Result<()> {
        let trace = self.trace;
        let info = self.console.work("Reading the trace", |_| Info::from_index(trace, false))??;
        self.lists.push(List::text("The run".into(), Purpose::Text, &info.to_string()));
        Ok(())
    }

    pub(super) fn open_explanation(&mut self) -> anyhow::Result<()> {
        let explanation = self.explain()?;
        let text = format!("{explanation:width$}", width = self.console.area()?.width.into());
        self.lists.push(List::text(format!("The time of {}", explanation.function), Purpose::Text, &text));
        Ok(())
    }
}
