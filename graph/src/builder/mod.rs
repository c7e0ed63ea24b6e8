//! Rebuilds the nesting of calls from their entries and exits.
//!
//! A frame is identified by its *slot*: the stack address that holds its return address. Stacks grow down, so a hit at
//! some slot proves that every frame below it on the same stack is gone, whether or not its return was seen.
//!
//! On a CPU with a link register, the slot is where a call would have pushed its return address. A function may call another
//! before it has moved the stack pointer, or after it has moved it back, and the two then share a slot. So a return there ends
//! a frame only if it also goes to that frame's return address.

mod fast_path;
mod task;

use std::sync::Arc;

use self::fast_path::Levels;
pub use self::fast_path::{EncodedCall, FastPath};
pub use self::task::ParkedTasks;
use self::task::{Frame, ReturnSeenBy, Tasks};
use crate::value::Value;
use crate::{Ending, Identity, Kind, Location, Nanos, Origin, Record, StackFrame, SymbolId, TaskId};

/// The maximum number of calls that one task can have open. Deeper calls are counted as overruns.
pub const DEPTH_LIMIT: usize = 256;

/// A fork can close frames that it has not opened, so its count of open frames starts here.
const FORKED_OPEN_FRAMES: usize = usize::MAX / 2;

/// The stack that a slot lies on. Slots are compared only within one stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    /// The task's own stack.
    Own,
    /// An interrupt stack, or another task's stack during a context switch. The number is any that is unique to it.
    Other(u64),
}

/// When and where a probe was hit.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    /// The time of the hit.
    pub time: Nanos,
    /// The vCPU that hit the probe.
    pub cpu: u16,
    /// The running task.
    pub task: TaskId,
    /// The stack that holds `slot`.
    pub stack: Stack,
    /// The address of the frame's return address.
    pub slot: u64,
    /// At a return, the function's raw result, if results are recorded.
    pub result: Option<u64>,
}

impl Position {
    /// Makes a record at this time, on this vCPU and in this task.
    #[inline(always)]
    pub fn record(&self, kind: Kind) -> Record {
        Record::new(self.time, self.cpu, self.task, kind)
    }
}

/// The entry into a function.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// When and where the function was entered.
    pub at: Position,
    /// A number for the function, which only [`Sink::function`] interprets.
    pub site: u32,
    /// The address that the slot holds.
    pub return_address: u64,
    /// The task's pid and name, where known.
    pub identity: Option<Identity>,
    /// Whether this call is known to be in an interrupt. Its callees inherit that.
    pub irq: bool,
    /// Whether the call starts a recorded subtree. Other calls are recorded only inside such a subtree.
    pub root: bool,
    /// Whether the call itself appears in the trace. The callees of a hidden root are still recorded.
    pub shown: bool,
    /// Whether the call appears in the trace even outside any root. That does not make its callees appear.
    pub alone: bool,
    /// Whether the call gets a frame even if it does not appear, so that [`Builder::record_stack`] has it.
    pub followed: bool,
    /// How the call was seen.
    pub origin: Origin,
    /// The raw arguments, if arguments are recorded.
    pub arguments: Option<&'a [u64]>,
    /// Whether [`Sink::values`] may have something for this call.
    pub has_values: bool,
}

/// Receives the builder's records. It is asked to look up symbols only for calls that are recorded.
pub trait Sink {
    /// Returns the symbol for an [`Entry::site`].
    fn function(&mut self, site: u32) -> SymbolId;
    /// Returns the location that a return address points to.
    fn caller(&mut self, return_address: u64) -> Location;
    /// Returns the arguments as the trace stores them, given the [`Entry::arguments`] of a call at `site`.
    fn arguments(&mut self, _site: u32, words: &[u64]) -> Arc<[u64]> {
        words.into()
    }
    /// Returns what was read from memory at the entry of the call at `site` that is being recorded.
    fn values(&mut self, _site: u32) -> Option<Arc<[Value]>> {
        None
    }
    /// Lets the sink add records to the return of a call at `site`, which is recorded next.
    #[inline(always)]
    fn returns(&mut self, _site: u32, _at: &Position) {}
    /// Receives the next record.
    fn push(&mut self, record: Record);
}

/// Keeps a return stack for each task, and turns entries and exits into [`Record`]s.
pub struct Builder {
    tasks: Tasks,
    max_depth: usize,
    /// The number of frames in all tasks together.
    open_frames: usize,
    levels: Levels,
}

