//! Slows the guest's clock while the guest is paying for probe hits.
//!
//! A timer tick makes hundreds of calls. Where those cost more than the time between ticks, the guest does nothing
//! else, and then reports lockups. So while hits come thick, its kvmclock is made to run slower and its timers are
//! pushed back to match. When they thin out the clock runs at the real rate again, so that sleeps take their usual
//! time. The guest's time never jumps or goes back.

use std::time::{Duration, Instant};

use kvm_ioctls::VcpuFd;

use crate::arch::pvclock::{Line, MSR_SYSTEM_TIME};
use crate::arch::{MSR_TSC, MSR_TSC_DEADLINE, read_msrs, write_msr};
use crate::{Error, Paused, PhysAddr, Speed, Vcpu, Vm};

/// The clock is slowed until a hit takes no more than this of the guest's time.
const HIT_AS_SEEN: Duration = Duration::from_nanos(300);
/// The load is judged over spans of this length, which is less than the usual tick.
const WINDOW: Duration = Duration::from_millis(2);
/// How often a vCPU that is hitting probes is checked for a newly set timer. KVM handles that MSR on a fast path that
/// no filter sees, so there is nothing to be told by.
const TIMER_CHECK: Duration = Duration::from_micros(400);

#[derive(Clone, Copy)]
struct Cpu {
    /// Its kvmclock record, once that has been taken over from KVM.
    record: Option<PhysAddr>,
    /// The deadline that was last set from here; any other is the guest's.
    deadline: u64,
    /// When its timer was last checked, and its TSC then.
    checked: (Instant, u64),
    hit_since_check: bool,
}

/// Governs one machine's clock. It does nothing to a guest that does not use kvmclock.
pub struct SlowClock {
    /// The clock is slowed by 2 to this power.
    shift: u8,
    /// So many hits take up half a window.
    busy_hits: u32,
    window: Instant,
    hits: u32,
    slowed_since: Option<Instant>,
    slowed_for: Duration,
    cpus: Vec<Cpu>,
}

impl SlowClock {
    /// For a machine on a host of this speed. The clock starts at the real rate.
    pub fn new(vm: &Vm, speed: Speed) -> Self {
        let exit = speed.exit.as_nanos().max(1);
        let now = Instant::now();
        Self {
            shift: exit.div_ceil(HIT_AS_SEEN.as_nanos()).next_power_of_two().ilog2().min(12) as u8,
            busy_hits: (WINDOW.as_nanos() / 2 / exit).max(4) as u32,
            window: now,
            hits: 0,
            slowed_since: None,
            slowed_for: Duration::ZERO,
            cpus: vec![Cpu { record: None, deadline: 0, checked: (now, 0), hit_since_check: false }; vm.cpus.into()],
        }
    }

    /// How much less time the guest has seen than has passed.
    pub fn withheld(&self) -> Duration {
        let slowed = self.slowed_for + self.slowed_since.map_or(Duration::ZERO, |since| since.elapsed());
        slowed - slowed / (1 << self.shift)
    }

    /// Counts a hit that `vcpu` made at `now`.
    pub fn hit(&mut self, vcpu: &Vcpu<'_>, now: Instant) -> Result<(), Error> {
        if self.slowed_since.is_some() {
            self.hits += 1;
            let cpu = &mut self.cpus[usize::from(vcpu.index())];
            cpu.hit_since_check = true;
            if now - cpu.checked.0 >= TIMER_CHECK {
                cpu.stretch_new_timer(vcpu.fd, self.shift)?;
            }
        } else if self.shift > 0 {
            if now - self.window > WINDOW {
                (self.window, self.hits) = (now, 0);
            }
            self.hits += 1;
            if self.hits >= self.busy_hits {
                self.set_slowed(vcpu.vm(), &vcpu.vm().pause(), true)?;
                vcpu.vm().gate.nudge();
            }
        }
        Ok(())
    }

