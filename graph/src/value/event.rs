//! An event's schema, which a trace stores once, and the text and fields that it makes of each occurrence.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use super::{Column, NamedValue, Syscall, Value, join};
use crate::{Event, Field};

/// An index into the schemas of a trace's [`Symbols`](crate::Symbols).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SchemaId(pub u32);

/// What the occurrences of one event hold: the values of `fields`, of `parameters` and of `fetched`, in that order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Schema {
    /// The system and the name, such as `sched:sched_switch`.
    pub name: String,
    /// The fields that the kernel's own event has, for the few events where those are recorded.
    pub fields: Vec<Column>,
    /// How ftrace prints those. Each of `%s`, `%d`, `%03d` and `%x` stands for the next field.
    pub format: String,
    /// The tracepoint's arguments.
    pub parameters: Vec<Column>,
    /// What the user has asked for besides.
    pub fetched: Vec<Column>,
    /// The system call, if `parameters` are its arguments.
    pub syscall: Option<Syscall>,
}

impl Schema {
    /// Starts the schema of an event that has no values.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// The columns of [`Occurrence::fields`].
    pub(crate) fn fields_or_parameters(&self) -> &[Column] {
        if self.fields.is_empty() { &self.parameters } else { &self.fields }
    }

    /// Stands for a schema that was in a damaged chunk.
    pub(crate) fn lost() -> Self {
        Self::new("<lost event>")
    }
}

/// One occurrence of an event, as the trace stores it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Occurrence<'a> {
    /// The event's schema.
    pub schema: &'a Schema,
    values: &'a [Value],
}

impl<'a> Occurrence<'a> {
    pub(crate) fn new(schema: &'a Schema, values: &'a [Value]) -> Self {
        Self { schema, values }
    }

    /// Pairs `columns` with the values from `start` on.
    fn named(self, columns: &'a [Column], start: usize) -> impl Iterator<Item = NamedValue<'a>> {
        let values = self.values.iter().skip(start).chain(std::iter::repeat(&Value::Unknown));
        columns.iter().zip(values).map(|(column, value)| NamedValue::of_column(column, value))
    }

    /// The values of [`Schema::fetched`].
    pub(crate) fn fetched(self) -> impl Iterator<Item = NamedValue<'a>> {
        self.named(&self.schema.fetched, self.schema.fields.len() + self.schema.parameters.len())
    }

    /// The tracepoint's arguments, and then whatever else was fetched.
    pub fn values(self) -> Vec<NamedValue<'a>> {
        self.named(&self.schema.parameters, self.schema.fields.len()).chain(self.fetched()).collect()
    }

    /// The values of [`Event::fields`]: the kernel's own fields where those are recorded, and otherwise the arguments.
    pub fn fields(self) -> Vec<NamedValue<'a>> {
        self.named(self.schema.fields_or_parameters(), 0).collect()
    }

    /// The system call as strace shows it, without a result, if the event is the start of one.
    pub fn syscall(self) -> Option<String> {
        Some(self.schema.syscall.as_ref()?.show_call(&self.fields()))
    }

    pub(crate) fn format(self) -> Event {
        let named = self.fields();
        let fields: Vec<(String, Field)> = named.iter().map(|value| (value.name.to_string(), value.field())).collect();
        let mut text = match &self.schema.syscall {
            Some(syscall) => syscall.show_call(&named),
            None if self.schema.fields.is_empty() => join(&named, " "),
            None => fill_in(&self.schema.format, fields.iter().map(|(_, field)| field)),
        };
        for value in self.fetched() {
            _ = write!(text, "{}{}={value}", if text.is_empty() { "" } else { " " }, value.name);
        }
        Event { name: self.schema.name.clone(), fields, text }
    }
}

/// Replaces each conversion in `format` with the next of `fields`.
fn fill_in<'a>(format: &str, fields: impl Iterator<Item = &'a Field>) -> String {
    let mut pieces = format.split('%');
    let mut text = String::from(pieces.next().unwrap_or_default());
    for (piece, field) in pieces.zip(fields) {
        let (conversion, rest) = piece.split_at(piece.find(['s', 'd', 'x']).map_or(0, |index| index + 1));
        _ = match (conversion, field) {
            ("x", Field::Number(number)) => write!(text, "{number:x}{rest}"),
            ("03d", Field::Number(number)) => write!(text, "{number:03}{rest}"),
            (_, Field::Number(number)) => write!(text, "{number}{rest}"),
            (_, Field::Text(string)) => write!(text, "{string}{rest}"),
            _ => write!(text, "{}{rest}", super::UNREADABLE),
        };
    }
    text
}
