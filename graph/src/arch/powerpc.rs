//! The names of PowerPC's registers.

/// The registers that hold a function's first arguments, in every ABI.
pub const ARGUMENT_REGISTERS: [&str; 8] = ["r3", "r4", "r5", "r6", "r7", "r8", "r9", "r10"];
