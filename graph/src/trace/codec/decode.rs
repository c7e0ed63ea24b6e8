//! From a body to records.

use super::*;
use crate::branch::{Cause, Gap, Seen, Source, Transfer};
use crate::{Comm, Ending, Event, Field, Identity, Kind, Location, Nanos, Origin, Patch, Record, SymbolId, TaskId};

/// No record is on a vCPU of this number, or from this late, which is years.
const MOST_CPUS: u16 = 1024;
const LATEST: u64 = 1 << 58;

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
    let (value, len) = long(column)?;
    *column = &column[len..];
    value.try_into().ok()
}

/// The number that `bytes` start with, and its length.
#[cold]
fn long(bytes: &[u8]) -> Option<(u64, usize)> {
    let len = 1 + bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    Some((bytes[..len].iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)), len))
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

/// One of the two commonest records, of the same vCPU and task as the record before.
pub enum Plain {
    Enter { function: SymbolId, caller: Location, irq: bool },
    Return,
}

#[derive(Clone, Copy)]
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

    /// The next record with its time and its cost, if it is plain and sound. Otherwise it is left for [`Self::next`].
    #[inline(always)]
    pub fn next_plain(&mut self) -> Option<(Plain, Nanos, Nanos)> {
        let Self { mut ops, mut costs, mut times, symbols, .. } = *self;
        let plain = match *ops.split_off_first()? {
            RETURNED => Plain::Return,
            op @ (ENTER | ENTER_IRQ) => Plain::Enter {
                function: SymbolId(take(&mut ops).filter(|&id| (id as usize) < symbols)?),
                caller: take_location(&mut ops, symbols)?,
                irq: op == ENTER_IRQ,
            },
            _ => return None,
        };
        let time = Some(self.time.0.wrapping_add(unzigzag(take(&mut times)?))).filter(|&time| time < LATEST)?;
        let cost = take(&mut costs)?;
        (self.ops, self.costs, self.times, self.time) = (ops, costs, times, Nanos(time));
        Some((plain, self.time, Nanos(cost)))
    }

    /// `None` if the bytes are not a record.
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
