//! A walk over some of a trace's spans, for a view that finds its own way through the index.

use std::ops::Range;

use super::lookahead::Lookahead;
use super::pass::{Halt, Pass, Place, TO_THE_END};
use super::walker::Walker;
use super::{PlainCalls, Visitor};
use crate::{Error, Nanos, Selection, TaskId, Trace};

/// How far such a walk has got.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Phase {
    /// The calls that are open at the start of the spans are being entered.
    #[default]
    Before,
    Inside,
    /// The calls that are open at their end are being left.
    After,
}

/// A visitor for [`walk_spans`].
pub trait SpanVisitor: PlainCalls {
    /// Returns the one task that matters, if there is one. The calls of others then need not nest as they did, and the walk goes on until
    /// the visitor is done or that task's calls have all ended.
    fn only_task(&self) -> Option<TaskId> {
        None
    }

    fn begin_phase(&mut self, _phase: Phase) {}
}

/// Returns the number of spans, of which the trace's tail is the last.
pub fn span_count(trace: &Trace) -> usize {
    trace.index().spans.len() + 1
}

/// Returns the fewest spans that have all records from `from` up to and including `to`.
pub fn spans_between(trace: &Trace, from: Nanos, to: Nanos) -> Range<usize> {
    let spans = &trace.index().spans;
    let first = spans.partition_point(|span| span.latest_time < from.0);
    // Nothing is known of the tail's times, unless the totals show that it is empty.
    if trace.index().totals.is_none() || spans.last().is_none_or(|last| last.latest_time <= to.0) {
        return first..span_count(trace);
    }
    first..spans.iter().rposition(|span| span.earliest_time <= to.0).map_or(0, |last| last + 1).max(first)
}

/// Passes what is in `spans` to `visitor`. Calls that are open at their end are left only if they reach the trace's end, or if they
/// are those of [`SpanVisitor::only_task`].
pub fn walk_spans<V: SpanVisitor>(
    trace: &Trace,
    selection: &Selection,
    spans: Range<usize>,
    visitor: &mut V,
) -> Result<(), Error> {
    let mut pass = Pass::new(trace, selection, Lookahead::default(), visitor);
    pass.walk_segment = Walker::walk_plain_segment;
    match follow(trace, &mut pass, spans) {
        Ok(()) | Err(Halt::VisitorDone) => Ok(()),
        Err(Halt::Failed(error)) => Err(error),
    }
}

fn follow<V: SpanVisitor>(trace: &Trace, pass: &mut Pass<'_, V>, spans: Range<usize>) -> Result<(), Halt> {
    let task = pass.visitor().only_task();
    if task.is_some() {
        pass.allow_missing_entries();
    }
    match Place::after(trace, spans.start) {
        Some(place) => pass.resume(&place.only(task))?,
        None => pass.take_chunks(&mut trace.records(0..spans.start))?,
    }

    let has_tail = spans.end >= span_count(trace);
    pass.visitor().begin_phase(Phase::Inside);
    pass.take_chunks(&mut trace.records(spans.start..if has_tail { TO_THE_END } else { spans.end }))?;
    pass.visitor().begin_phase(Phase::After);
    match task {
        _ if has_tail => pass.finish(),
        // If the checkpoints are damaged or disagree with the records, those ends stay unknown.
        Some(task) if !pass.visitor().is_done() => {
            _ = end_calls(trace, pass, task, spans.end);
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Takes from the checkpoints the ends of the calls that `task` has open after this many spans.
fn end_calls(trace: &Trace, pass: &mut Pass<'_, impl Visitor>, task: TaskId, from: usize) -> Option<()> {
    let spans = &trace.index().spans;
    for number in (from..spans.len()).filter(|&number| (spans[number].oldest_ended as usize) < from) {
        let mut ended = trace.checkpoint(number)?.ended;
        ended.retain(|call| call.task == task.0 && (call.span as usize) < from);
        pass.end_calls(spans[number].offset, &ended).ok()?;
    }
    pass.resume(&Place::after(trace, spans.len())?.only(Some(task))).ok()?;
    pass.take_chunks(&mut trace.records(spans.len()..TO_THE_END)).ok()?;
    pass.finish().ok()
}
