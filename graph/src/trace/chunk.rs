//! The kinds of chunk, and what the body of each holds.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::codec::{CallSite, MAX_CALL_SITES};
use super::index::{self, Digest};
use super::segment::StoredStream;
use super::{Header, Summary};
use crate::lines::LinesBody;
use crate::value::Schema;
use crate::{Architecture, Symbol, Symbols};

pub const HEADER: u8 = b'H';
pub const SYMBOLS: u8 = b'S';
pub const SCHEMAS: u8 = b'V';
pub const LINES: u8 = b'L';
pub const CALL_SITES: u8 = b'K';
pub const SEGMENT: u8 = b'G';
/// What formats 1 and 2 have in place of segments.
pub const OLD_RECORDS: u8 = b'R';
pub const DELAYS: u8 = b'W';
pub const CHECKPOINT: u8 = b'C';
pub const INDEX: u8 = b'I';
pub const TRAILER: u8 = b'T';
pub const SUMMARY: u8 = b'E';
/// The number of the next chunk. The file's store puts one before each chunk but the header.
pub const NUMBER: u8 = b'N';
/// A progress report from the writer to its store. It is never written to a file.
pub const PROGRESS: u8 = b'p';

pub const MAX_SYMBOLS_PER_CHUNK: usize = 1024;
pub const MAX_SCHEMAS_PER_CHUNK: usize = 64;
pub const MAX_CALL_SITES_PER_CHUNK: usize = 16384;
/// No kernel has this many events.
const MAX_SCHEMAS: usize = 1 << 20;
/// No kernel has this many functions.
const MAX_SYMBOLS: usize = 1 << 22;

/// Returns whether a chunk of this kind is read when its trace is opened.
pub fn is_metadata(kind: u8) -> bool {
    matches!(kind, HEADER | SYMBOLS | SCHEMAS | LINES | CALL_SITES | SUMMARY)
}

pub fn has_records(kind: u8) -> bool {
    matches!(kind, SEGMENT | OLD_RECORDS)
}

/// A piece of a trace that is being recorded, not yet framed for a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chunk {
    pub(super) kind: u8,
    #[serde(with = "serde_bytes")]
    pub(super) body: Vec<u8>,
    /// For a segment, the digests of the streams that have one. A store in another process makes them again.
    #[serde(skip)]
    pub(super) digests: Vec<Option<Arc<Digest>>>,
}

/// What a chunk means to a consumer of a live trace.
pub(crate) enum Content<'a> {
    Symbols,
    Records(&'a [u8]),
    Summary(Box<Summary>),
    Other,
}

/// The body of a header chunk.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct HeaderBody {
    #[serde(flatten)]
    pub header: Header,
    /// An older trace lacks this field, and an older reader ignores it.
    #[serde(default)]
    pub arch: Option<Architecture>,
}

/// The body of a symbols chunk.
#[derive(Serialize, Deserialize)]
pub(super) struct SymbolsBody {
    /// The id of the first of `symbols`.
    pub first: usize,
    pub symbols: Vec<Symbol>,
}

/// The body of a chunk of events' schemas.
#[derive(Serialize, Deserialize)]
struct SchemasBody {
    /// The id of the first of `events`.
    first: usize,
    events: Vec<Schema>,
}

impl Chunk {
    pub(super) fn new(kind: u8, body: Vec<u8>) -> Self {
        Self { kind, body, digests: Vec::new() }
    }

    fn json(kind: u8, value: &impl Serialize) -> Self {
        Self::new(kind, serde_json::to_vec(value).expect("metadata has only string keys"))
    }

    pub(super) fn header(header: &Header, architecture: &Architecture) -> Self {
        Self::json(HEADER, &HeaderBody { header: header.clone(), arch: Some(architecture.clone()) })
    }

    pub(super) fn symbols(first: usize, symbols: Vec<Symbol>) -> Self {
        Self::json(SYMBOLS, &SymbolsBody { first, symbols })
    }

    pub(super) fn schemas(first: usize, events: Vec<Schema>) -> Self {
        Self::json(SCHEMAS, &SchemasBody { first, events })
    }

    pub(super) fn lines(body: &LinesBody) -> Self {
        Self::json(LINES, body)
    }

    pub(super) fn call_sites(first: usize, sites: Vec<CallSite>) -> Self {
        Self::new(CALL_SITES, index::encode(&(first, sites)))
    }

    /// Returns `None` if there are no streams.
    pub(crate) fn segment(streams: Vec<StoredStream>) -> Option<Self> {
        let digests = streams.iter().map(|stream| stream.digest.clone()).collect();
        let body = streams.into_iter().map(|stream| stream.bytes).reduce(|mut body, next| {
            body.extend(next);
            body
        })?;
        Some(Self { kind: SEGMENT, body, digests })
    }

    pub(crate) fn summary(summary: &Summary) -> Self {
        Self::json(SUMMARY, summary)
    }

    pub(super) fn progress_report(calls: u64) -> Self {
        Self::new(PROGRESS, calls.to_le_bytes().into())
    }

    /// Returns the number of calls recorded so far, if this chunk is a progress report and not a part of the trace.
    pub fn progress(&self) -> Option<u64> {
        if self.kind != PROGRESS {
            return None;
        }
        Some(u64::from_le_bytes(*self.body.first_chunk()?))
    }

    /// Returns whether the chunk holds records, which no later chunk depends on.
    pub fn has_records(&self) -> bool {
        has_records(self.kind)
    }

    /// Returns the size of the chunk's body.
    pub fn bytes(&self) -> usize {
        self.body.len()
    }

    pub(crate) fn content(&self) -> Content<'_> {
        match self.kind {
            SYMBOLS | SCHEMAS | LINES | CALL_SITES => Content::Symbols,
            SEGMENT => Content::Records(&self.body),
            SUMMARY => serde_json::from_slice(&self.body).map_or(Content::Other, Content::Summary),
            _ => Content::Other,
        }
    }
}

impl Symbols {
    /// Adds the symbols, schemas, call sites or lines that `chunk` defines, or takes the architecture from it if it is the header. Other
    /// chunks are ignored. Returns `false` if what the chunk defines is malformed.
    pub fn add(&mut self, chunk: &Chunk) -> bool {
        match chunk.kind {
            SYMBOLS => match serde_json::from_slice::<SymbolsBody>(&chunk.body) {
                Ok(body) if (self.len()..MAX_SYMBOLS).contains(&body.first) => {
                    self.define_from(body.first, body.symbols);
                }
                _ => return false,
            },
            SCHEMAS => match serde_json::from_slice::<SchemasBody>(&chunk.body) {
                Ok(body) if (self.schemas().len()..MAX_SCHEMAS).contains(&body.first) => {
                    self.define_schemas_from(body.first, body.events);
                }
                _ => return false,
            },
            CALL_SITES => match index::decode::<(usize, Vec<CallSite>)>(&chunk.body) {
                Some((first, sites))
                    if (self.call_sites().len()..MAX_CALL_SITES).contains(&first)
                        && sites.iter().all(|site| site.symbols_needed() <= MAX_SYMBOLS) =>
                {
                    self.define_call_sites_from(first, sites);
                }
                _ => return false,
            },
            LINES => match serde_json::from_slice(&chunk.body) {
                Ok(body) => self.add_lines(body),
                Err(_) => return false,
            },
            HEADER => {
                if let Ok(HeaderBody { arch: Some(architecture), .. }) = serde_json::from_slice(&chunk.body) {
                    self.set_architecture(architecture);
                }
            }
            _ => {}
        }
        true
    }
}
