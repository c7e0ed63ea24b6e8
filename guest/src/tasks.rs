//! Which task a vCPU is running, and on which stack.

use serde::{Deserialize, Serialize};

use crate::btf::Btf;
use crate::image::Vmlinux;
use crate::memory::{Memory, Read};
use crate::symbols::SymbolTable;
use crate::{Functions, arch, linux};

/// Linux's `THREAD_SIZE` where no symbol says otherwise. Interrupt stacks have the same size.
const DEFAULT_STACK_SIZE: u64 = 16 << 10;
/// The largest that Linux makes a stack that the TSS names.
const IST_STACK_SIZE: u64 = 8 << 10;
/// The CPU pushes `%ss` and then `%rsp` on such a stack.
const IST_SAVED_SP: u64 = 16;
/// The bits of `preempt_count` for an NMI, a hard interrupt, and a soft interrupt that is being served.
const IN_INTERRUPT: u32 = 0x00ff_0100;
/// Where these are in `pcpu_hot`, in every release that has one.
const PCPU_HOT_PREEMPT_COUNT: u64 = 8;
const PCPU_HOT_CPU_NUMBER: u64 = 12;

/// A stopped vCPU that is in the guest's kernel. Nothing that it returns is trusted.
pub trait Cpu: Memory {
    /// The base of `%gs`.
    fn gs_base(&self) -> u64;
    /// The tops of the stacks that the TSS names for NMIs and other exceptions.
    fn exception_stacks(&self) -> [u64; 7];
}

/// The tops of a CPU's own stacks; zeros for those that it lacks.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuStacks {
    /// The one for interrupts.
    pub irq: u64,
    /// Those that its TSS names.
    pub exceptions: [u64; 7],
}

/// What code in the guest has to read to tell tasks apart. The first four are offsets from the base of `%gs`.
#[derive(Clone, Copy, Debug)]
pub struct Offsets {
    /// The CPU's number.
    pub cpu_number: i32,
    /// For [`counts_as_interrupt`].
    pub preempt_count: i32,
    /// The pointer to the running task.
    pub current: i32,
    /// [`CpuStacks::irq`].
    pub irq_stack: Option<i32>,
    /// In a task: its pid.
    pub pid: i32,
    /// Its name.
    pub comm: i32,
    /// The base of its stack.
    pub stack: i32,
}

/// Whether this `preempt_count` is that of an interrupt.
#[inline]
pub fn counts_as_interrupt(preempt_count: u32) -> bool {
    preempt_count & IN_INTERRUPT != 0
}

/// The answer to [`Layout::locate`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Whereabouts {
    /// A number that no other live task has: the address of its `task_struct`, or else of its stack.
    pub task: u64,
    /// The base of the task's own stack.
    pub task_stack: u64,
    /// A number unique to the stack in use, unless that is the task's own.
    pub other_stack: Option<u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct TaskStruct {
    /// The per-CPU pointer to the running one.
    current: u64,
    pid: u64,
    comm: u64,
    stack: u64,
}

/// Where a kernel keeps what identifies its tasks. Per-CPU variables are offsets from the base of `%gs`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    stack_size: u64,
    task: Option<TaskStruct>,
    preempt_count: Option<u64>,
    cpu_number: Option<u64>,
    /// The per-CPU pointer to the interrupt stack's top word, which holds the interrupted stack pointer.
    irq_stack: Option<u64>,
}

impl Layout {
    pub(crate) fn read(vmlinux: &Vmlinux<'_>, symbols: &SymbolTable, functions: &Functions, btf: Option<&Btf>) -> Self {
        let hot = symbols.address("pcpu_hot");
        let task = || {
            let btf = btf?;
            let in_hot = || Some(hot?.wrapping_add(btf.offset("pcpu_hot", "current_task")?));
            let field = |name| btf.offset("task_struct", name);
            let current = symbols.address("current_task").or_else(in_hot)?;
            Some(TaskStruct { current, pid: field("pid")?, comm: field("comm")?, stack: field("stack")? })
        };
        let init_stack = (symbols.between("__start_init_stack", "__end_init_stack"))
            .or_else(|| symbols.between("__start_init_task", "__end_init_task"));
        // From the code, because a kernel without CONFIG_KALLSYMS_ALL names no variables.
        let mut irq_entries = functions.iter().filter(|(_, function)| linux::is_irq_entry(function.name()));
        Self {
            stack_size: (init_stack.map(|stack| stack.end - stack.start))
                .filter(|&size| size.is_power_of_two() && size >= 4096)
                .unwrap_or(DEFAULT_STACK_SIZE),
            task: task(),
            preempt_count: symbols
                .address("__preempt_count")
                .or(hot.map(|hot| hot.wrapping_add(PCPU_HOT_PREEMPT_COUNT))),
            cpu_number: symbols.address("cpu_number").or(hot.map(|hot| hot.wrapping_add(PCPU_HOT_CPU_NUMBER))),
            irq_stack: irq_entries
                .find_map(|(_, entry)| arch::irq_stack_variable(vmlinux.bytes(entry.extent()), entry.extent().start)),
        }
    }

