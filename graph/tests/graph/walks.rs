//! A visitor that ends its walk early.

use std::io;
use std::sync::mpsc::{Sender, channel};

use guestgraph_graph::{
    Call, Chunk, Close, Ending, Header, Kind, Live, Location, Nanos, Origin, Record, Selection, Store, Summary, Symbol,
    Symbols, TaskId, Trace, Visitor, Writer, walk,
};

use crate::Guest;
use crate::views::sample;

/// Reports each of its callbacks, and is done after `remaining` entries and exits.
struct Limited {
    remaining: usize,
    log: Sender<String>,
}

impl Limited {
    fn step(&mut self, text: String) -> io::Result<()> {
        self.remaining -= 1;
        self.log.send(text).map_err(io::Error::other)
    }
}

impl Visitor for Limited {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.step(format!("enter {}", call.index))
    }

    fn leave(&mut self, call: &Call, _: &Close) -> io::Result<()> {
        self.step(format!("leave {}", call.index))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.log.send("flush".into()).map_err(io::Error::other)
    }

    fn is_done(&self) -> bool {
        self.remaining == 0
    }
}

fn callbacks(trace: &Trace, selection: &Selection, limit: usize) -> Vec<String> {
    let (log, logged) = channel();
    walk(trace, selection, &mut Limited { remaining: limit, log }).unwrap();
    logged.iter().collect()
}

#[test]
fn visitor_that_is_done_gets_only_a_flush_wherever_it_stops() {
    let trace = sample().open();
    // With a minimum duration, one record can cause several callbacks.
    for selection in [Selection::default(), Selection { min_duration: Nanos(100_000), ..Selection::default() }] {
        let all = callbacks(&trace, &selection, usize::MAX);
        assert!(all.len() > 6);
        for limit in 1..all.len() {
            assert_eq!(callbacks(&trace, &selection, limit), [&all[..limit], &["flush".into()]].concat());
        }
    }
}

#[test]
fn walk_that_stops_early_does_not_read_the_rest_of_the_file() {
    let mut guest = Guest::new();
    for _ in 0..50 {
        guest.leaf("f", 100);
        guest.sink.writer.flush();
    }
    let mut saved = guest.finish();
    let last_chunk = saved.bytes.windows(4).rposition(|bytes| bytes == b"GGCG").unwrap();
    saved.bytes[last_chunk + 25] ^= 1;
    let trace = saved.open();
    callbacks(&trace, &Selection::default(), 1);
    assert_eq!(trace.damage(), []);
    callbacks(&trace, &Selection::default(), usize::MAX);
    assert_eq!(trace.damage().len(), 1);
}

struct LiveStore {
    live: Live,
    symbols: Symbols,
}

impl Store for LiveStore {
    fn put(&mut self, chunk: Chunk) -> io::Result<()> {
        assert!(self.symbols.add(&chunk));
        self.live.feed(&chunk, &self.symbols)
    }
}

#[test]
fn live_walk_ignores_the_chunks_after_its_visitor_is_done() {
    let (log, logged) = channel();
    let live = Live::new(Selection::default(), &Symbols::default(), Box::new(Limited { remaining: 3, log }));
    let store = LiveStore { live, symbols: Symbols::default() };
    let mut writer = Writer::with_store(store, &Header::default(), &Default::default()).unwrap();
    let function = writer.define(Symbol::default());
    let enter =
        Kind::Enter { function, caller: Location { symbol: None, offset: 0 }, irq: false, origin: Origin::Probe };
    for _ in 0..3 {
        writer.push(Record::new(Nanos(0), 0, TaskId(1), enter.clone()));
        writer.push(Record::new(Nanos(0), 0, TaskId(1), Kind::Leave(Ending::Returned)));
        writer.flush();
    }
    writer.finish(&Summary::default()).unwrap();
    let calls: Vec<String> = logged.iter().skip_while(|callback| callback == "flush").collect();
    assert_eq!(calls, ["enter 0", "leave 0", "flush", "enter 1", "flush"]);
}
