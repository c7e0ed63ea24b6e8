//! From records to a body.

use rustc_hash::FxHashMap;

use super::*;
use crate::branch::Seen;
use crate::{Field, Identity, Kind, Location, Nanos, Origin, Record, SymbolId, TaskId};

/// A body is full once it holds this many bytes of operations.
const FULL: usize = 128 << 10;

#[inline(always)]
fn put(column: &mut Vec<u8>, value: u64) {
    match value {
        ..0x80 => column.push(value as u8),
        0x80..0x4000 => column.extend_from_slice(&((value << 1 & 0x7f00 | value & 0x7f | 0x80) as u16).to_le_bytes()),
        _ => put_long(column, value),
    }
}

#[inline(never)]
fn put_long(column: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        column.push(value as u8 | 0x80);
        value >>= 7;
    }
    column.push(value as u8);
}

fn put_bytes(column: &mut Vec<u8>, bytes: &[u8]) {
    put(column, bytes.len() as u64);
    column.extend(bytes);
}

#[inline(always)]
fn put_location(column: &mut Vec<u8>, location: Location) {
    put(column, location.symbol.map_or(0, |id| u64::from(id.0) + 1));
    put(column, location.offset);
}

/// Those of a call's entry, encoded beforehand.
#[derive(Clone, Copy)]
pub struct Operands {
    /// With room for the operation. Words are quicker to copy.
    words: [u64; 3],
    len: u8,
}

impl Operands {
    pub fn new(function: SymbolId, caller: Location) -> Self {
        let mut bytes = Vec::with_capacity(24);
        bytes.push(0);
        put(&mut bytes, function.0.into());
        put_location(&mut bytes, caller);
        let len = bytes.len() as u8;
        bytes.resize(24, 0);
        Self { words: std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index])), len }
    }
}

#[derive(Default)]
pub struct Encoder {
    ops: Vec<u8>,
    times: Vec<u8>,
    costs: Vec<u8>,
    time: Nanos,
    context: (u16, TaskId),
    /// Each live task's, and whether this chunk has it yet: a chunk must make sense without those before it.
    names: FxHashMap<TaskId, (Identity, bool)>,
}

impl Encoder {
    pub fn len(&self) -> usize {
        self.ops.len()
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.ops.len() < FULL
    }

    pub fn is_with(&self, cpu: u16, task: TaskId) -> bool {
        self.context == (cpu, task)
    }

    /// Appends a probe's entry for the last record's vCPU and task, if there is room.
    #[inline(always)]
    pub fn push_enter(&mut self, operands: &Operands, irq: bool, time: Nanos, cost: u64) -> bool {
        let (start, [first, rest @ ..]) = (self.ops.len(), operands.words);
        if start >= FULL {
            return false;
        }
        self.ops.extend_from_slice(&(first | u64::from(ENTER + u8::from(irq))).to_le_bytes());
        if operands.len > 8 {
            self.ops.extend_from_slice(rest.map(u64::to_le_bytes).as_flattened());
        }
        self.ops.truncate(start + usize::from(operands.len));
        self.stamp(time);
        put(&mut self.costs, cost);
        true
    }

    /// The same for a return.
    #[inline(always)]
    pub fn push_return(&mut self, time: Nanos, cost: u64) -> bool {
        self.has_room().then(|| self.push_return_anyway(time, cost)).is_some()
    }

    #[inline(always)]
    pub fn push_return_anyway(&mut self, time: Nanos, cost: u64) {
        self.ops.push(RETURNED);
        self.stamp(time);
        put(&mut self.costs, cost);
    }

    #[inline(always)]
    fn stamp(&mut self, time: Nanos) {
        // Signed, because a task's exit is noticed after the fact.
        put(&mut self.times, zigzag(time.0.wrapping_sub(self.time.0)));
        self.time = time;
    }

    #[inline(never)]
    fn switch(&mut self, time: Nanos, cpu: u16, task: TaskId) {
        self.context = (cpu, task);
        self.ops.push(CONTEXT);
        put(&mut self.ops, cpu.into());
        put(&mut self.ops, task.0.into());
        if let Some(&(identity, false)) = self.names.get(&task) {
            self.stamp(time);
            self.push_other(Kind::Name(identity));
        }
    }

