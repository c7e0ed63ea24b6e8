//! Takes the streams of a segment in turns.

use super::{Decoder, MAX_TIME_NS, Stream};

/// How much of the order among vCPUs a reader needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// The records of all streams are merged by their times.
    ByTime,
    /// Only each task's own records stay in order. A stream's turn then lasts until it takes a task over from another.
    ByTask,
}

pub struct Merge<'a> {
    decoders: Vec<Decoder<'a>>,
    /// The order of each one's next record as of its last turn, or `None` if it has no more.
    next_orders: Vec<Option<u64>>,
    /// The index of the one whose turn it is.
    current: usize,
    order: Order,
}

impl<'a> Merge<'a> {
    /// This and the other methods return `None` for bad input.
    pub fn new(streams: &'a [Stream], symbol_count: usize, order: Order) -> Option<Self> {
        let decoders = streams.iter().map(|stream| Decoder::new(stream, symbol_count)).collect::<Option<Vec<_>>>()?;
        let next_orders = decoders.iter().map(next_order).collect::<Option<_>>()?;
        Some(Self { decoders, next_orders, current: 0, order })
    }

    /// Gives the turn to the stream whose next record comes first. Returns `false` if all have ended.
    pub fn next_turn(&mut self) -> Option<bool> {
        let Some(decoder) = self.decoders.get(self.current) else { return Some(false) };
        self.next_orders[self.current] = next_order(decoder)?;
        let waiting = || self.next_orders.iter().enumerate().filter_map(|(index, order)| Some(((*order)?, index)));
        let Some((_, first)) = waiting().min() else { return Some(false) };

        // Of two records with the same order, that of the earlier stream comes first.
        let limits = waiting().filter(|&(_, index)| index != first && self.order == Order::ByTime);
        let limit = limits.map(|(order, index)| order - u64::from(index < first)).min();
        self.decoders[first].limit = limit.unwrap_or(MAX_TIME_NS - 1);
        self.current = first;
        Some(true)
    }

    /// Returns the decoder whose turn it is.
    #[inline(always)]
    pub fn decoder(&mut self) -> &mut Decoder<'a> {
        &mut self.decoders[self.current]
    }

    /// Returns whether that decoder has to let the others go first. This is never so before it has moved.
    #[inline]
    pub fn is_turn_over(&self) -> Option<bool> {
        let decoder = &self.decoders[self.current];
        if decoder.is_done() || self.decoders.len() == 1 {
            return Some(decoder.is_done());
        }
        let (order, is_handover) = decoder.peek_order()?;
        let comes_earlier = |(index, other): (usize, &Option<u64>)| {
            index != self.current && other.is_some_and(|other| (other, index) < (order, self.current))
        };
        Some(order > decoder.limit || (is_handover && self.next_orders.iter().enumerate().any(comes_earlier)))
    }
}

fn next_order(decoder: &Decoder<'_>) -> Option<Option<u64>> {
    if decoder.is_done() { Some(None) } else { decoder.peek_order().map(|(order, _)| Some(order)) }
}
