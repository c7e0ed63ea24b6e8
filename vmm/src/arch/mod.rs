//! Everything that differs between CPU architectures.
//!
//! Each architecture has a folder that provides the names below. The rest of the crate uses only these.

#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "x86_64")]
use self::x86_64 as native;

pub use self::native::{ARGUMENT_REGISTERS, EXCEPTION_STACKS, RegisterWrite, Trap};
pub(crate) use self::native::{
    benchmark, boot, clock, compile, cost, counter, detour, exit, interrupted, layout, machine, paging, registers,
    step, trampoline, trap, window,
};
#[cfg(target_arch = "x86_64")]
pub use self::x86_64::{
    counter::{tsc_khz, tsc_resolution},
    read_msrs, write_msr,
};
