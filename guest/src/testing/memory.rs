//! The memory of a synthetic kernel that is running: its tasks, its CPUs and its log.

use std::collections::BTreeMap;

use super::ARCHITECTURE;
use super::types::*;
use crate::printk::STATE_FINALIZED;
use crate::tasks::{COMM_LEN, Cpu, ExceptionStacks};
use crate::{DataModel, Memory};

/// The `preempt_count` of a CPU that is handling one hard interrupt.
pub const HARDIRQ_COUNT: u32 = 1 << 16;

// The offsets of the per-CPU variables.
pub(super) const CURRENT_TASK: u64 = 0x100;
pub(super) const PREEMPT_COUNT: u64 = 0x108;
pub(super) const CPU_NUMBER: u64 = 0x10c;
pub(super) const IRQ_STACK_POINTER: u64 = 0x110;

// Where things are allocated. The areas stay apart even when their addresses are cut to 32 bits.
const PER_CPU_AREAS: u64 = 0xffff_8880_1000_0000;
const TASKS: u64 = 0xffff_8880_2000_0000;
const LOG_RING: u64 = 0xffff_8880_3000_0000;
const LOG_DESCRIPTORS: u64 = LOG_RING + 0x1000;
const LOG_INFOS: u64 = LOG_RING + 0x1_0000;
const LOG_TEXT: u64 = LOG_RING + 0x2_0000;
const IRQ_STACKS: u64 = 0xffff_c900_3800_0000;
const TASK_STACKS: u64 = 0xffff_c900_4000_0000;

const PAGE_SIZE: u64 = 4096;
const STACK_SIZE: u64 = 16 << 10;
const FRAME_SIZE: u64 = 64;
const DEFAULT_PRIORITY: u32 = 120;
const LOG_COUNT_BITS: u32 = 8;
/// Each record of the log gets a block of the same size.
const LOG_BLOCK_BITS: u32 = 8;

/// The address that the per-CPU variables of `cpu` count from.
pub fn per_cpu_base(cpu: u16) -> u64 {
    PER_CPU_AREAS + u64::from(cpu) * PAGE_SIZE
}

/// The top word of the interrupt stack of `cpu`.
pub fn irq_stack_top(cpu: u16) -> u64 {
    IRQ_STACKS + (2 * u64::from(cpu) + 1) * STACK_SIZE - ARCHITECTURE.get().data_model().word_size as u64
}

/// A task. Give two tasks the same address or stack to model the guest's reuse of them.
#[derive(Clone, Debug)]
pub struct FakeTask {
    /// The address of its `task_struct`.
    pub address: u64,
    /// Its pid.
    pub pid: u32,
    /// Its name.
    pub comm: String,
    /// The base of its stack.
    pub stack: u64,
    /// Its `__state`, which is 0 for a task that can run.
    pub state: u32,
}

impl FakeTask {
    /// Makes a running task, whose address and stack follow from its pid.
    pub fn new(pid: u32, comm: &str) -> Self {
        let address = TASKS + u64::from(pid) * TASK_SIZE;
        let stack = TASK_STACKS + u64::from(pid) * 2 * STACK_SIZE;
        Self { address, pid, comm: comm.into(), stack, state: 0 }
    }

    /// The slot of the frame at `depth` on the task's stack. The outermost frame has depth 0.
    pub fn slot(&self, depth: u64) -> u64 {
        self.stack + STACK_SIZE - REGISTERS_SIZE - (depth + 1) * FRAME_SIZE
    }
}

/// Sparse virtual memory. A page is mapped once any byte of it has been written.
#[derive(Clone)]
pub struct FakeMemory {
    pub(super) model: DataModel,
    pages: BTreeMap<u64, Vec<u8>>,
    log_records: u64,
}

impl Memory for FakeMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        for (offset, byte) in (0..).zip(into) {
            let address = self.model.truncate(address.wrapping_add(offset));
            *byte = self.pages.get(&(address / PAGE_SIZE))?[(address % PAGE_SIZE) as usize];
        }
        Some(())
    }
}

impl FakeMemory {
    pub(crate) fn new(model: DataModel) -> Self {
        Self { model, pages: BTreeMap::new(), log_records: 0 }
    }

