//! The body of a records chunk.
//!
//! Call sequences repeat and their timings do not, so they are kept in separate columns, as are the tracer's costs:
//! mixed, the timings would break up every match that the compressor could find.

use rustc_hash::FxHashMap;

use crate::branch::{Cause, Gap, Seen, Source, Transfer};
use crate::{Comm, Ending, Event, Field, Identity, Kind, Location, Nanos, Origin, Patch, Record, SymbolId, TaskId};

/// No record is on a vCPU of this number, or from this late, which is years.
const MOST_CPUS: u16 = 1024;
const LATEST: u64 = 1 << 58;

const CONTEXT: u8 = 0;
const ENTER: u8 = 1;
const ENTER_IRQ: u8 = 2;
const RETURNED: u8 = 3;
const INFERRED: u8 = 4;
const TASK_EXITED: u8 = 5;
const OPEN: u8 = 6;
const NAME: u8 = 7;
const TASK_EXIT: u8 = 8;
const OVERRUN: u8 = 9;
const LOST: u8 = 10;
const LOG: u8 = 11;
const BRANCH_ENTER: u8 = 12;
const BRANCH_ENTER_IRQ: u8 = 13;
const BRANCH: u8 = 14;
const BRANCH_GAP: u8 = 15;
const CHANGE: u8 = 16;
const GAP: u8 = 17;
const OFF: u8 = 18;
const ON: u8 = 19;
const ARGUMENTS: u8 = 20;
const RESULT: u8 = 21;
const EVENT: u8 = 22;
const PATCH: u8 = 23;

#[inline(always)]
fn put(column: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        column.push(value as u8 | 0x80);
        value >>= 7;
    }
    column.push(value as u8);
}

/// Small numbers of either sign become small.
#[inline(always)]
fn zigzag(value: u64) -> u64 {
    value << 1 ^ (value.cast_signed() >> 63).cast_unsigned()
}

#[inline(always)]
fn unzigzag(value: u64) -> u64 {
    value >> 1 ^ (value & 1).wrapping_neg()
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

#[inline(always)]
fn take<T: TryFrom<u64>>(column: &mut &[u8]) -> Option<T> {
    // Most numbers have one byte or two, and which of those is not predictable.
    if let [first, second, ..] = **column
        && first & second < 0x80
    {
        let more = first >> 7;
        *column = &column[1 + usize::from(more)..];
        return (u64::from(first & 0x7f) | u64::from(second & more.wrapping_neg()) << 7).try_into().ok();
    }
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = column.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return value.try_into().ok();
        }
    }
    None
}

fn take_bytes<'a>(column: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len: usize = take(column)?;
    column.split_off(..len)
}

fn take_text(column: &mut &[u8]) -> Option<Box<str>> {
    Some(String::from_utf8_lossy(take_bytes(column)?).into())
}

fn take_one_of<T: Copy>(column: &mut &[u8], all: &[T]) -> Option<T> {
    all.get(take::<usize>(column)?).copied()
}

#[inline(always)]
fn take_location(column: &mut &[u8], symbols: usize) -> Option<Location> {
    let id = take::<u32>(column).filter(|&id| id as usize <= symbols)?;
    Some(Location { symbol: id.checked_sub(1).map(SymbolId), offset: take(column)? })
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

pub struct Decoder<'a> {
    ops: &'a [u8],
    costs: &'a [u8],
    times: &'a [u8],
    time: Nanos,
    context: (u16, TaskId),
    symbols: usize,
}

impl<'a> Decoder<'a> {
    /// `symbols` is how many the trace has: every id that comes out is below it.
    pub fn new(mut body: &'a [u8], symbols: usize) -> Option<Self> {
        let (ops, costs) = (take_bytes(&mut body)?, take_bytes(&mut body)?);
        Some(Self { ops, costs, times: body, time: Nanos(0), context: Default::default(), symbols })
    }

    pub fn is_done(&self) -> bool {
        self.ops.is_empty()
    }

