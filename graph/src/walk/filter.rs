//! Selection: decides which calls, events and branches a walk shows.

use super::lookahead::Lookahead;
use super::nesting::Task;
use crate::arch::landmarks::Interrupt;
use crate::branch::Seen;
use crate::trace::CallSite;
use crate::{Ending, Identity, Nanos, Selection, SymbolId, Symbols};

#[derive(Clone, Copy, PartialEq)]
pub enum Visibility {
    /// The call is not shown, and neither is anything inside it.
    Pruned,
    /// The call is not shown, but its callees can be.
    Hidden,
    /// The call will be shown if it turns out to last long enough, or to reach the wanted part of the trace.
    Deferred,
    Shown,
}

/// The filter's decision about one open call.
#[derive(Clone, Copy)]
pub struct Verdict {
    pub visibility: Visibility,
    /// Whether the call is one of the selection's roots, or inside one.
    in_root: bool,
    /// Whether the call is known to be in a hard interrupt. This is worked out only if those are left out.
    is_in_hard_irq: bool,
}

impl Verdict {
    pub const SHOWN: Self = Self { visibility: Visibility::Shown, in_root: true, is_in_hard_irq: false };

    #[inline(always)]
    pub fn is_shown(self) -> bool {
        self.visibility == Visibility::Shown
    }

    /// Returns whether the call adds one to the depth of its callees.
    #[inline(always)]
    pub fn takes_a_level(self) -> bool {
        matches!(self.visibility, Visibility::Deferred | Visibility::Shown)
    }
}

/// What the filter needs to know about a call that is being entered.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub index: u64,
    pub site: CallSite,
    pub irq: bool,
    pub cpu: u16,
    pub depth: usize,
}

/// What the selection makes of one function.
#[derive(Clone, Copy)]
struct Role {
    is_root: bool,
    is_shown: bool,
    interrupt: Option<Interrupt>,
}

pub struct Filter {
    selection: Selection,
    lookahead: Lookahead,
    /// Indexed by symbol.
    roles: Vec<Role>,
    /// Whether a call's function, task, vCPU and depth are all that matter, so that no call is deferred or pruned.
    decides_at_entry: bool,
    shows_every_call: bool,
}

impl Filter {
    pub fn new(selection: &Selection, lookahead: Lookahead) -> Self {
        let selection = Selection { no_irqs: selection.no_irqs || selection.no_irq_time, ..selection.clone() };
        let decides_at_entry = lookahead.is_empty() && selection.min_duration == Nanos(0) && selection.range.is_none();
        let shows_every_call = decides_at_entry && !selection.filters_calls() && !selection.filters_tasks_or_cpus();
        Self { selection, lookahead, roles: Vec::new(), decides_at_entry, shows_every_call }
    }

    /// Takes account of the symbols that have been added since the last call.
    pub fn update_symbols(&mut self, symbols: &Symbols) {
        let selection = &self.selection;
        self.roles.extend(symbols.iter().skip(self.roles.len()).map(|symbol| Role {
            is_root: selection.is_root(symbol),
            is_shown: selection.keeps_function(symbol),
            interrupt: selection.no_hard_irqs.then(|| Interrupt::entered_by(&symbol.name)).flatten(),
        }));
    }

    #[inline(always)]
    fn role(&self, function: SymbolId) -> Role {
        self.roles[function.0 as usize]
    }

    pub fn shows_events(&self) -> bool {
        !self.selection.no_events
    }

    /// The return address counts as well as the function, since many entries to interrupts cannot be traced.
    #[inline(never)]
    fn is_in_hard_irq(&self, site: CallSite, parent: Option<Verdict>) -> bool {
        match self.role(site.function).interrupt.or_else(|| self.role(site.caller.symbol?).interrupt) {
            Some(interrupt) => interrupt == Interrupt::Hard,
            None => parent.is_some_and(|parent| parent.is_in_hard_irq),
        }
    }

    /// Returns whether [`Self::judge_call`] would show every call of a selected task, and so can be skipped.
    #[inline(always)]
    pub fn shows_every_call(&self) -> bool {
        self.shows_every_call
    }

    /// Returns whether any call can be [`Visibility::Deferred`].
    #[inline(always)]
    pub fn can_defer(&self) -> bool {
        !self.decides_at_entry
    }

    /// Returns whether a deferred call that is open in the wanted part of the trace is sure to be shown. That is so in
    /// every pass but those that find out which calls are.
    pub fn deferred_calls_are_certain(&self) -> bool {
        self.can_defer()
            && (self.lookahead.knows_shown_calls()
                || (self.selection.min_duration == Nanos(0) && self.lookahead.first_shown == 0))
    }

    pub fn keeps_task(&self, identity: Option<Identity>) -> bool {
        self.selection.keeps_task(identity)
    }

