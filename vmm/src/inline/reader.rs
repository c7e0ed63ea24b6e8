//! Reads the rings of all vCPUs, and gives the guest room in them again.

use std::num::NonZeroU32;

use super::delivery::Delivery;
use super::format::{RingLayout, UNIT_SIZE, precedes};
use super::ring::{RecipeShape, Ring};
use super::{Drain, Recipe, Setup, Threads, parallel};
use crate::arch::counter::CounterClock;
use crate::arch::layout::INLINE_RINGS;
use crate::arch::trampoline::{AFTER_PROLOGUE_SLOT_OFFSET, ENTRY_SLOT_OFFSET};
use crate::memory::Ram;
use crate::{Error, MAX_CPUS, Paused, PhysAddr, Vcpu};

/// How far the head may be past the limit. An event, an NMI within it and an exception within that each reserve a unit.
const MAX_OVERSHOOT: u32 = 16 * UNIT_SIZE;

/// How many units a vCPU can have left half written when it stopped: an event's, and that of an NMI within it.
const MAX_UNFINISHED_UNITS: u64 = 2;

/// Reads the rings.
pub struct Reader {
    rings: Vec<Ring>,
    /// The bytes of units that one ring has.
    size: u32,
    /// How many of those the guest may fill before it has to wait.
    window: u32,
    delivery: Delivery,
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
        let delivery = Delivery {
            entry_slot_offset: if setup.after_prologue { AFTER_PROLOGUE_SLOT_OFFSET } else { ENTRY_SLOT_OFFSET },
            recipes: Vec::new(),
            context_len: setup.per_cpu.context.len(),
            clock,
            now: 0,
        };
        let mut reader = Self { rings, size: layout.size, window, delivery, time: 0 };
        setup.recipes.iter().for_each(|recipe| reader.add_recipe(recipe));
        reader
    }

    /// Adds the recipe that has the next id. [`super::Inline::add_recipe`] must get it too.
    pub fn add_recipe(&mut self, recipe: &Recipe) {
        self.delivery
            .recipes
            .push(RecipeShape { fetches: recipe.fetches.len(), has_programs: !recipe.programs.is_empty() });
    }

    /// Fails if the vCPUs' counters have not kept step with the host's, so that the times of events have drifted.
    pub fn check_counters(&self, paused: &Paused<'_>) -> Result<(), Error> {
        self.delivery.clock.check(paused)
    }

    /// Returns the nanoseconds that the times of events are multiples of.
    pub fn time_unit(&self) -> NonZeroU32 {
        self.delivery.clock.unit()
    }

    /// Gives `to` every event that was committed before this call, while the guest runs on. Returns how full the
    /// fullest ring was, from 0 to 1.
    pub fn drain(&mut self, to: &mut impl Drain) -> f64 {
        let fullness = self.begin_drain();
        self.finish_drain(to);
        fullness
    }

    /// Notes which events are due, as the first half of [`Self::drain`].
    pub fn begin_drain(&mut self) -> f64 {
        let mut fullest = 0;
        for ring in &mut self.rings {
            ring.due = ring.head();
            if ring.due.wrapping_sub(ring.tail) > self.size + MAX_OVERSHOOT {
                ring.restart_at(ring.due, self.window);
            }
            fullest = fullest.max(ring.due.wrapping_sub(ring.tail));
        }
        f64::from(fullest) / f64::from(self.window)
    }

    /// Iterates over the rings, and gives the number of units that are due in each.
    pub fn due_units(&self) -> impl Iterator<Item = u32> {
        self.rings
            .iter()
            .map(|ring| if precedes(ring.tail, ring.due) { ring.due.wrapping_sub(ring.tail) / UNIT_SIZE } else { 0 })
    }

    /// A task can move between vCPUs, so every event that came before those that are due must be delivered too. Such an event
    /// was committed before they were, so a second look at the heads is sure to find it.
    fn look_again(&mut self) {
        for ring in &mut self.rings {
            ring.end = ring.tail.wrapping_add(ring.head().wrapping_sub(ring.tail).min(self.size));
        }
        self.delivery.now = self.delivery.clock.now();
    }

    /// Between the halves of a drain, gives each vCPU's events to its own one of `drains` on its own thread. Whatever that cannot be
    /// done for is left for the second half. `running` has the key of each vCPU's last context.
    pub fn drain_in_parallel<D: Drain + Send>(&mut self, running: &[u64], drains: &mut [D], threads: &impl Threads) {
        // No ring is read past this time, so none is ahead of what another has been seen to hold.
        let until = self.delivery.clock.latest_ticks();
        self.look_again();
        parallel::deliver(&self.delivery, &mut self.rings, (running, drains), threads, &mut self.time, until);
    }

    /// Delivers the events that are still due in the order of their times, as the second half of [`Self::drain`].
    pub fn finish_drain(&mut self, to: &mut impl Drain) {
        if self.due_units().any(|units| units > 0) {
            self.look_again();
            #[cfg(feature = "testing")]
            super::testing::capture(&mut self.rings[0]);
            self.rings.iter_mut().for_each(|ring| ring.find_next_event(self.delivery.context_len));
            self.merge(to);
        }

        for (cpu, ring) in (0..).zip(&mut self.rings) {
            let limit = ring.tail.wrapping_add(self.window);
            ring.set_limit(if precedes(limit, ring.limit) { ring.limit } else { limit });
            if ring.corrupted > 0 {
                to.corrupted(cpu, std::mem::take(&mut ring.corrupted));
            }
        }
    }

    fn merge(&mut self, to: &mut impl Drain) {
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
            self.delivery.deliver_until(
                earliest_cpu as u16,
                &mut self.rings[earliest_cpu],
                &mut self.time,
                second_earliest,
                to,
            );
        }
    }

    /// Says whether `vcpu` can go on, after a trap that [`crate::Trap::is_ring_full`].
    pub fn has_room_for(&self, vcpu: &Vcpu<'_>) -> bool {
        precedes(vcpu.registers.reserved_ring_position(), self.rings[usize::from(vcpu.index())].limit)
    }

    /// Drains until it can.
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
