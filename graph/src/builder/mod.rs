//! Rebuilds nesting from entry and exit events.
//!
//! A frame is identified by the address of its return-address slot. Stacks grow down, so an event at some slot proves
//! that every frame below it on the same stack is gone, whether or not its return was seen.

mod lane;

use rustc_hash::FxHashMap;

pub use self::lane::{Known, Lane};
use crate::{Ending, Identity, Kind, Location, Nanos, Origin, Record, SymbolId, TaskId};

/// The most calls that one task can have open. Deeper ones are counted as overruns.
pub const DEPTH_LIMIT: usize = 256;

/// Which stack a slot lies on. Slots are compared only within one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    /// The task's own.
    Own,
    /// An interrupt stack, or another task's during a context switch, named by any number unique to it.
    Other(u64),
}

/// When and where a probe was hit.
#[derive(Clone, Copy, Debug)]
pub struct At {
    /// The time of the hit.
    pub time: Nanos,
    /// The vCPU.
    pub cpu: u16,
    /// The running task.
    pub task: TaskId,
    /// The stack that holds `slot`.
    pub stack: Stack,
    /// The address of the frame's return address.
    pub slot: u64,
    /// At a return, the register of the result, if that is recorded.
    pub result: Option<u64>,
}

/// A function was entered.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// When and where.
    pub at: At,
    /// The function, in whatever terms [`Sink::function`] understands.
    pub site: u32,
    /// What the slot holds.
    pub return_address: u64,
    /// The task's pid and name, where known.
    pub identity: Option<Identity>,
    /// Whether this call is known to be in an interrupt. Its callees inherit that.
    pub irq: bool,
    /// Whether the call is kept even when its task is inside no other.
    pub root: bool,
    /// Whether the call itself appears in the trace. A hidden root still lets its callees in.
    pub shown: bool,
    /// Whether it appears wherever it is made. That lets no callee in.
    pub alone: bool,
    /// How it was seen.
    pub origin: Origin,
    /// The registers of its arguments, if they are recorded.
    pub arguments: Option<&'a [u64]>,
}

/// Takes the records. It is asked for names only for calls that are kept.
pub trait Sink {
    /// The function at [`Entry::site`].
    fn function(&mut self, site: u32) -> SymbolId;
    /// Where a return address points.
    fn caller(&mut self, return_address: u64) -> Location;
    /// Takes the next record.
    fn push(&mut self, record: Record);
}

struct Frame {
    stack: Stack,
    slot: u64,
    return_address: u64,
    site: u32,
    irq: bool,
    shown: bool,
    /// Whether it is a root, or inside one.
    in_root: bool,
    sight: Sight,
    /// Whether a probe has seen it set out to return.
    leaving: bool,
}

/// What will show a frame's return.
#[derive(Clone, Copy, PartialEq)]
enum Sight {
    Probe,
    Branch,
    /// Nothing, perhaps: branches have gone missing since it was opened by one.
    Lost,
}

#[derive(Default)]
struct Task {
    frames: Vec<Frame>,
    /// How many of `frames` are shown.
    depth: usize,
    /// The identity that the trace last gave.
    identity: Option<Identity>,
    /// Whether the trace last said that it left its CPU.
    is_off: bool,
}

impl Task {
    /// How many frames outlive an event at `at`, given the test for a frame on the same stack.
    #[inline(always)]
    fn survivors(&self, at: &At, alive: impl Fn(&Frame) -> bool) -> usize {
        // Running on its own stack, a task has left every other. Any other stack proves nothing about frames that
        // were opened before the task first got there.
        let mut keep = if at.stack == Stack::Own { 0 } else { self.frames.len() };
        for (index, frame) in self.frames.iter().enumerate().rev().filter(|(_, frame)| frame.stack == at.stack) {
            if alive(frame) {
                return index + 1;
            }
            keep = keep.min(index);
        }
        keep
    }

    /// Closes all but `keep` frames, and says how many that was.
    #[inline(never)]
    fn close(&mut self, mut keep: usize, at: &At, ending: impl Fn(&Frame) -> Ending, sink: &mut impl Sink) -> usize {
        // Once no live frame vouches for it, a frame that could return unseen would take in its caller's later calls.
        keep -= self.frames[..keep].iter().rev().take_while(|frame| frame.sight == Sight::Lost).count();
        let closed = self.frames.len() - keep;
        for frame in self.frames.drain(keep..).rev().filter(|frame| frame.shown) {
            self.depth -= 1;
            let ending = if frame.leaving { Ending::Returned } else { ending(&frame) };
            if let Some(word) = at.result.filter(|_| ending == Ending::Returned) {
                sink.push(record(at, Kind::Result(word)));
            }
            sink.push(record(at, Kind::Leave(ending)));
        }
        closed
    }

    #[inline(always)]
    fn name(&mut self, at: &At, identity: Option<Identity>, sink: &mut impl Sink) {
        if let Some(identity) = identity.filter(|&identity| self.identity != Some(identity)) {
            self.identity = Some(identity);
            sink.push(record(at, Kind::Name(identity)));
        }
    }
}

