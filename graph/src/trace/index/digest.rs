//! Reduces a stream to its effect on the stacks of its tasks.
//!
//! That needs nothing from before the stream, so each vCPU's thread can do it for its own. Nearly all calls begin and end within
//! one stream, and leave only sums behind.

use rustc_hash::FxHashMap;

use super::state::{Callee, Name, OpenCall, Spent, Times, Totals};
use crate::branch::Seen;
use crate::trace::codec::{CallSite, CallStep, Decoder, Item, Stream};
use crate::trace::runnable::{Mark, Transition};
use crate::{Ending, Kind, Origin, TaskId};

/// The end of a call that began before its [`Stretch`].
#[derive(Debug)]
pub struct Closing {
    /// The record's order, and how many such records its stream has before it.
    pub order: (u64, usize),
    pub ending: Ending,
    pub cpu: u16,
    pub time: u64,
    pub name: Option<Name>,
    pub operations: Box<[u8]>,
    /// What the stretch has added to the call.
    pub times: Times,
}

/// The timed records up to the first that shows whether the task is on a CPU. Until then that depends on what came before.
#[derive(Clone, Copy, Debug)]
pub struct Lead {
    pub first_time: u64,
    pub first_cost: u64,
    /// The time since the first, supposing that the task was on a CPU.
    pub rest: Spent,
}

/// What some of one task's records do to it, with no other record of that task in between. A name of `None` is the one from before.
#[derive(Debug, Default)]
pub struct Stretch {
    pub task: TaskId,
    /// The order of its first record.
    pub order: u64,
    pub lead: Option<Lead>,
    pub closings: Vec<Closing>,
    /// What it adds to the innermost call that was open before it and still is.
    pub times: Times,
    pub open_calls: Vec<OpenCall>,
    pub name: Option<Name>,
    /// The vCPU that the task was last seen on, and whether it has left that.
    pub place: Option<(u16, bool)>,
    /// The time of the last timed record.
    pub time: u64,
    pub has_calls: bool,
    pub has_exited: bool,
}

#[derive(Debug, Default)]
pub struct Digest {
    /// The stretches of one task are in order.
    pub stretches: Vec<Stretch>,
    pub marks: Vec<Mark>,
    pub totals: Totals,
    pub records: usize,
    /// The earliest and the latest time of any record.
    pub times: Option<(u64, u64)>,
    pub has_log: bool,
    /// Whether a reader that starts after the stream would get other results than one that has read it.
    pub is_inexact: bool,
}

/// An open call in a form that is quick to push and pop.
#[derive(Clone, Copy)]
struct Frame {
    /// The number of a call site, or else [`WRITTEN_OUT`].
    site: u32,
    irq: bool,
    cpu: u16,
    /// The lengths of [`Task::names`] and [`Task::operations`] at the entry.
    names: u32,
    operations_end: u32,
    start: u64,
    /// Those of the enclosing call, up to the entry.
    outer_times: Times,
}

/// The call is the next one in [`Task::callees`].
const WRITTEN_OUT: u32 = u32::MAX;

/// A stretch in the making. Its `times` are those of the innermost call.
#[derive(Default)]
struct Task {
    stretch: Stretch,
    frames: Vec<Frame>,
    names: Vec<Name>,
    callees: Vec<Callee>,
    /// The operations of the open calls, and then those that belong to the next entry or return.
    operations: Vec<u8>,
}

impl Task {
    /// Moves on to a timed record, as a reader's clock does. Returns `false` if the time has gone back, and a reader may or may not
    /// have forgotten the task since.
    fn advance(&mut self, time: u64, cost: u64) -> bool {
        let stretch = &mut self.stretch;
        let Some(lead) = &mut stretch.lead else {
            stretch.lead = Some(Lead { first_time: time, first_cost: cost, rest: Spent::default() });
            stretch.time = time;
            return true;
        };
        let is_exact = time >= stretch.time || !self.frames.is_empty() || !self.names.is_empty();
        let elapsed = time.saturating_sub(stretch.time);
        stretch.time += elapsed;
        let on_cpu = Spent { elapsed, cost: cost.min(elapsed), off_cpu: 0 };
        match stretch.place {
            None => lead.rest.add(&on_cpu),
            Some((_, false)) => stretch.times.own.add(&on_cpu),
            Some((_, true)) => stretch.times.own.add(&Spent { elapsed, cost: 0, off_cpu: elapsed }),
        }
        is_exact
    }

