//! Makes hits of a vCPU that has stopped at a probe, and sends the vCPU on its way.

use guestgraph_graph::branch::Source;
use guestgraph_graph::{Kind, Nanos, Origin};
use guestgraph_guest::tasks::TaskLocation;
use guestgraph_guest::{FunctionId, Probing, Site};
use rustc_hash::FxHashMap;

use crate::arming::{self, Mode};
use crate::branches::{self, Branches};
use crate::order::Core;
use crate::plan::{Role, TaskMark};
use crate::recipes::{ExitKind, RecipeId};
use crate::recorder::graph::HitPoint;
use crate::target::{
    Callee, CollectReason, EntryHit, FetchPoint, Fetched, Hit, HitKind, HitTask, ProbeId, StoppedCpu, Target,
};

/// A function that can leave through more exits than this is taken to need them all.
const MAX_LISTED_EXITS: usize = 256;

/// A vCPU's stop at the entry or an exit of a function.
#[derive(Clone, Copy)]
pub struct Trap {
    pub probe: ProbeId,
    pub time: Nanos,
    /// Its site is 0 at the return stub.
    pub point: FetchPoint,
    pub edge: Edge,
}

/// Which end of a call a [`Trap`] is at.
#[derive(Clone, Copy)]
pub enum Edge {
    Entry { function: FunctionId, return_address: u64 },
    Exit(ExitKind),
}

/// Writes a record that is no call, for the task that `vcpu` is running.
pub fn note_in_task<T: Target>(core: &mut Core<'_, T>, vcpu: &T::Vcpu<'_>, kind: Kind) {
    let cpu = T::inspect(vcpu);
    let point = HitPoint { time: core.recorder.output().now(), cpu: cpu.index(), slot: cpu.stack_pointer() };
    let task = cpu.task(&core.recorder.graph.layout, point.slot);
    match task.and_then(|task| core.recorder.find_task(point, task, None, true)) {
        Some(at) => core.recorder.graph.note(&at, kind),
        None => core.recorder.output().push_now(cpu.index(), kind),
    }
}

/// Checks the inferred offsets of a task's members at a trap, until a task has settled that. If they are wrong, tasks are told
/// apart by their stacks from then on, which inline probes cannot do.
pub fn check_inferred_offsets<T: Target>(core: &mut Core<'_, T>, vcpu: &T::Vcpu<'_>, probe: ProbeId) {
    if !core.recorder.graph.layout.needs_check() {
        return;
    }
    let (cpu, slot) = (T::inspect(vcpu), core.target.trapped_slot(vcpu, probe));
    if let Err(reason) = core.recorder.graph.layout.check(&cpu, cpu.index(), slot) {
        let pause = core.pause();
        core.recorder.output().note_gap(&format!("pids and names are unknown, and any so far are wrong: {reason}"));
        arming::fall_back_to_traps(core, reason);
        arming::apply_to_all(core, &pause);
    }
}

#[derive(Default)]
pub struct Traps {
    /// Room for the words that a trap fetches, so that a trap allocates nothing.
    fetched: Fetched,
    /// The exits that each function can leave through, or `None` if they are too many to list.
    exits_by_function: FxHashMap<FunctionId, Option<Vec<Site>>>,
}