#[inline(always)]
fn record(at: &At, kind: Kind) -> Record {
    Record::new(at.time, at.cpu, at.task, kind)
}

/// Events come in runs of one task's, so the latest is kept at hand.
#[derive(Default)]
struct Tasks {
    latest: Option<(TaskId, Task)>,
    others: FxHashMap<TaskId, Task>,
}

impl Tasks {
    #[inline(always)]
    fn find(&mut self, id: TaskId, create: bool) -> Option<&mut Task> {
        if self.latest.as_ref().is_none_or(|latest| latest.0 != id) {
            self.fetch(id, create)?;
        }
        self.latest.as_mut().map(|(_, task)| task)
    }

    #[inline(never)]
    fn fetch(&mut self, id: TaskId, create: bool) -> Option<()> {
        let task = self.others.remove(&id).or_else(|| create.then(Task::default))?;
        self.others.extend(self.latest.replace((id, task)));
        Some(())
    }

    fn get(&self, id: TaskId) -> Option<&Task> {
        self.latest.as_ref().filter(|latest| latest.0 == id).map(|(_, task)| task).or_else(|| self.others.get(&id))
    }

    fn iter(&self) -> impl Iterator<Item = (&TaskId, &Task)> {
        self.others.iter().chain(self.latest.iter().map(|(id, task)| (id, task)))
    }
}

/// Keeps a return stack per task, and turns events into [`Record`]s.
pub struct Builder {
    tasks: Tasks,
    max_depth: usize,
    open: usize,
}

impl Builder {
    /// Calls at `max_depth` and deeper are cut: left out, and not counted as overruns.
    pub fn new(max_depth: Option<usize>) -> Self {
        Self { tasks: Tasks::default(), max_depth: max_depth.unwrap_or(usize::MAX), open: 0 }
    }

    /// Whether any task is inside a call.
    pub fn any_open(&self) -> bool {
        self.open > 0
    }

    /// How many frames are open.
    pub fn open(&self) -> usize {
        self.open
    }

    /// For each task that is inside a call: the site of its innermost one if it is as deep as is kept, and else `None`.
    pub fn at_the_cut(&self) -> impl Iterator<Item = Option<u32>> {
        let innermost =
            |task: &Task| task.frames.last().map(|frame| (task.depth >= self.max_depth).then_some(frame.site));
        self.tasks.iter().filter_map(move |(_, task)| innermost(task))
    }

    /// Takes an entry. Returns whether it opened a frame, whose exit is then wanted.
    #[inline(always)]
    pub fn enter(&mut self, entry: &Entry<'_>, sink: &mut impl Sink) -> bool {
        let at = &entry.at;
        let Some(task) = self.tasks.find(at.task, entry.root || entry.alone) else { return false };

        // The same slot with the same return address is a tail call, which nests.
        let keep = task.survivors(at, |frame| {
            frame.slot > at.slot || (frame.slot == at.slot && frame.return_address == entry.return_address)
        });
        if keep < task.frames.len() || task.frames.last().is_some_and(|frame| frame.sight == Sight::Lost) {
            self.open -= task.close(keep, at, |_| Ending::Inferred, sink);
        }

        let inside_root = task.frames.last().is_some_and(|parent| parent.in_root);
        let (in_root, shown) = (inside_root || entry.root, entry.alone || (entry.shown && (inside_root || entry.root)));
        if !(shown || in_root && !inside_root) || task.depth >= self.max_depth {
            return false;
        }
        if task.depth >= DEPTH_LIMIT {
            sink.push(record(at, Kind::Overrun));
            return false;
        }
        let irq = entry.irq || task.frames.last().is_some_and(|parent| parent.irq);
        let Entry { return_address, site, origin, .. } = *entry;
        let sight = if origin == Origin::Probe { Sight::Probe } else { Sight::Branch };
        let At { stack, slot, .. } = *at;
        task.frames.push(Frame { stack, slot, return_address, site, irq, shown, in_root, sight, leaving: false });
        self.open += 1;
        if shown {
            task.depth += 1;
            task.name(at, entry.identity, sink);
            if let Some(words) = entry.arguments {
                sink.push(record(at, Kind::Arguments(words.into())));
            }
            let (function, caller) = (sink.function(site), sink.caller(return_address));
            sink.push(record(at, Kind::Enter { function, caller, irq, origin }));
        }
        true
    }

    /// Takes a return, of a traced function or any other.
    #[inline(always)]
    pub fn exit(&mut self, at: &At, sink: &mut impl Sink) {
        let Some(task) = self.tasks.find(at.task, false) else { return };
        // Nearly always it is the innermost call's own, and its caller is plainly alive.
        let is_above = |frame: &Frame| frame.stack == at.stack && frame.slot > at.slot && frame.sight == Sight::Probe;
        match &task.frames[..] {
            [] => return,
            [.., top] if is_above(top) => return,
            [.., parent, top]
                if (top.stack, top.slot) == (at.stack, at.slot)
                    && top.shown
                    && at.result.is_none()
                    && is_above(parent) =>
            {
                task.frames.pop();
                (task.depth, self.open) = (task.depth - 1, self.open - 1);
                return sink.push(record(at, Kind::Leave(Ending::Returned)));
            }
            _ => {}
        }
        let keep = task.survivors(at, |frame| frame.slot > at.slot);
        let ending = |frame: &Frame| {
            if (frame.stack, frame.slot) == (at.stack, at.slot) { Ending::Returned } else { Ending::Inferred }
        };
        self.open -= task.close(keep, at, ending, sink);
    }

