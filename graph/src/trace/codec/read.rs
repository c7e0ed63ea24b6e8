//! Reads operations and their operands. The bytes are untrusted: every function returns `None` for bad input.

use super::{CallSite, Context, NUMBER_FIELD, op, tag, unzigzag};
use crate::branch::{Cause, Gap, Seen, Source, Transfer};
use crate::value::{SchemaId, Value};
use crate::{Comm, Ending, Event, Field, Identity, Kind, Location, Origin, Patch, StackFrame, SymbolId, TaskId};

/// A valid record's vCPU number is below this.
pub const MAX_CPUS: u16 = 1024;
/// Valid lists of values are nested less deeply than this.
const MAX_VALUE_DEPTH: usize = 16;
/// The length of the longest LEB128 that fits in 64 bits.
const MAX_NUMBER_LEN: usize = 10;

/// Reads an unsigned LEB128 from the start of `column`, and moves past it.
#[inline(always)]
pub fn read_number<T: TryFrom<u64>>(column: &mut &[u8]) -> Option<T> {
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
pub fn read_word(column: &mut &[u8]) -> Option<u64> {
    read_number(column).map(unzigzag)
}

pub fn read_bytes<'a>(column: &mut &'a [u8]) -> Option<&'a [u8]> {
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

pub fn read_context(operands: &mut &[u8]) -> Option<Context> {
    Some(Context { cpu: read_number(operands).filter(|&cpu| cpu < MAX_CPUS)?, task: TaskId(read_number(operands)?) })
}

#[inline(always)]
pub fn read_call_site(operands: &mut &[u8], symbol_count: usize) -> Option<CallSite> {
    Some(CallSite { function: read_symbol(operands, symbol_count)?, caller: read_location(operands, symbol_count)? })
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

fn read_stack(operands: &mut &[u8], symbol_count: usize) -> Option<Box<[StackFrame]>> {
    let count: u16 = read_number(operands)?;
    let mut read_frame = || {
        Some(StackFrame {
            function: read_symbol(operands, symbol_count)?,
            irq: read_variant(operands, &[false, true])?,
        })
    };
    (0..count).map(|_| read_frame()).collect()
}

/// Reads one operation, which must not be a change of context. Every symbol id that comes out is below `symbol_count`.
pub fn read_operation(operands: &mut &[u8], symbol_count: usize) -> Option<Kind> {
    Some(match *operands.split_off_first()? {
        operation @ (op::ENTER | op::ENTER_IRQ | op::BRANCH_ENTER | op::BRANCH_ENTER_IRQ) => {
            let CallSite { function, caller } = read_call_site(operands, symbol_count)?;
            let irq = matches!(operation, op::ENTER_IRQ | op::BRANCH_ENTER_IRQ);
            let origin = if matches!(operation, op::ENTER | op::ENTER_IRQ) { Origin::Probe } else { Origin::Branch };
            Kind::Enter { function, caller, irq, origin }
        }
        op::RETURNED => Kind::Leave(Ending::Returned),
        op::INFERRED => Kind::Leave(Ending::Inferred),
        op::TASK_EXITED => Kind::Leave(Ending::TaskExited),
        op::OPEN => Kind::Leave(Ending::Open),
        op::NAME => Kind::Name(Identity { pid: read_number(operands)?, comm: Comm::full(read_bytes(operands)?) }),
        op::TASK_EXIT => Kind::TaskExit,
        op::OVERRUN => Kind::Overrun,
        op::LOST => Kind::Lost,
        op::OFF => Kind::Off,
        op::ON => Kind::On,
        op::RUNNABLE => Kind::Runnable,
        op::WAKEUP => Kind::Wakeup(read_number(operands)?),
        op::NEW_TASK => Kind::NewTask(read_number(operands)?),
        op::STACK => Kind::Stack(read_stack(operands, symbol_count)?),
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
    })
}

/// Reads operations to the end of `operands`.
pub fn read_operations(mut operands: &[u8], symbol_count: usize) -> Option<Vec<Kind>> {
    std::iter::from_fn(|| (!operands.is_empty()).then(|| read_operation(&mut operands, symbol_count))).collect()
}
