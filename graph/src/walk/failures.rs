//! Finds the calls that failed, and where the error of each outermost one started.
//!
//! An error is followed down for as long as a direct callee returned it too. The same error from inside a call that
//! succeeded, as from the depths of a `printk`, has nothing to do with it.

use std::io;

use rustc_hash::FxHashMap;

use super::choice::Calls;
use super::{Call, Close, Visitor};
use crate::value::Type;
use crate::{Symbols, TaskId};

#[derive(Default)]
struct Frame {
    /// For each error that a direct callee has returned: where the latest such started.
    returned: Vec<(u16, u64)>,
    /// The origins that count unless this call, or one around it, fails.
    pending: Vec<u64>,
}

pub struct Failures<'a> {
    symbols: &'a Symbols,
    tasks: FxHashMap<TaskId, Vec<Frame>>,
    pub failed: Calls,
    pub origins: Calls,
}

impl<'a> Failures<'a> {
    pub fn new(symbols: &'a Symbols) -> Self {
        Self { symbols, tasks: FxHashMap::default(), failed: Calls::default(), origins: Calls::default() }
    }
}

impl Visitor for Failures<'_> {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.tasks.entry(call.task).or_default().push(Frame::default());
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let (frames, symbol) = (self.tasks.entry(call.task).or_default(), &self.symbols[call.function]);
        let Frame { returned, mut pending } = frames.pop().unwrap_or_default();
        let from_callee = |error: u16| returned.iter().copied().find(|it| it.0 == error);
        let passed_on = match close.result.and_then(|word| symbol.error(word)) {
            Some(error) => {
                let (error, origin) = from_callee(error).unwrap_or((error, call.index));
                self.failed.insert(call.index);
                pending = vec![origin];
                Some((error, origin))
            }
            // A function with no type is not known to have failed, but it can pass an error on.
            None => close
                .result
                .filter(|_| symbol.signature.is_none())
                .and_then(|word| from_callee(Type::Signed(4).error(word)?)),
        };
        if let Some(parent) = frames.last_mut() {
            parent.returned.retain(|known| passed_on.is_none_or(|(error, _)| error != known.0));
            parent.returned.extend(passed_on);
            parent.pending.extend(pending);
        } else {
            pending.into_iter().for_each(|origin| self.origins.insert(origin));
            self.tasks.remove(&call.task);
        }
        Ok(())
    }
}
