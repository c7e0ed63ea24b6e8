//! A walk over a trace that is still being recorded.

use std::io;

use super::choice::Choice;
use super::walker::Walker;
use super::{Branch, Call, Close, Note, Visitor};
use crate::trace::{Chunk, Content};
use crate::{Nanos, Selection, Symbols};

/// Shows a visitor each chunk as it comes. It can start at any chunk, and then leaves out the calls that began before.
///
/// It cannot look ahead, so [`Selection::errors_only`], [`Selection::fold`] and [`Selection::last`] have no effect.
pub struct Live {
    walker: Walker,
    visitor: Boxed,
}

impl Live {
    /// `symbols` are those of the chunks so far.
    pub fn new(selection: Selection, symbols: &Symbols, visitor: Box<dyn Visitor + Send>) -> Self {
        let (mut walker, mut visitor) = (Walker::new(selection, Choice::default()), Boxed(visitor));
        walker.forgive();
        walker.learn(symbols, &mut visitor);
        Self { walker, visitor }
    }

    /// Takes the next chunk. `symbols` must have had it added, with [`Symbols::add`].
    pub fn take(&mut self, chunk: &Chunk, symbols: &Symbols) -> io::Result<()> {
        match chunk.content() {
            Content::Symbols => self.walker.learn(symbols, &mut self.visitor),
            Content::Records(body) if !self.walker.take_body(body, &mut self.visitor)? => {
                return Err(io::Error::other("the trace holds an impossible record"));
            }
            Content::Summary(summary) => return self.walker.finish(Nanos(summary.end_ns), &mut self.visitor),
            _ => {}
        }
        self.visitor.flush()
    }

    /// Ends the walk early, with the calls in progress left open.
    pub fn stop(mut self) -> io::Result<()> {
        self.walker.finish(Nanos(0), &mut self.visitor)
    }
}

struct Boxed(Box<dyn Visitor + Send>);

impl Visitor for Boxed {
    fn symbols(&mut self, symbols: &Symbols) {
        self.0.symbols(symbols);
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.0.enter(call)
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        self.0.leave(call, close)
    }

    fn branch(&mut self, branch: &Branch, inside: Option<&Call>) -> io::Result<()> {
        self.0.branch(branch, inside)
    }

    fn note(&mut self, time: Nanos, note: Note<'_>) -> io::Result<()> {
        self.0.note(time, note)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
