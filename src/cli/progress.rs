//! The progress line: one line on the terminal that says how a run is going, or how much of a trace has been read.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use guestgraph::graph::Trace;
use guestgraph::{Progress, Stage};
use rustix::fs::FileType;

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

/// Whether a command in the guest has the terminal, or a view's output, so that nothing may be drawn on it.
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

/// A view's standard output, or its pager. Its first bytes end the progress line, if they may reach the terminal.
pub struct ViewOutput<W> {
    out: W,
    ends_line: bool,
}

impl<W> ViewOutput<W> {
    pub fn new(out: W) -> Self {
        let is_pipe = rustix::fs::fstat(io::stdout())
            .is_ok_and(|status| FileType::from_raw_mode(status.st_mode) == FileType::Fifo);
        Self { out, ends_line: is_pipe || io::stdout().is_terminal() }
    }
}

impl<W: Write> Write for ViewOutput<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if std::mem::take(&mut self.ends_line) {
            yield_terminal(false);
            drop(erase());
        }
        self.out.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// Keeps the progress line up to date, until it is dropped.
pub struct ProgressLine {
    stop: Sender<()>,
    /// `None` only while this is being dropped.
    thread: Option<JoinHandle<()>>,
}

impl ProgressLine {
    pub fn of_run(progress: Arc<Progress>) -> Option<Self> {
        Self::show(describe_run(progress))
    }

    pub fn of_reading(trace: &Trace) -> Option<Self> {
        let (progress, bytes) = (trace.progress(), trace.bytes().max(1));
        Self::show(move || format!("reading: {}% of {} KiB", 100 * progress.bytes_in_pass() / bytes, bytes >> 10))
    }

    /// Returns `None` unless stderr is a terminal that can erase a line, and this process is in its foreground.
    fn show(describe: impl FnMut() -> String + Send + 'static) -> Option<Self> {
        let is_foreground = terminal::is_in_foreground(io::stderr()) == Some(true);
        if !is_foreground || std::env::var_os("TERM").is_some_and(|term| term == "dumb") {
            return None;
        }
        let (stop, stopped) = channel();
        Some(Self { stop, thread: Some(thread::spawn(move || redraw_until_stopped(describe, &stopped))) })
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

fn describe_run(progress: Arc<Progress>) -> impl FnMut() -> String {
    let mut sampled_at = Instant::now();
    let mut sampled_calls = 0;
    let mut calls_per_second = 0.0;

    move || {
        let calls = progress.calls();
        if sampled_at.elapsed() >= RATE_INTERVAL || sampled_calls == 0 {
            calls_per_second = (calls - sampled_calls) as f64 / sampled_at.elapsed().as_secs_f64();
            sampled_at = Instant::now();
            sampled_calls = calls;
        }
        match progress.stage() {
            Stage::Starting => "starting the host".into(),
            Stage::Booting => "booting the guest".into(),
            _ => format!(
                "recording: {calls} calls, {calls_per_second:.0} calls/s, {} KiB written",
                progress.bytes() >> 10
            ),
        }
    }
}

fn redraw_until_stopped(mut describe: impl FnMut() -> String, stopped: &Receiver<()>) {
    let started = Instant::now();
    while stopped.recv_timeout(REDRAW_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        let text = describe();
        let mut line = erase();
        if *line == CurrentLine::Empty && !IS_YIELDED.load(Ordering::Relaxed) {
            _ = Stream::Stderr.send(format!("{} s: {text}", started.elapsed().as_secs()).as_bytes());
            *line = CurrentLine::Progress;
        }
    }
}
