//! Finds the variables that a tracer reads, from the code that uses them. Without `CONFIG_KALLSYMS_ALL`, kallsyms has none.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::code::decode;
use super::{CONVENTIONS, DATA_MODEL};
use crate::arch::Code;
use crate::image::Vmlinux;
use crate::inferred::{find_log_pointer, first_stack_size, holds_first_task};
use crate::symbols::{Symbol, SymbolTable};
use crate::{MemoryReader, linux};

pub const CURRENT_TASK: &str = "current_task";
pub const PREEMPT_COUNT: &str = "__preempt_count";
pub const CPU_NUMBER: &str = "cpu_number";
/// The last entry of a page table is at this offset.
const LAST_ENTRY: u64 = 0xff8;
const PAGE_SIZE: u64 = 4096;
/// Each of these adds the count of one hard interrupt to `preempt_count`. The first adds that of an NMI too.
const INTERRUPT_ENTRIES: [&str; 2] = ["irqentry_nmi_enter", "irq_enter_rcu"];
/// The counts of preemption and of soft interrupts are below this bit.
const LOWEST_INTERRUPT_BIT: u32 = 16;
/// The first system calls, by number.
const FIRST_SYSCALLS: [&str; 3] = ["__x64_sys_read", "__x64_sys_write", "__x64_sys_open"];

/// An instruction that names a variable, with that variable's address.
struct Use {
    instruction: Instruction,
    address: u64,
}

impl Use {
    fn size(&self) -> usize {
        self.instruction.memory_size().size()
    }

    fn is_per_cpu(&self) -> bool {
        self.instruction.segment_prefix() == Register::GS
    }
}

/// The address of the variable that `instruction` reads or writes, if it names one.
pub fn variable(instruction: &Instruction) -> Option<u64> {
    let is_absolute = matches!(instruction.memory_base(), Register::None | Register::RIP)
        && instruction.memory_index() == Register::None;
    let has_access =
        instruction.mnemonic() != Mnemonic::Lea && instruction.op_kinds().any(|kind| kind == OpKind::Memory);
    (is_absolute && has_access).then(|| instruction.memory_displacement64())
}

fn uses<'a>(vmlinux: &Vmlinux<'a>, symbols: &SymbolTable, function: &str) -> impl Iterator<Item = Use> + use<'a> {
    let extent = symbols.extent(function).unwrap_or_default();
    let instructions = decode(Code { address: extent.start, bytes: vmlinux.bytes(extent) }).into_iter();
    instructions.filter_map(|instruction| Some(Use { address: variable(&instruction)?, instruction }))
}

/// Returns the address of `preempt_count`, and the position in it of the count of hard interrupts.
pub fn preempt_count(vmlinux: &Vmlinux<'_>, symbols: &SymbolTable) -> Option<(u64, u32)> {
    INTERRUPT_ENTRIES.iter().flat_map(|name| uses(vmlinux, symbols, name)).find_map(|Use { instruction, address }| {
        let added =
            instruction.try_immediate(1).ok().filter(|&added| added != 0 && instruction.mnemonic() == Mnemonic::Add)?;
        (added.trailing_zeros() >= LOWEST_INTERRUPT_BIT).then_some((address, added.trailing_zeros()))
    })
}

/// Whether the kernel reaches its per-CPU variables at their own addresses, as one without `CONFIG_SMP` does.
pub fn has_absolute_per_cpu_variables(vmlinux: &Vmlinux<'_>, symbols: &SymbolTable, current_task: u64) -> bool {
    uses(vmlinux, symbols, "__switch_to").any(|used| used.address == current_task && !used.is_per_cpu())
}

pub fn recover(vmlinux: &Vmlinux<'_>, symbols: &SymbolTable) -> Vec<Symbol> {
    let uses = |function| uses(vmlinux, symbols, function);
    let reader = MemoryReader::new(vmlinux, DATA_MODEL);
    let mut found = Vec::new();
    let mut add =
        |name: &str, address: Option<u64>| found.extend(address.map(|address| Symbol { address, name: name.into() }));

    // The context switch sets the pointer to the current task, which starts out as that to the first one.
    let with_value = |used: Use| Some((used.address, reader.read_word(used.address)?));
    let (current, first_task) =
        uses("__switch_to").filter_map(with_value).find(|&(_, task)| holds_first_task(vmlinux, task)).unzip();
    add(CURRENT_TASK, current);
    add(linux::FIRST_TASK, first_task);
    if let Some((stack, size, saved_stack_pointer)) = first_task.and_then(|task| first_stack_size(vmlinux, task)) {
        add(linux::INIT_STACK[0].start, Some(stack));
        add(linux::INIT_STACK[0].end, Some(stack + size));
        add(super::FIRST_SAVED_REGISTERS, Some(saved_stack_pointer).filter(|&address| address < stack + size));
    }

    let preempt_count = preempt_count(vmlinux, symbols).map(|(address, _)| address);
    add(PREEMPT_COUNT, preempt_count);
    let first_per_cpu = |function, size| {
        let is_new = |address| ![current, preempt_count].contains(&Some(address));
        uses(function)
            .find(|used| used.is_per_cpu() && used.size() == size && is_new(used.address))
            .map(|used| used.address)
    };
    add(CPU_NUMBER, first_per_cpu("__x64_sys_getcpu", size_of::<u32>()));
    add(super::PER_CPU_BASE, first_per_cpu("hrtimer_run_queues", size_of::<u64>()));

    // The kernel's first C function copies the last entry of the early page tables to the lasting ones.
    let is_last_entry =
        |used: &Use| used.address % PAGE_SIZE == LAST_ENTRY && used.instruction.op0_kind() == OpKind::Memory;
    add(CONVENTIONS.page_tables, uses("x86_64_start_kernel").find(is_last_entry).map(|used| used.address - LAST_ENTRY));
    add(linux::LOG_POINTER, find_log_pointer(vmlinux));

    let start_of_table: Vec<u8> =
        FIRST_SYSCALLS.iter().filter_map(|name| symbols.address(name)).flat_map(u64::to_le_bytes).collect();
    let table = vmlinux
        .section(".rodata")
        .filter(|_| !start_of_table.is_empty())
        .and_then(|constants| Some(constants.address + memchr::memmem::find(constants.bytes, &start_of_table)? as u64));
    add(CONVENTIONS.syscalls.tables[0], table);
    found
}
