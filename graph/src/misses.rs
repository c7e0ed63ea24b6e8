//! Finds the parts of a selection that select nothing, so that an empty view never goes unexplained.
//!
//! Each search stops as soon as everything has been found, which in most traces is near the start.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use rustc_hash::FxHashSet;

use crate::pattern::{Pattern, names_event};
use crate::walk::walk_once;
use crate::{Call, Close, Comm, Error, Identity, Nanos, Note, Selection, Symbols, Trace, Visitor};

/// Something that was asked for, and that selects nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Miss {
    /// No call of a function that this pattern matches is selected.
    Function(Pattern),
    /// No event that this pattern names is selected.
    Event(String),
    /// No task has any of these pids.
    Pids(Vec<u32>),
    /// This glob names no task.
    Comm(String),
    /// This vCPU has no call and no event.
    Cpu(u16),
    /// The range of time lies outside the calls and events.
    Range,
    /// Each filter selects something, but no call passes them all.
    EveryCall,
    /// The only calls that pass the filters are those of the relay, which is hidden.
    OnlyRelay,
}

/// What selects nothing, and what the trace has in its place.
#[derive(Clone, Debug, Default)]
pub struct Misses {
    /// What selects nothing.
    pub misses: Vec<Miss>,
    /// The names of the tasks. This is complete only if a pid or a name was missed.
    pub comms: BTreeSet<String>,
    /// The names of the selected events. This is complete only if an event was missed.
    pub events: BTreeSet<String>,
    /// The real time from the first call or event to the last. This is complete only if the range was missed.
    pub span: Option<Range<Nanos>>,
}

/// Crosses off what is wanted as the walk comes to it.
struct Search<'a> {
    symbols: &'a Symbols,
    functions: Vec<Pattern>,
    events: Vec<String>,
    pids: BTreeSet<u32>,
    comms: Vec<String>,
    cpus: Vec<u16>,
    range: Option<Range<Nanos>>,
    /// Whether the search is still waiting for its first call.
    wants_call: bool,
    /// The selection, if it keeps only calls that failed. A single pass does not filter for that by itself.
    errors_of: Option<&'a Selection>,
    /// Indexed by symbol.
    was_called: Vec<bool>,
    latest_identity: Option<Identity>,
    seen_comms: FxHashSet<Comm>,
    seen_events: BTreeSet<String>,
    span: Option<Range<Nanos>>,
}

impl<'a> Search<'a> {
    fn new(symbols: &'a Symbols, wanted: &Selection) -> Self {
        Self {
            symbols,
            functions: [&wanted.roots[..], &wanted.only].concat(),
            events: Vec::new(),
            pids: wanted.pids.iter().copied().collect(),
            comms: wanted.comms.clone(),
            cpus: wanted.cpus.clone(),
            range: wanted.range.clone(),
            wants_call: false,
            errors_of: None,
            was_called: vec![false; symbols.len()],
            latest_identity: None,
            seen_comms: FxHashSet::default(),
            seen_events: BTreeSet::new(),
            span: None,
        }
    }

    /// Notes that a task did something on `cpu` from the real time `start` to `end`.
    fn see(&mut self, identity: Option<Identity>, cpu: u16, start: Nanos, end: Nanos) {
        self.cpus.retain(|&wanted| wanted != cpu);
        self.range.take_if(|range| start < range.end && end >= range.start);
        let span = self.span.get_or_insert(start..end);
        *span = span.start.min(start)..span.end.max(end);

        if let Some(Identity { pid, comm }) = identity
            && identity != self.latest_identity
        {
            self.latest_identity = identity;
            self.pids.remove(&pid);
            if self.seen_comms.insert(comm) {
                self.comms.retain(|pattern| !comm.is_named_by(pattern));
            }
        }
    }

    fn see_call(&mut self, call: &Call) {
        self.wants_call = false;
        if !std::mem::replace(&mut self.was_called[call.function.0 as usize], true) {
            self.functions.retain(|pattern| !pattern.names(&self.symbols[call.function]));
        }
    }

    fn run(&mut self, trace: &Trace, selection: &Selection) -> Result<(), Error> {
        if self.is_done() { Ok(()) } else { walk_once(trace, selection, self) }
    }

