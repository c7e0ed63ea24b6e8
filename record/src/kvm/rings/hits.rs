//! Turns the events in the inline engine's rings into the tracer's hits.

use std::time::Duration;

use guestgraph_graph::{Nanos, Origin};
use guestgraph_guest::tasks::{CpuStacks, ExceptionStacks, Layout, TaskLocation};
use guestgraph_tracer::{
    Callee, EntryHit, Hit, HitKind, HitSink, HitTask, PlainEntry, PlainHit, PlainHits, ProbeCosts, ProbeId, RecipeId,
};
use guestgraph_vmm::VirtAddr;
use guestgraph_vmm::inline::{Batch, Costs, Cursor, Drain, Event, FunctionEntry, PlainEvent};

use crate::kvm::inline::TaskContext;

/// An exit fetches no more than the result and its site.
const MAX_EXIT_WORDS: usize = 2;

/// Time that the host has taken from a vCPU. It is charged once that vCPU's events have got that far.
#[derive(Clone, Copy)]
pub struct Wait {
    /// In nanoseconds from the trace's epoch.
    pub began: u64,
    pub length: Duration,
}

impl Wait {
    /// Returns how much of the wait came before an event at `time`. A vCPU that shares its CPU with the host may get that
    /// CPU back before the host is done.
    fn before(self, time: u64) -> Duration {
        self.length.min(Duration::from_nanos(time - self.began))
    }
}

/// What is known of a vCPU at the place that its ring has been read up to. No two share a line of the CPU's cache.
#[derive(Clone, Copy, Default)]
#[repr(align(128))]
pub struct RingState {
    pub context: TaskContext,
    pub exception_stacks: ExceptionStacks,
    /// Reading a vCPU's exception stacks stops the guest, so one drain does that at most once.
    pub has_stopped: bool,
    pub wait: Option<Wait>,
}

/// What has to be known of a guest in order to make hits of its events.
pub trait ProbedGuest: Sync {
    /// Returns where the kernel keeps its tasks and their stacks.
    fn layout(&self) -> &Layout;

    /// Returns the probe at `site`, and whether that is inside a function.
    fn probe_at(&self, site: VirtAddr) -> Option<(ProbeId, bool)>;

    /// If the address that was `found` in `slot` is that of the return stub, returns the one that it stands for.
    fn swapped_return_address(&self, slot: VirtAddr, found: VirtAddr) -> Option<VirtAddr>;

    /// Returns the address of the guest's own instruction, if `site` is in a detour.
    fn origin(&self, site: VirtAddr) -> Option<VirtAddr>;

    /// Stops a vCPU, and reads where its exception stacks are.
    fn exception_stacks(&self, cpu: u16) -> ExceptionStacks;
}

/// Passes the events of one drain to a [`HitSink`].
pub struct HitDrain<'a, G, S> {
    pub guest: &'a G,
    pub site_words: &'a [Option<usize>],
    /// Those of the vCPUs that this drain is for, the first of which has the number `first_cpu`.
    pub states: &'a mut [RingState],
    pub first_cpu: u16,
    pub costs: Costs,
    pub sink: &'a mut S,
}