impl Traps {
    /// Records the events of the probe inside a function at which `vcpu` has stopped.
    pub fn record_events<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        vcpu: &T::Vcpu<'_>,
        probe: ProbeId,
        point: FetchPoint,
        recipe: RecipeId,
    ) {
        let cpu = T::inspect(vcpu);
        let Some(task) = cpu.task(&core.recorder.graph.layout, point.slot) else {
            return core.recorder.output().note_lost_hit(cpu.index());
        };
        core.target.fetch(vcpu, point, recipe, &mut self.fetched);
        let Fetched { words, emitted } = &self.fetched;
        let (time, kind) = (core.recorder.output().now(), HitKind::Event(probe));
        core.recorder
            .record(&core.table, &Hit { cpu: cpu.index(), time, slot: point.slot, task, kind, recipe, words, emitted });
    }

    /// Records an entry or an exit together with the hardware's branch records around it, and resumes the vCPU.
    pub fn record_and_resume<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        branches: &mut Branches,
        vcpu: &mut T::Vcpu<'_>,
        trap: Trap,
    ) -> Result<(), T::Error> {
        let cpu = T::inspect(vcpu).index();
        let location = core.recorder.graph.layout.locate(&T::inspect(vcpu), trap.point.slot);
        let is_entry = matches!(trap.edge, Edge::Entry { .. });
        let hardware = branches::hardware_source(core, cpu);

        // The guest's branches so far led up to this trap. The host's branches were made by the trap itself, so they go
        // inside the call that it enters or leaves.
        if hardware.is_some_and(|source| source.sees_guest() || !is_entry) {
            let task = location.and_then(|location| core.recorder.graph.tasks.with_address(location.task));
            branches.collect(core, cpu, CollectReason::Trap, task)?;
        }
        let has_resumed = core.target.resume(vcpu, trap.probe);
        if hardware.is_some() && !is_entry {
            branches.report_displaced_branch(core, vcpu, trap.probe)?;
        }

        let is_recorded = match location {
            Some(location) if has_resumed => self.record(core, vcpu, trap, location),
            _ => false,
        };
        if !is_recorded {
            core.recorder.output().note_lost_hit(cpu);
        }

        match hardware {
            Some(source) if is_entry && source.sees_guest() => branches.report_displaced_branch(core, vcpu, trap.probe),
            Some(_) if is_entry => branches.collect(core, cpu, CollectReason::Trap, None),
            _ => Ok(()),
        }
    }

    /// Returns `false` if the frame's return cannot be seen, because the guest's stack is not what it should be.
    fn record<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        vcpu: &T::Vcpu<'_>,
        trap: Trap,
        location: TaskLocation,
    ) -> bool {
        let cpu = T::inspect(vcpu);
        let graph = &core.recorder.graph;
        let branch_source = graph.cpu(cpu.index()).branch_source;
        let (slot, kernel) = (trap.point.slot, core.recorder.code().kernel);

        let task = HitTask::read(&graph.layout, &cpu, location);
        let (kind, recipe);
        match trap.edge {
            Edge::Entry { function, return_address } => {
                let rule = core.table.rule(function);
                if rule.mark == Some(TaskMark::Started) && location.other_stack.is_none() {
                    // The stack's last owner may have left swapped return addresses. Its exit is only inferred, and to
                    // forget a live frame would crash the guest; but nothing below a running frame is live.
                    core.target.forget_return_addresses(location.task_stack..slot);
                }
                kind = HitKind::Entry(EntryHit {
                    callee: Callee::Probe(trap.probe),
                    return_address,
                    in_interrupt: graph.layout.in_interrupt(&cpu),
                    plain_key: None,
                });
                recipe = rule.recipe;
            }
            Edge::Exit(exit) => {
                let step_shows_the_rest = branch_source == Some(Source::Step) && cpu.is_stepped();
                let returns_to =
                    kernel.arch().has_link_register().then(|| core.target.return_address(vcpu, slot)).flatten();
                kind = if step_shows_the_rest { HitKind::ExitBegins } else { HitKind::Exit(Origin::Probe, returns_to) };
                recipe = core.table.recipes().for_exit(exit);
            }
        }
        core.target.fetch(vcpu, trap.point, recipe, &mut self.fetched);

        let Fetched { words, emitted } = &self.fetched;
        let hit = Hit { cpu: cpu.index(), time: trap.time, slot, task, kind, recipe, words, emitted };
        let needs_return = core.recorder.record(&core.table, &hit);
        let has_unseen_return = core.arming.mode() == Mode::Traps
            && matches!(trap.edge, Edge::Entry { function, .. } if core.table.rule(function).has_unseen_return);
        let has_exit_probes = (kernel.exits().is_some() && !has_unseen_return) || kernel.probing() == Probing::Emulated;
        !needs_return || has_exit_probes || core.target.swap_return_address(vcpu, slot)
    }

    /// Arms or lifts probes after a trap at an entry or an exit. `before` is how the graph stood before the trap.
    pub fn adjust_arming<T: Target>(
        &mut self,
        core: &mut Core<'_, T>,
        probe: ProbeId,
        before: GraphProgress,
    ) -> Result<(), T::Error> {
        if core.arming.mode() != Mode::Traps {
            return Ok(());
        }
        let is_inside_call = core.recorder.graph.builder.any_open();
        let graph_has_changed = GraphProgress::of(core) != before;
        if is_inside_call && graph_has_changed {
            arming::arm_for_call(core)?;
        }
        let was_useful = is_inside_call && (graph_has_changed || !self.is_below_depth_limit(core, probe));
        arming::count_trap(core, probe, was_useful);
        Ok(())
    }

    /// Says whether the depth limit keeps this probe from showing anything until one of the open calls returns.
    fn is_below_depth_limit<T: Target>(&mut self, core: &Core<'_, T>, id: ProbeId) -> bool {
        let graph = &core.recorder.graph;
        let Some(probe) = core.table.get(id) else { return false };
        if !graph.has_depth_limit || graph.records_stacks || core.recorder.shadows.is_in_use {
            return false;
        }
        let code = core.recorder.code();
        let link_address = probe.address.wrapping_sub(code.slide);

        let mut is_useless_inside = |innermost: FunctionId| match (probe.role, code.kernel.exits()) {
            (Role::Entry(function), _) => core.table.rule(function).mark.is_none(),
            (Role::Exit(_), Some(exits)) if innermost.index() < code.kernel.functions().count() => {
                let own_exits = self.exits_by_function.entry(innermost).or_insert_with(|| {
                    Some(exits.reachable_from([innermost])).filter(|sites| sites.len() <= MAX_LISTED_EXITS)
                });
                own_exits.as_ref().is_some_and(|sites| sites.iter().all(|site| site.address != link_address))
            }
            _ => false,
        };
        graph
            .builder
            .sites_at_max_depth()
            .all(|innermost| innermost.is_some_and(|site| is_useless_inside(FunctionId(site))))
    }
}

/// Enough of the graph's state to tell whether a trap has opened or closed a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct GraphProgress {
    open_frames: usize,
    calls: u64,
}

impl GraphProgress {
    pub fn of<T>(core: &Core<'_, T>) -> Self {
        let graph = &core.recorder.graph;
        Self { open_frames: graph.builder.open_frames(), calls: graph.sink.output.counts().calls }
    }
}
