//! The parts of a selection that depend on what comes later in the trace. Each takes an extra pass over it.

mod call_set;
mod failures;
mod repeats;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::sync::Arc;

use self::call_set::CallSet;
use self::failures::{FailureFinder, Failures};
use self::repeats::{RepeatFinder, Repeats};
use super::{Call, Route, Visitor, walk_along};
use crate::{Error, Nanos, Selection, Trace};

/// Among the last calls of a trace, one is folded only if it ends within this many calls of the entry of the one that it repeats.
/// Otherwise any call might be a repeat of one at the trace's start, and could not be judged from a checkpoint.
const MAX_REACH_OF_LAST: u64 = 1 << 14;

/// A first guess at how many calls there are for each that is left after folding. A wrong one only costs time.
const CALLS_PER_FOLDED_CALL: u64 = 16;

/// What the extra passes have found. Calls are identified by [`Call::index`].
#[derive(Clone, Default)]
pub struct Lookahead {
    /// This is present with [`Selection::errors_only`].
    failures: Option<Arc<Failures>>,
    repeats: Arc<Repeats>,
    /// The calls that will be shown. This is present if that depends on how they end.
    shown: Option<Arc<CallSet>>,
    /// The first of the calls that [`Selection::last`] asks for. An earlier call is shown only if it lasts until then.
    pub first_shown: u64,
}

impl Lookahead {
    /// Makes the passes that `selection` needs, and returns the route that those and the final one have to take.
    pub fn of(trace: &Trace, selection: &Selection, may_skip: bool) -> Result<(Route, Self), Error> {
        // Whether an interrupt is folded depends on the calls since the one before, and those depend on the ones before them.
        let margin = if selection.fold && selection.range.is_none() { 2 * MAX_REACH_OF_LAST } else { 0 };
        let calls_per_shown = if selection.fold { CALLS_PER_FOLDED_CALL } else { 1 };
        let mut distance = (selection.last.unwrap_or(0) as u64).saturating_mul(calls_per_shown).saturating_add(margin);
        let mut route = match (&selection.range, selection.last) {
            _ if !may_skip => Route::default(),
            (None, Some(_)) => Route::through_last_calls(trace, distance),
            _ => Route::through_range(trace, selection),
        };
        loop {
            let (mut lookahead, has_enough) = Self::along(trace, &route, selection)?;
            let skipped = route.skipped_calls();
            let is_certain =
                if has_enough { lookahead.first_shown > skipped + margin } else { selection.range.is_some() };
            if selection.last.is_none() || route.starts_at_beginning() || is_certain {
                if has_enough {
                    lookahead.find_shown(trace, &route, selection)?;
                }
                return Ok((route, lookahead));
            }
            let calls_read = trace.index().spans.last().map_or(0, |last| last.calls) - skipped;
            distance = distance.max(calls_read).saturating_mul(if has_enough { 2 } else { 8 });
            route =
                Route::through_last_calls(trace, if selection.range.is_some() { u64::MAX } else { distance.max(1) });
        }
    }

    /// Makes those passes, each of which sees only what the earlier ones have kept. Also returns whether they have found as many calls
    /// as [`Selection::last`] asks for.
    fn along(trace: &Trace, route: &Route, selection: &Selection) -> Result<(Self, bool), Error> {
        let mut lookahead = Self::default();
        if selection.errors_only {
            // An error can start in a call that is too deep, too short or in some other way not shown.
            let inside_roots = Selection { roots: selection.roots.clone(), ..Selection::everything() };
            let mut finder = FailureFinder::new(trace.symbols(), selection);
            walk_along(trace, route, &inside_roots, lookahead.clone(), &mut finder)?;
            lookahead.failures = Some(finder.found.into());
        }
        if selection.min_duration > Nanos(0) {
            lookahead.find_shown(trace, route, selection)?;
        }
        if selection.fold {
            let is_limited = selection.last.is_some() && selection.range.is_none();
            let mut finder = RepeatFinder::new(if is_limited { MAX_REACH_OF_LAST } else { u64::MAX });
            walk_along(trace, route, selection, lookahead.clone(), &mut finder)?;
            lookahead.repeats = finder.finish().into();
        }
        let Some(count) = selection.last else { return Ok((lookahead, false)) };
        let mut last = LastCalls { count, indices: BinaryHeap::new() };
        walk_along(trace, route, selection, lookahead.clone(), &mut last)?;
        let has_enough = last.indices.len() == count;
        lookahead.first_shown = last.indices.peek().filter(|_| has_enough).map_or(0, |&Reverse(index)| index);
        Ok((lookahead, has_enough))
    }

    fn find_shown(&mut self, trace: &Trace, route: &Route, selection: &Selection) -> Result<(), Error> {
        let mut shown = CallSet::default();
        walk_along(trace, route, selection, Self { shown: None, ..self.clone() }, &mut shown)?;
        self.shown = Some(shown.into());
        Ok(())
    }

    /// Returns whether every call that [`Self::is_hidden`] lets pass is known to last long enough, and to end among
    /// the last calls.
    pub fn knows_shown_calls(&self) -> bool {
        self.shown.is_some()
    }

    /// Returns whether nothing that was found affects which calls are shown.
    pub fn is_empty(&self) -> bool {
        self.failures.is_none() && self.repeats.folded.is_empty() && self.first_shown == 0
    }

    /// Returns whether the call is known not to be shown.
    pub fn is_hidden(&self, index: u64) -> bool {
        self.failures.as_ref().is_some_and(|failures| !failures.failed.contains(index))
            || self.shown.as_ref().is_some_and(|shown| !shown.contains(index))
    }

    pub fn starts_error(&self, index: u64) -> bool {
        self.failures.as_ref().is_some_and(|failures| failures.origins.contains(index))
    }

    /// Returns whether the call repeats an earlier one, and so is left out with its callees.
    pub fn is_folded(&self, index: u64) -> bool {
        self.repeats.folded.contains(index)
    }

    /// Returns how many later calls were folded into this one.
    pub fn repeats(&self, index: u64) -> u64 {
        self.repeats.counts.get(index)
    }
}

/// Keeps the `count` highest indices of the calls that were shown. A deferred call comes after some with higher ones.
struct LastCalls {
    count: usize,
    indices: BinaryHeap<Reverse<u64>>,
}

impl Visitor for LastCalls {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        if self.indices.len() < self.count {
            self.indices.push(Reverse(call.index));
        } else if let Some(mut lowest) = self.indices.peek_mut().filter(|lowest| lowest.0 < call.index) {
            lowest.0 = call.index;
        }
        Ok(())
    }
}
