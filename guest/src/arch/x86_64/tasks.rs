//! Where x86-64 Linux keeps its current task and its per-CPU stacks. The per-CPU base is the base of `%gs`.

use iced_x86::{Code as Opcode, OpKind, Register};

use super::code::decode;
use super::variables::{self, CPU_NUMBER, CURRENT_TASK, PREEMPT_COUNT};
use crate::capabilities::enable;
use crate::sites::SiteFinder;
use crate::tasks::{CurrentTask, TaskVariables};
use crate::{FunctionId, Missing};

/// The TSS names this many stacks, in its interrupt stack table (IST).
pub const IST_COUNT: usize = 7;
/// The CPU pushes `%ss` and then `%rsp` on an IST stack.
const IST_SAVED_RSP: u64 = 16;
/// These offsets in `pcpu_hot` are the same in every release that has it.
const PCPU_HOT_PREEMPT_COUNT: u64 = 8;
const PCPU_HOT_CPU_NUMBER: u64 = 12;

/// An IST stack has at most half the size of a task's. KASAN doubles both.
pub fn ist_saved_stack_pointer(tops: &[u64], address: u64, task_stack_size: u64) -> Option<u64> {
    let holding = tops.iter().filter(|&&top| top != 0 && top.wrapping_sub(address) < task_stack_size / 2);
    holding.min().map(|top| top.wrapping_sub(IST_SAVED_RSP))
}

/// Some releases gather these variables in `pcpu_hot`, and others give each a symbol of its own.
pub fn variables(finder: &SiteFinder<'_>) -> TaskVariables {
    let SiteFinder { vmlinux, symbols, .. } = *finder;
    let pcpu_hot = symbols.address("pcpu_hot");
    let variable = |name, offset| symbols.address(name).or(pcpu_hot.map(|start| start.wrapping_add(offset)));
    let current = variable(CURRENT_TASK, 0);
    let missing =
        || Missing::new("the kernel's pointer to its current task cannot be found", enable("CONFIG_KALLSYMS_ALL=y"));
    let is_absolute =
        current.is_some_and(|current| variables::has_absolute_per_cpu_variables(vmlinux, symbols, current));
    TaskVariables {
        current: current.map(CurrentTask::PerCpu).ok_or_else(missing),
        preempt_count: variable(PREEMPT_COUNT, PCPU_HOT_PREEMPT_COUNT),
        hardirq_shift: variables::preempt_count(vmlinux, symbols).map(|(_, shift)| shift),
        cpu_number: variable(CPU_NUMBER, PCPU_HOT_CPU_NUMBER).filter(|_| !is_absolute),
        // This one is found in the code, because its name and its place have changed more often.
        irq_stack: finder.irq_entries().find_map(|entry| irq_stack_variable(finder, entry)),
        is_absolute,
    }
}

/// Finds the switch to the interrupt stack, and returns the variable that points to it. That is loaded into a register, and
/// then `%rsp` is stored through the register, or before Linux 5.12 a helper is called to do so.
fn irq_stack_variable(finder: &SiteFinder<'_>, function: FunctionId) -> Option<u64> {
    let is_helper =
        |address| finder.functions.at(address).is_some_and(|id| finder.functions[id].name().ends_with("_on_stack"));
    let mut loads = Vec::new();
    for instruction in decode(finder.code(function)) {
        let found = match instruction.code() {
            Opcode::Mov_r64_rm64 => {
                loads.extend(variables::variable(&instruction).map(|variable| (instruction.op0_register(), variable)));
                None
            }
            Opcode::Mov_rm64_r64
                if instruction.op0_kind() == OpKind::Memory && instruction.op1_register() == Register::RSP =>
            {
                loads.iter().rfind(|(register, _)| *register == instruction.memory_base())
            }
            Opcode::Call_rel32_64 if is_helper(instruction.near_branch_target()) => loads.last(),
            _ => None,
        };
        if let Some(&(_, variable)) = found {
            return Some(variable);
        }
    }
    None
}
