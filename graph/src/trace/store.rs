//! Where a trace goes as it is recorded.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};

use super::{Chunk, FORMAT_VERSION, MAGIC, chunk, framing};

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

/// A store that writes a trace file, and flushes it after each chunk.
pub struct FileStore<W> {
    pub(super) out: W,
    /// The number of the next chunk.
    next: u64,
}

impl<W: Write> FileStore<W> {
    /// Makes a store that writes to `out`. Nothing is written until the header arrives.
    pub fn new(out: W) -> Self {
        Self { out, next: 0 }
    }

    /// Writes a chunk that [`framing::pack`] has already compressed.
    pub(super) fn write_packed(&mut self, kind: u8, packed: &[u8]) -> io::Result<()> {
        if kind == chunk::HEADER {
            self.out.write_all(&[&MAGIC[..], &FORMAT_VERSION.to_le_bytes()].concat())?;
            self.next = 0;
        } else {
            self.out.write_all(&framing::pack(chunk::NUMBER, &self.next.to_le_bytes())?)?;
        }
        self.next += 1;
        self.out.write_all(packed)?;
        self.out.flush()
    }
}

impl<W: Write + Send> Store for FileStore<W> {
    fn put(&mut self, Chunk { kind, body }: Chunk) -> io::Result<()> {
        if kind == chunk::PROGRESS {
            return Ok(());
        }
        self.write_packed(kind, &framing::pack(kind, &body)?)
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
