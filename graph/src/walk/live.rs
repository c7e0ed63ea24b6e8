//! A walk over a trace that is still being recorded.

use std::io;

use super::Visitor;
use super::walker::{Stamp, Stop, Walker};
use crate::trace::{Chunk, Content, Segment};
use crate::{Nanos, Record, Selection, Symbols};

fn impossible_record() -> io::Error {
    io::Error::other("the trace holds an impossible record")
}

/// Passes every call to a visitor, one record at a time.
pub struct Stepper(Walker);

impl Default for Stepper {
    fn default() -> Self {
        Self(Walker::for_live_trace(&Selection::everything()))
    }
}

impl Stepper {
    pub fn update_symbols(&mut self, symbols: &Symbols, visitor: &mut impl Visitor) {
        self.0.update_symbols(symbols, visitor);
    }

    pub fn step(
        &mut self,
        Record { time, cost, cpu, task, kind }: Record,
        visitor: &mut impl Visitor,
    ) -> io::Result<()> {
        self.0.switch_to(task);
        match self.0.handle_record(Stamp { time, cost, cpu }, kind, visitor) {
            Ok(()) | Err(Stop::VisitorDone) => Ok(()),
            Err(Stop::VisitorFailed(error)) => Err(error),
            Err(Stop::ImpossibleRecord) => Err(impossible_record()),
        }
    }

    /// Returns the corrected time since the last record's task entered its outermost call, if it is inside any.
    pub fn elapsed_in_calls(&self) -> Option<Nanos> {
        let task = &self.0.tasks.current;
        Some(task.clock.corrected_time().since(task.frames.first()?.call.start))
    }
}

/// Passes each chunk's calls to a visitor as the chunk arrives.
///
/// It can start at any chunk, and then leaves out the calls that began earlier. It cannot look ahead, so
/// [`Selection::errors_only`], [`Selection::fold`] and [`Selection::last`] have no effect on calls.
pub struct Live {
    walker: Walker,
    visitor: Box<dyn Visitor + Send>,
    /// Whether the visitor has ended the walk through [`Visitor::is_done`].
    is_done: bool,
}

impl Live {
    /// Starts a walk. `symbols` are those of the chunks that have already gone by.
    pub fn new(selection: Selection, symbols: &Symbols, mut visitor: Box<dyn Visitor + Send>) -> Self {
        let mut walker = Walker::for_live_trace(&selection);
        walker.update_symbols(symbols, &mut *visitor);
        Self { walker, visitor, is_done: false }
    }

    /// Handles the next chunk, which must already have been added to `symbols` with [`Symbols::add`]. Does nothing once
    /// the visitor is done.
    pub fn feed(&mut self, chunk: &Chunk, symbols: &Symbols) -> io::Result<()> {
        if self.is_done {
            return Ok(());
        }
        let visitor = &mut *self.visitor;
        let walked = match chunk.content() {
            Content::Symbols => {
                self.walker.update_symbols(symbols, visitor);
                Ok(())
            }
            Content::Records(body) => match Segment::unpack(body) {
                Some(segment) => self.walker.walk_segment(&segment, visitor),
                None => Err(Stop::ImpossibleRecord),
            },
            Content::Summary(summary) => self.walker.finish(Nanos(summary.end_ns), visitor),
            Content::Other => Ok(()),
        };
        self.flush_after(walked)
    }

    /// Ends the walk before the trace has ended. The calls in progress end as open.
    pub fn stop(mut self) -> io::Result<()> {
        if self.is_done {
            return Ok(());
        }
        let walked = self.walker.finish(Nanos(0), &mut *self.visitor);
        self.flush_after(walked)
    }

    fn flush_after(&mut self, walked: Result<(), Stop>) -> io::Result<()> {
        match walked {
            Ok(()) => {}
            Err(Stop::VisitorDone) => self.is_done = true,
            Err(Stop::VisitorFailed(error)) => return Err(error),
            Err(Stop::ImpossibleRecord) => return Err(impossible_record()),
        }
        self.visitor.flush()
    }
}
