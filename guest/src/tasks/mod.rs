//! Finds which task a vCPU is running, and on which stack.

mod check;
#[cfg(test)]
mod tests;
mod variables;

use std::ops::Range;

use guestgraph_fetch::{Input, Operand, Operator, UNREADABLE};
use serde::{Deserialize, Serialize};

pub(crate) use self::variables::{CurrentTask, TaskVariables};
pub use crate::arch::ExceptionStacks;
use crate::capabilities::{UNKNOWN_RELEASE, enable};
use crate::sites::SiteFinder;
use crate::{DataModel, Memory, MemoryReader, Missing, Types, linux};

/// The length of a task's name, with its NUL.
pub const COMM_LEN: usize = 16;
/// Linux's `THREAD_SIZE` where no symbol says otherwise. Interrupt stacks have the same size.
const DEFAULT_STACK_SIZE: u64 = 16 << 10;
const MIN_STACK_SIZE: u64 = 4 << 10;
/// An NMI can land on an exception that landed on an interrupt, each on a stack of its own.
const MAX_NESTED_STACKS: usize = 4;
/// In `preempt_count`, the bit for a soft interrupt that is being served.
const SERVING_SOFTIRQ: u32 = 0x100;
/// The counts of hard interrupts and of NMIs, and where they start. Linux 7.3 put another count in their earlier place.
const HARDIRQS_AND_NMIS: u32 = 0x7f;
const HARDIRQ_SHIFTS: [u32; 2] = [16, 24];

/// The member of a task that has the preempt count, on an architecture where that is no per-CPU variable.
pub(crate) const PREEMPT_COUNT: &str = "thread_info.preempt_count";

/// A vCPU that is stopped in the guest's kernel. Nothing that it returns is trusted.
pub trait Cpu: Memory {
    /// The address that the offsets of per-CPU variables count from.
    fn per_cpu_base(&self) -> u64;

    /// The stacks that the CPU switches to for NMIs and some other exceptions.
    fn exception_stacks(&self) -> ExceptionStacks;

    /// The register that probes know by this number. It is asked for only where that holds the current task.
    fn register(&self, _number: u8) -> Option<u64> {
        None
    }
}

/// The stacks that belong to a CPU and not to a task.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuStacks {
    /// The top word of the interrupt stack or its end, or 0 if there is none.
    pub irq: u64,
    /// The stacks for exceptions.
    pub exceptions: ExceptionStacks,
}

/// What code in the guest has to read in order to tell tasks apart.
#[derive(Clone, Copy, Debug)]
pub struct Offsets {
    /// The per-CPU offset of the CPU's number. A kernel for one CPU has none, and its per-CPU offsets are addresses.
    pub cpu_number: Option<i32>,
    /// The per-CPU offset of the value that [`Layout::interrupt_mask`] applies to.
    pub preempt_count: i32,
    /// The per-CPU offset of the pointer to the current task.
    pub current: i32,
    /// The per-CPU offset of [`CpuStacks::irq`].
    pub irq_stack: Option<i32>,
    /// The offset of the pid in a task.
    pub pid: i32,
    /// The offset of the name in a task.
    pub comm: i32,
    /// The offset in a task of the pointer to the base of its stack.
    pub stack: i32,
}

/// The task that a CPU is running, and the stack that it is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskLocation {
    /// A number that no other live task has: the address of its `task_struct`, or else that of its stack.
    pub task: u64,
    /// The base of the task's own stack.
    pub task_stack: u64,
    /// A number that is unique to the stack in use, unless that is the task's own.
    pub other_stack: Option<u64>,
}

/// What a task is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskIdentity {
    /// The task's pid.
    pub pid: u32,
    /// The task's name as the guest stores it, which should end at a NUL.
    pub comm: [u8; COMM_LEN],
}

/// Where the current `task_struct` is, and the offsets of its members.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct TaskStruct {
    current: CurrentTask,
    pid: u64,
    comm: u64,
    stack: u64,
    preempt_count: Option<u64>,
    parent: Option<u64>,
}

impl TaskStruct {
    fn read(current: Result<CurrentTask, Missing>, types: &dyn Types) -> Result<Self, Missing> {
        let member = |name| types.offset("task_struct", name).map_err(|error| error.into_missing(UNKNOWN_RELEASE));
        let preempt_count = member(PREEMPT_COUNT).ok();
        Ok(Self {
            pid: member("pid")?,
            comm: member("comm")?,
            stack: member("stack")?,
            preempt_count,
            parent: member("real_parent").ok(),
            current: current?,
        })
    }
}

