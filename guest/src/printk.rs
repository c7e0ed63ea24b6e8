//! The kernel's log, read from its own ring: that has every line, whatever becomes of the console.

use serde::{Deserialize, Serialize};

use crate::btf::Btf;
use crate::memory::{Memory, Read};

/// A descriptor's state is in the top two bits of the word that holds its id.
const STATE_SHIFT: u32 = 62;
const COMMITTED: u64 = 1;
const FINALISED: u64 = 2;
const REUSABLE: u64 = 3;
/// Linux's own limits are below these.
const LONGEST_RECORD: u64 = 4096;
const MOST_BITS: u64 = 31;
/// One call reads no more records than this.
const MOST_RECORDS: usize = 1 << 16;

/// Reads each record of the log once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Log {
    /// The link address of the pointer to the ring.
    pointer: u64,
    /// In the ring: the number of descriptors, those, their infos, the size of the text, and that.
    ring: [u64; 5],
    /// A descriptor's size, its state, and where its text begins and the next does.
    descriptor: [u64; 4],
    /// An info's size, its sequence number, its time, and the length of its text.
    info: [u64; 4],
    /// The id in a `prb_reserved_entry`.
    reserved_id: u64,
    next: u64,
}

/// How much of the newest record counts as whole.
#[derive(Clone, Copy, PartialEq)]
pub enum Newest {
    /// It may yet be added to.
    Wait,
    /// The `prb_reserved_entry` at this address is about to be committed for good.
    Committing(u64),
    /// Nothing more will come.
    Take,
}

impl Log {
    pub(crate) fn read(btf: &Btf, pointer: u64) -> Option<Self> {
        let (ring, descriptor, info) = (
            |it| btf.offset("printk_ringbuffer", it),
            |it| btf.offset("prb_desc", it),
            |it| btf.offset("printk_info", it),
        );
        let (count, text) = (ring("desc_ring.count_bits")?, ring("text_data_ring.size_bits")?);
        let (begin, next) = (descriptor("text_blk_lpos.begin")?, descriptor("text_blk_lpos.next")?);
        Some(Self {
            pointer,
            ring: [count, ring("desc_ring.descs")?, ring("desc_ring.infos")?, text, ring("text_data_ring.data")?],
            descriptor: [btf.size("prb_desc")?, descriptor("state_var")?, begin, next],
            info: [btf.size("printk_info")?, info("seq")?, info("ts_nsec")?, info("text_len")?],
            reserved_id: btf.offset("prb_reserved_entry", "id")?,
            next: 0,
        })
    }

    /// Gives `take` the lines that it has not had, as the console would show them. `None` if the ring cannot be read.
    pub fn new_lines(
        &mut self,
        memory: &impl Memory,
        slide: u64,
        newest: Newest,
        mut take: impl FnMut(String),
    ) -> Option<()> {
        let ring = memory.word(self.pointer, slide)?;
        let bits = |field| memory.half(ring, field).filter(|&bits| bits <= MOST_BITS);
        let (count, text_bits) = (1 << bits(self.ring[0])?, bits(self.ring[3])?);
        let [descriptors, infos, text] = [1, 2, 4].map(|index| memory.word(ring, self.ring[index]));
        let committing =
            if let Newest::Committing(entry) = newest { memory.word(entry, self.reserved_id) } else { None };
        for _ in 0..MOST_RECORDS {
            let index = self.next % count;
            let descriptor =
                |field: usize| memory.word(descriptors?, index * self.descriptor[0] + self.descriptor[field]);
            let info = |field: usize| memory.word(infos?, index * self.info[0] + self.info[field]);
            let (state, id) = descriptor(1).map(|word| (word >> STATE_SHIFT, word << 2 >> 2))?;
            match info(1)?.wrapping_sub(self.next).cast_signed() {
                ..0 => break,
                0 if state == FINALISED || committing == Some(id) || (state, newest) == (COMMITTED, Newest::Take) => {
                    let (begin, next, len) = (descriptor(2)?, descriptor(3)?, info(3)? & 0xffff);
                    // A block that would not fit at the end of the ring is at its start. It begins with its id.
                    let start = if begin >> text_bits == next.wrapping_sub(1) >> text_bits {
                        begin % (1 << text_bits)
                    } else {
                        0
                    };
                    let bytes = memory.block(text?.wrapping_add(start + 8), len, LONGEST_RECORD).unwrap_or_default();
                    let (seconds, micros) = info(2).map(|ns| (ns / 1_000_000_000, ns / 1000 % 1_000_000))?;
                    String::from_utf8_lossy(&bytes)
                        .lines()
                        .for_each(|line| take(format!("[{seconds:5}.{micros:06}] {line}")));
                }
                0 if state != REUSABLE => break,
                // It has been overwritten.
                _ => {}
            }
            self.next = self.next.wrapping_add(1);
        }
        Some(())
    }

    /// Whether a line on the console is one of the log's.
    pub fn is_its_line(line: &str) -> bool {
        let time = line.strip_prefix('[').and_then(|rest| rest.split_once(']'));
        time.is_some_and(|(time, _)| time.trim_start().parse::<f64>().is_ok())
    }
}
