//! Finds the times in which a task was off its CPU although it could have run.
//!
//! A wake-up is a record of the task that made it, which may be in another stream or span than the task that it wakes. Readers take
//! those in any order. So the store pairs them as it writes, and puts the results in chunks of their own.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::index::Digest;
use crate::{Call, Close, Kind, Nanos, TaskId};

/// What a record says about a task's place in the scheduler.
#[derive(Clone, Copy, Debug)]
pub enum Transition {
    Off,
    On,
    Runnable,
    /// The task wakes the one with this pid.
    Wakes(u32),
    HasPid(u32),
    Exits,
}

impl Transition {
    pub fn of(kind: &Kind) -> Option<Self> {
        Some(match *kind {
            Kind::Off => Self::Off,
            Kind::On => Self::On,
            Kind::Runnable => Self::Runnable,
            Kind::Wakeup(pid) => Self::Wakes(pid),
            Kind::Name(identity) => Self::HasPid(identity.pid),
            Kind::TaskExit => Self::Exits,
            _ => return None,
        })
    }
}

/// A [`Transition`], with the order and the time of its record.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub order: u64,
    pub time: u64,
    pub task: TaskId,
    pub transition: Transition,
}

/// One wait for a CPU, which ends when the task is back on one. The order of these fields is part of the trace's format.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Delay {
    task: u32,
    end: u64,
    len: u64,
}

#[derive(Clone, Copy)]
struct Absence {
    since: u64,
    woken: Option<u64>,
}

/// Follows which tasks are off their CPUs, and which of those have been woken.
#[derive(Default)]
pub struct RunQueue {
    absent: FxHashMap<TaskId, Absence>,
    pids: FxHashMap<TaskId, u32>,
    by_pid: FxHashMap<u32, TaskId>,
}

impl RunQueue {
    /// Takes in one segment, and returns the delays that end in it. A task that comes back without a wake-up was preempted, and so
    /// was runnable all along.
    pub fn absorb(&mut self, digests: &[Arc<Digest>]) -> Vec<Delay> {
        let mut marks = Vec::from_iter(digests.iter().flat_map(|digest| &digest.marks));
        marks.sort_by_key(|mark| mark.order);
        marks.into_iter().filter_map(|mark| self.take(mark)).collect()
    }

    /// Returns the delays of the tasks that have been woken, and are still waiting for a CPU when the trace ends.
    pub fn finish(&self, end: u64) -> Vec<Delay> {
        let delay = |(task, absence): (&TaskId, &Absence)| {
            Some(Delay { task: task.0, end, len: end.saturating_sub(absence.woken?) })
        };
        self.absent.iter().filter_map(delay).collect()
    }

    fn take(&mut self, &Mark { time, task, transition, .. }: &Mark) -> Option<Delay> {
        match transition {
            Transition::Off => _ = self.absent.insert(task, Absence { since: time, woken: None }),
            Transition::On => {
                let Absence { since, woken } = self.absent.remove(&task)?;
                return Some(Delay { task: task.0, end: time, len: time.saturating_sub(woken.unwrap_or(since)) });
            }
            Transition::Runnable => self.wake(task, time),
            Transition::Wakes(pid) => self.wake(*self.by_pid.get(&pid)?, time),
            Transition::HasPid(pid) => {
                self.forget_pid(task);
                self.pids.insert(task, pid);
                self.by_pid.insert(pid, task);
            }
            Transition::Exits => {
                self.absent.remove(&task);
                self.forget_pid(task);
            }
        }
        None
    }

    fn wake(&mut self, task: TaskId, time: u64) {
        if let Some(absence) = self.absent.get_mut(&task).filter(|absence| absence.since <= time) {
            absence.woken.get_or_insert(time);
        }
    }

    fn forget_pid(&mut self, task: TaskId) {
        if let Some(pid) = self.pids.remove(&task).filter(|pid| self.by_pid.get(pid) == Some(&task)) {
            self.by_pid.remove(&pid);
        }
    }

    /// Returns when a task that is off its CPU was woken, if it has been.
    pub fn woken(&self, task: TaskId) -> Option<Nanos> {
        self.absent.get(&task)?.woken.map(Nanos)
    }
}

/// All of a trace's delays. Clones are cheap.
#[derive(Clone, Default)]
pub struct Delays {
    /// For each of a task's delays, its end and the sum of the lengths up to it.
    by_task: Arc<FxHashMap<TaskId, Vec<(u64, u64)>>>,
}

impl Delays {
    pub fn add(&mut self, Delay { task, end, len }: Delay) {
        let delays = Arc::make_mut(&mut self.by_task).entry(TaskId(task)).or_default();
        let (last_end, sum) = delays.last().copied().unwrap_or_default();
        delays.push((end.max(last_end), sum.saturating_add(len)));
    }

    /// Returns the part of [`Close::asleep`] in which the call's task was runnable.
    #[inline]
    pub fn runnable(&self, call: &Call, close: &Close) -> Nanos {
        if close.asleep == Nanos(0) {
            return Nanos(0);
        }
        let delays = self.by_task.get(&call.task).map_or(&[][..], Vec::as_slice);
        let sum_until = |time: Nanos| {
            delays[..delays.partition_point(|&(end, _)| end <= time.0)].last().map_or(Nanos(0), |&(_, sum)| Nanos(sum))
        };
        sum_until(close.real_end).since(sum_until(call.real_start)).min(close.asleep)
    }
}
