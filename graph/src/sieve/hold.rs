//! Keeps back the records of each task's outermost call, until it is known whether the call is kept.

use rustc_hash::FxHashMap;

use super::Keep;
use super::output::{Class, Output, Step};
use crate::{Kind, Nanos, Record, TaskId};

/// The undecided calls of all tasks together take at most this much memory. Beyond it, the largest is kept as it is.
pub const MAX_HELD_BYTES: usize = if cfg!(test) { 4 << 10 } else { 128 << 20 };

/// How a task stands with its outermost call, just after one of its records.
#[derive(Clone, Copy, Default)]
pub struct Standing {
    /// Whether the task is one whose calls may be kept.
    pub is_wanted: bool,
    /// The corrected time since the call's entry.
    pub elapsed: Nanos,
    pub has_failed: bool,
    /// Whether a trigger has fired in the call.
    pub has_triggered: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Fate {
    /// This is also the state between calls.
    #[default]
    Undecided,
    Kept,
    Dropped,
}

#[derive(Default)]
struct Task {
    depth: usize,
    fate: Fate,
    held: Vec<Step>,
    held_bytes: usize,
    /// The standing, the time and the vCPU at its latest record.
    standing: Standing,
    time: Nanos,
    cpu: u16,
    is_off_cpu: bool,
}

pub struct Hold {
    rules: Rules,
    tasks: FxHashMap<TaskId, Task>,
    held_bytes: usize,
    kept_undecided: u64,
}

struct Rules {
    keep: Keep,
    /// Whether waits and wake-ups stay in the trace even outside the calls that are kept.
    has_wakers: bool,
}

impl Rules {
    fn qualifies(&self, standing: Standing) -> bool {
        standing.has_triggered
            || (standing.elapsed >= self.keep.min_duration && (standing.has_failed || !self.keep.errors_only))
    }

    /// Returns whether a record stays that is in no call which is kept.
    fn stays(&self, class: Class, is_in_call: bool, standing: Standing) -> bool {
        match class {
            Class::Enter | Class::Leave | Class::Value | Class::Overrun | Class::NewTask => false,
            Class::Event => standing.is_wanted,
            Class::Branch => standing.is_wanted && !is_in_call,
            Class::Stack | Class::Off | Class::On | Class::Wakeup => self.has_wakers,
            Class::BranchGap | Class::Gap | Class::Lost | Class::TaskExit | Class::Remark => true,
        }
    }
}

impl Task {
    /// Decides the call's fate, and returns the memory that this frees.
    fn decide(&mut self, fate: Fate, rules: &Rules, output: &mut Output) -> usize {
        self.fate = fate;
        let stays = |step: &Step| fate == Fate::Kept || rules.stays(step.class, true, self.standing);
        std::mem::take(&mut self.held).into_iter().filter(stays).for_each(|step| output.push(step));
        std::mem::take(&mut self.held_bytes)
    }
}

impl Hold {
    pub fn new(keep: Keep, has_wakers: bool) -> Self {
        Self { rules: Rules { keep, has_wakers }, tasks: FxHashMap::default(), held_bytes: 0, kept_undecided: 0 }
    }

    pub fn kept_undecided(&self) -> u64 {
        self.kept_undecided
    }

    pub fn take(&mut self, step: Step, standing: Standing, output: &mut Output) {
        let Step { task: id, class, time, cpu, .. } = step;
        let (task, rules) = (self.tasks.entry(id).or_default(), &self.rules);
        (task.standing, task.time, task.cpu) = (standing, time, cpu);
        match class {
            Class::Enter => task.depth += 1,
            Class::Off | Class::On => task.is_off_cpu = class == Class::Off,
            _ => {}
        }

        // The values of an outermost call come just before its entry.
        let is_in_call = task.depth > 0 || class == Class::Value;
        if is_in_call && task.fate == Fate::Undecided {
            task.held_bytes += step.bytes();
            self.held_bytes += step.bytes();
            task.held.push(step);
        } else if task.fate == Fate::Kept || rules.stays(class, is_in_call, standing) {
            output.push(step);
        }

        if task.depth > 0 && task.fate == Fate::Undecided {
            let is_over = class == Class::Leave && task.depth == 1;
            if class == Class::Enter && task.depth == 1 && !standing.is_wanted {
                self.held_bytes -= task.decide(Fate::Dropped, rules, output);
            } else if rules.qualifies(standing) {
                self.held_bytes -= task.decide(Fate::Kept, rules, output);
            } else if is_over {
                self.held_bytes -= task.decide(Fate::Dropped, rules, output);
            }
        }
        if class == Class::Leave {
            task.depth = task.depth.saturating_sub(1);
            if task.depth == 0 {
                task.fate = Fate::Undecided;
            }
        } else if class == Class::TaskExit {
            self.tasks.remove(&id);
        }
        if self.held_bytes > MAX_HELD_BYTES {
            self.make_room(time, output);
        }
    }

