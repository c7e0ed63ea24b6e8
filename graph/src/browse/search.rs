//! Looks through all tasks for a call to go to.

use std::io;

use super::{Direction, Entry, Row, Spot};
use crate::pattern::Pattern;
use crate::trace::Order;
use crate::walk::{PlainCalls, SpanVisitor, span_count, spans_between, walk_spans};
use crate::why::find_call;
use crate::{Call, Close, Error, Nanos, Note, Selection, SymbolId, TaskId, Trace, Visitor};

/// A search reads at most this many spans before it asks whether to go on.
const MAX_SPANS_AT_ONCE: usize = 32;

/// What a search looks for.
#[derive(Clone, Debug)]
pub enum Sought {
    /// A call of one of the functions that are marked here, by their ids. These come in the order of their entries.
    Functions(Vec<bool>),
    /// A call that failed. These come in the order of their returns, so that an error is followed up from where it started.
    Error,
}

/// A call's place in the order of a search.
type Key = (Nanos, TaskId, usize);

fn entry_key(spot: Spot) -> Key {
    (spot.start, spot.task, spot.depth)
}

/// The calls in a chain of tail calls return at the same time, the innermost first.
fn return_key(spot: Spot, end: Nanos) -> Key {
    (end, spot.task, usize::MAX - spot.depth)
}

fn has_failed(trace: &Trace, call: &Call, close: &Close) -> bool {
    close.result.is_some_and(|word| trace.symbols()[call.function].error(word).is_some())
}

/// Where a search starts from.
#[derive(Clone, Copy)]
pub struct Start(Key);

impl Sought {
    /// Returns the start for a search that goes on from `row`.
    pub fn start(&self, trace: &Trace, row: &Row) -> Start {
        Start(match (self, &row.entry) {
            (Self::Error, Entry::Call { call, close: Some(close), .. }) if has_failed(trace, call, close) => {
                return_key(row.spot, close.real_end)
            }
            _ => entry_key(row.spot),
        })
    }
}

struct Searcher<'a> {
    trace: &'a Trace,
    sought: &'a Sought,
    from: Key,
    direction: Direction,
    best: Option<(Key, Spot)>,
}

impl Searcher<'_> {
    fn offer(&mut self, key: Key, spot: Spot) {
        let is_before =
            |one: Key, other: Key| if self.direction == Direction::Forward { one < other } else { one > other };
        if is_before(self.from, key) && self.best.is_none_or(|(best, _)| is_before(key, best)) {
            self.best = Some((key, spot));
        }
    }
}

impl Visitor for Searcher<'_> {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        if self.needs_whole_call(call.function) {
            self.offer(entry_key(Spot::of(call)), Spot::of(call));
        }
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        if matches!(self.sought, Sought::Error) && has_failed(self.trace, call, close) {
            self.offer(return_key(Spot::of(call), close.real_end), Spot::of(call));
        }
        Ok(())
    }
}

impl PlainCalls for Searcher<'_> {
    const ORDER: Order = Order::ByTask;

    #[inline(always)]
    fn needs_whole_call(&self, function: SymbolId) -> bool {
        matches!(self.sought, Sought::Functions(is_wanted) if is_wanted[function.0 as usize])
    }
}

impl SpanVisitor for Searcher<'_> {}

/// Returns the nearest call in this direction, in any task but the relay. It gives up once `is_cancelled` says so.
pub fn find(
    trace: &Trace,
    sought: &Sought,
    Start(from): Start,
    direction: Direction,
    is_cancelled: impl Fn() -> bool,
) -> Result<Option<Spot>, Error> {
    let mut searcher = Searcher { trace, sought, from, direction, best: None };
    let mut rest = match direction {
        Direction::Forward => spans_between(trace, from.0, from.0).start..span_count(trace),
        Direction::Backward => 0..spans_between(trace, from.0, from.0).end,
    };
    let mut at_once = 1;
    trace.progress().begin_pass();
    while !rest.is_empty() {
        if is_cancelled() {
            return Ok(None);
        }
        let count = at_once.min(rest.len());
        let spans;
        (spans, rest) = match direction {
            Direction::Forward => (rest.start..rest.start + count, rest.start + count..rest.end),
            Direction::Backward => (rest.end - count..rest.end, rest.start..rest.end - count),
        };
        walk_spans(trace, &Selection::default(), spans, &mut searcher)?;
        at_once = (2 * at_once).min(MAX_SPANS_AT_ONCE);

        // Spans can overlap in time, so a further one may still have a nearer call.
        if let Some(((time, ..), _)) = searcher.best {
            let between = spans_between(trace, time.min(from.0), time.max(from.0));
            rest = rest.start.max(between.start)..rest.end.min(between.end);
        }
    }
    Ok(searcher.best.map(|(_, spot)| spot))
}

/// Returns the slowest call of the function that has this [`label`](crate::Symbols::label).
pub fn slowest(trace: &Trace, label: &str) -> Result<Spot, Error> {
    Ok(Spot::of(&find_call(trace, &Selection::default(), &[Pattern::new(label)], None)?.call))
}

#[derive(Default)]
struct FirstRow(Option<Spot>);

impl Visitor for FirstRow {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.0 = Some(Spot::of(call));
        Ok(())
    }

    fn note(&mut self, start: Nanos, note: Note<'_>) -> io::Result<()> {
        if let Note::Event(moment, _) = note {
            self.0 = Some(Spot { task: moment.task, start, depth: 0 });
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.0.is_some()
    }
}

impl PlainCalls for FirstRow {
    const ORDER: Order = Order::ByTime;
}

impl SpanVisitor for FirstRow {}

/// Returns where a reader would want to begin: at the trigger that has ended the trace, or else at its first call or event. That is
/// the relay's only if no other task has any.
pub fn first_spot(trace: &Trace) -> Result<Option<Spot>, Error> {
    if let Some(hit) = trace.summary().and_then(|summary| summary.trigger.as_ref()) {
        return Ok(Some(Spot { task: TaskId(hit.task), start: Nanos(hit.start_ns), depth: hit.depth }));
    }
    let mut first = FirstRow::default();
    for selection in [Selection::default(), Selection::everything()] {
        if first.0.is_none() {
            walk_spans(trace, &selection, 0..span_count(trace), &mut first)?;
        }
    }
    Ok(first.0)
}