    #[inline(always)]
    fn enter(&mut self, site: u32, irq: bool, cpu: u16, start: u64, outer_times: Times) {
        let (names, operations_end) = (self.names.len() as u32, self.operations.len() as u32);
        self.frames.push(Frame { site, irq, cpu, names, operations_end, start, outer_times });
    }

    /// The length of the operations that belong to open calls.
    #[inline(always)]
    fn operations_in_use(&self) -> usize {
        self.frames.last().map_or(0, |frame| frame.operations_end as usize)
    }

    /// Ends a call that began in this stretch, and returns the times of the one around it.
    #[inline(always)]
    fn leave(&mut self, times: &Times) -> Option<Times> {
        let Frame { site, irq, mut outer_times, .. } = self.frames.pop()?;
        outer_times.add_callee(times, irq);
        if site == WRITTEN_OUT {
            self.callees.pop();
        }
        if !self.operations.is_empty() {
            self.operations.truncate(self.operations_in_use());
        }
        Some(outer_times)
    }

    fn finish(self) -> Stretch {
        let Self { mut stretch, frames, names, mut callees, operations } = self;
        for (index, frame) in frames.iter().enumerate().rev() {
            let operations_start = frames[..index].last().map_or(0, |outer| outer.operations_end);
            let written_out = (frame.site == WRITTEN_OUT).then(|| callees.pop()).flatten();
            stretch.open_calls.push(OpenCall {
                callee: written_out.unwrap_or(Callee::Numbered(frame.site)),
                irq: frame.irq,
                cpu: frame.cpu,
                start: frame.start,
                name: names[..frame.names as usize].last().copied(),
                operations: operations[operations_start as usize..frame.operations_end as usize].into(),
                times: std::mem::replace(&mut stretch.times, frame.outer_times),
                span: 0,
            });
        }
        stretch.open_calls.reverse();
        stretch.name = names.last().copied();
        stretch
    }
}

/// A call that is open in [`Reducer::take_plain_calls`]. Its costs are counted from the start of that.
#[derive(Clone, Copy, Default)]
struct Level {
    site: u32,
    start: u64,
    cost_at_start: u64,
    own_elapsed: u64,
    own_cost: u64,
}

struct Reducer<'a> {
    decoder: Decoder<'a>,
    levels: [Level; 1 << u8::BITS],
    digest: Digest,
    current: Box<Task>,
    others: FxHashMap<TaskId, Box<Task>>,
    closings: usize,
    earliest_time: u64,
    latest_time: u64,
}

impl Digest {
    /// Returns `None` if the stream is malformed.
    pub fn of(stream: &Stream) -> Option<Self> {
        let mut reducer = Reducer {
            decoder: Decoder::new(stream, usize::MAX)?,
            levels: [Level::default(); _],
            digest: Self { records: stream.times.len(), ..Self::default() },
            current: Box::default(),
            others: FxHashMap::default(),
            closings: 0,
            earliest_time: u64::MAX,
            latest_time: 0,
        };
        loop {
            reducer.take_calls();
            if reducer.decoder.is_done() {
                break;
            }
            match reducer.decoder.next_item()? {
                Item::Context { is_handover } => reducer.switch(is_handover),
                Item::Record { time, cost, kind, bytes } => reducer.take_record(time.0, cost.0, &kind, bytes),
            }
        }
        reducer.switch(true);
        let Reducer { digest, earliest_time, latest_time, .. } = reducer;
        Some(Self { times: (earliest_time <= latest_time).then_some((earliest_time, latest_time)), ..digest })
    }
}

