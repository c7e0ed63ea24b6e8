//! Guarded text. The guest runs a read-only *shadow* copy, which has the probes in it. Its own RAM keeps the *original*
//! text: the bytes that it put there, with every later write of its own.

use std::ops::Range;

use crate::arch::layout::{Area, DETOURS, PAGE};
use crate::memory::Ram;
use crate::{Error, Paused, PhysAddr, VirtAddr, Vm};

/// A page of text.
#[derive(Clone, Copy)]
pub struct Page {
    pub start: VirtAddr,
    pub physical: PhysAddr,
}

/// Whole pages that are contiguous in both virtual and physical memory.
#[derive(Clone, Copy)]
struct Extent {
    start: VirtAddr,
    physical: PhysAddr,
    len: u64,
}

pub struct Guard {
    original: Ram,
    /// This is as large as RAM, but only its guarded pages are ever touched.
    shadow: Ram,
    /// The guarded text, sorted by virtual address.
    extents: Vec<Extent>,
}

impl Guard {
    pub fn new(vm: &Vm) -> Result<Self, Error> {
        let shadow = Ram::with_ranges(vm.ram.guest_ranges().chain([DETOURS.physical_range()]))?;
        Ok(Self { original: vm.ram.clone(), shadow, extents: Vec::new() })
    }

    /// Maps these pages read-only, so that every guest write to them exits to the VMM. If that fails, nothing changes.
    ///
    /// KVM cannot change a memory slot in place, and a vCPU that ran in the gap would fault, so they must be paused.
    pub fn add(&mut self, vm: &Vm, paused: &Paused<'_>, pages: &[Page]) -> Result<(), Error> {
        let is_unguarded_ram = |page: &Page| {
            vm.memory_slots().is_writable(page.physical)
                && vm.ram.is_guest_ram(page.physical)
                && self.physical_address(page.start).is_none()
        };
        if !pages.iter().all(is_unguarded_ram) {
            return Err(Error::TextOutsideRam);
        }
        let previous = self.extents.clone();
        let is_contiguous = |a: &Page, b: &Page| a.start + PAGE == b.start && a.physical + PAGE == b.physical;
        for contiguous in pages.chunk_by(is_contiguous) {
            let Page { start, physical } = contiguous[0];
            let extent = Extent { start, physical, len: contiguous.len() as u64 * PAGE };
            self.copy_to_shadow(extent);
            self.extents.push(extent);
        }
        self.extents.sort_by_key(|extent| extent.start);
        if let Err(error) = self.remap(vm, paused) {
            self.extents = previous;
            self.remap(vm, paused)?;
            return Err(error);
        }
        Ok(())
    }

    /// Guards an area for detours, which starts out empty. It stays mapped even while the guard is suspended.
    pub fn add_area(&mut self, vm: &Vm, paused: &Paused<'_>, area: Area) -> Result<(), Error> {
        vm.memory_slots().map_area(&vm.fd, &self.shadow, area, true)?;
        vm.prefault(paused)?;
        self.extents.push(Extent { start: VirtAddr(area.start), physical: PhysAddr(area.physical), len: area.len });
        self.extents.sort_by_key(|extent| extent.start);
        Ok(())
    }

    /// Stops guarding the extents that start in the pages of `text`.
    pub fn remove(&mut self, vm: &Vm, paused: &Paused<'_>, text: &Range<VirtAddr>) -> Result<(), Error> {
        let pages = text.start.page_start()..text.end;
        self.extents.retain(|extent| !pages.contains(&extent.start));
        self.remap(vm, paused)
    }

    /// Lets the guest run and write the original text, until [`Self::resume`].
    pub fn suspend(&self, vm: &Vm, _: &Paused<'_>) -> Result<(), Error> {
        vm.memory_slots().remap(&vm.fd, &vm.ram, &self.shadow, Vec::new()).map(drop)
    }

    /// Guards the text again, with a new copy of it as the shadow.
    pub fn resume(&self, vm: &Vm, paused: &Paused<'_>) -> Result<(), Error> {
        for &extent in self.extents.iter().filter(|extent| vm.ram.is_guest_ram(extent.physical)) {
            self.copy_to_shadow(extent);
        }
        self.remap(vm, paused)
    }

    fn remap(&self, vm: &Vm, paused: &Paused<'_>) -> Result<(), Error> {
        let ranges = self.extents.iter().map(|extent| extent.physical.0..extent.physical.0 + extent.len);
        let has_changed = vm.memory_slots().remap(&vm.fd, &vm.ram, &self.shadow, ranges.collect())?;
        if has_changed { vm.prefault(paused) } else { Ok(()) }
    }

    fn copy_to_shadow(&self, extent: Extent) {
        let mut page = [0; PAGE as usize];
        for offset in (0..extent.len).step_by(page.len()) {
            self.original.read(extent.physical + offset, &mut page);
            self.shadow.write(extent.physical + offset, &page);
        }
    }

    fn physical_address(&self, address: VirtAddr) -> Option<PhysAddr> {
        let index = self.extents.partition_point(|extent| extent.start <= address).checked_sub(1)?;
        let extent = &self.extents[index];
        let offset = address.0 - extent.start.0;
        (offset < extent.len).then(|| extent.physical + offset)
    }

    /// The address that the guarded text at `address` is meant to run at.
    pub fn virtual_address(&self, address: PhysAddr) -> Option<VirtAddr> {
        self.extents.iter().find_map(|extent| {
            let offset = address.0.wrapping_sub(extent.physical.0);
            (offset < extent.len).then(|| extent.start + offset)
        })
    }

    /// Reads the bytes that the guest put at `address`.
    pub fn read_original(&self, address: VirtAddr, into: &mut [u8]) -> Option<()> {
        self.original.read_virtual(address, into, |at| self.physical_address(at))
    }

    /// Changes the text that runs. The vCPUs must be paused, or one could fetch half of the change.
    pub fn patch_shadow(&self, _: &Paused<'_>, address: VirtAddr, bytes: &[u8]) {
        self.shadow.write_virtual(address, bytes, |at| self.physical_address(at));
    }

    /// Changes the guest's own copy, which is what runs while the guard is suspended.
    pub fn patch_original(&self, _: &Paused<'_>, address: VirtAddr, bytes: &[u8]) {
        self.original.write_virtual(address, bytes, |at| self.physical_address(at));
    }

    /// Applies a guest's write to both copies. The guest itself must make that safe for its other CPUs.
    pub fn apply_guest_write(&self, address: PhysAddr, bytes: &[u8]) {
        self.original.write(address, bytes);
        self.shadow.write(address, bytes);
    }
}
