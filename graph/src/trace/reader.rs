//! Reads a trace: its metadata when it is opened, and its records on demand.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::Path;
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, OnceLock};

use super::chunk::{self, HeaderBody, MAX_CALL_SITES_PER_CHUNK, MAX_SCHEMAS_PER_CHUNK, MAX_SYMBOLS_PER_CHUNK};
use super::file::{ChunkFile, Extent};
use super::framing::Head;
use super::index::{self, Checkpoint, Index};
use super::runnable::{Delay, Delays};
use super::{Chunk, Damage, FIRST_CHUNK_OFFSET, Header, ReadProgress, Segment, Summary, codec, sequence};
use crate::{Architecture, Error, Symbols};

/// How many chunks of records are decompressed ahead of their use.
const READ_AHEAD: usize = 2;

/// An open trace. It keeps the metadata and symbols in memory. Records are streamed, as often as needed.
pub struct Trace {
    file: ChunkFile,
    version: u32,
    metadata: Metadata,
    /// If the file does not end with an index, this is made when it is first needed.
    index: OnceLock<Index>,
    delays: OnceLock<Delays>,
    threads: Option<NonZeroUsize>,
    progress: Arc<ReadProgress>,
}

#[derive(Default)]
struct Metadata {
    header: HeaderBody,
    has_header: bool,
    symbols: Symbols,
    summary: Option<Summary>,
    /// The offsets of the checkpoints, if the file had to be scanned.
    checkpoints: Vec<u64>,
}

/// A chunk of records, or damage that may have been one.
pub(crate) struct RecordsChunk {
    pub offset: u64,
    pub contents: Contents,
}

pub(crate) enum Contents {
    Records(Segment),
    /// The chunk's checksums are right, but it makes no sense.
    Malformed,
    Damage,
}

impl Metadata {
    /// Goes through all of the file's chunks.
    fn scan(file: &ChunkFile) -> Result<Self, Error> {
        let mut metadata = Self::default();
        for extent in sequence::extents(file, None) {
            let Extent { offset, head: Some(head), .. } = extent? else { continue };
            if head.kind == chunk::CHECKPOINT {
                metadata.checkpoints.push(offset);
            } else if chunk::is_metadata(head.kind)
                && let Some(body) = file.body(offset, &head)?
                && metadata.add(&Chunk::new(head.kind, body)).is_none()
            {
                file.note_damage(offset, "holds bad metadata");
            }
        }
        Ok(metadata)
    }

    /// Reads only the chunks that `index` names. Returns `None` if anything is wrong with one.
    fn look_up(file: &ChunkFile, index: &Index) -> Option<Self> {
        let mut metadata = Self::default();
        for &offset in &index.metadata {
            let head = file.head_at(offset)?;
            metadata.add(&Chunk::new(head.kind, file.body(offset, &head).ok()??))?;
        }
        Some(metadata)
    }

    /// Returns `None` if the chunk is malformed.
    fn add(&mut self, chunk: &Chunk) -> Option<()> {
        match chunk.kind {
            chunk::HEADER => {
                self.header = serde_json::from_slice(&chunk.body).ok()?;
                self.has_header = true;
            }
            chunk::SUMMARY => self.summary = Some(serde_json::from_slice(&chunk.body).ok()?),
            _ => {}
        }
        self.symbols.add(chunk).then_some(())
    }
}

