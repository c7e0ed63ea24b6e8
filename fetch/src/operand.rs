//! Expressions whose value is one word.

use serde::{Deserialize, Serialize};

/// Something that a probe knows without following a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Input {
    /// The argument register with this index, at a function's entry.
    Argument(u8),
    /// The result register, at a function's return.
    Result,
    /// The address that the function returns to, at its return.
    ReturnAddress,
    /// The general register with this number, other than the stack pointer.
    Register(u8),
    /// The frame's slot at an entry or a return, and elsewhere the stack pointer.
    Slot,
    /// The word at this offset from [`Self::Slot`].
    Stack(i32),
    /// The word at this offset from the per-CPU base.
    PerCpu(i32),
}

/// An operation on two words. A comparison gives 1 or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    /// A shift that copies the sign bit.
    ShiftRightSigned,
    Equal,
    /// An unsigned comparison.
    Below,
    /// A signed comparison.
    Less,
}

impl Operator {
    /// Carries out the operation. It wraps, and a shift uses the low six bits of its count.
    pub fn apply(self, left: u64, right: u64) -> u64 {
        match self {
            Self::Add => left.wrapping_add(right),
            Self::Subtract => left.wrapping_sub(right),
            Self::Multiply => left.wrapping_mul(right),
            Self::And => left & right,
            Self::Or => left | right,
            Self::Xor => left ^ right,
            Self::ShiftLeft => left.wrapping_shl(right as u32),
            Self::ShiftRight => left.wrapping_shr(right as u32),
            Self::ShiftRightSigned => left.cast_signed().wrapping_shr(right as u32).cast_unsigned(),
            Self::Equal => (left == right).into(),
            Self::Below => (left < right).into(),
            Self::Less => (left.cast_signed() < right.cast_signed()).into(),
        }
    }
}

/// How to compute one word.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Operand {
    /// This number.
    Constant(u64),
    /// This link address, wherever KASLR has moved it. [`Operand::slid`] makes it a constant.
    Linked(u64),
    /// The word at this offset from the per-CPU base, which KASLR moves if it is negative.
    LinkedPerCpu(i32),
    /// Something that the probe knows.
    Input(Input),
    /// The unsigned integer of this many bytes, which are 1, 2, 4 or 8, at an address.
    Load(Box<Operand>, u8),
    /// An operation on two others.
    Binary(Operator, Box<Operand>, Box<Operand>),
}

impl From<Input> for Operand {
    fn from(input: Input) -> Self {
        Self::Input(input)
    }
}

impl From<u64> for Operand {
    fn from(number: u64) -> Self {
        Self::Constant(number)
    }
}

impl Operand {
    /// Applies `operator` to this and `right`, and folds what is constant.
    pub fn with(self, operator: Operator, right: impl Into<Self>) -> Self {
        match (operator, self, right.into()) {
            (_, Self::Constant(left), Self::Constant(right)) => Self::Constant(operator.apply(left, right)),
            (Operator::Add, left, Self::Constant(offset)) => left.plus(offset),
            (Operator::Subtract, left, Self::Constant(offset)) => left.plus(offset.wrapping_neg()),
            (_, left, right) => Self::Binary(operator, left.into(), right.into()),
        }
    }

    /// Adds an offset, which wraps.
    pub fn plus(self, offset: u64) -> Self {
        match self.split_offset() {
            (Self::Constant(base), known) => Self::Constant(base.wrapping_add(known).wrapping_add(offset)),
            (base, known) if known.wrapping_add(offset) == 0 => base.clone(),
            (base, known) => {
                Self::Binary(Operator::Add, base.clone().into(), Self::Constant(known.wrapping_add(offset)).into())
            }
        }
    }

    /// Separates a constant offset from what it is added to.
    pub fn split_offset(&self) -> (&Self, u64) {
        match self {
            Self::Binary(Operator::Add, base, offset) if let Self::Constant(offset) = **offset => (base, offset),
            _ => (self, 0),
        }
    }

    /// Reads the unsigned integer of `size` bytes at this address.
    pub fn load(self, size: u8) -> Self {
        Self::Load(self.into(), size)
    }

    /// Keeps the low `size` bytes.
    pub fn zero_extended(self, size: u8) -> Self {
        match self {
            _ if size >= 8 || self == crate::UNREADABLE.into() => self,
            Self::Load(_, loaded) if loaded <= size => self,
            _ => self.with(Operator::And, u64::MAX >> (64 - 8 * size)),
        }
    }

    /// Extends the sign of the low `size` bytes.
    pub fn sign_extended(self, size: u8) -> Self {
        if size >= 8 {
            return self;
        }
        let unused_bits = u64::from(64 - 8 * size);
        self.with(Operator::ShiftLeft, unused_bits).with(Operator::ShiftRightSigned, unused_bits)
    }

    /// Gives `if_set` where this is 1, and `if_clear` where it is 0.
    pub fn select(self, if_set: Self, if_clear: Self) -> Self {
        if_set.with(Operator::Xor, if_clear.clone()).with(Operator::Multiply, self).with(Operator::Xor, if_clear)
    }

    /// The number of nodes in the expression.
    pub fn size(&self) -> usize {
        match self {
            Self::Load(address, _) => 1 + address.size(),
            Self::Binary(_, left, right) => 1 + left.size() + right.size(),
            _ => 1,
        }
    }

    /// How many registers it takes to compute the word.
    pub fn registers(&self) -> u8 {
        match self {
            Self::Load(address, _) => address.registers(),
            Self::Binary(_, left, right) if matches!(**right, Self::Constant(_)) => left.registers(),
            Self::Binary(_, left, right) => left.registers().max(right.registers().saturating_add(1)),
            _ => 1,
        }
    }

    /// Says whether the word depends on `input`.
    pub fn uses(&self, input: Input) -> bool {
        match self {
            Self::Input(own) => *own == input,
            Self::Load(address, _) => address.uses(input),
            Self::Binary(_, left, right) => left.uses(input) || right.uses(input),
            _ => false,
        }
    }

    /// The same word in a kernel that KASLR has moved by `slide`.
    pub fn slid(&self, slide: u64) -> Self {
        match self {
            Self::Linked(address) => Self::Constant(address.wrapping_add(slide)),
            Self::LinkedPerCpu(offset @ ..0) => Input::PerCpu(offset.wrapping_add(slide as i32)).into(),
            Self::LinkedPerCpu(offset) => Input::PerCpu(*offset).into(),
            Self::Load(address, size) => address.slid(slide).load(*size),
            Self::Binary(operator, left, right) => left.slid(slide).with(*operator, right.slid(slide)),
            Self::Constant(_) | Self::Input(_) => self.clone(),
        }
    }
}