impl Reducer<'_> {
    fn new_task(&self) -> Box<Task> {
        let stretch = Stretch { task: self.decoder.context.task, order: self.decoder.order(), ..Stretch::default() };
        Box::new(Task { stretch, ..Task::default() })
    }

    fn end_stretch(&mut self, task: Task) {
        self.digest.is_inexact |= task.operations.len() > task.operations_in_use();
        if task.stretch.lead.is_some() || !task.names.is_empty() || task.stretch.has_exited {
            self.digest.stretches.push(task.finish());
        }
    }

    /// Makes the task of the decoder's context the current one. A handover ends the stretches of all tasks first.
    fn switch(&mut self, is_handover: bool) {
        let id = self.decoder.context.task;
        if is_handover {
            std::mem::take(&mut self.others).into_values().for_each(|task| self.end_stretch(*task));
            self.restart_current();
        } else if id != self.current.stretch.task {
            let next = self.others.remove(&id).unwrap_or_else(|| self.new_task());
            let previous = std::mem::replace(&mut self.current, next);
            self.others.insert(previous.stretch.task, previous);
        }
    }

    fn restart_current(&mut self) {
        let next = self.new_task();
        let previous = std::mem::replace(&mut self.current, next);
        self.end_stretch(*previous);
    }

    /// Takes entries and returns for as long as they come.
    fn take_calls(&mut self) {
        while let Some(step) = self.decoder.next_call() {
            self.take_call(step);
            if self.current.stretch.time == self.decoder.time().0 {
                self.take_plain_calls();
            }
        }
    }

    fn take_call(&mut self, step: CallStep) {
        self.note_time(step.time.0);
        self.digest.is_inexact |= !self.current.advance(step.time.0, step.cost.0);
        if step.is_return() {
            self.leave(Ending::Returned);
        } else {
            self.enter(step.site(), step.is_in_interrupt(), step.time.0);
        }
    }

    /// This is the hot loop, for a task that has just made a call or returned from one. It stops where an interrupt begins, and at the end
    /// of the call that it started in. A return takes no work, since the time in a call's callees is all of it that is not its own.
    #[inline(never)]
    fn take_plain_calls(&mut self) {
        let (task, levels) = (&mut *self.current, &mut self.levels);
        let irq = task.frames.last().is_some_and(|frame| frame.irq);
        let (mut depth, mut calls, mut all_costs) = (0u8, 0, 0);
        levels[0] = Level { start: task.stretch.time, ..Level::default() };

        self.decoder.take_plain_calls(|step, elapsed| {
            let cost = step.cost.0.min(elapsed);
            if step.is_return() {
                let Some(outer) = depth.checked_sub(1) else { return false };
                (depth, all_costs) = (outer, all_costs + cost);
                return true;
            }
            let Some(inner) = depth.checked_add(1).filter(|_| step.is_in_interrupt() == irq) else { return false };
            let caller = &mut levels[usize::from(depth)];
            caller.own_elapsed += elapsed;
            caller.own_cost += cost;
            (depth, calls, all_costs) = (inner, calls + 1, all_costs + cost);
            levels[usize::from(depth)] =
                Level { site: step.site(), start: step.time.0, cost_at_start: all_costs, own_elapsed: 0, own_cost: 0 };
            true
        });

        let (now, open) = (self.decoder.time().0, &levels[..=usize::from(depth)]);
        for (index, level) in open.iter().enumerate() {
            let inner = open.get(index + 1);
            let (end, cost_at_end) = inner.map_or((now, all_costs), |inner| (inner.start, inner.cost_at_start));
            let own = Spent { elapsed: level.own_elapsed, cost: level.own_cost, off_cpu: 0 };
            let (elapsed, cost) = (end - level.start - own.elapsed, cost_at_end - level.cost_at_start - own.cost);
            let callees = Spent { elapsed, cost, off_cpu: 0 };
            task.stretch.times.add(&Times { own, callees, interrupts: if irq { callees } else { Spent::default() } });
            if let Some(inner) = inner {
                let outer_times = std::mem::take(&mut task.stretch.times);
                task.enter(inner.site, irq, self.decoder.context.cpu, inner.start, outer_times);
            }
        }
        task.stretch.time = now;
        task.stretch.has_calls |= calls > 0;
        let totals = &mut self.digest.totals;
        totals.calls += calls;
        totals.irq_calls += calls * u64::from(irq);
        totals.returns += calls - u64::from(depth);
        self.latest_time = self.latest_time.max(now);
    }

    fn note_time(&mut self, time: u64) {
        self.earliest_time = self.earliest_time.min(time);
        self.latest_time = self.latest_time.max(time);
    }

    fn enter(&mut self, site: u32, irq: bool, time: u64) {
        let (task, cpu) = (&mut *self.current, self.decoder.context.cpu);
        let outer_times = std::mem::take(&mut task.stretch.times);
        task.enter(site, irq, cpu, time, outer_times);
        task.stretch.place = Some((cpu, false));
        task.stretch.has_calls = true;
        self.digest.totals.calls += 1;
        self.digest.totals.irq_calls += u64::from(irq);
    }

    fn leave(&mut self, ending: Ending) {
        let (task, cpu) = (&mut *self.current, self.decoder.context.cpu);
        task.stretch.place = Some((cpu, false));
        match ending {
            Ending::Returned => self.digest.totals.returns += 1,
            Ending::Inferred | Ending::TaskExited => self.digest.totals.inferred += 1,
            Ending::Open => {}
        }
        let times = std::mem::take(&mut task.stretch.times);
        if let Some(outer_times) = task.leave(&times) {
            task.stretch.times = outer_times;
            return;
        }
        self.closings += 1;
        task.stretch.closings.push(Closing {
            order: (self.decoder.order(), self.closings),
            ending,
            cpu,
            time: task.stretch.time,
            name: task.names.last().copied(),
            operations: std::mem::take(&mut task.operations).into(),
            times,
        });
    }

    fn take_record(&mut self, time: u64, cost: u64, kind: &Kind, bytes: &[u8]) {
        self.note_time(time);
        if kind.is_timed() {
            self.digest.is_inexact |= !self.current.advance(time, cost);
        }
        let (order, task) = (self.decoder.order(), self.decoder.context.task);
        self.digest.marks.extend(Transition::of(kind).map(|transition| Mark { order, time, task, transition }));
        let (task, totals) = (&mut *self.current, &mut self.digest.totals);
        match *kind {
            Kind::Enter { function, caller, irq, origin } => {
                let callee = if origin == Origin::Branch { Callee::FromBranch } else { Callee::Probed };
                task.callees.push(callee(CallSite { function, caller }));
                totals.branch_calls += u64::from(origin == Origin::Branch);
                self.enter(WRITTEN_OUT, irq, time);
            }
            Kind::Leave(ending) => self.leave(ending),
            Kind::Name(identity) => task.names.push(Name(identity)),
            Kind::TaskExit => {
                task.stretch.has_exited = true;
                self.restart_current();
            }
            Kind::Off | Kind::On => task.stretch.place = Some((self.decoder.context.cpu, *kind == Kind::Off)),
            Kind::Arguments(_) | Kind::Values(_) | Kind::Result(_) | Kind::ReturnValues(_) | Kind::ExitSite(_) => {
                task.operations.extend_from_slice(bytes);
            }
            // Which call reports an overrun depends on which calls a view shows.
            Kind::Overrun => self.digest.is_inexact = true,
            Kind::Lost => totals.lost += 1,
            Kind::Gap(_) => totals.gaps += 1,
            Kind::Occurrence(..) | Kind::Event(_) => totals.events += 1,
            Kind::Branch(source, seen) => {
                totals.branch_sources.insert(source as u8);
                *if matches!(seen, Seen::Gap(_)) { &mut totals.branch_gaps } else { &mut totals.branches } += 1;
            }
            Kind::Log(_) | Kind::Warning(_) => {
                totals.warnings += u64::from(matches!(kind, Kind::Warning(_)));
                self.digest.has_log = true;
            }
            Kind::Change(_) | Kind::Patch(_) | Kind::Wakeup(_) | Kind::NewTask(_) | Kind::Stack(_) | Kind::Runnable => {
            }
        }
    }
}
