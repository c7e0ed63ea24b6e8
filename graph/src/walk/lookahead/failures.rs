//! Finds the calls that failed, and where each error started that was passed up to a system call or to the outermost call.
//!
//! An error is followed down for as long as a direct callee returned it too. One that a caller has handled has no origin, and the same
//! error from inside a call that succeeded, such as one deep inside a `printk`, is unrelated.

use std::io;

use rustc_hash::FxHashMap;

use super::CallSet;
use crate::value::Type;
use crate::{Call, Close, Ending, Selection, SymbolId, Symbols, TaskId, Visitor};

/// The result of a function with no signature is read as a C `int`.
const ASSUMED_RESULT: Type = Type::Signed(4);

#[derive(Default)]
pub(super) struct Failures {
    pub failed: CallSet,
    /// The calls in which the errors started that were passed up.
    pub origins: CallSet,
}

/// An error that a direct callee has returned.
#[derive(Clone, Copy)]
struct ReturnedError {
    callee: SymbolId,
    number: u16,
    /// The index of the call in which the error started.
    origin: u64,
}

#[derive(Default)]
struct Frame {
    /// The latest error of each number, unless the same callee has been tried again and has succeeded.
    callee_errors: Vec<ReturnedError>,
    /// The error of the last callee, interrupts aside.
    last_error: Option<ReturnedError>,
}

pub(super) struct FailureFinder<'a> {
    symbols: &'a Symbols,
    selection: &'a Selection,
    tasks: FxHashMap<TaskId, Vec<Frame>>,
    pub found: Failures,
}

impl<'a> FailureFinder<'a> {
    pub fn new(symbols: &'a Symbols, selection: &'a Selection) -> Self {
        Self { symbols, selection, tasks: FxHashMap::default(), found: Failures::default() }
    }

    /// Returns the error that a call hands to its caller.
    fn error_of(&mut self, call: &Call, close: &Close, frame: &Frame) -> Option<ReturnedError> {
        let (symbol, callee) = (&self.symbols[call.function], call.function);
        let passed_on = |number| frame.callee_errors.iter().copied().find(|error| error.number == number);
        let error = if close.ending == Ending::Open {
            // The trace has ended with the error on its way up, as it does at a trigger.
            frame.last_error?
        } else if symbol.signature.is_some() {
            let number = symbol.error(close.result?).filter(|&number| self.selection.keeps_error(number))?;
            self.found.failed.insert(call.index);
            passed_on(number).unwrap_or(ReturnedError { callee, number, origin: call.index })
        } else {
            // A function with no signature is not known to have failed, but it can pass a callee's error on.
            passed_on(ASSUMED_RESULT.error(close.result?)?)?
        };
        Some(ReturnedError { callee, ..error })
    }
}

impl Visitor for FailureFinder<'_> {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.tasks.entry(call.task).or_default().push(Frame::default());
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let frame = self.tasks.entry(call.task).or_default().pop().unwrap_or_default();
        let error = self.error_of(call, close, &frame);
        if let Some(error) = error
            && (call.depth == 0 || self.symbols[call.function].is_system_call())
        {
            self.found.origins.insert(error.origin);
        }

        let Some(parent) = self.tasks.get_mut(&call.task).and_then(|frames| frames.last_mut()) else {
            self.tasks.remove(&call.task);
            return Ok(());
        };
        parent.callee_errors.retain(|earlier| match error {
            Some(error) => earlier.number != error.number,
            None => earlier.callee != call.function,
        });
        parent.callee_errors.extend(error);
        if !call.irq || error.is_some() {
            parent.last_error = error;
        }
        Ok(())
    }
}
