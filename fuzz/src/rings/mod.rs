//! Fuzzes the inline engine's rings, from their reader through the tracer to the trace.
//!
//! An input is a list of things that a guest does to its rings. Whatever they are, the trace must be one that reads back.

#[path = "../../../tracer/tests/tracer/script/target.rs"]
mod target;
#[path = "../../../tracer/tests/tracer/script/tracers.rs"]
mod tracers;

use std::num::NonZeroU32;
use std::sync::{Arc, LazyLock, RwLock};
use std::time::{Duration, Instant};

use guestgraph_graph::info::Info;
use guestgraph_graph::{Comm, Header, Identity, MemoryFile, Nanos, Origin, Trace, Writer};
use guestgraph_guest::Kernel;
use guestgraph_guest::tasks::TaskLocation;
use guestgraph_guest::testing::{self, FakeTask, KernelBuilder};
use guestgraph_tracer::{
    Callee, EntryHit, Fetched, HitKind, HitTask, KernelLog, Output, ProbeKind, ProbePlan, RecipeId, RunSettings, Setup,
    TraceSpec, Tracer, ValueCapture,
};
use guestgraph_vmm::fetch::Base;
use guestgraph_vmm::inline::testing::{FakeRings, Shape};
use guestgraph_vmm::inline::{self, Batch, Drain, Event, PerCpu, Recipe};

use self::target::{BufferedHit, ScriptedTarget, SharedMemory};

const CPUS: u16 = 2;
/// A step is an operation, a vCPU, and four words.
const STEP_BYTES: usize = 2 + 4 * size_of::<u64>();
// The operations. Any other number reserves a unit and writes the four words to it.
const DRAIN: u8 = 1;
const SET_HEAD: u8 = 2;
const OVERWRITE: u8 = 3;
const RING_FULL: u8 = 4;
/// A context is a task's address, pid and stack, and the first word of its name.
const CONTEXT_WORDS: usize = 4;

struct Plan {
    builder: KernelBuilder,
    kernel: Kernel,
    spec: TraceSpec,
    probes: ProbePlan,
}

const SETTINGS: RunSettings = RunSettings {
    has_probes: true,
    has_guest_branches: false,
    is_live: false,
    has_init_text: false,
    values: ValueCapture { arguments: true, results: true, exit_sites: false },
    wakeups: false,
    new_tasks: false,
};

static PLAN: LazyLock<Plan> = LazyLock::new(|| {
    let builder = KernelBuilder::linux().function("by_value");
    let kernel = builder.build();
    let spec = TraceSpec { events: vec!["*".into()], ..TraceSpec::default() };
    let probes = ProbePlan::new(&kernel, &spec, SETTINGS, &[], &[]).unwrap();
    Plan { builder, kernel, spec, probes }
});

/// Turns the rings' events into the hits of a scripted target.
struct Hits<'a> {
    tracer: Tracer<'a, ScriptedTarget>,
    contexts: [[u64; CONTEXT_WORDS]; CPUS as usize],
    latest_time: u64,
}

impl Drain for Hits<'_> {
    fn event(&mut self, event: &Event<'_>) {
        let &Event { cpu, time, slot, entry, recipe, words, emitted, context } = event;
        assert!(std::mem::replace(&mut self.latest_time, time) <= time, "events come in the order of their times");
        let target = self.tracer.target_mut();
        assert_eq!(words.len(), target.recipes[usize::from(recipe)].fetches.len());
        let known = &mut self.contexts[usize::from(cpu)];
        *known = context.map_or(*known, |words| words.try_into().unwrap());

        let [task, pid, task_stack, comm] = *known;
        let layout = PLAN.kernel.tasks();
        let other_stack = (!layout.is_on(task_stack, slot.0)).then(|| layout.stack_of(slot.0));
        let task = if entry.is_some() || context.is_some() {
            let identity = Some(Identity { pid: pid as u32, comm: Comm::new([comm.to_le_bytes(); 2].as_flattened()) });
            HitTask::Known { location: TaskLocation { task, task_stack, other_stack }, identity }
        } else {
            HitTask::ByStack { other_stack }
        };
        let kind = match entry {
            None => HitKind::Exit(Origin::Probe, None),
            Some(entry) => {
                let Some(probe) = target.probes.get(&entry.site.0) else { return self.corrupted(cpu, 1) };
                if matches!(probe.kind, ProbeKind::Inside { .. }) {
                    HitKind::Event(probe.id)
                } else {
                    HitKind::Entry(EntryHit {
                        callee: Callee::Probe(probe.id),
                        return_address: entry.return_address.0,
                        in_interrupt: entry.per_cpu_sample != 0,
                        plain_key: (recipe == 0).then(|| entry.key()),
                    })
                }
            }
        };
        let hit = BufferedHit {
            cpu,
            time: Nanos(time),
            slot: slot.0,
            task,
            kind,
            recipe: RecipeId(recipe),
            fetched: Fetched { words: words.into(), emitted: emitted.into() },
        };
        target.buffer.get_mut().push_back(hit);
    }

    /// Only the first vCPU's events take the fast path, so that both paths are tried.
    fn batch(&mut self, batch: &mut Batch<'_>) {
        let mut cursor = batch.cursor();
        while let Some(plain) = cursor.peek().filter(|_| batch.cpu == 0) {
            let (time, slot, entry) = (plain.time, plain.slot, plain.entry);
            self.event(&Event {
                cpu: batch.cpu,
                time,
                slot,
                entry,
                recipe: 0,
                words: &[],
                emitted: &[],
                context: None,
            });
            cursor.consume(&plain);
        }
        batch.advance_to(cursor);
    }

    fn corrupted(&mut self, _: u16, units: u64) {
        self.tracer.target_mut().corrupt_units += units;
    }
}

