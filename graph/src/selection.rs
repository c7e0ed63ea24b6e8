//! Chooses which of a trace's calls a view shows.

use crate::pattern::Pattern;
use crate::{Error, Identity, Nanos, Symbol, Trace};

const RELAY_PID: u32 = 1;
/// The name that `rootfs/init/init.c` gives itself.
const RELAY_NAME: &[u8] = b"guestgraph-init";

/// The filters and time options of a view.
///
/// A call is shown if it passes every filter. An empty list passes every call, so the default shows everything that the
/// guest did of its own accord.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Leave out calls inside interrupts.
    pub no_irqs: bool,
    /// Leave out calls inside hard interrupts, but keep the soft ones that follow. They are told apart by the functions that they come
    /// through, so a call stays if the trace has none of those.
    pub no_hard_irqs: bool,
    /// Leave out the kernel's events.
    pub no_events: bool,
    /// Keep calls entered by these pids.
    pub pids: Vec<u32>,
    /// Keep calls entered by tasks that one of these globs names; see [`Comm::is_named_by`](crate::Comm::is_named_by).
    pub comms: Vec<String>,
    /// Keep the calls of the relay, which is the init that guestgraph runs a command under. It passes on the command's input
    /// and output. Naming it in [`Self::pids`] or [`Self::comms`] keeps it too.
    pub with_relay: bool,
    /// Keep calls entered on these vCPUs.
    pub cpus: Vec<u16>,
    /// Keep calls that took at least this long.
    pub min_duration: Nanos,
    /// Keep calls whose depth among the shown ones is less than this.
    pub max_depth: Option<usize>,
    /// Keep these functions and what they call.
    pub roots: Vec<Pattern>,
    /// Keep only these functions.
    pub only: Vec<Pattern>,
    /// Leave out these functions, but keep what they call.
    pub hidden: Vec<Pattern>,
    /// Keep what overlaps this interval of real time.
    pub range: Option<std::ops::Range<Nanos>>,
    /// Keep calls whose result is an error.
    pub errors_only: bool,
    /// With [`Self::errors_only`], count only these errors, such as 2 for `ENOENT`.
    pub error_numbers: Vec<u16>,
    /// Leave out a call that repeats the one before it, callees included, and count it in that call's
    /// [`Close::repeats`](crate::Close::repeats).
    pub fold: bool,
    /// Keep this many of the last calls that pass the other filters, and earlier calls that enclose them or that end
    /// after the first of them begins. Unless there is a [`Self::range`], [`Self::fold`] then leaves out only a call that ends within
    /// 16,384 calls of the entry of the one that it repeats.
    pub last: Option<usize>,
    /// Leave the tracer's own cost in the times.
    pub raw_time: bool,
    /// Subtract from the times what the task spent off its CPU, asleep or preempted.
    pub no_sleep_time: bool,
    /// Subtract from the times what was spent in recorded interrupts, and leave those calls out.
    pub no_irq_time: bool,
}

impl Selection {
    /// Returns the selection that leaves out nothing at all.
    pub(crate) fn everything() -> Self {
        Self { with_relay: true, ..Self::default() }
    }

    /// Iterates over all of the patterns for functions.
    pub(crate) fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.roots.iter().chain(&self.only).chain(&self.hidden)
    }

    /// Fails if one of the patterns matches no function in `trace`. Every view makes this check before it writes.
    pub fn check(&self, trace: &Trace) -> Result<(), Error> {
        self.patterns().try_for_each(|pattern| pattern.check(trace.symbols()))
    }

    /// Returns whether [`Self::only`] and [`Self::hidden`] let a call to `symbol` pass.
    pub(crate) fn keeps_function(&self, symbol: &Symbol) -> bool {
        let is_among = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.names(symbol));
        (self.only.is_empty() || is_among(&self.only)) && !is_among(&self.hidden)
    }

    /// Returns whether [`Self::error_numbers`] lets this error count.
    pub(crate) fn keeps_error(&self, number: u16) -> bool {
        self.error_numbers.is_empty() || self.error_numbers.contains(&number)
    }

    /// Returns whether a call to `symbol` starts a shown subtree.
    pub(crate) fn is_root(&self, symbol: &Symbol) -> bool {
        self.roots.is_empty() || self.roots.iter().any(|pattern| pattern.names(symbol))
    }

    /// Returns whether a task with this pid and name passes the selection.
    pub(crate) fn keeps_task(&self, identity: Option<Identity>) -> bool {
        let Some(Identity { pid, comm }) = identity else { return self.pids.is_empty() && self.comms.is_empty() };
        if self.pids.is_empty() && self.comms.is_empty() {
            return self.with_relay || !(pid == RELAY_PID && comm.as_bytes() == RELAY_NAME);
        }
        (self.pids.is_empty() || self.pids.contains(&pid))
            && (self.comms.is_empty() || self.comms.iter().any(|pattern| comm.is_named_by(pattern)))
    }

    #[inline]
    pub(crate) fn keeps_cpu(&self, cpu: u16) -> bool {
        self.cpus.is_empty() || self.cpus.contains(&cpu)
    }

    #[inline]
    pub(crate) fn keeps_call(&self, irq: bool, cpu: u16, depth: usize) -> bool {
        !(self.no_irqs && irq) && self.keeps_cpu(cpu) && self.max_depth.is_none_or(|limit| depth < limit)
    }

    /// Returns whether the selection keeps only some of a task's calls. Branches outside those are then left out too.
    pub(crate) fn filters_calls(&self) -> bool {
        self.no_irqs
            || self.no_hard_irqs
            || self.errors_only
            || self.min_duration > Nanos(0)
            || self.max_depth.is_some()
            || self.patterns().next().is_some()
    }

    /// Returns whether the selection keeps only some tasks or vCPUs.
    pub(crate) fn filters_tasks_or_cpus(&self) -> bool {
        !(self.pids.is_empty() && self.comms.is_empty() && self.cpus.is_empty())
    }
}