    /// A wake-up and the wait that it ends may be let through at different times, so the wait gets a record of its own for it.
    pub fn note_wakeup(&mut self, woken: TaskId, time: Nanos, output: &mut Output) {
        if let Some(task) = self.tasks.get(&woken).filter(|task| task.is_off_cpu && self.rules.keep.holds_back()) {
            let standing = Standing { elapsed: task.standing.elapsed.plus(time.since(task.time)), ..task.standing };
            self.take(Step::added(&Record::new(time, task.cpu, woken, Kind::Runnable)), standing, output);
        }
    }

    #[cold]
    fn make_room(&mut self, time: Nanos, output: &mut Output) {
        let in_calls = self.tasks.values_mut().filter(|task| task.depth > 0);
        let Some(largest) = in_calls.max_by_key(|task| task.held_bytes) else { return };
        self.held_bytes -= largest.decide(Fate::Kept, &self.rules, output);
        self.kept_undecided += 1;
        let text =
            "the call that is open above is kept whether or not it qualifies, since it is too large to hold back";
        output.push(Step::added(&Record::new(time, largest.cpu, TaskId(0), Kind::Change(text.into()))));
    }

    /// Lets through the undecided calls that qualify by the time `end`, and then those of the tasks that pass `is_kept`.
    pub fn end(&mut self, end: Nanos, is_kept: impl Fn(TaskId) -> bool, output: &mut Output) {
        let mut undecided =
            Vec::from_iter(self.tasks.iter_mut().filter(|(_, task)| task.depth > 0 && !task.held.is_empty()));
        undecided.sort_unstable_by_key(|(id, task)| (is_kept(**id), task.time, **id));
        for (&id, task) in undecided {
            let standing = Standing { elapsed: task.standing.elapsed.plus(end.since(task.time)), ..task.standing };
            let fate = if is_kept(id) || self.rules.qualifies(standing) { Fate::Kept } else { Fate::Dropped };
            self.held_bytes -= task.decide(fate, &self.rules, output);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::Encoding;
    use crate::{Ending, Location, Origin, SymbolId};

    #[test]
    fn call_that_outgrows_the_limit_is_kept_whole_and_counted() {
        let (mut hold, mut output) =
            (Hold::new(Keep { errors_only: true, ..Keep::default() }, false), Output::default());
        let caller = Location { symbol: None, offset: 0 };
        let enter = Kind::Enter { function: SymbolId(0), caller, irq: false, origin: Origin::Probe };
        let mut take = |task, is_entry| {
            let (kind, encoding) = match is_entry {
                true => (enter.clone(), Encoding::Enter { site: 0, irq: false }),
                false => (Kind::Leave(Ending::Returned), Encoding::Return),
            };
            let step = Step::new(&Record::new(Nanos(1), 0, TaskId(task), kind), encoding);
            hold.take(step, Standing { is_wanted: true, ..Standing::default() }, &mut output);
            assert!(hold.held_bytes <= MAX_HELD_BYTES);
        };
        take(1, true);
        take(2, true);
        (0..2000).for_each(|number| take(2, number % 2 == 0));
        take(2, false);
        take(1, false);
        assert_eq!((output.counts.calls, hold.kept_undecided, hold.held_bytes), (1001, 1, 0));
    }
}
