//! Perfetto's protobuf format: a track of slices for each task, and a track for each vCPU that says which task it ran.

mod scheduling;
mod schema;

use std::io::{self, BufWriter, Write};

use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use self::scheduling::Flows;
use self::schema::{Annotation, EventName, Interned, Packet, SystemInfo, Thread, Track, TrackEvent, Utsname};
use super::scheduler;
use crate::text::{printable, task_name};
use crate::value::{NamedValue, Occurrence};
use crate::{
    Call, Close, Ending, Error, Event, Field, Identity, Moment, Nanos, Note, Selection, SymbolId, Symbols, TaskId,
    Trace, Visitor, walk,
};

/// The web viewer has about 2 GB of memory, which more slices than this are likely to use up.
pub const WEB_VIEWER_SLICES: u64 = 10_000_000;

/// Writes the selected calls and events, and returns the number of slices that this made.
pub fn write(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<u64, Error> {
    let mut exporter = Exporter {
        out: BufWriter::new(out),
        buffer: Vec::new(),
        symbols: trace.symbols(),
        name_ids: FxHashMap::default(),
        function_name_ids: vec![None; trace.symbols().len()],
        tasks: FxHashMap::default(),
        used_pids: FxHashSet::default(),
        cpus: FxHashMap::default(),
        flows: Flows::default(),
        woken_pids: FxHashSet::default(),
        unwritten_release: trace.header().kernel_release.clone(),
        slices: 0,
    };
    exporter.write_packet(Packet { flags: schema::STATE_CLEARED, ..Packet::default() })?;
    walk(trace, selection, &mut exporter)?;
    let cpus: Vec<u16> = exporter.cpus.keys().copied().collect();
    for cpu in cpus {
        exporter.end_cpu_slice(cpu, Nanos(0))?;
    }
    exporter.out.flush()?;
    Ok(exporter.slices)
}

struct TaskTrack {
    /// The pid and name that the track was last described with.
    identity: Option<Identity>,
    /// Whether the track is a thread's. Perfetto takes a pid to mean one thread, so only a pid's first task gets one.
    is_thread: bool,
}

#[derive(Default)]
struct CpuTrack {
    /// The task whose slice is open.
    running: Option<TaskId>,
    last_change: Nanos,
}

struct Exporter<'a> {
    out: BufWriter<&'a mut dyn Write>,
    /// Scratch space for encoding a packet.
    buffer: Vec<u8>,
    symbols: &'a Symbols,
    /// The id of each name that has been interned.
    name_ids: FxHashMap<String, u64>,
    /// A cache of `name_ids`, by symbol.
    function_name_ids: Vec<Option<u64>>,
    tasks: FxHashMap<TaskId, TaskTrack>,
    used_pids: FxHashSet<u32>,
    cpus: FxHashMap<u16, CpuTrack>,
    flows: Flows,
    /// The pids that have a track for the ends of flows.
    woken_pids: FxHashSet<u32>,
    /// The kernel's release, until the first of the scheduler's events needs it.
    unwritten_release: Option<String>,
    slices: u64,
}

fn task_track_id(task: TaskId) -> u64 {
    (1 << 32) | u64::from(task.0)
}

fn cpu_track_id(cpu: u16) -> u64 {
    1 + u64::from(cpu)
}

fn wakeups_track_id(pid: u32) -> u64 {
    (2 << 32) | u64::from(pid)
}

fn text_annotation(name: &str, text: &str) -> Annotation {
    Annotation { name: name.into(), text: Some(printable(text).into()), ..Annotation::default() }
}

/// A call's values are all text, since most are flags, constants and addresses.
fn call_annotation(value: &NamedValue<'_>) -> Annotation {
    match value.field() {
        Field::Text(text) => text_annotation(&value.name, &text),
        _ => text_annotation(&value.name, &value.to_string()),
    }
}

/// Adds an annotation for a field of an event, or one for each of its parts.
fn add_annotations(annotations: &mut Vec<Annotation>, name: &str, field: &Field) {
    let plain = Annotation { name: name.into(), ..Annotation::default() };
    match field {
        Field::Number(number) => annotations.push(Annotation { number: Some(*number), ..plain }),
        Field::Unsigned(number) => annotations.push(Annotation { unsigned: Some(*number), ..plain }),
        Field::Bool(flag) => annotations.push(Annotation { flag: Some(*flag), ..plain }),
        Field::Text(text) => annotations.push(text_annotation(name, text)),
        Field::Null => annotations.push(text_annotation(name, "?")),
        Field::List(items) => {
            (0..).zip(items).for_each(|(index, item)| add_annotations(annotations, &format!("{name}[{index}]"), item));
        }
        Field::Record(members) => {
            members.iter().for_each(|(member, item)| add_annotations(annotations, &format!("{name}.{member}"), item));
        }
    }
}

