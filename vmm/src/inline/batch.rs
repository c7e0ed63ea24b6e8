//! The fast path through a ring, for events that have the default recipe and so fetch nothing.

use std::sync::atomic::Ordering;

use super::FunctionEntry;
use super::format::{MAX_COMMIT_OF_WORDS, UNCOMMITTED, Unit};
use crate::VirtAddr;
use crate::arch::counter::Conversion;
use crate::arch::trampoline::EXIT_SLOT_OFFSET;

/// Consecutive events of one vCPU that come before the next event of any other.
pub struct Batch<'a> {
    /// The vCPU.
    pub cpu: u16,
    pub(super) cursor: Cursor<'a>,
}

/// A position in a [`Batch`]. It is a small copy, so that a loop over events need not keep it in memory.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    /// The units that are left, up to the end of the batch or to where the ring wraps.
    pub(super) units: &'a [Unit],
    pub(super) entry_slot_offset: u64,
    pub(super) conversion: Conversion,
    /// The time of the previous event.
    pub(super) time: u64,
    /// The batch ends before the first event that is not earlier than this.
    pub(super) end_time: u64,
}

/// An [`super::Event`] that has no fetched words and no context.
#[derive(Clone, Copy)]
pub struct PlainEvent<'a> {
    /// Nanoseconds since the epoch.
    pub time: u64,
    /// The address of the frame's return address.
    pub slot: VirtAddr,
    /// The details of an entry, or `None` for an exit.
    pub entry: Option<FunctionEntry>,
    unit: &'a Unit,
    rest: &'a [Unit],
}

impl<'a> Batch<'a> {
    /// Returns a cursor at the first event. Give it to [`Self::advance_to`] after consuming events with it.
    #[inline(always)]
    pub fn cursor(&self) -> Cursor<'a> {
        self.cursor
    }

    /// Records that the events before `cursor` have been consumed.
    #[inline(always)]
    pub fn advance_to(&mut self, cursor: Cursor<'a>) {
        self.cursor.units = cursor.units;
        self.cursor.time = cursor.time;
    }
}

impl<'a> Cursor<'a> {
    /// Returns the next event, if the batch has one and it is plain.
    #[inline(always)]
    pub fn peek(&self) -> Option<PlainEvent<'a>> {
        let (unit, rest) = self.units.split_first()?;
        let commit = unit.commit.load(Ordering::Acquire);
        if commit <= MAX_COMMIT_OF_WORDS {
            return None;
        }
        let ticks = unit.ticks.load(Ordering::Relaxed);
        let sample_and_site = unit.sample_and_site.load(Ordering::Relaxed);
        let return_and_tag = unit.return_and_tag.load(Ordering::Relaxed);
        let time = self.conversion.time(ticks);
        let has_recipe = return_and_tag >> 32 != 0;
        if time >= self.end_time || has_recipe {
            return None;
        }
        let entry = FunctionEntry::decode(sample_and_site, return_and_tag);
        let slot = VirtAddr(commit) + if entry.is_some() { self.entry_slot_offset } else { EXIT_SLOT_OFFSET };
        Some(PlainEvent { time: time.max(self.time), slot, entry, unit, rest })
    }

    /// Moves past `event`, which [`Self::peek`] has just returned.
    #[inline(always)]
    pub fn consume(&mut self, event: &PlainEvent<'a>) {
        event.unit.commit.store(UNCOMMITTED, Ordering::Relaxed);
        if event.entry.is_some() {
            event.unit.sample_and_site.store(0, Ordering::Relaxed);
            event.unit.return_and_tag.store(0, Ordering::Relaxed);
        }
        self.units = event.rest;
        self.time = event.time;
    }
}