impl Builder {
    /// Makes a builder that leaves out calls at `max_depth` and deeper. Those are not counted as overruns.
    pub fn new(max_depth: Option<usize>) -> Self {
        Self {
            tasks: Tasks::default(),
            max_depth: max_depth.unwrap_or(usize::MAX),
            open_frames: 0,
            levels: Levels::default(),
        }
    }

    /// Changes the limit that [`Self::new`] was given.
    pub fn set_max_depth(&mut self, max_depth: Option<usize>) {
        self.max_depth = max_depth.unwrap_or(usize::MAX);
    }

    /// Returns a builder for another thread, which takes `task` with it. It gets other tasks through [`Self::swap_parked`].
    pub fn fork(&mut self, task: Option<TaskId>) -> Self {
        Self { tasks: self.tasks.split_off(task), open_frames: FORKED_OPEN_FRAMES, ..Self::new(Some(self.max_depth)) }
    }

    /// Takes back what a fork holds.
    pub fn join(&mut self, fork: Self) {
        self.tasks.extend(fork.tasks);
        self.open_frames = self.open_frames.wrapping_add(fork.open_frames).wrapping_sub(FORKED_OPEN_FRAMES);
    }

    /// Parks every task but this one. Otherwise the task of the latest hit is the one that is not parked.
    pub fn park_all_but(&mut self, task: Option<TaskId>) {
        self.tasks.park_all_but(task);
    }

    /// Exchanges the parked tasks for others.
    pub fn swap_parked(&mut self, parked: &mut ParkedTasks) {
        self.tasks.swap_parked(parked);
    }

    /// Handles an entry. Returns whether it opened a frame, in which case the builder needs to see the exit.
    #[inline(always)]
    pub fn enter(&mut self, entry: &Entry<'_>, sink: &mut impl Sink) -> bool {
        let at = &entry.at;
        let task = if entry.root || entry.alone || entry.followed {
            Some(self.tasks.get_or_create(at.task))
        } else {
            self.tasks.get_mut(at.task)
        };
        let Some(task) = task else { return false };

        let live = task.live_frames(at, |frame| frame.encloses(at.slot, entry.return_address));
        if live < task.frames.len() || task.frames.last().is_some_and(Frame::can_return_unseen) {
            self.open_frames -= task.close_frames(live, at, |_| Ending::Inferred, sink);
        }

        let parent_in_root = task.frames.last().is_some_and(|parent| parent.in_root);
        let in_root = parent_in_root || entry.root;
        let shown = entry.alone || (entry.shown && in_root);
        let starts_subtree = entry.root && !parent_in_root;
        let is_selected = (shown || starts_subtree) && task.depth < self.max_depth;
        if !(is_selected || (entry.followed && task.frames.len() < DEPTH_LIMIT)) {
            return false;
        }
        let shown = shown && is_selected;
        if is_selected && task.depth >= DEPTH_LIMIT {
            sink.push(at.record(Kind::Overrun));
            return false;
        }

        let irq = entry.irq || task.frames.last().is_some_and(|parent| parent.irq);
        task.frames.push(Frame {
            stack: at.stack,
            slot: at.slot,
            return_address: entry.return_address,
            site: entry.site,
            irq,
            shown,
            in_root,
            return_seen_by: match entry.origin {
                Origin::Probe => ReturnSeenBy::Probe,
                Origin::Branch => ReturnSeenBy::Branch,
            },
            is_exiting: false,
        });
        self.open_frames += 1;
        if shown {
            task.depth += 1;
            task.record_identity(at, entry.identity, sink);
            let function = sink.function(entry.site);
            if let Some(words) = entry.arguments {
                let arguments = sink.arguments(entry.site, words);
                sink.push(at.record(Kind::Arguments(arguments)));
            }
            if entry.has_values
                && let Some(values) = sink.values(entry.site)
            {
                sink.push(at.record(Kind::Values(values)));
            }
            let caller = sink.caller(entry.return_address);
            sink.push(at.record(Kind::Enter { function, caller, irq, origin: entry.origin }));
        }
        true
    }

