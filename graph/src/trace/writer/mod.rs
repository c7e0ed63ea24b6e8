//! Writes a trace as it is recorded.

mod catalog;
mod store_thread;

use std::io::{self, Write};
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::{FxHashMap, FxHashSet};

use self::catalog::Catalog;
use self::store_thread::StoreThread;
use super::codec::{Burst, CallSite, Context, Encoder, MAX_RECORDS};
use super::segment::StoredStream;
use super::{Chunk, FileStore, Header, Store, Summary};
use crate::value::{Schema, SchemaId};
use crate::{Architecture, Ending, Kind, Nanos, Origin, Record, Symbol, SymbolId, TaskId};

/// A place in the order of a segment's records. See [`Writer::hand_over`].
#[derive(Clone, Copy, Debug)]
pub struct Handover(u64);

/// Writes one stream of a trace. The writer that a trace starts with also owns its store, and can [fork](Self::fork) *lanes* for
/// other threads.
pub struct Writer {
    encoder: Encoder,
    /// The vCPU and task of the last record, or `None` if the next one has to name its own.
    context: Option<Context>,
    /// What the next record has to come after.
    awaited: Option<Handover>,
    /// The tasks whose names this stream has, or that have none. Each must make sense without the segments before it.
    named_tasks: FxHashSet<TaskId>,
    /// The part of the catalog's numbers that this writer has used.
    site_numbers: FxHashMap<CallSite, u32>,
    catalog: Arc<Mutex<Catalog>>,
    /// A lane's stream, once [`Self::compress`] has ended it.
    compressed: Option<StoredStream>,
    /// A lane has no store.
    store: Option<StoreThread>,
    /// The lanes, while they are not in use.
    lanes: Vec<Writer>,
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
        Ok(Self { store: Some(StoreThread::start(store)?), ..Self::lane(Arc::default(), 1) })
    }

    fn lane(catalog: Arc<Mutex<Catalog>>, time_unit: u32) -> Self {
        Self {
            encoder: Encoder::new(time_unit),
            context: None,
            awaited: None,
            named_tasks: FxHashSet::default(),
            site_numbers: FxHashMap::default(),
            catalog,
            compressed: None,
            store: None,
            lanes: Vec::new(),
        }
    }

    fn catalog(&self) -> MutexGuard<'_, Catalog> {
        self.catalog.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says that most times from now on will be multiples of this many nanoseconds. Those then take less room, and others more.
    pub fn set_time_unit(&mut self, unit: NonZeroU32) {
        self.flush();
        self.encoder = Encoder::new(unit.get());
        self.lanes.clear();
    }

    /// Adds a symbol for later records to refer to.
    pub fn define(&mut self, symbol: Symbol) -> SymbolId {
        SymbolId(self.catalog().symbols.add(symbol))
    }

    /// Adds an event's schema for later records to refer to.
    pub fn define_event(&mut self, schema: Schema) -> SchemaId {
        SchemaId(self.catalog().schemas.add(schema))
    }

    /// Returns `None` if the trace has too many call sites to number another.
    #[inline]
    pub(crate) fn number_site(&mut self, site: CallSite) -> Option<u32> {
        self.site_numbers.get(&site).copied().or_else(|| {
            let number = self.catalog().number_site(site)?;
            self.site_numbers.insert(site, number);
            Some(number)
        })
    }

    /// Appends a record.
    #[inline(always)]
    pub fn push(&mut self, Record { time, cost, cpu, task, kind }: Record) {
        if self.context != Some(Context { cpu, task }) {
            self.switch_context(Context { cpu, task }, time);
        }
        match kind {
            Kind::Enter { function, caller, irq, origin: Origin::Probe }
                if let Some(site) = self.number_site(CallSite { function, caller }) =>
            {
                self.encoder.push_enter(site, irq, time, cost.0);
            }
            Kind::Leave(Ending::Returned) => self.encoder.push_return(time, cost.0),
            // These belong to the entry or the return that follows, so a segment must not end with them.
            Kind::Arguments(_) | Kind::Values(_) | Kind::Result(_) | Kind::ReturnValues(_) | Kind::ExitSite(_) => {
                return self.encoder.push_operation(&kind, time, 0);
            }
            // So does this, to the switch or the wake-up that follows.
            Kind::Stack(_) => return self.encoder.push_operation(&kind, time, 0),
            _ => self.push_rare_record(task, &kind, time, cost),
        }
        if self.store.is_some() && self.is_full() {
            self.flush();
        }
    }

    fn push_rare_record(&mut self, task: TaskId, kind: &Kind, time: Nanos, cost: Nanos) {
        match *kind {
            Kind::Name(identity) => _ = self.catalog().names.insert(task, identity),
            Kind::TaskExit => _ = self.catalog().names.remove(&task),
            _ => {}
        }
        self.encoder.push_operation(kind, time, cost.0);
    }

    #[inline(never)]
    fn switch_context(&mut self, context: Context, time: Nanos) {
        self.context = Some(context);
        self.encoder.push_context(context, self.awaited.take().map(|Handover(order)| order), time);
        let name = self.named_tasks.insert(context.task).then(|| self.catalog().names.get(&context.task).copied());
        if let Some(identity) = name.flatten() {
            self.encoder.push_operation(&Kind::Name(identity), time, 0);
        }
    }

    /// If the last record was from this vCPU and this task, starts a burst of their calls.
    #[inline]
    pub(crate) fn burst_for(&mut self, cpu: u16, task: TaskId) -> Option<Burst<'_>> {
        // A lane's segment can end only once all lanes have stopped.
        let max_len = if self.store.is_some() { MAX_RECORDS } else { usize::MAX };
        (self.context == Some(Context { cpu, task })).then(|| self.encoder.burst(max_len))
    }

    /// Returns whether this stream is long enough to end its segment.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.encoder.is_full()
    }

    /// Returns the place just after this stream's last record. Another lane must [take that over](Self::take_over) before it goes on
    /// with a task that this one has had.
    pub fn hand_over(&self) -> Handover {
        Handover(self.encoder.order() + 1)
    }

    /// Makes this stream's further records come after `handover`, whatever their times are.
    pub fn take_over(&mut self, handover: Handover) {
        self.awaited = Some(Handover(self.awaited.map_or(handover.0, |earlier| earlier.0.max(handover.0))));
        self.context = None;
    }

    /// Makes the further records of every stream come after all records so far.
    fn order_streams(&mut self) {
        let latest =
            self.lanes.iter().map(Self::hand_over).fold(self.hand_over().0, |latest, other| latest.max(other.0));
        self.lanes.iter_mut().for_each(|lane| lane.take_over(Handover(latest)));
        self.take_over(Handover(latest));
    }

    /// Returns this many lanes, which can be written to at the same time. Their records are merged by time when they are read. They
    /// must be given to [`Self::join`] before this writer is used again.
    pub fn fork(&mut self, count: usize) -> Vec<Self> {
        let (catalog, time_unit) = (&self.catalog, self.encoder.stream().time_unit);
        self.lanes.resize_with(count.max(self.lanes.len()), || Self::lane(catalog.clone(), time_unit));
        self.order_streams();
        self.lanes.drain(..count).collect()
    }

    /// Takes the lanes back, in the order that they had.
    pub fn join(&mut self, lanes: Vec<Self>) {
        self.lanes.splice(..0, lanes);
        if self.lanes.iter().any(|lane| lane.compressed.is_some() || lane.is_full()) {
            self.flush();
        } else {
            self.order_streams();
        }
    }

    /// Ends a lane's stream, and does the store's work for it on this thread. The segment then ends when the lane is joined, and
    /// nothing may be written to the lane before that.
    pub fn compress(&mut self) {
        // If this fails, so will the store, which can report it.
        self.compressed =
            (self.encoder.len() > 0).then(|| StoredStream::compressed(self.encoder.stream()).ok()).flatten();
    }

    fn take_stream(&mut self) -> Option<StoredStream> {
        let plain = || (self.encoder.len() > 0).then(|| StoredStream::plain(self.encoder.stream()));
        let stream = self.compressed.take().or_else(plain);
        self.encoder.clear();
        self.named_tasks.clear();
        (self.context, self.awaited) = (None, None);
        stream
    }

    /// Queues all definitions and records so far for the store. This and the methods below do nothing in a lane.
    pub fn flush(&mut self) {
        if self.store.is_none() {
            return;
        }
        let mut chunks = self.catalog().take_chunks();
        let streams =
            Vec::from_iter(self.take_stream().into_iter().chain(self.lanes.iter_mut().filter_map(Self::take_stream)));
        chunks.extend(Chunk::segment(streams));
        chunks.into_iter().for_each(|chunk| self.put(chunk));
    }

    /// Flushes, and waits until the store has received everything or has failed.
    pub fn sync(&mut self) {
        self.flush();
        self.store.iter().for_each(StoreThread::sync);
    }

    /// Tells the store, which may be in another process, how many calls have been recorded.
    pub fn report_progress(&self, calls: u64) {
        self.put(Chunk::progress_report(calls));
    }

    /// Returns whether the store has failed. [`Self::finish`] returns the error.
    pub fn has_failed(&self) -> bool {
        self.store.as_ref().is_some_and(StoreThread::has_failed)
    }

    /// Ends the trace, and waits until all of it is stored.
    pub fn finish(mut self, summary: &Summary) -> io::Result<()> {
        self.flush();
        self.put(Chunk::summary(summary));
        self.store.map_or(Ok(()), StoreThread::finish)
    }

    fn put(&self, chunk: Chunk) {
        if let Some(store) = &self.store {
            store.put(chunk);
        }
    }
}
