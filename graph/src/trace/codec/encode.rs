//! Encodes records into the body of a chunk.

use rustc_hash::FxHashMap;

use super::{Context, NUMBER_FIELD, TEXT_FIELD, op, tag, zigzag};
use crate::branch::Seen;
use crate::value::Value;
use crate::{Ending, Event, Field, Identity, Kind, Location, Nanos, Origin, Record, SymbolId, TaskId};

/// A body is full once it holds this many bytes of operations.
const MAX_OPERATIONS_LEN: usize = 128 << 10;

/// Appends `value` as an unsigned LEB128.
#[inline(always)]
fn write_number(column: &mut Vec<u8>, value: u64) {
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

/// The operands of a call's entry, encoded ahead of time.
#[derive(Clone, Copy)]
pub struct EncodedOperands {
    /// The bytes as little-endian words, which are faster to copy. The first byte is left zero for the operation.
    words: [u64; 3],
    /// The number of bytes in use, including the first.
    len: u8,
}

impl EncodedOperands {
    pub fn new(function: SymbolId, caller: Location) -> Self {
        const CAPACITY: usize = size_of::<[u64; 3]>();
        let mut bytes = Vec::with_capacity(CAPACITY);
        bytes.push(0);
        write_number(&mut bytes, function.0.into());
        write_location(&mut bytes, caller);
        let len = bytes.len() as u8;
        bytes.resize(CAPACITY, 0);
        let (words, _) = bytes.as_chunks();
        Self { words: std::array::from_fn(|index| u64::from_le_bytes(words[index])), len }
    }
}

struct TaskName {
    identity: Identity,
    /// Whether the current body has named the task yet. Each body must make sense without those before it.
    is_in_body: bool,
}

#[derive(Default)]
pub struct Encoder {
    operations: Vec<u8>,
    times: Vec<u8>,
    costs: Vec<u8>,
    /// The time of the last record.
    time: Nanos,
    context: Context,
    /// The name of each live task.
    names: FxHashMap<TaskId, TaskName>,
}

impl Encoder {
    pub fn operations_len(&self) -> usize {
        self.operations.len()
    }

    /// Returns `false` once the body should be finished. More records can still be added.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.operations.len() < MAX_OPERATIONS_LEN
    }

    /// Returns whether the last record was from this vCPU and task.
    #[inline]
    pub fn is_in_context(&self, cpu: u16, task: TaskId) -> bool {
        self.context == Context { cpu, task }
    }

    /// Appends the entry of a probed call, for the vCPU and task of the last record.
    #[inline(always)]
    pub fn push_enter(&mut self, operands: &EncodedOperands, irq: bool, time: Nanos, cost: u64) {
        let start = self.operations.len();
        let [first, rest @ ..] = operands.words;
        let first = first | u64::from(enter_operation(Origin::Probe, irq));
        self.operations.extend_from_slice(&first.to_le_bytes());
        if usize::from(operands.len) > size_of::<u64>() {
            self.operations.extend_from_slice(rest.map(u64::to_le_bytes).as_flattened());
        }
        self.operations.truncate(start + usize::from(operands.len));
        self.write_time(time);
        write_number(&mut self.costs, cost);
    }

    /// Appends a return, for the vCPU and task of the last record.
    #[inline(always)]
    pub fn push_return(&mut self, time: Nanos, cost: u64) {
        self.operations.push(op::RETURNED);
        self.write_time(time);
        write_number(&mut self.costs, cost);
    }

    /// Appends any record.
    #[inline(always)]
    pub fn push(&mut self, record: Record) {
        let context = Context { cpu: record.cpu, task: record.task };
        if self.context != context {
            self.switch_context(context, record.time);
        }
        self.write_time(record.time);
        if record.kind.is_timed() {
            write_number(&mut self.costs, record.cost.0);
        }
        match record.kind {
            Kind::Enter { function, caller, irq, origin } => {
                self.operations.push(enter_operation(origin, irq));
                write_number(&mut self.operations, function.0.into());
                write_location(&mut self.operations, caller);
            }
            Kind::Leave(ending) => self.operations.push(leave_operation(ending)),
            other => self.write_rare_operation(other),
        }
    }

    #[inline(always)]
    fn write_time(&mut self, time: Nanos) {
        // The difference can be negative, because a task's exit is noticed after the fact.
        write_number(&mut self.times, zigzag(time.0.wrapping_sub(self.time.0)));
        self.time = time;
    }

    #[inline(never)]
    fn switch_context(&mut self, context: Context, time: Nanos) {
        self.context = context;
        self.operations.push(op::CONTEXT);
        write_number(&mut self.operations, context.cpu.into());
        write_number(&mut self.operations, context.task.0.into());
        if let Some(&TaskName { identity, is_in_body: false }) = self.names.get(&context.task) {
            self.write_time(time);
            self.write_rare_operation(Kind::Name(identity));
        }
    }

    #[inline(never)]
    fn write_rare_operation(&mut self, kind: Kind) {
        let operations = &mut self.operations;
        match &kind {
            Kind::Enter { .. } | Kind::Leave(_) => unreachable!("`push` encodes entries and exits itself"),
            Kind::Log(line) => write_text_operation(operations, op::LOG, line),
            Kind::Change(text) => write_text_operation(operations, op::CHANGE, text),
            Kind::Warning(title) => write_text_operation(operations, op::WARNING, title),
            Kind::Gap(text) => write_text_operation(operations, op::GAP, text),
            Kind::Name(identity) => {
                self.names.insert(self.context.task, TaskName { identity: *identity, is_in_body: true });
                operations.push(op::NAME);
                write_number(operations, identity.pid.into());
                write_bytes(operations, identity.comm.as_bytes());
            }
            Kind::TaskExit => {
                self.names.remove(&self.context.task);
                operations.push(op::TASK_EXIT);
            }
            Kind::Overrun => operations.push(op::OVERRUN),
            Kind::Lost => operations.push(op::LOST),
            Kind::Off => operations.push(op::OFF),
            Kind::On => operations.push(op::ON),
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

    /// Returns the body so far, and starts a new one that can be decoded without it.
    pub fn finish_body(&mut self) -> Vec<u8> {
        let mut body = Vec::with_capacity(self.operations.len() + self.costs.len() + self.times.len() + 8);
        write_bytes(&mut body, &self.operations);
        write_bytes(&mut body, &self.costs);
        body.extend(&self.times);
        self.operations.clear();
        self.costs.clear();
        self.times.clear();
        self.time = Nanos(0);
        self.context = Context::default();
        for name in self.names.values_mut() {
            name.is_in_body = false;
        }
        body
    }
}
