//! From records to calls: the nesting, the selection, and the times less what the tracer cost.

use std::io;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::choice::Choice;
use super::stack::Stack;
use super::{Branch, Call, Close, Moment, Note, Visitor};
use crate::branch::Seen;
use crate::trace::{Decoder, Plain};
use crate::{Ending, Identity, Kind, Location, Nanos, Origin, Record, Selection, SymbolId, Symbols, TaskId};

/// No trace that guestgraph writes has a task this deep, or this many tasks at once.
const DEEPEST: usize = 4096;
const MOST_TASKS: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Not shown, and neither is anything inside it.
    Pruned,
    Hidden,
    /// Selected, but not yet known to last long enough, or until the part that is wanted.
    Waiting,
    Shown,
}

struct Frame {
    call: Call,
    state: State,
    in_root: bool,
    in_callees: u64,
    overruns: u64,
    /// The task's totals at entry.
    asleep: u64,
    interrupted: u64,
}

impl Frame {
    fn blank() -> Self {
        let (index, depth, cpu, task, identity, start, real_start, irq, arguments) = Default::default();
        let (function, caller, origin) = (SymbolId(0), Location { symbol: None, offset: 0 }, Origin::Probe);
        let call =
            Call { index, function, caller, depth, cpu, task, identity, start, real_start, irq, origin, arguments };
        Self { call, state: State::Hidden, in_root: false, in_callees: 0, overruns: 0, asleep: 0, interrupted: 0 }
    }
}

/// A record's time, its cost and its vCPU.
type When = (Nanos, Nanos, u16);

#[derive(Default)]
struct Task {
    id: TaskId,
    frames: Stack<Frame>,
    identity: Option<Identity>,
    admitted: bool,
    cpu: u16,
    /// The real time of its latest record, and how much has been taken out since its outermost call began.
    latest: u64,
    drift: u64,
    is_off: bool,
    asleep: u64,
    interrupted: u64,
    /// For the next entry, and the next return.
    arguments: Option<Arc<[u64]>>,
    result: Option<u64>,
}

impl Task {
    /// Moves on to a record at the real `time`, before which the tracer took `cost`. Gives the time to show.
    #[inline(always)]
    fn advance(&mut self, Nanos(time): Nanos, Nanos(cost): Nanos, selection: &Selection) -> u64 {
        let passed = time.saturating_sub(self.latest);
        self.latest += passed;
        if self.is_off {
            self.is_off = false;
            *(if selection.no_sleep_time { &mut self.drift } else { &mut self.asleep }) += passed;
        } else if !selection.raw_time {
            self.drift += cost.min(passed);
        }
        if self.frames.is_empty() {
            self.drift = 0;
        }
        self.latest - self.drift
    }

    fn shown_depth(&self) -> usize {
        self.frames
            .last()
            .map_or(0, |top| top.call.depth + usize::from(matches!(top.state, State::Waiting | State::Shown)))
    }

    /// Whatever encloses something that is shown is shown too.
    #[cold]
    fn reveal(&mut self, visitor: &mut impl Visitor) -> io::Result<()> {
        for frame in self.frames.iter_mut().filter(|frame| frame.state == State::Waiting) {
            frame.state = State::Shown;
            visitor.enter(&frame.call)?;
        }
        Ok(())
    }
}

pub struct Walker {
    selection: Selection,
    choice: Choice,
    /// Whether every call is shown at once, but for those of other tasks, outside roots, or too deep.
    is_simple: bool,
    /// Whether there are none such either.
    shows_all: bool,
    roots: Vec<bool>,
    /// That of the latest record, which is not among the others.
    task: Box<Task>,
    others: FxHashMap<TaskId, Box<Task>>,
    calls: u64,
    end: Nanos,
    /// After damage, a return may belong to a call that was never seen.
    forgiving: bool,
}

impl Walker {
    pub fn new(mut selection: Selection, choice: Choice) -> Self {
        selection.no_irqs |= selection.no_irq_time;
        let is_simple = choice.is_everything() && selection.min_duration == Nanos(0) && selection.range.is_none();
        let task = Box::new(Task { admitted: selection.admits_task(None), ..Task::default() });
        let (roots, others, calls, end, forgiving) = Default::default();
        let shows_all = is_simple && selection.admits_all();
        Self { selection, choice, is_simple, shows_all, roots, task, others, calls, end, forgiving }
    }

