//! Runs a store on a thread of its own, so that its work adds no time to a recorded call.

use std::io;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread::{self, JoinHandle};

use crate::trace::{Chunk, Store};

/// When this many chunks are waiting for the store, the recorder blocks.
const MAX_QUEUED_CHUNKS: usize = 8;

enum Job {
    Put(Chunk),
    /// The thread replies to this, which shows that it has done every earlier job.
    Sync(Sender<()>),
}

/// The queue closes only when the store has failed, which [`Self::finish`] reports.
pub struct StoreThread {
    jobs: SyncSender<Job>,
    thread: JoinHandle<io::Result<()>>,
}

fn run(mut store: impl Store, jobs: Receiver<Job>) -> io::Result<()> {
    for job in jobs {
        match job {
            Job::Put(chunk) => store.put(chunk).inspect_err(|error| tracing::debug!(%error, "the store failed"))?,
            Job::Sync(reply) => reply.send(()).expect("`sync` waits for the reply"),
        }
    }
    Ok(())
}

impl StoreThread {
    pub fn start(store: impl Store + 'static) -> io::Result<Self> {
        let (jobs, queue) = sync_channel(MAX_QUEUED_CHUNKS);
        Ok(Self { jobs, thread: thread::Builder::new().name("trace-writer".into()).spawn(move || run(store, queue))? })
    }

    pub fn put(&self, chunk: Chunk) {
        _ = self.jobs.send(Job::Put(chunk));
    }

    /// Waits until the store has received every chunk so far, or has failed.
    pub fn sync(&self) {
        let (reply, replied) = channel();
        _ = self.jobs.send(Job::Sync(reply));
        _ = replied.recv();
    }

    pub fn has_failed(&self) -> bool {
        self.thread.is_finished()
    }

    pub fn finish(self) -> io::Result<()> {
        drop(self.jobs);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
