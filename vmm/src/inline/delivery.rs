//! Delivers the events of one ring.

use super::format::UNIT_SIZE;
use super::ring::{RecipeShape, Ring};
use super::{Batch, Cursor, Drain, Event, FunctionEntry, RecipeId};
use crate::VirtAddr;
use crate::arch::counter::CounterClock;
use crate::arch::trampoline::EXIT_SLOT_OFFSET;

/// An event whose time is more than this many nanoseconds in the future is invalid.
const MAX_FUTURE: u64 = 1_000_000_000;

/// What it takes to make sense of any ring.
pub struct Delivery {
    pub entry_slot_offset: u64,
    /// Indexed by [`RecipeId`].
    pub recipes: Vec<RecipeShape>,
    pub context_len: usize,
    pub clock: CounterClock,
    /// The time at which the current drain began.
    pub now: u64,
}

impl Delivery {
    /// Delivers the events in the ring of `cpu` up to its end, or up to the time at which the host's counter was `until`. `time` is
    /// that of the previous event.
    pub fn deliver_until(&self, cpu: u16, ring: &mut Ring, time: &mut u64, until: u64, to: &mut impl Drain) {
        let end_time = if until == u64::MAX { self.now } else { self.now.min(self.clock.time(until)) };

        while let Some(ticks) = ring.next_ticks
            && ticks <= until
        {
            let unit = ring.take_unit();
            let unit_time = self.clock.time(ticks);
            let recipe = (unit.return_and_tag >> 32) as usize;
            if let Some(&shape) = self.recipes.get(recipe)
                && let Some((fetched, emitted)) = ring.words_of_event(shape)
                && unit_time <= self.now + MAX_FUTURE
            {
                *time = unit_time.min(self.now).max(*time);
                let entry = FunctionEntry::decode(unit.sample_and_site, unit.return_and_tag);
                let slot_offset = if entry.is_some() { self.entry_slot_offset } else { EXIT_SLOT_OFFSET };
                to.event(&Event {
                    cpu,
                    time: *time,
                    slot: VirtAddr(unit.commit) + slot_offset,
                    entry,
                    recipe: recipe as RecipeId,
                    words: &ring.pending_words[fetched.clone()],
                    emitted: &ring.pending_words[emitted],
                    context: std::mem::take(&mut ring.context_is_new).then_some(&ring.context[..]),
                });
                ring.pending_words.truncate(fetched.start);
            } else {
                ring.corrupted += 1;
            }

            if ring.pending_words.is_empty() && !ring.context_is_new {
                let units = ring.consecutive_units();
                let cursor = Cursor {
                    units,
                    entry_slot_offset: self.entry_slot_offset,
                    conversion: self.clock.conversion(ring.counter_offset),
                    time: *time,
                    end_time,
                };
                let mut batch = Batch { cpu, cursor };
                to.batch(&mut batch);
                *time = batch.cursor.time;
                ring.tail = ring.tail.wrapping_add((units.len() - batch.cursor.units.len()) as u32 * UNIT_SIZE);
            }
            ring.find_next_event(self.context_len);
        }
    }
}