    #[inline(always)]
    pub fn push(&mut self, record: Record) {
        if self.context != (record.cpu, record.task) {
            self.switch(record.time, record.cpu, record.task);
        }
        self.stamp(record.time);
        if record.kind.is_timed() {
            put(&mut self.costs, record.cost.0);
        }
        match record.kind {
            Kind::Enter { function, caller, irq, origin } => {
                self.ops.push(if origin == Origin::Probe { ENTER } else { BRANCH_ENTER } + u8::from(irq));
                put(&mut self.ops, function.0.into());
                put_location(&mut self.ops, caller);
            }
            Kind::Leave(ending) => self.ops.push(RETURNED + ending as u8),
            other => self.push_other(other),
        }
    }

    #[inline(never)]
    fn push_other(&mut self, kind: Kind) {
        let ops = &mut self.ops;
        let mut words = |op: u8, text: &str| {
            ops.push(op);
            put_bytes(ops, text.as_bytes());
        };
        match &kind {
            Kind::Enter { .. } | Kind::Leave(_) => unreachable!("`push` has them"),
            Kind::Log(line) => words(LOG, line),
            Kind::Change(text) => words(CHANGE, text),
            Kind::Gap(text) => words(GAP, text),
            Kind::Name(identity) => {
                self.names.insert(self.context.1, (*identity, true));
                ops.push(NAME);
                put(ops, identity.pid.into());
                put_bytes(ops, identity.comm.as_bytes());
            }
            Kind::TaskExit => {
                self.names.remove(&self.context.1);
                ops.push(TASK_EXIT);
            }
            Kind::Overrun => ops.push(OVERRUN),
            Kind::Lost => ops.push(LOST),
            Kind::Off => ops.push(OFF),
            Kind::On => ops.push(ON),
            Kind::Branch(source, Seen::Branch { transfer, from, to }) => {
                ops.extend([BRANCH, *source as u8, *transfer as u8]);
                put_location(ops, *from);
                put_location(ops, *to);
            }
            Kind::Branch(source, Seen::Gap(gap)) => {
                ops.extend([BRANCH_GAP, *source as u8, gap.cause as u8]);
                put(ops, gap.lost);
            }
            Kind::Arguments(words) => {
                ops.extend([ARGUMENTS, words.len() as u8]);
                words.iter().for_each(|&word| put(ops, zigzag(word)));
            }
            Kind::Result(word) => {
                ops.push(RESULT);
                put(ops, zigzag(*word));
            }
            Kind::Event(event) => {
                words(EVENT, &event.name);
                put_bytes(ops, event.text.as_bytes());
                put(ops, event.fields.len() as u64);
                for (name, field) in &event.fields {
                    put_bytes(ops, name.as_bytes());
                    ops.push(matches!(field, Field::Text(_)).into());
                    match field {
                        Field::Number(number) => put(ops, zigzag(number.cast_unsigned())),
                        Field::Text(text) => put_bytes(ops, text.as_bytes()),
                    }
                }
            }
            Kind::Patch(patch) => {
                ops.push(PATCH);
                put_location(ops, patch.target);
                put_bytes(ops, &patch.bytes);
                put_location(ops, patch.writer);
            }
        }
    }

    /// The finished body. The next one starts from nothing, so each decodes alone.
    pub fn take(&mut self) -> Vec<u8> {
        let mut body = Vec::with_capacity(self.ops.len() + self.costs.len() + self.times.len() + 8);
        put_bytes(&mut body, &self.ops);
        put_bytes(&mut body, &self.costs);
        body.extend(&self.times);
        [&mut self.ops, &mut self.costs, &mut self.times].into_iter().for_each(Vec::clear);
        (self.time, self.context) = Default::default();
        self.names.values_mut().for_each(|(_, is_in_chunk)| *is_in_chunk = false);
        body
    }
}
