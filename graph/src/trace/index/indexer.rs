//! Decides when a file gets a checkpoint, and makes those and the index.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_bytes::ByteBuf;

use super::digest::Digest;
use super::ledger::Ledger;
use super::state::{Checkpoint, EndedCall, Span};
use super::{Index, encode};
use crate::TaskId;

/// A checkpoint takes about this many bytes of the file for each call that it names.
const BYTES_PER_CALL: usize = 20;

/// A reader that starts at a checkpoint has to read at most this many earlier ones, unless there are very many tasks.
const MAX_PARTIAL_CHECKPOINTS: usize = 32;

/// How far apart checkpoints are.
#[derive(Clone, Copy, Debug)]
pub struct Spacing {
    /// A span has at least this many records.
    pub records: usize,
    /// Its segments take at least this many times the room of its checkpoint. That matters if many tasks each do little.
    pub size_ratio: usize,
}

impl Default for Spacing {
    fn default() -> Self {
        Self { records: 100_000, size_ratio: 25 }
    }
}

/// What has come since the last checkpoint.
#[derive(Default)]
struct Pending {
    records: usize,
    bytes: usize,
    earliest_time: Option<u64>,
    has_log: bool,
    tasks: BTreeSet<TaskId>,
    ended: Vec<EndedCall>,
}

#[derive(Default)]
pub struct Indexer {
    spacing: Spacing,
    ledger: Ledger,
    index: Index,
    pending: Pending,
    /// The number of checkpoints since the last complete one, and the size of the segments.
    partial_checkpoints: usize,
    bytes_since_complete: usize,
}

impl Indexer {
    pub fn new(spacing: Spacing) -> Self {
        Self { spacing, ..Self::default() }
    }

    pub fn note_metadata(&mut self, offset: u64) {
        self.index.metadata.push(offset);
    }

    /// Gives the rest of the file no checkpoints, so that it can be read only from the last one on.
    pub fn give_up(&mut self) {
        self.ledger = Ledger { is_inexact: true, ..Ledger::default() };
        self.pending = Pending::default();
    }

    /// Takes in a segment of this size. Returns whether a checkpoint should follow it.
    pub fn note_segment(&mut self, digests: &[Arc<Digest>], bytes: usize) -> bool {
        if self.ledger.is_inexact {
            return false;
        }
        let pending = &mut self.pending;
        pending.ended.extend(self.ledger.absorb(digests, self.index.spans.len() as u32));
        if self.ledger.is_inexact {
            self.give_up();
            return false;
        }

        for digest in digests {
            pending.records += digest.records;
            pending.earliest_time =
                digest.times.map(|(earliest, _)| earliest).into_iter().chain(pending.earliest_time).min();
            pending.has_log |= digest.has_log;
            pending.tasks.extend(digest.stretches.iter().map(|stretch| stretch.task));
        }
        pending.bytes += bytes;
        self.bytes_since_complete += bytes;
        let pending = &self.pending;
        pending.records >= self.spacing.records
            && self.is_worth(pending.bytes, self.size_of(pending.tasks.iter()) + pending.ended.len())
    }

    /// Returns the size of a checkpoint of these tasks, counted in calls.
    fn size_of<'a>(&self, tasks: impl Iterator<Item = &'a TaskId>) -> usize {
        tasks.filter_map(|task| self.ledger.tasks.get(task)).map(|task| 1 + task.state.calls.len()).sum()
    }

    fn is_worth(&self, segment_bytes: usize, calls: usize) -> bool {
        segment_bytes >= calls * BYTES_PER_CALL * self.spacing.size_ratio
    }

    /// Returns whether the file should end with a checkpoint. A short one needs none, and then no index either.
    pub fn wants_last_checkpoint(&self) -> bool {
        self.pending.records > 0 && !self.index.spans.is_empty()
    }

    /// Returns the body of a checkpoint that will have this place in the file.
    pub fn checkpoint(&mut self, offset: u64, chunk_number: u64) -> Vec<u8> {
        let Pending { earliest_time, has_log, mut tasks, ended, .. } = std::mem::take(&mut self.pending);
        let is_complete = self.partial_checkpoints >= MAX_PARTIAL_CHECKPOINTS
            && self.is_worth(self.bytes_since_complete, self.size_of(self.ledger.tasks.keys()));
        if is_complete {
            tasks = self.ledger.tasks.keys().copied().collect();
            (self.partial_checkpoints, self.bytes_since_complete) = (0, 0);
        } else {
            self.partial_checkpoints += 1;
        }

        let span = Span {
            offset,
            chunk_number,
            is_complete,
            calls: self.ledger.totals.calls,
            latest_time: self.ledger.latest_time.unwrap_or(0),
            open_calls: self.ledger.totals.open_calls(),
            earliest_time: earliest_time.unwrap_or(u64::MAX),
            oldest_ended: ended.iter().map(|call| call.span).min().unwrap_or(self.index.spans.len() as u32),
            has_log,
        };
        self.index.spans.push(span);
        let state_of =
            |task| ByteBuf::from(self.ledger.tasks.get(&task).map(|task| encode(&task.state)).unwrap_or_default());
        encode(&Checkpoint { span, tasks: tasks.into_iter().map(|task| (task.0, state_of(task))).collect(), ended })
    }

    /// Takes back the last checkpoint, which could not be written. Later ones would build on it.
    pub fn withdraw_checkpoint(&mut self) {
        self.index.spans.pop();
        self.give_up();
    }

    /// Returns the body of the index, unless the file has no checkpoints.
    pub fn finish(&mut self) -> Option<Vec<u8>> {
        self.index.totals = (!self.ledger.is_inexact).then(|| self.ledger.totals.clone());
        (!self.index.spans.is_empty()).then(|| encode(&self.index))
    }
}
