//! The builder's fast path, for ordinary probed calls that one task makes on one stack.

use super::task::{Frame, ReturnSeenBy, Task};
use super::{Builder, DEPTH_LIMIT, Position, Stack};
use crate::trace::{Burst, CallSite};
use crate::{Identity, Location, Nanos, SymbolId, Writer};

/// A shown, probed call from one call site, with its symbols already looked up and encoded. It is packed, to leave its cache some room.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub struct EncodedCall {
    return_address: u64,
    site: u32,
    root: bool,
    /// The trace's number for the call site.
    number: u32,
}

impl EncodedCall {
    /// Encodes a call, unless the trace has too many call sites. The first parameters mean the same as the fields of an
    /// [`Entry`](super::Entry), and the next is what the [`Sink`](super::Sink) makes of those.
    pub fn new(
        site: u32,
        return_address: u64,
        root: bool,
        (function, caller): (SymbolId, Location),
        writer: &mut Writer,
    ) -> Option<Self> {
        Some(Self { return_address, site, root, number: writer.number_site(CallSite { function, caller })? })
    }
}

/// A call that the fast path has entered, in a form that is quicker than a [`Frame`].
#[derive(Clone, Copy, Default)]
struct Level {
    slot: u64,
    return_address: u64,
    site: u32,
    irq: bool,
    in_root: bool,
}

/// Room for the open calls of a [`FastPath`]. The first stands for the task's innermost frame.
pub(super) struct Levels(Box<[Level; 1 << u8::BITS]>);

impl Default for Levels {
    fn default() -> Self {
        Self(Box::new([Level::default(); _]))
    }
}

/// Writes the same records as [`Builder::enter`] and [`Builder::exit`], straight into the trace's encoder.
///
/// It declines any hit that is not ordinary, and then changes nothing. Most calls return before it is dropped, and never get a frame.
pub struct FastPath<'a> {
    frames: Frames<'a>,
    /// The index of the innermost level, and the greatest that it may become.
    top: u8,
    max_top: u8,
    burst: Burst<'a>,
}

/// The part of a [`FastPath`] that its common cases need only the levels of.
struct Frames<'a> {
    levels: &'a mut [Level; 1 << u8::BITS],
    /// The stack that all hits must be on.
    stack: Stack,
    task: &'a mut Task,
    max_depth: usize,
    open_frames: &'a mut usize,
}

impl Builder {
    /// Returns the fast path for the task and vCPU of `at`. There is one only if the trace's last record belongs to
    /// them, the task is on its CPU, and `identity` has already been recorded for it. It is for the stack that the task's
    /// [innermost](Self::innermost) frame is on, or else for the task's own.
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
        let burst = writer.burst_for(at.cpu, at.task)?;
        let mut frames = Frames {
            levels: &mut self.levels.0,
            stack: task.frames.last().map_or(Stack::Own, |top| top.stack),
            task,
            max_depth: self.max_depth.min(DEPTH_LIMIT),
            open_frames: &mut self.open_frames,
        };
        Some(FastPath { top: 0, max_top: frames.set_first_level(), frames, burst })
    }
}

impl Frame {
    #[inline(always)]
    fn is_ordinary(&self, stack: Stack) -> bool {
        self.stack == stack && self.return_seen_by == ReturnSeenBy::Probe
    }
}

