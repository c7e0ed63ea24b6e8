//! The trace as it is being written.

use std::io;
use std::time::Instant;

use guestgraph_graph::builder::Sink;
use guestgraph_graph::{Kind, Location, Nanos, Record, Summary, Symbol, SymbolId, TaskId, Writer};
use guestgraph_guest::FunctionId;
use rustc_hash::FxHashMap;

use crate::Outcome;
use crate::plan::Tracing;
use crate::probes::Role;

pub struct Output {
    pub writer: Writer,
    epoch: Instant,
    symbols: FxHashMap<FunctionId, SymbolId>,
    totals: Outcome,
}

impl Output {
    pub fn new(writer: Writer) -> Self {
        Self { writer, epoch: Instant::now(), symbols: FxHashMap::default(), totals: Outcome::default() }
    }

    pub fn epoch(&self) -> Instant {
        self.epoch
    }

    pub fn now(&self) -> Nanos {
        self.epoch.elapsed().into()
    }

    fn push(&mut self, record: &Record) {
        match record.kind {
            Kind::Enter { .. } => self.totals.calls += 1,
            Kind::Lost => self.totals.lost += 1,
            Kind::Overrun => self.totals.overruns += 1,
            _ => {}
        }
        self.writer.push(record);
    }

    pub fn log(&mut self, line: String) {
        self.push(&Record { time: self.now(), cpu: 0, task: TaskId(0), kind: Kind::Log(line.into()) });
    }

    pub fn lost(&mut self, cpu: u16) {
        self.push(&Record { time: self.now(), cpu, task: TaskId(0), kind: Kind::Lost });
    }

    /// Takes a graph's records, and names its functions from a kernel that has moved by `slide`.
    pub fn sink<'a>(&'a mut self, tracing: &'a Tracing, slide: u64) -> impl Sink {
        Naming { output: self, tracing, slide }
    }

    pub fn finish(self, summary: Summary) -> io::Result<Outcome> {
        self.writer.finish(&summary)?;
        Ok(Outcome { summary, ..self.totals })
    }
}

struct Naming<'a> {
    output: &'a mut Output,
    tracing: &'a Tracing,
    slide: u64,
}

impl Naming<'_> {
    /// The trace gets only the symbols that it uses.
    fn symbol(&mut self, id: FunctionId) -> SymbolId {
        *self.output.symbols.entry(id).or_insert_with(|| {
            let function = &self.tracing.kernel.functions()[id];
            self.output.writer.define(Symbol {
                name: function.name().into(),
                aliases: function.names()[1..].to_vec(),
                module: None,
                address: function.extent().start.wrapping_add(self.slide),
            })
        })
    }
}

impl Sink for Naming<'_> {
    fn function(&mut self, site: u32) -> SymbolId {
        let Role::Entry { function, .. } = self.tracing.probes[site as usize].role else {
            unreachable!("only entry probes open frames")
        };
        self.symbol(function)
    }

    fn caller(&mut self, return_address: u64) -> Location {
        let (functions, linked) = (self.tracing.kernel.functions(), return_address.wrapping_sub(self.slide));
        // A call that never returns can be its function's last instruction, so look at the byte before.
        match functions.at(linked.wrapping_sub(1)) {
            Some(id) => Location { offset: linked - functions[id].extent().start, symbol: Some(self.symbol(id)) },
            None => Location { symbol: None, offset: return_address },
        }
    }

    fn push(&mut self, record: Record) {
        self.output.push(&record);
    }
}
