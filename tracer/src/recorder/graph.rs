//! The graph under construction, and the task that each vCPU is running.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use guestgraph_graph::branch::Source;
use guestgraph_graph::builder::{Builder, Position, Stack};
use guestgraph_graph::{Comm, Identity, Kind, Nanos, TaskId};
use guestgraph_guest::tasks::{Layout, TaskLocation};

use super::lanes::Pool;
use super::tasks::TaskNumbers;
use crate::misses::Selected;
use crate::plan::TaskMark;
use crate::symbolizer::Symbolizer;
use crate::target::KernelMemory;

/// A moment on a vCPU, and the frame that the vCPU is in. It becomes an [`Position`] once its task is known.
#[derive(Clone, Copy)]
pub struct HitPoint {
    pub time: Nanos,
    pub cpu: u16,
    pub slot: u64,
}

impl HitPoint {
    #[inline(always)]
    pub fn in_task(self, task: TaskId, stack: Stack) -> Position {
        Position { time: self.time, cpu: self.cpu, task, stack, slot: self.slot, result: None }
    }
}

/// Returns the place of a record that belongs to a task, but to none of its frames.
pub fn outside_frames(time: Nanos, cpu: u16, task: TaskId) -> Position {
    HitPoint { time, cpu, slot: 0 }.in_task(task, Stack::Own)
}

/// What is known about one vCPU.
#[derive(Clone, Default)]
pub struct CpuState {
    /// The address of the running task, or 0 if that is not known.
    pub task_address: u64,
    /// The base of the running task's stack.
    pub task_stack: u64,
    /// The running task's latest hit, if that task has a number.
    pub latest: Option<Position>,
    /// The running task's pid and name.
    pub identity: Option<Identity>,
    /// The same as its `task_struct` holds them, where a kernel thread's name may be cut short.
    pub identity_as_read: Option<Identity>,
    /// The source whose branch records go into the trace now.
    pub branch_source: Option<Source>,
    /// Whether recording is paused on this vCPU.
    pub is_paused: bool,
    /// The pids whose recording is paused on this vCPU.
    pub paused_pids: BTreeSet<u32>,
}

impl CpuState {
    /// Says whether recording is paused for the running task.
    #[inline]
    pub fn is_muted(&self) -> bool {
        self.is_paused
            || (!self.paused_pids.is_empty()
                && self.identity.is_some_and(|identity| self.paused_pids.contains(&identity.pid)))
    }

    /// Returns the number of the running task, if it has one.
    pub fn task(&self) -> Option<TaskId> {
        self.latest.map(|at| at.task)
    }

    fn forget_task(&mut self) {
        self.task_address = 0;
        self.latest = None;
    }
}

pub struct Graph<'k> {
    pub builder: Builder,
    pub sink: Symbolizer<'k>,
    pub tasks: TaskNumbers,
    pub layout: Layout,
    pub(super) memory: KernelMemory,
    pub has_depth_limit: bool,
    /// Whether each wake-up and each switch is recorded with its stack.
    pub records_stacks: bool,
    pub selected: Selected,
    /// Indexed by vCPU.
    pub cpus: Vec<CpuState>,
    /// Only a lane has these: where it gets its tasks from, and how many hits were of a task that another lane had.
    pub(super) pool: Option<Arc<Mutex<Pool>>>,
    pub(super) refused_hits: u64,
}

impl<'k> Graph<'k> {
    pub fn new(
        sink: Symbolizer<'k>,
        layout: Layout,
        memory: KernelMemory,
        cpu_count: u16,
        max_depth: Option<usize>,
    ) -> Self {
        Self {
            builder: Builder::new(max_depth),
            sink,
            tasks: TaskNumbers::default(),
            layout,
            memory,
            selected: Selected::default(),
            has_depth_limit: max_depth.is_some(),
            records_stacks: false,
            cpus: vec![CpuState::default(); cpu_count.into()],
            pool: None,
            refused_hits: 0,
        }
    }

    /// Returns the graph for a lane, which takes the task that `cpu` is running.
    pub(super) fn fork(&mut self, cpu: u16, sink: Symbolizer<'k>) -> Self {
        let mut lane = Self::new(sink, self.layout.clone(), self.memory.clone(), self.cpus.len() as u16, None);
        lane.builder = self.builder.fork(self.cpu(cpu).task());
        lane.tasks = self.tasks.fork(cpu);
        lane.records_stacks = self.records_stacks;
        *lane.cpu_mut(cpu) = self.cpu(cpu).clone();
        lane
    }

    pub fn set_max_depth(&mut self, max_depth: Option<usize>) {
        self.builder.set_max_depth(max_depth);
        self.has_depth_limit = max_depth.is_some();
    }

    #[inline(always)]
    pub fn cpu(&self, cpu: u16) -> &CpuState {
        &self.cpus[usize::from(cpu)]
    }

