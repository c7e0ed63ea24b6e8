//! Turns hits into the trace's records. [`Recorder::record`] is the one place that handles an entry or an exit, whether
//! a trap, a target's buffer or a branch record delivered it.

mod cache;
pub mod events;
pub mod graph;
mod lanes;
pub mod shadow;
mod sink;
pub mod tasks;

use std::sync::Arc;

use guestgraph_graph::branch::Source;
use guestgraph_graph::builder::{EncodedCall, Entry, Position, Sink};
use guestgraph_graph::{Identity, Origin};
use guestgraph_guest::FunctionId;

use self::cache::{CachedCall, CallCache};
use self::events::Events;
use self::graph::{Graph, HitPoint};
use self::lanes::LaneCaches;
use self::shadow::ShadowStacks;
pub use self::sink::RecorderSink;
use crate::capture::Capture;
use crate::code::Code;
use crate::output::Output;
use crate::plan::{Policy, Role, Rule, TaskMark};
use crate::probes::ProbeTable;
use crate::recipes::{Fetch, RecipeId};
use crate::symbolizer::{ExitExtras, unshared};
use crate::target::{Callee, EntryHit, Hit, HitKind, HitTask, ProbeId};

pub struct Recorder<'k> {
    pub graph: Graph<'k>,
    pub shadows: ShadowStacks,
    events: Arc<Events>,
    cache: CallCache,
    /// This is empty until the first fork.
    lane_caches: Vec<LaneCaches>,
    /// Once recording has stopped, hits that are still on their way are dropped.
    pub is_stopped: bool,
    /// How many units of the target's buffers made no sense.
    corrupt_units: u64,
}

/// A function that is being entered, as the probe table knows it.
#[derive(Clone, Copy)]
struct Function {
    id: FunctionId,
    rule: Rule,
    origin: Origin,
}

impl<'k> Recorder<'k> {
    pub fn new(graph: Graph<'k>, cpu_count: u16) -> Self {
        Self {
            graph,
            shadows: ShadowStacks::new(cpu_count),
            events: Arc::default(),
            cache: CallCache::default(),
            lane_caches: Vec::new(),
            is_stopped: false,
            corrupt_units: 0,
        }
    }

    #[inline(always)]
    pub fn output(&mut self) -> &mut Output {
        &mut self.graph.sink.output
    }

