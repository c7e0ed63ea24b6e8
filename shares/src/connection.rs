//! Carries messages over a stream of bytes.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};

/// The longest message. The longest that either protocol needs is a mebibyte of data with a header.
pub const MAX_MESSAGE_BYTES: usize = 2 << 20;
const LENGTH_BYTES: usize = size_of::<u32>();

/// One end of a stream on which the two ends take turns. Each message is sent after its length, and may be empty.
///
/// The stream is a socket, or inside the emulated host a serial port that leads to one.
pub struct Connection {
    stream: File,
    buffer: Vec<u8>,
}

impl Connection {
    /// Takes one end of a stream.
    pub fn new(stream: File) -> Self {
        Self { stream, buffer: vec![0; LENGTH_BYTES + MAX_MESSAGE_BYTES] }
    }

    /// Gives the stream back.
    pub fn into_stream(self) -> File {
        self.stream
    }

    /// Sends `message` in one write, since each write is slow inside the emulated host.
    pub fn send(&mut self, message: &[u8]) -> io::Result<()> {
        let frame = self.buffer.get_mut(..LENGTH_BYTES + message.len()).ok_or(ErrorKind::InvalidInput)?;
        frame[..LENGTH_BYTES].copy_from_slice(&(message.len() as u32).to_le_bytes());
        frame[LENGTH_BYTES..].copy_from_slice(message);
        self.stream.write_all(frame)
    }

    /// Waits for the other end's message.
    pub fn receive(&mut self) -> io::Result<&mut [u8]> {
        // Nothing can follow the message until it is answered, so it is safe to read ahead of its length.
        let mut filled = 0;
        while filled < LENGTH_BYTES {
            match self.stream.read(&mut self.buffer[filled..]) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        let length = u32::from_le_bytes(*self.buffer.first_chunk().expect("the buffer has room for a length"));
        let end = LENGTH_BYTES + length as usize;
        self.stream.read_exact(self.buffer.get_mut(filled..end).ok_or(ErrorKind::InvalidData)?)?;
        Ok(&mut self.buffer[LENGTH_BYTES..end])
    }

    /// Sends `request`, and waits for the answer.
    pub fn exchange(&mut self, request: &[u8]) -> io::Result<&[u8]> {
        self.send(request)?;
        Ok(self.receive()?)
    }
}
