//! Turns the events in the inline engine's rings into the tracer's hits.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use guestgraph_graph::{Nanos, Origin};
use guestgraph_guest::tasks::{CpuStacks, ExceptionStacks, Layout, TaskLocation};
use guestgraph_tracer::{
    Callee, EntryHit, Hit, HitKind, HitSink, HitTask, PlainEntry, PlainHit, PlainHits, ProbeCosts, ProbeId, RecipeId,
    RecorderSink,
};
use guestgraph_vmm::fetch::Base;
use guestgraph_vmm::inline::{Batch, Costs, Cursor, Drain, Event, FunctionEntry, PlainEvent, Reader, Recipe, Threads};
use guestgraph_vmm::{Error, Paused, Vcpu, VirtAddr};
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::inline::TaskContext;

/// Waking the threads takes about as long as draining this many units does, so they are used only once two rings have as many.
const MIN_UNITS_FOR_THREADS: u32 = 2048;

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

/// What is known of a vCPU at the place that its ring has been read up to. No two share a line of the CPU's cache.
#[derive(Clone, Copy, Default)]
#[repr(align(128))]
struct RingState {
    context: TaskContext,
    exception_stacks: ExceptionStacks,
    /// Reading a vCPU's exception stacks stops the guest, so one drain does that at most once.
    has_stopped: bool,
    wait: Option<Wait>,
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

/// One thread for each vCPU.
struct DrainThreads(ThreadPool);

impl Threads for DrainThreads {
    fn run(&self, job: &(dyn Fn(usize) + Sync)) {
        self.0.broadcast(|thread| job(thread.index()));
    }
}

/// The rings of one guest.
pub struct Rings {
    reader: Reader,
    /// Indexed by vCPU.
    states: Vec<RingState>,
    /// For each recipe, which of its words is the site.
    site_words: Vec<Option<usize>>,
    costs: Costs,
    epoch: Instant,
    /// A guest with one vCPU has none.
    threads: Option<DrainThreads>,
    /// How many units must be due in two rings for the threads to be used.
    pub min_units_for_threads: u32,
    /// How many drains have used them.
    pub parallel_drains: u64,
}

impl Rings {
    /// Takes a reader that has been given these `recipes`.
    pub fn new(reader: Reader, recipes: &[Recipe], costs: Costs, epoch: Instant) -> Result<Self, Error> {
        let cpu_count = reader.due_units().count();
        let pool = || ThreadPoolBuilder::new().num_threads(cpu_count).thread_name(|cpu| format!("drain{cpu}")).build();
        let failure = |cause| Error::System {
            what: "start the threads that drain the rings",
            cause: std::io::Error::other(cause),
        };
        Ok(Self {
            reader,
            states: vec![RingState::default(); cpu_count],
            site_words: recipes.iter().map(site_word).collect(),
            costs,
            epoch,
            threads: (cpu_count > 1).then(pool).transpose().map_err(failure)?.map(DrainThreads),
            min_units_for_threads: MIN_UNITS_FOR_THREADS,
            parallel_drains: 0,
        })
    }

    pub(super) fn add_recipe(&mut self, recipe: &Recipe) {
        self.reader.add_recipe(recipe);
        self.site_words.push(site_word(recipe));
    }

    pub(super) fn check_counters(&self, paused: &Paused<'_>) -> Result<(), Error> {
        self.reader.check_counters(paused)
    }

    /// Returns the nanoseconds that the times of hits are multiples of.
    pub fn time_unit(&self) -> NonZeroU32 {
        self.reader.time_unit()
    }

