//! A handle's buffer, and the account of what did not fit in it.

use std::collections::VecDeque;

use crate::{Cause, Gap, Record};

/// Room for a fixed number of records. It never grows.
#[derive(Debug)]
pub struct Buffer {
    records: VecDeque<Record>,
    capacity: usize,
}

impl Buffer {
    /// The size of one record.
    pub const RECORD_BYTES: usize = size_of::<Record>();

    /// Allocates room for `capacity` records, and for no fewer than four.
    pub fn new(capacity: usize) -> Self {
        let capacity = capacity.max(4);
        Self { records: VecDeque::with_capacity(capacity), capacity }
    }

    /// How many records it can hold.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The records that were unread when its handle was released, oldest first.
    pub fn records(&self) -> impl ExactSizeIterator<Item = Record> {
        self.records.iter().copied()
    }
}

/// What happens as a buffer fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The newest records replace the oldest.
    Overwrite,
    /// With this many records unread, [`crate::Handle::wait`] returns. If the buffer fills anyway, the newest are lost.
    Threshold(usize),
}

/// A handle's totals since its request or its last reset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Branches that its source gave it.
    pub records: u64,
    /// Records that were lost, in the source or in the buffer. A loss of unknown size counts as one.
    pub lost: u64,
}

/// A buffer that is in use.
pub struct Store {
    buffer: Buffer,
    mode: Mode,
    /// Records that have not fitted and are not yet marked: before the oldest if overwriting, else after the newest.
    unmarked: u64,
    pub counts: Counts,
}

impl Store {
    pub fn new(mut buffer: Buffer, mode: Mode) -> Self {
        buffer.records.clear();
        Self { buffer, mode, unmarked: 0, counts: Counts::default() }
    }

    /// How many records a read would give.
    pub fn len(&self) -> usize {
        self.buffer.records.len() + usize::from(self.unmarked > 0)
    }

    pub fn is_due(&self) -> bool {
        matches!(self.mode, Mode::Threshold(threshold) if self.len() >= threshold.min(self.buffer.capacity - 1))
    }

    fn take_mark(&mut self) -> Option<Record> {
        (self.unmarked > 0)
            .then(|| Record::Gap(Gap { cause: Cause::Overflow, lost: std::mem::take(&mut self.unmarked) }))
    }

    fn lose_one(&mut self) {
        self.unmarked += 1;
        self.counts.lost += 1;
    }

    pub fn push(&mut self, record: Record) {
        match record {
            Record::Branch(_) => self.counts.records += 1,
            Record::Gap(Gap { cause: Cause::Paused, .. }) => {}
            Record::Gap(gap) => self.counts.lost += gap.lost.max(1),
        }
        // The mark needs a place too, so that it can always be put in.
        if self.mode == Mode::Overwrite {
            while self.len() >= self.buffer.capacity {
                self.buffer.records.pop_front();
                self.lose_one();
            }
        } else if self.len() + 1 >= self.buffer.capacity {
            return self.lose_one();
        } else if let Some(mark) = self.take_mark() {
            self.buffer.records.push_back(mark);
        }
        self.buffer.records.push_back(record);
    }

    pub fn pop(&mut self) -> Option<Record> {
        match self.mode {
            Mode::Overwrite => self.take_mark().or_else(|| self.buffer.records.pop_front()),
            Mode::Threshold(_) => self.buffer.records.pop_front().or_else(|| self.take_mark()),
        }
    }

    pub fn reset(&mut self) {
        self.buffer.records.clear();
        (self.unmarked, self.counts) = Default::default();
    }

    pub fn into_buffer(mut self) -> Buffer {
        match (self.take_mark(), self.mode) {
            (Some(mark), Mode::Overwrite) => self.buffer.records.push_front(mark),
            (mark, _) => self.buffer.records.extend(mark),
        }
        self.buffer
    }
}
