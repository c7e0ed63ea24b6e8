//! Zstandard, with a context for each thread.

use std::cell::RefCell;
use std::io;

use zstd::bulk::{Compressor, Decompressor};
use zstd::zstd_safe::CParameter;

const ZSTD_LEVEL: i32 = 1;

// Making a context runs `cpuid`, which in a virtual machine takes longer than a column does.
thread_local! {
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default();
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

pub fn compress(bytes: &[u8], is_timing: bool) -> io::Result<Vec<u8>> {
    // Only the entropy coder can gain anything from timings. The matches that it would find by chance cost time and room. A parameter
    // of 0 is the level's own.
    let (min_match, hash_log) = if is_timing { (7, 6) } else { (0, 0) };
    COMPRESSOR.with_borrow_mut(|compressor| {
        compressor.set_parameter(CParameter::CompressionLevel(ZSTD_LEVEL))?;
        compressor.set_parameter(CParameter::MinMatch(min_match))?;
        compressor.set_parameter(CParameter::HashLog(hash_log))?;
        compressor.compress(bytes)
    })
}

pub fn decompress(frame: &[u8], len: usize) -> Option<Vec<u8>> {
    DECOMPRESSOR.with_borrow_mut(|decompressor| decompressor.decompress(frame, len)).ok()
}
