//! Merges the rings of all vCPUs into one sequence of events.

use super::format::{RingLayout, UNIT_SIZE, precedes};
use super::ring::{RecipeShape, Ring};
use super::{Batch, Cursor, Drain, Event, FunctionEntry, Recipe, RecipeId, Setup};
use crate::arch::counter::CounterClock;
use crate::arch::layout::INLINE_RINGS;
use crate::arch::trampoline::{AFTER_PROLOGUE_SLOT_OFFSET, ENTRY_SLOT_OFFSET, EXIT_SLOT_OFFSET};
use crate::memory::Ram;
use crate::{Error, MAX_CPUS, Paused, PhysAddr, Vcpu, VirtAddr};

/// How far the head may be past the limit. An event, an NMI within it and an exception within that each reserve a unit.
const MAX_OVERSHOOT: u32 = 16 * UNIT_SIZE;
/// An event whose time is more than this many nanoseconds in the future is invalid.
const MAX_FUTURE: u64 = 1_000_000_000;
/// How many units a vCPU can have left half written when it stopped: an event's, and that of an NMI within it.
const MAX_UNFINISHED_UNITS: u64 = 2;

/// Reads the rings.
pub struct Reader {
    rings: Vec<Ring>,
    /// The bytes of units that one ring has.
    size: u32,
    /// How many of those the guest may fill before it has to wait.
    window: u32,
    entry_slot_offset: u64,
    /// Indexed by [`RecipeId`].
    recipes: Vec<RecipeShape>,
    context_len: usize,
    clock: CounterClock,
    /// The time of the previous event.
    time: u64,
}

impl Reader {
    pub(super) fn new(ram: &Ram, clock: CounterClock, layout: RingLayout, setup: &Setup) -> Self {
        let window = (setup.ring_bytes.min(layout.size as usize) as u32 & !(UNIT_SIZE - 1)).max(MAX_OVERSHOOT);
        let mut rings = Vec::new();
        for (cpu, &counter_offset) in (0..).zip(&clock.offsets) {
            let start = PhysAddr(INLINE_RINGS.physical + cpu * u64::from(layout.stride));
            rings.push(Ring::new(ram, start, layout.size, window, counter_offset));
        }
        let mut reader = Self {
            rings,
            size: layout.size,
            window,
            entry_slot_offset: if setup.after_prologue { AFTER_PROLOGUE_SLOT_OFFSET } else { ENTRY_SLOT_OFFSET },
            recipes: Vec::new(),
            context_len: setup.per_cpu.context.len(),
            clock,
            time: 0,
        };
        setup.recipes.iter().for_each(|recipe| reader.add_recipe(recipe));
        reader
    }

    /// Adds the recipe that has the next id. [`super::Inline::add_recipe`] must get it too.
    pub fn add_recipe(&mut self, recipe: &Recipe) {
        self.recipes.push(RecipeShape { fetches: recipe.fetches.len(), has_programs: !recipe.programs.is_empty() });
    }

    /// Fails if the vCPUs' counters have not kept step with the host's, so that the times of events have drifted.
    pub fn check_counters(&self, paused: &Paused<'_>) -> Result<(), Error> {
        self.clock.check(paused)
    }

    /// Gives `to` every event that was committed before this call, while the guest runs on. Returns how full the
    /// fullest ring was, from 0 to 1.
    ///
    /// A task can move between vCPUs, so every event that came before those events must be delivered too. Such an event
    /// was committed before they were, so a second look at the heads is sure to find it.
    pub fn drain(&mut self, to: &mut impl Drain) -> f64 {
        let mut fullest = 0;
        for ring in &mut self.rings {
            ring.due = ring.head();
            if ring.due.wrapping_sub(ring.tail) > self.size + MAX_OVERSHOOT {
                ring.restart_at(ring.due, self.window);
            }
            fullest = fullest.max(ring.due.wrapping_sub(ring.tail));
        }
        if fullest > 0 {
            for ring in &mut self.rings {
                ring.end = ring.tail.wrapping_add(ring.head().wrapping_sub(ring.tail).min(self.size));
                ring.find_next_event(self.context_len);
            }
            self.merge(to);
        }
        for (cpu, ring) in (0..).zip(&mut self.rings) {
            let limit = ring.tail.wrapping_add(self.window);
            ring.set_limit(if precedes(limit, ring.limit) { ring.limit } else { limit });
            if ring.corrupted > 0 {
                to.corrupted(cpu, std::mem::take(&mut ring.corrupted));
            }
        }
        f64::from(fullest) / f64::from(self.window)
    }