    /// The layout once KASLR has moved the kernel by `slide`.
    pub fn slid(&self, slide: u64) -> Self {
        // Before Linux 6.15, per-CPU variables are linked from address 0 and stay there.
        let moved = |offset: u64| if offset.cast_signed() < 0 { offset.wrapping_add(slide) } else { offset };
        Self {
            stack_size: self.stack_size,
            task: self.task.map(|task| TaskStruct { current: moved(task.current), ..task }),
            preempt_count: self.preempt_count.map(moved),
            cpu_number: self.cpu_number.map(moved),
            irq_stack: self.irq_stack.map(moved),
        }
    }

    /// The running task, and the stack that `slot` is on. Without BTF, tasks are told apart by their stacks.
    pub fn locate(&self, cpu: &impl Cpu, slot: u64) -> Option<Whereabouts> {
        if let Some(fields) = self.task {
            let task = cpu.word(cpu.gs_base(), fields.current)?;
            let task_stack = cpu.word(task, fields.stack)?;
            let other_stack = (!self.is_on(task_stack, slot)).then(|| self.other_stack(&self.stacks(cpu), slot));
            return Some(Whereabouts { task, task_stack, other_stack });
        }
        // An NMI can land on an exception that landed on an interrupt.
        let (mut interrupted, stacks) = (slot, self.stacks(cpu));
        let other_stack = self.cpu_stack(&stacks, slot);
        let mut link = other_stack;
        for _ in 0..4 {
            let Some(at) = link else { break };
            interrupted = cpu.word(at, 0)?;
            link = self.cpu_stack(&stacks, interrupted);
        }
        Some(Whereabouts { task: self.stack_of(interrupted), task_stack: self.stack_of(interrupted), other_stack })
    }

    /// Whether `slot` is on the task's stack that has this base.
    #[inline]
    pub fn is_on(&self, task_stack: u64, slot: u64) -> bool {
        slot.wrapping_sub(task_stack) < self.stack_size
    }

    /// The base of the stack that `slot` is on, if that is a task's.
    pub fn stack_of(&self, slot: u64) -> u64 {
        slot & !(self.stack_size - 1)
    }

    /// [`Whereabouts::other_stack`], for a slot that is not on the running task's.
    pub fn other_stack(&self, stacks: &CpuStacks, slot: u64) -> u64 {
        self.cpu_stack(stacks, slot).unwrap_or(self.stack_of(slot))
    }

    fn stacks(&self, cpu: &impl Cpu) -> CpuStacks {
        let irq = self.irq_stack.and_then(|pointer| cpu.word(cpu.gs_base(), pointer));
        CpuStacks { irq: irq.unwrap_or(0), exceptions: cpu.exception_stacks() }
    }

    /// `None` if the kernel does not say where all of them are.
    pub fn offsets(&self) -> Option<Offsets> {
        let (task, short) = (self.task?, |offset: u64| i32::try_from(offset.cast_signed()).ok());
        Some(Offsets {
            cpu_number: short(self.cpu_number?)?,
            preempt_count: short(self.preempt_count?)?,
            current: short(task.current)?,
            irq_stack: self.irq_stack.and_then(short),
            pid: short(task.pid)?,
            comm: short(task.comm).filter(|&comm| comm < i32::MAX - 8)?,
            stack: short(task.stack)?,
        })
    }

    /// If `address` is on one of the CPU's own stacks, the word there that holds the interrupted stack pointer.
    fn cpu_stack(&self, stacks: &CpuStacks, address: u64) -> Option<u64> {
        let holds = |top: u64, size: u64| top.wrapping_sub(address) < size;
        Some(stacks.irq).filter(|&top| top != 0 && holds(top, self.stack_size - 8)).or_else(|| {
            let tops = stacks.exceptions.into_iter().filter(|&top| top != 0 && holds(top, IST_STACK_SIZE));
            tops.min().map(|top| top.wrapping_sub(IST_SAVED_SP))
        })
    }

    /// Whether tasks' pids and names can be read.
    pub fn has_identities(&self) -> bool {
        self.task.is_some()
    }

    /// The pid and name of a task that [`Self::locate`] gave.
    pub fn identity(&self, cpu: &impl Cpu, task: u64) -> Option<(u32, [u8; 16])> {
        let fields = self.task?;
        let pid = u32::from_le_bytes(cpu.bytes(task, fields.pid)?);
        Some((pid, cpu.bytes(task, fields.comm)?))
    }

    /// Whether the kernel's own count says that it is inside an interrupt.
    pub fn in_interrupt(&self, cpu: &impl Cpu) -> bool {
        let count = self.preempt_count.and_then(|count| cpu.bytes(cpu.gs_base(), count));
        count.is_some_and(|count| counts_as_interrupt(u32::from_le_bytes(count)))
    }
}
