//! Takes calls to an analysis that needs only their functions and their times, without making a [`Call`](super::Call) for each.
//!
//! Most calls end before anything else happens in their stream. Those that are still open when something does are then entered in the
//! ordinary way.

use super::Visitor;
use super::nesting::MAX_DEPTH;
use super::walker::{Callee, Stamp, Stop, Walker};
use crate::trace::{CallSite, Decoder, Order, Segment};
use crate::{Nanos, Origin, SymbolId};

const LEVELS: usize = 1 << u8::BITS;

/// Receives calls that lie inside one which the visitor has entered, in the task of its latest entry or return.
pub trait PlainCalls {
    /// Notes that a call begins, and returns a number that the other methods are given for it.
    fn open(&mut self, function: SymbolId) -> u32;

    fn close(&mut self, number: u32, duration: Nanos, self_time: Nanos);

    /// Forgets a call that is still open.
    fn withdraw(&mut self, number: u32);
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
    /// Does what [`Self::walk_segment`] does, but keeps only each task's own calls in order.
    pub(super) fn analyse_segment<A: Visitor + PlainCalls>(
        &mut self,
        segment: &Segment,
        analysis: &mut A,
    ) -> Result<(), Stop> {
        let levels = &mut [Level::default(); LEVELS];
        self.walk_streams(segment, Order::ByTask, analysis, |walker, decoder, sites, analysis| {
            let task = &walker.tasks.current;
            let is_plain = walker.filter.shows_every_call()
                && task.is_selected
                && task.clock.real_time() == decoder.time()
                && task.frames.len() < MAX_DEPTH - LEVELS
                && task.frames.last().is_some_and(|top| top.verdict.is_shown());
            if is_plain { walker.take_plain_calls(decoder, sites, levels, analysis) } else { Ok(()) }
        })
    }

    /// This is the hot loop. It stops where an interrupt begins, and at the end of the call that it started in.
    #[inline(never)]
    fn take_plain_calls(
        &mut self,
        decoder: &mut Decoder<'_>,
        sites: &[CallSite],
        levels: &mut [Level; LEVELS],
        analysis: &mut (impl Visitor + PlainCalls),
    ) -> Result<(), Stop> {
        let task = &*self.tasks.current;
        let irq = task.frames.last().is_some_and(|top| top.call.irq);
        let (mut depth, mut now, max_cost) = (0u8, task.clock.corrected_time().0, self.correction.max_cost());
        levels[0].in_callees = 0;

        decoder.take_plain_calls(|step, elapsed| {
            let time = now + elapsed.saturating_sub(step.cost.0 & max_cost);
            if step.is_return() {
                let Some(outer) = depth.checked_sub(1) else { return false };
                let Level { number, start, in_callees, .. } = levels[usize::from(depth)];
                let duration = time - start;
                levels[usize::from(outer)].in_callees += duration;
                analysis.close(number, Nanos(duration), Nanos(duration - in_callees));
                depth = outer;
            } else if let Some(inner) = depth.checked_add(1)
                && let Some(site) = sites.get(step.site() as usize)
                && step.is_in_interrupt() == irq
            {
                let number = analysis.open(site.function);
                levels[usize::from(inner)] =
                    Level { site: step.site(), number, real_start: step.time.0, start: time, in_callees: 0 };
                depth = inner;
            } else {
                return false;
            }
            now = time;
            true
        });

        for (index, level) in levels[..=usize::from(depth)].iter().enumerate() {
            if index > 0 {
                analysis.withdraw(level.number);
                self.tasks.current.clock.jump_to(level.real_start, level.start);
                let stamp = Stamp { time: Nanos(level.real_start), cost: Nanos(0), cpu: decoder.context.cpu };
                self.enter_rarely(
                    stamp,
                    Callee { site: sites[level.site as usize], irq, origin: Origin::Probe },
                    analysis,
                )?;
            }
            if let Some(top) = self.tasks.current.frames.last_mut() {
                top.timer.add_callees(level.in_callees);
            }
        }
        self.tasks.current.clock.jump_to(decoder.time().0, now);
        Ok(())
    }
}
