//! The counter that trampolines take their time from, which is the TSC, and its conversion to the host's time.

use std::hint::black_box;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use kvm_ioctls::VcpuFd;

use super::msr::{MSR_TSC, read_msrs};
use crate::{Error, Paused, Vm};

/// A frequency in kHz is a number of ticks per millisecond.
pub(super) const NANOS_PER_MILLI: u64 = 1_000_000;
/// The conversion gets a new origin once the host's clock has drifted this many nanoseconds from it.
const MAX_DRIFT: u64 = 1000;
/// A vCPU's counter has to keep its distance from the host's for this long, before its times are trusted.
const STEADY_FOR: Duration = Duration::from_millis(1);
/// The fractional bits of [`Conversion::scale`].
const SCALE_BITS: u32 = 32;

pub fn host_tsc() -> u64 {
    // SAFETY: every x86-64 CPU has RDTSC, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

pub(super) fn guest_tsc_khz(vcpu: &VcpuFd) -> Result<u32, Error> {
    vcpu.get_tsc_khz().map_err(Error::system("read the TSC's frequency"))
}

/// A value that was read between two readings of the host's TSC.
struct Sample<T> {
    before: u64,
    /// The ticks from the first reading to the second.
    span: u64,
    value: T,
}

impl<T> Sample<T> {
    /// Calls `read` several times and keeps the quickest, which is the one least likely to have been preempted.
    fn best_of(tries: usize, mut read: impl FnMut() -> T) -> Self {
        let samples = (0..tries).map(|_| {
            let before = host_tsc();
            let value = read();
            Self { before, span: host_tsc().wrapping_sub(before), value }
        });
        samples.min_by_key(|sample| sample.span).expect("there is at least one try")
    }

    fn midpoint(&self) -> u64 {
        self.before + self.span / 2
    }
}

impl Sample<u64> {
    fn of_vcpu(paused: &Paused<'_>, cpu: usize) -> Result<Self, Error> {
        let Sample { before, span, value } =
            paused.with_vcpu(cpu, |fd| Sample::best_of(8, || read_msrs(fd, [MSR_TSC])));
        Ok(Self { before, span, value: value?[0] })
    }

    /// How far the counter that was read is ahead of the host's.
    fn offset(&self) -> u64 {
        self.value.wrapping_sub(self.midpoint())
    }

    /// Whether the two counters are the same distance ahead, as far as the samples can tell.
    fn agrees_with(&self, other: &Self) -> bool {
        self.offset().wrapping_sub(other.offset()).cast_signed().unsigned_abs() <= self.span + other.span
    }
}

/// Measures the frequency of this machine's time-stamp counter, in about 10 ms.
pub fn tsc_khz() -> u64 {
    let first = Sample::best_of(8, Instant::now);
    std::thread::sleep(Duration::from_millis(10));
    let last = Sample::best_of(8, Instant::now);
    let ticks = u128::from(last.before.wrapping_sub(first.before));
    (ticks * u128::from(NANOS_PER_MILLI) / (last.value - first.value).as_nanos()) as u64
}

/// Returns the greatest number that all of `readings` differ by multiples of.
fn common_step(readings: &[u64]) -> u64 {
    let greatest_common_divisor = |mut a: u64, mut b: u64| {
        while b != 0 {
            (a, b) = (b, a % b);
        }
        a
    };
    readings.array_windows().map(|[earlier, later]| later.wrapping_sub(*earlier)).fold(0, greatest_common_divisor)
}

/// Measures the whole nanoseconds in one step of this machine's counter, which runs at `khz`. On recent AMD CPUs that goes up by many
/// ticks at once, every 10 ns. The digits below that are noise, which would take a third of a trace.
pub fn tsc_resolution(khz: u64) -> NonZeroU32 {
    // The number of instructions between two readings must vary, since an emulator's counter may count those.
    let reading = |seed: u64| {
        black_box(format!("{}", seed.pow(5) as f64 / 7.0));
        host_tsc()
    };
    let step = common_step(&Vec::from_iter((0..256).map(reading)));
    let nanos = step.saturating_mul(NANOS_PER_MILLI) / khz.max(1);
    u32::try_from(nanos).ok().and_then(NonZeroU32::new).unwrap_or(NonZeroU32::MIN)
}

/// A linear conversion from one counter's ticks to nanoseconds since the epoch, rounded down to whole units. A unit is no longer than a
/// step of the counter, so readings that differ stay apart.
#[derive(Clone, Copy)]
pub struct Conversion {
    /// Units per tick, in fixed point.
    scale: i64,
    origin_ticks: u64,
    origin_units: u64,
    /// In nanoseconds.
    unit: u64,
}

impl Conversion {
    /// The result wraps if it is before the epoch.
    #[inline(always)]
    pub fn time(&self, ticks: u64) -> u64 {
        let elapsed = ticks.wrapping_sub(self.origin_ticks).cast_signed();
        let units = ((i128::from(elapsed) * i128::from(self.scale)) >> SCALE_BITS) as i64;
        self.origin_units.wrapping_add_signed(units).wrapping_mul(self.unit)
    }
}

/// Relates the counters of the host and of every vCPU to the host's monotonic clock.
pub struct CounterClock {
    epoch: Instant,
    /// The conversion for the host's counter.
    conversion: Conversion,
    /// How far each vCPU's counter is ahead of the host's.
    pub offsets: Vec<u64>,
    /// The readings that those come from.
    samples: Vec<Sample<u64>>,
    /// This is not so for the counters that a test makes up.
    follows_host: bool,
}

impl CounterClock {
    /// Fails with [`Error::NoInline`] if the vCPUs' counters do not keep step with the host's.
    pub fn new(vm: &Vm, paused: &Paused<'_>, epoch: Instant) -> Result<Self, Error> {
        let samples = (0..vm.cpus.into()).map(|cpu| Sample::of_vcpu(paused, cpu)).collect::<Result<Vec<_>, _>>()?;
        // KVM gives all vCPUs the same offset where it can. The order of their events must then not depend on the error of
        // this measurement.
        let offset =
            |sample: &Sample<u64>| if sample.agrees_with(&samples[0]) { samples[0].offset() } else { sample.offset() };
        let offsets = samples.iter().map(offset).collect();
        let khz = paused.with_vcpu(0, guest_tsc_khz)?;
        let detached = Self::detached(khz, tsc_resolution(khz.into()), offsets, epoch);
        let mut clock = Self { samples, follows_host: true, ..detached };
        // This sets the origin.
        clock.now();
        std::thread::sleep(STEADY_FOR);
        clock.check(paused)?;
        Ok(clock)
    }

    /// Checks that each vCPU's counter is as far ahead as it was. Where Linux has found the TSC to be unstable, KVM stops a
    /// vCPU's counter whenever that vCPU is not running.
    pub fn check(&self, paused: &Paused<'_>) -> Result<(), Error> {
        for (cpu, first) in self.samples.iter().enumerate() {
            if !first.agrees_with(&Sample::of_vcpu(paused, cpu)?) {
                let reason =
                    "the guest's TSC does not keep step with this machine's, as when Linux has marked that unstable";
                return Err(Error::NoInline(reason.into()));
            }
        }
        Ok(())
    }

    /// Makes a clock for counters that run at `khz` in steps of `unit` nanoseconds, and had the values `offsets` at the epoch. They have
    /// nothing to do with this machine's.
    pub fn detached(khz: u32, unit: NonZeroU32, offsets: Vec<u64>, epoch: Instant) -> Self {
        let scale = (NANOS_PER_MILLI << SCALE_BITS).cast_signed() / (i64::from(khz.max(1)) * i64::from(unit.get()));
        let conversion = Conversion { scale, origin_ticks: 0, origin_units: 0, unit: unit.get().into() };
        Self { epoch, conversion, offsets, samples: Vec::new(), follows_host: false }
    }

    /// Returns a value that the host's counter had not passed at any event so far.
    pub fn latest_ticks(&self) -> u64 {
        if self.follows_host { host_tsc() } else { u64::MAX }
    }

    /// The nanoseconds that all times are multiples of.
    pub fn unit(&self) -> NonZeroU32 {
        NonZeroU32::new(self.conversion.unit as u32).unwrap_or(NonZeroU32::MIN)
    }

    /// The time at which the host's counter had this value.
    #[inline]
    pub fn time(&self, ticks: u64) -> u64 {
        self.conversion.time(ticks)
    }

    /// The conversion for a counter that is `offset` ahead of the host's.
    #[inline]
    pub fn conversion(&self, offset: u64) -> Conversion {
        Conversion { origin_ticks: self.conversion.origin_ticks.wrapping_add(offset), ..self.conversion }
    }

    /// Returns the time now, and keeps the conversion close to the host's clock, by which everything else is timed.
    pub fn now(&mut self) -> u64 {
        let sample = Sample::best_of(2, || self.epoch.elapsed().as_nanos() as u64);
        let earliest = self.time(sample.before).saturating_sub(MAX_DRIFT);
        let latest = self.time(sample.before + sample.span).saturating_add(MAX_DRIFT);
        if self.follows_host && !(earliest..=latest).contains(&sample.value) {
            self.conversion.origin_ticks = sample.midpoint();
            self.conversion.origin_units = sample.value / self.conversion.unit;
        }
        sample.value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn step_of_a_counter_is_found_only_if_every_reading_keeps_to_it() {
        assert_eq!(common_step(&[7, 59, 59, 137, 1203]), 26);
        assert_eq!(common_step(&[7, 59, 59, 138, 1203]), 1);
    }

    #[test]
    fn readings_one_step_apart_get_different_times() {
        let clock = CounterClock::detached(2_596_123, NonZeroU32::new(10).unwrap(), vec![0], Instant::now());
        let times = Vec::from_iter((0..100_000).map(|step| clock.time(26 * step)));
        assert!(times.iter().all(|time| time % 10 == 0) && times.is_sorted_by(|earlier, later| earlier < later));
    }
}
