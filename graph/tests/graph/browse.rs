//! Whichever way a viewer goes through a trace, it finds the rows that one plain walk does.

use std::collections::BTreeMap;
use std::io;

use guestgraph_graph::browse::{self, Direction, Entry, Folding, Outline, Position, Sought, Spot};
use guestgraph_graph::pattern::Pattern;
use guestgraph_graph::{Call, Close, Nanos, Note, Selection, Spacing, TaskId, Trace, Visitor, report, walk};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::repeatable;
use crate::runs::{long_run, open, step, write};

/// A call, or with no `call` an event.
#[derive(Clone, Debug, PartialEq)]
struct Expected {
    spot: Spot,
    /// The function, the duration, the real time of the end, and the result.
    call: Option<(u32, Nanos, Nanos, Option<u64>)>,
}

fn figures(call: &Call, close: &Close) -> Option<(u32, Nanos, Nanos, Option<u64>)> {
    Some((call.function.0, close.duration, close.real_end, close.result))
}

#[derive(Default)]
struct Rows {
    by_task: BTreeMap<TaskId, Vec<Expected>>,
    open: BTreeMap<TaskId, Vec<usize>>,
}

impl Visitor for Rows {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let rows = self.by_task.entry(call.task).or_default();
        self.open.entry(call.task).or_default().push(rows.len());
        rows.push(Expected { spot: Spot { task: call.task, start: call.real_start, depth: call.depth }, call: None });
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let index = self.open.get_mut(&call.task).unwrap().pop().unwrap();
        self.by_task.get_mut(&call.task).unwrap()[index].call = figures(call, close);
        Ok(())
    }

    fn note(&mut self, start: Nanos, note: Note<'_>) -> io::Result<()> {
        if let Note::Event(moment, _) = note {
            let spot = Spot { task: moment.task, start, depth: moment.depth };
            self.by_task.entry(moment.task).or_default().push(Expected { spot, call: None });
        }
        Ok(())
    }
}

fn rows_of(trace: &Trace) -> BTreeMap<TaskId, Vec<Expected>> {
    let mut rows = Rows::default();
    walk(trace, &Selection::default(), &mut rows).unwrap();
    rows.by_task
}

/// Returns the calls and events that are shown from `start` on in this direction.
fn shown(outline: &mut Outline<'_>, start: Position, direction: Direction) -> Vec<Expected> {
    let (mut rows, mut next) = (Vec::new(), Some(start));
    while let Some(position) = next {
        let row = outline.browser.row(position).unwrap();
        match &row.entry {
            Entry::Call { call, close, .. } => {
                rows.push(Expected { spot: row.spot, call: figures(call, &close.unwrap()) })
            }
            Entry::Event(_) => rows.push(Expected { spot: row.spot, call: None }),
            Entry::Caveat(_) => {}
        }
        next = outline.step(position, direction).unwrap();
    }
    rows
}

/// Checks that going through a task's rows either way, from the `middle` one's ends, gives the `expected` ones.
fn assert_shows(outline: &mut Outline<'_>, middle: Spot, expected: &[Expected]) {
    let middle = outline.browser.locate(middle).unwrap().unwrap();
    let [first, last] = [Direction::Backward, Direction::Forward].map(|way| outline.browser.end(middle, way).unwrap());
    assert_eq!(shown(outline, first, Direction::Forward), expected);
    let last = outline.shown(last).unwrap();
    assert!(shown(outline, last, Direction::Backward).iter().rev().eq(expected));
}

fn check_rows_and_folding(trace: &Trace) {
    let mut outline = Outline::new(trace);
    for rows in rows_of(trace).values() {
        let calls = Vec::from_iter(rows.iter().filter(|row| row.call.is_some()));
        let middle = calls.get(calls.len() / 2).map_or(rows[0].spot, |row| row.spot);
        outline.fold_all(false);
        assert_shows(&mut outline, middle, rows);

        outline.fold_all(true);
        assert_shows(&mut outline, middle, &Vec::from_iter(rows.iter().filter(|row| row.spot.depth == 0).cloned()));

        let position = outline.browser.locate(middle).unwrap().unwrap();
        let row = outline.browser.row(position).unwrap();
        assert_eq!(row.spot, middle);
        outline.reveal(position).unwrap();
        assert_eq!(outline.shown(position).unwrap(), position);

        outline.fold_all(false);
        outline.choose(&row, Folding::Callees);
        let start = rows.iter().position(|row| row.spot == middle).unwrap() + 1;
        let inside = start..start + rows[start..].iter().take_while(|row| row.spot.depth > middle.depth).count();
        let is_shown =
            |&(index, row): &(usize, &Expected)| !inside.contains(&index) || row.spot.depth == middle.depth + 1;
        assert_shows(
            &mut outline,
            middle,
            &Vec::from_iter(rows.iter().enumerate().filter(is_shown).map(|(_, row)| row.clone())),
        );
    }
}

