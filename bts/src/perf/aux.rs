//! An event whose hardware writes to the AUX ring.
//!
//! The ring has padding in it, so its head says little. What counts is the `PERF_RECORD_AUX` records in the data ring,
//! each of which names a stretch that holds data.

use std::collections::VecDeque;
use std::ops::Range;

use perf_event_open_sys::bindings::{
    PERF_AUX_FLAG_PARTIAL, PERF_AUX_FLAG_TRUNCATED, PERF_RECORD_AUX, PERF_RECORD_LOST, perf_event_attr,
};

use super::Event;
use super::rings::Rings;
use crate::{Error, Source};

/// There is a record each time that the thread is switched out.
const DATA_RING: usize = 256 << 10;
/// A head, and an offset, a size and flags.
const AUX_RECORD: usize = 32;

/// What one fetch found.
pub struct Chunks {
    bytes: Vec<u8>,
    /// Parts of `bytes`, and whether data was lost after each.
    parts: VecDeque<(Range<usize>, bool)>,
}

impl Chunks {
    pub fn new(rings: &Rings) -> Self {
        Self { bytes: vec![0; rings.aux_size()], parts: VecDeque::with_capacity(DATA_RING / AUX_RECORD + 1) }
    }

    /// Copies everything out, so that the hardware can go on while it is decoded. With `join`, stretches that follow
    /// each other become one, since a packet may lie across them.
    pub fn fetch(&mut self, rings: &mut Rings, join: bool) {
        self.parts.clear();
        // The kernel reports a loss only with its next record, which would put the gap after the fact.
        let (end, was_full) = (rings.head(), rings.room() < 2 * AUX_RECORD as u64);
        let (mut used, mut next) = (0, None);
        while self.parts.len() + 1 < self.parts.capacity()
            && let Some((kind, body)) = rings.next(end)
        {
            let word = |index: usize| body.as_chunks().0.get(index).map(|&bytes| u64::from_le_bytes(bytes));
            let (position, size, flags) = match (kind, word(0), word(1), word(2)) {
                (PERF_RECORD_AUX, Some(position), Some(size), Some(flags)) => (position, size, flags),
                (PERF_RECORD_LOST, ..) => {
                    self.parts.push_back((used..used, true));
                    continue;
                }
                _ => continue,
            };
            let fits = size <= (self.bytes.len() - used) as u64;
            let part = used..used + if fits { size as usize } else { 0 };
            rings.take_aux(if fits { position } else { position.wrapping_add(size) }, &mut self.bytes[part.clone()]);
            let lost = !fits || flags & u64::from(PERF_AUX_FLAG_TRUNCATED | PERF_AUX_FLAG_PARTIAL) != 0;
            used = part.end;
            match self.parts.back_mut().filter(|(_, lost)| join && !lost && next == Some(position)) {
                Some(last) => *last = (last.0.start..used, lost),
                None => self.parts.push_back((part, lost)),
            }
            next = Some(position.wrapping_add(size));
        }
        self.parts.extend(was_full.then_some((used..used, true)));
    }

    pub fn first(&self) -> Option<(&[u8], bool)> {
        self.parts.front().map(|(part, lost)| (&self.bytes[part.clone()], *lost))
    }

    pub fn drop_first(&mut self) {
        self.parts.pop_front();
    }
}

pub struct AuxEvent {
    event: Event,
    pub chunks: Chunks,
}

impl AuxEvent {
    pub fn open(source: Source, attributes: perf_event_attr, thread: i32, bytes: usize) -> Result<Self, Error> {
        let event = Event::open(source, attributes, thread, DATA_RING, bytes)?;
        Ok(Self { chunks: Chunks::new(&event.rings), event })
    }

    /// The kernel disables an event whose ring has filled, so enabling is always worth doing after a fetch.
    pub fn set_enabled(&self, enabled: bool) {
        self.event.set_enabled(enabled);
    }

    pub fn fetch(&mut self, join: bool) {
        self.chunks.fetch(&mut self.event.rings, join);
    }
}
