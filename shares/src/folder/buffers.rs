//! Lets the passthrough file system read into a slice, and write from one.

use std::io::{self, Read, Write};

use fuse_backend_rs::api::filesystem::{ZeroCopyReader, ZeroCopyWriter};
use fuse_backend_rs::file_buf::FileVolatileSlice;
use fuse_backend_rs::file_traits::FileReadWriteVolatile;

pub struct ReadInto<'a>(pub &'a mut [u8]);

impl Write for ReadInto<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl ZeroCopyWriter for ReadInto<'_> {
    fn write_from(&mut self, file: &mut dyn FileReadWriteVolatile, count: usize, offset: u64) -> io::Result<usize> {
        // SAFETY: the slice is borrowed exclusively, and outlives the call that fills it.
        file.read_at_volatile(unsafe { FileVolatileSlice::from_mut_slice(&mut self.0[..count]) }, offset)
    }

    fn available_bytes(&self) -> usize {
        self.0.len()
    }
}

pub struct WriteFrom<'a>(pub &'a [u8]);

impl Read for WriteFrom<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into)
    }
}

impl ZeroCopyReader for WriteFrom<'_> {
    fn read_to(&mut self, file: &mut dyn FileReadWriteVolatile, count: usize, offset: u64) -> io::Result<usize> {
        let data = &self.0[..count];
        // SAFETY: the slice outlives the call, which only reads from it.
        file.write_at_volatile(unsafe { FileVolatileSlice::from_raw_ptr(data.as_ptr().cast_mut(), data.len()) }, offset)
    }
}
