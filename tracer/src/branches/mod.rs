//! Attaches and detaches branch tracers, and keeps the probes and the recorder in step with them.

mod calls;
mod records;

use std::ops::Range;
use std::time::Duration;

use guestgraph_graph::branch::{Cause, Seen, Source};
use guestgraph_graph::{Kind, Nanos, TaskId};

pub use self::records::RecordReader;
use crate::arming::{self, Mode};
use crate::error::{ControlError, ControlResult};
use crate::order::Core;
use crate::probes::ProbeTable;
use crate::recorder::graph::Graph;
use crate::target::{BranchTracers, CollectReason, ProbeId, Step, StoppedCpu, Target};

/// How often the hardware's rings are emptied when no probe is hit. PT fills a few megabytes in about ten times this.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Says why a hardware source rules out inline probes.
pub fn hardware_needs_traps(source: Source) -> String {
    format!("{source} is read at every probe, to put its branches among the calls")
}

fn tracers<'a, T: Target>(core: &'a mut Core<'_, T>, cpu: u16) -> &'a mut T::BranchTracers {
    &mut core.target.branch_tracers_mut()[usize::from(cpu)]
}

/// Returns the vCPUs that can have branch tracers, which are all or none.
fn traceable_cpus<T: Target>(core: &Core<'_, T>) -> Range<u16> {
    0..core.target.branch_tracers().len() as u16
}

/// Returns the source that is recording on `cpu`, unless that is single-stepping.
#[inline]
pub fn hardware_source<T: Target>(core: &Core<'_, T>, cpu: u16) -> Option<Source> {
    let source = core.target.branch_tracers().get(usize::from(cpu))?.recording_source();
    source.filter(|&source| source != Source::Step)
}

/// Has `cpu` single-stepped only while its task is inside a root, provided that probes will tell when it next is.
#[inline]
pub fn update_focus<T: Target>(core: &mut Core<'_, T>, cpu: u16) {
    if let Some(tracers) = core.target.branch_tracers_mut().get_mut(usize::from(cpu)) {
        tracers.set_focus(is_in_focus(&core.table, &core.recorder.graph, cpu));
    }
}

#[inline]
fn is_in_focus(table: &ProbeTable, graph: &Graph<'_>, cpu: u16) -> bool {
    !table.policy().is_focused || graph.is_inside_root(cpu)
}

/// Records a single step that `vcpu` has just made.
pub fn stepped<T: Target>(core: &mut Core<'_, T>, vcpu: &T::Vcpu<'_>, step: Step) -> Result<(), T::Error> {
    let cpu = T::inspect(vcpu).index();
    // Another source may have taken over in the middle of the step.
    if !matches!(step, Step::Lost) && tracers(core, cpu).recording_source() != Some(Source::Step) {
        return Ok(());
    }
    tracers(core, cpu).report(step);
    // The record is read at once, while the vCPU's registers are still those that the branch left.
    records::take_all(core, cpu, Some(vcpu), None)?;
    update_focus(core, cpu);
    Ok(())
}

/// Records a step that the target has buffered. Its vCPU may have gone on stepping for a while after it had left its root.
pub fn buffered_step<T: Target>(core: &mut Core<'_, T>, vcpu: &T::Vcpu<'_>, step: Step) {
    let cpu = T::inspect(vcpu).index();
    if core.recorder.is_stopped || !is_in_focus(&core.table, &core.recorder.graph, cpu) {
        return update_focus(core, cpu);
    }
    // Only arming can fail, and all is armed before such a step can begin a call.
    _ = stepped(core, vcpu, step);
}

/// Notes that the branches of `cpu` go unseen from `time` on. `next_task` is the task that the vCPU is running when they
/// are seen again, if that is known.
fn lose_branches<T>(core: &mut Core<'_, T>, cpu: u16, time: Nanos, next_task: Option<TaskId>) {
    let recorder = &mut core.recorder;
    recorder.shadows.gap(&mut recorder.graph, core.table.policy(), cpu, time, next_task);
}

/// Tells the recorder that a vCPU's branch records have started or stopped.
fn source_changed<T: Target>(core: &mut Core<'_, T>, cpu: u16) {
    let tracers = tracers(core, cpu);
    let source = tracers.attached_source().filter(|_| !tracers.is_paused());
    core.recorder.graph.cpu_mut(cpu).branch_source = source;
    let now = core.recorder.output().now();
    lose_branches(core, cpu, now, None);
}

/// Changes the form of probes to suit the attached sources. Inline probes have to stop the guest where stepping begins,
/// and hardware has to be read at every probe.
fn adapt_probes<T: Target>(core: &mut Core<'_, T>) {
    let sources = || core.target.branch_tracers().iter().filter_map(BranchTracers::attached_source);
    let is_stepping = sources().any(|source| source == Source::Step);
    let hardware = sources().find(|&source| source != Source::Step);
    let roots_change_form =
        core.arming.set_stepping(is_stepping) && (core.table.policy().is_focused || arming::has_buffered_steps(core));
    if core.arming.mode() != Mode::Traps && (roots_change_form || hardware.is_some()) {
        let pause = core.pause();
        if let Some(source) = hardware {
            arming::fall_back_to_traps(core, hardware_needs_traps(source));
        }
        arming::apply_to_all(core, &pause);
    }
}

#[derive(Default)]
pub struct Branches {
    /// How many tracers have been attached in all, which is also the id of the latest.
    attached_count: u64,
}

impl Branches {
    pub fn attached_count(&self) -> u64 {
        self.attached_count
    }

