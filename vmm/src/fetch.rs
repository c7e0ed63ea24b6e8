//! Words that are read when a probe is hit, because they may have changed by the time that its event is handled.

use crate::{Vcpu, VirtAddr};

/// The value that a [`Fetch`] starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Base {
    /// A C function's argument, counted from 0 and below [`crate::arch::ARGUMENT_REGISTERS`].
    Argument(u8),
    /// A C function's result.
    Result,
    /// The slot of a function that is being entered, above which are the arguments that it gets on the stack.
    Slot,
    /// The word at this offset from the per-CPU base.
    PerCpu(i32),
}

/// How to read one word. The word is 0 if a pointer on the way is not a kernel address, such as NULL.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fetch {
    /// The first value.
    pub base: Base,
    /// Each offset in turn is added to the value, and the word at that address becomes the next value.
    pub offsets: Vec<i32>,
}

impl From<Base> for Fetch {
    fn from(base: Base) -> Self {
        Self { base, offsets: Vec::new() }
    }
}

impl Fetch {
    /// Reads the word from a vCPU that has exited in the frame at `slot`, as a trampoline would.
    pub fn read(&self, vcpu: &Vcpu<'_>, slot: VirtAddr) -> u64 {
        self.try_read(vcpu, slot).unwrap_or(0)
    }

    fn try_read(&self, vcpu: &Vcpu<'_>, slot: VirtAddr) -> Option<u64> {
        let read = |base: u64, offset: i32| vcpu.read_word(VirtAddr(base.wrapping_add_signed(offset.into())));
        let mut value = match self.base {
            Base::Argument(index) => vcpu.arguments()[usize::from(index)],
            Base::Result => vcpu.result(),
            Base::Slot => slot.0,
            Base::PerCpu(offset) => read(vcpu.per_cpu_base(), offset)?,
        };
        for &offset in &self.offsets {
            let is_kernel_address = value.cast_signed() < 0;
            if !is_kernel_address {
                return None;
            }
            value = read(value, offset)?;
        }
        Some(value)
    }
}
