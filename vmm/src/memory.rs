//! The guest's RAM, and the KVM slots that map it.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap};

use crate::arch::layout::{Area, INLINE_CODE, INLINE_RINGS, MMIO_GAP};
use crate::{Error, PhysAddr};

/// Host memory that stands at guest-physical addresses. Clones share it. Access outside it gives `None`.
#[derive(Clone)]
pub struct Ram(Arc<GuestMemoryMmap>);

impl Ram {
    /// `size` bytes from address 0, around the gap for devices, and in that gap the inline engine's memory.
    pub fn new(size: u64) -> Result<Self, Error> {
        let high = MMIO_GAP.end..MMIO_GAP.end.saturating_add(size.saturating_sub(MMIO_GAP.start));
        Self::at(&[0..size.min(MMIO_GAP.start), INLINE_CODE.physical..INLINE_RINGS.physical + INLINE_RINGS.len, high])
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

    /// What the guest is told that it has.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let regions = self.0.iter().filter(|region| !MMIO_GAP.contains(&region.start_addr().0));
        regions.map(|region: &GuestRegionMmap| region.start_addr().0..region.start_addr().0 + region.len())
    }

    pub fn is_guests(&self, address: PhysAddr) -> bool {
        self.ranges().any(|range| range.contains(&address.0))
    }

    fn pointer(&self, address: PhysAddr, len: usize) -> Option<*mut u8> {
        Some(self.0.get_slice(GuestAddress(address.0), len).ok()?.ptr_guard_mut().as_ptr())
    }

    pub fn words(&self, address: PhysAddr, bytes: usize) -> Words {
        let start = self.pointer(address, bytes).filter(|_| address.0.is_multiple_of(8));
        Words { start: start.expect("the layout has them").cast(), len: bytes / 8, _mapping: self.clone() }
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

/// Words of [`Ram`] that a running guest shares with the host.
pub struct Words {
    start: *const AtomicU64,
    len: usize,
    _mapping: Ram,
}

// SAFETY: the words are atomic, and their mapping belongs to no thread.
unsafe impl Send for Words {}

impl Words {
    #[inline(always)]
    pub fn get(&self) -> &[AtomicU64] {
        // SAFETY: `Ram::words` checked that they are aligned and lie in one mapping, which this keeps alive.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

struct Slot {
    range: Range<u64>,
    /// Keeps the memory alive for as long as KVM maps it.
    _ram: Ram,
    read_only: bool,
}

/// What KVM maps where. A slot's number is its index.
#[derive(Default)]
pub struct Slots(Vec<Option<Slot>>);

impl Slots {
    /// Whether a write of the guest's to `address` simply lands.
    pub fn is_plain(&self, address: PhysAddr) -> bool {
        self.0.iter().flatten().any(|slot| !slot.read_only && slot.range.contains(&address.0))
    }

    /// Maps all the guest's `ram`, but for `holes` in it, where `shadow` is mapped read-only.
    pub fn overlay(&mut self, vm: &VmFd, ram: &Ram, shadow: &Ram, mut holes: Vec<Range<u64>>) -> Result<(), Error> {
        holes.sort_by_key(|hole| hole.start);
        let mut wanted = Vec::new();
        for Range { mut start, end } in ram.ranges() {
            for hole in holes.iter().filter(|hole| hole.start < end) {
                let (first, last) = (hole.start.max(start), hole.end.max(start));
                wanted.extend([(start..first, false), (first..last, true)]);
                start = last;
            }
            wanted.push((start..end, false));
        }
        wanted.retain(|(range, _)| !range.is_empty());

        // Each change drops all of KVM's mappings, so a slot that is right stays.
        for (index, place) in self.0.iter_mut().enumerate() {
            let Some(slot) = place.as_ref().filter(|slot| ram.is_guests(PhysAddr(slot.range.start))) else { continue };
            if let Some(kept) = wanted.iter().position(|it| *it == (slot.range.clone(), slot.read_only)) {
                wanted.swap_remove(kept);
                continue;
            }
            let deleted = kvm_userspace_memory_region { slot: index as u32, ..Default::default() };
            // SAFETY: a region of no size deletes the slot, and gives KVM no memory.
            unsafe { vm.set_user_memory_region(deleted) }.map_err(Error::system("unmap guest memory"))?;
            *place = None;
        }
        wanted
            .into_iter()
            .try_for_each(|(range, is_hole)| self.add(vm, range, if is_hole { shadow } else { ram }, is_hole))
    }

    pub fn add_inline(&mut self, vm: &VmFd, ram: &Ram) -> Result<(), Error> {
        let mut add = |area: Area, read_only| self.add(vm, area.physical..area.physical + area.len, ram, read_only);
        add(INLINE_CODE, true).and_then(|()| add(INLINE_RINGS, false))
    }

    fn add(&mut self, vm: &VmFd, range: Range<u64>, ram: &Ram, read_only: bool) -> Result<(), Error> {
        let memory_size = range.end - range.start;
        let userspace_addr =
            ram.pointer(PhysAddr(range.start), memory_size as usize).ok_or(Error::TextOutsideRam)? as u64;
        let index = self.0.iter().position(Option::is_none).unwrap_or(self.0.len());
        let (slot, flags) = (index as u32, if read_only { KVM_MEM_READONLY } else { 0 });
        let region =
            kvm_userspace_memory_region { slot, flags, guest_phys_addr: range.start, memory_size, userspace_addr };
        // SAFETY: `pointer` checked that the range lies in one mapping of `ram`. The slot holds a reference to that,
        // and `Slots` outlives every run of the VM's vCPUs.
        unsafe { vm.set_user_memory_region(region) }.map_err(Error::system("map guest memory"))?;
        self.0.resize_with(self.0.len().max(index + 1), || None);
        self.0[index] = Some(Slot { range, _ram: ram.clone(), read_only });
        Ok(())
    }
}
