//! Which task a vCPU is running, and on which stack.

use serde::{Deserialize, Serialize};

use crate::btf::Btf;
use crate::image::Vmlinux;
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
/// Where `preempt_count` is in `pcpu_hot`, in every release that has one.
const PCPU_HOT_PREEMPT_COUNT: u64 = 8;

/// A stopped vCPU that is in the guest's kernel. Nothing that it returns is trusted.
pub trait Cpu {
    /// Fills `into` from virtual memory; `None` if that is not mapped.
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()>;
    /// The base of `%gs`.
    fn gs_base(&self) -> u64;
    /// The tops of the stacks that the TSS names for NMIs and other exceptions.
    fn exception_stacks(&self) -> [u64; 7];
}

fn fetch<const N: usize>(cpu: &impl Cpu, address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    cpu.read(address, &mut bytes).map(|()| bytes)
}

fn word(cpu: &impl Cpu, address: u64) -> Option<u64> {
    fetch(cpu, address).map(u64::from_le_bytes)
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
    /// The per-CPU pointer to the interrupt stack's top word, which holds the interrupted stack pointer.
    irq_stack: Option<u64>,
}

impl Layout {
    pub(crate) fn read(vmlinux: &Vmlinux<'_>, symbols: &SymbolTable, functions: &Functions) -> Self {
        let hot = symbols.address("pcpu_hot");
        let task = || {
            let btf = Btf::parse(vmlinux.section(".BTF")?.1)?;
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
                .filter(|size| size.is_power_of_two())
                .unwrap_or(DEFAULT_STACK_SIZE),
            task: task(),
            preempt_count: symbols
                .address("__preempt_count")
                .or(hot.map(|hot| hot.wrapping_add(PCPU_HOT_PREEMPT_COUNT))),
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
            irq_stack: self.irq_stack.map(moved),
        }
    }

    /// The running task, and the stack that `slot` is on. Without BTF, tasks are told apart by their stacks.
    pub fn locate(&self, cpu: &impl Cpu, slot: u64) -> Option<Whereabouts> {
        let stack_of = |address: u64| address & !(self.stack_size - 1);
        if let Some(fields) = self.task {
            let task = word(cpu, cpu.gs_base().wrapping_add(fields.current))?;
            let task_stack = word(cpu, task.wrapping_add(fields.stack))?;
            let own = slot.wrapping_sub(task_stack) < self.stack_size;
            let other_stack = (!own).then(|| self.cpu_stack(cpu, slot).unwrap_or(stack_of(slot)));
            return Some(Whereabouts { task, task_stack, other_stack });
        }
        // An NMI can land on an exception that landed on an interrupt.
        let mut interrupted = slot;
        let other_stack = self.cpu_stack(cpu, slot);
        let mut link = other_stack;
        for _ in 0..4 {
            let Some(at) = link else { break };
            interrupted = word(cpu, at)?;
            link = self.cpu_stack(cpu, interrupted);
        }
        Some(Whereabouts { task: stack_of(interrupted), task_stack: stack_of(interrupted), other_stack })
    }

    /// If `address` is on one of the CPU's own stacks, the word there that holds the interrupted stack pointer.
    fn cpu_stack(&self, cpu: &impl Cpu, address: u64) -> Option<u64> {
        let holds = |top: u64, size: u64| top.wrapping_sub(address) < size;
        let irq_stack = self.irq_stack.and_then(|pointer| word(cpu, cpu.gs_base().wrapping_add(pointer)));
        irq_stack.filter(|&top| holds(top, self.stack_size - 8)).or_else(|| {
            let tops = cpu.exception_stacks().into_iter().filter(|&top| top != 0 && holds(top, IST_STACK_SIZE));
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
        let pid = u32::from_le_bytes(fetch(cpu, task.wrapping_add(fields.pid))?);
        Some((pid, fetch(cpu, task.wrapping_add(fields.comm))?))
    }

    /// Whether the kernel's own count says that it is inside an interrupt.
    pub fn in_interrupt(&self, cpu: &impl Cpu) -> bool {
        let count = self.preempt_count.and_then(|count| fetch(cpu, cpu.gs_base().wrapping_add(count)));
        count.is_some_and(|count| u32::from_le_bytes(count) & IN_INTERRUPT != 0)
    }
}
