//! Tells the VMM's trampolines what to read, and makes sense of what they have read about the running task.

use guestgraph_graph::{Comm, Identity};
use guestgraph_guest::tasks::Offsets;
use guestgraph_tracer::{self as tracer};
use guestgraph_vmm::fetch::{Base, Fetch};
use guestgraph_vmm::inline::{Costs, PerCpu, Recipe};

/// A task's name is read as two words of this size.
const WORD_BYTES: i32 = 8;

/// How the inline engine is to run.
#[derive(Clone, Copy)]
pub struct InlineEngine {
    /// What its trampolines cost on this host.
    pub costs: Costs,
    /// How many bytes may wait in each vCPU's ring.
    pub ring_bytes: usize,
    /// Whether the user asked for it by name, so that it is an error to go on without it.
    pub is_required: bool,
}

const _: () = assert!(tracer::MAX_EMITTED_WORDS <= guestgraph_vmm::inline::MAX_EMITTED_WORDS);

/// Translates one of the tracer's recipes.
pub fn translate_recipe(recipe: tracer::Recipe) -> Recipe {
    let translate = |fetch| match fetch {
        tracer::Fetch::Argument(index) => Base::Argument(index).into(),
        tracer::Fetch::Stack(offset) => Fetch { base: Base::Slot, offsets: vec![offset] },
        tracer::Fetch::Result => Base::Result.into(),
        tracer::Fetch::Site => Base::Site.into(),
    };
    let fetches = recipe.fetches.into_iter().map(translate).collect();
    Recipe { fetches, programs: recipe.programs, renews_context: recipe.rereads_task }
}

/// What a trampoline records whenever it finds that the current task has changed.
#[derive(Clone, Copy, Default)]
pub struct TaskContext {
    /// The address of the task.
    pub task: u64,
    /// The base of the task's stack.
    pub task_stack: u64,
    /// The task's pid and name.
    pub identity: Option<Identity>,
    /// The top of the vCPU's interrupt stack, or 0 if it has none.
    pub irq_stack: u64,
}

impl TaskContext {
    /// Returns the per-CPU reads of every trampoline, whose context [`Self::parse`] understands.
    pub fn reads(offsets: Offsets) -> PerCpu {
        let current = Base::PerCpu(offsets.current);
        let member = |offset| Fetch { base: current, offsets: vec![offset] };
        let mut context = vec![
            Fetch::from(current),
            member(offsets.pid),
            member(offsets.stack),
            member(offsets.comm),
            member(offsets.comm + WORD_BYTES),
        ];
        if let Some(irq_stack) = offsets.irq_stack {
            context.push(Base::PerCpu(irq_stack).into());
        }
        PerCpu {
            cpu_number: offsets.cpu_number,
            sample: offsets.preempt_count,
            context_key: offsets.current,
            context,
            // Frames are matched by their stack, so that must be known from the first call on it.
            set_up_late: offsets.irq_stack,
        }
    }

    /// Returns `None` if there are too few words. A KVM guest has the host's byte order.
    pub fn parse(words: &[u64]) -> Option<Self> {
        let [task, pid, task_stack, comm_start, comm_end, ref irq_stack @ ..] = *words else { return None };
        let comm = Comm::new([comm_start.to_ne_bytes(), comm_end.to_ne_bytes()].as_flattened());
        Some(Self {
            task,
            task_stack,
            identity: Some(Identity { pid: pid as u32, comm }),
            irq_stack: irq_stack.first().copied().unwrap_or(0),
        })
    }
}