    /// `None` if the bytes are not a record.
    #[inline(always)]
    pub fn next(&mut self) -> Option<Record> {
        let (ops, symbols) = (&mut self.ops, self.symbols);
        let mut op = *ops.split_off_first()?;
        if op == CONTEXT {
            self.context = (take(ops).filter(|&cpu| cpu < MOST_CPUS)?, TaskId(take(ops)?));
            op = *ops.split_off_first()?;
        }
        self.time.0 = Some(self.time.0.wrapping_add(unzigzag(take(&mut self.times)?))).filter(|&time| time < LATEST)?;
        let kind = match op {
            ENTER | ENTER_IRQ | BRANCH_ENTER | BRANCH_ENTER_IRQ => Kind::Enter {
                function: SymbolId(take(ops).filter(|&id| (id as usize) < symbols)?),
                caller: take_location(ops, symbols)?,
                irq: matches!(op, ENTER_IRQ | BRANCH_ENTER_IRQ),
                origin: if op < BRANCH_ENTER { Origin::Probe } else { Origin::Branch },
            },
            RETURNED => Kind::Leave(Ending::Returned),
            _ => {
                let (kind, rest) = take_other(op, ops, symbols)?;
                *ops = rest;
                kind
            }
        };
        let cost = Nanos(if kind.is_timed() { take(&mut self.costs)? } else { 0 });
        Some(Record { time: self.time, cost, cpu: self.context.0, task: self.context.1, kind })
    }
}

/// Gives the operations after it too.
#[inline(never)]
fn take_other(op: u8, mut rest: &[u8], symbols: usize) -> Option<(Kind, &[u8])> {
    let ops = &mut rest;
    let kind = match op {
        INFERRED => Kind::Leave(Ending::Inferred),
        TASK_EXITED => Kind::Leave(Ending::TaskExited),
        OPEN => Kind::Leave(Ending::Open),
        NAME => Kind::Name(Identity { pid: take(ops)?, comm: Comm::new(take_bytes(ops)?) }),
        TASK_EXIT => Kind::TaskExit,
        OVERRUN => Kind::Overrun,
        LOST => Kind::Lost,
        OFF => Kind::Off,
        ON => Kind::On,
        LOG => Kind::Log(take_text(ops)?),
        CHANGE => Kind::Change(take_text(ops)?),
        GAP => Kind::Gap(take_text(ops)?),
        BRANCH => Kind::Branch(
            take_one_of(ops, Source::ALL)?,
            Seen::Branch {
                transfer: take_one_of(ops, Transfer::ALL)?,
                from: take_location(ops, symbols)?,
                to: take_location(ops, symbols)?,
            },
        ),
        BRANCH_GAP => Kind::Branch(
            take_one_of(ops, Source::ALL)?,
            Seen::Gap(Gap { cause: take_one_of(ops, Cause::ALL)?, lost: take(ops)? }),
        ),
        ARGUMENTS => Kind::Arguments((0..take::<u8>(ops)?).map(|_| take(ops).map(unzigzag)).collect::<Option<_>>()?),
        RESULT => Kind::Result(unzigzag(take(ops)?)),
        EVENT => {
            let (name, text, count) = (take_text(ops)?.into(), take_text(ops)?.into(), take::<u8>(ops)?);
            let field = |_| match (take_text(ops)?.into(), take::<u8>(ops)?) {
                (name, 0) => Some((name, Field::Number(unzigzag(take(ops)?).cast_signed()))),
                (name, _) => Some((name, Field::Text(take_text(ops)?.into()))),
            };
            Kind::Event(Box::new(Event { name, text, fields: (0..count).map(field).collect::<Option<_>>()? }))
        }
        PATCH => Kind::Patch(Box::new(Patch {
            target: take_location(ops, symbols)?,
            bytes: take_bytes(ops)?.into(),
            writer: take_location(ops, symbols)?,
        })),
        _ => return None,
    };
    Some((kind, rest))
}
