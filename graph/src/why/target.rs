//! Finds the call that is to be explained.

use std::cmp::Reverse;
use std::io;

use crate::pattern::Pattern;
use crate::text::timestamp;
use crate::trace::Order;
use crate::walk::{Analysis, PlainCalls, analyse};
use crate::{Call, Close, Error, Nanos, Selection, SymbolId, Trace, Visitor};

/// The views print times to this many nanoseconds, and drop the rest.
const PRINTED_PRECISION: u64 = 1000;

pub struct Found {
    pub call: Call,
    pub close: Close,
    /// The number of calls that it was chosen from.
    pub candidates: u64,
}

struct Finder<'a> {
    /// Indexed by symbol.
    is_wanted: &'a [bool],
    at: Option<Nanos>,
    best: Option<(Call, Close)>,
    candidates: u64,
}

impl Finder<'_> {
    /// Returns how far the call is from the wanted time.
    fn distance(&self, call: &Call, close: &Close) -> Nanos {
        match self.at {
            // An export gives the corrected time of an entry, which can lie before the call.
            Some(at) if at != call.start => {
                call.real_start.since(at.plus(Nanos(PRINTED_PRECISION - 1))).max(at.since(close.real_end))
            }
            _ => Nanos(0),
        }
    }

    /// Of several calls that are open at the wanted time, the one that began last is the likeliest to be meant.
    fn offer(&mut self, call: &Call, close: &Close) {
        let rank = |call: &Call, close: &Close| {
            let merit = if self.at.is_some() { call.real_start } else { close.duration };
            (Reverse(self.distance(call, close)), merit, Reverse((call.real_start, call.task, call.depth)))
        };
        if self.best.as_ref().is_none_or(|(best, best_close)| rank(call, close) > rank(best, best_close)) {
            self.best = Some((call.clone(), *close));
        }
    }
}

impl Visitor for Finder<'_> {
    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        if self.needs_whole_call(call.function) {
            self.candidates += u64::from(self.distance(call, close) == Nanos(0));
            self.offer(call, close);
        }
        Ok(())
    }
}

impl PlainCalls for Finder<'_> {
    const ORDER: Order = Order::ByTask;

    #[inline(always)]
    fn needs_whole_call(&self, function: SymbolId) -> bool {
        self.is_wanted[function.0 as usize]
    }
}

impl Analysis for Finder<'_> {
    fn forget_open_calls(&mut self) {}

    fn merge(&mut self, other: Self) {
        self.candidates += other.candidates;
        other.best.iter().for_each(|(call, close)| self.offer(call, close));
    }
}

/// Returns the slowest call that `functions` match, or the one that is open at the real time `at`.
pub fn find_call(
    trace: &Trace,
    selection: &Selection,
    functions: &[Pattern],
    at: Option<Nanos>,
) -> Result<Found, Error> {
    let symbols = trace.symbols();
    functions.iter().try_for_each(|pattern| pattern.check(symbols))?;
    let is_wanted = &Vec::from_iter(symbols.iter().map(|symbol| functions.iter().any(|pattern| pattern.names(symbol))));
    let Selection { pids, comms, cpus, with_relay, .. } = selection.clone();
    let tasks = Selection { pids, comms, cpus, with_relay, ..Selection::default() };
    let Finder { best, candidates, .. } =
        analyse(trace, &tasks, || Finder { is_wanted, at, best: None, candidates: 0 })?;

    let hint = match best {
        Some((call, close)) if candidates > 0 => return Ok(Found { call, close, candidates }),
        Some((call, close)) => {
            let [from, to] = [call.real_start, close.real_end].map(timestamp);
            format!(" at that time; the nearest lasts from {from}s to {to}s")
        }
        None if tasks.filters_tasks_or_cpus() => " in those tasks".into(),
        None => "; it was only the caller of others, or was called only by guestgraph's own init".into(),
    };
    Err(Error::NoCall { pattern: Vec::from_iter(functions.iter().map(Pattern::to_string)).join(","), hint })
}
