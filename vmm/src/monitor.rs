//! The callbacks through which the crate's user watches a running machine.

use std::time::Duration;

use crate::{Error, PhysAddr, RegisterWrite, Trap, Vcpu, VirtAddr, Vm};

/// Watches a running machine. All methods but [`Self::tick`] are called on the vCPUs' threads, concurrently.
#[expect(unused_variables, reason = "the names document the parameters")]
pub trait Monitor: Sync {
    /// The guest sent a byte to its serial console.
    fn console(&self, byte: u8);

    /// The guest raised the OUT1 line of its serial console. A process can do that through its terminal driver, which
    /// makes the exit in that process's address space.
    fn console_signal(&self, vcpu: &Vcpu<'_>) -> Result<(), Error> {
        Ok(())
    }

    /// The guest ran a trap, which may be a probe's, a tripwire's or its own.
    fn trap(&self, vcpu: &mut Vcpu<'_>, trap: Trap) -> Result<(), Error> {
        Ok(())
    }

    /// The guest wrote to guarded text, or to an address with no memory. The write has not been applied.
    fn memory_write(&self, vcpu: &Vcpu<'_>, address: PhysAddr, bytes: &[u8]) -> Result<(), Error> {
        Ok(())
    }

    /// The guest wrote to a watched system register. The write has not been applied.
    fn register_write(&self, vcpu: &mut Vcpu<'_>, write: RegisterWrite) -> Result<(), Error> {
        vcpu.apply_register_write(write)
    }

    /// A stepped vCPU is at an instruction that could be an inline probe's site. Returns whether the monitor has
    /// handled it as a hit, in which case the instruction does not run.
    fn about_to_step(&self, vcpu: &mut Vcpu<'_>) -> Result<bool, Error> {
        Ok(false)
    }

    /// A vCPU has made a single step; see [`crate::VcpuHandle::set_stepping`].
    fn stepped(&self, vcpu: &Vcpu<'_>, step: Step) -> Result<(), Error> {
        Ok(())
    }

    /// [`crate::VcpuHandle::wake`] was called for this vCPU.
    fn woken(&self, vm: &Vm, cpu: u16) -> Result<(), Error> {
        Ok(())
    }

    /// Runs on the thread of [`crate::Machine::run`], first at the start. Returns the longest time until the next call.
    fn tick(&self, vm: &Vm) -> Result<Duration, Error> {
        Ok(Duration::from_secs(1))
    }
}

/// The result of one single step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The vCPU took no branch, or took one within user mode.
    Straight,
    /// The vCPU took a branch within, into or out of the kernel.
    Branch {
        /// The address of the instruction.
        from: VirtAddr,
        /// The address that the vCPU is at now.
        to: VirtAddr,
        /// Whether an interrupt or a fault came, so that the instruction did not run.
        interrupted: bool,
    },
    /// The vCPU ran on for an unknown number of instructions.
    Lost,
}
