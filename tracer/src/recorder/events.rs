//! Makes the kernel's events from the words that their probes fetched.

use guestgraph_graph::builder::Position;
use guestgraph_graph::{Event, Field, Identity, Kind, TaskId};
use guestgraph_guest::events::{EventId, Fetched, Occurrence, PendingReturn, Source, Value};
use rustc_hash::FxHashMap;

use super::graph::{Graph, outside_frames};
use crate::plan::Policy;
use crate::target::{Hit, KernelMemory, stored_identity};

/// Calls that never return would otherwise pile up.
const MAX_PENDING_RETURNS: usize = 1 << 16;

/// A call whose return is an event.
struct AwaitedReturn {
    task: TaskId,
    event: EventId,
    pending: PendingReturn,
}

pub struct Events<'k> {
    sources: &'k [Source],
    memory: KernelMemory,
    /// For each vCPU, whether it last entered the scheduler to preempt a task.
    is_preempting: Vec<bool>,
    /// By the slot of the call's frame.
    pending_returns: FxHashMap<u64, AwaitedReturn>,
}

impl<'k> Events<'k> {
    pub fn new(sources: &'k [Source], memory: KernelMemory, cpu_count: u16) -> Self {
        Self { sources, memory, is_preempting: vec![false; cpu_count.into()], pending_returns: FxHashMap::default() }
    }

    #[inline(always)]
    pub fn awaits_any_return(&self) -> bool {
        !self.pending_returns.is_empty()
    }

    #[inline(always)]
    pub fn awaits_return_at(&self, slot: u64) -> bool {
        self.awaits_any_return() && self.pending_returns.contains_key(&slot)
    }

    /// Returns `None` for words that cannot be this source's, which a corrupt buffer can give.
    fn decode<'a>(&self, event: EventId, words: &'a [u64]) -> Option<Fetched<'a>>
    where
        'k: 'a,
    {
        self.sources.get(event.index())?.decode(words)
    }

    fn occurrence(&self, fetched: &Fetched<'_>, cpu: u16) -> Option<Occurrence> {
        fetched.at_entry(self.is_preempting[usize::from(cpu)], &self.memory)
    }

    /// Takes the hit's event if it is about a task that the vCPU is leaving or has just left, and says whether it has.
    pub fn take_if_context_switch(
        &mut self,
        graph: &mut Graph<'_>,
        policy: &Policy,
        hit: &Hit<'_>,
        event: EventId,
        words: &[u64],
    ) -> bool {
        let Some(fetched) = self.decode(event, words) else { return false };
        if let Some(is_preempting) = fetched.preempts() {
            self.is_preempting[usize::from(hit.cpu)] = is_preempting;
            graph.tasks.set_awaits_switch_event(hit.cpu, true);
            return true;
        }

        let Some(previous) = fetched.previous_task() else { return false };
        graph.tasks.set_awaits_switch_event(hit.cpu, false);
        let Some(task) = graph.tasks.with_address(previous.task) else { return false };
        let Some(occurrence) = self.occurrence(&fetched, hit.cpu) else { return false };
        let identity = graph.whole_identity(Some(task), previous.task, stored_identity(previous.identity));
        emit_as(graph, policy, &outside_frames(hit.time, hit.cpu, task), Some(identity), occurrence);
        true
    }

    /// Records the event at a function's entry, and starts to wait for the one at its return if that is wanted.
    pub fn function_entered(
        &mut self,
        graph: &mut Graph<'_>,
        policy: &Policy,
        at: &Position,
        event: EventId,
        words: &[u64],
    ) {
        let Some(fetched) = self.decode(event, words) else { return };
        let Some(occurrence) = self.occurrence(&fetched, at.cpu) else { return };
        emit_event(graph, policy, at, occurrence);

        if self.sources[event.index()].names().exit.is_some_and(|name| policy.wants_event(name)) {
            if self.pending_returns.len() >= MAX_PENDING_RETURNS {
                self.pending_returns.clear();
                graph.sink.output.note_lost_hit(at.cpu);
            }
            // An inline exit does not say which task makes it.
            graph.builder.name_task(at, graph.identity_at(at), &mut graph.sink);
            self.pending_returns
                .insert(at.slot, AwaitedReturn { task: at.task, event, pending: fetched.pending_return() });
        }
    }

    /// Records the event at a function's return, if one is waiting for this frame.
    #[inline(never)]
    pub fn function_returned(&mut self, graph: &mut Graph<'_>, policy: &Policy, at: &Position, result: Option<u64>) {
        let Some(awaited) = self.pending_returns.remove(&at.slot) else { return };
        if awaited.task != at.task {
            return;
        }
        match self.sources[awaited.event.index()].at_return(awaited.pending, result) {
            Some(occurrence) => emit_event(graph, policy, at, occurrence),
            None => graph.sink.output.note_lost_hit(at.cpu),
        }
    }
}

/// Records an event of the running task's, if it is wanted.
pub fn emit_event(graph: &mut Graph<'_>, policy: &Policy, at: &Position, occurrence: Occurrence) {
    let identity = graph.identity_at(at);
    emit_as(graph, policy, at, identity, occurrence);
}

fn emit_as(graph: &mut Graph<'_>, policy: &Policy, at: &Position, identity: Option<Identity>, occurrence: Occurrence) {
    if !policy.wants_event(occurrence.name) || graph.mutes(at.cpu) {
        return;
    }
    graph.selected.events.insert(occurrence.name);
    let to_field = |(name, value): (&str, Value)| match value {
        Value::Number(number) => (name.into(), Field::Number(number)),
        Value::Text(text) => (name.into(), Field::Text(text)),
    };
    let event = Event {
        name: occurrence.name.into(),
        fields: occurrence.fields.into_iter().map(to_field).collect(),
        text: occurrence.text,
    };
    graph.builder.add_record(at, identity, Kind::Event(Box::new(event)), &mut graph.sink);
}
