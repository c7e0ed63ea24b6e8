//! Gathers every task's waits and wake-ups during one call, and which task had each vCPU.

use std::cmp::Reverse;
use std::io;
use std::ops::RangeInclusive;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::SelfTime;
use crate::trace::Order;
use crate::walk::{Phase, PlainCalls, Run, SpanVisitor, spans_between, walk_spans};
use crate::{
    Call, Close, Error, Identity, Moment, Nanos, Note, Selection, StackFrame, SymbolId, Symbols, TaskId, Trace, Visitor,
};

const MAX_BUSIEST_FUNCTIONS: usize = 5;

/// Open calls, outermost first.
pub type Stack = Rc<[StackFrame]>;

/// A task's time off its CPU.
pub struct Absence {
    /// This is 0 if the task left before the part of the trace that was read.
    pub start: Nanos,
    /// The time and the vCPU at which the task came back, unless that was after the part that was read.
    pub end: Option<(Nanos, u16)>,
    /// When it was woken, if the trace says so apart from the wake-up.
    pub woken: Option<Nanos>,
    pub pid: Option<u32>,
    pub stack: Stack,
}

pub struct Wakeup {
    pub time: Nanos,
    pub task: TaskId,
    pub identity: Option<Identity>,
    pub stack: Stack,
}

/// A moment at which a task is known to have been on a vCPU.
#[derive(Clone, Copy)]
pub struct Sighting {
    pub time: Nanos,
    pub task: TaskId,
    pub identity: Option<Identity>,
    /// Whether it left the vCPU then.
    pub is_last: bool,
}

/// Each list is in order of time.
#[derive(Default)]
pub struct Timeline {
    pub absences: FxHashMap<TaskId, Vec<Absence>>,
    /// By the pid that is woken.
    pub wakeups: FxHashMap<u32, Vec<Wakeup>>,
    pub sightings: FxHashMap<u16, Vec<Sighting>>,
    /// The self time on the CPU of the call itself and of those inside it, interrupts aside.
    self_times: FxHashMap<SymbolId, Nanos>,
}

#[derive(Default)]
struct Task {
    frames: Vec<StackFrame>,
    /// The stack that the trace has given for its next switch or wake-up.
    given_stack: Option<Stack>,
    absence: Option<Absence>,
    /// Whether it has done anything during the call. What came before that depends on where the reading began.
    has_been_seen: bool,
}

struct Collector<'a> {
    target: &'a Call,
    window: RangeInclusive<Nanos>,
    phase: Phase,
    is_inside_target: bool,
    /// Whether the current run of plain calls adds to the self times.
    counts_run: bool,
    tasks: FxHashMap<TaskId, Task>,
    /// Each task's first sighting and its vCPU, unless it was in a call or is back from a known absence.
    arrivals: Vec<(Sighting, u16)>,
    stacks: FxHashSet<Stack>,
    timeline: Timeline,
}

impl Timeline {
    pub fn around(trace: &Trace, call: &Call, close: &Close) -> Result<Self, Error> {
        let mut spans = spans_between(trace, call.real_start, close.real_end);
        if trace.header().wakers {
            // A checkpoint does not hold the stacks that are given for tasks which are waiting.
            spans.start = 0;
        }
        let mut collector = Collector {
            target: call,
            window: call.real_start..=close.real_end,
            phase: Phase::Before,
            is_inside_target: false,
            counts_run: false,
            tasks: FxHashMap::default(),
            arrivals: Vec::new(),
            stacks: FxHashSet::default(),
            timeline: Self::default(),
        };
        walk_spans(trace, &Selection::everything(), spans, &mut collector)?;

        let Collector { mut timeline, tasks, arrivals, .. } = collector;
        for (id, absence) in tasks.into_iter().filter_map(|(id, task)| Some((id, task.absence?))) {
            timeline.absences.entry(id).or_default().push(absence);
        }
        timeline.wakeups.values_mut().for_each(|wakeups| wakeups.sort_by_key(|wakeup| wakeup.time));
        timeline.sightings.values_mut().for_each(|sightings| sightings.sort_by_key(|sighting| sighting.time));
        arrivals.into_iter().for_each(|(first, cpu)| _ = timeline.add_first_absence(first, cpu));
        Ok(timeline)
    }

    /// A task that is woken before it is first seen has waited in no recorded call, as a worker has that was idle when recording began.
    fn add_first_absence(&mut self, first: Sighting, cpu: u16) -> Option<()> {
        let pid = first.identity?.pid;
        let woken = self.wakeups.get(&pid)?.first().filter(|wakeup| wakeup.time < first.time)?.time;
        let sightings = self.sightings.get(&cpu)?;
        let previous = sightings[..sightings.partition_point(|sighting| sighting.time < first.time)].last();
        let end = previous
            .filter(|previous| previous.is_last && previous.time >= woken)
            .map_or(first.time, |previous| previous.time);
        let absence =
            Absence { start: Nanos(0), end: Some((end, cpu)), woken: None, pid: Some(pid), stack: Stack::default() };
        self.absences.entry(first.task).or_default().insert(0, absence);
        Some(())
    }

    pub fn busiest_functions(&self, symbols: &Symbols) -> Vec<SelfTime> {
        let mut all = Vec::from_iter(self.self_times.iter().filter(|(_, time)| time.0 > 0));
        all.sort_unstable_by_key(|&(id, time)| (Reverse(*time), id.0));
        let busiest = all.into_iter().take(MAX_BUSIEST_FUNCTIONS);
        busiest.map(|(&id, time)| SelfTime { function: symbols.label(id), self_ns: time.0 }).collect()
    }

