//! Encodes and decodes the body of a records chunk.
//!
//! Call sequences repeat and their timings do not, so operations, times and the tracer's costs are kept in separate
//! columns. If they were mixed, the timings would break up every match that the compressor could find.

mod decode;
mod encode;

pub use self::decode::{CallRecord, Decoder};
pub use self::encode::{EncodedOperands, Encoder};
use crate::TaskId;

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
struct Context {
    cpu: u16,
    task: TaskId,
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
