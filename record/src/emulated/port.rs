//! The inner process's end of the link, and the streams that it carries.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use guestgraph_graph::{Chunk, Store};

use super::link::{self, FromInner, FromOuter, Stream};
use super::qemu::{FIRST_CHANNEL_PORT, LINK_PORT};
use crate::sync::lock;

/// The driver finds its ports in the background, so the device is looked for at this interval.
const OPEN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);

/// Waits for the serial port with this number to appear, and opens it.
fn open_device(number: usize) -> io::Result<File> {
    let started = Instant::now();
    while started.elapsed() < OPEN_TIMEOUT {
        for entry in fs::read_dir("/dev")?.flatten() {
            let name = entry.file_name();
            if name.to_str().is_some_and(|name| name.starts_with("vport") && name.ends_with(&format!("p{number}"))) {
                return File::options().read(true).write(true).open(entry.path());
            }
        }
        thread::sleep(OPEN_POLL_INTERVAL);
    }
    Err(io::Error::other("a serial port to the outside did not appear"))
}

/// Opens the serial port for the one of [`Machine::channels`](super::qemu::Machine::channels) with this index.
pub fn open_channel(index: usize) -> io::Result<File> {
    open_device(FIRST_CHANNEL_PORT + index)
}

/// The virtio serial port that leads to the outer process.
pub struct Port {
    device: File,
    /// Held while a message is written, so that the messages of two threads are not mixed.
    send_lock: Mutex<()>,
    /// Whether the outer process has closed each [`Stream`].
    closed: [AtomicBool; Stream::COUNT],
}

impl Port {
    /// Waits for the device to appear, and opens it.
    pub fn open() -> io::Result<Self> {
        Ok(Self { device: open_device(LINK_PORT)?, send_lock: Mutex::default(), closed: Default::default() })
    }

    /// Sends `message`. Log events are sent this way too, so this must never log.
    pub fn send(&self, message: &FromInner) -> io::Result<()> {
        let _guard = lock(&self.send_lock);
        link::send(&self.device, message)
    }

    /// Waits for one message, and reads no further.
    pub fn receive(&self) -> io::Result<FromOuter> {
        link::receive(&self.device)
    }

    /// Returns the messages from the outer process, until the link fails. Only one thread may read them.
    pub fn incoming(&self) -> impl Iterator<Item = FromOuter> {
        let mut reader = BufReader::new(&self.device);
        std::iter::from_fn(move || link::receive(&mut reader).ok())
    }

    /// Makes later writes to `stream` fail, as they would if it were a pipe with no reader.
    pub fn close(&self, stream: Stream) {
        self.closed[stream as usize].store(true, Ordering::Relaxed);
    }
}

/// Writes to one of the outer process's streams.
pub struct PortWriter {
    pub port: Arc<Port>,
    pub stream: Stream,
}

impl PortWriter {
    fn send(&self, message: &FromInner) -> io::Result<()> {
        if self.port.closed[self.stream as usize].load(Ordering::Relaxed) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        self.port.send(message)
    }
}

impl Store for PortWriter {
    fn put(&mut self, chunk: Chunk) -> io::Result<()> {
        self.send(&FromInner::Chunk(chunk))
    }
}

impl Write for PortWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(&FromInner::Output(self.stream, bytes.into()))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads the outer process's standard input.
pub struct PortReader {
    pub port: Arc<Port>,
    /// Gives the bytes of each [`FromOuter::Input`].
    pub input: Receiver<Vec<u8>>,
}

impl Read for PortReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.port.send(&FromInner::WantInput(buffer.len()))?;
        let bytes = self.input.recv().unwrap_or_default();
        bytes.as_slice().read(buffer)
    }
}
