//! The tracer as its target and its controller see it. Each method catches up with the guest, and hands over to a part.

mod control;
mod standby;

use std::time::{Duration, Instant};

use guestgraph_graph::{Kind, Summary};
use guestgraph_guest::printk::LastRecord;
use guestgraph_guest::{HookKind, Kernel};
use guestgraph_values::{Reads, Request};

pub use self::control::CpuRecording;
use crate::arming::{self, Arming, EntryTrap, Mode};
use crate::branches::{self, Branches, RecordReader};
use crate::capture::Capture;
use crate::code::Code;
use crate::events::EventProbes;
use crate::modules::{FreedText, Modules};
use crate::order::{Core, Ordered};
use crate::patching::Patching;
use crate::plan::{Probe, ProbePlan, Role, Rule, RunSettings, TraceSpec};
use crate::probes::ProbeTable;
use crate::recipes::ExitKind;
use crate::recorder::graph::Graph;
use crate::recorder::{Recorder, RecorderSink};
use crate::selection::Selection;
use crate::summary::summarize;
use crate::symbolizer::Symbolizer;
use crate::target::{CollectReason, FetchPoint, ProbeId, Step, StoppedCpu, Target, TextOwner};
use crate::traps::{self, Edge, GraphProgress, Trap, Traps};
use crate::{KernelLog, Output, misses};

/// What a [`Tracer`] starts with.
#[derive(Clone, Copy)]
pub struct Setup<'k> {
    /// The guest's kernel.
    pub kernel: &'k Kernel,
    /// How far KASLR has moved the kernel from its link address.
    pub slide: u64,
    /// What is to be recorded.
    pub spec: &'k TraceSpec,
    /// What the run has to see calls with.
    pub settings: RunSettings,
    /// The expressions to fetch.
    pub requests: &'k [Request],
    /// The plan that was made from all of that.
    pub plan: &'k ProbePlan,
    /// Whether probes are to be inline, if the guest allows that.
    pub prefers_inline: bool,
}

/// Records one guest's calls, events and branches.
pub struct Tracer<'k, T> {
    core: Ordered<'k, T>,
    selection: Selection<'k>,
    traps: Traps,
    branches: Branches,
    modules: Modules,
    patching: Patching,
    log: KernelLog,
    /// The kernel's probes, which [`Self::start`] adds to the target.
    planned_probes: &'k [Probe],
    /// How many inline probes were traps when recording stopped.
    probes_that_stayed_traps: usize,
    /// The summary as it was when recording stopped.
    final_summary: Option<Summary>,
}

/// Starting and stopping.
impl<'k, T: Target> Tracer<'k, T> {
    /// Makes a tracer that goes on with this `output` and `log`. It touches the guest only in [`Self::start`].
    pub fn new(target: T, setup: Setup<'k>, output: Output, log: KernelLog) -> Self {
        let Setup { kernel, slide, spec, settings, requests, plan, prefers_inline } = setup;
        let cpu_count = target.cpu_count();
        let reads = Reads::new(slide, kernel.arch().data_model());
        let graph = Graph::new(
            Symbolizer::new(output, Code::new(kernel, slide), Capture::new(settings.values, requests, reads)),
            kernel.tasks().slid(slide),
            target.kernel_memory(),
            cpu_count,
            spec.filter.depth,
        );
        let core = Core {
            target,
            table: ProbeTable::new(plan.policy.clone()),
            events: EventProbes::default(),
            arming: Arming::new(if prefers_inline { Mode::InlinePending } else { Mode::Traps }),
            recorder: Recorder::new(graph, cpu_count),
            branch_reader: RecordReader::new(cpu_count, settings.has_probes),
        };
        Self {
            core: Ordered::new(core),
            selection: Selection::new(spec.clone(), settings, requests),
            traps: Traps::default(),
            branches: Branches::default(),
            modules: Modules::default(),
            patching: Patching::default(),
            log,
            planned_probes: &plan.probes,
            probes_that_stayed_traps: 0,
            final_summary: None,
        }
    }