impl Frames<'_> {
    /// Makes the first level stand for the innermost frame, and returns how many more levels there is room for.
    #[inline(always)]
    fn set_first_level(&mut self) -> u8 {
        let room = u8::try_from(self.max_depth.saturating_sub(self.task.depth)).unwrap_or(u8::MAX);
        let (level, room) = match self.task.frames.last() {
            None => (Level { slot: u64::MAX, ..Level::default() }, room),
            Some(top @ &Frame { slot, return_address, site, irq, in_root, .. }) if top.is_ordinary(self.stack) => {
                (Level { slot, return_address, site, irq, in_root }, room)
            }
            Some(_) => (Level::default(), 0),
        };
        self.levels[0] = level;
        room
    }

    /// Makes frames of the levels up to `top`.
    #[inline(always)]
    fn push_levels(&mut self, top: u8) {
        let (stack, levels) = (self.stack, &self.levels[1..usize::from(top) + 1]);
        self.task.frames.extend(levels.iter().map(|&Level { slot, return_address, site, irq, in_root }| Frame {
            stack,
            slot,
            return_address,
            site,
            irq,
            shown: true,
            in_root,
            return_seen_by: ReturnSeenBy::Probe,
            is_exiting: false,
        }));
        self.task.depth += levels.len();
        *self.open_frames += levels.len();
    }

    /// Handles a return at `slot` when there are no levels. Returns how many calls that ends, unless it is not ordinary or ends more
    /// than `room`. One return ends all of a chain of tail calls, and that of an untraced callee ends none.
    #[inline(always)]
    fn pop(&mut self, slot: u64, room: usize) -> Option<usize> {
        let (frames, stack) = (&mut self.task.frames, self.stack);
        let is_in_chain = |frame: &&Frame| frame.is_ordinary(stack) && frame.shown && frame.slot == slot;
        let chain_len = frames.iter().rev().take_while(is_in_chain).count();
        let keep = frames.len() - chain_len;
        let outlives = |parent: &Frame| parent.is_ordinary(stack) && parent.slot > slot;
        if !frames[..keep].last().map_or(chain_len > 0 || stack == Stack::Own, outlives) || chain_len > room {
            return None;
        }
        frames.truncate(keep);
        self.task.depth -= chain_len;
        *self.open_frames -= chain_len;
        Some(chain_len)
    }
}

impl FastPath<'_> {
    /// Handles an entry, whose record gets `cost`. Returns `false` if the entry must go to [`Builder::enter`].
    #[inline(always)]
    pub fn enter(&mut self, call: &EncodedCall, slot: u64, irq: bool, time: Nanos, cost: u64) -> bool {
        let EncodedCall { return_address, site, root, number } = *call;
        let top = &self.frames.levels[usize::from(self.top)];
        // A call in the same slot with the same return address is a tail call, which nests.
        let is_inside = top.slot > slot || (top.slot == slot && top.return_address == return_address);
        if !is_inside || !(top.in_root | root) || self.top >= self.max_top || self.burst.room() == 0 {
            return false;
        }
        let irq = irq | top.irq;
        self.top += 1;
        self.frames.levels[usize::from(self.top)] = Level { slot, return_address, site, irq, in_root: true };
        self.burst.push_enter(number, irq, time, cost);
        true
    }

    /// Handles a return. Returns whether that wrote a record, which then has `cost`, or `None` if the return must go to
    /// [`Builder::exit`].
    #[inline(always)]
    pub fn exit(&mut self, slot: u64, time: Nanos, cost: u64) -> Option<bool> {
        let slot_of = |level: u8| self.frames.levels[usize::from(level)].slot;
        if let Some(outer) = self.top.checked_sub(1)
            && slot_of(self.top) == slot
            && slot_of(outer) > slot
            && self.burst.room() > 0
        {
            self.top = outer;
            self.burst.push_return(time, cost);
            return Some(true);
        }

        let mut outer = self.top;
        while outer > 0 && slot_of(outer) == slot {
            outer -= 1;
        }
        let mut ended = usize::from(self.top - outer);
        if self.top > 0 && slot_of(outer) > slot && ended <= self.burst.room() {
            self.top = outer;
        } else {
            std::hint::cold_path();
            self.frames.push_levels(std::mem::take(&mut self.top));
            let popped = self.frames.pop(slot, self.burst.room());
            self.max_top = self.frames.set_first_level();
            ended = popped?;
        }
        for index in 0..ended {
            self.burst.push_return(time, if index == 0 { cost } else { 0 });
        }
        Some(ended > 0)
    }

    /// Does the same for a return whose address is known. It declines any that does not go where the innermost frame at its slot
    /// returns to.
    #[inline(always)]
    pub fn exit_to(&mut self, slot: u64, return_address: u64, time: Nanos, cost: u64) -> Option<bool> {
        let top = &self.frames.levels[usize::from(self.top)];
        if top.slot == slot && top.return_address != return_address { None } else { self.exit(slot, time, cost) }
    }
}

impl Drop for FastPath<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.frames.push_levels(self.top);
    }
}
