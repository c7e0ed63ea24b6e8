//! The names of arm64's registers.

/// The registers that hold a function's first arguments.
pub const ARGUMENT_REGISTERS: [&str; 8] = ["x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7"];
