//! Writes operations and their operands.

use super::{NUMBER_FIELD, TEXT_FIELD, op, tag, zigzag};
use crate::branch::Seen;
use crate::value::Value;
use crate::{Ending, Event, Field, Kind, Location, Origin};

/// Appends `value` as an unsigned LEB128.
#[inline(always)]
pub fn write_number(column: &mut Vec<u8>, value: u64) {
    match value {
        ..0x80 => column.push(value as u8),
        0x80..0x4000 => {
            let low_byte = (value & 0x7f) | 0x80;
            let high_byte = (value << 1) & 0x7f00;
            column.extend_from_slice(&((high_byte | low_byte) as u16).to_le_bytes());
        }
        _ => write_long_number(column, value),
    }
}

#[inline(never)]
fn write_long_number(column: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        column.push(value as u8 | 0x80);
        value >>= 7;
    }
    column.push(value as u8);
}

fn write_bytes(column: &mut Vec<u8>, bytes: &[u8]) {
    write_number(column, bytes.len() as u64);
    column.extend(bytes);
}

#[inline(always)]
fn write_location(column: &mut Vec<u8>, location: Location) {
    write_number(column, location.symbol.map_or(0, |id| u64::from(id.0) + 1));
    write_number(column, location.offset);
}

fn write_text_operation(operations: &mut Vec<u8>, operation: u8, text: &str) {
    operations.push(operation);
    write_bytes(operations, text.as_bytes());
}

fn write_event(operations: &mut Vec<u8>, event: &Event) {
    write_text_operation(operations, op::EVENT, &event.name);
    write_bytes(operations, event.text.as_bytes());
    write_number(operations, event.fields.len() as u64);
    for (name, field) in &event.fields {
        write_bytes(operations, name.as_bytes());
        match field {
            Field::Number(number) => {
                operations.push(NUMBER_FIELD);
                write_number(operations, zigzag(number.cast_unsigned()));
            }
            Field::Text(text) => {
                operations.push(TEXT_FIELD);
                write_bytes(operations, text.as_bytes());
            }
            _ => unreachable!("an event of format 1 has only numbers and text"),
        }
    }
}

fn write_values(operations: &mut Vec<u8>, values: &[Value]) {
    write_number(operations, values.len() as u64);
    for value in values {
        match value {
            Value::Unknown => operations.push(tag::UNKNOWN),
            Value::Unreadable(word) | Value::Number(word) => {
                operations.push(if value.is_known() { tag::NUMBER } else { tag::UNREADABLE });
                write_number(operations, zigzag(*word));
            }
            Value::Bytes { bytes, is_cut } => {
                operations.push(if *is_cut { tag::CUT_BYTES } else { tag::BYTES });
                write_bytes(operations, bytes);
            }
            Value::List { items, is_cut } => {
                operations.push(if *is_cut { tag::CUT_LIST } else { tag::LIST });
                write_values(operations, items);
            }
        }
    }
}

#[inline(always)]
fn enter_operation(origin: Origin, irq: bool) -> u8 {
    match (origin, irq) {
        (Origin::Probe, false) => op::ENTER,
        (Origin::Probe, true) => op::ENTER_IRQ,
        (Origin::Branch, false) => op::BRANCH_ENTER,
        (Origin::Branch, true) => op::BRANCH_ENTER_IRQ,
    }
}

#[inline(always)]
fn leave_operation(ending: Ending) -> u8 {
    match ending {
        Ending::Returned => op::RETURNED,
        Ending::Inferred => op::INFERRED,
        Ending::TaskExited => op::TASK_EXITED,
        Ending::Open => op::OPEN,
    }
}

/// Appends one operation and its operands.
pub fn write_operation(operations: &mut Vec<u8>, kind: &Kind) {
    match kind {
        &Kind::Enter { function, caller, irq, origin } => {
            operations.push(enter_operation(origin, irq));
            write_number(operations, function.0.into());
            write_location(operations, caller);
        }
        Kind::Leave(ending) => operations.push(leave_operation(*ending)),
        Kind::Log(line) => write_text_operation(operations, op::LOG, line),
        Kind::Change(text) => write_text_operation(operations, op::CHANGE, text),
        Kind::Warning(title) => write_text_operation(operations, op::WARNING, title),
        Kind::Gap(text) => write_text_operation(operations, op::GAP, text),
        Kind::Name(identity) => {
            operations.push(op::NAME);
            write_number(operations, identity.pid.into());
            write_bytes(operations, identity.comm.as_bytes());
        }
        Kind::TaskExit => operations.push(op::TASK_EXIT),
        Kind::Overrun => operations.push(op::OVERRUN),
        Kind::Lost => operations.push(op::LOST),
        Kind::Off => operations.push(op::OFF),
        Kind::On => operations.push(op::ON),
        Kind::Runnable => operations.push(op::RUNNABLE),
        &Kind::Wakeup(pid) | &Kind::NewTask(pid) => {
            operations.push(if matches!(kind, Kind::Wakeup(_)) { op::WAKEUP } else { op::NEW_TASK });
            write_number(operations, pid.into());
        }
        Kind::Stack(frames) => {
            operations.push(op::STACK);
            write_number(operations, frames.len() as u64);
            for frame in frames {
                write_number(operations, frame.function.0.into());
                operations.push(frame.irq.into());
            }
        }
        Kind::Branch(source, Seen::Branch { transfer, from, to }) => {
            operations.extend([op::BRANCH, *source as u8, *transfer as u8]);
            write_location(operations, *from);
            write_location(operations, *to);
        }
        Kind::Branch(source, Seen::Gap(gap)) => {
            operations.extend([op::BRANCH_GAP, *source as u8, gap.cause as u8]);
            write_number(operations, gap.lost);
        }
        Kind::Arguments(words) => {
            operations.push(op::ARGUMENTS);
            write_number(operations, words.len() as u64);
            for &word in words.iter() {
                write_number(operations, zigzag(word));
            }
        }
        Kind::Result(word) => {
            operations.push(op::RESULT);
            write_number(operations, zigzag(*word));
        }
        Kind::Values(values) | Kind::ReturnValues(values) => {
            operations.push(if matches!(kind, Kind::Values(_)) { op::VALUES } else { op::RETURN_VALUES });
            write_values(operations, values);
        }
        Kind::ExitSite(location) => {
            operations.push(op::EXIT_SITE);
            write_location(operations, *location);
        }
        Kind::Occurrence(schema, values) => {
            operations.push(op::OCCURRENCE);
            write_number(operations, schema.0.into());
            write_values(operations, values);
        }
        Kind::Event(event) => write_event(operations, event),
        Kind::Patch(patch) => {
            operations.push(op::PATCH);
            write_location(operations, patch.target);
            write_bytes(operations, &patch.bytes);
            write_location(operations, patch.writer);
        }
    }
}
