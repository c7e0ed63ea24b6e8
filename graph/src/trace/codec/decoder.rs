//! Takes records from the columns of a stream. Those are untrusted: every method returns `None` for bad input.

use super::read::{read_context, read_number, read_operation, read_word};
use super::{Context, MAX_TIME_NS, Stream, long_time, op, step};
use crate::{Kind, Nanos};

/// The entry or the return of a probed call. Most records are these.
#[derive(Clone, Copy)]
pub struct CallStep {
    step: u32,
    pub time: Nanos,
    pub cost: Nanos,
}

impl CallStep {
    #[inline(always)]
    pub fn is_return(&self) -> bool {
        self.step & step::KIND == step::RETURN
    }

    /// Returns the number of an entry's call site, which has not been checked.
    #[inline(always)]
    pub fn site(&self) -> u32 {
        self.step >> step::SITE_SHIFT
    }

    #[inline(always)]
    pub fn is_in_interrupt(&self) -> bool {
        self.step & step::KIND == step::ENTER_IRQ
    }
}

/// Anything else that a stream holds.
pub enum Item<'a> {
    /// [`Decoder::context`] has changed. After a handover, another stream may have had any task since this one last did.
    Context { is_handover: bool },
    /// A record, and the bytes of its operation.
    Record { time: Nanos, cost: Nanos, kind: Kind, bytes: &'a [u8] },
}

#[derive(Clone)]
pub struct Decoder<'a> {
    steps: &'a [[u8; 4]],
    times: &'a [u8],
    /// The index of the next record in both.
    position: usize,
    time_unit: u64,
    long_times: &'a [u8],
    long_costs: &'a [u8],
    operations: &'a [u8],
    /// The time of the last record.
    time: u64,
    /// See [`Self::order`]. This is brought up to date only when the time goes back.
    order: u64,
    /// The greatest order that may be taken now.
    pub(super) limit: u64,
    pub context: Context,
    symbol_count: usize,
}

/// Returns the number that `long_times` starts with, and its length. Any that it returns can be multiplied by a unit and added to a time.
#[inline(always)]
fn peek_units(long_times: &[u8]) -> Option<(u64, usize)> {
    let mut rest = long_times;
    let units = read_number::<u32>(&mut rest).filter(|&units| units < 1 << 30)?;
    Some((units.into(), long_times.len() - rest.len()))
}

impl<'a> Decoder<'a> {
    /// Starts to decode `stream`. Every symbol id that comes out is below `symbol_count`.
    pub fn new(stream: &'a Stream, symbol_count: usize) -> Option<Self> {
        let (steps, _) = stream.steps.as_chunks();
        (steps.len() == stream.times.len()).then_some(Self {
            steps,
            times: &stream.times,
            position: 0,
            time_unit: stream.time_unit.into(),
            long_times: &stream.long_times,
            long_costs: &stream.long_costs,
            operations: &stream.operations,
            time: 0,
            order: 0,
            limit: MAX_TIME_NS - 1,
            context: Context::default(),
            symbol_count,
        })
    }

    pub fn is_done(&self) -> bool {
        self.position >= self.steps.len()
    }

    /// Returns the last record's place among those of all streams: the greatest of the times and the handovers up to it.
    #[inline(always)]
    pub fn order(&self) -> u64 {
        self.order.max(self.time)
    }

    /// Returns the order of the next record, and whether that is a handover.
    pub(super) fn peek_order(&self) -> Option<(u64, bool)> {
        let (time, _) = self.peek_time()?;
        let is_operation = u32::from_le_bytes(*self.steps.get(self.position)?) & step::KIND == step::OPERATION;
        let handover = match self.operations {
            [op::HANDOVER, operands @ ..] if is_operation => Some(read_number(&mut { operands })?),
            _ => None,
        };
        let order = self.order().max(time).max(handover.unwrap_or(0));
        (order < MAX_TIME_NS).then_some((order, handover.is_some()))
    }

