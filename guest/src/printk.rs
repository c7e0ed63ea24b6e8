//! Reads the kernel's log from its own ring buffer, which has every line, whatever becomes of the console.

use serde::{Deserialize, Serialize};

use crate::capabilities::enable;
use crate::symbols::SymbolTable;
use crate::{DataModel, Memory, MemoryReader, Missing, TypeError, Types};

/// A descriptor's state is in the top two bits of the word that holds its id.
pub(crate) const STATE_BITS: u32 = 2;
const STATE_COMMITTED: u64 = 1;
pub(crate) const STATE_FINALIZED: u64 = 2;
const STATE_REUSABLE: u64 = 3;
// Linux's own limits are below these two.
const MAX_RECORD_LEN: u64 = 4096;
pub(crate) const MAX_SIZE_BITS: u32 = 31;
const MAX_RECORDS_PER_READ: usize = 1 << 16;

/// A reader that returns each record of the log once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Log {
    model: DataModel,
    /// The link address of `prb`, the pointer to the ring buffer.
    pointer: u64,
    layout: Layout,
    /// The sequence number of the first record that has not been read.
    next_sequence: u64,
}

/// The offsets and sizes of the ring buffer's structures.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Layout {
    // In `struct printk_ringbuffer`:
    count_bits: u64,
    descriptors: u64,
    infos: u64,
    text_size_bits: u64,
    text: u64,
    // In `struct prb_desc`:
    descriptor_size: u64,
    state: u64,
    text_begin: u64,
    text_next: u64,
    // In `struct printk_info`:
    info_size: u64,
    sequence: u64,
    time: u64,
    text_len: u64,
    // In `struct prb_reserved_entry`:
    reserved_id: u64,
}

impl Layout {
    fn read(types: &dyn Types) -> Result<Self, TypeError> {
        Ok(Self {
            count_bits: types.offset("printk_ringbuffer", "desc_ring.count_bits")?,
            descriptors: types.offset("printk_ringbuffer", "desc_ring.descs")?,
            infos: types.offset("printk_ringbuffer", "desc_ring.infos")?,
            text_size_bits: types.offset("printk_ringbuffer", "text_data_ring.size_bits")?,
            text: types.offset("printk_ringbuffer", "text_data_ring.data")?,
            descriptor_size: types.size("prb_desc")?,
            state: types.offset("prb_desc", "state_var")?,
            text_begin: types.offset("prb_desc", "text_blk_lpos.begin")?,
            text_next: types.offset("prb_desc", "text_blk_lpos.next")?,
            info_size: types.size("printk_info")?,
            sequence: types.offset("printk_info", "seq")?,
            time: types.offset("printk_info", "ts_nsec")?,
            text_len: types.offset("printk_info", "text_len")?,
            reserved_id: types.offset("prb_reserved_entry", "id")?,
        })
    }
}

/// Where a running kernel's ring buffer has its arrays.
struct Ring {
    descriptor_count: u64,
    descriptors: u64,
    infos: u64,
    text_size_bits: u32,
    text: u64,
}

/// The addresses of the two structures that describe one record.
struct Record {
    descriptor: u64,
    info: u64,
}

/// Whether the newest record of the log counts as complete.
#[derive(Clone, Copy, PartialEq)]
pub enum LastRecord {
    /// The kernel may still append to it, so it is left for later.
    MayGrow,
    /// The `prb_reserved_entry` at this address is about to be committed for good.
    Committing(u64),
    /// The kernel will write nothing more.
    Complete,
}

impl Log {
    pub(crate) fn read(model: DataModel, symbols: &SymbolTable, types: &dyn Types) -> Result<Self, Missing> {
        let layout =
            Layout::read(types).map_err(|error| error.into_missing("use Linux 5.10 or later, with CONFIG_PRINTK=y"))?;
        let no_symbol = || Missing::new("the kernel has no symbol prb", enable("CONFIG_KALLSYMS_ALL=y"));
        Ok(Self {
            model,
            pointer: symbols.address(crate::linux::LOG_POINTER).ok_or_else(no_symbol)?,
            layout,
            next_sequence: 0,
        })
    }

