//! Rings that no machine is behind, so that a test can write to them whatever a guest could.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};

use super::format::{HEAD_OFFSET, HEADER_SIZE, RingLayout, UNCOMMITTED, UNIT_SIZE, precedes};
use super::ring::Ring;
use super::{Reader, Setup};
use crate::PhysAddr;
use crate::arch::counter::CounterClock;
use crate::arch::layout::INLINE_RINGS;
use crate::memory::{Ram, SharedWords};

const WORD: usize = size_of::<u64>();
/// The commit word, the ticks, the sample and site, and the return address and tag.
pub type UnitWords = [u64; 4];

/// Who gets the units of the first vCPU, and the position that those have been copied up to.
type Capture = (fn(&[UnitWords]), Mutex<u32>);

static CAPTURE: OnceLock<Capture> = OnceLock::new();

/// Has `take` given a copy of all that a guest with one vCPU writes to its ring.
pub fn capture_with(take: fn(&[UnitWords])) {
    CAPTURE.get_or_init(|| (take, Mutex::new(0)));
}

/// Copies the new units of a ring that is about to be read, and ends it where those do.
pub(super) fn capture(ring: &mut Ring) {
    let Some((take, position)) = CAPTURE.get() else { return };
    let (mut position, mut units) = (crate::lock(position), Vec::new());
    while precedes(*position, ring.end) && ring.unit_at(*position).commit.load(Ordering::Acquire) != UNCOMMITTED {
        let unit = ring.unit_at(*position);
        units.push(
            [&unit.commit, &unit.ticks, &unit.sample_and_site, &unit.return_and_tag]
                .map(|word| word.load(Ordering::Relaxed)),
        );
        *position = position.wrapping_add(UNIT_SIZE);
    }
    ring.end = *position;
    take(&units);
}

/// The size of some rings, and their counters. Each counter starts at 0 at the epoch.
#[derive(Clone, Copy)]
pub struct Shape {
    /// The number of rings.
    pub cpus: u16,
    /// The number of units in each, which is a power of two.
    pub units: u32,
    /// The frequency of the counters.
    pub khz: u32,
    /// The nanoseconds in one of their steps.
    pub time_unit: NonZeroU32,
}

/// The guest's side of some rings.
pub struct FakeRings {
    rings: Vec<SharedWords>,
    size: u32,
}

impl FakeRings {
    /// Makes the rings, and their reader.
    pub fn new(Shape { cpus, units, khz, time_unit }: Shape, setup: &Setup) -> (Self, Reader) {
        let size = units * UNIT_SIZE;
        let stride = (HEADER_SIZE as u32 + size).next_multiple_of(HEADER_SIZE as u32);
        let start = |cpu: u16| INLINE_RINGS.physical + u64::from(cpu) * u64::from(stride);
        let ram = Ram::with_ranges(std::iter::once(start(0)..start(cpus))).expect("there is memory for the rings");
        let layout = RingLayout { start: INLINE_RINGS.start, count: cpus, stride, size };
        let clock = CounterClock::detached(khz, time_unit, vec![0; cpus.into()], setup.epoch);
        let rings =
            (0..cpus).map(|cpu| ram.shared_words(PhysAddr(start(cpu)), (HEADER_SIZE + u64::from(size)) as usize));
        (Self { rings: rings.collect(), size }, Reader::new(&ram, clock, layout, setup))
    }

    fn words(&self, cpu: u16) -> &[AtomicU64] {
        self.rings[usize::from(cpu)].get()
    }

    /// Overwrites the position that the next unit of `cpu` gets.
    pub fn set_head(&self, cpu: u16, position: u32) {
        self.words(cpu)[HEAD_OFFSET as usize / WORD].store(position.into(), Ordering::Relaxed);
    }

    /// Reserves a unit as a trampoline does, and returns its position.
    pub fn reserve(&self, cpu: u16) -> u32 {
        self.words(cpu)[HEAD_OFFSET as usize / WORD].fetch_add(UNIT_SIZE.into(), Ordering::Relaxed) as u32
    }

    /// Writes the unit at `position`.
    pub fn write(&self, cpu: u16, position: u32, unit: UnitWords) {
        let offset = HEADER_SIZE as usize + (position & (self.size - UNIT_SIZE)) as usize;
        for (word, value) in self.words(cpu)[offset / WORD..].iter().zip(unit) {
            word.store(value, Ordering::Relaxed);
        }
    }
}
