//! Finds the calls that repeat the call before them, callees included.
//!
//! Calls are compared by a hash of their function, values and callees. An interrupt does not make calls differ, and does
//! not end a run of equal calls.

use std::hash::BuildHasher;
use std::io;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::call_set::{CallCounts, CallSet};
use crate::{Call, Close, Nanos, Note, TaskId, Visitor};

#[derive(Default)]
pub(super) struct Repeats {
    /// The calls that repeat an earlier one.
    pub folded: CallSet,
    /// The number of repeats, by the index of the first call of each run.
    pub counts: CallCounts,
}

/// Equal calls in a row.
struct Run {
    hash: u64,
    first_index: u64,
    last_index: u64,
    repeats: u64,
}

impl Repeats {
    fn end_run(&mut self, run: Option<Run>) {
        if let Some(Run { first_index, repeats: repeats @ 1.., .. }) = run {
            self.counts.insert(first_index, repeats);
        }
    }

    fn end_level(&mut self, level: Level) {
        self.end_run(level.latest_calls);
        self.end_run(level.latest_interrupts);
    }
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

pub(super) struct RepeatFinder {
    /// A repeat has to end within this many calls of the entry of the call before it.
    reach: u64,
    /// Each task's levels, starting with the one outside all of its calls.
    tasks: FxHashMap<TaskId, Vec<Level>>,
    found: Repeats,
}

impl RepeatFinder {
    pub fn new(reach: u64) -> Self {
        Self { reach, tasks: FxHashMap::default(), found: Repeats::default() }
    }

    pub fn finish(mut self) -> Repeats {
        self.tasks.into_values().flatten().for_each(|level| self.found.end_level(level));
        self.found.counts.sort();
        self.found
    }
}

impl Visitor for RepeatFinder {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let levels = self.tasks.entry(call.task).or_insert_with(|| vec![Level::default()]);
        levels.push(Level { is_in_irq: call.irq, ..Level::default() });
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let Some(levels) = self.tasks.get_mut(&call.task) else { return Ok(()) };
        let inside = levels.pop().unwrap_or_default();
        let callees_hash = inside.hash;
        self.found.end_level(inside);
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
            && close.calls_entered.saturating_sub(run.last_index) <= self.reach
        {
            run.repeats += 1;
            run.last_index = call.index;
            self.found.folded.insert(call.index);
        } else {
            self.found.end_run(latest.replace(Run {
                hash,
                first_index: call.index,
                last_index: call.index,
                repeats: 0,
            }));
            if !is_interrupt {
                self.found.end_run(parent.latest_interrupts.take());
            }
        }
        Ok(())
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        match note {
            Note::TaskExit(task) => {
                self.tasks.remove(&task).into_iter().flatten().for_each(|level| self.found.end_level(level));
            }
            // A call with an event inside it equals no other, so the event's time becomes its hash.
            Note::Event(moment, _) => {
                if let Some(level) = self.tasks.get_mut(&moment.task).and_then(|levels| levels.last_mut()) {
                    let unique = Level { is_in_irq: level.is_in_irq, hash: moment.real_time.0, ..Level::default() };
                    self.found.end_level(std::mem::replace(level, unique));
                }
            }
            _ => {}
        }
        Ok(())
    }
}
