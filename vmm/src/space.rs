//! Reads guest memory without a vCPU.

use crate::arch::paging::PageTables;
use crate::memory::Ram;
use crate::{PhysAddr, Vcpu, VirtAddr};

/// One of the guest's address spaces, which any thread can read.
#[derive(Clone)]
pub struct AddressSpace {
    ram: Ram,
    pub(crate) tables: PageTables,
}

impl AddressSpace {
    /// The address space of the page tables at `root`, which have as many levels as those that `vcpu` is using.
    pub fn new(vcpu: &Vcpu<'_>, root: PhysAddr) -> Self {
        Self { ram: vcpu.vm().ram.clone(), tables: vcpu.registers.tables.with_root(root) }
    }

    /// The address space of the page tables at `root`, which are as deep as those that a kernel is started with.
    pub fn before_boot(vm: &crate::Vm, root: PhysAddr) -> Self {
        Self { ram: vm.ram.clone(), tables: PageTables::with_four_levels(root) }
    }

    /// Translates an address through the page tables.
    pub fn translate(&self, address: VirtAddr) -> Option<PhysAddr> {
        self.tables.translate(&self.ram, address)
    }

    /// Reads virtual memory, as the guest would find it with no probe in it.
    pub fn read(&self, address: VirtAddr, into: &mut [u8]) -> Option<()> {
        self.ram.read_virtual(address, into, |at| self.translate(at))
    }
}
