//! Perfetto's protobuf: a track of slices for each task, and one for each vCPU that says which task it ran.

use std::io::{self, BufWriter, Write};

use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use self::schema::{Annotation, EventName, Interned, Packet, Thread, Track, TrackEvent};
use crate::text::{printable, task_name};
use crate::{
    Call, Close, Ending, Error, Field, Identity, Nanos, Note, Selection, Symbols, TaskId, Trace, Visitor, walk,
};

/// The web viewer has about 2 GB of memory, which more slices than this are likely to use up.
pub const WEB_VIEWER_SLICES: u64 = 10_000_000;

/// Perfetto's messages, with only the fields that are used.
mod schema {
    pub const BEGIN: i32 = 1;
    pub const END: i32 = 2;
    pub const INSTANT: i32 = 3;
    pub const STATE_CLEARED: u32 = 1;
    pub const NEEDS_STATE: u32 = 2;

    #[derive(prost::Message)]
    pub struct Packet {
        #[prost(uint64, optional, tag = "8")]
        pub timestamp: Option<u64>,
        #[prost(uint32, tag = "10")]
        pub sequence: u32,
        #[prost(message, optional, tag = "11")]
        pub event: Option<TrackEvent>,
        #[prost(message, optional, tag = "12")]
        pub interned: Option<Interned>,
        #[prost(uint32, tag = "13")]
        pub flags: u32,
        #[prost(message, optional, tag = "60")]
        pub track: Option<Track>,
    }

    #[derive(prost::Message)]
    pub struct TrackEvent {
        #[prost(message, repeated, tag = "4")]
        pub annotations: Vec<Annotation>,
        #[prost(int32, tag = "9")]
        pub kind: i32,
        #[prost(uint64, tag = "10")]
        pub name: u64,
        #[prost(uint64, tag = "11")]
        pub track: u64,
    }

    #[derive(prost::Message)]
    pub struct Annotation {
        #[prost(int64, optional, tag = "4")]
        pub number: Option<i64>,
        #[prost(string, optional, tag = "6")]
        pub text: Option<String>,
        #[prost(string, tag = "10")]
        pub name: String,
    }

    #[derive(prost::Message)]
    pub struct Interned {
        #[prost(message, repeated, tag = "2")]
        pub names: Vec<EventName>,
    }

    #[derive(prost::Message)]
    pub struct EventName {
        #[prost(uint64, tag = "1")]
        pub id: u64,
        #[prost(string, tag = "2")]
        pub name: String,
    }

    #[derive(prost::Message)]
    pub struct Track {
        #[prost(uint64, tag = "1")]
        pub id: u64,
        #[prost(string, optional, tag = "2")]
        pub name: Option<String>,
        #[prost(message, optional, tag = "4")]
        pub thread: Option<Thread>,
    }

    #[derive(prost::Message)]
    pub struct Thread {
        #[prost(uint32, tag = "1")]
        pub pid: u32,
        #[prost(uint32, tag = "2")]
        pub tid: u32,
        #[prost(string, tag = "5")]
        pub name: String,
    }
}

/// The task that a vCPU's track has open, and when that track last changed.
type Turn = (Option<TaskId>, u64);

struct Writer<'a> {
    out: BufWriter<&'a mut dyn Write>,
    bytes: Vec<u8>,
    symbols: &'a Symbols,
    /// By symbol; 0 until it is used.
    function_names: Vec<u64>,
    names: FxHashMap<String, u64>,
    /// Each task's name so far, and whether its track is a thread's. Perfetto takes a pid to name one thread.
    tasks: FxHashMap<TaskId, (Option<Identity>, bool)>,
    pids: FxHashSet<u32>,
    cpus: FxHashMap<u16, Turn>,
    slices: u64,
}

fn task_track(task: TaskId) -> u64 {
    1 << 32 | u64::from(task.0)
}

fn cpu_track(cpu: u16) -> u64 {
    1 + u64::from(cpu)
}

fn text(name: &str, text: &str) -> Annotation {
    Annotation { name: name.into(), text: Some(printable(text).into()), number: None }
}

