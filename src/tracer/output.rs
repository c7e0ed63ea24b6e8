//! The trace as it is being written.

use std::io;
use std::time::Instant;

use guestgraph_bts::{Branch, Gap, Source};
use guestgraph_graph::branch::Seen;
use guestgraph_graph::builder::Sink;
use guestgraph_graph::{Kind, Location, Nanos, Record, Summary, Symbol, SymbolId, TaskId, Writer};
use guestgraph_guest::{FunctionId, Functions};
use rustc_hash::FxHashMap;

use crate::Outcome;
use crate::branches::HostSymbols;

/// The trace gets only the symbols that it uses.
pub struct Output<'a> {
    pub writer: Writer,
    epoch: Instant,
    /// The guest's functions, and how far they have moved, once that is known.
    guest: Option<(&'a Functions, u64)>,
    symbols: FxHashMap<FunctionId, SymbolId>,
    host: Option<HostSymbols>,
    host_symbols: FxHashMap<usize, SymbolId>,
    pub totals: Outcome,
}

impl<'a> Output<'a> {
    pub fn new(writer: Writer) -> Self {
        let (symbols, host_symbols, totals) = Default::default();
        Self { writer, epoch: Instant::now(), guest: None, symbols, host: None, host_symbols, totals }
    }

    pub fn name_guest(&mut self, functions: &'a Functions, slide: u64) {
        self.guest = Some((functions, slide));
    }

    pub fn name_host(&mut self) {
        self.host.get_or_insert_with(HostSymbols::read);
    }

    pub fn epoch(&self) -> Instant {
        self.epoch
    }

    pub fn now(&self) -> Nanos {
        self.epoch.elapsed().into()
    }

    fn push_now(&mut self, cpu: u16, task: TaskId, kind: Kind) {
        self.push(Record { time: self.now(), cpu, task, kind });
    }

    pub fn log(&mut self, line: String) {
        self.push_now(0, TaskId(0), Kind::Log(line.into()));
    }

    pub fn change(&mut self, words: String) {
        self.push_now(0, TaskId(0), Kind::Change(words.into()));
    }

    pub fn lost(&mut self, cpu: u16) {
        self.push_now(cpu, TaskId(0), Kind::Lost);
    }

    pub fn branch(&mut self, cpu: u16, task: TaskId, source: Source, branch: &Branch) {
        let [from, to] = [branch.from, branch.to]
            .map(|address| if source.sees_guest() { self.in_guest(address, 0) } else { self.in_host(address) });
        let kind = Kind::Branch(source, Seen::Branch { transfer: branch.transfer, from, to });
        self.push(Record { time: branch.time, cpu, task, kind });
    }

    pub fn gap(&mut self, time: Nanos, cpu: u16, task: TaskId, source: Source, gap: Gap) {
        self.push(Record { time, cpu, task, kind: Kind::Branch(source, Seen::Gap(gap)) });
    }

    /// Within the function that holds the byte `back` before `address`.
    fn in_guest(&mut self, address: u64, back: u64) -> Location {
        let found = self.guest.and_then(|(functions, slide)| {
            let id = functions.at(address.wrapping_sub(slide).wrapping_sub(back))?;
            Some((id, address.wrapping_sub(slide) - functions[id].extent().start))
        });
        Location { symbol: found.map(|(id, _)| self.function(id.0)), offset: found.map_or(address, |found| found.1) }
    }

    fn in_host(&mut self, address: u64) -> Location {
        match self.host.as_ref().and_then(|host| Some((host, host.find(address)?))) {
            Some((host, (index, offset))) => {
                let symbol = self.host_symbols.entry(index).or_insert_with(|| self.writer.define(host.symbol(index)));
                Location { symbol: Some(*symbol), offset }
            }
            None => Location { symbol: None, offset: address },
        }
    }

    pub fn finish(self, summary: Summary) -> io::Result<Outcome> {
        self.writer.finish(&summary)?;
        Ok(Outcome { summary, ..self.totals })
    }
}

impl Sink for Output<'_> {
    fn function(&mut self, site: u32) -> SymbolId {
        *self.symbols.entry(FunctionId(site)).or_insert_with(|| {
            let (functions, slide) = self.guest.expect("the kernel is found before any of its calls");
            let function = &functions[FunctionId(site)];
            self.writer.define(Symbol {
                name: function.name().into(),
                aliases: function.names()[1..].to_vec(),
                module: None,
                address: function.extent().start.wrapping_add(slide),
            })
        })
    }

    fn caller(&mut self, return_address: u64) -> Location {
        // A call that never returns can be its function's last instruction.
        self.in_guest(return_address, 1)
    }

    fn push(&mut self, record: Record) {
        match record.kind {
            Kind::Enter { .. } => self.totals.calls += 1,
            Kind::Lost => self.totals.lost += 1,
            Kind::Overrun => self.totals.overruns += 1,
            Kind::Branch(_, Seen::Branch { .. }) => self.totals.branches += 1,
            Kind::Branch(_, Seen::Gap(_)) => self.totals.branch_gaps += 1,
            _ => {}
        }
        self.writer.push(&record);
    }
}
