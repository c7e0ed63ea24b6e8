//! Adds source lines to a trace while it is recorded.

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};

use rustc_hash::FxHashSet;

use super::chunk::{self, SymbolsBody};
use super::{Chunk, Content, Store, Whereabouts};
use crate::branch::Seen;
use crate::lines::{LinesBody, Site, before};
use crate::{Branch, Call, Close, Ending, Live, Location, Selection, Symbol, Symbols, Trail, Visitor};

const MAX_SITES_PER_CHUNK: usize = 4096;
/// Once a trace has had this many different trails, further ones get no line.
const MAX_TRAILS: usize = 1 << 20;

/// Knows the source of a guest's code.
pub trait Resolver: Send {
    /// Returns where the top of the source tree was when the kernel was built.
    fn source_root(&self) -> String;
    /// Returns the file that defines a function.
    fn file_of(&mut self, function: &Symbol) -> Option<String>;
    /// Returns the source of the instruction that holds the byte at `offset` in `function`.
    fn site(&mut self, function: &Symbol, offset: u64) -> Option<Site>;
    /// Returns the line at which a call with this trail has returned.
    fn return_site(&mut self, symbols: &Symbols, trail: &Trail) -> Option<Site>;
}

enum Question {
    Instruction(Location),
    Return(Trail),
}

/// Asks once about each instruction and each trail.
struct Asker {
    questions: Sender<Question>,
    instructions: FxHashSet<Location>,
    trails: FxHashSet<Trail>,
}

impl Asker {
    fn ask(&self, question: Question) {
        self.questions.send(question).expect("the store owns both ends");
    }

    fn ask_about(&mut self, location: Location) {
        if location.symbol.is_some() && self.instructions.insert(location) {
            self.ask(Question::Instruction(location));
        }
    }
}

impl Visitor for Asker {
    fn wants_return_sites(&self) -> bool {
        true
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.ask_about(before(call.caller));
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        if let Some(trail) = call.trail().filter(|_| close.ending == Ending::Returned)
            && self.trails.len() < MAX_TRAILS
            && !self.trails.contains(trail)
        {
            self.trails.insert(trail.clone());
            self.ask(Question::Return(trail.clone()));
        }
        Ok(())
    }

    fn branch(&mut self, branch: &Branch, _: Option<&Call>) -> io::Result<()> {
        if let Seen::Branch { from, to, .. } = branch.seen
            && branch.source.sees_guest()
        {
            self.ask_about(from);
            self.ask_about(to);
        }
        Ok(())
    }
}

/// A store that passes a trace on with its lines. They come before the records that need them, so a truncated trace and a flight
/// recorder's window have theirs too.
pub struct Annotator<S, R> {
    store: S,
    resolver: R,
    symbols: Symbols,
    walk: Live,
    questions: Receiver<Question>,
}

impl<S: Store, R: Resolver> Annotator<S, R> {
    /// Makes a store that passes the trace on to `store`.
    pub fn new(store: S, resolver: R) -> Self {
        let (sender, questions) = channel();
        let asker = Asker { questions: sender, instructions: FxHashSet::default(), trails: FxHashSet::default() };
        let symbols = Symbols::default();
        Self {
            store,
            resolver,
            walk: Live::new(Selection::everything(), &symbols, Box::new(asker)),
            symbols,
            questions,
        }
    }

    fn put_lines(&mut self, questions: &[Question]) -> io::Result<()> {
        let mut body = LinesBody { root: self.resolver.source_root(), ..LinesBody::default() };
        for question in questions {
            match question {
                &Question::Instruction(location) => {
                    let site = location.symbol.and_then(|id| self.resolver.site(&self.symbols[id], location.offset));
                    body.instructions.extend(site.map(|site| (location, site)));
                }
                Question::Return(trail) => {
                    let site = self.resolver.return_site(&self.symbols, trail);
                    body.returns.extend(site.map(|site| (trail.clone(), site)));
                }
            }
        }
        self.store.put(Chunk::lines(&body))
    }

    /// Finds the line that a vCPU was at. Its function need not be among the trace's symbols.
    fn site_of(&mut self, whereabouts: &Whereabouts) -> Option<Site> {
        let (name, rest) = whereabouts.symbol.as_ref()?.split_once("+0x")?;
        let (offset, module) =
            rest.split_once(" [").map_or((rest, None), |(offset, module)| (offset, module.strip_suffix(']')));
        let offset = u64::from_str_radix(offset, 16).ok()?;
        let address = whereabouts.rip?.wrapping_sub(offset);
        self.resolver
            .site(&Symbol { name: name.into(), module: module.map(String::from), address, ..Symbol::default() }, offset)
    }
}

impl<S: Store, R: Resolver> Store for Annotator<S, R> {
    fn put(&mut self, mut chunk: Chunk) -> io::Result<()> {
        if chunk.kind == chunk::HEADER {
            // Even a trace that has no calls says that it was recorded with lines.
            return self.store.put(chunk).and_then(|()| self.put_lines(&[]));
        }
        if chunk.kind == chunk::SYMBOLS {
            let SymbolsBody { first, mut symbols } = serde_json::from_slice(&chunk.body)?;
            symbols.iter_mut().for_each(|symbol| symbol.file = self.resolver.file_of(symbol));
            chunk = Chunk::symbols(first, symbols);
        } else if let Content::Summary(mut summary) = chunk.content() {
            summary.vcpus.iter_mut().for_each(|vcpu| vcpu.site = self.site_of(vcpu));
            return self.store.put(Chunk::summary(&summary));
        }
        self.symbols.add(&chunk);
        if !matches!(chunk.content(), Content::Other) {
            self.walk.feed(&chunk, &self.symbols)?;
        }
        let questions = Vec::from_iter(self.questions.try_iter());
        questions.chunks(MAX_SITES_PER_CHUNK).try_for_each(|questions| self.put_lines(questions))?;
        self.store.put(chunk)
    }
}
