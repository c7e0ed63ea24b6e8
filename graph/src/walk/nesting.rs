//! Nesting: the open calls of each task.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Call;
use super::filter::Verdict;
use super::frame_stack::FrameStack;
use super::timing::{CallTimer, TaskClock};
use crate::value::Value;
use crate::{Identity, Location, Nanos, Origin, SymbolId, TaskId};

/// No trace that guestgraph writes has a task this deep, or this many tasks at once.
pub const MAX_DEPTH: usize = 4096;
const MAX_TASKS: usize = 1 << 20;

/// With more tasks than this, one that is not running keeps no spare frames.
const MAX_TASKS_WITH_SPARE_FRAMES: usize = 512;

/// An open call, whether shown or not.
pub struct Frame {
    pub call: Call,
    pub verdict: Verdict,
    pub timer: CallTimer,
    /// The overruns inside the call that no shown callee has reported.
    pub overruns: u64,
}

impl Frame {
    /// Returns a placeholder for [`FrameStack::push_stale`].
    pub fn blank() -> Self {
        let call = Call {
            index: 0,
            function: SymbolId(0),
            caller: Location { symbol: None, offset: 0 },
            depth: 0,
            cpu: 0,
            task: TaskId(0),
            identity: None,
            start: Nanos(0),
            real_start: Nanos(0),
            irq: false,
            origin: Origin::Probe,
            arguments: None,
            values: None,
            return_values: None,
            followed: None,
        };
        Self { call, verdict: Verdict::SHOWN, timer: CallTimer::default(), overruns: 0 }
    }
}

#[derive(Default)]
pub struct Task {
    pub id: TaskId,
    pub identity: Option<Identity>,
    /// Whether the selection keeps the task, under its current identity.
    pub is_selected: bool,
    /// The vCPU that the task was last seen on.
    pub cpu: u16,
    /// The open calls, outermost first.
    pub frames: FrameStack<Frame>,
    pub clock: TaskClock,
    /// The arguments and the values of the next entry.
    pub pending_arguments: Option<Arc<[u64]>>,
    pub pending_values: Option<Arc<[Value]>>,
    /// The result and the site of the next return.
    pub pending_result: Option<u64>,
    pub pending_exit_site: Option<Location>,
}

impl Task {
    /// Returns how many of the open calls are shown, or may yet be.
    #[inline]
    pub fn shown_depth(&self) -> usize {
        self.frames.last().map_or(0, |top| top.call.depth + usize::from(top.verdict.takes_a_level()))
    }
}

/// Every task that has open calls or a name. Records come in runs from one task, which is kept outside the map.
pub struct Tasks {
    /// The task of the latest record.
    pub current: Box<Task>,
    others: FxHashMap<TaskId, Box<Task>>,
    /// Whether the selection keeps a task that has no name yet.
    are_unnamed_selected: bool,
}

impl Tasks {
    pub fn new(are_unnamed_selected: bool) -> Self {
        let current = Box::new(Task { is_selected: are_unnamed_selected, ..Task::default() });
        Self { current, others: FxHashMap::default(), are_unnamed_selected }
    }

    /// Makes `id` the current task.
    pub fn switch_to(&mut self, id: TaskId) {
        let next = match self.others.remove(&id) {
            Some(task) => task,
            None => Box::new(Task { id, is_selected: self.are_unnamed_selected, ..Task::default() }),
        };
        let mut previous = std::mem::replace(&mut self.current, next);
        if !previous.frames.is_empty() || previous.identity.is_some() {
            if self.others.len() > MAX_TASKS_WITH_SPARE_FRAMES {
                previous.frames.shrink();
            }
            self.others.insert(previous.id, previous);
        }
    }

    /// Forgets the current task's pid and name.
    pub fn forget_identity(&mut self) {
        self.current.identity = None;
        self.current.is_selected = self.are_unnamed_selected;
    }

    #[inline]
    pub fn are_too_many(&self) -> bool {
        self.others.len() >= MAX_TASKS
    }

    /// Returns the id of every task, in order.
    pub fn ids(&self) -> Vec<TaskId> {
        let mut ids: Vec<TaskId> = self.others.keys().copied().chain([self.current.id]).collect();
        ids.sort_unstable();
        ids
    }
}
