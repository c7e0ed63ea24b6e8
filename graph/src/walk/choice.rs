//! The parts of a selection that depend on what comes later in the trace, and so take a pass of their own.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::io;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::failures::Failures;
use super::{Call, Close, Note, Visitor, walk_chosen};
use crate::{Error, Nanos, Selection, TaskId, Trace};

/// Calls, by index.
#[derive(Clone, Default)]
pub struct Calls(Vec<u64>);

impl Calls {
    pub fn insert(&mut self, index: u64) {
        let word = (index / 64) as usize;
        self.0.resize(self.0.len().max(word + 1), 0);
        self.0[word] |= 1 << (index % 64);
    }

    pub fn contains(&self, index: u64) -> bool {
        self.0.get((index / 64) as usize).is_some_and(|word| word >> (index % 64) & 1 != 0)
    }
}

#[derive(Clone, Default)]
pub struct Choice {
    /// The others are hidden, but not what they call.
    pub only: Option<Calls>,
    /// Where their errors start.
    pub origins: Calls,
    /// These are left out whole.
    pub pruned: Calls,
    repeats: FxHashMap<u64, u64>,
    /// Earlier calls are shown only if they reach this one's time.
    pub first: u64,
}

impl Choice {
    pub fn of(trace: &Trace, selection: &Selection) -> Result<Self, Error> {
        let mut choice = Self::default();
        if selection.errors_only {
            let mut failed = Failures::new(trace.symbols());
            walk_chosen(trace, &Selection { max_depth: None, ..selection.clone() }, choice.clone(), &mut failed)?;
            (choice.only, choice.origins) = (Some(failed.failed), failed.origins);
        }
        if selection.fold {
            let mut repeats = Repeats { tasks: FxHashMap::default(), choice: choice.clone() };
            walk_chosen(trace, selection, choice, &mut repeats)?;
            choice = repeats.choice;
        }
        if let Some(count) = selection.last {
            let mut last = Last(count, VecDeque::new());
            walk_chosen(trace, selection, choice.clone(), &mut last)?;
            choice.first = last.1.iter().copied().min().filter(|_| last.1.len() == count).unwrap_or(0);
        }
        Ok(choice)
    }

    pub fn is_everything(&self) -> bool {
        self.only.is_none() && self.pruned.0.is_empty() && self.first == 0
    }

    pub fn repeats(&self, index: u64) -> u64 {
        self.repeats.get(&index).copied().unwrap_or(0)
    }
}

struct Last(usize, VecDeque<u64>);

impl Visitor for Last {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.1.push_back(call.index);
        if self.1.len() > self.0 {
            self.1.pop_front();
        }
        Ok(())
    }
}

/// What has happened directly inside one call, or outside all of a task's.
#[derive(Default)]
struct Level {
    /// A hash of it.
    shape: u64,
    /// The shape and index of the first of the latest run of equal calls: outside interrupts, and of interrupts.
    runs: [Option<(u64, u64)>; 2],
}

/// Finds the calls that are the same, with all that they call, as the one before. Interrupts make no difference.
struct Repeats {
    tasks: FxHashMap<TaskId, Vec<(bool, Level)>>,
    choice: Choice,
}

impl Visitor for Repeats {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let levels = self.tasks.entry(call.task).or_insert_with(|| vec![Default::default()]);
        levels.push((call.irq, Level::default()));
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let Some(levels) = self.tasks.get_mut(&call.task) else { return Ok(()) };
        let inside = levels.pop().unwrap_or_default().1.shape;
        let Some((in_irq, around)) = levels.last_mut() else { return Ok(()) };
        let outcome = (close.ending as u8, close.result, close.overruns);
        let shape = FxBuildHasher.hash_one((inside, call.function, &call.arguments, outcome));
        let is_interrupt = call.irq && !*in_irq;
        if !is_interrupt {
            around.shape = FxBuildHasher.hash_one((around.shape, shape));
        }
        match around.runs[usize::from(is_interrupt)] {
            Some((same, first)) if same == shape => {
                *self.choice.repeats.entry(first).or_default() += 1;
                self.choice.pruned.insert(call.index);
            }
            _ if is_interrupt => around.runs[1] = Some((shape, call.index)),
            _ => around.runs = [Some((shape, call.index)), None],
        }
        Ok(())
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        match note {
            Note::TaskExit(task) => _ = self.tasks.remove(&task),
            // What an event happened in is not the same as what none did.
            Note::Event(moment, _) => {
                let innermost = self.tasks.get_mut(&moment.task).and_then(|levels| levels.last_mut());
                innermost
                    .into_iter()
                    .for_each(|(_, level)| *level = Level { shape: moment.real_time.0, ..Level::default() });
            }
            _ => {}
        }
        Ok(())
    }
}
