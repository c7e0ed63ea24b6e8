//! Every compression that Linux's build offers, for kernels and modules.
//!
//! The build appends the unpacked length to a kernel's stream, so each decoder stops at its stream's end and ignores
//! what follows.

use std::io::{self, Read};

/// Nothing unpacks to more than this. Linux itself limits its image to 1 GiB.
const LIMIT: usize = 1 << 30;

const LZ4_MAGIC: &[u8] = b"\x02\x21\x4c\x18";
const LZ4_BLOCK: usize = 8 << 20;
const LZOP_MAGIC: &[u8] = b"\x89LZO\0\r\n\x1a\n";

/// Unpacks `data`; `None` if it is in no known compression.
pub fn any(data: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let is = |magic| data.starts_with(magic);
    if is(b"\x1f\x8b") {
        read_all(flate2::bufread::GzDecoder::new(data))
    } else if is(b"BZh") {
        read_all(bzip2::bufread::BzDecoder::new(data))
    } else if is(b"\x5d\0\0") {
        read_all(lzma_rust2::LzmaReader::new_mem_limit(data, (LIMIT >> 10) as u32, None)?)
    } else if is(b"\xfd7zXZ\0") {
        read_all(lzma_rust2::XzReader::new_mem_limit(data, false, (LIMIT >> 10) as u32))
    } else if is(b"\x28\xb5\x2f\xfd") {
        read_all(zstd::Decoder::with_buffer(data)?.single_frame())
    } else if is(LZ4_MAGIC) {
        lz4_legacy(data)
    } else if is(LZOP_MAGIC) {
        lzop(&data[LZOP_MAGIC.len()..])
    } else {
        return Ok(None);
    }
    .map(Some)
}

fn read_all(decoder: impl Read) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    decoder.take(LIMIT as u64 + 1).read_to_end(&mut plain)?;
    within_limit(plain.len())?;
    Ok(plain)
}

fn within_limit(len: usize) -> io::Result<()> {
    if len > LIMIT { Err(io::Error::other("it unpacks to more than 1 GiB")) } else { Ok(()) }
}

fn take<'a>(data: &mut &'a [u8], len: usize) -> io::Result<&'a [u8]> {
    data.split_off(..len).ok_or_else(|| io::Error::other("its compressed data ends early"))
}

fn take_big_endian(data: &mut &[u8], len: usize) -> io::Result<usize> {
    Ok(take(data, len)?.iter().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

/// LZ4's legacy frame is blocks, each after its length, and has no end mark.
fn lz4_legacy(mut data: &[u8]) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    while let Some((len, rest)) = data.split_first_chunk().filter(|(_, rest)| !rest.is_empty()) {
        data = rest;
        if len != LZ4_MAGIC {
            let (block, start) = (take(&mut data, u32::from_le_bytes(*len) as usize)?, plain.len());
            within_limit(start)?;
            plain.resize(start + LZ4_BLOCK, 0);
            let len = lz4_flex::block::decompress_into(block, &mut plain[start..]).map_err(io::Error::other)?;
            plain.truncate(start + len);
        }
    }
    Ok(plain)
}

/// The container that the `lzop` program puts around LZO blocks.
fn lzop(mut data: &[u8]) -> io::Result<Vec<u8>> {
    const PLAIN_CHECKSUMS: usize = 0x101;
    const PACKED_CHECKSUMS: usize = 0x202;
    const HAS_FILTER: usize = 0x800;
    /// Three versions, the method and the level.
    const BEFORE_FLAGS: usize = 8;
    /// The file's mode and time.
    const BEFORE_NAME: usize = 12;

    let data = &mut data;
    take(data, BEFORE_FLAGS)?;
    let flags = take_big_endian(data, 4)?;
    let bytes_for = |mask: usize| 4 * (flags & mask).count_ones() as usize;
    take(data, bytes_for(HAS_FILTER) + BEFORE_NAME)?;
    let name_len = take_big_endian(data, 1)?;
    take(data, name_len + 4)?;

    let mut plain = Vec::new();
    while let plain_len @ 1.. = take_big_endian(data, 4)? {
        let (packed_len, start) = (take_big_endian(data, 4)?, plain.len());
        within_limit(start + plain_len)?;
        take(data, bytes_for(PLAIN_CHECKSUMS))?;
        if packed_len == plain_len {
            plain.extend(take(data, plain_len)?);
        } else {
            take(data, bytes_for(PACKED_CHECKSUMS))?;
            plain.resize(start + plain_len, 0);
            let unpacked = lzokay::decompress::decompress(take(data, packed_len)?, &mut plain[start..]);
            if unpacked.ok() != Some(plain_len) {
                return Err(io::Error::other("an LZO block does not unpack"));
            }
        }
    }
    Ok(plain)
}
