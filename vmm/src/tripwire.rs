//! A trap that fires once.

use crate::arch::trap::{self, TRIPWIRE};
use crate::{Paused, PhysAddr, Trap, Vcpu, VirtAddr, Vm};

/// A byte that the tripwire replaced. Each has an address of its own, because the instruction may span two pages.
#[derive(Clone, Copy)]
struct SavedByte {
    address: PhysAddr,
    value: u8,
}

/// Stops the guest the first time that it reaches an instruction, and then restores that instruction.
///
/// The trap is written straight into RAM, with no guard, so a booting kernel can patch the rest of its text at full
/// speed. The guest must therefore not patch this instruction.
pub struct Tripwire {
    address: VirtAddr,
    /// This is empty once the tripwire has been removed.
    saved: Vec<SavedByte>,
}

impl Tripwire {
    /// Returns `None` if `address` is not mapped for `vcpu`.
    pub fn set(vcpu: &Vcpu<'_>, _: &Paused<'_>, address: VirtAddr) -> Option<Self> {
        let mut original = [0; TRIPWIRE.len()];
        vcpu.read(address, &mut original)?;
        let mut saved = Vec::new();
        for (offset, value) in (0..).zip(original) {
            saved.push(SavedByte { address: vcpu.translate(address + offset)?, value });
        }
        vcpu.write(address, &TRIPWIRE)?;
        Some(Self { address, saved })
    }

    /// If this tripwire made the trap, makes the vCPU run the instruction again. Returns whether it did, and has still to
    /// be removed: another vCPU may have been the first to trip it.
    pub fn tripped(&self, vcpu: &mut Vcpu<'_>, trap: Trap) -> bool {
        if !trap::is_from_tripwire(trap, vcpu.instruction_pointer(), self.address) {
            return false;
        }
        vcpu.jump(self.address);
        !self.saved.is_empty()
    }

    /// Restores the instruction in RAM, and returns the bytes that this took. If the text has been guarded since the
    /// tripwire was set, they have to be written to its shadow too.
    pub fn remove(&mut self, vm: &Vm, _: &Paused<'_>) -> Vec<(PhysAddr, u8)> {
        for byte in &self.saved {
            vm.ram.write(byte.address, &[byte.value]);
        }
        self.saved.drain(..).map(|byte| (byte.address, byte.value)).collect()
    }
}
