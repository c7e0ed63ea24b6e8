//! Guarded text: the guest runs a read-only shadow copy, and its own RAM keeps what it believes to be there.

use std::ops::Range;

use crate::arch::layout::PAGE;
use crate::memory::Ram;
use crate::{Error, Paused, PhysAddr, Vm};

pub struct Guard {
    believed: Ram,
    shadow: Ram,
    pages: Range<u64>,
}

impl Guard {
    /// Maps the pages of `text` read-only, so that every guest write to them exits to the VMM.
    ///
    /// KVM cannot change a slot in place, and a vCPU that ran in the gap would fault: hence `Paused`.
    pub fn new(vm: &Vm, _: &Paused<'_>, text: Range<PhysAddr>) -> Result<Self, Error> {
        let pages = text.start.0 & !(PAGE - 1)..text.end.0.next_multiple_of(PAGE);
        let shadow = Ram::at(std::slice::from_ref(&pages))?;
        let mut page = [0; PAGE as usize];
        for address in pages.clone().step_by(page.len()).map(PhysAddr) {
            vm.ram.read(address, &mut page).ok_or(Error::TextOutsideRam)?;
            shadow.write(address, &page);
        }
        vm.slots().overlay(&vm.fd, &shadow)?;
        Ok(Self { believed: vm.ram.clone(), shadow, pages })
    }

    pub fn covers(&self, address: PhysAddr) -> bool {
        self.pages.contains(&address.0)
    }

    /// The bytes that the guest put at `address`.
    pub fn believed<const N: usize>(&self, address: PhysAddr) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.believed.read(address, &mut bytes).map(|()| bytes)
    }

    /// Changes what runs, and not what the guest believes. A running vCPU could fetch half of the change.
    pub fn patch(&self, _: &Paused<'_>, address: PhysAddr, bytes: &[u8]) {
        self.shadow.write(address, bytes);
    }

    /// Carries out a write of the guest's. Making that safe for its other CPUs is its own business.
    pub fn land(&self, address: PhysAddr, bytes: &[u8]) {
        self.believed.write(address, bytes);
        self.shadow.write(address, bytes);
    }
}
