use std::io::{self, Write};
use std::sync::mpsc::{Sender, SyncSender, channel, sync_channel};
use std::thread::{self, JoinHandle};

use super::codec::Encoder;
use super::{Chunk, FileStore, Header, Store, Summary};
use crate::{Record, Symbol, SymbolId, TaskId};

/// A chunk of symbols holds at most this many.
pub(super) const CHUNK_SYMBOLS: usize = 1024;
/// With this many chunks waiting for the store, the recorder waits too.
const BACKLOG: usize = 8;

enum Job {
    Put(Chunk),
    Answer(Sender<()>),
}

/// Writes a trace. The store is on a thread of its own, so that compression and output lengthen no recorded call.
pub struct Writer {
    records: Encoder,
    new_symbols: Vec<Symbol>,
    symbols: u32,
    jobs: SyncSender<Job>,
    thread: JoinHandle<io::Result<()>>,
}

impl Writer {
    /// Starts a trace file on `out`.
    pub fn new(out: impl Write + Send + 'static, header: &Header) -> io::Result<Self> {
        Self::to(FileStore::new(out), header)
    }

    /// Starts a trace in `store`.
    pub fn to(mut store: impl Store + 'static, header: &Header) -> io::Result<Self> {
        store.put(Chunk::header(header))?;
        let (jobs, queue) = sync_channel(BACKLOG);
        let work = move |job| match job {
            Job::Put(chunk) => store.put(chunk),
            Job::Answer(waiting) => Ok(_ = waiting.send(())),
        };
        let thread =
            thread::Builder::new().name("trace-writer".into()).spawn(move || queue.iter().try_for_each(work))?;
        Ok(Self { records: Encoder::default(), new_symbols: Vec::new(), symbols: 0, jobs, thread })
    }

    /// Adds a symbol for later records to refer to.
    pub fn define(&mut self, symbol: Symbol) -> SymbolId {
        if self.new_symbols.len() >= CHUNK_SYMBOLS {
            self.flush_symbols();
        }
        self.new_symbols.push(symbol);
        self.symbols += 1;
        SymbolId(self.symbols - 1)
    }

    /// Appends a record.
    #[inline(always)]
    pub fn push(&mut self, record: Record) {
        self.records.push(record);
        if !self.records.has_room() {
            self.flush();
        }
    }

    /// Where more records go, if the last was this vCPU's and this task's.
    pub(crate) fn going_on_with(&mut self, cpu: u16, task: TaskId) -> Option<&mut Encoder> {
        self.records.is_with(cpu, task).then_some(&mut self.records)
    }

    fn flush_symbols(&mut self) {
        let symbols = std::mem::take(&mut self.new_symbols);
        if !symbols.is_empty() {
            self.send(Job::Put(Chunk::symbols(self.symbols as usize - symbols.len(), symbols)));
        }
    }

    /// Sends everything so far on its way to the store.
    pub fn flush(&mut self) {
        self.flush_symbols();
        if self.records.len() > 0 {
            let body = self.records.take();
            self.send(Job::Put(Chunk::records(body)));
        }
    }

    /// The same, and waits until the store has it.
    pub fn sync(&mut self) {
        let (waiting, answer) = channel();
        self.flush();
        self.send(Job::Answer(waiting));
        _ = answer.recv();
    }

    /// Tells the store how many calls there have been, which may be in another process.
    pub fn report_progress(&self, calls: u64) {
        self.send(Job::Put(Chunk { kind: super::chunk::PROGRESS, body: calls.to_le_bytes().into() }));
    }

    /// Whether the store has failed. [`Self::finish`] says why.
    pub fn has_failed(&self) -> bool {
        self.thread.is_finished()
    }

    /// Ends the trace, and waits until all of it is stored.
    pub fn finish(mut self, summary: &Summary) -> io::Result<()> {
        self.flush();
        self.send(Job::Put(Chunk::summary(summary)));
        drop(self.jobs);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn send(&self, job: Job) {
        // The queue closes only when the thread has failed, and the thread keeps the error.
        _ = self.jobs.send(job);
    }
}
