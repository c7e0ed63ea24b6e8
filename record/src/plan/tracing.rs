//! The part of a plan that says what is traced, and with which engine.

use std::sync::Mutex;

use guestgraph_bts::Source;
use guestgraph_graph::sieve::Trigger;
use guestgraph_guest::{Capability, Kernel};
use guestgraph_lines::Sources;
use guestgraph_tracer::{ProbePlan, RunSettings, Setup, TraceSpec, ValueCapture};
use guestgraph_values::Request;
use guestgraph_wording::reword;
use serde::{Deserialize, Serialize};

use super::catching;
use super::lines::{LinePlan, function_patterns, names_any_file};
use super::values::ValuePlan;
use crate::kernel_file::KernelFile;
use crate::{Engine, Error, Filter, Options};

/// Asks for the inline engine, if the host allows it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct InlineRequest {
    /// How many bytes may wait in each vCPU's ring.
    pub ring_bytes: usize,
    /// Whether the user asked for it by name, so that it is an error to go on without it.
    pub is_required: bool,
}

#[derive(Serialize, Deserialize)]
pub struct TracingPlan {
    pub kernel: Kernel,
    spec: TraceSpec,
    pub settings: RunSettings,
    requests: Vec<Request>,
    pub probes: ProbePlan,
    pub inline: Option<InlineRequest>,
    /// The event patterns of the options, which stay whatever consumers subscribe to.
    pub fixed_events: Vec<String>,
    /// The same for the functions of the triggers, which are recorded whatever the filter says.
    pub fixed_calls: Vec<String>,
    /// Whether branch tracers may be attached, at the start or later.
    pub may_branch: bool,
    /// What the user should know about the plan.
    pub notices: Vec<String>,
    /// What gives the trace its lines. That is done where the plan was made.
    #[serde(skip)]
    pub sources: Mutex<Option<Sources>>,
}

/// Says whether the run starts with a tracer of the guest's branches.
pub fn has_guest_branches(options: &Options) -> bool {
    options.branches.as_ref().is_some_and(|branches| branches.source.is_none_or(Source::sees_guest))
}

impl TracingPlan {
    /// Returns `None` if the run has no probes, and can have no branch tracers.
    pub fn new(file: &KernelFile, options: &Options, triggers: &[Trigger]) -> Result<Option<Self>, Error> {
        let has_probes = options.engine != Engine::None;
        let is_live = options.control.is_some() || options.trace_command.is_some();
        let may_branch = options.branches.is_some() || options.control.is_some();
        if !has_probes && !may_branch {
            return Ok(None);
        }
        let mut kernel = if has_probes { file.traceable(options)? } else { file.symbols(options)? };
        let is_linux = kernel.banner().is_some();
        if is_linux {
            check_start_of_recording(&kernel, options)?;
        }

        catching::check_kernel(options, triggers, &kernel)?;
        let results = catching::needs_results(options, triggers);

        let subscriptions = options.consumers.subscriptions();
        let patterns = function_patterns(options, &subscriptions.calls);
        let lines = LinePlan::new(options, file, &kernel)?;
        if let Some(lines) = lines.as_ref().filter(|_| is_live || names_any_file(&patterns)) {
            lines.add_files(&mut kernel, &patterns);
        }
        let sources =
            lines.map(|lines| lines.into_sources(&kernel, (has_probes && !is_live).then_some(&options.filter)));
        // An exit that says which it is leaves the fast path, which a run that merely records everything cannot afford.
        let is_bulk = patterns.is_empty() && !(options.args || results || may_branch || is_live);
        let wants_exit_sites = sources.is_some() && (options.debug_info.is_some() || !is_bulk);
        let exit_sites = wants_exit_sites && guestgraph_lines::can_follow_code_of(kernel.arch());

        let settings = RunSettings {
            has_probes,
            has_guest_branches: has_guest_branches(options),
            is_live,
            has_init_text: options.boot && is_linux,
            values: ValueCapture { arguments: options.args, results, exit_sites },
            wakeups: has_probes && catching::has_wakeups(options, &kernel),
            new_tasks: options.keep.only_command,
        };
        let ValuePlan { requests, events, module_events, trigger_calls, mut notices } =
            ValuePlan::new(options, file, &kernel, &subscriptions.events, triggers)?;
        if wants_exit_sites && !exit_sites {
            notices.push(
                "the lines that functions return from are left out: guestgraph can follow only x86 code to them".into(),
            );
        }
        if requests.is_empty() {
            kernel.forget_variables();
        }
        let spec = TraceSpec {
            filter: options.filter.clone(),
            standalone_calls: [trigger_calls.as_slice(), &subscriptions.calls].concat(),
            events: [events.as_slice(), &subscriptions.events].concat(),
            module_events,
            wakers: options.wakers,
        };
        Ok(Some(Self {
            probes: ProbePlan::new(&kernel, &spec, settings, &requests, &[])?,
            requests,
            notices,
            sources: Mutex::new(sources),
            kernel,
            spec,
            settings,
            inline: None,
            fixed_events: events,
            fixed_calls: trigger_calls,
            may_branch,
        }))
    }

