//! Reads some of the rows that one task has in one span.

use std::io;
use std::ops::Range;
use std::rc::Rc;

use super::{Position, Spot};
use crate::lines::Site;
use crate::trace::Order;
use crate::walk::{Phase, PlainCalls, Run, SpanVisitor, walk_spans};
use crate::{Call, Close, Error, Identity, Nanos, Note, Selection, TaskId, Trace, Visitor};

/// A page has at most this many rows.
pub const PAGE_ROWS: usize = 2048;

/// One call or remark of a task.
pub struct Row {
    /// Which row it is.
    pub spot: Spot,
    /// The task's pid and name at the time, where known.
    pub identity: Option<Identity>,
    /// What it says.
    pub entry: Entry,
    parent: Option<Rc<Ancestor>>,
}

/// What a [`Row`] says. Its text comes from the guest, and is not escaped.
#[expect(clippy::large_enum_variant, reason = "nearly all rows are calls")]
pub enum Entry {
    /// A call.
    Call {
        /// What is known at its entry, and the values that were read at its return.
        call: Call,
        /// This is `None` if the end is in a damaged part of the trace.
        close: Option<Close>,
        /// The line that it returned at, if that is known.
        return_site: Option<Box<Site>>,
    },
    /// A kernel event.
    Event(String),
    /// A warning of the kernel's, or a place where the trace lacks something.
    Caveat(String),
}

struct Ancestor {
    spot: Spot,
    parent: Option<Rc<Ancestor>>,
}

impl Row {
    /// Iterates over the calls around the row, innermost first.
    pub fn ancestors(&self) -> impl Iterator<Item = Spot> {
        std::iter::successors(self.parent.as_deref(), |ancestor| ancestor.parent.as_deref())
            .map(|ancestor| ancestor.spot)
    }

    /// Returns the real time at which the row ends, unless that is unknown.
    pub fn end(&self) -> Option<Nanos> {
        match &self.entry {
            Entry::Call { close, .. } => close.map(|close| close.real_end),
            _ => Some(self.spot.start),
        }
    }
}

pub struct Page {
    pub rows: Vec<Rc<Row>>,
    /// Whether the task has further rows in the span.
    pub has_more: bool,
}

/// An open call of the task.
struct Frame {
    ancestor: Rc<Ancestor>,
    /// Its index among the rows that are kept.
    row: Option<usize>,
}

struct Reader<'a> {
    trace: &'a Trace,
    task: TaskId,
    phase: Phase,
    /// The numbers of the rows to keep. If this is empty, the rows are only counted.
    wanted: Range<usize>,
    rows: Vec<Row>,
    count: usize,
    /// A time and a depth, and the number of the first row that is not before those.
    key: (Nanos, usize),
    first_from_key: Option<usize>,
    frames: Vec<Frame>,
    /// The time and the identity of the task's latest row.
    latest: (Nanos, Option<Identity>),
    has_return_sites: bool,
}

impl<'a> Reader<'a> {
    fn run(
        trace: &'a Trace,
        task: TaskId,
        span: usize,
        wanted: Range<usize>,
        key: (Nanos, usize),
    ) -> Result<Self, Error> {
        // The line of a return depends on whether there has been a gap, which a checkpoint does not say.
        let knows_gaps =
            span == 0 || trace.index().totals.as_ref().is_some_and(|totals| totals.gaps == 0 && totals.lost == 0);
        let mut reader = Self {
            trace,
            task,
            phase: Phase::Before,
            has_return_sites: trace.symbols().has_lines() && knows_gaps && !wanted.is_empty(),
            wanted,
            rows: Vec::new(),
            count: 0,
            key,
            first_from_key: None,
            frames: Vec::new(),
            latest: (Nanos(0), None),
        };
        walk_spans(trace, &Selection::everything(), span..span + 1, &mut reader)?;
        Ok(reader)
    }

    /// Returns whether all that is left to do is to find the ends of the calls that are kept.
    fn is_full(&self) -> bool {
        !self.wanted.is_empty() && self.count > self.wanted.end
    }

