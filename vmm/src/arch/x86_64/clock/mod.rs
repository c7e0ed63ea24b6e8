//! Slows the guest's clock while the guest is paying for probe hits.
//!
//! A timer tick makes hundreds of calls. Where those cost more than the time between ticks, the guest does nothing
//! else, and then reports lockups. So while the trap rate is high, its kvmclock is made to run slower and its timers
//! are pushed back to match. When the rate falls, the clock runs at the real rate again, so that sleeps take their
//! usual time. The guest's time never jumps or goes back.

mod load;
mod pvclock;
mod timer;

use std::time::{Duration, Instant};

use kvm_ioctls::VcpuFd;

use self::load::Load;
use self::pvclock::{MSR_SYSTEM_TIME, TimeInfo, enabled_record};
use self::timer::Timer;
use super::msr::{self, MSR_TSC, MSR_TSC_DEADLINE, read_msrs, write_msr};
use crate::{Error, Paused, PhysAddr, RegisterWrite, Speed, Vcpu, Vm};

/// The clock is slowed until a hit takes no more than this of the guest's time.
const APPARENT_HIT_COST: Duration = Duration::from_nanos(300);
/// A stepped tick is some thousands of steps, where a probed one is some hundreds of hits.
const EXTRA_SHIFT_FOR_STEPS: u8 = 4;
const MAX_SHIFT: u8 = 12;
/// While timers are polled, this is the interval on a vCPU that is hitting probes.
const POLL_AT_HITS: Duration = Duration::from_micros(400);
/// This is the interval on a vCPU that has stopped hitting them.
const POLL_AT_TICKS: Duration = Duration::from_millis(1);

/// The clock's state for one vCPU.
#[derive(Clone, Copy)]
struct VcpuClock {
    /// The vCPU's kvmclock record, once that has been taken over from KVM.
    record: Option<PhysAddr>,
    timer: Timer,
    hit_since_poll: bool,
}

/// How we learn of the deadlines that the guest sets.
#[derive(Clone, Copy, PartialEq)]
enum Deadlines {
    /// We do not, because the clock has never been slowed.
    Ignored,
    /// An MSR filter is on, but has not reported a deadline yet. It may never do so, because some hosts have a fast
    /// path that bypasses the filter.
    Polled,
    /// The MSR filter reports them.
    Reported,
}

/// Governs one machine's clock. It does nothing to a guest that does not use kvmclock.
pub struct SlowClock {
    /// The clock is now slowed by 2 to this power.
    shift: u8,
    /// The shift to use while the trap rate is high.
    shift_for_hits: u8,
    /// The shift to use while a vCPU is stepped.
    shift_for_steps: u8,
    /// What a bare exit costs on this host.
    exit_cost: Duration,
    load: Load,
    /// When `shift` last changed.
    shift_changed: Instant,
    /// The time that had been withheld from the guest by then.
    withheld: Duration,
    deadlines: Deadlines,
    /// The guest's time, once we keep it in place of KVM.
    time_info: Option<TimeInfo>,
    /// Whether the guest was found to have no kvmclock. A guest that is booting may still set it up.
    lacks_kvmclock: bool,
    cpus: Vec<VcpuClock>,
}

impl SlowClock {
    /// Starts at the real rate. The speed of the host decides how far the clock will be slowed.
    pub fn new(vm: &Vm, speed: Speed) -> Self {
        let exit = speed.exit.as_nanos().max(1);
        let shift_for_hits = exit.div_ceil(APPARENT_HIT_COST.as_nanos()).next_power_of_two().ilog2() as u8;
        Self {
            shift: 0,
            shift_for_hits: shift_for_hits.min(MAX_SHIFT),
            shift_for_steps: (shift_for_hits + EXTRA_SHIFT_FOR_STEPS).min(MAX_SHIFT),
            exit_cost: speed.exit,
            load: Load::since(Instant::now()),
            shift_changed: Instant::now(),
            withheld: Duration::ZERO,
            deadlines: Deadlines::Ignored,
            time_info: None,
            lacks_kvmclock: false,
            cpus: vec![VcpuClock { record: None, timer: Timer::new(), hit_since_poll: false }; vm.cpus.into()],
        }
    }

