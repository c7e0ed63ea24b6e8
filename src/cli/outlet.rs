//! Writes to readers that may have stopped reading, without letting them keep a recording from ending.
//!
//! A write waits for as long as the run may last. Once the run must end, the reader gets a little more time, and then the
//! rest of its output is dropped. A blocked write cannot be cancelled, so it is made on a thread that can be left behind.

use std::io::{self, Write};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use guestgraph::Progress;
use rustix::fs::FileType;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// One write is no longer than a pipe's capacity, so it ends as soon as the reader has emptied the pipe once.
const MAX_WRITE_BYTES: usize = 64 << 10;
/// Once the run must end, a reader may take this long over one write, and this long over all that are left.
const MAX_WAIT_FOR_ONE: Duration = Duration::from_secs(2);
const MAX_WAIT_FOR_ALL: Duration = Duration::from_secs(10);

/// A writer that fails with [`io::ErrorKind::TimedOut`] if its reader is too slow for a run that must end.
pub struct Outlet {
    writes: Sender<Vec<u8>>,
    results: Receiver<io::Result<()>>,
    run: Arc<Progress>,
    /// How long writes have taken since the run has had to end.
    waited: Duration,
    has_given_up: bool,
}

impl Outlet {
    pub fn new(mut writer: impl Write + Send + 'static, run: Arc<Progress>) -> Self {
        let (writes, queue) = channel::<Vec<u8>>();
        let (reply, results) = channel();
        thread::spawn(move || {
            queue.iter().try_for_each(|bytes| reply.send(writer.write_all(&bytes).and_then(|()| writer.flush())))
        });
        Self { writes, results, run, waited: Duration::ZERO, has_given_up: false }
    }

    fn write_and_wait(&mut self, bytes: &[u8]) -> Option<io::Result<()>> {
        self.writes.send(bytes.into()).ok()?;
        let waited_before = self.waited;
        while self.waited - waited_before < MAX_WAIT_FOR_ONE && self.waited < MAX_WAIT_FOR_ALL {
            let began = Instant::now();
            let result = self.results.recv_timeout(POLL_INTERVAL);
            if self.run.must_end() {
                // If it took longer, this process was stopped or starved, which is not the reader's doing.
                self.waited += began.elapsed().min(POLL_INTERVAL);
            }
            if !matches!(result, Err(RecvTimeoutError::Timeout)) {
                return result.ok();
            }
        }
        None
    }
}

impl Write for Outlet {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(MAX_WRITE_BYTES)];
        if !self.has_given_up
            && let Some(result) = self.write_and_wait(bytes)
        {
            return result.map(|()| bytes.len());
        }
        self.has_given_up = true;
        Err(io::Error::new(io::ErrorKind::TimedOut, "the run had to end, and the reader was not reading"))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// One of this process's standard outputs.
#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// The outlet of each [`Stream`]. Writes are direct before a recording begins, and to a file, which has no reader.
static OUTLETS: [Mutex<Option<Outlet>>; 2] = [const { Mutex::new(None) }; 2];

impl Stream {
    fn outlet(self) -> MutexGuard<'static, Option<Outlet>> {
        OUTLETS[self as usize].lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn direct(self) -> Box<dyn Write + Send> {
        match self {
            Self::Stdout => Box::new(io::stdout()),
            Self::Stderr => Box::new(io::stderr()),
        }
    }

    pub fn fd(self) -> std::os::fd::BorrowedFd<'static> {
        match self {
            Self::Stdout => rustix::stdio::stdout(),
            Self::Stderr => rustix::stdio::stderr(),
        }
    }

    /// Makes the stream give up from now on if it is blocked when `run` must end.
    pub fn bound_by(self, run: Arc<Progress>) {
        if !rustix::fs::fstat(self.fd()).is_ok_and(|file| FileType::from_raw_mode(file.st_mode).is_file()) {
            *self.outlet() = Some(Outlet::new(self.direct(), run));
        }
    }

    /// Says whether some of the stream's output has been dropped for that reason.
    pub fn has_given_up(self) -> bool {
        self.outlet().as_ref().is_some_and(|outlet| outlet.has_given_up)
    }

    /// Writes and flushes all of `bytes`.
    pub fn send(self, bytes: &[u8]) -> io::Result<()> {
        if let Some(outlet) = &mut *self.outlet() {
            return outlet.write_all(bytes);
        }
        let mut stream = self.direct();
        stream.write_all(bytes)?;
        stream.flush()
    }
}
