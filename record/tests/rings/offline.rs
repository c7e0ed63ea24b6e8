//! The inline engine's way from its rings to a trace, with no machine. The benchmark of draining uses this too.

#[path = "../../../tracer/tests/tracer/script/target.rs"]
mod target;
#[path = "../../../tracer/tests/tracer/script/tracers.rs"]
mod tracers;

use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use guestgraph_graph::{Summary, Writer};
use guestgraph_guest::Kernel;
use guestgraph_guest::tasks::{ExceptionStacks, Layout};
use guestgraph_guest::testing::KernelBuilder;
use guestgraph_record::rings::{ProbedGuest, Rings, TaskContext, translate_recipe};
use guestgraph_tracer::{KernelLog, Output, ProbeId, ProbePlan, RunSettings, Setup, TraceSpec, Tracer, ValueCapture};
use guestgraph_vmm::VirtAddr;
use guestgraph_vmm::inline::testing::{FakeRings, Shape, UnitWords};
use guestgraph_vmm::inline::{self, Costs};
use rustc_hash::FxHashMap;

use self::target::{ScriptedTarget, SharedMemory};

const SETTINGS: RunSettings = RunSettings {
    has_probes: true,
    has_guest_branches: false,
    is_live: false,
    has_init_text: false,
    values: ValueCapture { arguments: false, results: false, exit_sites: false },
    wakeups: false,
    new_tasks: false,
};

/// The counters start this long ago, so that no event is in the future.
const AGE: Duration = Duration::from_secs(1000);

/// What it takes to record every call of a kernel that runs at its link addresses.
pub struct Plan {
    pub kernel: Kernel,
    spec: TraceSpec,
    probes: ProbePlan,
}

impl Plan {
    pub fn new(kernel: Kernel) -> Self {
        let spec = TraceSpec::default();
        Self { probes: ProbePlan::new(&kernel, &spec, SETTINGS, &[], &[]).unwrap(), kernel, spec }
    }
}

struct Guest<'a> {
    layout: &'a Layout,
    probes: FxHashMap<u64, ProbeId>,
}

impl ProbedGuest for Guest<'_> {
    fn layout(&self) -> &Layout {
        self.layout
    }

    fn probe_at(&self, site: VirtAddr) -> Option<(ProbeId, bool)> {
        Some((*self.probes.get(&site.0)?, false))
    }

    fn swapped_return_address(&self, _: VirtAddr, _: VirtAddr) -> Option<VirtAddr> {
        None
    }

    fn origin(&self, _: VirtAddr) -> Option<VirtAddr> {
        None
    }

    fn exception_stacks(&self, _: u16) -> ExceptionStacks {
        ExceptionStacks::default()
    }
}

pub struct Recorder<'a> {
    tracer: Tracer<'a, ScriptedTarget>,
    guest: Guest<'a>,
    pub rings: Rings,
    guest_side: FakeRings,
}

impl<'a> Recorder<'a> {
    pub fn new(Plan { kernel, spec, probes }: &'a Plan, shape: Shape, costs: Costs, mut writer: Writer) -> Self {
        writer.set_time_unit(shape.time_unit);
        let target =
            ScriptedTarget::new(SharedMemory(Arc::new(RwLock::new(KernelBuilder::linux().memory(0)))), shape.cpus);
        let setup =
            Setup { kernel, slide: 0, spec, settings: SETTINGS, requests: &[], plan: probes, prefers_inline: false };
        let mut tracer = Tracer::new(target, setup, Output::new(writer, shape.cpus), KernelLog::default());
        tracer.start().unwrap();

        let setup = inline::Setup {
            per_cpu: TaskContext::reads(kernel.tasks().offsets().unwrap()),
            recipes: tracer.target().recipes.iter().cloned().map(translate_recipe).collect(),
            direct_map_variable: None,
            after_prologue: false,
            ring_bytes: usize::MAX,
            epoch: Instant::now() - AGE,
        };
        let (guest_side, reader) = FakeRings::new(shape, &setup);
        let probes = tracer.target().probes.iter().map(|(&address, probe)| (address, probe.id)).collect();
        let rings = Rings::new(reader, &setup.recipes, costs, setup.epoch).unwrap();
        Self { tracer, guest: Guest { layout: kernel.tasks(), probes }, rings, guest_side }
    }

    /// Appends a unit to a ring, as a trampoline does.
    pub fn push(&self, cpu: u16, unit: UnitWords) {
        self.guest_side.write(cpu, self.guest_side.reserve(cpu), unit);
    }

    pub fn drain(&mut self) {
        self.tracer.drain_with(|_, sink| self.rings.drain(&self.guest, sink));
    }

    /// Ends the trace, and returns the number of its calls.
    pub fn finish(mut self) -> u64 {
        self.drain();
        let (output, _, summary) = self.tracer.finish();
        let calls = output.counts().calls;
        // The trace ends with its last record, and not at a time that depends on this machine.
        output.finish(&Summary { end_ns: 0, ..summary }).unwrap();
        calls
    }
}