    pub fn code(&self) -> &Code<'k> {
        self.graph.sink.code()
    }

    /// Lets modules be added or removed, after which an address may mean another function.
    pub fn code_mut(&mut self) -> &mut Code<'k> {
        self.cache.clear();
        self.lane_caches.clear();
        self.graph.sink.code_mut()
    }

    pub fn events_mut(&mut self) -> &mut Events {
        unshared(&mut self.events)
    }

    /// Returns what is planned for calls together with what is planned for events, and the code that both are in.
    pub fn plans_mut(&mut self) -> (&Code<'k>, &mut Capture<'k>, &mut Events) {
        let (code, capture) = self.graph.sink.code_and_capture();
        (code, capture, unshared(&mut self.events))
    }

    pub fn corrupt_units(&self) -> u64 {
        self.corrupt_units
    }

    /// Records a hit. Returns whether it has entered a frame whose return must be seen.
    #[inline(always)]
    pub fn record(&mut self, table: &ProbeTable, hit: &Hit<'_>) -> bool {
        if self.is_stopped {
            return false;
        }
        match hit.kind {
            HitKind::Entry(entry) => return self.record_entry(table, hit, entry),
            HitKind::Exit(origin, returns_to) => self.record_exit(table, hit, origin, returns_to),
            HitKind::ExitBegins => self.record_start_of_exit(table, hit),
            HitKind::Event(probe) => self.record_events(table, hit, probe),
        }
        false
    }

    #[inline(always)]
    fn record_entry(&mut self, table: &ProbeTable, hit: &Hit<'_>, entry: EntryHit) -> bool {
        let Some(function) = resolve(table, entry.callee) else {
            self.note_corruption(hit.cpu, 1);
            return false;
        };
        let rule = function.rule;
        let needs_number = rule.begins_recording() || rule.has_events;
        let Some(at) = self.place(table.policy(), hit, function.origin, rule.mark, needs_number) else { return false };
        let has_data = !hit.emitted.is_empty() || rule.has_events;
        let has_values = has_data && (needs_number || self.graph.builder.is_inside_root(at.task));
        if has_values {
            self.graph.sink.parse(table.recipes(), hit);
            if rule.has_events {
                self.events.function_entered(&mut self.graph, &at, function.id);
            }
        }
        let arguments = (!hit.words.is_empty()).then_some(hit.words);
        let has_opened = self.open_frame(at, function, entry, arguments, has_values);
        let is_only_followed = rule.is_followed && !rule.is_standalone && !self.graph.builder.is_inside_root(at.task);
        if (has_opened && !is_only_followed) || rule.is_root {
            self.graph.selected.note_call(function.id, self.graph.sink.code());
        }
        if has_opened && let Some(key) = entry.plain_key {
            self.cache_call(table, key, function, entry.return_address);
        }
        has_opened
    }

    /// Returns whether a frame was opened. While recording is paused, frames still open without being shown, so that the
    /// nesting is right afterwards.
    #[inline(always)]
    fn open_frame(
        &mut self,
        at: Position,
        function: Function,
        entry: EntryHit,
        arguments: Option<&[u64]>,
        has_values: bool,
    ) -> bool {
        let graph = &mut self.graph;
        let is_muted = graph.mutes(at.cpu);
        let code = graph.sink.code();
        let mut return_address = entry.return_address;
        if code.is_guest_return_hook(return_address) {
            // This is a tail call from a function that the guest itself traces.
            return_address = graph.builder.return_address(&at).unwrap_or(return_address);
        }
        let cpu = graph.cpu(at.cpu);
        let rule = function.rule;
        let entry = Entry {
            at,
            site: function.id.0,
            return_address,
            identity: cpu.identity,
            irq: entry.in_interrupt || rule.is_interrupt_only || code.is_interrupt_text(return_address),
            root: rule.is_root,
            shown: rule.is_shown && !is_muted,
            alone: rule.is_standalone && !is_muted,
            followed: rule.is_followed,
            origin: function.origin,
            arguments,
            has_values,
        };
        graph.builder.enter(&entry, &mut graph.sink)
    }

    fn cache_call(&mut self, table: &ProbeTable, key: u64, function: Function, return_address: u64) {
        let rule = function.rule;
        let code = self.graph.sink.code();
        if !rule.is_shown || rule.mark.is_some() || rule.has_events || code.is_guest_return_hook(return_address) {
            return;
        }
        let is_always_interrupt = rule.is_interrupt_only || code.is_interrupt_text(return_address);
        let (sink, site) = (&mut self.graph.sink, function.id.0);
        let symbols = (sink.function(site), sink.caller(return_address));
        let Some(call) = EncodedCall::new(site, return_address, rule.is_root, symbols, sink.output.writer()) else {
            return;
        };
        self.cache.revalidate(table.generation());
        self.cache.insert(CachedCall { key, is_always_interrupt, call });
    }

    #[inline(always)]
    fn record_exit(&mut self, table: &ProbeTable, hit: &Hit<'_>, origin: Origin, returns_to: Option<u64>) {
        let Some(mut at) = self.place(table.policy(), hit, origin, None, false) else { return };
        // The guest's own tracers change where a function returns to.
        if let Some(address) = returns_to.filter(|&address| !self.code().is_guest_return_hook(address)) {
            at.slot = self.graph.builder.slot_of_return(&at, address);
        }
        if matches!(hit.task, HitTask::Known { .. }) {
            self.graph.record_rename(&at);
        }
        if hit.recipe == RecipeId::PLAIN {
            self.graph.builder.exit(&at, &mut self.graph.sink);
        } else {
            self.record_exit_with_values(table, hit, at);
        }
    }

    #[inline]
    fn record_exit_with_values(&mut self, table: &ProbeTable, hit: &Hit<'_>, at: Position) {
        let fetches = &table.recipes().get(hit.recipe).fetches;
        let word = |wanted| fetches.iter().zip(hit.words).find(|&(&fetch, _)| fetch == wanted).map(|(_, &word)| word);
        let Graph { builder, sink, .. } = &mut self.graph;
        let extras = ExitExtras {
            site: word(Fetch::Site).filter(|&site| site != 0),
            has_data: !hit.emitted.is_empty() && builder.innermost(at.task).is_some_and(|(_, slot)| slot <= at.slot),
        };
        if extras.has_data {
            sink.parse(table.recipes(), hit);
        }
        sink.exit_extras = (extras.has_data || extras.site.is_some()).then_some(extras);
        builder.exit(&Position { result: word(Fetch::Result), ..at }, sink);
        sink.exit_extras = None;
    }

    fn record_start_of_exit(&mut self, table: &ProbeTable, hit: &Hit<'_>) {
        let Some(at) = self.place(table.policy(), hit, Origin::Probe, None, false) else { return };
        self.graph.builder.begin_exit(&at);
    }

    #[inline(never)]
    fn record_events(&mut self, table: &ProbeTable, hit: &Hit<'_>, probe: ProbeId) {
        let point = HitPoint { time: hit.time, cpu: hit.cpu, slot: hit.slot };
        let Some(at) = self.find_task(point, hit.task, None, true) else { return };
        self.graph.sink.parse(table.recipes(), hit);
        self.events.probe_hit(&mut self.graph, &at, probe);
    }

    /// Finds the task of a point, and gives it a number if `needs_number` is set. `mark` is that of the function that
    /// is being entered there. Returns `None` if the task has no number, since it then has no open call.
    #[inline(always)]
    pub fn find_task(
        &mut self,
        point: HitPoint,
        task: HitTask,
        mark: Option<TaskMark>,
        needs_number: bool,
    ) -> Option<Position> {
        match task {
            HitTask::Known { location, identity } => {
                let at = self.graph.observe_task(point, &location, mark, needs_number)?;
                self.graph.set_identity(&at, location.task, identity);
                Some(at)
            }
            HitTask::ByStack { other_stack } => self.graph.infer_task(point, other_stack),
            HitTask::Unchanged { stack } => Some(point.in_task(self.graph.cpu(point.cpu).task()?, stack)),
        }
    }

    /// Finds the task of an entry or an exit, and keeps the frames that branch records opened in step with it.
    #[inline(always)]
    fn place(
        &mut self,
        policy: &Policy,
        hit: &Hit<'_>,
        origin: Origin,
        mark: Option<TaskMark>,
        needs_number: bool,
    ) -> Option<Position> {
        let point = HitPoint { time: hit.time, cpu: hit.cpu, slot: hit.slot };
        if self.shadows.is_in_use {
            self.place_among_branches(policy, hit, point, origin, mark, needs_number)
        } else {
            self.find_task(point, hit.task, mark, needs_number)
        }
    }

    #[inline(never)]
    fn place_among_branches(
        &mut self,
        policy: &Policy,
        hit: &Hit<'_>,
        point: HitPoint,
        origin: Origin,
        mark: Option<TaskMark>,
        needs_number: bool,
    ) -> Option<Position> {
        let cpu = self.graph.cpu(hit.cpu);
        let previous = cpu.latest;
        // Every branch record is filed under its task.
        let needs_number = needs_number || origin == Origin::Branch || cpu.branch_source.is_some();
        let at = self.find_task(point, hit.task, mark, needs_number)?;

        if origin == Origin::Probe {
            let return_address = match hit.kind {
                HitKind::Entry(entry) => Some(entry.return_address),
                _ => None,
            };
            self.shadows.probe_hit(&mut self.graph, &at, return_address);
        } else if let Some(previous) = previous
            && previous.task != at.task
            && !self.sees_every_task_resume(policy)
        {
            self.graph.builder.lose_branches(&Position { time: at.time, ..previous }, &mut self.graph.sink);
        }
        Some(at)
    }

    /// Says whether a task that has been switched out cannot run again unnoticed.
    fn sees_every_task_resume(&self, policy: &Policy) -> bool {
        let steps_everything = || self.graph.cpus.iter().all(|cpu| cpu.branch_source == Some(Source::Step));
        policy.sees_switches || (!policy.is_focused && steps_everything())
    }

    fn note_corruption(&mut self, cpu: u16, units: u64) {
        self.corrupt_units += units;
        self.output().note_lost_hit(cpu);
    }

    /// Returns the last hit of the running task, if nothing about the vCPU calls for more than the cache can do.
    #[inline(always)]
    fn start_of_plain_hits(&self, cpu: u16, task_address: u64, identity: Option<Identity>) -> Option<Position> {
        let state = self.graph.cpu(cpu);
        let is_same_task = state.task_address == task_address && state.identity_as_read == identity;
        let needs_attention =
            self.is_stopped || self.shadows.is_in_use || self.graph.tasks.any_exiting() || state.is_muted();
        state.latest.filter(|_| is_same_task && !needs_attention)
    }
}

/// Returns `None` for a probe that is no entry probe, which only a corrupt buffer can name.
#[inline(always)]
fn resolve(table: &ProbeTable, callee: Callee) -> Option<Function> {
    let (id, origin) = match callee {
        Callee::Branch(function) => (function, Origin::Branch),
        Callee::Probe(probe) => match table.get(probe)?.role {
            Role::Entry(function) => (function, Origin::Probe),
            _ => return None,
        },
    };
    Some(Function { id, rule: table.rule(id), origin })
}
