//! Words that are read when a probe is hit, because they may have changed by the time that its event is handled.

use guestgraph_fetch::{Input, Machine};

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
    /// The address of the site, at an entry or an exit.
    Site,
    /// The word at this offset from the per-CPU base.
    PerCpu(i32),
}

/// How to read one word quickly. The word is 0 if a pointer on the way is not a kernel address, such as NULL. Nothing
/// else is checked, so a pointer that may be invalid needs a [`guestgraph_fetch::Program`].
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

/// A vCPU that has exited at a probe, from which words are read as a trampoline would read them.
pub struct AtProbe<'a, 'vm> {
    /// The vCPU.
    pub vcpu: &'a Vcpu<'vm>,
    /// The address of the probe.
    pub site: VirtAddr,
    /// The slot of the frame, or the stack pointer at a probe inside a function.
    pub slot: VirtAddr,
    /// Where the frame really returns to, if that is known.
    pub return_address: Option<VirtAddr>,
}

impl Machine for AtProbe<'_, '_> {
    fn input(&self, input: Input) -> Option<u64> {
        let read = |base: u64, offset: i32| self.vcpu.read_word(VirtAddr(base.wrapping_add_signed(offset.into())));
        match input {
            Input::Argument(index) => Some(self.vcpu.arguments()[usize::from(index)]),
            Input::Result => Some(self.vcpu.result()),
            Input::ReturnAddress => self.return_address.map(|address| address.0),
            Input::Register(number) => Some(self.vcpu.registers.get(number)),
            Input::Slot => Some(self.slot.0),
            Input::Stack(offset) => read(self.slot.0, offset),
            Input::PerCpu(offset) => read(self.vcpu.per_cpu_base(), offset),
        }
    }

    fn load(&self, address: u64, size: u8) -> Option<u64> {
        let ram = &self.vcpu.vm().ram;
        let mut bytes = [0; size_of::<u64>()];
        let translate = |at| self.vcpu.translate(at).filter(|&physical| ram.is_guest_ram(physical));
        ram.read_virtual(VirtAddr(address), &mut bytes[..size.into()], translate)?;
        Some(u64::from_le_bytes(bytes))
    }
}

impl Fetch {
    /// Reads the word.
    pub fn read(&self, at: &AtProbe<'_, '_>) -> u64 {
        self.try_read(at).unwrap_or(0)
    }

    fn try_read(&self, &AtProbe { vcpu, site, slot, .. }: &AtProbe<'_, '_>) -> Option<u64> {
        let read = |base: u64, offset: i32| vcpu.read_word(VirtAddr(base.wrapping_add_signed(offset.into())));
        let mut value = match self.base {
            Base::Argument(index) => vcpu.arguments()[usize::from(index)],
            Base::Result => vcpu.result(),
            Base::Slot => slot.0,
            Base::Site => site.0,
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
