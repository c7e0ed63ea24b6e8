//! The builder's fast path, for ordinary probed calls that one task makes on its own stack.

use super::task::{Frame, ReturnSeenBy};
use super::{Builder, DEPTH_LIMIT, Position, Sink, Stack};
use crate::trace::{EncodedOperands, Encoder};
use crate::{Identity, Nanos, Writer};

/// A shown, probed call from one call site, with its symbols already looked up and encoded.
#[derive(Clone, Copy)]
pub struct EncodedCall {
    return_address: u64,
    site: u32,
    root: bool,
    operands: EncodedOperands,
}

impl EncodedCall {
    /// Encodes a call. The parameters mean the same as the fields of an [`Entry`](super::Entry).
    pub fn new(site: u32, return_address: u64, root: bool, sink: &mut impl Sink) -> Self {
        let operands = EncodedOperands::new(sink.function(site), sink.caller(return_address));
        Self { return_address, site, root, operands }
    }
}

/// Writes the same records as [`Builder::enter`] and [`Builder::exit`], straight into the trace's encoder.
///
/// It declines any hit that is not ordinary, and then changes nothing.
pub struct FastPath<'a> {
    frames: &'a mut Vec<Frame>,
    encoder: &'a mut Encoder,
    initial_frames: usize,
    max_frames: usize,
    /// The builder's counters, which are brought up to date on drop.
    task_depth: &'a mut usize,
    open_frames: &'a mut usize,
}

impl Builder {
    /// Returns the fast path for the task and vCPU of `at`. There is one only if the trace's last record belongs to
    /// them, the task is on its CPU, and `identity` has already been recorded for it.
    #[inline(always)]
    pub fn fast_path<'a>(
        &'a mut self,
        at: &Position,
        identity: Option<Identity>,
        writer: &'a mut Writer,
    ) -> Option<FastPath<'a>> {
        let task = self.tasks.get_mut(at.task)?;
        if task.identity != identity || task.is_off_cpu {
            return None;
        }
        let initial_frames = task.frames.len();
        Some(FastPath {
            encoder: writer.encoder_for(at.cpu, at.task)?,
            frames: &mut task.frames,
            initial_frames,
            max_frames: initial_frames + self.max_depth.min(DEPTH_LIMIT).saturating_sub(task.depth),
            task_depth: &mut task.depth,
            open_frames: &mut self.open_frames,
        })
    }
}

impl Frame {
    #[inline(always)]
    fn is_ordinary(&self) -> bool {
        matches!(self.stack, Stack::Own) && self.return_seen_by == ReturnSeenBy::Probe
    }

    /// Returns whether the frame is ordinary, and stays open after a return at `slot`.
    #[inline(always)]
    fn outlives(&self, slot: u64) -> bool {
        self.is_ordinary() && self.slot > slot
    }
}

impl FastPath<'_> {
    /// Handles an entry, whose record gets `cost`. Returns `false` if the entry must go to [`Builder::enter`].
    #[inline(always)]
    pub fn enter(&mut self, call: &EncodedCall, slot: u64, irq: bool, time: Nanos, cost: u64) -> bool {
        let EncodedCall { return_address, site, root, .. } = *call;
        let irq = match self.frames.last() {
            Some(top) if top.is_ordinary() && top.encloses(slot, return_address) && (top.in_root || root) => {
                irq | top.irq
            }
            None if root => irq,
            _ => return false,
        };
        if self.frames.len() >= self.max_frames || !self.encoder.has_room() {
            return false;
        }
        self.encoder.push_enter(&call.operands, irq, time, cost);
        self.frames.push(Frame {
            stack: Stack::Own,
            slot,
            return_address,
            site,
            irq,
            shown: true,
            in_root: true,
            return_seen_by: ReturnSeenBy::Probe,
            is_exiting: false,
        });
        true
    }

    /// Handles a return. Returns whether that wrote a record, which then has `cost`, or `None` if the return must go to
    /// [`Builder::exit`].
    #[inline(always)]
    pub fn exit(&mut self, slot: u64, time: Nanos, cost: u64) -> Option<bool> {
        let Some((top, outer)) = self.frames.split_last() else { return Some(false) };
        if !top.is_ordinary() || top.slot != slot {
            // The return of an untraced callee closes nothing.
            return top.outlives(slot).then_some(false);
        }
        if !top.shown || outer.last().is_some_and(|parent| !parent.outlives(slot)) {
            return self.exit_tail_calls(slot, time, cost);
        }
        if !self.encoder.has_room() {
            return None;
        }
        self.encoder.push_return(time, cost);
        self.frames.pop();
        Some(true)
    }

    /// Does the same for a return whose address is known. It declines any that does not go where the innermost frame at its slot
    /// returns to.
    #[inline(always)]
    pub fn exit_to(&mut self, slot: u64, return_address: u64, time: Nanos, cost: u64) -> Option<bool> {
        match self.frames.last() {
            Some(top) if top.slot_of_return(slot, return_address) != slot => None,
            _ => self.exit(slot, time, cost),
        }
    }

    /// Handles the one return that ends a chain of tail calls.
    #[inline(never)]
    fn exit_tail_calls(&mut self, slot: u64, time: Nanos, cost: u64) -> Option<bool> {
        let is_in_chain = |frame: &&Frame| frame.is_ordinary() && frame.shown && frame.slot == slot;
        let chain_len = self.frames.iter().rev().take_while(is_in_chain).count();
        let keep = self.frames.len() - chain_len;
        if self.frames[..keep].last().is_some_and(|parent| !parent.outlives(slot)) || !self.encoder.has_room() {
            return None;
        }
        self.frames.truncate(keep);
        for index in 0..chain_len {
            self.encoder.push_return(time, if index == 0 { cost } else { 0 });
        }
        Some(true)
    }
}

impl Drop for FastPath<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        *self.task_depth = *self.task_depth + self.frames.len() - self.initial_frames;
        *self.open_frames = *self.open_frames + self.frames.len() - self.initial_frames;
    }
}
