//! One pass over a file, which reads the spans that it needs and takes the rest from checkpoints.

use std::ops::Range;

use super::Visitor;
use super::lookahead::Lookahead;
use super::walker::{Stop, Walker};
use crate::trace::index::{self, EndedCall, Span};
use crate::trace::{Contents, RecordsChunk, Segment};
use crate::{Error, Nanos, Selection, TaskId, Trace};

/// The end of a range of spans that goes on to the end of the file.
pub const TO_THE_END: usize = usize::MAX;

/// A checkpoint that has been read.
pub struct Place {
    /// The number of spans before it.
    spans: usize,
    span: Span,
    tasks: index::Tasks,
}

impl Place {
    /// Returns `None` if there are no spans before it, or if it is damaged.
    pub fn after(trace: &Trace, spans: usize) -> Option<Self> {
        let span = *trace.index().spans.get(spans.checked_sub(1)?)?;
        Some(Self { spans, span, tasks: trace.tasks_after(spans)? })
    }

    /// Leaves out all tasks but this one, if there is one.
    pub fn only(mut self, task: Option<TaskId>) -> Self {
        self.tasks.retain(|&id, _| task.is_none_or(|task| id == task));
        self
    }
}

/// A stretch of spans in which nothing begins that is wanted.
struct Jump {
    /// The number of spans before it.
    from: usize,
    /// The calls from before it that end in it.
    ended: Vec<EndedCall>,
    to: Place,
}

/// The parts of a trace that a pass reads. By default that is all of it. Where a checkpoint is damaged, a route does without it.
#[derive(Default)]
pub struct Route {
    start: Option<Place>,
    jump: Option<Jump>,
}

impl Route {
    /// Returns the shortest route that has everything in the selection's range, with the ends of its calls.
    pub fn through_range(trace: &Trace, selection: &Selection) -> Self {
        let Some(range) = &selection.range else { return Self::default() };
        let spans = &trace.index().spans;
        let first = spans.partition_point(|span| span.latest_time < range.start.0);
        let from =
            spans.iter().rposition(|span| span.earliest_time < range.end.0).map_or(0, |last| last + 1).max(first);

        let jump = || {
            let mut ended = Vec::new();
            for number in (from..spans.len()).filter(|&number| (spans[number].oldest_ended as usize) < from) {
                ended.extend(trace.checkpoint(number)?.ended.into_iter().filter(|call| (call.span as usize) < from));
            }
            Some(Jump { from, ended, to: Place::after(trace, spans.len())? })
        };
        Self { start: Place::after(trace, first), jump: (from < spans.len()).then(jump).flatten() }
    }

    /// Returns the shortest route that has at least this many of the last calls, and all that comes between them and the one before.
    pub fn through_last_calls(trace: &Trace, count: u64) -> Self {
        let spans = &trace.index().spans;
        let skippable = spans.last().and_then(|last| last.calls.checked_sub(count));
        let first = spans.partition_point(|span| skippable.is_some_and(|calls| span.calls < calls || count == 0));
        Self { start: Place::after(trace, first), jump: None }
    }

    pub fn starts_at_beginning(&self) -> bool {
        self.start.is_none()
    }

    pub fn skipped_calls(&self) -> u64 {
        self.start.as_ref().map_or(0, |place| place.span.calls)
    }
}

/// Why a pass has ended early.
pub enum Halt {
    VisitorDone,
    Failed(Error),
}

/// One of the walker's methods for a segment.
pub type WalkSegment<V> = fn(&mut Walker, &Segment, &mut V) -> Result<(), Stop>;

pub struct Pass<'a, V> {
    pub walk_segment: WalkSegment<V>,
    trace: &'a Trace,
    walker: Walker,
    visitor: &'a mut V,
}

impl<'a, V: Visitor> Pass<'a, V> {
    pub fn new(trace: &'a Trace, selection: &Selection, lookahead: Lookahead, visitor: &'a mut V) -> Self {
        let mut walker = Walker::new(selection, lookahead);
        walker.update_symbols(trace.symbols(), visitor);
        Self { walk_segment: |walker, segment, visitor| walker.walk_segment(segment, visitor), trace, walker, visitor }
    }

    /// Lets the walker take a step with what the chunk at `offset` holds.
    fn step(&mut self, offset: u64, step: impl FnOnce(&mut Walker, &mut V) -> Result<(), Stop>) -> Result<(), Halt> {
        step(&mut self.walker, self.visitor).map_err(|stop| match stop {
            Stop::VisitorDone => Halt::VisitorDone,
            Stop::VisitorFailed(error) => Halt::Failed(error.into()),
            Stop::ImpossibleRecord => Halt::Failed(self.trace.impossible_record(offset)),
        })
    }

    pub fn visitor(&mut self) -> &mut V {
        self.visitor
    }