    /// Decides whether to show a call that `task` is entering.
    #[inline(always)]
    pub fn judge_call(&self, call: Candidate, task: &Task) -> Verdict {
        let parent = task.frames.last().map(|frame| frame.verdict);
        let role = self.role(call.site.function);
        let in_root = role.is_root || parent.is_some_and(|parent| parent.in_root);
        let is_in_hard_irq = self.selection.no_hard_irqs && call.irq && self.is_in_hard_irq(call.site, parent);
        let is_wanted = in_root && role.is_shown && !is_in_hard_irq && task.is_selected;
        let visibility = if parent.is_some_and(|parent| parent.visibility == Visibility::Pruned) {
            Visibility::Pruned
        } else if !(is_wanted && self.selection.keeps_call(call.irq, call.cpu, call.depth)) {
            Visibility::Hidden
        } else if self.decides_at_entry {
            Visibility::Shown
        } else {
            self.judge_by_time_and_lookahead(call.index, task.clock.real_time())
        };
        Verdict { visibility, in_root, is_in_hard_irq }
    }

    #[inline(never)]
    fn judge_by_time_and_lookahead(&self, index: u64, now: Nanos) -> Visibility {
        let range = self.selection.range.as_ref();
        if self.lookahead.is_folded(index) || range.is_some_and(|range| now >= range.end) {
            Visibility::Pruned
        } else if self.lookahead.is_hidden(index) {
            Visibility::Hidden
        } else if self.selection.min_duration > Nanos(0)
            || index < self.lookahead.first_shown
            || range.is_some_and(|range| now < range.start)
        {
            Visibility::Deferred
        } else {
            Visibility::Shown
        }
    }

    /// Returns whether to show the deferred call `index`, which is ending. `calls_entered` counts the calls so far in
    /// all tasks.
    #[inline]
    pub fn shows_deferred(
        &self,
        index: u64,
        duration: Nanos,
        real_end: Nanos,
        ending: Ending,
        calls_entered: u64,
    ) -> bool {
        let reaches_range = self.selection.range.as_ref().is_none_or(|range| real_end >= range.start);
        // An earlier call belongs with the last few if it ends among them. One that never ends is in a blocked task.
        let first_shown = self.lookahead.first_shown;
        let reaches_last_calls = index >= first_shown || (calls_entered > first_shown && ending != Ending::Open);
        duration >= self.selection.min_duration && reaches_range && reaches_last_calls
    }

    /// Returns whether the walk is in the wanted part of the trace, at the real `time` and after `calls_entered` calls.
    #[inline]
    pub fn keeps_time(&self, time: Nanos, calls_entered: u64) -> bool {
        calls_entered >= self.lookahead.first_shown
            && self.selection.range.as_ref().is_none_or(|range| range.contains(&time))
    }

    /// Returns whether to show an event or a patch. Neither has a duration or a depth, so the limits on those do not apply.
    ///
    /// One that `concerns_other_tasks`, as a context switch does, is shown even if it happens in the hidden relay.
    pub fn keeps_event(&self, task: &Task, cpu: u16, concerns_other_tasks: bool) -> bool {
        let is_in_kept_call = match task.frames.last() {
            Some(top) => {
                top.verdict.in_root
                    && top.verdict.visibility != Visibility::Pruned
                    && !(self.selection.no_irqs && top.call.irq)
                    && !top.verdict.is_in_hard_irq
            }
            None => self.selection.roots.is_empty(),
        };
        let names_no_task = self.selection.pids.is_empty() && self.selection.comms.is_empty();
        let is_in_kept_task = task.is_selected || (concerns_other_tasks && names_no_task);
        is_in_kept_call && is_in_kept_task && self.selection.keeps_cpu(cpu) && !self.selection.errors_only
    }

    pub fn keeps_branch(&self, seen: &Seen, task: &Task, cpu: u16) -> bool {
        let is_wanted = match seen {
            Seen::Gap(_) => true,
            Seen::Branch { .. } if self.selection.filters_calls() => {
                task.frames.last().is_some_and(|top| top.verdict.is_shown())
            }
            Seen::Branch { .. } => task.is_selected,
        };
        is_wanted && self.selection.keeps_cpu(cpu)
    }

    /// Returns [`Close::starts_error`](super::Close::starts_error) for the call `index`.
    #[inline(always)]
    pub fn starts_error(&self, index: u64) -> bool {
        !self.decides_at_entry && self.lookahead.starts_error(index)
    }

    /// Returns [`Close::repeats`](super::Close::repeats) for the call `index`.
    #[inline(always)]
    pub fn repeats(&self, index: u64) -> u64 {
        if self.decides_at_entry { 0 } else { self.lookahead.repeats(index) }
    }
}
