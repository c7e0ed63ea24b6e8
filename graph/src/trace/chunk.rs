//! Framing: each chunk is a fixed-size head and a compressed body, both checksummed.

use std::io;

/// Starts every chunk.
const SYNC: [u8; 3] = *b"GGC";
/// The most that a body may hold, stored or unpacked, so that a bad file cannot ask for much memory.
const MAX_BODY: u32 = 16 << 20;
const ZSTD_LEVEL: i32 = 1;

pub const HEADER: u8 = b'H';
pub const SYMBOLS: u8 = b'S';
pub const RECORDS: u8 = b'R';
/// Never in a file.
pub const PROGRESS: u8 = b'p';
pub const SUMMARY: u8 = b'E';

/// The fixed-size start of a chunk.
pub struct Head {
    pub kind: u8,
    pub stored_len: u32,
    unpacked_len: u32,
    body_crc: u32,
}

impl Head {
    pub const LEN: usize = 20;

    pub fn parse(bytes: &[u8; Self::LEN]) -> Result<Self, &'static str> {
        let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        if bytes[..3] != SYNC || word(4) != crc32fast::hash(&bytes[..16]) {
            return Err("has a bad head");
        }
        if word(1).max(word(2)) > MAX_BODY {
            return Err("is larger than any that guestgraph writes");
        }
        Ok(Self { kind: bytes[3], stored_len: word(1), unpacked_len: word(2), body_crc: word(3) })
    }

    pub fn unpack(&self, stored: &[u8]) -> Result<Vec<u8>, &'static str> {
        if crc32fast::hash(stored) != self.body_crc {
            return Err("fails its checksum");
        }
        zstd::bulk::decompress(stored, self.unpacked_len as usize).map_err(|_| "does not decompress")
    }
}

/// One chunk, as it is in a file.
pub fn pack(kind: u8, body: &[u8]) -> io::Result<Vec<u8>> {
    let stored = zstd::bulk::compress(body, ZSTD_LEVEL)?;
    if body.len().max(stored.len()) > MAX_BODY as usize {
        return Err(io::Error::other("a chunk is too large for the trace format"));
    }
    let mut chunk = Vec::with_capacity(Head::LEN + stored.len());
    chunk.extend(SYNC);
    chunk.push(kind);
    for word in [stored.len() as u32, body.len() as u32, crc32fast::hash(&stored)] {
        chunk.extend(word.to_le_bytes());
    }
    chunk.extend(crc32fast::hash(&chunk).to_le_bytes());
    chunk.extend(stored);
    Ok(chunk)
}