impl Writer<'_> {
    fn put(&mut self, packet: Packet) -> io::Result<()> {
        // A trace is its packets, each as field 1.
        self.bytes.clear();
        self.bytes.push(0x0a);
        Packet { sequence: 1, ..packet }.encode_length_delimited(&mut self.bytes)?;
        self.out.write_all(&self.bytes)
    }

    fn intern(&mut self, name: &str) -> io::Result<u64> {
        if let Some(&id) = self.names.get(name) {
            return Ok(id);
        }
        let id = self.names.len() as u64 + 1;
        self.names.insert(name.into(), id);
        let interned = Some(Interned { names: vec![EventName { id, name: printable(name).into() }] });
        self.put(Packet { interned, flags: schema::NEEDS_STATE, ..Packet::default() }).map(|()| id)
    }

    fn event(&mut self, time: u64, event: TrackEvent) -> io::Result<()> {
        self.slices += u64::from(event.kind != schema::END);
        self.put(Packet { timestamp: Some(time), event: Some(event), flags: schema::NEEDS_STATE, ..Packet::default() })
    }

    fn describe(&mut self, task: TaskId, identity: Option<Identity>) -> io::Result<()> {
        let is_thread = match self.tasks.get(&task) {
            Some(&(known, _)) if known == identity => return Ok(()),
            Some(&(_, is_thread)) => is_thread,
            None => identity.is_some_and(|it| it.pid != 0 && self.pids.insert(it.pid)),
        };
        self.tasks.insert(task, (identity, is_thread));
        let thread = identity.filter(|_| is_thread);
        let thread = thread.map(|it| Thread { pid: it.pid, tid: it.pid, name: printable(&it.comm.to_text()).into() });
        let name = thread.is_none().then(|| printable(&task_name(task, identity)).into());
        self.put(Packet { track: Some(Track { id: task_track(task), name, thread }), ..Packet::default() })
    }

    /// From `time` on, `cpu` runs this task, or none that is inside a call.
    fn turn(&mut self, cpu: u16, time: u64, next: Option<(TaskId, Option<Identity>)>) -> io::Result<()> {
        let (track, task) = (cpu_track(cpu), next.map(|it| it.0));
        let (last, since) = match self.cpus.get(&cpu) {
            Some(&(last, _)) if last == task => return Ok(()),
            Some(&turn) => turn,
            None => {
                let descriptor = Track { id: track, name: Some(format!("vCPU {cpu}")), thread: None };
                self.put(Packet { track: Some(descriptor), ..Packet::default() }).map(|()| (None, 0))?
            }
        };
        // Each task's times are corrected on their own.
        let time = time.max(since);
        self.cpus.insert(cpu, (task, time));
        if last.is_some() {
            self.event(time, TrackEvent { kind: schema::END, track, ..TrackEvent::default() })?;
        }
        let Some((task, identity)) = next else { return Ok(()) };
        let name = self.intern(&task_name(task, identity))?;
        self.event(time, TrackEvent { kind: schema::BEGIN, track, name, annotations: Vec::new() })
    }

    fn end_turn(&mut self, cpu: u16, time: u64, task: TaskId) -> io::Result<()> {
        if self.cpus.get(&cpu).is_some_and(|turn| turn.0 == Some(task)) { self.turn(cpu, time, None) } else { Ok(()) }
    }
}

impl Visitor for Writer<'_> {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let (symbol, index) = (&self.symbols[call.function], call.function.0 as usize);
        self.describe(call.task, call.identity)?;
        self.turn(call.cpu, call.start.0, Some((call.task, call.identity)))?;
        if self.function_names[index] == 0 {
            self.function_names[index] = self.intern(&symbol.full_name())?;
        }
        let arguments = call.arguments.iter().flat_map(|words| symbol.show_arguments(words));
        let (annotations, name) =
            (arguments.map(|(name, value)| text(name, &value)).collect(), self.function_names[index]);
        self.event(call.start.0, TrackEvent { kind: schema::BEGIN, track: task_track(call.task), name, annotations })
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let result = close.result.and_then(|word| self.symbols[call.function].show_result(word));
        let caveat = match close.ending {
            Ending::Returned => None,
            Ending::Open => Some(text("end", "still open")),
            Ending::Inferred | Ending::TaskExited => Some(text("end", "inferred")),
        };
        let (annotations, time) =
            (result.map(|it| text("ret", &it)).into_iter().chain(caveat).collect(), call.start.0 + close.duration.0);
        self.event(time, TrackEvent { kind: schema::END, track: task_track(call.task), name: 0, annotations })?;
        if call.depth == 0 { self.end_turn(close.cpu, time, call.task) } else { Ok(()) }
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        match note {
            Note::Off(at) => self.end_turn(at.cpu, at.time.0, at.task),
            Note::On(at) if at.depth > 0 && self.tasks.contains_key(&at.task) => {
                self.turn(at.cpu, at.time.0, Some((at.task, at.identity)))
            }
            Note::Event(at, event) => {
                let field = |(name, field): &(String, Field)| match field {
                    Field::Number(number) => Annotation { name: name.clone(), number: Some(*number), text: None },
                    Field::Text(words) => text(name, words),
                };
                self.describe(at.task, at.identity)?;
                let (name, annotations) = (self.intern(&event.name)?, event.fields.iter().map(field).collect());
                self.event(
                    at.time.0,
                    TrackEvent { kind: schema::INSTANT, track: task_track(at.task), name, annotations },
                )
            }
            Note::TaskExit(task) => Ok(_ = self.tasks.remove(&task)),
            _ => Ok(()),
        }
    }
}

/// Writes the selected calls and events, and says how many slices that made.
pub fn write(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<u64, Error> {
    let (symbols, out, (bytes, names, tasks, pids, cpus, slices)) =
        (trace.symbols(), BufWriter::new(out as &mut dyn Write), Default::default());
    let function_names = vec![0; symbols.iter().len()];
    let mut writer = Writer { out, bytes, symbols, function_names, names, tasks, pids, cpus, slices };
    writer.put(Packet { flags: schema::STATE_CLEARED, ..Packet::default() })?;
    walk(trace, selection, &mut writer)?;
    Vec::from_iter(writer.cpus.keys().copied()).into_iter().try_for_each(|cpu| writer.turn(cpu, 0, None))?;
    writer.out.flush()?;
    Ok(writer.slices)
}