fn start_tracer(file: MemoryFile) -> Tracer<'static, ScriptedTarget> {
    let Plan { builder, kernel, spec, probes } = &*PLAN;
    let target = ScriptedTarget::new(SharedMemory(Arc::new(RwLock::new(builder.memory(0)))), CPUS);
    let writer = Writer::new(file, &Header { cpus: CPUS, ..Header::default() }).unwrap();
    let setup = Setup { kernel, slide: 0, spec, settings: SETTINGS, requests: &[], plan: probes, prefers_inline: true };
    let mut tracer = Tracer::new(target, setup, Output::new(writer, CPUS), KernelLog::default());
    tracer.start().unwrap();
    tracer
}

/// Returns whether the steps made calls, and nothing else.
pub fn record(bytes: &[u8]) -> bool {
    let file = MemoryFile::default();
    let tracer = start_tracer(file.clone());
    // The reader needs only the number of each list's words.
    let words = |count| vec![Base::Result.into(); count];
    let translate = |recipe: &guestgraph_tracer::Recipe| Recipe {
        fetches: words(recipe.fetches.len()),
        programs: recipe.programs.clone(),
        renews_context: false,
    };
    let setup = inline::Setup {
        per_cpu: PerCpu {
            cpu_number: None,
            sample: 0,
            context_key: 0,
            context: words(CONTEXT_WORDS),
            set_up_late: None,
        },
        recipes: tracer.target().recipes.iter().map(translate).collect(),
        direct_map_variable: None,
        after_prologue: false,
        ring_bytes: 1 << 10,
        epoch: Instant::now() - Duration::from_secs(5),
    };
    // The rings are small, so that they soon wrap. A tick is a nanosecond.
    let shape = Shape { cpus: CPUS, units: 64, khz: 1_000_000, time_unit: NonZeroU32::MIN };
    let (rings, mut reader) = FakeRings::new(shape, &setup);
    let mut hits = Hits { tracer, contexts: Default::default(), latest_time: 0 };

    for step in bytes.chunks_exact(STEP_BYTES) {
        let cpu = u16::from(step[1]) % CPUS;
        let unit: [u64; 4] = std::array::from_fn(|index| u64::from_le_bytes(step[2..].as_chunks().0[index]));
        match step[0] {
            DRAIN => _ = reader.drain(&mut hits),
            SET_HEAD => rings.set_head(cpu, unit[0] as u32),
            OVERWRITE => rings.write(cpu, unit[0] as u32, unit),
            RING_FULL => reader.make_room_at(cpu, unit[0] as u32, &mut hits),
            _ => rings.write(cpu, rings.reserve(cpu), unit),
        }
    }
    reader.finish(&mut hits);

    let (output, _, summary) = hits.tracer.finish();
    let counts = output.counts();
    output.finish(&summary).unwrap();
    let info =
        Info::of(&Trace::from_bytes(file.to_vec()).unwrap(), false).expect("the recorder writes only valid traces");
    assert_eq!((info.counts.calls, info.counts.lost), (counts.calls, counts.lost));
    counts.calls > 0 && summary.spoiled == 0
}

/// Makes one seed for each recipe, in which a task on each vCPU calls a few functions.
pub fn seeds() -> Vec<Vec<u8>> {
    // These are the commit words of fetched words, of a context and of one unit of emitted words, and a site's length.
    const FETCHED: u64 = 1;
    const CONTEXT: u64 = 2;
    const EMITTED: u64 = 3;
    const SITE_LEN: u64 = 5;
    let kernel = &PLAN.kernel;
    let return_address = u64::from(testing::return_address_in(kernel, "by_value") as u32);
    let tracer = start_tracer(MemoryFile::default());

    let seed = |(tag, recipe): (u64, &guestgraph_tracer::Recipe)| {
        let mut bytes = Vec::new();
        for cpu in 0..CPUS as u8 {
            let task = FakeTask::new(cpu.into(), "");
            let mut units = vec![[FETCHED, task.address, task.pid.into(), task.stack], [CONTEXT, 0x6873, 0, 0]];
            for (depth, name) in (1..).zip(["schedule_tail", "by_value", "do_task_dead"]) {
                units.extend(vec![[FETCHED, task.address, 1, 2]; recipe.fetches.len().div_ceil(3)]);
                units.extend((!recipe.programs.is_empty()).then_some([EMITTED, task.address, 1, 2]));
                let site_end = testing::entry_site(kernel, name) + SITE_LEN;
                units.push([task.slot(depth), depth, site_end << 32, tag << 32 | return_address]);
            }
            let site_end = testing::tracepoint_sites(kernel, "sched_switch").1 + SITE_LEN;
            units.push([task.slot(4), 3, site_end << 32, 0]);
            units.push([task.slot(2) + 8, 4, 0, 0]);
            for (operation, unit) in units.into_iter().map(|unit| (0, unit)).chain([(DRAIN, [0; 4])]) {
                bytes.extend([operation, cpu]);
                bytes.extend(unit.map(u64::to_le_bytes).as_flattened());
            }
        }
        bytes
    };
    (0..).zip(&tracer.target().recipes).map(seed).collect()
}
