//! Checks inferred offsets against what a running guest holds there.

use super::{Cpu, Layout};
use crate::{MemoryReader, Missing};

/// Linux's `PID_MAX_LIMIT`.
const MAX_PID: u32 = 1 << 22;
/// Only this many of a task's ancestors are looked at.
const MAX_ANCESTORS: usize = 64;
/// Every task but the first ones descends from `init` or from `kthreadd`.
const ROOT_PIDS: [u32; 2] = [1, 2];

impl Layout {
    /// Whether the layout rests on offsets that [`Self::check`] has yet to confirm.
    pub fn needs_check(&self) -> bool {
        self.is_inferred && self.task.is_ok()
    }

    /// Checks the layout on the task that `cpu`, the vCPU with this `index`, is running with `slot` on its stack. If anything
    /// is wrong, the layout no longer reads tasks, and the error says what. An idle task has no pid to check, so after that the
    /// layout still needs a check.
    pub fn check(&mut self, cpu: &impl Cpu, index: u16, slot: u64) -> Result<(), String> {
        match self.find_fault(cpu, index, slot) {
            Ok(is_conclusive) => self.is_inferred = !is_conclusive,
            Err(fault) => {
                let reason = format!("the offsets that were inferred for a task do not fit the running guest: {fault}");
                self.task = Err(Missing::new(&reason, crate::capabilities::enable("CONFIG_DEBUG_INFO_BTF=y")));
                return Err(reason);
            }
        }
        Ok(())
    }

    /// Returns whether the task has had a pid to check.
    fn find_fault(&self, cpu: &impl Cpu, index: u16, slot: u64) -> Result<bool, &'static str> {
        let reader = MemoryReader::new(cpu, self.model);
        let require = |holds: bool, fault| if holds { Ok(()) } else { Err(fault) };
        let location = self.locate(cpu, slot).ok_or("the current task cannot be read")?;
        require(self.stack_of(location.task_stack) == location.task_stack, "its stack is not aligned")?;
        let number = self.cpu_number.map(|offset| reader.read_u32(self.per_cpu(cpu, offset)));
        // A kernel numbers the CPUs that it starts, in order, and may leave some out.
        require(
            number.is_none_or(|number| number.is_some_and(|number| number <= index.into())),
            "the CPU's number is wrong",
        )?;
        let Some(parent) = self.task.as_ref().ok().and_then(|task| task.parent) else { return Ok(true) };

        let (mut task, mut oldest_pid) = (location.task, None);
        for _ in 0..MAX_ANCESTORS {
            let identity = self.identity(cpu, task).ok_or("a parent cannot be read")?;
            require(identity.pid < MAX_PID && identity.comm.contains(&0), "a pid or a name is impossible")?;
            if identity.pid == 0 {
                require(identity.comm.starts_with(b"swapper"), "a task that is not idle has the pid 0")?;
                require(oldest_pid.is_none_or(|pid| ROOT_PIDS.contains(&pid)), "the first process has the wrong pid")?;
                break;
            }
            oldest_pid = Some(identity.pid);
            task = reader.read_word(task.wrapping_add(parent)).ok_or("a parent cannot be read")?;
        }
        // In an interrupt, or in the middle of a context switch, the slot is on another stack.
        Ok(oldest_pid.is_some() && location.other_stack.is_none())
    }
}
