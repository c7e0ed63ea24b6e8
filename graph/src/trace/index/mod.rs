//! Checkpoints and their index, with which a part of a trace can be read without what precedes it.
//!
//! Checkpoints divide the records into *spans*. Each holds the open calls as they are at the end of its span, and the ends of the
//! calls that have crossed into it. They say nothing that the records do not, so a reader can always do without them.
//!
//! - `digest` reduces one stream, and `ledger` puts those reductions together.
//! - `indexer` makes checkpoints from the ledger, in the form that `state` defines.

mod digest;
mod indexer;
mod ledger;
mod state;

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use self::digest::Digest;
pub use self::indexer::{Indexer, Spacing};
pub use self::ledger::Ledger;
pub use self::state::{Callee, Checkpoint, EndedCall, OpenCall, Span, Spent, TaskState, Times, Totals};
use super::chunk;
use super::file::ChunkFile;
use super::framing::Head;
use crate::TaskId;

/// The last chunk of a file that has an index holds only the index's offset.
const TRAILER_LEN: u64 = (Head::LEN + size_of::<u64>()) as u64;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("every sequence has a known length")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}

/// The encoded [`TaskState`] of every task at a checkpoint.
pub type Tasks = BTreeMap<TaskId, ByteBuf>;

#[derive(Default, Serialize, Deserialize)]
pub struct Index {
    /// The offsets of the chunks that are read when the trace is opened.
    pub metadata: Vec<u64>,
    /// The records that follow the last of these are the trace's *tail*.
    pub spans: Vec<Span>,
    /// This is known only if there is no tail.
    pub totals: Option<Totals>,
}

impl Index {
    /// Reads the index that a file ends with.
    pub(super) fn read(file: &ChunkFile) -> Option<Self> {
        let trailer = file.chunk_at(file.len().checked_sub(TRAILER_LEN)?, chunk::TRAILER)?;
        let index: Self = decode(&file.chunk_at(u64::from_le_bytes(trailer.try_into().ok()?), chunk::INDEX)?)?;
        index.is_in_order().then_some(index)
    }

    /// Makes the index of a file that has none, from the checkpoints at these offsets.
    pub(super) fn rebuild(file: &ChunkFile, offsets: &[u64]) -> Option<Self> {
        let span_at = |&offset: &u64| {
            decode(&file.chunk_at(offset, chunk::CHECKPOINT)?).filter(|span: &Span| span.offset == offset)
        };
        Some(Self { spans: offsets.iter().map(span_at).collect::<Option<_>>()?, ..Self::default() })
            .filter(Self::is_in_order)
    }

    fn is_in_order(&self) -> bool {
        let follows = |earlier: &Span, later: &Span| {
            earlier.offset < later.offset && earlier.calls <= later.calls && earlier.latest_time <= later.latest_time
        };
        // Each call takes a part of a byte at least, and sets of calls take memory by their numbers.
        let is_possible = |last: &Span| last.calls >> 12 <= last.offset && last.latest_time < super::codec::MAX_TIME_NS;
        self.spans.is_sorted_by(follows) && self.spans.last().is_none_or(is_possible)
    }

    /// Reads the checkpoint at the end of a span. This and the next method return `None` if one is damaged.
    pub(super) fn checkpoint(&self, file: &ChunkFile, span: usize) -> Option<Checkpoint> {
        decode(&file.chunk_at(self.spans.get(span)?.offset, chunk::CHECKPOINT)?)
    }

    /// Returns the tasks as they are after this many spans.
    pub(super) fn tasks_after(&self, file: &ChunkFile, spans: usize) -> Option<Tasks> {
        let first = self.spans[..spans].iter().rposition(|span| span.is_complete).unwrap_or(0);
        let mut tasks = Tasks::new();
        for span in first..spans {
            // The ended calls come last, and are not needed.
            let body = file.chunk_at(self.spans[span].offset, chunk::CHECKPOINT)?;
            let (_, changes): (Span, Vec<(u32, ByteBuf)>) = decode(&body)?;
            for (task, state) in changes {
                _ = if state.is_empty() { tasks.remove(&TaskId(task)) } else { tasks.insert(TaskId(task), state) };
            }
        }
        Some(tasks)
    }
}
