//! What an architecture says about its tasks. These types appear in [`crate::Arch`], but are not exported.

use serde::{Deserialize, Serialize};

use crate::Missing;

/// Where the pointer to the current task is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum CurrentTask {
    /// In the per-CPU variable with this offset.
    PerCpu(u64),
    /// In the register that probes know by this number.
    Register(u8),
}

/// Where an architecture keeps the state of a CPU. The numbers are per-CPU offsets.
pub struct TaskVariables {
    pub current: Result<CurrentTask, Missing>,
    pub preempt_count: Option<u64>,
    /// The position in that of the count of hard interrupts, if the kernel's code shows it.
    pub hardirq_shift: Option<u32>,
    pub cpu_number: Option<u64>,
    /// The pointer to the interrupt stack's top word or to its end. That word holds the interrupted stack pointer.
    pub irq_stack: Option<u64>,
    /// Whether the kernel has only one CPU, so that the offsets are addresses.
    pub is_absolute: bool,
}

impl TaskVariables {
    pub fn only_current(current: Result<CurrentTask, Missing>) -> Self {
        Self {
            current,
            preempt_count: None,
            hardirq_shift: None,
            cpu_number: None,
            irq_stack: None,
            is_absolute: false,
        }
    }
}
