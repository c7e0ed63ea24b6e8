//! Reads a trace: its metadata when it is opened, and its records on demand.

use std::path::Path;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use super::chunk::{self, HeaderBody, MAX_SCHEMAS_PER_CHUNK, MAX_SYMBOLS_PER_CHUNK};
use super::file::{ChunkFile, Extent};
use super::{Chunk, Damage, FIRST_CHUNK_OFFSET, Header, Summary, sequence};
use crate::{Architecture, Error, Symbols};

/// How many chunks of records are decompressed ahead of their use.
const READ_AHEAD: usize = 4;

/// An open trace. It keeps the metadata and symbols in memory. Records are streamed, as often as needed.
pub struct Trace {
    file: ChunkFile,
    version: u32,
    metadata: Metadata,
}

#[derive(Default)]
struct Metadata {
    header: HeaderBody,
    has_header: bool,
    symbols: Symbols,
    summary: Option<Summary>,
}

/// A chunk of records, or damage that may have been one.
pub(crate) struct RecordsChunk {
    pub offset: u64,
    /// This is `None` for damage.
    pub body: Option<Vec<u8>>,
}

impl Metadata {
    fn read(file: &ChunkFile) -> Result<Self, Error> {
        let mut metadata = Self::default();
        for extent in sequence::extents(file) {
            let Extent { offset, head: Some(head), .. } = extent? else { continue };
            if matches!(head.kind, chunk::HEADER | chunk::SYMBOLS | chunk::SCHEMAS | chunk::LINES | chunk::SUMMARY)
                && let Some(body) = file.body(offset, &head)?
                && metadata.add(&Chunk { kind: head.kind, body }).is_none()
            {
                file.note_damage(offset, "holds bad metadata");
            }
        }
        Ok(metadata)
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
        let mut metadata = Metadata::read(&file)?;
        metadata.symbols.derive_sympos();
        let damage = file.damage();
        tracing::debug!(version, bytes = file.len(), symbols = metadata.symbols.len(), ?damage, "opened a trace");
        if !damage.is_empty() {
            // A lost chunk may have been the last one with symbols, so the ids that it could hold get placeholders.
            metadata.symbols.define_from(metadata.symbols.len() + MAX_SYMBOLS_PER_CHUNK, Vec::new());
            metadata.symbols.define_schemas_from(metadata.symbols.schemas().len() + MAX_SCHEMAS_PER_CHUNK, Vec::new());
        } else if !metadata.has_header {
            return Err(file.damaged(FIRST_CHUNK_OFFSET, "is not a whole header"));
        }
        Ok(Self { file, version, metadata })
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

    /// Runs `consume` on the trace's chunks of records, which another thread reads and decompresses meanwhile.
    pub(crate) fn read_records<T>(&self, consume: impl FnOnce(Receiver<RecordsChunk>) -> T) -> Result<T, Error> {
        std::thread::scope(|scope| {
            let (sender, receiver) = sync_channel(READ_AHEAD);
            let reader = scope.spawn(move || self.send_records(&sender));
            let consumed = consume(receiver);
            reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            Ok(consumed)
        })
    }

    fn send_records(&self, sender: &SyncSender<RecordsChunk>) -> Result<(), Error> {
        for extent in sequence::extents(&self.file) {
            let Extent { offset, head, .. } = extent?;
            let body = match head {
                Some(head) if head.kind == chunk::RECORDS => self.file.body(offset, &head)?,
                Some(_) => continue,
                None => None,
            };
            if sender.send(RecordsChunk { offset, body }).is_err() {
                // The consumer has stopped early.
                break;
            }
        }
        Ok(())
    }
}
