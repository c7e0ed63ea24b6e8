//! Streams a trace's calls to a [`Visitor`], holding only the open calls in memory.
//!
//! The work is divided among parts that each own their state:
//!
//! - `nesting` keeps each task's open calls.
//! - `timing` corrects each task's times, and divides a call's time among its callees, sleep and interrupts.
//! - `filter` decides what the selection shows, with what `lookahead` has found in earlier passes.
//! - `trail` gathers what shows the way that a call took to its return.
//! - `walker` decodes the records, consults those parts, and calls the visitor.
//! - `shortcut` takes most calls to a view that needs only their times.
//! - `resume` gives a walker the state that a checkpoint holds.
//! - `pass` takes a walker through the parts of a file that it needs, and `parallel` divides those among threads.
//! - `spans` takes it through the parts that a view names.

mod filter;
mod frame_stack;
mod live;
mod lookahead;
mod nesting;
mod parallel;
mod pass;
mod resume;
mod shortcut;
mod spans;
mod timing;
mod trail;
mod visitor;
mod walker;

pub use self::live::Live;
pub(crate) use self::live::Stepper;
use self::lookahead::Lookahead;
pub(crate) use self::parallel::{Analysis, analyse};
use self::pass::{Pass, Route, walk_along};
pub(crate) use self::pass::{walk_from_last_checkpoint, walk_spans_with_log};
pub(crate) use self::shortcut::{PlainCalls, Run};
pub(crate) use self::spans::{Phase, SpanVisitor, span_count, spans_between, walk_spans};
pub use self::trail::{Outcome, Trail};
pub use self::visitor::{Branch, Call, Close, Moment, Note, Visitor};
use self::walker::Walker;
use crate::{Error, Selection, Trace};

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
    let (route, lookahead) = look_ahead(trace, selection, visitor)?;
    walk_along(trace, &route, selection, lookahead, visitor)
}

/// Does the same more quickly, for a visitor that can take plain calls.
pub(crate) fn walk_plain(trace: &Trace, selection: &Selection, visitor: &mut impl PlainCalls) -> Result<(), Error> {
    let (route, lookahead) = look_ahead(trace, selection, visitor)?;
    let mut pass = Pass::new(trace, selection, lookahead, visitor);
    pass.walk_segment = Walker::walk_plain_segment;
    pass.run(&route)
}

fn look_ahead(trace: &Trace, selection: &Selection, visitor: &impl Visitor) -> Result<(Route, Lookahead), Error> {
    selection.check(trace)?;
    // Where an error has started depends on all that its callers have called before.
    Lookahead::of(trace, selection, allows_skipping(visitor) && !selection.errors_only)
}

/// Makes one pass over `trace`, in which the parts of `selection` that need other passes have no effect on calls.
pub(crate) fn walk_once(trace: &Trace, selection: &Selection, visitor: &mut impl Visitor) -> Result<(), Error> {
    selection.check(trace)?;
    let route = if allows_skipping(visitor) { Route::through_range(trace, selection) } else { Route::default() };
    walk_along(trace, &route, selection, Lookahead::default(), visitor)
}

fn allows_skipping(visitor: &impl Visitor) -> bool {
    visitor.allows_skipping() && !visitor.wants_return_sites()
}
