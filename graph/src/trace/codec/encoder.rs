//! Appends records to the columns of a stream.

use super::write::{write_number, write_operation};
use super::{Context, Stream, long_time, op, step, zigzag};
use crate::{Kind, Nanos};

/// The fractional bits of [`Encoder::per_unit`].
const RECIPROCAL_BITS: u32 = 32;

/// A segment ends once one of its streams has this many records, or this many bytes of operations. Longer ones would compress
/// better, and a reader would have further to go from a checkpoint.
pub const MAX_RECORDS: usize = 128 << 10;
const MAX_OPERATIONS_LEN: usize = 512 << 10;

/// The most records that a [`Burst`] takes. This is a power of two.
const BURST_LEN: usize = 2048;

pub struct Encoder {
    stream: Stream,
    /// Where a burst puts its steps and times.
    staged: Box<([[u8; 4]; BURST_LEN], [u8; BURST_LEN])>,
    /// The reciprocal of the stream's unit of time, which saves a division.
    per_unit: u64,
    /// The time of the last record.
    time: u64,
    /// See [`Self::order`]. This is brought up to date only when the time goes back.
    order: u64,
}

#[inline(always)]
fn enter_step(site: u32, irq: bool) -> u32 {
    site << step::SITE_SHIFT | if irq { step::ENTER_IRQ } else { step::ENTER }
}

impl Encoder {
    /// Makes an encoder whose times take the least room if they are multiples of `time_unit` nanoseconds.
    pub fn new(time_unit: u32) -> Self {
        let per_unit = (1u64 << RECIPROCAL_BITS).div_ceil(time_unit.into());
        let staged = Box::new(([[0; 4]; BURST_LEN], [0; BURST_LEN]));
        Self { stream: Stream { time_unit, ..Stream::default() }, staged, per_unit, time: 0, order: 0 }
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn into_stream(self) -> Stream {
        self.stream
    }

    /// Returns the number of steps so far.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.stream.times.len()
    }

    /// Returns whether the stream is long enough to end its segment.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.len() >= MAX_RECORDS || self.stream.operations.len() >= MAX_OPERATIONS_LEN
    }

    /// Starts a stream that can be decoded without the one so far.
    pub fn clear(&mut self) {
        self.stream.columns_mut().into_iter().for_each(Vec::clear);
        (self.time, self.order) = (0, 0);
    }

    /// Returns the last record's place among those of all streams: the greatest of the times and the handovers up to it.
    pub fn order(&self) -> u64 {
        self.order.max(self.time)
    }

    /// Says whose the next records are. With a `handover`, they come after all records of other streams whose order is below that.
    pub fn push_context(&mut self, context: Context, handover: Option<u64>, time: Nanos) {
        self.push_step(step::OPERATION, time, 0);
        let operations = &mut self.stream.operations;
        match handover {
            Some(order) => {
                operations.push(op::HANDOVER);
                write_number(operations, order);
                self.order = self.order.max(order);
            }
            None => operations.push(op::CONTEXT),
        }
        write_number(operations, context.cpu.into());
        write_number(operations, context.task.0.into());
    }

    /// Appends the entry of a probed call from the call site with this number.
    #[inline(always)]
    pub fn push_enter(&mut self, site: u32, irq: bool, time: Nanos, cost: u64) {
        self.push_step(enter_step(site, irq), time, cost);
    }

    #[inline(always)]
    pub fn push_return(&mut self, time: Nanos, cost: u64) {
        self.push_step(step::RETURN, time, cost);
    }

    /// Appends any record.
    pub fn push_operation(&mut self, kind: &Kind, time: Nanos, cost: u64) {
        self.push_step(step::OPERATION, time, if kind.is_timed() { cost } else { 0 });
        write_operation(&mut self.stream.operations, kind);
    }

    /// Returns what [`Self::push_encoded`] takes for a record of this kind.
    pub fn encode_operation(kind: &Kind) -> Vec<u8> {
        let mut operation = Vec::new();
        write_operation(&mut operation, kind);
        operation
    }

    /// Appends a record whose operation is already encoded.
    pub fn push_encoded(&mut self, operation: &[u8], time: Nanos, cost: u64) {
        self.push_step(step::OPERATION, time, cost);
        self.stream.operations.extend_from_slice(operation);
    }

    /// Starts a burst, which can make the stream at most `max_len` steps long.
    #[inline(always)]
    pub fn burst(&mut self, max_len: usize) -> Burst<'_> {
        Burst { len: 0, max_len: max_len.saturating_sub(self.len()).min(BURST_LEN), encoder: self }
    }

    #[inline(always)]
    fn push_step(&mut self, step: u32, time: Nanos, cost: u64) {
        let (step, time) = self.encode_step(step, time, cost);
        self.stream.steps.extend_from_slice(&step);
        self.stream.times.push(time);
    }

    /// Returns a record's bytes for the columns of steps and of times, and writes whatever those have no room for.
    #[inline(always)]
    fn encode_step(&mut self, step: u32, Nanos(time): Nanos, mut cost: u64) -> ([u8; 4], u8) {
        if cost >= step::LONG_COST.into() {
            self.push_long_cost(cost);
            cost = step::LONG_COST.into();
        }
        let elapsed = time.wrapping_sub(self.time);
        let mut code = elapsed.wrapping_mul(self.per_unit) >> RECIPROCAL_BITS;
        if code >= long_time::IN_UNITS.into() || code * u64::from(self.stream.time_unit) != elapsed {
            code = self.push_long_time(time).into();
        }
        self.time = time;
        ((step | cost as u32).to_le_bytes(), code as u8)
    }

    #[cold]
    #[inline(never)]
    fn push_long_cost(&mut self, cost: u64) {
        write_number(&mut self.stream.long_costs, cost);
    }

    /// Returns the byte for the column of times.
    #[cold]
    #[inline(never)]
    fn push_long_time(&mut self, time: u64) -> u8 {
        let unit = u64::from(self.stream.time_unit);
        match time.checked_sub(self.time) {
            Some(elapsed) if elapsed % unit == 0 => {
                write_number(&mut self.stream.long_times, elapsed / unit);
                long_time::IN_UNITS
            }
            _ => {
                self.order = self.order();
                write_number(&mut self.stream.long_times, zigzag(time.wrapping_sub(self.time)));
                long_time::IN_NANOS
            }
        }
    }
}

/// Takes many entries and returns in a row, and moves them to the columns at once when it is dropped.
pub struct Burst<'a> {
    encoder: &'a mut Encoder,
    len: usize,
    max_len: usize,
}

impl Burst<'_> {
    /// Returns how many more records may be pushed.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.max_len - self.len
    }

    #[inline(always)]
    pub fn push_enter(&mut self, site: u32, irq: bool, time: Nanos, cost: u64) {
        self.push_step(enter_step(site, irq), time, cost);
    }

    #[inline(always)]
    pub fn push_return(&mut self, time: Nanos, cost: u64) {
        self.push_step(step::RETURN, time, cost);
    }

    #[inline(always)]
    fn push_step(&mut self, step: u32, time: Nanos, cost: u64) {
        let encoded = self.encoder.encode_step(step, time, cost);
        let (steps, times) = &mut *self.encoder.staged;
        (steps[self.len % BURST_LEN], times[self.len % BURST_LEN]) = encoded;
        self.len += 1;
    }
}

impl Drop for Burst<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let Encoder { stream, staged, .. } = self.encoder;
        stream.steps.extend_from_slice(staged.0[..self.len].as_flattened());
        stream.times.extend_from_slice(&staged.1[..self.len]);
    }
}
