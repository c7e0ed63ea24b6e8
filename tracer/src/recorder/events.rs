//! Makes the kernel's events from what their probes have read.

use std::sync::OnceLock;

use guestgraph_graph::Kind;
use guestgraph_graph::builder::Position;
use guestgraph_graph::value::{Schema, SchemaId};
use guestgraph_guest::FunctionId;
use guestgraph_values::{ReadId, Reader};
use rustc_hash::FxHashMap;

use super::graph::Graph;
use crate::target::ProbeId;

/// How one site gives one event.
#[derive(Clone)]
pub struct Reading {
    /// What [`Events::add_schema`] has returned.
    pub schema: usize,
    pub readers: Vec<Reader>,
}

impl Reading {
    fn add_reads(&self, reads: &mut Vec<ReadId>) {
        self.readers.iter().for_each(|reader| reader.add_reads(reads));
    }
}

/// The events at the ends of single system calls.
#[derive(Clone)]
pub struct SyscallExits {
    pub number: ReadId,
    pub is_compat: ReadId,
    pub by_number: FxHashMap<u64, Reading>,
}

/// A tracepoint of the scheduler's whose first argument is a task, and of which the trace gets only that task's pid.
#[derive(Clone, Copy, PartialEq)]
pub enum TaskEvent {
    /// The running task, or an interrupt in it, wakes that task.
    Wakeup,
    /// The running task starts that task.
    NewTask,
}

impl TaskEvent {
    pub(crate) const ALL: [Self; 2] = [Self::Wakeup, Self::NewTask];

    /// Returns the tracepoint's name. `sched_wakeup` would not do, since that can fire on the CPU of the task that is woken.
    pub fn tracepoint(self) -> &'static str {
        match self {
            Self::Wakeup => "sched:sched_waking",
            Self::NewTask => "sched:sched_wakeup_new",
        }
    }
}

/// The events that a probe inside a function gives.
#[derive(Clone, Default)]
pub struct InnerReadings {
    /// This has the read for the other task's pid.
    pub of_task: Option<(TaskEvent, ReadId)>,
    pub always: Option<Reading>,
    pub by_syscall: Option<SyscallExits>,
}

impl InnerReadings {
    pub fn reads(&self) -> Vec<ReadId> {
        let mut reads = Vec::from_iter(self.by_syscall.iter().flat_map(|exits| [exits.number, exits.is_compat]));
        let of_syscalls = self.by_syscall.iter().flat_map(|exits| exits.by_number.values());
        self.always.iter().chain(of_syscalls).for_each(|reading| reading.add_reads(&mut reads));
        reads.extend(self.of_task.map(|(_, pid)| pid).filter(|pid| !reads.contains(pid)));
        reads
    }
}

/// An event at a function's entry, and a read that has to be 0 for it to occur.
pub type EntryReading = (Reading, Option<ReadId>);

/// The schemas that have been planned. Each goes into the trace when its event first occurs.
#[derive(Default)]
struct Schemas {
    all: Vec<(Schema, OnceLock<SchemaId>)>,
    /// The indices of those that have each name.
    by_name: FxHashMap<String, Vec<usize>>,
}

#[derive(Default)]
pub struct Events {
    schemas: Schemas,
    at_entries: FxHashMap<FunctionId, Vec<EntryReading>>,
    at_probes: FxHashMap<ProbeId, InnerReadings>,
}

impl Events {
    /// Forgets which probes give events.
    pub fn clear(&mut self) {
        self.at_entries.clear();
        self.at_probes.clear();
    }

    /// Returns the index of `schema`, which is the same for equal ones.
    pub fn add_schema(&mut self, schema: Schema) -> usize {
        let Schemas { all, by_name } = &mut self.schemas;
        let namesakes = by_name.entry(schema.name.clone()).or_default();
        namesakes.iter().copied().find(|&index| all[index].0 == schema).unwrap_or_else(|| {
            namesakes.push(all.len());
            all.push((schema, OnceLock::new()));
            all.len() - 1
        })
    }

    pub fn set_at_entry(&mut self, function: FunctionId, readings: Vec<EntryReading>) {
        self.at_entries.insert(function, readings);
    }

    pub fn set_at_probe(&mut self, probe: ProbeId, readings: InnerReadings) {
        self.at_probes.insert(probe, readings);
    }

    /// Adds to `reads` those of the events at the entry of `function`.
    pub fn add_reads_at_entry(&self, function: FunctionId, reads: &mut Vec<ReadId>) {
        for (reading, unless) in self.at_entries.get(&function).into_iter().flatten() {
            reads.extend(unless.filter(|read| !reads.contains(read)));
            reading.add_reads(reads);
        }
    }

    /// Records the events at a function's entry, from the hit that was parsed last.
    pub fn function_entered(&self, graph: &mut Graph<'_>, at: &Position, function: FunctionId) {
        for (reading, unless) in self.at_entries.get(&function).into_iter().flatten() {
            if unless.is_none_or(|read| graph.sink.data.number(read) == Some(0)) {
                self.schemas.record(graph, at, reading);
            }
        }
    }

    /// Does the same for a probe inside a function.
    pub fn probe_hit(&self, graph: &mut Graph<'_>, at: &Position, probe: ProbeId) {
        let Some(InnerReadings { of_task, always, by_syscall }) = self.at_probes.get(&probe) else { return };
        // A pause does not apply, since what is paused may wake or start a task that is not.
        match of_task.map(|(event, pid)| (event, graph.sink.data.number(pid))) {
            Some((TaskEvent::Wakeup, Some(pid))) => graph.note_wakeup(at, pid as u32),
            Some((TaskEvent::NewTask, Some(pid))) => graph.note(at, Kind::NewTask(pid as u32)),
            Some((_, None)) => graph.sink.output.note_lost_hit(at.cpu),
            None => {}
        }
        let data = &graph.sink.data;
        let native = by_syscall.as_ref().filter(|exits| data.number(exits.is_compat) == Some(0));
        let of_syscall = native.and_then(|exits| exits.by_number.get(&data.number(exits.number)?));
        for reading in always.iter().chain(of_syscall) {
            self.schemas.record(graph, at, reading);
        }
    }
}

impl Schemas {
    fn record(&self, graph: &mut Graph<'_>, at: &Position, reading: &Reading) {
        if graph.mutes(at.cpu) {
            return;
        }
        let (schema, id) = &self.all[reading.schema];
        if !graph.selected.events.contains(&schema.name) {
            graph.selected.events.insert(schema.name.clone());
        }
        let id = *id.get_or_init(|| graph.sink.output.writer().define_event(schema.clone()));
        let values = graph.sink.read_values(&reading.readers);
        graph.note(at, Kind::Occurrence(id, values));
    }
}