    /// Calls `take` with each line that is new since the last call, as the console would show it. Returns `None` if
    /// the ring buffer cannot be read.
    pub fn new_lines(
        &mut self,
        memory: &impl Memory,
        slide: u64,
        last_record: LastRecord,
        mut take: impl FnMut(String),
    ) -> Option<()> {
        let reader = MemoryReader::new(memory, self.model);
        let ring = self.ring(&reader, slide)?;
        let committing_id = match last_record {
            LastRecord::Committing(entry) => reader.read_word(entry.wrapping_add(self.layout.reserved_id)),
            _ => None,
        };
        let id_bits = self.model.word_bits() - STATE_BITS;
        for _ in 0..MAX_RECORDS_PER_READ {
            let index = self.next_sequence % ring.descriptor_count;
            let record = Record {
                descriptor: ring.descriptors.wrapping_add(index * self.layout.descriptor_size),
                info: ring.infos.wrapping_add(index * self.layout.info_size),
            };
            let state_and_id = reader.read_word(record.descriptor.wrapping_add(self.layout.state))?;
            let state = state_and_id >> id_bits;
            let id = state_and_id & ((1 << id_bits) - 1);
            let is_complete = state == STATE_FINALIZED
                || committing_id == Some(id)
                || (state == STATE_COMMITTED && last_record == LastRecord::Complete);
            let sequence = reader.read_u64(record.info.wrapping_add(self.layout.sequence))?;
            match sequence.wrapping_sub(self.next_sequence).cast_signed() {
                // The descriptor still holds a record from the previous lap.
                ..0 => break,
                0 if is_complete => self.read_record(&reader, &ring, &record, &mut take)?,
                0 if state != STATE_REUSABLE => break,
                // The record has been overwritten.
                _ => {}
            }
            self.next_sequence = self.next_sequence.wrapping_add(1);
        }
        Some(())
    }

    fn ring(&self, reader: &MemoryReader<'_, impl Memory>, slide: u64) -> Option<Ring> {
        let ring = reader.read_word(self.pointer.wrapping_add(slide))?;
        let size_bits = |offset| reader.read_u32(ring.wrapping_add(offset)).filter(|&bits| bits <= MAX_SIZE_BITS);
        let pointer = |offset| reader.read_word(ring.wrapping_add(offset));
        Some(Ring {
            descriptor_count: 1 << size_bits(self.layout.count_bits)?,
            descriptors: pointer(self.layout.descriptors)?,
            infos: pointer(self.layout.infos)?,
            text_size_bits: size_bits(self.layout.text_size_bits)?,
            text: pointer(self.layout.text)?,
        })
    }

    fn read_record(
        &self,
        reader: &MemoryReader<'_, impl Memory>,
        ring: &Ring,
        record: &Record,
        take: &mut impl FnMut(String),
    ) -> Option<()> {
        let begin = reader.read_word(record.descriptor.wrapping_add(self.layout.text_begin))?;
        let next = reader.read_word(record.descriptor.wrapping_add(self.layout.text_next))?;
        let len = reader.read_u16(record.info.wrapping_add(self.layout.text_len))?;
        let nanos = reader.read_u64(record.info.wrapping_add(self.layout.time))?;

        // A block that would not fit at the end of the ring is at its start. Its id, a word, comes before its text.
        let last_byte = self.model.truncate(next.wrapping_sub(1));
        let wraps = begin >> ring.text_size_bits != last_byte >> ring.text_size_bits;
        let block = if wraps { 0 } else { begin % (1 << ring.text_size_bits) };
        let text = ring.text.wrapping_add(block + self.model.word_size as u64);
        let bytes = reader.read_block(text, len.into(), MAX_RECORD_LEN).unwrap_or_default();

        let seconds = nanos / 1_000_000_000;
        let micros = nanos / 1000 % 1_000_000;
        for line in String::from_utf8_lossy(&bytes).lines() {
            take(format!("[{seconds:5}.{micros:06}] {line}"));
        }
        Some(())
    }

    /// Whether a console line comes from the log, as the time at its start shows.
    pub fn is_log_line(line: &str) -> bool {
        let bracketed = line.strip_prefix('[').and_then(|rest| rest.split_once(']'));
        bracketed.is_some_and(|(time, _)| time.trim_start().parse::<f64>().is_ok())
    }
}