    fn add_self_time(&mut self, function: SymbolId, time: Nanos) {
        let sum = self.self_times.entry(function).or_default();
        *sum = sum.plus(time);
    }
}

impl Collector<'_> {
    fn is_target(&self, call: &Call) -> bool {
        let key = |call: &Call| (call.task, call.real_start, call.depth, call.function);
        key(call) == key(self.target)
    }

    fn counts(&self, task: TaskId, irq: bool) -> bool {
        self.is_inside_target && task == self.target.task && irq == self.target.irq
    }

    fn take_stack(&mut self, id: TaskId) -> Stack {
        let task = self.tasks.entry(id).or_default();
        task.given_stack.take().unwrap_or_else(|| intern(&mut self.stacks, &task.frames))
    }

    fn see(&mut self, cpu: u16, sighting: Sighting) {
        if self.phase == Phase::Inside && self.window.contains(&sighting.time) {
            let task = self.tasks.entry(sighting.task).or_default();
            let is_arrival = !std::mem::replace(&mut task.has_been_seen, true) && task.frames.is_empty();
            self.arrivals.extend(is_arrival.then_some((sighting, cpu)));
            let sightings = self.timeline.sightings.entry(cpu).or_default();
            match sightings.last_mut().filter(|last| last.task == sighting.task && !last.is_last && !sighting.is_last) {
                // The task may have taken another name since it got the CPU.
                Some(last) => last.identity = sighting.identity,
                None => sightings.push(sighting),
            }
        }
    }

    fn see_moment(&mut self, &Moment { real_time: time, cpu, task, identity, .. }: &Moment, is_last: bool) {
        self.see(cpu, Sighting { time, task, identity, is_last });
    }

    fn absence(&mut self, moment: &Moment, start: Nanos) -> Absence {
        let pid = moment.identity.map(|identity| identity.pid);
        Absence { start, end: None, woken: None, pid, stack: self.take_stack(moment.task) }
    }
}

fn intern(stacks: &mut FxHashSet<Stack>, frames: &[StackFrame]) -> Stack {
    stacks.get(frames).cloned().unwrap_or_else(|| {
        let stack = Stack::from(frames);
        stacks.insert(stack.clone());
        stack
    })
}

impl Visitor for Collector<'_> {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let Call { real_start: time, task, identity, function, irq, .. } = *call;
        self.is_inside_target |= self.is_target(call);
        self.see(call.cpu, Sighting { time, task, identity, is_last: false });
        self.tasks.entry(task).or_default().frames.push(StackFrame { function, irq });
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        self.tasks.entry(call.task).or_default().frames.pop();
        if self.counts(call.task, call.irq) {
            self.timeline.add_self_time(call.function, close.self_time.since(close.self_asleep));
        }
        self.is_inside_target &= !self.is_target(call);
        Ok(())
    }

    fn note(&mut self, time: Nanos, note: Note<'_>) -> io::Result<()> {
        match note {
            Note::Stack(task, frames) => {
                self.tasks.entry(task).or_default().given_stack = Some(intern(&mut self.stacks, frames));
            }
            Note::Off(moment) => {
                self.see_moment(moment, true);
                let absence = self.absence(moment, time);
                self.tasks.entry(moment.task).or_default().absence = Some(absence);
            }
            Note::On(moment) => {
                self.tasks.entry(moment.task).or_default().has_been_seen |= self.window.contains(&time);
                self.see_moment(moment, false);
                let known = self.tasks.entry(moment.task).or_default().absence.take();
                let absence = known.unwrap_or_else(|| self.absence(moment, Nanos(0)));
                if time >= *self.window.start() && absence.start <= *self.window.end() {
                    let ended = Absence { end: Some((time, moment.cpu)), ..absence };
                    self.timeline.absences.entry(moment.task).or_default().push(ended);
                }
            }
            Note::Wakeup(moment, pid) => {
                self.see_moment(moment, false);
                let stack = self.take_stack(moment.task);
                if self.window.contains(&time) {
                    let wakeup = Wakeup { time, task: moment.task, identity: moment.identity, stack };
                    self.timeline.wakeups.entry(pid).or_default().push(wakeup);
                }
            }
            Note::Runnable(task) => {
                self.tasks
                    .entry(task)
                    .or_default()
                    .absence
                    .iter_mut()
                    .for_each(|absence| _ = absence.woken.get_or_insert(time));
            }
            Note::TaskExit(task) => _ = self.tasks.remove(&task),
            _ => {}
        }
        Ok(())
    }
}

impl PlainCalls for Collector<'_> {
    const ORDER: Order = Order::ByTask;

    fn begin_run(&mut self, run: Run<'_>) -> bool {
        self.counts_run = self.counts(run.task, run.irq);
        true
    }

    #[inline(always)]
    fn needs_whole_call(&self, function: SymbolId) -> bool {
        function == self.target.function
    }

    #[inline(always)]
    fn close(&mut self, function: u32, _: Nanos, self_time: Nanos) -> io::Result<()> {
        if self.counts_run {
            self.timeline.add_self_time(SymbolId(function), self_time);
        }
        Ok(())
    }
}

impl SpanVisitor for Collector<'_> {
    fn begin_phase(&mut self, phase: Phase) {
        self.phase = phase;
    }
}