    fn misses(&self) -> impl Iterator<Item = Miss> {
        let pids = (!self.pids.is_empty()).then(|| Miss::Pids(self.pids.iter().copied().collect()));
        (self.functions.iter().cloned().map(Miss::Function))
            .chain(self.events.iter().cloned().map(Miss::Event))
            .chain(pids)
            .chain(self.comms.iter().cloned().map(Miss::Comm))
            .chain(self.cpus.iter().copied().map(Miss::Cpu))
            .chain(self.range.as_ref().map(|_| Miss::Range))
    }
}

impl Visitor for Search<'_> {
    fn allows_skipping(&self) -> bool {
        true
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        if self.errors_of.is_none() {
            self.see_call(call);
        }
        self.see(call.identity, call.cpu, call.real_start, call.real_start);
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        if let Some(selection) = self.errors_of
            && let Some(number) = close.result.and_then(|word| self.symbols[call.function].error(word))
            && selection.keeps_error(number)
        {
            self.see_call(call);
        }
        self.see(None, call.cpu, call.real_start, close.real_end);
        Ok(())
    }

    fn branch(&mut self, branch: &crate::Branch, _: Option<&Call>) -> io::Result<()> {
        self.see(None, branch.cpu, branch.time, branch.time);
        Ok(())
    }

    fn note(&mut self, time: Nanos, note: Note<'_>) -> io::Result<()> {
        if let Note::Event(moment, _) | Note::Patch(moment, _) = note {
            self.see(moment.identity, moment.cpu, time, time);
        }
        if let Note::Event(_, event) = note
            && !self.seen_events.contains(&event.name)
        {
            self.seen_events.insert(event.name.clone());
            self.events.retain(|pattern| !names_event(pattern, &event.name));
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        let lists = [self.functions.len(), self.events.len(), self.pids.len(), self.comms.len(), self.cpus.len()];
        lists == [0; 5] && self.range.is_none() && !self.wants_call
    }
}

/// Returns what selects nothing in `trace`: the parts of `selection`, and the patterns for `functions` and `events`
/// that a view will look for among what is selected.
pub fn find(trace: &Trace, selection: &Selection, functions: &[Pattern], events: &[String]) -> Result<Misses, Error> {
    let everything = Selection::everything();
    let filters_calls = selection.filters_calls() || selection.filters_tasks_or_cpus() || selection.range.is_some();
    let mut each_filter = Search { wants_call: filters_calls, ..Search::new(trace.symbols(), selection) };
    if selection.range.is_some() {
        // The index leads straight to the range, where most of what is wanted is likely to be.
        each_filter.run(trace, &Selection { range: selection.range.clone(), ..Selection::everything() })?;
    }
    each_filter.run(trace, &everything)?;
    let mut misses: Vec<Miss> = each_filter.misses().collect();

    let errors_of = selection.errors_only.then_some(selection);
    let mut all_filters = Search {
        functions: functions.to_vec(),
        events: events.to_vec(),
        wants_call: filters_calls && !each_filter.wants_call && misses.is_empty(),
        errors_of,
        ..Search::new(trace.symbols(), &everything)
    };
    // Depth counts among the failed calls, which one pass cannot tell at their entries.
    let max_depth = selection.max_depth.filter(|_| !selection.errors_only);
    all_filters.run(trace, &Selection { max_depth, ..selection.clone() })?;
    misses.extend(all_filters.misses().chain(all_filters.wants_call.then_some(Miss::EveryCall)));

    let has_call = |with_relay| -> Result<bool, Error> {
        let mut search = Search { wants_call: true, errors_of, ..Search::new(trace.symbols(), &everything) };
        search.run(trace, &Selection { max_depth, with_relay, ..selection.clone() })?;
        Ok(!search.wants_call)
    };
    if !selection.with_relay && !trace.header().command.is_empty() && !has_call(false)? && has_call(true)? {
        misses = vec![Miss::OnlyRelay];
    }

    let comms = each_filter.seen_comms.iter().map(|comm| comm.to_text().into()).collect();
    Ok(Misses { misses, comms, events: all_filters.seen_events, span: each_filter.span })
}

/// Returns whether `trace` holds any call, event or branch.
pub fn has_records(trace: &Trace) -> Result<bool, Error> {
    let all_time = Selection { range: Some(Nanos(0)..Nanos(u64::MAX)), ..Selection::default() };
    let mut search = Search::new(trace.symbols(), &all_time);
    search.run(trace, &Selection::everything())?;
    Ok(search.span.is_some())
}