/// Checks that searching on from each of `expected`, either way, leads to its neighbour.
fn assert_finds(trace: &Trace, sought: &Sought, expected: &[Spot]) {
    let mut browser = Outline::new(trace).browser;
    for (index, &spot) in expected.iter().enumerate() {
        let position = browser.locate(spot).unwrap().unwrap();
        let start = sought.start(trace, &browser.row(position).unwrap());
        let [earlier, later] = [Direction::Backward, Direction::Forward]
            .map(|way| browse::find(trace, sought, start, way, || false).unwrap());
        assert_eq!((earlier, later), (expected[..index].last().copied(), expected.get(index + 1).copied()));
    }
}

proptest! {
    #![proptest_config(repeatable(40))]

    #[test]
    fn rows_and_folds_are_those_of_a_plain_walk(steps in vec(step(), 100..900), records in 1..60usize, has_index: bool) {
        let mut bytes = write(&steps, Spacing { records, size_ratio: 0 });
        bytes.truncate(bytes.len() - usize::from(!has_index));
        check_rows_and_folding(&open(bytes, 1));
    }

    #[test]
    fn searches_and_lists_agree_with_a_plain_walk(steps in vec(step(), 200..400), records in 1..60usize) {
        let trace = open(write(&steps, Spacing { records, size_ratio: 0 }), 3);
        let by_task = rows_of(&trace);
        let mut calls = Vec::from_iter(by_task.values().flatten().filter_map(|row| Some((row.spot, row.call?))));

        calls.sort_by_key(|(spot, _)| spot.start);
        let of_g = Vec::from_iter(calls.iter().filter(|(_, call)| call.0 == 1).copied());
        assert_finds(&trace, &Sought::Functions(vec![false, true, false, false]), &Vec::from_iter(of_g.iter().map(|call| call.0)));
        let longest = of_g.iter().map(|(_, call)| call.1).max().unwrap();
        prop_assert_eq!(browse::slowest(&trace, "g").unwrap(), of_g.iter().find(|(_, call)| call.1 == longest).unwrap().0);

        calls.sort_by_key(|(_, call)| call.2);
        let failed = calls.iter().filter(|(_, call)| call.3 == Some(u64::MAX));
        assert_finds(&trace, &Sought::Error, &Vec::from_iter(failed.map(|call| call.0)));

        let mut tasks = Vec::from_iter(browse::task_rows(&trace).unwrap().iter().map(|task| (task.first, task.calls)));
        tasks.sort_by_key(|(first, _)| first.task);
        let count = |rows: &[Expected]| rows.iter().filter(|row| row.call.is_some()).count() as u64;
        prop_assert_eq!(tasks, Vec::from_iter(by_task.values().map(|rows| (rows[0].spot, count(rows)))));

        let mut paths = Vec::from_iter(browse::caller_paths(&trace, "g").unwrap().iter().map(|path| (path.callers.len() + 1, path.calls, path.total)));
        let rows = report::caller_rows(&trace, &Selection::default(), &Pattern::new("g")).unwrap();
        let mut expected = Vec::from_iter(rows.iter().map(|row| (row.path.len(), row.calls, row.total)));
        paths.sort();
        expected.sort();
        prop_assert_eq!(paths, expected);
    }
}

#[test]
fn spans_of_many_pages_have_every_row() {
    for records in [12_000, usize::MAX] {
        check_rows_and_folding(&open(write(&long_run(15_000, 7), Spacing { records, size_ratio: 0 }), 1));
    }
}

#[test]
fn first_rows_and_a_step_over_a_fold_read_little_of_a_large_trace() {
    let trace = open(write(&long_run(400_000, 7), Spacing { records: 2000, size_ratio: 0 }), 1);
    let mut outline = Outline::new(&trace);
    outline.fold_all(true);
    let blocked = outline.browser.locate(browse::first_spot(&trace).unwrap().unwrap()).unwrap().unwrap();
    let busy = outline.browser.locate(Spot { task: TaskId(2), start: Nanos(0), depth: 0 }).unwrap().unwrap();
    for position in [blocked, busy] {
        assert!(outline.browser.row(position).unwrap().end() > Some(Nanos(100_000_000)));
        assert_eq!(outline.step(position, Direction::Forward).unwrap(), None);
    }
    assert!(trace.progress().bytes() < trace.bytes() / 10, "{} of {}", trace.progress().bytes(), trace.bytes());
}