/// Where a kernel thread's name is if it is too long for its `task_struct`. Linux has kept that since 5.17.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct KthreadNames {
    /// The offsets in a task of its flags, and of the pointer to its `struct kthread`.
    flags: u64,
    kthread: u64,
    /// The offset in that structure of the pointer to the name.
    full_name: u64,
}

impl KthreadNames {
    fn read(types: &dyn Types) -> Option<Self> {
        Some(Self {
            flags: types.offset("task_struct", "flags").ok()?,
            kthread: types.offset("task_struct", "worker_private").ok()?,
            full_name: types.offset("kthread", "full_name").ok()?,
        })
    }
}

/// The stack of the kernel's first task.
pub(crate) fn first_stack(finder: &SiteFinder<'_>) -> Option<Range<u64>> {
    linux::INIT_STACK.iter().find_map(|&bounds| finder.symbols.range(bounds))
}

/// Where a kernel keeps what identifies its tasks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    model: DataModel,
    stack_size: u64,
    task: Result<TaskStruct, Missing>,
    kthread_names: Option<KthreadNames>,
    interrupt_mask: u32,
    /// Whether the members of a task have been inferred, and so are to be checked in the running guest.
    is_inferred: bool,
    // These four are as in `TaskVariables`.
    is_absolute: bool,
    preempt_count: Option<u64>,
    cpu_number: Option<u64>,
    irq_stack: Option<u64>,
}

impl Layout {
    pub(crate) fn read(finder: &SiteFinder<'_>, types: &dyn Types, is_inferred: bool) -> Self {
        let TaskVariables { current, preempt_count, hardirq_shift, cpu_number, irq_stack, is_absolute } =
            finder.arch.task_variables(finder, types);
        let counts_disabled_interrupts = || finder.functions.named(linux::COUNTED_IRQ_ENABLE).is_some();
        let hardirq_shift = hardirq_shift.unwrap_or_else(|| HARDIRQ_SHIFTS[usize::from(counts_disabled_interrupts())]);
        let stack_size = first_stack(finder)
            .map(|stack| stack.end - stack.start)
            .or_else(|| types.size("thread_union").ok())
            .filter(|&size| size.is_power_of_two() && size >= MIN_STACK_SIZE)
            .unwrap_or(DEFAULT_STACK_SIZE);
        Self {
            model: finder.arch.data_model(),
            stack_size,
            task: TaskStruct::read(current, types),
            interrupt_mask: HARDIRQS_AND_NMIS.unbounded_shl(hardirq_shift) | SERVING_SOFTIRQ,
            is_inferred,
            is_absolute,
            kthread_names: KthreadNames::read(types),
            preempt_count,
            cpu_number,
            irq_stack,
        }
    }

    /// The layout of a kernel about whose tasks nothing is known.
    pub(crate) fn unknown(model: DataModel, reason: Missing) -> Self {
        let stack_size = DEFAULT_STACK_SIZE;
        Self {
            model,
            stack_size,
            task: Err(reason),
            kthread_names: None,
            interrupt_mask: 0,
            is_inferred: false,
            is_absolute: false,
            preempt_count: None,
            cpu_number: None,
            irq_stack: None,
        }
    }

    /// The layout once KASLR has moved the kernel by `slide`.
    pub fn slid(&self, slide: u64) -> Self {
        // Before Linux 6.15, per-CPU variables are linked from address 0 and stay there.
        let moved = |offset: u64| if self.model.is_upper_half(offset) { offset.wrapping_add(slide) } else { offset };
        let mut layout = self.clone();
        if let Ok(TaskStruct { current: CurrentTask::PerCpu(offset), .. }) = &mut layout.task {
            *offset = moved(*offset);
        }
        layout.preempt_count = self.preempt_count.map(moved);
        layout.cpu_number = self.cpu_number.map(moved);
        layout.irq_stack = self.irq_stack.map(moved);
        layout
    }

    /// Finds the current task, and the stack that `slot` is on. Returns `None` if the guest's pointers lead nowhere.
    pub fn locate(&self, cpu: &impl Cpu, slot: u64) -> Option<TaskLocation> {
        let Ok(task_struct) = &self.task else { return self.locate_by_stack(cpu, slot) };
        let reader = MemoryReader::new(cpu, self.model);
        let task = self.read_current(cpu, task_struct)?;
        let task_stack = reader.read_word(task.wrapping_add(task_struct.stack))?;
        let other_stack = (!self.is_on(task_stack, slot)).then(|| self.other_stack(&self.cpu_stacks(cpu), slot));
        Some(TaskLocation { task, task_stack, other_stack })
    }

