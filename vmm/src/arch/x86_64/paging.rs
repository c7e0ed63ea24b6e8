//! The guest's page tables, walked from the host. `KVM_TRANSLATE` would cost an ioctl for each address.

use super::registers::EFER_LMA;
use crate::memory::Ram;
use crate::{PhysAddr, VirtAddr};

// The bits of an entry.
pub(super) const PRESENT: u64 = 1;
pub(super) const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const ACCESSED: u64 = 1 << 5;
const DIRTY: u64 = 1 << 6;
pub(super) const LARGE_PAGE: u64 = 1 << 7;
const NO_EXECUTE: u64 = 1 << 63;
pub(super) const FRAME: u64 = 0x000f_ffff_ffff_f000;

const CR4_LA57: u64 = 1 << 12;
pub(super) const ENTRIES_PER_TABLE: u64 = 512;

// Levels count from the tables of small pages, which are level 0.
pub const LEVEL_2_MIB: u32 = 1;
pub const LEVEL_1_GIB: u32 = 2;

/// The number of address bits that one entry at `level` covers.
pub(super) fn covered_bits(level: u32) -> u32 {
    12 + 9 * level
}

/// The address of the entry for `address` in a `table` at `level`.
fn entry_address(table: u64, level: u32, address: VirtAddr) -> PhysAddr {
    let index = (address.0 >> covered_bits(level)) % ENTRIES_PER_TABLE;
    PhysAddr(table + index * size_of::<u64>() as u64)
}

/// The translation of an address, and the accesses that all levels together allow.
#[derive(Clone, Copy)]
pub struct Mapping {
    pub address: PhysAddr,
    pub writable: bool,
    pub user: bool,
    pub executable: bool,
}

/// Returns an entry for a large kernel page, which is either executable or writable. It is not global, because
/// page-table isolation would then not hide it.
pub fn large_page_entry(address: PhysAddr, is_code: bool) -> u64 {
    address.0 | PRESENT | LARGE_PAGE | ACCESSED | if is_code { 0 } else { WRITABLE | DIRTY | NO_EXECUTE }
}

/// Returns an entry for a large kernel page that can only be read.
pub fn read_only_page_entry(address: PhysAddr) -> u64 {
    address.0 | PRESENT | LARGE_PAGE | ACCESSED | NO_EXECUTE
}

/// The page tables of one address space.
#[derive(Clone, Copy)]
pub struct PageTables {
    root: u64,
    /// This is 0 outside long mode, where nothing is translated.
    levels: u32,
}

impl PageTables {
    pub(super) fn new(cr3: u64, cr4: u64, efer: u64) -> Self {
        let levels = if efer & EFER_LMA == 0 {
            0
        } else if cr4 & CR4_LA57 == 0 {
            4
        } else {
            5
        };
        Self { root: cr3 & FRAME, levels }
    }

    pub fn with_four_levels(root: PhysAddr) -> Self {
        Self::new(root.0, 0, EFER_LMA)
    }

    /// Returns tables of the same depth that have another root.
    pub fn with_root(self, root: PhysAddr) -> Self {
        Self { root: root.0 & FRAME, ..self }
    }

    /// The number of levels.
    pub fn levels(self) -> u32 {
        self.levels
    }

    pub(super) fn is_canonical(self, VirtAddr(address): VirtAddr) -> bool {
        let unused_bits = u64::BITS - covered_bits(self.levels);
        (address << unused_bits).cast_signed() >> unused_bits == address.cast_signed()
    }

    pub fn translate(self, ram: &Ram, address: VirtAddr) -> Option<PhysAddr> {
        self.walk(ram, address).map(|mapping| mapping.address)
    }

    /// Finds the entry for `address` at `wanted_level`, if the entry is unused and the tables above it allow any access.
    pub fn unused_entry(self, ram: &Ram, address: VirtAddr, wanted_level: u32) -> Option<PhysAddr> {
        if self.levels == 0 {
            return None;
        }
        let mut table = self.root;
        for level in (wanted_level + 1..self.levels).rev() {
            let entry = ram.load(entry_address(table, level, address))?;
            if entry & (PRESENT | WRITABLE | LARGE_PAGE | NO_EXECUTE) != PRESENT | WRITABLE {
                return None;
            }
            table = entry & FRAME;
        }
        let location = entry_address(table, wanted_level, address);
        (ram.load(location)? == 0).then_some(location)
    }

    pub(super) fn walk(self, ram: &Ram, address: VirtAddr) -> Option<Mapping> {
        if !self.is_canonical(address) {
            return None;
        }
        let mut table = self.root;
        // The no-execute bit is inverted here, so that every bit grants an access.
        let mut rights = u64::MAX;
        for level in (0..self.levels).rev() {
            let entry = ram.load(entry_address(table, level, address))?;
            if entry & PRESENT == 0 {
                return None;
            }
            rights &= entry ^ NO_EXECUTE;
            if level == 0 || (level <= LEVEL_1_GIB && entry & LARGE_PAGE != 0) {
                let offset_mask = (1 << covered_bits(level)) - 1;
                return Some(Mapping {
                    address: PhysAddr(entry & FRAME & !offset_mask | address.0 & offset_mask),
                    writable: rights & WRITABLE != 0,
                    user: rights & USER != 0,
                    executable: rights & NO_EXECUTE != 0,
                });
            }
            table = entry & FRAME;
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