    /// Counts a row. Returns its index, if it is kept.
    fn add(&mut self, start: Nanos, identity: Option<Identity>, entry: impl FnOnce() -> Entry) -> Option<usize> {
        self.latest = (start, identity);
        if self.phase != Phase::Inside {
            return None;
        }
        let (number, depth) = (self.count, self.frames.len());
        self.count += 1;
        if (start, depth) >= self.key {
            self.first_from_key.get_or_insert(number);
        }
        self.wanted.contains(&number).then(|| {
            let parent = self.frames.last().map(|frame| frame.ancestor.clone());
            self.rows.push(Row { spot: Spot { task: self.task, start, depth }, identity, entry: entry(), parent });
            self.rows.len() - 1
        })
    }

    /// Adds a row for what concerns every task that is inside a call.
    fn add_caveat(&mut self, text: impl FnOnce() -> String) {
        if !self.frames.is_empty() {
            self.add(self.latest.0, self.latest.1, || Entry::Caveat(text()));
        }
    }
}

impl Page {
    pub fn read(trace: &Trace, Position { task, span, index }: Position) -> Result<Self, Error> {
        let reader = Reader::run(trace, task, span, index..index + PAGE_ROWS, (Nanos(0), 0))?;
        Ok(Self { has_more: reader.is_full(), rows: reader.rows.into_iter().map(Rc::new).collect() })
    }
}

/// Returns how many of the task's rows in a span come before the time and the depth in `key`, and how many there are in all.
pub fn count_rows(trace: &Trace, task: TaskId, span: usize, key: (Nanos, usize)) -> Result<(usize, usize), Error> {
    let reader = Reader::run(trace, task, span, 0..0, key)?;
    Ok((reader.first_from_key.unwrap_or(reader.count), reader.count))
}

impl Visitor for Reader<'_> {
    fn wants_return_sites(&self) -> bool {
        self.has_return_sites
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        if call.task == self.task {
            let entry = || Entry::Call { call: call.clone(), close: None, return_site: None };
            let row = self.add(call.real_start, call.identity, entry);
            let parent = self.frames.last().map(|frame| frame.ancestor.clone());
            self.frames.push(Frame { ancestor: Rc::new(Ancestor { spot: Spot::of(call), parent }), row });
        }
        Ok(())
    }

    fn leave(&mut self, ended: &Call, end: &Close) -> io::Result<()> {
        if ended.task != self.task {
            return Ok(());
        }
        self.latest.0 = end.real_end;
        if let Some(Frame { row: Some(row), .. }) = self.frames.pop()
            && let Entry::Call { call, close, return_site } = &mut self.rows[row].entry
        {
            call.return_values.clone_from(&ended.return_values);
            *close = Some(*end);
            let site = self.trace.symbols().return_site(ended, end).filter(|_| self.phase == Phase::Inside);
            *return_site = site.cloned().map(Box::new);
        }
        Ok(())
    }

    fn note(&mut self, time: Nanos, note: Note<'_>) -> io::Result<()> {
        match note {
            Note::Event(moment, event) if moment.task == self.task => {
                self.add(time, moment.identity, || Entry::Event(event.line()));
            }
            Note::Warning(moment, title) if moment.task == self.task => {
                self.add(time, moment.identity, || Entry::Caveat(format!("warning: {title}")));
            }
            Note::Gap(text) => self.add_caveat(|| format!("gap: {text}")),
            Note::Change(text) => self.add_caveat(|| text.into()),
            Note::Lost(cpu) => self.add_caveat(|| format!("a probe hit on vCPU {cpu} is lost")),
            _ => {}
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        (self.is_full() || self.phase == Phase::After) && self.frames.iter().all(|frame| frame.row.is_none())
    }
}

impl PlainCalls for Reader<'_> {
    // The rows for gaps are among the task's own by their times.
    const ORDER: Order = Order::ByTime;

    fn begin_run(&mut self, run: Run<'_>) -> bool {
        run.task != self.task || (self.is_full() && !self.has_return_sites)
    }
}

impl SpanVisitor for Reader<'_> {
    fn only_task(&self) -> Option<TaskId> {
        Some(self.task)
    }

    fn begin_phase(&mut self, phase: Phase) {
        self.phase = phase;
    }
}