    /// For a stream that is joined in the middle.
    pub fn forgive(&mut self) {
        self.forgiving = true;
    }

    pub fn learn(&mut self, symbols: &Symbols, visitor: &mut (impl Visitor + ?Sized)) {
        let new = symbols.iter().skip(self.roots.len());
        self.roots.extend(new.map(|symbol| self.selection.is_root(symbol)));
        visitor.symbols(symbols);
    }

    /// Returns `false` if it holds a record that cannot be.
    pub fn take_body(&mut self, body: &[u8], visitor: &mut impl Visitor) -> io::Result<bool> {
        let Some(mut decoder) = Decoder::new(body, self.roots.len()) else { return Ok(false) };
        while !decoder.is_done() {
            let Some(record) = decoder.next() else { return Ok(false) };
            let cpu = record.cpu;
            if (record.task != self.task.id && !self.switch_to(record.task)) || !self.take(record, visitor)? {
                return Ok(false);
            }
            // A copy can stay in registers.
            let mut rest = decoder;
            while let Some((plain, time, cost)) = rest.next_plain() {
                let is_sound = match plain {
                    Plain::Enter { function, caller, irq } => {
                        self.enter((time, cost, cpu), (function, caller, irq, Origin::Probe), visitor)?
                    }
                    Plain::Return => self.take_leave((time, cost, cpu), Ending::Returned, visitor)?,
                };
                if !is_sound {
                    return Ok(false);
                }
            }
            decoder = rest;
        }
        Ok(true)
    }

    #[inline(never)]
    fn switch_to(&mut self, id: TaskId) -> bool {
        let new = || Box::new(Task { id, admitted: self.selection.admits_task(None), ..Task::default() });
        let next = self.others.remove(&id).unwrap_or_else(new);
        let last = std::mem::replace(&mut self.task, next);
        self.end.0 = self.end.0.max(last.latest);
        if !last.frames.is_empty() || last.identity.is_some() {
            self.others.insert(last.id, last);
        }
        self.others.len() < MOST_TASKS
    }

    #[inline(always)]
    fn take_leave(&mut self, (time, cost, cpu): When, ending: Ending, visitor: &mut impl Visitor) -> io::Result<bool> {
        self.task.cpu = cpu;
        let time = self.task.advance(time, cost, &self.selection);
        Ok(self.leave(time, ending, visitor)? || self.forgiving)
    }

    fn is_wanted_time(&self, time: Nanos) -> bool {
        self.calls >= self.choice.first && self.selection.range.as_ref().is_none_or(|range| range.contains(&time))
    }

