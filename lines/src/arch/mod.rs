//! Instructions, as far as they decide the way through a function and its result.

mod x86_64;

pub use self::x86_64::{KEPT_BY_CALLS, REGISTERS, RESULT, decode};

/// Takes the low `size` bytes of `value` as a signed number.
pub fn sign_extended(value: u64, size: u8) -> i64 {
    (value << (64 - 8 * size)).cast_signed() >> (64 - 8 * size)
}

/// A condition on the two numbers that were compared last.
#[derive(Clone, Copy)]
pub enum Condition {
    Equal,
    Below,
    Above,
    Less,
    Greater,
    /// Their difference is negative.
    Negative,
    Unknown,
}

/// Where an instruction leads.
#[derive(Clone, Copy)]
pub enum Flow {
    Next,
    /// The target is `None` if it is in a register or in memory, here and in the next variant.
    Jump(Option<u64>),
    Call(Option<u64>),
    /// A jump through a table, as for a `switch`.
    Switch,
    /// A jump that is taken if the condition has this value.
    Branch(Condition, bool, u64),
    Return,
}

/// What an instruction does with numbers that can be followed. Sizes are in bytes.
#[derive(Clone, Copy)]
pub enum Effect {
    None,
    Set {
        to: usize,
        value: u64,
    },
    Copy {
        to: usize,
        from: usize,
        size: u8,
        extends_sign: bool,
    },
    Compare {
        register: usize,
        size: u8,
        with: i64,
    },
    /// It chooses between two values, where the source may have had a branch.
    Choose,
}

#[derive(Clone, Copy)]
pub struct Instruction {
    /// The address after it.
    pub next: u64,
    pub flow: Flow,
    pub effect: Effect,
    /// A bit for each register that it writes.
    pub written: u32,
    pub writes_flags: bool,
    /// Whether it does nothing.
    pub is_padding: bool,
}
