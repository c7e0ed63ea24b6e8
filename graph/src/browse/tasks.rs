//! The list of a trace's tasks.

use std::io;

use rustc_hash::FxHashMap;

use super::Spot;
use crate::trace::Order;
use crate::walk::{Analysis, PlainCalls, Run, analyse};
use crate::{Call, Close, Error, Identity, Nanos, Note, Selection, TaskId, Trace, Visitor};

/// One task that has calls or events.
#[derive(Clone, Debug)]
pub struct TaskRow {
    /// Its first row.
    pub first: Spot,
    /// The last pid and name that it had.
    pub identity: Option<Identity>,
    /// The number of its calls.
    pub calls: u64,
    /// The time that its outermost calls spent on the CPU.
    pub on_cpu: Nanos,
    /// The real time as of which it had that name.
    last_seen: Nanos,
}

impl TaskRow {
    fn merge(&mut self, other: &Self) {
        self.first.start = self.first.start.min(other.first.start);
        if other.last_seen >= self.last_seen {
            (self.identity, self.last_seen) = (other.identity, other.last_seen);
        }
        self.calls += other.calls;
        self.on_cpu = self.on_cpu.plus(other.on_cpu);
    }
}

#[derive(Default)]
struct Collector {
    rows: FxHashMap<TaskId, TaskRow>,
    /// The task of the latest plain calls, and how many of those its row does not have yet.
    plain_calls: (TaskId, u64),
}

impl Collector {
    fn add(&mut self, row: TaskRow) {
        self.rows.entry(row.first.task).and_modify(|known| known.merge(&row)).or_insert(row);
    }

    fn count_plain_calls(&mut self, next: TaskId) {
        let (task, calls) = std::mem::replace(&mut self.plain_calls, (next, 0));
        self.rows.entry(task).and_modify(|row| row.calls += calls);
    }
}

fn sighting(task: TaskId, time: Nanos, identity: Option<Identity>) -> TaskRow {
    TaskRow { first: Spot { task, start: time, depth: 0 }, identity, calls: 0, on_cpu: Nanos(0), last_seen: time }
}

impl Visitor for Collector {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        if call.depth == 0 {
            self.add(sighting(call.task, call.real_start, call.identity));
        }
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let on_cpu = if call.depth == 0 { close.duration.since(close.asleep) } else { Nanos(0) };
        self.add(TaskRow { calls: 1, on_cpu, ..sighting(call.task, close.real_end, close.identity) });
        Ok(())
    }

    fn note(&mut self, time: Nanos, note: Note<'_>) -> io::Result<()> {
        if let Note::Event(moment, _) = note {
            self.add(sighting(moment.task, time, moment.identity));
        }
        Ok(())
    }
}

impl PlainCalls for Collector {
    const ORDER: Order = Order::ByTask;

    fn begin_run(&mut self, run: Run<'_>) -> bool {
        if run.task != self.plain_calls.0 {
            self.count_plain_calls(run.task);
        }
        true
    }

    #[inline(always)]
    fn close(&mut self, _: u32, _: Nanos, _: Nanos) -> io::Result<()> {
        self.plain_calls.1 += 1;
        Ok(())
    }
}

impl Analysis for Collector {
    fn forget_open_calls(&mut self) {
        self.count_plain_calls(TaskId(0));
    }

    fn merge(&mut self, other: Self) {
        other.rows.into_values().for_each(|row| self.add(row));
    }
}

/// Returns every task, the relay too, in the order of their first rows.
pub fn task_rows(trace: &Trace) -> Result<Vec<TaskRow>, Error> {
    let mut collector = analyse(trace, &Selection::everything(), Collector::default)?;
    collector.forget_open_calls();
    let mut rows = Vec::from_iter(collector.rows.into_values());
    rows.sort_unstable_by_key(|row| (row.first.start, row.first.task));
    Ok(rows)
}
