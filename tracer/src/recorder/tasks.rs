//! Gives each task a number of its own, although the guest reuses its pids, its `task_struct`s and its stacks.

use guestgraph_graph::TaskId;
use guestgraph_graph::builder::Position;
use guestgraph_guest::tasks::TaskLocation;
use rustc_hash::FxHashMap;

use crate::plan::TaskMark;

/// This is far more than a guest of ours has the memory for, so further tasks are a guest's inventions.
pub const MAX_LIVE_TASKS: usize = 1 << 16;

/// A task that is exiting. It makes a few more calls, and is gone once its vCPU runs anything else.
struct ExitingTask {
    address: u64,
    stack: u64,
    last_hit: Position,
}

/// The part of [`TaskNumbers`] that belongs to no vCPU.
#[derive(Default)]
pub struct KnownTasks {
    by_address: FxHashMap<u64, TaskId>,
    by_stack: FxHashMap<u64, TaskId>,
    last_number: u32,
}

/// The numbers of the tasks that are alive. A task is known by its address, as in [`TaskLocation::task`].
#[derive(Default)]
pub struct TaskNumbers {
    known: KnownTasks,
    /// There is at most one for each vCPU.
    exiting: Vec<ExitingTask>,
}

impl TaskNumbers {
    pub fn with_address(&self, address: u64) -> Option<TaskId> {
        self.known.by_address.get(&address).copied()
    }

    pub fn with_stack(&self, stack_base: u64) -> Option<TaskId> {
        self.known.by_stack.get(&stack_base).copied()
    }

    pub fn live(&self) -> impl ExactSizeIterator<Item = TaskId> {
        self.known.by_address.values().copied()
    }

    /// Returns a number that no task has had.
    pub fn next_number(&mut self) -> TaskId {
        self.known.last_number = self.known.last_number.wrapping_add(1);
        TaskId(self.known.last_number)
    }

    /// Returns the task's number, and gives it one if it has none.
    pub fn get_or_assign(&mut self, location: &TaskLocation) -> TaskId {
        if let Some(task) = self.with_address(location.task) {
            return task;
        }
        let task = self.next_number();
        self.known.by_address.insert(location.task, task);
        self.known.by_stack.insert(location.task_stack, task);
        task
    }

    pub fn is_full(&self) -> bool {
        self.known.by_address.len().max(self.known.by_stack.len()) >= MAX_LIVE_TASKS
    }

    /// Forgets all tasks, and returns their numbers.
    pub fn forget_all(&mut self) -> Vec<TaskId> {
        self.exiting.clear();
        self.known.by_stack.clear();
        self.known.by_address.drain().map(|(_, task)| task).collect()
    }

    /// Takes out the task that is exiting on `cpu`, for a lane. That gets the others through [`Self::swap_known`].
    pub fn fork(&mut self, cpu: u16) -> Self {
        Self { exiting: self.exiting.extract_if(.., |task| task.last_hit.cpu == cpu).collect(), ..Self::default() }
    }

    pub fn join(&mut self, fork: Self) {
        self.exiting.extend(fork.exiting);
    }

    pub fn swap_known(&mut self, known: &mut KnownTasks) {
        std::mem::swap(&mut self.known, known);
    }

    pub fn last_hits_of_exiting(&self) -> impl Iterator<Item = &Position> {
        self.exiting.iter().map(|task| &task.last_hit)
    }

    #[inline(always)]
    pub fn any_exiting(&self) -> bool {
        !self.exiting.is_empty()
    }

    /// Notes a hit of a task that may be exiting, and says whether it is.
    pub fn note_hit(&mut self, at: Position) -> bool {
        let Some(exiting) = self.exiting.iter_mut().find(|exiting| exiting.last_hit.task == at.task) else {
            return false;
        };
        exiting.last_hit = at;
        true
    }

    /// Notes that a task has entered the last function that can be traced before it is gone.
    pub fn begin_exit(&mut self, location: &TaskLocation, at: Position) {
        self.exiting.push(ExitingTask { address: location.task, stack: location.task_stack, last_hit: at });
    }

    /// Retires one exiting task that must be gone, given that `cpu` is running the task at `location` and is entering a
    /// function with this `mark`. Returns the retired task's last hit.
    pub fn retire_one(&mut self, cpu: u16, location: &TaskLocation, mark: Option<TaskMark>) -> Option<Position> {
        let is_gone = |exiting: &ExitingTask| {
            if exiting.address == location.task {
                // A new task has been given the old one's `task_struct`.
                mark == Some(TaskMark::Started)
            } else {
                exiting.last_hit.cpu == cpu
            }
        };
        let gone = self.exiting.swap_remove(self.exiting.iter().position(is_gone)?);
        self.known.by_address.remove(&gone.address);
        self.known.by_stack.remove(&gone.stack);
        Some(gone.last_hit)
    }

    /// Retires every exiting task at the end of the run, and returns their last hits.
    pub fn retire_all(&mut self) -> Vec<Position> {
        self.exiting.drain(..).map(|exiting| exiting.last_hit).collect()
    }
}
