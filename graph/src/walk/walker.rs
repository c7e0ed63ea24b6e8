//! Turns a stream of records into calls of a visitor's methods.

use std::collections::BTreeSet;
use std::io;

use super::filter::{Candidate, Filter, Verdict, Visibility};
use super::lookahead::Lookahead;
use super::nesting::{Frame, MAX_DEPTH, Tasks};
use super::timing::Correction;
use super::trail::Follower;
use super::{Branch, Close, Moment, Note, Visitor};
use crate::trace::{CallSite, Decoder, Item, Merge, Order, Segment};
use crate::value::Occurrence;
use crate::{Ending, Identity, Kind, Nanos, Origin, Selection, Symbols, TaskId};

/// Why a walk cannot go on.
pub enum Stop {
    VisitorDone,
    VisitorFailed(io::Error),
    /// A record is malformed, or contradicts those before it.
    ImpossibleRecord,
}

/// Calls one of the visitor's methods, and stops the walk if the visitor fails or is done.
#[inline(always)]
fn visit<V: Visitor + ?Sized>(visitor: &mut V, method: impl FnOnce(&mut V) -> io::Result<()>) -> Result<(), Stop> {
    method(visitor).map_err(Stop::VisitorFailed)?;
    if visitor.is_done() { Err(Stop::VisitorDone) } else { Ok(()) }
}

fn visit_note(visitor: &mut (impl Visitor + ?Sized), time: Nanos, note: Note<'_>) -> Result<(), Stop> {
    visit(visitor, |visitor| visitor.note(time, note))
}

/// The real time, the cost and the vCPU of a record.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub time: Nanos,
    pub cost: Nanos,
    pub cpu: u16,
}

/// The operands of an entry record.
pub(super) struct Callee {
    pub site: CallSite,
    pub irq: bool,
    pub origin: Origin,
}

pub struct Walker {
    pub(super) tasks: Tasks,
    pub(super) correction: Correction,
    pub(super) filter: Filter,
    /// The tasks that may have deferred calls.
    deferring_tasks: BTreeSet<TaskId>,
    pub(super) symbols: Symbols,
    /// Whether the trace has had any values, so that a frame may still hold those of an earlier call.
    has_values: bool,
    /// This is set once the visitor wants return sites.
    follower: Option<Follower>,
    /// The number of calls so far, shown or not, which is the index of the next one.
    pub(super) calls_entered: u64,
    /// The latest real time of any record, except for the current task's latest entries and returns.
    pub(super) latest_time: Nanos,
    /// Whether some records were missed, so that a return can belong to a call whose entry was never seen.
    pub(super) has_missed_records: bool,
}

impl Walker {
    pub fn new(selection: &Selection, lookahead: Lookahead) -> Self {
        let filter = Filter::new(selection, lookahead);
        Self {
            tasks: Tasks::new(filter.keeps_task(None)),
            correction: Correction::of(selection),
            filter,
            deferring_tasks: BTreeSet::new(),
            symbols: Symbols::default(),
            has_values: false,
            follower: None,
            calls_entered: 0,
            latest_time: Nanos(0),
            has_missed_records: false,
        }
    }

    /// Makes a walker for a trace whose start may already have gone by.
    pub fn for_live_trace(selection: &Selection) -> Self {
        Self { has_missed_records: true, ..Self::new(selection, Lookahead::default()) }
    }

    /// Takes all of the trace's symbols so far, and passes them on to the visitor.
    pub fn update_symbols(&mut self, symbols: &Symbols, visitor: &mut (impl Visitor + ?Sized)) {
        self.symbols = symbols.clone();
        self.filter.update_symbols(symbols);
        visitor.symbols(symbols);
        if visitor.wants_return_sites() {
            self.follower.get_or_insert_default();
        }
    }

    /// Handles the records of one chunk.
    pub fn walk_segment(&mut self, segment: &Segment, visitor: &mut (impl Visitor + ?Sized)) -> Result<(), Stop> {
        self.walk_streams(segment, Order::ByTime, visitor, |_, _, _, _| Ok(()))
    }