impl Exporter<'_> {
    fn write_packet(&mut self, packet: Packet) -> io::Result<()> {
        self.buffer.clear();
        self.buffer.push(schema::PACKET_KEY);
        Packet { sequence: 1, ..packet }.encode_length_delimited(&mut self.buffer)?;
        self.out.write_all(&self.buffer)
    }

    fn write_track(&mut self, track: Track) -> io::Result<()> {
        self.write_packet(Packet { track: Some(track), ..Packet::default() })
    }

    fn write_track_event(&mut self, time: Nanos, event: TrackEvent) -> io::Result<()> {
        if event.kind != schema::SLICE_END {
            self.slices += 1;
        }
        let packet =
            Packet { timestamp: Some(time.0), event: Some(event), flags: schema::NEEDS_STATE, ..Packet::default() };
        self.write_packet(packet)
    }

    /// Returns the id of `name`, which is written out on its first use.
    fn intern(&mut self, name: &str) -> io::Result<u64> {
        if let Some(&id) = self.name_ids.get(name) {
            return Ok(id);
        }
        let id = self.name_ids.len() as u64 + 1;
        self.name_ids.insert(name.into(), id);
        let interned = Interned { names: vec![EventName { id, name: printable(name).into() }] };
        self.write_packet(Packet { interned: Some(interned), flags: schema::NEEDS_STATE, ..Packet::default() })?;
        Ok(id)
    }

    fn intern_function(&mut self, function: SymbolId) -> io::Result<u64> {
        if let Some(id) = self.function_name_ids[function.0 as usize] {
            return Ok(id);
        }
        let id = self.intern(&self.symbols.label(function))?;
        self.function_name_ids[function.0 as usize] = Some(id);
        Ok(id)
    }

    /// Writes the descriptor of a task's track, if the task is new or has been renamed.
    fn describe_task(&mut self, task: TaskId, identity: Option<Identity>) -> io::Result<()> {
        let is_thread = match self.tasks.get(&task) {
            Some(track) if track.identity == identity => return Ok(()),
            Some(track) => track.is_thread,
            None => identity.is_some_and(|Identity { pid, .. }| pid != 0 && self.used_pids.insert(pid)),
        };
        self.tasks.insert(task, TaskTrack { identity, is_thread });
        let mut track = Track { id: task_track_id(task), name: None, thread: None };
        match identity {
            Some(Identity { pid, comm }) if is_thread => {
                track.thread = Some(Thread { pid, tid: pid, name: printable(&comm.to_text()).into() });
            }
            _ => track.name = Some(printable(&task_name(task, identity)).into()),
        }
        self.write_track(track)
    }

    fn is_running(&self, cpu: u16, task: TaskId) -> bool {
        self.cpus.get(&cpu).is_some_and(|track| track.running == Some(task))
    }

    /// Moves a vCPU's track on to `time`, and returns the time to use. Each task's times are corrected separately, so
    /// they can go backwards on a vCPU, which a track's must not.
    fn advance_cpu(&mut self, cpu: u16, time: Nanos, running: Option<TaskId>) -> Nanos {
        let track = self.cpus.entry(cpu).or_default();
        *track = CpuTrack { running, last_change: time.max(track.last_change) };
        track.last_change
    }

    /// Shows that `cpu` runs `task` from `time` on.
    fn begin_cpu_slice(&mut self, cpu: u16, time: Nanos, task: TaskId, identity: Option<Identity>) -> io::Result<()> {
        if self.is_running(cpu, task) {
            return Ok(());
        }
        let track = cpu_track_id(cpu);
        if !self.cpus.contains_key(&cpu) {
            self.write_track(Track { id: track, name: Some(format!("vCPU {cpu}")), thread: None })?;
        }
        self.end_cpu_slice(cpu, time)?;
        let time = self.advance_cpu(cpu, time, Some(task));
        let name = self.intern(&task_name(task, identity))?;
        self.write_track_event(time, TrackEvent { kind: schema::SLICE_BEGIN, track, name, ..TrackEvent::default() })
    }

    /// Shows that from `time` on, `cpu` runs no task that is inside a call.
    fn end_cpu_slice(&mut self, cpu: u16, time: Nanos) -> io::Result<()> {
        if self.cpus.get(&cpu).is_none_or(|track| track.running.is_none()) {
            return Ok(());
        }
        let time = self.advance_cpu(cpu, time, None);
        self.write_track_event(
            time,
            TrackEvent { kind: schema::SLICE_END, track: cpu_track_id(cpu), ..TrackEvent::default() },
        )
    }

    /// Writes what Perfetto makes scheduling slices from, and ends the flow from a wake-up on the woken thread's track.
    fn write_scheduling(&mut self, moment: &Moment, event: &Event) -> io::Result<()> {
        let Some(bundle) = scheduling::bundle(moment, event) else { return Ok(()) };
        // The meaning of a task's state depends on the release.
        if let Some(release) = self.unwritten_release.take() {
            let system = SystemInfo { utsname: Some(Utsname { system: "Linux".into(), release }) };
            self.write_packet(Packet { system: Some(system), ..Packet::default() })?;
        }
        self.write_packet(Packet { ftrace: Some(bundle), ..Packet::default() })?;

        let Some(flow) = self.flows.end(event) else { return Ok(()) };
        let pid = scheduler::number(event, "next_pid").cast_unsigned();
        let track = wakeups_track_id(pid);
        if self.woken_pids.insert(pid) {
            let thread = Thread { pid, tid: pid, name: printable(scheduler::text(event, "next_comm")).into() };
            self.write_track(Track { id: track, name: None, thread: Some(thread) })?;
        }
        let name = self.intern("runs after wake-up")?;
        let instant = TrackEvent { kind: schema::INSTANT, track, name, ends_flow: Some(flow), ..TrackEvent::default() };
        self.write_track_event(moment.real_time, instant)
    }
}

