//! The JSON objects for a call and for an event. docs/views.md describes their fields.

use std::borrow::Cow;
use std::io::{self, Write};

use serde::Serialize;

use crate::lines::Site;
use crate::value::{NamedValue, Occurrence, ReadAt};
use crate::{Call, Close, Ending, Event, Field, Moment, Nanos, Origin, Symbols};

/// A JSON object whose members keep their order.
struct OrderedMap<K, V>(Vec<(K, V)>);

impl<K: Serialize, V: Serialize> Serialize for OrderedMap<K, V> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

fn write_line(out: &mut impl Write, object: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, object)?;
    out.write_all(b"\n")
}

/// The members that hold the values of a call or an event.
#[derive(Default, Serialize)]
struct Values<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    values: Option<OrderedMap<Cow<'a, str>, Field>>,
    /// The names of the values that reached a limit.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    cut: Vec<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    syscall: Option<String>,
}

impl<'a> Values<'a> {
    fn new(values: &[NamedValue<'a>], syscall: Option<String>) -> Self {
        Self {
            values: Some(OrderedMap(values.iter().map(|value| (value.name.clone(), value.field())).collect())),
            cut: values.iter().filter(|value| value.value.is_cut()).map(|value| value.name.clone()).collect(),
            syscall,
        }
    }

    fn of_call(symbols: &'a Symbols, call: &'a Call, close: &Close) -> Self {
        let function = &symbols[call.function];
        if call.arguments.is_none() && function.values.is_empty() {
            return Self::default();
        }
        let values = symbols.values(call);
        let mut members =
            Self::new(&values, function.syscall.as_ref().map(|syscall| syscall.line(&values, close.result)));
        // What was to be read at a return that was not seen is null too.
        let is_missing = |name: &str| values.iter().all(|value| value.name != name);
        let unread =
            function.values.iter().filter(|column| column.read_at == ReadAt::Return && is_missing(&column.name));
        if let Some(map) = &mut members.values {
            map.0.extend(unread.map(|column| (column.name.as_str().into(), Field::Null)));
        }
        members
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
    fields: OrderedMap<String, Field>,
    text: String,
    #[serde(flatten)]
    values: Values<'a>,
}

pub fn write_event(
    out: &mut impl Write,
    moment: &Moment,
    event: &Event,
    occurrence: Option<Occurrence<'_>>,
) -> io::Result<()> {
    let object = EventObject {
        r#type: "event",
        event: &event.name,
        depth: moment.depth,
        cpu: moment.cpu,
        task: moment.task.0,
        pid: moment.identity.map(|identity| identity.pid),
        comm: moment.identity.as_ref().map(|identity| identity.comm.to_text()),
        time_ns: moment.time.0,
        fields: OrderedMap(event.fields.clone()),
        text: event.line(),
        values: occurrence
            .map(|occurrence| Values::new(&occurrence.values(), occurrence.syscall()))
            .unwrap_or_default(),
    };
    write_line(out, &object)
}

#[derive(Serialize)]
struct CallObject<'a> {
    r#type: &'static str,
    r#fn: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    sympos: Option<u32>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    runnable_ns: Option<u64>,
    irq_ns: u64,
    irq: bool,
    open: bool,
    inferred: bool,
    source: Origin,
    #[serde(skip_serializing_if = "Option::is_none")]
    overruns: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    args: Option<OrderedMap<Cow<'a, str>, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ret: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    call_site: Option<Site>,
    #[serde(skip_serializing_if = "Option::is_none")]
    return_site: Option<&'a Site>,
    #[serde(flatten)]
    values: Values<'a>,
}

pub fn write_call(
    out: &mut impl Write,
    symbols: &Symbols,
    call: &Call,
    close: &Close,
    runnable: Option<Nanos>,
    has_values: bool,
) -> io::Result<()> {
    let function = &symbols[call.function];
    let object = CallObject {
        r#type: "call",
        r#fn: &function.name,
        sympos: function.sympos,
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
        runnable_ns: runnable.map(|time| time.0),
        irq_ns: close.interrupted.0,
        irq: call.irq,
        open: close.ending == Ending::Open,
        inferred: matches!(close.ending, Ending::Inferred | Ending::TaskExited),
        source: call.origin,
        overruns: (close.overruns > 0).then_some(close.overruns),
        args: call.arguments.as_ref().map(|words| OrderedMap(symbols.show_arguments(call.function, words).collect())),
        ret: close.result.and_then(|word| function.show_result(word)),
        call_site: symbols.call_site(call),
        return_site: symbols.return_site(call, close),
        values: if has_values { Values::of_call(symbols, call, close) } else { Values::default() },
    };
    write_line(out, &object)
}
