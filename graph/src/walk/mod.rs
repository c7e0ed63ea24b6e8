//! Streams a trace's calls to a [`Visitor`], holding only the open calls in memory.
//!
//! The work is divided among parts that each own their state:
//!
//! - `nesting` keeps each task's open calls.
//! - `timing` corrects each task's times, and divides a call's time among its callees, sleep and interrupts.
//! - `filter` decides what the selection shows, with what `lookahead` has found in earlier passes.
//! - `trail` gathers what shows the way that a call took to its return.
//! - `walker` decodes the records, consults those parts, and calls the visitor.

mod filter;
mod frame_stack;
mod live;
mod lookahead;
mod nesting;
mod timing;
mod trail;
mod visitor;
mod walker;

pub use self::live::Live;
use self::lookahead::Lookahead;
pub use self::trail::{Outcome, Trail};
pub use self::visitor::{Branch, Call, Close, Moment, Note, Visitor};
use self::walker::{Stop, Walker};
use crate::trace::RecordsChunk;
use crate::{Error, Nanos, Selection, Trace};

/// Passes the calls of `trace` that `selection` keeps to `visitor`.
///
/// This finds the first call that took over a millisecond, and reads no further:
///
/// ```no_run
/// use guestgraph_graph::{Call, Close, Nanos, Selection, SymbolId, Trace, Visitor, walk};
///
/// struct FirstSlowCall(Option<SymbolId>);
///
/// impl Visitor for FirstSlowCall {
///     fn leave(&mut self, call: &Call, close: &Close) -> std::io::Result<()> {
///         if close.duration > Nanos(1_000_000) {
///             self.0 = Some(call.function);
///         }
///         Ok(())
///     }
///
///     fn is_done(&self) -> bool {
///         self.0.is_some()
///     }
/// }
///
/// let trace = Trace::open("guestgraph.trace".as_ref())?;
/// let mut first = FirstSlowCall(None);
/// walk(&trace, &Selection::default(), &mut first)?;
/// # Ok::<(), guestgraph_graph::Error>(())
/// ```
pub fn walk(trace: &Trace, selection: &Selection, visitor: &mut impl Visitor) -> Result<(), Error> {
    walk_with_lookahead(trace, selection, Lookahead::of(trace, selection)?, visitor)
}

/// Makes one pass over `trace`, in which the parts of `selection` that need other passes have no effect on calls.
pub(crate) fn walk_once(trace: &Trace, selection: &Selection, visitor: &mut impl Visitor) -> Result<(), Error> {
    walk_with_lookahead(trace, selection, Lookahead::default(), visitor)
}

/// Makes one pass over `trace`.
fn walk_with_lookahead(
    trace: &Trace,
    selection: &Selection,
    lookahead: Lookahead,
    visitor: &mut impl Visitor,
) -> Result<(), Error> {
    selection.check(trace)?;
    let mut walker = Walker::new(selection, lookahead);
    walker.update_symbols(trace.symbols(), visitor);

    let mut chunk_offset = 0;
    let walked = trace.read_records(|chunks| {
        for RecordsChunk { offset, body } in chunks {
            chunk_offset = offset;
            match body {
                Some(body) => walker.walk_body(&body, visitor)?,
                None => walker.skip_damage(offset, visitor)?,
            }
        }
        Ok(())
    })?;
    let end = Nanos(trace.summary().map_or(0, |summary| summary.end_ns));
    match walked.and_then(|()| walker.finish(end, visitor)) {
        Ok(()) | Err(Stop::VisitorDone) => Ok(visitor.flush()?),
        Err(Stop::VisitorFailed(error)) => Err(error.into()),
        Err(Stop::ImpossibleRecord) => Err(trace.impossible_record(chunk_offset)),
    }
}
