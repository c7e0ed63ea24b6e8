//! The trace file. docs/trace-format.md describes it byte by byte.

mod annotate;
mod chunk;
mod codec;
mod compression;
mod file;
mod framing;
pub(crate) mod index;
mod meta;
mod progress;
mod reader;
mod runnable;
mod segment;
mod sequence;
mod store;
mod window;
mod writer;

pub use annotate::{Annotator, Resolver};
pub use chunk::Chunk;
pub(crate) use chunk::Content;
pub(crate) use codec::{
    Burst, CallSite, Context, Decoder, Encoder, Item, MAX_ARGUMENTS, MAX_CPUS, MAX_TIME_NS, Merge, Order,
    read_operations,
};
pub use file::Damage;
pub use index::Spacing;
pub use meta::{End, Header, Summary, TriggerHit, Whereabouts};
pub use progress::ReadProgress;
pub use reader::Trace;
pub(crate) use reader::{Contents, RecordsChunk};
pub(crate) use runnable::Delays;
pub(crate) use segment::{Encoding, Segment, StoredStream};
pub use store::{FileStore, MemoryFile, Store};
pub use window::{Replace, Window};
pub use writer::{Handover, Writer};

/// The version of the format that this release writes.
pub const FORMAT_VERSION: u32 = 3;

/// The first bytes of every trace. The very first is not ASCII, so that tools do not take the file for text.
const MAGIC: [u8; 8] = *b"\x89GGTRACE";
/// The first chunk follows the magic number and the format version.
const FIRST_CHUNK_OFFSET: u64 = (MAGIC.len() + size_of::<u32>()) as u64;
