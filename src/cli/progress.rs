//! One line on a terminal that says how a run is going.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use guestgraph::{Progress, Stage};

const EVERY: Duration = Duration::from_millis(500);
const ERASE: &str = "\r\x1b[K";

#[derive(PartialEq)]
enum Line {
    Clear,
    Ours,
    /// The guest has begun one, which must not be written over.
    Theirs,
}

static LINE: Mutex<Line> = Mutex::new(Line::Clear);

/// Takes the line away. It stays away for as long as the guard is held.
fn erase() -> MutexGuard<'static, Line> {
    let mut line = LINE.lock().unwrap_or_else(PoisonError::into_inner);
    if *line == Line::Ours {
        _ = io::stderr().write_all(ERASE.as_bytes());
        *line = Line::Clear;
    }
    line
}

/// A stream that may be the same terminal.
pub struct Beside<W>(pub W);

impl<W: Write + IsTerminal> Write for Beside<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.0.is_terminal() || bytes.is_empty() {
            return self.0.write(bytes);
        }
        let mut line = erase();
        *line = if bytes.ends_with(b"\n") { Line::Clear } else { Line::Theirs };
        self.0.write_all(bytes).and_then(|()| self.0.flush()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Shows the line until it is dropped.
pub struct Shown(Option<(Sender<()>, JoinHandle<()>)>);

pub fn show(progress: Arc<Progress>) -> Shown {
    let is_foreground = rustix::termios::tcgetpgrp(io::stderr()).is_ok_and(|group| group == rustix::process::getpgrp());
    if !is_foreground || std::env::var_os("TERM").is_some_and(|term| term == "dumb") {
        return Shown(None);
    }
    let ((stop, stopped), started) = (channel(), Instant::now());
    let thread = std::thread::spawn(move || {
        let (mut since, mut calls, mut rate) = (started, 0, 0.0);
        while stopped.recv_timeout(EVERY) == Err(RecvTimeoutError::Timeout) {
            if since.elapsed() >= 3 * EVERY || calls == 0 {
                rate = (progress.calls() - calls) as f64 / since.elapsed().as_secs_f64();
                (since, calls) = (Instant::now(), progress.calls());
            }
            let words = match progress.stage() {
                Stage::Starting => "starting the host".into(),
                Stage::Booting => "booting the guest".into(),
                _ => format!(
                    "recording: {} calls, {rate:.0} calls/s, {} KiB written",
                    progress.calls(),
                    progress.bytes() >> 10
                ),
            };
            let mut line = erase();
            if *line == Line::Clear {
                _ = write!(io::stderr(), "{} s: {words}", started.elapsed().as_secs());
                *line = Line::Ours;
            }
        }
    });
    Shown(Some((stop, thread)))
}

impl Drop for Shown {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            _ = thread.join();
            drop(erase());
        }
    }
}