    /// Writes `bytes`, and maps the pages that they are in.
    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        for (offset, &byte) in (0..).zip(bytes) {
            let address = self.model.truncate(address.wrapping_add(offset));
            let page = self.pages.entry(address / PAGE_SIZE).or_insert_with(|| vec![0; PAGE_SIZE as usize]);
            page[(address % PAGE_SIZE) as usize] = byte;
        }
    }

    /// Writes an integer of `size` bytes.
    pub fn write_integer(&mut self, address: u64, value: u64, size: usize) {
        let mut bytes = vec![0; size];
        self.model.byte_order.write(value, &mut bytes);
        self.write(address, &bytes);
    }

    /// Writes a pointer or a `long`.
    pub fn write_word(&mut self, address: u64, value: u64) {
        self.write_integer(address, value, self.model.word_size);
    }

    /// Writes an `int`.
    pub fn write_u32(&mut self, address: u64, value: u32) {
        self.write_integer(address, value.into(), size_of::<u32>());
    }

    /// Writes the `task_struct` of `task`, over any that was there.
    pub fn write_task(&mut self, task: &FakeTask) {
        let mut comm = task.comm.clone().into_bytes();
        comm.resize(COMM_LEN, 0);
        self.write(task.address, &[0; TASK_SIZE as usize]);
        self.write(task.address + TASK_COMM, &comm);
        self.write_word(task.address + TASK_STACK, task.stack);
        self.write_u32(task.address + TASK_PID, task.pid);
        self.write_u32(task.address + TASK_PRIO, DEFAULT_PRIORITY);
        self.write_u32(task.address + TASK_STATE, task.state);
        self.write_u32(task.address + TASK_ON_RQ, (task.state == 0).into());
    }

    /// Makes `task`, which has been written, a kernel thread with this `full_name`.
    pub fn write_kthread(&mut self, task: &FakeTask, full_name: &str) {
        let (kthread, name) = (task.stack, task.stack + FRAME_SIZE);
        self.write_u32(task.address + TASK_FLAGS, crate::linux::PF_KTHREAD);
        self.write_word(task.address + TASK_KTHREAD, kthread);
        self.write_word(kthread + KTHREAD_FULL_NAME, name);
        self.write(name, format!("{full_name}\0").as_bytes());
    }

    /// Makes `task` the current task of `cpu`, and sets up the other per-CPU variables. An interrupt on that CPU now
    /// seems to have come from the task's stack.
    pub fn set_current(&mut self, cpu: u16, task: &FakeTask) {
        let base = per_cpu_base(cpu);
        self.write_word(base + CURRENT_TASK, task.address);
        self.write_u32(base + CPU_NUMBER, cpu.into());
        self.write_word(base + IRQ_STACK_POINTER, irq_stack_top(cpu));
        self.write_word(irq_stack_top(cpu), task.slot(0));
    }

    /// Sets the `preempt_count` of `cpu`.
    pub fn set_preempt_count(&mut self, cpu: u16, count: u32) {
        self.write_u32(per_cpu_base(cpu) + PREEMPT_COUNT, count);
    }

    /// The memory as `cpu` sees it. The CPU has no exception stacks.
    pub fn cpu(&self, cpu: u16) -> impl Cpu {
        FakeCpu { memory: self, cpu }
    }

    /// Writes the registers that `task` has saved for a system call, and returns their address.
    pub fn write_syscall(&mut self, task: &FakeTask, number: u64, arguments: &[u64], result: u64) -> u64 {
        let registers = task.stack + STACK_SIZE - REGISTERS_SIZE;
        self.write(registers, &[0; REGISTERS_SIZE as usize]);
        for (index, &argument) in (0..).zip(arguments) {
            self.write_word(registers + REGISTERS_ARGUMENTS + 8 * index, argument);
        }
        self.write_word(registers + REGISTERS_NUMBER, number);
        self.write_word(registers + REGISTERS_RESULT, result);
        registers
    }

    /// Sets up an empty log, and points the variable at `pointer` to it.
    pub(crate) fn start_log(&mut self, pointer: u64) {
        self.write_word(pointer, LOG_RING);
        self.write_u32(LOG_RING + RING_COUNT_BITS, LOG_COUNT_BITS);
        self.write_word(LOG_RING + RING_DESCRIPTORS, LOG_DESCRIPTORS);
        self.write_word(LOG_RING + RING_INFOS, LOG_INFOS);
        self.write_u32(LOG_RING + RING_TEXT_SIZE_BITS, LOG_COUNT_BITS + LOG_BLOCK_BITS);
        self.write_word(LOG_RING + RING_TEXT, LOG_TEXT);
        self.write(LOG_DESCRIPTORS, &[0; (DESCRIPTOR_SIZE << LOG_COUNT_BITS) as usize]);
        self.write(LOG_INFOS, &[0; (INFO_SIZE << LOG_COUNT_BITS) as usize]);
    }

    /// Appends a finalized record to the log. Its time is its sequence number in milliseconds.
    pub fn append_log(&mut self, text: &str) {
        assert!(text.len() + self.model.word_size <= 1 << LOG_BLOCK_BITS, "the record does not fit in a block");
        let sequence = self.log_records;
        self.log_records += 1;
        let index = sequence % (1 << LOG_COUNT_BITS);

        let descriptor = LOG_DESCRIPTORS + index * DESCRIPTOR_SIZE;
        self.write_word(descriptor + DESCRIPTOR_STATE, STATE_FINALIZED << (self.model.word_bits() - 2) | sequence);
        self.write_word(descriptor + DESCRIPTOR_BEGIN, sequence << LOG_BLOCK_BITS);
        self.write_word(descriptor + DESCRIPTOR_NEXT, (sequence + 1) << LOG_BLOCK_BITS);
        let info = LOG_INFOS + index * INFO_SIZE;
        self.write_integer(info + INFO_SEQUENCE, sequence, size_of::<u64>());
        self.write_integer(info + INFO_TIME, sequence * 1_000_000, size_of::<u64>());
        self.write_integer(info + INFO_TEXT_LEN, text.len() as u64, size_of::<u16>());
        self.write(LOG_TEXT + (index << LOG_BLOCK_BITS) + self.model.word_size as u64, text.as_bytes());
    }
}

struct FakeCpu<'a> {
    memory: &'a FakeMemory,
    cpu: u16,
}

impl Memory for FakeCpu<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.memory.read(address, into)
    }
}

impl Cpu for FakeCpu<'_> {
    fn per_cpu_base(&self) -> u64 {
        per_cpu_base(self.cpu)
    }

    fn exception_stacks(&self) -> ExceptionStacks {
        ExceptionStacks::default()
    }
}
