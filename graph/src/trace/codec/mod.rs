//! The body of a records chunk.
//!
//! Call sequences repeat and their timings do not, so they are kept in separate columns, as are the tracer's costs:
//! mixed, the timings would break up every match that the compressor could find.

mod decode;
mod encode;

pub use self::decode::{Decoder, Plain};
pub use self::encode::{Encoder, Operands};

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

/// Small numbers of either sign become small.
#[inline(always)]
fn zigzag(value: u64) -> u64 {
    value << 1 ^ (value.cast_signed() >> 63).cast_unsigned()
}

#[inline(always)]
fn unzigzag(value: u64) -> u64 {
    value >> 1 ^ (value & 1).wrapping_neg()
}
