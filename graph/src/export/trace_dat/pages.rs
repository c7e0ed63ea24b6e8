//! Packs one CPU's records into the pages of ftrace's ring buffer.

use std::io::{self, Write};

use crate::Nanos;

pub const PAGE_LEN: usize = 4096;
/// A page starts with two 64-bit numbers: its time, and the length of its records.
pub const PAGE_HEADER_LEN: usize = 16;
const PAGE_LENGTH_FIELD: std::ops::Range<usize> = 8..16;

// A record's 32-bit header holds a type or length in its low bits, and the time since the last record in the rest.
const TYPE_LEN_BITS: u32 = 5;
const TIME_DELTA_BITS: u32 = 27;
/// The longest length that fits in a record's header, in 32-bit words.
const MAX_INLINE_WORDS: usize = 28;
/// This type means that the length follows the header.
const TYPE_LONG: u32 = 0;
/// This type holds a time delta that is too large for a record's header.
const TYPE_TIME_EXTEND: u32 = 30;
/// The most that precedes a record's data: a time extension, a header and a length.
const MAX_OVERHEAD_LEN: usize = 16;

#[derive(Default)]
pub struct CpuBuffer {
    /// The page that is being filled. It is empty until it has a record.
    page: Vec<u8>,
    /// The time of the last record.
    time: u64,
    pub finished_pages: u64,
}

impl CpuBuffer {
    /// Appends a record that consists of `parts`. If that finishes a page, the page is written to `out`.
    pub fn push<'a>(
        &mut self,
        time: Nanos,
        parts: impl Iterator<Item = &'a [u8]> + Clone,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let words = parts.clone().map(|part| part.len()).sum::<usize>().div_ceil(4);
        if self.page.len() + MAX_OVERHEAD_LEN + 4 * words > PAGE_LEN {
            self.finish_page(out)?;
        }

        let mut delta = time.0.saturating_sub(self.time);
        self.time += delta;
        if self.page.is_empty() {
            self.page.extend(self.time.to_le_bytes());
            self.page.resize(PAGE_HEADER_LEN, 0);
            delta = 0;
        } else if delta >> TIME_DELTA_BITS != 0 {
            self.push_header(TYPE_TIME_EXTEND, delta);
            self.page.extend(((delta >> TIME_DELTA_BITS) as u32).to_le_bytes());
            delta = 0;
        }

        if words <= MAX_INLINE_WORDS {
            self.push_header(words as u32, delta);
        } else {
            self.push_header(TYPE_LONG, delta);
            // The length counts itself.
            self.page.extend((4 * words as u32 + 4).to_le_bytes());
        }
        for part in parts {
            self.page.extend_from_slice(part);
        }
        self.page.resize(self.page.len().next_multiple_of(4), 0);
        Ok(())
    }

    /// Lets the next record have this time even if it is earlier than the last. Only the start of a page can say so.
    pub fn rewind(&mut self, time: Nanos, out: &mut dyn Write) -> io::Result<()> {
        if time.0 < self.time {
            self.finish_page(out)?;
            self.time = time.0;
        }
        Ok(())
    }

    fn push_header(&mut self, type_or_len: u32, delta: u64) {
        self.page.extend((((delta as u32) << TYPE_LEN_BITS) | type_or_len).to_le_bytes());
    }

    /// Writes the current page to `out`, if it has any records.
    pub fn finish_page(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let Some(records_len) = self.page.len().checked_sub(PAGE_HEADER_LEN) else { return Ok(()) };
        self.page[PAGE_LENGTH_FIELD].copy_from_slice(&(records_len as u64).to_le_bytes());
        self.page.resize(PAGE_LEN, 0);
        out.write_all(&self.page)?;
        self.page.clear();
        self.finished_pages += 1;
        Ok(())
    }
}
