//! The host's side of one vCPU's ring. The guest can write anything to it, so nothing that is read here is trusted.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::format::{
    COMMIT_CONTEXT, COMMIT_EMITTED, COMMIT_FETCHED, HEAD_OFFSET, HEADER_SIZE, LIMIT_OFFSET, MAX_COMMIT_OF_WORDS,
    MAX_EMITTED_WORDS, UNCOMMITTED, UNIT_SIZE, Unit, WORDS_PER_UNIT, precedes,
};
use crate::PhysAddr;
use crate::memory::{Ram, SharedWords};

/// This is more than an event, an NMI within it and an exception within that can have fetched.
const MAX_PENDING_WORDS: usize = 4 * MAX_EMITTED_WORDS;

/// What a reader has to know of a recipe.
#[derive(Clone, Copy)]
pub struct RecipeShape {
    pub fetches: usize,
    pub has_programs: bool,
}

/// A copy of a [`Unit`].
pub struct UnitValues {
    ticks: u64,
    pub commit: u64,
    pub sample_and_site: u64,
    pub return_and_tag: u64,
}

/// An event that comes with a context.
#[derive(Clone, Copy)]
pub struct Switch {
    /// The position of the event's own unit.
    pub position: u32,
    /// The host's counter at the event.
    pub ticks: u64,
    /// The first word of the context.
    pub task: u64,
}

pub struct Ring {
    header: SharedWords,
    units: SharedWords,
    /// The next position to read.
    pub tail: u32,
    /// The limit that the guest was last given.
    pub limit: u32,
    /// The current drain must read up to this position.
    pub due: u32,
    /// The current drain may read up to this position.
    pub end: u32,
    /// The host's counter at the next event, if there is one.
    pub next_ticks: Option<u64>,
    /// How far the vCPU's counter is ahead of the host's.
    pub counter_offset: u64,
    /// Fetched words that wait for their event. They form a stack, because an NMI's may come in between. The words that
    /// programs have emitted are followed by their number.
    pub pending_words: Vec<u64>,
    pub context: Vec<u64>,
    /// Whether the context has been recorded since the last event.
    pub context_is_new: bool,
    /// The number of invalid units that have not been reported yet.
    pub corrupted: u64,
}

impl Ring {
    /// The ring at `start` has `size` bytes of units, of which the guest may fill `window` to begin with.
    pub fn new(ram: &Ram, start: PhysAddr, size: u32, window: u32, counter_offset: u64) -> Self {
        let mut ring = Self {
            header: ram.shared_words(start, HEADER_SIZE as usize),
            units: ram.shared_words(start + HEADER_SIZE, size as usize),
            tail: 0,
            limit: 0,
            due: 0,
            end: 0,
            next_ticks: None,
            counter_offset,
            pending_words: Vec::new(),
            context: Vec::new(),
            context_is_new: false,
            corrupted: 0,
        };
        ring.set_limit(window);
        ring
    }

    fn header_field(&self, offset: u64) -> &AtomicU64 {
        &self.header.get()[offset as usize / size_of::<u64>()]
    }

    pub fn head(&self) -> u32 {
        self.header_field(HEAD_OFFSET).load(Ordering::Acquire) as u32
    }

    pub fn set_limit(&mut self, limit: u32) {
        self.limit = limit;
        self.header_field(LIMIT_OFFSET).store(limit.into(), Ordering::Release);
    }

    #[inline(always)]
    fn units(&self) -> &[Unit] {
        Unit::slice(self.units.get())
    }

    /// Returns the units from the tail up to the end, or up to where the ring wraps.
    #[inline(always)]
    pub fn consecutive_units(&self) -> &[Unit] {
        let units = self.units();
        let from_tail = &units[(self.tail / UNIT_SIZE) as usize & (units.len() - 1)..];
        let bytes = if precedes(self.tail, self.end) { self.end.wrapping_sub(self.tail) } else { 0 };
        &from_tail[..from_tail.len().min(bytes.div_ceil(UNIT_SIZE) as usize)]
    }

    #[inline(always)]
    pub fn unit_at(&self, position: u32) -> &Unit {
        let units = self.units();
        &units[(position / UNIT_SIZE) as usize & (units.len() - 1)]
    }

    #[inline(always)]
    fn unit_at_tail(&self) -> &Unit {
        self.unit_at(self.tail)
    }