    fn read_current(&self, cpu: &impl Cpu, task_struct: &TaskStruct) -> Option<u64> {
        match task_struct.current {
            CurrentTask::PerCpu(offset) => MemoryReader::new(cpu, self.model).read_word(self.per_cpu(cpu, offset)),
            CurrentTask::Register(number) => cpu.register(number),
        }
    }

    /// The address of one of `cpu`'s own variables.
    fn per_cpu(&self, cpu: &impl Cpu, offset: u64) -> u64 {
        if self.is_absolute { offset } else { cpu.per_cpu_base().wrapping_add(offset) }
    }

    /// How a probe reads a word that is one of its CPU's own variables.
    fn per_cpu_word(&self, offset: u64) -> Operand {
        if self.is_absolute {
            Operand::Linked(offset).load(self.model.word_size as u8)
        } else {
            Operand::LinkedPerCpu(offset as i32)
        }
    }

    /// Tells tasks apart by their stacks, for a kernel whose `task_struct` cannot be read.
    fn locate_by_stack(&self, cpu: &impl Cpu, slot: u64) -> Option<TaskLocation> {
        let stacks = self.cpu_stacks(cpu);
        let mut stack_pointer = slot;
        for _ in 0..MAX_NESTED_STACKS {
            let Some(saved) = self.saved_stack_pointer(&stacks, stack_pointer) else { break };
            stack_pointer = MemoryReader::new(cpu, self.model).read_word(saved)?;
        }
        let task_stack = self.stack_of(stack_pointer);
        Some(TaskLocation { task: task_stack, task_stack, other_stack: self.saved_stack_pointer(&stacks, slot) })
    }

    /// Whether `slot` is on the task stack whose base is `task_stack`.
    #[inline]
    pub fn is_on(&self, task_stack: u64, slot: u64) -> bool {
        slot.wrapping_sub(task_stack) < self.stack_size
    }

    /// The base of the stack that `slot` is on, provided that it is a task's stack.
    #[inline]
    pub fn stack_of(&self, slot: u64) -> u64 {
        slot & !(self.stack_size - 1)
    }

    /// The value of [`TaskLocation::other_stack`] for a slot that is not on the current task's stack.
    pub fn other_stack(&self, stacks: &CpuStacks, slot: u64) -> u64 {
        self.saved_stack_pointer(stacks, slot).unwrap_or(self.stack_of(slot))
    }

    fn cpu_stacks(&self, cpu: &impl Cpu) -> CpuStacks {
        let reader = MemoryReader::new(cpu, self.model);
        let irq = self.irq_stack.and_then(|offset| reader.read_word(self.per_cpu(cpu, offset)));
        CpuStacks { irq: irq.unwrap_or(0), exceptions: cpu.exception_stacks() }
    }

    /// If `address` is on one of the CPU's own stacks, returns where that stack holds the interrupted stack pointer.
    fn saved_stack_pointer(&self, stacks: &CpuStacks, address: u64) -> Option<u64> {
        let word_size = self.model.word_size as u64;
        // A stack's end is aligned to two words, so this gives its top word from either.
        let top_word = stacks.irq.wrapping_sub(word_size) | word_size;
        if stacks.irq != 0 && top_word.wrapping_sub(address) < self.stack_size - word_size {
            Some(top_word)
        } else {
            stacks.exceptions.saved_stack_pointer(address, self.stack_size)
        }
    }

    /// The offsets that a trampoline needs. Returns `None` if the kernel does not say where all of them are.
    pub fn offsets(&self) -> Option<Offsets> {
        self.offsets_or_reason().ok()
    }

    pub(crate) fn offsets_or_reason(&self) -> Result<Offsets, Missing> {
        let task = self.task.clone()?;
        let (CurrentTask::PerCpu(current), true, Some(preempt_count)) =
            (task.current, self.is_absolute || self.cpu_number.is_some(), self.preempt_count)
        else {
            let reason = "the variables for a CPU's number and its preempt_count cannot be found";
            return Err(Missing::new(reason, enable("CONFIG_KALLSYMS_ALL=y")));
        };
        let narrow = |offset: u64| {
            i32::try_from(self.model.signed(offset)).map_err(|_| {
                Missing::new("the offset of a per-CPU variable or a task's member is too large", UNKNOWN_RELEASE)
            })
        };
        // The end of the name has to be in reach too.
        narrow(task.comm + COMM_LEN as u64)?;
        Ok(Offsets {
            cpu_number: self.cpu_number.map(narrow).transpose()?,
            preempt_count: narrow(preempt_count)?,
            current: narrow(current)?,
            irq_stack: self.irq_stack.and_then(|offset| narrow(offset).ok()),
            pid: narrow(task.pid)?,
            comm: narrow(task.comm)?,
            stack: narrow(task.stack)?,
        })
    }