    fn merge(&mut self, to: &mut impl Drain) {
        let now = self.clock.now();
        while self.rings.iter().any(|ring| ring.next_ticks.is_some() && precedes(ring.tail, ring.due)) {
            let mut earliest_cpu = 0;
            let mut earliest = u64::MAX;
            let mut second_earliest = u64::MAX;
            for (cpu, ring) in self.rings.iter().enumerate() {
                let Some(ticks) = ring.next_ticks else { continue };
                second_earliest = second_earliest.min(ticks.max(earliest));
                if ticks <= earliest {
                    earliest = ticks;
                    earliest_cpu = cpu;
                }
            }
            self.deliver_until(earliest_cpu, second_earliest, now, to);
        }
    }

    /// Delivers the events of `cpu` up to the time at which the host's counter was `until`.
    fn deliver_until(&mut self, cpu: usize, until: u64, now: u64, to: &mut impl Drain) {
        let ring = &mut self.rings[cpu];
        let end_time = if until == u64::MAX { now } else { now.min(self.clock.time(until)) };
        while let Some(ticks) = ring.next_ticks
            && ticks <= until
        {
            let unit = ring.take_unit();
            let time = self.clock.time(ticks);
            let recipe = (unit.return_and_tag >> 32) as usize;
            if let Some(&shape) = self.recipes.get(recipe)
                && let Some((fetched, emitted)) = ring.words_of_event(shape)
                && time <= now + MAX_FUTURE
            {
                self.time = self.time.max(time.min(now));
                let entry = FunctionEntry::decode(unit.sample_and_site, unit.return_and_tag);
                let slot_offset = if entry.is_some() { self.entry_slot_offset } else { EXIT_SLOT_OFFSET };
                to.event(&Event {
                    cpu: cpu as u16,
                    time: self.time,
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
                let cursor = Cursor {
                    units: ring.units(),
                    tail: ring.tail,
                    end: ring.end,
                    entry_slot_offset: self.entry_slot_offset,
                    conversion: self.clock.conversion(ring.counter_offset),
                    time: self.time,
                    end_time,
                };
                let mut batch = Batch { cpu: cpu as u16, cursor };
                to.batch(&mut batch);
                self.time = batch.cursor.time;
                ring.tail = batch.cursor.tail;
            }
            ring.find_next_event(self.context_len);
        }
    }

    /// Drains until `vcpu` can go on. Call this for a trap that [`crate::Trap::is_ring_full`].
    pub fn make_room(&mut self, vcpu: &Vcpu<'_>, to: &mut impl Drain) {
        self.make_room_at(vcpu.index(), vcpu.registers.reserved_ring_position(), to);
    }

    /// Drains until `cpu` may write the unit that it has `reserved`.
    pub fn make_room_at(&mut self, cpu: u16, reserved: u32, to: &mut impl Drain) {
        loop {
            self.drain(to);
            let ring = &mut self.rings[usize::from(cpu)];
            if precedes(reserved, ring.limit) {
                return;
            }
            let unread = reserved.wrapping_sub(ring.tail);
            if unread < self.size {
                // The vCPU is in an NMI, and the trampoline that it interrupted cannot commit until the NMI is over.
                ring.set_limit(ring.tail.wrapping_add((unread + self.window).min(self.size)));
                return;
            }
            let skipped = if unread <= self.size + MAX_OVERSHOOT { ring.skip_uncommitted(reserved) } else { 0 };
            if skipped == 0 {
                ring.restart_at(reserved, self.window);
                return;
            }
            ring.corrupted += skipped;
        }
    }

    /// Drains rings that no vCPU will write to again. A vCPU may have stopped in the middle of a unit, which does not
    /// count as a loss.
    pub fn finish(&mut self, to: &mut impl Drain) {
        let mut skipped_by_cpu = [0; MAX_CPUS as usize];
        for _ in 0..self.size / UNIT_SIZE {
            self.drain(to);
            let mut skipped_any = false;
            for (ring, total) in self.rings.iter_mut().zip(&mut skipped_by_cpu) {
                let skipped = ring.skip_uncommitted(ring.due);
                *total += skipped;
                if *total > MAX_UNFINISHED_UNITS {
                    ring.corrupted += skipped;
                }
                skipped_any |= skipped > 0;
            }
            if !skipped_any {
                return;
            }
        }
    }
}
