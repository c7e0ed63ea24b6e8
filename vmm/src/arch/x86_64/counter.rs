//! The counter that trampolines take their time from, which is the TSC, and its conversion to the host's time.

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

/// A linear conversion from one counter's ticks to nanoseconds since the epoch.
#[derive(Clone, Copy)]
pub struct Conversion {
    /// Nanoseconds per tick, in fixed point.
    scale: i64,
    origin_ticks: u64,
    origin_nanos: u64,
}

impl Conversion {
    /// The result wraps if it is before the epoch.
    #[inline(always)]
    pub fn time(&self, ticks: u64) -> u64 {
        let elapsed = ticks.wrapping_sub(self.origin_ticks).cast_signed();
        self.origin_nanos.wrapping_add_signed(((i128::from(elapsed) * i128::from(self.scale)) >> SCALE_BITS) as i64)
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
        let clock = Self { samples, ..Self::with_frequency(paused.with_vcpu(0, guest_tsc_khz)?, offsets, epoch) };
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

    /// Makes a clock for counters that run at `khz`, and are these `offsets` ahead of the host's.
    pub fn with_frequency(khz: u32, offsets: Vec<u64>, epoch: Instant) -> Self {
        let scale = (NANOS_PER_MILLI << SCALE_BITS).cast_signed() / i64::from(khz.max(1));
        let conversion = Conversion { scale, origin_ticks: 0, origin_nanos: 0 };
        let mut clock = Self { epoch, conversion, offsets, samples: Vec::new() };
        // This sets the origin.
        clock.now();
        clock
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
        if !(earliest..=latest).contains(&sample.value) {
            self.conversion.origin_ticks = sample.midpoint();
            self.conversion.origin_nanos = sample.value;
        }
        sample.value
    }
}
