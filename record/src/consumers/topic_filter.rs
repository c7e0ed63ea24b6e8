//! Keeps from a visitor what only other consumers have subscribed to.

use std::io;

use guestgraph_graph::pattern::{Pattern, names_event};
use guestgraph_graph::value::Occurrence;
use guestgraph_graph::{Branch, Call, Close, Event, Moment, Nanos, Note, Symbol, Symbols, Visitor};
use rustc_hash::FxHashSet;

use super::Topic;
use super::registry::SharedTopics;
use crate::sync::lock;

/// A visitor that passes on only what its topics cover.
pub struct TopicFilter<V> {
    visitor: V,
    topics: SharedTopics,
    symbols: Symbols,
    /// Whether `cached_topics` cover the calls of each symbol, indexed by the symbol's id.
    covered: Vec<bool>,
    cached_topics: Vec<Topic>,
    /// The indices of the calls whose entry has been passed on, and which have not ended yet.
    open_calls: FxHashSet<u64>,
}

impl<V> TopicFilter<V> {
    pub fn new(visitor: V, topics: SharedTopics) -> Self {
        Self {
            visitor,
            topics,
            symbols: Symbols::default(),
            covered: Vec::new(),
            cached_topics: Vec::new(),
            open_calls: FxHashSet::default(),
        }
    }

    /// Brings `covered` up to date with the topics and the symbols.
    fn refresh(&mut self) {
        let topics = lock(&self.topics);
        if self.cached_topics != *topics {
            self.cached_topics = topics.clone();
            self.covered.clear();
        }
        for symbol in self.symbols.iter().skip(self.covered.len()) {
            self.covered.push(topics.iter().any(|topic| covers_calls_of(topic, symbol)));
        }
    }
}

fn covers_calls_of(topic: &Topic, symbol: &Symbol) -> bool {
    match topic {
        Topic::Everything => true,
        Topic::Calls(pattern) => Pattern::new(pattern).names(symbol),
        Topic::Events(_) => false,
    }
}

/// Every topic covers the notes that are not events, such as gaps and log lines.
fn covers_note(topic: &Topic, note: Note<'_>) -> bool {
    let Note::Event(_, event) = note else { return true };
    match topic {
        Topic::Everything => true,
        Topic::Calls(_) => false,
        Topic::Events(pattern) => names_event(pattern, &event.name),
    }
}

impl<V: Visitor> Visitor for TopicFilter<V> {
    fn symbols(&mut self, symbols: &Symbols) {
        self.symbols = symbols.clone();
        self.visitor.symbols(symbols);
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.refresh();
        let is_covered = self.covered[call.function.0 as usize];
        if is_covered && self.open_calls.insert(call.index) { self.visitor.enter(call) } else { Ok(()) }
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        if self.open_calls.remove(&call.index) { self.visitor.leave(call, close) } else { Ok(()) }
    }

    fn branch(&mut self, branch: &Branch, inside: Option<&Call>) -> io::Result<()> {
        let is_covered = lock(&self.topics).contains(&Topic::Everything);
        if is_covered { self.visitor.branch(branch, inside) } else { Ok(()) }
    }

    fn event(&mut self, moment: &Moment, event: &Event, occurrence: Option<Occurrence<'_>>) -> io::Result<()> {
        let is_covered = lock(&self.topics).iter().any(|topic| covers_note(topic, Note::Event(moment, event)));
        if is_covered { self.visitor.event(moment, event, occurrence) } else { Ok(()) }
    }

    fn note(&mut self, time: Nanos, note: Note<'_>) -> io::Result<()> {
        let is_covered = lock(&self.topics).iter().any(|topic| covers_note(topic, note));
        if is_covered { self.visitor.note(time, note) } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.visitor.flush()
    }

    fn is_done(&self) -> bool {
        self.visitor.is_done()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct DoneAfterOneNote(bool);

    impl Visitor for DoneAfterOneNote {
        fn note(&mut self, _: Nanos, _: Note<'_>) -> io::Result<()> {
            self.0 = true;
            Ok(())
        }

        fn is_done(&self) -> bool {
            self.0
        }
    }

    #[test]
    fn filter_is_done_when_its_visitor_is() {
        let mut filter = TopicFilter::new(DoneAfterOneNote(false), SharedTopics::new(vec![Topic::Everything].into()));
        assert!(!filter.is_done());
        filter.note(Nanos(0), Note::Log("a line")).unwrap();
        assert!(filter.is_done());
    }
}
