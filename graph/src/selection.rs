//! Which of a trace's calls a view shows.

use crate::pattern::{Pattern, glob};
use crate::{Call, Error, Identity, Nanos, Symbol, Symbols, Trace};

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
}

impl Selection {
    /// Fails if a pattern names no function in `trace`, as any view would before it wrote anything.
    pub fn check(&self, trace: &Trace) -> Result<(), Error> {
        self.root_symbols(trace.symbols()).map(drop)
    }

    /// For each symbol, whether a call to it starts a shown subtree.
    pub(crate) fn root_symbols(&self, symbols: &Symbols) -> Result<Vec<bool>, Error> {
        fn names(symbol: &Symbol) -> impl Iterator<Item = &str> {
            std::iter::once(&symbol.name).chain(&symbol.aliases).map(String::as_str)
        }
        let mut roots = vec![self.roots.is_empty(); symbols.iter().len()];
        for pattern in &self.roots {
            let mut matched = false;
            for (symbol, root) in symbols.iter().zip(&mut roots) {
                if names(symbol).any(|name| pattern.matches(name, symbol.module.as_deref())) {
                    (*root, matched) = (true, true);
                }
            }
            if !matched {
                let hint = pattern.suggest(symbols.iter().flat_map(names));
                return Err(Error::NoMatch { pattern: pattern.to_string(), hint });
            }
        }
        Ok(roots)
    }

    pub(crate) fn admits_task(&self, identity: Option<Identity>) -> bool {
        let named = |Identity { comm, .. }| self.comms.iter().any(|wanted| glob(wanted, &comm.to_text()));
        (self.pids.is_empty() || identity.is_some_and(|identity| self.pids.contains(&identity.pid)))
            && (self.comms.is_empty() || identity.is_some_and(named))
    }

    pub(crate) fn admits_cpu(&self, cpu: u16) -> bool {
        self.cpus.is_empty() || self.cpus.contains(&cpu)
    }

    /// Whether it picks among a task's calls, so that a branch outside them is not wanted.
    pub(crate) fn goes_by_calls(&self) -> bool {
        self.no_irqs || self.min_duration > Nanos(0) || self.max_depth.is_some() || !self.roots.is_empty()
    }

    pub(crate) fn admits_call(&self, call: &Call) -> bool {
        !(self.no_irqs && call.irq)
            && self.admits_cpu(call.cpu)
            && self.max_depth.is_none_or(|limit| call.depth < limit)
    }
}