    /// Takes an exit whose return a branch is about to show. Until then the frames stay open, since the way out may be
    /// a tail call.
    pub fn begin_exit(&mut self, at: &At) {
        let frames = self.tasks.find(at.task, false).into_iter().flat_map(|task| task.frames.iter_mut().rev());
        for frame in frames.take_while(|frame| (frame.stack, frame.slot) == (at.stack, at.slot)) {
            (frame.sight, frame.leaving) = (Sight::Branch, true);
        }
    }

    /// Some of the branches of `at.task` have gone unseen. Its frames that branches opened are closed as inferred, each
    /// as soon as no probed call is open inside it.
    pub fn lose_branches(&mut self, at: &At, sink: &mut impl Sink) {
        let Some(task) = self.tasks.find(at.task, false) else { return };
        task.frames.iter_mut().filter(|frame| frame.sight == Sight::Branch).for_each(|it| it.sight = Sight::Lost);
        self.open -= task.close(task.frames.len(), at, |_| Ending::Inferred, sink);
    }

    /// A task leaves its CPU, or else has one again. That matters only inside a call.
    pub fn switch(&mut self, at: &At, is_off: bool, sink: &mut impl Sink) {
        let Some(task) = self.tasks.find(at.task, false) else { return };
        if task.is_off != is_off && (task.depth > 0 || !is_off) {
            task.is_off = is_off;
            sink.push(record(at, if is_off { Kind::Off } else { Kind::On }));
        }
    }

    /// Adds a record that is no call, after the task's pid and name if the trace lacks those.
    pub fn note(&mut self, at: &At, identity: Option<Identity>, kind: Kind, sink: &mut impl Sink) {
        self.tasks.find(at.task, true).into_iter().for_each(|task| task.name(at, identity, sink));
        sink.push(record(at, kind));
    }

    /// The return address of the open frame at just this place, which a tail call would share.
    pub fn return_address(&self, at: &At) -> Option<u64> {
        let top = self.tasks.get(at.task)?.frames.last()?;
        ((top.stack, top.slot) == (at.stack, at.slot)).then_some(top.return_address)
    }

    /// The stack and slot of a task's innermost open frame.
    pub fn innermost(&self, task: TaskId) -> Option<(Stack, u64)> {
        self.tasks.get(task)?.frames.last().map(|frame| (frame.stack, frame.slot))
    }

    /// Whether a task's calls are being taken in.
    pub fn is_inside_root(&self, task: TaskId) -> bool {
        self.tasks.get(task).and_then(|task| task.frames.last()).is_some_and(|frame| frame.in_root)
    }

    /// The tasks that are inside a call.
    pub fn busy_tasks(&self) -> impl Iterator<Item = TaskId> {
        self.tasks.iter().filter(|(_, task)| !task.frames.is_empty()).map(|(&id, _)| id)
    }

    /// The site of every open frame.
    pub fn open_sites(&self) -> impl Iterator<Item = u32> {
        self.tasks.iter().flat_map(|(_, task)| &task.frames).map(|frame| frame.site)
    }

    /// The roots have changed. Open frames stay open, but take in further calls only inside one that `is_root`.
    pub fn change_roots(&mut self, is_root: impl Fn(u32) -> bool) {
        self.tasks.others.extend(self.tasks.latest.take());
        for task in self.tasks.others.values_mut() {
            let mut in_root = false;
            for frame in &mut task.frames {
                in_root |= is_root(frame.site);
                frame.in_root = in_root;
            }
        }
    }

    /// No return will be seen from here on, so every open frame is closed as inferred.
    pub fn close_all(&mut self, time: Nanos, cpu: impl Fn(TaskId) -> u16, sink: &mut impl Sink) {
        self.tasks.others.extend(self.tasks.latest.take());
        for (&id, task) in &mut self.tasks.others {
            let at = At { time, cpu: cpu(id), task: id, stack: Stack::Own, slot: 0, result: None };
            self.open -= task.close(0, &at, |_| Ending::Inferred, sink);
        }
    }

    /// Frees the return stack of a task that has exited; `at` is its last event.
    pub fn end_task(&mut self, at: &At, sink: &mut impl Sink) {
        let Some((_, mut task)) = self.tasks.find(at.task, false).map(drop).and_then(|()| self.tasks.latest.take())
        else {
            return;
        };
        self.open -= task.close(0, at, |_| Ending::TaskExited, sink);
        sink.push(record(at, Kind::TaskExit));
    }
}