    /// Lets a task return from calls that the walker has not been told of.
    pub fn allow_missing_entries(&mut self) {
        self.walker.has_missed_records = true;
    }

    /// Ends calls as the checkpoint at `offset` says.
    pub fn end_calls(&mut self, offset: u64, ended: &[EndedCall]) -> Result<(), Halt> {
        self.step(offset, |walker, visitor| ended.iter().try_for_each(|call| walker.end_call(call, visitor)))
    }

    pub fn resume(&mut self, place: &Place) -> Result<(), Halt> {
        self.step(place.span.offset, |walker, visitor| walker.resume(&place.span, &place.tasks, visitor))
    }

    pub fn take_chunks(&mut self, chunks: &mut dyn Iterator<Item = Result<RecordsChunk, Error>>) -> Result<(), Halt> {
        let walk = self.walk_segment;
        for chunk in chunks {
            let RecordsChunk { offset, contents } = chunk.map_err(Halt::Failed)?;
            self.step(offset, |walker, visitor| match contents {
                Contents::Records(segment) => walk(walker, &segment, visitor),
                Contents::Malformed => Err(Stop::ImpossibleRecord),
                Contents::Damage => walker.skip_damage(offset, visitor),
            })?;
        }
        Ok(())
    }

    fn take_spans(&mut self, spans: Range<usize>) -> Result<(), Halt> {
        self.trace.read_ahead(spans, |chunks| self.take_chunks(chunks))
    }

    /// Returns whether damage has closed the open calls, so that checkpoints no longer agree with the walker.
    pub fn has_met_damage(&self) -> bool {
        self.walker.has_missed_records
    }

    /// Ends the calls that are open at the end of the trace.
    pub fn finish(&mut self) -> Result<(), Halt> {
        let end = Nanos(self.trace.summary().map_or(0, |summary| summary.end_ns));
        self.step(self.trace.bytes(), |walker, visitor| walker.finish(end, visitor))
    }

    fn follow(&mut self, route: &Route) -> Result<(), Halt> {
        let mut next = 0;
        if let Some(start) = &route.start {
            self.resume(start)?;
            next = start.spans;
        }
        if let Some(Jump { from, ended, to }) = &route.jump {
            self.take_spans(next..*from)?;
            next = *from;
            if !self.has_met_damage() {
                self.end_calls(to.span.offset, ended)?;
                self.resume(to)?;
                next = to.spans;
            }
        }
        self.take_spans(next..TO_THE_END)?;
        self.finish()
    }

    /// Makes the whole pass.
    pub fn run(mut self, route: &Route) -> Result<(), Error> {
        self.trace.progress().begin_pass();
        match self.follow(route) {
            Ok(()) | Err(Halt::VisitorDone) => Ok(self.visitor.flush()?),
            Err(Halt::Failed(error)) => Err(error),
        }
    }
}

/// Makes one pass over `trace`.
pub fn walk_along(
    trace: &Trace,
    route: &Route,
    selection: &Selection,
    lookahead: Lookahead,
    visitor: &mut impl Visitor,
) -> Result<(), Error> {
    Pass::new(trace, selection, lookahead, visitor).run(route)
}

/// Passes the calls that are open at the last checkpoint to `visitor`, and all later ones.
pub fn walk_from_last_checkpoint(
    trace: &Trace,
    selection: &Selection,
    visitor: &mut impl Visitor,
) -> Result<(), Error> {
    walk_along(trace, &Route::through_last_calls(trace, 0), selection, Lookahead::default(), visitor)
}

/// Passes to `visitor` all that is in the spans which have a line of the log or a warning, and in the tail. Before it enters the calls
/// that are open at the start of such a stretch, it is given to `on_jump`. Returns `false` if a checkpoint is damaged.
pub fn walk_spans_with_log<V: Visitor>(
    trace: &Trace,
    visitor: &mut V,
    on_jump: impl Fn(&mut V),
) -> Result<bool, Error> {
    let has_log = Vec::from_iter(trace.index().spans.iter().map(|span| span.has_log).chain([true]));
    let mut end = 0;
    trace.progress().begin_pass();
    for stretch in has_log.chunk_by(bool::eq) {
        let spans = end..end + stretch.len();
        end = spans.end;
        if !stretch[0] {
            continue;
        }
        let start = Place::after(trace, spans.start);
        if start.is_none() && spans.start > 0 {
            return Ok(false);
        }
        on_jump(visitor);
        let mut pass = Pass::new(trace, &Selection::everything(), Lookahead::default(), visitor);
        if let Err(Halt::Failed(error)) =
            start.map_or(Ok(()), |start| pass.resume(&start)).and_then(|()| pass.take_spans(spans))
        {
            return Err(error);
        }
    }
    Ok(true)
}
