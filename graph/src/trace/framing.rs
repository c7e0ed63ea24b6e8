//! How a chunk is stored in a file: a fixed-size head and a compressed body, each with a checksum.

use std::borrow::Cow;
use std::io;

use super::chunk;
use super::compression::{compress, decompress};

/// The first bytes of every chunk.
const SYNC: [u8; 3] = *b"GGC";
/// The limit on a body's size, both compressed and not, so that a bad file cannot ask for much memory.
const MAX_BODY_LEN: u32 = 16 << 20;

// The offsets of a head's fields.
const KIND: usize = 3;
const STORED_LEN: usize = 4;
const UNPACKED_LEN: usize = 8;
const BODY_CRC: usize = 12;
const HEAD_CRC: usize = 16;

/// What is wrong with a chunk, as a phrase that follows "the chunk".
pub type Fault = &'static str;

/// The fixed-size start of a chunk.
pub struct Head {
    pub kind: u8,
    pub stored_len: u32,
    unpacked_len: u32,
    body_crc: u32,
}

impl Head {
    pub const LEN: usize = 20;

    pub fn parse(bytes: &[u8; Self::LEN]) -> Result<Self, Fault> {
        let read_u32 = |offset: usize| u32::from_le_bytes(std::array::from_fn(|index| bytes[offset + index]));
        if !bytes.starts_with(&SYNC) || read_u32(HEAD_CRC) != crc32fast::hash(&bytes[..HEAD_CRC]) {
            return Err("has a bad head");
        }
        let head = Self {
            kind: bytes[KIND],
            stored_len: read_u32(STORED_LEN),
            unpacked_len: read_u32(UNPACKED_LEN),
            body_crc: read_u32(BODY_CRC),
        };
        if head.stored_len.max(head.unpacked_len) > MAX_BODY_LEN {
            return Err("is larger than any that guestgraph writes");
        }
        Ok(head)
    }

    /// Checks and decompresses the body that follows this head.
    pub fn unpack(&self, stored: Vec<u8>) -> Result<Vec<u8>, Fault> {
        if crc32fast::hash(&stored) != self.body_crc {
            return Err("fails its checksum");
        }
        if !is_compressed(self.kind) {
            return Ok(stored);
        }
        decompress(&stored, self.unpacked_len as usize).ok_or("does not decompress")
    }
}

/// A segment compresses its own columns, and the trailer has to have a fixed size.
fn is_compressed(kind: u8) -> bool {
    !matches!(kind, chunk::SEGMENT | chunk::TRAILER)
}

/// Returns a chunk as it is stored in a file.
pub fn pack(kind: u8, body: &[u8]) -> io::Result<Vec<u8>> {
    let stored = if is_compressed(kind) { Cow::Owned(compress(body, false)?) } else { Cow::Borrowed(body) };
    if body.len().max(stored.len()) > MAX_BODY_LEN as usize {
        return Err(io::Error::other("a chunk is too large for the trace format"));
    }
    let mut packed = Vec::with_capacity(Head::LEN + stored.len());
    packed.extend(SYNC);
    packed.push(kind);
    packed.extend((stored.len() as u32).to_le_bytes());
    packed.extend((body.len() as u32).to_le_bytes());
    packed.extend(crc32fast::hash(&stored).to_le_bytes());
    packed.extend(crc32fast::hash(&packed).to_le_bytes());
    packed.extend_from_slice(&stored);
    Ok(packed)
}
