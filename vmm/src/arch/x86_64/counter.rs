//! The counter that trampolines take their time from, which is the TSC, and its conversion to the host's time.

use std::time::{Duration, Instant};

use kvm_ioctls::VcpuFd;

use super::msr::{MSR_TSC, read_msrs};
use crate::{Error, Paused, Vm};

/// A frequency in kHz is a number of ticks per millisecond.
pub(super) const NANOS_PER_MILLI: u64 = 1_000_000;
/// The conversion gets a new origin once the host's clock has drifted this many nanoseconds from it.
const MAX_DRIFT: u64 = 1000;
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
}

fn measure_offsets(vm: &Vm, paused: &Paused<'_>) -> Result<Vec<u64>, Error> {
    let mut offsets = Vec::<u64>::new();
    let mut first_span = 0;
    for cpu in 0..usize::from(vm.cpus) {
        let sample = paused.with_vcpu(cpu, |fd| Sample::best_of(8, || read_msrs(fd, [MSR_TSC])));
        let (midpoint, span) = (sample.midpoint(), sample.span);
        let [guest_tsc] = sample.value?;
        let mut offset = guest_tsc.wrapping_sub(midpoint);
        match offsets.first() {
            None => first_span = span,
            // KVM gives all vCPUs the same offset where it can. The order of their events must then not depend on the
            // error of this measurement.
            Some(&first) if first.wrapping_sub(offset).cast_signed().unsigned_abs() <= span + first_span => {
                offset = first;
            }
            Some(_) => {}
        }
        offsets.push(offset);
    }
    Ok(offsets)
}

impl CounterClock {
    pub fn new(vm: &Vm, paused: &Paused<'_>, epoch: Instant) -> Result<Self, Error> {
        let khz = paused.with_vcpu(0, guest_tsc_khz)?;
        Ok(Self::with_frequency(khz, measure_offsets(vm, paused)?, epoch))
    }

    /// Makes a clock for counters that run at `khz`, and are these `offsets` ahead of the host's.
    pub fn with_frequency(khz: u32, offsets: Vec<u64>, epoch: Instant) -> Self {
        let scale = (NANOS_PER_MILLI << SCALE_BITS).cast_signed() / i64::from(khz.max(1));
        let conversion = Conversion { scale, origin_ticks: 0, origin_nanos: 0 };
        let mut clock = Self { epoch, conversion, offsets };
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
