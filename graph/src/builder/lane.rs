//! A short way through the builder, for the calls that one task makes on its own stack with nothing unusual about them.

use super::{At, Builder, DEPTH_LIMIT, Frame, Sight, Sink, Stack};
use crate::trace::{Encoder, Operands};
use crate::{Identity, Nanos, Writer};

/// A call that is shown, and seen by a probe, with its names looked up.
#[derive(Clone, Copy)]
pub struct Known {
    return_address: u64,
    site: u32,
    root: bool,
    operands: Operands,
}

impl Known {
    /// These are as in an [`super::Entry`].
    pub fn new(site: u32, return_address: u64, root: bool, sink: &mut impl Sink) -> Self {
        Self { return_address, site, root, operands: Operands::new(sink.function(site), sink.caller(return_address)) }
    }
}

/// Makes the records that [`Builder::enter`] and [`Builder::exit`] would, or else declines and changes nothing.
pub struct Lane<'a> {
    frames: &'a mut Vec<Frame>,
    records: &'a mut Encoder,
    /// How many frames there were at first, and how many there may be.
    before: usize,
    most: usize,
    depth: &'a mut usize,
    open: &'a mut usize,
}

impl Builder {
    /// For the task and vCPU of `at`, if the trace's last record is theirs and has that `identity`.
    #[inline(always)]
    pub fn lane<'a>(&'a mut self, at: &At, identity: Option<Identity>, writer: &'a mut Writer) -> Option<Lane<'a>> {
        let task = self.tasks.find(at.task, false).filter(|task| task.identity == identity && !task.is_off)?;
        let (records, before) = (writer.going_on_with(at.cpu, at.task)?, task.frames.len());
        let most = before + self.max_depth.min(DEPTH_LIMIT).saturating_sub(task.depth);
        Some(Lane { frames: &mut task.frames, records, before, most, depth: &mut task.depth, open: &mut self.open })
    }
}

impl Frame {
    #[inline(always)]
    fn is_plain(&self) -> bool {
        matches!(self.stack, Stack::Own) && self.sight == Sight::Probe
    }
}

impl Lane<'_> {
    /// `cost` is for its record. Says whether it took the call.
    #[inline(always)]
    pub fn enter(&mut self, call: &Known, slot: u64, irq: bool, time: Nanos, cost: u64) -> bool {
        let Known { return_address, site, root, .. } = *call;
        let encloses = |top: &Frame| top.slot > slot || (top.slot == slot && top.return_address == return_address);
        let irq = match self.frames.last() {
            Some(top) if top.is_plain() && encloses(top) && (top.in_root || root) => irq | top.irq,
            None if root => irq,
            _ => return false,
        };
        let is_taken = self.frames.len() < self.most && self.records.push_enter(&call.operands, irq, time, cost);
        if is_taken {
            let (stack, sight) = (Stack::Own, Sight::Probe);
            self.frames.push(Frame {
                stack,
                slot,
                return_address,
                site,
                irq,
                shown: true,
                in_root: true,
                sight,
                leaving: false,
            });
        }
        is_taken
    }

    /// Says whether that made a record, which has `cost`. With `None`, the builder has to take the exit.
    #[inline(always)]
    pub fn exit(&mut self, slot: u64, time: Nanos, cost: u64) -> Option<bool> {
        let Some((top, below)) = self.frames.split_last() else { return Some(false) };
        if !top.is_plain() || top.slot != slot {
            return (top.is_plain() && top.slot > slot).then_some(false);
        } else if top.shown && below.last().is_none_or(|parent| parent.is_plain() && parent.slot > slot) {
            return self.records.push_return(time, cost).then(|| self.frames.pop().is_some());
        }
        self.end_chain(slot, time, cost)
    }

    /// One return ends a chain of tail calls.
    #[inline(never)]
    fn end_chain(&mut self, slot: u64, time: Nanos, mut cost: u64) -> Option<bool> {
        let count = self.frames.iter().rev().take_while(|it| it.is_plain() && it.shown && it.slot == slot).count();
        let keep = self.frames.len() - count;
        let is_alive = self.frames[..keep].last().is_none_or(|parent| parent.is_plain() && parent.slot > slot);
        (is_alive && self.records.has_room()).then_some(())?;
        self.frames.drain(keep..).for_each(|_| self.records.push_return_anyway(time, std::mem::take(&mut cost)));
        Some(true)
    }
}

impl Drop for Lane<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        *self.depth = *self.depth + self.frames.len() - self.before;
        *self.open = *self.open + self.frames.len() - self.before;
    }
}
