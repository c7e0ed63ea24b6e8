//! One JSON object per call and event, each task's in entry order.
//!
//! A call's line needs its end, and comes before the lines of its callees, so those must wait. To keep that wait
//! short, a first pass notes the ends of the few calls with very many callees; their lines can be written at once.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io::{self, BufWriter, Write};

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::{
    Call, Close, Ending, Error, Event, Field, Moment, Nanos, Note, Origin, Selection, Symbols, TaskId, Trace, Visitor,
    walk,
};

/// The most lines that one task keeps waiting.
const WINDOW: u64 = 4096;

/// Writes the selected calls of `trace` to `out`.
pub fn write(trace: &Trace, selection: &Selection, out: &mut dyn Write) -> Result<(), Error> {
    let mut large = LargeCalls::default();
    walk(trace, selection, &mut large)?;
    let mut lines =
        Lines { symbols: trace.symbols(), large: large.ends, tasks: FxHashMap::default(), out: BufWriter::new(out) };
    walk(trace, selection, &mut lines)?;
    Ok(lines.out.flush()?)
}

/// Numbers a task's calls in entry order, and knows the numbers of the open ones.
#[derive(Default)]
struct Numbering {
    entered: u64,
    open: Vec<u64>,
}

impl Numbering {
    fn enter(&mut self) {
        self.open.push(self.entered);
        self.entered += 1;
    }

    /// How many calls the one that now ends comprises, itself included.
    fn leave(&mut self) -> u64 {
        self.entered - self.open.pop().expect("a walk leaves only what it entered")
    }
}

#[derive(Default)]
struct LargeCalls {
    tasks: FxHashMap<TaskId, Numbering>,
    ends: FxHashMap<u64, Close>,
}

impl Visitor for LargeCalls {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        self.tasks.entry(call.task).or_default().enter();
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        if self.tasks.entry(call.task).or_default().leave() > WINDOW {
            self.ends.insert(call.index, *close);
        }
        Ok(())
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        if let Note::TaskExit(task) = note {
            self.tasks.remove(&task);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Waiting {
    numbering: Numbering,
    /// The task's latest calls, from the first whose end is not known.
    calls: VecDeque<(Call, Option<Close>)>,
    /// The lines of the events since, each after the call with this index.
    events: VecDeque<(u64, Vec<u8>)>,
}

struct Lines<'a> {
    symbols: &'a Symbols,
    large: FxHashMap<u64, Close>,
    tasks: FxHashMap<TaskId, Waiting>,
    out: BufWriter<&'a mut dyn Write>,
}

impl Visitor for Lines<'_> {
    fn enter(&mut self, call: &Call) -> io::Result<()> {
        let task = self.tasks.entry(call.task).or_default();
        task.numbering.enter();
        match self.large.remove(&call.index) {
            // What encloses a large call is large too, so nothing is waiting ahead of it.
            Some(close) => return line(&mut self.out, self.symbols, call, &close),
            None => task.calls.push_back((call.clone(), None)),
        }
        Ok(())
    }

    fn leave(&mut self, call: &Call, close: &Close) -> io::Result<()> {
        let task = self.tasks.entry(call.task).or_default();
        if let Some(index) = task.calls.len().checked_sub(task.numbering.leave() as usize) {
            task.calls[index].1 = Some(*close);
        }
        while let Some((call, Some(close))) = task.calls.front() {
            line(&mut self.out, self.symbols, call, close)?;
            while let Some((_, event)) = task.events.pop_front_if(|(after, _)| *after == call.index) {
                self.out.write_all(&event)?;
            }
            task.calls.pop_front();
        }
        Ok(())
    }

    fn note(&mut self, _: Nanos, note: Note<'_>) -> io::Result<()> {
        match note {
            Note::TaskExit(task) => _ = self.tasks.remove(&task),
            Note::Event(moment, event) => {
                let (line, task) = (event_line(moment, event)?, self.tasks.entry(moment.task).or_default());
                match task.calls.back() {
                    Some((call, _)) => task.events.push_back((call.index, line)),
                    None => self.out.write_all(&line)?,
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// An object whose members keep their order.
struct Members<K, V>(Vec<(K, V)>);

impl<K: Serialize, V: Serialize> Serialize for Members<K, V> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

#[derive(Serialize)]
struct EventObject<'a> {
    r#type: &'static str,
    event: &'a str,
    depth: usize,
    cpu: u16,
    task: u32,
    pid: Option<u32>,
    comm: Option<Cow<'a, str>>,
    time_ns: u64,
    fields: Members<String, Field>,
    text: String,
}

fn event_line(moment: &Moment, event: &Event) -> io::Result<Vec<u8>> {
    let object = EventObject {
        r#type: "event",
        event: &event.name,
        depth: moment.depth,
        cpu: moment.cpu,
        task: moment.task.0,
        pid: moment.identity.map(|identity| identity.pid),
        comm: moment.identity.as_ref().map(|identity| identity.comm.to_text()),
        time_ns: moment.time.0,
        fields: Members(event.fields.clone()),
        text: event.line(),
    };
    Ok((serde_json::to_string(&object)? + "\n").into())
}

#[derive(Serialize)]
struct Object<'a> {
    r#type: &'static str,
    r#fn: &'a str,
    module: Option<&'a str>,
    caller: String,
    depth: usize,
    cpu: u16,
    task: u32,
    pid: Option<u32>,
    comm: Option<Cow<'a, str>>,
    start_ns: u64,
    dur_ns: u64,
    self_ns: u64,
    sleep_ns: u64,
    irq_ns: u64,
    irq: bool,
    open: bool,
    inferred: bool,
    source: Origin,
    #[serde(skip_serializing_if = "Option::is_none")]
    overruns: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    args: Option<Members<&'a str, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ret: Option<String>,
}

fn line(out: &mut impl Write, symbols: &Symbols, call: &Call, close: &Close) -> io::Result<()> {
    let function = &symbols[call.function];
    let object = Object {
        r#type: "call",
        r#fn: &function.name,
        module: function.module.as_deref(),
        caller: symbols.show(call.caller).to_string(),
        depth: call.depth,
        cpu: call.cpu,
        task: call.task.0,
        pid: call.identity.map(|identity| identity.pid),
        comm: call.identity.as_ref().map(|identity| identity.comm.to_text()),
        start_ns: call.start.0,
        dur_ns: close.duration.0,
        self_ns: close.self_time.0,
        sleep_ns: close.asleep.0,
        irq_ns: close.interrupted.0,
        irq: call.irq,
        open: close.ending == Ending::Open,
        inferred: matches!(close.ending, Ending::Inferred | Ending::TaskExited),
        source: call.origin,
        overruns: (close.overruns > 0).then_some(close.overruns),
        args: call.arguments.as_ref().map(|words| Members(function.show_arguments(words).collect())),
        ret: close.result.and_then(|word| function.show_result(word)),
    };
    serde_json::to_writer(&mut *out, &object)?;
    out.write_all(b"\n")
}