    /// How a probe finds the current task. This layout must not have been slid.
    pub fn current_task(&self) -> Result<Operand, Missing> {
        match self.task.as_ref().map_err(Missing::clone)?.current {
            CurrentTask::PerCpu(offset) => Ok(self.per_cpu_word(offset)),
            CurrentTask::Register(number) => Ok(Input::Register(number).into()),
        }
    }

    /// What a probe computes in order to tell tasks apart: the address of the current task, the base of its stack and the top of
    /// the CPU's interrupt stack, and then the addresses of its pid, of its name and of the preempt count. This layout must not
    /// have been slid. `per_cpu_base` is needed only if the preempt count is a per-CPU variable.
    pub fn task_operands(&self, per_cpu_base: Operand) -> Result<[Operand; 6], Missing> {
        let (task, current) = (self.task.clone()?, self.current_task()?);
        let member = |offset| current.clone().plus(offset);
        let per_cpu = |offset| if self.model.is_upper_half(offset) { Operand::Linked(offset) } else { offset.into() };
        let preempt_count = match self.preempt_count {
            Some(offset) if self.is_absolute => Operand::Linked(offset),
            Some(offset) => per_cpu_base.with(Operator::Add, per_cpu(offset)),
            None => task.preempt_count.map_or(UNREADABLE.into(), member),
        };
        let irq_stack = self.irq_stack.map_or(0.into(), |offset| self.per_cpu_word(offset));
        let stack = member(task.stack).load(self.model.word_size as u8);
        Ok([current.clone(), stack, irq_stack, member(task.pid), member(task.comm), preempt_count])
    }

    /// The size of a task's stack in bytes.
    pub fn stack_size(&self) -> u64 {
        self.stack_size
    }

    /// Whether the pids and names of tasks can be read.
    pub fn has_identities(&self) -> bool {
        self.task.is_ok()
    }

    /// The offsets of the pid and of the name in a task.
    pub fn identity_offsets(&self) -> Option<(u64, u64)> {
        self.task.as_ref().ok().map(|task| (task.pid, task.comm))
    }

    pub(crate) fn why_no_identities(&self) -> Option<&Missing> {
        self.task.as_ref().err()
    }

    /// Reads the pid and the name of a task that [`Self::locate`] has found.
    pub fn identity(&self, memory: &impl Memory, task: u64) -> Option<TaskIdentity> {
        let task_struct = self.task.as_ref().ok()?;
        let reader = MemoryReader::new(memory, self.model);
        Some(TaskIdentity {
            pid: reader.read_u32(task.wrapping_add(task_struct.pid))?,
            comm: reader.read_array(task.wrapping_add(task_struct.comm))?,
        })
    }

    /// Reads up to `max_len` bytes of the whole name of `task`, if that is a kernel thread which has one.
    pub fn kthread_name(&self, memory: &impl Memory, task: u64, max_len: u64) -> Option<String> {
        let offsets = self.kthread_names?;
        let reader = MemoryReader::new(memory, self.model);
        if reader.read_u32(task.wrapping_add(offsets.flags))? & linux::PF_KTHREAD == 0 {
            return None;
        }
        let kthread = reader.read_word(task.wrapping_add(offsets.kthread))?;
        let name = reader.read_word(kthread.wrapping_add(offsets.full_name))?;
        self.model.is_upper_half(name).then(|| reader.read_string(name, max_len))
    }

    /// The bits of `preempt_count` for an NMI, a hard interrupt, and a soft interrupt that is being served.
    #[inline]
    pub fn interrupt_mask(&self) -> u32 {
        self.interrupt_mask
    }

    /// Whether the kernel's own count says that `cpu` is handling an interrupt.
    pub fn in_interrupt(&self, cpu: &impl Cpu) -> bool {
        let in_task = || {
            let task = self.task.as_ref().ok()?;
            Some(self.read_current(cpu, task)?.wrapping_add(task.preempt_count?))
        };
        let address = self.preempt_count.map(|offset| self.per_cpu(cpu, offset)).or_else(in_task);
        address
            .and_then(|address| MemoryReader::new(cpu, self.model).read_u32(address))
            .is_some_and(|count| count & self.interrupt_mask != 0)
    }
}
