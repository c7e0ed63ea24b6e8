//! The table of a run's consumers.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex};

use guestgraph_graph::{Chunk, Live, Selection, Symbols, Visitor};
use tracing::debug;

use super::Topic;
use crate::sync::lock;

/// The topics of one consumer. Its handle changes them, and its filter and the registry read them.
pub type SharedTopics = Arc<Mutex<Vec<Topic>>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConsumerId(u64);

/// The patterns that any consumer is subscribed to, sorted and without duplicates.
#[derive(Default, PartialEq)]
pub struct Subscriptions {
    pub calls: Vec<String>,
    pub events: Vec<String>,
}

/// One consumer in the registry.
pub struct Entry {
    topics: SharedTopics,
    /// The decoder that drives the visitor, or else the error with which the visitor failed.
    decoder: io::Result<Box<Live>>,
}

impl Entry {
    /// Tells the visitor that nothing more will come, or returns the error with which it failed earlier.
    pub fn finish(self) -> io::Result<()> {
        self.decoder?.stop()
    }
}

#[derive(Default)]
pub struct Registry {
    entries: BTreeMap<ConsumerId, Entry>,
    next_id: u64,
    /// All symbols so far, which a consumer that joins in the middle of a run needs too.
    symbols: Symbols,
}

impl Registry {
    pub fn add(&mut self, visitor: impl Visitor + Send + 'static, topics: SharedTopics) -> ConsumerId {
        let id = ConsumerId(self.next_id);
        self.next_id += 1;
        let decoder = Live::new(Selection::default(), &self.symbols, Box::new(visitor));
        self.entries.insert(id, Entry { topics, decoder: Ok(Box::new(decoder)) });
        id
    }

    pub fn remove(&mut self, id: ConsumerId) -> Option<Entry> {
        self.entries.remove(&id)
    }

    pub fn subscriptions(&self) -> Subscriptions {
        let topics: BTreeSet<Topic> = self.entries.values().flat_map(|entry| lock(&entry.topics).clone()).collect();
        let mut subscriptions = Subscriptions::default();
        for topic in topics {
            match topic {
                Topic::Everything => {}
                Topic::Calls(pattern) => subscriptions.calls.push(pattern),
                Topic::Events(pattern) => subscriptions.events.push(pattern),
            }
        }
        subscriptions
    }

    /// Passes `chunk` to every consumer that has not failed, in the order in which they were added.
    pub fn deliver(&mut self, chunk: &Chunk) {
        self.symbols.add(chunk);
        for entry in self.entries.values_mut() {
            if let Ok(decoder) = &mut entry.decoder
                && let Err(error) = decoder.feed(chunk, &self.symbols)
            {
                debug!(%error, "a consumer has failed, and receives nothing more");
                entry.decoder = Err(error);
            }
        }
    }
}