impl<G: ProbedGuest, S: HitSink> HitDrain<'_, G, S> {
    #[inline(always)]
    fn state(&mut self, cpu: u16) -> &mut RingState {
        &mut self.states[usize::from(cpu - self.first_cpu)]
    }

    /// Returns the number of the stack that holds `slot`, unless that is the stack of the vCPU's current task.
    #[inline(always)]
    fn other_stack(&mut self, cpu: u16, slot: u64) -> Option<u64> {
        let is_on_task_stack = self.guest.layout().is_on(self.state(cpu).context.task_stack, slot);
        if is_on_task_stack { None } else { Some(self.find_other_stack(cpu, slot)) }
    }

    #[inline(never)]
    fn find_other_stack(&mut self, cpu: u16, slot: u64) -> u64 {
        let (guest, state) = (self.guest, self.state(cpu));
        if state.exception_stacks == ExceptionStacks::default() && !std::mem::replace(&mut state.has_stopped, true) {
            state.exception_stacks = guest.exception_stacks(cpu);
        }
        guest
            .layout()
            .other_stack(&CpuStacks { irq: state.context.irq_stack, exceptions: state.exception_stacks }, slot)
    }

    #[inline(never)]
    fn take_context(&mut self, cpu: u16, words: &[u64]) {
        if let Some(context) = TaskContext::parse(words) {
            self.state(cpu).context = context;
        }
    }

    #[inline(always)]
    fn deliver(&mut self, event: &Event<'_>, task: HitTask, kind: HitKind) {
        self.sink.hit(&Hit {
            cpu: event.cpu,
            time: Nanos(event.time),
            slot: event.slot.0,
            task,
            kind,
            recipe: RecipeId(event.recipe),
            words: event.words,
            emitted: event.emitted,
        });
    }

    #[inline(always)]
    fn deliver_entry(&mut self, event: &Event<'_>, entry: FunctionEntry) {
        let Some((probe, is_inside)) = self.guest.probe_at(entry.site) else { return self.sink.corrupt(event.cpu, 1) };
        let other_stack = self.other_stack(event.cpu, event.slot.0);
        let task = self.known_task(event.cpu, other_stack);
        if is_inside {
            return self.deliver(event, task, HitKind::Event(probe));
        }

        // The stub stands for a different return address in each frame.
        let swapped = self.guest.swapped_return_address(event.slot, entry.return_address);
        let can_be_plain = RecipeId(event.recipe) == RecipeId::PLAIN && swapped.is_none();
        let kind = HitKind::Entry(EntryHit {
            callee: Callee::Probe(probe),
            return_address: swapped.unwrap_or(entry.return_address).0,
            in_interrupt: entry.per_cpu_sample & self.guest.layout().interrupt_mask() != 0,
            plain_key: can_be_plain.then(|| entry.key()),
        });
        self.deliver(event, task, kind);
    }

    #[inline(always)]
    fn known_task(&mut self, cpu: u16, other_stack: Option<u64>) -> HitTask {
        let TaskContext { task, task_stack, identity, .. } = self.state(cpu).context;
        HitTask::Known { location: TaskLocation { task, task_stack, other_stack }, identity }
    }

    /// An exit's trampoline reads the current task only after a rename.
    #[inline(always)]
    fn deliver_exit(&mut self, event: &Event<'_>) {
        let other_stack = self.other_stack(event.cpu, event.slot.0);
        let task = if event.context.is_some() {
            self.known_task(event.cpu, other_stack)
        } else {
            HitTask::ByStack { other_stack }
        };
        match self.words_with_own_site(event) {
            Some(words) => self.deliver(
                &Event { words: &words[..event.words.len()], ..*event },
                task,
                HitKind::Exit(Origin::Probe, None),
            ),
            None => self.deliver(event, task, HitKind::Exit(Origin::Probe, None)),
        }
    }

    /// If the exit has fetched its site, and that is in a detour, returns its words with the guest's own return in its place.
    #[inline(always)]
    fn words_with_own_site(&self, event: &Event<'_>) -> Option<[u64; MAX_EXIT_WORDS]> {
        let index = (*self.site_words.get(usize::from(event.recipe))?)?;
        let origin = self.guest.origin(VirtAddr(*event.words.get(index)?))?;
        let mut words = [0; MAX_EXIT_WORDS];
        words.get_mut(..event.words.len())?.copy_from_slice(event.words);
        words[index] = origin.0;
        Some(words)
    }
}

impl<G: ProbedGuest, S: HitSink> Drain for HitDrain<'_, G, S> {
    #[inline(always)]
    fn event(&mut self, event: &Event<'_>) {
        if let Some(words) = event.context {
            self.take_context(event.cpu, words);
        }
        if let Some(wait) = self.state(event.cpu).wait.take_if(|wait| wait.began < event.time) {
            self.sink.charge(event.cpu, Nanos::from(wait.before(event.time)).0);
        }
        match event.entry {
            Some(entry) => self.deliver_entry(event, entry),
            None => self.deliver_exit(event),
        }
        // Nearly all of a trampoline runs after it has read the time, so the next record carries its cost.
        let fetched_words = (event.words.len() + event.context.map_or(0, <[u64]>::len)) as u64;
        let base_cost = if event.entry.is_some() { self.costs.entry } else { self.costs.exit };
        // On average, one word of the last unit is padding.
        let program_cost = match event.emitted.len() as u64 {
            0 => 0,
            words => self.costs.programs + (words - 1) * self.costs.emitted_word,
        };
        self.sink.charge(event.cpu, base_cost + fetched_words * self.costs.word + program_cost);
    }

    #[inline(always)]
    fn batch(&mut self, batch: &mut Batch<'_>) {
        let RingState { context, wait, .. } = &self.states[usize::from(batch.cpu - self.first_cpu)];
        if wait.is_none() {
            let costs = ProbeCosts { entry: self.costs.entry, exit: self.costs.exit };
            let hits = RingHits { cursor: batch.cursor(), interrupt_mask: self.guest.layout().interrupt_mask() };
            let rest = self.sink.plain_hits(batch.cpu, context.task, context.identity, costs, hits);
            batch.advance_to(rest.cursor);
        }
    }

    fn corrupted(&mut self, cpu: u16, units: u64) {
        self.sink.corrupt(cpu, units);
    }
}

/// The plain events of a batch, which are read where they lie in the ring.
struct RingHits<'a> {
    cursor: Cursor<'a>,
    interrupt_mask: u32,
}

impl<'a> PlainHits for RingHits<'a> {
    type Position = PlainEvent<'a>;

    #[inline(always)]
    fn peek(&self) -> Option<(PlainHit, PlainEvent<'a>)> {
        let event = self.cursor.peek()?;
        let entry = event.entry.map(|entry| PlainEntry {
            key: entry.key(),
            in_interrupt: entry.per_cpu_sample & self.interrupt_mask != 0,
        });
        Some((PlainHit { time: Nanos(event.time), slot: event.slot.0, entry, returns_to: None }, event))
    }

    #[inline(always)]
    fn consume(&mut self, event: &PlainEvent<'a>) {
        self.cursor.consume(event);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn event_is_charged_no_wait_that_came_after_it() {
        let wait = Wait { began: 1000, length: Duration::from_nanos(500) };
        assert_eq!([1200, 1500, 9000].map(|time| wait.before(time).as_nanos()), [200, 500, 500]);
    }
}
