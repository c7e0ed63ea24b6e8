//! Pairs each wait with its wake-up, and goes on to what the waker had waited for.

use std::cmp::Reverse;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::timeline::{Absence, Timeline, Wakeup};
use super::{Rival, Wait, Waker, Who};
use crate::{Identity, Nanos, StackFrame, Symbols, TaskId, Trace};

/// A chain is followed through this many wakers. Two tasks that take turns can make one of any length.
const MAX_CHAIN_LEN: usize = 16;

#[derive(Clone, Copy)]
pub struct Chains<'a> {
    timeline: &'a Timeline,
    symbols: &'a Symbols,
    has_wakeups: bool,
    /// The number of wakers that have led here.
    len: usize,
}

impl<'a> Chains<'a> {
    pub fn new(trace: &'a Trace, timeline: &'a Timeline) -> Self {
        Self { timeline, symbols: trace.symbols(), has_wakeups: trace.header().wakeups, len: 0 }
    }

    /// Returns the parts of a task's waits that lie in `window`, longest first.
    pub fn waits(self, task: TaskId, window: Range<Nanos>) -> Vec<Wait> {
        let all = self.timeline.absences.get(&task).map_or(&[][..], Vec::as_slice);
        let first = all.partition_point(|absence| absence.end.is_some_and(|(end, _)| end <= window.start));
        let overlapping = all[first..].iter().take_while(|absence| absence.start < window.end);
        let mut waits = Vec::from_iter(overlapping.map(|absence| self.wait(absence, &window)));
        waits.sort_by_key(|wait| Reverse(wait.dur_ns));
        waits
    }

    fn wait(self, absence: &Absence, window: &Range<Nanos>) -> Wait {
        let start = absence.start.max(window.start);
        let end = absence.end.map_or(window.end, |(end, _)| end.min(window.end)).max(start);
        let wakeups = absence.pid.and_then(|pid| self.timeline.wakeups.get(&pid)).map_or(&[][..], Vec::as_slice);
        let wakeup =
            wakeups.get(wakeups.partition_point(|wakeup| wakeup.time < start)).filter(|wakeup| wakeup.time <= end);
        // A task that comes back without a wake-up was preempted. Of one that never comes back, only the wake-up could tell.
        let known = wakeup.map(|wakeup| wakeup.time).or(absence.woken.map(|time| time.clamp(start, end)));
        let woken = known.unwrap_or(if absence.end.is_some() { start } else { end });
        Wait {
            start_ns: start.0,
            dur_ns: end.since(start).0,
            blocked_ns: self.has_wakeups.then_some(woken.since(start).0),
            runnable_ns: self.has_wakeups.then_some(end.since(woken).0),
            stack: self.names(&absence.stack),
            waker: wakeup.map(|wakeup| self.waker(wakeup, start)),
            ran_instead: absence
                .end
                .filter(|_| self.has_wakeups)
                .map_or(Vec::new(), |(_, cpu)| self.rivals(cpu, woken..end)),
        }
    }

    /// Describes the waker of a wait that began at `start`.
    fn waker(self, wakeup: &Wakeup, start: Nanos) -> Waker {
        let irq = wakeup.stack.last().is_some_and(|frame| frame.irq);
        let first = wakeup.stack.iter().rposition(|frame| frame.irq != irq).map_or(0, |outer| outer + 1);
        let is_followed = !irq && self.len + 1 < MAX_CHAIN_LEN;
        let further = Self { len: self.len + 1, ..self };
        Waker {
            who: Who::new(wakeup.task, wakeup.identity),
            irq,
            time_ns: wakeup.time.0,
            stack: self.names(&wakeup.stack[if irq { first } else { 0 }..]),
            waits: if is_followed { further.waits(wakeup.task, start..wakeup.time) } else { Vec::new() },
        }
    }

    fn names(self, stack: &[StackFrame]) -> Vec<String> {
        stack.iter().rev().map(|frame| self.symbols.label(frame.function)).collect()
    }

    /// Returns the tasks that had `cpu` during `period`, longest first.
    fn rivals(self, cpu: u16, period: Range<Nanos>) -> Vec<Rival> {
        let sightings = self.timeline.sightings.get(&cpu).map_or(&[][..], Vec::as_slice);
        let first = sightings.partition_point(|sighting| sighting.time <= period.start).saturating_sub(1);
        let mut by_task = FxHashMap::<TaskId, (Nanos, Option<Identity>)>::default();
        for [earlier, later] in sightings[first..].array_windows().take_while(|[earlier, _]| earlier.time < period.end)
        {
            // A task that was running before recording began is seen first when it does something.
            let owner = if earlier.is_last || earlier.task == later.task { later } else { earlier };
            let (time, identity) = by_task.entry(owner.task).or_default();
            *time = time.plus(later.time.min(period.end).since(earlier.time.max(period.start)));
            *identity = owner.identity;
        }
        let mut rivals = Vec::from_iter(by_task.into_iter().filter(|(_, (time, _))| time.0 > 0));
        rivals.sort_unstable_by_key(|&(task, (time, _))| (Reverse(time), task));
        rivals
            .into_iter()
            .map(|(task, (time, identity))| Rival { who: Who::new(task, identity), dur_ns: time.0 })
            .collect()
    }
}