    #[inline(always)]
    pub fn cpu_mut(&mut self, cpu: u16) -> &mut CpuState {
        &mut self.cpus[usize::from(cpu)]
    }

    /// Says whether what the task on `cpu` does now is to be left out, and notes that a pause of its pid had an effect.
    #[inline(always)]
    pub fn mutes(&mut self, cpu: u16) -> bool {
        let state = &self.cpus[usize::from(cpu)];
        let is_muted = state.is_muted();
        if is_muted && let Some(identity) = state.identity {
            self.selected.paused_pids.entry(identity.pid).and_modify(|was_seen| *was_seen = true);
        }
        is_muted
    }

    /// Notes the pid and name that were read from the running task, which is at `task_address`.
    #[inline(always)]
    pub fn set_identity(&mut self, at: &Position, task_address: u64, read: Option<Identity>) {
        let identity = read.map(|read| self.whole_identity(Some(at.task), task_address, read));
        let cpu = self.cpu_mut(at.cpu);
        cpu.identity_as_read = read;
        cpu.identity = identity;
    }

    pub fn forget_identity(&mut self, cpu: u16) {
        let cpu = self.cpu_mut(cpu);
        cpu.identity_as_read = None;
        cpu.identity = None;
    }

    /// Returns the identity that was `read` from a task, with the rest of its name if it is a kernel thread that has more.
    #[inline(always)]
    pub fn whole_identity(&self, task: Option<TaskId>, task_address: u64, read: Identity) -> Identity {
        if !read.comm.may_be_cut() {
            return read;
        }
        Identity { comm: self.whole_name(task, task_address, read.comm).unwrap_or(read.comm), ..read }
    }

    /// A buffered hit can be older than the end of its task, so a name that has been found once is not read again, and
    /// one that is read must start as the hit's does.
    #[cold]
    fn whole_name(&self, task: Option<TaskId>, task_address: u64, start: Comm) -> Option<Comm> {
        let continues = |name: &Comm| *name != start && name.as_bytes().starts_with(start.as_bytes());
        let recorded = task.and_then(|task| self.builder.identity(task)).map(|identity| identity.comm);
        recorded.filter(continues).or_else(|| {
            let name = self.layout.kthread_name(&self.memory, task_address, Comm::FULL_LEN as u64 - 1)?;
            Some(Comm::full(name.as_bytes())).filter(continues)
        })
    }

    /// Returns the pid and name of `at.task`, unless its vCPU has shown another task since it last showed that one.
    pub fn identity_at(&self, at: &Position) -> Option<Identity> {
        let cpu = self.cpu(at.cpu);
        cpu.identity.filter(|_| cpu.task() == Some(at.task))
    }

    /// Records the running task's name, if the trace has an earlier one for it.
    pub fn record_rename(&mut self, at: &Position) {
        if self.builder.identity(at.task).is_some() {
            self.builder.name_task(at, self.identity_at(at), &mut self.sink);
        }
    }

    /// Says whether the task that `cpu` is running is inside a root.
    pub fn is_inside_root(&self, cpu: u16) -> bool {
        self.cpu(cpu).task().is_some_and(|task| self.builder.is_inside_root(task))
    }

    /// Notes that a vCPU is running the task at `location`, and is entering a function with this `mark` if it has one.
    ///
    /// Returns `None` if the task has no number. It gets one if `needs_number` is set.
    #[inline(always)]
    pub fn observe_task(
        &mut self,
        point: HitPoint,
        location: &TaskLocation,
        mark: Option<TaskMark>,
        needs_number: bool,
    ) -> Option<Position> {
        let stack = location.other_stack.map_or(Stack::Own, Stack::Other);
        let cpu = &mut self.cpus[usize::from(point.cpu)];
        if cpu.task_address == location.task && mark.is_none() && !self.tasks.any_exiting() {
            match &mut cpu.latest {
                Some(latest) => {
                    latest.time = point.time;
                    latest.stack = stack;
                    latest.slot = point.slot;
                    return Some(*latest);
                }
                None if !needs_number => return None,
                None => {}
            }
        }
        self.observe_task_change(point, location, stack, mark, needs_number)
    }

    /// The part of [`Self::observe_task`] for a hit at which a task may start, exit or be switched to.
    #[inline(never)]
    fn observe_task_change(
        &mut self,
        point: HitPoint,
        location: &TaskLocation,
        stack: Stack,
        mark: Option<TaskMark>,
        needs_number: bool,
    ) -> Option<Position> {
        if let Some(pool) = self.pool.take() {
            let change = |graph: &mut Self| graph.change_task(point, location, stack, mark, needs_number);
            let at = self.switch_in_lane(&pool, point.cpu, location.task, change);
            self.pool = Some(pool);
            return at;
        }

        if self.tasks.is_full() {
            let reason = "the guest has too many tasks; those so far are ended here, and get new numbers";
            self.sink.output.note_gap(reason);
            for task in self.tasks.forget_all() {
                self.builder.end_task(&point.in_task(task, stack), &mut self.sink);
            }
            self.cpus.iter_mut().for_each(CpuState::forget_task);
        }
        self.change_task(point, location, stack, mark, needs_number)
    }