    /// Handles a return, whether of a traced function or of any other.
    #[inline(always)]
    pub fn exit(&mut self, at: &Position, sink: &mut impl Sink) {
        let Some(task) = self.tasks.get_mut(at.task) else { return };
        let is_clearly_live = |frame: &Frame| {
            frame.stack == at.stack && frame.slot > at.slot && frame.return_seen_by == ReturnSeenBy::Probe
        };
        // Nearly every return is that of an untraced callee or of the innermost call, and needs no search.
        match &task.frames[..] {
            [] => {}
            [.., top] if is_clearly_live(top) => {}
            [.., parent, top] if top.is_at(at) && top.shown && at.result.is_none() && is_clearly_live(parent) => {
                sink.returns(top.site, at);
                task.frames.pop();
                task.depth -= 1;
                self.open_frames -= 1;
                sink.push(at.record(Kind::Leave(Ending::Returned)));
            }
            _ => {
                let live = task.live_frames(at, |frame| frame.slot > at.slot);
                let ending = |frame: &Frame| if frame.is_at(at) { Ending::Returned } else { Ending::Inferred };
                self.open_frames -= task.close_frames(live, at, ending, sink);
            }
        }
    }

    /// Returns the slot to give [`Self::exit`] for a return at `at` that goes to `return_address`. If the frame there returns
    /// somewhere else, this is the return of one of its callees, and counts as if it were just below.
    #[inline]
    pub fn slot_of_return(&self, at: &Position, return_address: u64) -> u64 {
        let frames = self.tasks.get(at.task).into_iter().flat_map(|task| task.frames.iter().rev());
        let reached = frames.filter(|frame| frame.stack == at.stack).find(|frame| frame.slot >= at.slot);
        reached.map_or(at.slot, |frame| frame.slot_of_return(at.slot, return_address))
    }

    /// Handles an exit probe whose return a branch record is about to show. The frames stay open until then, because
    /// the function may leave by a tail call.
    pub fn begin_exit(&mut self, at: &Position) {
        let Some(task) = self.tasks.get_mut(at.task) else { return };
        for frame in task.frames.iter_mut().rev().take_while(|frame| frame.is_at(at)) {
            frame.return_seen_by = ReturnSeenBy::Branch;
            frame.is_exiting = true;
        }
    }

    /// Handles a gap in the branches of `at.task`. Each frame that a branch opened is closed as inferred, as soon as no
    /// probed call is open inside it.
    pub fn lose_branches(&mut self, at: &Position, sink: &mut impl Sink) {
        let Some(task) = self.tasks.get_mut(at.task) else { return };
        for frame in &mut task.frames {
            if frame.return_seen_by == ReturnSeenBy::Branch {
                frame.return_seen_by = ReturnSeenBy::Nothing;
            }
        }
        self.open_frames -= task.close_frames(task.frames.len(), at, |_| Ending::Inferred, sink);
    }

    /// Records that `at.task` leaves its CPU, if the task is inside a recorded call.
    pub fn switch_out(&mut self, at: &Position, sink: &mut impl Sink) {
        let Some(task) = self.tasks.get_mut(at.task) else { return };
        if !task.is_off_cpu && task.depth > 0 {
            task.is_off_cpu = true;
            sink.push(at.record(Kind::Off));
        }
    }

    /// Does the same, with its stack, for a task that has any frame at all.
    pub fn switch_out_with_stack(&mut self, at: &Position, identity: Option<Identity>, sink: &mut impl Sink) {
        if self.tasks.get_mut(at.task).is_some_and(|task| !task.is_off_cpu && !task.frames.is_empty()) {
            self.record_stack(at, identity, sink);
            self.tasks.get_or_create(at.task).is_off_cpu = true;
            sink.push(at.record(Kind::Off));
        }
    }

    /// Records every frame of `at.task`, whether or not its call appears in the trace.
    pub fn record_stack(&mut self, at: &Position, identity: Option<Identity>, sink: &mut impl Sink) {
        let task = self.tasks.get_or_create(at.task);
        task.record_identity(at, identity, sink);
        // A guest can open any number of frames by tail calls of a hidden root.
        let innermost = &task.frames[task.frames.len().saturating_sub(DEPTH_LIMIT)..];
        let frames = innermost.iter().map(|frame| StackFrame { function: sink.function(frame.site), irq: frame.irq });
        let stack = Kind::Stack(frames.collect());
        sink.push(at.record(stack));
    }

    /// Records that `at.task` is back on a CPU, if its leaving was recorded.
    pub fn switch_in(&mut self, at: &Position, sink: &mut impl Sink) {
        let Some(task) = self.tasks.get_mut(at.task) else { return };
        if task.is_off_cpu {
            task.is_off_cpu = false;
            sink.push(at.record(Kind::On));
        }
    }

