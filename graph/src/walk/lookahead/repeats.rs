//! Finds the calls that repeat the call before them, callees included.
//!
//! Calls are compared by a hash of their function, values and callees. An interrupt does not make calls differ, and does
//! not end a run of equal calls.

use std::hash::BuildHasher;
use std::io;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::CallSet;
use crate::{Call, Close, Nanos, Note, TaskId, Visitor};

#[derive(Clone, Default)]
pub(super) struct Repeats {
    /// The calls that repeat an earlier one.
    pub folded: CallSet,
    /// The number of repeats, by the index of the first call of each run.
    pub counts: FxHashMap<u64, u64>,
}

/// Equal calls in a row.
#[derive(Clone, Copy)]
struct Run {
    hash: u64,
    first_index: u64,
}

/// What has happened directly inside one open call, or outside all of a task's calls.
#[derive(Default)]
struct Level {
    is_in_irq: bool,
    /// The hash of the callees so far.
    hash: u64,
    latest_calls: Option<Run>,
    latest_interrupts: Option<Run>,
}

#[derive(Default)]
pub(super) struct RepeatFinder {
    /// Each task's levels, starting with the one outside all of its calls.
    tasks: FxHashMap<TaskId, Vec<Level>>,
    pub found: Repeats,
}

impl Visitor for RepeatFinder {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let levels = self.tasks.entry(call.task).or_insert_with(|| vec![Level::default()]);
        levels.push(Level { is_in_irq: call.irq, ..Level::default() });
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let Some(levels) = self.tasks.get_mut(&call.task) else { return Ok(()) };
        let callees_hash = levels.pop().unwrap_or_default().hash;
        let Some(parent) = levels.last_mut() else { return Ok(()) };
        let outcome = (close.ending as u8, close.result, close.overruns);
        let values = (&call.arguments, &call.values, &call.return_values);
        let hash = FxBuildHasher.hash_one((callees_hash, call.function, values, outcome));

        let is_interrupt = call.irq && !parent.is_in_irq;
        if !is_interrupt {
            parent.hash = FxBuildHasher.hash_one((parent.hash, hash));
        }
        let latest = if is_interrupt { &mut parent.latest_interrupts } else { &mut parent.latest_calls };
        if let Some(run) = latest
            && run.hash == hash
        {
            *self.found.counts.entry(run.first_index).or_default() += 1;
            self.found.folded.insert(call.index);
        } else {
            *latest = Some(Run { hash, first_index: call.index });
            if !is_interrupt {
                parent.latest_interrupts = None;
            }
        }
        Ok(())
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        match note {
            Note::TaskExit(task) => {
                self.tasks.remove(&task);
            }
            // A call with an event inside it equals no other, so the event's time becomes its hash.
            Note::Event(moment, _) => {
                if let Some(level) = self.tasks.get_mut(&moment.task).and_then(|levels| levels.last_mut()) {
                    *level = Level { is_in_irq: level.is_in_irq, hash: moment.real_time.0, ..Level::default() };
                }
            }
            _ => {}
        }
        Ok(())
    }
}