    /// Returns the switches up to the ring's end. That is first moved back to any unit that is still being written, and to any context
    /// that an NMI has come in the middle of.
    pub fn find_switches(&mut self, context_len: usize) -> Vec<Switch> {
        let units_before_last = context_len.div_ceil(WORDS_PER_UNIT).saturating_sub(1) as u32;
        let mut switches = Vec::new();
        let mut task = self.context.first().copied().filter(|_| self.context_is_new);
        let (mut position, end) = (self.tail, self.end);
        // The position after the last unit that was not one of fetched words.
        let mut fetched_from = position;

        while precedes(position, end) {
            let unit = self.unit_at(position);
            let commit = unit.commit.load(Ordering::Acquire);
            if commit > MAX_COMMIT_OF_WORDS {
                if let Some(task) = task.take() {
                    let ticks = unit.ticks.load(Ordering::Relaxed).wrapping_sub(self.counter_offset);
                    switches.push(Switch { position, ticks, task });
                }
            } else if commit == COMMIT_CONTEXT && position.wrapping_sub(fetched_from) >= units_before_last * UNIT_SIZE {
                task = Some(
                    self.unit_at(position.wrapping_sub(units_before_last * UNIT_SIZE)).ticks.load(Ordering::Relaxed),
                );
            } else if matches!(commit, UNCOMMITTED | COMMIT_CONTEXT) {
                self.end = position;
                break;
            }
            position = position.wrapping_add(UNIT_SIZE);
            if commit != COMMIT_FETCHED {
                fetched_from = position;
            }
        }
        switches
    }

    /// Reads the unit at the tail, and clears it, since a trampoline writes only the fields that it has.
    #[inline(always)]
    pub fn take_unit(&mut self) -> UnitValues {
        let unit = self.unit_at_tail();
        let values = UnitValues {
            ticks: unit.ticks.load(Ordering::Relaxed),
            commit: unit.commit.load(Ordering::Relaxed),
            sample_and_site: unit.sample_and_site.load(Ordering::Relaxed),
            return_and_tag: unit.return_and_tag.load(Ordering::Relaxed),
        };
        unit.commit.store(UNCOMMITTED, Ordering::Relaxed);
        unit.sample_and_site.store(0, Ordering::Relaxed);
        unit.return_and_tag.store(0, Ordering::Relaxed);
        self.tail = self.tail.wrapping_add(UNIT_SIZE);
        values
    }

    /// Moves the tail to the next event, or to a unit that is still being written, and sets [`Self::next_ticks`].
    #[inline(always)]
    pub fn find_next_event(&mut self, context_len: usize) {
        self.next_ticks = None;
        while precedes(self.tail, self.end) {
            match self.unit_at_tail().commit.load(Ordering::Acquire) {
                UNCOMMITTED => return,
                COMMIT_FETCHED..=MAX_COMMIT_OF_WORDS => self.take_fetched_words(context_len),
                _ => {
                    let guest_ticks = self.unit_at_tail().ticks.load(Ordering::Relaxed);
                    self.next_ticks = Some(guest_ticks.wrapping_sub(self.counter_offset));
                    return;
                }
            }
        }
    }

    #[inline(never)]
    fn take_fetched_words(&mut self, context_len: usize) {
        let unit = self.take_unit();
        if self.pending_words.len() >= MAX_PENDING_WORDS {
            self.pending_words.clear();
            self.corrupted += 1;
        }
        self.pending_words.extend([unit.ticks, unit.sample_and_site, unit.return_and_tag]);
        if unit.commit > COMMIT_EMITTED {
            self.pending_words.push((unit.commit - COMMIT_EMITTED).saturating_mul(WORDS_PER_UNIT as u64));
        }
        if unit.commit != COMMIT_CONTEXT {
            return;
        }
        match self.start_of_last_words(context_len) {
            Some(start) => {
                self.context.clear();
                self.context.extend(self.pending_words.drain(start..).take(context_len));
                self.context_is_new = true;
            }
            None => self.corrupted += 1,
        }
    }

    /// The index in [`Self::pending_words`] of the newest `count` words, which were padded to whole units.
    #[inline]
    fn start_of_last_words(&self, count: usize) -> Option<usize> {
        self.pending_words.len().checked_sub(count.next_multiple_of(WORDS_PER_UNIT))
    }

    /// Finds in [`Self::pending_words`] what an event with a recipe of this `shape` has fetched and emitted.
    #[inline]
    pub fn words_of_event(&self, shape: RecipeShape) -> Option<(Range<usize>, Range<usize>)> {
        let mut emitted = self.pending_words.len()..self.pending_words.len();
        if shape.has_programs {
            emitted.end = emitted.end.checked_sub(1)?;
            emitted.start = emitted.end.checked_sub(usize::try_from(self.pending_words[emitted.end]).ok()?)?;
        }
        let start = emitted.start.checked_sub(shape.fetches.next_multiple_of(WORDS_PER_UNIT))?;
        Some((start..start + shape.fetches, emitted))
    }

    /// Skips the uncommitted units at the tail, up to `end`, and returns how many there were.
    pub fn skip_uncommitted(&mut self, end: u32) -> u64 {
        let mut skipped = 0;
        while precedes(self.tail, end) && self.unit_at_tail().commit.load(Ordering::Acquire) == UNCOMMITTED {
            self.take_unit();
            skipped += 1;
        }
        skipped
    }

    /// Discards the contents of a ring whose head the guest has overwritten, and goes on from `position`.
    pub fn restart_at(&mut self, position: u32, window: u32) {
        for word in self.units.get() {
            word.store(0, Ordering::Relaxed);
        }
        self.tail = position;
        self.due = position;
        self.corrupted += 1;
        self.set_limit(position.wrapping_add(window));
    }
}
