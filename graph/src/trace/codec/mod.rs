//! Encodes and decodes a *stream*, which is the records that one thread has put into one segment of a trace.
//!
//! Call sequences repeat and their timings do not, so the two are kept in separate columns. If they were mixed, the timings
//! would break up every match that the compressor could find. The two main columns have a fixed size for each record, so that
//! neither side has to parse a plain call.

mod decoder;
mod encoder;
mod legacy;
mod merge;
mod read;
mod write;

use serde::{Deserialize, Serialize};

pub use self::decoder::{CallStep, Decoder, Item};
pub use self::encoder::{Burst, Encoder, MAX_RECORDS};
pub use self::legacy::upgrade;
pub use self::merge::{Merge, Order};
pub use self::read::{MAX_CPUS, read_number, read_operations};
pub use self::write::write_number;
use crate::{Location, SymbolId, TaskId};

/// A valid record's time is below this, which is about nine years.
pub const MAX_TIME_NS: u64 = 1 << 58;

/// A function and one of its return addresses. A trace numbers these, so that an entry takes only that number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallSite {
    pub function: SymbolId,
    pub caller: Location,
}

impl CallSite {
    /// Returns how many symbols a trace must have for this site to be valid.
    pub fn symbols_needed(&self) -> usize {
        self.caller.symbol.map_or(0, |id| id.0).max(self.function.0) as usize + 1
    }
}

/// A step has room for this many call sites. The entries of further ones are written out as operations.
pub const MAX_CALL_SITES: usize = 1 << (u32::BITS - step::SITE_SHIFT);

/// The uncompressed columns of a stream.
#[derive(Default)]
pub struct Stream {
    /// The nanoseconds that one in `times` stands for.
    pub time_unit: u32,
    /// Four bytes for each record.
    pub steps: Vec<u8>,
    /// One byte for each record.
    pub times: Vec<u8>,
    /// The times and the costs that those have no room for.
    pub long_times: Vec<u8>,
    pub long_costs: Vec<u8>,
    /// The records that are neither the entry nor the return of a probed call.
    pub operations: Vec<u8>,
}

impl Stream {
    pub const COLUMNS: usize = 5;

    pub fn columns(&self) -> [&[u8]; Self::COLUMNS] {
        [&self.steps, &self.times, &self.long_times, &self.long_costs, &self.operations]
    }

    pub fn columns_mut(&mut self) -> [&mut Vec<u8>; Self::COLUMNS] {
        [&mut self.steps, &mut self.times, &mut self.long_times, &mut self.long_costs, &mut self.operations]
    }
}

/// The fields of a step: a cost in the low bits, then its kind, and then the number of an entry's call site.
mod step {
    /// This cost says that the real one is among the long costs. An inline probe's is nearly always the same after the same step,
    /// so it compresses best as a part of the next. A trap's varies, and is far above this.
    pub const LONG_COST: u32 = (1 << 10) - 1;

    pub const KIND: u32 = 3 << 10;
    pub const RETURN: u32 = 0;
    pub const OPERATION: u32 = 1 << 10;
    pub const ENTER: u32 = 2 << 10;
    pub const ENTER_IRQ: u32 = 3 << 10;

    pub const SITE_SHIFT: u32 = 12;
}

/// The bytes in the column of times that are not themselves a number of units.
mod long_time {
    pub const IN_UNITS: u8 = 254;
    /// The difference is signed, because a task's exit is noticed after the fact.
    pub const IN_NANOS: u8 = 255;
}

/// The format limits the number of a call's arguments to this.
pub const MAX_ARGUMENTS: usize = u8::MAX as usize;

/// The numbers of the operations. docs/trace-format.md lists their operands.
mod op {
    pub const CONTEXT: u8 = 0;
    pub const ENTER: u8 = 1;
    pub const ENTER_IRQ: u8 = 2;
    pub const RETURNED: u8 = 3;
    pub const INFERRED: u8 = 4;
    pub const TASK_EXITED: u8 = 5;
    pub const OPEN: u8 = 6;
    pub const NAME: u8 = 7;
    pub const TASK_EXIT: u8 = 8;
    pub const OVERRUN: u8 = 9;
    pub const LOST: u8 = 10;
    pub const LOG: u8 = 11;
    pub const BRANCH_ENTER: u8 = 12;
    pub const BRANCH_ENTER_IRQ: u8 = 13;
    pub const BRANCH: u8 = 14;
    pub const BRANCH_GAP: u8 = 15;
    pub const CHANGE: u8 = 16;
    pub const GAP: u8 = 17;
    pub const OFF: u8 = 18;
    pub const ON: u8 = 19;
    pub const ARGUMENTS: u8 = 20;
    pub const RESULT: u8 = 21;
    pub const EVENT: u8 = 22;
    pub const PATCH: u8 = 23;
    pub const VALUES: u8 = 24;
    pub const RETURN_VALUES: u8 = 25;
    pub const OCCURRENCE: u8 = 26;
    pub const EXIT_SITE: u8 = 27;
    pub const WARNING: u8 = 28;
    pub const HANDOVER: u8 = 29;
    pub const WAKEUP: u8 = 30;
    pub const NEW_TASK: u8 = 31;
    pub const STACK: u8 = 32;
    pub const RUNNABLE: u8 = 33;
}

/// The tags that say what kind of value follows.
mod tag {
    pub const UNKNOWN: u8 = 0;
    pub const UNREADABLE: u8 = 1;
    pub const NUMBER: u8 = 2;
    pub const BYTES: u8 = 3;
    pub const CUT_BYTES: u8 = 4;
    pub const LIST: u8 = 5;
    pub const CUT_LIST: u8 = 6;
}

// The tags that say what a field holds in an event of format 1.
const NUMBER_FIELD: u8 = 0;
const TEXT_FIELD: u8 = 1;

/// The vCPU and task that records belong to. It is stored only when it changes.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Context {
    pub cpu: u16,
    pub task: TaskId,
}

/// Maps two's-complement numbers near zero, of either sign, to small unsigned numbers.
#[inline(always)]
fn zigzag(value: u64) -> u64 {
    (value << 1) ^ (value.cast_signed() >> 63).cast_unsigned()
}

#[inline(always)]
fn unzigzag(value: u64) -> u64 {
    (value >> 1) ^ (value & 1).wrapping_neg()
}
