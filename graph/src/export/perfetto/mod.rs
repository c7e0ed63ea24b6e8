//! Perfetto's protobuf format: a track of slices for each task, and a track for each vCPU that says which task it ran.

mod schema;

use std::io::{self, BufWriter, Write};

use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use self::schema::{Annotation, EventName, Interned, Packet, Thread, Track, TrackEvent};
use crate::text::{printable, task_name};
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
    slices: u64,
}

fn task_track_id(task: TaskId) -> u64 {
    (1 << 32) | u64::from(task.0)
}

fn cpu_track_id(cpu: u16) -> u64 {
    1 + u64::from(cpu)
}

fn text_annotation(name: &str, text: &str) -> Annotation {
    Annotation { name: name.into(), text: Some(printable(text).into()), number: None }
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
        self.write_track_event(time, TrackEvent { kind: schema::SLICE_BEGIN, track, name, annotations: Vec::new() })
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

    fn write_kernel_event(&mut self, moment: &Moment, event: &Event) -> io::Result<()> {
        let annotations = event.fields.iter().map(|(name, field)| match field {
            Field::Number(number) => Annotation { name: name.clone(), number: Some(*number), text: None },
            Field::Text(text) => text_annotation(name, text),
        });
        self.describe_task(moment.task, moment.identity)?;
        let instant = TrackEvent {
            kind: schema::INSTANT,
            track: task_track_id(moment.task),
            name: self.intern(&event.name)?,
            annotations: annotations.collect(),
        };
        self.write_track_event(moment.time, instant)
    }
}

impl Visitor for Exporter<'_> {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.describe_task(call.task, call.identity)?;
        self.begin_cpu_slice(call.cpu, call.start, call.task, call.identity)?;
        let name = self.intern_function(call.function)?;
        let arguments = call.arguments.iter().flat_map(|words| self.symbols.show_arguments(call.function, words));
        let annotations = arguments.map(|(name, value)| text_annotation(&name, &value)).collect();
        let track = task_track_id(call.task);
        self.write_track_event(call.start, TrackEvent { kind: schema::SLICE_BEGIN, track, name, annotations })
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let mut annotations = Vec::new();
        if let Some(result) = close.result.and_then(|word| self.symbols[call.function].show_result(word)) {
            annotations.push(text_annotation("ret", &result));
        }
        match close.ending {
            Ending::Returned => {}
            Ending::Open => annotations.push(text_annotation("end", "still open")),
            Ending::Inferred | Ending::TaskExited => annotations.push(text_annotation("end", "inferred")),
        }
        let end = call.start.plus(close.duration);
        let track = task_track_id(call.task);
        self.write_track_event(end, TrackEvent { kind: schema::SLICE_END, track, name: 0, annotations })?;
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
            Note::Event(moment, event) => self.write_kernel_event(moment, event)?,
            Note::TaskExit(task) => {
                self.tasks.remove(&task);
            }
            _ => {}
        }
        Ok(())
    }
}
