//! The guest's RAM, and the KVM slots that map it.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap};

use crate::arch::layout::MMIO_GAP;
use crate::{Error, PhysAddr};

/// Host memory that stands at guest-physical addresses. Clones share it. Access outside it gives `None`.
#[derive(Clone)]
pub struct Ram(Arc<GuestMemoryMmap>);

impl Ram {
    /// `size` bytes from address 0, around the gap for devices.
    pub fn new(size: u64) -> Result<Self, Error> {
        let high = MMIO_GAP.end..MMIO_GAP.end.saturating_add(size.saturating_sub(MMIO_GAP.start));
        Self::at(&[0..size.min(MMIO_GAP.start), high])
    }

    pub fn at(ranges: &[Range<u64>]) -> Result<Self, Error> {
        let ranges = ranges.iter().filter(|range| !range.is_empty());
        let ranges: Vec<_> =
            ranges.map(|range| (GuestAddress(range.start), (range.end - range.start) as usize)).collect();
        let memory = GuestMemoryMmap::from_ranges(&ranges).map_err(io::Error::other);
        Ok(Self(Arc::new(memory.map_err(Error::system("allocate the guest's memory"))?)))
    }

    pub fn backing(&self) -> &GuestMemoryMmap {
        &self.0
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|region: &GuestRegionMmap| region.start_addr().0..region.start_addr().0 + region.len())
    }

    pub fn read(&self, address: PhysAddr, into: &mut [u8]) -> Option<()> {
        self.0.get_slice(GuestAddress(address.0), into.len()).ok().map(|slice| _ = slice.copy_to(into))
    }

    pub fn write(&self, address: PhysAddr, bytes: &[u8]) -> Option<()> {
        self.0.get_slice(GuestAddress(address.0), bytes.len()).ok().map(|slice| slice.copy_from(bytes))
    }

    /// An aligned word, in one access: a running vCPU may be changing it.
    pub fn load(&self, address: PhysAddr) -> Option<u64> {
        self.0.get_slice(GuestAddress(address.0), 8).ok()?.load(0, Ordering::Relaxed).ok()
    }
}

struct Slot {
    range: Range<u64>,
    /// Keeps the memory alive for as long as KVM maps it.
    ram: Ram,
    read_only: bool,
}

/// What KVM maps where. A slot's number is its index.
#[derive(Default)]
pub struct Slots(Vec<Option<Slot>>);

impl Slots {
    /// Maps all of `ram`.
    pub fn map(&mut self, vm: &VmFd, ram: &Ram, flags: u32) -> Result<(), Error> {
        ram.ranges().try_for_each(|range| self.add(vm, range, ram, flags))
    }

    /// Whether a write of the guest's to `address` simply lands.
    pub fn is_plain(&self, address: PhysAddr) -> bool {
        self.0.iter().flatten().any(|slot| !slot.read_only && slot.range.contains(&address.0))
    }

    /// Maps `overlay`, read-only, in place of the RAM at its addresses.
    pub fn overlay(&mut self, vm: &VmFd, overlay: &Ram) -> Result<(), Error> {
        for hole in overlay.ranges() {
            let covers = |slot: &Slot| slot.range.start <= hole.start && hole.end <= slot.range.end;
            let index =
                self.0.iter().position(|slot| slot.as_ref().is_some_and(covers)).ok_or(Error::TextOutsideRam)?;
            let deleted = kvm_userspace_memory_region { slot: index as u32, ..Default::default() };
            // SAFETY: a region of no size deletes the slot, and gives KVM no memory.
            unsafe { vm.set_user_memory_region(deleted) }.map_err(Error::system("unmap guest memory"))?;
            let Some(Slot { range, ram, .. }) = self.0[index].take() else { continue };
            self.add(vm, range.start..hole.start, &ram, 0)?;
            self.add(vm, hole.end..range.end, &ram, 0)?;
        }
        self.map(vm, overlay, KVM_MEM_READONLY)
    }

    fn add(&mut self, vm: &VmFd, range: Range<u64>, ram: &Ram, flags: u32) -> Result<(), Error> {
        if range.is_empty() {
            return Ok(());
        }
        let memory_size = range.end - range.start;
        let slice =
            ram.0.get_slice(GuestAddress(range.start), memory_size as usize).map_err(|_| Error::TextOutsideRam)?;
        let userspace_addr = slice.ptr_guard_mut().as_ptr() as u64;
        let slot = self.0.len() as u32;
        let region =
            kvm_userspace_memory_region { slot, flags, guest_phys_addr: range.start, memory_size, userspace_addr };
        // SAFETY: `get_slice` checked that the range lies in one mapping of `ram`. The slot holds a reference to that,
        // and `Slots` outlives every run of the VM's vCPUs.
        unsafe { vm.set_user_memory_region(region) }.map_err(Error::system("map guest memory"))?;
        self.0.push(Some(Slot { range, ram: ram.clone(), read_only: flags & KVM_MEM_READONLY != 0 }));
        Ok(())
    }
}