    /// Adds the kernel's text and probes to the target, and arms those that are needed from the start.
    pub fn start(&mut self) -> Result<(), T::Error> {
        let core = self.core.catch_up();
        let pause = core.pause();
        let code = core.recorder.code();
        let slide = code.slide;
        core.target.add_text(&pause, code.running_range(code.kernel.text()), TextOwner::Kernel)?;
        let (kernel, init_text) = (code.kernel, self.selection.init_text(core));
        if let Some(text) = init_text.clone() {
            core.target.add_text(&pause, text, TextOwner::Kernel)?;
        }
        if !self.planned_probes.is_empty() {
            core.target.add_detours(&pause, kernel.detours(init_text.is_some()), slide)?;
        }
        core.table.recipes_mut().start(&mut core.target, &mut core.recorder.graph.sink.capture_mut().reads);
        core.table.add_planned(&mut core.target, self.planned_probes, slide);
        self.selection.prepare_kernel(core);
        arming::apply_to_all(core, &pause);
        for cpu in 0..core.target.cpu_count() {
            branches::update_focus(core, cpu);
        }
        tracing::debug!("recording begins with {} probes and a KASLR slide of {slide:#x}", self.planned_probes.len());
        Ok(())
    }

    /// Records nothing more, and lets the guest run at full speed.
    pub fn stop(&mut self) -> Result<(), T::Error> {
        let pause = self.core.catch_up().pause();
        self.end_recording()?;
        arming::disarm_all(self.core.catch_up(), &pause);
        Ok(())
    }

    fn end_recording(&mut self) -> Result<(), T::Error> {
        if self.is_stopped() {
            return Ok(());
        }
        let released = self.branches.release_all(self.core.catch_up());
        self.final_summary = Some(self.summary());
        self.probes_that_stayed_traps = self.target().probes_that_stayed_traps();
        self.core.catch_up().recorder.is_stopped = true;
        released
    }

    /// Says whether recording has stopped.
    pub fn is_stopped(&self) -> bool {
        self.final_summary.is_some()
    }

    /// Returns the summary that the trace would end with now. How the run ended is left for the caller to fill in.
    pub fn summary(&mut self) -> Summary {
        match &self.final_summary {
            Some(summary) => summary.clone(),
            None => {
                summarize(self.core.catch_up(), self.selection.spec(), &self.branches, &self.modules, &self.patching)
            }
        }
    }

    /// Returns a message for each kind of pattern that has selected nothing so far, and for whatever else has gone wrong.
    pub fn misses(&mut self) -> Vec<String> {
        let core = self.core.catch_up();
        let graph = &core.recorder.graph;
        let mut messages =
            misses::describe(graph.sink.code().kernel, self.selection.spec(), &graph.selected, &self.modules);
        messages.extend(graph.sink.capture().misses());
        messages.extend(self.log.take_warning_notice().into_iter().chain(core.target.doubt_about_times()));
        if let count @ 1.. = self.probes_that_stayed_traps.max(core.target.probes_that_stayed_traps()) {
            messages.push(format!(
                "{count} probes were breakpoints, which slow the guest much more: the inline engine had no room for their code, \
                 or cannot read memory because the CPU has no gigabyte pages"
            ));
        }
        messages
    }

    /// Ends the recording of a guest that will not run again, and gives back the output and the log with its summary.
    pub fn finish(mut self) -> (Output, KernelLog, Summary) {
        if let Err(error) = self.end_recording() {
            // Only arming can fail here, and there is no guest left that would need the probes.
            tracing::debug!("arming failed after the guest had stopped: {error}");
        }
        let summary = self.summary();
        let mut graph = self.core.into_core().recorder.graph;
        graph.end_exiting_tasks();
        (graph.sink.output, self.log, summary)
    }

    /// Returns the target.
    pub fn target(&self) -> &T {
        &self.core.peek().target
    }

    /// Returns the target, for whatever it does that is no business of the tracer's.
    pub fn target_mut(&mut self) -> &mut T {
        self.core.target_mut()
    }

    /// Returns the guest's log.
    pub fn log(&self) -> &KernelLog {
        &self.log
    }

    /// Gives access to the trace and the log. What is written then comes after every hit so far.
    pub fn output_and_log(&mut self) -> (&mut Output, &mut KernelLog) {
        (self.core.catch_up().recorder.output(), &mut self.log)
    }
}

