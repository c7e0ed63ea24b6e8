//! Looks at the calls and events that go through a sieve.

use std::io;

use rustc_hash::{FxHashMap, FxHashSet};

use super::condition::{Datum, Subject};
use super::hold::Standing;
use super::{Keep, Trigger};
use crate::pattern::{Pattern, names_event};
use crate::value::Occurrence;
use crate::{
    Call, Close, Ending, Event, Identity, Kind, Moment, Nanos, Record, Selection, Symbols, TaskId, TriggerHit, Visitor,
};

#[derive(Default)]
struct Task {
    identity: Option<Identity>,
    /// Whether it passes the tests of a [`Keep`] that concern tasks.
    is_wanted: bool,
    /// Whether its latest outermost call has failed, and how long that took if it has ended.
    has_failed: bool,
    duration: Nanos,
}

pub struct Judge {
    keep: Keep,
    triggers: Vec<Trigger>,
    symbols: Symbols,
    /// For each symbol, the indices of the triggers that name it.
    triggers_by_symbol: Vec<Vec<usize>>,
    tasks: FxHashMap<TaskId, Task>,
    by_pid: FxHashMap<u32, TaskId>,
    /// The pids of the guest's command and its descendants.
    command_pids: FxHashSet<u32>,
    fired: Vec<(usize, TriggerHit)>,
}

impl Judge {
    pub fn new(keep: Keep, triggers: Vec<Trigger>) -> Self {
        Self {
            keep,
            triggers,
            symbols: Symbols::default(),
            triggers_by_symbol: Vec::new(),
            tasks: FxHashMap::default(),
            by_pid: FxHashMap::default(),
            command_pids: FxHashSet::default(),
            fired: Vec::new(),
        }
    }

    pub fn triggers(&self) -> &[Trigger] {
        &self.triggers
    }

    /// Returns the triggers that the last record has fired, each with its index.
    pub fn take_fired(&mut self) -> Vec<(usize, TriggerHit)> {
        std::mem::take(&mut self.fired)
    }

    fn wants(&self, identity: Option<Identity>) -> bool {
        let Keep { comms, only_command, .. } = &self.keep;
        let Some(Identity { pid, comm }) = identity else { return comms.is_empty() && !only_command };
        (comms.is_empty() || comms.iter().any(|pattern| comm.is_named_by(pattern)))
            && (!only_command || self.command_pids.contains(&pid))
    }

    fn task(&mut self, id: TaskId) -> &mut Task {
        let is_wanted = self.wants(None);
        self.tasks.entry(id).or_insert_with(|| Task { is_wanted, ..Task::default() })
    }

    /// Follows the tasks through a record that is about to be walked. Returns the task that it wakes, if any.
    pub fn note_record(&mut self, record: &Record) -> Option<TaskId> {
        match record.kind {
            Kind::Wakeup(pid) => return self.by_pid.get(&pid).copied(),
            Kind::Name(identity) => {
                let is_wanted = self.wants(Some(identity));
                let task = self.task(record.task);
                (task.identity, task.is_wanted) = (Some(identity), is_wanted);
                self.by_pid.insert(identity.pid, record.task);
            }
            Kind::NewTask(pid) => {
                let parent = self.tasks.get(&record.task).and_then(|task| task.identity);
                if record.task == TaskId(0) || parent.is_some_and(|parent| self.command_pids.contains(&parent.pid)) {
                    self.command_pids.insert(pid);
                } else {
                    self.command_pids.remove(&pid);
                }
                // If the boot is recorded, the command has had records before it is known for what it is.
                if let Some(&id) = self.by_pid.get(&pid) {
                    let identity = self.task(id).identity;
                    self.task(id).is_wanted = self.wants(identity);
                }
            }
            Kind::TaskExit => {
                let pid = self.tasks.remove(&record.task)?.identity?.pid;
                if self.by_pid.get(&pid) == Some(&record.task) {
                    self.by_pid.remove(&pid);
                }
            }
            _ => {}
        }
        None
    }

    /// `elapsed` is the time since the task's outermost call began, unless that has just ended.
    pub fn standing(&self, id: TaskId, elapsed: Option<Nanos>, has_triggered: bool) -> Standing {
        let Some(task) = self.tasks.get(&id) else {
            return Standing { is_wanted: self.wants(None), ..Standing::default() };
        };
        let Task { is_wanted, has_failed, duration, .. } = *task;
        Standing { is_wanted, elapsed: elapsed.unwrap_or(duration), has_failed, has_triggered }
    }

    /// A trigger heeds only the tasks that are kept, and never the relay.
    fn may_trigger(&self, identity: Option<Identity>) -> bool {
        self.wants(identity) && Selection::default().keeps_task(identity)
    }

    fn fire(&mut self, index: usize, task: TaskId, start: Nanos, depth: usize) {
        let text = self.triggers[index].text.clone();
        self.fired.push((index, TriggerHit { text, task: task.0, start_ns: start.0, depth }));
    }

    fn is_met_by_call(&self, trigger: &Trigger, call: &Call, close: &Close) -> bool {
        let values = self.symbols.values(call);
        let result = close.result.map(|word| Datum::of_word(self.symbols[call.function].result(), word));
        trigger.is_met(&Subject { identity: close.identity, duration: Some(close.duration), result, values: &values })
    }
}

impl Visitor for Judge {
    fn symbols(&mut self, symbols: &Symbols) {
        let patterns = Vec::from_iter(self.triggers.iter().map(|trigger| Pattern::new(&trigger.pattern)));
        for symbol in symbols.iter().skip(self.triggers_by_symbol.len()) {
            self.triggers_by_symbol.push((0..patterns.len()).filter(|&index| patterns[index].names(symbol)).collect());
        }
        self.symbols = symbols.clone();
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        if call.depth == 0 {
            self.task(call.task).has_failed = false;
        }
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let symbol = &self.symbols[call.function];
        let has_failed = close.result.and_then(|word| symbol.error(word)).is_some_and(|number| {
            let numbers = &self.keep.error_numbers;
            (call.depth == 0 || symbol.is_system_call()) && (numbers.is_empty() || numbers.contains(&number))
        });
        if has_failed || call.depth == 0 {
            let task = self.task(call.task);
            task.has_failed |= has_failed;
            task.duration = close.duration;
        }

        let named = &self.triggers_by_symbol[call.function.0 as usize];
        if !named.is_empty() && close.ending != Ending::Open && self.may_trigger(close.identity) {
            let met = named.iter().copied().filter(|&index| self.is_met_by_call(&self.triggers[index], call, close));
            Vec::from_iter(met).into_iter().for_each(|index| self.fire(index, call.task, call.real_start, call.depth));
        }
        Ok(())
    }

    fn event(&mut self, moment: &Moment, event: &Event, occurrence: Option<Occurrence<'_>>) -> io::Result<()> {
        for index in 0..self.triggers.len() {
            let trigger = &self.triggers[index];
            if names_event(&trigger.pattern, &event.name) && self.may_trigger(moment.identity) {
                let values = occurrence.map(|found| [found.values(), found.fields()].concat()).unwrap_or_default();
                if trigger.is_met(&Subject { identity: moment.identity, duration: None, result: None, values: &values })
                {
                    self.fire(index, moment.task, moment.real_time, moment.depth);
                }
            }
        }
        Ok(())
    }
}