    fn change_task(
        &mut self,
        point: HitPoint,
        location: &TaskLocation,
        stack: Stack,
        mark: Option<TaskMark>,
        needs_number: bool,
    ) -> Option<Position> {
        while let Some(last_hit) = self.tasks.retire_one(point.cpu, location, mark) {
            self.builder.end_task(&last_hit, &mut self.sink);
        }

        let task = if needs_number {
            Some(self.tasks.get_or_assign(location))
        } else {
            self.tasks.with_address(location.task)
        };
        let at = task.map(|task| point.in_task(task, stack));
        if let Some(at) = at {
            let is_exiting = self.tasks.note_hit(at);
            if !is_exiting && mark == Some(TaskMark::Exiting) {
                self.tasks.begin_exit(location, at);
            }
        }

        let previous = std::mem::replace(&mut self.cpu_mut(point.cpu).latest, at);
        if previous.map(|previous| previous.task) != task {
            if let Some(previous) = previous {
                self.switch_out(&Position { time: point.time, ..previous });
            }
            if let Some(at) = at {
                self.builder.switch_in(&at, &mut self.sink);
            }
        }
        for (index, cpu) in (0..).zip(&mut self.cpus) {
            if index == point.cpu {
                cpu.task_address = location.task;
                cpu.task_stack = location.task_stack;
            } else if cpu.task_address == location.task {
                // The task has migrated from there.
                cpu.forget_task();
            }
        }
        at
    }

    /// The vCPU must still have the pid and the name of the task that is leaving it.
    fn switch_out(&mut self, at: &Position) {
        if self.records_stacks {
            self.builder.switch_out_with_stack(at, self.cpu(at.cpu).identity, &mut self.sink);
        } else {
            self.builder.switch_out(at, &mut self.sink);
        }
    }

    /// Records that the task which is running at `at` wakes the one with this pid.
    pub fn note_wakeup(&mut self, at: &Position, pid: u32) {
        if self.records_stacks {
            self.builder.record_stack(at, self.identity_at(at), &mut self.sink);
        }
        self.note(at, Kind::Wakeup(pid));
    }

    /// Finds the task of a hit that has only a slot. `other_stack` is as in [`crate::HitTask::ByStack`].
    #[inline(always)]
    pub fn infer_task(&mut self, point: HitPoint, other_stack: Option<u64>) -> Option<Position> {
        let cpu = self.cpu(point.cpu);
        let at = if self.layout.is_on(cpu.task_stack, point.slot) {
            point.in_task(cpu.task()?, Stack::Own)
        } else {
            self.infer_task_off_its_stack(point, other_stack)?
        };
        if self.tasks.any_exiting() {
            self.tasks.note_hit(at);
        }
        Some(at)
    }

    /// A slot that is not on the stack of the vCPU's latest task is on an interrupt stack, or else is the first sign that
    /// the vCPU has switched to another task.
    #[inline(never)]
    fn infer_task_off_its_stack(&self, point: HitPoint, other_stack: Option<u64>) -> Option<Position> {
        let stack_base = self.layout.stack_of(point.slot);
        let stack = Stack::Other(other_stack.unwrap_or(stack_base));
        let latest_task = self.cpu(point.cpu).task();
        // A context switch changes the stack before it changes the current task, and makes calls in between.
        let latest_task_is_here = latest_task
            .and_then(|task| self.builder.innermost(task))
            .is_some_and(|(innermost_stack, _)| innermost_stack == stack);
        if !latest_task_is_here
            && stack == Stack::Other(stack_base)
            && let Some(owner) = self.tasks.with_stack(stack_base)
        {
            return Some(point.in_task(owner, Stack::Own));
        }
        Some(point.in_task(latest_task?, stack))
    }

    /// Writes a record that is no call for the task that is running at `at`.
    pub fn note(&mut self, at: &Position, kind: Kind) {
        let identity = self.identity_at(at);
        self.builder.add_record(at, identity, kind, &mut self.sink);
    }

    /// Closes every open call as inferred, because no return will be seen from here on.
    pub fn close_all_calls(&mut self) {
        let cpus = &self.cpus;
        let cpu_of = |task| cpus.iter().position(|cpu| cpu.task() == Some(task)).unwrap_or(0) as u16;
        self.builder.close_all(self.sink.output.now(), cpu_of, &mut self.sink);
    }

    /// Closes the calls of the tasks that were exiting when the run ended.
    pub fn end_exiting_tasks(&mut self) {
        for last_hit in self.tasks.retire_all() {
            self.builder.end_task(&last_hit, &mut self.sink);
        }
    }
}