impl Visitor for Exporter<'_> {
    fn event(&mut self, moment: &Moment, event: &Event, occurrence: Option<Occurrence<'_>>) -> io::Result<()> {
        let mut annotations = Vec::new();
        event.fields.iter().for_each(|(name, field)| add_annotations(&mut annotations, name, field));
        for value in occurrence.into_iter().flat_map(Occurrence::fetched) {
            add_annotations(&mut annotations, &value.name, &value.field());
        }
        annotations.extend(occurrence.and_then(Occurrence::syscall).map(|line| text_annotation("syscall", &line)));
        self.describe_task(moment.task, moment.identity)?;
        let instant = TrackEvent {
            kind: schema::INSTANT,
            track: task_track_id(moment.task),
            name: self.intern(&event.name)?,
            annotations,
            begins_flow: occurrence.and_then(|_| self.flows.begin(event)),
            ends_flow: None,
        };
        self.write_track_event(moment.time, instant)?;
        // In a trace of format 1, the scheduler's events only come close to the kernel's.
        if occurrence.is_some() { self.write_scheduling(moment, event) } else { Ok(()) }
    }

    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.describe_task(call.task, call.identity)?;
        self.begin_cpu_slice(call.cpu, call.start, call.task, call.identity)?;
        let name = self.intern_function(call.function)?;
        let annotations = self.symbols.values(call).iter().map(call_annotation).collect();
        let track = task_track_id(call.task);
        let begin = TrackEvent { kind: schema::SLICE_BEGIN, track, name, annotations, ..TrackEvent::default() };
        self.write_track_event(call.start, begin)
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let mut annotations = Vec::new();
        if let Some(result) = close.result.and_then(|word| self.symbols[call.function].show_result(word)) {
            annotations.push(text_annotation("ret", &result));
        }
        let symbol = &self.symbols[call.function];
        if !symbol.values.is_empty() || symbol.syscall.is_some() {
            let values = self.symbols.values(call);
            let arguments = symbol.syscall.as_ref().map_or(0, |syscall| syscall.arguments);
            annotations.extend(values.iter().skip(arguments).filter(|value| value.is_from_return).map(call_annotation));
            let line = symbol.syscall.as_ref().map(|syscall| syscall.line(&values, close.result));
            annotations.extend(line.map(|line| text_annotation("syscall", &line)));
        }
        match close.ending {
            Ending::Returned => {}
            Ending::Open => annotations.push(text_annotation("end", "still open")),
            Ending::Inferred | Ending::TaskExited => annotations.push(text_annotation("end", "inferred")),
        }
        let end = call.start.plus(close.duration);
        let track = task_track_id(call.task);
        self.write_track_event(
            end,
            TrackEvent { kind: schema::SLICE_END, track, annotations, ..TrackEvent::default() },
        )?;
        if call.depth == 0 && self.is_running(close.cpu, call.task) {
            self.end_cpu_slice(close.cpu, end)?;
        }
        Ok(())
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        match note {
            Note::Off(moment) if self.is_running(moment.cpu, moment.task) => {
                self.end_cpu_slice(moment.cpu, moment.time)?
            }
            Note::On(moment) if moment.depth > 0 && self.tasks.contains_key(&moment.task) => {
                self.begin_cpu_slice(moment.cpu, moment.time, moment.task, moment.identity)?;
            }
            Note::TaskExit(task) => {
                self.tasks.remove(&task);
            }
            _ => {}
        }
        Ok(())
    }
}
