//! The maps in which a script receives calls and events. Whatever is unknown is `()`.

use guestgraph_graph::text::printable;
use guestgraph_graph::value::{Argument, NamedValue, Occurrence, Type, error_name};
use guestgraph_graph::{Call, Close, Ending, Event, Field, Identity, Moment, Symbols, TaskId};
use rhai::{Dynamic, Map};

use super::unsigned;

/// Returns the argument of an `on_enter` callback, or with `close` that of an `on_call` callback.
pub fn call_map(symbols: &Symbols, call: &Call, close: Option<&Close>) -> Map {
    let symbol = &symbols[call.function];
    let mut arguments = Map::new();
    for Argument { name, kind, words, .. } in
        call.arguments.iter().flat_map(|all| symbols.arguments(call.function, all))
    {
        let value = match words[..] {
            [] => Dynamic::UNIT,
            [word] => typed_number(kind, word),
            _ => Dynamic::from_array(words.into_iter().map(number).collect()),
        };
        set(&mut arguments, &name, value);
    }

    let mut map = task_map(call.cpu, call.task, call.identity);
    set(&mut map, "name", text(&symbol.name));
    set(&mut map, "module", or_unit(symbol.module.as_deref().map(text)));
    set(&mut map, "caller", text(&symbols.show(call.caller).to_string()));
    set(&mut map, "depth", number(call.depth as u64));
    set(&mut map, "start_ns", number(call.start.0));
    set(&mut map, "irq", call.irq);
    set(&mut map, "args", arguments);
    let values = symbols.values(call);
    let syscall = symbol.syscall.as_ref().map(|syscall| match close {
        Some(close) => syscall.line(&values, close.result),
        None => syscall.show_call(&values),
    });
    set_values(&mut map, &values, syscall);
    if let Some(close) = close {
        let error = close.result.and_then(|word| symbol.error(word)).and_then(error_name);
        set(&mut map, "dur_ns", number(close.duration.0));
        set(&mut map, "self_ns", number(close.self_time.0));
        set(&mut map, "sleep_ns", number(close.asleep.0));
        set(&mut map, "irq_ns", number(close.interrupted.0));
        set(&mut map, "returned", close.ending == Ending::Returned);
        set(&mut map, "ret", or_unit(close.result.map(|word| typed_number(symbol.result(), word))));
        set(&mut map, "error", or_unit(error.map(Dynamic::from)));
    }
    map
}

/// Returns the argument of an `on_event` callback.
pub fn event_map(moment: &Moment, event: &Event, occurrence: Option<Occurrence<'_>>) -> Map {
    let mut map = task_map(moment.cpu, moment.task, moment.identity);
    set(&mut map, "name", event.name.clone());
    set(&mut map, "text", text(&event.line()));
    set(&mut map, "time_ns", number(moment.real_time.0));
    set(&mut map, "fields", field_map(&event.fields));
    if let Some(occurrence) = occurrence {
        set_values(&mut map, &occurrence.values(), occurrence.syscall());
    }
    map
}

/// A pointer is unsigned, unless it is an error code.
fn typed_number(kind: &Type, word: u64) -> Dynamic {
    if *kind == Type::Pointer && kind.error(word).is_none() { unsigned::number(word) } else { kind.number(word).into() }
}

fn field_value(field: &Field) -> Dynamic {
    match field {
        Field::Number(value) => Dynamic::from(*value),
        Field::Unsigned(value) => unsigned::number(*value),
        Field::Bool(value) => Dynamic::from(*value),
        Field::Text(value) => text(value),
        Field::List(items) => Dynamic::from_array(items.iter().map(field_value).collect()),
        Field::Record(members) => field_map(members).into(),
        _ => Dynamic::UNIT,
    }
}

fn field_map(fields: &[(String, Field)]) -> Map {
    fields.iter().map(|(name, field)| (name.into(), field_value(field))).collect()
}

/// Adds the members that only some calls and events have.
fn set_values(map: &mut Map, values: &[NamedValue<'_>], syscall: Option<String>) {
    if !values.is_empty() {
        set(
            map,
            "values",
            Map::from_iter(values.iter().map(|value| ((*value.name).into(), field_value(&value.field())))),
        );
    }
    if let Some(line) = syscall {
        set(map, "syscall", text(&line));
    }
}

/// Returns the members that calls and events have in common.
fn task_map(cpu: u16, task: TaskId, identity: Option<Identity>) -> Map {
    let mut map = Map::new();
    set(&mut map, "cpu", number(cpu.into()));
    set(&mut map, "task", number(task.0.into()));
    set(&mut map, "pid", or_unit(identity.map(|identity| number(identity.pid.into()))));
    set(&mut map, "comm", or_unit(identity.map(|identity| text(&identity.comm.to_text()))));
    map
}

fn set(map: &mut Map, name: &str, value: impl Into<Dynamic>) {
    map.insert(name.into(), value.into());
}

/// Times, counts and the words of structures are plain integers.
fn number(value: u64) -> Dynamic {
    value.cast_signed().into()
}

/// Text comes from the guest, so its control characters are escaped.
fn text(value: &str) -> Dynamic {
    printable(value).into_owned().into()
}

fn or_unit(value: Option<impl Into<Dynamic>>) -> Dynamic {
    value.map_or(Dynamic::UNIT, Into::into)
}
