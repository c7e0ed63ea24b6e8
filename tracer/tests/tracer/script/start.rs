//! Describes a run, and starts it.

use std::sync::{Arc, RwLock};

use guestgraph_graph::{Header, MemoryFile, Writer};
use guestgraph_guest::testing::KernelBuilder;
use guestgraph_tracer::{
    Error, Filter, KernelLog, KernelMemory, Output, ProbePlan, RunSettings, Setup, TraceSpec, Tracer, ValueCapture,
};

use guestgraph_values::Request;

use super::Guest;
use super::target::{ScriptedTarget, SharedMemory};

/// Every script runs at this KASLR slide, so that a link address never passes for a running one.
pub const SLIDE: u64 = 0x1a0_0000;
const CPU_COUNT: u16 = 2;

/// How calls are seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// Entries and exits are traps.
    Traps,
    /// Entries are traps, and return addresses are swapped, because the kernel has no exit sites.
    SwappedReturns,
    /// Entries and exits are inline probes.
    Inline,
}

pub const ENGINES: [Engine; 3] = [Engine::Traps, Engine::SwappedReturns, Engine::Inline];

/// Splits a list of patterns at its spaces.
pub fn patterns(list: &str) -> Vec<String> {
    list.split_whitespace().map(String::from).collect()
}

pub fn filter(roots: &str, only: &str, hidden: &str) -> Filter {
    let mut filter = Filter::default();
    filter.roots = patterns(roots);
    filter.only = patterns(only);
    filter.hidden = patterns(hidden);
    filter
}

pub struct Start {
    pub kernel: KernelBuilder,
    pub spec: TraceSpec,
    pub settings: RunSettings,
    pub engine: Engine,
    requests: Vec<Request>,
    is_on_standby: bool,
}

impl Start {
    /// Describes a run that records every call. Besides the functions that every Linux has, its kernel has `a` to `f`, `inspect`,
    /// `jumper`, which leaves by a tail call to `c`, `notrace`, which has no mcount site, and `initcall` in init text.
    pub fn new(engine: Engine) -> Self {
        let mut kernel = KernelBuilder::linux().tail_call("jumper", "c").notrace("notrace").init_function("initcall");
        for name in ["a", "b", "c", "d", "e", "f", "inspect"] {
            kernel = kernel.function(name);
        }
        if engine == Engine::SwappedReturns {
            kernel = kernel.without_return_sites();
        }
        let settings = RunSettings {
            has_probes: true,
            has_guest_branches: false,
            is_live: false,
            has_init_text: false,
            values: ValueCapture::default(),
            wakeups: false,
            new_tasks: false,
        };
        Self { kernel, spec: TraceSpec::default(), settings, engine, requests: Vec::new(), is_on_standby: false }
    }

    pub fn roots(mut self, list: &str) -> Self {
        self.spec.filter.roots = patterns(list);
        self
    }

    pub fn only(mut self, list: &str) -> Self {
        self.spec.filter.only = patterns(list);
        self
    }

    pub fn hidden(mut self, list: &str) -> Self {
        self.spec.filter.hidden = patterns(list);
        self
    }

    pub fn depth(mut self, depth: usize) -> Self {
        self.spec.filter.depth = Some(depth);
        self
    }

    pub fn events(mut self, list: &str) -> Self {
        self.spec.events = patterns(list);
        self
    }

    pub fn fetch(mut self, request: &str) -> Self {
        self.requests.push(Request::parse(request).unwrap());
        self
    }

    pub fn with_arguments(mut self) -> Self {
        self.settings.values.arguments = true;
        self
    }

    pub fn live(mut self) -> Self {
        self.settings.is_live = true;
        self
    }

    pub fn on_standby(mut self) -> Self {
        self.is_on_standby = true;
        self
    }

    pub fn with_init_text(mut self) -> Self {
        self.settings.has_init_text = true;
        self
    }

    pub fn plan(&self) -> Result<ProbePlan, Error> {
        ProbePlan::new(&self.kernel.build(), &self.spec, self.settings, &self.requests, &[])
    }

    /// Starts the tracer. The guest's first vCPU is running the task `sh-1`.
    pub fn boot(self) -> Guest {
        // The tracer borrows these for as long as the test runs.
        let plan = Box::leak(Box::new(self.plan().unwrap()));
        let kernel = Box::leak(Box::new(self.kernel.build()));
        let spec = Box::leak(Box::new(self.spec));

        let memory = SharedMemory(Arc::new(RwLock::new(self.kernel.memory(SLIDE))));
        let file = MemoryFile::default();
        let writer = Writer::new(file.clone(), &Header { cpus: CPU_COUNT, ..Header::default() }).unwrap();
        let mut log = KernelLog::default();
        log.use_printk_ring(kernel, KernelMemory::new(memory.clone()), SLIDE);
        let setup = Setup {
            kernel,
            slide: SLIDE,
            spec,
            settings: self.settings,
            requests: self.requests.leak(),
            plan,
            prefers_inline: self.engine == Engine::Inline,
        };
        let mut tracer =
            Tracer::new(ScriptedTarget::new(memory, CPU_COUNT), setup, Output::new(writer, CPU_COUNT), log);
        if self.is_on_standby { tracer.start_on_standby() } else { tracer.start() }.unwrap();
        Guest::new(kernel, tracer, file)
    }
}