impl Trace {
    /// Opens a trace file, even one that is damaged, truncated or still being written.
    ///
    /// A trace is read more than once, so one that comes from a pipe is first copied to a temporary file.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::read(ChunkFile::open(path)?)
    }

    /// Opens a trace that is in memory. Errors give its path as `<memory>`.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self, Error> {
        Self::read(ChunkFile::from_bytes(bytes))
    }

    fn read(file: ChunkFile) -> Result<Self, Error> {
        let version = file.read_version()?;
        let (mut metadata, index) =
            match Index::read(&file).and_then(|index| Some((Metadata::look_up(&file, &index)?, index))) {
                Some((metadata, index)) => (metadata, OnceLock::from(index)),
                None => (Metadata::scan(&file)?, OnceLock::new()),
            };
        metadata.symbols.derive_sympos();
        let damage = file.damage();
        tracing::debug!(version, bytes = file.len(), symbols = metadata.symbols.len(), ?damage, "opened a trace");
        if !damage.is_empty() {
            // A lost chunk may have been the last one with symbols, so the ids that it could hold get placeholders.
            metadata.symbols.define_from(metadata.symbols.len() + MAX_SYMBOLS_PER_CHUNK, Vec::new());
            metadata.symbols.define_schemas_from(metadata.symbols.schemas().len() + MAX_SCHEMAS_PER_CHUNK, Vec::new());
            if version > 2 {
                let sites = metadata.symbols.call_sites().len();
                metadata.symbols.define_call_sites_from(sites + MAX_CALL_SITES_PER_CHUNK, Vec::new());
            }
            // The checkpoints know of records that have been lost.
            metadata.checkpoints.clear();
        } else if !metadata.has_header {
            return Err(file.damaged(FIRST_CHUNK_OFFSET, "is not a whole header"));
        }
        metadata.symbols.name_lost_call_sites();
        Ok(Self { file, version, metadata, index, delays: OnceLock::new(), threads: None, progress: Arc::default() })
    }

    /// Limits the threads that an analysis divides the trace among. By default there is one for each of the host's cores.
    pub fn set_threads(&mut self, threads: NonZeroUsize) {
        self.threads = Some(threads);
    }

    pub(crate) fn threads(&self) -> usize {
        self.threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get)
    }

    /// Returns counters from which another thread can see how far reading has got.
    pub fn progress(&self) -> Arc<ReadProgress> {
        self.progress.clone()
    }

    /// Returns the version of the file's format.
    pub fn format_version(&self) -> u32 {
        self.version
    }

    /// Returns the size of the file.
    pub fn bytes(&self) -> u64 {
        self.file.len()
    }

    /// Returns what was known when the run began.
    pub fn header(&self) -> &Header {
        &self.metadata.header.header
    }

    /// Returns the guest's architecture. A trace that names none is from x86-64.
    pub fn architecture(&self) -> &Architecture {
        self.symbols().architecture()
    }

    /// Returns the architecture only if the trace names it.
    pub(crate) fn recorded_architecture(&self) -> Option<&Architecture> {
        self.metadata.header.arch.as_ref()
    }

    /// Returns the symbols that the records refer to.
    pub fn symbols(&self) -> &Symbols {
        &self.metadata.symbols
    }

    /// Returns how the run ended, or `None` if the trace is truncated.
    pub fn summary(&self) -> Option<&Summary> {
        self.metadata.summary.as_ref()
    }

    /// Returns the damage that has been skipped so far. Only a complete walk finds all of it.
    pub fn damage(&self) -> Vec<Damage> {
        self.file.damage()
    }

    /// Returns the error for a chunk whose checksums are right, but whose records make no sense.
    pub(crate) fn impossible_record(&self, offset: u64) -> Error {
        self.file.damaged(offset, "holds an impossible record")
    }

    /// Returns the index, which has no spans if the trace has no checkpoints that can be used.
    pub(crate) fn index(&self) -> &Index {
        self.index.get_or_init(|| Index::rebuild(&self.file, &self.metadata.checkpoints).unwrap_or_default())
    }

    /// Returns the times in which tasks were runnable, if the trace has wake-ups. They are read when they are first needed.
    pub(crate) fn delays(&self) -> Option<&Delays> {
        let read = || {
            let mut delays = Delays::default();
            // The walk that these are for reports a file that cannot be read.
            for Extent { offset, head, .. } in sequence::extents(&self.file, None).flatten() {
                let head = head.filter(|head| head.kind == chunk::DELAYS);
                let found = head.and_then(|head| index::decode::<Vec<Delay>>(&self.file.body(offset, &head).ok()??));
                found.into_iter().flatten().for_each(|delay| delays.add(delay));
            }
            delays
        };
        self.header().wakeups.then(|| self.delays.get_or_init(read))
    }

    /// Reads the checkpoint at the end of a span. This and the next method return `None` if one is damaged.
    pub(crate) fn checkpoint(&self, span: usize) -> Option<Checkpoint> {
        self.index().checkpoint(&self.file, span)
    }

    /// Returns the tasks as they are after this many spans.
    pub(crate) fn tasks_after(&self, spans: usize) -> Option<index::Tasks> {
        self.index().tasks_after(&self.file, spans)
    }

    /// Iterates over the chunks of records in some spans. The trace's tail counts as one more span, and `..usize::MAX` is all of them.
    pub(crate) fn records(&self, spans: Range<usize>) -> impl Iterator<Item = Result<RecordsChunk, Error>> {
        let ending = |count: usize| {
            Some(count)
                .filter(|&count| count > 0 && count < usize::MAX)
                .and_then(|count| self.index().spans.get(count - 1))
        };
        let end = if spans.is_empty() { 0 } else { ending(spans.end).map_or(u64::MAX, |span| span.offset) };
        let extents = sequence::extents(&self.file, ending(spans.start));
        let wanted = extents.take_while(move |extent| !extent.as_ref().is_ok_and(|extent| extent.offset >= end));
        wanted.filter_map(|extent| extent.and_then(|extent| self.read_extent(extent)).transpose())
    }

    fn read_extent(&self, Extent { offset, head, end }: Extent) -> Result<Option<RecordsChunk>, Error> {
        self.progress.add_bytes(end - offset);
        let contents = match head {
            Some(head) if chunk::has_records(head.kind) => self.unpack(offset, &head)?,
            Some(_) => return Ok(None),
            None => Contents::Damage,
        };
        Ok(Some(RecordsChunk { offset, contents }))
    }

    fn unpack(&self, offset: u64, head: &Head) -> Result<Contents, Error> {
        let Some(body) = self.file.body(offset, head)? else { return Ok(Contents::Damage) };
        if head.kind == chunk::SEGMENT {
            return Ok(Segment::unpack(&body).map_or(Contents::Malformed, Contents::Records));
        }
        let (stream, sites) = codec::upgrade(&body, self.symbols().len());
        Ok(Contents::Records(Segment { streams: vec![stream], own_sites: Some(sites) }))
    }

    /// Runs `consume` on the chunks that [`Self::records`] gives, which another thread reads and decompresses meanwhile.
    pub(crate) fn read_ahead<T>(
        &self,
        spans: Range<usize>,
        consume: impl FnOnce(&mut dyn Iterator<Item = Result<RecordsChunk, Error>>) -> T,
    ) -> T {
        std::thread::scope(|scope| {
            let (sender, receiver) = sync_channel(READ_AHEAD);
            // Sending fails once the consumer has stopped.
            scope.spawn(move || self.records(spans).try_for_each(|chunk| sender.send(chunk).ok()));
            consume(&mut receiver.into_iter())
        })
    }

    /// Reads the chunks that no view needs, so that [`Self::damage`] has any that is among those too.
    pub(crate) fn check_index(&self) -> Result<(), Error> {
        for extent in sequence::extents(&self.file, None) {
            if let Extent { offset, head: Some(head), .. } = extent?
                && matches!(head.kind, chunk::DELAYS | chunk::CHECKPOINT | chunk::INDEX | chunk::TRAILER)
            {
                self.file.body(offset, &head)?;
            }
        }
        Ok(())
    }
}
