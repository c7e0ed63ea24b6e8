//! The guest's RAM, as the host's memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap, MmapRegion, VolatileMemory,
    VolatileSlice,
};

use crate::address::split_by_page;
use crate::arch::layout::{DETOURS, INLINE_CODE, MMIO_GAP, PAGE};
use crate::{Error, PhysAddr, VirtAddr};

const WORD: usize = size_of::<u64>();
const HUGE_PAGE: usize = 2 << 20;
/// The inline engine's code and rings and the detours, which lie in the gap for devices.
const PROBE_MEMORY: Range<u64> = INLINE_CODE.physical..DETOURS.physical + DETOURS.len;
/// In an entry of `/proc/self/pagemap`, the bits for a page that is in memory and for one that is in swap.
const PRESENT_OR_SWAPPED: u64 = 3 << 62;

/// Host memory that is addressed by guest-physical addresses. Clones share it. An access outside it returns `None`.
#[derive(Clone)]
pub struct Ram(Arc<Mappings>);

struct Mappings {
    memory: GuestMemoryMmap,
    /// In the order of their addresses.
    allocations: Vec<Allocation>,
}

/// A region of guest memory, and the larger mapping that it lies in.
struct Allocation {
    region: Arc<GuestRegionMmap>,
    room: Option<MmapRegion>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // The region does not own its memory, so a device that outlives the machine must not lose it.
        if Arc::strong_count(&self.region) > 1 {
            std::mem::forget(self.room.take());
        }
    }
}

/// Allocates memory for `range`, in huge pages if the host gives them. KVM maps a huge page as one only if the host's address and
/// the guest's are alike within it, so the region is placed inside an allocation with room to spare.
fn allocate(range: &Range<u64>) -> io::Result<Allocation> {
    let len = (range.end - range.start) as usize;
    let room = MmapRegion::new(len.saturating_add(HUGE_PAGE)).map_err(io::Error::other)?;
    let start = room.as_ptr().wrapping_add((range.start as usize).wrapping_sub(room.as_ptr() as usize) % HUGE_PAGE);
    // SAFETY: the range lies in `room`, and this advice changes none of its bytes.
    if let Err(error) = unsafe { madvise(start.cast(), len, Advice::LinuxHugepage) } {
        tracing::debug!("the host gives no transparent huge pages: {error}");
    }
    // SAFETY: the range lies in `room`, which `Allocation` keeps for as long as the region.
    let mapping = unsafe { MmapRegion::build_raw(start, len, room.prot(), room.flags()) }.map_err(io::Error::other)?;
    let region = GuestRegionMmap::new(mapping, GuestAddress(range.start)).ok_or(io::ErrorKind::InvalidInput)?;
    Ok(Allocation { region: Arc::new(region), room: Some(room) })
}

impl Ram {
    /// Allocates `size` bytes from address 0, on both sides of the gap for devices, and the memory for probes.
    pub fn new(size: u64) -> Result<Self, Error> {
        let low = 0..size.min(MMIO_GAP.start);
        let high = MMIO_GAP.end..MMIO_GAP.end.saturating_add(size.saturating_sub(MMIO_GAP.start));
        Self::with_ranges([low, PROBE_MEMORY, high])
    }

    pub fn with_ranges(ranges: impl IntoIterator<Item = Range<u64>>) -> Result<Self, Error> {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        let mappings = ranges.iter().map(allocate).collect::<io::Result<Vec<_>>>().and_then(|allocations| {
            let regions = allocations.iter().map(|allocation| allocation.region.clone()).collect();
            let memory = GuestMemoryMmap::from_arc_regions(regions).map_err(io::Error::other)?;
            Ok(Mappings { memory, allocations })
        });
        Ok(Self(Arc::new(mappings.map_err(Error::system("allocate the guest's memory"))?)))
    }

    pub fn backing(&self) -> &GuestMemoryMmap {
        &self.0.memory
    }

