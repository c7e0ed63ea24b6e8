//! Which of a trace's calls a view shows.

use crate::pattern::{Pattern, glob};
use crate::{Error, Identity, Nanos, Symbol, Trace};

/// A call is shown if it passes every field; an empty list passes all. The default shows everything.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Leave out calls inside interrupts.
    pub no_irqs: bool,
    /// Keep calls entered by these pids.
    pub pids: Vec<u32>,
    /// Keep calls entered by tasks whose name matches one of these globs.
    pub comms: Vec<String>,
    /// Keep calls entered on these vCPUs.
    pub cpus: Vec<u16>,
    /// Keep calls that took at least this long.
    pub min_duration: Nanos,
    /// Keep calls whose depth among the shown ones is less than this.
    pub max_depth: Option<usize>,
    /// Keep these functions and what they call.
    pub roots: Vec<Pattern>,
    /// Keep what overlaps this stretch of real time.
    pub range: Option<std::ops::Range<Nanos>>,
    /// Keep calls whose result is an error.
    pub errors_only: bool,
    /// Leave out a call that is the same as the one before, with all that it calls, and count it there.
    pub fold: bool,
    /// Keep so many of the last calls that pass the rest, and those that they are inside or outlive.
    pub last: Option<usize>,
    /// Leave the tracer's own cost in the times.
    pub raw_time: bool,
    /// Take out of them the time in which other tasks had the CPU.
    pub no_sleep_time: bool,
    /// Take out the time in recorded interrupts, and leave those out.
    pub no_irq_time: bool,
}

impl Selection {
    /// Fails if a pattern names no function in `trace`, as any view would before it wrote anything.
    pub fn check(&self, trace: &Trace) -> Result<(), Error> {
        let symbols = || trace.symbols().iter();
        match self.roots.iter().find(|pattern| !symbols().any(|symbol| pattern.names(symbol))) {
            Some(pattern) => {
                let hint = pattern.suggest(symbols().flat_map(Symbol::names));
                Err(Error::NoMatch { pattern: pattern.to_string(), hint })
            }
            None => Ok(()),
        }
    }

    /// Whether a call to it starts a shown subtree.
    pub(crate) fn is_root(&self, symbol: &Symbol) -> bool {
        self.roots.is_empty() || self.roots.iter().any(|pattern| pattern.names(symbol))
    }

    pub(crate) fn admits_task(&self, identity: Option<Identity>) -> bool {
        let named = |Identity { comm, .. }| self.comms.iter().any(|wanted| glob(wanted, &comm.to_text()));
        (self.pids.is_empty() || identity.is_some_and(|identity| self.pids.contains(&identity.pid)))
            && (self.comms.is_empty() || identity.is_some_and(named))
    }

    #[inline]
    pub(crate) fn admits_cpu(&self, cpu: u16) -> bool {
        self.cpus.is_empty() || self.cpus.contains(&cpu)
    }

    /// Whether it picks among a task's calls, so that a branch outside them is not wanted.
    pub(crate) fn goes_by_calls(&self) -> bool {
        self.no_irqs || self.min_duration > Nanos(0) || self.max_depth.is_some() || !self.roots.is_empty()
    }

    #[inline]
    pub(crate) fn admits_call(&self, irq: bool, cpu: u16, depth: usize) -> bool {
        !(self.no_irqs && irq) && self.admits_cpu(cpu) && self.max_depth.is_none_or(|limit| depth < limit)
    }

    /// Whether no call fails a test of its own function, task, vCPU or depth.
    pub(crate) fn admits_all(&self) -> bool {
        !self.goes_by_calls() && self.pids.is_empty() && self.comms.is_empty() && self.cpus.is_empty()
    }
}