    /// Asks for the inline engine if `options` allow it and the kernel supports it. If only the kernel stands in the way,
    /// returns a notice for the user.
    pub fn choose_engine(&mut self, options: &Options) -> Result<Option<String>, Error> {
        if !matches!(options.engine, Engine::Auto | Engine::Inline) {
            return Ok(None);
        }
        let is_required = options.engine == Engine::Inline;
        let capabilities = self.kernel.capabilities();
        let obstacle = if let Err(missing) = capabilities.check(Capability::ReturnSites) {
            format!("{}; {}", missing.reason, missing.fix)
        } else if let Err(missing) = capabilities.check(Capability::InlineProbes) {
            format!("a trampoline cannot find this kernel's current task ({})", missing.reason)
        } else {
            self.inline = Some(InlineRequest { ring_bytes: options.inline_buffer.unwrap_or(usize::MAX), is_required });
            return Ok(None);
        };
        without_inline(&obstacle, is_required).map(Some)
    }

    /// Returns what to record of a command that the guest's `trace` runs with this filter and these further events.
    pub fn spec_for_command(&self, mut filter: Filter, events: Vec<String>) -> TraceSpec {
        let depth = filter.depth.take().or(self.spec.filter.depth);
        if filter == Filter::default() {
            filter = self.spec.filter.clone();
        }
        filter.depth = depth;
        TraceSpec { filter, events: [self.spec.events.clone(), events].concat(), ..self.spec.clone() }
    }

    /// Returns what the tracer needs for a kernel that KASLR has moved by `slide`.
    pub fn tracer_setup(&self, slide: u64, prefers_inline: bool) -> Setup<'_> {
        Setup {
            kernel: &self.kernel,
            slide,
            spec: &self.spec,
            settings: self.settings,
            requests: &self.requests,
            plan: &self.probes,
            prefers_inline,
        }
    }
}

/// Checks that Linux has a place for the trap that begins recording. A command needs none, since our init reports it.
fn check_start_of_recording(kernel: &Kernel, options: &Options) -> Result<(), Error> {
    let (capability, moment, fix) = if options.boot {
        (Capability::TraceFromBoot, "reaches start_kernel", reword("leave out `Options::boot`"))
    } else if options.command.is_empty() {
        (Capability::TraceFromInit, "starts its first process", reword("give it `Options::command`"))
    } else {
        return Ok(());
    };
    match kernel.capabilities().check(capability) {
        Ok(()) => Ok(()),
        Err(missing) => Err(Error::lacking(format!("cannot tell when this kernel {moment} ({})", missing.reason), fix)),
    }
}

/// Returns the notice for going on without the inline engine, or else the error if that engine `is_required`.
pub fn without_inline(reason: &str, is_required: bool) -> Result<String, Error> {
    if is_required {
        Err(Error::inline_unavailable(reason))
    } else {
        Ok(format!("using the breakpoint engine: {reason}"))
    }
}
