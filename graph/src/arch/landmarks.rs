//! The functions of Linux that views know by name: the ways into interrupts, into the scheduler and into a halt.

use crate::pattern::{glob, source_name};

/// These run only in hard interrupts, as far as they run in interrupts at all.
const HARD_ENTRIES: [&str; 22] = [
    "irq_enter*",
    "irq_exit*",
    "__irq_exit_rcu",
    "irqentry_enter",
    // x86
    "asm_sysvec_*",
    "sysvec_*",
    "__sysvec_*",
    "*common_interrupt",
    "*spurious_interrupt",
    "smp_*_interrupt",
    "*exc_nmi",
    "*do_nmi",
    // arm64
    "el1_interrupt",
    "el0_interrupt",
    "do_interrupt_handler",
    "gic_handle_irq",
    // PowerPC, and x86 before Linux 5.8
    "*do_IRQ",
    "__do_irq",
    "timer_interrupt",
    "____timer_interrupt",
    "*doorbell_exception",
    "*performance_monitor_exception*",
];

/// These call the handlers of soft interrupts.
const SOFT_ENTRIES: [&str; 2] = ["__do_softirq", "handle_softirqs"];

/// These only lead from an entry to the handler for one device or one timer.
const DISPATCHERS: [&str; 8] = [
    "*handle_*irq*",
    "*handle_domain_*",
    "vp_*interrupt",
    "vm_interrupt",
    "vring_interrupt",
    "hrtimer_interrupt",
    "*hrtimer_run_*",
    "arch_timer_handler_*",
];

/// The idle task waits for an interrupt in these. Since Linux 6.3 only the first few can be traced.
const HALTS: [&str; 11] = [
    "cpu_startup_entry",
    "do_idle",
    "cpuidle_idle_call",
    "default_idle*",
    "arch_cpu_idle",
    "*_safe_halt",
    "*cpu_do_idle",
    "cpu_idle_poll",
    "cpuidle_enter_state",
    "*mwait_idle*",
    "*_lpar_idle",
];

/// A task gives up its CPU through these, which say nothing about why.
const SCHEDULER: [&str; 14] = [
    "schedule",
    "__schedule",
    "schedule_timeout*",
    "schedule_hrtimeout*",
    "schedule_preempt_disabled",
    "schedule_rtlock",
    "rt_mutex_schedule",
    "io_schedule*",
    "*preempt_schedule*",
    "*cond_resched*",
    "bit_wait*",
    "*wait_on_bit*",
    "*wait_for_common*",
    "wait_for_completion*",
];

/// These only pass a wake-up on.
const WAKEUPS: [&str; 8] =
    ["*wake_up*", "*wake*_function", "ttwu_*", "complete", "complete_all", "pollwake", "kick_pool", "*raw_spin_*"];

fn is_among(patterns: &[&str], name: &str) -> bool {
    patterns.iter().any(|pattern| glob(pattern, source_name(name)))
}

/// The two kinds of interrupt. An NMI counts as a hard one.
#[derive(Clone, Copy, PartialEq)]
pub enum Interrupt {
    Hard,
    Soft,
}

impl Interrupt {
    /// Returns the kind that the function `name` and its callees are in, given that they are in any, if the name shows it.
    pub fn entered_by(name: &str) -> Option<Self> {
        (is_among(&SOFT_ENTRIES, name).then_some(Self::Soft)).or(is_among(&HARD_ENTRIES, name).then_some(Self::Hard))
    }
}

/// Returns the function that an interrupt has come for, given the names of its open calls, innermost first.
pub fn interrupt_handler(stack: &[String]) -> Option<&String> {
    let entry = stack.iter().position(|name| Interrupt::entered_by(name).is_some()).unwrap_or(stack.len());
    stack[..entry].iter().rfind(|name| !is_among(&DISPATCHERS, name))
}

pub fn is_scheduler(name: &str) -> bool {
    is_among(&SCHEDULER, name)
}

pub fn is_wakeup(name: &str) -> bool {
    is_among(&WAKEUPS, name)
}

/// Returns whether the self time of the function `name` is time in which its CPU has nothing to do.
pub fn is_halt(name: &str) -> bool {
    is_among(&HALTS, name)
}