    /// The memory that devices may read and write, which leaves out that for probes.
    pub fn for_devices(&self) -> GuestMemoryMmap {
        let len = PROBE_MEMORY.end - PROBE_MEMORY.start;
        let removed = self.backing().remove_region(GuestAddress(PROBE_MEMORY.start), len);
        let (rest, _for_probes) = removed.expect("a machine's RAM includes the memory for probes");
        rest
    }

    /// The ranges that the guest is told are RAM, which leaves out the memory for probes.
    pub fn guest_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let regions = self.backing().iter().filter(|region| !MMIO_GAP.contains(&region.start_addr().0));
        regions.map(|region: &GuestRegionMmap| region.start_addr().0..region.start_addr().0 + region.len())
    }

    pub fn is_guest_ram(&self, address: PhysAddr) -> bool {
        self.guest_ranges().any(|range| range.contains(&address.0))
    }

    /// The parts of [`Self::guest_ranges`] that may hold anything but zeros. To read the rest would only cost page faults.
    pub fn touched_ranges(&self) -> Vec<Range<u64>> {
        let mut touched: Vec<Range<u64>> = Vec::new();
        for range in self.guest_ranges() {
            let Some(entries) = self.page_map(&range) else {
                touched.push(range);
                continue;
            };
            let pages = range.step_by(PAGE as usize).zip(entries.as_chunks().0);
            for (page, _) in pages.filter(|&(_, &entry)| u64::from_ne_bytes(entry) & PRESENT_OR_SWAPPED != 0) {
                match touched.last_mut() {
                    Some(last) if last.end == page => last.end += PAGE,
                    _ => touched.push(page..page + PAGE),
                }
            }
        }
        touched
    }

    fn page_map(&self, range: &Range<u64>) -> Option<Vec<u8>> {
        let first_page = self.host_pointer(PhysAddr(range.start), 1)? as u64 / PAGE;
        let mut entries = vec![0; ((range.end - range.start) / PAGE) as usize * WORD];
        File::open("/proc/self/pagemap").ok()?.read_exact_at(&mut entries, first_page * WORD as u64).ok()?;
        Some(entries)
    }

    /// Gives each page of `range` a page of the host's. The guest must be paused.
    pub(crate) fn populate(&self, range: &Range<u64>) -> Result<(), Error> {
        let len = (range.end - range.start) as usize;
        let start = self.host_pointer(PhysAddr(range.start), len).ok_or(Error::TextOutsideRam)?;
        // SAFETY: `host_pointer` checked that the range lies in one mapping, and this advice changes none of its bytes.
        match unsafe { madvise(start.cast(), len, Advice::LinuxPopulateWrite) } {
            // Before Linux 5.14 a page has to be written to. The write is atomic, since devices go on while the guest is paused.
            Err(Errno::INVAL) => {
                for word in self.shared_words(PhysAddr(range.start), len).get().iter().step_by(PAGE as usize / WORD) {
                    let value = word.load(Ordering::Relaxed);
                    // If this fails, then a device has just written to the page.
                    let _ = word.compare_exchange(value, value, Ordering::Relaxed, Ordering::Relaxed);
                }
                Ok(())
            }
            result => result.map_err(io::Error::from).map_err(Error::system("fault in the guest's memory")),
        }
    }

    /// A trap makes dozens of accesses, and nearly all are to the first region. So this tries each in turn, and does not search.
    #[inline(always)]
    fn slice(&self, address: PhysAddr, len: usize) -> Option<VolatileSlice<'_>> {
        self.0.allocations.iter().find_map(|Allocation { region, .. }| {
            region.get_slice(region.to_region_addr(GuestAddress(address.0))?, len).ok()
        })
    }

    pub(crate) fn host_pointer(&self, address: PhysAddr, len: usize) -> Option<*mut u8> {
        Some(self.slice(address, len)?.ptr_guard_mut().as_ptr())
    }

    /// Panics unless the bytes are aligned and lie in one region, so the address must not come from the guest.
    pub fn shared_words(&self, address: PhysAddr, bytes: usize) -> SharedWords {
        assert!(address.0.is_multiple_of(WORD as u64));
        let start = self.host_pointer(address, bytes).expect("the layout has memory at this address");
        SharedWords { start: start.cast(), len: bytes / WORD, _mapping: self.clone() }
    }

    pub fn read(&self, address: PhysAddr, into: &mut [u8]) -> Option<()> {
        self.slice(address, into.len())?.copy_to(into);
        Some(())
    }

    pub fn write(&self, address: PhysAddr, bytes: &[u8]) -> Option<()> {
        self.slice(address, bytes.len())?.copy_from(bytes);
        Some(())
    }

    /// Reads virtual memory, whose pages `translate` finds.
    #[inline]
    pub fn read_virtual(
        &self,
        address: VirtAddr,
        into: &mut [u8],
        translate: impl Fn(VirtAddr) -> Option<PhysAddr>,
    ) -> Option<()> {
        for (at, part) in split_by_page(address, into.len()) {
            self.read(translate(at)?, &mut into[part])?;
        }
        Some(())
    }

    /// Writes virtual memory, whose pages `translate` finds.
    #[inline]
    pub fn write_virtual(
        &self,
        address: VirtAddr,
        bytes: &[u8],
        translate: impl Fn(VirtAddr) -> Option<PhysAddr>,
    ) -> Option<()> {
        for (at, part) in split_by_page(address, bytes.len()) {
            self.write(translate(at)?, &bytes[part])?;
        }
        Some(())
    }

    /// Reads an aligned word in one access, because a running vCPU may be changing it.
    #[inline]
    pub fn load(&self, address: PhysAddr) -> Option<u64> {
        Some(self.slice(address, WORD)?.get_atomic_ref::<AtomicU64>(0).ok()?.load(Ordering::Relaxed))
    }
}