    /// Returns the time of the next record, and the long times that come after it.
    #[inline(always)]
    fn peek_time(&self) -> Option<(u64, &'a [u8])> {
        let mut long_times = self.long_times;
        let elapsed = match *self.times.get(self.position)? {
            long_time::IN_UNITS => read_number::<u64>(&mut long_times)?.wrapping_mul(self.time_unit),
            long_time::IN_NANOS => read_word(&mut long_times)?,
            units => u64::from(units) * self.time_unit,
        };
        Some((self.time.wrapping_add(elapsed), long_times))
    }

    /// Moves past `step` unless its time is over the limit, and returns its time and its cost.
    #[inline(always)]
    fn take(&mut self, step: u32) -> Option<(Nanos, Nanos)> {
        let code = *self.times.get(self.position)?;
        let mut cost = u64::from(step & step::LONG_COST);
        let time = if code < long_time::IN_UNITS && cost != u64::from(step::LONG_COST) {
            Some(self.time + u64::from(code) * self.time_unit).filter(|&time| time <= self.limit)?
        } else {
            let (time, long_times) = self.peek_time().filter(|&(time, _)| time <= self.limit)?;
            if cost == u64::from(step::LONG_COST) {
                cost = read_number(&mut self.long_costs)?;
            }
            (self.order, self.long_times) = (self.order(), long_times);
            time
        };
        self.time = time;
        self.position += 1;
        Some((Nanos(time), Nanos(cost)))
    }

    /// Takes the next record if it is a valid [`CallStep`] within the limit.
    #[inline(always)]
    pub fn next_call(&mut self) -> Option<CallStep> {
        let step = u32::from_le_bytes(*self.steps.get(self.position)?);
        if step & step::KIND == step::OPERATION {
            return None;
        }
        let (time, cost) = self.take(step)?;
        Some(CallStep { step, time, cost })
    }

    /// Returns the time of the last record.
    pub fn time(&self) -> Nanos {
        Nanos(self.time)
    }

    /// Gives `take` each of the next calls and the nanoseconds since the record before, until it declines one by returning `false`. This
    /// is quicker than [`Self::next_call`], and leaves to that any call with a long cost or with a time that is not in units.
    #[inline(always)]
    pub fn take_plain_calls(&mut self, mut take: impl FnMut(CallStep, u64) -> bool) {
        let Self { steps, time_unit, limit, mut position, mut time, .. } = *self;
        let Some(times) = self.times.get(..steps.len()) else { return };

        while position < steps.len() {
            let (step, code) = (u32::from_le_bytes(steps[position]), times[position]);
            let cost = step & step::LONG_COST;
            if step & step::KIND == step::OPERATION || cost == step::LONG_COST {
                break;
            }
            let (units, long_len) = match code {
                ..long_time::IN_UNITS => (code.into(), 0),
                long_time::IN_UNITS if let Some(found) = peek_units(self.long_times) => found,
                _ => break,
            };
            let elapsed = units * time_unit;
            let next = time + elapsed;
            if next > limit || !take(CallStep { step, time: Nanos(next), cost: Nanos(cost.into()) }, elapsed) {
                break;
            }
            if long_len > 0 {
                self.long_times = &self.long_times[long_len..];
            }
            (position, time) = (position + 1, next);
        }
        (self.position, self.time) = (position, time);
    }

    /// Takes the next record, which [`Self::next_call`] has declined.
    pub fn next_item(&mut self) -> Option<Item<'a>> {
        let step = u32::from_le_bytes(*self.steps.get(self.position)?);
        let (time, cost) = (step & step::KIND == step::OPERATION).then(|| self.take(step))??;
        let before = self.operations;
        if let [operation @ (op::CONTEXT | op::HANDOVER), operands @ ..] = before {
            self.operations = operands;
            let is_handover = *operation == op::HANDOVER;
            if is_handover {
                self.order = self.order.max(read_number(&mut self.operations)?);
            }
            self.context = read_context(&mut self.operations)?;
            return Some(Item::Context { is_handover });
        }
        let kind = read_operation(&mut self.operations, self.symbol_count)?;
        Some(Item::Record { time, cost, kind, bytes: &before[..before.len() - self.operations.len()] })
    }
}
