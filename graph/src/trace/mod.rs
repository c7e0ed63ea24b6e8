//! The trace file. docs/trace-format.md describes it byte by byte.

mod annotate;
mod chunk;
mod codec;
mod file;
mod framing;
mod meta;
mod reader;
mod sequence;
mod store;
mod window;
mod writer;

pub use annotate::{Annotator, Resolver};
pub use chunk::Chunk;
pub(crate) use chunk::Content;
pub(crate) use codec::{CallRecord, Decoder, EncodedOperands, Encoder, MAX_ARGUMENTS};
pub use file::Damage;
pub use meta::{End, Header, Summary, Whereabouts};
pub(crate) use reader::RecordsChunk;
pub use reader::Trace;
pub use store::{FileStore, MemoryFile, Store};
pub use window::{Replace, Window};
pub use writer::Writer;

/// The version of the format that this release writes.
pub const FORMAT_VERSION: u32 = 2;

/// The first bytes of every trace. The very first is not ASCII, so that tools do not take the file for text.
const MAGIC: [u8; 8] = *b"\x89GGTRACE";
/// The first chunk follows the magic number and the format version.
const FIRST_CHUNK_OFFSET: u64 = (MAGIC.len() + size_of::<u32>()) as u64;
