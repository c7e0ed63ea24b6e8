//! Where a trace goes as it is recorded.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};

use super::chunk::HeaderBody;
use super::index::{self, Digest, Indexer, Spacing};
use super::runnable::{Delay, RunQueue};
use super::{Chunk, Content, FORMAT_VERSION, MAGIC, chunk, framing, segment};

/// Receives a trace's chunks in order, from the header to the summary.
pub trait Store: Send {
    /// Stores the next chunk. An error ends the recording.
    fn put(&mut self, chunk: Chunk) -> io::Result<()>;
}

impl<S: Store + ?Sized> Store for Box<S> {
    fn put(&mut self, chunk: Chunk) -> io::Result<()> {
        (**self).put(chunk)
    }
}

/// A chunk as it is stored in a file.
#[derive(Clone, Default)]
pub(super) struct PackedChunk {
    pub kind: u8,
    pub bytes: Arc<Vec<u8>>,
    /// For a segment, the digest of each stream.
    pub digests: Vec<Arc<Digest>>,
    /// For a header, whether the trace has wake-ups.
    pub has_wakeups: bool,
    /// For a summary, when the trace ends.
    pub end_ns: Option<u64>,
}

impl PackedChunk {
    pub fn new(whole @ &Chunk { kind, ref body, ref digests }: &Chunk) -> io::Result<Self> {
        if kind != chunk::SEGMENT {
            let has_wakeups = kind == chunk::HEADER
                && serde_json::from_slice::<HeaderBody>(body).is_ok_and(|body| body.header.wakeups);
            let end_ns = if let Content::Summary(summary) = whole.content() { Some(summary.end_ns) } else { None };
            let bytes = framing::pack(kind, body)?.into();
            return Ok(Self { kind, bytes, digests: Vec::new(), has_wakeups, end_ns });
        }
        let (body, digests) = segment::finish(body, digests)?;
        Ok(Self { kind, bytes: framing::pack(kind, &body)?.into(), digests, ..Self::default() })
    }
}

/// A store that writes a trace file with its checkpoints and its index, and flushes it after each chunk.
pub struct FileStore<W> {
    pub(super) out: W,
    /// The number of the next chunk.
    next: u64,
    /// The length of the file so far.
    len: u64,
    spacing: Spacing,
    indexer: Indexer,
    /// Only a trace with wake-ups has this.
    run_queue: Option<RunQueue>,
}

impl<W: Write> FileStore<W> {
    /// Makes a store that writes to `out`. Nothing is written until the header arrives.
    pub fn new(out: W) -> Self {
        Self::with_spacing(out, Spacing::default())
    }

    /// Does the same, with this spacing for the checkpoints.
    pub fn with_spacing(out: W, spacing: Spacing) -> Self {
        Self { out, next: 0, len: 0, spacing, indexer: Indexer::new(spacing), run_queue: None }
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.len += bytes.len() as u64;
        self.out.write_all(bytes)
    }

    /// Writes the number of the next chunk, and returns the offset that this chunk will have.
    fn begin_chunk(&mut self) -> io::Result<u64> {
        self.write(&framing::pack(chunk::NUMBER, &self.next.to_le_bytes())?)?;
        self.next += 1;
        Ok(self.len)
    }

    /// Writes a chunk, and whatever the index needs before or after it.
    pub(super) fn write_packed(&mut self, packed: &PackedChunk) -> io::Result<()> {
        if let Some(end_ns) = packed.end_ns {
            self.write_delays(|queue| queue.finish(end_ns))?;
        }
        if packed.kind == chunk::SUMMARY && self.indexer.wants_last_checkpoint() {
            self.write_checkpoint()?;
        }
        let offset = if packed.kind == chunk::HEADER {
            (self.next, self.len, self.indexer) = (1, 0, Indexer::new(self.spacing));
            self.run_queue = packed.has_wakeups.then(RunQueue::default);
            self.write(&[&MAGIC[..], &FORMAT_VERSION.to_le_bytes()].concat())?;
            self.len
        } else {
            self.begin_chunk()?
        };
        self.write(&packed.bytes)?;
        self.write_delays(|queue| queue.absorb(&packed.digests))?;

        match packed.kind {
            chunk::SEGMENT if self.indexer.note_segment(&packed.digests, packed.bytes.len()) => {
                self.write_checkpoint()?
            }
            chunk::OLD_RECORDS => self.indexer.give_up(),
            kind if chunk::is_metadata(kind) => self.indexer.note_metadata(offset),
            _ => {}
        }
        if packed.kind == chunk::SUMMARY {
            self.write_index()?;
        }
        self.out.flush()
    }

    fn write_delays(&mut self, find: impl FnOnce(&mut RunQueue) -> Vec<Delay>) -> io::Result<()> {
        let delays = self.run_queue.as_mut().map(find).unwrap_or_default();
        if delays.is_empty() {
            return Ok(());
        }
        self.begin_chunk()?;
        self.write(&framing::pack(chunk::DELAYS, &index::encode(&delays))?)
    }

    fn write_checkpoint(&mut self) -> io::Result<()> {
        let number = self.next;
        let number_chunk = framing::pack(chunk::NUMBER, &number.to_le_bytes())?;
        let body = self.indexer.checkpoint(self.len + number_chunk.len() as u64, number);
        let Ok(packed) = framing::pack(chunk::CHECKPOINT, &body) else {
            // So many calls are open that they do not fit in a chunk. The trace can do without.
            self.indexer.withdraw_checkpoint();
            return Ok(());
        };
        self.begin_chunk()?;
        self.write(&packed)
    }

    fn write_index(&mut self) -> io::Result<()> {
        // A reader can make an index itself, if this one does not fit in a chunk.
        let Some(Ok(index)) = self.indexer.finish().map(|body| framing::pack(chunk::INDEX, &body)) else {
            return Ok(());
        };
        let offset = self.begin_chunk()?;
        self.write(&index)?;
        self.begin_chunk()?;
        self.write(&framing::pack(chunk::TRAILER, &offset.to_le_bytes())?)
    }
}

impl<W: Write + Send> Store for FileStore<W> {
    fn put(&mut self, chunk: Chunk) -> io::Result<()> {
        if chunk.kind == chunk::PROGRESS {
            return Ok(());
        }
        self.write_packed(&PackedChunk::new(&chunk)?)
    }
}

/// A file in memory. Clones share its bytes, so a [`Writer`](super::Writer) can own one while another is read with
/// [`Trace::from_bytes`](super::Trace::from_bytes).
#[derive(Clone, Default)]
pub struct MemoryFile(Arc<Mutex<Vec<u8>>>);

impl MemoryFile {
    /// Returns a copy of what has been written so far.
    pub fn to_vec(&self) -> Vec<u8> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl Write for MemoryFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
