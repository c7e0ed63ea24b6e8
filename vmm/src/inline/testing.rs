//! Rings that no machine is behind, so that a test can write to them whatever a guest could.

use std::sync::atomic::{AtomicU64, Ordering};

use super::format::{HEAD_OFFSET, HEADER_SIZE, RingLayout, UNIT_SIZE};
use super::{Reader, Setup};
use crate::PhysAddr;
use crate::arch::counter::{CounterClock, host_tsc};
use crate::arch::layout::INLINE_RINGS;
use crate::memory::{Ram, SharedWords};

const WORD: usize = size_of::<u64>();
/// The rings are small, so that they soon wrap.
const RING_BYTES: u32 = 64 * UNIT_SIZE;
const STRIDE: u32 = 2 * HEADER_SIZE as u32;
/// Each counter starts at 0 when the rings are made, and a tick is a nanosecond.
const KHZ: u32 = 1_000_000;

/// The guest's side of some rings.
pub struct FakeRings(Vec<SharedWords>);

impl FakeRings {
    /// Makes a ring for each of `cpus`, and their reader.
    pub fn new(cpus: u16, setup: &Setup) -> (Self, Reader) {
        let start = |cpu: u16| INLINE_RINGS.physical + u64::from(cpu) * u64::from(STRIDE);
        let ram = Ram::with_ranges(std::iter::once(start(0)..start(cpus))).expect("there is memory for a few pages");
        let layout = RingLayout { start: INLINE_RINGS.start, count: cpus, stride: STRIDE, size: RING_BYTES };
        let clock = CounterClock::with_frequency(KHZ, vec![host_tsc().wrapping_neg(); cpus.into()], setup.epoch);
        let rings =
            (0..cpus).map(|cpu| ram.shared_words(PhysAddr(start(cpu)), HEADER_SIZE as usize + RING_BYTES as usize));
        (Self(rings.collect()), Reader::new(&ram, clock, layout, setup))
    }

    fn words(&self, cpu: u16) -> &[AtomicU64] {
        self.0[usize::from(cpu)].get()
    }

    /// Overwrites the position that the next unit of `cpu` gets.
    pub fn set_head(&self, cpu: u16, position: u32) {
        self.words(cpu)[HEAD_OFFSET as usize / WORD].store(position.into(), Ordering::Relaxed);
    }

    /// Reserves a unit as a trampoline does, and returns its position.
    pub fn reserve(&self, cpu: u16) -> u32 {
        self.words(cpu)[HEAD_OFFSET as usize / WORD].fetch_add(UNIT_SIZE.into(), Ordering::Relaxed) as u32
    }

    /// Writes the unit at `position`: its commit word, its ticks, its sample and site, and its return address and tag.
    pub fn write(&self, cpu: u16, position: u32, unit: [u64; 4]) {
        let offset = HEADER_SIZE as usize + (position & (RING_BYTES - UNIT_SIZE)) as usize;
        for (word, value) in self.words(cpu)[offset / WORD..].iter().zip(unit) {
            word.store(value, Ordering::Relaxed);
        }
    }
}
