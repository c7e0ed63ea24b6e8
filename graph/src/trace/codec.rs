//! The body of a records chunk.
//!
//! Call sequences repeat and their timings do not, so the two are kept in separate columns: mixed, the timings would
//! break up every match that the compressor could find.

use crate::branch::{Cause, Gap, Seen, Source, Transfer};
use crate::{Comm, Ending, Identity, Kind, Location, Nanos, Origin, Record, SymbolId, TaskId};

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
const GAP: u8 = 15;
const CHANGE: u8 = 16;

fn put(column: &mut Vec<u8>, mut value: u64) {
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

fn put_location(column: &mut Vec<u8>, location: Location) {
    put(column, location.symbol.map_or(0, |id| u64::from(id.0) + 1));
    put(column, location.offset);
}

fn take<T: TryFrom<u64>>(column: &mut &[u8]) -> Option<T> {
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

fn take_location(column: &mut &[u8], symbols: usize) -> Option<Location> {
    let id = take::<u32>(column).filter(|&id| id as usize <= symbols)?;
    Some(Location { symbol: id.checked_sub(1).map(SymbolId), offset: take(column)? })
}

#[derive(Default)]
pub struct Encoder {
    ops: Vec<u8>,
    times: Vec<u8>,
    time: Nanos,
    context: (u16, TaskId),
}

impl Encoder {
    pub fn len(&self) -> usize {
        self.ops.len() + self.times.len()
    }

    pub fn push(&mut self, record: &Record) {
        let ops = &mut self.ops;
        if self.context != (record.cpu, record.task) {
            self.context = (record.cpu, record.task);
            ops.push(CONTEXT);
            put(ops, record.cpu.into());
            put(ops, record.task.0.into());
        }
        // Signed, because a task's exit is noticed after the fact.
        let step = record.time.0.wrapping_sub(self.time.0).cast_signed();
        put(&mut self.times, ((step << 1) ^ (step >> 63)).cast_unsigned());
        self.time = record.time;
        match &record.kind {
            Kind::Enter { function, caller, irq, origin } => {
                ops.push(if *origin == Origin::Probe { ENTER } else { BRANCH_ENTER } + u8::from(*irq));
                put(ops, function.0.into());
                put_location(ops, *caller);
            }
            Kind::Leave(Ending::Returned) => ops.push(RETURNED),
            Kind::Leave(Ending::Inferred) => ops.push(INFERRED),
            Kind::Leave(Ending::TaskExited) => ops.push(TASK_EXITED),
            Kind::Leave(Ending::Open) => ops.push(OPEN),
            Kind::Name(identity) => {
                ops.push(NAME);
                put(ops, identity.pid.into());
                put_bytes(ops, identity.comm.as_bytes());
            }
            Kind::TaskExit => ops.push(TASK_EXIT),
            Kind::Overrun => ops.push(OVERRUN),
            Kind::Lost => ops.push(LOST),
            Kind::Log(line) => {
                ops.push(LOG);
                put_bytes(ops, line.as_bytes());
            }
            Kind::Branch(source, Seen::Branch { transfer, from, to }) => {
                ops.extend([BRANCH, *source as u8, *transfer as u8]);
                put_location(ops, *from);
                put_location(ops, *to);
            }
            Kind::Branch(source, Seen::Gap(gap)) => {
                ops.extend([GAP, *source as u8, gap.cause as u8]);
                put(ops, gap.lost);
            }
            Kind::Change(words) => {
                ops.push(CHANGE);
                put_bytes(ops, words.as_bytes());
            }
        }
    }

    /// The finished body. The next one starts from nothing, so each decodes alone.
    pub fn take(&mut self) -> Vec<u8> {
        let Self { ops, times, .. } = std::mem::take(self);
        let mut body = Vec::with_capacity(ops.len() + times.len() + 4);
        put_bytes(&mut body, &ops);
        body.extend(times);
        body
    }
}

pub struct Decoder<'a> {
    ops: &'a [u8],
    times: &'a [u8],
    time: Nanos,
    context: (u16, TaskId),
    symbols: usize,
}

impl<'a> Decoder<'a> {
    /// `symbols` is how many the trace has: every id that comes out is below it.
    pub fn new(mut body: &'a [u8], symbols: usize) -> Option<Self> {
        let ops = take_bytes(&mut body)?;
        Some(Self { ops, times: body, time: Nanos(0), context: Default::default(), symbols })
    }

    pub fn is_done(&self) -> bool {
        self.ops.is_empty()
    }

    /// `None` if the bytes are not a record.
    #[inline]
    pub fn next(&mut self) -> Option<Record> {
        let ops = &mut self.ops;
        let mut op = *ops.split_off_first()?;
        if op == CONTEXT {
            self.context = (take(ops)?, TaskId(take(ops)?));
            op = *ops.split_off_first()?;
        }
        let step: u64 = take(&mut self.times)?;
        self.time.0 = self.time.0.wrapping_add((step >> 1) ^ (step & 1).wrapping_neg());
        let symbols = self.symbols;
        let kind = match op {
            ENTER | ENTER_IRQ | BRANCH_ENTER | BRANCH_ENTER_IRQ => Kind::Enter {
                function: SymbolId(take(ops).filter(|&id| (id as usize) < symbols)?),
                caller: take_location(ops, symbols)?,
                irq: matches!(op, ENTER_IRQ | BRANCH_ENTER_IRQ),
                origin: if op < BRANCH_ENTER { Origin::Probe } else { Origin::Branch },
            },
            RETURNED => Kind::Leave(Ending::Returned),
            INFERRED => Kind::Leave(Ending::Inferred),
            TASK_EXITED => Kind::Leave(Ending::TaskExited),
            OPEN => Kind::Leave(Ending::Open),
            NAME => Kind::Name(Identity { pid: take(ops)?, comm: Comm::new(take_bytes(ops)?) }),
            TASK_EXIT => Kind::TaskExit,
            OVERRUN => Kind::Overrun,
            LOST => Kind::Lost,
            LOG => Kind::Log(take_text(ops)?),
            BRANCH => Kind::Branch(
                take_one_of(ops, Source::ALL)?,
                Seen::Branch {
                    transfer: take_one_of(ops, Transfer::ALL)?,
                    from: take_location(ops, symbols)?,
                    to: take_location(ops, symbols)?,
                },
            ),
            GAP => Kind::Branch(
                take_one_of(ops, Source::ALL)?,
                Seen::Gap(Gap { cause: take_one_of(ops, Cause::ALL)?, lost: take(ops)? }),
            ),
            CHANGE => Kind::Change(take_text(ops)?),
            _ => return None,
        };
        Some(Record { time: self.time, cpu: self.context.0, task: self.context.1, kind })
    }
}
