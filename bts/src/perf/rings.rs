//! The memory that an event shares with the kernel: a control page, the data ring, and perhaps an AUX ring.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use perf_event_open_sys::bindings::perf_event_mmap_page as Control;

pub const PAGE: usize = 4096;
/// A type, some flags and a size.
const RECORD_HEAD: usize = 8;

struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and only its owner reaches it.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Writable, which tells the kernel not to overwrite what has not been read.
    fn new(fd: BorrowedFd<'_>, offset: usize, len: usize) -> io::Result<Self> {
        let (access, offset) = (libc::PROT_READ | libc::PROT_WRITE, offset.cast_signed() as libc::off_t);
        // SAFETY: the kernel chooses the address, so nothing of ours is replaced.
        match unsafe { libc::mmap(std::ptr::null_mut(), len, access, libc::MAP_SHARED, fd.as_raw_fd(), offset) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { start: start.cast(), len }),
        }
    }

    /// Copies from the ring that starts at `base` and fills the rest of the mapping. `position` never wraps.
    fn copy(&self, base: usize, position: u64, into: &mut [u8]) {
        let size = self.len - base;
        assert!(into.len() <= size);
        let start = position as usize % size;
        let (before, after) = into.split_at_mut(into.len().min(size - start));
        // SAFETY: both pieces lie within the ring, by the arithmetic above. The kernel leaves them alone until the tail
        // has passed them.
        unsafe {
            self.start.add(base + start).copy_to_nonoverlapping(before.as_mut_ptr(), before.len());
            self.start.add(base).copy_to_nonoverlapping(after.as_mut_ptr(), after.len());
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole of a mapping that we made, and nothing borrows from it.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}

pub struct Rings {
    /// Ahead of `data`, because the kernel wants it unmapped first.
    aux: Option<Mapping>,
    data: Mapping,
    /// The latest record, which may have straddled the end of the ring.
    record: Vec<u8>,
}

impl Rings {
    /// The sizes are powers of two.
    pub fn map(fd: BorrowedFd<'_>, data: usize, aux: Option<usize>) -> io::Result<Self> {
        let record = vec![0; data.min(u16::MAX.into())];
        let mut rings = Self { aux: None, data: Mapping::new(fd, 0, PAGE + data)?, record };
        if let Some(aux) = aux {
            rings.field(offset_of!(Control, aux_offset)).store((PAGE + data) as u64, Ordering::Relaxed);
            rings.field(offset_of!(Control, aux_size)).store(aux as u64, Ordering::Relaxed);
            rings.aux = Some(Mapping::new(fd, PAGE + data, aux)?);
        }
        Ok(rings)
    }

    fn field(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: every offset is that of an aligned 64-bit field of the control page, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.data.start.add(offset).cast()) }
    }

    /// Where the data ring ends now.
    pub fn head(&self) -> u64 {
        self.field(offset_of!(Control, data_head)).load(Ordering::Acquire)
    }

    /// How many bytes of the data ring are free.
    pub fn room(&self) -> u64 {
        let tail = self.field(offset_of!(Control, data_tail)).load(Ordering::Relaxed);
        ((self.data.len - PAGE) as u64).saturating_sub(self.head().wrapping_sub(tail))
    }

    /// Takes the type and body of the next record before `end`.
    pub fn next(&mut self, end: u64) -> Option<(u32, &[u8])> {
        let tail = self.field(offset_of!(Control, data_tail)).load(Ordering::Relaxed);
        let unread = end.checked_sub(tail).filter(|&unread| unread >= RECORD_HEAD as u64)?;
        let mut head = [0; RECORD_HEAD];
        self.data.copy(PAGE, tail, &mut head);
        let [kind @ .., _, _, low, high] = head;
        let size = usize::from(u16::from_le_bytes([low, high]));
        let body = (RECORD_HEAD..=self.record.len().min(unread as usize)).contains(&size).then(|| size - RECORD_HEAD);
        if let Some(len) = body {
            self.data.copy(PAGE, tail + RECORD_HEAD as u64, &mut self.record[..len]);
        }
        // After a record that cannot be, there is no telling where the next one starts.
        let next = if body.is_some() { tail + size as u64 } else { end };
        self.field(offset_of!(Control, data_tail)).store(next, Ordering::Release);
        Some(match body {
            Some(len) => (u32::from_le_bytes(kind), &self.record[..len]),
            None => (perf_event_open_sys::bindings::PERF_RECORD_LOST, &[]),
        })
    }

    pub fn aux_size(&self) -> usize {
        self.aux.as_ref().map_or(0, |aux| aux.len)
    }

    /// Copies from the AUX ring, and gives the kernel back that part and all before it.
    pub fn take_aux(&mut self, position: u64, into: &mut [u8]) {
        self.aux.iter().for_each(|aux| aux.copy(0, position, into));
        self.field(offset_of!(Control, aux_tail)).store(position.wrapping_add(into.len() as u64), Ordering::Release);
    }
}
