//! Writes a trace as it is recorded.

use std::io::{self, Write};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread::{self, JoinHandle};

use super::chunk::{MAX_SCHEMAS_PER_CHUNK, MAX_SYMBOLS_PER_CHUNK};
use super::codec::Encoder;
use super::{Chunk, FileStore, Header, Store, Summary};
use crate::value::{Schema, SchemaId};
use crate::{Architecture, Record, Symbol, SymbolId, TaskId};

/// When this many chunks are waiting for the store, the recorder blocks.
const MAX_QUEUED_CHUNKS: usize = 8;

/// A message to the store's thread.
enum Job {
    Put(Chunk),
    /// The thread replies to this, which shows that it has done every earlier job.
    Sync(Sender<()>),
}

/// Writes a trace. The store runs on its own thread, so that compression and output add no time to a recorded call.
pub struct Writer {
    encoder: Encoder,
    /// The symbols that have been defined, but not yet sent to the store.
    pending_symbols: Vec<Symbol>,
    symbol_count: u32,
    /// The same for the schemas of events.
    pending_schemas: Vec<Schema>,
    schema_count: u32,
    jobs: SyncSender<Job>,
    thread: JoinHandle<io::Result<()>>,
}

fn run_store(mut store: impl Store, jobs: Receiver<Job>) -> io::Result<()> {
    for job in jobs {
        match job {
            Job::Put(chunk) => store.put(chunk).inspect_err(|error| tracing::debug!(%error, "the store failed"))?,
            Job::Sync(reply) => reply.send(()).expect("`sync` waits for the reply"),
        }
    }
    Ok(())
}

impl Writer {
    /// Starts a trace file on `out`, for a guest of the default [`Architecture`].
    pub fn new(out: impl Write + Send + 'static, header: &Header) -> io::Result<Self> {
        Self::with_store(FileStore::new(out), header, &Architecture::default())
    }

    /// Starts a trace in `store`.
    pub fn with_store(
        mut store: impl Store + 'static,
        header: &Header,
        architecture: &Architecture,
    ) -> io::Result<Self> {
        store.put(Chunk::header(header, architecture))?;
        let (jobs, queue) = sync_channel(MAX_QUEUED_CHUNKS);
        let thread = thread::Builder::new().name("trace-writer".into()).spawn(move || run_store(store, queue))?;
        Ok(Self {
            encoder: Encoder::default(),
            pending_symbols: Vec::new(),
            symbol_count: 0,
            pending_schemas: Vec::new(),
            schema_count: 0,
            jobs,
            thread,
        })
    }

    /// Adds a symbol for later records to refer to.
    pub fn define(&mut self, symbol: Symbol) -> SymbolId {
        if self.pending_symbols.len() >= MAX_SYMBOLS_PER_CHUNK {
            self.flush_symbols();
        }
        let id = SymbolId(self.symbol_count);
        self.pending_symbols.push(symbol);
        self.symbol_count += 1;
        id
    }

    /// Adds an event's schema for later records to refer to.
    pub fn define_event(&mut self, schema: Schema) -> SchemaId {
        if self.pending_schemas.len() >= MAX_SCHEMAS_PER_CHUNK {
            self.flush_schemas();
        }
        self.pending_schemas.push(schema);
        self.schema_count += 1;
        SchemaId(self.schema_count - 1)
    }

    /// Appends a record.
    #[inline(always)]
    pub fn push(&mut self, record: Record) {
        self.encoder.push(record);
        if !self.encoder.has_room() {
            self.flush();
        }
    }

    /// Returns the encoder, if its last record was from this vCPU and this task.
    #[inline]
    pub(crate) fn encoder_for(&mut self, cpu: u16, task: TaskId) -> Option<&mut Encoder> {
        self.encoder.is_in_context(cpu, task).then_some(&mut self.encoder)
    }

    fn flush_symbols(&mut self) {
        let symbols = std::mem::take(&mut self.pending_symbols);
        if !symbols.is_empty() {
            let first = self.symbol_count as usize - symbols.len();
            self.send(Job::Put(Chunk::symbols(first, symbols)));
        }
    }

    fn flush_schemas(&mut self) {
        let schemas = std::mem::take(&mut self.pending_schemas);
        if !schemas.is_empty() {
            let first = self.schema_count as usize - schemas.len();
            self.send(Job::Put(Chunk::schemas(first, schemas)));
        }
    }

    /// Queues all symbols, schemas and records so far for the store.
    pub fn flush(&mut self) {
        self.flush_schemas();
        self.flush_symbols();
        if self.encoder.operations_len() > 0 {
            let body = self.encoder.finish_body();
            self.send(Job::Put(Chunk::records(body)));
        }
    }

    /// Flushes, and waits until the store has received everything or has failed.
    pub fn sync(&mut self) {
        let (reply, replied) = channel();
        self.flush();
        self.send(Job::Sync(reply));
        // An error here means that the store has failed, which `finish` reports.
        let _ = replied.recv();
    }

    /// Tells the store, which may be in another process, how many calls have been recorded.
    pub fn report_progress(&self, calls: u64) {
        self.send(Job::Put(Chunk::progress_report(calls)));
    }

    /// Returns whether the store has failed. [`Self::finish`] returns the error.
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
        // The queue closes only when the store has failed, which `finish` reports.
        let _ = self.jobs.send(job);
    }
}