    #[inline(never)]
    fn take(&mut self, record: Record, visitor: &mut impl Visitor) -> io::Result<bool> {
        let Record { time, cost, cpu, task: id, kind } = record;
        self.end = self.end.max(time);
        let in_time = self.is_wanted_time(time);
        let Self { selection, task, .. } = self;
        let moment = |task: &mut Task| {
            // A context switch is noticed a moment after the task that it belongs to has gone.
            let (was_off, shown) = (task.is_off, Nanos(task.advance(time, cost, selection)));
            task.is_off = was_off;
            Moment { time: shown, real_time: time, cpu, task: id, identity: task.identity, depth: task.shown_depth() }
        };
        let is_wanted = in_time && task.admitted && selection.admits_cpu(cpu);
        match kind {
            Kind::Enter { function, caller, irq, origin } => {
                return self.enter((time, cost, cpu), (function, caller, irq, origin), visitor);
            }
            Kind::Leave(ending) => return self.take_leave((time, cost, cpu), ending, visitor),
            Kind::Name(identity) => {
                (task.identity, task.admitted) = (Some(identity), selection.admits_task(Some(identity)))
            }
            Kind::Arguments(words) => task.arguments = Some(words),
            Kind::Result(word) => task.result = Some(word),
            Kind::Overrun => match task.frames.last_mut() {
                Some(frame) => frame.overruns += 1,
                None => return Ok(self.forgiving),
            },
            Kind::TaskExit if !task.frames.is_empty() => return Ok(false),
            Kind::TaskExit => {
                task.identity = None;
                visitor.note(time, Note::TaskExit(id))?;
            }
            Kind::Off | Kind::On => {
                let moment = moment(task);
                (task.is_off, task.cpu) = (kind == Kind::Off, cpu);
                visitor.note(time, if task.is_off { Note::Off(&moment) } else { Note::On(&moment) })?;
            }
            Kind::Event(event) => {
                let (moment, top) = (moment(task), task.frames.last());
                let is_outside = if let Some(top) = top { !top.in_root } else { !selection.roots.is_empty() };
                let is_hidden =
                    top.is_some_and(|top| top.state == State::Pruned || (selection.no_irqs && top.call.irq));
                if is_wanted && !is_outside && !is_hidden && !selection.errors_only {
                    task.reveal(visitor)?;
                    visitor.note(time, Note::Event(&moment, &event))?;
                }
            }
            Kind::Patch(patch) => {
                let moment = moment(task);
                is_wanted.then(|| visitor.note(time, Note::Patch(&moment, &patch))).transpose()?;
            }
            Kind::Branch(source, seen) => {
                let inside = task.frames.last().filter(|frame| frame.state == State::Shown).map(|frame| &frame.call);
                let wanted = match seen {
                    Seen::Gap(_) => true,
                    Seen::Branch { .. } if selection.goes_by_calls() => inside.is_some(),
                    Seen::Branch { .. } => task.admitted,
                };
                if wanted && in_time && selection.admits_cpu(cpu) {
                    visitor.branch(&Branch { cpu, source, time, seen }, inside)?;
                }
            }
            _ if !in_time => {}
            Kind::Change(words) => visitor.note(time, Note::Change(&words))?,
            Kind::Gap(words) => visitor.note(time, Note::Gap(&words))?,
            Kind::Lost => visitor.note(time, Note::Lost(cpu))?,
            Kind::Log(line) => visitor.note(time, Note::Log(&line))?,
        }
        Ok(true)
    }

    /// The state of the call with this index, which has passed the simple tests.
    #[inline(never)]
    fn choose(&mut self, index: u64, visitor: &mut impl Visitor) -> io::Result<State> {
        let (range, now) = (&self.selection.range, Nanos(self.task.latest));
        if self.choice.pruned.contains(index) || range.as_ref().is_some_and(|range| now >= range.end) {
            Ok(State::Pruned)
        } else if self.choice.only.as_ref().is_some_and(|only| !only.contains(index)) {
            Ok(State::Hidden)
        } else if self.selection.min_duration > Nanos(0) || index < self.choice.first || !self.is_wanted_time(now) {
            Ok(State::Waiting)
        } else {
            self.task.reveal(visitor).map(|()| State::Shown)
        }
    }

    #[inline(always)]
    fn enter(
        &mut self,
        (time, cost, cpu): When,
        (function, caller, irq, origin): (SymbolId, Location, bool, Origin),
        visitor: &mut impl Visitor,
    ) -> io::Result<bool> {
        let (start, index) = (Nanos(self.task.advance(time, cost, &self.selection)), self.calls);
        self.calls += 1;
        let (mut in_root, mut state, mut depth) = (true, State::Shown, self.task.frames.len());
        if !self.shows_all {
            let parent = self.task.frames.last();
            in_root = self.roots[function.0 as usize] || parent.is_some_and(|parent| parent.in_root);
            depth = self.task.shown_depth();
            if parent.is_some_and(|parent| parent.state == State::Pruned) {
                state = State::Pruned;
            } else if !(in_root && self.task.admitted && self.selection.admits_call(irq, cpu, depth)) {
                state = State::Hidden;
            } else if !self.is_simple {
                state = self.choose(index, visitor)?;
            }
        }
        let task = &mut *self.task;
        let (parents, frame) = task.frames.with_spare(Frame::blank);
        let (call, count) = (&mut frame.call, parents.len());
        (call.index, call.function, call.caller, call.depth, call.cpu) = (index, function, caller, depth, cpu);
        (call.task, call.identity, call.start, call.real_start) = (task.id, task.identity, start, time);
        (call.irq, call.origin, task.cpu) = (irq, origin, cpu);
        if task.arguments.is_some() || call.arguments.is_some() {
            call.arguments = task.arguments.take();
        }
        (frame.state, frame.in_root, frame.in_callees, frame.overruns) = (state, in_root, 0, 0);
        (frame.asleep, frame.interrupted) = (task.asleep, task.interrupted);
        if state == State::Shown {
            visitor.enter(&frame.call)?;
        }
        task.frames.push_spare();
        Ok(count < DEEPEST)
    }

