//! From sightings of calls and returns, whoever made them, to the graph.

use std::collections::BTreeSet;

use guestgraph_graph::builder::{At, Builder, Entry, Stack};
use guestgraph_graph::{Identity, Nanos, Origin};
use guestgraph_guest::tasks::Whereabouts;
use guestgraph_guest::{FunctionId, Kernel};

use super::Output;
use super::tasks::Tasks;
use crate::probes::{Hook, Rule};

/// What is known of the task that a vCPU is running, and what is not to be recorded there.
#[derive(Clone, Default)]
pub struct Running {
    /// Its latest event, if it has a number.
    pub latest: Option<At>,
    pub identity: Option<Identity>,
    pub paused: bool,
    pub paused_pids: BTreeSet<u32>,
}

impl Running {
    pub fn is_muted(&self) -> bool {
        self.paused || self.identity.is_some_and(|identity| self.paused_pids.contains(&identity.pid))
    }
}

/// A function has been entered.
pub struct Call {
    pub function: FunctionId,
    pub rule: Rule,
    pub return_address: u64,
    /// Whether the kernel's own count says that this is inside an interrupt.
    pub in_interrupt: bool,
    pub origin: Origin,
}

pub struct Calls<'a> {
    kernel: &'a Kernel,
    slide: u64,
    pub builder: Builder,
    pub tasks: Tasks,
    /// By vCPU.
    pub running: Vec<Running>,
}

impl<'a> Calls<'a> {
    pub fn new(kernel: &'a Kernel, slide: u64, cpus: u16, max_depth: Option<usize>) -> Self {
        let running = vec![Running::default(); cpus.into()];
        Self { kernel, slide, builder: Builder::new(max_depth), tasks: Tasks::default(), running }
    }

    /// Notes that `cpu` is at `place`, and at an entry with this `hook` if any. Its task gets a number if `wanted`.
    pub fn place(
        &mut self,
        (time, cpu): (Nanos, u16),
        (place, slot): (&Whereabouts, u64),
        hook: Option<Hook>,
        wanted: bool,
        output: &mut Output<'_>,
    ) -> Option<At> {
        while let Some(dead) = self.tasks.bury(cpu, place, hook == Some(Hook::Birth)) {
            self.builder.end_task(&dead, output);
        }
        let task = if wanted { Some(self.tasks.known_or_new(place)) } else { self.tasks.known(place) };
        let stack = place.other_stack.map_or(Stack::Own, Stack::Other);
        let at = task.map(|task| At { time, cpu, task, stack, slot });
        at.into_iter().for_each(|at| self.tasks.saw(place, at, hook == Some(Hook::Death)));
        self.running[usize::from(cpu)].latest = at;
        at
    }

    /// Returns whether it opened a frame. While recording is paused it still does, unseen, so that the nesting is right
    /// afterwards.
    pub fn enter(&mut self, at: At, call: &Call, output: &mut Output<'_>) -> bool {
        let Call { function, rule: Rule { root, shown, .. }, return_address, in_interrupt, origin } = *call;
        let running = &self.running[usize::from(at.cpu)];
        let irq = in_interrupt
            || self.kernel.is_irq_text(self.kernel.functions()[function].extent().start)
            || self.kernel.is_irq_text(return_address.wrapping_sub(self.slide));
        let (identity, shown) = (running.identity, shown && !running.is_muted());
        self.builder.enter(&Entry { at, site: function.0, return_address, identity, irq, root, shown, origin }, output)
    }

    /// Whether the task that `cpu` is running is inside a recorded call.
    pub fn is_inside(&self, cpu: u16) -> bool {
        self.running[usize::from(cpu)].latest.is_some_and(|at| self.builder.is_inside_root(at.task))
    }

    /// Closes what dead tasks left open.
    pub fn finish(mut self, output: &mut Output<'_>) {
        self.tasks.into_dying().for_each(|dead| self.builder.end_task(&dead, output));
    }
}
