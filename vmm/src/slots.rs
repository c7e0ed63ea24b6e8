//! The KVM memory slots that map the guest's RAM.

use std::ops::Range;

use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;

use crate::arch::layout::Area;
use crate::memory::Ram;
use crate::{Error, PhysAddr};

/// The slots that are kept for the inline engine's code and rings, and for the detours.
const SLOTS_FOR_PROBES: usize = 3;

/// A range of guest-physical addresses, as KVM maps it.
#[derive(PartialEq)]
struct Region {
    range: Range<u64>,
    read_only: bool,
}

struct MemorySlot {
    region: Region,
    /// This keeps the memory alive for as long as KVM maps it.
    ram: Ram,
}

pub struct MemorySlots {
    by_number: Vec<Option<MemorySlot>>,
    /// How many slots the host's KVM has, which is 509 before Linux 5.12.
    limit: usize,
}

/// Splits the guest's RAM into the `guarded` ranges, which are read-only, and the writable ranges between them.
/// Fails if they do not fit in `limit` slots.
fn split_regions(ram: &Ram, mut guarded: Vec<Range<u64>>, limit: usize) -> Result<Vec<Region>, Error> {
    guarded.sort_by_key(|range| range.start);
    let mut regions = Vec::new();
    for Range { mut start, end } in ram.guest_ranges() {
        for range in guarded.iter().filter(|range| range.start < end) {
            let read_only = range.start.max(start)..range.end.max(start);
            regions.push(Region { range: start..read_only.start, read_only: false });
            start = read_only.end;
            regions.push(Region { range: read_only, read_only: true });
        }
        regions.push(Region { range: start..end, read_only: false });
    }
    regions.retain(|region| !region.range.is_empty());
    if regions.len() + SLOTS_FOR_PROBES > limit { Err(Error::TooManySlots(limit)) } else { Ok(regions) }
}

impl MemorySlots {
    /// Maps all the guest's RAM as writable.
    pub fn new(vm: &VmFd, ram: &Ram, limit: usize) -> Result<Self, Error> {
        let mut slots = Self { by_number: Vec::new(), limit };
        slots.remap(vm, ram, ram, Vec::new())?;
        Ok(slots)
    }

    /// Whether the guest can write to `address` without an exit.
    pub fn is_writable(&self, address: PhysAddr) -> bool {
        self.by_number.iter().flatten().any(|slot| !slot.region.read_only && slot.region.range.contains(&address.0))
    }

    /// Maps `shadow` read-only in the `guarded` ranges, and the guest's `ram` everywhere else. If there are too few slots
    /// for that, nothing changes. Returns whether any slot has changed.
    pub fn remap(&mut self, vm: &VmFd, ram: &Ram, shadow: &Ram, guarded: Vec<Range<u64>>) -> Result<bool, Error> {
        let mut missing = split_regions(ram, guarded, self.limit)?;
        for (number, entry) in self.by_number.iter_mut().enumerate() {
            let Some(slot) = entry else { continue };
            if !ram.is_guest_ram(PhysAddr(slot.region.range.start)) {
                continue;
            }
            // Each change makes KVM drop all its mappings, so a slot that is already right is left alone.
            if let Some(index) = missing.iter().position(|region| *region == slot.region) {
                missing.swap_remove(index);
                continue;
            }
            let deletion = kvm_userspace_memory_region { slot: number as u32, ..Default::default() };
            // SAFETY: a region of no size deletes the slot, and gives KVM no memory.
            unsafe { vm.set_user_memory_region(deletion) }.map_err(Error::system("unmap guest memory"))?;
            *entry = None;
        }
        // The regions cover all RAM, so a slot is never deleted without another taking its place.
        let has_changed = !missing.is_empty();
        for region in missing {
            let source = if region.read_only { shadow } else { ram };
            self.add(vm, region, source)?;
        }
        Ok(has_changed)
    }

    pub fn map_area(&mut self, vm: &VmFd, ram: &Ram, area: Area, read_only: bool) -> Result<(), Error> {
        self.add(vm, Region { range: area.physical_range(), read_only }, ram)
    }

    /// Gives host pages to the slots of guarded text and of probes, and to the rest if `all_ram`. Returns those slots' ranges.
    pub fn populate(&self, all_ram: bool) -> Result<Vec<Range<u64>>, Error> {
        let slots = self.by_number.iter().flatten();
        let wanted = slots.filter(|slot| {
            all_ram || slot.region.read_only || !slot.ram.is_guest_ram(PhysAddr(slot.region.range.start))
        });
        wanted.map(|slot| slot.ram.populate(&slot.region.range).map(|()| slot.region.range.clone())).collect()
    }

    fn add(&mut self, vm: &VmFd, region: Region, ram: &Ram) -> Result<(), Error> {
        let Range { start, end } = region.range;
        let pointer = ram.host_pointer(PhysAddr(start), (end - start) as usize).ok_or(Error::TextOutsideRam)?;
        let number = self.by_number.iter().position(Option::is_none).unwrap_or(self.by_number.len());
        let mapping = kvm_userspace_memory_region {
            slot: number as u32,
            flags: if region.read_only { KVM_MEM_READONLY } else { 0 },
            guest_phys_addr: start,
            memory_size: end - start,
            userspace_addr: pointer as u64,
        };
        // SAFETY: `host_pointer` checked that the range lies in one mapping of `ram`. The slot holds a reference to
        // that, and `MemorySlots` outlives every run of the VM's vCPUs.
        unsafe { vm.set_user_memory_region(mapping) }.map_err(Error::system("map guest memory"))?;
        if number == self.by_number.len() {
            self.by_number.push(None);
        }
        self.by_number[number] = Some(MemorySlot { region, ram: ram.clone() });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_text_takes_two_slots_for_each_piece() {
        let ram = Ram::new(1 << 20).unwrap();
        let split = |limit| split_regions(&ram, vec![0x5000..0x6000, 0x1000..0x3000], limit);
        assert!(matches!(split(7), Err(Error::TooManySlots(7))));
        let regions: Vec<_> = split(8).unwrap().into_iter().map(|region| (region.range, region.read_only)).collect();
        let expected = [
            (0..0x1000, false),
            (0x1000..0x3000, true),
            (0x3000..0x5000, false),
            (0x5000..0x6000, true),
            (0x6000..1 << 20, false),
        ];
        assert_eq!(regions, expected);
    }
}
