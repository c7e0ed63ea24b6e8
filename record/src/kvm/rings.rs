//! Turns the events in the inline engine's rings into the tracer's hits.

use std::time::{Duration, Instant};

use guestgraph_graph::{Nanos, Origin};
use guestgraph_guest::tasks::{CpuStacks, ExceptionStacks, Layout, TaskLocation};
use guestgraph_tracer::{
    Callee, EntryHit, Hit, HitKind, HitSink, HitTask, PlainEntry, PlainHit, PlainHits, ProbeCosts, ProbeId, RecipeId,
};
use guestgraph_vmm::fetch::Base;
use guestgraph_vmm::inline::{Batch, Costs, Cursor, Drain, Event, FunctionEntry, PlainEvent, Reader, Recipe};
use guestgraph_vmm::probe::{Kind, Probes};
use guestgraph_vmm::{MAX_CPUS, VirtAddr, Vm};

use super::inline::TaskContext;

/// An exit fetches no more than the result and its site.
const MAX_EXIT_WORDS: usize = 2;

/// Time that the host has taken from a vCPU. It is charged once that vCPU's events have got that far.
#[derive(Clone, Copy)]
struct Wait {
    /// In nanoseconds from the trace's epoch.
    began: u64,
    length: Duration,
}

impl Wait {
    /// Returns how much of the wait came before an event at `time`. A vCPU that shares its CPU with the host may get that
    /// CPU back before the host is done.
    fn before(self, time: u64) -> Duration {
        self.length.min(Duration::from_nanos(time - self.began))
    }
}

/// What is known of a vCPU at the place that its ring has been read up to.
#[derive(Clone, Copy, Default)]
struct RingState {
    context: TaskContext,
    exception_stacks: ExceptionStacks,
    wait: Option<Wait>,
}

pub struct Rings {
    pub reader: Reader,
    /// Indexed by vCPU.
    states: Vec<RingState>,
    costs: Costs,
    epoch: Instant,
}

impl Rings {
    pub fn new(reader: Reader, cpu_count: u16, costs: Costs, epoch: Instant) -> Self {
        Self { reader, states: vec![RingState::default(); cpu_count.into()], costs, epoch }
    }

    pub fn add_recipe(&mut self, recipe: &Recipe) {
        self.reader.add_recipe(recipe);
    }

    /// Returns the reader, and the drain through which its events reach `sink`.
    #[inline]
    pub fn connect<'a, S: HitSink>(
        &'a mut self,
        vm: &'a Vm,
        probes: &'a Probes,
        layout: &'a Layout,
        recipes: &'a [Recipe],
        sink: &'a mut S,
    ) -> (&'a mut Reader, HitDrain<'a, S>) {
        let states = &mut self.states;
        let has_stopped = [false; MAX_CPUS as usize];
        (&mut self.reader, HitDrain { vm, probes, layout, recipes, states, costs: self.costs, sink, has_stopped })
    }

    /// Notes that the host has kept `cpu` from running from `began` until now.
    pub fn note_wait(&mut self, cpu: u16, began: Instant) {
        let first = Wait { began: Nanos::from(began - self.epoch).0, length: Duration::ZERO };
        self.states[usize::from(cpu)].wait.get_or_insert(first).length += began.elapsed();
    }
}

/// Passes the events of one drain to a [`HitSink`].
pub struct HitDrain<'a, S> {
    vm: &'a Vm,
    probes: &'a Probes,
    layout: &'a Layout,
    recipes: &'a [Recipe],
    states: &'a mut [RingState],
    costs: Costs,
    sink: &'a mut S,
    /// Reading a vCPU's exception stacks stops the guest, so one drain does that at most once for each vCPU.
    has_stopped: [bool; MAX_CPUS as usize],
}

impl<S: HitSink> HitDrain<'_, S> {
    /// Returns the number of the stack that holds `slot`, unless that is the stack of the vCPU's current task.
    #[inline(always)]
    fn other_stack(&mut self, cpu: u16, slot: u64) -> Option<u64> {
        let is_on_task_stack = self.layout.is_on(self.states[usize::from(cpu)].context.task_stack, slot);
        if is_on_task_stack { None } else { Some(self.find_other_stack(cpu, slot)) }
    }

    #[inline(never)]
    fn find_other_stack(&mut self, cpu: u16, slot: u64) -> u64 {
        let state = &mut self.states[usize::from(cpu)];
        if state.exception_stacks == ExceptionStacks::default() && !self.has_stopped[usize::from(cpu)] {
            self.has_stopped[usize::from(cpu)] = true;
            let vcpu = self.vm.vcpu(cpu);
            state.exception_stacks = ExceptionStacks::new(vcpu.while_stopped(|| vcpu.exception_stacks()));
        }
        self.layout.other_stack(&CpuStacks { irq: state.context.irq_stack, exceptions: state.exception_stacks }, slot)
    }

    #[inline(never)]
    fn take_context(&mut self, cpu: u16, words: &[u64]) {
        if let Some(context) = TaskContext::parse(words) {
            self.states[usize::from(cpu)].context = context;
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
        let Some(probe) = self.probes.at(entry.site) else { return self.sink.corrupt(event.cpu, 1) };
        let other_stack = self.other_stack(event.cpu, event.slot.0);
        if matches!(self.probes.kind(probe), Kind::Inside { .. }) {
            return self.deliver(event, self.known_task(event.cpu, other_stack), HitKind::Event(ProbeId(probe)));
        }
        // The stub stands for a different return address in each frame.
        let can_be_plain =
            RecipeId(event.recipe) == RecipeId::PLAIN && !self.probes.is_return_stub(entry.return_address);
        let kind = HitKind::Entry(EntryHit {
            callee: Callee::Probe(ProbeId(probe)),
            return_address: self.probes.real_return_address(event.slot, entry.return_address).0,
            in_interrupt: entry.per_cpu_sample & self.layout.interrupt_mask() != 0,
            plain_key: can_be_plain.then(|| entry.key()),
        });
        self.deliver(event, self.known_task(event.cpu, other_stack), kind);
    }

    #[inline(always)]
    fn known_task(&self, cpu: u16, other_stack: Option<u64>) -> HitTask {
        let TaskContext { task, task_stack, identity, .. } = self.states[usize::from(cpu)].context;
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
        let mut fetches =
            self.recipes.get(usize::from(event.recipe)).filter(|_| !event.words.is_empty())?.fetches.iter();
        let index = fetches.position(|fetch| fetch.base == Base::Site)?;
        let origin = self.probes.origin(VirtAddr(*event.words.get(index)?))?;
        let mut words = [0; MAX_EXIT_WORDS];
        words.get_mut(..event.words.len())?.copy_from_slice(event.words);
        words[index] = origin.address.0;
        Some(words)
    }
}

impl<S: HitSink> Drain for HitDrain<'_, S> {
    #[inline(always)]
    fn event(&mut self, event: &Event<'_>) {
        if let Some(words) = event.context {
            self.take_context(event.cpu, words);
        }
        if let Some(wait) = self.states[usize::from(event.cpu)].wait.take_if(|wait| wait.began < event.time) {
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
        let RingState { context, wait, .. } = &self.states[usize::from(batch.cpu)];
        if wait.is_none() {
            let costs = ProbeCosts { entry: self.costs.entry, exit: self.costs.exit };
            let hits = RingHits { cursor: batch.cursor(), interrupt_mask: self.layout.interrupt_mask() };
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