    /// Does the same in this `order`. After each entry and return, `shortcut` may take further ones from the decoder.
    #[inline(always)]
    pub(super) fn walk_streams<V: Visitor + ?Sized>(
        &mut self,
        segment: &Segment,
        order: Order,
        visitor: &mut V,
        mut shortcut: impl FnMut(&mut Self, &mut Decoder<'_>, &[CallSite], &mut V) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        let trace_sites = self.symbols.call_sites().clone();
        let sites = segment.own_sites.as_ref().unwrap_or(&trace_sites).as_slice();
        let mut merge = Merge::new(&segment.streams, self.symbols.len(), order).ok_or(Stop::ImpossibleRecord)?;
        while merge.next_turn().ok_or(Stop::ImpossibleRecord)? {
            loop {
                let context = merge.decoder().context;
                self.switch_to(context.task);
                if self.tasks.are_too_many() {
                    return Err(Stop::ImpossibleRecord);
                }

                // This is the hot loop. It works on a copy of the decoder, which the compiler can keep in registers.
                let mut decoder = merge.decoder().clone();
                while let Some(step) = decoder.next_call() {
                    let stamp = Stamp { time: step.time, cost: step.cost, cpu: context.cpu };
                    if step.is_return() {
                        self.leave(stamp, Ending::Returned, visitor)?;
                    } else {
                        let &site = sites.get(step.site() as usize).ok_or(Stop::ImpossibleRecord)?;
                        self.enter(
                            stamp,
                            Callee { site, irq: step.is_in_interrupt(), origin: Origin::Probe },
                            visitor,
                        )?;
                    }
                    shortcut(self, &mut decoder, sites, visitor)?;
                }
                *merge.decoder() = decoder;

                if merge.is_turn_over().ok_or(Stop::ImpossibleRecord)? {
                    break;
                }
                if let Item::Record { time, cost, kind, .. } =
                    merge.decoder().next_item().ok_or(Stop::ImpossibleRecord)?
                {
                    self.handle_record(Stamp { time, cost, cpu: context.cpu }, kind, visitor)?;
                }
            }
        }
        Ok(())
    }

    /// Handles a damaged chunk, in which any open call may have ended.
    pub fn skip_damage(&mut self, offset: u64, visitor: &mut (impl Visitor + ?Sized)) -> Result<(), Stop> {
        self.has_missed_records = true;
        self.close_all(Nanos(0), Ending::Inferred, visitor)?;
        visit_note(visitor, self.latest_time, Note::Damaged(offset))
    }

    /// Ends the calls that are still open, at `end` or at the last record if that is later.
    pub fn finish(&mut self, end: Nanos, visitor: &mut (impl Visitor + ?Sized)) -> Result<(), Stop> {
        let end = end.max(self.latest_time).max(self.tasks.current.clock.real_time());
        self.close_all(end, Ending::Open, visitor)
    }

    /// Handles a record of the current task.
    #[inline(never)]
    pub(super) fn handle_record(
        &mut self,
        stamp: Stamp,
        kind: Kind,
        visitor: &mut (impl Visitor + ?Sized),
    ) -> Result<(), Stop> {
        let (Stamp { time, cpu, .. }, task_id) = (stamp, self.tasks.current.id);
        self.latest_time = self.latest_time.max(time);
        let is_wanted_time = self.filter.keeps_time(time, self.calls_entered);
        let task = &mut *self.tasks.current;
        if let Some(follower) = &mut self.follower {
            follower.note(&self.symbols, &kind, task.frames.last_mut().map(|frame| &mut frame.call));
        }
        match kind {
            Kind::Enter { function, caller, irq, origin } => {
                self.enter_rarely(stamp, Callee { site: CallSite { function, caller }, irq, origin }, visitor)?;
            }
            Kind::Leave(ending) => self.leave(stamp, ending, visitor)?,
            Kind::Name(identity) => self.name_task(Some(identity)),
            Kind::Arguments(_) | Kind::Values(_) | Kind::ReturnValues(_) | Kind::ExitSite(_) | Kind::Result(_) => {
                self.take_values(kind);
            }
            Kind::Overrun => match task.frames.last_mut() {
                Some(frame) => frame.overruns += 1,
                None => self.check_missing_entry()?,
            },
            Kind::TaskExit if !task.frames.is_empty() => return Err(Stop::ImpossibleRecord),
            Kind::TaskExit => {
                task.identity = None;
                self.deferring_tasks.remove(&task_id);
                visit_note(visitor, time, Note::TaskExit(task_id))?;
            }
            Kind::Off => visit_note(visitor, time, Note::Off(&self.context_switch(stamp, true)))?,
            Kind::On => visit_note(visitor, time, Note::On(&self.context_switch(stamp, false)))?,
            Kind::Wakeup(pid) => visit_note(visitor, time, Note::Wakeup(&self.moment(stamp), pid))?,
            Kind::Stack(frames) => visit_note(visitor, time, Note::Stack(task_id, &frames))?,
            Kind::Runnable => visit_note(visitor, time, Note::Runnable(task_id))?,
            Kind::NewTask(_) => {}
            Kind::Event(event) => {
                if let Some(moment) = self.place_event(stamp, &event.name, visitor)? {
                    visit(visitor, |visitor| visitor.event(&moment, &event, None))?;
                }
            }
            Kind::Occurrence(id, values) => {
                let symbols = self.symbols.clone();
                let occurrence = Occurrence::new(symbols.schema(id).ok_or(Stop::ImpossibleRecord)?, &values);
                if let Some(moment) = self.place_event(stamp, &occurrence.schema.name, visitor)? {
                    visit(visitor, |visitor| visitor.event(&moment, &occurrence.format(), Some(occurrence)))?;
                }
            }
            Kind::Patch(patch) => {
                let moment = self.moment(stamp);
                if is_wanted_time && self.filter.keeps_event(&self.tasks.current, cpu, true) {
                    visit_note(visitor, time, Note::Patch(&moment, &patch))?;
                }
            }
            Kind::Warning(title) => {
                let moment = self.moment(stamp);
                if is_wanted_time {
                    self.note_among_all_tasks(time, Note::Warning(&moment, &title), visitor)?;
                }
            }
            // The remaining records change no state, so outside the wanted time they can be dropped.
            _ if !is_wanted_time => {}
            Kind::Branch(source, seen) => {
                self.show_enclosing_calls(visitor)?;
                let task = &*self.tasks.current;
                if self.filter.keeps_branch(&seen, task, cpu) {
                    let inside = task.frames.last().filter(|top| top.verdict.is_shown()).map(|top| &top.call);
                    visit(visitor, |visitor| visitor.branch(&Branch { cpu, source, time, seen }, inside))?;
                }
            }
            Kind::Change(text) => self.note_among_all_tasks(time, Note::Change(&text), visitor)?,
            Kind::Gap(text) => self.note_among_all_tasks(time, Note::Gap(&text), visitor)?,
            Kind::Lost => self.note_among_all_tasks(time, Note::Lost(cpu), visitor)?,
            Kind::Log(line) => self.note_among_all_tasks(time, Note::Log(&line), visitor)?,
        }
        Ok(())
    }

    pub(super) fn name_task(&mut self, identity: Option<Identity>) {
        self.tasks.current.identity = identity;
        self.tasks.current.is_selected = self.filter.keeps_task(identity);
    }

    /// Handles a record that belongs to the current task's next entry or return.
    pub(super) fn take_values(&mut self, kind: Kind) {
        let task = &mut *self.tasks.current;
        self.has_values |= !matches!(kind, Kind::ExitSite(_) | Kind::Result(_));
        match kind {
            Kind::Arguments(words) => task.pending_arguments = Some(words),
            Kind::Values(values) => task.pending_values = Some(values),
            Kind::ReturnValues(values) => {
                if let Some(frame) = task.frames.last_mut() {
                    frame.call.return_values = Some(values);
                }
            }
            Kind::ExitSite(location) => task.pending_exit_site = Some(location),
            Kind::Result(word) => task.pending_result = Some(word),
            _ => {}
        }
    }

    #[inline]
    pub(super) fn switch_to(&mut self, id: TaskId) {
        if id != self.tasks.current.id {
            self.latest_time = self.latest_time.max(self.tasks.current.clock.real_time());
            self.tasks.switch_to(id);
        }
    }

    /// Advances the current task's clock, and returns the corrected time.
    #[inline(always)]
    fn advance_clock(&mut self, time: Nanos, cost: Nanos) -> Nanos {
        let task = &mut *self.tasks.current;
        task.clock.advance(time, cost, !task.frames.is_empty(), &self.correction)
    }

    /// Advances the current task's clock to a record that is not a call, and describes that moment.
    fn moment(&mut self, stamp: Stamp) -> Moment {
        // In format 1, a context switch's event comes just after its task has left the CPU, and does not wake the task.
        let was_off_cpu = self.tasks.current.clock.is_off_cpu();
        let time = self.advance_clock(stamp.time, stamp.cost);
        let task = &mut *self.tasks.current;
        task.clock.set_off_cpu(was_off_cpu);
        Moment {
            time,
            real_time: stamp.time,
            cpu: stamp.cpu,
            task: task.id,
            identity: task.identity,
            depth: task.shown_depth(),
        }
    }

    /// Advances to an event. If the selection keeps it, shows the calls that it is inside and returns its moment.
    fn place_event(
        &mut self,
        stamp: Stamp,
        name: &str,
        visitor: &mut (impl Visitor + ?Sized),
    ) -> Result<Option<Moment>, Stop> {
        let moment = self.moment(stamp);
        let is_kept = self.filter.shows_events()
            && self.filter.keeps_time(stamp.time, self.calls_entered)
            && self.filter.keeps_event(&self.tasks.current, stamp.cpu, name.starts_with("sched:"));
        if is_kept {
            self.show_enclosing_calls(visitor)?;
        }
        Ok(is_kept.then_some(moment))
    }

    fn context_switch(&mut self, stamp: Stamp, is_off_cpu: bool) -> Moment {
        let moment = self.moment(stamp);
        self.tasks.current.cpu = stamp.cpu;
        self.tasks.current.clock.set_off_cpu(is_off_cpu);
        moment
    }

    /// Handles a record that needs an open call when there is none.
    fn check_missing_entry(&self) -> Result<(), Stop> {
        if self.has_missed_records { Ok(()) } else { Err(Stop::ImpossibleRecord) }
    }

    /// Shows the current task's deferred calls ahead of something inside them that is not a call.
    fn show_enclosing_calls(&mut self, visitor: &mut (impl Visitor + ?Sized)) -> Result<(), Stop> {
        if self.filter.deferred_calls_are_certain() { self.show_deferred(visitor) } else { Ok(()) }
    }

    /// Shows a note that belongs to no task, after the entry of every call that it lies inside.
    fn note_among_all_tasks(
        &mut self,
        time: Nanos,
        note: Note<'_>,
        visitor: &mut (impl Visitor + ?Sized),
    ) -> Result<(), Stop> {
        if self.filter.deferred_calls_are_certain() {
            let current = self.tasks.current.id;
            for id in std::mem::take(&mut self.deferring_tasks) {
                self.switch_to(id);
                self.show_deferred(visitor)?;
            }
            self.switch_to(current);
        }
        visit_note(visitor, time, note)
    }

    /// Shows the current task's deferred calls, because something inside them is about to be shown.
    #[cold]
    fn show_deferred(&mut self, visitor: &mut (impl Visitor + ?Sized)) -> Result<(), Stop> {
        for frame in self.tasks.current.frames.iter_mut() {
            if frame.verdict.visibility == Visibility::Deferred {
                frame.verdict.visibility = Visibility::Shown;
                visit(visitor, |visitor| visitor.enter(&frame.call))?;
            }
        }
        Ok(())
    }

    /// Does what [`Self::enter`] does, without another copy of its code.
    #[inline(never)]
    pub(super) fn enter_rarely(
        &mut self,
        stamp: Stamp,
        callee: Callee,
        visitor: &mut (impl Visitor + ?Sized),
    ) -> Result<(), Stop> {
        self.enter(stamp, callee, visitor)
    }

    /// The same for [`Self::close_innermost`].
    #[inline(never)]
    pub(super) fn close_rarely(
        &mut self,
        end: Nanos,
        ending: Ending,
        visitor: &mut (impl Visitor + ?Sized),
    ) -> Result<(), Stop> {
        self.close_innermost(end, ending, visitor)
    }

    #[inline(always)]
    fn enter(&mut self, stamp: Stamp, callee: Callee, visitor: &mut (impl Visitor + ?Sized)) -> Result<(), Stop> {
        let start = self.advance_clock(stamp.time, stamp.cost);
        let index = self.calls_entered;
        self.calls_entered += 1;

        let open_calls = self.tasks.current.frames.len();
        let mut depth = open_calls;
        let mut verdict = Verdict::SHOWN;
        if !(self.filter.shows_every_call() && self.tasks.current.is_selected) {
            depth = self.tasks.current.shown_depth();
            let candidate = Candidate { index, site: callee.site, irq: callee.irq, cpu: stamp.cpu, depth };
            verdict = self.filter.judge_call(candidate, &self.tasks.current);
            if verdict.is_shown() && self.filter.can_defer() {
                self.show_deferred(visitor)?;
            } else if verdict.visibility == Visibility::Deferred && self.filter.deferred_calls_are_certain() {
                self.deferring_tasks.insert(self.tasks.current.id);
            }
        }

        let task = &mut *self.tasks.current;
        task.cpu = stamp.cpu;
        let frame = task.frames.push_stale(Frame::blank);
        frame.verdict = verdict;
        frame.timer = task.clock.start_call();
        frame.overruns = 0;
        let call = &mut frame.call;
        call.index = index;
        call.function = callee.site.function;
        call.caller = callee.site.caller;
        call.depth = depth;
        call.cpu = stamp.cpu;
        call.task = task.id;
        call.identity = task.identity;
        call.start = start;
        call.real_start = stamp.time;
        call.irq = callee.irq;
        call.origin = callee.origin;
        // Most traces have no values, and this test is cheaper than the moves.
        if self.has_values {
            call.arguments = task.pending_arguments.take();
            call.values = task.pending_values.take();
            call.return_values = None;
        }
        if let Some(follower) = &self.follower
            && let [outer @ .., frame] = &mut task.frames[..]
        {
            follower.enter(&self.symbols, &mut frame.call, outer.last_mut().map(|parent| &mut parent.call));
        }

        if verdict.is_shown() {
            visit(
                visitor,
                #[inline(always)]
                |visitor| visitor.enter(&task.frames[open_calls].call),
            )?;
        }
        if open_calls < MAX_DEPTH { Ok(()) } else { Err(Stop::ImpossibleRecord) }
    }

    #[inline(always)]
    fn leave(&mut self, stamp: Stamp, ending: Ending, visitor: &mut (impl Visitor + ?Sized)) -> Result<(), Stop> {
        self.tasks.current.cpu = stamp.cpu;
        let end = self.advance_clock(stamp.time, stamp.cost);
        self.close_innermost(end, ending, visitor)
    }

    /// Ends the current task's innermost call at the corrected time `end`.
    #[inline(always)]
    fn close_innermost(
        &mut self,
        end: Nanos,
        ending: Ending,
        visitor: &mut (impl Visitor + ?Sized),
    ) -> Result<(), Stop> {
        if self.filter.can_defer() {
            self.judge_deferred(end, ending, visitor)?;
        }
        let task = &mut *self.tasks.current;
        if let Some(follower) = &self.follower
            && let [outer @ .., frame] = &mut task.frames[..]
        {
            let parent = outer.last_mut().map(|parent| &mut parent.call);
            follower.leave(&mut frame.call, parent, task.pending_result, task.pending_exit_site);
        }
        let Some((frame, parent)) = task.frames.pop() else { return self.check_missing_entry() };
        let result = task.pending_result.take();
        let exit_site = task.pending_exit_site.take();
        let times = task.clock.end_call(&frame.timer, end.since(frame.call.start));
        if let Some(parent) = parent {
            let is_interrupt = frame.call.irq && !parent.call.irq;
            task.clock.charge_parent(&mut parent.timer, &times, is_interrupt, &self.correction);
            // Overruns are reported once, by the innermost call that is shown.
            if !frame.verdict.is_shown() {
                parent.overruns += frame.overruns;
            }
        }
        if !frame.verdict.is_shown() {
            return Ok(());
        }
        let close = Close {
            ending,
            cpu: task.cpu,
            identity: task.identity,
            duration: times.duration,
            real_end: task.clock.real_time(),
            self_time: times.self_time,
            asleep: times.asleep,
            self_asleep: times.self_asleep,
            interrupted: times.interrupted,
            overruns: frame.overruns,
            result,
            exit_site,
            starts_error: self.filter.starts_error(frame.call.index),
            repeats: self.filter.repeats(frame.call.index),
            calls_entered: self.calls_entered,
        };
        visit(
            visitor,
            #[inline(always)]
            |visitor| visitor.leave(&frame.call, &close),
        )
    }

    /// Shows the current task's innermost call, which is about to end, if it was deferred and now passes the filter.
    #[inline]
    fn judge_deferred(
        &mut self,
        end: Nanos,
        ending: Ending,
        visitor: &mut (impl Visitor + ?Sized),
    ) -> Result<(), Stop> {
        let task = &self.tasks.current;
        if let Some(Frame { call, verdict, .. }) = task.frames.last()
            && verdict.visibility == Visibility::Deferred
            && self.filter.shows_deferred(
                call.index,
                end.since(call.start),
                task.clock.real_time(),
                ending,
                self.calls_entered,
            )
        {
            self.show_deferred(visitor)?;
        }
        Ok(())
    }

    /// Ends every task's open calls at the real time `end`, or at the task's last record if that is later.
    fn close_all(&mut self, end: Nanos, ending: Ending, visitor: &mut (impl Visitor + ?Sized)) -> Result<(), Stop> {
        for id in self.tasks.ids() {
            self.switch_to(id);
            let mut corrected_end = self.advance_clock(end, Nanos(0));
            while !self.tasks.current.frames.is_empty() {
                self.close_rarely(corrected_end, ending, visitor)?;
                // If that call was an interrupt, its time may now have been subtracted from the calls that it came in.
                corrected_end = self.advance_clock(end, Nanos(0));
            }
            self.tasks.forget_identity();
        }
        Ok(())
    }
}
