//! Lays events out as ftrace does, so that `trace-cmd report -F` can filter them by their fields.
//!
//! An integer has 64 bits, a task's name has 16 bytes, and anything else is a string after the fixed fields. A structure has a
//! field for each member. A last string holds the text that is printed.

use std::collections::HashSet;

use super::header::FormatField;
use crate::export::scheduler::{SWITCH, state_bits};
use crate::text::printable;
use crate::value::{Column, NamedValue, Occurrence, Schema, Type, Value};
use crate::{Comm, Event, Field};

/// The size of the fields that every record starts with.
const COMMON_LEN: usize = 8;
/// The fields of a record end within this many bytes, and its text within the next limit, so that it fits in a page.
const MAX_FIXED_LEN: usize = 1024;
const MAX_STRINGS_END: usize = 2500;
const MAX_RECORD_LEN: usize = 4000;
const TEXT_FIELD: &str = "guestgraph_text";
pub const PRINT_FORMAT: &str = "\"%s\", __get_str(guestgraph_text)";

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Signed,
    Unsigned,
    /// The letter of a task's state, which trace-cmd and KernelShark expect as a number.
    State,
    Comm,
    String,
}

impl Layout {
    fn size(self) -> usize {
        match self {
            Self::Signed | Self::Unsigned | Self::State => size_of::<u64>(),
            Self::Comm => Comm::LEN,
            Self::String => size_of::<u32>(),
        }
    }
}

struct Slot {
    name: String,
    layout: Layout,
    /// The index of the value, and then that of the member at each level.
    path: Vec<usize>,
}

/// The fields of one event's records.
pub struct EventFormat {
    schema: Schema,
    slots: Vec<Slot>,
}

/// Makes a C identifier of a name or an expression.
fn identifier(text: &str) -> String {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let name = Vec::from_iter(words.filter(|word| !word.is_empty())).join("_");
    if name.starts_with(|letter: char| letter.is_ascii_alphabetic() || letter == '_') {
        name
    } else {
        format!("_{name}")
    }
}

fn add_slots(slots: &mut Vec<Slot>, event: &str, name: String, kind: &Type, path: Vec<usize>) {
    let layout = match kind {
        Type::Record(members) => {
            for (index, (member, kind)) in members.iter().enumerate() {
                add_slots(slots, event, format!("{name}_{}", identifier(member)), kind, [&path[..], &[index]].concat());
            }
            return;
        }
        Type::String if event == SWITCH && name == "prev_state" => Layout::State,
        Type::String if event.starts_with("sched:") && name.ends_with("comm") => Layout::Comm,
        Type::Signed(_) | Type::Enum(..) => Layout::Signed,
        Type::Struct(_) => Layout::String,
        _ if kind.is_behind_pointer() => Layout::String,
        _ => Layout::Unsigned,
    };
    slots.push(Slot { name, layout, path });
}

impl EventFormat {
    pub fn of(schema: &Schema) -> Self {
        let own = schema.fields_or_parameters();
        let mut slots = Vec::new();
        for (index, Column { name, kind, .. }) in own.iter().chain(&schema.fetched).enumerate() {
            add_slots(&mut slots, &schema.name, identifier(name), kind, vec![index]);
        }
        let mut names = HashSet::from([TEXT_FIELD.to_owned()]);
        let mut len = 0;
        slots.retain_mut(|slot| {
            while !names.insert(slot.name.clone()) {
                slot.name.push('_');
            }
            len += slot.layout.size();
            len <= MAX_FIXED_LEN
        });
        Self { schema: schema.clone(), slots }
    }

    /// Whether this is the format for `schema`.
    pub fn fits(&self, schema: &Schema) -> bool {
        self.schema == *schema
    }

    pub fn fields(&self) -> Vec<FormatField> {
        let own = self.slots.iter().map(|slot| (slot.name.as_str(), slot.layout));
        let declare = |(name, layout): (&str, Layout)| {
            let declaration = match layout {
                Layout::Signed | Layout::State => format!("long {name}"),
                Layout::Unsigned => format!("unsigned long {name}"),
                Layout::Comm => format!("char {name}[{}]", Comm::LEN),
                Layout::String => format!("__data_loc char[] {name}"),
            };
            FormatField { declaration: declaration.into(), size: layout.size() }
        };
        own.chain([(TEXT_FIELD, Layout::String)]).map(declare).collect()
    }

    /// Returns what follows the common fields in the record of `event`.
    pub fn encode(&self, event: &Event, occurrence: Occurrence<'_>) -> Vec<u8> {
        let values: Vec<NamedValue<'_>> = occurrence.fields().into_iter().chain(occurrence.fetched()).collect();
        let fixed_len = self.slots.iter().map(|slot| slot.layout.size()).sum::<usize>() + Layout::String.size();
        let mut strings = Vec::new();
        let mut add_string = |text: &str, limit: usize| {
            let offset = COMMON_LEN + fixed_len + strings.len();
            let text = printable(text);
            let kept = &text[..text.floor_char_boundary(limit.saturating_sub(offset))];
            strings.extend(kept.bytes().chain([0]));
            ((kept.len() as u32 + 1) << 16 | offset as u32).to_le_bytes()
        };

        let mut record = Vec::new();
        for Slot { layout, path, .. } in &self.slots {
            let (kind, value) = select(&values[path[0]], &path[1..]);
            let text = match kind.field(value) {
                Field::Text(text) => text,
                _ if matches!(layout, Layout::Signed | Layout::Unsigned) || !value.is_known() => String::new(),
                _ => kind.show_value(value),
            };
            match layout {
                Layout::Signed | Layout::Unsigned => {
                    record.extend(kind.number(value.number().unwrap_or(0)).to_le_bytes())
                }
                Layout::State => record.extend(state_bits(&text).to_le_bytes()),
                Layout::Comm => {
                    let text = printable(&text);
                    record.extend(text.bytes().take(Comm::LEN - 1).chain(std::iter::repeat(0)).take(Comm::LEN));
                }
                Layout::String => record.extend(add_string(&text, MAX_STRINGS_END)),
            }
        }
        record.extend(add_string(&event.text, MAX_RECORD_LEN));
        record.extend(strings);
        record
    }
}

/// Follows `path` through the members of a value.
fn select<'a>(named: &'a NamedValue<'_>, path: &[usize]) -> (&'a Type, &'a Value) {
    path.iter().fold((named.kind, &*named.value), |(kind, value), &index| match (kind, value) {
        (Type::Record(members), Value::List { items, .. }) => {
            (&members[index].1, items.get(index).unwrap_or(&Value::Unknown))
        }
        (Type::Record(members), _) => (&members[index].1, &Value::Unknown),
        _ => (kind, &Value::Unknown),
    })
}
