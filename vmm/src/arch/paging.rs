//! The guest's page tables, walked from the host. `KVM_TRANSLATE` would cost an ioctl for each address.

use crate::memory::Ram;
use crate::{PhysAddr, VirtAddr};

const PRESENT: u64 = 1;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const NO_EXECUTE: u64 = 1 << 63;
const LARGE_PAGE: u64 = 1 << 7;
const FRAME: u64 = 0x000f_ffff_ffff_f000;
const CR4_LA57: u64 = 1 << 12;
const EFER_LMA: u64 = 1 << 10;

/// Where an address leads, and what all levels together allow there.
#[derive(Clone, Copy)]
pub struct Mapping {
    pub address: PhysAddr,
    pub writable: bool,
    pub user: bool,
    pub executable: bool,
}

/// An entry for the kernel's use, that either only runs or only holds data. It is not global, or page-table isolation
/// would not hide it.
pub fn large_page(address: PhysAddr, is_code: bool) -> u64 {
    const ACCESSED: u64 = 1 << 5;
    const DIRTY: u64 = 1 << 6;
    address.0 | PRESENT | LARGE_PAGE | ACCESSED | if is_code { 0 } else { WRITABLE | DIRTY | NO_EXECUTE }
}

/// One address space.
#[derive(Clone, Copy)]
pub struct PageTables {
    root: u64,
    /// None outside long mode.
    levels: u32,
}

impl PageTables {
    pub fn new(cr3: u64, cr4: u64, efer: u64) -> Self {
        Self { root: cr3 & FRAME, levels: if efer & EFER_LMA == 0 { 0 } else { 4 + u32::from(cr4 & CR4_LA57 != 0) } }
    }

    pub fn is_canonical(self, VirtAddr(address): VirtAddr) -> bool {
        let unused_bits = 64 - (12 + 9 * self.levels);
        (address << unused_bits).cast_signed() >> unused_bits == address.cast_signed()
    }

    pub fn translate(self, ram: &Ram, address: VirtAddr) -> Option<PhysAddr> {
        self.walk(ram, address).map(|mapping| mapping.address)
    }

    /// The place of the entry for a large page at `address`, if its table exists and it is not in use.
    pub fn free_large_page(self, ram: &Ram, VirtAddr(address): VirtAddr) -> Option<PhysAddr> {
        let place = |table: u64, level: u32| PhysAddr(table + 8 * (address >> (12 + 9 * level) & 511));
        let descend = |table, level| {
            let entry = ram.load(place(table, level))?;
            (entry & (PRESENT | WRITABLE | LARGE_PAGE | NO_EXECUTE) == PRESENT | WRITABLE).then_some(entry & FRAME)
        };
        let entry = place((2..self.levels).rev().try_fold(self.root, descend)?, 1);
        (self.levels > 0 && ram.load(entry)? == 0).then_some(entry)
    }

    /// The same depth of tables, from another root.
    pub fn with_root(self, root: PhysAddr) -> Self {
        Self { root: root.0 & FRAME, ..self }
    }

    pub fn walk(self, ram: &Ram, VirtAddr(address): VirtAddr) -> Option<Mapping> {
        if !self.is_canonical(VirtAddr(address)) {
            return None;
        }
        let (mut table, mut rights) = (self.root, u64::MAX);
        for level in (0..self.levels).rev() {
            let shift = 12 + 9 * level;
            let entry =
                ram.load(PhysAddr(table + 8 * (address >> shift & 511))).filter(|entry| entry & PRESENT != 0)?;
            table = entry & FRAME;
            rights &= entry ^ NO_EXECUTE;
            if level == 0 || (level <= 2 && entry & LARGE_PAGE != 0) {
                let within = (1 << shift) - 1;
                let [writable, user, executable] = [WRITABLE, USER, NO_EXECUTE].map(|bit| rights & bit != 0);
                let address = PhysAddr(table & !within | address & within);
                return Some(Mapping { address, writable, user, executable });
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: u64 = 0xffff_ffff_8000_0000;

    /// Table `n` is page `n`. Five levels start at page 1, and four at page 2.
    fn ram() -> Ram {
        let ram = Ram::new(1 << 20).unwrap();
        let entries: [(u64, u64, u64); 7] = [
            (1, 511, 0x2000 | PRESENT),
            (2, 511, 0x3000 | PRESENT),
            (3, 510, 0x4000 | PRESENT),
            (3, 511, 0x4000_0000 | LARGE_PAGE | PRESENT),
            (4, 0, 0x5000 | PRESENT),
            // Bit 12 of a large page is a cache attribute, and bit 63 forbids execution.
            (4, 1, 1 << 63 | 0x60_1000 | LARGE_PAGE | PRESENT),
            (5, 1, 0x9000 | PRESENT),
        ];
        for (table, index, entry) in entries {
            ram.write(PhysAddr(table * 4096 + 8 * index), &entry.to_le_bytes()).unwrap();
        }
        ram
    }

    #[test]
    fn every_page_size_translates_with_four_levels_and_five() {
        for tables in [PageTables::new(0x2001, 0, EFER_LMA), PageTables::new(0x1000, CR4_LA57, EFER_LMA)] {
            let translate = |address| tables.translate(&ram(), VirtAddr(address)).map(|found| found.0);
            assert_eq!(translate(KERNEL + 0x1234), Some(0x9234));
            assert_eq!(translate(KERNEL + 0x20_0456), Some(0x60_0456));
            assert_eq!(translate(KERNEL + 0x4123_4567), Some(0x4123_4567));
            assert_eq!(translate(KERNEL + 0x2000), None);
            assert_eq!(translate((KERNEL + 0x1234) & !(1 << 62)), None, "not canonical");
        }
    }

    #[test]
    fn tables_outside_ram_translate_nothing() {
        assert_eq!(PageTables::new(1 << 40, 0, EFER_LMA).translate(&ram(), VirtAddr(KERNEL)), None);
    }
}
