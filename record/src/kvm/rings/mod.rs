//! Drains the inline engine's rings, on one thread or on one for each vCPU.

mod hits;

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use guestgraph_graph::Nanos;
use guestgraph_tracer::{HitSink, RecorderSink};
use guestgraph_vmm::fetch::Base;
use guestgraph_vmm::inline::{Costs, Reader, Recipe, Threads};
use guestgraph_vmm::{Error, Paused, Vcpu};
use rayon_core::{ThreadPool, ThreadPoolBuilder};

pub use self::hits::ProbedGuest;
use self::hits::{HitDrain, RingState, Wait};

/// Waking the threads takes about as long as draining this many units does, so they are used only once two rings have as many.
const MIN_UNITS_FOR_THREADS: u32 = 2048;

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
