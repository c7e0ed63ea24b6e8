//! Remembers what the last lines showed for each vCPU and task, and prints the banners and arrows that changes need.

use std::io::{self, Write};

use rustc_hash::FxHashMap;

use super::printer::{Label, Printer};
use crate::{Call, Identity, Nanos, TaskId};

/// An index into [`Layout::tasks`], which saves a hash lookup on each line.
#[derive(Clone, Copy, Default)]
pub struct TaskIndex(usize);

/// The state of a task as of its last line.
#[derive(Default)]
pub struct TaskState {
    cpu: u16,
    depth: usize,
    /// Calls shallower than this were entered before the task was last switched out or moved, so their closing braces
    /// are named.
    named_brace_depth: usize,
    pub in_irq: bool,
    pub identity: Option<Identity>,
}

/// The task that a vCPU's last line showed.
#[derive(Clone, Copy)]
struct Running {
    id: TaskId,
    index: TaskIndex,
    identity: Option<Identity>,
}

#[derive(Default)]
struct CpuState {
    running: Option<Running>,
    label: Label,
}

/// Where a line goes: on which vCPU, whether in an interrupt, and how deep.
#[derive(Clone, Copy, Default)]
pub struct Placement {
    pub cpu: u16,
    pub irq: bool,
    pub depth: usize,
}

/// The task that a line belongs to, and where the line goes.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub task: TaskId,
    pub identity: &'a Option<Identity>,
    pub placement: Placement,
}

impl<'a> Owner<'a> {
    /// Returns the owner of the line for a call's entry.
    #[inline(always)]
    pub fn of(call: &'a Call) -> Self {
        let placement = Placement { cpu: call.cpu, irq: call.irq, depth: call.depth };
        Self { task: call.task, identity: &call.identity, placement }
    }
}

/// What a line does to its task's calls.
#[derive(Clone, Copy)]
pub enum LineKind {
    /// The line opens a brace.
    Open,
    /// The line ends a call that took this long.
    Close(Nanos),
    Comment,
}

pub struct Layout<W> {
    pub printer: Printer<W>,
    cpus: Vec<CpuState>,
    tasks: Vec<TaskState>,
    task_indices: FxHashMap<TaskId, TaskIndex>,
    free_indices: Vec<TaskIndex>,
    /// Whether the trace has ended. The list of open calls that follows has no banners or arrows.
    pub has_ended: bool,
}

impl<W: Write> Layout<W> {
    pub fn new(printer: Printer<W>) -> Self {
        Self {
            printer,
            cpus: Vec::new(),
            tasks: Vec::new(),
            task_indices: FxHashMap::default(),
            free_indices: Vec::new(),
            has_ended: false,
        }
    }

    fn index_of(&mut self, task: TaskId) -> TaskIndex {
        *self.task_indices.entry(task).or_insert_with(|| {
            self.free_indices.pop().unwrap_or_else(|| {
                self.tasks.push(TaskState::default());
                TaskIndex(self.tasks.len() - 1)
            })
        })
    }

    pub fn task(&mut self, task: TaskId) -> &TaskState {
        let TaskIndex(index) = self.index_of(task);
        &self.tasks[index]
    }

    /// Frees the state of a task that has exited. Its vCPU keeps its label and its id, which is never reused, for the
    /// next banner.
    pub fn forget_task(&mut self, task: TaskId) {
        if let Some(index) = self.task_indices.remove(&task) {
            self.tasks[index.0] = TaskState::default();
            self.free_indices.push(index);
        }
    }

    /// Returns the index of the owner's task, if its vCPU already has the right label for it.
    #[inline(always)]
    pub fn if_labelled(&self, owner: Owner<'_>) -> Option<TaskIndex> {
        let running = self.cpus.get(usize::from(owner.placement.cpu))?.running.as_ref()?;
        (running.id == owner.task && running.identity == *owner.identity).then_some(running.index)
    }

    /// Gives `cpu` the label of another task, with a banner, or a new label for the same task.
    #[inline(never)]
    fn relabel(&mut self, cpu: u16, id: TaskId, &identity: &Option<Identity>) -> io::Result<TaskIndex> {
        let index = self.index_of(id);
        let task = &mut self.tasks[index.0];
        task.identity = identity;

        self.cpus.resize_with(self.cpus.len().max(usize::from(cpu) + 1), CpuState::default);
        let state = &mut self.cpus[usize::from(cpu)];
        let relabelled =
            CpuState { running: Some(Running { id, index, identity }), label: Label::for_task(id, identity) };
        let previous = std::mem::replace(state, relabelled);
        if previous.running.is_some_and(|running| running.id != id) {
            task.named_brace_depth = task.depth;
            if !self.has_ended {
                self.printer.task_switch_banner(cpu, &previous.label, &state.label)?;
            }
        }
        Ok(index)
    }

    /// Begins a line, after any banner and interrupt arrow that it needs. Returns the index of its task.
    #[inline(always)]
    pub fn begin_line(&mut self, owner: Owner<'_>, kind: LineKind) -> io::Result<TaskIndex> {
        let index = match self.if_labelled(owner) {
            Some(index) => index,
            None => self.relabel(owner.placement.cpu, owner.task, owner.identity)?,
        };
        self.begin_labelled_line(index, owner.placement, kind)?;
        Ok(index)
    }

    /// Begins a line on a vCPU that already has the right label.
    #[inline(always)]
    pub fn begin_labelled_line(&mut self, index: TaskIndex, placement: Placement, kind: LineKind) -> io::Result<()> {
        let Placement { cpu, irq, depth } = placement;
        let task = &mut self.tasks[index.0];
        let label = &self.cpus[usize::from(cpu)].label;
        if task.cpu != cpu {
            task.named_brace_depth = task.depth;
        }
        if task.in_irq != irq && !self.has_ended {
            self.printer.interrupt_arrow(cpu, label, irq)?;
        }
        task.cpu = cpu;
        task.in_irq = irq;
        task.depth = if matches!(kind, LineKind::Open) { depth + 1 } else { depth };
        let duration = if let LineKind::Close(duration) = kind { Some(duration) } else { None };
        self.printer.begin_line(cpu, label, duration, depth);
        Ok(())
    }

    /// Notes that a task closes its brace at `depth`, and returns whether that brace needs its function's name.
    #[inline(always)]
    pub fn close_brace(&mut self, index: TaskIndex, depth: usize) -> bool {
        let task = &mut self.tasks[index.0];
        let needs_name = depth < task.named_brace_depth;
        task.named_brace_depth = task.named_brace_depth.min(depth);
        needs_name
    }
}
