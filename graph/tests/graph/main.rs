//! Feeds entries and exits to the builder, and checks the views of the trace that it writes.

mod architectures;
mod branches;
mod browse;
mod diff;
mod fast_path;
mod file;
mod filters;
mod hiding;
mod index;
mod names;
mod programs;
mod rows;
mod rules;
mod runs;
mod sieve;
mod views;
mod waits;
mod walks;

use std::collections::HashMap;

use guestgraph_graph::builder::{Builder, Entry, Position, Sink, Stack};
use guestgraph_graph::{
    Architecture, Comm, FileStore, Header, Identity, Location, MemoryFile, Nanos, Origin, Record, Selection, Store,
    Summary, Symbol, SymbolId, TaskId, Trace, Writer, jsonl, replay,
};
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

/// Configures a property test to try the same `cases` on every run.
fn repeatable(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

struct TraceSink {
    writer: Writer,
    ids: HashMap<String, SymbolId>,
}

impl Sink for TraceSink {
    fn function(&mut self, site: u32) -> SymbolId {
        SymbolId(site)
    }

    fn caller(&mut self, return_address: u64) -> Location {
        Location { symbol: None, offset: return_address }
    }

    fn push(&mut self, record: Record) {
        self.writer.push(record);
    }
}

/// A guest that does what a test says. Each event takes a microsecond, and the fields hold until they are changed.
struct Guest {
    builder: Builder,
    sink: TraceSink,
    file: MemoryFile,
    time: u64,
    cpu: u16,
    task: u32,
    comm: &'static [u8],
    /// By default a task's pid is 100 more than its number.
    pid: Option<u32>,
    stack: Stack,
    irq: bool,
    origin: Origin,
    /// If not empty, only these functions are roots.
    roots: Vec<&'static str>,
    hidden: Vec<&'static str>,
    arguments: Option<Vec<u64>>,
    follows_stacks: bool,
}

impl Guest {
    fn new() -> Self {
        Self::with_depth(None)
    }

    fn with_depth(max_depth: Option<usize>) -> Self {
        Self::start(max_depth, &Architecture::X86_64)
    }

    fn start(max_depth: Option<usize>, architecture: &Architecture) -> Self {
        Self::with_store(max_depth, architecture, Header::default(), FileStore::new)
    }

    /// Starts a guest whose trace goes through the store that `make_store` puts before a file.
    fn with_store<S: Store + 'static>(
        max_depth: Option<usize>,
        architecture: &Architecture,
        header: Header,
        make_store: impl FnOnce(MemoryFile) -> S,
    ) -> Self {
        let file = MemoryFile::default();
        let header = Header { cpus: 4, ..header };
        let writer = Writer::with_store(make_store(file.clone()), &header, architecture).unwrap();
        Self {
            builder: Builder::new(max_depth),
            sink: TraceSink { writer, ids: HashMap::new() },
            file,
            time: 0,
            cpu: 0,
            task: 1,
            comm: b"sh",
            pid: None,
            stack: Stack::Own,
            irq: false,
            origin: Origin::Probe,
            roots: Vec::new(),
            hidden: Vec::new(),
            arguments: None,
            follows_stacks: header.wakers,
        }
    }

    /// Moves on to the next event, which is at `slot`.
    fn at(&mut self, slot: u64) -> Position {
        let at = self.next_position(slot);
        self.time = at.time.0;
        at
    }

    /// Returns what [`Self::at`] would, but lets no time pass.
    fn next_position(&self, slot: u64) -> Position {
        Position {
            time: Nanos(self.time + 1000),
            cpu: self.cpu,
            task: TaskId(self.task),
            stack: self.stack,
            slot,
            result: None,
        }
    }

    /// Returns the site of the function `name`, whose symbol is defined on first use.
    fn site(&mut self, name: &str) -> u32 {
        let TraceSink { writer, ids } = &mut self.sink;
        let symbol = Symbol { name: name.into(), aliases: vec![format!("{name}_alias")], ..Symbol::default() };
        ids.entry(name.into()).or_insert_with(|| writer.define(symbol)).0
    }

    fn identity(&self) -> Option<Identity> {
        Some(Identity { pid: self.pid.unwrap_or(100 + self.task), comm: Comm::new(self.comm) })
    }

    fn is_root(&self, name: &str) -> bool {
        self.roots.is_empty() || self.roots.contains(&name)
    }

    fn enter(&mut self, name: &str, slot: u64, return_address: u64) {
        let site = self.site(name);
        let at = self.at(slot);
        let entry = Entry {
            at,
            site,
            return_address,
            identity: self.identity(),
            irq: self.irq,
            origin: self.origin,
            alone: false,
            followed: self.follows_stacks,
            arguments: self.arguments.as_deref(),
            has_values: false,
            root: self.is_root(name),
            shown: !self.hidden.contains(&name),
        };
        self.builder.enter(&entry, &mut self.sink);
    }

    fn exit(&mut self, slot: u64) {
        let at = self.at(slot);
        self.builder.exit(&at, &mut self.sink);
    }

    fn leaf(&mut self, name: &str, slot: u64) {
        self.enter(name, slot, slot);
        self.exit(slot);
    }

    fn end_task(&mut self) {
        let at = self.at(0);
        self.builder.end_task(&at, &mut self.sink);
    }

    fn finish(self) -> Saved {
        self.sink.writer.finish(&Summary { end_ns: self.time + 1000, ..Summary::default() }).unwrap();
        Saved { bytes: self.file.to_vec() }
    }
}

/// A finished trace.
struct Saved {
    bytes: Vec<u8>,
}

impl Saved {
    fn open(&self) -> Trace {
        Trace::from_bytes(self.bytes.clone()).unwrap()
    }

    fn selected(&self, selection: &Selection) -> Vec<Value> {
        let mut out = Vec::new();
        jsonl::write(&self.open(), selection, &mut out).unwrap();
        String::from_utf8(out).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn calls(&self) -> Vec<Value> {
        self.selected(&Selection::default())
    }

    /// Lists each call's name after a dot for each level, with `?` if its end was inferred and `+` if it is open.
    fn outline_of(&self, selection: &Selection) -> String {
        let line = |call: &Value| {
            let mark = if call["inferred"] == true {
                "?"
            } else if call["open"] == true {
                "+"
            } else {
                ""
            };
            format!("{}{}{mark}", ".".repeat(call["depth"].as_u64().unwrap() as usize), call["fn"].as_str().unwrap())
        };
        self.selected(selection).iter().map(line).collect::<Vec<_>>().join(" ")
    }

    fn outline(&self) -> String {
        self.outline_of(&Selection::default())
    }

    fn replay(&self, style: replay::Style) -> String {
        let mut out = Vec::new();
        replay::write(&self.open(), &Selection::default(), style, &mut out).unwrap();
        String::from_utf8(out).unwrap()
    }
}
