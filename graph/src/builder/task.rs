//! The builder's state: a return stack for each task.

use rustc_hash::FxHashMap;

use super::{Position, Sink, Stack};
use crate::{Ending, Identity, Kind, TaskId};

/// An open call.
pub struct Frame {
    pub stack: Stack,
    pub slot: u64,
    pub return_address: u64,
    pub site: u32,
    pub irq: bool,
    /// Whether the call is in the trace. A hidden root has a frame, but no records.
    pub shown: bool,
    /// Whether the call is a root, or inside one.
    pub in_root: bool,
    pub return_seen_by: ReturnSeenBy,
    /// Whether an exit probe has seen the call begin to return.
    pub is_exiting: bool,
}

/// What will show a frame's return.
#[derive(Clone, Copy, PartialEq)]
pub enum ReturnSeenBy {
    Probe,
    Branch,
    /// A branch opened the frame, and branches have been lost since. The return may have been among them.
    Nothing,
}

impl Frame {
    #[inline(always)]
    pub fn is_at(&self, at: &Position) -> bool {
        self.stack == at.stack && self.slot == at.slot
    }

    /// Returns whether a call that is entered on the same stack lies inside this frame. A call in the same slot with
    /// the same return address is a tail call, which nests.
    #[inline(always)]
    pub fn encloses(&self, slot: u64, return_address: u64) -> bool {
        self.slot > slot || (self.slot == slot && self.return_address == return_address)
    }

    /// Does what [`super::Builder::slot_of_return`] does, given that this is the innermost frame which is not below `slot`.
    #[inline(always)]
    pub fn slot_of_return(&self, slot: u64, return_address: u64) -> u64 {
        slot.saturating_sub((self.slot == slot && self.return_address != return_address).into())
    }

    #[inline(always)]
    pub fn can_return_unseen(&self) -> bool {
        self.return_seen_by == ReturnSeenBy::Nothing
    }
}

#[derive(Default)]
pub struct Task {
    /// The open calls, outermost first.
    pub frames: Vec<Frame>,
    /// How many of `frames` are shown.
    pub depth: usize,
    /// The pid and name that were last recorded for the task.
    pub identity: Option<Identity>,
    /// Whether the task's last recorded context switch took it off its CPU.
    pub is_off_cpu: bool,
}

impl Task {
    /// Returns how many of the outer frames are still live after a hit at `at`. `is_live` decides that for a frame on
    /// the same stack as the hit.
    #[inline(always)]
    pub fn live_frames(&self, at: &Position, is_live: impl Fn(&Frame) -> bool) -> usize {
        // A task that runs on its own stack has left every other. A hit on any other stack proves nothing about frames
        // that were opened before the task first got there.
        let mut live = if at.stack == Stack::Own { 0 } else { self.frames.len() };
        for (index, frame) in self.frames.iter().enumerate().rev().filter(|(_, frame)| frame.stack == at.stack) {
            if is_live(frame) {
                return index + 1;
            }
            live = live.min(index);
        }
        live
    }

    /// Closes all but the outer `keep` frames, and returns how many it closed.
    #[inline(never)]
    pub fn close_frames(
        &mut self,
        mut keep: usize,
        at: &Position,
        ending: impl Fn(&Frame) -> Ending,
        sink: &mut impl Sink,
    ) -> usize {
        // A frame that can return unseen is known to be live only while a live frame is inside it. If it stayed open
        // any longer, its caller's later calls would appear inside it.
        keep -= self.frames[..keep].iter().rev().take_while(|frame| frame.can_return_unseen()).count();
        let closed = self.frames.len() - keep;
        for frame in self.frames.drain(keep..).rev().filter(|frame| frame.shown) {
            self.depth -= 1;
            let ending = if frame.is_exiting { Ending::Returned } else { ending(&frame) };
            if ending == Ending::Returned {
                sink.returns(frame.site, at);
                if let Some(word) = at.result {
                    sink.push(at.record(Kind::Result(word)));
                }
            }
            sink.push(at.record(Kind::Leave(ending)));
        }
        closed
    }

    /// Records the task's pid and name, if they are known and have changed.
    #[inline(always)]
    pub fn record_identity(&mut self, at: &Position, identity: Option<Identity>, sink: &mut impl Sink) {
        if let Some(identity) = identity
            && self.identity != Some(identity)
        {
            self.identity = Some(identity);
            sink.push(at.record(Kind::Name(identity)));
        }
    }
}

/// The tasks that a [`Builder`](super::Builder) is not working on.
#[derive(Default)]
pub struct ParkedTasks(FxHashMap<TaskId, Task>);

/// A map of tasks. Hits come in runs from one task, so the task that was used last is kept outside the hash map.
#[derive(Default)]
pub struct Tasks {
    cached: Option<(TaskId, Task)>,
    others: FxHashMap<TaskId, Task>,
}

impl Tasks {
    pub fn get(&self, id: TaskId) -> Option<&Task> {
        match &self.cached {
            Some((cached_id, task)) if *cached_id == id => Some(task),
            _ => self.others.get(&id),
        }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: TaskId) -> Option<&mut Task> {
        if !self.is_cached(id) && !self.try_cache(id) {
            return None;
        }
        self.cached.as_mut().map(|(_, task)| task)
    }

    #[inline(always)]
    pub fn get_or_create(&mut self, id: TaskId) -> &mut Task {
        if !self.is_cached(id) && !self.try_cache(id) {
            self.empty_cache();
        }
        let (_, task) = self.cached.get_or_insert_with(|| (id, Task::default()));
        task
    }

    pub fn remove(&mut self, id: TaskId) -> Option<Task> {
        if self.is_cached(id) { self.cached.take().map(|(_, task)| task) } else { self.others.remove(&id) }
    }

    /// Takes a task out, into a map of its own.
    pub fn split_off(&mut self, id: Option<TaskId>) -> Self {
        self.empty_cache();
        Self { cached: id.and_then(|id| self.others.remove_entry(&id)), others: FxHashMap::default() }
    }

    pub fn extend(&mut self, other: Self) {
        self.others.extend(other.cached.into_iter().chain(other.others));
    }

    pub fn park_all_but(&mut self, id: Option<TaskId>) {
        if id.is_none_or(|id| self.get_mut(id).is_none()) {
            self.empty_cache();
        }
    }

    pub fn swap_parked(&mut self, parked: &mut ParkedTasks) {
        std::mem::swap(&mut self.others, &mut parked.0);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&TaskId, &Task)> {
        self.others.iter().chain(self.cached.iter().map(|(id, task)| (id, task)))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&TaskId, &mut Task)> {
        self.empty_cache();
        self.others.iter_mut()
    }

    #[inline(always)]
    fn is_cached(&self, id: TaskId) -> bool {
        matches!(self.cached, Some((cached_id, _)) if cached_id == id)
    }

    /// Moves a task from the hash map to the cache. Returns `false` if there is no such task.
    #[inline(never)]
    fn try_cache(&mut self, id: TaskId) -> bool {
        let Some(task) = self.others.remove(&id) else { return false };
        self.empty_cache();
        self.cached = Some((id, task));
        true
    }

    #[inline(never)]
    fn empty_cache(&mut self) {
        if let Some((id, task)) = self.cached.take() {
            self.others.insert(id, task);
        }
    }
}