    /// Adds a record that is not a call, preceded by the task's pid and name if the trace does not have those yet.
    pub fn add_record(&mut self, at: &Position, identity: Option<Identity>, kind: Kind, sink: &mut impl Sink) {
        self.name_task(at, identity, sink);
        sink.push(at.record(kind));
    }

    /// Records the pid and name of `at.task`, if they are known and the trace does not have them yet.
    pub fn name_task(&mut self, at: &Position, identity: Option<Identity>, sink: &mut impl Sink) {
        self.tasks.get_or_create(at.task).record_identity(at, identity, sink);
    }

    /// Returns the pid and name that were last recorded for a task.
    pub fn identity(&self, task: TaskId) -> Option<&Identity> {
        self.tasks.get(task)?.identity.as_ref()
    }

    /// Applies a new set of roots. Open frames stay open, but further calls are recorded only inside a frame whose site
    /// passes `is_root`.
    pub fn change_roots(&mut self, is_root: impl Fn(u32) -> bool) {
        for (_, task) in self.tasks.iter_mut() {
            let mut in_root = false;
            for frame in &mut task.frames {
                in_root |= is_root(frame.site);
                frame.in_root = in_root;
            }
        }
    }

    /// Closes every open frame as inferred, for when no more returns will be seen. `cpu` gives each task's vCPU.
    pub fn close_all(&mut self, time: Nanos, cpu: impl Fn(TaskId) -> u16, sink: &mut impl Sink) {
        for (&id, task) in self.tasks.iter_mut() {
            let at = Position { time, cpu: cpu(id), task: id, stack: Stack::Own, slot: 0, result: None };
            self.open_frames -= task.close_frames(0, &at, |_| Ending::Inferred, sink);
        }
    }

    /// Closes the frames of a task that has exited, and forgets the task. `at` is its last hit.
    pub fn end_task(&mut self, at: &Position, sink: &mut impl Sink) {
        let Some(mut task) = self.tasks.remove(at.task) else { return };
        self.open_frames -= task.close_frames(0, at, |_| Ending::TaskExited, sink);
        sink.push(at.record(Kind::TaskExit));
    }

    /// Returns whether any task is inside a call.
    pub fn any_open(&self) -> bool {
        self.open_frames > 0
    }

    /// Returns the number of open frames in all tasks together.
    pub fn open_frames(&self) -> usize {
        self.open_frames
    }

    /// Yields one item for each task that is inside a call: the site of its innermost frame if the task is at the
    /// maximum depth, and otherwise `None`.
    pub fn sites_at_max_depth(&self) -> impl Iterator<Item = Option<u32>> {
        self.tasks.iter().filter_map(|(_, task)| {
            let innermost = task.frames.last()?;
            Some((task.depth >= self.max_depth).then_some(innermost.site))
        })
    }

    /// Returns the return address of the task's innermost frame, if that frame is at the stack and slot of `at`. A tail
    /// call shares it.
    pub fn return_address(&self, at: &Position) -> Option<u64> {
        let innermost = self.innermost_frame(at.task)?;
        innermost.is_at(at).then_some(innermost.return_address)
    }

    /// Returns the stack and slot of a task's innermost frame.
    pub fn innermost(&self, task: TaskId) -> Option<(Stack, u64)> {
        self.innermost_frame(task).map(|frame| (frame.stack, frame.slot))
    }

    /// Returns whether a task is inside a root, so that its calls are being recorded.
    pub fn is_inside_root(&self, task: TaskId) -> bool {
        self.innermost_frame(task).is_some_and(|frame| frame.in_root)
    }

    /// Iterates over the tasks that are inside a call.
    pub fn busy_tasks(&self) -> impl Iterator<Item = TaskId> {
        self.tasks.iter().filter(|(_, task)| !task.frames.is_empty()).map(|(&id, _)| id)
    }

    /// Iterates over the site of every open frame.
    pub fn open_sites(&self) -> impl Iterator<Item = u32> {
        self.tasks.iter().flat_map(|(_, task)| &task.frames).map(|frame| frame.site)
    }

    fn innermost_frame(&self, task: TaskId) -> Option<&Frame> {
        self.tasks.get(task)?.frames.last()
    }
}
