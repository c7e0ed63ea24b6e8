//! Takes calls to a view that needs only their functions and their times, without making a [`Call`] for each.
//!
//! Most calls end before anything else happens in their stream. Only those that are still open when something does get a frame.

use std::io;

use super::nesting::MAX_DEPTH;
use super::walker::{Callee, Stamp, Stop, Walker};
use super::{Call, Visitor};
use crate::trace::{CallSite, Decoder, Order, Segment};
use crate::{Identity, Nanos, Origin, SymbolId, TaskId};

const LEVELS: usize = 1 << u8::BITS;

/// What the calls of one run have in common. Their task is that of the visitor's latest entry or return.
pub struct Run<'a> {
    pub task: TaskId,
    pub identity: &'a Option<Identity>,
    pub cpu: u16,
    pub irq: bool,
    /// The depth of the outermost ones, which is above 0.
    pub depth: usize,
}

/// A visitor that can take runs of probed calls which have no values, in place of [`Visitor::enter`] and [`Visitor::leave`]. By
/// default it skips those that begin and end within a run.
pub trait PlainCalls: Visitor {
    /// How much of the order among vCPUs it needs.
    const ORDER: Order;

    /// Returns whether it can take this run.
    fn begin_run(&mut self, _run: Run<'_>) -> bool {
        true
    }

    /// Returns whether a run has to end before a call of `function`, which then goes to [`Visitor::enter`].
    #[inline(always)]
    fn needs_whole_call(&self, _function: SymbolId) -> bool {
        false
    }

    /// Notes that a call begins, and returns a number that the other methods are given for it.
    #[inline(always)]
    fn open(&mut self, function: SymbolId) -> io::Result<u32> {
        Ok(function.0)
    }

    #[inline(always)]
    fn close(&mut self, _number: u32, _duration: Nanos, _self_time: Nanos) -> io::Result<()> {
        Ok(())
    }

    /// Notes that a call is still open at the end of its run, and so will end with [`Visitor::leave`].
    fn keep_open(&mut self, _number: u32, call: &Call) -> io::Result<()> {
        self.enter(call)
    }
}

/// Passes the one call that it is given on to [`PlainCalls::keep_open`].
struct KeepOpen<'a, V>(&'a mut V, u32);

impl<V: PlainCalls> Visitor for KeepOpen<'_, V> {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.0.keep_open(self.1, call)
    }
}

/// An open call. The first level stands for the task's innermost frame.
#[derive(Clone, Copy, Default)]
struct Level {
    site: u32,
    number: u32,
    real_start: u64,
    start: u64,
    in_callees: u64,
}

impl Walker {
    /// Does what [`Self::walk_segment`] does, and takes the shortcut wherever it can.
    pub(super) fn walk_plain_segment<V: PlainCalls>(&mut self, segment: &Segment, visitor: &mut V) -> Result<(), Stop> {
        let levels = &mut [Level::default(); LEVELS];
        self.walk_streams(segment, V::ORDER, visitor, |walker, decoder, sites, visitor| {
            let task = &*walker.tasks.current;
            let depth = task.frames.len();
            if walker.filter.shows_every_call()
                && task.is_selected
                && task.clock.real_time() == decoder.time()
                && depth < MAX_DEPTH - LEVELS
                && let Some(top) = task.frames.last().filter(|top| top.verdict.is_shown())
                && let (cpu, irq) = (decoder.context.cpu, top.call.irq)
                && visitor.begin_run(Run { task: task.id, identity: &task.identity, cpu, irq, depth })
            {
                walker.take_run(decoder, sites, irq, levels, visitor)?;
            }
            Ok(())
        })
    }

    /// This is the hot loop. It stops where an interrupt begins, and at the end of the call that it started in.
    #[inline(never)]
    fn take_run(
        &mut self,
        decoder: &mut Decoder<'_>,
        sites: &[CallSite],
        irq: bool,
        levels: &mut [Level; LEVELS],
        visitor: &mut impl PlainCalls,
    ) -> Result<(), Stop> {
        let task = &*self.tasks.current;
        let mut failure = None;
        let (mut depth, mut now, max_cost) = (0u8, task.clock.corrected_time().0, self.correction.max_cost());
        levels[0].in_callees = 0;

        decoder.take_plain_calls(|step, elapsed| {
            let time = now + elapsed.saturating_sub(step.cost.0 & max_cost);
            if step.is_return() {
                let Some(outer) = depth.checked_sub(1) else { return false };
                let Level { number, start, in_callees, .. } = levels[usize::from(depth)];
                let duration = time - start;
                levels[usize::from(outer)].in_callees += duration;
                if let Err(error) = visitor.close(number, Nanos(duration), Nanos(duration - in_callees)) {
                    failure = Some(error);
                    return false;
                }
                self.calls_entered += 1;
                depth = outer;
            } else if let Some(inner) = depth.checked_add(1)
                && let Some(site) = sites.get(step.site() as usize)
                && step.is_in_interrupt() == irq
                && !visitor.needs_whole_call(site.function)
            {
                let Ok(number) = visitor.open(site.function).map_err(|error| failure = Some(error)) else {
                    return false;
                };
                levels[usize::from(inner)] =
                    Level { site: step.site(), number, real_start: step.time.0, start: time, in_callees: 0 };
                depth = inner;
            } else {
                return false;
            }
            now = time;
            true
        });
        failure.map_or(Ok(()), |error| Err(Stop::VisitorFailed(error)))?;

        for (index, level) in levels[..=usize::from(depth)].iter().enumerate() {
            if index > 0 {
                self.tasks.current.clock.jump_to(level.real_start, level.start);
                let stamp = Stamp { time: Nanos(level.real_start), cost: Nanos(0), cpu: decoder.context.cpu };
                let callee = Callee { site: sites[level.site as usize], irq, origin: Origin::Probe };
                self.enter_rarely(stamp, callee, &mut KeepOpen(visitor, level.number))?;
            }
            if let Some(top) = self.tasks.current.frames.last_mut() {
                top.timer.add_callees(level.in_callees);
            }
        }
        self.tasks.current.clock.jump_to(decoder.time().0, now);
        Ok(())
    }
}
