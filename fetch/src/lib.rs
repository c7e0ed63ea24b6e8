//! The small programs with which a probe reads the guest's registers and memory at the moment that it is hit.
//!
//! A [`Program`] emits a list of words. It can neither change the guest nor make it fault: a load from anything but
//! mapped RAM gives [`UNREADABLE`]. The same program runs on the host for a vCPU that has trapped, through
//! [`Program::run`], and inside the guest once the inline engine has compiled it.
//!
//! This crate knows nothing of Linux or of any CPU.

#![forbid(unsafe_code)]

mod operand;
mod program;
mod run;

pub use operand::{Input, Operand, Operator};
pub use program::{Builder, Comparison, Instruction, Label, Program, REGISTERS, Register, Source};
pub use run::Machine;

/// The word that a failed load gives. It is no valid address, so a load through it fails too.
pub const UNREADABLE: u64 = 0x9e37_79b9_7f80_0000;

/// Says whether `word` comes from a failed load. A member's offset may have been added to it since.
#[inline]
pub fn is_unreadable(word: u64) -> bool {
    const OFFSET_BITS: u32 = 24;
    word >> OFFSET_BITS == UNREADABLE >> OFFSET_BITS
}
