//! Divides a trace among threads, for an analysis whose results can be merged.

use std::ops::Range;
use std::sync::Mutex;
use std::thread;

use super::lookahead::Lookahead;
use super::pass::{Pass, Place, TO_THE_END};
use super::shortcut::PlainCalls;
use super::walk;
use super::walker::Walker;
use crate::{Error, Nanos, Selection, Trace};

/// Each thread has tables of its own, which take some megabytes.
const MAX_THREADS: usize = 16;

/// Each thread also holds every call that is open where it is reading. They hold no more than this many together.
const MAX_OPEN_CALLS: u64 = 300_000;

/// Calls differ in how long they take to analyse, so each thread takes several parts and the threads end close together.
const PARTS_PER_THREAD: usize = 16;

/// A visitor that can be given any parts of a trace in any order, with the calls of different tasks in any order too.
///
/// A call that is open at the start of a part is entered there again. Each call is left only once.
pub trait Analysis: PlainCalls + Send {
    /// Called at the end of a part.
    fn forget_open_calls(&mut self);

    /// Takes in what another has found in other parts.
    fn merge(&mut self, other: Self);
}

/// Returns an analysis that has seen all that [`walk`] would show it. `make` makes an empty one.
pub fn analyse<A: Analysis>(trace: &Trace, selection: &Selection, make: impl Fn() -> A + Sync) -> Result<A, Error> {
    selection.check(trace)?;
    // The other selections depend on calls in other parts.
    let is_divisible = selection.range.is_none()
        && selection.min_duration == Nanos(0)
        && selection.last.is_none()
        && !(selection.errors_only || selection.fold);
    // If anything is wrong with the file, only a walk from its start can say what that does to the calls around it.
    if let Some(analysis) = is_divisible.then(|| analyse_parts(trace, selection, &make)).flatten() {
        return Ok(analysis);
    }
    let mut analysis = make();
    walk(trace, selection, &mut analysis)?;
    Ok(analysis)
}

fn analyse_parts<A: Analysis>(trace: &Trace, selection: &Selection, make: &(impl Fn() -> A + Sync)) -> Option<A> {
    let spans = &trace.index().spans;
    let open_calls = spans.iter().map(|span| span.open_calls).max()?;
    let threads = trace.threads().min(MAX_THREADS).min((MAX_OPEN_CALLS / open_calls.max(1)).max(1) as usize);
    let spans_per_part = if threads == 1 { spans.len() } else { spans.len().div_ceil(threads * PARTS_PER_THREAD) };
    let end_of = |start| Some(start + spans_per_part).filter(|&end| end < spans.len()).unwrap_or(TO_THE_END);
    let parts = Mutex::new((0..spans.len()).step_by(spans_per_part).map(|start| start..end_of(start)));

    let work = || {
        let mut analysis = make();
        let take_part = || parts.lock().ok()?.next();
        while let Some(part) = take_part() {
            if analyse_part(trace, selection, part, &mut analysis).is_none() {
                // The other threads need not go on.
                parts.lock().ok()?.by_ref().for_each(drop);
                return None;
            }
            analysis.forget_open_calls();
        }
        Some(analysis)
    };

    trace.progress().begin_pass();
    thread::scope(|scope| {
        let others = Vec::from_iter((1..threads).map(|_| scope.spawn(work)));
        let mut all = work();
        for other in others {
            let found = other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            all = all.zip(found).map(|(mut all, found)| {
                all.merge(found);
                all
            });
        }
        all
    })
}

fn analyse_part(trace: &Trace, selection: &Selection, part: Range<usize>, analysis: &mut impl Analysis) -> Option<()> {
    let mut pass = Pass::new(trace, selection, Lookahead::default(), analysis);
    pass.walk_segment = Walker::walk_plain_segment;
    if part.start > 0 {
        pass.resume(&Place::after(trace, part.start)?).ok()?;
    }
    let is_last = part.end == TO_THE_END;
    pass.take_chunks(&mut trace.records(part)).ok()?;
    if is_last {
        pass.finish().ok()?;
    }
    (!pass.has_met_damage()).then_some(())
}
