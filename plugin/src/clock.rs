//! The time that records carry.

/// The most ticks that the time is worked out for before the system's clock is read again. That is about 25 µs.
const SPAN_TICKS: u64 = 1 << 16;
/// A reading of the system's clock that takes more ticks than this was interrupted.
const MAX_READING_TICKS: u64 = 1 << 10;
/// The counter's rate is measured over at least this many nanoseconds.
const RATE_NANOSECONDS: u64 = 1_000_000;
/// A rate is a fixed-point number with this many bits after the point.
const RATE_SHIFT: u32 = 32;

/// Returns the time of the system's clock, in nanoseconds. It is the same in every process.
#[inline]
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec.cast_unsigned() * 1_000_000_000 + time.tv_nsec.cast_unsigned()
}

#[derive(Clone, Copy, Default)]
struct Reading {
    ticks: u64,
    nanoseconds: u64,
}

/// Follows [`now`] at a third of its cost, by counting the host's cycles between readings of it.
///
/// The counter is used only while it keeps its rate, and only for a short span after each reading. So the time never
/// drifts from the system's, whatever the counter does.
#[derive(Default)]
pub struct Clock {
    anchor: Reading,
    /// The ticks after the anchor for which the counter is used.
    span: u64,
    /// The nanoseconds that a tick takes.
    rate: u64,
    /// Whether the last two measurements of the rate have agreed.
    is_steady: bool,
    rate_start: Reading,
    latest: u64,
}

impl Clock {
    /// Returns the time, which never goes back. The arguments read the cycle counter and the system's clock.
    #[inline(always)]
    pub fn read(&mut self, counter: impl Fn() -> u64, system: impl Fn() -> u64) -> u64 {
        let ticks = counter().wrapping_sub(self.anchor.ticks);
        let time = if ticks < self.span {
            self.anchor.nanoseconds + (ticks.saturating_mul(self.rate) >> RATE_SHIFT)
        } else {
            self.read_system(counter, system)
        };
        self.latest = self.latest.max(time);
        self.latest
    }

    /// Returns the last time that was read.
    pub fn latest(&self) -> u64 {
        self.latest
    }

    #[cold]
    fn read_system(&mut self, counter: impl Fn() -> u64, system: impl Fn() -> u64) -> u64 {
        let (before, nanoseconds, ticks) = (counter(), system(), counter());
        self.span = 0;
        if ticks.wrapping_sub(before) > MAX_READING_TICKS {
            return nanoseconds;
        }
        self.anchor = Reading { ticks, nanoseconds };
        let elapsed = nanoseconds - self.rate_start.nanoseconds;
        if elapsed >= RATE_NANOSECONDS {
            let rate =
                (u128::from(elapsed) << RATE_SHIFT).checked_div(ticks.wrapping_sub(self.rate_start.ticks).into());
            let rate = rate.and_then(|rate| rate.try_into().ok()).unwrap_or(0);
            self.is_steady = self.rate.abs_diff(rate) < rate / 1000;
            (self.rate, self.rate_start) = (rate, self.anchor);
        }
        self.span = if self.is_steady { SPAN_TICKS } else { 0 };
        nanoseconds
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const READS: u64 = 200_000;

    /// Reads a clock every 100 ns or so. `counter` gives the ticks at a time, and `delay` how long the nth reading of the
    /// system's clock takes to return. Returns the largest error, and the number of those readings.
    fn follow(counter: impl Fn(u64) -> u64, delay: impl Fn(u64) -> u64) -> (u64, u64) {
        let (time, readings) = (Cell::new(5_000_000_000), Cell::new(0));
        let system = || time.replace(time.get() + delay(readings.replace(readings.get() + 1)));
        let (mut clock, mut worst) = (Clock::default(), 0);
        for _ in 0..READS {
            time.set(time.get() + 100);
            let (truth, previous) = (time.get(), clock.latest());
            let read = clock.read(|| counter(time.get()), system);
            assert!(read >= previous);
            worst = worst.max(read.abs_diff(truth));
        }
        (worst, readings.get())
    }

    #[test]
    fn a_steady_counter_saves_most_readings() {
        let (error, readings) = follow(|time| time * 13 / 5, |_| 20);
        assert!(error <= 21 && readings < READS / 8, "{error} ns, {readings} readings");
    }

    #[test]
    fn an_interrupted_reading_is_not_counted_from() {
        let (error, _) = follow(|time| time * 3, |nth| if nth % 7 == 0 { 9000 } else { 20 });
        assert!(error <= 21, "{error} ns");
    }

    #[test]
    fn a_counter_that_stands_or_changes_its_rate_is_not_used() {
        assert_eq!(follow(|_| 7, |_| 20), (0, READS));
        assert_eq!(follow(|time| (time - 4_900_000_000).pow(2) >> 26, |_| 20), (0, READS));
    }

    #[test]
    fn a_counter_that_jumps_is_wrong_by_less_than_a_span() {
        for jump in [-1 << 40, -30_000, 30_000, 1 << 40] {
            let counter = |time: u64| (time * 3).wrapping_add_signed(jump * (time / 4_321_000 % 2).cast_signed());
            let (error, _) = follow(counter, |_| 20);
            assert!(error < SPAN_TICKS / 3, "{error} ns after a jump of {jump}");
        }
    }
}
