//! The guest's RAM, and its virtual memory.

use std::fs::File;
use std::io;

use serde::{Deserialize, Serialize};
use vm_memory::{ByteValued, Bytes, FileOffset, MmapRegion, VolatileMemory};

use crate::arch::{Mmu, Registers};

/// The smallest page of any guest.
pub(crate) const PAGE_SIZE: u64 = 4096;

/// A stretch of physical addresses that holds RAM. In the file, each follows the one before.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RamRegion {
    /// The first address.
    pub start: u64,
    /// The number of bytes.
    pub len: u64,
}

/// A mapping of the file that QEMU keeps the guest's RAM in.
pub struct Ram {
    mapping: MmapRegion,
    regions: Vec<RamRegion>,
}

pub(crate) fn map(file: File) -> io::Result<MmapRegion> {
    let len = file.metadata()?.len() as usize;
    MmapRegion::from_file(FileOffset::new(file, 0), len).map_err(io::Error::other)
}

impl Ram {
    /// Maps all of `file`.
    pub fn new(file: File, regions: Vec<RamRegion>) -> io::Result<Self> {
        Ok(Self { mapping: map(file)?, regions })
    }

    /// Returns where the file has the physical `address`, or `None` if that is not RAM.
    pub(crate) fn offset_of(&self, address: u64) -> Option<usize> {
        let mut offset = 0;
        for region in &self.regions {
            if address.wrapping_sub(region.start) < region.len {
                return Some((offset + (address - region.start)) as usize);
            }
            offset += region.len;
        }
        None
    }

    /// Reads a value at an offset in the file, in the host's byte order.
    #[inline(always)]
    pub(crate) fn at_offset<T: ByteValued>(&self, offset: usize) -> Option<T> {
        Some(self.mapping.get_ref(offset).ok()?.load())
    }

    pub(crate) fn physical<T: ByteValued>(&self, address: u64) -> Option<T> {
        self.at_offset(self.offset_of(address)?)
    }
}

/// One set of page tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressSpace {
    mmu: Mmu,
    /// The values of [`Mmu::registers`].
    selectors: [u64; 3],
}

impl AddressSpace {
    /// Returns the address space of a vCPU.
    pub fn of(mmu: Mmu, registers: &(impl Registers + ?Sized)) -> Self {
        let mut selectors = [0; 3];
        selectors.iter_mut().zip(mmu.registers()).for_each(|(selector, &number)| *selector = registers.get(number));
        Self { mmu, selectors }
    }

    /// Returns the format of the tables.
    pub fn mmu(&self) -> Mmu {
        self.mmu
    }

    /// Returns the same with the tables at the virtual address `root`, on a CPU whose one root is for the kernel and for a
    /// process together. The kernel's own tables outlast every process.
    pub fn with_kernel_root(mut self, ram: &Ram, root: u64) -> Self {
        if let (Mmu::X86_64, Some(physical)) = (self.mmu, self.translate(ram, root)) {
            self.selectors[0] = physical;
        }
        self
    }

    /// Returns the physical address for a virtual one, whatever the permissions of its page.
    pub fn translate(&self, ram: &Ram, address: u64) -> Option<u64> {
        self.mmu.translate(ram, self.selectors, address)
    }

    pub(crate) fn offset_of(&self, ram: &Ram, address: u64) -> Option<usize> {
        ram.offset_of(self.translate(ram, address)?)
    }

    /// Calls `access` with the offset in the file and the range of bytes, for each page of the `len` bytes at `address`.
    fn for_each_page(
        &self,
        ram: &Ram,
        address: u64,
        len: usize,
        mut access: impl FnMut(usize, std::ops::Range<usize>) -> Option<()>,
    ) -> Option<()> {
        let mut done = 0;
        while done < len {
            let next = address.checked_add(done as u64)?;
            let end = len.min(done + (PAGE_SIZE - next % PAGE_SIZE) as usize);
            access(self.offset_of(ram, next)?, done..end)?;
            done = end;
        }
        Some(())
    }

    /// Fills `into` from `address`. Returns `None` if any of those bytes is not mapped RAM.
    pub fn read(&self, ram: &Ram, address: u64, into: &mut [u8]) -> Option<()> {
        let memory = ram.mapping.as_volatile_slice();
        self.for_each_page(ram, address, into.len(), |offset, part| memory.read_slice(&mut into[part], offset).ok())
    }

    /// Writes `bytes` at `address`. QEMU does not notice that, even if it has translated code from there.
    pub fn write(&self, ram: &Ram, address: u64, bytes: &[u8]) -> Option<()> {
        let memory = ram.mapping.as_volatile_slice();
        self.for_each_page(ram, address, bytes.len(), |offset, part| memory.write_slice(&bytes[part], offset).ok())
    }
}
