//! The rings in which vCPUs buffer their records, in memory that the plugin shares with the recorder. The guest cannot reach it.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use vm_memory::MmapRegion;

/// The number of words in a ring.
pub const RING_WORDS: usize = 1 << 19;

/// The number of words in a record that has no payload. One that has a payload goes on with its length and its words.
pub const RECORD_WORDS: u64 = 4;

/// What a record is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A function was entered. The payload is what the recipe has fetched, as it is for the next two.
    Entry,
    /// A return was taken. Its address is 0 on a CPU that has no link register.
    Exit,
    /// A probe inside a function was hit.
    Inside,
    /// The vCPU is running another task, or one with another name. The payload is the task's address, the base of its stack,
    /// the top of the interrupt stack, the pid, and two words with the name.
    Task,
    /// The vCPU has waited for the recorder, for as many nanoseconds as the slot says.
    Wait,
    /// A branch was taken. The slot is the stack pointer after it, and the address is where a function that it has entered
    /// will return to. The payload is its source, its target, its [`crate::arch::Flow`], its length, the result register and
    /// the argument registers.
    Branch,
}

/// The first word of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header(u64);

impl Header {
    /// The flag for a hit in an interrupt.
    pub const IN_INTERRUPT: u64 = 1 << 8;
    /// The flag for a return address within 2 GiB of the probe, whose low half therefore tells it from all others of those.
    pub const IS_NEAR: u64 = 1 << 9;
    /// The flag for a hit whose task is that of the last [`Kind::Task`].
    pub const HAS_TASK: u64 = 1 << 10;
    const HAS_PAYLOAD: u64 = 1 << 11;

    /// Puts a header together.
    #[inline(always)]
    pub fn new(kind: Kind, flags: u64, recipe: u16, probe: u32) -> Self {
        Self(kind as u64 | flags | u64::from(recipe) << 16 | u64::from(probe) << 32)
    }

    /// Returns the record's kind.
    #[inline(always)]
    pub fn kind(self) -> Kind {
        match self.0 as u8 {
            0 => Kind::Entry,
            1 => Kind::Exit,
            2 => Kind::Inside,
            3 => Kind::Task,
            4 => Kind::Wait,
            _ => Kind::Branch,
        }
    }

    /// Says whether the record has this flag.
    #[inline(always)]
    pub fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    /// Says whether the record is an entry or an exit that has fetched nothing.
    #[inline(always)]
    pub fn is_plain(self) -> bool {
        self.0 as u8 <= Kind::Exit as u8 && !self.has(Self::HAS_PAYLOAD) && self.recipe() == 0
    }

    /// Returns the number of the recipe.
    #[inline(always)]
    pub fn recipe(self) -> u16 {
        (self.0 >> 16) as u16
    }

    /// Returns the id of the probe.
    #[inline(always)]
    pub fn probe(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// A record, without its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// What it is.
    pub header: Header,
    /// When it was made, by [`crate::now`].
    pub time: u64,
    /// The slot of the frame.
    pub slot: u64,
    /// Where the frame returns to.
    pub return_address: u64,
}

/// No kind of CPU has more registers than this for the plugin to read.
pub const MAX_REGISTERS: usize = 40;

/// A vCPU that is not running.
#[derive(Clone, Copy)]
pub struct Parked {
    /// The address of its next instruction.
    pub address: u64,
    /// Every one of [`crate::Cpu::register_names`].
    pub registers: [u64; MAX_REGISTERS],
}

/// A word with a cache line to itself.
#[repr(C, align(64))]
pub struct Cell(pub AtomicU64);

/// One vCPU's ring. Positions count words, and never wrap.
#[repr(C)]
pub struct Ring {
    written: Cell,
    read: Cell,
    /// This is not 0 while the vCPU is to wait at any probe that it reaches.
    pub gate: Cell,
    /// The mean nanoseconds that a plain entry and a plain exit take.
    pub costs: [Cell; 2],
    /// This is odd while the vCPU is parked, and the next two hold its state.
    parkings: Cell,
    address: AtomicU64,
    registers: [AtomicU64; MAX_REGISTERS],
    words: [AtomicU64; RING_WORDS],
}

impl Ring {
    #[inline(always)]
    fn word(&self, position: u64) -> &AtomicU64 {
        &self.words[position as usize % RING_WORDS]
    }

    /// Notes that the vCPU has stopped running.
    pub fn park(&self, parked: Parked) {
        self.address.store(parked.address, Ordering::SeqCst);
        self.registers
            .iter()
            .zip(parked.registers)
            .for_each(|(register, value)| register.store(value, Ordering::Release));
        self.parkings.0.fetch_or(1, Ordering::SeqCst);
    }

