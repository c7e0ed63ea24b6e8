//! Reads a trace a page at a time and in any order, for a viewer.
//!
//! A task's calls and events are its *rows*, in the order of their entries. A [`Browser`] finds them through the index and keeps only a
//! few pages of them. An [`Outline`] adds folding. The functions here that look through the whole trace return [`Spot`]s to go to.

mod callers;
mod outline;
mod page;
mod search;
mod tasks;

use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::FxHashMap;

pub use self::callers::{CallerPath, caller_paths};
pub use self::outline::{Folding, Outline};
pub use self::page::{Entry, Row};
use self::page::{PAGE_ROWS, Page};
pub use self::search::{Sought, Start, find, first_spot, slowest};
pub use self::tasks::{TaskRow, task_rows};
use crate::trace::index::{TaskState, decode};
use crate::walk::{span_count, spans_between};
use crate::{Call, Close, Error, Nanos, TaskId, Trace};

/// A page takes about a megabyte.
const MAX_PAGES: usize = 24;

/// Names a call, or another row, by what any walk knows of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spot {
    /// The task.
    pub task: TaskId,
    /// The real time of the entry.
    pub start: Nanos,
    /// The number of calls around it.
    pub depth: usize,
}

impl Spot {
    fn of(call: &Call) -> Self {
        Self { task: call.task, start: call.real_start, depth: call.depth }
    }
}

/// Where a row is in the trace. The positions of one task are in the order of its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    task: TaskId,
    span: usize,
    /// The row's number among those that the task has in the span.
    index: usize,
}

/// Which way to go in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To later rows.
    Forward,
    /// To earlier rows.
    Backward,
}

/// What the checkpoint at a span's end says about a task.
#[derive(Clone, Copy, PartialEq)]
enum Presence {
    MayHaveRows,
    HasNoRows,
    /// The task does not exist at the checkpoint, but may have exited in the span.
    DoesNotExist,
}

/// Gives the rows of a trace.
pub struct Browser<'t> {
    trace: &'t Trace,
    /// Each with the position of its first row. The one that was used last comes first.
    pages: VecDeque<(Position, Page)>,
    /// What has been found out about one task, by span.
    presences: (TaskId, FxHashMap<usize, Presence>),
}

impl<'t> Browser<'t> {
    /// Makes a browser, which reads nothing yet.
    pub fn new(trace: &'t Trace) -> Self {
        Self { trace, pages: VecDeque::new(), presences: Default::default() }
    }

    /// Returns the part of a call's time off the CPU in which it was runnable, if the trace has wake-ups.
    pub fn runnable(&self, call: &Call, close: &Close) -> Option<Nanos> {
        // The delays are read when they are first needed, which most calls can put off.
        if close.asleep == Nanos(0) {
            return self.trace.header().wakeups.then_some(Nanos(0));
        }
        Some(self.trace.delays()?.runnable(call, close))
    }

    fn page(&mut self, position: Position) -> Result<&Page, Error> {
        let first = Position { index: position.index / PAGE_ROWS * PAGE_ROWS, ..position };
        let cached =
            self.pages.iter().position(|(known, _)| *known == first).and_then(|place| self.pages.remove(place));
        let page = cached.map_or_else(|| Page::read(self.trace, first), |(_, page)| Ok(page))?;
        self.pages.truncate(MAX_PAGES - 1);
        self.pages.push_front((first, page));
        Ok(&self.pages[0].1)
    }

    fn try_row(&mut self, position: Position) -> Result<Option<Rc<Row>>, Error> {
        Ok(self.page(position)?.rows.get(position.index % PAGE_ROWS).cloned())
    }

    /// Returns the row at a position that this browser has given.
    pub fn row(&mut self, position: Position) -> Result<Rc<Row>, Error> {
        // Only a file that changes, or whose index contradicts its records, can lose a row.
        self.try_row(position)?.ok_or_else(|| self.trace.impossible_record(self.trace.bytes()))
    }

    fn presence(&mut self, task: TaskId, span: usize) -> Presence {
        if self.presences.0 != task {
            self.presences = (task, FxHashMap::default());
        }
        *self.presences.1.entry(span).or_insert_with(|| {
            let Some(checkpoint) = self.trace.checkpoint(span) else { return Presence::MayHaveRows };
            let was_idle =
                |state| decode(state).is_some_and(|state: TaskState| state.time < checkpoint.span.earliest_time);
            match checkpoint.tasks.iter().find(|(id, _)| *id == task.0) {
                Some((_, state)) if state.is_empty() => Presence::DoesNotExist,
                Some((_, state)) if was_idle(state) => Presence::HasNoRows,
                Some(_) => Presence::MayHaveRows,
                None if checkpoint.span.is_complete => Presence::DoesNotExist,
                None => Presence::HasNoRows,
            }
        })
    }

