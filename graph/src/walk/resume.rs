//! Brings a walker to where the records that it has skipped would have. A checkpoint is as untrusted as those are.

use super::Visitor;
use super::timing::TaskClock;
use super::walker::{Callee, Stamp, Stop, Walker};
use crate::trace::index::{self, EndedCall, Span, TaskState};
use crate::trace::{MAX_CPUS, MAX_TIME_NS, read_operations};
use crate::{Nanos, TaskId};

impl Walker {
    /// Takes on the `tasks` at the end of `span`. The calls that the walker already has open must be among theirs. It enters the
    /// others, with the indices that it would give next.
    pub fn resume(&mut self, span: &Span, tasks: &index::Tasks, visitor: &mut impl Visitor) -> Result<(), Stop> {
        for (&id, state) in tasks {
            self.switch_to(id);
            self.resume_task(&index::decode(state).ok_or(Stop::ImpossibleRecord)?, visitor)?;
        }
        self.calls_entered = self.calls_entered.max(span.calls);
        self.latest_time = self.latest_time.max(Nanos(span.latest_time));
        Ok(())
    }

    fn resume_task(&mut self, state: &TaskState, visitor: &mut impl Visitor) -> Result<(), Stop> {
        let known_calls = self.tasks.current.frames.len();
        let began =
            state.calls.iter().try_fold(state.time, |time, call| time.checked_sub(call.times.checked_elapsed()?));
        let is_possible = known_calls <= state.calls.len() && state.time < MAX_TIME_NS && state.cpu < MAX_CPUS;
        self.tasks.current.clock = TaskClock::at(Nanos(began.filter(|_| is_possible).ok_or(Stop::ImpossibleRecord)?));

        for (depth, call) in state.calls.iter().enumerate() {
            if depth >= known_calls {
                let is_valid = call.start <= self.tasks.current.clock.real_time().0 && call.cpu < MAX_CPUS;
                let callee = call.callee.resolve(self.symbols.call_sites());
                let (site, origin) = callee
                    .filter(|(site, _)| is_valid && site.symbols_needed() <= self.symbols.len())
                    .ok_or(Stop::ImpossibleRecord)?;
                self.name_task(call.name.map(|name| name.0));
                self.take_operations(&call.operations)?;
                let stamp = Stamp { time: Nanos(call.start), cost: Nanos(0), cpu: call.cpu };
                self.enter_rarely(stamp, Callee { site, irq: call.irq, origin }, visitor)?;
            }
            let task = &mut *self.tasks.current;
            let frame = &mut task.frames[depth];
            if frame.call.start != task.clock.corrected_time() {
                return Err(Stop::ImpossibleRecord);
            }
            frame.timer = task.clock.start_call();
            task.clock.skip(&mut frame.timer, &call.times, frame.call.irq, &self.correction);
        }

        self.name_task(state.name.map(|name| name.0));
        self.tasks.current.cpu = state.cpu;
        self.tasks.current.clock.set_off_cpu(state.is_off_cpu);
        Ok(())
    }

    /// Ends one of the walker's open calls as a later checkpoint says. The calls around it have the right times again only at their
    /// own ends, or after [`Self::resume`].
    pub fn end_call(&mut self, ended: &EndedCall, visitor: &mut impl Visitor) -> Result<(), Stop> {
        self.switch_to(TaskId(ended.task));
        self.name_task(ended.name.map(|name| name.0));
        self.take_operations(&ended.operations)?;

        let task = &mut *self.tasks.current;
        let is_possible =
            task.frames.len().checked_sub(1) == Some(ended.depth) && ended.time < MAX_TIME_NS && ended.cpu < MAX_CPUS;
        let frame = task.frames.last_mut().filter(|_| is_possible).ok_or(Stop::ImpossibleRecord)?;
        let began = ended.times.checked_elapsed().and_then(|elapsed| ended.time.checked_sub(elapsed));
        let at_entry = began.and_then(|began| TaskClock::at_entry(Nanos(began), frame.call.start));
        (task.clock, frame.timer) = at_entry.ok_or(Stop::ImpossibleRecord)?;
        task.clock.skip(&mut frame.timer, &ended.times, frame.call.irq, &self.correction);
        task.cpu = ended.cpu;
        let end = task.clock.corrected_time();
        self.close_rarely(end, ended.ending, visitor)
    }

    fn take_operations(&mut self, operations: &[u8]) -> Result<(), Stop> {
        let kinds = read_operations(operations, self.symbols.len()).ok_or(Stop::ImpossibleRecord)?;
        kinds.into_iter().for_each(|kind| self.take_values(kind));
        Ok(())
    }
}
