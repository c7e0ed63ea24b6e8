//! The trace file. docs/trace-format.md describes it byte by byte.

mod chunk;
mod codec;
mod meta;
mod reader;
mod store;
mod window;
mod writer;

pub(crate) use codec::{Decoder, Encoder, Operands, Plain};
pub use meta::{End, Header, Summary, Whereabouts};
pub use reader::{Damage, Trace};
pub(crate) use store::Content;
pub use store::{Chunk, FileStore, Store};
pub use window::{Replace, Window};
pub use writer::Writer;

/// The format that this release writes.
pub const FORMAT_VERSION: u32 = 1;

/// Starts every trace. The first byte is not text, so that tools do not take the file for it.
const MAGIC: [u8; 8] = *b"\x89GGTRACE";