    /// How much less time the guest has seen than has passed.
    pub fn withheld(&self) -> Duration {
        let passed = self.shift_changed.elapsed();
        self.withheld + passed - passed / (1 << self.shift)
    }

    /// A measured cost assumes the fastest exit and entry, and a usual exit takes longer.
    fn at_least_one_exit(&self, cost: Duration) -> Duration {
        cost.max(self.exit_cost)
    }

    /// Counts a single step that `vcpu` made at `now`, and that took `cost`.
    pub fn count_step(&mut self, vcpu: &Vcpu<'_>, now: Instant, cost: Duration) -> Result<(), Error> {
        if self.load.add_step(self.at_least_one_exit(cost)) && self.shift < self.shift_for_steps {
            return self.slow_to(vcpu.vm(), self.shift_for_steps);
        }
        self.count_hit(vcpu, now, cost)
    }

    /// Counts a hit that `vcpu` made at `now`, and that took `cost`.
    pub fn count_hit(&mut self, vcpu: &Vcpu<'_>, now: Instant, cost: Duration) -> Result<(), Error> {
        let cost = self.at_least_one_exit(cost);
        if self.shift == 0 {
            if self.load.becomes_busy(now, cost) {
                self.expect_hits(vcpu.vm())?;
            }
            return Ok(());
        }
        self.load.add(cost);
        let cpu = &mut self.cpus[usize::from(vcpu.index())];
        cpu.hit_since_poll = self.deadlines == Deadlines::Polled;
        if cpu.hit_since_poll && cpu.timer.time_since_check(now) >= POLL_AT_HITS {
            cpu.poll(vcpu.fd, self.shift)?;
        }
        Ok(())
    }

    /// Slows the clock at once, because many hits are about to come, and starts to measure the load again.
    pub fn expect_hits(&mut self, vm: &Vm) -> Result<(), Error> {
        self.slow_to(vm, self.shift_for_hits)
    }

    /// Hides from the paused guest nearly all the time that passes until [`Self::end_hidden_work`].
    pub fn begin_hidden_work(&mut self, vm: &Vm, paused: &Paused<'_>) -> Result<HiddenWork, Error> {
        let previous_shift = self.shift;
        self.set_shift(vm, paused, self.shift_for_hits.max(previous_shift))?;
        Ok(HiddenWork { previous_shift })
    }

    /// Gives the clock the rate that it had before [`Self::begin_hidden_work`].
    pub fn end_hidden_work(&mut self, vm: &Vm, paused: &Paused<'_>, work: HiddenWork) -> Result<(), Error> {
        self.set_shift(vm, paused, work.previous_shift)
    }

    /// Returns to the real rate, and forgets the guest's kvmclock records, whose memory another kernel is about to take.
    pub fn release(&mut self, vm: &Vm, paused: &Paused<'_>) -> Result<(), Error> {
        self.set_shift(vm, paused, 0)?;
        self.time_info = None;
        for cpu in &mut self.cpus {
            cpu.record = None;
        }
        Ok(())
    }

    fn slow_to(&mut self, vm: &Vm, shift: u8) -> Result<(), Error> {
        if self.shift < shift && !self.lacks_kvmclock {
            let paused = vm.pause();
            self.set_shift(vm, &paused, shift)?;
            if self.shift > 0 && self.deadlines == Deadlines::Ignored {
                msr::watch_writes(&vm.fd, &[MSR_TSC_DEADLINE, MSR_SYSTEM_TIME])?;
                self.deadlines = Deadlines::Polled;
            }
            vm.gate.request_tick();
        }
        self.load = Load::since(Instant::now());
        Ok(())
    }

    /// Call this from [`crate::Monitor::register_write`], in place of [`Vcpu::apply_register_write`].
    pub fn register_write(&mut self, vcpu: &mut Vcpu<'_>, write: RegisterWrite) -> Result<(), Error> {
        let RegisterWrite { index, value } = write;
        if index == MSR_SYSTEM_TIME {
            self.lacks_kvmclock = false;
            // A CPU that comes online later must join the others' time, which is behind KVM's.
            if let Some(time_info) = self.time_info
                && let Some(record) = enabled_record(value)
            {
                self.cpus[usize::from(vcpu.index())].record = Some(record);
                time_info.write(&vcpu.vm().ram, record);
                return Ok(());
            }
        }
        if index == MSR_TSC_DEADLINE {
            self.deadlines = Deadlines::Reported;
            // Zero stops the timer.
            if self.shift > 0 && value != 0 {
                let timer = &mut self.cpus[usize::from(vcpu.index())].timer;
                return timer.set_stretched(vcpu.fd, value, 2 * self.exit_cost, self.shift);
            }
        }
        vcpu.apply_register_write(write)
    }

