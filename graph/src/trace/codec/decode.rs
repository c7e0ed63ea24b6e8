//! Decodes the records in the body of a chunk. The body is untrusted: every function returns `None` for bad input.

use super::{Context, NUMBER_FIELD, op, tag, unzigzag};
use crate::branch::{Cause, Gap, Seen, Source, Transfer};
use crate::value::{SchemaId, Value};
use crate::{Comm, Ending, Event, Field, Identity, Kind, Location, Nanos, Origin, Patch, Record, SymbolId, TaskId};

/// A valid record's vCPU number is below this.
const MAX_CPUS: u16 = 1024;
/// A valid record's time is below this, which is about nine years.
const MAX_TIME_NS: u64 = 1 << 58;
/// Valid lists of values are nested less deeply than this.
const MAX_VALUE_DEPTH: usize = 16;
/// The length of the longest LEB128 that fits in 64 bits.
const MAX_NUMBER_LEN: usize = 10;

/// Reads an unsigned LEB128 from the start of `column`, and moves past it.
#[inline(always)]
fn read_number<T: TryFrom<u64>>(column: &mut &[u8]) -> Option<T> {
    // Most numbers have one byte or two. The CPU cannot predict which, so both are decoded without a branch.
    if let [first, second, ..] = **column
        && first & second < 0x80
    {
        let has_second = first >> 7;
        let high_bits = second & has_second.wrapping_neg();
        *column = &column[1 + usize::from(has_second)..];
        return (u64::from(first & 0x7f) | (u64::from(high_bits) << 7)).try_into().ok();
    }
    let (value, len) = parse_long_number(column)?;
    *column = &column[len..];
    value.try_into().ok()
}

/// Returns the number that `bytes` start with, and its length.
#[cold]
fn parse_long_number(bytes: &[u8]) -> Option<(u64, usize)> {
    let len = 1 + bytes.iter().take(MAX_NUMBER_LEN).position(|byte| byte & 0x80 == 0)?;
    let value = bytes[..len].iter().rev().fold(0, |value, byte| (value << 7) | u64::from(byte & 0x7f));
    Some((value, len))
}

#[inline(always)]
fn read_word(column: &mut &[u8]) -> Option<u64> {
    read_number(column).map(unzigzag)
}

fn read_bytes<'a>(column: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len: usize = read_number(column)?;
    column.split_off(..len)
}

fn read_text(column: &mut &[u8]) -> Option<String> {
    Some(String::from_utf8_lossy(read_bytes(column)?).into())
}

fn read_variant<T: Copy>(column: &mut &[u8], variants: &[T]) -> Option<T> {
    variants.get(read_number::<usize>(column)?).copied()
}

#[inline(always)]
fn read_symbol(column: &mut &[u8], symbol_count: usize) -> Option<SymbolId> {
    read_number(column).filter(|&id| (id as usize) < symbol_count).map(SymbolId)
}

#[inline(always)]
fn read_location(column: &mut &[u8], symbol_count: usize) -> Option<Location> {
    let id_plus_one = read_number::<u32>(column).filter(|&number| number as usize <= symbol_count)?;
    Some(Location { symbol: id_plus_one.checked_sub(1).map(SymbolId), offset: read_number(column)? })
}

#[inline(always)]
fn read_time(column: &mut &[u8], previous: Nanos) -> Option<Nanos> {
    let time = previous.0.wrapping_add(read_word(column)?);
    (time < MAX_TIME_NS).then_some(Nanos(time))
}

fn read_event(operations: &mut &[u8]) -> Option<Event> {
    let name = read_text(operations)?;
    let text = read_text(operations)?;
    let mut fields = Vec::new();
    for _ in 0..read_number::<u8>(operations)? {
        let field_name = read_text(operations)?;
        let value = match read_number(operations)? {
            NUMBER_FIELD => Field::Number(read_word(operations)?.cast_signed()),
            _ => Field::Text(read_text(operations)?),
        };
        fields.push((field_name, value));
    }
    Some(Event { name, fields, text })
}

fn read_values(operations: &mut &[u8], depth: usize) -> Option<Vec<Value>> {
    let count = read_number(operations).filter(|&count| count <= operations.len() && depth < MAX_VALUE_DEPTH)?;
    let mut read_value = || {
        Some(match *operations.split_off_first()? {
            tag::UNKNOWN => Value::Unknown,
            tag::UNREADABLE => Value::Unreadable(read_word(operations)?),
            tag::NUMBER => Value::Number(read_word(operations)?),
            tag @ (tag::BYTES | tag::CUT_BYTES) => {
                Value::Bytes { bytes: read_bytes(operations)?.into(), is_cut: tag == tag::CUT_BYTES }
            }
            tag @ (tag::LIST | tag::CUT_LIST) => {
                Value::List { items: read_values(operations, depth + 1)?.into(), is_cut: tag == tag::CUT_LIST }
            }
            _ => return None,
        })
    };
    (0..count).map(|_: usize| read_value()).collect()
}