    /// Returns the next span beyond `span` that may have rows of a task, which must exist at the side of it that is left.
    fn span_beyond(&mut self, task: TaskId, span: usize, direction: Direction) -> Option<usize> {
        let count = span_count(self.trace);
        match direction {
            Direction::Forward if self.presence(task, span) == Presence::DoesNotExist => None,
            Direction::Forward => (span + 1..count).find(|&later| self.presence(task, later) != Presence::HasNoRows),
            Direction::Backward => {
                let found = (0..span).rev().find(|&earlier| self.presence(task, earlier) != Presence::HasNoRows)?;
                (self.presence(task, found) == Presence::MayHaveRows).then_some(found)
            }
        }
    }

    /// Returns the position of the row at which a task enters a span in this direction, if it has any there.
    fn edge(&mut self, task: TaskId, span: usize, direction: Direction) -> Result<Option<Position>, Error> {
        let first = Position { task, span, index: 0 };
        Ok(match direction {
            Direction::Forward => self.try_row(first)?.map(|_| first),
            Direction::Backward => {
                let (_, rows) = page::count_rows(self.trace, task, span, (Nanos(0), 0))?;
                rows.checked_sub(1).map(|index| Position { index, ..first })
            }
        })
    }

    /// Returns the position of the same task's next row in this direction.
    pub fn step(&mut self, from: Position, direction: Direction) -> Result<Option<Position>, Error> {
        let Position { task, mut span, index } = from;
        match direction {
            Direction::Forward => {
                let page = self.page(from)?;
                if index % PAGE_ROWS + 1 < page.rows.len() || page.has_more {
                    return Ok(Some(Position { index: index + 1, ..from }));
                }
            }
            Direction::Backward if index > 0 => return Ok(Some(Position { index: index - 1, ..from })),
            Direction::Backward => {}
        }
        while let Some(beyond) = self.span_beyond(task, span, direction) {
            span = beyond;
            if let Some(found) = self.edge(task, span, direction)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Returns the position of the same task's furthest row in this direction.
    pub fn end(&mut self, from: Position, direction: Direction) -> Result<Position, Error> {
        let spans = Vec::from_iter(std::iter::successors(Some(from.span), |&span| {
            self.span_beyond(from.task, span, direction)
        }));
        let inwards = if direction == Direction::Forward { Direction::Backward } else { Direction::Forward };
        for span in spans.into_iter().rev() {
            if let Some(found) = self.edge(from.task, span, inwards)? {
                return Ok(found);
            }
        }
        Ok(from)
    }

    /// Returns the position of the row at `spot`, or else of the first that the task has after it.
    pub fn locate(&mut self, Spot { task, start, depth }: Spot) -> Result<Option<Position>, Error> {
        let likely = spans_between(self.trace, start, start);
        for span in likely.start..span_count(self.trace) {
            let presence = self.presence(task, span);
            if presence == Presence::HasNoRows {
                continue;
            }
            let (index, rows) = page::count_rows(self.trace, task, span, (start, depth))?;
            if index < rows {
                return Ok(Some(Position { task, span, index }));
            }
            if presence == Presence::DoesNotExist && span + 1 >= likely.end {
                break;
            }
        }
        Ok(None)
    }

    /// Returns the position of the innermost call that a task is in at the real `time`, or else of its nearest row.
    pub fn locate_time(&mut self, task: TaskId, time: Nanos) -> Result<Option<Position>, Error> {
        let before = match self.locate(Spot { task, start: time, depth: usize::MAX })? {
            Some(after) => self.step(after, Direction::Backward)?.or(Some(after)),
            None => self.last_row_until(task, time)?,
        };
        let Some(latest) = before else { return Ok(None) };
        let mut position = latest;
        loop {
            let row = self.row(position)?;
            if row.end().is_none_or(|end| end >= time) {
                return Ok(Some(position));
            }
            match self.parent(position)? {
                Some(parent) => position = parent,
                None => return Ok(Some(latest)),
            }
        }
    }

    /// Returns the position of the last row of a task that has none after `time`.
    fn last_row_until(&mut self, task: TaskId, time: Nanos) -> Result<Option<Position>, Error> {
        for span in (0..spans_between(self.trace, time, time).end).rev() {
            if self.presence(task, span) != Presence::HasNoRows
                && let Some(found) = self.edge(task, span, Direction::Backward)?
            {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Returns the position of the innermost call around a row.
    pub fn parent(&mut self, position: Position) -> Result<Option<Position>, Error> {
        let Some(parent) = self.row(position)?.ancestors().next() else { return Ok(None) };
        let offset = position.index % PAGE_ROWS;
        match self.page(position)?.rows[..offset].iter().rposition(|row| row.spot.depth == parent.depth) {
            Some(found) => Ok(Some(Position { index: position.index - offset + found, ..position })),
            None => self.locate(parent),
        }
    }
}
