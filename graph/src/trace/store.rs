//! Where a trace goes as it is recorded.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use super::{FORMAT_VERSION, Header, MAGIC, Summary, chunk};
use crate::{Symbol, Symbols};

/// No kernel has this many functions.
const MOST_SYMBOLS: usize = 1 << 22;

/// A piece of a trace, not yet compressed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chunk {
    pub(super) kind: u8,
    #[serde(with = "serde_bytes")]
    pub(super) body: Vec<u8>,
}

pub(crate) enum Content<'a> {
    Symbols,
    Records(&'a [u8]),
    Summary(Summary),
    Other,
}

#[derive(Serialize, Deserialize)]
struct SymbolList {
    first: usize,
    symbols: Vec<Symbol>,
}

impl Chunk {
    fn json(kind: u8, value: &impl Serialize) -> Self {
        Self { kind, body: serde_json::to_vec(value).expect("metadata has only string keys") }
    }

    pub(super) fn header(header: &Header) -> Self {
        Self::json(chunk::HEADER, header)
    }

    pub(super) fn symbols(first: usize, symbols: Vec<Symbol>) -> Self {
        Self::json(chunk::SYMBOLS, &SymbolList { first, symbols })
    }

    pub(super) fn records(body: Vec<u8>) -> Self {
        Self { kind: chunk::RECORDS, body }
    }

    pub(super) fn summary(summary: &Summary) -> Self {
        Self::json(chunk::SUMMARY, summary)
    }

    /// The number of calls so far, if this is from [`super::Writer::report_progress`] and no part of the trace.
    pub fn progress(&self) -> Option<u64> {
        self.body.first_chunk().filter(|_| self.kind == chunk::PROGRESS).map(|&bytes| u64::from_le_bytes(bytes))
    }

    pub(crate) fn content(&self) -> Content<'_> {
        match self.kind {
            chunk::SYMBOLS => Content::Symbols,
            chunk::RECORDS => Content::Records(&self.body),
            chunk::SUMMARY => serde_json::from_slice(&self.body).map_or(Content::Other, Content::Summary),
            _ => Content::Other,
        }
    }
}

impl Symbols {
    /// Adds those that `chunk` defines, if it is of that kind. Returns `false` if they make no sense.
    pub fn add(&mut self, chunk: &Chunk) -> bool {
        if chunk.kind != chunk::SYMBOLS {
            return true;
        }
        let list = serde_json::from_slice::<SymbolList>(&chunk.body).ok();
        let list = list.filter(|list| (self.iter().len()..MOST_SYMBOLS).contains(&list.first));
        list.map(|list| self.extend_from(list.first, list.symbols)).is_some()
    }
}

/// Takes a trace's chunks in order, from its header to its summary.
pub trait Store: Send {
    /// An error ends the recording.
    fn put(&mut self, chunk: Chunk) -> io::Result<()>;
}

impl<S: Store + ?Sized> Store for Box<S> {
    fn put(&mut self, chunk: Chunk) -> io::Result<()> {
        (**self).put(chunk)
    }
}

/// Writes a trace file, each chunk at once.
pub struct FileStore<W>(pub(super) W);

impl<W: Write> FileStore<W> {
    /// Nothing is written until the header comes.
    pub fn new(out: W) -> Self {
        Self(out)
    }

    pub(super) fn write_packed(&mut self, kind: u8, packed: &[u8]) -> io::Result<()> {
        if kind == chunk::HEADER {
            self.0.write_all(&[&MAGIC[..], &FORMAT_VERSION.to_le_bytes()].concat())?;
        }
        self.0.write_all(packed).and_then(|()| self.0.flush())
    }
}

impl<W: Write + Send> Store for FileStore<W> {
    fn put(&mut self, Chunk { kind, body }: Chunk) -> io::Result<()> {
        if kind == chunk::PROGRESS { Ok(()) } else { self.write_packed(kind, &chunk::pack(kind, &body)?) }
    }
}