/// What the target reports.
impl<'k, T: Target> Tracer<'k, T> {
    /// Handles a vCPU that stopped at `probe` at the instant `began`, and sends it on its way.
    pub fn trap(&mut self, vcpu: &mut T::Vcpu<'_>, probe: ProbeId, mut began: Instant) -> Result<(), T::Error> {
        let core = self.core.catch_up();
        let Probe { role, address, .. } =
            *core.table.get(probe).expect("a target traps only at the probes that it holds");
        let rule = match role {
            Role::Entry(function) => Some(core.table.rule(function)),
            Role::Event { .. } => Some(Rule::default()),
            _ => None,
        };
        if let Some(rule) = rule {
            traps::check_inferred_offsets(core, vcpu, probe);
            match arming::prepare_entry(core, vcpu, rule)? {
                EntryTrap::Record => {}
                EntryTrap::RecordFromNow => began = Instant::now(),
                EntryTrap::Retry => {
                    core.target.retry(vcpu, probe);
                    return Ok(());
                }
            }
        }

        let cpu = T::inspect(vcpu).index();
        let slot = core.target.trapped_slot(vcpu, probe);
        let mut point = FetchPoint { site: address, slot, return_address: None };
        let edge = match role {
            Role::Entry(function) => {
                let return_address = core.target.return_address(vcpu, slot);
                if return_address.is_none() {
                    core.recorder.output().note_lost_hit(cpu);
                }
                return_address.map(|return_address| Edge::Entry { function, return_address })
            }
            Role::Exit(kind) => Some(Edge::Exit(kind)),
            Role::ReturnStub => {
                point.site = 0;
                Some(Edge::Exit(ExitKind::ANY_RETURN))
            }
            Role::Event { recipe, .. } => {
                self.traps.record_events(core, vcpu, probe, point, recipe);
                None
            }
            Role::Switch(_) => None,
            Role::Hook(kind, _) => {
                traps::check_inferred_offsets(core, vcpu, probe);
                self.hook(vcpu, kind, slot)?;
                self.core.target_mut().resume(vcpu, probe);
                return if kind == HookKind::Kexec { self.release_kernel() } else { Ok(()) };
            }
        };
        let Some(edge) = edge.filter(|_| !core.recorder.is_stopped) else {
            core.target.resume(vcpu, probe);
            return Ok(());
        };

        let recipes = core.table.recipes();
        if let Edge::Exit(kind) = edge
            && !recipes.get(recipes.for_exit(kind)).reads.is_empty()
        {
            point.return_address = core.target.return_address(vcpu, slot);
        }
        let before = GraphProgress::of(core);
        let time = (began - core.recorder.output().epoch()).into();
        self.traps.record_and_resume(core, &mut self.branches, vcpu, Trap { probe, time, point, edge })?;
        if role == Role::ReturnStub {
            self.patching.frame_returned(core, slot)?;
        }
        branches::update_focus(core, cpu);
        self.traps.adjust_arming(core, probe, before)
    }

    /// Acts on a hook in the function whose frame is at `slot`.
    fn hook(&mut self, vcpu: &T::Vcpu<'_>, kind: HookKind, slot: u64) -> Result<(), T::Error> {
        let core = self.core.catch_up();
        let cpu = T::inspect(vcpu);
        let first = cpu.argument(0);
        match kind {
            HookKind::TextPoke => self.patching.poke_begins(core, vcpu, slot)?,
            HookKind::JumpLabel => self.patching.static_branch_change_begins(core, vcpu, slot, first)?,
            HookKind::FtraceReplaceCode => self.patching.ftrace_switch_begins(core, vcpu, slot)?,
            HookKind::PrepareKprobe => self.patching.kprobe_preparation_begins(core, vcpu, slot, first)?,
            HookKind::OptimizeKprobes => self.patching.kprobe_optimisation_begins(core, vcpu, slot)?,
            // A module has no probes yet when its own sites are rewritten.
            HookKind::FtraceProcessSites if first != 0 => {}
            HookKind::FtraceProcessSites | HookKind::BootPatching => {
                self.patching.full_rewrite_begins(core, vcpu, slot)?
            }
            HookKind::ModuleFinalize => self.modules.module_is_laid_out(core, &self.selection, &cpu),
            HookKind::ModuleInit => {
                self.modules.module_starts(core, &mut self.branches, &self.selection, &cpu, first)?;
            }
            HookKind::ModuleFreeInit => self.modules.text_is_freed(core, &mut self.branches, first, FreedText::Init)?,
            HookKind::ModuleFree => self.modules.text_is_freed(core, &mut self.branches, first, FreedText::All)?,
            HookKind::TextFree => self.modules.memory_is_freed(core, &mut self.branches, first)?,
            HookKind::FreeInitText => self.selection.drop_init_text(core)?,
            HookKind::Oops => core.target.show_fault_in_place(vcpu, cpu.argument(1)),
            HookKind::LogCommit => {
                for title in self.log.read_ring_for_task(core.recorder.output(), LastRecord::Committing(first)) {
                    traps::note_in_task(core, vcpu, Kind::Warning(title));
                }
            }
            HookKind::Panic => {
                self.log.note_panic();
                self.stop()?;
            }
            HookKind::Kexec => {
                self.log.kernel_is_replaced(core.recorder.output());
                core.recorder.output().note_gap("the guest starts another kernel with kexec, which is not traced");
                self.stop()?;
            }
        }
        Ok(())
    }