/// Decodes the operands of anything but an entry or a return. Also returns the rest of `operations`, which is passed by
/// value so that the caller's copy can stay in registers.
#[inline(never)]
fn read_rare_operation(operation: u8, mut operations: &[u8], symbol_count: usize) -> Option<(Kind, &[u8])> {
    let operands = &mut operations;
    let kind = match operation {
        op::INFERRED => Kind::Leave(Ending::Inferred),
        op::TASK_EXITED => Kind::Leave(Ending::TaskExited),
        op::OPEN => Kind::Leave(Ending::Open),
        op::NAME => Kind::Name(Identity { pid: read_number(operands)?, comm: Comm::full(read_bytes(operands)?) }),
        op::TASK_EXIT => Kind::TaskExit,
        op::OVERRUN => Kind::Overrun,
        op::LOST => Kind::Lost,
        op::OFF => Kind::Off,
        op::ON => Kind::On,
        op::LOG => Kind::Log(read_text(operands)?.into()),
        op::CHANGE => Kind::Change(read_text(operands)?.into()),
        op::WARNING => Kind::Warning(read_text(operands)?.into()),
        op::GAP => Kind::Gap(read_text(operands)?.into()),
        op::BRANCH => Kind::Branch(
            read_variant(operands, Source::ALL)?,
            Seen::Branch {
                transfer: read_variant(operands, Transfer::ALL)?,
                from: read_location(operands, symbol_count)?,
                to: read_location(operands, symbol_count)?,
            },
        ),
        op::BRANCH_GAP => Kind::Branch(
            read_variant(operands, Source::ALL)?,
            Seen::Gap(Gap { cause: read_variant(operands, Cause::ALL)?, lost: read_number(operands)? }),
        ),
        op::ARGUMENTS => {
            let count: u8 = read_number(operands)?;
            Kind::Arguments((0..count).map(|_| read_word(operands)).collect::<Option<_>>()?)
        }
        op::RESULT => Kind::Result(read_word(operands)?),
        op::VALUES => Kind::Values(read_values(operands, 0)?.into()),
        op::RETURN_VALUES => Kind::ReturnValues(read_values(operands, 0)?.into()),
        op::EXIT_SITE => Kind::ExitSite(read_location(operands, symbol_count)?),
        op::OCCURRENCE => Kind::Occurrence(SchemaId(read_number(operands)?), read_values(operands, 0)?.into()),
        op::EVENT => Kind::Event(Box::new(read_event(operands)?)),
        op::PATCH => Kind::Patch(Box::new(Patch {
            target: read_location(operands, symbol_count)?,
            bytes: read_bytes(operands)?.into(),
            writer: read_location(operands, symbol_count)?,
        })),
        _ => return None,
    };
    Some((kind, operations))
}

/// The entry or return of a probed call, from the same vCPU and task as the record before. Most records are these.
pub enum CallRecord {
    Enter { time: Nanos, cost: Nanos, function: SymbolId, caller: Location, irq: bool },
    Return { time: Nanos, cost: Nanos },
}

#[derive(Clone, Copy)]
pub struct Decoder<'a> {
    operations: &'a [u8],
    costs: &'a [u8],
    times: &'a [u8],
    /// The time of the last record.
    time: Nanos,
    context: Context,
    symbol_count: usize,
}

impl<'a> Decoder<'a> {
    /// Starts to decode `body`. Every symbol id that comes out is below `symbol_count`.
    pub fn new(mut body: &'a [u8], symbol_count: usize) -> Option<Self> {
        let operations = read_bytes(&mut body)?;
        let costs = read_bytes(&mut body)?;
        Some(Self { operations, costs, times: body, time: Nanos(0), context: Context::default(), symbol_count })
    }

    pub fn is_done(&self) -> bool {
        self.operations.is_empty()
    }

    /// Decodes the next record if it is a valid [`CallRecord`]. Anything else is left for [`Self::next`].
    #[inline(always)]
    pub fn next_call(&mut self) -> Option<CallRecord> {
        let mut ahead = *self;
        let record = match *ahead.operations.split_off_first()? {
            op::RETURNED => CallRecord::Return { time: ahead.read_time()?, cost: ahead.read_cost()? },
            operation @ (op::ENTER | op::ENTER_IRQ) => CallRecord::Enter {
                function: read_symbol(&mut ahead.operations, self.symbol_count)?,
                caller: read_location(&mut ahead.operations, self.symbol_count)?,
                irq: operation == op::ENTER_IRQ,
                time: ahead.read_time()?,
                cost: ahead.read_cost()?,
            },
            _ => return None,
        };
        *self = ahead;
        Some(record)
    }

    /// Decodes the next record, of any kind.
    pub fn next(&mut self) -> Option<Record> {
        let mut operation = *self.operations.split_off_first()?;
        if operation == op::CONTEXT {
            self.context = Context {
                cpu: read_number(&mut self.operations).filter(|&cpu| cpu < MAX_CPUS)?,
                task: TaskId(read_number(&mut self.operations)?),
            };
            operation = *self.operations.split_off_first()?;
        }
        let time = self.read_time()?;
        let kind = match operation {
            op::ENTER | op::ENTER_IRQ | op::BRANCH_ENTER | op::BRANCH_ENTER_IRQ => Kind::Enter {
                function: read_symbol(&mut self.operations, self.symbol_count)?,
                caller: read_location(&mut self.operations, self.symbol_count)?,
                irq: matches!(operation, op::ENTER_IRQ | op::BRANCH_ENTER_IRQ),
                origin: if matches!(operation, op::ENTER | op::ENTER_IRQ) { Origin::Probe } else { Origin::Branch },
            },
            op::RETURNED => Kind::Leave(Ending::Returned),
            _ => {
                let (kind, rest) = read_rare_operation(operation, self.operations, self.symbol_count)?;
                self.operations = rest;
                kind
            }
        };
        let cost = if kind.is_timed() { self.read_cost()? } else { Nanos(0) };
        Some(Record { time, cost, cpu: self.context.cpu, task: self.context.task, kind })
    }

    #[inline(always)]
    fn read_time(&mut self) -> Option<Nanos> {
        self.time = read_time(&mut self.times, self.time)?;
        Some(self.time)
    }

    #[inline(always)]
    fn read_cost(&mut self) -> Option<Nanos> {
        read_number(&mut self.costs).map(Nanos)
    }
}