    /// Notes that it runs again.
    pub fn unpark(&self) {
        self.parkings.0.store(self.parkings.0.load(Ordering::SeqCst).next_multiple_of(2), Ordering::SeqCst);
    }

    /// Returns the state of the vCPU, unless it is running.
    pub fn parked(&self) -> Option<Parked> {
        let parkings = self.parkings.0.load(Ordering::SeqCst);
        let registers = self.registers.each_ref().map(|register| register.load(Ordering::Acquire));
        let parked = Parked { address: self.address.load(Ordering::SeqCst), registers };
        (parkings % 2 == 1 && parkings == self.parkings.0.load(Ordering::SeqCst)).then_some(parked)
    }

    /// Returns the position after the last record.
    #[inline(always)]
    pub fn written(&self) -> u64 {
        self.written.0.load(Ordering::Acquire)
    }

    /// Returns the position of the first record that has not been read.
    #[inline(always)]
    pub fn read(&self) -> u64 {
        self.read.0.load(Ordering::Acquire)
    }

    /// Gives the writer back the room before `position`.
    pub fn release(&self, position: u64) {
        self.read.0.store(position, Ordering::Release);
    }

    /// Appends a record, for which the caller has checked that there is room.
    #[inline(always)]
    pub fn push(&self, record: Record, payload: &[u64]) {
        let mut position = self.written.0.load(Ordering::Relaxed);
        let mut put = |word| {
            self.word(position).store(word, Ordering::Relaxed);
            position += 1;
        };
        let header = record.header.0 | if payload.is_empty() { 0 } else { Header::HAS_PAYLOAD };
        [header, record.time, record.slot, record.return_address].into_iter().for_each(&mut put);
        if !payload.is_empty() {
            put(payload.len() as u64);
            payload.iter().copied().for_each(put);
        }
        self.written.0.store(position, Ordering::Release);
    }

    /// Returns the record at `position`.
    #[inline(always)]
    pub fn record_at(&self, position: u64) -> Record {
        let [header, time, slot, return_address] =
            [0, 1, 2, 3].map(|index| self.word(position + index).load(Ordering::Relaxed));
        Record { header: Header(header), time, slot, return_address }
    }

    /// Replaces the contents of `payload` with that of the record at `position`, and returns the position of the next record.
    #[inline]
    pub fn payload_at(&self, position: u64, payload: &mut Vec<u64>) -> u64 {
        let load = |position| self.word(position).load(Ordering::Relaxed);
        payload.clear();
        if !Header(load(position)).has(Header::HAS_PAYLOAD) {
            return position + RECORD_WORDS;
        }
        let start = position + RECORD_WORDS + 1;
        let end = start + load(start - 1).min(RING_WORDS as u64);
        payload.extend((start..end).map(load));
        end
    }
}

/// A mapping of the ring of every vCPU.
pub struct Rings(MmapRegion);

impl Rings {
    /// Returns the size of the file for this many vCPUs. It starts out as zeros.
    pub fn file_len(cpu_count: u16) -> u64 {
        u64::from(cpu_count) * size_of::<Ring>() as u64
    }

    /// Maps all of `file`.
    pub fn new(file: File) -> io::Result<Self> {
        crate::memory::map(file).map(Self)
    }

    /// Returns the rings, by vCPU.
    #[inline(always)]
    pub fn all(&self) -> &[Ring] {
        // SAFETY: the mapping is aligned to a page, holds that many rings, and lasts as long as `self`. A ring consists of
        // atomics, for which any bytes are valid and which another process may change.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.size() / size_of::<Ring>()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_are_read_back_across_the_end_of_the_ring() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(Rings::file_len(2)).unwrap();
        let rings = Rings::new(file).unwrap();
        let (ring, mut position, mut payload) = (&rings.all()[1], 0, Vec::new());
        for index in 0..RING_WORDS as u64 / 2 {
            let sent: Vec<u64> = (0..index % 4).collect();
            let header = Header::new(Kind::Exit, Header::IS_NEAR, 0, index as u32);
            ring.push(Record { header, time: index, slot: 2, return_address: 3 }, &sent);

            let record = ring.record_at(position);
            position = ring.payload_at(position, &mut payload);
            assert_eq!((record.header.kind(), record.header.probe(), record.time), (Kind::Exit, index as u32, index));
            assert_eq!((record.header.is_plain(), &payload, position), (sent.is_empty(), &sent, ring.written()));
        }
        assert!(position > 2 * RING_WORDS as u64 && rings.all()[0].written() == 0);
    }
}