    /// Gives the guest back all of its text, over which it is about to copy another kernel.
    fn release_kernel(&mut self) -> Result<(), T::Error> {
        let core = self.core.catch_up();
        let pause = core.pause();
        while let Some(address) = core.recorder.code().modules.last().map(|loaded| loaded.address) {
            self.modules.text_is_freed(core, &mut self.branches, address, FreedText::All)?;
        }
        self.selection.drop_init_text(core)?;
        let code = core.recorder.code();
        let text = code.running_range(code.kernel.text());
        core.remove_text(&pause, text)?;
        core.target.release_kernel(&pause)
    }

    /// Handles a write of `bytes` by `vcpu` to the text at `address`, which has not landed yet. The tracer calls `land` to
    /// carry the write out, and that returns how many armed probes it has overwritten.
    pub fn text_write(
        &mut self,
        vcpu: &T::Vcpu<'_>,
        address: u64,
        bytes: &[u8],
        land: impl FnOnce(&mut T) -> usize,
    ) -> Result<(), T::Error> {
        let core = self.core.catch_up();
        // The hardware's records so far have to be decoded against the code as it was.
        self.branches.poll(core)?;
        let overwritten_probes = land(&mut core.target);
        if !core.recorder.is_stopped && core.arming.standby.is_none() {
            self.patching.record_write(core, vcpu, address, bytes, overwritten_probes);
        }
        Ok(())
    }

    /// Handles a single step of `vcpu` that did more than go on to the next instruction.
    pub fn stepped(&mut self, vcpu: &T::Vcpu<'_>, step: Step) -> Result<(), T::Error> {
        branches::stepped(self.core.catch_up(), vcpu, step)
    }

    /// Records what the target has buffered, and does the work that waits for the guest but has no probe to prompt it.
    pub fn poll(&mut self) -> Result<(), T::Error> {
        self.patching.poll(self.core.catch_up())
    }

    /// Collects the branch records of `cpu` on its own thread, which its branch tracers have woken.
    pub fn woken(&mut self, cpu: u16) -> Result<(), T::Error> {
        self.branches.collect(self.core.catch_up(), cpu, CollectReason::Woken, None)
    }

    /// Empties the branch tracers that have rings. If there are any, says how soon this should be done again.
    pub fn poll_branches(&mut self) -> Result<Option<Duration>, T::Error> {
        self.branches.poll(self.core.catch_up())
    }

    /// Lets the target deliver its buffered hits in some other way than [`Target::drain`], as when a buffer is full.
    pub fn drain_with<R>(&mut self, deliver: impl FnOnce(&mut T, &mut RecorderSink<'_, 'k>) -> R) -> R {
        self.core.drain_with(deliver)
    }

    /// Notes what the stop that is now ending has cost `cpu`, so that the views can take it out of durations.
    pub fn charge_stop(&mut self, cpu: u16, cost: Duration) {
        self.core.charge_stop(cpu, cost);
    }

    /// Says whether each entry and exit that is recorded now stops the guest.
    pub fn is_trapping(&self) -> bool {
        self.core.peek().arming.mode() == Mode::Traps && !self.is_stopped() && !self.is_on_standby()
    }
}
