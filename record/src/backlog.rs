//! Keeps a run going while the user's streams and consumers are slow, or have stopped.
//!
//! No thread of a run calls them itself, since it would then miss Ctrl-C and the time limit, and hold back the trace. It
//! puts their data in a [`Spool`] instead, and the guest is made to wait while too much of that is unread.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::Streams;
use crate::sync::lock;

/// The guest waits while more than this many bytes are unread.
const MAX_BYTES: usize = 1 << 20;
/// Each item counts as this many bytes more than it holds, which is about what it takes in the queue.
const ITEM_OVERHEAD: usize = 64;
/// While the guest waits, the backlog is looked at this often.
pub const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The number of bytes that wait in all of a run's spools. Clones share it.
#[derive(Clone, Default)]
pub struct Backlog(Arc<AtomicUsize>);

impl Backlog {
    /// Says whether the guest has to wait.
    pub fn is_full(&self) -> bool {
        self.0.load(Ordering::Relaxed) > MAX_BYTES
    }

    /// Makes a backlog that has no spools follow one in another process.
    pub fn set_full(&self, is_full: bool) {
        self.0.store(if is_full { usize::MAX } else { 0 }, Ordering::Relaxed);
    }
}

/// An item's part of the backlog. It is given back on drop, so a thread that panics does not leave the guest waiting.
struct Share {
    backlog: Backlog,
    bytes: usize,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.backlog.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

enum Job<T> {
    Item(T, Share),
    /// The thread drops this once it has delivered every earlier item.
    Mark(Sender<()>),
    End,
}

/// A queue whose items a thread of its own delivers. Adding to it never blocks.
pub struct Spool<T> {
    jobs: Sender<Job<T>>,
    backlog: Backlog,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl<T: Send + 'static> Spool<T> {
    /// Starts the thread, which passes to `deliver` whatever items are waiting.
    pub fn start(backlog: &Backlog, deliver: impl FnMut(Vec<T>) + Send + 'static) -> Arc<Self> {
        let (jobs, queue) = channel();
        let thread = thread::spawn(move || run_jobs(&queue, deliver));
        Arc::new(Self { jobs, backlog: backlog.clone(), thread: Mutex::new(Some(thread)) })
    }

    /// Adds an item that holds this many bytes. It is dropped if the spool has finished.
    pub fn push(&self, item: T, bytes: usize) {
        let bytes = bytes + ITEM_OVERHEAD;
        self.backlog.0.fetch_add(bytes, Ordering::Relaxed);
        _ = self.jobs.send(Job::Item(item, Share { backlog: self.backlog.clone(), bytes }));
    }

    /// Waits until every item so far has been delivered.
    pub fn catch_up(&self) {
        let (mark, dropped) = channel();
        _ = self.jobs.send(Job::Mark(mark));
        _ = dropped.recv();
    }

    /// Waits until every item has been delivered, and ends the thread.
    pub fn finish(&self) {
        _ = self.jobs.send(Job::End);
        if let Some(thread) = lock(&self.thread).take() {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        }
    }
}

fn run_jobs<T>(queue: &Receiver<Job<T>>, mut deliver: impl FnMut(Vec<T>)) {
    let mut is_last = false;
    while !is_last && let Ok(first) = queue.recv() {
        let (mut items, mut shares, mut marks) = (Vec::new(), Vec::new(), Vec::new());
        for job in std::iter::once(first).chain(queue.try_iter()) {
            match job {
                Job::Item(item, share) => {
                    items.push(item);
                    shares.push(share);
                }
                Job::Mark(mark) => marks.push(mark),
                Job::End => is_last = true,
            }
        }
        deliver(items);
    }
}

/// Some bytes for one of the user's streams.
pub struct StreamBytes {
    stream: usize,
    bytes: Vec<u8>,
}

/// Stands in for one of the user's streams. Once a write to that has failed, so does each write to this.
struct SpooledWriter {
    spool: Arc<Spool<StreamBytes>>,
    stream: usize,
    failure: Arc<OnceLock<io::ErrorKind>>,
}

impl Write for SpooledWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(&kind) = self.failure.get() {
            return Err(kind.into());
        }
        self.spool.push(StreamBytes { stream: self.stream, bytes: bytes.into() }, bytes.len());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Puts one spool in front of all the outputs in `streams`, which keeps them in order if they lead to the same place.
pub fn spool_outputs(streams: &mut Streams) -> Arc<Spool<StreamBytes>> {
    let mut outputs = [&mut streams.stdout, &mut streams.stderr, &mut streams.notices];
    let mut writers = outputs.each_mut().map(|output| std::mem::replace(*output, Box::new(io::sink())));
    let failures: [Arc<OnceLock<io::ErrorKind>>; 3] = Default::default();

    let noted_failures = failures.clone();
    let spool = Spool::start(&streams.backlog, move |items: Vec<StreamBytes>| {
        // A console's output comes a byte at a time.
        for run in items.chunk_by(|item, next| item.stream == next.stream) {
            let (writer, failure) = (&mut writers[run[0].stream], &noted_failures[run[0].stream]);
            let bytes = Vec::from_iter(run.iter().map(|item| &item.bytes[..])).concat();
            if failure.get().is_none()
                && let Err(error) = writer.write_all(&bytes).and_then(|()| writer.flush())
            {
                failure.get_or_init(|| error.kind());
            }
        }
    });
    for (stream, (output, failure)) in outputs.into_iter().zip(failures).enumerate() {
        *output = Box::new(SpooledWriter { spool: spool.clone(), stream, failure });
    }
    spool
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backlog_is_full_until_a_stalled_reader_has_taken_everything() {
        let backlog = Backlog::default();
        let (unblock, blocked) = channel::<()>();
        let (delivered, deliveries) = channel();
        let spool = Spool::start(&backlog, move |items: Vec<u32>| {
            _ = blocked.recv();
            items.into_iter().for_each(|item| delivered.send(item).unwrap());
        });
        spool.push(1, MAX_BYTES / 2);
        assert!(!backlog.is_full());
        spool.push(2, MAX_BYTES / 2);
        assert!(backlog.is_full());
        drop(unblock);
        spool.finish();
        assert!(!backlog.is_full());
        assert!(deliveries.iter().eq([1, 2]));
    }
}
