//! The parts of a selection that depend on what comes later in the trace. Each takes an extra pass over it.

mod failures;
mod repeats;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;

use self::failures::{FailureFinder, Failures};
use self::repeats::{RepeatFinder, Repeats};
use super::{Call, Visitor, walk_with_lookahead};
use crate::{Error, Nanos, Selection, Trace};

/// A set of calls, as a bitmap of their indices.
#[derive(Clone, Default)]
struct CallSet(Vec<u64>);

impl CallSet {
    fn insert(&mut self, index: u64) {
        let word = (index / 64) as usize;
        self.0.resize(self.0.len().max(word + 1), 0);
        self.0[word] |= 1 << (index % 64);
    }

    fn contains(&self, index: u64) -> bool {
        self.0.get((index / 64) as usize).is_some_and(|word| word & (1 << (index % 64)) != 0)
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Collects the calls that a walk shows.
impl Visitor for CallSet {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.insert(call.index);
        Ok(())
    }
}

/// What the extra passes have found. Calls are identified by [`Call::index`].
#[derive(Clone, Default)]
pub struct Lookahead {
    /// This is present with [`Selection::errors_only`].
    failures: Option<Failures>,
    repeats: Repeats,
    /// The calls that will be shown. This is present if that depends on how they end.
    shown: Option<CallSet>,
    /// The first of the calls that [`Selection::last`] asks for. An earlier call is shown only if it lasts until then.
    pub first_shown: u64,
}

impl Lookahead {
    /// Makes the passes that `selection` needs. Each pass sees only what the earlier ones have kept.
    pub fn of(trace: &Trace, selection: &Selection) -> Result<Self, Error> {
        let mut lookahead = Self::default();
        if selection.errors_only {
            // An error can start in a call that is too deep, too short or in some other way not shown.
            let inside_roots = Selection { roots: selection.roots.clone(), ..Selection::everything() };
            let mut finder = FailureFinder::new(trace.symbols());
            walk_with_lookahead(trace, &inside_roots, lookahead.clone(), &mut finder)?;
            lookahead.failures = Some(finder.found);
        }
        if selection.min_duration > Nanos(0) {
            lookahead.find_shown(trace, selection)?;
        }
        if selection.fold {
            let mut finder = RepeatFinder::default();
            walk_with_lookahead(trace, selection, lookahead.clone(), &mut finder)?;
            lookahead.repeats = finder.found;
        }
        if let Some(count) = selection.last {
            let mut last = LastCalls { count, indices: BinaryHeap::new() };
            walk_with_lookahead(trace, selection, lookahead.clone(), &mut last)?;
            if last.indices.len() == count {
                lookahead.first_shown = last.indices.peek().map_or(0, |&Reverse(index)| index);
                lookahead.find_shown(trace, selection)?;
            }
        }
        Ok(lookahead)
    }

    fn find_shown(&mut self, trace: &Trace, selection: &Selection) -> Result<(), Error> {
        let mut shown = CallSet::default();
        walk_with_lookahead(trace, selection, Self { shown: None, ..self.clone() }, &mut shown)?;
        self.shown = Some(shown);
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
        self.repeats.counts.get(&index).copied().unwrap_or(0)
    }
}

/// Keeps the `count` highest indices of the calls that were shown. A deferred call comes after some with higher ones.
struct LastCalls {
    count: usize,
    indices: BinaryHeap<Reverse<u64>>,
}

impl Visitor for LastCalls {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.indices.push(Reverse(call.index));
        if self.indices.len() > self.count {
            self.indices.pop();
        }
        Ok(())
    }
}