    /// Call this from [`crate::Monitor::tick`]. Returns how soon it needs the next call, if it needs one.
    pub fn tick(&mut self, vm: &Vm) -> Result<Option<Duration>, Error> {
        if self.shift == 0 {
            return Ok(None);
        }
        let now = Instant::now();
        if self.load.window_remaining(now).is_zero() {
            if self.load.is_quiet() {
                self.set_shift(vm, &vm.pause(), 0)?;
                return Ok(None);
            }
            if !self.load.has_steps() && self.shift > self.shift_for_hits {
                self.set_shift(vm, &vm.pause(), self.shift_for_hits)?;
            }
            self.load = Load::since(now);
        }
        if self.deadlines == Deadlines::Reported {
            return Ok(Some(self.load.window_remaining(now)));
        }
        // A vCPU may set its timer and then halt, with no later hit at which we would notice.
        for (index, cpu) in self.cpus.iter_mut().enumerate() {
            if cpu.hit_since_poll && cpu.timer.time_since_check(now) >= 2 * POLL_AT_HITS {
                vm.pause().with_vcpu(index, |fd| cpu.poll(fd, self.shift))?;
            }
        }
        Ok(Some(POLL_AT_TICKS))
    }

    fn set_shift(&mut self, vm: &Vm, paused: &Paused<'_>, shift: u8) -> Result<(), Error> {
        let speedup = self.shift.cast_signed() - shift.cast_signed();
        if speedup == 0 {
            return Ok(());
        }
        // With a stable TSC, all vCPUs must get the very same record.
        let mut common = None;
        for (index, cpu) in self.cpus.iter_mut().enumerate() {
            paused.with_vcpu(index, |fd| {
                let [registered, tsc] = read_msrs(fd, [MSR_SYSTEM_TIME, MSR_TSC])?;
                if let Some(record) = enabled_record(registered) {
                    // KVM must not update the record any more.
                    write_msr(fd, MSR_SYSTEM_TIME, 0)?;
                    cpu.record = Some(record);
                }
                let Some(record) = cpu.record else { return Ok(()) };
                let changed = || Some(TimeInfo::read(&vm.ram, record)?.with_rate_change(tsc, speedup));
                if let Some(time_info) = common.or_else(changed) {
                    time_info.write(&vm.ram, record);
                    self.time_info = Some(time_info);
                    common = time_info.is_stable().then_some(time_info);
                }
                if self.shift > 0 && self.deadlines == Deadlines::Polled {
                    cpu.poll(fd, self.shift)?;
                }
                cpu.timer.rescale(fd, -speedup)
            })?;
        }
        let now = Instant::now();
        self.load = Load::since(now);
        self.lacks_kvmclock = self.cpus.iter().all(|cpu| cpu.record.is_none());
        if self.lacks_kvmclock {
            // A host that cannot watch this could not slow the clock either, so the run goes on without that.
            if let Err(error) = msr::watch_writes(&vm.fd, &[MSR_SYSTEM_TIME]) {
                tracing::debug!("the guest's clock will not be slowed: {error}");
            }
        } else {
            self.withheld = self.withheld();
            self.shift_changed = now;
            self.shift = shift;
        }
        Ok(())
    }
}

impl VcpuClock {
    fn poll(&mut self, fd: &VcpuFd, shift: u8) -> Result<(), Error> {
        self.hit_since_poll = false;
        self.timer.stretch_new_deadline(fd, 2 * POLL_AT_TICKS, shift)
    }
}

/// The result of [`SlowClock::begin_hidden_work`], to be given to [`SlowClock::end_hidden_work`].
#[must_use]
pub struct HiddenWork {
    previous_shift: u8,
}
