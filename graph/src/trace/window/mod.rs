//! The flight recorder: the newest part of a trace, and the calls that were open when that part begins.

mod prologue;

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::index::Ledger;
use super::runnable::RunQueue;
use super::store::PackedChunk;
use super::{Chunk, Content, FileStore, Store, Summary, chunk};

#[derive(Default)]
struct State {
    /// The limit on `records_len`, which only a chunk of more than half that size can break.
    capacity: usize,
    /// The header and the symbols, which are never dropped.
    metadata: Vec<PackedChunk>,
    records: VecDeque<PackedChunk>,
    /// The size of `records` in bytes.
    records_len: usize,
    /// What the records that have been dropped have left open.
    dropped: Ledger,
    run_queue: RunQueue,
}

impl State {
    /// Says whether the oldest chunk has to make room for `len` more bytes. It stays while the rest would fill less than
    /// half of the window, or a few log lines after a panic could push out all the calls that led to it.
    fn is_overfull_with(&self, len: usize) -> bool {
        let total = self.records_len + len;
        total > self.capacity
            && self.records.front().is_some_and(|oldest| total - oldest.bytes.len() >= self.capacity / 2)
    }

    fn drop_oldest(&mut self) {
        if let Some(oldest) = self.records.pop_front() {
            self.records_len -= oldest.bytes.len();
            self.dropped.absorb(&oldest.digests, 0);
            self.run_queue.absorb(&oldest.digests);
        }
    }
}

/// Keeps a trace's newest records in memory. Clones share them.
#[derive(Clone)]
pub struct Window(Arc<Mutex<State>>);

/// Whether a file still needs its header.
#[derive(PartialEq)]
enum FileState {
    Empty,
    HasHeader,
}

impl Window {
    /// Makes a window for `capacity` bytes of compressed records. It is never left less than half full, however large a chunk is.
    pub fn new(capacity: usize) -> Self {
        Self(Arc::new(Mutex::new(State { capacity, ..State::default() })))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns a store that fills this window. It writes the header to `out` at once, and the rest when the trace ends.
    pub fn store<W: Write + Send>(&self, out: W) -> impl Store + use<W> {
        StreamStore { window: self.clone(), file: FileStore::new(out) }
    }

    /// Returns a store that fills this window and keeps the file `out` up to date, so that a killed recorder loses no
    /// more than it would without a window. The file grows to twice the window's capacity, and is then replaced by the
    /// window's contents.
    pub fn mirror<W: Replace + Send>(&self, out: W) -> impl Store + use<W> {
        MirrorStore { window: self.clone(), file: FileStore::new(out), appended_len: 0 }
    }

    /// Writes the window's contents to `out` as a complete trace. Recording continues meanwhile.
    pub fn save(&self, out: impl Write + Send, summary: &Summary) -> io::Result<()> {
        self.write(&mut FileStore::new(out), FileState::Empty, Some(summary))
    }

    /// Compresses `chunk`, adds it to the window, and returns it.
    fn add(&self, chunk: &Chunk) -> io::Result<PackedChunk> {
        let packed = PackedChunk::new(chunk)?;
        let mut state = self.lock();
        if packed.kind == chunk::SEGMENT {
            while state.is_overfull_with(packed.bytes.len()) {
                state.drop_oldest();
            }
            state.records_len += packed.bytes.len();
            state.records.push_back(packed.clone());
        } else {
            state.metadata.push(packed.clone());
        }
        Ok(packed)
    }

    fn write(
        &self,
        file: &mut FileStore<impl Write + Send>,
        file_state: FileState,
        summary: Option<&Summary>,
    ) -> io::Result<()> {
        // The contents are copied out, so that the recorder does not wait for the file.
        let state = self.lock();
        let metadata = state.metadata.clone();
        let prologue = prologue::chunks(&state.dropped, &state.run_queue);
        let records = state.records.clone();
        let window_began_ns = state.dropped.latest_time;
        drop(state);

        for packed in metadata {
            if packed.kind != chunk::HEADER || file_state == FileState::Empty {
                file.write_packed(&packed)?;
            }
        }
        for chunk in prologue {
            file.put(chunk)?;
        }
        for packed in records {
            file.write_packed(&packed)?;
        }
        if let Some(summary) = summary {
            file.put(Chunk::summary(&Summary { window_began_ns, ..summary.clone() }))?;
        }
        Ok(())
    }
}

/// The store behind [`Window::store`].
struct StreamStore<W> {
    window: Window,
    file: FileStore<W>,
}

impl<W: Write + Send> Store for StreamStore<W> {
    fn put(&mut self, chunk: Chunk) -> io::Result<()> {
        if let Content::Summary(summary) = chunk.content() {
            return self.window.write(&mut self.file, FileState::HasHeader, Some(&summary));
        }
        if chunk.progress().is_some() {
            return Ok(());
        }
        let packed = self.window.add(&chunk)?;
        if packed.kind == chunk::HEADER {
            self.file.write_packed(&packed)?;
        }
        Ok(())
    }
}

/// A file that can be replaced atomically.
pub trait Replace: Write {
    /// Sends later writes to a new file, which is not yet visible.
    fn begin_anew(&mut self) -> io::Result<()>;
    /// Puts the new file in the place of the old one.
    fn replace(&mut self) -> io::Result<()>;
}

/// The store behind [`Window::mirror`].
struct MirrorStore<W> {
    window: Window,
    file: FileStore<W>,
    /// The number of bytes appended since the file was last replaced.
    appended_len: usize,
}

impl<W: Replace + Send> MirrorStore<W> {
    fn replace_file(&mut self, summary: Option<&Summary>) -> io::Result<()> {
        self.appended_len = 0;
        self.file.out.begin_anew()?;
        self.window.write(&mut self.file, FileState::Empty, summary)?;
        self.file.out.replace()
    }
}

impl<W: Replace + Send> Store for MirrorStore<W> {
    fn put(&mut self, chunk: Chunk) -> io::Result<()> {
        if let Content::Summary(summary) = chunk.content() {
            return self.replace_file(Some(&summary));
        }
        if chunk.progress().is_some() {
            return Ok(());
        }
        let packed = self.window.add(&chunk)?;
        self.appended_len += packed.bytes.len();
        let is_full = self.appended_len > self.window.lock().capacity;
        if is_full { self.replace_file(None) } else { self.file.write_packed(&packed) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_chunk_does_not_push_out_a_large_one() {
        let large = PackedChunk { kind: chunk::SEGMENT, bytes: vec![0; 990].into(), ..PackedChunk::default() };
        let state = State { capacity: 1000, records: [large].into(), records_len: 990, ..State::default() };
        assert_eq!([10, 11, 499, 500].map(|len| state.is_overfull_with(len)), [false, false, false, true]);
    }
}