    /// Ends the task's innermost call. Returns `false` if it has none.
    #[inline(always)]
    fn leave(&mut self, time: u64, ending: Ending, visitor: &mut impl Visitor) -> io::Result<bool> {
        let Some(frame) = self.task.frames.last() else { return Ok(false) };
        let duration = time.saturating_sub(frame.call.start.0);
        if frame.state == State::Waiting && duration >= self.selection.min_duration.0 {
            // Of the calls before the last few, those of blocked tasks are not part of the end.
            let reaches = self.selection.range.as_ref().is_none_or(|range| self.task.latest >= range.start.0);
            let is_late =
                frame.call.index >= self.choice.first || (self.calls > self.choice.first && ending != Ending::Open);
            if reaches && is_late {
                self.task.reveal(visitor)?;
            }
        }
        let task = &mut *self.task;
        let (result, count) = (task.result.take(), task.frames.len());
        let (parents, [frame]) = task.frames.split_at_mut(count - 1) else { unreachable!("there is a frame") };
        let asleep = task.asleep - frame.asleep;
        if frame.state == State::Shown {
            let close = Close {
                ending,
                cpu: task.cpu,
                identity: task.identity,
                duration: Nanos(duration),
                real_end: Nanos(task.latest),
                self_time: Nanos(duration.saturating_sub(frame.in_callees)),
                asleep: Nanos(asleep),
                interrupted: Nanos(task.interrupted - frame.interrupted),
                overruns: frame.overruns,
                result,
                starts_error: !self.is_simple && self.choice.origins.contains(frame.call.index),
                repeats: if self.is_simple { 0 } else { self.choice.repeats(frame.call.index) },
            };
            visitor.leave(&frame.call, &close)?;
        }
        if let Some(parent) = parents.last_mut() {
            let awake = if frame.call.irq && !parent.call.irq { duration.saturating_sub(asleep) } else { 0 };
            let removed = if self.selection.no_irq_time { awake } else { 0 };
            (task.drift, task.interrupted) = (task.drift + removed, task.interrupted + awake - removed);
            parent.in_callees = parent.in_callees.saturating_add(duration - removed);
            // Overruns are reported once, by the innermost call that is shown.
            parent.overruns += if frame.state == State::Shown { 0 } else { frame.overruns };
        }
        task.frames.drop_last();
        Ok(true)
    }

    fn close_all(&mut self, end: Option<Nanos>, ending: Ending, visitor: &mut impl Visitor) -> io::Result<()> {
        let mut ids: Vec<TaskId> = self.others.keys().copied().chain([self.task.id]).collect();
        ids.sort_unstable();
        for id in ids {
            if id != self.task.id {
                self.switch_to(id);
            }
            let time = self.task.advance(end.unwrap_or_default(), Nanos(0), &self.selection);
            while self.leave(time, ending, visitor)? {}
            (self.task.identity, self.task.admitted) = (None, self.selection.admits_task(None));
        }
        Ok(())
    }

    pub fn skip_damage(&mut self, offset: u64, visitor: &mut impl Visitor) -> io::Result<()> {
        self.forgiving = true;
        self.close_all(None, Ending::Inferred, visitor)?;
        visitor.note(self.end, Note::Damaged(offset))
    }

    pub fn finish(&mut self, end: Nanos, visitor: &mut impl Visitor) -> io::Result<()> {
        self.close_all(Some(end.max(self.end).max(Nanos(self.task.latest))), Ending::Open, visitor)?;
        visitor.flush()
    }
}