    /// Call from [`crate::Monitor::tick`]. Says how soon it needs the next call, if it needs one.
    pub fn tick(&mut self, vm: &Vm) -> Result<Option<Duration>, Error> {
        if self.slowed_since.is_none() {
            return Ok(None);
        }
        let now = Instant::now();
        if now - self.window >= WINDOW {
            if self.hits < self.busy_hits / 4 {
                self.set_slowed(vm, &vm.pause(), false)?;
                return Ok(None);
            }
            (self.window, self.hits) = (now, 0);
        }
        // A vCPU may set its timer and then halt, with no hit after that to notice it at.
        for (index, cpu) in self.cpus.iter_mut().enumerate() {
            if cpu.hit_since_check && now - cpu.checked.0 >= 2 * TIMER_CHECK {
                vm.pause().with_vcpu(index, |fd| cpu.stretch_new_timer(fd, self.shift))?;
            }
        }
        Ok(Some(WINDOW / 2))
    }

    fn set_slowed(&mut self, vm: &Vm, paused: &Paused<'_>, slowed: bool) -> Result<(), Error> {
        let steeper = if slowed { -self.shift.cast_signed() } else { self.shift.cast_signed() };
        let mut shared = None;
        for (index, cpu) in self.cpus.iter_mut().enumerate() {
            paused.with_vcpu(index, |fd| {
                let [registered] = read_msrs(fd, [MSR_SYSTEM_TIME])?;
                if registered & 1 != 0 {
                    write_msr(fd, MSR_SYSTEM_TIME, 0)?;
                    cpu.record = Some(PhysAddr(registered & !1));
                }
                let Some(record) = cpu.record else { return Ok(()) };
                if !slowed {
                    cpu.stretch_new_timer(fd, self.shift)?;
                }
                let [tsc, deadline] = read_msrs(fd, [MSR_TSC, MSR_TSC_DEADLINE])?;
                if let Some(line) = shared.or_else(|| Line::read(&vm.ram, record).map(|line| line.bent(tsc, steeper))) {
                    line.write(&vm.ram, record);
                    shared = line.is_shared().then_some(line);
                }
                cpu.checked = (Instant::now(), tsc);
                let left = deadline.saturating_sub(tsc);
                cpu.set_timer(
                    fd,
                    tsc,
                    if slowed { left.saturating_mul(1 << self.shift) } else { left.div_ceil(1 << self.shift) },
                )
            })?;
        }
        let now = Instant::now();
        (self.window, self.hits) = (now, 0);
        if self.cpus.iter().all(|cpu| cpu.record.is_none()) {
            self.shift = 0;
        } else if let Some(since) = std::mem::replace(&mut self.slowed_since, slowed.then_some(now)) {
            self.slowed_for += now - since;
        }
        Ok(())
    }
}

impl Cpu {
    /// The guest sets its timer in TSC ticks, which are not slowed.
    fn stretch_new_timer(&mut self, fd: &VcpuFd, shift: u8) -> Result<(), Error> {
        let [tsc, deadline] = read_msrs(fd, [MSR_TSC, MSR_TSC_DEADLINE])?;
        let (last, last_tsc) = std::mem::replace(&mut self.checked, (Instant::now(), tsc));
        self.hit_since_check = false;
        if self.record.is_none() || deadline == self.deadline || deadline <= tsc {
            return Ok(());
        }
        // It was set some time since the last check. Taking that to be long ago makes it a little late, which is
        // harmless; an early timer finds nothing due, and the guest sets it again and again.
        let share = WINDOW.as_nanos() * 1024 / (self.checked.0 - last).as_nanos().max(WINDOW.as_nanos());
        let waited = (u128::from(tsc.saturating_sub(last_tsc)) * share / 1024) as u64;
        self.set_timer(fd, tsc, (deadline - tsc).saturating_add(waited).saturating_mul(1 << shift))
    }

    fn set_timer(&mut self, fd: &VcpuFd, tsc: u64, left: u64) -> Result<(), Error> {
        // KVM multiplies by a million on the way to nanoseconds. This much is over an hour.
        const LONGEST: u64 = u64::MAX / 1_000_000;
        if left > 0 {
            self.deadline = tsc.saturating_add(left.min(LONGEST));
            write_msr(fd, MSR_TSC_DEADLINE, self.deadline)?;
        }
        Ok(())
    }
}