    /// Attaches a tracer to each of `cpus`, or else to none of them.
    pub fn attach<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        source: Source,
        cpus: &[u16],
        buffer_bytes: usize,
    ) -> ControlResult<(), T> {
        if !source.sees_guest() {
            core.recorder.graph.sink.load_host_symbols(|| core.target.host_symbols());
        }
        let _pause = core.pause();
        let with_ids = (self.attached_count + 1..).zip(cpus.iter().copied());
        for (id, cpu) in with_ids.clone() {
            self.collect(core, cpu, CollectReason::Poll, None).map_err(ControlError::Target)?;
            if let Err(error) = tracers(core, cpu).attach(id, source, buffer_bytes) {
                for (id, cpu) in with_ids {
                    tracers(core, cpu).detach(id);
                }
                return Err(ControlError::Attach(error));
            }
        }

        self.attached_count += cpus.len() as u64;
        core.recorder.shadows.is_in_use = true;
        for (id, cpu) in with_ids {
            core.recorder.output().note_change(&format!("attached {source} tracer {id} to vCPU {cpu}"));
            if tracers(core, cpu).ids().len() > 1 {
                continue;
            }
            if core.branch_reader.replace_source(cpu, source).is_some() {
                let gap = Kind::Branch(source, Seen::Gap(Cause::Detached.into()));
                core.recorder.output().push_now(cpu, gap);
            }
            source_changed(core, cpu);
        }
        adapt_probes(core);
        Ok(())
    }

    /// Detaches the tracers of `cpus`, or only the one with this `id`. Returns how many there were.
    pub fn detach<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        cpus: Range<u16>,
        id: Option<u64>,
    ) -> Result<usize, T::Error> {
        let mut count = 0;
        for cpu in cpus {
            for attached in tracers(core, cpu).ids() {
                if id.is_some_and(|id| id != attached) {
                    continue;
                }
                self.release(core, cpu, attached)?;
                if tracers(core, cpu).attached_source().is_none() {
                    source_changed(core, cpu);
                }
                core.recorder.output().note_change(&format!("detached tracer {attached} from vCPU {cpu}"));
                count += 1;
            }
        }
        adapt_probes(core);
        Ok(count)
    }

    /// Takes the last records of one tracer, and releases it.
    fn release<T: Target>(&mut self, core: &mut Core<'_, T>, cpu: u16, id: u64) -> Result<(), T::Error> {
        self.collect(core, cpu, CollectReason::Poll, None)?;
        for record in tracers(core, cpu).detach(id) {
            records::take(core, cpu, record, None, None)?;
        }
        Ok(())
    }

    /// Takes the last records of every tracer at the end of the recording.
    pub fn release_all<T: Target>(&mut self, core: &mut Core<'_, T>) -> Result<(), T::Error> {
        for cpu in traceable_cpus(core) {
            for id in tracers(core, cpu).ids() {
                self.release(core, cpu, id)?;
            }
            // Other users of the source get their last records too, and have no more use for stepping.
            self.collect(core, cpu, CollectReason::Poll, None)?;
            tracers(core, cpu).set_focus(false);
        }
        Ok(())
    }

    /// Pauses or resumes the tracers of `cpu`.
    pub fn set_paused<T: Target>(&mut self, core: &mut Core<'_, T>, cpu: u16, paused: bool) -> Result<(), T::Error> {
        if tracers(core, cpu).is_paused() != paused {
            tracers(core, cpu).set_paused(paused);
            records::take_all(core, cpu, None, None)?;
            source_changed(core, cpu);
        }
        Ok(())
    }

    /// Pauses or resumes the tracers of every vCPU that can have any.
    pub fn set_all_paused<T: Target>(&mut self, core: &mut Core<'_, T>, paused: bool) -> Result<(), T::Error> {
        for cpu in traceable_cpus(core) {
            self.collect(core, cpu, CollectReason::Poll, None)?;
            self.set_paused(core, cpu, paused)?;
        }
        Ok(())
    }

    /// Empties every source that has a ring of its own. If there is one, says how soon this should be done again.
    pub fn poll<T: Target>(&mut self, core: &mut Core<'_, T>) -> Result<Option<Duration>, T::Error> {
        let mut next_poll = None;
        for cpu in traceable_cpus(core) {
            if hardware_source(core, cpu).is_some_and(|source| source != Source::Lbr) {
                self.collect(core, cpu, CollectReason::Poll, None)?;
                next_poll = Some(POLL_INTERVAL);
            }
        }
        Ok(next_poll)
    }

    /// Empties the hardware of `cpu` into the trace. `running_task` is the task that it is running now, if that is known.
    pub fn collect<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        cpu: u16,
        reason: CollectReason,
        running_task: Option<TaskId>,
    ) -> Result<(), T::Error> {
        loop {
            let may_have_more = tracers(core, cpu).collect(reason);
            records::take_all(core, cpu, None, running_task)?;
            if !may_have_more {
                return Ok(());
            }
        }
    }

    /// Records the branch that the target has carried out for `vcpu` in place of `probe`, since no hardware saw it.
    pub fn report_displaced_branch<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        vcpu: &T::Vcpu<'_>,
        probe: ProbeId,
    ) -> Result<(), T::Error> {
        let cpu = T::inspect(vcpu);
        let site = core.target.moved_site(probe).or(core.table.get(probe).map(|probe| probe.address));
        let (Some(from), Some(to)) = (site, cpu.jump_target()) else { return Ok(()) };
        let step = Step::Branch { from, to, interrupted: false };
        tracers(core, cpu.index()).report(step);
        records::take_all(core, cpu.index(), None, None)
    }
}
