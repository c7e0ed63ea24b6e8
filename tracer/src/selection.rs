//! What is being recorded, and the changes to that while the guest runs. Each change is noted in the trace.

use std::ops::Range;

use guestgraph_graph::branch::Source;
use guestgraph_guest::FunctionId;
use guestgraph_values::Request;

use crate::branches::{self, Branches};
use crate::error::{ControlError, ControlResult};
use crate::modules::Modules;
use crate::order::Core;
use crate::plan::{ProbePlan, RunSettings, TraceSpec};
use crate::recorder::events::TaskEvent;
use crate::target::{BranchTracers, CollectReason, Target};
use crate::{arming, capture, events};

pub struct Selection<'k> {
    spec: TraceSpec,
    settings: RunSettings,
    requests: &'k [Request],
}

impl<'k> Selection<'k> {
    pub fn new(spec: TraceSpec, settings: RunSettings, requests: &'k [Request]) -> Self {
        Self { spec, settings, requests }
    }

    /// Says whether the run may ever need the types and the tracepoints of modules.
    pub fn may_need_types(&self) -> bool {
        let RunSettings { is_live, values, .. } = self.settings;
        is_live || values.arguments || values.results || !self.requests.is_empty() || !self.spec.events.is_empty()
    }

    /// Sets up the kernel's events and the values of its calls, once the table has the plan. Arming must follow.
    pub fn prepare_kernel<T: Target>(&self, core: &mut Core<'_, T>) {
        let patterns = if self.settings.has_probes { &self.spec.events[..] } else { &[] };
        let wakeups = self.settings.wakeups && !self.spec.records_no_calls();
        let task_events = TaskEvent::ALL.into_iter().filter(|event| match event {
            TaskEvent::Wakeup => wakeups,
            TaskEvent::NewTask => self.settings.new_tasks,
        });
        core.recorder.graph.records_stacks = self.spec.follows_every_call();
        events::prepare_kernel(core, patterns, task_events.collect(), self.init_text(core));
        capture::prepare_calls(core, 0..core.recorder.code().kernel.functions().count() as u32);
    }

    pub fn spec(&self) -> &TraceSpec {
        &self.spec
    }

    /// Returns the kernel's init text at the addresses where it runs, for as long as that is traced.
    pub fn init_text<T>(&self, core: &Core<'_, T>) -> Option<Range<u64>> {
        let code = core.recorder.code();
        code.kernel.init_text().filter(|_| self.settings.has_init_text).map(|text| code.running_range(text))
    }

    /// Gives the guest back its init text, which it is about to free. No pattern can name a function there afterwards.
    pub fn drop_init_text<T: Target>(&mut self, core: &mut Core<'_, T>) -> Result<(), T::Error> {
        let Some(text) = self.init_text(core) else { return Ok(()) };
        self.settings.has_init_text = false;
        let pause = core.pause();
        core.remove_text(&pause, text)
    }

    /// Records what `spec` says from here on, and notes `description` in the trace. If `spec` is refused, nothing changes.
    pub fn change<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        branches: &mut Branches,
        modules: &mut Modules,
        spec: TraceSpec,
        description: &str,
    ) -> ControlResult<(), T> {
        let pause = core.pause();
        // Open calls are normally followed until they return. But a task that sleeps for good would then keep every exit
        // armed, even when nothing at all is to be recorded.
        let turns_recording_off = spec.records_no_calls();
        let mut open_calls = Vec::new();
        if !turns_recording_off {
            open_calls.extend(core.recorder.graph.builder.open_sites().map(FunctionId));
        }
        let mut attached = core.target.branch_tracers().iter().filter_map(BranchTracers::attached_source);
        let has_guest_branches = self.settings.has_guest_branches || attached.any(Source::sees_guest);
        let settings = RunSettings { has_guest_branches, ..self.settings };
        let plan = ProbePlan::new(core.recorder.code().kernel, &spec, settings, self.requests, &open_calls)?;

        branches.poll(core).map_err(ControlError::Target)?;
        core.recorder.output().note_change(description);
        if turns_recording_off {
            core.recorder.graph.close_all_calls();
        }

        core.recorder.graph.set_max_depth(spec.filter.depth);
        self.spec = spec;
        core.table.replace_plan(plan);
        self.prepare_kernel(core);
        arming::expect_traps(core).map_err(ControlError::Target)?;
        core.arming.restart(core.recorder.graph.builder.any_open());
        modules.apply_spec_to_all(core, &pause, &self.spec);
        core.recorder.graph.builder.change_roots(|site| core.table.rule(FunctionId(site)).is_root);
        arming::apply_to_all(core, &pause);
        for cpu in 0..core.target.cpu_count() {
            branches::update_focus(core, cpu);
        }
        Ok(())
    }
}

/// Pauses or resumes recording on `cpus`, for one `pid` or for every task. Resuming every task also resumes each pid.
pub fn set_paused<T: Target>(
    core: &mut Core<'_, T>,
    branches: &mut Branches,
    cpus: Range<u16>,
    pid: Option<u32>,
    paused: bool,
) -> Result<(), T::Error> {
    for cpu in cpus {
        branches.collect(core, cpu, CollectReason::Poll, None)?;
        if pid.is_none() {
            branches.set_paused(core, cpu, paused)?;
        }
        let state = core.recorder.graph.cpu_mut(cpu);
        match pid {
            Some(pid) if paused => {
                state.paused_pids.insert(pid);
                core.recorder.graph.selected.paused_pids.entry(pid).or_default();
            }
            Some(pid) => {
                state.paused_pids.remove(&pid);
            }
            None if paused => state.is_paused = true,
            None => {
                state.is_paused = false;
                state.paused_pids.clear();
            }
        }
    }
    Ok(())
}
