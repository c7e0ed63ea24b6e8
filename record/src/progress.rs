//! Counters that say how far a run has got.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use guestgraph_graph::{Chunk, Replace, Store};

/// What a run is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// The guest has not started yet. On the emulated host this stage takes some seconds.
    Starting,
    /// The guest has started, but recording has not begun.
    Booting,
    /// Recording has begun.
    Recording,
}

/// Counters that any thread can read while a run lasts. They are up to half a second old.
#[derive(Debug, Default)]
pub struct Progress {
    guest_started: OnceLock<Instant>,
    interrupt: OnceLock<Arc<AtomicBool>>,
    timeout: OnceLock<Option<Duration>>,
    was_stopped: AtomicBool,
    recording_began: AtomicBool,
    calls: AtomicU64,
    bytes: AtomicU64,
}

impl Progress {
    /// Returns what the run is doing.
    pub fn stage(&self) -> Stage {
        if self.recording_began.load(Ordering::Relaxed) {
            Stage::Recording
        } else if self.guest_started.get().is_some() {
            Stage::Booting
        } else {
            Stage::Starting
        }
    }

    /// Returns the number of calls recorded so far.
    pub fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }

    /// Says whether the run has been interrupted or stopped, or has passed its time limit. An output that is blocked
    /// should then give up, so that the run can return.
    pub fn must_end(&self) -> bool {
        let limit = self.timeout.get().copied().flatten();
        self.was_stopped.load(Ordering::Relaxed)
            || self.interrupt.get().is_some_and(|interrupt| interrupt.load(Ordering::Relaxed))
            || self.guest_started.get().zip(limit).is_some_and(|(started, limit)| started.elapsed() >= limit)
    }

    pub(crate) fn set_limits(&self, interrupt: Arc<AtomicBool>, timeout: Option<Duration>) {
        self.interrupt.get_or_init(|| interrupt);
        self.timeout.get_or_init(|| timeout);
    }

    pub(crate) fn note_stop(&self) {
        self.was_stopped.store(true, Ordering::Relaxed);
    }

    /// Returns the number of bytes of the trace written so far.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }
}

/// Takes the progress reports out of a stream of chunks, and passes the other chunks on.
pub(crate) struct CountingStore<S> {
    pub store: S,
    pub progress: Arc<Progress>,
}

impl<S: Store> Store for CountingStore<S> {
    fn put(&mut self, chunk: Chunk) -> io::Result<()> {
        self.progress.guest_started.get_or_init(Instant::now);
        let Some(calls) = chunk.progress() else { return self.store.put(chunk) };
        self.progress.calls.store(calls, Ordering::Relaxed);
        self.progress.recording_began.store(true, Ordering::Relaxed);
        Ok(())
    }
}

/// Counts the bytes that are written to the trace.
pub(crate) struct CountingWriter<W> {
    pub writer: W,
    pub progress: Arc<Progress>,
}

impl<W: Write> Write for CountingWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.writer.write(bytes)?;
        self.progress.bytes.fetch_add(written as u64, Ordering::Relaxed);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

impl<W: Replace> Replace for CountingWriter<W> {
    fn begin_anew(&mut self) -> io::Result<()> {
        self.progress.bytes.store(0, Ordering::Relaxed);
        self.writer.begin_anew()
    }

    fn replace(&mut self) -> io::Result<()> {
        self.writer.replace()
    }
}
