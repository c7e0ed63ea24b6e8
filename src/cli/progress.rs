//! The progress line: one line on the terminal that says how a run is going.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use guestgraph::{Progress, Stage};

use super::outlet::Stream;
use super::terminal;

const REDRAW_INTERVAL: Duration = Duration::from_millis(500);
/// The rate of calls is averaged over this time, which spans several updates of the count.
const RATE_INTERVAL: Duration = Duration::from_millis(1500);
const ERASE_LINE: &str = "\r\x1b[K";

/// What the terminal shows on the line that the cursor is on.
#[derive(PartialEq)]
enum CurrentLine {
    Empty,
    Progress,
    /// Other output has begun the line, such as the guest's prompt, and must not be overwritten.
    PartialOutput,
}

static CURRENT_LINE: Mutex<CurrentLine> = Mutex::new(CurrentLine::Empty);

/// Whether a command in the guest has the terminal, so that nothing may be drawn on it.
static IS_YIELDED: AtomicBool = AtomicBool::new(false);
/// Whether the terminal is in raw mode, in which a newline does not return the cursor.
static IS_RAW: AtomicBool = AtomicBool::new(false);

/// Ends the progress line for good, and notes which mode the terminal is in from now on.
pub fn yield_terminal(is_raw: bool) {
    IS_YIELDED.store(true, Ordering::Relaxed);
    IS_RAW.store(is_raw, Ordering::Relaxed);
}

/// Returns a message of guestgraph's own with the line ends that its terminal needs.
pub fn with_line_ends(message: String) -> String {
    if IS_RAW.load(Ordering::Relaxed) && io::stderr().is_terminal() { message.replace('\n', "\r\n") } else { message }
}

/// Erases the progress line. It is not drawn again while the guard is held.
fn erase() -> MutexGuard<'static, CurrentLine> {
    let mut line = CURRENT_LINE.lock().unwrap_or_else(PoisonError::into_inner);
    if *line == CurrentLine::Progress {
        // The terminal may have gone away, which is no reason to end the run.
        _ = Stream::Stderr.send(ERASE_LINE.as_bytes());
        *line = CurrentLine::Empty;
    }
    line
}

/// A stream that may share its terminal with the progress line, and so erases that before each write.
pub struct SharedTerminal(pub Stream);

impl Write for SharedTerminal {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut line = (self.0.fd().is_terminal() && !bytes.is_empty()).then(erase);
        if let Some(line) = &mut line {
            **line = if bytes.ends_with(b"\n") { CurrentLine::Empty } else { CurrentLine::PartialOutput };
        }
        self.0.send(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Keeps the progress line up to date, until it is dropped.
pub struct ProgressLine {
    stop: Sender<()>,
    /// `None` only while this is being dropped.
    thread: Option<JoinHandle<()>>,
}

impl ProgressLine {
    /// Returns `None` unless stderr is a terminal that can erase a line, and this process is in its foreground.
    pub fn show(progress: Arc<Progress>) -> Option<Self> {
        let is_foreground = terminal::is_in_foreground(io::stderr()) == Some(true);
        if !is_foreground || std::env::var_os("TERM").is_some_and(|term| term == "dumb") {
            return None;
        }
        let (stop, stopped) = channel();
        Some(Self { stop, thread: Some(thread::spawn(move || redraw_until_stopped(&progress, &stopped))) })
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        // These fail only if the thread has panicked, and that has been reported.
        _ = self.stop.send(());
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
        drop(erase());
    }
}

fn redraw_until_stopped(progress: &Progress, stopped: &Receiver<()>) {
    let started = Instant::now();
    let mut sampled_at = started;
    let mut sampled_calls = 0;
    let mut calls_per_second = 0.0;
    while stopped.recv_timeout(REDRAW_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        let calls = progress.calls();
        if sampled_at.elapsed() >= RATE_INTERVAL || sampled_calls == 0 {
            calls_per_second = (calls - sampled_calls) as f64 / sampled_at.elapsed().as_secs_f64();
            sampled_at = Instant::now();
            sampled_calls = calls;
        }
        let text = match progress.stage() {
            Stage::Starting => "starting the host".into(),
            Stage::Booting => "booting the guest".into(),
            _ => format!(
                "recording: {calls} calls, {calls_per_second:.0} calls/s, {} KiB written",
                progress.bytes() >> 10
            ),
        };
        let mut line = erase();
        if *line == CurrentLine::Empty && !IS_YIELDED.load(Ordering::Relaxed) {
            _ = Stream::Stderr.send(format!("{} s: {text}", started.elapsed().as_secs()).as_bytes());
            *line = CurrentLine::Progress;
        }
    }
}
