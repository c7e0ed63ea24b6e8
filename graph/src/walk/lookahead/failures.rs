//! Finds the calls that failed, and where the error of each outermost failure started.
//!
//! An error is followed down for as long as a direct callee returned it too. The same error from inside a call that
//! succeeded, such as one deep inside a `printk`, is unrelated.

use std::io;

use rustc_hash::FxHashMap;

use super::CallSet;
use crate::value::Type;
use crate::{Call, Close, Symbols, TaskId, Visitor};

/// The result of a function with no signature is read as a C `int`.
const ASSUMED_RESULT: Type = Type::Signed(4);

#[derive(Default)]
pub(super) struct Failures {
    pub failed: CallSet,
    /// The calls in which the errors of outermost failures started.
    pub origins: CallSet,
}

#[derive(Clone, Copy)]
struct ReturnedError {
    number: u16,
    /// The index of the call in which the error started.
    origin: u64,
}

#[derive(Default)]
struct Frame {
    /// The latest error of each number that a direct callee has returned.
    callee_errors: Vec<ReturnedError>,
    /// The origins of the failures inside this call. They are dropped if this call, or one around it, fails too.
    pending_origins: Vec<u64>,
}

impl Frame {
    fn callee_error(&self, number: u16) -> Option<ReturnedError> {
        self.callee_errors.iter().copied().find(|error| error.number == number)
    }
}

pub(super) struct FailureFinder<'a> {
    symbols: &'a Symbols,
    tasks: FxHashMap<TaskId, Vec<Frame>>,
    pub found: Failures,
}

impl<'a> FailureFinder<'a> {
    pub fn new(symbols: &'a Symbols) -> Self {
        Self { symbols, tasks: FxHashMap::default(), found: Failures::default() }
    }
}

impl Visitor for FailureFinder<'_> {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.tasks.entry(call.task).or_default().push(Frame::default());
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let symbol = &self.symbols[call.function];
        let frames = self.tasks.entry(call.task).or_default();
        let mut frame = frames.pop().unwrap_or_default();

        let mut returned = None;
        if let Some(number) = close.result.and_then(|word| symbol.error(word)) {
            let error = frame.callee_error(number).unwrap_or(ReturnedError { number, origin: call.index });
            self.found.failed.insert(call.index);
            frame.pending_origins = vec![error.origin];
            returned = Some(error);
        } else if symbol.signature.is_none()
            && let Some(number) = close.result.and_then(|word| ASSUMED_RESULT.error(word))
        {
            // A function with no signature is not known to have failed, but it can pass a callee's error on.
            returned = frame.callee_error(number);
        }

        if let Some(parent) = frames.last_mut() {
            if let Some(error) = returned {
                parent.callee_errors.retain(|earlier| earlier.number != error.number);
                parent.callee_errors.push(error);
            }
            parent.pending_origins.extend(frame.pending_origins);
        } else {
            for origin in frame.pending_origins {
                self.found.origins.insert(origin);
            }
            self.tasks.remove(&call.task);
        }
        Ok(())
    }
}