/// Words of [`Ram`] that a running guest shares with the host.
pub struct SharedWords {
    start: *const AtomicU64,
    len: usize,
    _mapping: Ram,
}

// SAFETY: the words are atomic, and their mapping belongs to no thread.
unsafe impl Send for SharedWords {}

impl SharedWords {
    #[inline(always)]
    pub fn get(&self) -> &[AtomicU64] {
        // SAFETY: `Ram::shared_words` checked that they are aligned and lie in one mapping, which `self` keeps alive.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::Bytes;

    use super::*;

    #[test]
    fn host_and_guest_addresses_are_alike_within_a_huge_page() {
        let ram = Ram::with_ranges([0..0x1000, 0x34_5000..0x80_0000]).unwrap();
        for address in [0, 0x34_5000, 0x60_0000] {
            assert_eq!(
                ram.host_pointer(PhysAddr(address), 1).unwrap() as usize % HUGE_PAGE,
                address as usize % HUGE_PAGE
            );
        }
    }

    #[test]
    fn populated_memory_is_present_and_keeps_its_bytes() {
        let ram = Ram::new(8 << 20).unwrap();
        ram.write(PhysAddr(0x3000), &[7]).unwrap();
        ram.populate(&(0..8 << 20)).unwrap();
        assert_eq!(ram.touched_ranges(), [Range { start: 0, end: 8 << 20 }]);
        assert_eq!(ram.load(PhysAddr(0x3000)), Some(7));
    }

    #[test]
    fn devices_share_the_guests_ram_but_cannot_reach_trampolines_or_rings() {
        let ram = Ram::new(1 << 20).unwrap();
        let for_devices = ram.for_devices();
        for_devices.write_obj(7u64, GuestAddress(0x1000)).unwrap();
        assert_eq!(ram.load(PhysAddr(0x1000)), Some(7));
        for address in [INLINE_CODE.physical, DETOURS.physical] {
            assert!(for_devices.write_obj(7u64, GuestAddress(address)).is_err());
            assert_eq!(ram.load(PhysAddr(address)), Some(0));
        }
    }
}
