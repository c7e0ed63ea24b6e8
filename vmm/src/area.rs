//! Maps memory of our own into the guest's kernel.
//!
//! The entries are large pages in the table for the last gigabyte. Linux shares that table among all its address spaces, and it
//! would fault on a table of ours when it checks its own mappings.

use crate::arch::layout::{Area, LARGE_PAGE, LAST_GIGABYTE};
use crate::arch::paging::{self, PageTables};
use crate::memory::Ram;
use crate::{PhysAddr, VirtAddr};

/// A page-table entry that is yet to be written.
pub struct NewMapping {
    pub location: PhysAddr,
    pub entry: u64,
}

impl NewMapping {
    pub fn write(&self, ram: &Ram) {
        ram.write(self.location, &self.entry.to_le_bytes());
    }
}

/// Returns the entries that would map `area`, if they are all unused.
pub fn plan(ram: &Ram, tables: PageTables, area: Area, is_code: bool) -> Option<Vec<NewMapping>> {
    let map_page = |offset| {
        let location = tables.unused_entry(ram, VirtAddr(area.start + offset), paging::LEVEL_2_MIB)?;
        Some(NewMapping { location, entry: paging::large_page_entry(PhysAddr(area.physical + offset), is_code) })
    };
    (0..area.len).step_by(LARGE_PAGE as usize).map(map_page).collect()
}

/// Does the same for code, which moves down from its usual address until it finds room. Some kernels have a larger fixmap.
pub fn plan_code(ram: &Ram, tables: PageTables, area: Area) -> Option<(Area, Vec<NewMapping>)> {
    let mut places =
        (LAST_GIGABYTE..=area.start).rev().step_by(LARGE_PAGE as usize).map(|start| Area { start, ..area });
    places.find_map(|area| Some((area, plan(ram, tables, area, true)?)))
}
