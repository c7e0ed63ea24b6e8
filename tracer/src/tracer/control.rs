//! What a controller can change while the guest runs.

use std::ops::Range;

use guestgraph_graph::branch::Source;
use guestgraph_wording::reword;

use super::Tracer;
use crate::error::{ControlError, ControlResult};
use crate::plan::TraceSpec;
use crate::target::Target;
use crate::{Error, Filter, filter_words, selection};

/// Whether recording is paused on one vCPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuRecording {
    /// Whether it is paused for every task.
    pub is_paused: bool,
    /// The pids that it is paused for, in ascending order.
    pub paused_pids: Vec<u32>,
}

impl<T: Target> Tracer<'_, T> {
    /// Returns the vCPU that a request names, or all of them if it names none.
    pub fn select_cpus(&self, cpu: Option<u16>) -> Result<Range<u16>, Error> {
        if self.is_stopped() {
            return Err(Error::Control("recording has ended".into()));
        }
        let cpu_count = self.target().cpu_count();
        match cpu {
            Some(cpu) if cpu >= cpu_count => Err(Error::no_such_cpu(cpu, cpu_count)),
            Some(cpu) => Ok(cpu..cpu + 1),
            None => Ok(0..cpu_count),
        }
    }

    /// Attaches a branch tracer with a buffer of this size to each of `cpus`, or else to none of them.
    pub fn attach(&mut self, source: Source, cpus: &[u16], buffer_bytes: usize) -> ControlResult<(), T> {
        self.branches.attach(self.core.catch_up(), source, cpus, buffer_bytes)
    }

    /// Detaches the branch tracers of one vCPU or of all, or only the tracer with this `id`.
    pub fn detach(&mut self, cpu: Option<u16>, id: Option<u64>) -> ControlResult<(), T> {
        let cpus = self.select_cpus(cpu)?;
        if self.branches.detach(self.core.catch_up(), cpus, id).map_err(ControlError::Target)? == 0 {
            let id = id.map(|id| format!(" {id}")).unwrap_or_default();
            return Err(Error::Control(format!("there is no branch tracer{id}{} to detach", on_cpu(cpu))).into());
        }
        Ok(())
    }

    /// Pauses or resumes recording on one vCPU or on all, for one pid or for every task.
    pub fn set_paused(&mut self, cpu: Option<u16>, pid: Option<u32>, paused: bool) -> ControlResult<(), T> {
        if pid.is_some() && !self.core.peek().recorder.graph.layout.has_identities() {
            let reason = "this kernel's pids are not known".into();
            return Err(
                Error::Lacking { reason, fix: reword("pausing by `pid` needs CONFIG_DEBUG_INFO_BTF").into() }.into()
            );
        }
        let cpus = self.select_cpus(cpu)?;
        let core = self.core.catch_up();
        let _pause = core.pause();
        selection::set_paused(core, &mut self.branches, cpus, pid, paused).map_err(ControlError::Target)?;
        let of_pid = pid.map(|pid| format!(" of pid {pid}")).unwrap_or_default();
        let state = if paused { "paused" } else { "resumed" };
        core.recorder.output().note_change(&format!("recording{of_pid} {state}{}", on_cpu(cpu)));
        Ok(())
    }

    /// Says whether recording is paused on `cpu`.
    pub fn cpu_recording(&self, cpu: u16) -> CpuRecording {
        let state = self.core.peek().recorder.graph.cpu(cpu);
        CpuRecording { is_paused: state.is_paused, paused_pids: state.paused_pids.iter().copied().collect() }
    }

    /// Returns the filter that is in force.
    pub fn filter(&self) -> &Filter {
        &self.selection.spec().filter
    }

    /// Replaces the filter's patterns with those of `patterns`, or with `append` adds them. The depth limit stays.
    pub fn set_filter(&mut self, patterns: Filter, append: bool) -> ControlResult<(), T> {
        let mut spec = self.selection.spec().clone();
        if !append {
            spec.filter = Filter { depth: spec.filter.depth, ..Filter::default() };
        }
        spec.filter.extend(patterns);
        let words = filter_words(&spec.filter);
        let described = if words.is_empty() { "empty".into() } else { words.join(" ") };
        self.set_spec(spec, &format!("the filter is now {described}"))
    }

    /// Replaces the patterns for the standalone calls and for the events, which are what consumers register for.
    pub fn set_topics(&mut self, standalone_calls: Vec<String>, events: Vec<String>) -> ControlResult<(), T> {
        let description = format!(
            "consumers now want the calls [{}] and the events [{}]",
            standalone_calls.join(","),
            events.join(",")
        );
        self.set_spec(TraceSpec { standalone_calls, events, ..self.selection.spec().clone() }, &description)
    }

    pub(super) fn set_spec(&mut self, spec: TraceSpec, description: &str) -> ControlResult<(), T> {
        self.select_cpus(None)?;
        self.selection.change(self.core.catch_up(), &mut self.branches, &mut self.modules, spec, description)
    }
}

fn on_cpu(cpu: Option<u16>) -> String {
    cpu.map(|cpu| format!(" on vCPU {cpu}")).unwrap_or_default()
}
