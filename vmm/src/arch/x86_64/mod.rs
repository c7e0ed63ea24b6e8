//! The x86-64 CPU and the PC platform.

mod acpi;
pub mod benchmark;
pub mod boot;
pub mod clock;
pub(crate) mod compile;
pub mod cost;
pub mod counter;
pub(crate) mod cpuid;
pub(crate) mod detour;
pub mod exit;
pub(crate) mod interrupted;
pub mod layout;
pub mod machine;
mod mptable;
mod msr;
pub mod paging;
mod ports;
pub mod registers;
mod scratch;
mod segment;
pub mod step;
pub mod trampoline;
pub mod trap;
pub(crate) mod window;

use crate::VcpuHandle;

/// How many of a C function's arguments are passed in registers.
pub const ARGUMENT_REGISTERS: usize = 6;
/// How many separate stacks a CPU can have for exceptions.
pub const EXCEPTION_STACKS: usize = 7;

/// An exit that the guest made on purpose. On x86-64 it is a write to a port that no device has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trap {
    port: u16,
}

impl Trap {
    /// The number that the guest's code chose for this trap. On x86-64 it is the port.
    pub fn number(self) -> u16 {
        self.port
    }

    /// Whether a trampoline made this trap because its ring is full.
    pub fn is_ring_full(self) -> bool {
        self.port == u16::from(layout::RING_FULL_PORT)
    }

    /// Whether this is the kind of trap that hooks make.
    pub(crate) fn is_hook(self) -> bool {
        self.port == u16::from(layout::HOOK_PORT)
    }
}

/// A guest's write to a watched system register, which has not been applied yet. On x86-64 the register is an MSR.
#[derive(Clone, Copy, Debug)]
pub struct RegisterWrite {
    index: u32,
    value: u64,
}

/// Reads MSRs up to the first that the vCPU lacks, and returns how many were read. The vCPU must be out of the guest.
pub fn read_msrs(vcpu: VcpuHandle<'_>, indices: &[u32], values: &mut [u64]) -> usize {
    vcpu.with_fd(|fd| msr::read_available_msrs(fd, indices, values))
}

/// Writes an MSR, and returns whether the vCPU accepted the value. The vCPU must be out of the guest.
pub fn write_msr(vcpu: VcpuHandle<'_>, index: u32, value: u64) -> bool {
    vcpu.with_fd(|fd| msr::write_msr(fd, index, value).unwrap_or(false))
}