    /// Runs `read` with the reader, and a drain that leads from all rings to `sink`.
    #[inline]
    fn read<G: ProbedGuest, S: HitSink>(
        &mut self,
        guest: &G,
        sink: &mut S,
        read: impl FnOnce(&mut Reader, &mut HitDrain<'_, G, S>),
    ) {
        let Self { reader, states, site_words, costs, .. } = self;
        read(reader, &mut HitDrain { guest, site_words, states, first_cpu: 0, costs: *costs, sink });
    }

    /// Gives `sink` every hit so far. Returns how full the fullest ring was, from 0 to 1.
    #[inline]
    pub fn drain(&mut self, guest: &impl ProbedGuest, sink: &mut impl HitSink) -> f64 {
        self.states.iter_mut().for_each(|state| state.has_stopped = false);
        let fullness = self.reader.begin_drain();
        if self.reader.due_units().filter(|&units| units >= self.min_units_for_threads).count() > 1 {
            self.drain_in_parallel(guest, sink);
        }
        self.read(guest, sink, |reader, drain| reader.finish_drain(drain));
        fullness
    }

    #[inline(never)]
    fn drain_in_parallel(&mut self, guest: &impl ProbedGuest, sink: &mut impl HitSink) {
        let Self { reader, states, site_words, costs, threads: Some(threads), parallel_drains, .. } = self else {
            return;
        };
        let running = Vec::from_iter((0..states.len() as u16).map(|cpu| sink.running_task(cpu)));
        // A ring shows a switch only by a new context. So the tracer must not have seen another task there, as it can at a trap.
        if states
            .iter()
            .zip(&running)
            .zip(reader.due_units())
            .any(|((state, &task), units)| units > 0 && state.context.task != task)
        {
            return;
        }

        let mut deliver = |sinks: &mut [RecorderSink<'_, '_>]| {
            *parallel_drains += 1;
            let lanes = (0..).zip(states.chunks_mut(1)).zip(&mut *sinks);
            let drains = lanes.map(|((first_cpu, states), sink)| HitDrain {
                guest,
                site_words,
                states,
                first_cpu,
                costs: *costs,
                sink,
            });
            reader.drain_in_parallel(&running, &mut Vec::from_iter(drains), threads);
            RecorderSink::compress_if_due(sinks, |job| threads.run(job));
        };
        // One of the threads leads the others, so that none has to be woken between the steps.
        sink.fork(|sinks| {
            threads.0.install(|| deliver(sinks));
        });
    }

    /// Drains until `vcpu`, which has found its ring full, can go on.
    pub(super) fn make_room(&mut self, vcpu: &Vcpu<'_>, guest: &impl ProbedGuest, sink: &mut impl HitSink) {
        // Another thread may have drained the rings while this one waited for the tracer.
        if !self.reader.has_room_for(vcpu) {
            self.drain(guest, sink);
        }
        if !self.reader.has_room_for(vcpu) {
            self.read(guest, sink, |reader, drain| reader.make_room(vcpu, drain));
        }
    }

    /// Takes what is left in the rings of a machine that has stopped.
    pub(super) fn finish(&mut self, guest: &impl ProbedGuest, sink: &mut impl HitSink) {
        self.read(guest, sink, |reader, drain| reader.finish(drain));
        tracing::debug!("{} drains have had a thread for each vCPU", self.parallel_drains);
    }

    /// Notes that the host has kept `cpu` from running from `began` until now.
    pub(super) fn note_wait(&mut self, cpu: u16, began: Instant) {
        let first = Wait { began: Nanos::from(began - self.epoch).0, length: Duration::ZERO };
        self.states[usize::from(cpu)].wait.get_or_insert(first).length += began.elapsed();
    }
}

fn site_word(recipe: &Recipe) -> Option<usize> {
    recipe.fetches.iter().position(|fetch| fetch.base == Base::Site)
}

/// Passes the events of one drain to a [`HitSink`].
struct HitDrain<'a, G, S> {
    guest: &'a G,
    site_words: &'a [Option<usize>],
    /// Those of the vCPUs that this drain is for, the first of which has the number `first_cpu`.
    states: &'a mut [RingState],
    first_cpu: u16,
    costs: Costs,
    sink: &'a mut S,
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
