//! Cost correction: turns real times into the times that views show, and says where a call's time went.

use crate::trace::index::{Spent, Times};
use crate::{Nanos, Selection};

/// What is subtracted from real time.
#[derive(Clone, Copy)]
pub struct Correction {
    tracer_cost: bool,
    sleep: bool,
    interrupts: bool,
}

impl Correction {
    pub fn of(selection: &Selection) -> Self {
        Self { tracer_cost: !selection.raw_time, sleep: selection.no_sleep_time, interrupts: selection.no_irq_time }
    }

    /// Returns the most that is subtracted for the cost of one record.
    pub fn max_cost(&self) -> u64 {
        if self.tracer_cost { u64::MAX } else { 0 }
    }

    /// Returns how much of `spent` is subtracted for the tracer's cost and for sleep.
    fn part_of(&self, spent: &Spent) -> u64 {
        spent.cost * u64::from(self.tracer_cost) + spent.off_cpu * u64::from(self.sleep)
    }
}

/// One task's corrected time line. All figures are in nanoseconds.
#[derive(Default)]
pub struct TaskClock {
    /// The real time of the task's latest record.
    real: u64,
    /// How much has been subtracted since the task's outermost call began.
    subtracted: u64,
    is_off_cpu: bool,
    /// The running totals of time spent off the CPU and in interrupts, not counting what was subtracted.
    asleep: u64,
    interrupted: u64,
}

/// What is needed to divide one open call's time.
#[derive(Clone, Copy, Default)]
pub struct CallTimer {
    in_callees: u64,
    asleep_in_callees: u64,
    asleep_at_entry: u64,
    interrupted_at_entry: u64,
}

impl CallTimer {
    pub fn add_callees(&mut self, duration: u64) {
        self.in_callees = self.in_callees.saturating_add(duration);
    }
}

/// Where a finished call's time went.
#[derive(Clone, Copy)]
pub struct CallTimes {
    pub duration: Nanos,
    pub self_time: Nanos,
    pub asleep: Nanos,
    pub self_asleep: Nanos,
    pub interrupted: Nanos,
}

impl TaskClock {
    /// Makes the clock of a task that is outside all calls at the real `time`.
    pub fn at(time: Nanos) -> Self {
        Self { real: time.0, ..Self::default() }
    }

    /// Makes the clock of a task whose innermost call has just begun at these real and corrected times, and returns that call's timer.
    pub fn at_entry(real: Nanos, corrected: Nanos) -> Option<(Self, CallTimer)> {
        Some((
            Self { real: real.0, subtracted: real.0.checked_sub(corrected.0)?, ..Self::default() },
            CallTimer::default(),
        ))
    }

    /// Returns the corrected time of the task's latest record.
    pub fn corrected_time(&self) -> Nanos {
        Nanos(self.real - self.subtracted)
    }

    /// Moves to these real and corrected times, which the task has reached on its CPU and with no interrupt.
    pub fn jump_to(&mut self, real: u64, corrected: u64) {
        (self.real, self.subtracted) = (real, real - corrected);
    }

    /// Lets the `times` that a checkpoint has for the innermost call go by, as the records behind them would have. They must not
    /// contradict each other.
    pub fn skip(&mut self, timer: &mut CallTimer, times: &Times, is_in_interrupt: bool, correction: &Correction) {
        let total = times.total();
        self.real += total.elapsed;
        self.subtracted += correction.part_of(&total);
        self.asleep += total.off_cpu * u64::from(!correction.sleep);
        timer.in_callees = times.callees.elapsed - correction.part_of(&times.callees);
        timer.asleep_in_callees = times.callees.off_cpu * u64::from(!correction.sleep);

        let Spent { elapsed, cost, off_cpu } = if is_in_interrupt { Spent::default() } else { times.interrupts };
        let on_cpu = elapsed - off_cpu - cost * u64::from(correction.tracer_cost);
        if correction.interrupts {
            self.subtracted += on_cpu;
            timer.in_callees -= on_cpu;
        } else {
            self.interrupted += on_cpu;
        }
    }

    /// Returns the real time of the task's latest record.
    #[inline(always)]
    pub fn real_time(&self) -> Nanos {
        Nanos(self.real)
    }

    pub fn is_off_cpu(&self) -> bool {
        self.is_off_cpu
    }

    /// Says whether the time until the task's next record is spent off its CPU.
    pub fn set_off_cpu(&mut self, is_off_cpu: bool) {
        self.is_off_cpu = is_off_cpu;
    }

    /// Advances to a record at the real `time`, before which the tracer took `cost`. Returns the corrected time, which
    /// equals the real time unless the task `is_in_call`.
    #[inline(always)]
    pub fn advance(&mut self, time: Nanos, cost: Nanos, is_in_call: bool, correction: &Correction) -> Nanos {
        let elapsed = time.0.saturating_sub(self.real);
        self.real += elapsed;
        if self.is_off_cpu {
            self.is_off_cpu = false;
            if correction.sleep {
                self.subtracted += elapsed;
            } else {
                self.asleep += elapsed;
            }
        } else if correction.tracer_cost {
            self.subtracted += cost.0.min(elapsed);
        }
        if !is_in_call {
            self.subtracted = 0;
        }
        Nanos(self.real - self.subtracted)
    }

    /// Returns the timer for a call that begins now.
    #[inline(always)]
    pub fn start_call(&self) -> CallTimer {
        CallTimer { asleep_at_entry: self.asleep, interrupted_at_entry: self.interrupted, ..CallTimer::default() }
    }

    /// Divides the time of a call that ends now, after `duration`.
    #[inline(always)]
    pub fn end_call(&self, timer: &CallTimer, duration: Nanos) -> CallTimes {
        CallTimes {
            duration,
            self_time: Nanos(duration.0.saturating_sub(timer.in_callees)),
            asleep: Nanos(self.asleep - timer.asleep_at_entry),
            self_asleep: Nanos((self.asleep - timer.asleep_at_entry).saturating_sub(timer.asleep_in_callees)),
            interrupted: Nanos(self.interrupted - timer.interrupted_at_entry),
        }
    }

    /// Charges a finished call to its parent. `is_interrupt` says that the call is in an interrupt and its parent is not.
    #[inline(always)]
    pub fn charge_parent(
        &mut self,
        parent: &mut CallTimer,
        callee: &CallTimes,
        is_interrupt: bool,
        correction: &Correction,
    ) {
        let mut charged = callee.duration.0;
        if is_interrupt {
            let on_cpu = callee.duration.since(callee.asleep).0;
            if correction.interrupts {
                self.subtracted += on_cpu;
                charged -= on_cpu;
            } else {
                self.interrupted += on_cpu;
            }
        }
        parent.add_callees(charged);
        parent.asleep_in_callees = parent.asleep_in_callees.saturating_add(callee.asleep.0);
    }
}
